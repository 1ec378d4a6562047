//! `tutti bench all-reduce-norm` and `tutti bench dispatch-combine`.

use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use clap::value_parser;
use serde_json::Value;
use tutti::raw::Call;
use tutti::{Communicator, DType, Op};
use tutti_check::serving::{Calls, ExpertsCase, Handle, NormCase, ServingCase, Shape};
use tutti_check::{Kind, Rig, Team, spelling};
use tutti_serving::Scaling;
use tutti_serving::raw::Phase;

use super::fields::{Fields, Header, fields, micros, rounded};
use super::flags::Format;
use super::measure::{BATCH_SECONDS, MOST_GPU_CALLS, median_of_batches};
use super::printer::{Printer, print_json};
use super::{is_read, machine};
use crate::launch::{self, parse_ranks};
use crate::placing::{self, Device, Layout};
use crate::process::{exit_now, explain, say};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// The fused all-reduce, residual and RMSNorm, beside a plain all-reduce
    #[command(alias = "all_reduce_norm")]
    AllReduceNorm {
        /// The elements of a row
        #[arg(long, value_name = "N", default_value_t = 4096)]
        width: usize,
        #[command(flatten)]
        flags: ServingFlags,
    },
    /// A dispatch of tokens to their experts, and its combine
    #[command(alias = "dispatch_combine")]
    DispatchCombine {
        /// The elements of a row
        #[arg(long, value_name = "N", default_value_t = 7168)]
        width: usize,
        /// The experts of all ranks [default: 256, or the next multiple of the ranks]
        #[arg(long, value_name = "N")]
        experts: Option<usize>,
        /// How many a token chooses
        #[arg(long, value_name = "N", default_value_t = 8)]
        top_k: usize,
        #[command(flatten)]
        flags: ServingFlags,
    },
}

#[derive(clap::Args)]
pub(super) struct ServingFlags {
    /// Each rank's tokens, such as 1,16,256
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "1,4,16,64,256", value_parser = value_parser!(u32).range(..=1 << 16))]
    tokens: Vec<u32>,
    /// The type of the rows: f16, bf16 or f32
    #[arg(short = 'd', long = "datatype", value_name = "TYPE", default_value = "bf16")]
    dtype: DType,
    /// Also make e4m3, with a scale for each 128 values
    #[arg(long)]
    quantize: bool,
    /// Where the buffers are [default: the GPU if it is usable, else the CPU]
    #[arg(long)]
    device: Option<Device>,
    /// How many ranks [default: 2, or the number of GPUs if that is more]
    #[arg(long, value_name = "N", value_parser = parse_ranks)]
    ranks: Option<usize>,
    /// The GPUs that the ranks take in turn, such as 0,1 [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    devices: Vec<usize>,
    /// Who makes the ranks' calls: threads or processes [default: threads; under a launcher, processes]
    #[arg(long, hide_possible_values = true)]
    layout: Option<Layout>,
    /// Replay each batch from a CUDA graph
    #[arg(long)]
    graph: bool,
    /// How to print the results
    #[arg(long, default_value = "table")]
    format: Format,
}

impl Command {
    fn flags(&self) -> &ServingFlags {
        let (Self::AllReduceNorm { flags, .. } | Self::DispatchCombine { flags, .. }) = self;
        flags
    }

    fn case(&self, tokens: usize, ranks: usize) -> ServingCase {
        let &ServingFlags { dtype, quantize, .. } = self.flags();
        let (shape, width) = match *self {
            Self::AllReduceNorm { width, .. } => (
                Shape::Norm(NormCase { scaling: quantize.then_some(Scaling::Group), ..NormCase::USUAL }),
                width,
            ),
            Self::DispatchCombine { width, experts, top_k, .. } => {
                let usual = ExpertsCase::usual(experts.unwrap_or(256usize.next_multiple_of(ranks)), top_k);
                (Shape::Experts(ExpertsCase { quantizes: quantize, ..usual }), width)
            }
        };
        ServingCase::new(shape, dtype, width, tokens)
    }

    pub(super) fn run(&self) -> Result<u8> {
        let flags = self.flags();
        ensure!(
            flags.layout != Some(Layout::Group),
            "the serving calls need a thread for each rank; drop --layout group"
        );
        let launched = tutti::launched()?.filter(|job| job.size > 1);
        let layout =
            if launched.is_some() { Layout::Processes } else { flags.layout.unwrap_or(Layout::Threads) };
        let mut notes = Vec::new();
        let names = placing::usable_gpus(
            flags.device,
            &flags.devices,
            &[("--graph", flags.graph)],
            layout == Layout::Threads,
            &mut notes,
        )?;
        let gpus = placing::chosen(&flags.devices, names.len());
        let ranks = flags.ranks.unwrap_or(gpus.len().max(2));
        let hardware = if gpus.is_empty() { machine::cpu() } else { machine::gpus(&names, &gpus) };
        let sweep = |comm: &Communicator| {
            Ok(self.sweep(comm, &gpus, (layout, &hardware), &notes).unwrap_or_else(|error| {
                // The other ranks may be waiting for this one.
                say(format_args!("rank {}: {}", comm.rank(), explain(&error)));
                exit_now(1)
            }))
        };
        match (launched, layout) {
            (Some(_), _) => Ok(sweep(&Communicator::from_env()?)?),
            (None, Layout::Processes) if ranks > 1 => launch::rerun(ranks),
            _ => Ok(tutti::spawn(ranks, sweep)?[0]),
        }
    }

    /// Does one rank's part, and returns the exit status.
    fn sweep(
        &self,
        comm: &Communicator,
        gpus: &[usize],
        (layout, hardware): (Layout, &str),
        notes: &[String],
    ) -> Result<u8> {
        let (flags, ranks) = (self.flags(), comm.size());
        // This refuses a shape that is not possible, before any data is made for it.
        self.case(1, ranks).set_up(comm, false)?;
        let cases = Vec::from_iter(
            flags.tokens.iter().map(|tokens| with_least_room(self.case(*tokens as usize, ranks), ranks)),
        );
        let room = cases.iter().map(|case| case.room(ranks)).max().unwrap_or(0);
        // The buffers have copies for checking.
        let needed = room.saturating_mul(4 * ranks);
        ensure!(
            machine::available_memory().is_none_or(|bytes| needed <= bytes),
            "it needs {} MiB of memory; use fewer tokens or ranks",
            needed >> 20
        );
        let mut rig = Rig::new(Team(Some(comm)), ranks, gpus, room)?;

        let name =
            if matches!(self, Self::AllReduceNorm { .. }) { "all_reduce_norm" } else { "dispatch_combine" };
        let (shares_gpu, mode) = (rig.comms[0].shares_gpu(), if flags.graph { ", from a graph" } else { "" });
        let mut prose = vec![
            format!("tutti {} {name}: {ranks} ranks ({}){mode}", env!("CARGO_PKG_VERSION"), spelling(layout)),
            format!("on {hardware}"),
        ];
        prose.extend(
            shares_gpu
                .then(|| "ranks share a GPU: these figures say nothing about links between GPUs".to_owned()),
        );
        let setup = fields! {
            "op": name,
            "ranks": ranks,
            "device": if gpus.is_empty() { "cpu" } else { "gpu" },
            "shared_gpu": shares_gpu,
            "layout": spelling(layout),
            "graph": flags.graph,
            "quantize": flags.quantize,
        };
        let header = Header { setup, system: fields! { "hardware": hardware }, prose };
        let mut printer = (comm.rank() == 0).then(|| Printer::new(flags.format, header));
        let (mut being_read, mut all_wrong) =
            (is_read(printer.as_mut().map(|printer| printer.begin(notes)))?, 0);
        for case in &cases {
            if rig.team.any(!being_read)? {
                break;
            }
            let (row, wrong) = measure(&mut rig, case, flags.graph)?;
            all_wrong += wrong;
            being_read = is_read(printer.as_mut().map(|printer| printer.row(row)))?;
        }
        if all_wrong > 0 && printer.is_some() {
            say(format_args!("Tutti got {all_wrong} elements wrong"));
        }
        is_read(printer.and_then(Printer::into_document).map(print_json))?;
        rig.meet().map(|()| (all_wrong > 0).into())
    }
}

/// Gives a dispatch room for only the rows that it has.
fn with_least_room(case: ServingCase, ranks: usize) -> ServingCase {
    let Shape::Experts(experts) = case.call else { return case };
    ServingCase {
        call: Shape::Experts(ExpertsCase {
            max_rows: Some(experts.most_rows(&case, ranks).max(1)),
            ..experts
        }),
        ..case
    }
}

/// Returns a case's row, and how many elements were wrong on all ranks.
fn measure(rig: &mut Rig, case: &ServingCase, in_graph: bool) -> Result<(Fields, u64)> {
    rig.meet()?;
    let handle = case.set_up(&rig.comms[0], rig.on_gpu())?;
    let ((calls, arena), span) = (case.load_in(rig)?, rig.arenas(Kind::Plain)?[0]);
    let queue = rig.places[0].queue();
    let whole = time(rig, in_graph, |comm| handle.call(comm, &calls, queue))?;
    let wrong = rig.team.sum(arena.count_wrong(&mut rig.places[0])?)?;
    let mut row = fields! { "tokens": case.tokens, "width": case.width, "type": case.dtype.to_string(), "time_us": micros(whole) };
    // SAFETY: the buffers are in the rig's arena, whose contents have been checked.
    row.extend(unsafe {
        match (&handle, &calls) {
            (Handle::Experts(experts), Calls::Experts { dispatch, combine, .. }) => fields! {
                "dispatch_us": micros(time(rig, in_graph, |comm| experts.dispatch(comm, dispatch, Phase::Both, queue))?),
                "combine_us": micros(time(rig, in_graph, |comm| experts.combine(comm, combine, Phase::Both, queue))?),
            },
            _ => {
                let count = case.tokens * case.width;
                let output = span.part((count * case.dtype.size()).next_multiple_of(256), 0).address();
                let plain = time(rig, in_graph, |comm| comm.submit(&Call::all_reduce(span.address(), output, count, case.dtype, Op::Sum), queue))?;
                let is_fused = matches!(&handle, Handle::Norm(norm) if (1..=norm.fused_tokens()).contains(&case.tokens));
                fields! { "all_reduce_us": micros(plain), "ratio": rounded(whole / plain), "one_kernel": is_fused }
            }
        }
    });
    row.extend(fields! { "wrong": wrong });
    Ok((row, wrong))
}

/// The slowest rank's seconds for a call, in the median of some batches.
fn time(rig: &Rig, in_graph: bool, call: impl Fn(&Communicator) -> tutti::Result<()>) -> Result<f64> {
    let eager = |calls: u32| Ok((0..calls).try_for_each(|_| call(&rig.comms[0]))?);
    let seconds = |calls: u32, batch: &dyn Fn() -> Result<()>| {
        rig.meet()?;
        let start = Instant::now();
        batch().and_then(|()| rig.finish())?;
        rig.team.max(start.elapsed().as_secs_f64() / f64::from(calls))
    };
    seconds(1, &|| eager(1))?;
    let most = if rig.on_gpu() { MOST_GPU_CALLS } else { 10_000 };
    let calls = ((BATCH_SECONDS / seconds(2, &|| eager(2))?) as u32).clamp(2, most);
    if !in_graph {
        return median_of_batches(|| seconds(calls, &|| eager(calls)));
    }
    let graph = rig.capture(|| eager(calls))?.pop().context("nothing was captured")?;
    let median = median_of_batches(|| seconds(calls, &|| rig.replay(std::slice::from_ref(&graph))))?;
    rig.meet()?;
    rig.places[0].stream()?.destroy(graph).map(|()| median)
}
