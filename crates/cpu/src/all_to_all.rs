//! An uneven collective's exchange. In one round each rank tells each peer both their shards' sizes, and sends a short shard along.
//! Longer shards are transfers.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut;

use tutti_base::Result;
use tutti_base::op::AllToAllLayout;
use tutti_base::op::HostRequest;
use tutti_base::op::{Direction, PerDirection};
use tutti_base::wait::interrupt;
use tutti_control::node::{ShardSlot, overflow, unequal_ends};
use tutti_plan::{Call, Protocol};
use tutti_simd::Store;

use crate::Collectives;
use crate::p2p::{Connections, Transfer, copy_between};
use crate::reduce_copy::store_for;
use crate::shared::{Shared, prefetch_short};
use crate::wait::{Progress, Waiter};

/// The addresses of each rank's shard of the input, or of the output. If the plan counts them, it must have run.
pub(crate) fn shards_of(
    all_to_all: &AllToAllLayout,
    request: &HostRequest,
    direction: Direction,
    shared: Shared<'_>,
) -> Result<impl Fn(usize) -> Range<usize>> {
    let too_many = |rows| {
        shared.node_group.control.fail_in(overflow(shared.me, direction, rows, shared.name()), shared.name())
    };
    let counts = request.counts(direction);
    let spans = all_to_all.spans(&request.call, &counts, direction).map_err(too_many)?;
    let buffer = &all_to_all.buffers[direction];
    Ok(move |peer: usize| {
        let span = spans[peer];
        buffer.start + span.start as usize..buffer.start + (span.start + span.len) as usize
    })
}

impl Collectives {
    /// Makes a call that has an exchange. Listed shards go out with the headers, and counted ones in a round after the counts.
    #[inline(never)]
    pub(crate) fn run_all_to_all(
        &mut self,
        request: &HostRequest,
        all_to_all: &AllToAllLayout,
    ) -> Result<Protocol> {
        let long = self.begin_all_to_all(request, all_to_all).inspect_err(|_| self.connections.give_up())?;
        let connections = &mut self.connections;
        if connections.stall().is_some() {
            let waiter =
                Waiter { node_group: &self.node_group, me: self.rank, longest_sleep: interrupt::PERIOD };
            waiter.wait_posted(connections.site, |is_last_look| {
                let moved = connections.progress(is_last_look)?;
                Ok(connections.stall().map_or(Progress::Done, |stall| {
                    if moved { Progress::Moved } else { Progress::Stalled(stall, false) }
                }))
            })?;
        }
        Ok(long.map_or(Protocol::Inline, |end| connections.protocol(end)))
    }

    /// Exchanges the short shards and starts the others. Returns the end of a connection that has one of those.
    fn begin_all_to_all(
        &mut self,
        request: &HostRequest,
        all_to_all: &AllToAllLayout,
    ) -> Result<Option<usize>> {
        let is_listed = all_to_all.shards.is_some();
        if !is_listed {
            self.run_plan(request)?;
        }
        let (me, call) = (self.rank, &request.call);
        let shared = Shared { node_group: &self.node_group, me, call: self.calls };
        let sent = shards_of(all_to_all, request, Direction::Send, shared)?;
        let received = shards_of(all_to_all, request, Direction::Receive, shared)?;
        let limit = self.node_group.layout.tuning.p2p.inline_up_to as usize;
        let PerDirection { send: input, receive: output } = &all_to_all.buffers;
        let key = self.connections.key(input, output);
        let (round, mut long) = (self.rounds.last + 1, None);
        let peers = self
            .rounds
            .peers()
            .filter(|peer| call.transfers_between(me, *peer) || call.transfers_between(*peer, me));

        for peer in peers.clone() {
            let (to_peer, from_peer) = (sent(peer), received(peer));
            let slot = shared.shard_slot(me, peer, round);
            // SAFETY: the shards lie in the request's buffers, and `run_all_to_all` leaves no transfer behind. The peer reads the
            // slot only after our next signal, and it has room for a short shard.
            unsafe {
                slot.write(ShardSlot { sends: to_peer.len() as u64, expects: from_peer.len() as u64 });
                if (1..=limit).contains(&to_peer.len()) {
                    self.simd.copy(
                        with_exposed_provenance_mut(to_peer.start),
                        slot.add(1).cast(),
                        to_peer.len(),
                        Store::Cached,
                    );
                }
                for (direction, shard) in [(Direction::Receive, from_peer), (Direction::Send, to_peer)] {
                    if shard.len() > limit {
                        let transfer = Transfer::new(call, shard, key, output.len(), self.calls);
                        self.connections.post(*long.insert(Connections::index(direction, peer)), transfer);
                    }
                }
            }
        }
        self.connections.progress(false)?;
        // SAFETY: both shards are lent, and they have one length.
        unsafe {
            copy_between(self.simd, sent(me).start, &received(me), store_for(output.len(), Store::Streaming))
        };

        let prefetch = |peer| {
            prefetch_short(
                shared.shard_slot(peer, me, round).cast(),
                size_of::<ShardSlot>() + received(peer).len(),
            )
        };
        if is_listed {
            shared.exchange_headers(&mut self.rounds, call, 0, prefetch)?;
        } else {
            self.rounds.round(&shared, self.calls, prefetch).map_err(|why| shared.explain(why))?;
        }

        // SAFETY: every peer has signalled this round, and writes this half again only after our next signal.
        let slot_of = |peer| unsafe { shared.shard_slot(peer, me, round).read() };
        for peer in peers.clone() {
            check_pair(shared, call, (peer, slot_of(peer).sends), (me, received(peer).len() as u64))?;
            check_pair(shared, call, (me, sent(peer).len() as u64), (peer, slot_of(peer).expects))?;
        }
        for (peer, shard) in
            peers.map(|peer| (peer, received(peer))).filter(|(_, shard)| (1..=limit).contains(&shard.len()))
        {
            let data = shared.shard_slot(peer, me, round).wrapping_add(1).cast();
            // SAFETY: as above, and the peer has sent so many bytes.
            unsafe {
                self.simd.copy(data, with_exposed_provenance_mut(shard.start), shard.len(), Store::Cached)
            };
        }
        Ok(long)
    }
}

/// Fails the communicator unless a sender's bytes are those that its receiver expects.
#[inline]
pub(crate) fn check_pair(
    shared: Shared<'_>,
    call: &Call,
    (from, sent): (usize, u64),
    (to, expected): (usize, u64),
) -> Result<()> {
    if sent == expected {
        return Ok(());
    }
    let error = unequal_ends(
        (from, call.transfer_signature(sent)),
        (to, call.transfer_signature(expected)),
        shared.name(),
    );
    Err(shared.node_group.control.fail_in(error, shared.name()))
}
