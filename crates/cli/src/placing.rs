//! Where ranks run, as the commands let users say.

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;

use crate::launch::parse_ranks;
use crate::process::set_if_unset;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Device {
    Cpu,
    Gpu,
}

#[derive(Clone, Copy, PartialEq, Hash, ValueEnum)]
pub(crate) enum Layout {
    /// A thread for each rank
    Threads,
    /// A process for each rank
    Processes,
    /// One thread calls for all ranks, in a group
    Group,
}

/// The GPUs that the user has listed, or else all that were `seen`.
pub(crate) fn chosen(listed: &[usize], seen: usize) -> Vec<usize> {
    if listed.is_empty() { (0..seen).collect() } else { listed.to_vec() }
}

/// The variable that gives each thread's stream a hardware queue of its own. Streams that share one of CUDA's 8
/// cannot wait for each other.
pub(crate) const QUEUES: &str = "CUDA_DEVICE_MAX_CONNECTIONS";

/// The names of the GPUs, or none if the run is on the CPU. `gpu_flags` are further flags that need a GPU, and
/// whether each was given.
pub(crate) fn usable_gpus(
    device: Option<Device>,
    devices: &[usize],
    gpu_flags: &[(&str, bool)],
    needs_queues: bool,
    notes: &mut Vec<String>,
) -> Result<Vec<String>> {
    let own = [("--device gpu", device == Some(Device::Gpu)), ("--devices", !devices.is_empty())];
    let gpu_flag = own.iter().chain(gpu_flags).find_map(|(flag, given)| given.then_some(flag));
    if device == Some(Device::Cpu) {
        return gpu_flag.map_or(Ok(Vec::new()), |flag| bail!("{flag} needs a GPU; drop it or --device cpu"));
    }

    let queues = needs_queues.then(|| set_if_unset(QUEUES, "32"));
    // A user who asks for the GPU may have the kernels in the cache, and hears of it otherwise.
    let kernels = || if gpu_flag.is_some() { Ok(()) } else { tutti::check_kernels() };
    match (tutti::gpus().and_then(|gpus| kernels().map(|()| gpus)), gpu_flag) {
        (Ok(gpus), _) => {
            if let Some(missing) = devices.iter().find(|&&device| device >= gpus.len()) {
                bail!("--devices names GPU {missing}, but the GPUs here are 0 to {}", gpus.len() - 1);
            }
            notes.extend(queues.flatten().map(|setting| format!("set {setting}")));
            Ok(gpus.into_iter().map(|gpu| gpu.name).collect())
        }
        (Err(why), Some(flag)) => Err(why).context(format!("{flag} needs a GPU")),
        (Err(why), None) => {
            notes.push(format!("running on the CPU, as no GPU is usable: {why}"));
            Ok(Vec::new())
        }
    }
}

pub(crate) fn parse_rank_counts(text: &str) -> Result<Vec<usize>> {
    let range = |item: &str| {
        let (first, last) = item.split_once("..").unwrap_or((item, item));
        let first = parse_ranks(first.trim())?;
        let last = parse_ranks(last.trim().trim_start_matches('='))?;
        ensure!(first <= last, "the range {item} is empty");
        Ok(first..=last)
    };
    Ok(text.split(',').map(range).collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}

/// As a flag takes it.
pub(crate) fn list(numbers: &[usize]) -> String {
    numbers.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
}

/// The note for an -n without --ranks. In `tutti run` and mpirun, -n is the number of ranks.
pub(crate) fn not_ranks(calls: u32) -> String {
    format!("-n {calls} is the calls in each batch; --ranks sets the number of ranks")
}
