//! An uneven collective's exchange: a transfer to and from each peer.

use std::ops::Range;

use tutti_base::Result;
use tutti_base::op::AllToAllLayout;
use tutti_base::op::HostRequest;
use tutti_base::op::{Direction, PerDirection};
use tutti_base::wait::interrupt;
use tutti_control::node::overflow;
use tutti_plan::Protocol;

use crate::Collectives;
use crate::p2p::{Connections, Transfer};
use crate::shared::Shared;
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
    /// Makes a call that has an exchange. Where the shards are listed, it starts before the plan has met all ranks.
    #[inline(never)]
    pub(crate) fn run_all_to_all(
        &mut self,
        request: &HostRequest,
        all_to_all: &AllToAllLayout,
    ) -> Result<Protocol> {
        let is_listed = all_to_all.shards.is_some();
        let begun = {
            let early = if is_listed { self.post_all_to_all(request, all_to_all) } else { Ok(()) };
            early
                .and_then(|()| self.run_plan(request))
                .and_then(|_| if is_listed { Ok(()) } else { self.post_all_to_all(request, all_to_all) })
        };
        begun.inspect_err(|_| self.connections.give_up())?;
        let connections = &mut self.connections;
        let waiter = Waiter { node_group: &self.node_group, me: self.rank, longest_sleep: interrupt::PERIOD };
        waiter.wait_posted(connections.site, |is_last_look| {
            let moved = connections.progress(is_last_look)?;
            Ok(connections.stall().map_or(Progress::Done, |stall| {
                if moved { Progress::Moved } else { Progress::Stalled(stall, false) }
            }))
        })?;
        Ok(connections
            .protocol(Connections::index(Direction::Send, (self.rank + 1) % self.node_group.size())))
    }

    fn post_all_to_all(&mut self, request: &HostRequest, all_to_all: &AllToAllLayout) -> Result<()> {
        let shared = Shared { node_group: &self.node_group, me: self.rank, call: self.calls };
        let PerDirection { send: input, receive: output } = &all_to_all.buffers;
        let key = self.connections.key(input, output);
        // SAFETY: the shards lie in the request's buffers, and `run_all_to_all` leaves no transfer behind.
        unsafe {
            let sent = shards_of(all_to_all, request, Direction::Send, shared)?;
            let received = shards_of(all_to_all, request, Direction::Receive, shared)?;
            // The copy to this rank itself comes last, while the first data is on its way.
            for peer in self.rounds.peers().chain([self.rank]) {
                for (direction, shard) in
                    [(Direction::Receive, received(peer)), (Direction::Send, sent(peer))]
                {
                    let (from, to) = direction.sender_first(self.rank, peer);
                    if !request.call.transfers_between(from, to) {
                        continue;
                    }
                    self.connections.post(
                        Connections::index(direction, peer),
                        Transfer::new(&request.call, shard, key, output.len(), self.calls),
                    );
                }
            }
        }
        self.connections.progress(false).map(drop)
    }
}
