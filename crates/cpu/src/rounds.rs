//! How CPU ranks signal, wait, sleep and expose their buffers in a collective. All its orderings are in this file, which
//! `tests/loom.rs` compiles against loom's atomics.

use crate::sync::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::sync::{AtomicU32, AtomicU64, fence};

/// A futex word that a peer has rung. It is not 0, so a sleeper is still found if the peer dies before waking it.
pub(crate) const RUNG: u32 = u32::MAX;

/// The words that ranks share, and the ways to pass time.
///
/// The control plane's `failure.rs` lowers `stop_from` and sets `gone`.
pub(crate) trait SyncBackend {
    /// The flag of the half that `round` uses. It holds that round's number once the rank's writes are done, and all its peers read it.
    fn flag(&self, rank: usize, round: u64) -> &AtomicU64;
    /// One more than the peer whose signal `rank` sleeps for, or `RUNG`, or 0.
    fn futex(&self, rank: usize) -> &AtomicU32;
    /// The threads of `rank` that use its peers' buffers.
    fn inside(&self, rank: usize) -> &AtomicU32;
    /// Not 0 once `rank` will signal no more.
    fn gone(&self, rank: usize) -> &AtomicU32;
    /// Calls from this number on must give up.
    fn stop_from(&self) -> &AtomicU64;

    /// Polls for a short while without sleeping, and returns whether `ready` came true.
    fn spin(&self, ready: impl FnMut() -> bool) -> bool;
    /// Sleeps while the futex word of `rank` holds `value`. It may return early.
    fn sleep(&self, rank: usize, value: u32);
    fn wake(&self, rank: usize);
    /// Tells the monitor whom this rank sleeps for, or that it no longer does.
    fn post(&self, awaited: Option<usize>);
    fn pause(&self);
}

/// Why a rank gave up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Interrupt {
    /// The communicator has failed.
    Stopped,
    /// This peer will never signal.
    Gone(usize),
}

/// One rank's side of the rounds. They count in 64 bits, which never wrap.
pub(crate) struct Rounds {
    me: usize,
    ranks: usize,
    /// The last round that this rank signalled.
    pub(crate) last: u64,
}

impl Rounds {
    pub(crate) fn new(me: usize, ranks: usize) -> Self {
        Self { me, ranks, last: 0 }
    }

    /// Starts from the next rank, so that ranks do not all go for the same cache line.
    #[inline(always)]
    pub(crate) fn peers(&self) -> impl Iterator<Item = usize> + Clone + use<> {
        (self.me + 1..self.ranks).chain(0..self.me)
    }

    /// Publishes this rank's writes to every peer, and waits for theirs. `prefetch` comes before each look at a peer's flag.
    #[inline(always)]
    pub(crate) fn round(
        &mut self,
        backend: &impl SyncBackend,
        call: u64,
        prefetch: impl Fn(usize),
    ) -> Result<(), Interrupt> {
        self.last += 1;
        backend.flag(self.me, self.last).store(self.last, Release);
        // Pairs with the fence in `sleep_for`: either the sleeper sees our flag, or we see its futex word.
        fence(SeqCst);
        let for_me = self.me as u32 + 1;
        for peer in self.peers() {
            let futex = backend.futex(peer);
            if futex.load(Relaxed) == for_me && futex.compare_exchange(for_me, RUNG, Relaxed, Relaxed).is_ok()
            {
                backend.wake(peer);
            }
        }
        // Each look reads every flag, so that their cache misses overlap.
        let have_all = || {
            self.peers().fold(true, |all, peer| {
                prefetch(peer);
                all & self.has_signalled(backend, peer)
            })
        };
        while !backend.spin(have_all)
            && let Some(late) = self.peers().find(|peer| !self.has_signalled(backend, *peer))
        {
            self.sleep_for(backend, late, call)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn has_signalled(&self, backend: &impl SyncBackend, peer: usize) -> bool {
        backend.flag(peer, self.last).load(Acquire) == self.last
    }

    #[cold]
    fn sleep_for(&self, backend: &impl SyncBackend, peer: usize, call: u64) -> Result<(), Interrupt> {
        backend.post(Some(peer));
        let outcome = loop {
            backend.futex(self.me).swap(peer as u32 + 1, Relaxed);
            fence(SeqCst);
            if self.has_signalled(backend, peer) {
                break Ok(());
            }
            if backend.stop_from().load(Acquire) <= call {
                break Err(Interrupt::Stopped);
            }
            // A rank signals before it goes, so its flag is read second.
            let is_lost =
                |rank: &usize| backend.gone(*rank).load(Acquire) != 0 && !self.has_signalled(backend, *rank);
            if let Some(lost) = self.peers().find(is_lost) {
                break Err(Interrupt::Gone(lost));
            }
            backend.sleep(self.me, peer as u32 + 1);
        };
        backend.futex(self.me).swap(0, Relaxed);
        backend.post(None);
        outcome
    }

    /// Runs `work` on the peers' buffers, unless the call has been stopped and they may have been taken back.
    pub(crate) fn access(
        &self,
        backend: &impl SyncBackend,
        call: u64,
        work: impl FnOnce(),
    ) -> Result<(), Interrupt> {
        backend.inside(self.me).fetch_add(1, Relaxed);
        // Pairs with the fence in `revoke`: either we see the stop, or the owner sees us inside.
        fence(SeqCst);
        let allowed = backend.stop_from().load(Acquire) > call;
        if allowed {
            work();
        }
        backend.inside(self.me).fetch_sub(1, Release);
        if allowed { Ok(()) } else { Err(Interrupt::Stopped) }
    }

    /// Waits until no peer is in this rank's buffers. The call must have been stopped.
    #[cold]
    pub(crate) fn revoke(&self, backend: &impl SyncBackend, is_worth_waiting_for: impl Fn(usize) -> bool) {
        fence(SeqCst);
        for peer in self.peers() {
            while backend.inside(peer).load(Acquire) != 0 && is_worth_waiting_for(peer) {
                backend.pause();
            }
        }
    }
}

/// The futex word of a rank's connections, which any number of its threads sleep on and any peer rings.
///
/// It is odd while it may have a sleeper, and only counts up. Were it cleared, one thread could set it again between
/// another's last look and its sleep, and that one would miss the ring.
pub(crate) struct P2pFutex<'a>(pub(crate) &'a AtomicU32);

impl P2pFutex<'_> {
    /// Comes before a thread's last look at its connections, and returns the value to sleep on.
    pub(crate) fn set(&self) -> u32 {
        let value = self.0.fetch_or(1, Relaxed) | 1;
        fence(SeqCst);
        value
    }

    /// Follows a rank's signals, and passes `wake` each futex word that has a sleeper. The fence pairs with that in `set`.
    #[inline(always)]
    pub(crate) fn ring<'a>(futexes: impl Iterator<Item = P2pFutex<'a>>, wake: impl Fn(&AtomicU32)) {
        fence(SeqCst);
        for P2pFutex(futex) in futexes.filter(|futex| futex.0.load(Relaxed) % 2 == 1) {
            futex.fetch_add(1, Relaxed);
            wake(futex);
        }
    }
}
