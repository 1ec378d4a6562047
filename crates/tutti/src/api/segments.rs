//! GPU memory that belongs to no communicator, and that peers in other processes may map.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Mutex;

use tutti_base::Result;
use tutti_base::sync::lock;

use super::memory::to_register;

/// Those that have been given out by their addresses.
static RAW: Mutex<BTreeMap<usize, Shareable>> = Mutex::new(BTreeMap::new());

/// GPU memory that belongs to no communicator. Peers in other processes map it when a large call first uses it, and later calls go direct.
///
/// It is not zeroed. No call or kernel may be using it when it is dropped.
pub struct Shareable(tutti_gpu::Shareable);

impl Shareable {
    /// Allocates at least `bytes` on a GPU.
    pub fn new(device: usize, bytes: usize) -> Result<Self> {
        tutti_gpu::Shareable::new(device, bytes).map(Self)
    }

    /// The first byte, aligned to a page.
    pub fn as_ptr(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0.start())
    }

    /// Keeps it allocated until [`Self::from_raw`] takes it back.
    pub fn into_raw(self) -> *mut c_void {
        let start = self.as_ptr();
        lock(&RAW).insert(start.addr(), self);
        start
    }

    /// It is `None` for an address that [`Self::into_raw`] has not given, or that has been taken back.
    pub fn from_raw(start: *mut c_void) -> Option<Self> {
        lock(&RAW).remove(&start.addr())
    }
}

/// For an allocator: registers one of its segments with all communicators, present and future. It waits for nobody.
///
/// Peers map the parts that large calls use. A segment is whole allocations, from `cudaMalloc` or of virtual memory.
///
/// # Safety
/// The addresses must keep their memory until they are deregistered.
pub unsafe fn register_segment(device: usize, start: *mut c_void, bytes: usize) -> Result<()> {
    to_register(start, bytes).map(|addresses| tutti_gpu::register_segment(device, addresses))
}

/// Has peers unmap any part of the registered segments. If they had mapped some, it waits up to a second for the calls in flight.
///
/// They unmap virtual memory at once. Memory from `cudaMalloc` stays in use until their GPUs have no call that waits.
pub fn deregister_segment(device: usize, start: *mut c_void, bytes: usize) -> Result<()> {
    to_register(start, bytes).map(|addresses| tutti_gpu::deregister_segment(device, addresses))
}
