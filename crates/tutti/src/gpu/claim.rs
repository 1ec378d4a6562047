//! How the communicators of a process divide the room for kernels that wait on a shared GPU.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// A communicator's claim on the room for kernels that wait. Those of a process that make calls share that room, since
/// all may wait at once, as the groups of a sharded model do.
#[derive(Default)]
pub(super) struct Claim(AtomicBool);

static CLAIMS: AtomicU64 = AtomicU64::new(0);

impl Claim {
    /// Its part of so many blocks. It counts from the first time that it asks.
    #[inline]
    pub(super) fn share_of(&self, blocks: u64) -> u64 {
        if !self.0.load(Relaxed) && !self.0.swap(true, Relaxed) {
            CLAIMS.fetch_add(1, Relaxed);
        }
        (blocks / CLAIMS.load(Relaxed).max(1)).max(1)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        CLAIMS.fetch_sub((*self.0.get_mut()).into(), Relaxed);
    }
}

#[cfg(test)]
#[test]
fn only_communicators_that_make_calls_share_the_room() {
    let (first, second, _idle) = (Claim::default(), Claim::default(), Claim::default());
    assert_eq!(
        [first.share_of(66), second.share_of(66), first.share_of(66), first.share_of(1)],
        [66, 33, 33, 1]
    );
    drop(second);
    assert_eq!(first.share_of(66), 66);
}
