//! Single elements: their bytes, their bits and their values.

use tutti_plan::DType;

use crate::minifloat::Minifloat;

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Signed,
    Unsigned,
    Narrow(Minifloat),
    F32,
    F64,
}

pub(crate) fn kind(dtype: DType) -> Kind {
    match dtype {
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => Kind::Signed,
        DType::U8 | DType::U16 | DType::U32 | DType::U64 | DType::Bool => Kind::Unsigned,
        DType::F16 => Kind::Narrow(Minifloat::F16),
        DType::BF16 => Kind::Narrow(Minifloat::BF16),
        DType::F8E4M3 => Kind::Narrow(Minifloat::E4M3),
        DType::F8E5M2 => Kind::Narrow(Minifloat::E5M2),
        DType::F8E4M3Fnuz => Kind::Narrow(Minifloat::E4M3_FNUZ),
        DType::F8E5M2Fnuz => Kind::Narrow(Minifloat::E5M2_FNUZ),
        DType::F32 => Kind::F32,
        DType::F64 => Kind::F64,
        _ => unreachable!("the reference does not know {dtype}"),
    }
}

/// A buffer of `count` elements, each the low bits of `bits_at(index)`.
pub(crate) fn buffer(dtype: DType, count: usize, mut bits_at: impl FnMut(usize) -> u64) -> Vec<u8> {
    let size = dtype.size();
    // Writing all eight bytes, for the next element to overwrite, is faster than a copy of variable length.
    let mut bytes = vec![0; count * size + 8];
    let mask = if dtype == DType::Bool { 1 } else { u64::MAX };
    for index in 0..count {
        bytes[index * size..][..8].copy_from_slice(&(bits_at(index) & mask).to_le_bytes());
    }
    bytes.truncate(count * size);
    bytes
}

pub(crate) fn bits(element: &[u8]) -> u64 {
    element.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte))
}

/// The value of an integer element. Bits beyond its width are dropped, which is wrapping.
pub(crate) fn integer(dtype: DType, bits: u64) -> i128 {
    let spare = 64 - 8 * dtype.size();
    match kind(dtype) {
        Kind::Signed => ((bits << spare) as i64 >> spare).into(),
        _ => (bits << spare >> spare).into(),
    }
}

pub(crate) fn nearest(dtype: DType, value: f64) -> u64 {
    match kind(dtype) {
        Kind::Signed | Kind::Unsigned => value as i128 as u64,
        Kind::Narrow(format) => format.code(value),
        Kind::F32 => (value as f32).to_bits().into(),
        Kind::F64 => value.to_bits(),
    }
}

/// One element. Floats round once to nearest even, and fp8 saturates; integers truncate, then wrap.
pub fn encode(dtype: DType, value: f64) -> Vec<u8> {
    buffer(dtype, 1, |_| nearest(dtype, value))
}

/// The value of the first element in `element`. It is exact, but for integers beyond 2^53.
///
/// # Panics
/// If there is less than one element.
pub fn decode(dtype: DType, element: &[u8]) -> f64 {
    let bits = bits(&element[..dtype.size()]);
    match kind(dtype) {
        Kind::Signed | Kind::Unsigned => integer(dtype, bits) as f64,
        Kind::Narrow(format) => format.value(bits),
        Kind::F32 => f32::from_bits(bits as u32).into(),
        Kind::F64 => f64::from_bits(bits),
    }
}

/// The indices of the elements whose bits differ. Any NaN equals any NaN, and a missing element equals nothing.
pub fn differences(dtype: DType, actual: &[u8], expected: &[u8]) -> impl Iterator<Item = usize> {
    let size = dtype.size();
    let suspects = if actual == expected { 0 } else { actual.len().max(expected.len()).div_ceil(size) };
    (0..suspects).filter(move |index| {
        let range = index * size..(index + 1) * size;
        match (actual.get(range.clone()), expected.get(range)) {
            (Some(a), Some(b)) => a != b && !(decode(dtype, a).is_nan() && decode(dtype, b).is_nan()),
            _ => true,
        }
    })
}
