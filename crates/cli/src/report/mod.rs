//! `tutti report`: runs the doctor, the checks and the main benchmarks, and writes what they found as a web page and as JSON.
//!
//! Each of those is a job of its own, so that one which fails or hangs costs only its part of the report. Under a launcher,
//! each host's first rank looks at that host, and then all ranks check and time the whole job.

mod findings;
mod host;
mod page;
mod peer;
mod step;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use tutti::{Communicator, Op};

use crate::bench::{parse_file, parse_size};
use crate::process::{print, say};
use findings::{Benchmark, Findings, Host};
use step::Ranks;

/// Each with its further flags. The CPU has no graphs, and leaves that one out.
const BENCHMARKS: [&str; 7] = [
    "all-reduce",
    "all-reduce --graph",
    "all-gather",
    "reduce-scatter",
    "all-to-all",
    "broadcast",
    "send-receive",
];
const SMALLEST: usize = 256;
/// More ranks on the CPU would only lengthen the run.
const MOST_CPU_RANKS: usize = 8;

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// The page to write. The JSON goes beside it
    #[arg(long, value_name = "FILE.html", default_value = "tutti-report.html", value_parser = parse_page)]
    output: PathBuf,
    /// The NCCL or RCCL library to compare with [default: the system's, or that of python3]
    #[arg(long, value_name = "PATH/libnccl.so.2", value_parser = parse_file)]
    against: Option<PathBuf>,
    /// The largest call to time or check [default: 256M on GPUs, and 64M on the CPU]
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = parse_size)]
    max_bytes: Option<usize>,
}

impl Flags {
    fn largest(&self, on_gpu: bool) -> usize {
        self.max_bytes.unwrap_or(if on_gpu { 256 << 20 } else { 64 << 20 })
    }

    /// The flag that keeps a check of so many ranks within the largest call.
    fn counts(&self, ranks: usize) -> String {
        self.max_bytes
            .map_or(String::new(), |bytes| format!(" --count 1,{}", (bytes / 8 / ranks).clamp(2, 50_001)))
    }
}

fn parse_page(text: &str) -> Result<PathBuf> {
    let is_page = |end: &std::ffi::OsStr| end.eq_ignore_ascii_case("html") || end.eq_ignore_ascii_case("htm");
    let path = PathBuf::from(text);
    ensure!(path.extension().is_some_and(is_page), "a page's name ends in .html");
    Ok(path)
}

/// The status is 1 if anything failed. The report is written all the same.
pub(crate) fn run(flags: &Flags) -> Result<u8> {
    let start = Instant::now();
    ensure!(flags.largest(true) >= SMALLEST, "-e must be at least {SMALLEST}");
    let is_launched = tutti::launched()?.is_some_and(|job| job.size > 1);
    let comm = if is_launched { Communicator::from_env()? } else { Communicator::local(1)?.remove(0) };
    let files = [flags.output.clone(), flags.output.with_extension("json")];
    // Better now than after all the work. An earlier report stays whole until then.
    for file in files.iter().filter(|_| comm.rank() == 0) {
        let existed = file.exists();
        fs::File::options()
            .create(true)
            .append(true)
            .open(file)
            .with_context(|| format!("cannot write {}", file.display()))?;
        if !existed {
            fs::remove_file(file)?;
        }
    }

    let hosts = look_at_hosts(&comm, flags)?;
    let gpus = hosts.iter().map(|host| host.diagnosis.gpus.len()).min().unwrap_or(0);
    let (ranks, size) = match gpus {
        _ if is_launched => (Ranks::Launchers, comm.size()),
        0 => Ranks::own(thread::available_parallelism().map_or(2, usize::from).clamp(2, MOST_CPU_RANKS)),
        _ => Ranks::own(gpus.max(2)),
    };
    let device = if gpus > 0 { "gpu" } else { "cpu" };
    let mut notes = Vec::new();
    let mut peer = choose_peer(&comm, flags, gpus > 0, &mut notes)?;

    let together = |command: String, more: &[OsString]| {
        wait_for_all(&comm)?;
        if comm.rank() == 0 {
            say(format_args!("running `tutti {command}` on {size} ranks"));
        }
        let mut step = step::run(ranks, &command, more);
        // All ranks must take the same steps from here on.
        wait_for_all(&comm)?;
        step.failure = share(&comm, step.failure.take())?.into_iter().flatten().next();
        anyhow::Ok(step)
    };
    let check = together(
        format!("check --device {device} --buffers plain,symmetric --variant plain{}", flags.counts(size)),
        &[],
    )?;
    let mut benchmarks = Vec::new();
    for call in BENCHMARKS.into_iter().filter(|call| gpus > 0 || !call.contains("--graph")) {
        let command = format!(
            "bench {call} --device {device} -b {SMALLEST} -e {} --format json",
            flags.largest(gpus > 0)
        );
        let against = Vec::from_iter(peer.iter().flat_map(|path| ["--against".into(), path.into()]));
        let mut step = together(command.clone(), &against)?;
        if let Some(why) = step.failure.clone().filter(|_| peer.is_some()) {
            step = together(command, &[])?;
            if step.failure.is_none() {
                notes.push(format!(
                    "From `{call}` on there is no comparison, since the run beside NCCL failed: {why}"
                ));
                peer = None;
            }
        }
        benchmarks.push(Benchmark::new(step));
    }
    wait_for_all(&comm)?;
    if comm.rank() != 0 {
        return Ok(0);
    }

    let findings = Findings::new(size, hosts, check, benchmarks, notes, start.elapsed());
    for (file, text) in
        files.iter().zip([page::render(&findings)?, serde_json::to_string_pretty(&findings)? + "\n"])
    {
        fs::write(file, text).with_context(|| format!("cannot write {}", file.display()))?;
    }
    let [page, json] = files.each_ref().map(|file| file.display());
    print(format!("{}\nThe report is in {page} and {json}.\n", findings.verdict.join("\n")).as_bytes())?;
    Ok((!findings.passed).into())
}

/// Every rank gets every host's findings.
fn look_at_hosts(comm: &Communicator, flags: &Flags) -> Result<Vec<Host>> {
    let ranks =
        Vec::from_iter((0..comm.size()).filter(|rank| comm.host_of(*rank) == comm.host_of(comm.rank())));
    let own = (ranks[0] == comm.rank()).then(|| host::examine(flags, comm.rank() == 0));
    wait_for_all(comm)?;
    Ok(share(comm, own)?.into_iter().flatten().collect())
}

/// This rank's library, if every rank has one.
fn choose_peer(
    comm: &Communicator,
    flags: &Flags,
    on_gpu: bool,
    notes: &mut Vec<String>,
) -> Result<Option<PathBuf>> {
    let own = on_gpu.then(|| flags.against.clone().or_else(peer::find)).flatten();
    let mut all_have_one = own.is_some();
    comm.all_reduce_in_place(&mut all_have_one, Op::And)?;
    if on_gpu && !all_have_one {
        notes.push("No NCCL was found to compare with. Name one with --against.".to_owned());
    }
    Ok(own.filter(|_| all_have_one))
}

/// A barrier that minutes may pass in. A transfer's warnings and timeout run only while it is waited for, so this polls.
fn wait_for_all(comm: &Communicator) -> Result<()> {
    let receive = |from| {
        let mut pending = comm.start([0u8], |on, byte| on.receive(byte, from));
        while !pending.is_done() {
            thread::sleep(Duration::from_millis(20));
        }
        pending.wait().map(drop)
    };
    match comm.rank() {
        0 => (1..comm.size())
            .try_for_each(receive)
            .and_then(|()| (1..comm.size()).try_for_each(|to| comm.send(&[0u8], to)))?,
        _ => comm.send(&[0u8], 0).and_then(|()| receive(0))?,
    }
    Ok(())
}

/// An all-gather of values of any size.
fn share<T: serde::Serialize + serde::de::DeserializeOwned>(comm: &Communicator, own: T) -> Result<Vec<T>> {
    let (own, mut lengths) = (serde_json::to_vec(&own)?, vec![0; comm.size()]);
    comm.all_gather(&own.len(), &mut lengths)?;
    let (ranges, mut all) = (tutti::packed(lengths.iter().copied()), vec![0u8; lengths.iter().sum()]);
    comm.all_gather_v(&own, &mut all, &ranges)?;
    ranges.into_iter().map(|range| Ok(serde_json::from_slice(&all[range])?)).collect()
}
