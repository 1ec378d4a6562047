//! How results reach memory.

use crate::line::{LINE, Line};

/// Whether writes go through the cache. Only x86-64 has stores that bypass it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    /// Ordinary stores, for data that is read soon.
    Cached,
    /// Non-temporal stores to the first destination, for data too large for the cache.
    Streaming,
    /// Non-temporal stores to every destination that is a multiple of 16 bytes from the first.
    StreamingAll,
}

impl Store {
    /// How many of the leading destinations bypass the cache.
    #[inline(always)]
    pub(crate) fn streamed(self, destinations: usize) -> usize {
        match self {
            Self::Cached => 0,
            Self::Streaming => 1,
            Self::StreamingAll => destinations,
        }
    }
}

/// The bytes from `pointer` to the next cache line.
#[inline(always)]
pub(crate) fn distance_to_line(pointer: *mut u8) -> usize {
    pointer.addr().wrapping_neg() % LINE
}

/// # Safety
/// `to` is writable for a line. If `streaming`, [`fence`] comes before any other access to it.
#[inline(always)]
pub(crate) unsafe fn write<L: Line>(line: L, to: *mut u8, streaming: bool) {
    // SAFETY: the contract is the same.
    unsafe { if streaming { line.stream(to) } else { to.cast::<L>().write_unaligned(line) } }
}

/// Orders non-temporal stores before whatever tells a peer of them, which a release store alone does not.
#[inline(always)]
pub(crate) fn fence() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}
