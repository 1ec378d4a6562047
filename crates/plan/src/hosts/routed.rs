//! A round of an all-to-all whose shards climb the levels, so that a rank needs no more connections than for a reduction.
//!
//! A rank's slot holds all shards for it. For each run, a rank holds a *row* from each rank of its group below, in the order of their hosts.

use super::node::Inputs;
use super::round::Builder;
use super::{At, Message, Stage, Work};

impl Builder<'_> {
    /// `output` gives the place of the shard from a rank.
    pub(super) fn route(&mut self, inputs: &Inputs<'_>, output: impl Fn(usize) -> At) {
        let topology = self.topology;
        let mut held = self.collect_rows(inputs);
        for level in 1..topology.levels.len() {
            let (members, own) = self.group(level);
            let members = members.to_vec();
            let ranks_in =
                |unit: &usize| topology.subtrees(level, *unit).map(|ranks| ranks.len() as u64).sum();
            let rows: Vec<u64> = members.iter().map(ranks_in).collect();
            let (mut messages, mut packing) = (Stage::default(), Vec::new());
            for (run, from) in std::mem::take(&mut held) {
                let parts = self.shape.parts[level];
                let whole = self.part(level, run, 0).1.start..self.part(level, run, parts - 1).1.end;
                for digit in 0..parts {
                    let (part, owner) = (self.part(level, run, digit).1, digit % members.len());
                    let len = part.end - part.start;
                    let mut to =
                        self.allocate(len * if owner == own { rows.iter().sum() } else { rows[own] });
                    held.extend((owner == own).then_some((run * parts + digit, to)));
                    for member in (0..members.len()).filter(|member| owner == own || *member == own) {
                        let message = |unit| Message {
                            peer: self.holder(level, unit, run),
                            at: to,
                            len: rows[member] * len,
                        };
                        if member == own {
                            let source =
                                |row| from.plus(row * (whole.end - whole.start) + part.start - whole.start);
                            packing.extend(
                                (0..rows[own]).map(|row| Work::Copy(source(row), to.plus(row * len), len)),
                            );
                            messages.sends.extend((owner != own).then(|| message(members[owner])));
                        } else {
                            messages.receives.push(message(members[member]));
                        }
                        to = to.plus(rows[member] * len);
                    }
                }
            }
            self.work(packing);
            self.round.stages.push(messages);
        }
        let own = self.shape.slot_of(topology, self.me);
        let len = (self.offset)(own + 1) - (self.offset)(own);
        let sources = topology.levels[0].groups.iter().flat_map(|host| &host.members);
        let rows = held
            .iter()
            .filter(|(slot, _)| *slot == own)
            .flat_map(|(_, at)| (0..).zip(sources.clone()).map(|(row, rank)| (at.plus(row * len), *rank)));
        self.work(rows.map(|(row, rank)| Work::Copy(row, output(rank), len)));
    }

    /// Returns the rows of this host's ranks for each digit that this rank owns.
    fn collect_rows(&mut self, inputs: &Inputs<'_>) -> Vec<(usize, At)> {
        let (mut held, mut work) = (Vec::new(), Vec::new());
        for digit in self.runs(1) {
            let whole = self.part(0, 0, digit).1;
            let (len, pieces) = (whole.end - whole.start, self.pieces(digit));
            let rows = self.allocate(len * self.residents().len() as u64);
            for (row, rank) in (0..).zip(self.residents()) {
                work.extend(pieces.iter().map(|(slot, piece)| {
                    let to = rows.plus(row * len + piece.start - whole.start);
                    Work::Copy(inputs.of(*rank, *slot), to, piece.end - piece.start)
                }));
            }
            held.push((digit, rows));
        }
        self.work_on_inputs(work);
        held
    }
}
