//! What follows the ranks' sum, on the host.

use std::cell::RefCell;

use tutti::{DType, Result};

use super::{CheckedNorm, Scaling};
use crate::GROUP;
use crate::rows::{Rows, sum_of_squares};

/// Finishes the rows that an all-reduce has left in the output.
///
/// # Safety
/// The call's buffers must hold so many tokens.
pub(super) unsafe fn normalize(norm: &CheckedNorm, tokens: usize, dtype: DType) -> Result<()> {
    thread_local!(static ROOM: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) });
    let (rows, width) = (Rows { simd: tutti::chosen_simd()?, dtype }, norm.width as usize);
    ROOM.with_borrow_mut(|room| {
        room.resize(room.len().max(5 * width), 0.0);
        let mut parts = room.chunks_exact_mut(width);
        let room = std::array::from_fn(|_| parts.next().unwrap_or_default());
        rows.simd.vectorize(
            #[inline(always)]
            // SAFETY: passed on.
            || unsafe { normalize_rows(norm, tokens, rows, room) },
        );
    });
    Ok(())
}

#[inline(always)]
fn add(values: &mut [f32], terms: &[f32]) {
    values.iter_mut().zip(terms).for_each(|(value, term)| *value += term);
}

/// # Safety
/// As for [`normalize`].
#[inline(always)]
unsafe fn normalize_rows(norm: &CheckedNorm, tokens: usize, rows: Rows, room: [&mut [f32]; 5]) {
    let [values, bias, weight, spare, more] = room;
    let width = values.len();
    // SAFETY: each row lies within its buffer, and a row of an input is read before that of an output is written.
    unsafe {
        if norm.bias != 0 {
            rows.load(norm.bias, bias);
        }
        if norm.weight != 0 {
            rows.load(norm.weight, weight);
            weight.iter_mut().for_each(|weight| *weight += norm.weight_offset);
        }
        for token in 0..tokens {
            let at = token * width * rows.dtype.size();
            rows.load(norm.output + at, values);
            if norm.bias != 0 {
                add(values, bias);
            }
            if norm.residual != 0 {
                rows.load(norm.residual + at, spare);
                add(values, spare);
            }
            // What is stored and loaded again has been rounded.
            let rounded = if norm.new_residual != 0 { norm.new_residual } else { norm.output };
            rows.store(values, rounded + at);
            rows.load(rounded + at, values);
            if norm.weight != 0 {
                let factor =
                    1.0 / (sum_of_squares(values, [spare, more]) / width as f32 + norm.epsilon).sqrt();
                values.iter_mut().zip(&*weight).for_each(|(value, weight)| *value = *value * factor * weight);
            }
            rows.store(values, norm.output + at);
            if norm.quantized == 0 {
                continue;
            }
            rows.load(norm.output + at, values);
            let (to, group) =
                (norm.quantized + token * width, if norm.scaling == Scaling::Row { width } else { GROUP });
            match norm.scaling {
                Scaling::Static => {
                    rows.quantize(values, std::ptr::with_exposed_provenance::<f32>(norm.scales).read(), to)
                }
                _ => rows.quantize_groups(values, group, to, norm.scales + 4 * token * width.div_ceil(group)),
            }
        }
    }
}
