//! A heap in GPU memory: its window, and the handles through which kernels find it.
//!
//! - `rma` makes one-sided calls on streams, and `launch` starts users' kernels.
//! - `team` has a team's scratch.
//! - `bounce_buffer` brings data to the host for PEs on other hosts, and `remote_queue` takes kernels' calls there.

mod bounce_buffer;
mod launch;
mod remote_queue;
mod rma;
mod team;

use std::ops::Range;
use std::sync::{Arc, Mutex};

pub use remote_queue::RemoteQueue;
pub(super) use rma::RmaEvents;
pub use team::TeamMemory;

use tutti_base::op::{DevicePtr, Ptr};
use tutti_base::wait::Backoff;
use tutti_base::{Error, ErrorKind, Result};
use tutti_control::bootstrap::Bootstrap;
use tutti_hal::{Function, OwnStream};

use crate::abi::HeapHandle;
use crate::compile::{self, Kernel, Variant};
use crate::scratch::PeerAccess;
use crate::window::Window;
use crate::{GRACE, GpuRank};

/// Where in a part kernels find each PE's local rank: `Heap::LOCAL_RANKS_AT` in `heap.cuh`.
const LOCAL_RANKS_AT: usize = 128;

pub struct HeapMemory {
    pub handle: HeapHandle,
    /// For calls on the host.
    stream: OwnStream,
    /// Held while the part's word for an atomic's old value is in use.
    fetching: Mutex<()>,
    kernel: Function,
    window: Arc<Window>,
    rank: Arc<GpuRank>,
    /// There is one across hosts.
    pub remote_queue: Option<Arc<RemoteQueue>>,
    /// Data to and from other hosts passes through this.
    bounce_buffer: Option<Mutex<bounce_buffer::BounceBuffer>>,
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
        let equip = || {
            let kernel = compile::load(rank.device, &[(Kernel::Rma, Variant::Plain)], compile::Fit::ANY)?[0];
            let bounce_buffer =
                spans_hosts.then(|| bounce_buffer::BounceBuffer::new(rank.device)).transpose()?;
            let queue = spans_hosts
                .then(|| RemoteQueue::new(rank.device, shared.node_group.control.clone()))
                .transpose()?;
            Ok((kernel, OwnStream::urgent(rank.device)?, bounce_buffer.map(Mutex::new), queue.map(Arc::new)))
        };
        let (kernel, stream, bounce_buffer, remote_queue) = bootstrap.agree(equip())?;
        let first = if spans_hosts { rank.rank } else { 0 };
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
        Ok(Self {
            handle,
            stream,
            fetching: Mutex::new(()),
            kernel,
            window,
            rank: rank.clone(),
            remote_queue,
            bounce_buffer,
        })
    }

    pub fn own(&self) -> usize {
        self.handle.own.addr()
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
        unsafe { self.stream.zero(self.handle.own + offsets.start, offsets.len()) }?;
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

impl Drop for HeapMemory {
    fn drop(&mut self) {
        // Leaking is better than a copy to unmapped memory.
        if self.rank.control().is_inherited()
            || self.stream.finish(GRACE).is_err_and(|error| error.kind() == ErrorKind::Timeout)
            || !Backoff::default().until(GRACE, || !self.is_busy())
        {
            std::mem::forget(self.window.clone());
        }
    }
}
