//! `tutti report` on the CPU.

#[expect(dead_code, reason = "other tests use the rest")]
mod common;

use std::fs;
use std::path::Path;
use std::process::Command;

use common::{Outcome, TUTTI, assert_refused, finish, tutti};
use serde_json::Value;

/// Also the page, and the JSON.
fn report(command: &mut Command, name: &str) -> (Outcome, String, Value) {
    let page = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("a report {name}.html"));
    let files = [page.clone(), page.with_extension("json")];
    files.iter().for_each(|file| _ = fs::remove_file(file));
    let outcome = finish(command.args(["-e", "1K", "--output"]).arg(&page));
    let [page, json] = files.map(|file| fs::read_to_string(file).unwrap_or_else(|_| panic!("{outcome:?}")));
    (outcome, page, serde_json::from_str(&json).unwrap())
}

#[test]
fn it_has_plots_and_a_verdict_and_no_secret() {
    let secrets = [("TUTTI_TOKEN", "0123secret456789"), ("NCCL_PASSWORD", "secret"), ("CLOUD_KEY", "secret")];
    let markup = [("NCCL_<script>", "1"), ("TUTTI_CACHE_DIR", "/proc/<script>")];
    let (outcome, page, json) = report(tutti("report").envs(secrets).envs(markup), "alone");
    assert!(outcome.status == Some(0) && outcome.stdout.starts_with("Every result was right"), "{outcome:?}");
    assert_eq!((&json["passed"], page.matches("<svg").count()), (&Value::Bool(true), 6));
    let all_reduce = &json["benchmarks"][0];
    assert_eq!((&all_reduce["op"], &all_reduce["results"][1]["bytes"]), (&"all_reduce".into(), &1024.into()));
    assert!(page.contains("NCCL_&lt;script&gt;") && !page.contains("<script") && !page.contains(" src="));
    assert!(!page.contains("secret") && !json.to_string().contains("secret"));
}

#[test]
fn under_a_launcher_it_covers_every_host() {
    let (outcome, page, json) =
        report(&mut tutti(&format!("run -n 3 --hosts 0,0,1 -- {TUTTI} report")), "of hosts");
    assert_eq!((outcome.status, outcome.stdout.lines().count()), (Some(0), 2), "{outcome:?}");
    assert_eq!((&json["ranks"], json["hosts"].as_array().unwrap().len()), (&3.into(), 2));
    assert!(page.contains("with 3 ranks") && page.contains("across 2 hosts"));
}

#[test]
fn a_failed_step_is_reported_and_the_rest_still_run() {
    let (outcome, page, json) = report(tutti("report").env("TUTTI_TOKN", "secret"), "that fails");
    assert!(outcome.status == Some(1) && outcome.stdout.starts_with("1 of 8 steps failed"), "{outcome:?}");
    assert!(
        json["passed"] == false && page.contains("did you mean TUTTI_TOKEN?") && !page.contains("secret")
    );
    assert_eq!(page.matches("<svg").count(), 6);
}

#[test]
fn a_bad_file_is_refused_at_once() {
    assert_refused("report --output /none/report.html", "cannot write /none/report.html");
    assert_refused("report --output report.json", "ends in .html");
}

#[test]
fn a_rank_that_ends_early_is_named_in_what_was_found() {
    // Rank 1 makes the job's communicator as a report's rank would, and then ends.
    let script = format!(
        "if [ $RANK = 1 ]; then exec {TUTTI} bench barrier --device cpu; fi; exec {TUTTI} report \"$@\""
    );
    let mut command = tutti("run -n 2 --tolerate 1 -- sh -c");
    let (outcome, page, json) =
        report(command.args([&script, "sh"]).env("TUTTI_TIMEOUT", "2s"), "that is cut short");
    assert!(json["passed"] == false && json["hosts"].as_array().unwrap().len() == 1, "{outcome:?}");
    assert!(
        page.contains("<h2>Failures") && json["checks"][0]["failure"].as_str().unwrap().contains("rank "),
        "{json}"
    );
}
