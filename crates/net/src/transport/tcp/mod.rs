//! A transport over TCP. Long bodies are cut into chunks, which take further connections in turn: one connection seldom fills a fast
//! path, and neither does one thread. Those *stripes* are made when they are first needed.

mod helpers;
mod stripe;

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(crate) use helpers::Helpers;
use tutti_base::op::{Direction, PerDirection};
use tutti_base::os::poll::PollSet;
use tutti_base::sync::lock;
use tutti_control::cluster::tcp::TcpSocket;
use tutti_control::cluster::{Net, Purpose};

use super::{Bytes, Transport};
use stripe::Stripe;

const CHUNK: usize = 128 << 10;
/// How many connections a host's long messages should have between them.
const USUAL_SOCKETS: usize = 8;

/// How many stripes each pair has.
pub(crate) fn stripes(net: &Net) -> usize {
    let hosts = net.topology.hosts();
    let usual = USUAL_SOCKETS / (net.size().div_ceil(hosts) * (hosts - 1));
    net.settings.sockets.map_or(usual.clamp(1, 4), usize::from)
}

/// The other end of a connection.
pub(crate) struct Peer {
    pub(crate) net: Arc<Net>,
    pub(crate) rank: usize,
    pub(crate) purpose: Purpose,
    /// Whether this rank calls on it. Otherwise it waits to be called.
    pub(crate) is_called: bool,
}

impl Peer {
    /// Its socket with this number, unless it has yet to call.
    pub(crate) fn socket(&self, number: usize) -> tutti_base::Result<Option<TcpSocket>> {
        let (net, stream) = (&self.net, (self.purpose, number as u8));
        if self.is_called {
            net.address_table.connect(net.me, self.rank, stream).map(Some)
        } else {
            Ok(net.take_arrival(self.rank, stream))
        }
    }
}

pub(crate) struct Tcp {
    socket: TcpSocket,
    peer: Peer,
    stripes: Vec<Arc<Mutex<Stripe>>>,
    helpers: Arc<Helpers>,
    /// The chunks so far, and their count after each open body.
    chunks: PerDirection<usize>,
    ends: PerDirection<VecDeque<usize>>,
}

impl Tcp {
    pub(crate) fn new(socket: TcpSocket, peer: Peer, helpers: Arc<Helpers>) -> Self {
        let stripes = (0..stripes(&peer.net)).map(|_| Arc::default()).collect();
        Self { socket, peer, stripes, helpers, chunks: PerDirection::default(), ends: Default::default() }
    }

    /// The stripes that can move.
    fn ready(&self) -> io::Result<Vec<Arc<Mutex<Stripe>>>> {
        let (mut look, mut are_new) = (PollSet::new(Duration::ZERO), Vec::new());
        for (index, stripe) in self.stripes.iter().enumerate() {
            let mut stripe = lock(stripe);
            if stripe.socket.is_none() && stripe.has_chunks() {
                stripe.socket = self
                    .peer
                    .socket(1 + index)
                    .map_err(|error| io::Error::other(self.peer.net.fail(error)))?;
            }
            are_new.push(stripe.is_new());
            stripe.watch(&mut look);
        }
        let stripes = self.stripes.iter().zip(look.wait().zip(are_new));
        Ok(stripes
            .filter(|(_, (has_news, is_new))| has_news | is_new)
            .map(|(stripe, _)| stripe.clone())
            .collect())
    }
}

impl Transport for Tcp {
    unsafe fn write(&mut self, parts: [&Bytes; 2]) -> io::Result<usize> {
        // SAFETY: passed on.
        unsafe { stripe::write(&mut self.socket, parts) }
    }

    unsafe fn read(&mut self, into: &Bytes) -> io::Result<usize> {
        // SAFETY: passed on.
        unsafe { stripe::read(&mut self.socket, into) }
    }

    fn is_bulk(&self, len: usize) -> bool {
        self.stripes.len() > 1 && len >= 2 * CHUNK
    }

    unsafe fn start_bulk(&mut self, direction: Direction, body: Bytes) {
        for start in body.clone().step_by(CHUNK) {
            let stripe = &self.stripes[self.chunks[direction] % self.stripes.len()];
            // SAFETY: the body is lent until its chunks have finished. Only `progress_bulk` moves a stripe, and waits for that.
            unsafe { lock(stripe).push(direction, start..body.end.min(start + CHUNK)) };
            self.chunks[direction] += 1;
        }
        self.ends[direction].push_back(self.chunks[direction]);
    }

    fn progress_bulk(&mut self) -> io::Result<bool> {
        self.helpers.progress(self.ready()?);
        let (mut has_moved, mut trouble, mut first_open) = (false, None, self.chunks);
        for (index, stripe) in self.stripes.iter().enumerate() {
            let mut stripe = lock(stripe);
            has_moved |= std::mem::take(&mut stripe.has_moved);
            trouble = trouble.or(stripe.trouble());
            for direction in Direction::BOTH {
                first_open[direction] =
                    first_open[direction].min(stripe.finished[direction] * self.stripes.len() + index);
            }
        }
        for direction in Direction::BOTH {
            let finished = self.ends[direction].partition_point(|end| *end <= first_open[direction]);
            self.ends[direction].drain(..finished);
        }
        trouble.filter(|_| !has_moved).map_or(Ok(has_moved), Err)
    }

    fn open_bulk(&self, direction: Direction) -> usize {
        self.ends[direction].len()
    }

    fn watch(&mut self, reads: bool, writes: bool, poll_set: &mut PollSet) {
        if reads || writes {
            self.socket.watch_for(reads, writes, poll_set);
        }
        for stripe in self.stripes.iter().map(|stripe| lock(stripe)) {
            stripe.watch(poll_set);
            // Nothing wakes a rank for a caller.
            if stripe.socket.is_none() && stripe.has_chunks() {
                poll_set.at_most(Duration::from_millis(1));
            }
        }
    }

    fn unacknowledged_for(&self) -> Duration {
        let stripes = self
            .stripes
            .iter()
            .filter_map(|stripe| lock(stripe).socket.as_ref().map(TcpSocket::unacknowledged_for));
        stripes.fold(self.socket.unacknowledged_for(), Duration::max)
    }
}
