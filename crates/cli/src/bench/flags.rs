//! The benchmark's command line.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{ValueEnum, value_parser};
use tutti::{DType, Op};
use tutti_check::matrix::{Names, parse_names};
use tutti_check::{Collective, Kind, Pattern, Scope, Variant};

use crate::launch::parse_ranks;
use crate::placing::{Device, Layout};

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// The call to time
    #[arg(value_name = "COLLECTIVE", value_parser = collective_or_all())]
    pub(super) collectives: Names<Collective>,

    /// Where the buffers are [default: the GPU if it is usable, else the CPU]
    #[arg(long, help_heading = "Ranks")]
    pub(super) device: Option<Device>,
    /// How many ranks [default: 2, or the number of GPUs if that is more]
    #[arg(long, value_name = "N", value_parser = parse_ranks, help_heading = "Ranks")]
    pub(super) ranks: Option<usize>,
    /// The GPUs that the ranks take in turn, such as 0,1 [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',', help_heading = "Ranks")]
    pub(super) devices: Vec<usize>,
    /// Who makes the ranks' calls [default: threads; under a launcher, processes]
    #[arg(long, help_heading = "Ranks")]
    pub(super) layout: Option<Layout>,

    /// The first size, such as 8, 32K or 1MiB [default: 8]
    #[arg(short = 'b', long, alias = "minbytes", value_name = "SIZE", value_parser = parse_size)]
    #[arg(help_heading = "Calls")]
    pub(super) min_bytes: Option<usize>,
    /// The last size [default: 128M; less for more than 8 ranks]
    #[arg(short = 'e', long, alias = "maxbytes", value_name = "SIZE", value_parser = parse_size)]
    #[arg(help_heading = "Calls")]
    pub(super) max_bytes: Option<usize>,
    /// The factor from one size to the next
    #[arg(short, long, alias = "stepfactor", value_name = "N", default_value_t = 4)]
    #[arg(value_parser = value_parser!(u32).range(2..), help_heading = "Calls")]
    pub(super) factor: u32,
    /// A list of sizes instead of a range, such as 1K,32K,1M
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_size)]
    #[arg(conflicts_with_all = ["min_bytes", "max_bytes", "factor"], help_heading = "Calls")]
    pub(super) sizes: Vec<usize>,
    /// Element types: a name, a list or `all`
    #[arg(short = 'd', long = "datatype", value_name = "LIST", default_value = "f32")]
    #[arg(value_parser = |text: &str| parse_names(text, DType::ALL), help_heading = "Calls")]
    pub(super) dtypes: Names<DType>,
    /// Operators: a name, a list or `all`
    #[arg(short = 'o', long = "op", value_name = "LIST", default_value = "sum")]
    #[arg(value_parser = |text: &str| parse_names(text, Op::ALL), help_heading = "Calls")]
    pub(super) ops: Names<Op>,
    /// What a reduction does beyond its operator
    #[arg(long, default_value = "plain", help_heading = "Calls")]
    pub(super) variant: Variant,
    /// The lengths of an uneven collective's shards
    #[arg(long, default_value = "even", help_heading = "Calls")]
    pub(super) pattern: Pattern,
    /// The root, where there is one; for send-receive, the ranks to skip
    #[arg(short, long, value_name = "RANK", default_value_t = 0, help_heading = "Calls")]
    pub(super) root: usize,
    /// Use one buffer as both input and output
    #[arg(long, help_heading = "Calls")]
    pub(super) in_place: bool,
    /// Where the buffers come from
    #[arg(long, value_name = "KIND", default_value = "plain", help_heading = "Calls")]
    buffers: Kind,
    /// Who makes the calls. A kernel's calls, puts and gets are on a heap
    #[arg(long, default_value = "stream", help_heading = "Calls")]
    pub(super) scope: Scope,

    /// Calls in each timed batch; --ranks sets the ranks [default: about 10 ms of them]
    #[arg(short = 'n', long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    #[arg(help_heading = "Timing")]
    pub(super) iters: Option<u32>,
    /// Untimed calls before the batches
    #[arg(short, long, alias = "warmup_iters", value_name = "N", default_value_t = 1)]
    #[arg(help_heading = "Timing")]
    pub(super) warmup_iters: u32,
    /// Replay each batch from a CUDA graph
    #[arg(long, help_heading = "Timing")]
    pub(super) graph: bool,
    /// Before each call, run an empty kernel (GPU) or rewrite the input (CPU), as a real program would
    #[arg(long, help_heading = "Timing")]
    pub(super) busy: bool,
    /// Also time copying each rank's input to its output on the GPU
    #[arg(long, conflicts_with = "in_place", help_heading = "Timing")]
    pub(super) floor: bool,
    /// Also time this NCCL library on the same calls
    #[arg(long, value_name = "PATH/libnccl.so.2", value_parser = parse_file, help_heading = "Timing")]
    pub(super) against: Option<PathBuf>,

    /// How to print the results
    #[arg(long, default_value = "table")]
    pub(super) format: Format,
    /// Give the table every column, as CSV and JSON have
    #[arg(long)]
    pub(super) wide: bool,
    /// Also draw time and bandwidth against size
    #[arg(long, value_name = "FILE.svg", value_parser = parse_plot)]
    pub(super) plot: Option<PathBuf>,
    /// Faults for the last rank to have at the first size, to show that the benchmark would notice
    #[arg(long, value_name = "LIST", value_delimiter = ',', hide = true)]
    pub(super) inject: Vec<Fault>,
}

impl Flags {
    pub(super) fn buffers(&self, collective: Collective) -> Kind {
        let needs_heap = self.scope != Scope::Stream || collective.is_one_sided();
        if needs_heap && self.buffers == Kind::Plain { Kind::Heap } else { self.buffers }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Format {
    Table,
    Csv,
    Json,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Fault {
    /// 50 ms before one call
    Stall,
    /// One bit of one result
    Flip,
}

fn collective_or_all() -> impl TypedValueParser<Value = Names<Collective>> {
    let names = Collective::value_variants().iter().filter_map(Collective::to_possible_value);
    PossibleValuesParser::new(names.chain([PossibleValue::new("all")])).map(|name| {
        let all = Collective::value_variants().iter().copied().filter(|one| !one.is_one_sided());
        Collective::from_str(&name, false).map_or_else(|_| all.collect(), |one| vec![one])
    })
}

fn parse_plot(text: &str) -> Result<PathBuf> {
    let path = std::path::absolute(text)?;
    ensure!(
        path.extension().is_some_and(|end| end.eq_ignore_ascii_case("svg")),
        "a plot's name ends in .svg"
    );
    ensure!(path.parent().is_some_and(|folder| folder.is_dir()), "there is no such folder");
    Ok(path)
}

pub(crate) fn parse_size(text: &str) -> Result<usize> {
    // Beyond any memory, and far enough from overflow for every sum and product of sizes.
    const LARGEST: u64 = 1 << 48;
    let bytes = Some(tutti_plan::parse_bytes(text)?).filter(|&bytes| bytes <= LARGEST);
    bytes.and_then(|bytes| bytes.try_into().ok()).context("no memory is that large")
}

pub(crate) fn parse_file(text: &str) -> Result<PathBuf> {
    let path = std::fs::canonicalize(text).ok().filter(|path| path.is_file());
    path.context("no such file; `pip install nvidia-nccl-cu13` provides nvidia/nccl/lib/libnccl.so.2")
}
