//! A group's sends and receives: one launch for each GPU, or posts on its match queue, and a proxy kernel for each rank across hosts.

use std::sync::Arc;

use tutti_base::op::Direction;
use tutti_base::{Error, Result};
use tutti_plan::{Placement, Protocol};

use super::{Entry, Took, is_same_rank, launch_as_one};
use crate::abi::Role;
use crate::attach::SharedResources;
use crate::p2p::{self, MOST_COMMS, Transfers};
use crate::proxy::{ProxyLaunch, ProxyOp, ROUTE};
use crate::validate::ValidatedOp;

/// Checks transfers, and sorts them into those that go in one launch: of one GPU, and one capture or none.
pub(super) fn bundles(entries: Vec<Entry<'_>>) -> Result<Vec<Vec<Entry<'_>>>> {
    let (mut keyed, mut last): (Vec<_>, Option<(&ValidatedOp<'_>, _)>) =
        (Vec::with_capacity(entries.len()), None);
    for (index, op) in entries {
        let is_like = |other: &ValidatedOp<'_>| {
            (other.rank.device(), other.stream, other.may_capture)
                == (op.rank.device(), op.stream, op.may_capture)
        };
        let capture = match last.filter(|(other, _)| is_like(other)) {
            Some((_, capture)) => capture,
            None => op.rank.device.enter().and_then(|_current| {
                let capture = op.capture()?;
                op.stream_id(capture, None).map(|_| capture.map(|capture| capture.id))
            })?,
        };
        last = Some((op, capture));
        keyed.push(((op.rank.device(), capture), (index, op)));
    }
    // The ranks' locks are taken in this order.
    keyed.sort_by_key(|(key, (_, op))| (*key, Arc::as_ptr(&op.rank.shared), op.rank.rank));
    let mut remote: Vec<_> = keyed.iter().filter(|(_, (_, op))| op.rank.proxy.get().is_some()).collect();
    remote.dedup_by(|a, b| a.0 == b.0 && is_same_rank(a.1.1, b.1.1));
    if (0..remote.len()).any(|at| remote[..at].iter().any(|other| is_same_rank(other.1.1, remote[at].1.1))) {
        return Err(Error::argument(
            "across hosts, a communicator's transfers in a group must all be in one capture, or in none",
        ));
    }
    let check = |bundle: Vec<Entry<'_>>| {
        if bundle.chunk_by(|a, b| Arc::ptr_eq(&a.1.rank.shared, &b.1.rank.shared)).count() > MOST_COMMS {
            return Err(Error::argument(format!(
                "a group may have transfers of at most {MOST_COMMS} communicators on one GPU"
            )));
        }
        bundle.chunk_by(|a, b| is_same_rank(a.1, b.1)).try_for_each(check_self_transfers)
    };
    let bundles: Vec<Vec<_>> = keyed
        .chunk_by(|a, b| a.0 == b.0)
        .map(|bundle| bundle.iter().map(|(_, entry)| *entry).collect())
        .collect();
    bundles.iter().cloned().try_for_each(check).map(|()| bundles)
}

/// Refuses a rank's transfers to itself unless both ends are here.
fn check_self_transfers(calls: &[Entry<'_>]) -> Result<()> {
    let rank = calls[0].1.rank.name();
    let own = calls.iter().map(|(_, op)| &op.request).filter(|request| request.call.root == rank);
    let [receives, sends] =
        Direction::BOTH.map(|direction| own.clone().filter(move |request| request.direction() == direction));
    let surplus = receives.clone().nth(sends.clone().count()).or_else(|| sends.clone().nth(receives.count()));
    surplus.map_or(Ok(()), |request| Err(request.refuse_unmatched(rank)))
}

/// Any of these launches may wait for a peer whose transfers wait for another of them.
pub(super) fn launch_bundles<'a>(mut bundles: Vec<Vec<Entry<'a>>>, took: Took<'_>) -> Result<()> {
    let is_remote = |(_, op): &mut Entry<'_>| op.rank.proxy.get().is_some();
    let remote: Vec<_> = bundles.iter_mut().flat_map(|bundle| bundle.extract_if(.., is_remote)).collect();
    bundles.retain(|bundle| !bundle.is_empty());
    let ranks = remote.chunk_by(|a, b| is_same_rank(a.1, b.1));
    let mut proxy_launches = Vec::new();
    let beside = ranks.clone().count() + bundles.len() > 1;
    let start = |(entries, proxy): (&[Entry<'a>], _)| {
        let ops: Vec<_> = entries.iter().map(|(_, op)| *op).collect();
        let proxy_op = ProxyOp::Transfers(ops.iter().map(|op| op.request.clone()).collect());
        proxy_launches.push(ProxyLaunch::start(proxy, &ops, proxy_op, beside)?);
        entries.iter().for_each(|(index, _)| took(*index, ROUTE));
        Ok(())
    };
    let outcome =
        ranks.filter_map(|entries| Some((entries, entries[0].1.rank.proxy.get()?))).try_for_each(start);
    let outcome = outcome.and_then(|()| bundles.iter().try_for_each(|bundle| launch_transfers(bundle, took)));
    proxy_launches.into_iter().map(ProxyLaunch::join).fold(outcome, Result::and)
}

fn launch_transfers<'a>(bundle: &[Entry<'a>], took: Took<'_>) -> Result<()> {
    let first = bundle[0].1.rank;
    let ranks = bundle.chunk_by(|a, b| is_same_rank(a.1, b.1));
    let _current = first.device.enter()?;
    let mut pendings = ranks.clone().map(|entries| entries[0].1.open()).collect::<Result<Vec<_>>>()?;
    let mut resources = Vec::<&SharedResources>::new();
    let mut transfers = Transfers { are_loose: true, ..Transfers::default() };
    let mut posts = Vec::new();
    let describe = || {
        for (place, (entries, pending)) in ranks.zip(&mut pendings).enumerate() {
            let (rank, leader) = (pending.op.rank, pending.op);
            if resources.last().is_none_or(|last| !std::ptr::eq(*last, &*rank.shared)) {
                resources.push(&*rank.shared);
            }
            let match_queue = if pending.capture.is_none() { rank.colocated().match_queue() } else { None };
            let mut own = Transfers::default();
            for &(index, op) in entries {
                pending.op = op;
                let end = Transfers { connected: vec![pending.transfer()?], ..Transfers::default() };
                let connected = (p2p::hoped_protocol(&rank.shared, &end), rank.shared.placement);
                took(
                    index,
                    if match_queue.is_some() { (Protocol::Direct, Placement::Fused) } else { connected },
                );
                own.connected.extend(end.connected);
            }
            pending.op = leader;
            if let Some(match_queue) = match_queue {
                posts.push((
                    place,
                    match_queue,
                    own.connected.extract_if(.., |end| end.peer != end.me).collect::<Vec<_>>(),
                ));
            }
            own.connected.iter_mut().for_each(|end| end.comm = resources.len() as u8 - 1);
            let to_self = |role| {
                own.connected.iter().copied().filter(move |end| end.peer == end.me && end.role == role)
            };
            transfers.copies.extend(to_self(Role::Send).zip(to_self(Role::Receive)).map(<[_; 2]>::from));
            transfers.connected.extend(own.connected.iter().filter(|end| end.peer != end.me));
        }
        Ok(())
    };
    let streams: Vec<_> = bundle.iter().map(|(_, op)| op.stream).collect();
    let outcome = { describe }().and_then(|()| {
        launch_as_one(&mut pendings, &streams, |pendings, stream| {
            pendings.iter_mut().try_for_each(|pending| pending.check_aliases(stream))?;
            let mut outcome = posts.iter().try_for_each(|(place, match_queue, ends)| {
                match_queue.post(pendings[*place].op.rank, ends, &pendings[*place].spare(), stream)
            });
            outcome = outcome.and_then(|()| p2p::launch(first, &resources, transfers, None, stream));
            for (place, match_queue, _) in &posts {
                let pending = &mut pendings[*place];
                outcome = outcome
                    .map_err(|error| pending.fail(error))
                    .and(match_queue.wait(pending.op.rank, stream).map_err(|error| pending.fail(error)))
                    .and(stream.wait(&pending.spare()));
            }
            outcome
        })
    });
    outcome.map_err(|error| {
        pendings[1..].iter().for_each(|pending| _ = pending.fail(error.clone()));
        pendings[0].fail(error)
    })
}
