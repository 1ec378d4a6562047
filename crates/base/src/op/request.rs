//! A call whose arguments have been checked, as the engines take it.

use std::any::Any;
use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use tutti_plan::p2p::Selector;
use tutti_plan::{Call, Collective, Fingerprint, Reducer, Span};

use super::{Direction, PerDirection};
use crate::{Error, Result};

/// A call whose arguments have been checked.
#[derive(Clone)]
pub struct Request {
    pub call: Call,
    /// The addresses of the buffers of its plan, or of its one transfer.
    pub input: Range<usize>,
    pub output: Range<usize>,
    pub extras: Option<Box<Extras>>,
    pub matching: Matching,
}

/// What a send or a receive may ask for beyond its peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Matching {
    pub tag: u32,
    /// If a receive takes a shorter message too, the bytes that the size of that is a multiple of. Otherwise 0.
    pub unit: u64,
    pub has_any_tag: bool,
    pub is_from_any: bool,
    pub is_synchronous: bool,
}

/// What only the rarer calls have.
#[derive(Clone, Default)]
pub struct Extras {
    /// Where each shard of an uneven input ends, in bytes.
    pub ends: Vec<u64>,
    pub operand: Option<Operand>,
    pub all_to_all: Option<AllToAllLayout>,
}

#[derive(Clone)]
pub enum Operand {
    Scalar(u64),
    ScalarAt(usize),
    Code(Arc<Code>),
}

/// A transfer to each rank and one from each, which go with a collective's plan.
#[derive(Clone)]
pub struct AllToAllLayout {
    /// The addresses of the input and the output.
    pub buffers: PerDirection<Range<usize>>,
    /// Each rank's shard of either. Without them, shards lie end to end, and the plan's buffers count their rows.
    pub shards: Option<PerDirection<Vec<Span>>>,
}

/// Counts that add up to more rows than their buffer has room for.
#[derive(Clone, Copy)]
pub struct Overflow {
    pub rows: u64,
    pub room: u64,
}

impl AllToAllLayout {
    /// Each rank's shard of the input, or of the output, given that one's list of `counts`.
    pub fn spans(
        &self,
        call: &Call,
        counts: &[u64],
        direction: Direction,
    ) -> Result<Cow<'_, [Span]>, Overflow> {
        if let Some(shards) = &self.shards {
            return Ok(Cow::Borrowed(&shards[direction]));
        }
        let row = call.count * call.element_bytes();
        let room = self.buffers[direction].len() as u64 / row;
        let mut counted = Vec::new();
        let mut rows = 0u64;
        for &count in counts {
            counted.push(Span { start: rows.wrapping_mul(row), len: count.wrapping_mul(row) });
            rows = rows.saturating_add(count);
        }
        if rows > room { Err(Overflow { rows, room }) } else { Ok(Cow::Owned(counted)) }
    }
}

impl Request {
    pub fn new(call: Call, input: Range<usize>, output: Range<usize>) -> Self {
        Self { call, input, output, extras: None, matching: Matching::default() }
    }

    #[inline]
    pub fn ends(&self) -> &[u64] {
        self.extras.as_ref().map_or(&[], |extras| &extras.ends)
    }

    #[inline]
    pub fn operand(&self) -> Option<&Operand> {
        self.extras.as_ref()?.operand.as_ref()
    }

    #[inline]
    pub fn all_to_all(&self) -> Option<&AllToAllLayout> {
        self.extras.as_ref()?.all_to_all.as_ref()
    }

    /// Its input and output, and those of its exchange.
    #[inline]
    pub fn buffers(&self) -> impl Iterator<Item = &Range<usize>> {
        [&self.input, &self.output].into_iter().chain(
            self.all_to_all()
                .into_iter()
                .flat_map(|all_to_all| [&all_to_all.buffers.send, &all_to_all.buffers.receive]),
        )
    }

    /// Its input, or its output.
    #[inline]
    pub fn buffer(&self, direction: Direction) -> &Range<usize> {
        if direction.is_send() { &self.input } else { &self.output }
    }

    /// Which a send or a receive is.
    #[inline]
    pub fn direction(&self) -> Direction {
        if self.call.collective == Collective::Send { Direction::Send } else { Direction::Receive }
    }

    /// The messages that a receive takes.
    #[inline]
    pub fn selector(&self) -> Selector {
        let Matching { tag, has_any_tag, is_from_any, .. } = self.matching;
        Selector { source: (!is_from_any).then_some(self.call.root), tag: (!has_any_tag).then_some(tag) }
    }

    /// The refusal of a transfer from a rank to itself that would wait for ever.
    pub fn refuse_unmatched(&self, rank: usize) -> Error {
        Error::refusal(self.call, rank, "nothing matches this; put both ends in one group")
    }
}

/// An operator, untyped.
pub struct Code {
    pub name: String,
    pub reducer: Reducer,
    pub fingerprint: Fingerprint,
    pub alignment: usize,
    /// What each engine has made of it. Only that engine knows the type.
    pub on_host: Option<Box<dyn Any + Send + Sync>>,
    pub on_gpu: Option<Box<dyn Any + Send + Sync>>,
}

impl std::fmt::Debug for Code {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "operator {} `{}`", self.fingerprint, self.name)
    }
}

#[inline]
pub fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}
