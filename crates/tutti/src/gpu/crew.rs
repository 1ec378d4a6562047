//! A crew is a communicator's ranks in one process and on one GPU.
//!
//! Their kernels would wait for each other, which deadlocks if two of their streams share a hardware queue. So
//! unless the process has queues to spare, they meet on the host, and the last to arrive launches for all. A group
//! that holds the whole crew does the same, since it is faster. If the crew is the whole communicator, that
//! launch is fused: it makes the moves and nothing else.

use std::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Release},
};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tutti_plan::{Call, Placement, Plan, Protocol, Shots};

use super::arguments::{Comm, FusedRank, Launch};
use super::compile::{self, Kernel, THREADS};
use super::cuda::{self, Device, Event, Function, RawEvent};
use super::order::{Order, Pending, launch_rounds};
use crate::config::variable;
use crate::error::lock;
use crate::job::Side;
use crate::{Error, Result};

pub(super) struct Crew {
    pub(super) ranks: Vec<usize>,
    /// The joint launch's kernel, if there is any use for one.
    kernel: Option<Function>,
    is_fused: bool,
    /// Whether calls outside captures always meet.
    meets: bool,
    /// The hardware queues of this process.
    queues: usize,
    /// Follows the latest joint launch outside a capture, and the latest within one.
    done: [Event; 2],
    room: Mutex<Vec<Seat>>,
    /// The number of meetings that have ended. It changes under the room's lock.
    meetings: AtomicU64,
    ended: Condvar,
}

/// A rank that waits in the room.
struct Seat {
    launch: Launch,
    call: Call,
    /// Follows the earlier work of its stream.
    ready: Option<RawEvent>,
}

impl Crew {
    pub(super) fn new(device: &'static Device, ranks: Vec<usize>, size: usize, comm: &Comm) -> Result<Self> {
        let is_fused = ranks.len() == size && !comm.spans_gpus;
        let kernel = if is_fused { Some(Kernel::Fused) } else { (ranks.len() > 1).then_some(Kernel::Crew) };
        // Streams of the program's own take queues too, so only a user who has set aside plenty is trusted.
        let queues =
            variable::<usize>("CUDA_DEVICE_MAX_CONNECTIONS").ok().flatten().map(|queues| queues.min(32));
        let launches_block = variable::<u8>("CUDA_LAUNCH_BLOCKING").is_ok_and(|blocking| blocking == Some(1));
        let side_by_side =
            queues.is_some_and(|queues| queues >= 2 * ranks.len()) && !launches_block && !comm.takes_turns;
        Ok(Self {
            kernel: kernel.map(|kernel| compile::load(device, kernel, size)).transpose()?,
            is_fused,
            meets: ranks.len() > 1 && !side_by_side,
            queues: queues.unwrap_or(8),
            done: [Event::new(device)?, Event::new(device)?],
            room: Mutex::new(Vec::with_capacity(ranks.len())),
            meetings: AtomicU64::new(0),
            ended: Condvar::new(),
            ranks,
        })
    }

    fn of<'a>(pending: &Pending<'a>) -> &'a Self {
        &pending.order.rank.attachment.crews[pending.order.rank.crew]
    }

    /// Takes a seat, or launches for all if it is the last. Returns the meeting to wait for.
    fn arrive(&self, pending: &mut Pending<'_>, launch: Launch) -> Result<u64> {
        let mut room = lock(&self.room);
        let (meeting, is_last) = (self.meetings.load(Acquire), room.len() + 1 == self.ranks.len());
        let ready = (!is_last).then(|| pending.mark()).transpose().map_err(|error| pending.fail(error))?;
        room.push(Seat { launch, call: pending.order.request.call, ready });
        if is_last {
            room.sort_unstable_by_key(|seat| seat.launch.schedule.me);
            // A failure is the communicator's, so each rank finds it there when the meeting ends.
            let _ = self.launch(pending, &room).map_err(|error| pending.fail(error));
            room.clear();
            self.meetings.store(meeting + 1, Release);
            self.ended.notify_all();
        }
        Ok(meeting)
    }

    fn launch(&self, last: &Pending<'_>, seats: &[Seat]) -> Result<()> {
        let Order { rank, stream, .. } = *last.order;
        let (attachment, first) = (&*rank.attachment, &seats[0]);
        let size = attachment.job.size();
        let Some(kernel) = self.kernel else { return Err(Error::usage("this crew has no joint kernel")) };
        if self.is_fused && seats.iter().any(|seat| seat.launch.signature != first.launch.signature) {
            let signatures: Vec<_> = seats.iter().map(|seat| seat.launch.signature).collect();
            return Err(rank.control().fail_mismatch(&signatures, last.name()));
        }
        // SAFETY: each seated rank is inside its call, so its event lives and its order's promises hold. Each
        // kernel reads an argument of its full capacity.
        unsafe {
            seats.iter().filter_map(|seat| seat.ready).try_for_each(|ready| ready.precede(stream))?;
            if self.is_fused {
                let mut all = vec![FusedRank::default(); compile::capacity_for(size)];
                for (me, (part, seat)) in all.iter_mut().zip(seats).enumerate() {
                    let plan = Plan::new(&seat.call, me, size, Shots::Two, attachment.tuning.grain);
                    *part = FusedRank { plan, input: seat.launch.input, output: seat.launch.output };
                }
                // A block for each sweep of `fold`, which counts a sweep's bytes in 31 bits.
                let sweep = u64::from(THREADS) * 16 * if size <= 2 { 2 } else { 1 };
                let blocks = all[0].plan.longest().div_ceil(sweep).clamp(1, 1 << 16) as u32;
                let arguments = [(&raw const first.launch.arithmetic).cast(), all.as_ptr().cast()];
                cuda::launch(rank.device, kernel, [blocks, size as u32], stream, arguments)?;
            } else {
                let mut calls: Vec<_> = seats.iter().map(|seat| seat.launch).collect();
                calls.resize(compile::capacity_for(size), first.launch);
                launch_rounds(rank.device, kernel, &attachment.comm, &mut calls, seats.len(), stream)?;
            }
            self.done[usize::from(last.capture.is_some())].0.record(stream)
        }
    }

    /// Waits for a meeting to end, and orders the rank's stream after the joint launch.
    fn leave(
        &self,
        pending: &mut Pending<'_>,
        meeting: u64,
        launch: &Launch,
    ) -> Result<(Protocol, Placement)> {
        let (rank, is_over) = (pending.order.rank, || self.meetings.load(Acquire) != meeting);
        if !is_over() {
            let start = Instant::now();
            while !is_over() && start.elapsed() < Duration::from_micros(500) {
                std::thread::yield_now();
            }
            self.sleep(pending, is_over)?;
        }
        let (_current, done) = (rank.device.enter()?, self.done[usize::from(pending.capture.is_some())].0);
        // SAFETY: the stream is live, and the event is not recorded again before this rank comes again.
        unsafe { done.precede(pending.order.stream) }.map_err(|error| pending.fail(error))?;
        pending.ends_at(done);
        rank.control().check()?;
        Ok(if self.is_fused {
            (Protocol::Direct, Placement::Fused)
        } else {
            (launch.hoped_protocol(), rank.attachment.placement)
        })
    }

    /// Sleeps in the room, where the monitor can see it. On a failure, the rank gives up its seat.
    fn sleep(&self, pending: &Pending<'_>, is_over: impl Fn() -> bool) -> Result<()> {
        let (me, control) = (pending.order.rank.rank, pending.order.rank.control());
        let post = control.desks()[me].wait(Side::Crew);
        let (mut room, mut outcome) = (lock(&self.room), Ok(()));
        while !is_over() {
            let is_seated =
                |rank: usize| room.iter().any(|seat| usize::from(seat.launch.schedule.me) == rank);
            let absent: Vec<usize> = self.ranks.iter().copied().filter(|rank| !is_seated(*rank)).collect();
            if let Some(gone) = absent.iter().find(|rank| control.is_gone(**rank)) {
                control.fail(control.explain_absence(*gone, pending.name()), 0);
            }
            outcome = control.check();
            if outcome.is_err() {
                room.retain(|seat| usize::from(seat.launch.schedule.me) != me);
                break;
            }
            post.post(pending.name().number, absent.first().copied().unwrap_or(me));
            room = self
                .ended
                .wait_timeout(room, Duration::from_millis(20))
                .unwrap_or_else(PoisonError::into_inner)
                .0;
        }
        post.end();
        outcome
    }
}

/// Whether a call is launched jointly with its crew, given the calls of the wave that it is in.
#[inline]
pub(super) fn is_joint(pending: &Pending<'_>, wave: &[Pending<'_>]) -> Result<bool> {
    let crew = Crew::of(pending);
    let mates =
        || wave.iter().filter(|other| std::ptr::eq(Crew::of(other), crew) && !std::ptr::eq(*other, pending));
    let is_whole = 1 + mates().filter(|mate| mate.capture == pending.capture).count() == crew.ranks.len();
    if crew.kernel.is_some() && (is_whole || crew.meets && pending.capture.is_none()) {
        return Ok(true);
    }
    // Separate graphs cannot share a launch, so their kernels must run side by side.
    if crew.ranks.len() > crew.queues {
        let (ranks, queues) = (crew.ranks.len(), crew.queues);
        return Err(Error::usage(format!(
            "graphs of {ranks} ranks on one GPU cannot run side by side in its {queues} queues; set \
             CUDA_DEVICE_MAX_CONNECTIONS=32 before CUDA starts, or capture a group of all ranks in one graph"
        )));
    }
    if mates()
        .any(|mate| mate.order.stream == pending.order.stream && pending.capture.is_some() | !crew.meets)
    {
        return Err(Error::usage(
            "two ranks on one stream would wait for each other; give each its own, or group all",
        ));
    }
    Ok(false)
}

/// Launches one rank's call jointly with its crew.
pub(super) fn launch_with_crew(mut pending: Pending<'_>) -> Result<(Protocol, Placement)> {
    let (crew, launch) = (Crew::of(&pending), pending.number()?);
    let meeting = crew.arrive(&mut pending, launch)?;
    crew.leave(&mut pending, meeting, &launch)
}

/// Launches calls of different ranks, and tells `took` the route of each. None waits for another thread until
/// all have been launched or seated.
pub(crate) fn launch_together<'a>(
    orders: impl Iterator<Item = &'a Order<'a>>,
    mut took: impl FnMut(usize, (Protocol, Placement)),
) -> Result<()> {
    let open = |order: &'a Order<'a>| {
        let _current = order.rank.control().check().and_then(|()| order.rank.device.enter())?;
        order.open()
    };
    let mut wave = orders.map(open).collect::<Result<Vec<_>>>()?;
    let joint = wave.iter().map(|pending| is_joint(pending, &wave)).collect::<Result<Vec<_>>>()?;
    let (mut seated, mut outcome) = (Vec::with_capacity(wave.len()), Ok(()));
    for (index, pending) in wave.iter_mut().enumerate() {
        let started = pending.order.rank.device.enter().and_then(|_current| {
            let launch = pending.number()?;
            match joint[index] {
                true => Crew::of(pending)
                    .arrive(pending, launch)
                    .map(|meeting| seated.push((index, meeting, launch))),
                false => pending.launch_alone(launch).map(|route| took(index, route)),
            }
        });
        outcome = outcome.and(started.map_err(|error| pending.fail(error)));
    }
    // Whatever failed, each seated rank must leave its room before its buffers are given back.
    for (index, meeting, launch) in seated {
        let left = Crew::of(&wave[index]).leave(&mut wave[index], meeting, &launch);
        outcome = outcome.and(left.map(|route| took(index, route)));
    }
    outcome
}
