//! A round of a scan, by recursive doubling.
//!
//! A *block* is an aligned run of ranks, a power of two long, and so a subtree of the fixed tree. In each stage the two halves of
//! a block trade their totals. The lower halves that a rank has been given are the subtrees of its prefix.

use super::round::Builder;
use super::{At, Branch, Message, Stage, Work};

/// The stages of a scan among so many ranks.
pub(super) fn levels(ranks: usize) -> u32 {
    ranks.next_power_of_two().ilog2()
}

impl Builder<'_> {
    /// Combines `count` elements of the lower ranks' inputs, and of this rank's `own` unless the scan `is_exclusive`.
    pub(super) fn scan(&mut self, own: Branch, output: At, count: u64, is_exclusive: bool) {
        let (me, ranks) = (self.me, self.topology.ranks());
        let mut prefix = Vec::from_iter((!is_exclusive).then(|| own.clone()));
        let mut total = own;
        for level in 0..levels(ranks) {
            let (peer, mut stage) = (me ^ 1 << level, Stage::default());
            // Whether the whole block is ever the lower half of one that has an upper.
            let is_needed = (level + 1..levels(ranks))
                .any(|above| me >> above & 1 == 0 && (me >> above | 1) << above < ranks);
            let len = count * self.size(total.is_wide);
            if peer < ranks && (me < peer || is_needed) {
                stage.sends.push(Message { peer, at: total.at, len });
            }
            if peer < me || is_needed {
                let first = peer >> level << level;
                let is_wide = level > 0 || total.is_wide;
                let len = count * self.size(is_wide);
                let theirs = Branch { ranks: first..first + (1 << level), is_wide, at: self.allocate(len) };
                stage.receives.push(Message { peer, at: theirs.at, len });
                if peer < me {
                    prefix.insert(0, theirs.clone());
                }
                if is_needed {
                    let branches = if peer < me { vec![theirs, total] } else { vec![total, theirs] };
                    let ranks = branches[0].ranks.start..branches[1].ranks.end;
                    total = Branch { ranks, is_wide: true, at: self.allocate(count * self.sizes.wide) };
                    stage.work.extend((count > 0).then_some(Work::Reduce {
                        branches,
                        to: total.at,
                        count,
                        is_result: false,
                    }));
                }
            }
            self.round.stages.push(stage);
        }
        let has_result = count > 0 && !prefix.is_empty();
        self.work(has_result.then_some(Work::Reduce {
            branches: prefix,
            to: output,
            count,
            is_result: true,
        }));
    }
}
