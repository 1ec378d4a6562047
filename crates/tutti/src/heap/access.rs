//! One-sided calls on raw pointers: what they say, how they are checked, and who carries them out.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use tutti_base::op::{AtomicKind, Kind, RemoteRma, RmaOp, Strided};
use tutti_base::{Error, Result};
use tutti_control::node::misaligned;
use tutti_cpu::Waiter;
use tutti_hal::Stream;
use tutti_net::RmaClient;

use super::range::Backing;
use super::{Atomic, Compare, Heap, Word};
use crate::raw::Queue;

/// Whether a wait is over if its word has these bits.
#[inline]
fn is_met(wait: &RmaOp, bits: u64) -> bool {
    let [word, value] = [bits, wait.operand].map(|bits| bits << (64 - 8 * wait.element_bytes));
    let order = if wait.is_signed { (word as i64).cmp(&(value as i64)) } else { word.cmp(&value) };
    wait.compare.admits(order)
}

/// A one-sided call on raw pointers, for [`Heap::submit`]. A remote object is named by the address of this PE's own.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    rma_op: RmaOp,
    /// A wait has none.
    pe: Option<usize>,
    gets: bool,
    blocks: bool,
}

impl Access {
    /// Whether a copy or an atomic changes its PE's memory.
    #[inline]
    fn writes(&self) -> bool {
        if self.rma_op.kind == Kind::Copy { !self.gets } else { self.rma_op.atomic != AtomicKind::Fetch }
    }

    /// Copies `count` elements of `size` bytes from any memory to `dest` on `pe`.
    #[inline]
    pub fn put(dest: *mut c_void, source: *const c_void, count: usize, size: usize, pe: usize) -> Self {
        let to = dest.expose_provenance();
        let from = source.expose_provenance();
        let rma_op = RmaOp::copy(Strided::contiguous(to), Strided::contiguous(from), count, size);
        Self { rma_op, pe: Some(pe), gets: false, blocks: true }
    }

    /// Copies `count` elements of `size` bytes from `source` on `pe` to any memory.
    #[inline]
    pub fn get(dest: *mut c_void, source: *const c_void, count: usize, size: usize, pe: usize) -> Self {
        Self { gets: true, ..Self::put(dest, source, count, size, pe) }
    }

    /// Makes a put or a get copy `source[i * source_stride]` to `dest[i * dest_stride]`. In a heap of GPU memory, the
    /// GPU must be able to address both, and an element has 1, 2, 4, 8 or 16 bytes.
    #[must_use]
    pub fn strided(mut self, dest_stride: isize, source_stride: isize) -> Self {
        self.rma_op.to.stride = dest_stride;
        self.rma_op.from.stride = source_stride;
        self
    }

    /// Lets a call on the host return before it is complete, which [`Heap::quiet`] then waits for.
    #[must_use]
    pub fn nonblocking(self) -> Self {
        Self { blocks: false, ..self }
    }

    /// Changes a word of `pe`, after the queue's earlier puts.
    #[inline]
    pub fn atomic<W: Word>(word: *mut W, op: Atomic<W>, pe: usize) -> Self {
        let (call, (atomic, operand, expected)) =
            (Self::put(word.cast(), std::ptr::null(), 1, size_of::<W>(), pe), op.encode());
        let rma_op =
            RmaOp { kind: Kind::Atomic, atomic, operand, expected, is_signed: W::IS_SIGNED, ..call.rma_op };
        Self { rma_op, ..call }
    }

    /// Holds up the queue until a word of this PE compares so with `value`.
    #[inline]
    pub fn wait_until<W: Word>(word: *const W, compare: Compare, value: W) -> Self {
        let call = Self::atomic(word.cast_mut(), Atomic::Set(value), 0);
        Self { rma_op: RmaOp { kind: Kind::Wait, compare, ..call.rma_op }, pe: None, ..call }
    }
}

impl Heap<'_> {
    /// Checks a call, and gives it the remote object's own address.
    #[inline]
    fn resolve(&self, access: &Access, queue: Queue) -> Result<RmaOp> {
        let mut rma_op = access.rma_op;
        let (remote, local) = if access.gets { (rma_op.from, rma_op.to) } else { (rma_op.to, rma_op.from) };
        let (lowest, bytes) = rma_op.extent(remote);
        let shift = self.range.locate(lowest, bytes, access.pe.unwrap_or(self.pe()))?.wrapping_sub(lowest);
        if rma_op.kind != Kind::Copy && !remote.first.is_multiple_of(rma_op.element_bytes) {
            return Err(misaligned(remote.first, rma_op.element_bytes));
        }
        if rma_op.kind == Kind::Copy && bytes > 0 && local.first == 0 {
            return Err(Error::argument("the local buffer of a put or a get is a null pointer"));
        }
        if let Backing::Gpu(gpu) = &self.range.backing {
            rma_op = gpu
                .admit(rma_op, matches!(queue, Queue::Stream(_)) && self.remote(access, rma_op).is_some())?;
        }
        let address = if access.gets { &mut rma_op.from.first } else { &mut rma_op.to.first };
        *address = address.wrapping_add(shift);
        Ok(rma_op)
    }

    /// How a call reaches its PE, if that is on another host.
    #[inline]
    fn remote(&self, access: &Access, rma_op: RmaOp) -> Option<(&Arc<RmaClient>, RemoteRma)> {
        let rma_client = self.world.rma_client()?;
        let pe = access.pe.filter(|pe| self.range.local_rank(*pe).is_none())?;
        Some((rma_client, RemoteRma { heap: self.range.name, pe, rma_op, writes: access.writes() }))
    }

    /// Makes one-sided calls in order, unless any has a bad argument.
    ///
    /// On a stream they return without waiting, and may be captured in a CUDA graph. On the host they serve a heap of
    /// either kind of memory, and follow no stream's work.
    ///
    /// # Safety
    /// The local buffers must be valid for the calls' sizes and the stream live, until the calls complete. So must the
    /// heap. Bytes that are written must be a value of their object's type.
    #[inline]
    pub unsafe fn submit(&self, accesses: &[Access], queue: Queue) -> Result<()> {
        // SAFETY: the caller's promise covers replays too.
        unsafe { self.submit_as(accesses, queue, true) }
    }

    /// # Safety
    /// As for [`Self::submit`].
    #[inline]
    pub(super) unsafe fn submit_as(
        &self,
        accesses: &[Access],
        queue: Queue,
        may_capture: bool,
    ) -> Result<()> {
        self.world.check()?;
        accesses.iter().skip(1).try_for_each(|access| self.resolve(access, queue).map(drop))?;
        for access in accesses {
            let rma_op = self.resolve(access, queue)?;
            // SAFETY: the remote object is in the heap, and the caller vouches for the rest.
            unsafe {
                match (queue, &self.range.backing, self.remote(access, rma_op)) {
                    (Queue::Stream(stream), _, None) => {
                        self.range.gpu()?.enqueue(&rma_op, Stream::from_raw(stream), may_capture)?
                    }
                    (Queue::Stream(stream), _, Some((_, remote))) => {
                        self.range.gpu()?.proxy(remote, Stream::from_raw(stream), may_capture)?
                    }
                    _ if rma_op.kind == Kind::Wait => {
                        self.wait(|| Ok(is_met(&rma_op, self.read(&rma_op)?)))?
                    }
                    (_, Backing::Gpu(gpu), None) => gpu.run(&rma_op, access.blocks)?,
                    _ => _ = self.run(access, rma_op)?,
                }
            }
        }
        Ok(())
    }

    /// Makes an [atomic](Access::atomic), waits for it, and returns the word's old value.
    ///
    /// # Safety
    /// As for [`Self::submit`].
    #[inline]
    pub unsafe fn fetch<W: Word>(&self, word: *mut W, op: Atomic<W>, pe: usize, queue: Queue) -> Result<W> {
        self.world.check()?;
        let access = Access::atomic(word, op, pe);
        let rma_op = self.resolve(&access, queue)?;
        // SAFETY: the word is in the heap, and the caller vouches for the rest.
        let bits = unsafe {
            if let Queue::Stream(stream) = queue {
                self.range.gpu()?.await_stream(Stream::from_raw(stream))?;
            }
            self.run(&access, rma_op)?
        };
        self.world.check().map(|()| W::from_bits(bits))
    }

    /// Completes a call that has been resolved, and returns an atomic's old value. On this host's GPUs it must be an atomic.
    ///
    /// # Safety
    /// As for [`Self::submit`].
    #[inline]
    unsafe fn run(&self, access: &Access, rma_op: RmaOp) -> Result<u64> {
        // SAFETY: `resolve` has found the remote object in the heap, and the local buffer is the caller's.
        unsafe {
            match (self.remote(access, rma_op), &self.range.backing) {
                (Some((rma_client, remote)), _) => {
                    self.quiet().and_then(|()| rma_client.send(&remote, self.range.own_packer()))
                }
                (None, Backing::Gpu(gpu)) => gpu.fetch(&rma_op),
                (None, Backing::Host(_)) => {
                    let written = if access.writes() {
                        access.pe.and_then(|pe| self.range.local_rank(pe))
                    } else {
                        None
                    };
                    Ok(tutti_cpu::heap::run(&self.range.node_group, &rma_op, written))
                }
            }
        }
    }

    /// The word of a wait that has been resolved.
    #[inline]
    fn read(&self, wait: &RmaOp) -> Result<u64> {
        let fetch = RmaOp { kind: Kind::Atomic, atomic: AtomicKind::Fetch, ..*wait };
        // SAFETY: the word is in the heap.
        unsafe {
            match &self.range.backing {
                Backing::Gpu(gpu) => gpu.fetch(&fetch),
                Backing::Host(_) => Ok(tutti_cpu::heap::run(&self.range.node_group, &fetch, None)),
            }
        }
    }

    /// Waits until `is_ready`, which any PE may bring about by writing to this one's heap. It fails if a PE dies, if the
    /// communicator fails, or at the timeout.
    pub fn wait(&self, is_ready: impl FnMut() -> Result<bool>) -> Result<()> {
        self.world.check()?;
        // A plain store or a kernel wakes no sleeper.
        let longest_sleep =
            Duration::from_millis(if let Backing::Host(_) = self.range.backing { 10 } else { 1 });
        tutti_cpu::heap::wait(
            Waiter { node_group: &self.range.node_group, me: self.world.local_rank(), longest_sleep },
            is_ready,
        )
    }
}
