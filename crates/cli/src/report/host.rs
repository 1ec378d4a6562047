//! Examining one host: its doctor, and each pair of its GPUs.

use std::thread;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::Flags;
use super::findings::{Benchmark, Host, Pair};
use super::step::{self, Ranks};
use crate::doctor::{Diagnosis, SAMPLE};
use crate::process::say;

/// The largest call on a pair.
const PAIR_BYTES: usize = 64 << 20;

pub(super) fn examine(flags: &Flags, is_launched: bool, tells_progress: bool) -> Host {
    // A launcher may have bound this rank to one core, and these jobs have ranks of their own. Its cpuset still holds.
    let mut all = CpuSet::new();
    (0..CpuSet::MAX_CPU).for_each(|core| all.set(core));
    let bound = sched_getaffinity(None).ok().filter(|_| is_launched && sched_setaffinity(None, &all).is_ok());
    let host = take_steps(flags, tells_progress);
    bound.inspect(|bound| _ = sched_setaffinity(None, bound));
    host
}

fn take_steps(flags: &Flags, tells_progress: bool) -> Host {
    let tell = |what: &str| tells_progress.then(|| say(what));
    tell("running `tutti doctor`; the first time, this compiles the GPU kernels");
    let mut doctor = step::run(Ranks::Own(1), "doctor --json", &[]);
    let diagnosis: Diagnosis = doctor.parse();
    if !diagnosis.verdict.is_empty() {
        doctor.failure = doctor.failure.map(|_| diagnosis.verdict.clone());
    }

    let on_pair = |command: &str, [one, other]: [usize; 2]| {
        step::run(Ranks::Own(2), &format!("{command} --devices {one},{other}"), &[])
    };
    let check = &format!("{SAMPLE}{}", flags.counts(2));
    let bench =
        format!("bench all-reduce --graph --sizes 8,{} --format json", flags.largest(true).min(PAIR_BYTES));
    let mut pairs = Vec::new();
    for round in rounds(diagnosis.gpus.len()) {
        tell(&format!("checking and timing the pairs of GPUs {round:?}"));
        let checks: Vec<_> = thread::scope(|scope| {
            let threads = Vec::from_iter(
                round.iter().map(|pair| thread::Builder::new().spawn_scoped(scope, || on_pair(check, *pair))),
            );
            let outcomes = threads.into_iter().zip(&round);
            outcomes
                .map(|(thread, pair)| {
                    thread.ok().and_then(|thread| thread.join().ok()).unwrap_or_else(|| on_pair(check, *pair))
                })
                .collect()
        });
        // One at a time, since pairs may share a switch.
        for (gpus, check) in round.into_iter().zip(checks) {
            pairs.push(Pair { gpus, check, benchmark: Benchmark::new(on_pair(&bench, gpus)) });
        }
    }
    pairs.sort_by_key(|pair| pair.gpus);

    // Their values may be secret.
    let names = std::env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
    let variables = names
        .filter(|name| ["TUTTI_", "NCCL_", "RCCL_", "UCX_"].iter().any(|start| name.starts_with(start)))
        .collect();
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    Host { name, variables, doctor, diagnosis, pairs }
}

/// Every pair once, in rounds in which no GPU has two.
fn rounds(gpus: usize) -> Vec<Vec<[usize; 2]>> {
    let pairs = || (0..gpus).flat_map(|one| (one + 1..gpus).map(move |other| [one, other]));
    let round = |number| Vec::from_iter(pairs().filter(|[one, other]| (one + other) % gpus == number));
    (0..gpus).map(round).filter(|round| !round.is_empty()).collect()
}

#[cfg(test)]
#[test]
fn each_pair_has_one_round_and_shares_no_gpu_there() {
    use std::collections::BTreeSet;
    for gpus in 0..10 {
        let all = rounds(gpus);
        assert!(all.iter().all(|round| BTreeSet::from_iter(round.concat()).len() == 2 * round.len()));
        let pairs = gpus * gpus.saturating_sub(1) / 2;
        assert_eq!((all.concat().len(), BTreeSet::from_iter(all.concat()).len()), (pairs, pairs));
    }
}
