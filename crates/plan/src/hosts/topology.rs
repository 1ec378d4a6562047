//! Where a job's ranks are, and the levels of groups that follow from that.

use std::collections::HashMap;
use std::hash::Hash;
use std::ops::Range;

/// The hosts of a job's ranks, which may be of any sizes and in any order.
#[derive(Debug)]
pub struct HostTopology {
    /// Each rank's. They are numbered by their lowest ranks.
    hosts: Vec<usize>,
    /// From the hosts up. The last has one group.
    pub(super) levels: Vec<Level>,
}

#[derive(Debug)]
pub(super) struct Level {
    pub(super) groups: Vec<Group>,
    /// Each rank's group, and which of its members holds the rank.
    pub(super) positions: Vec<(usize, usize)>,
    /// The most members that a group has.
    pub(super) width: usize,
}

#[derive(Debug)]
pub(super) struct Group {
    /// Groups of the level below, or ranks.
    pub(super) members: Vec<usize>,
    /// The largest subtrees that lie wholly within it, ascending.
    pub(super) subtrees: Vec<Range<usize>>,
}

impl HostTopology {
    /// The most hosts, or groups of them, that a rank exchanges with in one step.
    pub const WIDTH: usize = 32;

    /// Takes a name for the host of each rank. There are at least two hosts. Groups of hosts have at most `width` members, which
    /// is a power of two.
    pub fn new(names: impl IntoIterator<Item: Hash + Eq>, width: usize) -> Self {
        let mut numbers = HashMap::new();
        let mut residents = Vec::<Vec<usize>>::new();
        let mut hosts = Vec::new();
        for (rank, name) in names.into_iter().enumerate() {
            let host = *numbers.entry(name).or_insert(residents.len());
            residents.resize(residents.len().max(host + 1), Vec::new());
            residents[host].push(rank);
            hosts.push(host);
        }
        let mut units = residents.len();
        let mut topology = Self { hosts, levels: Vec::new() };
        topology.add_level(residents);
        while units > 1 {
            // The bits of a unit's number are spread evenly over the levels that they need.
            let bits = units.next_power_of_two().ilog2();
            let size = 1 << bits.div_ceil(bits.div_ceil(width.ilog2()));
            topology
                .add_level((0..units).step_by(size).map(|first| (first..units.min(first + size)).collect()));
            units = units.div_ceil(size);
        }
        topology
    }

    fn add_level(&mut self, members: impl IntoIterator<Item = Vec<usize>>) {
        let level = self.levels.len();
        let mut positions = vec![(0, 0); self.ranks()];
        let group = |(number, members): (usize, Vec<usize>)| {
            let mut subtrees = Vec::new();
            for (member, unit) in members.iter().enumerate() {
                subtrees.extend(self.subtrees(level, *unit).inspect(|ranks| {
                    positions[ranks.clone()].fill((number, member));
                }));
            }
            Group { members, subtrees: joined(subtrees, self.ranks()) }
        };
        let groups: Vec<_> = members.into_iter().enumerate().map(group).collect();
        let width = groups.iter().map(|group| group.members.len()).max().unwrap_or(1);
        self.levels.push(Level { groups, positions, width });
    }

    /// The subtrees of a unit that is a member in `level`.
    pub(super) fn subtrees(&self, level: usize, unit: usize) -> impl Iterator<Item = Range<usize>> {
        let group = level.checked_sub(1).map(|below| &self.levels[below].groups[unit]);
        let lone = group.is_none().then_some(unit..unit + 1);
        group.into_iter().flat_map(|group| group.subtrees.iter().cloned()).chain(lone)
    }

    /// Whether the top level joins just the two halves of the tree.
    pub(super) fn has_halves(&self) -> bool {
        let top = self.levels.len() - 1;
        self.levels[top].groups[0].members.iter().flat_map(|unit| self.subtrees(top, *unit)).take(3).count()
            == 2
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.hosts.len()
    }

    /// The number of a rank's host.
    pub fn host_of(&self, rank: usize) -> usize {
        self.hosts[rank]
    }

    /// The ranks on the host of `rank`, ascending.
    pub fn beside(&self, rank: usize) -> &[usize] {
        &self.levels[0].groups[self.hosts[rank]].members
    }

    /// A rank's place among those of its host.
    pub fn local_rank(&self, rank: usize) -> usize {
        self.levels[0].positions[rank].1
    }

    /// The number of hosts.
    pub fn hosts(&self) -> usize {
        self.levels[0].groups.len()
    }
}

/// Joins siblings in the fixed tree over so many `ranks`, as far up as they go.
fn joined(mut subtrees: Vec<Range<usize>>, ranks: usize) -> Vec<Range<usize>> {
    subtrees.sort_by_key(|subtree| subtree.start);
    let mut all: Vec<Range<usize>> = Vec::new();
    for mut right in subtrees {
        while let Some(left) = all.last()
            && left.start.is_multiple_of(2 * left.len())
            && right == (left.end..ranks.min(left.end + left.len()))
        {
            right.start = left.start;
            all.pop();
        }
        all.push(right);
    }
    all
}
