//! One rank's side of the protocol of sends and receives.
//!
//! A sender has *credit* with each receiver for the eager data that this has not delivered. So a receiver can always take a frame
//! off the wire, in bounded memory, and no message holds up a later one with another tag.

use std::collections::{BTreeMap, VecDeque};

use super::{Direction, EAGER_LIMIT, Envelope, Frame, FrameKind, Matcher, PerDirection, Selector, Wire};
use crate::Signature;

/// Names a send or a receive, until it is [released](Endpoint::release).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TransferId(usize);

/// How far a send or a receive has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// It needs a call of its peer.
    Unmatched,
    /// It needs only frames to move.
    InFrames,
    /// Its data is on the wire's path for large messages.
    InBulk,
    /// It is over, and its buffer is free.
    Done,
}

/// What is known of a send or a receive.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// How far it has come.
    pub stage: Stage,
    /// Which of the two it is.
    pub direction: Direction,
    /// The rank at its other end. A receive from any has none until it is matched.
    pub peer: Option<usize>,
    /// That of its message. Until a receive is matched, it has the signature that it expects, and its place among those from its peer.
    pub envelope: Envelope,
}

/// A message, and the signature that the receive which it matched expects instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unequal(pub Envelope, pub Signature);

struct Transfer<B> {
    buffer: B,
    progress: Progress,
    /// If a receive takes a shorter message too, what the size of that is a multiple of. Otherwise 0.
    unit: u64,
}

/// An endpoint's dealings with one rank.
#[derive(Default)]
struct Peer {
    /// The frames to write, each with the send whose data is its body.
    outbox: VecDeque<(Frame, Option<TransferId>)>,
    /// A frame whose body is coming, and the receive that it is for.
    arriving: Option<(Frame, Option<TransferId>)>,
    posted: PerDirection<u64>,
    /// The credit that this rank has spent, and that which it has yet to give back.
    spent: u64,
    owed: u64,
    /// By their numbers: the sends that await a clear, and the receives of small messages that have sent one.
    announced: BTreeMap<u64, TransferId>,
    cleared: BTreeMap<u64, TransferId>,
    /// The numbers of those sends that lack only credit.
    deferred: VecDeque<u64>,
    bulk: PerDirection<VecDeque<TransferId>>,
    finished_bulk: PerDirection<u64>,
    /// The unmatched receives that name it.
    receives: usize,
}

/// One rank's sends and receives, on buffers `B`.
pub struct Endpoint<B> {
    me: usize,
    eager_limit: u64,
    transfers: Vec<Option<Transfer<B>>>,
    free: Vec<TransferId>,
    /// The transfers that are not done.
    open: usize,
    /// With each message, its data if that has come.
    matcher: Matcher<TransferId, Option<Vec<u8>>>,
    receives_from_any: usize,
    peers: Vec<Option<Box<Peer>>>,
    /// The ranks that have an entry there.
    known: Vec<usize>,
}

impl<B> Endpoint<B> {
    /// That of rank `me` among so many.
    pub fn new(me: usize, ranks: usize) -> Self {
        Self::with_eager_limit(me, ranks, EAGER_LIMIT)
    }

    pub(crate) fn with_eager_limit(me: usize, ranks: usize, eager_limit: u64) -> Self {
        Self {
            me,
            eager_limit,
            transfers: Vec::new(),
            free: Vec::new(),
            open: 0,
            matcher: Matcher::default(),
            receives_from_any: 0,
            peers: (0..ranks).map(|_| None).collect(),
            known: Vec::new(),
        }
    }

    /// Starts a send. A `synchronous` one is done only once it has been matched.
    #[inline]
    pub fn send(
        &mut self,
        wire: &mut (impl Wire<B> + ?Sized),
        (to, tag): (usize, u32),
        signature: Signature,
        synchronous: bool,
        buffer: B,
    ) -> Result<TransferId, Unequal> {
        let bytes = signature.0[0];
        let may_be_eager = bytes <= self.eager_limit && !synchronous;
        if may_be_eager && !self.has_credit(to, bytes) {
            self.read_from(wire, to, true)?;
        }
        let is_eager = may_be_eager && self.has_credit(to, bytes);
        let envelope = Envelope { source: self.me, tag, signature, number: self.count(Direction::Send, to) };
        let eager = Frame::of(FrameKind::Eager, envelope);
        // The books are kept while the message is on its way.
        let is_done = is_eager && self.peer(to).outbox.is_empty() && wire.write(to, &eager, Some(&buffer));
        let stage = if is_eager { Stage::InFrames } else { Stage::Unmatched };
        let progress = Progress { stage, direction: Direction::Send, peer: Some(to), envelope };
        let id = self.insert(Transfer { buffer, progress, unit: 0 });
        let peer = self.peer(to);
        peer.spent += if is_eager { cost(bytes) } else { 0 };
        if is_done {
            self.finish(id);
        } else if is_eager {
            peer.outbox.push_back((eager, Some(id)));
        } else {
            peer.announced.insert(envelope.number, id);
            peer.deferred.extend(may_be_eager.then_some(envelope.number));
            peer.outbox.push_back((Frame::of(FrameKind::Announce, envelope), None));
        }
        self.write_to(wire, to);
        Ok(id)
    }

    /// Starts a receive of a message with this signature. If `unit` is not 0, it may also be shorter by any multiple of that.
    #[inline]
    pub fn receive(
        &mut self,
        wire: &mut (impl Wire<B> + ?Sized),
        selector: Selector,
        signature: Signature,
        unit: u64,
        buffer: B,
    ) -> Result<TransferId, Unequal> {
        let number = selector.source.map_or(0, |source| self.count(Direction::Receive, source));
        let envelope = Envelope { source: selector.source.unwrap_or(self.me), tag: 0, signature, number };
        let progress = Progress {
            stage: Stage::Unmatched,
            direction: Direction::Receive,
            peer: selector.source,
            envelope,
        };
        let id = self.insert(Transfer { buffer, progress, unit });
        match self.matcher.take_message(selector) {
            Some((envelope, body)) => {
                self.accept(id, envelope)?;
                self.fetch(wire, id, body);
                self.write_to(wire, envelope.source);
            }
            None => {
                self.matcher.receives.push_back((selector, id));
                *self.unmatched_receives(selector.source) += 1;
            }
        }
        Ok(id)
    }

    /// Takes back a receive that has not been matched, and returns whether it was one. It must still be released.
    pub fn cancel(&mut self, id: TransferId) -> bool {
        let at = self.matcher.receives.iter().position(|(_, other)| *other == id);
        let Some((selector, _)) = at.and_then(|at| self.matcher.receives.remove(at)) else { return false };
        *self.unmatched_receives(selector.source) -= 1;
        self.finish(id);
        true
    }

    /// Forgets a transfer that is done. Any other is left as it is, and so are its id and its buffer.
    #[inline]
    pub fn release(&mut self, id: TransferId) {
        if self.transfers[id.0].take_if(|transfer| transfer.progress.stage == Stage::Done).is_some() {
            self.free.push(id);
        }
    }

    /// How far a transfer has come, and its buffer.
    #[inline]
    pub fn get(&self, id: TransferId) -> (&Progress, &B) {
        let transfer = self.transfers[id.0].as_ref().expect("an id is used only until it is released");
        (&transfer.progress, &transfer.buffer)
    }

    /// The transfers that are not done.
    pub fn open(&self) -> impl Iterator<Item = TransferId> {
        let is_open =
            |at: &usize| self.transfers[*at].as_ref().is_some_and(|one| one.progress.stage != Stage::Done);
        (0..self.transfers.len()).filter(is_open).map(TransferId)
    }

    /// Whether there are none.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.open == 0
    }

    /// The receives and the messages that have not been matched.
    pub fn matcher(&self) -> &Matcher<TransferId, Option<Vec<u8>>> {
        &self.matcher
    }

    /// Moves all that can be moved, and returns whether there was any. Unless it `reads_all`, it leaves frames that nothing
    /// waits for on the wire, from where a later receive takes its data with one copy less.
    #[inline]
    pub fn progress(
        &mut self,
        wire: &mut (impl Wire<B> + ?Sized),
        mut reads_all: bool,
    ) -> Result<bool, Unequal> {
        while let Some(rank) = wire.new_peer() {
            self.peer(rank);
        }
        let mut moved = false;
        for at in 0..self.known.len() {
            let rank = self.known[at];
            moved |= self.write_to(wire, rank);
            // Ranks that all wait for room on the wire must make some.
            reads_all |= !self.peer(rank).outbox.is_empty();
            moved |= self.read_from(wire, rank, reads_all)?;
            moved |= self.finish_bulk(wire, rank);
        }
        Ok(moved)
    }

    #[inline]
    fn peer(&mut self, rank: usize) -> &mut Peer {
        self.peers[rank].get_or_insert_with(|| {
            self.known.push(rank);
            Box::default()
        })
    }

    #[inline]
    fn count(&mut self, direction: Direction, rank: usize) -> u64 {
        let posted = &mut self.peer(rank).posted[direction];
        *posted += 1;
        *posted
    }

    #[inline]
    fn unmatched_receives(&mut self, source: Option<usize>) -> &mut usize {
        match source {
            Some(rank) => &mut self.peer(rank).receives,
            None => &mut self.receives_from_any,
        }
    }

    /// Credit goes back in lumps of half the limit, so twice the limit always leaves room for a whole one.
    #[inline]
    fn has_credit(&mut self, rank: usize, bytes: u64) -> bool {
        self.peer(rank).spent + cost(bytes) <= 2 * self.eager_limit
    }

    #[inline]
    fn give_back(&mut self, envelope: &Envelope) {
        let lump = self.eager_limit / 2;
        let peer = self.peer(envelope.source);
        peer.owed += cost(envelope.bytes());
        if peer.owed >= lump {
            let number = std::mem::take(&mut peer.owed);
            peer.outbox.push_back((Frame { number, ..Frame::of(FrameKind::Credit, *envelope) }, None));
        }
    }

    #[inline]
    fn insert(&mut self, transfer: Transfer<B>) -> TransferId {
        let id = self.free.pop().unwrap_or_else(|| {
            self.transfers.push(None);
            TransferId(self.transfers.len() - 1)
        });
        self.transfers[id.0] = Some(transfer);
        self.open += 1;
        id
    }

    #[inline]
    fn transfer(&mut self, id: TransferId) -> &mut Transfer<B> {
        self.transfers[id.0].as_mut().expect("only a transfer that is done is released")
    }

    #[inline]
    fn finish(&mut self, id: TransferId) {
        self.transfer(id).progress.stage = Stage::Done;
        self.open -= 1;
    }

    /// Gives a receive the message that it has matched, if the two agree.
    #[inline]
    fn accept(&mut self, id: TransferId, envelope: Envelope) -> Result<(), Unequal> {
        let Transfer { progress, unit, .. } = self.transfer(id);
        let (Signature([sent, kind]), Signature([room, expected])) =
            (envelope.signature, progress.envelope.signature);
        if kind != expected || sent != room && (sent > room || sent.checked_rem(*unit) != Some(0)) {
            return Err(Unequal(envelope, progress.envelope.signature));
        }
        *progress = Progress { stage: Stage::InFrames, peer: Some(envelope.source), envelope, ..*progress };
        Ok(())
    }

    /// The receive that a new message matches, if any.
    #[inline]
    fn match_message(&mut self, envelope: Envelope) -> Result<Option<TransferId>, Unequal> {
        let Some(id) = self.matcher.take_receive(&envelope) else { return Ok(None) };
        let source = self.get(id).0.peer;
        *self.unmatched_receives(source) -= 1;
        self.accept(id, envelope).map(|()| Some(id))
    }

    /// Fills a receive that has been matched from an eager body, or else clears its message.
    fn fetch(&mut self, wire: &mut (impl Wire<B> + ?Sized), id: TransferId, body: Option<Vec<u8>>) {
        let envelope = self.get(id).0.envelope;
        if let Some(body) = body {
            wire.deliver(&body, self.get(id).1);
            self.give_back(&envelope);
            return self.finish(id);
        }
        self.peer(envelope.source).outbox.push_back((Frame::of(FrameKind::Clear, envelope), None));
        if envelope.bytes() <= self.eager_limit {
            self.peer(envelope.source).cleared.insert(envelope.number, id);
        } else {
            self.start_bulk(wire, id, envelope.source);
        }
    }

    fn start_bulk(&mut self, wire: &mut (impl Wire<B> + ?Sized), id: TransferId, rank: usize) {
        let Transfer { buffer, progress, .. } = self.transfer(id);
        progress.stage = Stage::InBulk;
        let direction = progress.direction;
        wire.start_bulk(direction, rank, &progress.envelope, buffer);
        self.peer(rank).bulk[direction].push_back(id);
    }

    #[inline]
    fn finish_bulk(&mut self, wire: &mut (impl Wire<B> + ?Sized), rank: usize) -> bool {
        let open = self.open;
        for direction in Direction::BOTH {
            while let peer = self.peer(rank)
                && let Some(&id) = peer.bulk[direction].front()
                && peer.finished_bulk[direction] < wire.finished_bulk(direction, rank)
            {
                peer.bulk[direction].pop_front();
                peer.finished_bulk[direction] += 1;
                self.finish(id);
            }
        }
        self.open != open
    }

    #[inline]
    fn write_to(&mut self, wire: &mut (impl Wire<B> + ?Sized), rank: usize) -> bool {
        let mut moved = false;
        while let Some(&(frame, send)) = self.peer(rank).outbox.front()
            && wire.write(rank, &frame, send.map(|id| self.get(id).1))
        {
            self.peer(rank).outbox.pop_front();
            send.into_iter().for_each(|id| self.finish(id));
            moved = true;
        }
        moved
    }

    #[inline]
    fn waits_for(&mut self, rank: usize) -> bool {
        let peer = self.peer(rank);
        peer.receives > 0
            || peer.arriving.is_some()
            || !(peer.announced.is_empty() && peer.cleared.is_empty())
            || self.receives_from_any > 0
    }

    #[inline]
    fn read_from(
        &mut self,
        wire: &mut (impl Wire<B> + ?Sized),
        rank: usize,
        reads_all: bool,
    ) -> Result<bool, Unequal> {
        let mut moved = false;
        while reads_all || self.waits_for(rank) {
            let (frame, receive) = match self.peer(rank).arriving.take() {
                Some(arriving) => arriving,
                None => {
                    let Some(frame) = wire.read(rank) else { break };
                    moved = true;
                    (frame, self.receive_for(rank, &frame)?)
                }
            };
            if !self.take_body(wire, rank, frame, receive)? {
                self.peer(rank).arriving = Some((frame, receive));
                break;
            }
            moved = true;
        }
        if moved {
            self.write_to(wire, rank);
        }
        Ok(moved)
    }

    /// Acts on a frame once its body is whole, and returns whether it is.
    #[inline]
    fn take_body(
        &mut self,
        wire: &mut (impl Wire<B> + ?Sized),
        rank: usize,
        frame: Frame,
        receive: Option<TransferId>,
    ) -> Result<bool, Unequal> {
        let Some(id) = receive else {
            let body = wire.keep_body(rank, frame.body_bytes());
            return body.map_or(Ok(false), |body| self.take_frame(wire, rank, frame, body).map(|()| true));
        };
        let is_whole = wire.read_body(rank, frame.body_bytes(), self.get(id).1);
        if is_whole {
            if frame.kind != FrameKind::Body {
                self.give_back(&frame.envelope(rank));
            }
            self.finish(id);
        }
        Ok(is_whole)
    }

    /// The receive that a frame's body can go straight into.
    #[inline]
    fn receive_for(&mut self, rank: usize, frame: &Frame) -> Result<Option<TransferId>, Unequal> {
        match frame.kind {
            FrameKind::Eager => self.match_message(frame.envelope(rank)),
            FrameKind::Body | FrameKind::EagerBody => Ok(self.peer(rank).cleared.remove(&frame.number)),
            FrameKind::Announce | FrameKind::Clear | FrameKind::Credit => Ok(None),
        }
    }

    /// Acts on any other frame. A receive for its body may have been posted while that came.
    fn take_frame(
        &mut self,
        wire: &mut (impl Wire<B> + ?Sized),
        rank: usize,
        frame: Frame,
        body: Vec<u8>,
    ) -> Result<(), Unequal> {
        let envelope = frame.envelope(rank);
        match frame.kind {
            FrameKind::Eager | FrameKind::Announce => {
                let body = (frame.kind == FrameKind::Eager).then_some(body);
                match self.match_message(envelope)? {
                    Some(id) => self.fetch(wire, id, body),
                    None => self.matcher.messages.push_back((envelope, body)),
                }
            }
            FrameKind::Body | FrameKind::EagerBody => match self.peer(rank).cleared.remove(&frame.number) {
                Some(id) => self.fetch(wire, id, Some(body)),
                None => {
                    let message = self.matcher.messages.iter_mut().find(|(other, _)| *other == envelope);
                    message.into_iter().zip([body]).for_each(|((_, kept), body)| *kept = Some(body));
                }
            },
            // The send may have found credit first.
            FrameKind::Clear => match self.peer(rank).announced.remove(&frame.number) {
                Some(id) if envelope.bytes() > self.eager_limit => self.start_bulk(wire, id, rank),
                Some(id) => self.send_body(id, rank, FrameKind::Body),
                None => {}
            },
            FrameKind::Credit => self.peer(rank).spent -= frame.number,
        }
        self.spend_credit(rank);
        Ok(())
    }

    fn send_body(&mut self, id: TransferId, rank: usize, kind: FrameKind) {
        let progress = &mut self.transfer(id).progress;
        progress.stage = Stage::InFrames;
        let frame = Frame::of(kind, progress.envelope);
        self.peer(rank).outbox.push_back((frame, Some(id)));
    }

    /// Sends the data of the deferred sends that there is now credit for.
    fn spend_credit(&mut self, rank: usize) {
        while let Some(&number) = self.peer(rank).deferred.front() {
            if let Some(&id) = self.peer(rank).announced.get(&number) {
                let bytes = self.get(id).0.envelope.bytes();
                if !self.has_credit(rank, bytes) {
                    return;
                }
                self.peer(rank).announced.remove(&number);
                self.peer(rank).spent += cost(bytes);
                self.send_body(id, rank, FrameKind::EagerBody);
            }
            self.peer(rank).deferred.pop_front();
        }
    }
}

/// The credit that an eager message takes. An empty one needs memory too.
#[inline]
fn cost(bytes: u64) -> u64 {
    bytes.max(8)
}
