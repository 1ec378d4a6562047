//! One thread that calls for every rank makes all their reduce-copies itself.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;

use tutti_base::Result;
use tutti_base::op::Direction;
use tutti_base::op::HostRequest;
use tutti_plan::{Plan, Shots};
use tutti_simd::Store;

use crate::Collectives;
use crate::all_to_all::{check_pair, shards_of};
use crate::p2p::copy_between;
use crate::reduce_copy::{Ends, ReduceCopy, store_for};
use crate::shared::Shared;

/// Makes one call of every rank of a communicator, given in rank order, as are their `numbers`.
pub fn run_fused(calls: &[(&Collectives, &HostRequest)], numbers: &[u64]) -> Result<()> {
    let Some((first, request)) = calls.first() else { return Ok(()) };
    let control = &first.node_group.control;
    let ranks = calls.len();
    let call = request.call;
    let shared = |me| Shared { node_group: &first.node_group, me, call: numbers[0] };
    control.check()?;
    let signatures: Vec<_> =
        calls.iter().zip(numbers).map(|((_, request), number)| request.call.signature(*number)).collect();
    if signatures.iter().any(|signature| *signature != signatures[0]) {
        return Err(control.fail_mismatch(signatures.into_iter().enumerate(), shared(0).name()));
    }
    let pairs = || (0..ranks).flat_map(|from| (0..ranks).map(move |to| (from, to)));

    let grain = first.node_group.layout.tuning.grain_for(&call);
    let plans: Vec<_> = (0..ranks).map(|rank| Plan::new(&call, rank, ranks, Shots::Two, grain)).collect();
    let send_span = |from: usize, to| plans[from].send_span(to, calls[from].1.ends());
    let scalars =
        if call.scales() { calls.iter().map(|(_, request)| request.scalar()).collect() } else { Vec::new() };
    // In place, a scan overwrites what the higher ranks read.
    for (owner, plan) in plans.iter().enumerate().rev() {
        let request = calls[owner].1;
        let given = |rank: usize| calls[rank].1.input.start + send_span(rank, owner).start as usize;
        let taken =
            |rank: usize, from| calls[rank].1.output.start + plans[rank].receive_span(from).start as usize;
        let len = plan.own_span(owner, request.ends()).len as usize;
        let reduce_copy = ReduceCopy { shared: shared(owner), simd: first.simd, request, scalars: &scalars };
        let make = |sources: Range<usize>, shard| {
            let (mut from, mut to) = (Ends::new(), Ends::new());
            let from = from.fill(sources.map(given).map(with_exposed_provenance_mut));
            let to =
                to.fill(plan.destinations.iter().map(|rank| with_exposed_provenance_mut(taken(rank, shard))));
            // SAFETY: the spans lie in the buffers that the caller lends, and all ranks agree on their lengths.
            len == 0 || unsafe { reduce_copy.make(from, to, len, Store::StreamingAll) }
        };
        let is_made = if plan.concatenates {
            plan.sources.iter().all(|source| make(source..source + 1, source))
        } else {
            make(plan.sources.iter(), owner)
        };
        if !is_made {
            return Err(control.cause());
        }
    }

    let Some(all_to_all) = request.all_to_all() else { return Ok(()) };
    let shards = |direction| {
        let layouts = calls
            .iter()
            .enumerate()
            .filter_map(|(rank, (_, request))| Some((rank, *request, request.all_to_all()?)));
        layouts
            .map(|(rank, request, all_to_all)| shards_of(all_to_all, request, direction, shared(rank)))
            .collect::<Result<Vec<_>>>()
    };
    let sent = shards(Direction::Send)?;
    let received = shards(Direction::Receive)?;
    let store = store_for(all_to_all.buffers.receive.len(), Store::Streaming);
    pairs().try_for_each(|(from, to)| {
        check_pair(
            shared(0),
            &call,
            (from, sent[from](to).len() as u64),
            (to, received[to](from).len() as u64),
        )
    })?;
    // SAFETY: the shards lie in the buffers, and each pair agrees on its length.
    pairs().for_each(|(from, to)| unsafe {
        copy_between(first.simd, sent[from](to).start, &received[to](from), store)
    });
    Ok(())
}
