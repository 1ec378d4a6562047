//! One process's hold on a node group's abort flag and status blocks: how a communicator fails, and how its ranks go.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};

use crate::deadlock::Callers;
use tutti_base::error::{AnyName, CallName, Numbered, encoded};
use tutti_base::log::log;
use tutti_base::os::memory::Mapping;
use tutti_base::os::{futex, process};
use tutti_base::sync::lock;
use tutti_base::wait::interrupt;
use tutti_base::{Error, ErrorKind, Result};

use super::MemberList;
use super::failure::{self, DIED, FailureWords, LEFT, RankWords};
use super::status::{AbortFlag, RankStatus};

/// A rank of a communicator that is still being made, and that its user therefore cannot abort.
#[derive(Clone)]
pub struct ChildRank {
    pub control: Arc<Control>,
    pub rank: usize,
    /// Its rank in the communicator that it is made from.
    pub parent: usize,
}

/// This process's view of a node group's shared memory.
pub struct Control {
    pub mapping: Arc<Mapping>,
    /// The mapping's first byte, one load nearer.
    start: usize,
    file: OwnedFd,
    pub member_list: MemberList,
    identity: u64,
    /// The rank on whose status block this process reports, and whose byte of the file it locks.
    pub leader: usize,
    /// Where the node group is one host of several, its ranks' numbers in their communicator, ascending.
    global_ranks: OnceLock<Vec<usize>>,
    pub callers: Callers,
    reporting: Mutex<()>,
    has_logged: AtomicBool,
    children: Mutex<Vec<ChildRank>>,
}

impl Control {
    /// The first bytes of fresh memory: no call is stopped. The rest starts as zeros.
    pub(super) const OPENING: [u8; 8] = u64::MAX.to_ne_bytes();
    pub const STATUSES_AT: usize = size_of::<AbortFlag>();

    /// The size of the control region, in whole pages of any size.
    pub fn bytes(size: usize) -> usize {
        (Self::STATUSES_AT + size * size_of::<RankStatus>()).next_multiple_of(1 << 16)
    }

    pub(super) fn new(
        file: OwnedFd,
        bytes: usize,
        member_list: MemberList,
        identity: u64,
        leader: usize,
    ) -> Result<Self> {
        let mapping = Arc::new(Mapping::new(&file, bytes)?);
        process::show_presence(file.as_fd(), leader)?;
        let (start, (global_ranks, reporting, has_logged, children)) =
            (mapping.start().expose_provenance(), Default::default());
        Ok(Self {
            mapping,
            start,
            file,
            member_list,
            identity,
            leader,
            global_ranks,
            callers: Callers::new(),
            reporting,
            has_logged,
            children,
        })
    }

    /// Ends set-up one way or the other, unless another rank has, and returns whether it has succeeded. One word
    /// decides, so all ranks agree, whoever dies when.
    pub(crate) fn settle(&self, succeeds: bool) -> bool {
        let outcome = 1 + u32::from(succeeds);
        self.abort_flag().settled.compare_exchange(0, outcome, SeqCst, SeqCst).err().unwrap_or(outcome) == 2
    }

    /// An address in the node group's shared memory.
    #[inline(always)]
    pub fn at(&self, offset: usize) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.start + offset)
    }

    #[inline]
    pub fn abort_flag(&self) -> &AbortFlag {
        // SAFETY: the mapping opens with an `AbortFlag`, which is all atomics.
        unsafe { &*self.at(0).cast() }
    }

    #[inline]
    pub fn statuses(&self) -> &[RankStatus] {
        // SAFETY: a status block for each rank follows the abort flag, and they are all atomics.
        unsafe { std::slice::from_raw_parts(self.at(Self::STATUSES_AT).cast(), self.member_list.size()) }
    }

    /// The number by which users know a rank.
    pub fn name(&self, rank: usize) -> usize {
        self.global_ranks.get().and_then(|ranks| ranks.get(rank)).copied().unwrap_or(rank)
    }

    /// The reverse of that, unless the rank is on another host.
    #[inline]
    pub fn local_rank(&self, name: usize) -> Option<usize> {
        self.global_ranks.get().map_or(Some(name), |ranks| ranks.binary_search(&name).ok())
    }

    /// The name by which users know a call.
    pub(crate) fn call_name(&self, call: CallName) -> AnyName {
        call.transfer(|rank| self.name(rank)).map_or(AnyName::Call(call), AnyName::Transfer)
    }

    pub(crate) fn join_hosts(&self, global_ranks: &[usize]) {
        self.global_ranks.get_or_init(|| global_ranks.to_vec());
    }

    pub(crate) fn spans_hosts(&self) -> bool {
        self.global_ranks.get().is_some()
    }

    /// Whether this is the first rank of its host to ask. That one tells other hosts of a failure that was found here.
    pub(crate) fn claim_telling(&self) -> bool {
        self.abort_flag().is_told.swap(1, Relaxed) == 0
    }

    /// Whether this is a copy in a forked child, which is no member and must disturb nothing.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        !process::is(self.identity)
    }

    /// The communicator's first failure, if it has failed.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.is_inherited() {
            return Err(Error::usage(
                "this communicator belongs to the parent process; make a new one after fork",
            )
            .with_fatal(true));
        }
        if self.has_failed() { Err(self.cause()) } else { Ok(()) }
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.abort_flag().stop_from.load(Acquire) != u64::MAX
            || self.abort_flag().gpu_fault.load(Acquire) != 0
    }

    /// Fails if a call must give up. The host's collectives before the one that failed need not.
    pub fn check_call(&self, call: impl Numbered) -> Result<()> {
        let is_stopped = self.abort_flag().stop_from.load(SeqCst) <= call.place().unwrap_or(u64::MAX - 1);
        if is_stopped { Err(self.cause()) } else { Ok(()) }
    }

    /// The first cause of a communicator that has failed.
    #[cold]
    pub fn cause(&self) -> Error {
        let local = |rank: usize| (rank < self.member_list.size()).then_some(rank);
        let reporter = failure::reporter(self);
        let faulty = (self.abort_flag().gpu_fault.load(Acquire) as usize).checked_sub(1);
        match (reporter.and_then(local), faulty.and_then(local)) {
            (Some(rank), _) => {
                let cause = encoded::from_bytes(
                    &self.statuses()[rank].cause.each_ref().map(|byte| byte.load(Relaxed)),
                )
                .with_fatal(true);
                if !self.has_logged.swap(true, Relaxed) {
                    log!(
                        ERROR,
                        "the communicator of rank {} has failed: {cause}{}",
                        self.name(self.leader),
                        self.last_calls()
                    );
                }
                cause
            }
            (None, Some(rank)) => self.fail(self.explain_fault(rank), 0),
            (None, None) => encoded::damaged().with_fatal(true),
        }
    }

    /// Fails the communicator from call `from` on, wakes whoever waits, and returns the first cause.
    #[cold]
    pub fn fail(&self, error: Error, from: u64) -> Error {
        let reporting = lock(&self.reporting);
        failure::report(self, self.leader, || {
            let cause = &self.statuses()[self.leader].cause;
            cause.iter().zip(encoded::to_bytes(&error)).for_each(|(byte, value)| byte.store(value, Relaxed));
        });
        drop(reporting);
        failure::stop(self, from);
        self.cause()
    }

    pub fn abort(&self, rank: usize) {
        if !self.is_inherited() {
            self.statuses()[rank].aborts.fetch_add(1, SeqCst);
            let children = lock(&self.children).clone();
            children
                .iter()
                .filter(|child| child.parent == rank)
                .for_each(|child| child.control.abort(child.rank));
            self.abort_calls(rank);
        }
    }

    /// The part of an abort that fails the communicator. The rank's shrink goes on.
    pub fn abort_calls(&self, rank: usize) {
        // A kernel's fault came first.
        let (_, rank) = (self.check(), self.name(rank));
        let message = format!("rank {rank} aborted the communicator");
        self.fail(Error::new(ErrorKind::Aborted, message).blaming([rank]), 0);
    }

    /// Comes before a thread of `rank` sleeps, and aborts if its program wants that.
    pub fn heed_interrupt(&self, rank: usize) {
        if interrupt::is_wanted() {
            self.abort(rank);
        }
    }

    pub fn aborts(&self, rank: usize) -> u32 {
        self.statuses()[rank].aborts.load(SeqCst)
    }

    /// Runs `work`, and meanwhile passes on to `child` each abort of its parent after the first `aborts`.
    pub fn guarding<T>(&self, child: ChildRank, aborts: u32, work: impl FnOnce() -> T) -> T {
        lock(&self.children).push(child.clone());
        if self.aborts(child.parent) != aborts {
            child.control.abort(child.rank);
        }
        let outcome = work();
        lock(&self.children)
            .retain(|other| !(Arc::ptr_eq(&other.control, &child.control) && other.rank == child.rank));
        outcome
    }

    /// Says that `rank` will send no more.
    pub fn leave(&self, rank: usize) {
        failure::leave(self, rank);
    }

    /// Marks the ranks of every process that has ended as dead, unless they had left.
    pub fn look_for_deaths(&self) {
        let is_absent =
            |leader: &usize| *leader != self.leader && process::is_absent(self.file.as_fd(), *leader);
        for rank in self
            .member_list
            .leaders()
            .filter(is_absent)
            .flat_map(|leader| self.member_list.ranks_of_process(leader))
        {
            // A rank that died between calls fails the next call that needs it. One that died within a call
            // fails that call now, whoever else is late.
            if failure::mark_dead(self, rank)
                && let Some(wait) = self.waits_of(rank).next()
            {
                self.fail(self.explain_absence(rank, wait.call()), 0);
            }
        }
    }

    pub fn is_gone(&self, rank: usize) -> bool {
        self.statuses()[rank].gpu.gone.load(Acquire) != 0
    }

    pub fn has_died(&self, rank: usize) -> bool {
        self.statuses()[rank].gpu.gone.load(Acquire) == DIED
    }

    /// The error of a call that needs a rank which is gone.
    pub fn explain_absence(&self, rank: usize, call: CallName) -> Error {
        self.absence(rank).in_call(self.call_name(call))
    }

    pub(crate) fn absence(&self, rank: usize) -> Error {
        let (kind, what) = match self.statuses().get(rank).map(|status| status.gpu.gone.load(Acquire)) {
            Some(LEFT) => (ErrorKind::Left, "dropped its communicator without making this call"),
            _ => (ErrorKind::Died, "died: its process has ended"),
        };
        let rank = self.name(rank);
        Error::new(kind, format!("rank {rank} {what}")).blaming([rank])
    }

    /// Fails the communicator because of a call. The host's collectives before it can still finish.
    pub fn fail_in(&self, error: Error, call: CallName) -> Error {
        self.fail(error, call.place().unwrap_or(0))
    }
}

impl FailureWords for Control {
    fn ranks(&self) -> usize {
        self.member_list.size()
    }

    fn rank_words(&self, rank: usize) -> RankWords<'_> {
        let RankStatus { gpu, futex, p2p_futex, .. } = &self.statuses()[rank];
        RankWords { gone: &gpu.gone, doorbell: &gpu.doorbell, futex: &futex.0, p2p_futex: &p2p_futex.0 }
    }

    fn stop_from_word(&self) -> &AtomicU64 {
        &self.abort_flag().stop_from
    }

    fn reporter_word(&self) -> &AtomicU32 {
        &self.abort_flag().reporter
    }

    fn wake_rank(&self, rank: usize) {
        let words = self.rank_words(rank);
        futex::wake(words.futex);
        futex::wake(words.p2p_futex);
    }
}
