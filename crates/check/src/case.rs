//! The calls that can be checked, and what each must give. None of this comes from the library's own plans.

use std::fmt;

use clap::ValueEnum;
use tutti::raw::Call;
use tutti::{DType, Op};

use crate::memory::Buffers;
use crate::tile::PERIOD;

/// The collectives that move data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ValueEnum)]
#[expect(missing_docs, reason = "a comment here would be shown as help")]
pub enum Collective {
    #[value(aliases = ["all_reduce", "allreduce"])]
    AllReduce,
    Reduce,
    Broadcast,
    #[value(aliases = ["reduce_scatter", "reducescatter"])]
    ReduceScatter,
    #[value(aliases = ["all_gather", "allgather"])]
    AllGather,
    Gather,
    Scatter,
    #[value(aliases = ["all_to_all", "alltoall"])]
    AllToAll,
}

impl Collective {
    /// Whether it takes an operator.
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    /// Whether it takes a root.
    pub fn has_root(self) -> bool {
        matches!(self, Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter)
    }

    /// The pieces in the larger buffer.
    pub fn most_pieces(self, ranks: usize) -> usize {
        let [input, output] = self.pieces(ranks);
        input.max(output)
    }

    /// The pieces in an input and in an output.
    pub fn pieces(self, ranks: usize) -> [usize; 2] {
        match self {
            Self::AllReduce | Self::Reduce | Self::Broadcast => [1, 1],
            Self::ReduceScatter | Self::Scatter => [ranks, 1],
            Self::AllGather | Self::Gather => [1, ranks],
            Self::AllToAll => [ranks, ranks],
        }
    }
}

/// Where the buffers of a case come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ValueEnum)]
pub enum Kind {
    /// The system's or CUDA's allocator
    Plain,
    /// Tutti's symmetric allocator
    Symmetric,
    /// Plain on rank 1, and symmetric elsewhere
    Mixed,
    /// CUDA's virtual memory
    Virtual,
    /// A CUDA stream's pool
    Pool,
    /// CUDA's managed memory
    Managed,
    /// Pinned host memory
    Pinned,
}

impl Kind {
    /// Whether only CUDA has it.
    pub fn needs_gpu(self) -> bool {
        !matches!(self, Self::Plain | Self::Symmetric | Self::Mixed)
    }
}

/// A call to check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "these are the call's arguments")]
pub struct Case {
    pub collective: Collective,
    pub dtype: DType,
    pub op: Op,
    pub root: usize,
    /// The elements in each piece.
    pub count: usize,
    pub in_place: bool,
    pub kind: Kind,
    /// Shifts each buffer by 0 to 7 elements, differently on each rank, as this number chooses.
    pub skew: Option<usize>,
    /// Whether the call is replayed from a graph.
    pub graph: bool,
}

impl Case {
    /// An all-reduce's sum, on aligned, plain and separate buffers.
    pub fn sum(dtype: DType, count: usize) -> Self {
        let (collective, op, kind) = (Collective::AllReduce, Op::Sum, Kind::Plain);
        Self { collective, dtype, op, root: 0, count, in_place: false, kind, skew: None, graph: false }
    }

    /// The size of a piece.
    pub fn piece_bytes(&self) -> usize {
        self.count * self.dtype.size()
    }

    /// The size of the larger buffer.
    pub fn bytes(&self, ranks: usize) -> usize {
        self.piece_bytes() * self.collective.most_pieces(ranks)
    }

    /// A tile of data whose result depends on the order of reduction.
    pub fn random_tile(&self, seed: u64, rank: usize) -> Vec<u8> {
        tutti_reference::random(self.dtype, self.op, seed, rank, self.count.min(PERIOD))
    }

    /// The tile that a piece of a rank's output must repeat, given `tile(rank, piece)` of the inputs. There is none
    /// if that output must be left alone.
    pub fn expected(
        &self,
        rank: usize,
        ranks: usize,
        piece: usize,
        tile: impl Fn(usize, usize) -> Vec<u8>,
    ) -> Option<Vec<u8>> {
        use Collective::*;
        let reduced = |piece| {
            let inputs: Vec<_> = (0..ranks).map(|rank| tile(rank, piece)).collect();
            tutti_reference::reduce(
                self.dtype,
                self.op,
                &inputs.iter().map(Vec::as_slice).collect::<Vec<_>>(),
            )
        };
        Some(match self.collective {
            Reduce | Gather if rank != self.root => return None,
            AllReduce | Reduce => reduced(0),
            ReduceScatter => reduced(rank),
            AllGather | Gather => tile(piece, 0),
            Broadcast => tile(self.root, 0),
            Scatter => tile(self.root, rank),
            AllToAll => tile(piece, rank),
        })
    }

    /// The call itself.
    pub fn call(&self, buffers: Buffers) -> Call {
        let (Self { dtype, op, root, count, .. }, input, output) =
            (*self, buffers.input.address(), buffers.output.address());
        match self.collective {
            Collective::AllReduce => Call::all_reduce(input, output, count, dtype, op),
            Collective::Reduce => Call::reduce(input, output, count, dtype, op, root),
            Collective::Broadcast => Call::broadcast(input, output, count, dtype, root),
            Collective::ReduceScatter => Call::reduce_scatter(input, output, count, dtype, op),
            Collective::AllGather => Call::all_gather(input, output, count, dtype),
            Collective::Gather => Call::gather(input, output, count, dtype, root),
            Collective::Scatter => Call::scatter(input, output, count, dtype, root),
            Collective::AllToAll => Call::all_to_all(input, output, count, dtype),
        }
    }
}

/// How a value is spelt on the command line.
pub fn spelling(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// As the flags of `tutti check` that select it.
impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { collective, dtype, op, root, count, in_place, kind, skew, graph } = *self;
        write!(
            f,
            "--collective {} -d {dtype} --count {count} --buffers {}",
            spelling(collective),
            spelling(kind)
        )?;
        if collective.reduces() {
            write!(f, " -o {op}")?;
        }
        if collective.has_root() {
            write!(f, " --root {root}")?;
        }
        write!(f, " --in-place {in_place} --misaligned {} --graph {graph}", skew.is_some())
    }
}
