//! Runs one rank's schedule on real memory.

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use tutti_plan::{Call, MAX_RANKS, Machine, Offers, Place, Protocol, Schedule, Signature, Span};
use tutti_simd::{Simd, Store};

use super::HostRank;
use super::layout::Mailbox;
use super::rounds::{Board, Interrupt, Rounds};
use crate::api::Request;
use crate::error::CallName;
use crate::job::{Job, Offer, Side};
use crate::os::futex;
use crate::{Error, Result};

/// Outputs from this size on would only push better data out of the cache.
const STREAM_FROM: usize = 8 << 20;
/// How much a rank does in its peers' buffers between looks at the alarm.
const VISIT_BYTES: usize = 1 << 20;

/// A job's shared memory, as one rank sees it during one call.
#[derive(Clone, Copy)]
struct Shared<'a> {
    job: &'a Job,
    me: usize,
    call: u64,
}

impl Shared<'_> {
    #[inline(always)]
    fn at(&self, offset: usize) -> *mut u8 {
        self.job.control.mapping.start().wrapping_add(offset)
    }

    #[inline(always)]
    fn mailbox(&self, from: usize, to: usize, round: u64) -> *mut Mailbox {
        self.at(self.job.layout.mailbox(from, to, round)).cast()
    }

    /// Gives up the core for a while before sleeping: a wake-up costs more than many turns of this.
    #[inline(never)]
    fn keep_polling(&self, ready: impl Fn() -> bool) -> bool {
        let spins = if self.job.roster.is_crowded() { 0 } else { 256 };
        let mut start = None;
        loop {
            for _ in 0..spins {
                std::hint::spin_loop();
                if ready() {
                    return true;
                }
            }
            std::thread::yield_now();
            if ready() {
                return true;
            }
            if start.get_or_insert_with(Instant::now).elapsed() > Duration::from_micros(500) {
                return false;
            }
        }
    }
}

impl Board for Shared<'_> {
    #[inline(always)]
    fn flag(&self, from: usize, to: usize, round: u64) -> &AtomicU64 {
        // SAFETY: the mailbox lies in the job's mapping, and its flag is only ever used as an atomic.
        unsafe { &(*self.mailbox(from, to, round)).flag }
    }

    #[inline(always)]
    fn bell(&self, rank: usize) -> &AtomicU32 {
        &self.job.control.desks()[rank].bell.0
    }

    fn inside(&self, rank: usize) -> &AtomicU32 {
        &self.job.control.desks()[rank].inside.0
    }

    fn gone(&self, rank: usize) -> &AtomicU32 {
        &self.job.control.desks()[rank].gpu.gone
    }

    fn stop_from(&self) -> &AtomicU64 {
        &self.job.control.alarm().stop_from
    }

    #[inline(always)]
    fn spin(&self, ready: impl Fn() -> bool) -> bool {
        ready() || self.keep_polling(ready)
    }

    fn sleep(&self, rank: usize, value: u32) {
        futex::sleep(self.bell(rank), value);
    }

    fn wake(&self, rank: usize) {
        futex::wake(self.bell(rank));
    }

    fn post(&self, awaited: Option<usize>) {
        let post = self.job.control.desks()[self.me].wait(Side::Host);
        awaited.map_or_else(|| post.end(), |peer| post.post(self.call, peer));
    }

    fn pause(&self) {
        std::thread::sleep(Duration::from_micros(50));
    }
}

/// The ends of one move.
pub(super) struct Ends([MaybeUninit<*mut u8>; MAX_RANKS]);

impl Ends {
    #[inline(always)]
    pub(super) fn new() -> Self {
        Self([const { MaybeUninit::uninit() }; MAX_RANKS])
    }

    #[inline(always)]
    pub(super) fn fill(&mut self, addresses: impl Iterator<Item = *mut u8>) -> &mut [*mut u8] {
        let len = self.0.iter_mut().zip(addresses).fold(0, |len, (slot, address)| {
            slot.write(address);
            len + 1
        });
        // SAFETY: the first `len` were written.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_mut_ptr().cast(), len) }
    }
}

/// How to write a call's output.
pub(super) fn store_for(request: &Request, streaming: Store) -> Store {
    if request.output.len() >= STREAM_FROM { streaming } else { Store::Cached }
}

/// Makes one move of a call.
///
/// # Safety
/// Each end must be `len` bytes that nobody else writes meanwhile. A destination may equal a source, and
/// otherwise none overlap.
#[inline(always)]
pub(super) unsafe fn make_move(
    simd: Simd,
    call: &Call,
    from: &[*mut u8],
    to: &[*mut u8],
    len: usize,
    store: Store,
) {
    // SAFETY: the caller's promise is the one that these need, and both kinds of pointer are laid out alike.
    unsafe {
        match call.op {
            Some(op) => {
                simd.fold(call.dtype, op, &*(std::ptr::from_ref(from) as *const [*const u8]), to, len, store)
            }
            None => {
                for (index, to) in to.iter().enumerate().filter(|(_, to)| **to != from[0]) {
                    let streams = index == 0 || store == Store::StreamingAll;
                    simd.copy(from[0], *to, len, if streams { store } else { Store::Cached });
                }
            }
        }
    }
}

pub(super) struct Executor<'a> {
    shared: Shared<'a>,
    rounds: &'a mut Rounds,
    request: &'a Request,
    schedule: &'a Schedule,
    simd: Simd,
    offer: Offer,
    /// Whether the headers made this call direct.
    direct: bool,
    /// Whether a direct move was cut short.
    interrupted: Result<(), Interrupt>,
}

impl<'a> Executor<'a> {
    /// # Safety
    /// The request's buffers must be host memory that nothing else uses while the executor lives.
    #[inline(always)]
    pub(super) unsafe fn new(
        rank: &'a mut HostRank,
        request: &'a Request,
        schedule: &'a Schedule,
        offer: Offer,
    ) -> Self {
        let shared = Shared { job: &rank.job, me: rank.rank, call: rank.calls };
        let (rounds, simd) = (&mut rank.rounds, rank.simd);
        Self { shared, rounds, request, schedule, simd, offer, direct: false, interrupted: Ok(()) }
    }

    #[inline(always)]
    pub(super) fn run(mut self) -> Result<Protocol> {
        let outcome = self.schedule.run(0, self.offer.key != 0, &mut self);
        if outcome.is_err() && self.offer.key != 0 {
            self.reclaim();
        }
        outcome
    }

    /// Another process might be stopped for good. It can reach only symmetric memory, through a mapping of its own.
    #[cold]
    fn reclaim(&self) {
        let (Shared { job, me, .. }, start) = (self.shared, Instant::now());
        let is_thread = |peer| job.roster.leader_of(peer) == job.roster.leader_of(me);
        let may_leave_soon =
            |peer| !job.control.is_gone(peer) && start.elapsed() < Duration::from_millis(500);
        self.rounds.reclaim(&self.shared, |peer| is_thread(peer) || may_leave_soon(peer));
    }

    fn name(&self) -> CallName {
        CallName { on_gpu: false, number: self.shared.call }
    }

    /// The address of `len` bytes at a place. What is written belongs to the next round.
    #[inline(always)]
    fn address(&self, place: Place, len: usize, writing: bool) -> *mut u8 {
        let (shared, round) = (&self.shared, self.rounds.last + u64::from(writing));
        let lent = |peer, which: usize, base: usize, offset| {
            // SAFETY: only the move right after the greeting asks, and the peer's header stays until we signal.
            base + unsafe { (*shared.mailbox(peer, shared.me, self.rounds.last)).body[which] }
                + offset as usize
        };
        let address = match place {
            Place::Input(offset) => self.request.input.start + offset as usize,
            Place::Output(offset) => self.request.output.start + offset as usize,
            Place::PeerInput(peer, offset) => lent(peer, 0, self.offer.input_base, offset),
            Place::PeerOutput(peer, offset) => lent(peer, 1, self.offer.output_base, offset),
            Place::Scratch(rank, offset) => {
                return shared.at(shared.job.layout.scratch(rank, round) + offset as usize);
            }
            Place::Inline(from, to) => {
                let body = std::mem::offset_of!(Mailbox, body);
                let skip = if len <= size_of::<Mailbox>() - body { body } else { size_of::<Mailbox>() };
                return shared.mailbox(from, to, round).cast::<u8>().wrapping_add(skip);
            }
        };
        std::ptr::with_exposed_provenance_mut(address)
    }

    /// Makes a move in the peers' buffers, a piece at a time, so that a failing peer soon has them back.
    #[inline(never)]
    fn visit(
        &self,
        sources: &mut [*mut u8],
        destinations: &mut [*mut u8],
        len: usize,
    ) -> Result<(), Interrupt> {
        let store = store_for(self.request, Store::StreamingAll);
        for done in (0..len).step_by(VISIT_BYTES) {
            let piece = VISIT_BYTES.min(len - done);
            // SAFETY: all ranks' headers lent these spans to this move alone, and `visit` shows the loan stands.
            let work =
                || unsafe { make_move(self.simd, &self.request.call, sources, destinations, piece, store) };
            self.rounds.visit(&self.shared, self.shared.call, work)?;
            sources.iter_mut().chain(&mut *destinations).for_each(|end| *end = end.wrapping_add(piece));
        }
        Ok(())
    }

    #[cold]
    fn explain(&self, interrupt: Interrupt) -> Error {
        let control = &self.shared.job.control;
        match interrupt {
            Interrupt::Stopped => control.cause(),
            Interrupt::Gone(peer) => {
                control.fail(control.explain_absence(peer, self.name()), self.shared.call)
            }
        }
    }

    #[cold]
    fn mismatch(&self, own: Signature) -> Error {
        let Shared { job, me, .. } = self.shared;
        // SAFETY: every peer has signalled this round, and none writes this half again before we signal.
        let sent = |rank| unsafe { (*self.shared.mailbox(rank, me, self.rounds.last)).signature };
        let signatures: Vec<_> =
            (0..job.size()).map(|rank| if rank == me { own } else { sent(rank) }).collect();
        job.control.fail_mismatch(&signatures, self.name())
    }
}

impl Machine for Executor<'_> {
    type Error = Error;

    #[inline(always)]
    fn copy(&mut self, from: Place, to: Place, len: u64) {
        let len = len as usize;
        let store =
            if let Place::Output(_) = to { store_for(self.request, Store::Streaming) } else { Store::Cached };
        // SAFETY: the simulator shows that a schedule's places are in bounds and free of races.
        unsafe { self.simd.copy(self.address(from, len, false), self.address(to, len, true), len, store) }
    }

    #[inline(always)]
    fn fold(
        &mut self,
        sources: impl Iterator<Item = Place>,
        destinations: impl Iterator<Item = Place>,
        len: u64,
    ) {
        let (len, mut from, mut to) = (len as usize, Ends::new(), Ends::new());
        if len == 0 {
            return;
        }
        let from = from.fill(sources.map(|place| self.address(place, len, false)));
        let to = to.fill(destinations.map(|place| self.address(place, len, true)));
        if self.direct {
            self.interrupted = self.visit(from, to, len);
        } else {
            // SAFETY: as in `copy`. If this rank has an output, it is the first destination.
            unsafe {
                make_move(
                    self.simd,
                    &self.request.call,
                    from,
                    to,
                    len,
                    store_for(self.request, Store::Streaming),
                )
            }
        }
    }

    #[inline(always)]
    fn greet(&mut self) -> Result<Offers> {
        let (me, offer, signature) =
            (self.shared.me, self.offer, self.request.call.signature(self.shared.call));
        // A buffer that the call does not use may point anywhere.
        let lent =
            |start: usize, base, span: Span| start.wrapping_sub(base).wrapping_add(span.start as usize);
        for peer in self.rounds.peers() {
            let mailbox = self.shared.mailbox(me, peer, self.rounds.last + 1);
            // SAFETY: the peer reads this half only after our next signal.
            unsafe {
                ((*mailbox).signature, (*mailbox).offer) = (signature, offer.key);
                if offer.key != 0 {
                    let (Request { input, output, .. }, plan) = (self.request, &self.schedule.direct);
                    (*mailbox).body[0] = lent(input.start, offer.input_base, plan.gives.of(peer));
                    (*mailbox).body[1] = lent(output.start, offer.output_base, plan.takes.of(peer));
                }
            }
        }
        self.round()?;
        let mut offers = if offer.key == 0 { Offers::None } else { Offers::All };
        for peer in self.rounds.peers() {
            // SAFETY: the peer has signalled this round, and writes this half again only after our next signal.
            let mailbox = unsafe { &*self.shared.mailbox(peer, me, self.rounds.last) };
            if mailbox.signature != signature {
                return Err(self.mismatch(signature));
            }
            if mailbox.offer != offer.key {
                offers = Offers::Some;
            }
        }
        self.direct = offers == Offers::All;
        Ok(offers)
    }

    #[inline(always)]
    fn round(&mut self) -> Result<()> {
        let outcome = self.interrupted.and_then(|()| self.rounds.round(&self.shared, self.shared.call));
        outcome.map_err(|interrupt| self.explain(interrupt))
    }
}
