//! Sends and receives within a host: frames go through rings in shared memory, and large messages over connections.

use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tutti_base::Result;
use tutti_base::error::CallName;
use tutti_base::op::{Direction, HostPtr, HostRequest};
use tutti_base::os::futex;
use tutti_control::bootstrap::Window;
use tutti_control::node::{ConnectionSet, NodeGroup};
use tutti_control::p2p::{Link, Sleep};
use tutti_plan::Protocol;
use tutti_plan::p2p::{Envelope, Frame, Wire};

use crate::chosen_simd;
use crate::frame_ring::{Reader, Writer};
use crate::p2p::{Connections, Transfer};
use crate::rounds::P2pFutex;

pub struct ShmLink {
    node_group: Arc<NodeGroup>,
    me: usize,
    /// For each rank.
    writers: Vec<Writer>,
    readers: Vec<Reader>,
    /// What has come of a body that is being kept.
    kept: Vec<Vec<u8>>,
    /// A bit for each rank that this one has written to, has heard of, and must wake.
    written_to: u128,
    known: u128,
    signalled: u128,
    /// The value of the futex word before the last look.
    sleeps_on: u32,
    bulk: Connections,
}

impl ShmLink {
    pub fn new(node_group: Arc<NodeGroup>, me: usize) -> Result<Self> {
        let ranks = 0..node_group.size();
        Ok(Self {
            writers: ranks.clone().map(|peer| Writer::new(&node_group, me, peer)).collect(),
            readers: ranks.clone().map(|peer| Reader::new(&node_group, peer, me)).collect(),
            kept: vec![Vec::new(); ranks.len()],
            written_to: 0,
            known: 0,
            signalled: 0,
            sleeps_on: 0,
            bulk: Connections::new(node_group.clone(), me, ConnectionSet::Transfers, chosen_simd()?),
            node_group,
            me,
        })
    }

    fn futex_of(&self, rank: usize) -> P2pFutex<'_> {
        P2pFutex(&self.node_group.control.statuses()[rank].p2p_futex.0)
    }

    /// # Safety
    /// `into` must be lent for `bytes`.
    #[inline]
    unsafe fn read_into(&mut self, peer: usize, into: *mut u8, bytes: usize) -> bool {
        let reader = &mut self.readers[peer];
        let before = reader.cells();
        // SAFETY: the caller lends the place, and this link keeps the node group.
        let is_whole = unsafe { reader.read_body(into, bytes) };
        self.signalled |= u128::from(reader.cells() != before) << peer;
        is_whole
    }
}

impl Wire<HostRequest> for ShmLink {
    #[inline]
    fn new_peer(&mut self) -> Option<usize> {
        let [low, high] =
            self.node_group.control.statuses()[self.me].senders.0.each_ref().map(|word| word.load(Relaxed));
        let new = (u128::from(high) << 64 | u128::from(low)) & !self.known;
        let peer = (new != 0).then(|| new.trailing_zeros() as usize)?;
        self.known |= 1 << peer;
        Some(peer)
    }

    #[inline]
    fn write(&mut self, peer: usize, frame: &Frame, body: Option<&HostRequest>) -> bool {
        if self.written_to >> peer & 1 == 0 {
            self.written_to |= 1 << peer;
            self.node_group.control.statuses()[peer].senders.0[self.me / 64]
                .fetch_or(1 << (self.me % 64), Relaxed);
        }
        let body = body.map_or(0..0, |request| request.input.clone());
        let writer = &mut self.writers[peer];
        let before = writer.cells();
        // SAFETY: the request has lent its input, and this link keeps the node group.
        let is_whole = unsafe { writer.write(frame, with_exposed_provenance_mut(body.start), body.len()) };
        self.signalled |= u128::from(writer.cells() != before) << peer;
        is_whole
    }

    #[inline]
    fn read(&mut self, peer: usize) -> Option<Frame> {
        // SAFETY: this link keeps the node group.
        unsafe { self.readers[peer].peek() }
    }

    #[inline]
    fn read_body(&mut self, peer: usize, bytes: usize, into: &HostRequest) -> bool {
        assert!(bytes <= into.output.len());
        // SAFETY: the request has lent its output.
        unsafe { self.read_into(peer, into.start(Direction::Receive).as_ptr(), bytes) }
    }

    fn keep_body(&mut self, peer: usize, bytes: usize) -> Option<Vec<u8>> {
        self.kept[peer].resize(bytes, 0);
        let start = self.kept[peer].as_mut_ptr();
        // SAFETY: the vector has so many bytes.
        unsafe { self.read_into(peer, start, bytes) }.then(|| std::mem::take(&mut self.kept[peer]))
    }

    fn deliver(&mut self, body: &[u8], into: &HostRequest) {
        into.fill(body);
    }

    fn start_bulk(&mut self, direction: Direction, peer: usize, envelope: &Envelope, request: &HostRequest) {
        let whole = request.buffer(direction);
        let buffer = whole.start..whole.start + whole.len().min(envelope.bytes() as usize);
        let name = CallName::of_transfer(self.me, direction, peer, envelope.number);
        let transfer =
            Transfer::new(&request.call, buffer.clone(), self.bulk.key(whole, whole), buffer.len(), name);
        // SAFETY: the request has lent its buffer until the transfer is done, or this link is closed.
        unsafe { self.bulk.post(Connections::index(direction, peer), transfer) };
    }

    fn finished_bulk(&self, direction: Direction, peer: usize) -> u64 {
        self.bulk.ends[Connections::index(direction, peer)].finished
    }
}

impl Link<HostPtr> for ShmLink {
    #[inline]
    fn flush(&mut self) -> Result<bool> {
        let mut peers = std::mem::take(&mut self.signalled);
        if peers == 0 {
            return Ok(false);
        }
        let next = || {
            let peer = (peers != 0).then(|| peers.trailing_zeros() as usize)?;
            peers &= peers - 1;
            Some(self.futex_of(peer))
        };
        P2pFutex::ring(std::iter::from_fn(next), futex::wake);
        Ok(true)
    }

    /// A wait finds a failure or a lost peer by itself.
    #[inline]
    fn progress_bulk(&mut self) -> Result<bool> {
        self.bulk.progress(false)
    }

    fn activity(&self, peer: usize) -> u64 {
        let rounds =
            Direction::BOTH.map(|direction| self.bulk.ends[Connections::index(direction, peer)].round);
        self.writers[peer].cells() + self.readers[peer].cells() + rounds[0] + rounds[1]
    }

    fn announce_sleep(&mut self) {
        self.sleeps_on = self.futex_of(self.me).set();
    }

    fn sleep(&mut self, longest: Duration) -> Sleep {
        let (control, me, value) = (self.node_group.control.clone(), self.me, self.sleeps_on);
        Box::new(move || futex::sleep_for(&control.statuses()[me].p2p_futex.0, value, longest))
    }

    fn wake_sleepers(&mut self) {
        P2pFutex::ring([self.futex_of(self.me)].into_iter(), futex::wake);
    }

    fn close(&mut self) {
        self.bulk.give_up();
    }

    fn adopt(&mut self, window: &Arc<Window>) {
        self.bulk.adopt(window);
    }

    fn bulk_protocol(&self, direction: Direction, peer: usize) -> Protocol {
        self.bulk.protocol(Connections::index(direction, peer))
    }
}
