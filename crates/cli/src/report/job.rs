//! The steps that all ranks take.

use std::ffi::OsString;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use tutti::{Communicator, Op};

use super::findings::{Benchmark, Findings, Host};
use super::ranks::{share, wait_for_all};
use super::step::{self, Ranks, Step, TIME_LIMIT};
use super::{Flags, host, peer};
use crate::process::say;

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
pub(super) const SMALLEST: usize = 256;
/// More ranks on the CPU would only lengthen the run.
const MOST_CPU_RANKS: usize = 8;

/// How long a host may take over its doctor and its pairs.
const HOST_PATIENCE: Duration = Duration::from_secs(900);

/// Fills in the findings, which are whole only on rank 0.
pub(super) fn investigate(comm: &Communicator, flags: &Flags, findings: &mut Findings) -> Result<()> {
    let gpus = look_at_hosts(comm, flags, findings)?;
    let ranks = match gpus {
        _ if comm.size() > 1 => Ranks::Launchers,
        0 => Ranks::Own(thread::available_parallelism().map_or(2, usize::from).clamp(2, MOST_CPU_RANKS)),
        _ => Ranks::Own(gpus.max(2)),
    };
    let size = if let Ranks::Own(size) = ranks { size } else { comm.size() };
    findings.ranks = size;
    let device = if gpus > 0 { "gpu" } else { "cpu" };
    let is_amd = findings.hosts.iter().any(|host| host.diagnosis.is_amd);
    let mut peer = (gpus > 0).then(|| flags.against.clone().or_else(|| peer::find(is_amd))).flatten();
    wait_for_all(comm, TIME_LIMIT)?;
    let mut all_have_one = peer.is_some();
    comm.all_reduce_in_place(&mut all_have_one, Op::And)?;
    if gpus > 0 && !all_have_one {
        findings.notes.push("No NCCL was found to compare with. Name one with --against.".to_owned());
        peer = None;
    }

    let together = |command: &str, more: &[OsString]| {
        if comm.rank() == 0 {
            say(format_args!("running `tutti {command}` on {size} ranks"));
        }
        let mut step = step::run(ranks, command, more);
        // All ranks must take the same steps from here on.
        wait_for_all(comm, TIME_LIMIT)?;
        step.failure = share::<Option<String>>(comm, step.failure.take())?.into_iter().flatten().next();
        anyhow::Ok(step)
    };
    let check =
        format!("check --device {device} --buffers plain,symmetric --variant plain{}", flags.counts(size));
    findings.checks.push(together(&check, &[])?);
    for call in BENCHMARKS.into_iter().filter(|call| gpus > 0 || !call.contains("--graph")) {
        let command = format!(
            "bench {call} --device {device} -b {SMALLEST} -e {} --format json",
            flags.largest(gpus > 0)
        );
        let against = Vec::from_iter(peer.iter().flat_map(|path| ["--against".into(), path.into()]));
        let first = together(&command, &against)?;
        let Some(why) = first.failure.clone().filter(|_| peer.is_some()) else {
            findings.benchmarks.push(Benchmark::new(first));
            continue;
        };
        // The fault may be NCCL's. A wrong result of Tutti's stands, whatever the second try gives.
        let second = together(&command, &[])?;
        if second.failure.is_none() {
            findings.notes.push(format!("From {call} on there is no comparison. It passed alone, after it had failed beside NCCL:\n{why}"));
            peer = None;
        }
        findings.benchmarks.extend(Some(Benchmark::new(first)).filter(|first| first.run.has_wrong_results()));
        findings.benchmarks.push(Benchmark::new(second));
    }
    Ok(())
}

/// Returns the fewest GPUs that a host has.
fn look_at_hosts(comm: &Communicator, flags: &Flags, findings: &mut Findings) -> Result<usize> {
    let beside =
        Vec::from_iter((0..comm.size()).filter(|rank| comm.host_of(*rank) == comm.host_of(comm.rank())));
    let own = (beside[0] == comm.rank()).then(|| host::examine(flags, comm.size() > 1, comm.rank() == 0));
    if comm.size() > 1
        && own.as_ref().is_some_and(|own| (1..beside.len()).contains(&own.diagnosis.gpus.len()))
    {
        let note = "A rank sees fewer GPUs than its host has ranks. If the launcher gives each rank one, run the report on a host \
                    without it to check and time that host's pairs.";
        findings.notes.push(note.to_owned());
    }
    findings.hosts.extend(own);
    wait_for_all(comm, HOST_PATIENCE)?;
    findings.hosts = share::<Option<Host>>(comm, findings.hosts.first())?.into_iter().flatten().collect();

    let without = Vec::from_iter(
        findings.hosts.iter().filter(|host| host.diagnosis.gpus.is_empty()).map(|host| &*host.name),
    );
    if (1..findings.hosts.len()).contains(&without.len()) {
        let why = format!(
            "only some hosts have a usable GPU, so the job ran on the CPU; these have none: {}",
            without.join(", ")
        );
        findings.checks.push(Step::failed("tutti doctor", why));
    }
    Ok(findings.hosts.iter().map(|host| host.diagnosis.gpus.len()).min().unwrap_or(0))
}
