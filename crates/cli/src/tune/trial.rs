//! One measurement: a run of `tutti bench`, which also checks every result.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tutti_check::{Collective, spelling};
use tutti_plan::{Overrides, Placement};

use crate::placing::{Layout, list};

pub(super) struct Bench<'a> {
    pub(super) ranks: usize,
    pub(super) layout: Layout,
    /// Empty on the CPU.
    pub(super) devices: &'a [usize],
    pub(super) iters: Option<u32>,
}

impl Bench<'_> {
    /// The placement of these ranks, and whether their large calls go direct.
    pub(super) fn route(&self) -> Result<(Placement, bool)> {
        let rows = self.run(
            Collective::AllReduce,
            Overrides { inline_up_to: Some(0), ..Overrides::default() },
            &[1024],
        )?;
        let text =
            |name| rows.first().and_then(|row| row[name].as_str()).context("the benchmark gave no route");
        let placement = text("placement")?.parse()?;
        ensure!(
            placement != Placement::Fused,
            "these threads' calls share one launch, which has nothing to tune"
        );
        Ok((placement, text("protocol")? == "direct"))
    }

    pub(super) fn times(
        &self,
        collective: Collective,
        overrides: Overrides,
        sizes: &[usize],
    ) -> Result<Vec<f64>> {
        let rows = self.run(collective, overrides, sizes)?;
        rows.iter().map(|row| row["time_us"].as_f64().context("the benchmark gave no time")).collect()
    }

    fn run(&self, collective: Collective, overrides: Overrides, sizes: &[usize]) -> Result<Vec<Value>> {
        let mut command = Command::new(crate::process::program()?);
        command.args(["bench", &spelling(collective), "--format", "json", "--sizes", &list(sizes)]);
        command.args(["--ranks", &self.ranks.to_string(), "--layout", &spelling(self.layout)]);
        command.args(self.iters.map(|calls| format!("--iters={calls}")));
        match self.devices {
            [] => command.args(["--device", "cpu"]),
            devices => command.args(["--graph", "--devices", &list(devices)]),
        };
        command
            .env("TUTTI_TABLE", "off")
            .env("TUTTI_TUNING", overrides.to_string())
            .env_remove("TUTTI_PROTOCOL");
        let output = command.stdin(Stdio::null()).output().context("cannot start the benchmark")?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "the benchmark failed with TUTTI_TUNING={overrides}\n{}",
            complaint.trim_end()
        );
        let document: Value =
            serde_json::from_slice(&output.stdout).context("cannot read the benchmark's results")?;
        document["results"].as_array().cloned().context("the benchmark gave no results")
    }
}
