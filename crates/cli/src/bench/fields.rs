//! What the results say, as named values that any format can print.

use serde_json::{Map, Value};
use tutti_check::{Case, Scope, Variant, spelling};

use super::collective;
use super::job::Job;
use super::measure::{Measurement, percentile};
use super::nccl::Nccl;
use super::settings::Settings;

pub(crate) type Fields = Map<String, Value>;

macro_rules! fields {
    ($($name:literal: $value:expr),* $(,)?) => {
        Fields::from_iter([$(($name.to_owned(), Value::from($value))),*])
    };
}

pub(super) use fields;

/// What holds for the whole run.
pub(super) struct Header {
    /// What was run. The CSV repeats it in every row.
    pub(super) setup: Fields,
    /// What it ran on.
    pub(super) system: Fields,
    /// Both of those, for people.
    pub(super) prose: Vec<String>,
}

pub(super) fn header(settings: &Settings, job: &Job, nccl: Option<&Nccl>) -> Header {
    let Settings { flags, ranks, hardware, .. } = settings;
    let version = env!("CARGO_PKG_VERSION");
    let name = collective::name(settings.collective);
    let layout = spelling(settings.layout);
    let buffers = spelling(settings.buffers());
    let [ready_ms, duplicate_ms] =
        [job.ready_seconds, job.duplicate_seconds].map(|seconds| rounded(seconds * 1e3));
    let scratch_bytes = job.comms[0].scratch_bytes();

    let modes = [(flags.in_place, ", in place"), (flags.graph, ", from a graph"), (flags.busy, ", busy")];
    let mut modes: String = modes.into_iter().filter_map(|(on, mode)| on.then_some(mode)).collect();
    modes.extend(settings.collective.is_uneven().then(|| format!(", {} shards", spelling(flags.pattern))));
    modes.extend((flags.variant != Variant::Plain).then(|| format!(", {}", spelling(flags.variant))));
    modes.extend(
        (flags.scope != Scope::Stream).then(|| format!(", by a {} in a kernel", spelling(flags.scope))),
    );
    let mut prose = vec![
        format!("tutti {version} {name}: {ranks} ranks ({layout}), {buffers} buffers{modes}"),
        format!("on {hardware}"),
        format!(
            "ready in {ready_ms:.1} ms and duplicated in {duplicate_ms:.1}, with {} KiB of scratch for each rank",
            scratch_bytes >> 10
        ),
    ];
    let hosts = (0..*ranks).filter_map(|rank| job.comms[0].host_of(rank)).max().map_or(1, |last| last + 1);
    prose.extend(job.comms[0].network().map(|network| format!("across {hosts} hosts, over {network}")));
    if job.shares_gpu() {
        prose.push("ranks share a GPU: these figures say nothing about links between GPUs".to_owned());
    }
    prose.extend(nccl.map(|nccl| format!("against NCCL {}; a ratio above 1 favours Tutti", nccl.version())));

    let setup = fields! {
        "op": name,
        "ranks": *ranks,
        "device": if settings.on_gpu() { "gpu" } else { "cpu" },
        "shared_gpu": job.shares_gpu(),
        "layout": layout,
        "buffers": buffers,
        "in_place": flags.in_place,
        "graph": flags.graph,
        "busy": flags.busy,
        "variant": spelling(flags.variant),
        "pattern": spelling(flags.pattern),
        "scope": spelling(flags.scope),
    };
    let system = fields! {
        "version": version,
        "hardware": hardware.as_str(),
        "ready_ms": ready_ms,
        "duplicate_ms": duplicate_ms,
        "scratch_bytes": scratch_bytes,
        "nccl_version": nccl.map(Nccl::version),
    };
    Header { setup, system, prose }
}

/// Every row of a run has the same names.
pub(super) fn row(settings: &Settings, case: &Case, measured: &Measurement) -> Fields {
    let Measurement { tutti, route, singles, nccl, .. } = measured;
    let algbw = case.bytes(settings.ranks) as f64 / tutti.per_call / 1e9;
    let mut row = fields! {
        "bytes": case.bytes(settings.ranks),
        "count": case.count,
        "type": case.dtype.to_string(),
        "redop": if case.collective.reduces() { case.op.to_string() } else { "none".to_owned() },
        "time_us": micros(tutti.per_call),
        "algbw_gbs": rounded(algbw),
        "busbw_gbs": rounded(algbw * collective::bus_factor(case.collective, settings.ranks)),
        "first_us": micros(tutti.first_call),
        "min_us": micros(singles[0]),
        "mean_us": micros(singles.iter().sum::<f64>() / singles.len() as f64),
        "p50_us": micros(percentile(singles, 50)),
        "p99_us": micros(percentile(singles, 99)),
        "max_us": micros(percentile(singles, 100)),
    };
    if let Some((host, launch)) = measured.host_and_launch {
        row.extend(fields! { "host_us": micros(host), "launch_us": micros(launch) });
    }
    if let Some(floor) = measured.floor {
        row.extend(fields! { "floor_us": micros(floor) });
    }
    if settings.flags.against.is_some() {
        row.extend(fields! {
            "nccl_us": nccl.as_ref().map(|nccl| micros(nccl.per_call)),
            "ratio": nccl.as_ref().map(|nccl| rounded(nccl.per_call / tutti.per_call)),
            "nccl_wrong": nccl.as_ref().and_then(|nccl| nccl.wrong),
        });
    }
    row.extend(fields! {
        "calls": tutti.calls,
        "wrong": tutti.wrong,
        "protocol": route.as_ref().map(|route| route.protocol.to_string()),
        "placement": route.as_ref().map(|route| route.placement.to_string()),
    });
    row
}

pub(super) fn micros(seconds: f64) -> f64 {
    rounded(seconds * 1e6)
}

pub(super) fn rounded(value: f64) -> f64 {
    (value * 1e3).round() / 1e3
}
