//! `tutti check`, through its binary.

#[expect(dead_code, reason = "other tests use the rest")]
mod common;

use clap::ValueEnum;
use common::{assert_refused, finish, tutti};
use tutti_check::matrix::{Choice, Matrix};
use tutti_check::spelling;

#[track_caller]
fn assert_passes(flags: &str, cases: usize) {
    let outcome = finish(&mut tutti(&format!("check {flags}")));
    let verdict = format!("all {cases} cases are right, on the CPU");
    assert!(outcome.status == Some(0) && outcome.stderr.contains(&verdict), "{flags}: {outcome:?}");
}

#[test]
fn the_default_selection_passes() {
    // Numbers of ranks and layouts; then protocols, collectives and samples, and the fixed skewed cases.
    // Then, for the layouts with a thread for each rank, the heap's and the serving calls'.
    assert_passes("", 8 * 3 * (4 * 18 * 6 + 9) + 8 * 2 * (4 * 20 * 2 + 2 * 6));
}

#[test]
fn full_takes_every_combination_that_the_filters_leave() {
    // Roots, in place or not, misaligned or not, and protocols.
    assert_passes(
        "--full --ranks 3 --layout processes --collective gather -d u8 --count 5 --buffers mixed",
        3 * 2 * 2 * 4,
    );
}

#[test]
fn posing_hosts_take_every_case() {
    assert_passes("--hosts a,b,b,a,c", 4 * 18 * 6 + 9 + 4 * 20 * 2 + 2 * 6);
    assert_refused("run -n 3 --hosts a,b -- true", "a host for each of the 3 ranks");
}

#[test]
fn under_a_launcher_it_checks_that_job() {
    let outcome =
        finish(&mut tutti(&format!("run -n 2 --hosts a,b -- {} check --collective gather", common::TUTTI)));
    assert!(outcome.status == Some(0) && outcome.stderr.contains("all 32 cases are right"), "{outcome:?}");
}

#[test]
fn a_cases_flags_select_it_alone() {
    for (choice, cases) in Choice::value_variants().iter().zip(Matrix::default().cases(
        3,
        false,
        &[tutti_check::Scope::Stream],
        0,
    )) {
        for case in cases.1.iter().step_by(11) {
            assert_passes(
                &format!("--device cpu --ranks 3 --layout threads --protocol {} {case}", spelling(*choice)),
                1,
            );
        }
    }
}

#[test]
fn senseless_flags_are_explained() {
    assert_refused("check --ranks 8..2", "is empty");
    assert_refused("check --ranks 1..129", "from 1 to 128 ranks");
    assert_refused("check --device cpu --graph", "--graph needs a GPU");
    assert_refused("check --buffers pool", "needs a GPU");
    assert_refused("check --collective all-to-all --in-place", "no case passes these filters");
    assert_refused("check --collective reduce --ranks 2 --root 2", "no case passes these filters");
}
