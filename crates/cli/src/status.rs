//! `tutti status`: lists this user's running jobs, and what each rank waits for.

use std::collections::BTreeSet;
use std::fmt::Write;

use anyhow::Result;
use tutti::{RunningCommunicator, RunningRank};

use crate::process::{print, say};

/// Communicators that are connected by the processes that they share.
struct Job {
    processes: BTreeSet<u32>,
    communicators: Vec<RunningCommunicator>,
}

pub(crate) fn run() -> Result<u8> {
    let mut jobs: Vec<Job> = Vec::new();
    let mut has_failed = false;
    for found in tutti::running_communicators()? {
        let Ok(communicator) = found.inspect_err(|why| say(why)) else {
            has_failed = true;
            continue;
        };
        let processes = BTreeSet::from_iter(communicator.ranks.iter().filter_map(|rank| rank.process));
        let mut job = Job { processes: processes.clone(), communicators: Vec::new() };
        for other in jobs.extract_if(.., |other| !other.processes.is_disjoint(&processes)) {
            job.processes.extend(other.processes);
            job.communicators.extend(other.communicators);
        }
        job.communicators.push(communicator);
        jobs.push(job);
    }
    jobs.sort_by_key(|job| job.processes.first().copied());

    let mut text = String::new();
    for job in &jobs {
        let first = job.processes.first().copied().unwrap_or_default();
        writeln!(text, "job of process {first}: {}", command_line(first))?;
        job.communicators.iter().try_for_each(|communicator| describe(communicator, &mut text))?;
    }
    if jobs.is_empty() && !has_failed {
        text += "none of your processes on this host has a communicator\n";
    }
    print(text.as_bytes()).map(|()| has_failed.into())
}

fn describe(communicator: &RunningCommunicator, text: &mut String) -> std::fmt::Result {
    let RunningCommunicator { size, ranks, failure, last_calls } = communicator;
    let here = if ranks.len() < *size { format!(", {} on this host", ranks.len()) } else { String::new() };
    writeln!(text, "  communicator of {size} rank{}{here}", if *size == 1 { "" } else { "s" })?;
    failure.iter().try_for_each(|cause| writeln!(text, "    has failed: {cause}"))?;
    for RunningRank { rank, process, state } in ranks {
        let process = process.map_or(String::new(), |process| format!(" (process {process})"));
        writeln!(text, "    rank {rank}{process} {state}")?;
    }
    last_calls.lines().skip(1).try_for_each(|line| writeln!(text, "  {line}"))
}

/// On one line, with nothing that a terminal would obey.
fn command_line(process: u32) -> String {
    const MOST_LETTERS: usize = 80;
    let bytes = std::fs::read(format!("/proc/{process}/cmdline")).unwrap_or_default();
    let line = String::from_utf8_lossy(&bytes).replace(char::is_control, " ");
    line.trim().chars().take(MOST_LETTERS).collect()
}
