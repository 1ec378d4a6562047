//! The real memory and the real sleep under `rounds.rs`.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use std::time::{Duration, Instant};

use tutti_base::error::CallName;
use tutti_base::os::futex;
use tutti_base::wait::{Backoff, interrupt};
use tutti_base::{Error, Result};
use tutti_control::node::{Mailbox, NodeGroup, ShardSlot, Wait, WaitSite};
use tutti_plan::{Call, Exposed};

use crate::rounds::{Interrupt, RUNG, Rounds, SyncBackend};

/// A node group's shared memory, as one rank sees it during one call.
#[derive(Clone, Copy)]
pub(crate) struct Shared<'a> {
    pub(crate) node_group: &'a NodeGroup,
    pub(crate) me: usize,
    pub(crate) call: u64,
}

impl Shared<'_> {
    #[inline(always)]
    pub(crate) fn at(&self, offset: usize) -> *mut u8 {
        self.node_group.control.at(offset)
    }

    #[inline(always)]
    pub(crate) fn mailbox(&self, rank: usize, round: u64) -> *mut Mailbox {
        self.at(self.node_group.layout.mailbox(rank, round)).cast()
    }

    #[inline(always)]
    pub(crate) fn shard_slot(&self, from: usize, to: usize, round: u64) -> *mut ShardSlot {
        self.at(self.node_group.layout.shard_slot(from, to, round)).cast()
    }

    /// A call's first round, in which all ranks compare their signatures and their registration keys.
    #[inline(always)]
    pub(crate) fn exchange_headers(
        &self,
        rounds: &mut Rounds,
        call: &Call,
        key: u64,
        prefetch: impl Fn(usize),
    ) -> Result<Exposed> {
        let (signature, round) = (call.signature(self.call), rounds.last + 1);
        let own = self.mailbox(self.me, round);
        // SAFETY: peers read this half only after our next signal.
        unsafe { ((*own).signature, (*own).key) = (signature, key) };
        rounds.round(self, self.call, prefetch).map_err(|why| self.explain(why))?;
        let mut exposed = if key == 0 { Exposed::None } else { Exposed::All };
        for peer in rounds.peers() {
            // SAFETY: the peer has signalled this round, and writes this half again only after our next signal.
            let theirs = unsafe { &*self.mailbox(peer, round) };
            if theirs.signature != signature {
                return Err(self.mismatch(round));
            }
            if theirs.key != key {
                exposed = Exposed::Some;
            }
        }
        Ok(exposed)
    }

    #[cold]
    fn mismatch(&self, round: u64) -> Error {
        // SAFETY: every rank has signalled this round, and none writes this half again before we signal.
        let sent = |rank| (rank, unsafe { (*self.mailbox(rank, round)).signature });
        self.node_group.control.fail_mismatch((0..self.node_group.size()).map(sent), self.name())
    }

    pub(crate) fn name(&self) -> CallName {
        CallName { on_gpu: false, number: self.call }
    }

    #[cold]
    pub(crate) fn explain(&self, interrupt: Interrupt) -> Error {
        let control = &self.node_group.control;
        match interrupt {
            Interrupt::Stopped => control.cause(),
            Interrupt::Gone(peer) => control.fail_in(control.explain_absence(peer, self.name()), self.name()),
        }
    }

    /// Waits until no peer is in this rank's buffers, once its call has been stopped. Another process might be
    /// stopped for good, but can reach only symmetric memory, through a mapping of its own.
    #[cold]
    pub(crate) fn revoke(&self) {
        let (Self { node_group, me, .. }, start) = (*self, Instant::now());
        // Whoever has reported the failure may not have stopped the calls yet.
        self.stop_from().fetch_min(self.call, SeqCst);
        let is_thread = |peer| node_group.member_list.leader_of(peer) == node_group.member_list.leader_of(me);
        let may_leave_soon =
            |peer| !node_group.control.is_gone(peer) && start.elapsed() < Duration::from_millis(500);
        Rounds::new(me, node_group.size()).revoke(self, |peer| is_thread(peer) || may_leave_soon(peer));
    }

    /// Runs `work(done, chunk)` in the peers' buffers until `len` bytes are done, a whole number of `unit`s at a
    /// time, so that a failing peer soon has them back.
    pub(crate) fn access(
        &self,
        len: usize,
        unit: usize,
        mut work: impl FnMut(usize, usize),
    ) -> Result<(), Interrupt> {
        let most = (1 << 20) / unit * unit;
        let rounds = Rounds::new(self.me, self.node_group.size());
        (0..len)
            .step_by(most)
            .try_for_each(|done| rounds.access(self, self.call, || work(done, most.min(len - done))))
    }

    /// Where ranks outnumber cores, it may be waiting for this one's.
    fn has_waking_peer(&self) -> bool {
        !self.node_group.member_list.is_crowded()
            && (0..self.node_group.size()).any(|rank| self.futex(rank).load(Relaxed) == RUNG)
    }

    /// It polls on while a peer is being woken. In a virtual machine that can take longer than a wait usually polls, and two
    /// ranks would then put each other to sleep in every round.
    #[inline(never)]
    fn keep_polling(&self, ready: impl FnMut() -> bool) -> bool {
        let spins = if self.node_group.member_list.is_crowded() { 0 } else { 256 };
        Backoff::default().poll(spins, ready, || self.has_waking_peer())
    }
}

/// Loads a short message beside its flag, so that the two cache misses overlap. A longer one would be taken from under its writer.
#[inline(always)]
pub(crate) fn prefetch_short(start: *const u8, bytes: usize) {
    if (1..=128).contains(&bytes) {
        tutti_simd::prefetch(start);
        tutti_simd::prefetch(start.wrapping_add(bytes - 1));
    }
}

impl SyncBackend for Shared<'_> {
    #[inline(always)]
    fn flag(&self, rank: usize, round: u64) -> &AtomicU64 {
        // SAFETY: the mailbox lies in the node group's mapping, and its flag is only ever used as an atomic.
        unsafe { &(*self.mailbox(rank, round)).flag }
    }

    #[inline(always)]
    fn futex(&self, rank: usize) -> &AtomicU32 {
        &self.node_group.control.statuses()[rank].futex.0
    }

    fn inside(&self, rank: usize) -> &AtomicU32 {
        &self.node_group.control.statuses()[rank].inside.0
    }

    fn gone(&self, rank: usize) -> &AtomicU32 {
        &self.node_group.control.statuses()[rank].gpu.gone
    }

    fn stop_from(&self) -> &AtomicU64 {
        &self.node_group.control.abort_flag().stop_from
    }

    #[inline(always)]
    fn spin(&self, mut ready: impl FnMut() -> bool) -> bool {
        ready() || self.keep_polling(ready)
    }

    fn sleep(&self, rank: usize, value: u32) {
        if interrupt::is_wanted() {
            self.node_group.control.abort(self.me);
        } else if interrupt::is_possible() {
            futex::sleep_for(self.futex(rank), value, interrupt::PERIOD);
        } else {
            futex::sleep(self.futex(rank), value);
        }
    }

    fn wake(&self, rank: usize) {
        futex::wake(self.futex(rank));
    }

    fn post(&self, awaited: Option<usize>) {
        let control = &self.node_group.control;
        match awaited {
            Some(peer) => {
                control.post(Wait { rank: self.me, site: WaitSite::Host, number: self.call, peer }, true)
            }
            None => control.statuses()[self.me].wait(WaitSite::Host).end(),
        }
    }

    fn pause(&self) {
        Backoff::without_polling().pause();
    }
}
