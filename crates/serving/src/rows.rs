//! Arithmetic on rows, for the host. `device/rows.cuh` does the same on a GPU.
//!
//! It is all inlined into [`Simd::vectorize`], and so compiled for each instruction set.

use std::ptr::with_exposed_provenance_mut as pointer;

use tutti::DType;
use tutti_simd::Simd;

/// Moves rows of one type between memory and `f32`.
#[derive(Clone, Copy)]
pub(crate) struct Rows {
    pub(crate) simd: Simd,
    pub(crate) dtype: DType,
}

impl Rows {
    /// # Safety
    /// The address must hold as many elements as `values`.
    #[inline(always)]
    pub(crate) unsafe fn load(self, from: usize, values: &mut [f32]) {
        // SAFETY: passed on.
        unsafe { self.simd.recode(self.dtype, true, pointer(from), values.as_mut_ptr().cast(), values.len()) }
    }

    /// # Safety
    /// As for [`Self::load`].
    #[inline(always)]
    pub(crate) unsafe fn store(self, values: &[f32], to: usize) {
        // SAFETY: passed on.
        unsafe { self.simd.recode(self.dtype, false, values.as_ptr().cast(), pointer(to), values.len()) }
    }

    /// Stores values as e4m3, over their scale. It spoils them.
    ///
    /// # Safety
    /// As for [`Self::load`].
    #[inline(always)]
    pub(crate) unsafe fn quantize(self, values: &mut [f32], scale: f32, to: usize) {
        let inverse = 1.0 / scale;
        values.iter_mut().for_each(|value| *value *= inverse);
        // SAFETY: passed on.
        unsafe { Self { dtype: DType::F8E4M3, ..self }.store(values, to) }
    }

    /// The same with a scale of its own for each `group` of values, which it stores too.
    ///
    /// # Safety
    /// As for [`Self::load`], and `scales` must have room for them.
    #[inline(always)]
    pub(crate) unsafe fn quantize_groups(self, values: &mut [f32], group: usize, to: usize, scales: usize) {
        for (index, values) in values.chunks_mut(group).enumerate() {
            // By their bits, a NaN is the greatest.
            let greatest =
                values.iter().fold(LEAST_MAGNITUDE.to_bits(), |most, value| most.max(value.abs().to_bits()));
            let scale = f32::from_bits(greatest) / GREATEST_E4M3;
            // SAFETY: passed on.
            unsafe {
                pointer::<f32>(scales).add(index).write(scale);
                self.quantize(values, scale, to + index * group);
            }
        }
    }
}

const GREATEST_E4M3: f32 = 448.0;
/// Keeps the scale of zeros above zero.
const LEAST_MAGNITUDE: f32 = 1e-10;

/// Sums the squares by the fixed tree. The two `levels` have room for half as many values.
#[inline(always)]
pub(crate) fn sum_of_squares(values: &[f32], levels: [&mut [f32]; 2]) -> f32 {
    let [mut level, mut next] = levels;
    let mut len = add_pairs(values, level, |value| value * value);
    while len > 1 {
        len = add_pairs(&level[..len], next, |value| value);
        std::mem::swap(&mut level, &mut next);
    }
    level[0]
}

/// Makes one level of the tree, and returns its length.
#[inline(always)]
fn add_pairs(values: &[f32], sums: &mut [f32], leaf: impl Fn(f32) -> f32) -> usize {
    let (pairs, odd) = values.as_chunks::<2>();
    for (sum, [left, right]) in sums.iter_mut().zip(pairs) {
        *sum = leaf(*left) + leaf(*right);
    }
    if let [last] = odd {
        sums[pairs.len()] = leaf(*last);
    }
    values.len().div_ceil(2)
}
