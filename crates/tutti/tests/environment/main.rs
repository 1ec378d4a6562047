//! What a process takes from its environment. Each test runs this binary again, as ranks with variables of their own.

mod child;
mod launchers;
mod set_up;
mod stopped_root;

use std::process::Command;

use child::{all_said, assert_says, free_port, is_parent, start};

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
        ("PMI_PORT=node:1234 PMI_ID=0", "without -pmi-port"),
        ("PMI_RANK=0 PMI_SIZE=2 MPI_LOCALNRANKS=1 MASTER_ADDR=127.0.0.1", "nothing names this job"),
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
