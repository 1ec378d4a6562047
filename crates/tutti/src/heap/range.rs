//! A heap's addresses, and the memory that is put behind them as it grows.

use std::ops::Range;
use std::sync::atomic::{
    AtomicUsize,
    Ordering::{Acquire, Relaxed, Release},
};
use std::sync::{Arc, Weak};

use tutti_base::op::{Kind, Packer, RmaOp};
use tutti_base::{Error, Result};
use tutti_control::bootstrap::{self, Bootstrap};
use tutti_control::node::{NodeGroup, no_such_pe, outside_heap};

use super::FIRST;
use crate::Communicator;
use crate::raw::Memory;
use tutti_net::RmaClient;

/// Sizes are multiples of this, or of a larger page.
const GRANULE: usize = 2 << 20;
/// A heap grows by a quarter more than it needs, so that it seldom does, but by no more than this.
const MOST_SPARE: usize = 256 << 20;

pub(super) enum Backing {
    Host(Arc<bootstrap::Window>),
    Gpu(Box<tutti_gpu::HeapMemory>),
}

/// One PE's view of the parts on its host. Only an allocation changes it, under the heap's lock.
pub(super) struct SymmetricRange {
    pub(super) backing: Backing,
    /// The number of the call that made it.
    pub(super) name: u64,
    /// Across hosts, what serves it. That holds this range.
    pub(super) rma_client: Option<Weak<RmaClient>>,
    pub(super) pe: usize,
    pub(super) pes: usize,
    /// Where each PE's part lies in the range, unless it is on another host.
    local_ranks: Vec<Option<usize>>,
    /// That of the PEs on this host, whose status blocks have their futex words.
    pub(super) node_group: Arc<NodeGroup>,
    /// The start of this PE's part.
    pub(super) own: usize,
    pub(super) limit: usize,
    pub(super) page: usize,
    pub(super) stride: usize,
    /// The offset up to which there is memory.
    backed: AtomicUsize,
    /// The offset up to which there have been allocations.
    end: AtomicUsize,
}

impl SymmetricRange {
    /// The PEs of one host call this together.
    pub(super) fn new(
        comm: &Communicator,
        bootstrap: &mut Bootstrap,
        name: u64,
        memory: Memory,
        limit: usize,
    ) -> Result<Self> {
        let (pe, pes) = (comm.local_rank(), comm.node_group().size());
        let gpu = (memory == Memory::Gpu).then(|| comm.gpu()).transpose()?;
        let page = gpu.map_or(rustix::param::page_size(), |gpu| gpu.page());
        let stride = limit.checked_add(FIRST).and_then(|end| end.checked_next_multiple_of(page.max(GRANULE)));
        let stride = stride.filter(|stride| stride.checked_mul(pes).is_some_and(|all| all < 1 << 56));
        let stride =
            stride.ok_or_else(|| Error::argument(format!("{limit} bytes for each PE is too much")))?;
        let (own, backing) = match gpu {
            None => bootstrap
                .reserve_window(stride)
                .map(|window| (window.addresses().start + pe * stride, Backing::Host(window)))?,
            Some(gpu) => tutti_gpu::HeapMemory::new(gpu, comm.size(), bootstrap, stride)
                .map(|memory| (memory.own(), Backing::Gpu(Box::new(memory))))?,
        };
        let local_rank = |pe| comm.node_group().control.local_rank(pe);
        let (pe, pes) = (comm.rank(), comm.size());
        let node_group = comm.node_group().clone();
        let range = Self {
            backing,
            name,
            rma_client: comm.rma_client().map(Arc::downgrade),
            pe,
            pes,
            local_ranks: (0..pes).map(local_rank).collect(),
            node_group,
            own,
            limit,
            page,
            stride,
            backed: Default::default(),
            end: Default::default(),
        };
        range.open(bootstrap, 0..FIRST)?;
        bootstrap
            .agree(range.gpu().map_or(Ok(()), |gpu| gpu.note_local_ranks(&range.local_ranks)))
            .map(|()| range)
    }

    pub(super) fn memory(&self) -> Memory {
        if self.gpu().is_ok() { Memory::Gpu } else { Memory::Host }
    }

    #[inline]
    pub(super) fn gpu(&self) -> Result<&tutti_gpu::HeapMemory> {
        match &self.backing {
            Backing::Gpu(memory) => Ok(memory),
            Backing::Host(_) => {
                Err(Error::argument("the heap is in host memory, so it serves no stream or kernel"))
            }
        }
    }

    /// What moves this PE's side of its own calls to other hosts, if the CPU cannot.
    pub(super) fn own_packer(&self) -> Option<&dyn Packer> {
        if let Backing::Gpu(gpu) = &self.backing { Some(&**gpu) } else { None }
    }

    fn incoming(&self) -> Option<&tutti_gpu::IncomingRma> {
        if let Backing::Gpu(gpu) = &self.backing { gpu.incoming.as_ref() } else { None }
    }

    pub(super) fn backed(&self) -> usize {
        self.backed.load(Acquire)
    }

    /// Makes these offsets zeros on every PE. Nobody may be using them. All PEs call this together.
    pub(super) fn open(&self, bootstrap: &mut Bootstrap, offsets: Range<usize>) -> Result<()> {
        if offsets.end > self.backed() {
            let up_to =
                |end: usize| self.backed()..end.next_multiple_of(self.page.max(GRANULE)).min(self.stride);
            let needed = up_to(offsets.end);
            let ample = up_to(offsets.end + (self.backed() / 4).min(MOST_SPARE));
            self.grow(bootstrap, ample.clone())
                .or_else(|error| if needed == ample { Err(error) } else { self.grow(bootstrap, needed) })
                .map_err(|error| error.about("the symmetric heap is exhausted"))?;
        }
        let old_end = self.end.load(Relaxed);
        let end = self.end.load(Relaxed).max(offsets.end);
        let cleared = match &self.backing {
            Backing::Gpu(memory) => memory.clear(offsets, end),
            Backing::Host(_) => {
                let used = offsets.start..offsets.end.min(old_end);
                // SAFETY: the bytes are mapped, and nobody uses them.
                unsafe {
                    std::ptr::with_exposed_provenance_mut::<u8>(self.own + used.start)
                        .write_bytes(0, used.len())
                };
                Ok(())
            }
        };
        // No PE may put before its target has cleared the place.
        bootstrap.agree(cleared).map(|()| self.end.store(end, Relaxed))
    }

    /// The offsets that a buffer of so many bytes would be mapped at.
    pub(super) fn room_for_buffer(&self, bytes: usize) -> Option<Range<usize>> {
        Some(self.backed()..self.backed().checked_add(bytes)?).filter(|offsets| offsets.end <= self.stride)
    }

    /// Maps each PE's buffer at the end of its part. All PEs call this together.
    pub(super) fn map_buffer(&self, bootstrap: &mut Bootstrap, buffer: Range<usize>) -> Result<()> {
        let gpu = self.gpu()?;
        let end = self.backed() + buffer.len();
        gpu.extend_with(bootstrap, self.backed(), buffer)?;
        self.set_end(bootstrap, end)
    }

    /// Takes buffers out again, and leaves no gap without memory. All PEs call this together.
    pub(super) fn unmap_buffer(&self, bootstrap: &mut Bootstrap, offsets: Range<usize>) -> Result<()> {
        let gpu = self.gpu()?;
        let is_last = offsets.end == self.backed();
        if is_last {
            self.set_end(bootstrap, offsets.start)?;
        }
        gpu.release(bootstrap, offsets.clone());
        if is_last { bootstrap.agree(Ok(())) } else { gpu.extend(bootstrap, offsets) }
    }

    fn set_end(&self, bootstrap: &mut Bootstrap, end: usize) -> Result<()> {
        self.backed.store(end, Release);
        self.end.store(end, Relaxed);
        bootstrap.agree(self.gpu().and_then(|gpu| gpu.clear(end..end, end)))
    }

    fn grow(&self, bootstrap: &mut Bootstrap, offsets: Range<usize>) -> Result<()> {
        match &self.backing {
            // SAFETY: the offsets lie within a part, and beyond its memory.
            Backing::Host(window) => unsafe { bootstrap.extend_window(window, offsets.clone()) },
            Backing::Gpu(memory) => memory.extend(bootstrap, offsets.clone()),
        }
        .map(|()| self.backed.store(offsets.end, Release))
    }

    /// The local rank of a PE that is on this host.
    #[inline]
    pub(super) fn local_rank(&self, pe: usize) -> Option<usize> {
        self.local_ranks.get(pe).copied().flatten()
    }

    /// Where `pe` has the bytes that this PE has at `address`. For a PE on another host, that is their offset in its part.
    #[inline]
    pub(super) fn locate(&self, address: usize, bytes: usize, pe: usize) -> Result<usize> {
        let offset = address.wrapping_sub(self.own);
        let end = self.end.load(Relaxed);
        if pe >= self.pes {
            return Err(no_such_pe(pe as i64, self.pes));
        }
        if bytes > 0 && !((FIRST..end).contains(&offset) && bytes <= end - offset) {
            return Err(outside_heap(address, bytes));
        }
        let local_ranks = self.local_rank(pe).zip(self.local_rank(self.pe));
        Ok(local_ranks.map_or(offset, |(theirs, own)| {
            address.wrapping_add(theirs.wrapping_sub(own).wrapping_mul(self.stride))
        }))
    }
}

impl tutti_net::Part for SymmetricRange {
    /// A peer may use an allocation before this PE has returned from making it, so the bound is the memory's.
    fn addresses(&self) -> Range<usize> {
        self.own..self.own + self.backed()
    }

    fn packer(&self) -> Option<&dyn Packer> {
        Some(self.incoming()?)
    }

    unsafe fn run(&self, rma_op: &RmaOp, writes: bool) -> Result<u64> {
        // SAFETY: the addresses are valid, and in the kind of memory that backs the heap.
        unsafe {
            match &self.backing {
                Backing::Host(_) => Ok(tutti_cpu::heap::run(
                    &self.node_group,
                    rma_op,
                    if writes { self.local_rank(self.pe) } else { None },
                )),
                // The packer has made the copy, and nothing sleeps on a GPU's words.
                Backing::Gpu(_) if rma_op.kind == Kind::Copy => Ok(0),
                Backing::Gpu(_) => {
                    self.incoming().ok_or_else(|| Error::usage("the heap is on one host"))?.fetch(rma_op)
                }
            }
        }
    }
}
