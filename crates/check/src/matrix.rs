//! The correctness matrix that `tutti check` and the test suite both run.

use std::fmt::Display;
use std::hash::Hash;
use std::str::FromStr;

use anyhow::Result;
use clap::ValueEnum;
use tutti::{Config, DType, Op, Protocol};

use crate::hip::is_amd;
use crate::serving::ServingCall;
use crate::tile::PERIOD;
use crate::{Case, Collective, Kind, Pattern, Rig, Scope, Shape, Variant, hash, heap, spelling};
use clap::builder::PossibleValue;
use std::sync::LazyLock;

/// A rank's memory for each kind of buffer, unless a case needs more.
const ARENA: usize = 17 << 20;
/// Elements in the larger buffer, on both sides of the selection table's limits.
const TOTALS: [usize; 9] = [0, 1, 7, 129, 1024, 4099, 53_327, 262_144, 400_009];
/// The cases drawn for each collective and protocol.
pub(crate) const SAMPLES: usize = 6;
/// Each pair needs a kernel of its own, so a sample keeps to these unless the filters leave none.
const USUAL_IN_KERNELS: [(DType, Op); 6] = [
    (DType::F32, Op::Sum),
    (DType::BF16, Op::Sum),
    (DType::F16, Op::Max),
    (DType::F64, Op::Product),
    (DType::I8, Op::Min),
    (DType::U64, Op::Or),
];
/// The skewed all-to-all-v is always checked with these types and totals.
const SKEWED: ([DType; 3], [usize; 3]) = ([DType::I32, DType::F64, DType::F16], [1_048_576, 53_327, 1024]);

/// A protocol, or the library's own choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ValueEnum)]
#[expect(missing_docs, reason = "a comment here would be shown as help")]
pub enum Choice {
    Auto,
    Inline,
    Staged,
    Direct,
}

/// A call that can be checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "each type has its own")]
pub enum Checked {
    Collective(Collective),
    Serving(ServingCall),
}

impl ValueEnum for Checked {
    fn value_variants<'a>() -> &'a [Self] {
        static ALL: LazyLock<Vec<Checked>> = LazyLock::new(|| {
            let collectives = Collective::value_variants().iter().copied().map(Checked::Collective);
            collectives.chain(ServingCall::value_variants().iter().copied().map(Checked::Serving)).collect()
        });
        &ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        match self {
            Self::Collective(collective) => collective.to_possible_value(),
            Self::Serving(call) => call.to_possible_value(),
        }
    }
}

/// A list that is one flag's value. Spelt `Vec`, it would make clap parse the items one by one.
pub type Names<T> = Vec<T>;

/// Reads a name, a list of them, or `all`.
pub fn parse_names<T: Copy + FromStr<Err: Display>>(text: &str, all: &[T]) -> Result<Names<T>, String> {
    if text.eq_ignore_ascii_case("all") {
        return Ok(all.to_vec());
    }
    text.split(',').map(|name| name.parse().map_err(|error| format!("{error}, or just `all`"))).collect()
}

/// The values of each axis. An empty list stands for all of them.
#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Filters")]
pub struct Matrix {
    /// Check every combination, not a sample of them
    #[arg(long)]
    pub full: bool,
    /// Only these collectives
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub collective: Vec<Checked>,
    /// Only these element types
    #[arg(short = 'd', long = "datatype", value_name = "LIST", default_value = "all")]
    #[arg(value_parser = |text: &str| parse_names(text, DType::ALL))]
    pub dtypes: Names<DType>,
    /// Only these operators
    #[arg(short = 'o', long = "op", value_name = "LIST", default_value = "all")]
    #[arg(value_parser = |text: &str| parse_names(text, Op::ALL))]
    pub ops: Names<Op>,
    /// Only these variants of a reduction
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub variant: Vec<Variant>,
    /// Only these patterns of uneven shards
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub pattern: Vec<Pattern>,
    /// Only these roots
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub root: Vec<usize>,
    /// These numbers of elements in each shard [default: from none to 400,009 in the larger buffer]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = clap::value_parser!(u64).range(..=1 << 36))]
    pub count: Vec<u64>,
    /// Only these kinds of memory
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub buffers: Vec<Kind>,
    /// Only calls on a heap, by these callers
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub scope: Vec<Scope>,
    /// Only calls on a heap, by these teams
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub team: Vec<Shape>,
    /// Only these protocols
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub protocol: Vec<Choice>,
    /// Only calls that are in place, or that are not
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    pub in_place: Option<bool>,
    /// Only buffers that are shifted by a few elements, or that are not
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    pub misaligned: Option<bool>,
    /// Only calls that are replayed from a CUDA graph, or that are not
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    pub graph: Option<bool>,
}

pub(crate) fn or_all<T: Clone>(chosen: &[T], all: &[T]) -> Vec<T> {
    if chosen.is_empty() { all } else { chosen }.to_vec()
}

/// Takes one digit of a case's number, which is written with an axis for each digit.
fn take<T: Copy>(number: &mut u64, axis: &[T]) -> T {
    let digit = *number % axis.len() as u64;
    *number /= axis.len() as u64;
    axis[digit as usize]
}

impl Matrix {
    /// The cases of one collective, on a heap if they have a `scope`. A sample is the same for the same `seed`.
    fn cases_of(
        &self,
        collective: Collective,
        scope: Option<Scope>,
        ranks: usize,
        on_gpu: bool,
        seed: u64,
    ) -> Vec<Case> {
        let shards = collective.most_shards(ranks);
        let allowed = |chosen: Option<bool>, can: bool| {
            [false, true]
                .into_iter()
                .filter(|value| chosen.is_none_or(|chosen| chosen == *value) && (can || !value))
                .collect::<Vec<_>>()
        };
        let ops = if collective.reduces() { or_all(&self.ops, Op::ALL) } else { vec![Op::Sum] };
        let pairs = or_all(&self.dtypes, DType::ALL)
            .into_iter()
            .flat_map(|dtype| ops.iter().map(move |op| (dtype, *op)));
        // Half of a sample is spread evenly over the variants, however few types each takes.
        let variants = if collective.reduces() {
            or_all(&self.variant, Variant::value_variants())
        } else {
            vec![Variant::Plain]
        };
        let of_variant = |variant: Variant| {
            let is_taken = |&(dtype, op): &(DType, Op)| {
                let case = Case { collective, op, variant, ..Case::sum(dtype, 0) };
                variant.takes(dtype, op)
                    && collective.takes(op)
                    && scope.is_none_or(|scope| scope.takes(&case))
            };
            let mut pairs: Vec<_> = pairs.clone().filter(is_taken).collect();
            let is_sampled =
                !self.full && collective.reduces() && scope.is_some_and(|scope| scope != Scope::Stream);
            if is_sampled && pairs.iter().any(|pair| USUAL_IN_KERNELS.contains(pair)) {
                pairs.retain(|pair| USUAL_IN_KERNELS.contains(pair));
            }
            pairs.into_iter().map(|(dtype, op)| (dtype, op, variant)).collect()
        };
        let mut by_variant: Vec<Vec<_>> = variants.into_iter().map(of_variant).collect();
        by_variant.retain(|kinds| !kinds.is_empty());
        let pairs = by_variant.concat();
        let patterns = if collective.is_uneven() {
            or_all(&self.pattern, Pattern::value_variants())
        } else {
            vec![Pattern::Even]
        };
        let mut roots: Vec<_> = (0..if collective.has_root() { ranks } else { 1 }).collect();
        roots.retain(|root| !collective.has_root() || self.root.is_empty() || self.root.contains(root));
        let mut counts = or_all(&self.count, &TOTALS.map(|total| total.div_ceil(shards) as u64));
        counts.dedup();
        counts.truncate(if collective == Collective::Barrier { 1 } else { usize::MAX });
        let mut kinds = or_all(&self.buffers, Kind::value_variants());
        kinds.retain(|kind| (on_gpu || !kind.needs_gpu()) && scope.is_some() == (*kind == Kind::Heap));
        // HIP's virtual memory is young, and Tutti does without it.
        kinds.retain(|kind| *kind != Kind::Virtual || !is_amd());
        let shapes = match scope {
            Some(_) => or_all(&self.team, Shape::value_variants()),
            None if self.scope.is_empty() && self.team.is_empty() && !collective.is_one_sided() => {
                vec![Shape::World]
            }
            None => Vec::new(),
        };
        // On a stream, a heap's calls differ from the others only in their team and their memory.
        let samples = if scope.is_some() { 2 } else { SAMPLES };
        let in_place = allowed(self.in_place, collective.can_be_in_place());
        let skewed = allowed(self.misaligned, true);
        let graph = allowed(self.graph, on_gpu && scope.is_none());

        let lens = [
            pairs.len(),
            patterns.len(),
            roots.len(),
            counts.len(),
            kinds.len(),
            in_place.len(),
            skewed.len(),
            graph.len(),
            shapes.len(),
        ];
        let all = lens.into_iter().product::<usize>() as u64;
        let case = |mut number, pairs: &[_]| {
            let number = &mut number;
            let (count, (dtype, op, variant)) = (take(number, &counts) as usize, take(number, pairs));
            Case {
                collective,
                count,
                dtype,
                op,
                variant,
                pattern: take(number, &patterns),
                root: take(number, &roots),
                kind: take(number, &kinds),
                in_place: take(number, &in_place),
                skew: take(number, &skewed).then_some(count % 8),
                graph: take(number, &graph),
                shape: take(number, &shapes),
                scope: scope.unwrap_or(Scope::Stream),
            }
        };
        let is_possible = |case: &Case| !case.in_place || case.variant != Variant::ToF32;
        if self.full || all <= samples as u64 {
            return (0..all).map(|number| case(number, &pairs)).filter(is_possible).collect();
        }
        let draw = |sample: usize| {
            let roll = hash((seed, collective, ranks, sample));
            case(
                roll >> 8,
                if sample.is_multiple_of(2) {
                    &pairs
                } else {
                    &by_variant[roll as usize % 256 % by_variant.len()]
                },
            )
        };
        (0..4 * SAMPLES).map(draw).filter(is_possible).take(samples).collect()
    }

    /// Those of the fixed skewed cases that pass the filters.
    fn skewed_cases(&self, ranks: usize, on_gpu: bool) -> Vec<Case> {
        fn only<T: Copy + PartialEq>(chosen: &[T], values: &[T]) -> Option<Vec<T>> {
            Some(
                values
                    .iter()
                    .copied()
                    .filter(|value| chosen.is_empty() || chosen.contains(value))
                    .collect::<Vec<_>>(),
            )
            .filter(|left| !left.is_empty())
        }
        let narrowed = || {
            only(&self.collective, &[Checked::Collective(Collective::AllToAllV)])?;
            Some(Self {
                full: true,
                dtypes: only(&self.dtypes, &SKEWED.0)?,
                pattern: only(&self.pattern, &[Pattern::Skewed])?,
                count: self
                    .count
                    .is_empty()
                    .then(|| SKEWED.1.map(|total| (total / ranks) as u64).to_vec())?,
                buffers: if self.full { self.buffers.clone() } else { only(&self.buffers, &[Kind::Plain])? },
                misaligned: self.misaligned.or((!self.full).then_some(false)),
                graph: self.graph.or((!self.full).then_some(false)),
                ..self.clone()
            })
        };
        narrowed().map_or(Vec::new(), |matrix| matrix.cases_of(Collective::AllToAllV, None, ranks, on_gpu, 0))
    }

    /// The cases for a job, by protocol. Jobs with different `seed`s get different samples. `callers` are those who can
    /// use a heap in this job: none if one thread calls for all ranks.
    pub fn cases(
        &self,
        ranks: usize,
        on_gpu: bool,
        callers: &[Scope],
        seed: impl Hash + Copy,
    ) -> Vec<(Choice, Vec<Case>)> {
        let mut scopes = or_all(&self.scope, Scope::value_variants());
        scopes.retain(|scope| callers.contains(scope) && (on_gpu || *scope == Scope::Stream));
        let of_protocol = |choice| {
            let collectives = or_all(&self.collective, Checked::value_variants()).into_iter();
            let collectives = &Vec::from_iter(collectives.filter_map(|call| {
                if let Checked::Collective(collective) = call { Some(collective) } else { None }
            }));
            let drawn = [None].into_iter().chain(scopes.iter().copied().map(Some)).flat_map(|scope| {
                let seed = hash((seed, choice, scope));
                collectives
                    .iter()
                    .flat_map(move |collective| self.cases_of(*collective, scope, ranks, on_gpu, seed))
            });
            let fixed = if choice == Choice::Auto || self.full {
                self.skewed_cases(ranks, on_gpu)
            } else {
                Vec::new()
            };
            (choice, drawn.chain(fixed).collect())
        };
        let usual = Choice::value_variants()
            .iter()
            .copied()
            .filter(|choice| *choice != Choice::Direct || !on_gpu || !is_amd());
        or_all(&self.protocol, &Vec::from_iter(usual)).into_iter().map(of_protocol).collect()
    }
}

/// The arena that a rig needs for these cases.
pub fn arena_for(cases: &[(Choice, Vec<Case>)], ranks: usize) -> usize {
    cases.iter().flat_map(|(_, cases)| cases).map(|case| Rig::room_for(case, ranks)).fold(ARENA, usize::max)
}

/// Runs the cases, and tells `done` the flags that select each and how it went. It goes on after a wrong result,
/// and ends with the flags in its error if a call fails.
pub fn run(rig: &mut Rig, cases: &[(Choice, Vec<Case>)], mut done: impl FnMut(&str, u64)) -> Result<()> {
    for (choice, cases) in cases.iter().filter(|(_, cases)| !cases.is_empty()) {
        rig.connect(&match choice {
            Choice::Auto => Config::new(),
            Choice::Inline => Config::new().protocol(Protocol::Inline),
            Choice::Staged => Config::new().protocol(Protocol::Staged),
            Choice::Direct => Config::new().protocol(Protocol::Direct),
        })?;
        let (team, (on_heap, others)): (_, (Vec<_>, Vec<_>)) =
            (rig.team, cases.iter().partition(|case| case.kind == Kind::Heap));
        let mut report = |case: &Case, wrong: Result<u64>| {
            let flags = format!("--protocol {} {case}", spelling(*choice));
            wrong
                .and_then(|wrong| team.sum(wrong))
                .map(|wrong| done(&flags, wrong))
                .map_err(|error| error.context(flags))
        };
        for case in others {
            let wrong = rig.load_with(case, |rank, shard| tile(&case, rank, shard)).and_then(|trial| {
                rig.make(&trial)?;
                rig.count_wrong(&trial, true)
            });
            report(&case, wrong)?;
        }
        if !on_heap.is_empty() {
            heap::run(rig, &on_heap, tile, report)?;
        }
    }
    Ok(())
}

/// The data follows from the case alone, so that its flags reproduce it.
fn tile(case: &Case, rank: usize, shard: usize) -> Vec<u8> {
    let seed = hash((case, shard));
    let len = case.count.min(PERIOD);
    let random = tutti_reference::random(case.dtype, case.op, seed, rank, len - len / 4);
    [random, tutti_reference::awkward(case.dtype, seed, rank, len / 4)].concat()
}
