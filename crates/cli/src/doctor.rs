//! `tutti doctor`: says what this machine offers, and tries each path on it.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tutti::{Communicator, Diagnostic, ErrorKind, Op};

use crate::process::{explain, print};

/// What each path runs: both kernels and all three protocols, on a few cases.
pub(crate) const SAMPLE: &str =
    "check --collective all-reduce,send-receive -d f32 --variant plain --buffers plain,symmetric";

/// Each path's name, whether it needs a GPU, its layout, and the value of `TUTTI_GPU_LINK` that chooses it.
const PATHS: [(&str, bool, &str, Option<&str>); 7] = [
    ("CPU, threads", false, "threads", None),
    ("CPU, processes", false, "processes", None),
    ("GPU, threads", true, "threads", None),
    ("GPU, processes", true, "processes", None),
    ("GPU, group", true, "group", None),
    ("GPU, peer access", true, "threads", Some("peer")),
    ("GPU, host memory", true, "threads", Some("host")),
];

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// Print one JSON document at the end
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Mark {
    Ok,
    /// The machine lacks it, and calls on the CPU do not need it.
    Absent,
    Skipped,
    /// Something may be slow, or fail later.
    Problem,
    Failed,
}

impl Mark {
    pub(crate) fn name(self) -> &'static str {
        ["ok", "absent", "skipped", "problem", "FAILED"][self as usize]
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Line {
    pub(crate) mark: Mark,
    pub(crate) subject: String,
    pub(crate) text: String,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Diagnosis {
    pub(crate) lines: Vec<Line>,
    /// The names of the GPUs, by their ordinals.
    pub(crate) gpus: Vec<String>,
    pub(crate) is_amd: bool,
    /// From each GPU to each other.
    pub(crate) links: Vec<Vec<Option<String>>>,
    pub(crate) verdict: String,
}

/// The status is 1 if a setting is bad, or a path that should work does not.
pub(crate) fn run(flags: &Flags) -> Result<u8> {
    let gpus = Vec::from_iter(tutti::gpus().into_iter().flatten().map(|gpu| gpu.name));
    let mut lines = Vec::new();
    let mut add = |mark: Mark, subject: &str, text: String| {
        let printed = format!("{:<8}{subject:<18}{text}\n", mark.name());
        lines.push(Line { mark, subject: subject.to_owned(), text });
        if flags.json { Ok(()) } else { print(printed.as_bytes()) }
    };
    for Diagnostic { subject, outcome, .. } in tutti::diagnose() {
        let mark = match &outcome {
            Ok(_) => Mark::Ok,
            Err(_) if subject == "settings" => Mark::Failed,
            Err(_) if gpus.is_empty() && subject == "kernel cache" => Mark::Absent,
            Err(why) if gpus.is_empty() && why.kind() == ErrorKind::Unavailable && subject != "network" => {
                Mark::Absent
            }
            Err(_) => Mark::Problem,
        };
        add(mark, &subject, outcome.unwrap_or_else(|why| why.to_string()))?;
    }
    let judge = |outcome: Result<()>| {
        outcome.map_or_else(
            |why| (Mark::Failed, explain(&why)),
            |()| (Mark::Ok, "the self-test passes".to_owned()),
        )
    };
    let (mark, text) = judge(recover());
    add(mark, "recovery", text)?;
    for (name, needs_gpu, layout, link) in PATHS {
        let (mark, text) = match needs_gpu {
            true if gpus.is_empty() => (Mark::Skipped, "no GPU is usable".to_owned()),
            // With a rank on each GPU, an all-reduce uses every pair's link.
            true => judge(check("gpu", gpus.len().max(2), layout, link)),
            false => judge(check("cpu", 2, layout, link)),
        };
        add(mark, name, text)?;
    }

    let has_failed = lines.iter().any(|line| line.mark == Mark::Failed);
    let links_of =
        |from| (0..gpus.len()).map(|to| (from != to).then(|| tutti::describe_link(from, to).ok())?).collect();
    let diagnosis = Diagnosis {
        is_amd: !gpus.is_empty() && tutti_check::hip::is_amd(),
        verdict: verdict(&lines, gpus.len()),
        links: (0..gpus.len()).map(links_of).collect(),
        lines,
        gpus,
    };
    let end = if flags.json {
        serde_json::to_string_pretty(&diagnosis)?
    } else {
        format!("\n{}", diagnosis.verdict)
    };
    print(format!("{end}\n").as_bytes()).map(|()| has_failed.into())
}

fn verdict(lines: &[Line], gpus: usize) -> String {
    let marked =
        |mark| Vec::from_iter(lines.iter().filter(|line| line.mark == mark).map(|line| &*line.subject));
    let works = match gpus {
        0 => "Tutti works on this machine's CPU. It found no GPU.".to_owned(),
        1 => "Tutti works on this machine's CPU and its GPU.".to_owned(),
        _ => format!("Tutti works on this machine's CPU and its {gpus} GPUs."),
    };
    match (marked(Mark::Failed), marked(Mark::Problem)) {
        (failed, _) if !failed.is_empty() => {
            format!("Tutti does not work here yet. These failed: {}.", failed.join("; "))
        }
        (_, problems) if !problems.is_empty() => format!("{works} Look at these: {}.", problems.join("; ")),
        _ => works,
    }
}

/// In a process of its own, so that a crash of the driver ends only that path.
fn check(device: &str, ranks: usize, layout: &str, link: Option<&str>) -> Result<()> {
    let arguments = format!("{SAMPLE} --device {device} --ranks {ranks} --layout {layout}");
    let mut command = Command::new(crate::process::program()?);
    command
        .args(arguments.split(' '))
        .envs(link.map(|link| ("TUTTI_GPU_LINK", link)))
        .env("TUTTI_LOG", "off");
    let output = command.stdin(Stdio::null()).output().context("cannot start it")?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        let cause = said.lines().find(|line| !line.starts_with("tutti: set ")).unwrap_or("it said nothing");
        bail!("{}; `tutti {arguments}` repeats this", cause.trim_start_matches("tutti: "));
    }
    Ok(())
}

/// One of three ranks leaves, and the others name it, shrink and go on.
fn recover() -> Result<()> {
    let mut ranks = Communicator::local(3)?;
    ranks.remove(1);
    let outcomes = tutti_check::on_each(&ranks, |comm| {
        let named = comm.barrier().err().map(|error| error.ranks().to_vec());
        let mut sum = [comm.rank() as u32 + 1];
        comm.shrink()?.all_reduce_in_place(&mut sum, Op::Sum).map(|()| (named, sum))
    })?;
    ensure!(outcomes == [(Some(vec![1]), [4]), (Some(vec![1]), [4])], "the survivors got {outcomes:?}");
    Ok(())
}
