//! Untyped memory that peers can reach.

use std::ffi::c_void;
use std::ops::Range;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

use tutti_base::{Error, Result};

use crate::Communicator;

/// A kind of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Memory {
    /// For host calls.
    Host,
    /// On this rank's GPU.
    Gpu,
}

/// This rank's part of a symmetric allocation, from [`Communicator::allocate`] or [`Heap::allocate`](crate::Heap::allocate).
///
/// Dropping it waits for nothing. A communicator keeps the memory that it allocated for its calls in flight, and a graph
/// for as long as that lives. Nothing keeps it for the caller's own kernels, or keeps a heap from using it again.
pub struct Allocation {
    start: usize,
    len: usize,
    rank: usize,
    /// Those whose parts are mapped. Each lies `stride` after the one before.
    ranks: Vec<usize>,
    stride: usize,
    _owner: Owner,
}

#[expect(dead_code, reason = "held only to keep the memory")]
enum Owner {
    Host(Arc<tutti_control::bootstrap::Window>),
    Gpu(tutti_gpu::Part),
    Heap(Arc<dyn Send + Sync>),
}

// Nothing looks inside it.
impl UnwindSafe for Owner {}
impl RefUnwindSafe for Owner {}

impl Allocation {
    pub(crate) fn in_heap(
        start: usize,
        len: usize,
        rank: usize,
        ranks: Vec<usize>,
        stride: usize,
        lease: Arc<dyn Send + Sync>,
    ) -> Self {
        Self { start, len, rank, ranks, stride, _owner: Owner::Heap(lease) }
    }

    /// The first byte of a rank's part, for this rank's own loads and stores, or its kernels'. Only the parts on this host are mapped, and
    /// on an AMD GPU only the rank's own.
    pub fn peer(&self, rank: usize) -> Option<*mut c_void> {
        let offset = |rank| self.ranks.binary_search(&rank).ok().map(|place| place * self.stride);
        Some(self.as_ptr().wrapping_byte_sub(offset(self.rank)?).wrapping_byte_add(offset(rank)?))
    }

    /// The first byte. Outside a heap, it is aligned to a page.
    pub fn as_ptr(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.start)
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl std::fmt::Debug for Allocation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Allocation({} bytes at {:#x})", self.len, self.start)
    }
}

/// Keeps a buffer [registered](Communicator::register). Dropping it is like dropping an [`Allocation`].
pub struct Registration(#[expect(dead_code, reason = "held only to keep the mapping")] Box<dyn Send + Sync>);

// Nothing looks inside it.
impl UnwindSafe for Registration {}
impl RefUnwindSafe for Registration {}

/// What a communicator holds in its rank's GPU, from [`Communicator::gpu_memory`]. Its users' allocations are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuMemory {
    /// The bytes that [`Communicator::suspend`] releases, or has released.
    pub suspendable: usize,
    /// The bytes that it keeps.
    pub persistent: usize,
    /// Whether the communicator is suspended.
    pub is_suspended: bool,
}

pub(super) fn to_register(start: *mut c_void, bytes: usize) -> Result<Range<usize>> {
    let end = if bytes > 0 && !start.is_null() { start.addr().checked_add(bytes) } else { None };
    let end =
        end.ok_or_else(|| Error::argument(format!("{bytes} bytes at {start:?} are no buffer to register")))?;
    Ok(start.addr()..end)
}

impl Communicator {
    /// Waits for this rank's GPU calls, replayed ones too, and gives most of its GPU scratch back to the driver.
    ///
    /// All ranks call this together, and it waits for them. Until [`Self::resume`], calls on streams are refused, and a replay
    /// of a graph with its calls fails the communicator. Host calls, allocations and heaps' memory are not affected.
    pub fn suspend(&self) -> Result<()> {
        self.gpu()?.suspend(&mut *self.host()?)
    }

    /// Undoes [`Self::suspend`]. Graphs that were captured before that work again.
    ///
    /// All ranks call this together, and it waits for them. If a GPU lacks the memory it fails on all, and they can try again.
    pub fn resume(&self) -> Result<()> {
        self.gpu()?.resume(&mut *self.host()?)
    }

    /// What it holds in this rank's GPU.
    pub fn gpu_memory(&self) -> GpuMemory {
        self.attached_gpu().map_or_else(GpuMemory::default, |gpu| {
            let (all, suspendable) = gpu.gpu_bytes();
            GpuMemory { suspendable, persistent: all - suspendable, is_suspended: gpu.is_suspended() }
        })
    }

    /// Lets large calls on a GPU buffer go direct between processes. It may be from `cudaMalloc`, or virtual memory that can be
    /// exported. Otherwise nothing changes.
    ///
    /// All ranks call this together, each with a buffer of its own, and it waits for them. If each lies within one allocation of
    /// virtual memory, such as a [`Shareable`](crate::raw::Shareable), they are then as good as memory from [`Self::allocate`].
    ///
    /// # Safety
    /// The buffer must stay allocated until the result is dropped.
    pub unsafe fn register(&self, start: *mut c_void, bytes: usize) -> Result<Registration> {
        let buffer = to_register(start, bytes)?;
        self.gpu()?.register(&mut *self.host()?, buffer).map(Registration)
    }

    /// Like [`Self::register`], for this rank alone, as `ncclCommRegister` is. It waits for no peer, and any thread may call it.
    ///
    /// Peers map the buffer when a large call first uses it. Calls are staged until all ranks' buffers have been mapped.
    ///
    /// # Safety
    /// The buffer must stay allocated until the result is dropped.
    pub unsafe fn register_local(&self, start: *mut c_void, bytes: usize) -> Result<Registration> {
        let buffer = to_register(start, bytes)?;
        Ok(Registration(Box::new(self.gpu()?.register_locally(buffer, false))))
    }

    /// Allocates `bytes` of zeroed memory on every rank, which all ranks can reach.
    ///
    /// Between processes, a large call is fastest when all ranks take their inputs from one such allocation, and
    /// their outputs from one, at any offsets. All ranks call this together with the same size, and it waits for
    /// them. If it fails on any rank it fails on all, and the communicator still works.
    pub fn allocate(&self, bytes: usize, memory: Memory) -> Result<Allocation> {
        let (start, stride, _owner) = match memory {
            Memory::Host => {
                let mut host = self.host()?;
                let window = host.allocate(bytes)?;
                self.adopt(&mut host, &window);
                (
                    window.addresses().start + self.local_rank() * window.stride,
                    window.stride,
                    Owner::Host(window),
                )
            }
            Memory::Gpu => {
                let part = self.gpu()?.allocate(&mut *self.host()?, bytes)?;
                (part.start(), part.stride(), Owner::Gpu(part))
            }
        };
        let ranks = (0..self.node_group().size())
            .map(|local_rank| self.node_group().control.name(local_rank))
            .filter(|rank| stride != 0 || *rank == self.rank())
            .collect();
        Ok(Allocation { start, len: bytes, rank: self.rank(), ranks, stride, _owner })
    }
}
