//! The host that the benchmark runs on.

use std::collections::BTreeSet;
use std::{fs, thread};

pub(super) fn cpu() -> String {
    let model = tutti::table::cpu_model();
    let cores = thread::available_parallelism().map_or(1, usize::from);
    format!("{model}, {cores} cores, {}", tutti::simd())
}

/// Describes the `used` ones among the GPUs with these `names`.
pub(super) fn gpus(names: &[String], used: &[usize]) -> String {
    let used = BTreeSet::from_iter(used.iter().copied());
    let models = BTreeSet::from_iter(used.iter().map(|&device| &names[device]));
    let describe = |model: &String| {
        let numbers: Vec<_> = used.iter().filter(|&&at| names[at] == *model).map(usize::to_string).collect();
        format!("{model} (GPU {})", numbers.join(", "))
    };
    models.into_iter().map(describe).collect::<Vec<_>>().join(", ")
}

pub(super) fn available_memory() -> Option<usize> {
    let kibibytes: usize = field("/proc/meminfo", "MemAvailable")?.strip_suffix(" kB")?.parse().ok()?;
    kibibytes.checked_mul(1024)
}

fn field(path: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let (_, value) =
        text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name)?;
    Some(value.trim().to_owned())
}
