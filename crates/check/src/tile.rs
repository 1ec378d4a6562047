//! Buffers that repeat a short tile, so that data of any size is quick to make and to check.

use anyhow::Result;
use tutti::DType;

use crate::memory::{Place, READ_LIMIT, Span};

/// Elements in a tile. It is prime, so data that is off by some number of chunks or slices does not line up.
pub const PERIOD: usize = 2039;

/// What lies beside a buffer, to catch a stray write.
pub const GUARD: [u8; 256] = [0xa5; 256];

/// A tile in which no element can pass for that of `expected`, not even for a NaN.
pub fn poison(expected: &[u8]) -> Vec<u8> {
    expected.iter().map(|byte| !byte).collect()
}

/// Doubles what is written until the span is full, so that only one tile has to reach a GPU.
pub fn repeat(place: &Place, tile: &[u8], span: Span) -> Result<()> {
    place.write(tile, span)?;
    let mut filled = tile.len();
    while filled < span.len() {
        let more = filled.min(span.len() - filled);
        place.copy(span.part(0, more), span.part(filled, more))?;
        filled += more;
    }
    Ok(())
}

/// How many of the span's elements are not what repeating `tile` gives.
pub fn count_different(place: &mut Place, span: Span, dtype: DType, tile: &[u8]) -> Result<u64> {
    let (mut right, mut wrong) = (tile.to_vec(), 0);
    let period = right.len().max(1);
    let stride = READ_LIMIT / period * period;
    for offset in (0..span.len()).step_by(stride) {
        for actual in place.read(span.part(offset, stride.min(span.len() - offset)))?.chunks(period) {
            let right = &mut right[..actual.len()];
            if actual != right {
                match tutti_reference::differences(dtype, actual, right).count() {
                    // Only NaNs' payloads differ. Adopt them, so that the next tile compares as plain bytes.
                    0 => right.copy_from_slice(actual),
                    differences => wrong += differences,
                }
            }
        }
    }
    Ok(wrong as u64)
}
