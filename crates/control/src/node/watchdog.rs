//! The monitor's task for a node group: it watches peers and deadlines, so that waiters need no clock.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tutti_base::log::log;
use tutti_base::monitor::{TICK, Task};
use tutti_base::os::poll::PollSet;
use tutti_base::wait::{Deadline, Due};
use tutti_base::{ErrorKind, Result};

use super::{Control, Wait, WaitSite, failure};
use crate::deadlock::{STUCK_AFTER, SURE_AFTER};

/// After so many ticks without a beat, a process counts as stopped.
const SILENT_TICKS: u32 = 8;
/// A wait on a heap fails once it has seemed lost for so many ticks in a row.
const LOST_TICKS: u32 = 20;
/// The ticks between two looks at a waiting rank's threads.
const STUCK_TICKS: u32 = 5;

pub(super) fn start(control: Arc<Control>) -> Result<Task> {
    let clock = |rank, site| Clock { rank, site, ended: 0, deadline: None, lost_ticks: 0, deadlock: None };
    let ranks = control.member_list.ranks_of_process(control.leader);
    let clocks = ranks.flat_map(|rank| WaitSite::ALL.map(|site| clock(rank, site))).collect();
    let heartbeats = vec![(0, 0); control.member_list.size()];
    let mut watchdog = Watchdog { control, clocks, heartbeats, told_of_fault: false };
    Task::start(move || {
        watchdog.tick();
        PollSet::new(TICK)
    })
}

/// Times one place where one rank may wait.
struct Clock {
    rank: usize,
    site: WaitSite,
    ended: u32,
    deadline: Option<Deadline>,
    lost_ticks: u32,
    /// Since when the wait has seemed to be in one.
    deadlock: Option<Deadline>,
}

impl Clock {
    /// Fails the communicator at the timeout, and before that returns a warning now and then.
    fn advance(&mut self, control: &Control) -> Option<String> {
        let status = &control.statuses()[self.rank];
        let wait = control.wait_on(self.rank, self.site);
        let ended = status.wait(self.site).ended.load(Relaxed);
        if std::mem::replace(&mut self.ended, ended) != ended || wait.is_none() {
            (self.deadline, self.deadlock) = (None, None);
            // All of a kernel's blocks share one post, so the end of one's wait says nothing of another's.
            if self.site != WaitSite::Kernel || !control.has_dead() {
                self.lost_ticks = 0;
            }
        }
        let lost = control.lost_by(wait?);
        self.lost_ticks = if lost.is_some() { self.lost_ticks + 1 } else { 0 };
        if let (Some(rank), LOST_TICKS) = (lost, self.lost_ticks) {
            control.fail(control.explain_absence(rank, wait?.call()), 0);
        }
        self.look_for_deadlock(control, wait?);
        match (wait?, self.deadline.get_or_insert_with(Deadline::start).due(status.timeout())) {
            (wait, Due::Warning(waited)) => return Some(control.warning(wait, waited)),
            (wait, Due::Timeout) => control.time_out(wait),
            (_, Due::Nothing) => {}
        }
        None
    }

    fn look_for_deadlock(&mut self, control: &Control, wait: Wait) {
        let waited = self.deadline.as_mut().map_or(Duration::ZERO, Deadline::waited);
        if waited < STUCK_AFTER {
            return;
        }
        if control.statuses()[self.rank].heartbeat.beats.load(Relaxed).is_multiple_of(STUCK_TICKS) {
            control.note_if_stuck(wait);
        }
        let Some(error) = control.deadlock(wait) else { return self.deadlock = None };
        if self.deadlock.get_or_insert_with(Deadline::start).waited() >= SURE_AFTER {
            control.fail(error, 0);
        }
    }
}

struct Watchdog {
    control: Arc<Control>,
    clocks: Vec<Clock>,
    /// Each rank's count of beats, and the ticks since that changed.
    heartbeats: Vec<(u32, u32)>,
    told_of_fault: bool,
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.tell_of_unheard_fault();
    }
}

impl Watchdog {
    fn tick(&mut self) {
        self.tell_of_unheard_fault();
        self.take_heartbeats();
        let control = &*self.control;
        if self.clocks.iter().any(|clock| control.wait_on(clock.rank, clock.site).is_some()) {
            control.look_for_deaths();
            // A stream may have silenced its doorbell just after the last ring.
            if control.check().is_err() || (0..control.member_list.size()).any(|rank| control.is_gone(rank)) {
                failure::wake_all(control);
            }
        }
        // There, each rank's control service keeps its clocks.
        if control.spans_hosts() {
            return;
        }
        // Ranks that wait for the same peers in the same call need one warning between them.
        let mut warnings: Vec<_> =
            self.clocks.iter_mut().filter_map(|clock| clock.advance(control)).collect();
        warnings.dedup();
        warnings.iter().for_each(|warning| log!(WARN, "{warning}"));
    }

    fn take_heartbeats(&mut self) {
        let statuses = self.control.statuses();
        for rank in self.control.member_list.ranks_of_process(self.control.leader) {
            statuses[rank].heartbeat.beats.fetch_add(1, Relaxed);
        }
        for (status, (seen, ticks)) in statuses.iter().zip(&mut self.heartbeats) {
            let beats = status.heartbeat.beats.load(Relaxed);
            *ticks = if std::mem::replace(seen, beats) == beats { ticks.saturating_add(1) } else { 0 };
            if *ticks == SILENT_TICKS {
                status.heartbeat.stuck_at.store(beats.wrapping_add(1), Relaxed);
            }
        }
    }

    /// A kernel's fault stops the host side too. If its rank has left, no call will ever return it.
    fn tell_of_unheard_fault(&mut self) {
        let control = &*self.control;
        let all_left = control.member_list.ranks_of_process(control.leader).all(|rank| control.is_gone(rank));
        if let Err(error) = control.check()
            && !std::mem::replace(&mut self.told_of_fault, true)
            && all_left
            && error.kind() == ErrorKind::InvalidUsage
        {
            log!(WARN, "{error}");
        }
    }
}
