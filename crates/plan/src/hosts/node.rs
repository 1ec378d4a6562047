//! The phases within a host, where a slot's owner reads what it needs from its peers' memory.
//!
//! A peer's input and output can be read only in a direct call. Otherwise it *stages* them in its scratch, which all ranks of a host
//! therefore begin to allocate alike.

use std::ops::Range;

use super::round::{Builder, Places};
use super::{At, Branch, HostTopology, Work};

/// Where a rank finds the input of each rank of its host.
pub(super) struct Inputs<'a> {
    topology: &'a HostTopology,
    me: usize,
    own: Places<'a>,
    /// Where each has it for the others.
    shared: Places<'a>,
    pub(super) are_wide: bool,
}

impl Inputs<'_> {
    pub(super) fn of(&self, rank: usize, slot: usize) -> At {
        if rank == self.me { (self.own)(slot) } else { on(self.topology, rank, (self.shared)(slot)) }
    }
}

fn on(topology: &HostTopology, rank: usize, at: At) -> At {
    At { peer: Some(topology.local_rank(rank) as u8), ..at }
}

impl<'a> Builder<'a> {
    /// The ranks of its host.
    pub(super) fn residents(&self) -> &'a [usize] {
        self.topology.beside(self.me)
    }

    pub(super) fn is_alone(&self) -> bool {
        self.residents().len() == 1
    }

    /// Whether data passes between the host's ranks through their scratch.
    pub(super) fn stages(&self) -> bool {
        !self.is_alone() && !self.is_direct
    }

    /// The same place of a rank of this host.
    pub(super) fn on(&self, rank: usize, at: At) -> At {
        if rank == self.me { at } else { on(self.topology, rank, at) }
    }

    fn owner(&self, digit: usize) -> usize {
        self.residents()[digit % self.residents().len()]
    }

    /// The slots with this first digit, in pieces that are contiguous in any buffer: the first slot of each, and its elements.
    pub(super) fn pieces(&self, digit: usize) -> Vec<(usize, Range<u64>)> {
        let (first, elements) = self.part(0, 0, digit);
        if self.is_whole {
            return vec![(first, elements)];
        }
        let slots = first..first + self.shape.slots() / self.shape.parts[0];
        let pieces = slots.map(|slot| (slot, (self.offset)(slot)..(self.offset)(slot + 1)));
        pieces.filter(|(_, elements)| !elements.is_empty()).collect()
    }

    /// The pieces of all digits whose owners are `wanted`, each with that owner, its first slot and its number of elements.
    fn pieces_of(&self, wanted: impl Fn(usize) -> bool) -> Vec<(usize, usize, u64)> {
        let digits = (0..self.shape.parts[0]).filter(|digit| wanted(self.owner(*digit)));
        let of_digit = |digit| {
            self.pieces(digit)
                .into_iter()
                .map(move |(slot, part)| (self.owner(digit), slot, part.end - part.start))
        };
        digits.flat_map(of_digit).collect()
    }

    /// This rank's input, times its scalar.
    pub(super) fn scale(&self, from: At, to: At, count: u64) -> Work {
        let branches = vec![Branch { ranks: self.me..self.me + 1, is_wide: false, at: from }];
        Work::Reduce { branches, to, count, is_result: false }
    }

    /// Lets the host's ranks read this one's input. If it `scales` or [stages](Self::stages) that, it does so into `staged`.
    pub(super) fn share<'b>(&mut self, input: Places<'b>, staged: Places<'b>, scales: bool) -> Inputs<'b>
    where
        'a: 'b,
    {
        let pieces = self.pieces_of(|owner| scales || self.stages() && owner != self.me);
        let prepare = |(_, slot, count)| match scales {
            true => self.scale(input(slot), staged(slot), count),
            false => Work::Copy(input(slot), staged(slot), count * self.sizes.input),
        };
        self.work(Vec::from_iter(pieces.into_iter().map(prepare)));
        Inputs {
            topology: self.topology,
            me: self.me,
            own: if scales { staged } else { input },
            shared: if self.stages() { staged } else { input },
            are_wide: scales,
        }
    }

    /// Work that reads what [`Self::share`] has shared.
    pub(super) fn work_on_inputs(&mut self, work: Vec<Work>) {
        self.work_after_barrier(self.stages() && (self.offset)(self.shape.slots()) > 0, work);
    }

    /// Returns the branches of each digit that this rank owns. One without a place is an input, where that lies.
    pub(super) fn reduce_within_host(
        &mut self,
        inputs: &Inputs<'_>,
    ) -> Vec<(usize, Vec<Branch<Option<At>>>)> {
        let topology = self.topology;
        // A message of several slots needs them side by side.
        let can_stay = self.is_whole || topology.levels.len() == 2;
        let (mut held, mut work) = (Vec::new(), Vec::new());
        for digit in self.runs(1) {
            let (elements, pieces) = (self.part(0, 0, digit).1, self.pieces(digit));
            let mut branches = Vec::new();
            for ranks in topology.subtrees(1, topology.host_of(self.me)) {
                let is_wide = inputs.are_wide || ranks.len() > 1;
                let size = self.size(is_wide);
                let start = (ranks.len() > 1 || !can_stay)
                    .then(|| self.allocate((elements.end - elements.start) * size));
                for (start, (slot, piece)) in pieces.iter().filter_map(|piece| Some((start?, piece))) {
                    let (to, count) =
                        (start.plus((piece.start - elements.start) * size), piece.end - piece.start);
                    let leaf = |rank| Branch {
                        ranks: rank..rank + 1,
                        is_wide: inputs.are_wide,
                        at: inputs.of(rank, *slot),
                    };
                    work.push(match ranks.len() {
                        1 => Work::Copy(inputs.of(ranks.start, *slot), to, count * size),
                        _ => Work::Reduce {
                            branches: ranks.clone().map(leaf).collect(),
                            to,
                            count,
                            is_result: false,
                        },
                    });
                }
                branches.push(Branch { ranks, is_wide, at: start });
            }
            held.push((digit, branches));
        }
        self.work_on_inputs(work);
        held
    }

    /// Copies all `results` from their owners to `outputs`, if this rank has any.
    pub(super) fn spread_within_host(&mut self, results: Places<'_>, outputs: Option<Places<'_>>) {
        let copy = |(owner, slot, count): (usize, usize, u64)| {
            Some(Work::Copy(self.on(owner, results(slot)), outputs?(slot), count * self.sizes.result))
        };
        let work = Vec::from_iter(self.pieces_of(|_| outputs.is_some()).into_iter().filter_map(copy));
        self.work_after_barrier(!self.is_alone(), work);
    }

    /// Has the owners on the root's host take their slots of its `data`.
    pub(super) fn deal_within_host(&mut self, data: Places<'_>, root: usize) {
        let has_root = self.residents().contains(&root);
        let copy = |(_, slot, count): (usize, usize, u64)| {
            Work::Copy(self.on(root, data(slot)), data(slot), count * self.sizes.result)
        };
        let work = Vec::from_iter(self.pieces_of(|owner| has_root && owner == self.me).into_iter().map(copy));
        self.work_after_barrier(has_root && !self.is_alone(), work);
    }
}
