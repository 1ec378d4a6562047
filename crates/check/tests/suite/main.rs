//! Runs each scenario in each set-up that it applies to. A test's ranks live in child processes, so that each has
//! its own environment and CUDA context, and so that a hang or a crash fails only that test.
//!
//! Without a usable GPU, the GPU tests are ignored, unless SUITE_REQUIRE_GPU is set.

mod algorithms;
mod amd;
mod arguments;
mod drop_in;
mod drop_in_pytorch;
mod failures;
mod gpu_memory;
mod guest;
mod heap;
mod in_kernels;
mod lateness;
mod list;
mod mapping;
mod messages;
mod nccl_calls;
mod operators;
mod ordering;
mod recovery;
mod results;
mod separate_gpus;
mod sequences;
mod serving;
mod setups;
mod start_up;
mod transfers;

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use libtest_mimic::{Arguments, Trial};
use setups::{Layout, Setup, Test};
use tutti::{Communicator, UniqueId};
use tutti_check::cuda::is_under_mps;
use tutti_check::{HeldPort, Rig, Team};

/// Names the test that a child runs.
const CHILD: &str = "SUITE_TEST";
/// Only a hang takes this long.
const LIMIT: Duration = Duration::from_secs(300);

fn main() -> ExitCode {
    let tests = list::all();
    if let Ok(name) = std::env::var(CHILD) {
        run_ranks(tests.iter().find(|test| test.name == name).expect("the parent has the same tests"));
        return ExitCode::SUCCESS;
    }

    let mut arguments = Arguments::from_args();
    let gpu = tutti::gpus().map_err(anyhow::Error::from).and_then(|_| is_under_mps());
    match &gpu {
        Err(why) if std::env::var_os("SUITE_REQUIRE_GPU").is_some() => {
            eprintln!("the GPU tests cannot run: {why}");
            return ExitCode::FAILURE;
        }
        Err(why) => eprintln!("the GPU tests are ignored: {why}"),
        // Each test counts on having the GPU to itself.
        Ok(_) => arguments.test_threads = arguments.test_threads.or(Some(1)),
    }
    let can_mount =
        shell("mount -t tmpfs tmpfs /dev/shm").arg("true").output().is_ok_and(|run| run.status.success());
    let is_stand_in = tutti_check::cuda::is_stand_in();
    let gpus = tutti::gpus().map_or(0, |gpus| gpus.len());
    let no_ucx = tutti_check::lacks_ucx().inspect(|why| eprintln!("the UCX tests are ignored: {why}"));
    let trial = |test: Test| {
        // Killing a client of MPS can take the other clients with it.
        let cannot_run = test.setup.gpu
            && gpu
                .as_ref()
                .map_or(true, |under_mps| *under_mps && test.setup.victim.is_some() && !is_stand_in);
        // Across hosts, processes that take turns spend a time slice on each step.
        let needs_mps = test.setup.gpu && test.setup.spans_hosts() && test.setup.victim.is_none();
        let cannot_run = cannot_run || needs_mps && !is_stand_in && !matches!(gpu, Ok(true));
        let cannot_run =
            cannot_run || !is_stand_in && (test.setup.needs_stand_in || test.setup.gpus() > gpus);
        let cannot_run = cannot_run || test.setup.prelude.starts_with("mount") && !can_mount;
        let cannot_run = cannot_run || test.setup.variables.contains(&setups::UCX) && no_ucx.is_some();
        let cannot_run =
            cannot_run || test.setup.variables.contains(&setups::AMD) && tutti::raw::hip_library().is_none();
        Trial::test(test.name.clone(), move || Ok(supervise(&test)?)).with_ignored_flag(cannot_run)
    };
    libtest_mimic::run(&arguments, tests.into_iter().map(trial).collect()).exit_code()
}

/// A shell that runs `prelude`, and then becomes the program that its arguments name.
fn shell(prelude: &str) -> Command {
    let mut command = Command::new(if prelude.starts_with("mount") { "unshare" } else { "env" });
    command.args(prelude.starts_with("mount").then_some("-rm"));
    command.args(["sh", "-ec", &format!("{prelude}\nexec \"$@\""), "sh"]);
    command
}

struct Children(Vec<Child>);

impl Drop for Children {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

fn supervise(test: &Test) -> Result<()> {
    let Setup { layout, ranks, variables, victim, prelude, .. } = &test.setup;
    let (token, start, mut children) = (UniqueId::new()?.to_string(), Instant::now(), Children(Vec::new()));
    let port = HeldPort::new()?;
    for rank in 0..if *layout == Layout::Processes { *ranks } else { 1 } {
        let mut command = shell(prelude);
        command
            .arg(std::env::current_exe()?)
            .env(CHILD, &test.name)
            .env_remove("CUDA_DEVICE_MAX_CONNECTIONS")
            .envs(variables.iter().copied());
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", ranks.to_string()).env("TUTTI_TOKEN", &token);
        command.env("TUTTI_PORT", port.number()?.to_string());
        children.0.push(command.stdin(Stdio::null()).spawn()?);
    }
    while start.elapsed() < LIMIT {
        let mut running = false;
        for (rank, child) in children.0.iter_mut().enumerate() {
            match child.try_wait()? {
                None => running = true,
                Some(status) if *victim == Some(rank) => {
                    ensure!(status.signal() == Some(9) || status.success(), "the victim had {status}")
                }
                Some(status) => ensure!(status.success(), "process {rank} had {status}"),
            }
        }
        if !running {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    bail!("it hung")
}

fn run_ranks(Test { name, setup, scenario }: &Test) {
    // The first failure ends the process, since the other threads would wait for the one that failed.
    let fail = |why: String| -> ! {
        eprintln!("{name}: {why}");
        std::process::exit(1)
    };
    let run = |comm: Option<&Communicator>| {
        let body = || {
            let mut rig =
                Rig::new(Team(comm), setup.ranks, &(0..setup.gpus()).collect::<Vec<_>>(), setup.arena)?;
            scenario(&mut rig, setup)?;
            if setup.victim.is_none() { rig.meet() } else { Ok(()) }
        };
        match std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)) {
            Ok(outcome) => outcome.unwrap_or_else(|error| fail(format!("{error:#}"))),
            Err(_) => fail("panicked".to_owned()),
        }
        Ok(())
    };
    let outcome = match setup.layout {
        Layout::Threads => tutti::spawn(setup.ranks, |comm| run(Some(comm))).map(drop),
        Layout::Processes => Communicator::from_env().and_then(|comm| run(Some(&comm))),
        Layout::Group => run(None),
    };
    outcome.unwrap_or_else(|error| fail(error.to_string()));
}
