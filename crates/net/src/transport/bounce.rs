//! A transport to another host whose bodies are in GPU memory. They pass through slots of pinned memory, which the proxy kernel fills
//! and empties while the network moves others.
//!
//! The slots are empty between calls, so all transports to one peer share them.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tutti_base::op::{DeviceBuffers, DevicePtr, Direction, MemoryOps, PerDirection, Ptr, Sequence};
use tutti_base::os::poll::PollSet;
use tutti_base::{Error, Result};

use super::{Bytes, Transport};

const SLOTS: usize = 4;
/// UCX would copy a shorter body by CUDA calls, which may wait for the program.
const DIRECT_FROM: usize = 256 << 10;

pub(crate) struct Bounce {
    transport: Box<dyn Transport>,
    device: Arc<dyn MemoryOps<DevicePtr>>,
    buffers: DeviceBuffers,
    peer: usize,
    /// The parts of a body that are on their way into slots, and the rest of each on the host.
    outgoing: VecDeque<(Sequence, Bytes)>,
    /// The slots that have been used so far for sending, and for receiving.
    turns: PerDirection<usize>,
    /// The bytes that have come into the next slot.
    filled: usize,
    /// The latest copy out of each slot.
    emptying: [Sequence; SLOTS],
    /// Whether a write, and a read, last stopped for the proxy kernel.
    stalls: PerDirection<bool>,
}

impl Bounce {
    pub(crate) fn new(
        transport: Box<dyn Transport>,
        device: Arc<dyn MemoryOps<DevicePtr>>,
        buffers: DeviceBuffers,
        peer: usize,
    ) -> Self {
        Self {
            transport,
            device,
            buffers,
            peer,
            outgoing: Default::default(),
            turns: Default::default(),
            filled: Default::default(),
            emptying: Default::default(),
            stalls: Default::default(),
        }
    }

    /// The next slot's addresses on the host and in kernels, and its size.
    fn slot(&self, direction: Direction) -> (usize, DevicePtr, usize) {
        let size = self.buffers.buffer_sizes.bounce / SLOTS;
        let buffer = if direction.is_send() { 2 * self.peer } else { 2 * self.peer + 1 };
        let offset = (buffer * SLOTS + self.turns[direction] % SLOTS) * size;
        (self.buffers.bounces_on_host.addr() + offset, self.buffers.bounces_on_device + offset, size)
    }

    /// Only UCX is direct, and it moves a body whole. It must follow the commands that used it.
    fn goes_direct(&self, body: &Bytes) -> io::Result<bool> {
        let is_direct = self.buffers.buffer_sizes.is_direct && body.len() >= DIRECT_FROM;
        if is_direct {
            self.device.wait().map_err(io::Error::other)?;
        }
        Ok(is_direct)
    }
}

/// The buffers of rank `me` for itself, which no transport uses: their addresses on the host and in kernels, and their size.
fn own_buffers(device: &dyn MemoryOps<DevicePtr>, me: usize) -> Result<(*mut u8, DevicePtr, usize)> {
    let buffers = device.device_buffers().ok_or_else(|| Error::usage("this memory has no bounce buffers"))?;
    let size = 2 * buffers.buffer_sizes.bounce;
    Ok(((buffers.bounces_on_host + me * size).as_ptr(), buffers.bounces_on_device + me * size, size))
}

/// Copies GPU memory to the host.
///
/// # Safety
/// `from` must be lent for the length of `to`.
pub(crate) unsafe fn download(
    device: &dyn MemoryOps<DevicePtr>,
    me: usize,
    from: DevicePtr,
    to: &mut [u8],
) -> Result<()> {
    let (on_host, in_kernels, size) = own_buffers(device, me)?;
    for (index, part) in to.chunks_mut(size).enumerate() {
        device.order()?;
        // SAFETY: the buffers are this thread's while no command is open, and the part fits.
        unsafe {
            device.copy(from + index * size, in_kernels, part.len()).and_then(|_| device.wait())?;
            on_host.copy_to_nonoverlapping(part.as_mut_ptr(), part.len());
        }
    }
    Ok(())
}

/// Copies host memory to the GPU, where it is in place for the proxy kernel's end.
///
/// # Safety
/// `to` must be lent for the length of `from`, until that kernel has ended.
pub(crate) unsafe fn upload(
    device: &dyn MemoryOps<DevicePtr>,
    me: usize,
    from: &[u8],
    to: DevicePtr,
) -> Result<()> {
    let (on_host, in_kernels, size) = own_buffers(device, me)?;
    for (index, part) in from.chunks(size).enumerate() {
        device.wait()?;
        // SAFETY: as in `download`.
        unsafe {
            part.as_ptr().copy_to_nonoverlapping(on_host, part.len());
            device.copy(in_kernels, to + index * size, part.len())?;
        }
    }
    Ok(())
}

impl Transport for Bounce {
    unsafe fn write(&mut self, [header, body]: [&Bytes; 2]) -> io::Result<usize> {
        self.stalls.send = false;
        if body.is_empty() || self.goes_direct(body)? {
            // SAFETY: both parts are lent, and the body is empty or goes to a transport that takes GPU memory.
            return unsafe { self.transport.write([header, body]) };
        }
        let mut next = body.start + self.outgoing.iter().map(|(_, rest)| rest.len()).sum::<usize>();
        while next < body.end && self.outgoing.len() < SLOTS {
            let (on_host, in_kernels, size) = self.slot(Direction::Send);
            let len = size.min(body.end - next);
            // SAFETY: the body is lent, and the slot has been sent.
            let sequence = unsafe { self.device.copy(DevicePtr::new(next), in_kernels, len) }
                .map_err(io::Error::other)?;
            self.outgoing.push_back((sequence, on_host..on_host + len));
            (next, self.turns.send) = (next + len, self.turns.send + 1);
        }
        // The header waits too, so that a small frame is one packet.
        let Some((_, rest)) =
            self.outgoing.front_mut().filter(|(sequence, _)| self.device.is_done(*sequence))
        else {
            self.stalls.send = true;
            return Ok(0);
        };
        // SAFETY: the header is lent, and the proxy kernel holds the slot.
        let moved = unsafe { self.transport.write([header, rest]) }?;
        rest.start += moved.saturating_sub(header.len());
        if rest.start == rest.end {
            self.outgoing.pop_front();
        }
        Ok(moved)
    }

    unsafe fn read(&mut self, into: &Bytes) -> io::Result<usize> {
        // SAFETY: a header's buffer is lent, and is in host memory.
        unsafe { self.transport.read(into) }
    }

    /// What it has moved is in place for the proxy kernel's later commands.
    unsafe fn read_body(&mut self, into: &Bytes) -> io::Result<usize> {
        self.stalls.receive = false;
        if self.goes_direct(into)? {
            // SAFETY: the body is lent, and the transport takes GPU memory.
            return unsafe { self.transport.read(into) };
        }
        let ((on_host, in_kernels, size), turn) = (self.slot(Direction::Receive), self.turns.receive % SLOTS);
        let len = size.min(into.len());
        self.stalls.receive = !self.device.is_done(self.emptying[turn]);
        while !self.stalls.receive && self.filled < len {
            // SAFETY: the proxy kernel holds the slot, and has emptied it.
            match unsafe { self.transport.read(&(on_host + self.filled..on_host + len)) }? {
                0 => break,
                moved => self.filled += moved,
            }
        }
        if self.filled < len {
            return Ok(0);
        }
        // SAFETY: the buffer is lent until the kernel has ended.
        self.emptying[turn] = unsafe { self.device.copy(in_kernels, DevicePtr::new(into.start), len) }
            .map_err(io::Error::other)?;
        (self.filled, self.turns.receive) = (0, self.turns.receive + 1);
        Ok(len)
    }

    fn watch(&mut self, reads: bool, writes: bool, poll_set: &mut PollSet) {
        if self.stalls.send || self.stalls.receive {
            poll_set.at_most(Duration::from_millis(1));
        }
        let [reads, writes] = [reads && !self.stalls.receive, writes && !self.stalls.send];
        if reads || writes {
            self.transport.watch(reads, writes, poll_set);
        }
    }

    fn unacknowledged_for(&self) -> Duration {
        self.transport.unacknowledged_for()
    }

    fn drain(&mut self) -> bool {
        self.transport.drain()
    }
}
