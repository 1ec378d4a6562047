//! All that a report says, and the verdict that follows from it. The JSON is this as it stands.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tutti_plan::name_bytes;

use super::step::Step;
use crate::bench::Fields;
use crate::doctor::Diagnosis;

#[derive(Default, Serialize)]
pub(super) struct Findings {
    pub(super) version: &'static str,
    pub(super) passed: bool,
    /// Sentences, of which the first says whether all passed.
    pub(super) verdict: Vec<String>,
    pub(super) notes: Vec<String>,
    pub(super) seconds: u64,
    pub(super) ranks: usize,
    pub(super) hosts: Vec<Host>,
    /// That of every collective on all ranks, and any failure of the report itself.
    pub(super) checks: Vec<Step>,
    pub(super) benchmarks: Vec<Benchmark>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Host {
    pub(super) name: String,
    /// The names of those that are set, and concern Tutti or its peers.
    pub(super) variables: Vec<String>,
    pub(super) doctor: Step,
    pub(super) diagnosis: Diagnosis,
    pub(super) pairs: Vec<Pair>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Pair {
    pub(super) gpus: [usize; 2],
    pub(super) check: Step,
    pub(super) benchmark: Benchmark,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Benchmark {
    #[serde(flatten)]
    pub(super) step: Step,
    #[serde(flatten)]
    pub(super) run: Run,
}

/// The part of `tutti bench`'s JSON that a report uses.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Run {
    op: String,
    graph: bool,
    shared_gpu: bool,
    hardware: String,
    nccl_version: Option<String>,
    pub(super) notes: Vec<String>,
    pub(super) results: Vec<Fields>,
}

impl Benchmark {
    pub(super) fn new(mut step: Step) -> Self {
        Self { run: step.parse(), step }
    }
}

impl Run {
    pub(super) fn has_wrong_results(&self) -> bool {
        self.results.iter().any(|row| figure(row, "wrong").is_some_and(|wrong| wrong > 0.0))
    }

    pub(super) fn title(&self) -> String {
        self.op.replace('_', "-") + if self.graph { " from a graph" } else { "" }
    }
}

pub(super) fn figure(row: &Fields, column: &str) -> Option<f64> {
    row.get(column)?.as_f64()
}

pub(super) fn size(row: &Fields) -> String {
    name_bytes(figure(row, "bytes").unwrap_or_default() as u64)
}

impl Findings {
    pub(super) fn new(ranks: usize) -> Self {
        Self { version: env!("CARGO_PKG_VERSION"), ranks, ..Self::default() }
    }

    /// Gives the verdict.
    pub(super) fn conclude(&mut self, time: Duration) {
        let ranks = self.ranks;
        let (failed, steps) = (self.failures().count(), self.steps().count());
        let runs = Vec::from_iter(self.benchmarks.iter().map(|benchmark| &benchmark.run));
        let hardware = runs
            .iter()
            .find(|run| !run.hardware.is_empty())
            .map_or(String::new(), |run| format!(" on {}", run.hardware));
        let hosts =
            if self.hosts.len() > 1 { format!(", across {} hosts", self.hosts.len()) } else { String::new() };
        let mut verdict = vec![match failed {
            0 => format!("Every result was right, with {ranks} ranks{hardware}{hosts}."),
            _ => format!("{failed} of {steps} steps failed, with {ranks} ranks{hardware}{hosts}."),
        }];
        verdict.extend(comparison(&runs));
        if runs.iter().any(|run| run.shared_gpu) {
            verdict
                .push("Ranks shared a GPU, so these times say nothing about links between GPUs.".to_owned());
        }
        (self.passed, self.verdict, self.seconds) = (failed == 0, verdict, time.as_secs());
    }

    fn steps(&self) -> impl Iterator<Item = &Step> {
        let of_hosts = self.hosts.iter().flat_map(|host| {
            [&host.doctor]
                .into_iter()
                .chain(host.pairs.iter().flat_map(|pair| [&pair.check, &pair.benchmark.step]))
        });
        of_hosts.chain(&self.checks).chain(self.benchmarks.iter().map(|benchmark| &benchmark.step))
    }

    /// Each failed step's command, and why.
    pub(super) fn failures(&self) -> impl Iterator<Item = (&str, &str)> {
        self.steps().filter_map(|step| Some((&*step.command, step.failure.as_deref()?)))
    }
}

/// Two sentences on the times beside NCCL's, if there are any.
fn comparison(runs: &[&Run]) -> Option<String> {
    let version = runs.iter().find_map(|run| run.nccl_version.as_ref())?;
    let rows = runs.iter().flat_map(|run| run.results.iter().map(move |row| (run, row)));
    let mut ratios = Vec::from_iter(rows.filter_map(|(run, row)| Some((figure(row, "ratio")?, run, row))));
    ratios.sort_by(|one, other| one.0.total_cmp(&other.0));
    let (least, run, row) = ratios.first()?;
    let mean = (ratios.iter().map(|(ratio, ..)| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
    Some(format!(
        "Tutti was faster than NCCL {version} in {} of {} measurements, and {mean:.2} times as fast in their geometric mean. \
         Its worst was {} of {}, at {least:.2} times NCCL's speed.",
        ratios.iter().filter(|(ratio, ..)| *ratio > 1.0).count(),
        ratios.len(),
        run.title(),
        size(row),
    ))
}

#[cfg(test)]
#[test]
fn the_comparison_counts_losses_and_names_the_worst() {
    let row = |bytes: u64, ratio: f64| {
        Fields::from_iter([("bytes".into(), bytes.into()), ("ratio".into(), ratio.into())])
    };
    let results = vec![row(256, 4.0), row(1024, 0.5), row(4096, 4.0)];
    let run = Run { op: "all_gather".into(), nccl_version: Some("2.32.7".into()), results, ..Run::default() };
    let text = comparison(&[&Run::default(), &run]).unwrap();
    assert!(
        text.contains("in 2 of 3 measurements, and 2.00 times") && text.contains("all-gather of 1K, at 0.50"),
        "{text}"
    );
}
