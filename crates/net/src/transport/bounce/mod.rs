//! A transport whose bodies are in GPU memory. They pass through slots, which the proxy kernel fills and empties while the network
//! moves others. Slots are pinned memory, or with GPUDirect RDMA the GPU's own, so the network card never needs a user's buffer.
//!
//! The slots are empty between calls, so all transports to one peer share them.

mod slots;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

pub use slots::buffer_sizes;
pub(crate) use slots::{Slots, download, upload};
use tutti_base::op::{DeviceBuffers, DevicePtr, Direction, MemoryOps, PerDirection, Ptr, Sequence};
use tutti_base::os::poll::PollSet;

use super::{Bytes, Transport};
use slots::BULK_SLOTS;

/// The longest body on the stream.
const SHORT: usize = 64 << 10;
/// UCX would copy a shorter piece of GPU memory by CUDA calls, which may wait for the program.
pub(crate) const DIRECT_FROM: usize = 64 << 10;
const STREAM_SLOT: usize = BULK_SLOTS;

/// A slot's worth of a body.
struct Piece {
    of_body: DevicePtr,
    slot: usize,
    /// The slot's address in kernels, and its bytes as the network knows them.
    in_kernels: DevicePtr,
    bytes: Bytes,
    is_last: bool,
}

pub(crate) struct Bounce {
    transport: Box<dyn Transport>,
    device: Arc<dyn MemoryOps<DevicePtr>>,
    buffers: DeviceBuffers,
    slots: Slots,
    /// The body on the stream that is on its way into its slot, and the rest of it there.
    outgoing: Option<(Sequence, Bytes)>,
    /// The bytes that have come into the stream's slot.
    filled: usize,
    /// What has no slot yet of the bodies in bulk, and how many of those are open.
    uncut: PerDirection<VecDeque<Bytes>>,
    open: PerDirection<usize>,
    /// The pieces so far, those that the kernel copies into their slots, and those that the network has.
    pieces: PerDirection<usize>,
    filling: VecDeque<(Sequence, Piece)>,
    travelling: PerDirection<VecDeque<Piece>>,
    /// The latest copy out of each slot.
    emptying: [Sequence; BULK_SLOTS + 1],
    /// The last command of the proxy kernel that anything has stopped for, since the last poll.
    awaited: Option<Sequence>,
}

impl Bounce {
    pub(crate) fn new(
        transport: Box<dyn Transport>,
        device: Arc<dyn MemoryOps<DevicePtr>>,
        buffers: DeviceBuffers,
        slots: Slots,
    ) -> Self {
        Self {
            transport,
            device,
            buffers,
            slots,
            outgoing: None,
            filled: 0,
            uncut: Default::default(),
            open: Default::default(),
            pieces: Default::default(),
            filling: VecDeque::new(),
            travelling: Default::default(),
            emptying: Default::default(),
            awaited: None,
        }
    }

    /// The start of a body in a slot.
    fn piece(&self, direction: Direction, slot: usize, body: &Bytes) -> Piece {
        let (offset, len) = (self.slots.offset(direction, slot), body.len().min(self.slots.size));
        let (in_kernels, start) = match self.buffers.direct[direction] {
            Some(twins) if slot != STREAM_SLOT && len >= DIRECT_FROM => {
                (twins + offset, twins.addr() + offset)
            }
            _ => (self.buffers.on_device + offset, self.buffers.on_host.addr() + offset),
        };
        Piece {
            of_body: DevicePtr::new(body.start),
            slot,
            in_kernels,
            bytes: start..start + len,
            is_last: len == body.len(),
        }
    }

    /// The next piece in bulk, if its slot is free.
    fn cut(&mut self, direction: Direction) -> Option<Piece> {
        let (body, slot) = (self.uncut[direction].front()?.clone(), self.pieces[direction] % BULK_SLOTS);
        let taken =
            self.travelling[direction].len() + if direction.is_send() { self.filling.len() } else { 0 };
        if taken == BULK_SLOTS || !direction.is_send() && !self.is_done(self.emptying[slot]) {
            return None;
        }
        let piece = self.piece(direction, slot, &body);
        self.pieces[direction] += 1;
        self.uncut[direction][0].start += piece.bytes.len();
        self.uncut[direction].drain(..usize::from(piece.is_last));
        Some(piece)
    }

    fn is_done(&mut self, sequence: Sequence) -> bool {
        let is_done = self.device.is_done(sequence);
        if !is_done {
            self.awaited = Some(sequence);
        }
        is_done
    }

    /// Has the kernel copy a piece into its slot, or out of it.
    ///
    /// # Safety
    /// Its body must be lent until the kernel has ended, and its slot be free or whole.
    unsafe fn copy(&self, direction: Direction, piece: &Piece) -> io::Result<Sequence> {
        let (from, to) = direction.sender_first(piece.of_body, piece.in_kernels);
        // SAFETY: passed on.
        unsafe { self.device.copy(from, to, piece.bytes.len()) }.map_err(io::Error::other)
    }

    fn hand_over(&mut self, direction: Direction, piece: Piece) {
        // SAFETY: the proxy kernel holds the slot, which is this piece's until the network is done with it.
        unsafe { self.transport.start_bulk(direction, piece.bytes.clone()) };
        self.travelling[direction].push_back(piece);
    }
}

impl Transport for Bounce {
    unsafe fn write(&mut self, [header, body]: [&Bytes; 2]) -> io::Result<usize> {
        if body.is_empty() {
            // SAFETY: the header is lent, in host memory.
            return unsafe { self.transport.write([header, body]) };
        }
        let (sequence, mut rest) = match self.outgoing.clone() {
            Some(outgoing) => outgoing,
            None => {
                let piece = self.piece(Direction::Send, STREAM_SLOT, body);
                // SAFETY: the body is lent, and the slot has been sent.
                (unsafe { self.copy(Direction::Send, &piece) }?, piece.bytes)
            }
        };
        // The header waits too, so that a small frame is one packet.
        if !self.is_done(sequence) {
            self.outgoing = Some((sequence, rest));
            return Ok(0);
        }
        // SAFETY: the header is lent, and the proxy kernel holds the slot.
        let moved = unsafe { self.transport.write([header, &rest]) }?;
        rest.start += moved.saturating_sub(header.len());
        self.outgoing = (!rest.is_empty()).then_some((sequence, rest));
        Ok(moved)
    }

    unsafe fn read(&mut self, into: &Bytes) -> io::Result<usize> {
        // SAFETY: a header's buffer is lent, and is in host memory.
        unsafe { self.transport.read(into) }
    }

    /// What it has moved is in place for the proxy kernel's later commands.
    unsafe fn read_body(&mut self, into: &Bytes) -> io::Result<usize> {
        let piece = self.piece(Direction::Receive, STREAM_SLOT, into);
        while self.filled < piece.bytes.len() {
            if !self.is_done(self.emptying[STREAM_SLOT]) {
                return Ok(0);
            }
            // SAFETY: the proxy kernel holds the slot, and has emptied it.
            match unsafe { self.transport.read(&(piece.bytes.start + self.filled..piece.bytes.end)) }? {
                0 => return Ok(0),
                moved => self.filled += moved,
            }
        }
        // SAFETY: the buffer is lent until the kernel has ended, and the slot is whole.
        self.emptying[STREAM_SLOT] = unsafe { self.copy(Direction::Receive, &piece) }?;
        Ok(std::mem::take(&mut self.filled))
    }

    fn is_bulk(&self, len: usize) -> bool {
        len > SHORT.min(self.slots.size)
    }

    unsafe fn start_bulk(&mut self, direction: Direction, body: Bytes) {
        self.uncut[direction].push_back(body);
        self.open[direction] += 1;
    }

    fn progress_bulk(&mut self) -> io::Result<bool> {
        let before = (self.pieces, self.filling.len(), self.open);
        while let Some(piece) = self.cut(Direction::Send) {
            // SAFETY: the body was lent to `start_bulk`, and the slot has been sent.
            self.filling.push_back((unsafe { self.copy(Direction::Send, &piece) }?, piece));
        }
        while let Some(piece) = self.cut(Direction::Receive) {
            self.hand_over(Direction::Receive, piece);
        }
        while self
            .filling
            .front()
            .map(|(sequence, _)| *sequence)
            .is_some_and(|sequence| self.is_done(sequence))
            && let Some((_, piece)) = self.filling.pop_front()
        {
            self.hand_over(Direction::Send, piece);
        }
        let mut has_moved = self.transport.progress_bulk()?;
        for direction in Direction::BOTH {
            while self.travelling[direction].len() > self.transport.open_bulk(direction)
                && let Some(piece) = self.travelling[direction].pop_front()
            {
                if !direction.is_send() {
                    // SAFETY: the body was lent to `start_bulk` for as long as the kernel runs, and the slot is whole.
                    self.emptying[piece.slot] = unsafe { self.copy(direction, &piece) }?;
                }
                self.open[direction] -= usize::from(piece.is_last);
                has_moved = true;
            }
        }
        Ok(has_moved || before != (self.pieces, self.filling.len(), self.open))
    }

    fn open_bulk(&self, direction: Direction) -> usize {
        self.open[direction]
    }

    fn watch(&mut self, reads: bool, writes: bool, poll_set: &mut PollSet) {
        match self.awaited.take() {
            None => self.transport.watch(reads, writes, poll_set),
            // The next look shows what there is to wait for now. A sleep that no socket ends would make the peer sleep too.
            Some(sequence) if self.device.is_done(sequence) => poll_set.at_most(Duration::ZERO),
            // The sockets may be ready, and the kernel wakes nobody.
            Some(_) => poll_set.at_most(Duration::from_millis(1)),
        }
    }

    fn unacknowledged_for(&self) -> Duration {
        self.transport.unacknowledged_for()
    }

    fn drain(&mut self) -> bool {
        self.transport.drain()
    }
}
