//! Memory that an allocator promises to keep until it says otherwise. It serves all communicators, and peers map the parts that calls use.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::time::Duration;

use rangemap::RangeSet;
use tutti_base::sync::lock;

use crate::process_registry;

/// For each GPU. Neighbours merge, since a buffer of virtual memory may lie across several.
static SEGMENTS: Mutex<BTreeMap<usize, RangeSet<usize>>> = Mutex::new(BTreeMap::new());

/// The owner wants its memory back at once. But a call may be using another part of the same mapping, and may itself wait for the owner.
const PATIENCE: Duration = Duration::from_secs(1);

/// The addresses must not be empty.
pub fn register_segment(gpu: usize, addresses: Range<usize>) {
    lock(&SEGMENTS).entry(gpu).or_default().insert(addresses);
}

/// Has peers unmap all that they have mapped of these addresses, which must not be empty.
pub fn deregister_segment(gpu: usize, addresses: Range<usize>) {
    lock(&SEGMENTS).entry(gpu).or_default().remove(addresses.clone());
    for rank in process_registry::ranks().iter().filter(|rank| rank.device.ordinal == gpu) {
        let overlaps = |other: &Range<usize>| other.start < addresses.end && addresses.start < other.end;
        rank.deregister(PATIENCE, |known| known.number.is_none() && overlaps(&known.addresses));
    }
}

pub(super) fn have(gpu: usize, buffer: &Range<usize>) -> bool {
    lock(&SEGMENTS).get(&gpu).and_then(|all| all.get(&buffer.start)).is_some_and(|run| buffer.end <= run.end)
}

/// Keeps a segment registered.
pub(crate) struct Segment(usize, Range<usize>);

impl Segment {
    pub(crate) fn new(gpu: usize, addresses: Range<usize>) -> Self {
        register_segment(gpu, addresses.clone());
        Self(gpu, addresses)
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        deregister_segment(self.0, self.1.clone());
    }
}
