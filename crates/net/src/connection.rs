//! Frames to and from one peer: a header, and then a body. Small ones are packed together, and a large body goes
//! straight from one rank's buffer into the other's.

use std::collections::VecDeque;
use std::io;
use std::ptr::with_exposed_provenance_mut;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use tutti_base::op::{Direction, PerDirection};
use tutti_base::os::poll::PollSet;
use tutti_base::wait::Backoff;
use tutti_control::cluster::Awaited;

use crate::transport::{Bytes, Transport};

/// The most that is packed together.
const PACKET: usize = 8 << 10;
/// The largest body that is packed.
pub(crate) const SMALL: usize = PACKET - size_of::<FrameHeader>();

/// What ranks compare before they take each other's data.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct FrameHeader {
    pub(crate) signature: [u64; 2],
    /// In full, as a signature has room only for the ranks of one host.
    pub(crate) root: u64,
    /// The bytes of the body.
    pub(crate) len: u64,
    /// The bytes of the whole shard that it is a part of, where only its two ends know that.
    pub(crate) total: u64,
    /// What else the two must agree on, or what the frame is for.
    pub(crate) note: u64,
}

/// A buffer that a transport may hold on to, and the part of it that is in use.
struct Packet {
    room: Bytes,
    used: Bytes,
    _memory: Vec<u8>,
}

impl Packet {
    fn new() -> Self {
        // A packet may follow the start of a header.
        let mut memory = Vec::<u8>::with_capacity(PACKET + size_of::<FrameHeader>());
        let start = memory.as_mut_ptr().expose_provenance();
        Self { room: start..start + memory.capacity(), used: start..start, _memory: memory }
    }
}

/// # Safety
/// Both places must be lent for `len` bytes.
pub(crate) unsafe fn copy(from: usize, to: usize, len: usize) {
    if len > 0 && from != to {
        // SAFETY: both places are lent, and may overlap.
        unsafe { with_exposed_provenance_mut::<u8>(from).copy_to(with_exposed_provenance_mut(to), len) };
    }
}

pub(crate) struct Connection {
    /// None until the peer has called. It is dropped first, so it lets go of the packets.
    pub(crate) transport: Option<Box<dyn Transport>>,
    /// The largest body that is packed. It is 0 where bodies are in GPU memory, and then each header travels alone.
    pub(crate) small: usize,
    queue: VecDeque<(FrameHeader, Bytes)>,
    outgoing: Packet,
    /// The rest of a large body, which follows the outgoing packet.
    body: Bytes,
    incoming: Packet,
    /// Counts of frames.
    posted: u64,
    pub(crate) sent: u64,
    /// Those whose part of the stream has been sent, and the numbers of those whose bodies are open in bulk.
    streamed: u64,
    in_bulk: VecDeque<u64>,
    /// Whether the body that follows the latest header is in bulk and has not begun, and whether a reader waits for it.
    has_bulk_body: bool,
    awaits_bulk: bool,
    /// Why it has ended, and when.
    trouble: Option<(String, Instant)>,
    /// Whether a transport's error has ended its reading, and its writing.
    has_ended: PerDirection<bool>,
    /// Counts the calls that moved bytes.
    pub(crate) moves: u64,
}

impl Connection {
    pub(crate) fn new(on_gpu: bool) -> Self {
        Self {
            transport: None,
            small: if on_gpu { 0 } else { SMALL },
            queue: VecDeque::new(),
            outgoing: Packet::new(),
            body: 0..0,
            incoming: Packet::new(),
            posted: 0,
            sent: 0,
            streamed: 0,
            in_bulk: VecDeque::new(),
            has_bulk_body: false,
            awaits_bulk: false,
            trouble: None,
            has_ended: PerDirection::default(),
            moves: 0,
        }
    }

    /// Queues a frame, and returns its number.
    ///
    /// # Safety
    /// The body must be lent until the frame has been sent, or the connection is dropped.
    pub(crate) unsafe fn post(&mut self, header: FrameHeader, body: Bytes) -> u64 {
        self.queue.push_back((FrameHeader { len: body.len() as u64, ..header }, body));
        self.posted += 1;
        self.posted
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.sent == self.posted
    }

    /// Reads or writes. An error is kept for whoever waits, and counts as nothing moved.
    fn with_transport(
        &mut self,
        direction: Direction,
        call: impl FnOnce(&mut dyn Transport) -> io::Result<usize>,
    ) -> usize {
        let (Some(transport), false) = (self.transport.as_deref_mut(), self.has_ended[direction]) else {
            return 0;
        };
        let moved = call(transport).map_err(|why| self.end(direction, &why.to_string())).unwrap_or(0);
        self.moves += u64::from(moved > 0);
        moved
    }

    fn end(&mut self, direction: Direction, why: &str) {
        self.has_ended[direction] = true;
        self.trouble.get_or_insert_with(|| (why.to_owned(), Instant::now()));
    }

    fn open_bulk(&self, direction: Direction) -> usize {
        self.transport.as_ref().map_or(0, |transport| transport.open_bulk(direction))
    }

    fn is_bulk(&self, len: usize) -> bool {
        self.transport.as_ref().is_some_and(|transport| transport.is_bulk(len))
    }

    fn has_bulk(&self) -> bool {
        Direction::BOTH.into_iter().any(|direction| self.open_bulk(direction) > 0)
    }

    /// Whether every body that has begun to come is whole.
    pub(crate) fn has_received_all(&self) -> bool {
        self.open_bulk(Direction::Receive) == 0
    }

    /// Sends as much as the transport takes, and moves the bodies in bulk both ways.
    pub(crate) fn flush(&mut self) {
        self.write_stream();
        if self.has_bulk()
            && let Some(transport) = &mut self.transport
        {
            match transport.progress_bulk() {
                Ok(has_moved) => self.moves += u64::from(has_moved),
                Err(why) => _ = self.trouble.get_or_insert_with(|| (why.to_string(), Instant::now())),
            }
            self.in_bulk.drain(..self.in_bulk.len() - transport.open_bulk(Direction::Send));
        }
        self.sent = self.in_bulk.front().map_or(self.streamed, |open| self.streamed.min(open - 1));
    }

    fn write_stream(&mut self) {
        while self.streamed < self.posted && self.transport.is_some() {
            if self.outgoing.used.is_empty() && self.body.is_empty() {
                self.pack();
            }
            let parts = [self.outgoing.used.clone(), self.body.clone()];
            // SAFETY: the packet is ours, and the body was lent to `post`.
            let moved = self
                .with_transport(Direction::Send, |transport| unsafe { transport.write(parts.each_ref()) });
            if moved == 0 {
                return;
            }
            self.outgoing.used.start += moved.min(parts[0].len());
            self.body.start += moved.saturating_sub(parts[0].len());
            if self.outgoing.used.is_empty() && self.body.is_empty() {
                self.streamed = self.posted - self.queue.len() as u64;
            }
        }
    }

    fn pack(&mut self) {
        let Packet { room, used, .. } = &mut self.outgoing;
        *used = room.start..room.start;
        while self.body.is_empty()
            && let Some((header, body)) = self.queue.front()
        {
            let packed = if body.len() <= self.small { body.len() } else { 0 };
            if used.len() + packed > self.small {
                return;
            }
            // SAFETY: the packet has room, and the body was lent to `post`.
            unsafe {
                with_exposed_provenance_mut::<FrameHeader>(used.end).write_unaligned(*header);
                copy(body.start, used.end + size_of::<FrameHeader>(), packed);
            }
            used.end += size_of::<FrameHeader>() + packed;
            self.body = body.start + packed..body.end;
            self.queue.pop_front();
            if let Some(transport) =
                self.transport.as_mut().filter(|transport| transport.is_bulk(self.body.len()))
            {
                // SAFETY: the body was lent to `post`.
                unsafe { transport.start_bulk(Direction::Send, std::mem::take(&mut self.body)) };
                self.in_bulk.push_back(self.posted - self.queue.len() as u64);
            }
        }
    }

    /// Takes nothing more from the peer.
    pub(crate) fn stop_reading(&mut self, why: &str) {
        self.incoming.used.start = self.incoming.used.end;
        self.end(Direction::Receive, why);
    }

    /// The next frame's header, if it has come. All of the last frame's body must have been taken.
    pub(crate) fn header(&mut self) -> Option<FrameHeader> {
        while self.incoming.used.len() < size_of::<FrameHeader>() {
            let Packet { room, used, .. } = &mut self.incoming;
            // SAFETY: both lie in the packet. A read that is under way began after the last such move.
            unsafe { copy(used.start, room.start, used.len()) };
            *used = room.start..room.start + used.len();
            let free =
                used.end..if self.small == 0 { room.start + size_of::<FrameHeader>() } else { room.end };
            // SAFETY: the packet is ours.
            let moved = self.with_transport(Direction::Receive, |transport| unsafe { transport.read(&free) });
            self.incoming.used.end += Some(moved).filter(|moved| *moved > 0)?;
        }
        let at = self.incoming.used.start;
        self.incoming.used.start += size_of::<FrameHeader>();
        // SAFETY: a read has filled these bytes, and any are a header.
        let header = unsafe { with_exposed_provenance_mut::<FrameHeader>(at).read_unaligned() };
        self.has_bulk_body = self.is_bulk(header.len as usize);
        Some(header)
    }

    /// Goes on filling the `rest` of a body, and returns whether it is whole.
    ///
    /// # Safety
    /// It must be lent until then, or until the connection is dropped.
    pub(crate) unsafe fn body(&mut self, rest: &mut Bytes) -> bool {
        // SAFETY: passed on.
        let has_begun = unsafe { self.begin_body(rest) };
        if !self.has_received_all() {
            self.flush();
        }
        self.awaits_bulk = !self.has_received_all();
        has_begun && !self.awaits_bulk
    }

    /// The same, which returns true as soon as the next header can be read. A body in bulk may then still be under way.
    ///
    /// # Safety
    /// It must be lent until [all have come](Self::has_received_all), or until the connection is dropped.
    pub(crate) unsafe fn begin_body(&mut self, rest: &mut Bytes) -> bool {
        if std::mem::take(&mut self.has_bulk_body)
            && rest.start < rest.end
            && let Some(transport) = &mut self.transport
        {
            // SAFETY: passed on.
            unsafe { transport.start_bulk(Direction::Receive, std::mem::take(rest)) };
            self.moves += 1;
        }
        let mut moved = rest.len().min(self.incoming.used.len());
        // SAFETY: the packet holds so many bytes, and the rest is lent.
        unsafe { copy(self.incoming.used.start, rest.start, moved) };
        self.incoming.used.start += moved;
        loop {
            rest.start += moved;
            if rest.start == rest.end {
                return true;
            }
            // SAFETY: the rest stays lent until it is whole, as a read that has begun needs.
            moved = self.with_transport(Direction::Receive, |transport| unsafe { transport.read_body(rest) });
            if moved == 0 {
                return false;
            }
        }
    }

    /// Makes a poll end when it can send more, or with `reads` when more has come.
    pub(crate) fn watch(&mut self, reads: bool, backoff: &mut Backoff, poll_set: &mut PollSet) {
        let reads = reads && !self.awaits_bulk && !self.has_ended[Direction::Receive];
        let writes = self.streamed < self.posted && !self.has_ended[Direction::Send];
        let has_bulk = self.has_bulk();
        match &mut self.transport {
            Some(transport) if reads || writes || has_bulk => transport.watch(reads, writes, poll_set),
            Some(_) => {}
            // Nothing wakes a rank for a caller. A poll counts in milliseconds.
            None => poll_set.at_most(backoff.next_pause().max(Duration::from_millis(1))),
        }
    }

    pub(crate) fn awaited(&self, peer: usize) -> Awaited {
        let unacknowledged_for =
            self.transport.as_ref().map(|transport| transport.unacknowledged_for()).unwrap_or_default();
        Awaited {
            peer,
            has_connection: self.transport.is_some(),
            trouble: self.trouble.clone(),
            unacknowledged_for,
        }
    }
}
