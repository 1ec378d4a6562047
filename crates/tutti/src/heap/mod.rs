//! The symmetric heap: one range of addresses with a part for each rank, which is here called a PE.
//!
//! - `allocator` places allocations, alike on every PE, and `range` has the memory behind them.
//! - `access` checks one-sided calls, and `typed` makes them safe. The CPU's engine and the GPU's carry them
//!   out, and the network's takes them to other hosts.
//! - `team` makes communicators of some PEs, and `remote` has what kernels need to reach other hosts.

mod access;
mod allocator;
pub(crate) mod handles;
mod range;
mod remote;
mod symmetric;
mod team;
mod typed;
mod word;

use std::ffi::c_void;
use std::ops::Range;
use std::sync::{Arc, Mutex};

pub use access::Access;
use tutti_base::sync::lock;
use tutti_base::{Error, Result};
use tutti_control::bootstrap::Bootstrap;
use tutti_plan::{DType, MAX_RANKS, SetupStep};

use crate::api::bytes_of;
use crate::raw::{Allocation, HeapHandle, KernelLaunch, Memory};
use crate::{Communicator, Element};
use allocator::Allocator;
use range::SymmetricRange;
use remote::QueueServer;

pub use team::Team;
pub use tutti_base::op::Compare;
pub use typed::OnHeap;
pub use word::{Atomic, Word};

/// Only addresses are set aside for it.
const USUAL_LIMIT: usize = 128 << 30;
/// The usual alignment, and the offset of the first allocation. It is `Heap::FIRST` in `heap.cuh`.
pub(crate) const FIRST: usize = 256;

/// Memory in which every allocation has the same offset on every rank, or *PE*, and that all PEs can read and write.
///
/// A PE names another's object by its own. The heap grows as needed, and an allocation's place is used again once every
/// PE has dropped it. A failure of the heap's calls, in kernels too, is a failure of its communicator.
///
/// ```
/// use tutti::{Atomic, Compare, Heap, Memory, Symmetric};
///
/// tutti::spawn(2, |comm| {
///     let heap = Heap::new(comm, Memory::Host)?;
///     let (inbox, flag) = (Symmetric::<u8>::in_heap(&heap, 1)?, Symmetric::<u64>::in_heap(&heap, 1)?);
///     heap.put_signal(&inbox, &[heap.pe() as u8], (&flag, 0), Atomic::Set(1), 1 - heap.pe())?;
///     heap.wait_until((&flag, 0), Compare::Equal, 1)?;
///     assert_eq!(inbox.to_vec(), [1 - heap.pe() as u8]);
///     Ok(())
/// })?;
/// # Ok::<(), tutti::Error>(())
/// ```
pub struct Heap<'c> {
    _queue_server: Option<QueueServer>,
    world: Team<'c>,
    /// Unless that is the world.
    node: Option<Team<'c>>,
    range: Arc<SymmetricRange>,
    allocator: Mutex<Allocator>,
    /// The places that have the PEs' own buffers behind them, by ascending offset. It is locked after the allocator.
    buffers: Mutex<Vec<Range<usize>>>,
}

/// An allocation's hold on its place.
pub(crate) struct Region(#[expect(dead_code, reason = "held only to keep the memory")] Arc<SymmetricRange>);

impl<'c> Heap<'c> {
    /// Makes a heap that can grow to 128 GiB for each PE. For GPU memory, every rank must have its GPU.
    ///
    /// All ranks call this together, and it waits for them. If it fails on any it fails on all.
    pub fn new(comm: &'c Communicator, memory: Memory) -> Result<Self> {
        Self::with_limit(comm, memory, USUAL_LIMIT)
    }

    /// [`Self::new`], with room for `limit` bytes on each PE.
    pub fn with_limit(comm: &'c Communicator, memory: Memory, limit: usize) -> Result<Self> {
        if comm.size() > MAX_RANKS {
            return Err(Error::argument(format!("a heap has at most {MAX_RANKS} PEs, not {}", comm.size())));
        }
        let step = if memory == Memory::Host { SetupStep::HostHeap } else { SetupStep::GpuHeap };
        let name = comm.host().and_then(|mut host| {
            host.begin_with(step, format_args!("of at most {limit} bytes")).map(|()| host.calls())
        })?;
        let node = comm.split_off_node()?;
        let mut host = comm.host()?;
        let range = Arc::new(host.within_host(|host| SymmetricRange::new(comm, host, name, memory, limit))?);
        let mut queue_server = None;
        if let Some(rma_client) = comm.rma_client() {
            let served = rma_client.serve(name, range.clone(), |flags| host.keep_unanimous(flags));
            queue_server = host.agree(served.and_then(|()| QueueServer::start(comm, rma_client, &range)))?;
        }
        drop(host);
        let node = node.map(|node| Team::node(node, range.clone())).transpose()?;
        Ok(Self {
            world: Team::world(comm, range.clone())?,
            _queue_server: queue_server,
            node,
            range,
            allocator: Mutex::default(),
            buffers: Mutex::default(),
        })
    }

    /// This PE, which is the communicator's rank.
    pub fn pe(&self) -> usize {
        self.range.pe
    }

    /// The number of PEs.
    pub fn pes(&self) -> usize {
        self.range.pes
    }

    /// The team of all PEs, whose communicator is the heap's.
    pub fn world(&self) -> &Team<'c> {
        &self.world
    }

    /// The team of the PEs on this host.
    pub fn node(&self) -> &Team<'c> {
        self.node.as_ref().unwrap_or(&self.world)
    }

    /// The memory that the heap has taken for this PE so far.
    pub fn backed_bytes(&self) -> usize {
        self.range.backed()
    }

    /// Allocates `bytes` of zeros on every PE, aligned to `alignment` and to at least 256 bytes. The alignment is a
    /// power of two, up to a page of the heap's memory.
    ///
    /// All PEs call this together with the same arguments, and it waits for them. If the heap is exhausted it fails on
    /// all, and still works: with `OutOfMemory`.
    pub fn allocate(&self, bytes: usize, alignment: usize) -> Result<Allocation> {
        self.allocate_as(bytes, DType::U8, alignment)
    }

    pub(crate) fn allocate_elements<T: Element>(&self, len: usize, memory: Memory) -> Result<Allocation> {
        if memory != self.range.memory() {
            let cure = "use `Symmetric` for one in host memory, and `GpuSymmetric` for one in GPU memory";
            return Err(Error::argument(format!("the heap has another kind of memory; {cure}")));
        }
        self.allocate_as(bytes_of::<T>(len)?, T::DTYPE, align_of::<T>())
    }

    fn allocate_as(&self, bytes: usize, dtype: DType, alignment: usize) -> Result<Allocation> {
        if !alignment.is_power_of_two() || alignment > self.range.page {
            let page = self.range.page;
            return Err(Error::argument(format!(
                "the alignment {alignment} is not a power of two up to {page}"
            )));
        }
        let alignment = alignment.max(FIRST);
        let mut host = self.world.host()?;
        let mut allocator = lock(&self.allocator);
        let count = bytes / dtype.size();
        host.begin_with(
            SetupStep::HeapAllocate,
            format_args!(
                "{dtype} x {count}, aligned to {alignment}, in the heap of call {}",
                self.range.name
            ),
        )?;
        self.release_dropped(&mut *host, &mut allocator)?;
        let offsets = allocator.find_room(bytes, alignment, FIRST + self.range.limit).ok_or_else(|| {
            let (used, limit) = (allocator.used(), self.range.limit);
            Error::out_of_memory(format!(
                "the symmetric heap is exhausted: it has no room for {bytes} bytes beside the {used} in use, within \
                 its limit of {limit} for each PE"
            ))
        })?;
        host.within_host(|host| self.range.open(host, offsets.clone()))?;
        Ok(self.record(&mut allocator, offsets, bytes))
    }

    fn record(&self, allocator: &mut Allocator, offsets: Range<usize>, bytes: usize) -> Allocation {
        let start = self.range.own + offsets.start;
        let region = Arc::new(Region(self.range.clone()));
        allocator.record(offsets, &region);
        Allocation::in_heap(start, bytes, self.pe(), self.node().pes().into(), self.range.stride, region)
    }

    /// Maps a GPU buffer of every PE's into the heap, at one offset. The result is a second address for the same bytes.
    ///
    /// Each buffer must be one whole, exportable allocation of CUDA's virtual memory, such as a [`Shareable`](crate::raw::Shareable) of
    /// whole pages. The heap holds that memory until all PEs have dropped the result, and then allocated or [reclaimed](Self::reclaim).
    /// All PEs call this together with the same size, and it waits for them.
    ///
    /// # Safety
    /// Until the result is dropped, any PE may write the buffer at any time.
    pub unsafe fn register(&self, start: *mut c_void, bytes: usize) -> Result<Allocation> {
        self.range.gpu()?;
        let mut host = self.world.host()?;
        let mut allocator = lock(&self.allocator);
        host.begin_with(
            SetupStep::HeapRegister,
            format_args!("{bytes} bytes, in the heap of call {}", self.range.name),
        )?;
        self.release_dropped(&mut *host, &mut allocator)?;
        let no_room =
            || Error::out_of_memory(format!("the symmetric heap has no room for a buffer of {bytes} bytes"));
        let offsets = host.agree(self.range.room_for_buffer(bytes).ok_or_else(no_room))?;
        // Each host's heap may have grown by another amount.
        if host.all_gather(Ok(offsets.start))?.iter().any(|other| *other != offsets.start) {
            return Err(Error::usage(
                "a buffer cannot be mapped once some host's heap has run short of memory",
            ));
        }
        let buffer = start.addr()..start.addr().saturating_add(bytes);
        let mapped = host.within_host(|node| self.range.map_buffer(node, buffer));
        // It may have been mapped on this host alone.
        if self.range.backed() == offsets.end {
            lock(&self.buffers).push(offsets.clone());
        }
        mapped.map(|()| self.record(&mut allocator, offsets, bytes))
    }

    /// Frees the places that all PEs have dropped, as each allocation does first, and so lets go of [registered](Self::register) buffers.
    ///
    /// All PEs call this together, and it waits for them.
    pub fn reclaim(&self) -> Result<()> {
        let mut host = self.world.host()?;
        let mut allocator = lock(&self.allocator);
        host.begin_with(SetupStep::HeapReclaim, format_args!("in the heap of call {}", self.range.name))?;
        self.release_dropped(&mut *host, &mut allocator)
    }

    fn release_dropped(&self, host: &mut Bootstrap, allocator: &mut Allocator) -> Result<()> {
        let mut dropped = allocator.dropped();
        if matches!(&self.range.backing, range::Backing::Gpu(gpu) if gpu.is_busy()) {
            dropped.fill(false);
        }
        host.keep_unanimous(&mut dropped)?;
        allocator.release(&dropped);
        if self.range.memory() == Memory::Host {
            return Ok(());
        }
        let unmap = |node: &mut Bootstrap| {
            let mut buffers = lock(&self.buffers);
            while let Some(at) = buffers.iter().rposition(|offsets| !allocator.has(offsets)) {
                self.range.unmap_buffer(node, buffers[at].clone())?;
                buffers.remove(at);
            }
            Ok(())
        };
        host.within_host(unmap)
    }

    /// Where `pe` has the byte that this PE has at `object`, for plain loads and stores. It must be on this host.
    pub fn peer(&self, object: *const c_void, pe: usize) -> Result<*mut c_void> {
        let address = self.range.locate(object.addr(), 1, pe)?;
        let elsewhere = || {
            Error::argument(format!("PE {pe} is on another host, so only puts, gets and atomics reach it"))
        };
        self.range
            .local_rank(pe)
            .map(|_| std::ptr::with_exposed_provenance_mut(address))
            .ok_or_else(elsewhere)
    }

    /// Makes this thread's earlier puts, atomics and stores land before its later ones.
    pub fn fence(&self) {
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
    }

    /// Completes the calls that were made on the host, [non-blocking](Access::nonblocking) ones too. Those on a stream
    /// are complete when it has passed them.
    pub fn quiet(&self) -> Result<()> {
        self.fence();
        self.world.check()?;
        self.range.gpu().map_or(Ok(()), |gpu| gpu.finish())
    }

    /// What kernels take as a `tutti::Heap`. It is valid while the heap lives. See [`device_header`](crate::device_header).
    pub fn handle(&self) -> Result<HeapHandle> {
        Ok(HeapHandle(self.range.gpu()?.handle()))
    }

    /// The most blocks of a `CUfunction` that can run at once beside as many of each other PE on this GPU.
    ///
    /// # Safety
    /// The function must be loaded in the GPU's primary context.
    pub unsafe fn resident_blocks(
        &self,
        function: *mut c_void,
        threads: u32,
        shared_bytes: u32,
    ) -> Result<u64> {
        // SAFETY: the function is loaded.
        unsafe { self.range.gpu()?.resident_blocks(function, threads, shared_bytes) }
    }

    /// Launches a kernel that waits for other PEs, unless its grid exceeds [`Self::resident_blocks`]. The launch is
    /// cooperative, except for PEs that are threads on one GPU.
    ///
    /// # Safety
    /// As for `cuLaunchKernel`. The heap and the teams that the kernel uses must outlive it.
    pub unsafe fn launch(&self, launch: &KernelLaunch, stream: *mut c_void) -> Result<()> {
        self.world.check()?;
        // SAFETY: the stream is live, and the function and its arguments are the caller's.
        unsafe { self.range.gpu()?.launch(launch, tutti_hal::Stream::from_raw(stream)) }
    }
}

impl std::fmt::Debug for Heap<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "Heap(PE {} of {}, {} bytes of {:?} memory)",
            self.pe(),
            self.pes(),
            self.backed_bytes(),
            self.range.memory()
        )
    }
}
