//! A copy that bypasses the cache.

use crate::line::{LINE, Line};
use crate::store;

/// # Safety
/// The CPU supports `L`. Otherwise as for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
pub(crate) unsafe fn stream<L: Line>(source: *const u8, destination: *mut u8, bytes: usize) {
    let start = store::distance_to_line(destination).min(bytes);
    let end = bytes - (bytes - start) % LINE;
    // SAFETY: the head, the lines and the tail tile `bytes`, and the fence follows.
    unsafe {
        source.copy_to_nonoverlapping(destination, start);
        for offset in (start..end).step_by(LINE) {
            source.add(offset).cast::<L>().read_unaligned().stream(destination.add(offset));
        }
        source.add(end).copy_to_nonoverlapping(destination.add(end), bytes - end);
    }
    store::fence();
}
