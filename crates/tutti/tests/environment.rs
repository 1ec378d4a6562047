//! What a process takes from its environment. Each test runs this binary again, as ranks with variables of their own.

use std::process::{Child, Command, Stdio};

use tutti::{Communicator, Op};

const CHILD: &str = "ENVIRONMENT_TEST";

/// In a child, does what the variable names, prints the outcome, and returns false.
fn is_parent() -> bool {
    let sum = || {
        let comm = Communicator::from_env()?;
        let mut data = [comm.rank() as u32 + 1];
        comm.all_reduce_in_place(&mut data, Op::Sum).map(|()| format!("rank {} has {}", comm.rank(), data[0]))
    };
    let outcome = match std::env::var(CHILD).as_deref() {
        Ok("sum") => sum(),
        Ok("fork") => {
            std::thread::spawn(fork_and_die);
            sum()
        }
        Ok("disagree") => disagree(),
        Ok("subscribe") => {
            tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).init();
            disagree()
        }
        Ok(_) => tutti::check_kernels().map(|()| "found".to_owned()),
        Err(_) => return true,
    };
    println!("{}", outcome.unwrap_or_else(|error| error.to_string()));
    false
}

/// Kills this process during set-up, and leaves a child that has all its sockets.
fn fork_and_die() {
    std::thread::sleep(std::time::Duration::from_secs(2));
    // SAFETY: the child only makes system calls. It ends when the test closes its input.
    unsafe {
        if libc::fork() == 0 {
            libc::read(0, [0u8].as_mut_ptr().cast(), 1);
        }
        libc::raise(libc::SIGKILL);
    }
}

/// After ten good calls, rank 1 makes another than the rest.
fn disagree() -> tutti::Result<String> {
    let call = |comm: &Communicator, op| comm.all_reduce_in_place(&mut [1.0f32; 4], op);
    let ranks = tutti::spawn(3, |comm| {
        (0..10).try_for_each(|_| call(comm, Op::Sum))?;
        call(comm, if comm.rank() == 1 { Op::Max } else { Op::Sum })
    });
    ranks.map(|_| "no error".to_owned())
}

/// Starts the calling test again, after a shell has run `prelude`, with only the blank-separated `variables` set.
fn start(task: &str, prelude: &str, variables: &str) -> Child {
    let test = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new("/bin/sh");
    command.args(["-c", &format!("{prelude}\nexec \"$@\""), "sh"]).arg(std::env::current_exe().unwrap());
    command.args([&test, "--exact", "--nocapture"]).env_clear().env(CHILD, task).env("TUTTI_TIMEOUT", "20");
    command.envs(variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
}

#[track_caller]
fn assert_says(child: Child, words: &str) {
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains(words), "{output:?}");
}

#[test]
fn each_launchers_variables_make_a_job() {
    if !is_parent() {
        return;
    }
    // As under torchrun, whose store listens there.
    let store = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let job = store.local_addr().unwrap().port();
    let launchers = [
        format!("RANK=# WORLD_SIZE=3 LOCAL_WORLD_SIZE=3 MASTER_ADDR=127.0.0.1 MASTER_PORT={job}"),
        format!("RANK=# WORLD_SIZE=3 MASTER_ADDR=127.0.0.1 MASTER_PORT={job} TUTTI_TOKEN=another"),
        format!("OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_SIZE=3 PMIX_NAMESPACE=open-mpi-{job}"),
        format!("PMI_RANK=# PMI_SIZE=3 PMI_JOBID=mpich-{job}"),
        format!(
            "SLURM_PROCID=# SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NUM_NODES=1 SLURM_JOB_ID={job} SLURM_STEP_ID=0"
        ),
    ];
    // All the jobs start at once, and must not mix.
    let ranks = (0..3).flat_map(|rank| launchers.iter().map(move |variables| (rank, variables)));
    let ranks =
        ranks.map(|(rank, variables)| (rank, start("sum", "", &variables.replace('#', &rank.to_string()))));
    for (rank, child) in ranks.collect::<Vec<_>>() {
        assert_says(child, &format!("rank {rank} has 6"));
    }
}

/// A port that is free at an address, unless this machine lacks the address.
fn free_port(ip: &str) -> Option<u16> {
    Some(std::net::TcpListener::bind((ip, 0)).ok()?.local_addr().unwrap().port())
}

/// Starts three ranks that pose as hosts, with `#` in the `variables` as each one's rank.
fn start_hosts(variables: &str) -> [Child; 3] {
    let variables = format!("{variables} TUTTI_HOST_ID=# TUTTI_NET=tcp TUTTI_LOG=info");
    [0, 1, 2].map(|rank| start("sum", "exec 2>&1", &variables.replace('#', &rank.to_string())))
}

#[test]
fn each_launchers_variables_make_a_job_across_hosts() {
    if !is_parent() {
        return;
    }
    for variables in [
        "RANK=# WORLD_SIZE=3 LOCAL_WORLD_SIZE=1 MASTER_ADDR=localhost MASTER_PORT=BEFORE",
        "OMPI_COMM_WORLD_RANK=# OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=1 MASTER_ADDR=127.0.0.1 TUTTI_PORT=FREE",
        "SLURM_PROCID=# SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NUM_NODES=3 SLURM_STEP_NODELIST=127.0.0.[1-3] TUTTI_PORT=FREE",
    ] {
        let port = free_port("127.0.0.1").unwrap();
        let variables =
            variables.replace("FREE", &port.to_string()).replace("BEFORE", &(port - 1).to_string());
        start_hosts(&variables).into_iter().for_each(|child| assert_says(child, " has 6"));
    }
}

#[test]
fn hosts_may_know_the_first_by_different_names() {
    if !is_parent() {
        return;
    }
    let job = format!("WORLD_SIZE=2 TUTTI_NET=tcp TORCHELASTIC_RUN_ID={}", std::process::id());
    ["RANK=0 TUTTI_HOST_ID=a MASTER_ADDR=127.0.0.1", "RANK=1 TUTTI_HOST_ID=b MASTER_ADDR=localhost"]
        .map(|rank| start("sum", "exec 2>&1", &format!("{job} {rank}")))
        .into_iter()
        .for_each(|child| assert_says(child, " has 3"));
}

#[test]
fn ranks_use_the_address_that_reached_the_rendezvous_and_say_so() {
    if !is_parent() {
        return;
    }
    for ip in ["127.0.0.1", "::1"] {
        let Some(port) = free_port(ip) else { return eprintln!("skipped: this machine has no {ip}") };
        let job = format!("RANK=# WORLD_SIZE=3 MASTER_ADDR={ip} TUTTI_PORT={port}");
        for list in ["", "TUTTI_INTERFACE=^eth,en,docker"] {
            for child in start_hosts(&format!("{job} {list}")) {
                let said = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
                assert!(
                    said.contains(&format!("over tcp from {ip} (lo)")) && said.contains(" has 6"),
                    "{said}"
                );
            }
        }
    }
    let job = format!("RANK=# WORLD_SIZE=3 TUTTI_PORT={}", free_port("127.0.0.1").unwrap());
    for (variables, words) in [
        // No resolver is asked for a name like this.
        ("MASTER_ADDR=no..host", "the host `no..host` cannot be found"),
        (
            "MASTER_ADDR=127.0.0.1 TUTTI_INTERFACE=none0",
            "TUTTI_INTERFACE=none0 allows no interface; this host has lo (127.0.0.1)",
        ),
    ] {
        start_hosts(&format!("{job} {variables}")).into_iter().for_each(|child| assert_says(child, words));
    }
}

#[test]
fn ucx_is_used_only_if_every_rank_has_it() {
    if !is_parent() {
        return;
    }
    let job = || format!("WORLD_SIZE=2 TUTTI_PORT={} TUTTI_LOG=info", free_port("127.0.0.1").unwrap());
    for (network, words) in [("", "over tcp"), ("TUTTI_NET=ucx", "UCX cannot be loaded")] {
        let job = job();
        let ranks = ["RANK=0 TUTTI_HOST_ID=a", "RANK=1 TUTTI_HOST_ID=b TUTTI_UCX=/nowhere"];
        ranks
            .map(|rank| start("sum", "exec 2>&1", &format!("{job} {network} {rank}")))
            .into_iter()
            .for_each(|child| assert_says(child, words));
    }
}

#[test]
fn a_bad_environment_is_explained() {
    if !is_parent() {
        return;
    }
    let cases = [
        ("", "start this program with `tutti run"),
        ("RANK=2 WORLD_SIZE=2", "RANK=2 must be below WORLD_SIZE=2"),
        ("RANK=x WORLD_SIZE=2", "RANK=x is not valid"),
        ("RANK=0 WORLD_SIZE=2", "the same MASTER_PORT or TUTTI_TOKEN"),
        ("RANK=0 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2", "spans several hosts"),
        ("RANK=0 WORLD_SIZE=1 TUTTI_PROTOCOL=ring", "inline, staged"),
        ("RANK=0 WORLD_SIZE=1 TUTTI_TIMEOUT=soon", "write a time like"),
        ("RANK=0 WORLD_SIZE=1 TUTTI_NET=pigeon", "use ucx or tcp"),
        ("RANK=0 WORLD_SIZE=2 TUTTI_HOST_ID=a TUTTI_PORT=0", "TUTTI_PORT=0 is not valid"),
        ("RANK=0 WORLD_SIZE=1 TUTTI_LOG=loud", "TUTTI_LOG=loud is not valid"),
        ("RANK=0 WORLD_SIZE=1 TUTTI_GPU_ARCH=hopper", "TUTTI_GPU_ARCH=hopper is not valid"),
        ("RANK=0 WORLD_SIZE=1 TUTTI_MAX_SCRATCH=lots", "`lots` is not a size"),
        ("RANK=0 WORLD_SIZE=1 TUTTI_SIMD=mmx", "this CPU has"),
    ];
    let token = format!("TUTTI_TOKEN={}", std::process::id());
    for (variables, words) in cases {
        let token = if variables.contains("SIZE=1") { &token } else { "" };
        assert_says(start("sum", "", &format!("{variables} {token}")), words);
    }
    assert_says(
        start("sum", "ulimit -f 1", &format!("RANK=0 WORLD_SIZE=1 {token}")),
        "`ulimit -f` forbids it",
    );
    assert_says(start("kernels", "", "TUTTI_NVRTC=/nowhere/libnvrtc.so"), "pip install nvidia-cuda-nvrtc");
}

/// What the child writes to either stream.
fn all_said(task: &str, variables: &str) -> String {
    String::from_utf8(start(task, "exec 2>&1", variables).wait_with_output().unwrap().stdout).unwrap()
}

#[test]
fn a_mistyped_variable_is_reported_once() {
    if !is_parent() {
        return;
    }
    let said = all_said("disagree", "TUTTI_TIMOUT=5 tutti_log=info TUTTI_BANANAS=1");
    for words in [
        "TUTTI_TIMOUT is set, but means nothing to Tutti; did you mean TUTTI_TIMEOUT?",
        "did you mean TUTTI_LOG?",
        "the variables are",
    ] {
        assert_eq!(said.matches(words).count(), 1, "{said}");
    }
}

#[test]
fn a_failure_logs_each_ranks_last_calls() {
    if !is_parent() {
        return;
    }
    let calls = |last| {
        (4..=10).map(|call| format!("    call {call}: all_reduce(sum, f32 x 4)\n")).collect::<String>()
            + &format!("    call 11: all_reduce({last}, f32 x 4)\n")
    };
    let history =
        format!("  last calls of ranks 0 and 2:\n{}  last calls of rank 1:\n{}", calls("sum"), calls("max"));
    let (each_call, ready) = ("rank 2, call 3: all_reduce(sum, f32 x 4)", "rank 2 of 3 is ready");
    for (task, variables, expected) in [
        ("disagree", "", [0, 0, 0]),
        ("disagree", "TUTTI_LOG=error", [1, 0, 0]),
        ("disagree", "TUTTI_LOG=Info", [1, 1, 0]),
        ("disagree", "TUTTI_LOG=debug", [1, 1, 1]),
        ("subscribe", "", [1, 1, 1]),
    ] {
        let said = all_said(task, variables);
        assert_eq!(
            [&*history, ready, each_call].map(|words| said.matches(words).count()),
            expected,
            "{task} {variables}: {said}"
        );
    }
}

#[test]
fn a_profiler_sees_a_range_for_each_call() {
    if !is_parent() {
        return;
    }
    let library = format!("{}/profiler.so", env!("CARGO_TARGET_TMPDIR"));
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/profiler.c");
    assert!(
        Command::new("cc").args(["-shared", "-fPIC", "-o", &library, source]).status().unwrap().success()
    );
    let said = all_said("disagree", &format!("NVTX_INJECTION64_PATH={library}"));
    let counts = ["push tutti all_reduce(sum, f32 x 4)\n", "push tutti all_reduce(max, f32 x 4)\n", "pop\n"]
        .map(|line| said.matches(line).count());
    assert_eq!(counts, [32, 1, 33], "{said}");
}

#[test]
fn a_forked_child_does_not_hide_a_death_in_set_up() {
    if !is_parent() {
        return;
    }
    let variables = |rank| format!("RANK={rank} WORLD_SIZE=3 TUTTI_TOKEN=fork{}", std::process::id());
    let (survivor, mut victim) = (start("sum", "", &variables(0)), start("fork", "", &variables(1)));
    assert_says(survivor, "set-up: rank 1 died");
    assert!(!victim.wait().unwrap().success());
}
