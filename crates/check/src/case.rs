//! The calls that can be checked, and what each must give. None of this comes from the library's own plans.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use clap::ValueEnum;
use tutti::{DType, Op};

use crate::tile::PERIOD;
use crate::{Scope, Shape};

/// The calls that all ranks make together.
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
    #[value(aliases = ["reduce_scatter_v", "reducescatterv"])]
    ReduceScatterV,
    #[value(aliases = ["all_gather_v", "allgatherv"])]
    AllGatherV,
    #[value(aliases = ["all_to_all_v", "alltoallv"])]
    AllToAllV,
    #[value(aliases = ["all_to_all_counted"])]
    AllToAllCounted,
    #[value(aliases = ["gather_v", "gatherv"])]
    GatherV,
    #[value(aliases = ["scatter_v", "scatterv"])]
    ScatterV,
    Scan,
    #[value(aliases = ["exclusive_scan", "exscan"])]
    ExclusiveScan,
    #[value(aliases = ["send_receive", "sendrecv"])]
    SendReceive,
    Barrier,
    Put,
    Get,
}

impl Collective {
    /// Those that have shards of one length.
    pub fn even() -> &'static [Self] {
        &Self::value_variants()[..Self::ReduceScatterV as usize]
    }

    /// All but those that need a heap.
    pub fn two_sided() -> &'static [Self] {
        &Self::value_variants()[..Self::Put as usize]
    }

    /// Whether it needs a heap. Its data goes where that of a send and receive does.
    pub fn is_one_sided(self) -> bool {
        matches!(self, Self::Put | Self::Get)
    }

    /// Whether its shards follow a [`Pattern`].
    pub fn is_uneven(self) -> bool {
        matches!(
            self,
            Self::ReduceScatterV
                | Self::AllGatherV
                | Self::AllToAllV
                | Self::AllToAllCounted
                | Self::GatherV
                | Self::ScatterV
        )
    }

    /// Whether it can be in place.
    pub fn can_be_in_place(self) -> bool {
        !matches!(
            self,
            Self::AllToAll | Self::AllToAllV | Self::AllToAllCounted | Self::SendReceive | Self::Barrier
        ) && !self.is_one_sided()
    }

    /// Whether it takes an operator.
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter | Self::ReduceScatterV)
            || self.is_scan()
    }

    /// Whether each rank's result is of a prefix of the ranks.
    pub fn is_scan(self) -> bool {
        matches!(self, Self::Scan | Self::ExclusiveScan)
    }

    /// Whether it has this operator, if it reduces.
    pub fn takes(self, op: Op) -> bool {
        !self.is_scan() || op != Op::Average
    }

    /// Whether it takes a root. For a send, that is how many ranks to skip: 0 sends to the next.
    pub fn has_root(self) -> bool {
        matches!(
            self,
            Self::Reduce
                | Self::Broadcast
                | Self::Gather
                | Self::Scatter
                | Self::GatherV
                | Self::ScatterV
                | Self::SendReceive
        ) || self.is_one_sided()
    }

    /// The shards in the larger buffer.
    pub fn most_shards(self, ranks: usize) -> usize {
        let [input, output] = self.shards(ranks);
        input.max(output).max(1)
    }

    /// The shards in an input and in an output.
    pub fn shards(self, ranks: usize) -> [usize; 2] {
        match self {
            Self::AllReduce
            | Self::Reduce
            | Self::Scan
            | Self::ExclusiveScan
            | Self::Broadcast
            | Self::SendReceive
            | Self::Put
            | Self::Get => [1, 1],
            Self::ReduceScatter | Self::ReduceScatterV | Self::Scatter | Self::ScatterV => [ranks, 1],
            Self::AllGather | Self::AllGatherV | Self::Gather | Self::GatherV => [1, ranks],
            Self::AllToAll | Self::AllToAllV | Self::AllToAllCounted => [ranks, ranks],
            Self::Barrier => [0, 0],
        }
    }
}

/// The lengths of an uneven collective's shards, which average about the case's count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ValueEnum)]
pub enum Pattern {
    /// All the same
    Even,
    /// In proportion to (sender + receiver) mod ranks, with the rest where that is 0
    Skewed,
    /// At random, with empty ones; where the call allows, in reverse order with gaps
    Ragged,
}

impl Pattern {
    /// The elements that one rank has for another.
    fn len(self, count: usize, ranks: usize, from: usize, to: usize) -> usize {
        let (total, step) = (count * ranks, (from + to) % ranks);
        let chunk = 2 * total / (ranks * ranks);
        match self {
            Self::Even => count,
            Self::Skewed if step == 0 => total - chunk * ranks * (ranks - 1) / 2,
            Self::Skewed => step * chunk,
            Self::Ragged => match hash((count, from, to)) as usize {
                roll if roll % 4 == 0 => 0,
                roll => roll / 4 % (2 * count + 1),
            },
        }
    }
}

/// What a reduction does beyond its operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ValueEnum)]
pub enum Variant {
    /// Nothing
    Plain,
    /// A sum with a scalar for each rank
    Premultiplied,
    /// The same, with the scalar in a buffer
    PremultipliedBy,
    /// f16 or bf16 into f32
    ToF32,
    /// A sum of f32 by a user's operator
    Custom,
}

impl Variant {
    /// Whether it goes with a type and an operator.
    pub fn takes(self, dtype: DType, op: Op) -> bool {
        dtype.ops().contains(&op)
            && match self {
                Self::Plain => true,
                Self::Premultiplied | Self::PremultipliedBy => op == Op::Sum && dtype != DType::Bool,
                Self::ToF32 => matches!(dtype, DType::F16 | DType::BF16),
                Self::Custom => (dtype, op) == (DType::F32, Op::Sum),
            }
    }
}

/// A number that follows from a value alone.
pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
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
    /// A symmetric heap
    Heap,
}

impl Kind {
    /// Whether only CUDA has it.
    pub fn needs_gpu(self) -> bool {
        !matches!(self, Self::Plain | Self::Symmetric | Self::Mixed | Self::Heap)
    }
}

/// A call to check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "these are the call's arguments")]
pub struct Case {
    pub collective: Collective,
    pub dtype: DType,
    pub op: Op,
    pub variant: Variant,
    pub root: usize,
    pub pattern: Pattern,
    /// The elements in each shard.
    pub count: usize,
    pub in_place: bool,
    pub kind: Kind,
    /// Shifts each buffer by 0 to 7 elements, differently on each rank, as this number chooses.
    pub skew: Option<usize>,
    /// Whether the call is replayed from a graph.
    pub graph: bool,
    /// These two are for a heap alone.
    pub scope: Scope,
    pub shape: Shape,
}

impl Case {
    /// An all-reduce's sum, on aligned, plain and separate buffers.
    pub fn sum(dtype: DType, count: usize) -> Self {
        let collective = Collective::AllReduce;
        let op = Op::Sum;
        let kind = Kind::Plain;
        let (variant, pattern) = (Variant::Plain, Pattern::Even);
        Self {
            collective,
            dtype,
            op,
            variant,
            pattern,
            root: 0,
            count,
            in_place: false,
            kind,
            skew: None,
            graph: false,
            scope: Scope::Stream,
            shape: Shape::World,
        }
    }

    /// The size of a shard.
    pub fn shard_bytes(&self) -> usize {
        self.count * self.dtype.size()
    }

    /// The size of the larger buffer.
    pub fn bytes(&self, ranks: usize) -> usize {
        self.shard_bytes() * self.collective.most_shards(ranks)
    }

    /// The types of the input and the output.
    pub fn dtypes(&self) -> [DType; 2] {
        [self.dtype, if self.variant == Variant::ToF32 { DType::F32 } else { self.dtype }]
    }

    /// The elements of each shard of a rank's input, and of its output.
    pub fn shards(&self, rank: usize, ranks: usize) -> [Vec<Range<usize>>; 2] {
        use Collective::*;
        let len = |from, to| self.pattern.len(self.count, ranks, from, to);
        let (all, [inputs, outputs]) = (0..ranks, self.collective.shards(ranks));
        let lens: [Vec<_>; 2] = match self.collective {
            ReduceScatterV | ScatterV => [all.map(|to| len(0, to)).collect(), vec![len(0, rank)]],
            AllGatherV | GatherV => [vec![len(0, rank)], all.map(|from| len(0, from)).collect()],
            AllToAllV | AllToAllCounted => {
                [all.clone().map(|to| len(rank, to)).collect(), all.map(|from| len(from, rank)).collect()]
            }
            _ => [vec![self.count; inputs], vec![self.count; outputs]],
        };
        let is_scattered = self.pattern == Pattern::Ragged
            && matches!(self.collective, AllGatherV | AllToAllV | GatherV | ScatterV);
        lens.map(|lens| match lens.len() {
            2.. if is_scattered => {
                let spaced = tutti::packed(lens.iter().rev().flat_map(|len| [1 + rank % 3, *len]));
                spaced.into_iter().rev().step_by(2).collect()
            }
            _ => tutti::packed(lens),
        })
    }

    /// The ranks that a send and receive goes to and comes from.
    pub fn neighbours(&self, rank: usize, ranks: usize) -> [usize; 2] {
        [rank + self.root + 1, rank + ranks - self.root - 1].map(|peer| peer % ranks)
    }

    /// Every rank's scalar, or none.
    pub fn scalars(&self, ranks: usize) -> Vec<u8> {
        let is_scaled = matches!(self.variant, Variant::Premultiplied | Variant::PremultipliedBy);
        tutti_reference::random(self.dtype, Op::Product, hash(self), 0, if is_scaled { ranks } else { 0 })
    }

    /// A tile of data whose result depends on the order of reduction.
    pub fn random_tile(&self, seed: u64, rank: usize) -> Vec<u8> {
        tutti_reference::random(self.dtype, self.op, seed, rank, self.count.min(PERIOD))
    }

    /// The tile that a shard of a rank's output must repeat, given `tile(rank, shard)` of the inputs. There is none
    /// if that output must be left alone.
    pub fn expected(
        &self,
        rank: usize,
        ranks: usize,
        shard: usize,
        tile: impl Fn(usize, usize) -> Vec<u8>,
    ) -> Option<Vec<u8>> {
        use Collective::*;
        let leaves = match self.collective {
            Scan => rank + 1,
            ExclusiveScan => rank,
            _ => ranks,
        };
        let mut scalars = self.scalars(ranks);
        scalars.truncate(leaves * self.dtype.size());
        let reduced = |shard| {
            let inputs: Vec<_> = (0..leaves).map(|rank| tile(rank, shard)).collect();
            let inputs: Vec<_> = inputs.iter().map(Vec::as_slice).collect();
            tutti_reference::reduce_converting(self.dtype, self.op, &inputs, &scalars, self.dtypes()[1])
        };
        Some(match self.collective {
            Reduce | Gather | GatherV if rank != self.root => return None,
            ExclusiveScan if rank == 0 => return None,
            AllReduce | Reduce | Scan | ExclusiveScan => reduced(0),
            ReduceScatter | ReduceScatterV => reduced(rank),
            AllGather | AllGatherV | Gather | GatherV => tile(shard, 0),
            Broadcast => tile(self.root, 0),
            Scatter | ScatterV => tile(self.root, rank),
            AllToAll | AllToAllV | AllToAllCounted => tile(shard, rank),
            SendReceive | Put | Get => tile(self.neighbours(rank, ranks)[1], 0),
            Barrier => return None,
        })
    }
}

/// How a value is spelt on the command line.
pub fn spelling(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// As the flags of `tutti check` that select it.
impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            collective,
            dtype,
            op,
            variant,
            root,
            pattern,
            count,
            in_place,
            kind,
            skew,
            graph,
            scope,
            shape,
        } = *self;
        write!(
            f,
            "--collective {} -d {dtype} --count {count} --buffers {}",
            spelling(collective),
            spelling(kind)
        )?;
        if collective.reduces() {
            write!(f, " -o {op} --variant {}", spelling(variant))?;
        }
        if collective.is_uneven() {
            write!(f, " --pattern {}", spelling(pattern))?;
        }
        if collective.has_root() {
            write!(f, " --root {root}")?;
        }
        if kind == Kind::Heap {
            write!(f, " --scope {} --team {}", spelling(scope), spelling(shape))?;
        }
        write!(f, " --in-place {in_place} --misaligned {} --graph {graph}", skew.is_some())
    }
}
