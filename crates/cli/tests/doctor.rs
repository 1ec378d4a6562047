//! `tutti doctor`, through its binary.

#[expect(dead_code, reason = "other tests use the rest")]
mod common;

use common::{finish, tutti};

/// The lines, with single blanks.
fn report(variables: &[(&str, &str)]) -> (Option<i32>, String) {
    let outcome = finish(tutti("doctor").envs(variables.iter().copied()));
    let lines =
        outcome.stdout.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ") + "\n");
    (outcome.status, lines.collect())
}

#[test]
fn a_machine_without_a_gpu_is_well_and_told_the_cure() {
    let (status, report) = report(&[]);
    let lines = [
        "vector instructions",
        "ok CPU, processes",
        "ok recovery",
        "absent driver",
        "need an NVIDIA GPU",
        "set TUTTI_CACHE_DIR",
        "skipped GPU, threads",
        "\nTutti works on this machine's CPU. It found no GPU.",
    ];
    assert!(!report.contains("problem driver") && !report.contains("problem NVRTC"), "{report}");
    assert!(status == Some(0) && lines.iter().all(|words| report.contains(words)), "{report}");
}

#[test]
fn a_bad_setting_fails_it() {
    for (variable, words) in [
        (("TUTTI_SIMD", "mmx"), "FAILED CPU, threads TUTTI_SIMD=mmx"),
        (("TUTTI_TOKN", "x"), "did you mean TUTTI_TOKEN?"),
    ] {
        let (status, report) = report(&[variable]);
        assert!(status == Some(1) && report.contains(words), "{report}");
        assert!(report.contains("\nTutti does not work here yet. These failed: settings"), "{report}");
    }
}
