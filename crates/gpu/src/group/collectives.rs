//! A group's collectives: sorted into steps, which are launched alone, jointly with colocated ranks, or share a launch.

use std::sync::Arc;

use tutti_base::Result;
use tutti_base::op::overlap;
use tutti_plan::{Protocol, Schedule};

use super::{Entry, Took, is_same_rank, launch_as_one};
use crate::abi::Launch;
use crate::compile::BATCH_CALLS;
use crate::launch::EnqueuedOp;
use crate::shared_gpu::colocated::is_joint;

/// Sorts collectives into steps: the first call of each of a communicator's ranks, the second, and so on.
pub(super) fn steps<'a>(entries: &[Entry<'a>]) -> Vec<Vec<Entry<'a>>> {
    let mut steps: Vec<Vec<Entry<'a>>> = Vec::new();
    for &(index, op) in entries {
        let latest = steps.iter().rposition(|step| step.iter().any(|(_, other)| is_same_rank(op, other)));
        let mut later = steps.iter_mut().skip(latest.map_or(0, |latest| latest + 1));
        match later.find(|step| Arc::ptr_eq(&step[0].1.rank.shared, &op.rank.shared)) {
            Some(step) => step.push((index, op)),
            None => steps.push(vec![(index, op)]),
        }
    }
    steps.iter_mut().for_each(|step| step.sort_by_key(|(_, op)| op.rank.rank));
    steps
}

/// A rank whose launch is pending with its colocated ranks.
struct Arrived<'a> {
    index: usize,
    pending: EnqueuedOp<'a>,
    barrier: u64,
    launch: Launch,
}

pub(super) fn launch_collectives<'a>(mut steps: &[Vec<Entry<'a>>], took: Took<'_>) -> Result<()> {
    let (mut arrived, mut outcome) = (Vec::new(), Ok(()));
    // Whatever fails, each rank's pending launch must end before its buffers are given back.
    let leave = |arrived: &mut Vec<Arrived<'a>>, took: Took<'_>, must: &dyn Fn(&Arrived<'a>) -> bool| {
        let leave = |outcome: Result<()>, mut arrival: Arrived<'a>| {
            let left = arrival.pending.op.rank.colocated().leave(
                &mut arrival.pending,
                arrival.barrier,
                &arrival.launch,
            );
            outcome.and(left.map(|route| took(arrival.index, route)))
        };
        arrived
            .extract_if(.., |arrival| {
                must(arrival) || arrival.pending.op.rank.colocated().has_ended(arrival.barrier)
            })
            .fold(Ok(()), leave)
    };
    while let (Some(step), true) = (steps.first(), outcome.is_ok()) {
        let is_needed =
            |arrival: &Arrived<'a>| step.iter().any(|(_, op)| is_same_rank(op, arrival.pending.op));
        outcome = leave(&mut arrived, took, &is_needed)
            .and_then(|()| start(steps, &mut arrived, took).map(|done| steps = &steps[done..]));
    }
    outcome.and(leave(&mut arrived, took, &|_| true))
}

/// Launches the first step's calls or leaves them pending, and returns the number of steps that shared the launch.
fn start<'a>(steps: &[Vec<Entry<'a>>], arrived: &mut Vec<Arrived<'a>>, took: Took<'_>) -> Result<usize> {
    if steps[0][0].1.rank.proxy.get().is_some() {
        let proxies = steps[0].iter().filter_map(|&(index, op)| Some((index, op, op.rank.proxy.get()?)));
        let launched =
            proxies.map(|(index, op, proxy)| proxy.launch_collective(op).map(|route| took(index, route)));
        return launched.fold(Ok(()), Result::and).map(|()| 1);
    }
    let open = |(_, op): &Entry<'a>| op.rank.device.enter().and_then(|_current| op.open());
    let pendings = steps[0].iter().map(open).collect::<Result<Vec<_>>>()?;
    let joint = pendings.iter().map(|pending| is_joint(pending, &pendings)).collect::<Result<Vec<_>>>()?;
    let shared = shared_steps(steps, &pendings, &joint);
    if shared > 1 {
        return launch_batches(&steps[..shared], pendings, &joint, took).map(|()| shared);
    }
    let mut outcome = Ok(1);
    for ((mut pending, is_joint), &(index, op)) in pendings.into_iter().zip(joint).zip(&steps[0]) {
        let started = op.rank.device.enter().and_then(|_current| {
            let launch = pending.number()?;
            if !is_joint {
                return pending.launch_alone(launch).map(|route| took(index, route)).map(|()| None);
            }
            op.rank.colocated().arrive(&mut pending, launch).map(|barrier| Some((barrier, launch)))
        });
        match started {
            Ok(arrival) => {
                arrived.extend(arrival.map(|(barrier, launch)| Arrived { index, pending, barrier, launch }))
            }
            Err(error) => outcome = outcome.and(Err(pending.fail(error))),
        }
    }
    outcome
}

/// How many steps from the first on are small enough, and independent enough, to share its launches.
fn shared_steps(steps: &[Vec<Entry<'_>>], pendings: &[EnqueuedOp<'_>], joint: &[bool]) -> usize {
    let (first, shared) = (&steps[0], &steps[0][0].1.rank.shared);
    let rows = |(pending, is_joint): (&EnqueuedOp<'_>, &bool)| {
        let colocated = pending.op.rank.colocated();
        let mates = pendings.iter().filter(|other| {
            std::ptr::eq(other.op.rank.colocated(), colocated) && other.capture == pending.capture
        });
        // Other threads may have grouped their calls otherwise, so a call that meets them shares nothing.
        if !is_joint {
            1
        } else if mates.count() == colocated.ranks.len() {
            colocated.ranks.len()
        } else {
            BATCH_CALLS
        }
    };
    if steps.len() == 1 || shared.comm.is_time_sliced {
        return 1;
    }
    let can_share = |(at, step): &(usize, &Vec<Entry<'_>>)| {
        let fits = |(place, (_, op)): (usize, &Entry<'_>)| {
            let (request, leader) = (&op.request, first[place].1);
            let is_small = || {
                let schedule =
                    Schedule::new(&request.call, op.rank.rank, shared.node_group.size(), &shared.tuning);
                schedule.protocol == Protocol::Inline
                    && u64::from(schedule.channels) <= shared.blocks_at_once()
            };
            // Blocks do not wait for each other between calls.
            let is_apart = |earlier: &Vec<Entry<'_>>| {
                let earlier = &earlier[place].1.request;
                !overlap(&earlier.output, &request.input)
                    && !overlap(&earlier.output, &request.output)
                    && !overlap(&earlier.input, &request.output)
            };
            let is_alike = is_same_rank(op, leader)
                && op.stream == leader.stream
                && op.may_capture == leader.may_capture;
            is_alike && request.extras.is_none() && is_small() && steps[..*at].iter().all(is_apart)
        };
        step.len() == first.len() && step.iter().enumerate().all(fits)
    };
    let most = BATCH_CALLS / pendings.iter().zip(joint).map(rows).max().unwrap_or(1);
    steps.iter().enumerate().take(most).take_while(can_share).count()
}

/// Makes all the steps' calls of a rank in one launch, or of all colocated ranks where that is `joint`.
fn launch_batches<'a>(
    steps: &[Vec<Entry<'a>>],
    pendings: Vec<EnqueuedOp<'a>>,
    joint: &[bool],
    took: Took<'_>,
) -> Result<()> {
    let (mut rows, mut outcome): (Vec<_>, _) = (pendings.into_iter().enumerate().collect(), Ok(()));
    while let Some(&(leader, ref first)) = rows.first() {
        let rank = first.op.rank;
        let is_in_launch = |(place, pending): &mut (usize, EnqueuedOp<'a>)| {
            *place == leader || joint[leader] && std::ptr::eq(pending.op.rank.colocated(), rank.colocated())
        };
        let (places, mut pendings): (Vec<_>, Vec<_>) = rows.extract_if(.., is_in_launch).unzip();
        let launched = rank.device.enter().and_then(|_current| {
            let mut calls = Vec::with_capacity(BATCH_CALLS);
            for (place, pending) in places.iter().zip(&mut pendings) {
                for (index, op) in steps.iter().map(|step| step[*place]) {
                    pending.op = op;
                    calls.push(pending.number()?);
                    took(index, (Protocol::Inline, rank.shared.placement));
                }
            }
            let channels = calls.iter().map(|call| call.schedule.channels).max().unwrap_or(1);
            let count = steps.len() as u32;
            calls.resize(BATCH_CALLS, calls[0]);
            if !joint[leader] {
                pendings[0].arrival_barrier(&calls[0], channels.into())?;
            }
            launch_as_one(&mut pendings, &[], |_, stream| {
                let arguments =
                    [(&raw const rank.shared.comm).cast(), calls.as_ptr().cast(), (&raw const count).cast()];
                // SAFETY: the requests have lent their buffers, and the list has the kernel's length.
                unsafe {
                    tutti_hal::launch(
                        rank.device,
                        rank.kernels.batch,
                        [channels.into(), places.len() as u32],
                        stream,
                        arguments,
                    )
                }
            })
        });
        outcome = outcome.and(launched.map_err(|error| pendings[0].fail(error)));
    }
    outcome
}
