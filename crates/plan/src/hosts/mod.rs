//! Collectives across hosts, as messages between pairs of ranks and work on what has come.
//!
//! A [`HostTopology`] sorts ranks into *levels* of groups: the ranks of each host, then groups of hosts, up to one group of
//! all. Data is cut into *slots*, and each level shares them out further among a group's members. A reduction *climbs*
//! the levels: members hand each slot to its owner, who combines what the fixed tree lets it. Results *spread* back down
//! the same way. An [`InterNodeSchedule`] is one rank's part in that, a round of bounded size at a time.
//!
//! No message passes within a host. There a rank reads its peers' memory, and barriers among the host's ranks order that.

mod cache;
mod node;
mod pairwise;
mod round;
mod routed;
mod scan;
mod schedule;
mod topology;

use std::ops::Range;

pub use cache::RoundCache;
pub use schedule::{Arguments, ChunkSizes, InterNodeSchedule};
pub use topology::HostTopology;

/// One of a rank's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    /// The caller's input.
    Input,
    /// The caller's output.
    Output,
    /// The scratch memory of the round.
    Scratch,
}

/// A place in a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct At {
    /// The local rank whose buffer it is, unless that is this rank. A peer's is only read.
    pub peer: Option<u8>,
    /// Which of that rank's buffers.
    pub buffer: Buffer,
    /// The bytes before it there.
    pub offset: u64,
}

impl Buffer {
    fn at(self, offset: u64) -> At {
        At { peer: None, buffer: self, offset }
    }
}

impl At {
    fn plus(self, bytes: u64) -> Self {
        Self { offset: self.offset + bytes, ..self }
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

/// Messages and work that all go on at once.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Stage {
    /// Whether the host's ranks must all have finished their earlier steps first.
    pub follows_barrier: bool,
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
