//! One thread that calls for every rank makes all their moves itself.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;

use tutti_plan::{Plan, Shots};
use tutti_simd::Store;

use super::HostRank;
use super::machine::{Ends, make_move, store_for};
use crate::Result;
use crate::api::Request;
use crate::error::CallName;

/// Makes one call of every rank of a communicator, given in rank order.
///
/// # Safety
/// The requests' buffers must be host memory that nothing else uses until this returns.
pub(crate) unsafe fn run_fused(calls: &mut [(&mut HostRank, &Request)]) -> Result<()> {
    calls.iter_mut().for_each(|(rank, _)| rank.calls += 1);
    let Some((first, request)) = calls.first() else { return Ok(()) };
    let (control, ranks) = (&first.job.control, calls.len());
    control.check()?;
    let signatures: Vec<_> = calls.iter().map(|(rank, request)| request.call.signature(rank.calls)).collect();
    if signatures.iter().any(|signature| *signature != signatures[0]) {
        return Err(control.fail_mismatch(&signatures, CallName { on_gpu: false, number: first.calls }));
    }
    let grain = first.job.layout.tuning.grain;
    let plans: Vec<_> =
        (0..ranks).map(|rank| Plan::new(&request.call, rank, ranks, Shots::Two, grain)).collect();
    for (owner, plan) in plans.iter().enumerate().filter(|(owner, plan)| plan.own_span(*owner).len > 0) {
        let given = |rank: usize| calls[rank].1.input.start + plans[rank].gives.of(owner).start as usize;
        let taken =
            |rank: usize, from| calls[rank].1.output.start + plans[rank].takes.of(from).start as usize;
        let (len, store) = (plan.own_span(owner).len as usize, store_for(request, Store::StreamingAll));
        let make = |sources: Range<usize>, piece| {
            let (mut from, mut to) = (Ends::new(), Ends::new());
            let from = from.fill(sources.map(given).map(with_exposed_provenance_mut));
            let to =
                to.fill(plan.destinations.iter().map(|rank| with_exposed_provenance_mut(taken(rank, piece))));
            // SAFETY: the spans lie in the buffers that the caller lends, and all ranks agree on their lengths.
            unsafe { make_move(first.simd, &request.call, from, to, len, store) };
        };
        if plan.concatenates {
            plan.sources.iter().for_each(|source| make(source..source + 1, source));
        } else {
            make(plan.sources.iter(), owner);
        }
    }
    Ok(())
}
