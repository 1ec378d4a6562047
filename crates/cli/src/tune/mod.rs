//! `tutti tune`: finds the fastest row of the selection table for this machine, and saves it.

mod search;
mod trial;

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tutti::Op;
use tutti::table::{self, Subject};
use tutti_check::matrix::{Names, parse_names};
use tutti_check::spelling;
use tutti_plan::{Placement, name_bytes};

use crate::bench::parse_size;
use crate::placing::{self, Device, Layout, parse_rank_counts};
use crate::process::{progress_bar, say};
use trial::Bench;

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// Where the buffers are [default: the GPU if it is usable, else the CPU]
    #[arg(long)]
    device: Option<Device>,
    /// Numbers of ranks, such as 4, 2,8 or 2..8 [default: 2, or the number of GPUs if that is more]
    #[arg(long, value_name = "LIST", value_parser = parse_rank_counts)]
    ranks: Option<Names<usize>>,
    /// The GPUs that the ranks take in turn, such as 0,1 [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    devices: Vec<usize>,
    /// Who makes the ranks' calls. A group uses the row for threads
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "threads,processes")]
    layout: Vec<Layout>,
    /// The largest call to time
    #[arg(short = 'e', long, value_name = "SIZE", default_value = "64M", value_parser = parse_size)]
    max_bytes: usize,
    /// Calls in each timed batch; --ranks sets the ranks [default: about 10 ms of them]
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    iters: Option<u32>,
    /// The table to update [default: the one that the library reads]
    #[arg(short, long, value_name = "FILE", value_parser = parse_table)]
    output: Option<PathBuf>,
}

/// In `tutti bench` and `tutti check`, -o is the operator.
fn parse_table(text: &str) -> Result<PathBuf> {
    ensure!(
        parse_names(text, Op::ALL).is_err(),
        "here -o names the table's file, not an operator; for a file of that name, write ./{text}"
    );
    Ok(text.into())
}

/// Tunes each job in turn, and saves its row at once.
pub(crate) fn run(flags: &Flags) -> Result<u8> {
    ensure!(
        tutti::launched()?.is_none_or(|job| job.size == 1),
        "tutti tune starts its own ranks; run it without a launcher"
    );
    ensure!(!flags.layout.contains(&Layout::Group), "a group uses the row for threads; tune that layout");
    ensure!(
        flags.max_bytes >= search::LEAST_BYTES,
        "-e must be at least {}",
        name_bytes(search::LEAST_BYTES as u64)
    );
    let path = flags.output.clone().or_else(table::path);
    let path =
        path.context("TUTTI_TABLE is off, or there is no home folder; name the table with --output")?;

    let mut notes = Vec::new();
    let gpus = placing::usable_gpus(flags.device, &flags.devices, &[], false, &mut notes)?;
    if let (Some(calls), None) = (flags.iters, &flags.ranks) {
        notes.push(placing::not_ranks(calls));
    }
    notes.iter().for_each(say);
    let devices = placing::chosen(&flags.devices, gpus.len());
    let hardware = devices.first().map_or_else(table::cpu_model, |first| gpus[*first].clone());
    ensure!(
        devices.iter().all(|device| gpus[*device] == hardware),
        "a row is for GPUs of one model; choose such with --devices"
    );
    let counts = flags.ranks.clone().unwrap_or(vec![devices.len().max(2)]);
    ensure!(!counts.contains(&1), "one rank has nothing to tune");
    // A table that is broken, or cannot be written, is better found now.
    table::save(&path, &[])?;

    for (ranks, layout) in counts.iter().flat_map(|ranks| flags.layout.iter().map(|layout| (*ranks, *layout)))
    {
        let bench =
            Bench { ranks, layout, devices: &devices[..devices.len().min(ranks)], iters: flags.iters };
        let (placement, is_direct) = bench.route()?;
        let knobs = search::knobs(placement == Placement::Host, is_direct, ranks, flags.max_bytes);
        let bar = progress_bar(format!("{ranks} ranks, {}", spelling(layout)), search::most_trials(&knobs));
        let found = search::best(&knobs, flags.max_bytes, |collective, overrides, sizes| {
            bench.times(collective, overrides, sizes).inspect(|_| bar.inc(1))
        });
        bar.finish_and_clear();
        let (overrides, gain) = found?;
        let subject = Subject {
            hardware: hardware.clone(),
            placement,
            is_one_process: layout == Layout::Threads,
            ranks,
        };
        table::save(&path, &[(subject.clone(), overrides)])?;
        // The table is the result, so a closed output stops nothing.
        let _ = match gain {
            Some(gain) => {
                writeln!(stdout(), "{subject}: {overrides} is {gain:.2} times as fast as the built-in row")
            }
            None => writeln!(stdout(), "{subject}: nothing was clearly faster than the built-in row"),
        };
    }
    let advice = if Some(&path) == table::path().as_ref() { "" } else { "; set TUTTI_TABLE to use it" };
    say(format_args!("saved {}{advice}", path.display()));
    Ok(0)
}
