//! A round in which each shard goes straight from its sender to its receiver. No two ranks need the same data, so a detour would
//! save no byte.

use super::round::{Builder, joined};
use super::{Buffer, Message, Stage, Work};
use crate::Span;

/// The shards of a call, and the part of each that a round takes.
pub(super) struct Pairs<'a> {
    pub(super) transfers: &'a dyn Fn(usize, usize) -> bool,
    /// That of this rank's input or output which is for a peer, or from it.
    pub(super) shard: &'a dyn Fn(Buffer, usize) -> Span,
    pub(super) part: Span,
    /// The longest shard between two ranks of this host.
    pub(super) longest_local: u64,
}

impl Builder<'_> {
    pub(super) fn exchange_pairwise(&mut self, Pairs { transfers, shard, part, longest_local }: Pairs<'_>) {
        let (topology, me) = (self.topology, self.me);
        let end = |buffer: Buffer, peer| {
            let Span { start, len } = shard(buffer, peer).part(part.start, part.len);
            Message { peer, at: buffer.at(start), len }
        };
        let room = longest_local.saturating_sub(part.start).min(part.len);
        let stages = self.stages() && room > 0;
        let staged = self.allocate(u64::from(stages) * room * self.residents().len() as u64);
        let staged_for = |rank| staged.plus(topology.local_rank(rank) as u64 * room);

        let (mut messages, mut gives, mut takes) = (Stage::default(), Vec::new(), Vec::new());
        for peer in (me..topology.ranks()).chain(0..me) {
            let given = transfers(me, peer).then(|| end(Buffer::Input, peer));
            let taken = transfers(peer, me).then(|| end(Buffer::Output, peer));
            if topology.host_of(peer) != topology.host_of(me) {
                // The first message tells its length, even if that is 0.
                let travels = |message: &Message| part.start == 0 || message.len > 0;
                messages.sends.extend(given.filter(travels));
                messages.receives.extend(taken.filter(travels));
            } else if peer == me {
                gives
                    .extend(given.zip(taken).map(|(given, taken)| Work::Copy(given.at, taken.at, given.len)));
            } else {
                gives.extend(
                    given.filter(|_| stages).map(|given| Work::Copy(given.at, staged_for(peer), given.len)),
                );
                // In a direct call, all inputs are laid out alike.
                let from = if stages { staged_for(me) } else { end(Buffer::Input, me).at };
                takes.extend(taken.map(|taken| Work::Copy(self.on(peer, from), taken.at, taken.len)));
            }
        }
        self.round.stages.push(Stage { work: joined(gives), ..messages });
        self.work_after_barrier(stages, takes);
    }
}
