//! The reduction, one element at a time.

use tutti_plan::{DType, Op};

use crate::element::{Kind, bits, buffer, decode, integer, kind, nearest};

/// What reducing `inputs`, one for each rank in order, must give.
///
/// # Panics
/// If there are no inputs, or they do not all hold the same whole number of elements, or `op` is bitwise on floats.
pub fn reduce(dtype: DType, op: Op, inputs: &[&[u8]]) -> Vec<u8> {
    reduce_converting(dtype, op, inputs, &[], dtype)
}

/// Like [`reduce`], with each input first multiplied by its element of `scalars`, if there are any, and with a
/// result of type `output`. Integers keep their type.
pub fn reduce_converting(dtype: DType, op: Op, inputs: &[&[u8]], scalars: &[u8], output: DType) -> Vec<u8> {
    let size = dtype.size();
    let count = inputs[0].len() / size;
    assert!(inputs.iter().all(|input| input.len() == count * size), "each input must be {count} of {dtype}");
    let element = |rank: usize, index: usize| &inputs[rank][index * size..][..size];
    let ranks = inputs.len();
    let scalar = |rank: usize| scalars.get(rank * size..(rank + 1) * size);

    macro_rules! reduce_as {
        ($wide:ty) => {{
            let combine = |a: $wide, b: $wide| match op {
                Op::Sum | Op::Average => a + b,
                Op::Product => a * b,
                Op::Min | Op::Max if a.is_nan() || b.is_nan() => <$wide>::NAN,
                Op::Min => std::cmp::min_by(a, b, <$wide>::total_cmp),
                Op::Max => std::cmp::max_by(a, b, <$wide>::total_cmp),
                _ => unreachable!("the reference does not know {op}"),
            };
            let mut values = Vec::new();
            let factor = |rank| scalar(rank).map_or(1.0, |scalar| decode(dtype, scalar) as $wide);
            buffer(output, count, |index| {
                values.extend(
                    (0..ranks).map(|rank| decode(dtype, element(rank, index)) as $wide * factor(rank)),
                );
                let root = tree(&mut values, combine);
                nearest(output, if op == Op::Average { root / ranks as $wide } else { root }.into())
            })
        }};
    }

    match kind(dtype) {
        Kind::Narrow(_) | Kind::F32 => reduce_as!(f32),
        Kind::F64 => reduce_as!(f64),
        Kind::Signed | Kind::Unsigned => {
            let combine = |a: i128, b: i128| match op {
                Op::Sum if dtype == DType::Bool => (a + b).min(1),
                Op::Sum | Op::Average => a.wrapping_add(b),
                Op::Product => a.wrapping_mul(b),
                Op::Min => a.min(b),
                Op::Max => a.max(b),
                Op::And => a & b,
                Op::Or => a | b,
                Op::Xor => a ^ b,
                _ => unreachable!("the reference does not know {op}"),
            };
            let mut values = Vec::new();
            let factor = |rank| scalar(rank).map_or(1, |scalar| integer(dtype, bits(scalar)));
            buffer(dtype, count, |index| {
                values.extend(
                    (0..ranks)
                        .map(|rank| integer(dtype, bits(element(rank, index))).wrapping_mul(factor(rank))),
                );
                let wrapped = integer(dtype, tree(&mut values, combine) as u64);
                (if op == Op::Average { wrapped / ranks as i128 } else { wrapped }) as u64
            })
        }
    }
}

/// Combines neighbours level by level, emptying `values`. An odd one moves up as it is.
pub(crate) fn tree<T: Copy>(values: &mut Vec<T>, combine: impl Fn(T, T) -> T) -> T {
    while values.len() > 1 {
        let parents = values.len().div_ceil(2);
        for parent in 0..parents {
            let left = values[2 * parent];
            values[parent] = values.get(2 * parent + 1).map_or(left, |&right| combine(left, right));
        }
        values.truncate(parents);
    }
    values.remove(0)
}
