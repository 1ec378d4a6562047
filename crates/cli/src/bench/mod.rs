//! `tutti bench`: times a collective over a range of sizes, and checks its results.

mod caller;
mod collective;
mod data;
mod fields;
mod flags;
mod job;
mod machine;
mod measure;
mod nccl;
pub(crate) mod plot;
mod printer;
mod serving;
mod settings;

use std::io::{self, ErrorKind};
use std::mem::ManuallyDrop;
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tutti_check::Kind;
use tutti_check::heap::heap_of;

use crate::launch;
use crate::placing::Layout;
use crate::process::{exit_now, explain, say};
use caller::Caller;
pub(crate) use fields::Fields;
use flags::Flags;
pub(crate) use flags::{parse_file, parse_size};
use job::Job;
use measure::Meter;
use nccl::Nccl;
use printer::{Printer, print_json};
use settings::Settings;

#[derive(clap::Args)]
#[command(
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    disable_help_subcommand = true
)]
#[command(subcommand_help_heading = "Serving calls", subcommand_value_name = "SERVING_CALL")]
pub(crate) struct Command {
    #[command(subcommand)]
    serving: Option<serving::Command>,
    #[command(flatten)]
    flags: Option<Flags>,
}

impl Command {
    /// Runs the benchmark, or this process's rank of it, and returns the exit status.
    pub(crate) fn run(&self) -> Result<u8> {
        match &self.serving {
            Some(serving) => serving.run(),
            None => run(self.flags.as_ref().context("name the call to time")?),
        }
    }
}

fn run(flags: &Flags) -> Result<u8> {
    let is_one = flags.collectives.len() == 1;
    ensure!(
        is_one || flags.plot.is_none(),
        "a plot is of one collective; `tutti report` draws the main ones"
    );
    let mut runs = resolve_each(flags)?;
    if runs[0].layout == Layout::Processes && runs[0].launched.is_none() {
        return launch::rerun(runs[0].ranks);
    }
    let job = Job::connect(&runs[0])?;
    let nccl = load_nccl(&mut runs[0], &job)?;

    let status = job.on_each_thread(|comms, team| {
        let (mut status, mut documents) = (0, Vec::new());
        for (index, settings) in runs.iter().enumerate() {
            let mut printer = (comms[0].rank() == 0).then(|| {
                let mut printer = Printer::new(flags.format, fields::header(settings, &job, nccl.as_ref()));
                (printer.is_wide, printer.continues) = (flags.wide, index > 0);
                printer
            });
            // After a failure, kernels may still be using it.
            let heap = ManuallyDrop::new(
                (settings.buffers() == Kind::Heap).then(|| heap_of(&comms[0])).transpose()?,
            );
            let mut meter = Meter::new(Caller::new(settings, comms, team, nccl.as_ref(), heap.as_ref())?)?;
            status |= sweep(settings, &mut meter, &mut printer)?;
            meter.caller.finish()?;
            drop(ManuallyDrop::into_inner(heap));
            documents.extend(printer.and_then(Printer::into_document));
        }
        let json =
            if is_one || documents.is_empty() { documents.pop() } else { Some(Value::Array(documents)) };
        is_read(json.map(print_json)).map(|_| status)
    });
    if nccl.is_some() {
        exit_now(status);
    }
    Ok(status)
}

/// The settings of each collective that the flags suit. There is at least one.
fn resolve_each(flags: &Flags) -> Result<Vec<Settings<'_>>> {
    let (mut runs, mut refusals) = (Vec::new(), Vec::new());
    for collective in &flags.collectives {
        match Settings::resolve(flags, *collective) {
            Ok(settings) => runs.push(settings),
            Err(why) => refusals.push(why),
        }
    }
    let Some(first) = runs.first_mut() else { return Err(refusals.swap_remove(0)) };
    first.notes.extend(refusals.iter().map(|why| format!("left out: {why}")));
    Ok(runs)
}

fn load_nccl(settings: &mut Settings, job: &Job) -> Result<Option<Nccl>> {
    let Some(path) = &settings.flags.against else { return Ok(None) };
    // Device numbers alone would mislead: a launcher may show each rank a different GPU as number 0.
    let ranks_per_gpu = if job.shares_gpu() { settings.ranks_per_device().max(2) } else { 1 };
    // Hosts that meet on loopback only pose as several.
    let is_on_loopback =
        |address: String| address == "localhost" || address.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let is_one_machine =
        job.comms[0].network().is_none() || std::env::var("MASTER_ADDR").is_ok_and(is_on_loopback);
    let variables = nccl::set_variables(ranks_per_gpu, is_one_machine);
    if !variables.is_empty() {
        settings.notes.push(format!("set {}", variables.join(" ")));
    }
    Nccl::load(path, job.shares_gpu()).map(Some)
}

/// Measures every case. The thread with the printer also gives the verdict, as its status.
fn sweep(settings: &Settings, meter: &mut Meter, printer: &mut Option<Printer>) -> Result<u8> {
    let mut being_read = is_read(printer.as_mut().map(|printer| printer.begin(&settings.notes)))?;
    let (mut wrong, mut nccl_wrong) = (0, 0);
    for case in &settings.cases {
        if meter.caller.team.any(!being_read)? {
            break;
        }
        let measured = meter.measure(case)?;
        wrong += measured.tutti.wrong.unwrap_or(0);
        nccl_wrong += measured.nccl.as_ref().and_then(|nccl| nccl.wrong).unwrap_or(0);
        being_read = is_read(printer.as_mut().map(|printer| {
            printer.row(fields::row(settings, case, &measured))?;
            measured.note.iter().try_for_each(|note| printer.note(note))
        }))?;
    }

    let Some(printer) = printer else { return Ok(0) };
    for (library, wrong) in [("Tutti", wrong), ("NCCL", nccl_wrong)] {
        if wrong > 0 {
            say(format_args!("{library} got {wrong} elements wrong"));
        }
    }
    // The figures are printed even if their plot cannot be saved.
    let saved = settings
        .flags
        .plot
        .iter()
        .try_for_each(|path| plot::save(path, &printer.header.prose, &printer.rows));
    let has_failed = saved.inspect_err(|why| say(explain(why))).is_err();
    Ok((has_failed || wrong + nccl_wrong > 0).into())
}

/// A reader that has seen enough, as `head` does, ends the run without failing it.
fn is_read(printed: Option<io::Result<()>>) -> Result<bool> {
    match printed.transpose() {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        printed => printed.map(|_| true).context("cannot print the results"),
    }
}
