//! Sends and receives with the ranks of other hosts.
//!
//! Frames go one way over a connection that their sender has made, so a send needs no call of its receiver. Such a connection has
//! nothing unread when its sender closes it, which would make TCP drop what it has yet to send. The bodies of frames are in host
//! memory, so that the monitor can take them. Large messages go over the pair's other connection, straight between the buffers.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tutti_base::Result;
use tutti_base::op::{DevicePtr, Direction, HostPtr, Lent, MemoryOps, PerDirection, Ptr};
use tutti_base::os::poll::{PollSet, Waker};
use tutti_base::wait::Backoff;
use tutti_control::cluster::{Awaited, Net, Purpose};
use tutti_control::p2p::{Link, Sleep};
use tutti_plan::Signature;
use tutti_plan::p2p::{Envelope, Frame, FrameKind, Wire};

use crate::connection::{Connection, FrameHeader};
use crate::connections::Connections;
use crate::transport::Bytes;
use crate::transport::bounce::{download, upload};

/// What is under way with one rank.
#[derive(Default)]
struct Pair {
    is_writing: bool,
    /// The rest of a body that is coming.
    reading: Option<Bytes>,
    /// Where a body lies that is kept, or whose buffer is on a GPU.
    bodies: PerDirection<Vec<u8>>,
    /// The rest of each large message that is to come, and whether the first one's header has.
    bulk_receives: VecDeque<Bytes>,
    has_bulk_header: bool,
    bulk_started: PerDirection<u64>,
    bulk_finished: PerDirection<u64>,
}

impl Pair {
    fn has_bulk(&self) -> bool {
        self.bulk_started != self.bulk_finished
    }
}

pub struct NetLink {
    net: Arc<Net>,
    /// They are dropped first, so they let go of what the pairs keep.
    frames: PerDirection<Connections>,
    bulk: Connections,
    pairs: BTreeMap<usize, Pair>,
    /// The net's count of arrivals when it was last asked for callers, and those that are still news.
    arrivals: u64,
    callers: Vec<usize>,
    /// Each that a sleeping thread holds too must be rung.
    wakers: Vec<Arc<Waker>>,
    has_moved: bool,
    /// Whether a sleeper may be waiting for too little.
    has_changed: bool,
    trouble: Result<()>,
}

impl NetLink {
    pub fn on_host(net: Arc<Net>) -> Box<dyn Link<HostPtr>> {
        Box::new(Self::new(net, [Purpose::Frames, Purpose::Transfers], None))
    }

    pub fn on_device(net: Arc<Net>, memory: Arc<dyn MemoryOps<DevicePtr>>) -> Box<dyn Link<DevicePtr>> {
        Box::new(Self::new(net, [Purpose::GpuFrames, Purpose::GpuTransfers], Some(memory)))
    }

    fn new(
        net: Arc<Net>,
        [frames, bulk]: [Purpose; 2],
        device: Option<Arc<dyn MemoryOps<DevicePtr>>>,
    ) -> Self {
        Self {
            frames: PerDirection::new(|direction| {
                Connections::one_way(net.clone(), frames, direction.is_send())
            }),
            bulk: Connections::new(net.clone(), bulk, device),
            net,
            pairs: BTreeMap::new(),
            arrivals: 0,
            callers: Vec::new(),
            wakers: Vec::new(),
            has_moved: false,
            has_changed: false,
            trouble: Ok(()),
        }
    }

    /// Uses a connection for frames, if it has been made or this rank can make it.
    fn with_frames<T>(
        &mut self,
        direction: Direction,
        peer: usize,
        act: impl FnOnce(&mut Connection, &mut Pair) -> Option<T>,
    ) -> Option<T> {
        let connections = &mut self.frames[direction];
        let connection = match direction {
            Direction::Send => connections.to(peer).map_err(|error| self.trouble = Err(error)).ok(),
            Direction::Receive => connections.get(peer),
        }?;
        let before = connection.moves;
        let outcome = act(connection, self.pairs.entry(peer).or_default());
        self.has_moved |= connection.moves != before;
        outcome
    }

    /// # Safety
    /// The place must be lent until this has returned true, or the link is closed.
    unsafe fn read_into(&mut self, peer: usize, place: impl FnOnce(&mut Pair) -> Bytes) -> bool {
        let read = |connection: &mut Connection, pair: &mut Pair| {
            let mut rest = pair.reading.take().unwrap_or_else(|| place(pair));
            // SAFETY: the caller lends it.
            let is_whole = unsafe { connection.body(&mut rest) };
            pair.reading = (!is_whole).then_some(rest);
            is_whole.then_some(())
        };
        self.with_frames(Direction::Receive, peer, read).is_some()
    }

    /// Returns whether there was no trouble.
    fn note(&mut self, outcome: Result<()>) -> bool {
        outcome.map_err(|error| self.trouble = Err(self.net.fail(error))).is_ok()
    }
}

fn addresses(bytes: &mut [u8]) -> Bytes {
    let start = bytes.as_mut_ptr().expose_provenance();
    start..start + bytes.len()
}

impl<P: Ptr> Wire<Lent<P>> for NetLink {
    fn new_peer(&mut self) -> Option<usize> {
        let arrivals = self.net.arrivals();
        if std::mem::replace(&mut self.arrivals, arrivals) != arrivals {
            self.callers.extend(self.net.callers(self.frames.receive.purpose));
        }
        let peer = self.callers.pop()?;
        let connected = self.frames.receive.to(peer).map(drop);
        self.has_changed |= self.note(connected);
        Some(peer)
    }

    fn write(&mut self, peer: usize, frame: &Frame, body: Option<&Lent<P>>) -> bool {
        let mut body = body.map_or(0..0, |request| request.input.clone());
        let pair = self.pairs.entry(peer).or_default();
        if let Some(device) = self.bulk.device.as_ref().filter(|_| !pair.is_writing) {
            pair.bodies.send.resize(body.len(), 0);
            // SAFETY: the request has lent its input.
            let copied =
                unsafe { download(&**device, &self.net, DevicePtr::new(body.start), &mut pair.bodies.send) };
            body = addresses(&mut pair.bodies.send);
            if !self.note(copied) {
                return false;
            }
        }
        let write = |connection: &mut Connection, pair: &mut Pair| {
            if !pair.is_writing {
                let note = u64::from(frame.tag) << 32 | frame.kind as u64;
                // SAFETY: the body is lent or kept until the frame has been sent, or the link is closed.
                unsafe {
                    connection.post(
                        FrameHeader {
                            signature: frame.signature.0,
                            root: frame.number,
                            len: 0,
                            total: 0,
                            note,
                        },
                        body,
                    )
                };
            }
            let was_writing = pair.is_writing;
            connection.flush();
            pair.is_writing = !connection.is_flushed();
            Some((was_writing, pair.is_writing))
        };
        let Some((was_writing, is_writing)) = self.with_frames(Direction::Send, peer, write) else {
            return false;
        };
        self.has_changed |= is_writing && !was_writing;
        !is_writing
    }

    fn read(&mut self, peer: usize) -> Option<Frame> {
        self.with_frames(Direction::Receive, peer, |connection, _| {
            let FrameHeader { signature, root, len, note, .. } = connection.header()?;
            let frame = FrameKind::ALL
                .get(note as u32 as usize)
                .map(|&kind| Frame {
                    signature: Signature(signature),
                    number: root,
                    tag: (note >> 32) as u32,
                    kind,
                })
                .filter(|frame| frame.body_bytes() as u64 == len);
            if frame.is_none() {
                connection.stop_reading("a frame was damaged");
            }
            frame
        })
    }

    fn read_body(&mut self, peer: usize, bytes: usize, into: &Lent<P>) -> bool {
        assert!(bytes <= into.output.len());
        if self.bulk.device.is_none() {
            // SAFETY: the request has lent its output until the receive is done.
            return unsafe { self.read_into(peer, |_| into.output.start..into.output.start + bytes) };
        }
        Wire::<Lent<P>>::keep_body(self, peer, bytes).map(|body| self.deliver(&body, into)).is_some()
    }

    fn keep_body(&mut self, peer: usize, bytes: usize) -> Option<Vec<u8>> {
        let place = |pair: &mut Pair| {
            pair.bodies.receive.resize(bytes, 0);
            addresses(&mut pair.bodies.receive)
        };
        // SAFETY: the pair keeps the vector until it is whole.
        let is_whole = unsafe { self.read_into(peer, place) };
        self.pairs.get_mut(&peer).filter(|_| is_whole).map(|pair| std::mem::take(&mut pair.bodies.receive))
    }

    fn deliver(&mut self, body: &[u8], into: &Lent<P>) {
        assert!(body.len() <= into.output.len());
        // SAFETY: the request has lent its output, in the memory that this link was made for.
        unsafe {
            let Some(device) = &self.bulk.device else {
                return crate::connection::copy(
                    body.as_ptr().expose_provenance(),
                    into.output.start,
                    body.len(),
                );
            };
            let copied = upload(&**device, &self.net, body, DevicePtr::new(into.output.start));
            self.note(copied);
        }
    }

    fn start_bulk(&mut self, direction: Direction, peer: usize, envelope: &Envelope, request: &Lent<P>) {
        let whole = request.buffer(direction);
        let buffer = whole.start..whole.start + whole.len().min(envelope.bytes() as usize);
        let header =
            FrameHeader { signature: envelope.signature.0, root: envelope.number, len: 0, total: 0, note: 0 };
        let pair = self.pairs.entry(peer).or_default();
        pair.bulk_started[direction] += 1;
        self.has_changed = true;
        match self.bulk.to(peer) {
            // SAFETY: the request has lent its buffer until the send is done, or the link is closed.
            Ok(connection) if direction.is_send() => _ = unsafe { connection.post(header, buffer) },
            Ok(_) => pair.bulk_receives.push_back(buffer),
            Err(error) => self.trouble = Err(error),
        }
    }

    fn finished_bulk(&self, direction: Direction, peer: usize) -> u64 {
        self.pairs.get(&peer).map_or(0, |pair| pair.bulk_finished[direction])
    }
}

impl<P: Ptr> Link<P> for NetLink {
    fn flush(&mut self) -> Result<bool> {
        let has_moved = std::mem::take(&mut self.has_moved);
        // A thread may sleep for what this one has read.
        if std::mem::take(&mut self.has_changed) | has_moved {
            Link::<P>::wake_sleepers(self);
        }
        self.trouble.clone().map(|()| has_moved)
    }

    fn progress_bulk(&mut self) -> Result<bool> {
        for (&peer, pair) in self.pairs.iter_mut().filter(|(_, pair)| pair.has_bulk()) {
            let connection = self.bulk.to(peer)?;
            let before = (connection.moves, pair.bulk_finished);
            connection.flush();
            pair.bulk_finished.send = connection.sent;
            while let Some(rest) = pair.bulk_receives.front_mut() {
                pair.has_bulk_header = pair.has_bulk_header || connection.header().is_some();
                // SAFETY: its request has lent it until the receive is done, or the link is closed.
                if !pair.has_bulk_header || !unsafe { connection.body(rest) } {
                    break;
                }
                pair.has_bulk_header = false;
                pair.bulk_receives.pop_front();
                pair.bulk_finished.receive += 1;
            }
            self.has_moved |= before != (connection.moves, pair.bulk_finished);
        }
        Ok(self.has_moved)
    }

    fn activity(&self, peer: usize) -> u64 {
        [&self.frames.send, &self.frames.receive, &self.bulk]
            .map(|connections| connections.moves(peer))
            .iter()
            .sum()
    }

    fn sleep(&mut self, longest: Duration) -> Sleep {
        let (mut poll_set, mut backoff) = (PollSet::new(longest), Backoff::default());
        for (&peer, pair) in &self.pairs {
            let mut watch = |connections: &mut Connections, reads| {
                connections
                    .get(peer)
                    .into_iter()
                    .for_each(|one| one.watch(reads, &mut backoff, &mut poll_set));
            };
            watch(&mut self.frames.receive, true);
            if pair.is_writing {
                watch(&mut self.frames.send, false);
            }
            if pair.has_bulk() {
                watch(&mut self.bulk, !pair.bulk_receives.is_empty());
            }
        }
        let free = self.wakers.iter().find(|waker| Arc::strong_count(waker) == 1).cloned();
        // Without one, the sleep still ends in time.
        let waker =
            free.or_else(|| Waker::new().ok().map(Arc::new).inspect(|waker| self.wakers.push(waker.clone())));
        waker.iter().for_each(|waker| waker.set(&mut poll_set));
        Box::new(move || drop((poll_set.wait(), waker)))
    }

    fn wake_sleepers(&mut self) {
        self.wakers.iter().filter(|waker| Arc::strong_count(waker) > 1).for_each(|waker| waker.ring());
    }

    fn close(&mut self) {
        self.net.spread_failure();
        [&mut self.frames.send, &mut self.bulk, &mut self.frames.receive]
            .into_iter()
            .for_each(Connections::close);
    }

    fn awaited(&mut self, peer: usize, direction: Direction, is_bulk: bool) -> Awaited {
        let is_writing = direction.is_send() && self.pairs.get(&peer).is_some_and(|pair| pair.is_writing);
        let [sent, received, bulk] =
            [&mut self.frames.send, &mut self.frames.receive, &mut self.bulk].map(|connections| {
                connections.get(peer).map_or(Awaited::without_connection(peer), |one| one.awaited(peer))
            });
        let unacknowledged_for = sent.unacknowledged_for.max(bulk.unacknowledged_for);
        // The end of one connection says nothing of what another still has to deliver.
        let needed = match (is_bulk, is_writing) {
            (true, _) => bulk,
            (false, true) => sent,
            (false, false) => received,
        };
        Awaited { unacknowledged_for, ..needed }
    }
}
