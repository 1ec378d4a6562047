//! The thread that watches peers and deadlines for all of a process's ranks, so that waiters need no clock.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use tutti_plan::name_ranks;

use super::{Control, Roster, Side};
use crate::error::{CallName, Doing, warn};
use crate::{ErrorKind, Result};

const TICK: Duration = Duration::from_millis(50);
const FIRST_WARNING: Duration = Duration::from_secs(30);
const SIDES: [Side; 5] = [Side::Host, Side::Link, Side::Kernel, Side::Stream, Side::Crew];

/// Ends its thread on drop.
pub(super) struct Monitor(Option<(mpsc::Sender<()>, JoinHandle<()>)>, Arc<Control>);

impl Monitor {
    pub(super) fn start(control: Arc<Control>, roster: Roster) -> Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let ranks = roster.housemates(control.leader);
        let clocks = ranks.flat_map(|rank| SIDES.map(|side| Clock::new(rank, side))).collect();
        let mut watch = Watch { control: control.clone(), roster, clocks, told_of_fault: false };
        let thread = std::thread::Builder::new().name("tutti-monitor".to_owned()).spawn(move || {
            let mut last = Instant::now();
            while stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                // Time for which this process was itself stopped is no peer's fault.
                watch.tick(std::mem::replace(&mut last, Instant::now()).elapsed().min(4 * TICK));
            }
            watch.tell_of_unheard_fault();
        });
        Ok(Self(Some((stop, thread.doing("start the monitor thread")?)), control))
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        match self.0.take() {
            // A forked child has no such thread.
            thread if self.1.is_inherited() => std::mem::forget(thread),
            Some((stop, thread)) => {
                drop(stop);
                let _ = thread.join();
            }
            None => {}
        }
    }
}

/// Times one place where one rank may wait.
struct Clock {
    rank: usize,
    side: Side,
    ended: u32,
    waited: Option<Duration>,
    warnings: u32,
}

impl Clock {
    fn new(rank: usize, side: Side) -> Self {
        Self { rank, side, ended: 0, waited: None, warnings: 0 }
    }
}

struct Watch {
    control: Arc<Control>,
    roster: Roster,
    clocks: Vec<Clock>,
    told_of_fault: bool,
}

impl Watch {
    fn tick(&mut self, elapsed: Duration) {
        self.tell_of_unheard_fault();
        let control = &*self.control;
        if self.clocks.iter().all(|clock| control.desks()[clock.rank].wait(clock.side).awaited().is_none()) {
            self.clocks.iter_mut().for_each(|clock| clock.waited = None);
            return;
        }
        self.look_for_deaths();
        // A stream may have silenced its doorbell just after the last ring.
        if control.check().is_err() || (0..self.roster.size()).any(|rank| control.is_gone(rank)) {
            control.rouse();
        }
        // Ranks that wait for the same peers in the same call need one warning between them.
        let mut said = Vec::new();
        for clock in &mut self.clocks {
            if let Some(warning) = time(control, clock, elapsed).filter(|warning| !said.contains(warning)) {
                warn(format_args!("{warning}"));
                said.push(warning);
            }
        }
    }

    /// A kernel's fault stops the host side too. If its rank has left, no call will ever return it.
    fn tell_of_unheard_fault(&mut self) {
        let all_left = self.roster.housemates(self.control.leader).all(|rank| self.control.is_gone(rank));
        if let Err(error) = self.control.check()
            && !std::mem::replace(&mut self.told_of_fault, true)
            && all_left
            && error.kind() == ErrorKind::InvalidUsage
        {
            warn(format_args!("{error}"));
        }
    }

    fn look_for_deaths(&self) {
        let control = &*self.control;
        let absent = |leader: &usize| *leader != control.leader && control.process_is_absent(*leader);
        for rank in self.roster.leaders().filter(absent).flat_map(|leader| self.roster.housemates(leader)) {
            // A rank that died between calls fails the next call that needs it. One that died within a call
            // fails that call now, whoever else is late.
            let waiting =
                SIDES.into_iter().find(|side| control.desks()[rank].wait(*side).awaited().is_some());
            if let (true, Some(side)) = (control.bury(rank), waiting) {
                control.fail(control.explain_absence(rank, call_of(control, rank, side)), 0);
            }
        }
    }
}

fn call_of(control: &Control, rank: usize, side: Side) -> CallName {
    CallName {
        on_gpu: !matches!(side, Side::Host | Side::Link),
        number: control.desks()[rank].wait(side).call.load(Relaxed),
    }
}

/// Advances a clock. Fails the communicator at the timeout, and before that returns a warning now and then.
fn time(control: &Control, clock: &mut Clock, elapsed: Duration) -> Option<String> {
    let desk = &control.desks()[clock.rank];
    let (awaited, ended) = (desk.wait(clock.side).awaited(), desk.wait(clock.side).ended.load(Relaxed));
    let same_wait = std::mem::replace(&mut clock.ended, ended) == ended;
    clock.waited =
        awaited.map(|_| clock.waited.filter(|_| same_wait).map_or(Duration::ZERO, |time| time + elapsed));
    let (awaited, waited) = awaited.zip(clock.waited)?;
    if waited.is_zero() {
        clock.warnings = 0;
    }
    let timeout = desk.timeout();
    let next_warning = FIRST_WARNING.min(timeout / 2) * 2u32.saturating_pow(clock.warnings);
    if waited < next_warning.min(timeout) {
        return None;
    }

    // Every rank that is in a collective waits too. If all do, the awaited one has been stopped in mid-wait.
    let call = call_of(control, clock.rank, clock.side);
    let sides = if call.on_gpu { &SIDES[2..] } else { &SIDES[..1] };
    let is_late =
        |rank: &usize| sides.iter().all(|side| control.desks()[*rank].wait(*side).awaited().is_none());
    let mut late: Vec<usize> = (0..control.desks().len()).filter(is_late).collect();
    if late.is_empty() || call.is_transfer() {
        late = vec![awaited];
    }
    let who = name_ranks(&late);
    if waited < timeout {
        clock.warnings += 1;
        return Some(format!("{call}: waited {next_warning:?} so far for {who}, alive but late"));
    }
    control.time_out(late, timeout, call);
    None
}
