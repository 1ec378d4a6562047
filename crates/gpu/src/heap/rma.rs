//! This PE's own one-sided calls, on a stream or from the host.

use std::sync::Mutex;

use tutti_base::op::Ptr;
use tutti_base::op::{Kind, RemoteRma, RmaOp, Strided};
use tutti_base::sync::lock;
use tutti_base::{Error, Result};
use tutti_control::node::misaligned;
use tutti_hal::pointer;
use tutti_hal::{Capture, Device, Event, Stream};

use super::HeapMemory;
use crate::proxy::ProxyOp;

/// Where in a part an atomic leaves the old value.
const FETCHED_AT: usize = 64;

/// The end of the latest safe one-sided call on each stream, by the stream's id. A buffer's own guard is not enough: cudarc
/// remembers only the last stream that has read one.
#[derive(Default)]
pub(crate) struct RmaEvents(Mutex<Vec<(u64, Event)>>);

impl RmaEvents {
    fn note(&self, device: &'static Device, stream: Stream, id: u64) -> Result<()> {
        let _current = device.enter_beside_captures()?;
        let mut ends = lock(&self.0);
        let is_free = |(_, end): &(u64, Event)| end.is_done().unwrap_or(false);
        let (_, end) =
            match ends.iter().position(|(other, _)| *other == id).or_else(|| ends.iter().position(is_free)) {
                Some(at) => ends.swap_remove(at),
                None => (id, Event::new(device)?),
            };
        let recorded = end.record(stream);
        ends.push((id, end));
        recorded
    }

    pub(crate) fn are_done(&self, device: &Device) -> Result<bool> {
        let _current = device.enter_beside_captures()?;
        lock(&self.0).iter().try_fold(true, |all, (_, end)| Ok(all && end.is_done()?))
    }
}

impl HeapMemory {
    /// Whether a safe call on a stream may still use memory that has been dropped.
    pub fn is_busy(&self) -> bool {
        // A context that reports an error runs nothing more.
        !self.rank.rma_events.are_done(self.rank.device).unwrap_or(true)
    }

    /// Refuses a copy that a kernel is to make and cannot, and gives it the addresses that kernels use. A kernel makes
    /// those that are strided, and those that go to other hosts, unless the proxy's thread can.
    pub fn admit(&self, mut rma_op: RmaOp, is_remote: bool) -> Result<RmaOp> {
        let size = rma_op.element_bytes;
        let is_strided = !rma_op.is_contiguous();
        let kernel_copies =
            is_strided || is_remote && rma_op.kind == Kind::Copy && rma_op.extent(rma_op.to).1 > 0;
        if !kernel_copies {
            return Ok(rma_op);
        }
        if is_strided && (!size.is_power_of_two() || size > 16) {
            return Err(Error::argument(format!(
                "a strided copy on a GPU takes elements of 1, 2, 4, 8 or 16 bytes, not {size}"
            )));
        }
        let _current = self.rank.device.enter()?;
        let extents = [rma_op.to, rma_op.from].map(|end| rma_op.extent(end));
        if !is_strided && self.has_pageable_end(&[rma_op.to, rma_op.from])? {
            return Ok(rma_op);
        }
        for ((lowest, bytes), end) in extents.into_iter().zip([&mut rma_op.to, &mut rma_op.from]) {
            let inspect =
                |address| pointer::inspect(self.rank.device, address).map(|pointer| pointer.on_device);
            let on_device = inspect(lowest)?;
            if on_device == 0 || inspect(lowest.wrapping_add(bytes - 1))? == 0 {
                let what =
                    if is_strided { "a strided copy" } else { "a stream's copy to or from another host" };
                return Err(Error::argument(format!(
                    "{what} needs memory that the GPU can reach, which {bytes} bytes at {lowest:#x} are not"
                )));
            }
            if is_strided && !lowest.is_multiple_of(size.min(8)) {
                return Err(misaligned(lowest, size));
            }
            end.first = end.first - lowest + on_device;
        }
        Ok(rma_op)
    }

    /// Whether some end is ordinary host memory, which the driver does not know.
    fn has_pageable_end(&self, ends: &[Strided]) -> Result<bool> {
        let _current = self.rank.device.enter()?;
        ends.iter()
            .try_fold(false, |any, end| Ok(any || !pointer::inspect(self.rank.device, end.first)?.is_known))
    }

    /// # Safety
    /// The RMA operation must have been admitted, and its memory must outlast it.
    pub unsafe fn enqueue(&self, rma_op: &RmaOp, stream: Stream, may_capture: bool) -> Result<()> {
        // SAFETY: its memory outlasts it, and `place` keeps the heap.
        self.place(stream, may_capture, || unsafe { self.kernel.start(rma_op, stream) })
    }

    /// [`Self::enqueue`] for a PE on another host.
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn proxy(&self, remote: RemoteRma, stream: Stream, may_capture: bool) -> Result<()> {
        let proxy = self.rank.proxy.get().ok_or_else(|| Error::usage("this rank has no GPU across hosts"))?;
        let own = if remote.writes { remote.rma_op.from } else { remote.rma_op.to };
        let is_pageable = remote.rma_op.kind == Kind::Copy && self.has_pageable_end(&[own])?;
        let proxy_op = ProxyOp::RmaOp { remote, is_pageable };
        // SAFETY: `admit` has found its memory within reach, and that outlasts it.
        self.place(stream, may_capture, || unsafe {
            proxy.launch_rma_op(&self.rank, proxy_op, stream, may_capture)
        })
    }

    /// Checks a stream, has `start` add a call to it, and keeps the heap for that.
    fn place(&self, stream: Stream, may_capture: bool, start: impl FnOnce() -> Result<()>) -> Result<()> {
        let device = self.rank.device;
        let _current = device.enter()?;
        match Capture::of(device, stream)? {
            None if may_capture => _ = stream.id(device, None)?,
            None => {
                let id = stream.id(device, None)?;
                return start().and_then(|()| self.rank.rma_events.note(device, stream, id));
            }
            Some(capture) if may_capture => {
                capture.keep(device, self.rank.shared.clone())?;
                capture.keep(device, self.window.clone())?;
            }
            Some(_) => {
                return Err(Error::usage("the stream is capturing, which only `Heap::submit` allows"));
            }
        }
        start()
    }

    /// Waits for a stream, which must not be capturing.
    pub fn await_stream(&self, stream: Stream) -> Result<()> {
        let _current = self.rank.device.enter_beside_captures()?;
        self.place(stream, false, || Ok(()))?;
        self.rank.wait_until(std::time::Duration::MAX, || stream.is_idle(self.rank.device)).map(drop)
    }

    /// Makes a call of the host on the heap's own stream, which never waits for a peer.
    ///
    /// # Safety
    /// As for [`Self::enqueue`].
    pub unsafe fn run(&self, rma_op: &RmaOp, blocks: bool) -> Result<()> {
        let _current = self.rank.device.enter_beside_captures()?;
        // SAFETY: its memory outlasts it, and the heap waits for its stream before it goes.
        unsafe { self.kernel.start(rma_op, self.stream.handle()) }?;
        if blocks { self.finish() } else { Ok(()) }
    }

    /// Makes an atomic, and returns the old value.
    ///
    /// # Safety
    /// As for [`Self::enqueue`].
    pub unsafe fn fetch(&self, rma_op: &RmaOp) -> Result<u64> {
        let _current = self.rank.device.enter_beside_captures()?;
        let _fetching = lock(&self.fetching);
        let fetched = self.handle().own + FETCHED_AT;
        // SAFETY: the word is valid, and the lock keeps the place of its old value ours.
        unsafe {
            self.kernel
                .start(&RmaOp { from: Strided::contiguous(fetched.addr()), ..*rma_op }, self.stream.handle())
        }?;
        self.stream.read(fetched, self.rank.timeout)
    }
}
