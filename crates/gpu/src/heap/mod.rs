//! A heap in GPU memory: its window, and the handles through which kernels find it.
//!
//! - `rma` makes one-sided calls on streams through `rma_kernel`, and `launch` starts users' kernels.
//! - `team` has a team's scratch.
//! - `bounce_buffer` brings data to the host for PEs on other hosts, and `remote_queue` takes kernels' calls there.
//! - `incoming` makes the calls of other hosts.

mod bounce_buffer;
mod incoming;
mod launch;
mod remote_queue;
mod rma;
mod rma_kernel;
mod team;

use std::ops::Range;
use std::sync::{Arc, Mutex};

pub use incoming::IncomingRma;
pub use remote_queue::RemoteQueue;
pub(super) use rma::RmaEvents;
pub use team::TeamMemory;

use tutti_base::op::{DevicePtr, Ptr};
use tutti_base::wait::Backoff;
use tutti_base::{Error, ErrorKind, Result};
use tutti_control::bootstrap::Bootstrap;
use tutti_hal::OwnStream;

use crate::abi::HeapHandle;
use crate::scratch::PeerAccess;
use crate::window::Window;
use crate::{GRACE, GpuRank};
use bounce_buffer::BounceBuffer;
use rma_kernel::RmaKernel;

/// Where in a part kernels find each PE's local rank: `Heap::LOCAL_RANKS_AT` in `heap.cuh`.
const LOCAL_RANKS_AT: usize = 128;

pub struct HeapMemory {
    /// For calls on the host.
    stream: OwnStream,
    /// Held while the part's word for an atomic's old value is in use.
    fetching: Mutex<()>,
    kernel: RmaKernel,
    window: Arc<Window>,
    rank: Arc<GpuRank>,
    /// There is one of each of these three across hosts.
    pub remote_queue: Option<Arc<RemoteQueue>>,
    pub incoming: Option<IncomingRma>,
    bounce_buffer: Option<Mutex<BounceBuffer>>,
}

impl HeapMemory {
    /// Sets aside `stride` addresses for each PE of a host. Those call this together.
    pub fn new(rank: &Arc<GpuRank>, pes: usize, bootstrap: &mut Bootstrap, stride: usize) -> Result<Self> {
        let shared = &rank.shared;
        let comm = &rank.shared.comm;
        let spans_hosts = rank.proxy.get().is_some();
        rank.device.vendor().must_be_nvidia("a heap in GPU memory")?;
        if shared.access == PeerAccess::None {
            let message = "a heap in GPU memory needs peer access between all its GPUs; `tutti doctor` shows which have it";
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        let window = Window::reserve(bootstrap, &shared.topology, stride)?;
        let window = bootstrap.share(Ok(window))?;
        let first = if spans_hosts { rank.rank } else { 0 };
        let equip = || {
            let new_queue = || RemoteQueue::new(rank.device, shared.node_group.control.clone()).map(Arc::new);
            let remote_queue = spans_hosts.then(new_queue).transpose()?;
            let handle = HeapHandle {
                own: window.part(rank.rank),
                scratch: comm.scratch + first * comm.scratch_stride,
                abort_flag: comm.abort_flag,
                statuses: comm.statuses + first * comm.status_stride as usize,
                queue: remote_queue.as_ref().map_or(DevicePtr::NULL, |queue| queue.start()),
                stride,
                scratch_stride: if spans_hosts { 0 } else { comm.scratch_stride },
                status_stride: if spans_hosts { 0 } else { comm.status_stride },
                me: rank.name() as u8,
                ranks: pes as u8,
                spans_gpus: shared.comm.spans_gpus,
                on_host: rank.rank as u8,
                has_atomics: (shared.access == PeerAccess::Atomics || !shared.topology.spans_gpus()).into(),
            };
            let (kernel, stream) = (RmaKernel::load(rank.device, handle)?, OwnStream::urgent(rank.device)?);
            Ok(Self {
                incoming: spans_hosts.then(|| IncomingRma::new(rank, kernel)).transpose()?,
                bounce_buffer: spans_hosts
                    .then(|| BounceBuffer::new(rank.device).map(Mutex::new))
                    .transpose()?,
                stream,
                fetching: Mutex::new(()),
                kernel,
                window: window.clone(),
                rank: rank.clone(),
                remote_queue,
            })
        };
        bootstrap.agree(equip())
    }

    pub fn handle(&self) -> HeapHandle {
        self.kernel.handle
    }

    pub fn own(&self) -> usize {
        self.handle().own.addr()
    }

    /// Puts memory behind these offsets of every part. All PEs call this together.
    pub fn extend(&self, bootstrap: &mut Bootstrap, offsets: Range<usize>) -> Result<()> {
        self.window.extend(bootstrap, &self.rank.shared.topology, offsets)
    }

    /// The same with a whole allocation of each PE's own.
    pub fn extend_with(&self, bootstrap: &mut Bootstrap, offset: usize, buffer: Range<usize>) -> Result<()> {
        self.window.extend_with(bootstrap, &self.rank.shared.topology, offset, buffer)
    }

    /// Undoes that, once no PE uses the offsets.
    pub fn release(&self, bootstrap: &Bootstrap, offsets: Range<usize>) {
        if bootstrap.is_leader() {
            self.window.release(offsets);
        }
    }

    /// Zeroes some offsets that nobody uses, and tells kernels where allocations `end`.
    pub fn clear(&self, offsets: Range<usize>, end: usize) -> Result<()> {
        let _current = self.rank.device.enter_beside_captures()?;
        // SAFETY: the offsets lie in this PE's memory.
        unsafe { self.stream.zero(self.handle().own + offsets.start, offsets.len()) }?;
        self.write_head(0, &end.to_ne_bytes())
    }

    /// Tells kernels where in the range each PE's part is, unless that is on another host.
    pub fn note_local_ranks(&self, local_ranks: &[Option<usize>]) -> Result<()> {
        self.write_head(
            LOCAL_RANKS_AT,
            &Vec::from_iter(
                local_ranks
                    .iter()
                    .map(|local_rank| local_rank.map_or(u8::MAX, |local_rank| local_rank as u8)),
            ),
        )
    }

    fn write_head(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let device = self.rank.device;
        let from = bytes.as_ptr().expose_provenance();
        let _current = device.enter_beside_captures()?;
        // SAFETY: it lies before this PE's first allocation, and the copy is waited for.
        unsafe { self.stream.handle().copy(device, self.own() + offset, from, bytes.len()) }?;
        self.finish()
    }

    /// Waits for the calls that were made on the host.
    pub fn finish(&self) -> Result<()> {
        self.stream.finish(self.rank.timeout)
    }
}

/// A context that reports an error runs nothing more.
fn falls_idle(stream: &OwnStream) -> bool {
    !stream.finish(GRACE).is_err_and(|error| error.kind() == ErrorKind::Timeout)
}

impl Drop for HeapMemory {
    fn drop(&mut self) {
        let is_unused = !self.rank.control().is_inherited()
            && self.incoming.as_ref().is_none_or(IncomingRma::close)
            && falls_idle(&self.stream)
            && Backoff::default().until(GRACE, || !self.is_busy());
        // Leaking is better than a copy to unmapped memory.
        if !is_unused {
            std::mem::forget((self.window.clone(), self.incoming.take()));
        }
    }
}
