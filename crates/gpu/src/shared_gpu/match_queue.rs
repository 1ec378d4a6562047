//! Where colocated ranks that meet on the host match their sends and receives.
//!
//! An end is posted with an event that follows its stream's earlier work. Whoever brings the other end launches the
//! copy after that event, and records the event again behind the copy. The poster's stream then waits for it.
//!
//! A rank that has only eager sends left does not wait. It writes them to their rings, and their receivers later read them there.

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex};

use tutti_base::Result;
use tutti_base::sync::lock;
use tutti_base::wait::Backoff;
use tutti_hal::{Event, Stream};
use tutti_plan::Signature;
use tutti_plan::p2p::{EagerRings, Envelope, Matcher, Selector};

use super::host_wait::{Awaited, sleep_while};
use crate::GpuRank;
use crate::abi::{Role, Transfer};
use crate::p2p::{self, Transfers};

struct Posted {
    end: Transfer,
    event: Event,
    /// Whether it is a send whose data is in its ring after the event.
    is_in_ring: bool,
}

/// For each rank, its receives and the sends to it that nobody has matched.
#[derive(Default)]
struct Unmatched(BTreeMap<u8, Matcher<Posted, Posted>>);

impl Unmatched {
    /// Removes the other end of a transfer, or else adds this one.
    fn pair(&mut self, end: Transfer, event: &Event) -> Option<Posted> {
        let posted = || Posted { end, event: event.clone(), is_in_ring: false };
        if end.role == Role::Send {
            let signature = Signature([end.bytes, end.kind]);
            let envelope = Envelope { source: end.me.into(), tag: 0, signature, number: end.number };
            let matcher = self.0.entry(end.peer).or_default();
            matcher.take_receive(&envelope).or_else(|| {
                matcher.messages.push_back((envelope, posted()));
                None
            })
        } else {
            let (selector, matcher) =
                (Selector { source: Some(end.peer.into()), tag: None }, self.0.entry(end.me).or_default());
            matcher.take_message(selector).map(|(_, send)| send).or_else(|| {
                matcher.receives.push_back((selector, posted()));
                None
            })
        }
    }

    fn sends(&self) -> impl Iterator<Item = &Posted> {
        self.0.values().flat_map(|matcher| &matcher.messages).map(|(_, send)| send)
    }

    /// The ends that a rank waits for, unless they are all sends that fit their rings.
    fn blocking(&self, rank: u8, rings: &EagerRings) -> Vec<Transfer> {
        let receives = self
            .0
            .get(&rank)
            .into_iter()
            .flat_map(|matcher| &matcher.receives)
            .map(|(_, receive)| receive.end);
        let sends = || self.sends().filter(|send| send.end.me == rank);
        let fits = |end: &Transfer| {
            let to_peer = sends().filter(|send| send.end.peer == end.peer);
            !end.is_synchronous && rings.holds_all(to_peer.map(|send| send.end.bytes))
        };
        receives
            .chain(sends().filter(|send| !send.is_in_ring).map(|send| send.end).filter(|end| !fits(end)))
            .collect()
    }

    fn withdraw(&mut self, rank: u8) {
        for matcher in self.0.values_mut() {
            matcher.receives.retain(|(_, receive)| receive.end.me != rank);
            matcher.messages.retain(|(_, send)| send.end.me != rank);
        }
    }
}

#[derive(Default)]
pub(crate) struct MatchQueue {
    unmatched: Mutex<Unmatched>,
    matched: Condvar,
}

impl MatchQueue {
    /// Posts a rank's ends, and launches those that find their match. [`Self::wait`] must follow, before the event is used again.
    pub(crate) fn post(
        &self,
        rank: &GpuRank,
        ends: &[Transfer],
        event: &Event,
        stream: Stream,
    ) -> Result<()> {
        event.record(stream)?;
        let mut unmatched = lock(&self.unmatched);
        let mut transfers = Transfers { are_loose: true, ..Transfers::default() };
        let mut others = Vec::<Posted>::new();
        for end in ends {
            let Some(other) = unmatched.pair(*end, event) else { continue };
            match end.role {
                _ if other.is_in_ring => transfers.connected.push(*end),
                Role::Send => transfers.copies.push([*end, other.end]),
                _ => transfers.copies.push([other.end, *end]),
            }
            if others.iter().all(|earlier| !earlier.event.is(&other.event)) {
                others.push(other);
            }
        }
        let launched = others.iter().try_for_each(|other| stream.wait(&other.event)).and_then(|()| {
            p2p::launch(rank, &[&rank.shared], transfers, None, stream)?;
            others.iter().filter(|other| !other.is_in_ring).try_for_each(|poster| poster.event.record(stream))
        });
        self.matched.notify_all();
        // The posters must find the failure when they find their ends gone.
        launched.map_err(|error| rank.control().fail(error.on_rank(rank.name()), 0))
    }

    /// Waits until all of a rank's ends have been matched or written to rings, or takes them back if the communicator fails.
    pub(crate) fn wait(&self, rank: &GpuRank, stream: Stream) -> Result<()> {
        let (me, rings) = (rank.rank as u8, &rank.shared.tuning.eager);
        let awaited = |unmatched: &Unmatched| {
            Vec::from_iter(
                unmatched
                    .blocking(me, rings)
                    .iter()
                    .map(|end| Awaited { peer: end.peer.into(), call: end.number }),
            )
        };
        let is_free = || awaited(&lock(&self.unmatched)).is_empty();
        if !is_free() && !Backoff::default().poll(0, is_free, || false) {
            sleep_while(rank, &self.unmatched, &self.matched, awaited, |unmatched| unmatched.withdraw(me))?;
        }
        let unmatched = &mut *lock(&self.unmatched);
        let written = rank.control().check().and_then(|()| write_to_rings(rank, unmatched, stream));
        written.inspect_err(|_| unmatched.withdraw(me))
    }
}

fn write_to_rings(rank: &GpuRank, unmatched: &mut Unmatched, stream: Stream) -> Result<()> {
    let sends = unmatched.0.values_mut().flat_map(|matcher| &mut matcher.messages).map(|(_, send)| send);
    let sends =
        Vec::from_iter(sends.filter(|send| usize::from(send.end.me) == rank.rank && !send.is_in_ring));
    if sends.is_empty() {
        return Ok(());
    }
    let connected = sends.iter().map(|send| send.end).collect();
    p2p::launch(
        rank,
        &[&rank.shared],
        Transfers { connected, copies: Vec::new(), are_loose: true },
        None,
        stream,
    )?;
    let event = Event::new(rank.device)?;
    event.record(stream)?;
    sends.into_iter().for_each(|send| (send.event, send.is_in_ring) = (event.clone(), true));
    Ok(())
}
