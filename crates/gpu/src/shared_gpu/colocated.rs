//! A communicator's ranks in one process and on one GPU are *colocated*.
//!
//! Their kernels would wait for each other, which deadlocks if two of their streams share a hardware queue. So
//! unless the process has queues to spare, they meet on the host, and the last to arrive launches for all. A group
//! that holds all of them does the same, since it is faster. If they are the whole communicator, that
//! launch is fused: it makes the reduce-copies and nothing else.

use std::ops::Range;
use std::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Release},
};
use std::sync::{Condvar, Mutex};

use tutti_base::env::variable;
use tutti_base::op::DeviceRequest;
use tutti_base::op::overlap;
use tutti_base::sync::lock;
use tutti_base::wait::Backoff;
use tutti_base::{Error, Result};
use tutti_hal::{Device, Event, Function, Vendor};
use tutti_plan::Ranks;
use tutti_plan::{Placement, Plan, Protocol, Shots};

use super::host_wait::{Awaited, sleep_while};
use crate::GpuRank;
use crate::abi::{Aliases, Comm, Ends, FusedRank, Launch};
use crate::compile::{self, Kernel, THREADS, Variant};
use crate::launch::{EnqueuedOp, custom_kernels, launch_rounds};
use crate::p2p::{self, Transfers};
use crate::shared_gpu::match_queue::MatchQueue;
use crate::validate::ValidatedOp;

pub(crate) struct Colocated {
    pub(crate) ranks: Vec<usize>,
    /// The joint launch's kernel, if there is any use for one.
    pub(crate) kind: Option<Kernel>,
    /// The plain one, and the one that converts.
    kernels: Vec<Function>,
    is_fused: bool,
    /// Whether calls outside captures always meet.
    pub(crate) meets: bool,
    /// The hardware queues of this process.
    queues: usize,
    /// Follows the latest joint launch outside a capture.
    done: Event,
    /// Follows the latest within one. It is an event of the rank that launched, which the graph keeps.
    done_in_capture: Mutex<Option<Event>>,
    waiting: Mutex<Vec<PendingLaunch>>,
    /// How many host barriers have ended. It changes under the lock of `waiting`.
    barriers: AtomicU64,
    ended: Condvar,
    match_queue: MatchQueue,
    /// For each rank that launches by itself: that rank, and the number and each input of its latest safe collective.
    inputs: Mutex<Vec<(usize, u64, Range<usize>)>>,
}

/// A rank that waits for the others.
struct PendingLaunch {
    launch: Launch,
    request: DeviceRequest,
    transfers: Transfers,
    /// Follows the earlier work of its stream.
    ready: Option<Event>,
}

impl PendingLaunch {
    fn rank(&self) -> usize {
        self.launch.schedule.me.into()
    }
}

impl Colocated {
    pub(crate) fn new(
        device: &'static Device,
        ranks: Vec<usize>,
        size: usize,
        capacity: usize,
        comm: &Comm,
    ) -> Result<Self> {
        let is_fused = ranks.len() == size && !comm.spans_gpus;
        let kind =
            if is_fused { Some(Kernel::Fused) } else { (ranks.len() > 1).then_some(Kernel::Colocated) };
        // Streams of the program's own take queues too, so only a user who has set aside plenty is trusted.
        let (name, usual_queues) = match device.vendor() {
            Vendor::Amd => ("GPU_MAX_HW_QUEUES", 4),
            _ => ("CUDA_DEVICE_MAX_CONNECTIONS", 8),
        };
        let queues = variable::<usize>(name).ok().flatten().map(|queues| queues.clamp(1, 32));
        let side_by_side = queues.is_some_and(|queues| queues >= 2 * ranks.len())
            && !tutti_hal::launches_block()
            && !comm.is_time_sliced;
        let kernels: Vec<_> =
            kind.into_iter().flat_map(|kind| [(kind, Variant::Plain), (kind, Variant::Converting)]).collect();
        Ok(Self {
            kernels: compile::load(device, &kernels, compile::Fit::general(capacity))?,
            kind,
            match_queue: MatchQueue::default(),
            inputs: Mutex::default(),
            is_fused,
            meets: ranks.len() > 1 && !side_by_side,
            queues: queues.unwrap_or(usual_queues),
            done: Event::new(device)?,
            done_in_capture: Mutex::new(None),
            waiting: Mutex::new(Vec::with_capacity(ranks.len())),
            barriers: AtomicU64::new(0),
            ended: Condvar::new(),
            ranks,
        })
    }

    /// Where its sends and receives are matched outside captures, if it is the whole communicator and must meet.
    pub(crate) fn match_queue(&self) -> Option<&MatchQueue> {
        (self.is_fused && self.meets).then_some(&self.match_queue)
    }

    /// Refuses a rank's safe call with this number, on an input that another of these ranks has in its own. The later would wait for the
    /// earlier to be done with that, which waits for the later. Its stream has that wait already, so the communicator fails.
    #[inline]
    pub(crate) fn check_inputs_are_own(
        &self,
        rank: &GpuRank,
        call: &dyn std::fmt::Display,
        number: u64,
        own: &[Range<usize>],
    ) -> Result<()> {
        if self.ranks.len() == 1 {
            return Ok(());
        }
        let mut inputs = lock(&self.inputs);
        inputs.retain(|(owner, theirs, _)| *owner != rank.rank || *theirs == number);
        let is_shared = |input: &Range<usize>| own.iter().any(|own| overlap(input, own));
        if let Some((other, ..)) = inputs
            .iter()
            .find(|(owner, theirs, input)| *owner != rank.rank && *theirs >= number && is_shared(input))
        {
            let why = format!(
                "rank {other} has the same input; give each rank a buffer of its own, or make both calls in one group"
            );
            return Err(rank
                .control()
                .fail(Error::refusal(call, rank.name(), why).blaming([rank.name()]), 0));
        }
        inputs.extend(own.iter().map(|input| (rank.rank, number, input.clone())));
        Ok(())
    }

    pub(crate) fn has_ended(&self, barrier: u64) -> bool {
        self.barriers.load(Acquire) != barrier
    }

    /// Waits in line, or launches for all if it is the last. Returns the host barrier to wait for.
    pub(crate) fn arrive(&self, pending: &mut EnqueuedOp<'_>, launch: Launch) -> Result<u64> {
        let request = pending.op.request.clone();
        let transfers = request.all_to_all().map(|all_to_all| pending.all_to_all(all_to_all)).transpose();
        let transfers = transfers.map_err(|error| pending.fail(error))?.unwrap_or_default();
        let mut waiting = lock(&self.waiting);
        let barrier = self.barriers.load(Acquire);
        let is_last = waiting.len() + 1 == self.ranks.len();
        let ready = (!is_last).then(|| pending.mark()).transpose().map_err(|error| pending.fail(error))?;
        waiting.push(PendingLaunch { launch, request, transfers, ready });
        if is_last {
            if pending.capture.is_some() {
                *lock(&self.done_in_capture) = Some(pending.joint_event());
            }
            waiting.sort_unstable_by_key(|arrival| arrival.launch.schedule.me);
            // A failure is the communicator's, so each rank finds it there when the host barrier ends.
            let _ = self.launch(pending, &mut waiting).map_err(|error| pending.fail(error));
            waiting.clear();
            self.barriers.store(barrier + 1, Release);
            self.ended.notify_all();
        }
        Ok(barrier)
    }

    /// Compares what one launch cannot: a fused one has no headers, and any has only one list of ends.
    fn check(&self, last: &EnqueuedOp<'_>, arrivals: &[PendingLaunch]) -> Result<()> {
        let is_alike = |arrival: &PendingLaunch| arrival.launch.signature == arrivals[0].launch.signature;
        if arrivals.iter().all(is_alike)
            || !self.is_fused && arrivals.iter().all(|arrival| arrival.request.ends().is_empty())
        {
            return Ok(());
        }
        let signatures = arrivals
            .iter()
            .map(|arrival| (usize::from(arrival.launch.schedule.me), arrival.launch.signature));
        Err(last.op.rank.control().fail_mismatch(signatures, last.name()))
    }

    fn launch(&self, last: &EnqueuedOp<'_>, arrivals: &mut [PendingLaunch]) -> Result<()> {
        self.check(last, arrivals)?;
        let mut transfers = Transfers::default();
        for arrival in &mut *arrivals {
            transfers.connected.append(&mut arrival.transfers.connected);
            transfers.copies.append(&mut arrival.transfers.copies);
        }
        let ValidatedOp { rank, stream, .. } = *last.op;
        let (shared, first) = (&*rank.shared, &arrivals[0]);
        let size = shared.node_group.size();
        let kernel = custom_kernels(&first.request).map_or(
            self.kernels.get(usize::from(first.request.call.needs_converting_kernel())).copied(),
            |kernels| kernels.joint,
        );
        let Some(kernel) = kernel else {
            return Err(Error::usage("these colocated ranks have no joint kernel"));
        };
        arrivals
            .iter()
            .filter_map(|arrival| arrival.ready.as_ref())
            .try_for_each(|ready| stream.wait(ready))?;
        if !self.is_fused {
            let mut calls: Vec<_> = arrivals.iter().map(|arrival| arrival.launch).collect();
            calls.resize(shared.capacity, first.launch);
            // Calls that differ only get as far as their headers, but must not read by another's ends.
            let uneven = arrivals.iter().find(|arrival| !arrival.request.ends().is_empty()).unwrap_or(first);
            let shares_ends = arrivals.iter().all(|arrival| {
                arrival.request.ends().is_empty() || arrival.request.ends() == uneven.request.ends()
            });
            if !shares_ends {
                calls.iter_mut().for_each(|call| call.schedule.plan = Plan::default());
            }
            launch_rounds(rank, kernel, &mut calls, arrivals.len(), &uneven.request, &Aliases::NONE, stream)?;
        } else if first.request.all_to_all().is_none_or(|all_to_all| all_to_all.shards.is_none()) {
            let call = &first.request.call;
            let mut all = vec![FusedRank::default(); shared.capacity];
            for (me, (part, arrival)) in all.iter_mut().zip(&*arrivals).enumerate() {
                *part = FusedRank::new(
                    Plan::new(call, me, size, Shots::Two, shared.tuning.grain_for(call)),
                    arrival.launch,
                );
            }
            // A block for each sweep of `reduce_copy`, which counts a sweep's bytes in 31 bits.
            let sweep = u64::from(THREADS) * 16 * if shared.capacity <= 2 { 2 } else { 1 };
            let blocks =
                all[0].plan.longest().div_ceil(sweep).clamp(1, shared.max_blocks.min(1 << 16)) as u32;
            let launch = |all: &[FusedRank]| {
                Ends::with(&first.request, |ends| {
                    let arguments =
                        [(&raw const first.launch.device_op).cast(), all.as_ptr().cast(), ends.as_ptr()];
                    // SAFETY: every rank's request has lent its buffers, and the list has the kernel's length.
                    unsafe {
                        tutti_hal::launch(rank.device, kernel, [blocks, size as u32], stream, arguments)
                    }
                })
            };
            if call.collective.is_scan() && all[..size].iter().any(|part| part.input == part.output) {
                // In place, a scan overwrites what the higher ranks read, so each has a launch of its own.
                let sources =
                    Vec::from_iter(all.iter_mut().map(|part| std::mem::take(&mut part.plan.sources)));
                for owner in (0..size).rev() {
                    all[owner].plan.sources = sources[owner];
                    launch(&all)?;
                    all[owner].plan.sources = Ranks::default();
                }
            } else {
                launch(&all)?;
            }
        }
        p2p::launch(rank, &[shared], if self.is_fused { transfers.fuse() } else { transfers }, None, stream)?;
        self.done(last).record(stream)
    }

    /// The event that follows the joint launch of a call.
    fn done(&self, pending: &EnqueuedOp<'_>) -> Event {
        pending.capture.and_then(|_| lock(&self.done_in_capture).clone()).unwrap_or_else(|| self.done.clone())
    }

    /// Waits for a host barrier to end, and orders the rank's stream after the joint launch.
    pub(crate) fn leave(
        &self,
        pending: &mut EnqueuedOp<'_>,
        barrier: u64,
        launch: &Launch,
    ) -> Result<(Protocol, Placement)> {
        let rank = pending.op.rank;
        if !self.has_ended(barrier) && !Backoff::default().poll(0, || self.has_ended(barrier), || false) {
            self.sleep(pending, barrier)?;
        }
        let _current = rank.device.enter()?;
        let done = self.done(pending);
        pending
            .op
            .stream
            .wait(&done)
            .and_then(|()| pending.ends_at(done))
            .map_err(|error| pending.fail(error))?;
        rank.control().check()?;
        Ok(if self.is_fused {
            (Protocol::Direct, Placement::Fused)
        } else {
            (launch.hoped_protocol(), rank.shared.placement)
        })
    }

    fn sleep(&self, pending: &EnqueuedOp<'_>, barrier: u64) -> Result<()> {
        let rank = pending.op.rank;
        let call = pending.name().number;
        let absent = |waiting: &Vec<PendingLaunch>| {
            if self.has_ended(barrier) {
                return Vec::new();
            }
            let absent =
                self.ranks.iter().filter(|peer| waiting.iter().all(|arrival| arrival.rank() != **peer));
            absent.map(|&peer| Awaited { peer, call }).collect()
        };
        let withdraw =
            |waiting: &mut Vec<PendingLaunch>| waiting.retain(|arrival| arrival.rank() != rank.rank);
        sleep_while(rank, &self.waiting, &self.ended, absent, withdraw)
    }
}

/// Whether a call is launched jointly with its colocated ranks, given the calls of the group's step that it is in.
#[inline]
pub(crate) fn is_joint(pending: &EnqueuedOp<'_>, step: &[EnqueuedOp<'_>]) -> Result<bool> {
    let colocated = pending.op.rank.colocated();
    let mates = || {
        step.iter().filter(|other| {
            std::ptr::eq(other.op.rank.colocated(), colocated) && !std::ptr::eq(*other, pending)
        })
    };
    let is_whole =
        1 + mates().filter(|mate| mate.capture == pending.capture).count() == colocated.ranks.len();
    if colocated.kind.is_some() && (is_whole || colocated.meets && pending.capture.is_none()) {
        return Ok(true);
    }
    // Separate graphs cannot share a launch, so their kernels must run side by side.
    if colocated.ranks.len() > colocated.queues {
        let ranks = colocated.ranks.len();
        let queues = colocated.queues;
        return Err(Error::usage(format!(
            "graphs of {ranks} ranks on one GPU cannot run side by side in its {queues} queues; set \
             CUDA_DEVICE_MAX_CONNECTIONS=32 before CUDA starts, or capture a group of all ranks in one graph"
        )));
    }
    if mates().any(|mate| mate.op.stream == pending.op.stream && pending.capture.is_some() | !colocated.meets)
    {
        return Err(Error::usage(
            "two ranks on one stream would wait for each other; give each its own, or group all",
        ));
    }
    Ok(false)
}

/// Launches one rank's call jointly with its colocated ranks.
pub(crate) fn launch_jointly(mut pending: EnqueuedOp<'_>) -> Result<(Protocol, Placement)> {
    let colocated = pending.op.rank.colocated();
    let launch = pending.number()?;
    let barrier = colocated.arrive(&mut pending, launch)?;
    colocated.leave(&mut pending, barrier, &launch)
}
