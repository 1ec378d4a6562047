//! The GPU calls of a group: first its collectives, in the order that they were added, and then its transfers.

use std::ops::Range;
use std::sync::Arc;

use tutti_plan::{Placement, Protocol, Schedule};

use super::arguments::{Launch, Role};
use super::attach::Attachment;
use super::compile::BATCH_CALLS;
use super::crew::is_joint;
use super::cuda::{self, Stream};
use super::links::{self, MOST_COMMS, Transfers};
use super::order::{Order, Pending};
use crate::{Error, Result};

/// Hears the route of the order with this index.
type Took<'a> = &'a mut dyn FnMut(usize, (Protocol, Placement));

/// An order, and its index in the group.
type Entry<'a> = (usize, &'a Order<'a>);

/// Launches calls of any ranks. None waits for another thread while a call of another communicator could start.
pub(crate) fn launch_group<'a>(orders: &[&'a Order<'a>], took: Took<'_>) -> Result<()> {
    let (transfers, collectives): (Vec<Entry<'a>>, Vec<_>) = orders
        .iter()
        .copied()
        .enumerate()
        .partition(|(_, order)| order.request.call.collective.is_transfer());
    orders.iter().try_for_each(|order| order.rank.control().check())?;
    let bundles = bundles(transfers)?;
    launch_collectives(&steps(&collectives), took)?;
    bundles.iter().try_for_each(|bundle| launch_transfers(bundle, took))
}

fn is_same_rank(one: &Order<'_>, other: &Order<'_>) -> bool {
    std::ptr::eq(one.rank, other.rank)
}

/// Sorts collectives into steps: the first call of each of a communicator's ranks, the second, and so on.
fn steps<'a>(entries: &[Entry<'a>]) -> Vec<Vec<Entry<'a>>> {
    let mut steps: Vec<Vec<Entry<'a>>> = Vec::new();
    for &(index, order) in entries {
        let latest = steps.iter().rposition(|step| step.iter().any(|(_, other)| is_same_rank(order, other)));
        let mut later = steps.iter_mut().skip(latest.map_or(0, |latest| latest + 1));
        match later.find(|step| Arc::ptr_eq(&step[0].1.rank.attachment, &order.rank.attachment)) {
            Some(step) => step.push((index, order)),
            None => steps.push(vec![(index, order)]),
        }
    }
    steps.iter_mut().for_each(|step| step.sort_by_key(|(_, order)| order.rank.rank));
    steps
}

/// A rank that has a seat in its crew's room.
struct Seated<'a> {
    index: usize,
    pending: Pending<'a>,
    meeting: u64,
    launch: Launch,
}

fn launch_collectives<'a>(mut steps: &[Vec<Entry<'a>>], took: Took<'_>) -> Result<()> {
    let (mut seated, mut outcome) = (Vec::new(), Ok(()));
    // Whatever fails, each seated rank must leave its room before its buffers are given back.
    let leave = |seated: &mut Vec<Seated<'a>>, took: Took<'_>, must: &dyn Fn(&Seated<'a>) -> bool| {
        let leave = |outcome: Result<()>, mut seat: Seated<'a>| {
            let left = seat.pending.order.rank.crew().leave(&mut seat.pending, seat.meeting, &seat.launch);
            outcome.and(left.map(|route| took(seat.index, route)))
        };
        seated
            .extract_if(.., |seat| must(seat) || seat.pending.order.rank.crew().has_ended(seat.meeting))
            .fold(Ok(()), leave)
    };
    while let (Some(step), true) = (steps.first(), outcome.is_ok()) {
        let is_needed =
            |seat: &Seated<'a>| step.iter().any(|(_, order)| is_same_rank(order, seat.pending.order));
        outcome = leave(&mut seated, took, &is_needed)
            .and_then(|()| start(steps, &mut seated, took).map(|done| steps = &steps[done..]));
    }
    outcome.and(leave(&mut seated, took, &|_| true))
}

/// Launches or seats the first step's calls, and returns the number of steps that shared the launch.
fn start<'a>(steps: &[Vec<Entry<'a>>], seated: &mut Vec<Seated<'a>>, took: Took<'_>) -> Result<usize> {
    let open = |(_, order): &Entry<'a>| order.rank.device.enter().and_then(|_current| order.open());
    let pendings = steps[0].iter().map(open).collect::<Result<Vec<_>>>()?;
    let joint = pendings.iter().map(|pending| is_joint(pending, &pendings)).collect::<Result<Vec<_>>>()?;
    let shared = shared_steps(steps, &pendings, &joint);
    if shared > 1 {
        return launch_batches(&steps[..shared], pendings, &joint, took).map(|()| shared);
    }
    let mut outcome = Ok(1);
    for ((mut pending, is_joint), &(index, order)) in pendings.into_iter().zip(joint).zip(&steps[0]) {
        let started = order.rank.device.enter().and_then(|_current| {
            let launch = pending.number()?;
            if !is_joint {
                return pending.launch_alone(launch).map(|route| took(index, route)).map(|()| None);
            }
            order.rank.crew().arrive(&mut pending, launch).map(|meeting| Some((meeting, launch)))
        });
        match started {
            Ok(seat) => {
                seated.extend(seat.map(|(meeting, launch)| Seated { index, pending, meeting, launch }))
            }
            Err(error) => outcome = outcome.and(Err(pending.fail(error))),
        }
    }
    outcome
}

/// How many steps from the first on are small enough, and independent enough, to share its launches.
fn shared_steps(steps: &[Vec<Entry<'_>>], pendings: &[Pending<'_>], joint: &[bool]) -> usize {
    let (first, attachment) = (&steps[0], &steps[0][0].1.rank.attachment);
    let rows = |(pending, is_joint): (&Pending<'_>, &bool)| {
        let crew = pending.order.rank.crew();
        let mates = pendings
            .iter()
            .filter(|other| std::ptr::eq(other.order.rank.crew(), crew) && other.capture == pending.capture);
        // Other threads may have grouped their calls otherwise, so a call that meets them shares nothing.
        if !is_joint {
            1
        } else if mates.count() == crew.ranks.len() {
            crew.ranks.len()
        } else {
            BATCH_CALLS
        }
    };
    if steps.len() == 1 || attachment.comm.takes_turns {
        return 1;
    }
    let overlap = |a: &Range<usize>, b: &Range<usize>| a.start.max(b.start) < a.end.min(b.end);
    let can_share = |(at, step): &(usize, &Vec<Entry<'_>>)| {
        let fits = |(place, (_, order)): (usize, &Entry<'_>)| {
            let (request, leader) = (&order.request, first[place].1);
            let schedule =
                || Schedule::new(&request.call, order.rank.rank, attachment.job.size(), &attachment.tuning);
            // Blocks do not wait for each other between calls.
            let is_apart = |earlier: &Vec<Entry<'_>>| {
                let earlier = &earlier[place].1.request;
                !overlap(&earlier.output, &request.input)
                    && !overlap(&earlier.output, &request.output)
                    && !overlap(&earlier.input, &request.output)
            };
            let is_alike = is_same_rank(order, leader)
                && order.stream == leader.stream
                && order.may_capture == leader.may_capture;
            is_alike
                && request.extras.is_none()
                && schedule().protocol == Protocol::Inline
                && steps[..*at].iter().all(is_apart)
        };
        step.len() == first.len() && step.iter().enumerate().all(fits)
    };
    let most = BATCH_CALLS / pendings.iter().zip(joint).map(rows).max().unwrap_or(1);
    steps.iter().enumerate().take(most).take_while(can_share).count()
}

/// Makes all the steps' calls of a rank in one launch, or of a crew where that is `joint`.
fn launch_batches<'a>(
    steps: &[Vec<Entry<'a>>],
    pendings: Vec<Pending<'a>>,
    joint: &[bool],
    took: Took<'_>,
) -> Result<()> {
    let (mut rows, mut outcome): (Vec<_>, _) = (pendings.into_iter().enumerate().collect(), Ok(()));
    while let Some(&(leader, ref first)) = rows.first() {
        let rank = first.order.rank;
        let is_aboard = |(place, pending): &mut (usize, Pending<'a>)| {
            *place == leader || joint[leader] && std::ptr::eq(pending.order.rank.crew(), rank.crew())
        };
        let (places, mut pendings): (Vec<_>, Vec<_>) = rows.extract_if(.., is_aboard).unzip();
        let launched = rank.device.enter().and_then(|_current| {
            let mut calls = Vec::with_capacity(BATCH_CALLS);
            for (place, pending) in places.iter().zip(&mut pendings) {
                for (index, order) in steps.iter().map(|step| step[*place]) {
                    pending.order = order;
                    calls.push(pending.number()?);
                    took(index, (Protocol::Inline, rank.attachment.placement));
                }
            }
            let (lanes, count) =
                (calls.iter().map(|call| call.schedule.lanes).max().unwrap_or(1), steps.len() as u32);
            calls.resize(BATCH_CALLS, calls[0]);
            launch_as_one(&mut pendings, &[], |_, stream| {
                let arguments = [
                    (&raw const rank.attachment.comm).cast(),
                    calls.as_ptr().cast(),
                    (&raw const count).cast(),
                ];
                // SAFETY: the orders' promises cover the stream and the buffers, and the list has the kernel's length.
                unsafe {
                    cuda::launch(
                        rank.device,
                        rank.kernels.batch,
                        [lanes.into(), places.len() as u32],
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

/// Runs `launch` on the first rank's stream, after the earlier work of all ranks' streams and `others`, and before
/// their later work. All are of one GPU and one capture.
fn launch_as_one<'a>(
    pendings: &mut [Pending<'a>],
    others: &[Stream],
    launch: impl FnOnce(&mut [Pending<'a>], Stream) -> Result<()>,
) -> Result<()> {
    let (stream, spare) = (pendings[0].order.stream, pendings[0].spare());
    let all = pendings.iter().map(|pending| pending.order.stream).chain(others.iter().copied());
    let mut joined: Vec<_> = all.filter(|other| *other != stream).collect();
    joined.sort_unstable();
    joined.dedup();
    // SAFETY: the streams are live, and the ranks hold the events.
    unsafe {
        joined.iter().try_for_each(|other| spare.record(*other).and_then(|()| spare.precede(stream)))?;
        // Part of a launch that fails may still run, so the streams follow it regardless.
        let launched = launch(pendings, stream);
        let done = pendings[0].mark()?;
        joined.iter().try_for_each(|other| done.precede(*other))?;
        pendings[0].ends_at(done);
        pendings[1..]
            .iter_mut()
            .try_for_each(|pending| pending.mark().map(|event| pending.ends_at(event)))
            .and(launched)
    }
}

/// Checks transfers, and sorts them into those that go in one launch: of one GPU, and one capture or none.
fn bundles(entries: Vec<Entry<'_>>) -> Result<Vec<Vec<Entry<'_>>>> {
    let (mut keyed, mut last): (Vec<_>, Option<(&Order<'_>, _)>) = (Vec::with_capacity(entries.len()), None);
    for (index, order) in entries {
        let is_like = |other: &Order<'_>| {
            (other.rank.device(), other.stream, other.may_capture)
                == (order.rank.device(), order.stream, order.may_capture)
        };
        let capture = match last.filter(|(other, _)| is_like(other)) {
            Some((_, capture)) => capture,
            None => order.rank.device.enter().and_then(|_current| {
                let capture = order.capture()?;
                order.stream_id(capture, None).map(|_| capture.map(|capture| capture.id))
            })?,
        };
        last = Some((order, capture));
        keyed.push(((order.rank.device(), capture), (index, order)));
    }
    // The ranks' locks are taken in this order.
    keyed.sort_by_key(|(key, (_, order))| (*key, Arc::as_ptr(&order.rank.attachment), order.rank.rank));
    let check = |bundle: Vec<Entry<'_>>| {
        if bundle.chunk_by(|a, b| Arc::ptr_eq(&a.1.rank.attachment, &b.1.rank.attachment)).count()
            > MOST_COMMS
        {
            return Err(Error::argument(format!(
                "a group may have transfers of at most {MOST_COMMS} communicators on one GPU"
            )));
        }
        for rank in bundle.chunk_by(|a, b| is_same_rank(a.1, b.1)) {
            let own = rank
                .iter()
                .map(|(_, order)| &order.request)
                .filter(|request| request.call.root == rank[0].1.rank.rank);
            if let Some(request) = own
                .clone()
                .next_back()
                .filter(|_| 2 * own.clone().filter(|request| request.transfer().0).count() != own.count())
            {
                return Err(Error::refusal(
                    request.call,
                    request.call.root,
                    "nothing matches this; put both ends in one group",
                ));
            }
        }
        Ok(())
    };
    let bundles: Vec<Vec<_>> = keyed
        .chunk_by(|a, b| a.0 == b.0)
        .map(|bundle| bundle.iter().map(|(_, entry)| *entry).collect())
        .collect();
    bundles.iter().cloned().try_for_each(check).map(|()| bundles)
}

fn launch_transfers<'a>(bundle: &[Entry<'a>], took: Took<'_>) -> Result<()> {
    let (first, ranks) = (bundle[0].1.rank, bundle.chunk_by(|a, b| is_same_rank(a.1, b.1)));
    let _current = first.device.enter()?;
    let mut pendings = ranks.clone().map(|entries| entries[0].1.open()).collect::<Result<Vec<_>>>()?;
    let (mut attachments, mut transfers, mut posts) =
        (Vec::<&Attachment>::new(), Transfers::default(), Vec::new());
    let describe = || {
        for (place, (entries, pending)) in ranks.zip(&mut pendings).enumerate() {
            let (rank, leader) = (pending.order.rank, pending.order);
            if attachments.last().is_none_or(|last| !std::ptr::eq(*last, &*rank.attachment)) {
                attachments.push(&*rank.attachment);
            }
            let (board, mut own) =
                (rank.crew().board().filter(|_| pending.capture.is_none()), Transfers::default());
            for &(index, order) in entries {
                pending.order = order;
                let end = Transfers { linked: vec![pending.transfer()?], copies: Vec::new() };
                let linked = (links::hoped_protocol(&rank.attachment, &end), rank.attachment.placement);
                took(index, if board.is_some() { (Protocol::Direct, Placement::Fused) } else { linked });
                own.linked.extend(end.linked);
            }
            pending.order = leader;
            if let Some(board) = board {
                posts.push((
                    place,
                    board,
                    own.linked.extract_if(.., |end| end.peer != end.me).collect::<Vec<_>>(),
                ));
            }
            own.linked.iter_mut().for_each(|end| end.comm = attachments.len() as u8 - 1);
            let to_self =
                |role| own.linked.iter().copied().filter(move |end| end.peer == end.me && end.role == role);
            transfers.copies.extend(to_self(Role::Send).zip(to_self(Role::Receive)).map(<[_; 2]>::from));
            transfers.linked.extend(own.linked.iter().filter(|end| end.peer != end.me));
        }
        Ok(())
    };
    let streams: Vec<_> = bundle.iter().map(|(_, order)| order.stream).collect();
    let outcome = { describe }().and_then(|()| {
        launch_as_one(&mut pendings, &streams, |pendings, stream| {
            // SAFETY: the orders' promises cover the streams and the buffers, and every post is waited for.
            unsafe {
                let mut outcome = posts.iter().try_for_each(|(place, board, ends)| {
                    board.post(pendings[*place].order.rank, ends, pendings[*place].spare(), stream)
                });
                outcome = outcome.and_then(|()| links::launch(first, &attachments, transfers, None, stream));
                for (place, board, _) in &posts {
                    let pending = &mut pendings[*place];
                    outcome = outcome
                        .map_err(|error| pending.fail(error))
                        .and(board.wait(pending.order.rank))
                        .and(pending.spare().precede(stream));
                }
                outcome
            }
        })
    });
    outcome.inspect_err(|error| pendings.iter().for_each(|pending| _ = pending.fail(error.clone())))
}
