//! How survivors agree on who is left, with no leader and no lock, so that any of them may die or stop at any step.
//!
//! Agreements are numbered *epochs*. A rank asks to be in the next by writing its number on its vote. Whoever
//! sees that all ranks which are still expected have asked writes their list on its own vote, and tries to swap
//! the abort flag's decision for one that names the epoch and itself. One swap succeeds, and that list stands.
//!
//! If those that have asked are no quorum, the decision says that instead, and keeps the members of the last.
//!
//! Every access is sequentially consistent.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use tutti_base::Result;
use tutti_base::os::futex;
use tutti_base::wait::{Deadline, Due};

use super::Control;
use crate::shrink::{Rivals, left_out, no_quorum, warn_of_absent};

/// How long a rank that a timeout has named still has to come.
const LAST_CHANCE: Duration = Duration::from_millis(100);
/// How long ranks without a quorum wait for the monitor to find that the absent ones are stopped.
const INQUIRY: Duration = Duration::from_millis(700);

/// A set of ranks.
#[repr(C)]
struct Ranks([AtomicU64; 2]);

impl Ranks {
    fn store(&self, ranks: &[usize]) {
        let bits = ranks.iter().fold(0u128, |bits, rank| bits | 1 << rank);
        self.0[0].store(bits as u64, SeqCst);
        self.0[1].store((bits >> 64) as u64, SeqCst);
    }

    fn has(&self, rank: usize) -> bool {
        self.0[rank / 64].load(SeqCst) >> (rank % 64) & 1 == 1
    }
}

/// What a rank proposes for an epoch.
#[repr(C)]
struct Proposal {
    members: Ranks,
    /// Whether the communicator had failed. Then those left out stay out, or they could go on as a second job.
    is_final: AtomicU32,
    /// Whether all members have a GPU.
    have_gpus: AtomicU32,
    /// If there was no quorum, those that asked, and those that did not.
    refused: Ranks,
    absent: Ranks,
}

/// A rank's part of the membership agreement. Only that rank writes it.
#[repr(C)]
pub(super) struct Vote {
    /// The epoch that it asks to be in, or 0. It is stored after the next two.
    epoch: AtomicU32,
    has_gpu: AtomicU32,
    unwanted: Ranks,
    /// For an even epoch and an odd one. One that won is overwritten only after the next decision.
    proposals: [Proposal; 2],
}

/// What an epoch has decided.
pub struct Decision {
    pub epoch: u32,
    pub members: Vec<usize>,
    pub have_gpus: bool,
    is_final: bool,
    refused: Vec<usize>,
    absent: Vec<usize>,
    /// The abort flag's word: the epoch, above a byte for the rank whose proposal won.
    word: u32,
}

/// One rank's attendance, for as many epochs as it takes.
pub struct JoinRequest<'a> {
    control: &'a Control,
    rank: usize,
    aborts: u32,
    has_list: bool,
}

impl<'a> JoinRequest<'a> {
    /// `aborts` is the rank's count of them when its call began.
    pub fn new(control: &'a Control, rank: usize, aborts: u32, unwanted: &[usize], has_gpu: bool) -> Self {
        let vote = &control.statuses()[rank].vote;
        vote.unwanted.store(unwanted);
        vote.has_gpu.store(has_gpu.into(), SeqCst);
        Self { control, rank, aborts, has_list: !unwanted.is_empty() }
    }

    fn vote(&self, rank: usize) -> &Vote {
        &self.control.statuses()[rank].vote
    }

    /// Whether a rank lives, and still wants what this epoch decides.
    pub fn is_asking(&self, rank: usize, epoch: u32) -> bool {
        self.vote(rank).epoch.load(SeqCst) == epoch && !self.control.is_gone(rank)
    }

    fn latest(&self) -> Decision {
        loop {
            let word = self.control.abort_flag().decision.load(SeqCst);
            let epoch = word >> 8;
            let size = self.control.member_list.size();
            let proposal = &self.vote(word as u8 as usize % size).proposals[epoch as usize % 2];
            let [mut members, refused, absent] = [&proposal.members, &proposal.refused, &proposal.absent]
                .map(|ranks| Vec::from_iter((0..size).filter(|rank| ranks.has(*rank))));
            if epoch == 0 {
                members = (0..size).collect();
            }
            let [is_final, have_gpus] =
                [&proposal.is_final, &proposal.have_gpus].map(|flag| epoch > 0 && flag.load(SeqCst) == 1);
            if self.control.abort_flag().decision.load(SeqCst) == word {
                return Decision { epoch, members, have_gpus, is_final, refused, absent, word };
            }
        }
    }

    /// Attends the next epoch, and returns its decision. Ranks that do not ask within `timeout` are left out.
    pub fn attend(&self, timeout: Duration) -> Result<Decision> {
        let (control, last) = (self.control, self.latest());
        let epoch = last.epoch + 1;
        let mut deadline = Deadline::start();
        let mut in_doubt = None;
        let mut eligible =
            if last.is_final { last.members.clone() } else { (0..control.member_list.size()).collect() };
        eligible.retain(|rank| !self.vote(self.rank).unwanted.has(*rank));
        self.check_is_among(&eligible)?;
        self.vote(self.rank).epoch.store(epoch, SeqCst);
        while control.abort_flag().decision.load(SeqCst) == last.word {
            control.check_shrink_goes_on(self.rank, self.aborts)?;
            control.look_for_deaths();
            // Where either rank would leave out the other, they are not making the same call.
            let shuns = |one: usize, other| self.vote(one).unwanted.has(other);
            let is_voter = |rank: &usize| {
                self.is_asking(*rank, epoch) && !shuns(*rank, self.rank) && !shuns(self.rank, *rank)
            };
            let voters: Vec<_> = eligible.iter().copied().filter(is_voter).collect();
            let is_wanted = |rank: &usize| !voters.iter().any(|voter| shuns(*voter, *rank));
            eligible.retain(|rank| !control.is_gone(*rank));
            let (members, left_out): (Vec<_>, Vec<_>) =
                eligible.iter().copied().filter(is_wanted).partition(|rank| voters.contains(rank));
            let has_stopped = |rank: &usize| control.statuses()[*rank].has_stopped();
            let mut awaited = left_out.clone();
            let suspects = control.suspects();
            let has_time = deadline.waited() < LAST_CHANCE;
            awaited.retain(|rank| !suspects.contains(rank) || has_time && !has_stopped(rank));
            let due = if awaited.is_empty() { Due::Timeout } else { deadline.due(timeout) };
            warn_of_absent(&due, &awaited);
            if due == Due::Timeout {
                let absent: Vec<_> = left_out.into_iter().filter(|rank| !has_stopped(rank)).collect();
                if !Rivals::of(&members, &absent).outnumber(members.len()) {
                    if !awaited.is_empty() {
                        control.go_on_without(awaited, timeout);
                    }
                    self.propose(&last, &members)?;
                } else if in_doubt.get_or_insert_with(Instant::now).elapsed() > INQUIRY {
                    self.refuse(&last, &members, &absent);
                }
            }
            control.heed_interrupt(self.rank);
            futex::sleep_for(&control.abort_flag().decision, last.word, Duration::from_millis(10));
        }
        // No later epoch has a member who asked only for this one.
        match self.latest() {
            decision if decision.refused.contains(&self.rank) => {
                Err(no_quorum(&decision.refused, &decision.absent))
            }
            // It came just too late for the others, who may try again.
            decision if !decision.refused.is_empty() => self.attend(timeout),
            // The others were still at an earlier call, which was without this rank.
            decision if !decision.members.contains(&self.rank) && !decision.is_final && self.has_list => {
                self.attend(timeout)
            }
            decision => self.check_is_among(&decision.members).map(|()| decision),
        }
    }

    fn propose(&self, last: &Decision, members: &[usize]) -> Result<()> {
        // Those that an earlier epoch left out do not become a second job, unless they ask for just that.
        let is_on_purpose = self.has_list && !self.control.has_failed();
        if !is_on_purpose && !members.iter().any(|rank| last.members.contains(rank)) {
            self.check_is_among(&last.members)?;
        }
        let have_gpus = members.iter().all(|rank| self.vote(*rank).has_gpu.load(SeqCst) == 1);
        self.decide(last, |proposal| {
            proposal.members.store(members);
            proposal.have_gpus.store(have_gpus.into(), SeqCst);
            proposal.is_final.store(self.control.has_failed().into(), SeqCst);
            proposal.refused.store(&[]);
        });
        Ok(())
    }

    fn refuse(&self, last: &Decision, members: &[usize], absent: &[usize]) {
        self.decide(last, |proposal| {
            proposal.members.store(&last.members);
            proposal.is_final.store(last.is_final.into(), SeqCst);
            proposal.refused.store(members);
            proposal.absent.store(absent);
        });
    }

    /// Tries to make this rank's proposal the decision after `last`.
    fn decide(&self, last: &Decision, write: impl FnOnce(&Proposal)) {
        let epoch = last.epoch + 1;
        let decision = &self.control.abort_flag().decision;
        write(&self.vote(self.rank).proposals[epoch as usize % 2]);
        let _ = decision.compare_exchange(last.word, epoch << 8 | self.rank as u32, SeqCst, SeqCst);
        futex::wake(decision);
    }

    fn check_is_among(&self, members: &[usize]) -> Result<()> {
        if members.contains(&self.rank) { Ok(()) } else { Err(left_out(self.rank, members)) }
    }
}

impl Drop for JoinRequest<'_> {
    fn drop(&mut self) {
        self.vote(self.rank).epoch.store(0, SeqCst);
    }
}
