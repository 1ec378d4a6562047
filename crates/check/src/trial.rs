//! One call's data, laid out in the buffers of a thread's ranks.

use std::ops::Range;

use anyhow::{Result, ensure};
use tutti::raw::Call;
use tutti::{DType, Op};

use crate::memory::{Buffers, Place, Span};
use crate::tile::{self, GUARD};

/// Where the buffers of a case come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The system's or CUDA's allocator.
    Plain,
    /// Tutti's symmetric allocator.
    Symmetric,
    /// Plain on rank 1, and symmetric elsewhere.
    Mixed,
}

/// An all-reduce to check.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "these are the call's arguments")]
pub struct Case {
    pub dtype: DType,
    pub op: Op,
    pub count: usize,
    pub in_place: bool,
    pub kind: Kind,
    /// Shifts each buffer by 0 to 7 elements, differently on each rank, as this number chooses.
    pub skew: Option<usize>,
    /// Whether the call is replayed from a graph.
    pub graph: bool,
}

impl Case {
    /// A sum, on aligned, plain and separate buffers.
    pub fn sum(dtype: DType, count: usize) -> Self {
        Self { dtype, op: Op::Sum, count, in_place: false, kind: Kind::Plain, skew: None, graph: false }
    }

    /// The size of a buffer.
    pub fn bytes(&self) -> usize {
        self.count * self.dtype.size()
    }
}

/// A case whose inputs are written, and whose outputs are poisoned.
pub struct Trial {
    /// What it is.
    pub case: Case,
    /// The tile that every output must come to repeat.
    pub expected: Vec<u8>,
    /// One for each of the thread's ranks.
    pub(crate) parts: Vec<Part>,
}

/// One rank's buffers, each with the guards that it has room for.
pub(crate) struct Part {
    pub(crate) rank: usize,
    pub(crate) tile: Vec<u8>,
    pub(crate) buffers: Buffers,
    pub(crate) guards: Vec<Span>,
}

impl Trial {
    /// The buffers of the thread's rank number `index`.
    pub fn buffers(&self, index: usize) -> Buffers {
        self.parts[index].buffers
    }

    /// That rank's call on some of the elements. Calls that cover them all give the same result as one.
    pub fn call(&self, index: usize, elements: Range<usize>) -> Call {
        let (Case { dtype, op, .. }, Buffers { input, output }) = (self.case, self.buffers(index));
        let piece =
            |span: Span| span.part(elements.start * dtype.size(), elements.len() * dtype.size()).address();
        Call::all_reduce(piece(input), piece(output), elements.len(), dtype, op)
    }
}

impl Part {
    pub(crate) fn write(&self, place: &Place, expected: &[u8]) -> Result<()> {
        self.guards.iter().try_for_each(|guard| place.write(&GUARD, *guard))?;
        tile::repeat(place, &tile::poison(expected), self.buffers.output)?;
        tile::repeat(place, &self.tile, self.buffers.input)
    }

    pub(crate) fn verify(&self, place: &mut Place, case: &Case, output: &[u8]) -> Result<()> {
        let guards = self.guards.iter().map(|guard| ("guard bytes", *guard, DType::U8, &GUARD[..]));
        let input =
            (!case.in_place).then_some(("input bytes", self.buffers.input, DType::U8, &self.tile[..]));
        for (what, span, dtype, tile) in
            guards.chain(input).chain([("elements", self.buffers.output, case.dtype, output)])
        {
            let wrong = tile::count_different(place, span, dtype, tile)?;
            ensure!(wrong == 0, "rank {} has {wrong} wrong {what} after {case:?}", self.rank);
        }
        Ok(())
    }
}
