//! Cases of the serving calls: their data, and what they must give.

mod arena;
mod experts;
pub mod matrix;
mod norm;

use anyhow::{Context as _, Result};
use clap::ValueEnum;
use tutti::raw::Queue;
use tutti::{Communicator, DType, Memory, Op};
use tutti_serving::raw::{Combine, Dispatch, Norm, Phase};
use tutti_serving::{AllReduceNorm, Experts};

pub use arena::Arena;
pub use experts::{Choices, ExpertsCase};
pub use norm::{Aliasing, NormCase};

use crate::memory::{Place, Span};
use crate::{Rig, hash};

/// The serving calls, as the commands name them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[expect(missing_docs, reason = "a comment here would be shown as help")]
pub enum ServingCall {
    AllReduceNorm,
    DispatchCombine,
}

/// One call, or a dispatch and its combine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ServingCase {
    /// What is called.
    pub call: Shape,
    /// The type of the rows.
    pub dtype: DType,
    /// Their elements.
    pub width: usize,
    /// Their number, on a rank that has all.
    pub tokens: usize,
    /// A token's data follows from its number plus this.
    pub seed: u64,
    /// Whether the buffers are shifted by a few elements.
    pub is_misaligned: bool,
    /// Whether it is replayed from a CUDA graph.
    pub graph: bool,
}

/// What only one kind of case has.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "each type has its own")]
pub enum Shape {
    Norm(NormCase),
    Experts(ExpertsCase),
}

/// What a case's ranks have set up together.
#[expect(missing_docs, reason = "each type has its own")]
pub enum Handle {
    Norm(AllReduceNorm),
    Experts(Experts),
}

/// The raw arguments of a case that has been loaded.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "each type has its own")]
#[expect(clippy::large_enum_variant, reason = "there is one at a time")]
pub enum Calls {
    Norm(Norm),
    Experts { dispatch: Dispatch, combine: Combine, is_split: bool },
}

/// Rows for any key, which cost only a copy. One in eight has awkward values, and one has zeros.
struct RowSource {
    pools: [Vec<u8>; 3],
    row_bytes: usize,
    size: usize,
}

impl RowSource {
    const STARTS: usize = 4099;

    fn new(case: &ServingCase, what: &str, rank: usize) -> Self {
        let (dtype, len) = (case.dtype, case.width + Self::STARTS);
        let pools = [
            tutti_reference::random(dtype, Op::Sum, hash(what), rank, len),
            tutti_reference::awkward(dtype, hash(what), rank, len),
            vec![0; len * dtype.size()],
        ];
        Self { pools, row_bytes: case.width * dtype.size(), size: dtype.size() }
    }

    fn row(&self, key: u64) -> &[u8] {
        &self.pools[(key % 8).saturating_sub(5) as usize][hash(key) as usize % Self::STARTS * self.size..]
            [..self.row_bytes]
    }
}

impl ServingCase {
    /// An aligned one, with no graph.
    pub fn new(call: Shape, dtype: DType, width: usize, tokens: usize) -> Self {
        Self { call, dtype, width, tokens, seed: 0, is_misaligned: false, graph: false }
    }

    /// The one with this number in a sample of all that ranks can do, with rows of this type.
    pub fn drawn(call: ServingCall, dtype: DType, number: u64, ranks: usize, on_gpu: bool) -> Self {
        let roll = |what: &str, sides: usize| hash((number, what)) as usize % sides;
        let call = match call {
            ServingCall::AllReduceNorm => Shape::Norm(NormCase::drawn(roll)),
            ServingCall::DispatchCombine => Shape::Experts(ExpertsCase::drawn(roll, ranks)),
        };
        // These widths need only one kernel for each type.
        let (width, tokens) = ([1, 7, 128, 517, 2048][roll("width", 5)], [0, 1, 2, 7, 33][roll("tokens", 5)]);
        let graph = on_gpu && roll("graph", 2) == 0;
        Self {
            seed: number >> 16,
            is_misaligned: roll("skew", 2) == 0,
            graph,
            ..Self::new(call, dtype, width, tokens)
        }
    }

    /// All ranks call this together.
    pub fn set_up(&self, comm: &Communicator, on_gpu: bool) -> tutti::Result<Handle> {
        let memory = if on_gpu { Memory::Gpu } else { Memory::Host };
        match &self.call {
            Shape::Norm(_) => AllReduceNorm::new(comm, self.width, self.dtype, memory).map(Handle::Norm),
            Shape::Experts(experts) => {
                Experts::new(comm, &experts.config(self, comm.size()), memory).map(Handle::Experts)
            }
        }
    }

    /// How much of an arena it takes, at most.
    pub fn room(&self, ranks: usize) -> usize {
        let rows = match &self.call {
            Shape::Norm(_) => 5 * self.tokens,
            Shape::Experts(experts) => 2 * (experts.config(self, ranks).max_rows + self.tokens),
        };
        (rows + 2) * (self.width * self.dtype.size() + self.width / 16 + 256) + (64 << 10)
    }

    /// Writes a rank's inputs, poisons its outputs, and notes what they must become. Cases that differ only in their seeds get the same places.
    pub fn load(&self, rank: usize, ranks: usize, place: &Place, span: Span) -> Result<(Calls, Arena)> {
        let mut arena = Arena::new(span, self.is_misaligned.then_some(rank + 1));
        let calls = match &self.call {
            Shape::Norm(norm) => Calls::Norm(norm.load(self, rank, ranks, &mut arena)),
            Shape::Experts(experts) => experts.load(self, rank, ranks, &mut arena),
        };
        arena.write(place).map(|()| (calls, arena))
    }

    /// Runs it on a rig that has one rank, and counts what is wrong on that.
    pub fn count_wrong(&self, rig: &mut Rig) -> Result<u64> {
        rig.meet()?;
        let handle = self.set_up(&rig.comms[0], rig.on_gpu())?;
        let (calls, arena) = self.load_in(rig)?;
        let call = || Ok(handle.call(&rig.comms[0], &calls, rig.places[0].queue())?);
        rig.make_with(self.graph, call)?;
        arena.count_wrong(&mut rig.places[0])
    }

    /// [`Self::load`] in the arena of a rig that has one rank. All ranks call this together.
    pub fn load_in(&self, rig: &mut Rig) -> Result<(Calls, Arena)> {
        let span = *rig.arenas(crate::Kind::Plain)?.first().context("the rig has no rank")?;
        let loaded = self.load(rig.ranks.start, rig.size, &rig.places[0], span)?;
        rig.meet().map(|()| loaded)
    }

    fn key(&self, token: usize) -> u64 {
        self.seed + token as u64
    }
}

impl Handle {
    /// Makes a case's calls. They must be of this kind, and their arena is read only after waiting for the queue.
    pub fn call(&self, comm: &Communicator, calls: &Calls, queue: Queue) -> tutti::Result<()> {
        // SAFETY: the buffers are spans, which outlive every call.
        unsafe {
            match (self, calls) {
                (Self::Norm(norm), Calls::Norm(call)) => norm.submit(comm, call, queue),
                (Self::Experts(experts), Calls::Experts { dispatch, combine, is_split }) => {
                    let phases = if *is_split { &[Phase::Send, Phase::Receive][..] } else { &[Phase::Both] };
                    phases.iter().try_for_each(|phase| experts.dispatch(comm, dispatch, *phase, queue))?;
                    phases.iter().try_for_each(|phase| experts.combine(comm, combine, *phase, queue))
                }
                _ => unreachable!("the calls are of another case"),
            }
        }
    }
}
