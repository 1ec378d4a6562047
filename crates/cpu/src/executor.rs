//! Runs one rank's schedule on real memory.

use tutti_base::op::HostRequest;
use tutti_base::op::{RegistrationKey, Request};
use tutti_base::{Error, Result};
use tutti_control::node::Mailbox;
use tutti_plan::{Collective, Executor, Exposed, Place, Protocol, Schedule, Span};
use tutti_simd::{Simd, Store};

use crate::Collectives;
use crate::reduce_copy::{Ends, ReduceCopy, store_for};
use crate::rounds::{Interrupt, Rounds};
use crate::shared::{Shared, prefetch_short};

pub(crate) struct HostExecutor<'a> {
    shared: Shared<'a>,
    rounds: &'a mut Rounds,
    request: &'a HostRequest,
    schedule: &'a Schedule,
    simd: Simd,
    key: RegistrationKey,
    scalars: &'a mut Vec<u64>,
    /// Whether the headers made this call direct.
    direct: bool,
    /// Whether a reduce-copy was cut short.
    interrupted: Result<(), Interrupt>,
}

impl<'a> HostExecutor<'a> {
    #[inline(always)]
    pub(crate) fn new(
        rank: &'a mut Collectives,
        request: &'a HostRequest,
        schedule: &'a Schedule,
        key: RegistrationKey,
    ) -> Self {
        let shared = Shared { node_group: &rank.node_group, me: rank.rank, call: rank.calls };
        let rounds = &mut rank.rounds;
        let simd = rank.simd;
        let scalars = &mut rank.scalars;
        scalars.clear();
        Self { shared, rounds, request, schedule, simd, key, scalars, direct: false, interrupted: Ok(()) }
    }

    #[inline(always)]
    pub(crate) fn run(mut self) -> Result<Protocol> {
        let outcome = self.schedule.run(0, self.key.id != 0, self.request.ends(), &mut self);
        let outcome = outcome
            .and_then(|protocol| self.interrupted.map(|()| protocol).map_err(|why| self.shared.explain(why)));
        if outcome.is_err() && self.key.id != 0 {
            self.shared.revoke();
        }
        outcome
    }

    #[inline(always)]
    fn reducer(&self) -> ReduceCopy<'_> {
        ReduceCopy { shared: self.shared, simd: self.simd, request: self.request, scalars: self.scalars }
    }

    /// The address of `len` bytes at a place. What is written belongs to the next round.
    #[inline(always)]
    fn address(&self, place: Place, len: usize, writing: bool) -> *mut u8 {
        let shared = &self.shared;
        let round = self.rounds.last + u64::from(writing);
        // SAFETY: only the reduce-copy right after the header exchange asks, and the peer's header stays until we signal.
        let lent = |peer, which: usize| unsafe { (*shared.mailbox(peer, self.rounds.last)).body[which] };
        // All ranks cut their buffers alike.
        let within = |start: usize, base: usize, span: Span, offset: u64| {
            start.wrapping_add(base).wrapping_add((span.start + offset) as usize)
        };
        let direct = &self.schedule.direct;
        let address = match place {
            Place::Input(offset) => self.request.input.start + offset as usize,
            Place::Output(offset) => self.request.output.start + offset as usize,
            Place::PeerInput(peer, offset) => within(
                lent(peer, Mailbox::INPUT),
                self.key.input_base,
                direct.send_span(shared.me, self.request.ends()),
                offset,
            ),
            Place::PeerOutput(peer, offset) => within(
                lent(peer, Mailbox::OUTPUT),
                self.key.output_base,
                direct.receive_span(shared.me),
                offset,
            ),
            Place::Scratch(rank, offset) => {
                return shared.at(shared.node_group.layout.scratch(rank, round) + offset as usize);
            }
            Place::Inline(from, to) => return inline_place(*shared, self.schedule, (from, to), round, len),
        };
        std::ptr::with_exposed_provenance_mut(address)
    }

    /// Makes a reduce-copy in the peers' buffers.
    #[inline(never)]
    fn access(
        &self,
        sources: &mut [*mut u8],
        destinations: &mut [*mut u8],
        len: usize,
    ) -> Result<(), Interrupt> {
        let (reduce_copy, mut is_whole) = (self.reducer(), true);
        self.shared.access(len, self.request.call.element_bytes() as usize, |_, bytes| {
            // SAFETY: all ranks' headers exposed these spans to this reduce-copy alone, and `access` shows that they still do.
            is_whole &= unsafe { reduce_copy.make(sources, destinations, bytes, Store::StreamingAll) };
            let written = self.schedule.direct.widened(bytes as u64) as usize;
            sources.iter_mut().for_each(|end| *end = end.wrapping_add(bytes));
            destinations.iter_mut().for_each(|end| *end = end.wrapping_add(written));
        })?;
        if is_whole { Ok(()) } else { Err(Interrupt::Stopped) }
    }

    /// Adds this rank's scalar to the headers. No such call is inline.
    #[inline(never)]
    fn tell_scalar(&mut self) {
        let own = self.request.scalar();
        self.scalars.resize(self.shared.node_group.size(), own);
        // SAFETY: as in `exchange_headers`.
        unsafe {
            (*self.shared.mailbox(self.shared.me, self.rounds.last + 1)).body[Mailbox::SCALAR] = own as usize
        };
    }

    #[inline(never)]
    fn hear_scalars(&mut self) {
        for peer in self.rounds.peers() {
            // SAFETY: as in `exchange_headers`.
            self.scalars[peer] =
                unsafe { (*self.shared.mailbox(peer, self.rounds.last)).body[Mailbox::SCALAR] } as u64;
        }
    }

    /// Whether this rank's output is already the result, so that it may be read-only.
    #[inline(always)]
    fn is_broadcasting_in_place(&self) -> bool {
        let Request { call, input, output, .. } = &**self.request;
        call.collective == Collective::Broadcast && call.root == self.shared.me && input == output
    }
}

/// Where `len` bytes from one rank to another lie in the sender's mailbox: once for all readers, or else end to end.
#[inline(always)]
fn inline_place(
    shared: Shared<'_>,
    schedule: &Schedule,
    (from, to): (usize, usize),
    round: u64,
    len: usize,
) -> *mut u8 {
    let (index, shards) = if schedule.plan.sends_alike {
        (0, 1)
    } else {
        (to - usize::from(to > from), shared.node_group.size() - 1)
    };
    shared.mailbox(from, round).cast::<u8>().wrapping_add(Mailbox::inline_at(shards * len) + index * len)
}

impl Executor for HostExecutor<'_> {
    type Error = Error;

    #[inline(always)]
    fn copy(&mut self, from: Place, to: Place, len: u64) {
        let len = len as usize;
        let store = match to {
            Place::Output(_) if self.is_broadcasting_in_place() => return,
            Place::Output(_) => store_for(self.request.output.len(), Store::Streaming),
            // One copy serves all readers.
            Place::Inline(me, reader)
                if self.schedule.plan.sends_alike
                    && Some(reader) != self.schedule.plan.sends_to.others(me).next() =>
            {
                return;
            }
            _ => Store::Cached,
        };
        // SAFETY: the simulator shows that a schedule's places are in bounds and free of races.
        unsafe { self.simd.copy(self.address(from, len, false), self.address(to, len, true), len, store) }
    }

    #[inline(always)]
    fn reduce_copy(
        &mut self,
        sources: impl Iterator<Item = Place>,
        destinations: impl Iterator<Item = Place>,
        len: u64,
    ) {
        let len = len as usize;
        let mut from = Ends::new();
        let mut to = Ends::new();
        if len == 0 {
            return;
        }
        let from = from.fill(sources.map(|place| self.address(place, len, false)));
        let to = to.fill(destinations.map(|place| self.address(place, len, true)));
        if self.direct {
            self.interrupted = self.interrupted.and_then(|()| self.access(from, to, len));
        // SAFETY: as in `copy`. If this rank has an output, it is the first destination.
        } else if !unsafe { self.reducer().make(from, to, len, Store::Streaming) } {
            self.interrupted = Err(Interrupt::Stopped);
        }
    }

    #[inline(always)]
    fn exchange_headers(&mut self) -> Result<Exposed> {
        let (shared, key, round) = (self.shared, self.key, self.rounds.last + 1);
        let me = shared.me;
        if key.id != 0 {
            // SAFETY: peers read this half only after our next signal.
            let body = unsafe { &mut (*shared.mailbox(me, round)).body };
            // A buffer that the call does not use may point anywhere.
            body[Mailbox::INPUT] = self.request.input.start.wrapping_sub(key.input_base);
            body[Mailbox::OUTPUT] = self.request.output.start.wrapping_sub(key.output_base);
        }
        let scales = self.request.call.scales();
        if scales {
            self.tell_scalar();
        }
        self.interrupted.map_err(|why| shared.explain(why))?;
        let Schedule { plan, protocol, .. } = self.schedule;
        let bytes = if *protocol == Protocol::Inline { plan.longest() as usize } else { 0 };
        let schedule = self.schedule;
        let exposed = shared.exchange_headers(self.rounds, &self.request.call, key.id, |peer| {
            if plan.sources.has(peer) {
                prefetch_short(inline_place(shared, schedule, (peer, me), round, bytes), bytes);
            }
        })?;
        if scales {
            self.hear_scalars();
        }
        self.direct = exposed == Exposed::All;
        Ok(exposed)
    }

    #[inline(always)]
    fn round(&mut self) -> Result<()> {
        let outcome =
            self.interrupted.and_then(|()| self.rounds.round(&self.shared, self.shared.call, |_| {}));
        outcome.map_err(|interrupt| self.shared.explain(interrupt))
    }
}
