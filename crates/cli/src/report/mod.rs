//! `tutti report`: runs the doctor, the checks and the main benchmarks, and writes what they found as a web page and as JSON.
//!
//! Each of those is a job of its own, so that one which fails or hangs costs only its part of the report. Under a launcher,
//! each host's first rank looks at that host, and then all ranks check and time the whole job.

mod findings;
mod host;
mod job;
mod page;
mod peer;
mod ranks;
mod step;

use std::fs;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tutti::Communicator;

use crate::bench::{parse_file, parse_size};
use crate::process::{explain, print};
use findings::Findings;
use job::SMALLEST;
use step::Step;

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

    let mut findings = Findings::new(comm.size());
    let outcome = job::investigate(&comm, flags, &mut findings);
    if comm.rank() != 0 {
        return outcome.map(|()| 0);
    }
    // What was found before a rank died is still worth having.
    let failure = outcome.err().map(|why| explain(&why));
    findings.checks.extend(failure.map(|why| Step::failed("tutti report", why)));
    findings.conclude(start.elapsed());
    for (file, text) in
        files.iter().zip([page::render(&findings)?, serde_json::to_string_pretty(&findings)? + "\n"])
    {
        fs::write(file, text).with_context(|| format!("cannot write {}", file.display()))?;
    }
    let [page, json] = files.each_ref().map(|file| file.display());
    print(
        format!(
            "{}\nThe report is in {page} and {json}.\n",
            [&*findings.verdict, &findings.notes].concat().join("\n")
        )
        .as_bytes(),
    )?;
    Ok((!findings.passed).into())
}
