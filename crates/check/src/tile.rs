//! Buffers that repeat a short tile, so that data of any size is quick to make and to check.

use anyhow::Result;
use tutti::DType;

use crate::memory::{Place, READ_LIMIT, Span};

/// Elements in a tile. It is prime, so data that is off by some number of chunks or slices does not line up.
pub const PERIOD: usize = 2039;

/// What lies beside a buffer, to catch a stray write.
pub const GUARD: [u8; 256] = [0xa5; 256];

/// A tile in which no element can pass for that of `expected`, not even for a NaN.
pub(crate) fn poison(expected: &[u8]) -> Vec<u8> {
    expected.iter().map(|byte| !byte).collect()
}

/// Doubles what is written until the span is full, so that only one tile has to reach a GPU.
pub(crate) fn repeat(place: &Place, tile: &[u8], span: Span) -> Result<()> {
    place.write(&tile[..tile.len().min(span.len())], span)?;
    let mut filled = tile.len();
    while filled < span.len() {
        let more = filled.min(span.len() - filled);
        place.copy(span.part(0, more), span.part(filled, more))?;
        filled += more;
    }
    Ok(())
}

/// The first `len` bytes of a tile's repetitions.
pub(crate) fn repeated(tile: &[u8], len: usize) -> Vec<u8> {
    let mut bytes = tile.repeat(len.div_ceil(tile.len().max(1)));
    bytes.truncate(len);
    bytes
}

/// How many elements are not what repeating `tile` gives.
pub(crate) fn count_in(bytes: &[u8], dtype: DType, tile: &mut [u8]) -> u64 {
    let mut wrong = 0;
    for actual in bytes.chunks(tile.len().max(1)) {
        let right = &mut tile[..actual.len()];
        if actual != right {
            match tutti_reference::differences(dtype, actual, right).count() {
                // Only NaNs' payloads differ. Adopt them, so that the next tile compares as plain bytes.
                0 => right.copy_from_slice(actual),
                differences => wrong += differences as u64,
            }
        }
    }
    wrong
}

/// [`count_in`] for a span of any size.
pub(crate) fn count_different(place: &mut Place, span: Span, dtype: DType, tile: &[u8]) -> Result<u64> {
    let (mut tile, stride) = (tile.to_vec(), READ_LIMIT / tile.len().max(1) * tile.len().max(1));
    let count = |offset| {
        Ok(count_in(place.read(span.part(offset, stride.min(span.len() - offset)))?, dtype, &mut tile))
    };
    (0..span.len()).step_by(stride).map(count).sum()
}
