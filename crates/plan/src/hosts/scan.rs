//! A round of a scan, by recursive doubling.
//!
//! A *block* is an aligned run of ranks, a power of two long, and so a subtree of the fixed tree. In each stage the two halves of
//! a block trade their totals. The lower halves that a rank has been given are the subtrees of its prefix.

use super::round::Builder;
use super::{At, Branch, Message, Stage, Work};
use crate::{Call, Collective};

/// The stages of a scan among so many ranks.
pub(super) fn levels(ranks: usize) -> u32 {
    ranks.next_power_of_two().ilog2()
}

impl Builder<'_> {
    /// Combines `count` elements of the lower ranks' inputs, and of this rank's own unless the scan is exclusive.
    pub(super) fn scan(&mut self, call: &Call, [input, output]: [At; 2], count: u64) {
        let (topology, me, ranks) = (self.topology, self.me, self.topology.ranks());
        // Peers on this host read them there.
        let totals = Vec::from_iter((0..levels(ranks)).map(|_| self.allocate(count * self.sizes.wide)));
        let scaled = call.scales().then(|| self.scale(input, totals[0], count));
        let staged = (!self.is_alone()).then_some(Work::Copy(input, totals[0], count * self.sizes.input));
        self.work(scaled.or(staged));
        let is_local = |rank: usize| rank < ranks && topology.host_of(rank) == topology.host_of(me);
        let at = if call.scales() { totals[0] } else { input };
        let mut total = Branch { ranks: me..me + 1, is_wide: call.scales(), at };
        let mut prefix = Vec::from_iter((call.collective == Collective::Scan).then(|| total.clone()));
        for level in 0..levels(ranks) {
            let (peer, mut messages, mut work) = (me ^ 1 << level, Stage::default(), None);
            // Whether the whole block is ever the lower half of one that has an upper.
            let is_needed = (level + 1..levels(ranks))
                .any(|above| me >> above & 1 == 0 && (me >> above | 1) << above < ranks);
            if peer < ranks && !is_local(peer) && (me < peer || is_needed) {
                messages.sends.push(Message { peer, at: total.at, len: count * self.size(total.is_wide) });
            }
            if peer < me || is_needed {
                let first = peer >> level << level;
                let is_wide = level > 0 || total.is_wide;
                let len = count * self.size(is_wide);
                let at =
                    if is_local(peer) { self.on(peer, totals[level as usize]) } else { self.allocate(len) };
                messages.receives.extend((!is_local(peer)).then_some(Message { peer, at, len }));
                let theirs = Branch { ranks: first..first + (1 << level), is_wide, at };
                if peer < me {
                    prefix.insert(0, theirs.clone());
                }
                if is_needed {
                    let branches = if peer < me { vec![theirs, total] } else { vec![total, theirs] };
                    let ranks = branches[0].ranks.start..branches[1].ranks.end;
                    total = Branch { ranks, is_wide: true, at: totals[level as usize + 1] };
                    work = Some(Work::Reduce { branches, to: total.at, count, is_result: false });
                }
            }
            self.round.stages.push(messages);
            self.work_after_barrier(self.residents().iter().any(|rank| is_local(rank ^ 1 << level)), work);
        }
        let has_result = !prefix.is_empty();
        self.work(has_result.then_some(Work::Reduce {
            branches: prefix,
            to: output,
            count,
            is_result: true,
        }));
    }
}
