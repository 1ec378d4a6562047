//! What a process's communicators must know of each other on the GPU.
//!
//! Unpinning host memory waits for every running kernel, and meanwhile holds up every launch of the process. If one
//! of those kernels waits for such a launch, that is a deadlock. So a dropped communicator's memory is unpinned only
//! at a moment when no other has a kernel that could wait.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use super::GpuRank;
use super::cuda::Device;
use super::cuda::memory::Pinned;
use crate::Result;
use crate::error::lock;
use crate::os::memory::Mapping;

/// A rank's scratch, on the host and the GPU together, is large above this.
pub(super) const LARGE_SCRATCH: usize = 32 << 20;
/// Whether a graph is about to run cannot be known. So only a backlog this long is worth the risk of one.
const LONG_BACKLOG: usize = 32;

/// Unpinned, and then unmapped.
type Held = (Pinned, Arc<Mapping>);

struct Residents {
    ranks: Vec<Weak<GpuRank>>,
    backlog: Vec<Held>,
}

static RESIDENTS: Mutex<Residents> = Mutex::new(Residents { ranks: Vec::new(), backlog: Vec::new() });

impl Residents {
    /// These must outlive the lock, since dropping the last hold on a rank takes it.
    fn ranks(&mut self) -> Vec<Arc<GpuRank>> {
        self.ranks.retain(|rank| rank.strong_count() > 0);
        self.ranks.iter().filter_map(Weak::upgrade).collect()
    }
}

pub(super) fn enrol(rank: &Arc<GpuRank>) {
    lock(&RESIDENTS).ranks.push(Arc::downgrade(rank));
}

/// Whether a communicator that still works has a large scratch.
pub(super) fn hold_large_scratch() -> bool {
    let ranks = lock(&RESIDENTS).ranks();
    let bytes = |rank: &GpuRank| rank.scratch_bytes() + rank.attachment.job.layout.bytes_per_rank();
    ranks.iter().any(|rank| bytes(rank) > LARGE_SCRATCH && !rank.control().has_failed())
}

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

/// Shared host memory that every GPU can address.
pub(super) struct Pin {
    /// Its address in kernels.
    pub(super) start: usize,
    held: Option<Held>,
}

impl Pin {
    /// Pins the first `bytes` of a mapping.
    pub(super) fn new(device: &'static Device, mapping: Arc<Mapping>, bytes: usize) -> Result<Self> {
        let start = mapping.start().expose_provenance();
        // An attach that failed may have left it pinned, and it cannot be so twice.
        let left = lock(&RESIDENTS).backlog.extract_if(.., |(_, other)| Arc::ptr_eq(other, &mapping)).next();
        // SAFETY: the mapping is held for longer than the pin.
        let pinned = left
            .map_or_else(|| unsafe { Pinned::new(device, start..start + bytes) }, |(pinned, _)| Ok(pinned))?;
        Ok(Self { start: pinned.start, held: Some((pinned, mapping)) })
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        lock(&RESIDENTS).backlog.extend(self.held.take());
        tidy();
    }
}

/// Unpins the backlog, if that is safe now.
pub(super) fn tidy() {
    let ranks;
    let mut residents = lock(&RESIDENTS);
    if residents.backlog.is_empty() {
        return;
    }
    ranks = residents.ranks();
    let fears_graphs = residents.backlog.len() < LONG_BACKLOG;
    // While its lock is held, a rank launches nothing. The kernels of one that has failed end by themselves.
    let idle = ranks.iter().filter(|rank| !rank.control().has_failed()).map(|rank| {
        let state = rank.state.try_lock().ok()?;
        let may_replay = state.kept.is_some() && (fears_graphs || rank.is_waiting());
        (!may_replay && rank.is_done(state.trails[0].event()).unwrap_or(true)).then_some(state)
    });
    if let Some(_locks) = idle.collect::<Option<Vec<_>>>() {
        residents.backlog.clear();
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
