//! What a process's communicators must know of each other on the GPU.
//!
//! Unpinning host memory waits for every running kernel, and meanwhile holds up every launch of the process. If one
//! of those kernels waits for such a launch, that is a deadlock. So a dropped communicator's memory is unpinned only
//! at a moment when no other has a kernel that could wait.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tutti_base::Result;
use tutti_base::op::DevicePtr;
use tutti_base::os::memory::{self, Mapping};
use tutti_base::sync::lock;
use tutti_control::node::Control;
use tutti_hal::Device;
use tutti_hal::memory::{Binding, Pinned};

use crate::GpuRank;
use crate::compile::Fit;

/// A rank's scratch, on the host and the GPU together, is large above this.
pub(crate) const LARGE_SCRATCH: usize = 32 << 20;
/// Whether a graph is about to run cannot be known. So only a backlog this long is worth the risk of one.
const LONG_BACKLOG: usize = 32;

/// Unpinned, and then unmapped.
type Held = (Pinned, Arc<Mapping>);

struct ProcessRegistry {
    ranks: Vec<Weak<GpuRank>>,
    backlog: Vec<Held>,
    /// Memory that waits for kernels as it is closed or freed, such as peers'.
    imports: Vec<Box<dyn Send>>,
    /// Each stays until all ranks of its node group have gone, since their kernels read through it.
    bindings: Vec<(Arc<Control>, Binding)>,
}

static REGISTRY: Mutex<ProcessRegistry> = Mutex::new(ProcessRegistry {
    ranks: Vec::new(),
    backlog: Vec::new(),
    imports: Vec::new(),
    bindings: Vec::new(),
});

impl ProcessRegistry {
    /// These must outlive the lock, since dropping the last hold on a rank takes it.
    fn ranks(&mut self) -> Vec<Arc<GpuRank>> {
        self.ranks.retain(|rank| rank.strong_count() > 0);
        self.ranks.iter().filter_map(Weak::upgrade).collect()
    }
}

pub(crate) fn enrol(rank: &Arc<GpuRank>) {
    lock(&REGISTRY).ranks.push(Arc::downgrade(rank));
}

pub(crate) fn ranks() -> Vec<Arc<GpuRank>> {
    lock(&REGISTRY).ranks()
}

/// Whether a communicator that still works has a large scratch.
pub(crate) fn hold_large_scratch() -> bool {
    let ranks = ranks();
    let bytes = |rank: &GpuRank| rank.scratch_bytes() + rank.shared.node_group.layout.bytes_per_rank();
    ranks.iter().any(|rank| bytes(rank) > LARGE_SCRATCH && !rank.control().has_failed())
}

/// Loading other kernels would wait for a GPU's running ones, which may wait for the caller. So if there could be any, this
/// returns the capacities whose kernels the GPU has.
pub(crate) fn loaded_fits(device: &Device) -> Option<Vec<Fit>> {
    let mut here = ranks();
    here.retain(|rank| rank.device() == device.ordinal);
    let is_busy = |rank: &Arc<GpuRank>| rank.is_in_graphs() || rank.falls_idle(Duration::ZERO) == Ok(false);
    here.iter().any(is_busy).then(|| here.iter().map(|rank| rank.kernels.fit).collect())
}

/// Shared host memory that every GPU can address.
pub(crate) struct HostRegistration {
    /// Its address in kernels.
    pub(crate) start: DevicePtr,
    held: Option<Held>,
}

impl HostRegistration {
    /// Pins the first `bytes` of a mapping.
    pub(crate) fn new(device: &'static Device, mapping: Arc<Mapping>, bytes: usize) -> Result<Self> {
        let start = mapping.start().expose_provenance();
        // An attach that failed may have left it pinned, and it cannot be so twice.
        let left = lock(&REGISTRY).backlog.extract_if(.., |(_, other)| Arc::ptr_eq(other, &mapping)).next();
        // SAFETY: the mapping is held for longer than the pin.
        let pinned = left
            .map_or_else(|| unsafe { Pinned::new(device, start..start + bytes) }, |(pinned, _)| Ok(pinned))?;
        Ok(Self { start: pinned.start, held: Some((pinned, mapping)) })
    }

    /// Makes memory, and pins all of it.
    pub(crate) fn fresh(device: &'static Device, bytes: usize) -> Result<(Self, Arc<Mapping>)> {
        let mapping = Arc::new(Mapping::new(memory::create(bytes)?, bytes)?);
        Ok((Self::new(device, mapping.clone(), bytes)?, mapping))
    }
}

impl Drop for HostRegistration {
    fn drop(&mut self) {
        lock(&REGISTRY).backlog.extend(self.held.take());
        tidy();
    }
}

/// Takes a GPU out of a multicast object, once no rank of a node group can be using that.
pub(crate) fn unbind_after(control: Arc<Control>, binding: Binding) {
    lock(&REGISTRY).bindings.push((control, binding));
}

pub(crate) fn close_when_idle(memory: impl Send + 'static) {
    lock(&REGISTRY).imports.push(Box::new(memory));
    close_imports();
}

/// Memory that goes to [`close_when_idle`] as it is dropped.
pub(crate) struct DroppedWhenIdle<T: Send + 'static>(ManuallyDrop<T>);

impl<T: Send> DroppedWhenIdle<T> {
    pub(crate) fn new(memory: T) -> Self {
        Self(ManuallyDrop::new(memory))
    }
}

impl<T: Send> std::ops::Deref for DroppedWhenIdle<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Send> Drop for DroppedWhenIdle<T> {
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        close_when_idle(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

/// Closes the imports that have been dropped, if no rank has a call in flight. Returns whether none is left. They hold a peer's
/// memory, so unlike pinned memory they do not wait for the end of all graphs.
pub(crate) fn close_imports() -> bool {
    let ranks;
    let mut process_registry = lock(&REGISTRY);
    if !process_registry.imports.is_empty() {
        ranks = process_registry.ranks();
        while_idle(&ranks, false, || process_registry.imports.clear());
    }
    process_registry.imports.is_empty()
}

/// Unbinds, closes and unpins what has been dropped, as far as that is safe now.
pub(crate) fn tidy() {
    close_imports();
    let ranks;
    let mut process_registry = lock(&REGISTRY);
    process_registry
        .bindings
        .retain(|(control, _)| !(0..control.member_list.size()).all(|rank| control.is_gone(rank)));
    if process_registry.backlog.is_empty() {
        return;
    }
    ranks = process_registry.ranks();
    let fears_graphs = process_registry.backlog.len() < LONG_BACKLOG;
    while_idle(&ranks, fears_graphs, || process_registry.backlog.clear());
}

fn while_idle(ranks: &[Arc<GpuRank>], fears_graphs: bool, work: impl FnOnce()) {
    // While its lock is held, a rank launches nothing. The kernels of one that has failed end by themselves.
    let idle = ranks.iter().filter(|rank| !rank.control().has_failed()).map(|rank| {
        let state = rank.state.try_lock().ok()?;
        // The kernels of a heap record no event of ours, and replays may not.
        let may_wait = rank.is_waiting() || !state.captures.is_empty() && fears_graphs;
        (!may_wait && rank.is_done(state.last_event.event().as_ref()).unwrap_or(true)).then_some(state)
    });
    if let Some(_locks) = idle.collect::<Option<Vec<_>>>() {
        work();
    }
}
