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
mod plot;
mod report;
mod serving;
mod settings;

use std::io::{self, ErrorKind};
use std::mem::ManuallyDrop;

use anyhow::{Context, Result};
use tutti_check::Kind;
use tutti_check::heap::heap_of;

use crate::launch;
use crate::placing::Layout;
use crate::process::{exit_now, say};
use caller::Caller;
use flags::Flags;
pub(crate) use flags::parse_size;
use job::Job;
use measure::Meter;
use nccl::Nccl;
use report::Report;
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
    let mut settings = Settings::resolve(flags)?;
    if settings.layout == Layout::Processes && settings.launched.is_none() {
        return launch::rerun(settings.ranks);
    }
    let job = Job::connect(&settings)?;
    let nccl = load_nccl(&mut settings, &job)?;

    let status = job.on_each_thread(|comms, team| {
        let header = || fields::header(&settings, &job, nccl.as_ref());
        let report = (comms[0].rank() == 0).then(|| Report::new(flags.format, header()));
        // After a failure, kernels may still be using it.
        let heap =
            ManuallyDrop::new((flags.buffers() == Kind::Heap).then(|| heap_of(&comms[0])).transpose()?);
        let mut meter = Meter::new(Caller::new(&settings, comms, team, nccl.as_ref(), heap.as_ref())?)?;
        let status = sweep(&settings, &mut meter, report)?;
        meter.caller.finish()?;
        drop(ManuallyDrop::into_inner(heap));
        Ok(status)
    });
    if nccl.is_some() {
        exit_now(status);
    }
    Ok(status)
}

fn load_nccl(settings: &mut Settings, job: &Job) -> Result<Option<Nccl>> {
    let Some(path) = &settings.flags.against else { return Ok(None) };
    // Device numbers alone would mislead: a launcher may show each rank a different GPU as number 0.
    let ranks_per_gpu = if job.shares_gpu() { settings.ranks_per_device().max(2) } else { 1 };
    let variables = nccl::set_variables(ranks_per_gpu);
    if !variables.is_empty() {
        settings.notes.push(format!("set {}", variables.join(" ")));
    }
    Nccl::load(path, job.shares_gpu()).map(Some)
}

/// Measures every case. The thread with the report also gives the verdict, as its status.
fn sweep(settings: &Settings, meter: &mut Meter, mut report: Option<Report>) -> Result<u8> {
    let mut being_read = is_read(report.as_mut().map(|report| report.begin(&settings.notes)))?;
    let (mut wrong, mut nccl_wrong) = (0, 0);
    for case in &settings.cases {
        if meter.caller.team.any(!being_read)? {
            break;
        }
        let measured = meter.measure(case)?;
        wrong += measured.tutti.wrong.unwrap_or(0);
        nccl_wrong += measured.nccl.as_ref().and_then(|nccl| nccl.wrong).unwrap_or(0);
        being_read = is_read(report.as_mut().map(|report| {
            report.row(fields::row(settings, case, &measured))?;
            measured.note.iter().try_for_each(|note| report.note(note))
        }))?;
    }

    let Some(report) = report else { return Ok(0) };
    let drawn = settings
        .flags
        .plot
        .as_ref()
        .map_or(Ok(()), |path| plot::draw(path, &report.header.prose, &report.rows));
    is_read(Some(report.end())).and(drawn)?;
    for (library, wrong) in [("Tutti", wrong), ("NCCL", nccl_wrong)] {
        if wrong > 0 {
            say(format_args!("{library} got {wrong} elements wrong"));
        }
    }
    Ok((wrong + nccl_wrong > 0).into())
}

/// A reader that has seen enough, as `head` does, ends the run without failing it.
fn is_read(printed: Option<io::Result<()>>) -> Result<bool> {
    match printed.transpose() {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        printed => printed.map(|_| true).context("cannot print the results"),
    }
}
