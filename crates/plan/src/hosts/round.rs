//! The stages of one round: how its slots climb the levels above the hosts, and spread down them.
//!
//! A slot's number has a digit for each level, the lowest level's first. Within a group, the member that a digit names
//! owns the slots with that digit; in a short group, members own several digits. So above each level a rank holds a few
//! *runs*: all the slots that begin with the same digits.

use std::ops::Range;

use super::node::Inputs;
use super::{At, Branch, Buffer, HostTopology, Message, Round, Stage, Work};

/// How finely the levels share data out.
#[derive(Clone, Debug)]
pub(super) struct Shape {
    /// For each level, the values of its digit.
    pub(super) parts: Vec<usize>,
    /// Whether the top level's members all combine everything, which saves spreading it among them.
    pub(super) exchanges: bool,
}

impl Shape {
    pub(super) fn slots(&self) -> usize {
        self.parts.iter().product()
    }

    /// The slot that ends up with a rank, where each level has all the parts that it can.
    pub(super) fn slot_of(&self, topology: &HostTopology, rank: usize) -> usize {
        topology
            .levels
            .iter()
            .zip(&self.parts)
            .fold(0, |slot, (level, parts)| slot * parts + level.positions[rank].1)
    }
}

/// The bytes of an element, as an input, while it is combined, and as a result.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sizes {
    pub(super) input: u64,
    pub(super) wide: u64,
    pub(super) result: u64,
}

/// Where each slot starts in some buffer.
pub(super) type Places<'a> = &'a dyn Fn(usize) -> At;

/// Leaves out what does nothing, and makes one of copies that continue each other.
pub(super) fn joined(work: impl IntoIterator<Item = Work>) -> Vec<Work> {
    let mut joined: Vec<Work> = Vec::new();
    for next in work {
        match (joined.last_mut(), next) {
            (_, Work::Copy(_, _, 0) | Work::Reduce { count: 0, .. }) => {}
            (_, Work::Copy(from, to, _)) if from == to => {}
            (Some(Work::Copy(from, to, len)), Work::Copy(next_from, next_to, more))
                if (from.plus(*len), to.plus(*len)) == (next_from, next_to) =>
            {
                *len += more
            }
            (_, next) => joined.push(next),
        }
    }
    joined
}

pub(super) struct Builder<'a> {
    pub(super) topology: &'a HostTopology,
    pub(super) me: usize,
    pub(super) shape: &'a Shape,
    pub(super) sizes: Sizes,
    /// The elements before each slot, and before one past the last.
    pub(super) offset: &'a dyn Fn(usize) -> u64,
    /// Whether each slot follows the one before in the caller's buffers too.
    pub(super) is_whole: bool,
    /// Whether the host's ranks can read each other's inputs and outputs.
    pub(super) is_direct: bool,
    pub(super) round: Round,
}

impl Builder<'_> {
    pub(super) fn allocate(&mut self, bytes: u64) -> At {
        let at = Buffer::Scratch.at(self.round.scratch);
        self.round.scratch += bytes.next_multiple_of(64);
        at
    }

    pub(super) fn work(&mut self, work: impl IntoIterator<Item = Work>) {
        self.work_after_barrier(false, work);
    }

    pub(super) fn work_after_barrier(&mut self, follows_barrier: bool, work: impl IntoIterator<Item = Work>) {
        self.round.stages.push(Stage { follows_barrier, work: joined(work), ..Stage::default() });
    }

    /// The members of this rank's group, and which of them holds this rank.
    pub(super) fn group(&self, level: usize) -> (&[usize], usize) {
        let (group, member) = self.topology.levels[level].positions[self.me];
        (&self.topology.levels[level].groups[group].members, member)
    }

    /// The runs that this rank holds below a level, by their digits.
    pub(super) fn runs(&self, level: usize) -> Vec<usize> {
        (0..level).fold(vec![0], |runs, below| {
            let ((members, own), parts) = (self.group(below), self.shape.parts[below]);
            let owned = |run| (own..parts).step_by(members.len()).map(move |digit| run * parts + digit);
            runs.into_iter().flat_map(owned).collect()
        })
    }

    /// The rank that holds a run for a unit that is a member in `level`.
    pub(super) fn holder(&self, level: usize, mut unit: usize, mut run: usize) -> usize {
        for (below, parts) in self.topology.levels.iter().zip(&self.shape.parts).take(level).rev() {
            let members = &below.groups[unit].members;
            (unit, run) = (members[run % parts % members.len()], run / parts);
        }
        unit
    }

    /// The first slot and the elements of the part of a run that has this digit in `level`.
    pub(super) fn part(&self, level: usize, run: usize, digit: usize) -> (usize, Range<u64>) {
        let slots: usize = self.shape.parts[level + 1..].iter().product();
        let first = (run * self.shape.parts[level] + digit) * slots;
        (first, (self.offset)(first)..(self.offset)(first + slots))
    }

    pub(super) fn size(&self, is_wide: bool) -> u64 {
        if is_wide { self.sizes.wide } else { self.sizes.input }
    }

    /// Combines all ranks' `inputs`. Each slot's last owner writes it to `results`.
    pub(super) fn climb(&mut self, inputs: &Inputs<'_>, results: Places<'_>) {
        let are_wide = inputs.are_wide;
        let mut held = self.reduce_within_host(inputs);
        for level in 1..self.topology.levels.len() {
            let topology = self.topology;
            let parts = self.shape.parts[level];
            let (mut stage, mut work) = (Stage::default(), Vec::new());
            let (group, own) = topology.levels[level].positions[self.me];
            let group = &topology.levels[level].groups[group];
            let is_top = level + 1 == topology.levels.len();
            for (run, branches) in std::mem::take(&mut held) {
                let run_start = self.part(level, run, 0).1.start;
                for digit in 0..parts {
                    let (slot, elements) = self.part(level, run, digit);
                    let count = elements.end - elements.start;
                    let owner = digit % group.members.len();
                    let owns = |member| member == owner || is_top && self.shape.exchanges;
                    let narrowed = |branch: &Branch<Option<At>>| {
                        let skipped = (elements.start - run_start) * self.size(branch.is_wide);
                        Branch { at: branch.at.map(|at: At| at.plus(skipped)), ..branch.clone() }
                    };
                    let found = |branch: &Branch<Option<At>>| {
                        branch.at.unwrap_or_else(|| inputs.of(branch.ranks.start, slot))
                    };
                    let mut all: Vec<_> = branches.iter().map(narrowed).collect();
                    let others = || (0..group.members.len()).filter(|member| *member != own);
                    for member in others().filter(|member| owns(*member)) {
                        let peer = self.holder(level, group.members[member], run);
                        let message = |branch| Message {
                            peer,
                            at: found(branch),
                            len: count * self.size(branch.is_wide),
                        };
                        stage.sends.extend(all.iter().map(message));
                    }
                    if !owns(own) {
                        continue;
                    }
                    for unit in others().map(|member| group.members[member]) {
                        for ranks in topology.subtrees(level, unit) {
                            let is_wide = are_wide || ranks.len() > 1;
                            let peer = self.holder(level, unit, run);
                            let len = count * self.size(is_wide);
                            let at = self.allocate(len);
                            stage.receives.push(Message { peer, at, len });
                            all.push(Branch { ranks, is_wide, at: Some(at) });
                        }
                    }
                    all.sort_by_key(|branch| branch.ranks.start);
                    let mut rest = all.into_iter().peekable();
                    let mut combined = Vec::new();
                    for ranks in &group.subtrees {
                        if let Some(whole) = rest.next_if(|branch| branch.ranks == *ranks) {
                            combined.push(whole);
                            continue;
                        }
                        let branches =
                            std::iter::from_fn(|| rest.next_if(|branch| branch.ranks.end <= ranks.end))
                                .map(|branch| Branch {
                                    at: found(&branch),
                                    ranks: branch.ranks,
                                    is_wide: branch.is_wide,
                                })
                                .collect();
                        let to = if is_top { results(slot) } else { self.allocate(count * self.sizes.wide) };
                        work.push(Work::Reduce { branches, to, count, is_result: is_top });
                        combined.push(Branch { ranks: ranks.clone(), is_wide: true, at: Some(to) });
                    }
                    held.push((run * parts + digit, combined));
                }
            }
            self.round.stages.push(stage);
            self.work(work);
        }
    }

    /// The messages by which a level's owners give their results to the members that `want` them.
    fn descend(&self, level: usize, results: Places<'_>, wants: impl Fn(usize) -> bool) -> Stage {
        let ((members, own), mut stage) = (self.group(level), Stage::default());
        for run in self.runs(level) {
            for digit in 0..self.shape.parts[level] {
                let ((slot, elements), owner) = (self.part(level, run, digit), digit % members.len());
                let at = results(slot);
                let len = (elements.end - elements.start) * self.sizes.result;
                let message = |member| Message { peer: self.holder(level, members[member], run), at, len };
                if owner == own {
                    let takers = (0..members.len()).filter(|member| *member != own && wants(*member));
                    stage.sends.extend(takers.map(message));
                } else if wants(own) {
                    stage.receives.push(message(owner));
                }
            }
        }
        stage
    }

    /// Whether a member of this rank's group in a level holds `root`.
    fn holds(&self, level: usize, member: usize, root: usize) -> bool {
        let positions = &self.topology.levels[level].positions;
        positions[root] == (positions[self.me].0, member)
    }

    /// The levels above the hosts that results have yet to come down, from the bottom up.
    fn lower_levels(&self) -> Range<usize> {
        1..self.topology.levels.len() - usize::from(self.shape.exchanges)
    }

    /// Gives every host all results. What came from a `source` is not sent back towards it.
    pub(super) fn spread(&mut self, results: Places<'_>, source: Option<usize>) {
        for level in self.lower_levels().rev() {
            let wants = |member| source.is_none_or(|source| !self.holds(level, member, source));
            self.round.stages.push(self.descend(level, results, wants));
        }
    }

    /// Gives the root's host all results.
    pub(super) fn collect(&mut self, results: Places<'_>, root: usize) {
        for level in self.lower_levels().rev() {
            self.round.stages.push(self.descend(level, results, |member| self.holds(level, member, root)));
        }
    }

    /// The reverse of [`Self::collect`]: gives each slot's last owner the root's data.
    pub(super) fn deal(&mut self, data: Places<'_>, root: usize) {
        self.deal_within_host(data, root);
        for level in self.lower_levels() {
            let Stage { sends, receives, .. } =
                self.descend(level, data, |member| self.holds(level, member, root));
            self.round.stages.push(Stage { sends: receives, receives: sends, ..Stage::default() });
        }
    }
}
