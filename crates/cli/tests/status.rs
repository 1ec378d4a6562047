//! `tutti status`, beside jobs of `tutti bench`.

#[expect(dead_code, reason = "other tests use the rest")]
mod common;

use common::{Running, TUTTI, eventually, finish, tutti};
use rustix::process::{Pid, Signal, kill_process};

/// The lines on the job whose command has this number of calls.
fn status_of(calls: u32) -> String {
    let outcome = finish(&mut tutti("status"));
    let job = outcome.stdout.split("job of process").filter(|job| job.contains(&format!("-n {calls}")));
    job.collect()
}

fn process_of(status: &str, rank: usize) -> Option<Pid> {
    let (_, rest) = status.split_once(&format!("rank {rank} (process "))?;
    Pid::from_raw(rest.split_once(')')?.0.parse().ok()?)
}

#[test]
fn it_names_a_stopped_rank_and_those_that_wait_for_it() {
    for (calls, hosts) in [(4_000_000_001, ""), (4_000_000_002, "--hosts 0,0,1")] {
        let mut command =
            tutti(&format!("run -n 3 {hosts} -- tutti bench all-reduce -n {calls} --device cpu --sizes 12"));
        let folder = std::path::Path::new(TUTTI).parent().unwrap();
        let job = Running::start(command.env("PATH", folder));
        eventually("the job runs", || {
            let status = status_of(calls);
            status.contains("all_reduce(sum, f32 x 3)") && process_of(&status, 2).is_some()
        });
        let victim = process_of(&status_of(calls), 2).unwrap();
        kill_process(victim, Signal::STOP).unwrap();
        eventually("both others wait for rank 2", || {
            let status = status_of(calls);
            let blames = |rank| {
                let start = format!("    rank {rank} (process ");
                status
                    .lines()
                    .any(|line| line.starts_with(&start) && line.ends_with("for rank 2, alive but stopped"))
            };
            blames(0)
                && blames(1)
                && status.contains(&format!("rank 2 (process {}) is stopped", victim.as_raw_pid()))
        });
        assert_eq!(status_of(calls).contains("3 ranks, 2 on this host"), !hosts.is_empty());

        // Being looked at has done the job no harm.
        let stuck = status_of(calls);
        let last_call = stuck
            .lines()
            .find(|line| line.contains("waits in") && line.contains("f32 x 3"))
            .map(str::to_owned);
        kill_process(victim, Signal::CONT).unwrap();
        eventually("the job goes on", || {
            last_call.as_ref().is_none_or(|line| !status_of(calls).contains(line))
        });
        assert!(!status_of(calls).contains("has failed") && process_of(&status_of(calls), 2) == Some(victim));
        drop(job);
        eventually("the job is no longer listed", || status_of(calls).is_empty());
    }
}
