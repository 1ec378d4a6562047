//! What the flags leave open: the device, the ranks and the sizes.

use std::iter::successors;

use anyhow::{Result, bail, ensure};
use tutti::Launched;
use tutti_check::{Arguments, Case, Collective, Kind, Pattern, Scope, Variant, spelling};

use super::flags::Flags;
use super::machine;
use crate::placing::{self, Layout};

pub(super) struct Settings<'a> {
    pub(super) flags: &'a Flags,
    pub(super) collective: Collective,
    pub(super) ranks: usize,
    pub(super) layout: Layout,
    /// This process's place, if it is one rank of a launcher's job.
    pub(super) launched: Option<Launched>,
    /// The GPUs that the ranks take in turn; empty on the CPU.
    pub(super) devices: Vec<usize>,
    pub(super) hardware: String,
    pub(super) cases: Vec<Case>,
    /// What was decided for the user.
    pub(super) notes: Vec<String>,
}

impl<'a> Settings<'a> {
    /// This may set variables and start CUDA, so it comes before any thread. It creates no context.
    pub(super) fn resolve(flags: &'a Flags, collective: Collective) -> Result<Self> {
        let launched = launcher(flags)?;
        let layout =
            flags.layout.unwrap_or(if launched.is_some() { Layout::Processes } else { Layout::Threads });
        let mut notes = Vec::new();
        let gpus = usable_gpus(flags, collective, layout, &mut notes)?;

        let mut devices = placing::chosen(&flags.devices, gpus.len());
        let ranks = launched.as_ref().map(|job| job.size).or(flags.ranks).unwrap_or(devices.len().max(2));
        let listed = flags.devices.len();
        ensure!(
            listed <= ranks,
            "--devices lists {listed} GPUs for {ranks} ranks; list at most one for each"
        );
        devices.truncate(ranks);
        if let (Some(calls), None, None) = (flags.iters, flags.ranks, &launched) {
            notes.push(placing::not_ranks(calls));
        }

        let hardware = if gpus.is_empty() { machine::cpu() } else { machine::gpus(&gpus, &devices) };
        let cases = cases(flags, collective, ranks, &sizes(flags, ranks)?)?;
        let settings = Self { flags, collective, ranks, layout, launched, devices, hardware, cases, notes };
        settings.check_host_memory()?;
        Ok(settings)
    }

    pub(super) fn buffers(&self) -> Kind {
        self.flags.buffers(self.collective)
    }

    pub(super) fn on_gpu(&self) -> bool {
        !self.devices.is_empty()
    }

    pub(super) fn device_of(&self, rank: usize) -> Option<usize> {
        let turn = self.launched.as_ref().map_or(rank, |job| job.local_rank);
        turn.checked_rem(self.devices.len()).map(|turn| self.devices[turn])
    }

    /// The most ranks that take the same device number.
    pub(super) fn ranks_per_device(&self) -> usize {
        let taken = || self.devices.iter().cycle().take(self.ranks);
        self.devices.iter().map(|device| taken().filter(|&other| other == device).count()).max().unwrap_or(0)
    }

    pub(super) fn largest_room(&self) -> usize {
        self.cases.iter().map(|case| Arguments::room(case, self.ranks)).max().unwrap_or(0)
    }

    /// Linux grants more memory than it has, and later kills a process without a word.
    fn check_host_memory(&self) -> Result<()> {
        // Where the launcher does not say how many ranks this host has, only this one is sure to be here.
        let ranks_here = launcher(self.flags)?.map_or(self.ranks, |job| job.local_size.unwrap_or(1));
        let buffers = ranks_here * if self.flags.in_place { 1 } else { 2 };
        let needed = self.largest_room().saturating_mul(buffers);
        match machine::available_memory() {
            Some(available) if !self.on_gpu() && needed > available => bail!(
                "the buffers need {} MiB of memory and {} MiB is available; use smaller sizes or fewer ranks",
                needed >> 20,
                available >> 20
            ),
            _ => Ok(()),
        }
    }
}

fn launcher(flags: &Flags) -> Result<Option<Launched>> {
    let Some(job) = tutti::launched()? else { return Ok(None) };
    let conflict = match (flags.layout, flags.ranks) {
        (Some(layout), _) if layout != Layout::Processes => format!("--layout {}", spelling(layout)),
        (_, Some(ranks)) if ranks != job.size => format!("--ranks {ranks}"),
        _ => return Ok(Some(job)),
    };
    // A job of one, such as a shell under srun, may start ranks of its own.
    ensure!(job.size == 1, "a launcher started this as one of {} processes; drop {conflict}", job.size);
    Ok(None)
}

/// The names of the GPUs, or none if the run is on the CPU.
fn usable_gpus(
    flags: &Flags,
    collective: Collective,
    layout: Layout,
    notes: &mut Vec<String>,
) -> Result<Vec<String>> {
    let gpu_flags = [
        ("that kind of --buffers", flags.buffers(collective).needs_gpu()),
        ("that --scope", flags.scope != Scope::Stream),
        ("--graph", flags.graph),
        ("--floor", flags.floor),
        ("--against", flags.against.is_some()),
    ];
    // More queues break the clients of MPS.
    placing::usable_gpus(flags.device, &flags.devices, &gpu_flags, layout != Layout::Processes, notes)
}

fn sizes(flags: &Flags, ranks: usize) -> Result<Vec<usize>> {
    if !flags.sizes.is_empty() {
        return Ok(flags.sizes.clone());
    }
    let default_last = ((1 << 30) / ranks).min(128 << 20);
    let last = flags.max_bytes.unwrap_or(default_last.max(flags.min_bytes.unwrap_or(0)));
    let first = flags.min_bytes.unwrap_or(last.min(8));
    ensure!(first <= last, "the first size (-b, {first} bytes) is above the last (-e, {last} bytes)");
    let next = |size: &usize| Some(size.checked_mul(flags.factor as usize)?.max(1));
    Ok(successors(Some(first), next).take_while(|&size| size <= last).collect())
}

/// A size is that of the larger buffer, as in nccl-tests.
fn cases(flags: &Flags, collective: Collective, ranks: usize, sizes: &[usize]) -> Result<Vec<Case>> {
    let Flags { root, in_place, variant, pattern, scope, .. } = *flags;
    let name = spelling(collective);
    ensure!(root < ranks, "--root {root} is not one of the {ranks} ranks; they count from 0");
    ensure!(!in_place || collective.can_be_in_place(), "{name} cannot be in place");
    ensure!(!in_place || variant != Variant::ToF32, "a reduction into f32 cannot be in place");
    ensure!(variant == Variant::Plain || collective.reduces(), "{name} reduces nothing; drop --variant");
    ensure!(pattern == Pattern::Even || collective.is_uneven(), "{name} has even shards; drop --pattern");
    let sizes = if collective == Collective::Barrier { &[0] } else { sizes };
    ensure!(
        flags.buffers(collective) != Kind::Mixed,
        "mixed buffers are for `tutti check`; time plain or symmetric ones"
    );
    if flags.buffers(collective) == Kind::Heap {
        ensure!(flags.layout != Some(Layout::Group), "a heap needs a thread or a process for each rank");
        ensure!(
            flags.against.is_none() || scope == Scope::Stream && !collective.is_one_sided(),
            "NCCL has no such call; drop --against"
        );
    } else {
        ensure!(
            scope == Scope::Stream && !collective.is_one_sided(),
            "that call is on a heap; drop --buffers"
        );
    }
    let ops = if collective.reduces() { &flags.ops[..] } else { &[tutti::Op::Sum] };
    let mut cases = Vec::new();
    for &dtype in &flags.dtypes {
        let one = Case { collective, root, in_place, variant, pattern, scope, ..Case::sum(dtype, 1) };
        // Whole elements, and none only when none were asked for.
        let mut counts: Vec<_> =
            sizes.iter().map(|&size| (size / one.bytes(ranks)).max(size.min(1))).collect();
        counts.dedup();
        let ops = ops.iter().filter(|op| variant.takes(dtype, **op));
        cases.extend(ops.flat_map(|&op| counts.iter().map(move |&count| Case { op, count, ..one })));
    }
    let had_cases = !cases.is_empty();
    cases.retain(|case| scope.takes(case));
    ensure!(
        !cases.is_empty() || !had_cases,
        "kernels have all-reduce, reduce-scatter, broadcast, all-gather, all-to-all, barrier, put and get, and reduce with \
         no --variant, average, fp8 or bool"
    );
    ensure!(
        !cases.is_empty() || variant == Variant::Plain,
        "--variant {} does not go with that -d and -o",
        spelling(variant)
    );
    ensure!(
        !cases.is_empty(),
        "and, or and xor are for integers only, and bool has no average; choose such a type with -d"
    );
    Ok(cases)
}
