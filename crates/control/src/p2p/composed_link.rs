//! The link of a rank across hosts: one for the ranks of its host, which knows them by their local ranks, and one for the rest.

use std::sync::Arc;
use std::time::Duration;

use tutti_base::Result;
use tutti_base::op::{Direction, Lent};
use tutti_base::wait::Backoff;
use tutti_plan::Protocol;
use tutti_plan::p2p::{Envelope, Frame, Wire};

use super::{Link, Sleep};
use crate::bootstrap::Window;
use crate::cluster::Awaited;
use crate::node::Control;

pub struct ComposedLink<P> {
    node: Box<dyn Link<P>>,
    net: Box<dyn Link<P>>,
    control: Arc<Control>,
    /// Since anything last moved within the host, if anything has.
    node_is_still: Option<Backoff>,
    /// Whether the thread that is about to sleep awaits a peer of the first link, and one of the second.
    awaits: [bool; 2],
}

impl<P> ComposedLink<P> {
    pub fn new(node: Box<dyn Link<P>>, net: Box<dyn Link<P>>, control: Arc<Control>) -> Self {
        Self { node, net, control, node_is_still: None, awaits: [false; 2] }
    }

    /// The link to a peer, and the number that it knows that by.
    fn to(&self, peer: usize) -> (&dyn Link<P>, usize) {
        self.control.local_rank(peer).map_or((&*self.net, peer), |peer| (&*self.node, peer))
    }

    fn with<T>(&mut self, peer: usize, act: impl FnOnce(&mut dyn Link<P>, usize) -> T) -> T {
        match self.control.local_rank(peer) {
            Some(peer) => act(&mut *self.node, peer),
            None => act(&mut *self.net, peer),
        }
    }

    fn on_both(&mut self, act: impl Fn(&mut dyn Link<P>) -> Result<bool>) -> Result<bool> {
        let has_moved = act(&mut *self.node)?;
        if has_moved {
            self.node_is_still = Some(Backoff::default());
        }
        Ok(act(&mut *self.net)? | has_moved)
    }
}

impl<P> Wire<Lent<P>> for ComposedLink<P> {
    fn new_peer(&mut self) -> Option<usize> {
        self.node.new_peer().map(|peer| self.control.name(peer)).or_else(|| self.net.new_peer())
    }

    fn write(&mut self, peer: usize, frame: &Frame, body: Option<&Lent<P>>) -> bool {
        self.with(peer, |link, peer| link.write(peer, frame, body))
    }

    fn read(&mut self, peer: usize) -> Option<Frame> {
        self.with(peer, |link, peer| link.read(peer))
    }

    fn read_body(&mut self, peer: usize, bytes: usize, into: &Lent<P>) -> bool {
        self.with(peer, |link, peer| link.read_body(peer, bytes, into))
    }

    fn keep_body(&mut self, peer: usize, bytes: usize) -> Option<Vec<u8>> {
        self.with(peer, |link, peer| link.keep_body(peer, bytes))
    }

    fn deliver(&mut self, body: &[u8], into: &Lent<P>) {
        self.node.deliver(body, into);
    }

    fn start_bulk(&mut self, direction: Direction, peer: usize, envelope: &Envelope, buffer: &Lent<P>) {
        self.with(peer, |link, peer| link.start_bulk(direction, peer, envelope, buffer));
    }

    fn finished_bulk(&self, direction: Direction, peer: usize) -> u64 {
        let (link, peer) = self.to(peer);
        link.finished_bulk(direction, peer)
    }
}

impl<P> Link<P> for ComposedLink<P> {
    fn flush(&mut self) -> Result<bool> {
        self.on_both(|link| link.flush())
    }

    fn progress_bulk(&mut self) -> Result<bool> {
        self.on_both(|link| link.progress_bulk())
    }

    fn activity(&self, peer: usize) -> u64 {
        let (link, peer) = self.to(peer);
        link.activity(peer)
    }

    fn announce_sleep(&mut self) {
        self.awaits = [false; 2];
        self.node.announce_sleep();
    }

    /// No thread can sleep for a futex and for sockets at once, so it soon looks at the other kind again.
    fn sleep(&mut self, longest: Duration) -> Sleep {
        if self.awaits == [true, false] {
            return self.node.sleep(longest);
        }
        let soon = self.node_is_still.as_mut().map(|still| still.next_pause().max(Duration::from_millis(1)));
        self.net.sleep(soon.map_or(longest, |soon| soon.min(longest)))
    }

    fn wake_sleepers(&mut self) {
        self.node.wake_sleepers();
        self.net.wake_sleepers();
    }

    fn close(&mut self) {
        self.node.close();
        self.net.close();
    }

    fn awaited(&mut self, peer: usize, direction: Direction, is_bulk: bool) -> Awaited {
        self.awaits[usize::from(self.control.local_rank(peer).is_none())] = true;
        Awaited { peer, ..self.with(peer, |link, peer| link.awaited(peer, direction, is_bulk)) }
    }

    fn adopt(&mut self, window: &Arc<Window>) {
        self.node.adopt(window);
    }

    fn bulk_protocol(&self, direction: Direction, peer: usize) -> Protocol {
        let (link, peer) = self.to(peer);
        link.bulk_protocol(direction, peer)
    }
}
