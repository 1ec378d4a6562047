//! The arithmetic of the serving calls, for one token. So nothing here can depend on a batch.

use tutti_plan::{DType, Op};

use crate::element::{buffer, decode, nearest};
use crate::reduce::{reduce, tree};

fn values(dtype: DType, row: &[u8]) -> Vec<f32> {
    row.chunks(dtype.size()).map(|element| decode(dtype, element) as f32).collect()
}

fn rounded(dtype: DType, values: &[f32]) -> Vec<u8> {
    buffer(dtype, values.len(), |index| nearest(dtype, values[index].into()))
}

/// The new residual: the sum of the ranks' `inputs`, and then of those `terms`, in order.
pub fn new_residual(dtype: DType, inputs: &[&[u8]], terms: &[&[u8]]) -> Vec<u8> {
    let mut sums = values(dtype, &reduce(dtype, Op::Sum, inputs));
    for term in terms {
        sums = sums.iter().zip(values(dtype, term)).map(|(sum, term)| sum + term).collect();
    }
    rounded(dtype, &sums)
}

/// The RMSNorm of a row.
pub fn rms_norm(dtype: DType, row: &[u8], weight: &[u8], epsilon: f32, weight_offset: f32) -> Vec<u8> {
    let row = values(dtype, row);
    let squares = tree(&mut row.iter().map(|value| value * value).collect(), |left, right| left + right);
    let factor = 1.0 / (squares / row.len() as f32 + epsilon).sqrt();
    let normalised = row
        .iter()
        .zip(values(dtype, weight))
        .map(|(value, weight)| value * factor * (weight_offset + weight));
    rounded(dtype, &Vec::from_iter(normalised))
}

/// Some elements as e4m3, over a scale.
pub fn quantize_by(dtype: DType, elements: &[u8], scale: f32) -> Vec<u8> {
    rounded(DType::F8E4M3, &Vec::from_iter(values(dtype, elements).iter().map(|value| value * (1.0 / scale))))
}

/// A row as e4m3, and the scale of each `group` of its elements.
pub fn quantize(dtype: DType, row: &[u8], group: usize) -> [Vec<u8>; 2] {
    let (mut quantized, mut scales) = (Vec::new(), Vec::new());
    for elements in row.chunks(group * dtype.size()) {
        let magnitudes = Vec::from_iter(values(dtype, elements).into_iter().map(f32::abs));
        let has_nan = magnitudes.iter().any(|magnitude| magnitude.is_nan());
        let scale = if has_nan { f32::NAN } else { magnitudes.into_iter().fold(1e-10, f32::max) / 448.0 };
        quantized.extend(quantize_by(dtype, elements, scale));
        scales.extend(scale.to_le_bytes());
    }
    [quantized, scales]
}

/// The sum of the experts' results, each with its weight, in order.
pub fn combine(dtype: DType, width: usize, results: &[(f32, &[u8])]) -> Vec<u8> {
    let mut sums = vec![0.0; width];
    for (weight, row) in results {
        sums = sums.iter().zip(values(dtype, row)).map(|(sum, value)| sum + weight * value).collect();
    }
    rounded(dtype, &sums)
}
