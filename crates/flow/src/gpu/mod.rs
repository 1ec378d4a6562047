//! The GPUs. Their streams, events, memory and kernels are kept for the whole process, so that a context is cheap.
//!
//! - `streams` places steps on streams and orders them with events, and `graph` captures that. `retired` destroys graphs.
//! - `memory` is the cache of allocations, and `kernel` has what users launch.

mod graph;
mod kernel;
mod memory;
pub(crate) mod retired;
mod streams;

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::Mutex;

pub(crate) use graph::{Control, Decision, Graph};
pub(crate) use kernel::{Argument, half_and_heap_types, source_name};
pub use kernel::{Kernel, Launch};
pub(crate) use memory::Allocation;
pub use memory::release_memory;
pub(crate) use streams::{Mark, Role, StreamPool};

use crate::{Result, lock};
use tutti_hal::{Device, Event, OwnStream};

/// A `CUstream`. A step on the host is given a null one.
pub(crate) type RawStream = *mut c_void;

static GPUS: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());

pub(crate) struct Gpu {
    pub(crate) ordinal: usize,
    pub(crate) device: &'static Device,
    idle_streams: Mutex<Vec<OwnStream>>,
    spare_events: Mutex<Vec<Event>>,
    /// Of its own memory, and of pinned host memory.
    caches: [Mutex<memory::Cache>; 2],
    /// By name and source.
    kernels: Mutex<HashMap<(String, String), usize>>,
}

impl Gpu {
    pub(crate) fn get(ordinal: usize) -> Result<&'static Self> {
        let mut gpus = lock(&GPUS);
        if let Some(gpu) = gpus.iter().find(|gpu| gpu.ordinal == ordinal) {
            return Ok(gpu);
        }
        let device = Device::get(ordinal)?;
        device.vendor().must_be_nvidia("a task on a GPU")?;
        let gpu = Box::leak(Box::new(Self {
            ordinal,
            device,
            idle_streams: Mutex::default(),
            spare_events: Mutex::default(),
            caches: Default::default(),
            kernels: Mutex::default(),
        }));
        for peer in gpus.iter() {
            // Without it, the driver copies between the two through host memory, which is only slower.
            let _ = gpu.device.enable_peer_access(peer.device);
            let _ = peer.device.enable_peer_access(gpu.device);
        }
        gpus.push(gpu);
        Ok(gpu)
    }

    fn take_stream(&self) -> Result<OwnStream> {
        let idle = lock(&self.idle_streams).pop();
        Ok(idle.map_or_else(|| OwnStream::new(self.device), Ok)?)
    }

    /// Has `enqueue` add work to a stream that nothing else uses, and waits for that.
    pub(crate) fn run_now(&self, enqueue: impl FnOnce(tutti_hal::Stream) -> tutti::Result<()>) -> Result<()> {
        let _current = self.device.enter()?;
        let stream = self.take_stream()?;
        let outcome = enqueue(stream.handle()).and(stream.handle().synchronize(self.device));
        lock(&self.idle_streams).push(stream);
        Ok(outcome?)
    }
}

/// The CUDA stream that a GPU task puts all its work on. The GPU's context is current while the task's body runs.
///
/// The body must not wait for the stream, which may be capturing.
#[derive(Debug)]
pub struct Stream {
    raw: RawStream,
    gpu: usize,
}

impl Stream {
    pub(crate) fn new(raw: RawStream, gpu: usize) -> Self {
        Self { raw, gpu }
    }

    /// The `CUstream` or `cudaStream_t`, for any library's calls.
    pub fn raw(&self) -> *mut c_void {
        self.raw
    }

    /// Its GPU's CUDA ordinal.
    pub fn gpu(&self) -> usize {
        self.gpu
    }
}
