//! A transport of tagged UCX messages, one for each part that is written, and for each body in bulk.
//!
//! It begins as a TCP connection, which the job's secret admits. Over that, the ends swap their workers' addresses and
//! a random tag each, without which no message is received. It then stays open, to tell when the peer has gone.

mod cards;
mod context;
mod library;
mod loop_back;
mod worker;

use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

pub(crate) use cards::nearest_card;
pub(crate) use context::Context;
pub(crate) use loop_back::loop_back;
use tutti_base::Result;
use tutti_base::op::{Direction, PerDirection};
use tutti_base::os::poll::PollSet;
use tutti_base::os::process;
use tutti_base::sync::lock;
use tutti_control::cluster::tcp::TcpSocket;

use super::{Bytes, Transport};
use library::{IN_PROGRESS, Owned, RequestFields};

pub(crate) use worker::Worker;

/// How long a pause in the data may be, once the peer has hung up.
const STRAGGLERS: Duration = Duration::from_millis(500);
/// The most bodies that UCX has at once, each way.
const WINDOW: usize = 8;
/// Tells a body in bulk from the stream.
const BULK_TAG: u64 = 1;

/// A body in bulk, its request once it has begun, and whether that is complete.
struct Body {
    bytes: Bytes,
    request: Option<Owned>,
    is_done: bool,
}

pub(crate) struct Ucx {
    worker: Arc<Worker>,
    socket: TcpSocket,
    own_tag: u64,
    /// The endpoint and the peer's tag, once that has told them.
    peer: Option<(Owned, u64)>,
    sending: Option<Owned>,
    receiving: Option<Owned>,
    flushing: Option<Owned>,
    bulk: PerDirection<VecDeque<Body>>,
    /// Why one of those has failed.
    has_failed: Option<String>,
    /// Whether it has sent anything since it was last drained.
    has_sent: bool,
    /// Once the peer has hung up: since when the worker's count of activity has been this.
    hung_up: Option<(Instant, u64)>,
}

impl Ucx {
    pub(crate) fn new(worker: Arc<Worker>, mut socket: TcpSocket) -> Result<Self> {
        let own_tag = process::random()?;
        socket.trust();
        socket.send(&[&own_tag, &worker.address[..]].concat());
        let (own_tag, (peer, sending, receiving, flushing, has_sent, hung_up)) =
            (u64::from_le_bytes(own_tag), Default::default());
        Ok(Self {
            worker,
            socket,
            own_tag,
            peer,
            sending,
            receiving,
            flushing,
            bulk: Default::default(),
            has_failed: None,
            has_sent,
            hung_up,
        })
    }

    /// The endpoint and the peer's tag.
    fn peer(&mut self) -> io::Result<Option<(Owned, u64)>> {
        if self.peer.is_none()
            && let Some(message) = self.socket.receive()?
        {
            let (tag, address) = message.split_first_chunk().ok_or(io::ErrorKind::InvalidData)?;
            self.peer = Some((self.worker.connect(address)?, u64::from_le_bytes(*tag)));
        }
        Ok(self.peer)
    }

    fn requests(&self, direction: Direction) -> impl Iterator<Item = Owned> {
        let on_stream = if direction.is_send() { self.sending } else { self.receiving };
        self.bulk[direction].iter().filter_map(|body| body.request).chain(on_stream)
    }

    fn look_for_hang_up(&mut self) {
        if self.peer.is_some() && self.hung_up.is_none() && self.socket.receive().is_err() {
            self.hung_up = Some((Instant::now(), self.worker.activity.load(Relaxed)));
        }
    }

    fn or_ended(&mut self, moved: usize) -> io::Result<usize> {
        let Some((since, seen)) = &mut self.hung_up else { return Ok(moved) };
        let activity = self.worker.activity.load(Relaxed);
        if std::mem::replace(seen, activity) != activity || moved > 0 {
            *since = Instant::now();
        }
        if since.elapsed() > STRAGGLERS { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(moved) }
    }
}

impl Transport for Ucx {
    unsafe fn write(&mut self, [first, second]: [&Bytes; 2]) -> io::Result<usize> {
        let Some((Owned(endpoint), tag)) = self.peer()? else { return Ok(0) };
        let ucx = self.worker.ucx;
        let part = if first.is_empty() { second } else { first };
        // SAFETY: the part is lent until the request is complete.
        let is_sent = unsafe {
            let begin =
                |_| (ucx.ucp_tag_send_nbx)(endpoint, part.start, part.len(), tag, &RequestFields::default());
            self.worker.drive(&mut self.sending, begin)
        }?;
        self.has_sent |= is_sent;
        self.or_ended(if is_sent { part.len() } else { 0 })
    }

    unsafe fn read(&mut self, into: &Bytes) -> io::Result<usize> {
        if self.peer()?.is_none() {
            return Ok(0);
        }
        let ucx = self.worker.ucx;
        let fields = RequestFields::for_receive();
        let mut tag_and_len = [0; 2];
        // SAFETY: the buffer is lent until the request is complete.
        let has_come = unsafe {
            let begin = |worker| {
                (ucx.ucp_tag_recv_nbx)(worker, into.start, into.len(), self.own_tag, u64::MAX, &fields)
            };
            self.worker.drive_with(&mut self.receiving, begin, |request| {
                (ucx.ucp_tag_recv_request_test)(request, &mut tag_and_len)
            })
        }?;
        self.or_ended(if has_come { tag_and_len[1] as usize } else { 0 })
    }

    fn is_bulk(&self, len: usize) -> bool {
        len > crate::connection::SMALL
    }

    unsafe fn start_bulk(&mut self, direction: Direction, bytes: Bytes) {
        self.bulk[direction].push_back(Body { bytes, request: None, is_done: false });
    }

    fn progress_bulk(&mut self) -> io::Result<bool> {
        // A body that has failed must not begin again.
        self.has_failed.clone().map_or(Ok(()), |why| Err(io::Error::other(why)))?;
        let Some((endpoint, tag)) = self.peer()? else { return Ok(false) };
        let (mut has_moved, mut outcome) = (false, Ok(()));
        for (direction, tag) in [(Direction::Receive, self.own_tag), (Direction::Send, tag)] {
            let bodies = &mut self.bulk[direction];
            for Body { bytes, request, is_done } in
                bodies.iter_mut().take(WINDOW).filter(|body| !body.is_done)
            {
                // SAFETY: the body was lent to `start_bulk`, and the endpoint is this worker's.
                match unsafe {
                    self.worker.drive_message(request, direction, (endpoint, tag ^ BULK_TAG), bytes)
                } {
                    Ok(is_over) => (*is_done, has_moved) = (is_over, has_moved | is_over),
                    Err(why) => {
                        outcome = Err(why);
                        break;
                    }
                }
            }
            let finished = bodies.iter().take_while(|body| body.is_done).count();
            self.has_sent |= direction.is_send() && bodies.iter().any(|body| body.is_done);
            bodies.drain(..finished);
        }
        self.has_failed = self.has_failed.take().or(outcome.err().map(|why| why.to_string()));
        self.or_ended(has_moved.into()).map(|moved| moved > 0)
    }

    fn open_bulk(&self, direction: Direction) -> usize {
        self.bulk[direction].len()
    }

    fn watch(&mut self, _: bool, _: bool, poll_set: &mut PollSet) {
        self.look_for_hang_up();
        if self.hung_up.is_none() {
            self.socket.watch(poll_set);
        }
        if self.peer.is_none() {
            return;
        }
        let ucx = self.worker.ucx;
        let handle = lock(&self.worker.handle);
        // SAFETY: the worker is live and locked, and has these requests and that descriptor.
        unsafe {
            // Progress for another transport may have completed them.
            let is_over = |Owned(request)| (ucx.ucp_request_check_status)(request) != IN_PROGRESS;
            if Direction::BOTH.into_iter().flat_map(|direction| self.requests(direction)).any(is_over)
                || (ucx.ucp_worker_arm)(handle.0) != 0
            {
                self.worker.progress(&handle);
                poll_set.at_most(Duration::ZERO);
            }
            poll_set.add(&BorrowedFd::borrow_raw(self.worker.events), true, false);
        }
    }

    fn unacknowledged_for(&self) -> Duration {
        self.socket.unacknowledged_for()
    }

    fn drain(&mut self) -> bool {
        self.look_for_hang_up();
        let Some((Owned(endpoint), _)) = self.peer else { return true };
        if !self.has_sent || self.hung_up.is_some() {
            return true;
        }
        // SAFETY: the endpoint is of this worker.
        let flush = |_| unsafe { (self.worker.ucx.ucp_ep_flush_nbx)(endpoint, &RequestFields::default()) };
        // SAFETY: the flush and its request are of this worker.
        self.has_sent = matches!(unsafe { self.worker.drive(&mut self.flushing, flush) }, Ok(false));
        !self.has_sent
    }
}

impl Drop for Ucx {
    fn drop(&mut self) {
        if let Some((endpoint, _)) = self.peer {
            let others = self.requests(Direction::Send).chain(self.flushing);
            // SAFETY: the endpoint and the requests are this worker's, and are not used again.
            unsafe {
                self.worker.disconnect(endpoint, &Vec::from_iter(self.requests(Direction::Receive)), others)
            };
        }
    }
}
