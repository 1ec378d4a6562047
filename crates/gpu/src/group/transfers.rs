//! A group's sends and receives: one launch for each GPU, or posts on its match queue, and a proxy kernel for each rank that has some with other hosts.

use std::sync::Arc;

use tutti_base::op::Direction;
use tutti_base::{Error, Result};
use tutti_hal::Stream;
use tutti_plan::{Placement, Protocol};

use super::{Entry, Took, is_same_rank, launch_as_one};
use crate::abi::{Role, Transfer};
use crate::attach::SharedResources;
use crate::launch::EnqueuedOp;
use crate::p2p::{self, MOST_COMMS, Transfers};
use crate::shared_gpu::match_queue::MatchQueue;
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

pub(super) fn launch_bundle<'a>(bundle: &[Entry<'a>], took: Took<'_>) -> Result<()> {
    let ranks = Vec::from_iter(bundle.chunk_by(|a, b| is_same_rank(a.1, b.1)));
    let _current = bundle[0].1.rank.device.enter()?;
    let mut pendings = ranks.iter().map(|entries| entries[0].1.open()).collect::<Result<Vec<_>>>()?;
    let mut local = Local::default();
    let mut describe = || {
        for (place, (entries, pending)) in ranks.iter().zip(&mut pendings).enumerate() {
            local.add(place, entries, pending, took)?;
        }
        Result::Ok(())
    };
    let streams = Vec::from_iter(bundle.iter().map(|(_, op)| op.stream));
    let outcome = describe().and_then(|()| {
        launch_as_one(&mut pendings, &streams, |pendings, stream| {
            // Any of these kernels may wait for a peer that waits for another of them. So each gets a stream of its own, and all are
            // launched before any is waited for, since streams may share a hardware queue.
            let is_alone = ranks.len() == 1 && bundle.iter().all(|(_, op)| op.local_peer().is_none());
            let mut side_streams = Vec::new();
            let mut outcome = Ok(());
            for (entries, pending) in ranks.iter().zip(&mut *pendings) {
                let remote = entries.iter().filter(|(_, op)| op.local_peer().is_none());
                let requests = Vec::from_iter(remote.map(|(_, op)| op.request.clone()));
                if let Some(proxy) = pending.op.rank.proxy.get().filter(|_| !requests.is_empty()) {
                    outcome = outcome.and_then(|()| {
                        let own = if is_alone { stream } else { pending.fork(stream)? };
                        side_streams.extend((!is_alone).then_some(own));
                        proxy.launch_transfers(pending, requests, own)
                    });
                }
            }
            outcome = outcome.and_then(|()| local.launch(pendings, stream));
            let spare = pendings[0].spare();
            side_streams
                .iter()
                .try_for_each(|side| spare.record(*side).and_then(|()| stream.wait(&spare)))
                .and(outcome)
        })
    });
    outcome.map_err(|error| {
        pendings[1..].iter().for_each(|pending| _ = pending.fail(error.clone()));
        pendings[0].fail(error)
    })
}

/// A bundle's transfers within the host.
#[derive(Default)]
struct Local<'a> {
    resources: Vec<&'a SharedResources>,
    transfers: Transfers,
    /// The ends for each match queue, with the place of their rank in the bundle.
    posts: Vec<(usize, &'a MatchQueue, Vec<Transfer>)>,
}

impl<'a> Local<'a> {
    /// Counts one rank's transfers, and takes those that are within the host.
    fn add(
        &mut self,
        place: usize,
        entries: &[Entry<'a>],
        pending: &mut EnqueuedOp<'a>,
        took: Took<'_>,
    ) -> Result<()> {
        let (rank, leader) = (pending.op.rank, pending.op);
        if self.resources.last().is_none_or(|last| !std::ptr::eq(*last, &*rank.shared)) {
            self.resources.push(&*rank.shared);
        }
        let match_queue = if pending.capture.is_none() { rank.colocated().match_queue() } else { None };
        let mut own = Vec::new();
        for &(index, op) in entries {
            pending.op = op;
            let Some(peer) = op.local_peer() else {
                pending.follow_across_hosts(false)?;
                took(index, (Protocol::Staged, Placement::OwnGpu));
                continue;
            };
            let end = Transfers { connected: vec![pending.transfer(peer)?], ..Transfers::default() };
            let connected = (p2p::hoped_protocol(&rank.shared, &end), rank.shared.placement);
            took(index, if match_queue.is_some() { (Protocol::Direct, Placement::Fused) } else { connected });
            own.extend(end.connected);
        }
        pending.op = leader;
        if let Some(match_queue) = match_queue.filter(|_| !own.is_empty()) {
            self.posts.push((place, match_queue, own.extract_if(.., |end| end.peer != end.me).collect()));
        }
        own.iter_mut().for_each(|end| end.comm = self.resources.len() as u8 - 1);
        let to_self = |role| own.iter().copied().filter(move |end| end.peer == end.me && end.role == role);
        self.transfers.copies.extend(to_self(Role::Send).zip(to_self(Role::Receive)).map(<[_; 2]>::from));
        self.transfers.connected.extend(own.iter().filter(|end| end.peer != end.me));
        Ok(())
    }

    fn launch(self, pendings: &mut [EnqueuedOp<'a>], stream: Stream) -> Result<()> {
        pendings.iter_mut().try_for_each(|pending| pending.check_aliases(stream))?;
        let mut outcome = self.posts.iter().try_for_each(|(place, match_queue, ends)| {
            match_queue.post(pendings[*place].op.rank, ends, &pendings[*place].spare(), stream)
        });
        let transfers = Transfers { are_loose: true, ..self.transfers };
        outcome =
            outcome.and_then(|()| p2p::launch(pendings[0].op.rank, &self.resources, transfers, None, stream));
        for (place, match_queue, _) in &self.posts {
            let pending = &mut pendings[*place];
            outcome = outcome
                .map_err(|error| pending.fail(error))
                .and(match_queue.wait(pending.op.rank, stream).map_err(|error| pending.fail(error)))
                .and(stream.wait(&pending.spare()));
        }
        outcome
    }
}
