//! Collectives across hosts, as messages between pairs of ranks and work on what has come.
//!
//! A [`HostTopology`] sorts ranks into *levels* of groups: the ranks of each host, then groups of hosts, up to one group of
//! all. Data is cut into *slots*, and each level shares them out further among a group's members. A reduction *climbs*
//! the levels: members hand each slot to its owner, who combines what the fixed tree lets it. Results *spread* back down
//! the same way. An [`InterNodeSchedule`] is one rank's part in that, a round of bounded size at a time.

mod round;
mod scan;
mod schedule;
mod topology;

use std::ops::Range;

pub use schedule::{ChunkSizes, InterNodeSchedule};
pub use topology::HostTopology;

/// An offset in one of a rank's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum At {
    /// In its input.
    Input(u64),
    /// In its output.
    Output(u64),
    /// In the scratch memory of the round.
    Scratch(u64),
}

impl At {
    fn plus(self, bytes: u64) -> Self {
        match self {
            Self::Input(offset) => Self::Input(offset + bytes),
            Self::Output(offset) => Self::Output(offset + bytes),
            Self::Scratch(offset) => Self::Scratch(offset + bytes),
        }
    }
}

/// One end of a message. Those between two ranks match in order, and an empty one still travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    /// The rank at the other end.
    pub peer: usize,
    /// Where it is read or written.
    pub at: At,
    /// Its bytes.
    pub len: u64,
}

/// What some ranks, which make up a subtree of the fixed tree, have combined to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Branch<P = At> {
    /// Those ranks.
    pub ranks: Range<usize>,
    /// Whether it has the type that elements are combined in. Otherwise it is one rank's input, as it was.
    pub is_wide: bool,
    /// Its first element.
    pub at: P,
}

impl<P> Branch<P> {
    /// The same, with its first element at another place.
    pub fn placed<Q>(&self, at: Q) -> Branch<Q> {
        Branch { ranks: self.ranks.clone(), is_wide: self.is_wide, at }
    }

    /// Splits two or more branches, which make up a subtree, into those of its halves.
    pub fn halves(branches: &[Self]) -> (&[Self], &[Self]) {
        let ranks = branches[0].ranks.start..branches[branches.len() - 1].ranks.end;
        let middle = ranks.start + ranks.len().next_power_of_two() / 2;
        branches.split_at(branches.partition_point(|branch| branch.ranks.start < middle))
    }

    /// Their subtree for a stack machine: how often it joins its two topmost values after taking each branch.
    pub fn joins(branches: &[Self]) -> Vec<u8> {
        if branches.len() < 2 {
            return vec![0; branches.len()];
        }
        let mut joins = <[_; 2]>::from(Self::halves(branches)).map(Self::joins).concat();
        joins[branches.len() - 1] += 1;
        joins
    }
}

/// What a rank does by itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Work {
    /// A copy of so many bytes. It may be from a place to itself.
    Copy(At, At, u64),
    /// Combines branches into the subtree that they make up. Unless that is the result, a rank's own input as the only
    /// branch is multiplied by its scalar.
    Reduce {
        /// In rank order.
        branches: Vec<Branch>,
        /// Where the subtree goes.
        to: At,
        /// Its elements.
        count: u64,
        /// Whether it is the call's result, and so no longer wide.
        is_result: bool,
    },
}

/// Messages that all progress together, and the work that follows them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Stage {
    pub sends: Vec<Message>,
    pub receives: Vec<Message>,
    pub work: Vec<Work>,
}

/// A bounded part of a call. All ranks' rounds have as many stages.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Round {
    /// Each begins when the one before has ended.
    pub stages: Vec<Stage>,
    /// The bytes of scratch memory that it needs.
    pub scratch: u64,
}
