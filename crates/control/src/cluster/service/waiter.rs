//! A thread's side of a long wait across hosts: it posts the wait, and warns or fails by what the control service has learnt.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tutti_base::error::Numbered;
use tutti_base::log::log;
use tutti_base::os::threads;
use tutti_base::wait::{Deadline, Due};
use tutti_base::{ErrorKind, Result};
use tutti_plan::{Call, name_ranks};

use super::waits::{CHECK_THE_PATH, LONG_WAIT, SILENCE, Wait};
use crate::blame;
use crate::cluster::Net;
use crate::deadlock::{self, STUCK_AFTER, SURE_AFTER};

/// A peer that a wait cannot end without.
pub struct Awaited {
    pub peer: usize,
    pub has_connection: bool,
    /// Why its connection has ended, and when.
    pub trouble: Option<(String, Instant)>,
    /// For how long the network has lost all that its connection has sent.
    pub unacknowledged_for: Duration,
}

impl Awaited {
    /// For a waiter that finds out in shared memory whether the peer has gone.
    pub fn on_this_host(peer: usize) -> Self {
        Self { has_connection: true, ..Self::without_connection(peer) }
    }

    pub fn without_connection(peer: usize) -> Self {
        Self { peer, has_connection: false, trouble: None, unacknowledged_for: Duration::ZERO }
    }
}

/// One long wait, which is posted until it is dropped.
pub struct WaitState<N> {
    net: Arc<Net>,
    name: N,
    /// A call on a heap has none.
    call: Option<Call>,
    /// Since when it has seemed that only a rank which has left could end it.
    stranded: Option<Instant>,
    key: u64,
    deadline: Deadline,
    /// Since the wait last moved, since its rank's threads were last looked at, and since it has seemed to be in a deadlock.
    still: Instant,
    looked: Instant,
    deadlock: Option<Instant>,
}

impl<N: Numbered + Copy> WaitState<N> {
    pub fn new(net: &Arc<Net>, name: N, call: Option<Call>) -> Self {
        let wait_states = &mut net.service().wait_states;
        wait_states.made += 1;
        let title = blame::title(name, call);
        let now = Instant::now();
        let wait = Wait {
            call: title,
            peers: BTreeSet::new(),
            since: now,
            on_gpu: name.is_on_gpu(),
            is_stuck: false,
        };
        wait_states.waits.insert(wait_states.made, wait);
        let (key, deadline) = (wait_states.made, Deadline::start());
        Self {
            net: net.clone(),
            name,
            call,
            stranded: None,
            key,
            deadline,
            still: now,
            looked: now,
            deadlock: None,
        }
    }

    /// Says that the wait does not stand still.
    pub fn note_progress(&mut self) {
        if std::mem::replace(&mut self.still, Instant::now()).elapsed() > STUCK_AFTER {
            self.net.service().wait_states.waits.entry(self.key).and_modify(|wait| wait.is_stuck = false);
        }
    }

    /// Notes whether its rank is stuck, and fails the communicator if a transfer is in a deadlock.
    fn look_for_deadlock(&mut self, awaited: &[Awaited]) -> Result<()> {
        let (net, on_gpu) = (&self.net.clone(), self.name.is_on_gpu());
        if self.still.elapsed() < STUCK_AFTER || self.looked.elapsed() < 2 * LONG_WAIT {
            return Ok(());
        }
        self.looked = Instant::now();
        // A wait on a heap has no call, and data that the network loses is another fault.
        let is_stuck = (self.call.is_some() || self.name.is_transfer())
            && awaited.iter().all(|one| one.unacknowledged_for.is_zero() && one.trouble.is_none())
            && (on_gpu || net.control().callers.is_alone(threads::current(), net.place().1));
        let wait_states = &mut net.service().wait_states;
        wait_states.waits.entry(self.key).and_modify(|wait| wait.is_stuck = is_stuck);
        let found = wait_states
            .stuck(net.me, on_gpu)
            .filter(|(_, blame)| self.name.is_transfer() && blame.late.is_empty());
        self.deadlock = found.as_ref().map(|_| self.deadlock.unwrap_or(self.looked));
        match found.filter(|_| self.deadlock.is_some_and(|since| since.elapsed() >= SURE_AFTER)) {
            Some((wait, blame)) => {
                let peers = Vec::from_iter(wait.peers.iter().copied());
                Err(net.fail_from(
                    deadlock::error(net.me, (&wait.call, self.call), &peers, &blame).in_call(self.name),
                    0,
                ))
            }
            None => Ok(()),
        }
    }

    /// [`Self::keep`] for a wait that any of these peers could end. [`Net::explain_loss`] judges those that have left.
    pub fn keep_for_any(&mut self, mut awaited: Vec<Awaited>) -> Result<()> {
        let service = self.net.service();
        if !awaited.iter().all(|one| service.has_left(one.peer)) {
            awaited.retain(|one| !service.has_left(one.peer));
        }
        drop(service);
        self.time(&awaited, false)
    }

    /// [`Self::keep`] for a wait that any rank could end. One that has left is to blame only once all the rest wait too.
    pub fn keep_for_anybody(&mut self) -> Result<()> {
        let (net, service) = (&self.net, self.net.service());
        let has_left = |rank: &usize| service.has_left(*rank);
        let (left, mut peers): (Vec<_>, Vec<_>) =
            (0..net.size()).filter(|rank| *rank != net.me).partition(has_left);
        let is_stranded =
            !left.is_empty() && service.wait_states.blame(net.me, peers.iter().copied()).late.is_empty();
        drop(service);
        self.stranded = is_stranded.then(|| self.stranded.unwrap_or_else(Instant::now));
        if self.stranded.is_some_and(|since| since.elapsed() > SILENCE) {
            peers.extend(left);
        }
        self.keep(&peers.into_iter().map(Awaited::without_connection).collect::<Vec<_>>())
    }

    /// Comes before each sleep, and fails the communicator if the wait is in vain.
    pub fn keep(&mut self, awaited: &[Awaited]) -> Result<()> {
        self.time(awaited, true)
    }

    fn time(&mut self, awaited: &[Awaited], needs_all: bool) -> Result<()> {
        let net = &self.net.clone();
        let (control, local_rank) = net.place();
        control.heed_interrupt(local_rank);
        if let Err(cause) = control.check_call(self.name) {
            if cause.kind() == ErrorKind::Timeout {
                // Another rank's clock was only a little ahead.
                net.service().doubt_paths_to_silent(awaited);
            }
            return Err(cause);
        }
        self.look_for_deadlock(awaited)?;
        let mut service = net.service();
        let peers = BTreeSet::from_iter(awaited.iter().map(|one| one.peer));
        if let Some(error) = awaited.iter().filter(|_| needs_all).find_map(|one| service.explain(net, one)) {
            return Err(net.fail_in(error.in_call(self.name), self.name));
        }
        let Some(wait) = service.wait_states.waits.get_mut(&self.key) else { return Ok(()) };
        wait.peers.clone_from(&peers);
        let timeout = control.statuses()[local_rank].timeout();
        let (due, title) = match self.deadline.due(timeout) {
            Due::Nothing => return Ok(()),
            due => (due, wait.call.clone()),
        };
        let blame = service.wait_states.blame(net.me, peers.iter().copied());
        match due {
            Due::Timeout if blame.late.is_empty() => {
                peers.iter().for_each(|peer| service.doubt_path_to(*peer))
            }
            Due::Timeout => service.doubt_paths_to_silent(awaited),
            _ => {}
        }
        drop(service);
        let peers = Vec::from_iter(peers);
        let (ranks, mut story) = blame.explain(&title, &peers);
        // No collective deadlocks by itself.
        if blame.stays_within(&title) && self.call.is_some_and(|call| !call.collective.is_transfer()) {
            story = format!(
                "{}, which waits in the same call, so a connection loses its data; {CHECK_THE_PATH}",
                name_ranks(&peers)
            );
        }
        if let Due::Warning(waited) = due {
            log!(WARN, "{}", blame::warning(&title, waited, &story));
            return Ok(());
        }
        Err(net.fail_from(
            blame::timed_out(self.call, &control.statuses()[local_rank], &story)
                .blaming(ranks)
                .in_call(self.name),
            0,
        ))
    }
}

impl<N> Drop for WaitState<N> {
    fn drop(&mut self) {
        self.net.service().wait_states.waits.remove(&self.key);
    }
}
