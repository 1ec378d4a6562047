//! One rank's ends of its connections, which run the planning crate's slices over shared memory. No method here waits.
//!
//! A mailbox's flag orders the rest, as in `rounds.rs`: it is stored with release and loaded with acquire.

use std::collections::VecDeque;
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use tutti_base::Result;
use tutti_base::op::Direction;
use tutti_base::op::{RegistrationKey, Registry};
use tutti_base::os::futex;
use tutti_control::bootstrap::Window;
use tutti_control::node::{ConnectionSet, Mailbox, NodeGroup, P2pPlaces, WaitSite, unequal_ends};
use tutti_plan::{Call, P2pPlace, P2pProtocol, P2pTuning, Protocol, Signature};
use tutti_simd::{Simd, Store};

use crate::reduce_copy::store_for;
use crate::rounds::{Interrupt, P2pFutex, SyncBackend};
use crate::shared::Shared;

/// One end of a transfer.
pub(crate) struct Transfer {
    buffer: Range<usize>,
    signature: Signature,
    key: RegistrationKey,
    /// How a receiver writes it.
    store: Store,
    /// Its call's number.
    name: u64,
}

impl Transfer {
    /// A transfer of a call that writes `written` bytes in all.
    pub(crate) fn new(
        call: &Call,
        buffer: Range<usize>,
        key: RegistrationKey,
        written: usize,
        name: u64,
    ) -> Self {
        let signature = call.transfer_signature(buffer.len() as u64);
        Self { buffer, signature, key, store: store_for(written, Store::Streaming), name }
    }
}

/// One end of a connection.
pub(crate) struct End {
    direction: Direction,
    peer: usize,
    places: Option<P2pPlaces>,
    queue: VecDeque<Transfer>,
    /// The last round that it signalled.
    pub(crate) round: u64,
    /// The signals that it has sent for the first of its queue.
    signals: u64,
    protocol: P2pProtocol,
    pub(crate) finished: u64,
}

/// A transfer that can do nothing until its peer does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stall {
    pub(crate) peer: usize,
    pub(crate) name: u64,
    /// The round that it waits in.
    pub(crate) round: u64,
}

pub(crate) struct Connections {
    pub(crate) node_group: Arc<NodeGroup>,
    pub(crate) me: usize,
    /// Where a long wait for them is posted.
    pub(crate) site: WaitSite,
    simd: Simd,
    /// For each rank, the end that receives from it and the end that sends to it.
    pub(crate) ends: Vec<End>,
    /// The ends that have transfers, oldest first.
    active: Vec<usize>,
    signalled: Vec<usize>,
    pub(crate) windows: Registry<Window>,
    is_one_process: bool,
    pub(crate) has_failed: bool,
}

impl Connections {
    /// Lets transfers on a window go direct.
    pub(crate) fn adopt(&mut self, window: &Arc<Window>) {
        self.windows.add(window, window.addresses());
    }

    pub(crate) fn new(node_group: Arc<NodeGroup>, me: usize, set: ConnectionSet, simd: Simd) -> Self {
        let end = |index: usize| {
            let direction = Direction::BOTH[index % 2];
            let peer = index / 2;
            let (from, to) = direction.sender_first(me, peer);
            let places = (peer != me).then(|| node_group.layout.connection(set, from, to));
            let queue = VecDeque::new();
            End {
                direction,
                peer,
                places,
                queue,
                round: 0,
                signals: 0,
                protocol: P2pProtocol::Direct,

                finished: 0,
            }
        };
        let ends = (0..2 * node_group.size()).map(end).collect();
        let is_one_process = node_group.is_one_process();
        let site = if let ConnectionSet::Collectives = set { WaitSite::Host } else { WaitSite::Connection };
        let active = Vec::new();
        let signalled = Vec::new();
        let windows = Registry::default();
        Self {
            node_group,
            me,
            site,
            simd,
            ends,
            active,
            signalled,
            windows,
            is_one_process,
            has_failed: false,
        }
    }

    /// The registration key of a call's buffers.
    #[inline]
    pub(crate) fn key(&self, input: &Range<usize>, output: &Range<usize>) -> RegistrationKey {
        match self.node_group.layout.tuning.direct {
            true if self.is_one_process => RegistrationKey::POINTERS,
            true => self.windows.key(input, output).unwrap_or_default(),
            false => RegistrationKey::default(),
        }
    }

    pub(crate) fn index(direction: Direction, peer: usize) -> usize {
        2 * peer + usize::from(direction.is_send())
    }

    /// Queues a transfer at an end.
    ///
    /// # Safety
    /// Its buffer must be lent until it has finished, or until these connections have failed.
    #[inline]
    pub(crate) unsafe fn post(&mut self, index: usize, transfer: Transfer) {
        let end = &mut self.ends[index];
        if self.has_failed {
            return;
        }
        if end.queue.is_empty() {
            self.active.push(index);
        }
        end.queue.push_back(transfer);
    }

    /// How the latest transfer at an end travelled.
    pub(crate) fn protocol(&self, index: usize) -> Protocol {
        self.ends[index].protocol.protocol()
    }

    pub(crate) fn stall(&self) -> Option<Stall> {
        self.active.first().and_then(|index| self.stall_at(*index))
    }

    pub(crate) fn stall_at(&self, index: usize) -> Option<Stall> {
        let end = &self.ends[index];
        end.queue.front().map(|transfer| Stall { peer: end.peer, name: transfer.name, round: end.round })
    }

    /// Takes a step at every end that can, and returns whether any did. With `is_last_look`, an end that cannot looks
    /// for a reason to give up. After an error no transfer is left, and no peer is in their buffers.
    #[inline]
    pub(crate) fn progress(&mut self, is_last_look: bool) -> Result<bool> {
        if self.has_failed {
            return Err(self.node_group.control.cause());
        }
        let moved = (0..self.active.len())
            .try_fold(false, |moved, at| Ok(self.advance(self.active[at], is_last_look)? | moved));
        if !self.signalled.is_empty() {
            let statuses = self.node_group.control.statuses();
            P2pFutex::ring(
                self.signalled.drain(..).map(|peer| P2pFutex(&statuses[peer].p2p_futex.0)),
                futex::wake,
            );
        }
        match moved {
            Ok(true) => self.active.retain(|index| !self.ends[*index].queue.is_empty()),
            Ok(false) => {}
            Err(_) => self.give_up(),
        }
        moved
    }

    /// Drops every transfer of a call that has been stopped.
    #[cold]
    pub(crate) fn give_up(&mut self) {
        let names = self.active.iter().filter_map(|index| self.stall_at(*index)).map(|stall| stall.name);
        names
            .min()
            .into_iter()
            .for_each(|call| Shared { node_group: &self.node_group, me: self.me, call }.revoke());
        self.active.drain(..).for_each(|index| self.ends[index].queue.clear());
        self.has_failed = true;
    }

    #[inline]
    fn advance(&mut self, index: usize, is_last_look: bool) -> Result<bool> {
        let end = &mut self.ends[index];
        let Some(transfer) = end.queue.front() else { return Ok(false) };
        let shared = Shared { node_group: &self.node_group, me: self.me, call: transfer.name };
        let is_stopped = || shared.stop_from().load(Acquire) <= shared.call;
        let Some(places) = end.places else {
            if is_last_look && is_stopped() {
                return Err(shared.explain(Interrupt::Stopped));
            }
            return self.copy_to_self();
        };
        let sends = end.direction.is_send();
        let (own, theirs) = end.direction.sender_first(places.from_sender, places.from_receiver);
        let last = end.round as usize % 2;
        let next = (end.round + 1) as usize % 2;
        let inbox = shared.at(theirs[last]).cast::<Mailbox>();
        let outbox = shared.at(own[next]).cast::<Mailbox>();
        let key = transfer.key.id;
        // Short messages and shards take other ways.
        let tuning = P2pTuning { inline_up_to: 0, ..self.node_group.layout.tuning.p2p };
        let slice = tuning.slice(transfer.buffer.len() as u64, 0);

        // SAFETY: the mailbox lies in the shared memory, and its flag is only ever used as an atomic.
        let has_signalled = || unsafe { &(*inbox).flag }.load(Acquire) == end.round;
        if end.signals == 0 {
            end.protocol = slice.protocol(key, key);
        } else if !has_signalled() {
            return match is_last_look {
                true if is_stopped() => Err(shared.explain(Interrupt::Stopped)),
                // A rank signals before it goes, so its flag is read second.
                true if self.node_group.control.is_gone(end.peer) && !has_signalled() => {
                    Err(shared.explain(Interrupt::Gone(end.peer)))
                }
                _ => Ok(false),
            };
        } else if end.signals == 1 {
            // SAFETY: the peer has signalled, and writes this mailbox again only after our next signal.
            let (their_signature, their_key) = unsafe { ((*inbox).signature, (*inbox).key) };
            if their_signature != transfer.signature {
                let (sender, receiver) =
                    end.direction.sender_first((self.me, transfer.signature), (end.peer, their_signature));
                return Err(self
                    .node_group
                    .control
                    .fail_in(unequal_ends(sender, receiver, shared.name()), shared.name()));
            }
            let (senders_key, receivers_key) = end.direction.sender_first(key, their_key);
            end.protocol = slice.protocol(senders_key, receivers_key);
        }

        let step = slice.step(sends, end.protocol, end.signals);
        let data = with_exposed_provenance_mut::<u8>(transfer.buffer.start + step.span.start as usize);
        let len = step.span.len as usize;
        // SAFETY: the buffer is lent, and the simulator shows that each step has its place in the shared memory to itself. The
        // receiver's header has exposed its buffer, and `access` shows that it still does.
        unsafe {
            match (step.place, sends) {
                _ if len == 0 => {}
                (P2pPlace::Inline, _) => unreachable!("only an empty transfer is inline"),
                (P2pPlace::Slot, true) => {
                    self.simd.copy(data, shared.at(places.slot[next]), len, Store::Cached)
                }
                (P2pPlace::Slot, false) => {
                    self.simd.copy(shared.at(places.slot[last]), data, len, transfer.store)
                }
                (P2pPlace::Peer, _) => {
                    let to = with_exposed_provenance_mut::<u8>(
                        transfer.key.output_base.wrapping_add((*inbox).body[Mailbox::OUTPUT]),
                    );
                    let push =
                        |done, bytes| self.simd.copy(data.add(done), to.add(done), bytes, transfer.store);
                    shared.access(len, 1, push).map_err(|why| shared.explain(why))?;
                }
            }
        }
        if step.is_last {
            end.finish();
            return Ok(true);
        }
        // SAFETY: the peer reads this mailbox only after the signal that ends the block.
        unsafe {
            if end.signals == 0 {
                ((*outbox).signature, (*outbox).key) = (transfer.signature, key);
                if !sends {
                    (*outbox).body[Mailbox::OUTPUT] =
                        transfer.buffer.start.wrapping_sub(transfer.key.output_base);
                }
            }
            end.round += 1;
            end.signals += 1;
            (*outbox).flag.store(end.round, Release);
        }
        self.signalled.push(end.peer);
        Ok(true)
    }

    /// Matches this rank's oldest send to itself with its oldest receive, if it has both.
    fn copy_to_self(&mut self) -> Result<bool> {
        let [receiver, sender] = &mut self.ends[2 * self.me..][..2] else { return Ok(false) };
        let (Some(from), Some(to)) = (sender.queue.front(), receiver.queue.front()) else { return Ok(false) };
        if from.signature != to.signature {
            let name = Shared { node_group: &self.node_group, me: self.me, call: from.name }.name();
            let error = unequal_ends((self.me, from.signature), (self.me, to.signature), name);
            return Err(self.node_group.control.fail_in(error, name));
        }
        // SAFETY: both buffers are lent, and have the same size.
        unsafe { copy_between(self.simd, from.buffer.start, &to.buffer, to.store) };
        [sender, receiver].into_iter().for_each(End::finish);
        if self.site == WaitSite::Connection {
            // Another thread may sleep for one of the two.
            self.signalled.push(self.me);
        }
        Ok(true)
    }
}

impl End {
    fn finish(&mut self) {
        self.queue.pop_front();
        self.signals = 0;
        self.finished += 1;
    }
}

/// Fills `to` from the address `from`, however they overlap.
///
/// # Safety
/// Both ranges must be lent.
pub(crate) unsafe fn copy_between(simd: Simd, from: usize, to: &Range<usize>, store: Store) {
    let [source, destination] = [from, to.start].map(with_exposed_provenance_mut::<u8>);
    // SAFETY: both ranges are lent, and the vector copy gets only those that do not overlap.
    unsafe {
        match from.abs_diff(to.start) {
            _ if to.is_empty() => {}
            0 => {}
            distance if distance < to.len() => source.copy_to(destination, to.len()),
            _ => simd.copy(source, destination, to.len(), store),
        }
    }
}
