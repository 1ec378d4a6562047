//! A failure during set-up reaches every rank with its cause. `crates/tutti/tests` has the cases that need no rig.

use anyhow::{Context as _, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tutti::{Communicator, Config, DType, ErrorKind, Protocol, UniqueId};
use tutti_check::{Case, Kind, Rig};

use crate::failures::{expect, recover};
use crate::lateness::Overheard;
use crate::setups::Setup;

/// Joins a further job of all ranks, with no GPU yet.
fn join(rig: &Rig, config: &Config) -> Result<tutti::Result<Communicator>> {
    let mut id = if rig.ranks.start == 0 { UniqueId::new()?.to_bytes() } else { [0; 128] };
    rig.team.share(&mut id)?;
    Ok(config.join(&UniqueId::from_bytes(id)?, rig.ranks.start, rig.size))
}

/// Rank 3 has no addresses left for the job's memory, or for the GPU's scratch.
pub(crate) fn one_rank_cannot_allocate(rig: &mut Rig, _: &Setup) -> Result<()> {
    let (comm, usual) =
        (rig.on_gpu().then(|| join(rig, &Config::new())).transpose()?.transpose()?, getrlimit(Resource::As));
    if rig.ranks.start == 3 {
        let pages: u64 =
            std::fs::read_to_string("/proc/self/statm")?.split(' ').next().context("no size")?.parse()?;
        setrlimit(Resource::As, Rlimit { current: Some(pages * 4096 + (2 << 20)), ..usual })?;
    }
    let outcome =
        comm.map_or_else(|| Ok(join(rig, &Config::new())?.map(drop)), |comm| anyhow::Ok(comm.attach(0)))?;
    setrlimit(Resource::As, usual)?;
    let error = outcome.err().context("set-up succeeded")?;
    ensure!(!error.is_fatal(), "{error}");
    if rig.on_gpu() {
        // It is the driver that finds no addresses.
        expect(&error, ErrorKind::OutOfMemory, 3, &["rank 3: "])?;
    } else {
        assert_eq!(error.raw_os_error(), Some(libc::ENOMEM));
        expect(&error, ErrorKind::OutOfMemory, 3, &["rank 3: could not", "shared memory"])?;
    }
    recover(rig, &Config::new())
}

/// Rank 1 has thresholds of its own, which is refused, and cores of its own, which is not.
pub(crate) fn ranks_keep_one_plan(rig: &mut Rig, _: &Setup) -> Result<()> {
    let is_odd = rig.ranks.start == 1;
    for (name, value, words) in [
        ("TUTTI_TUNING", "inline=1K, chunk=64K", "rank 1 has TUTTI_TUNING=inline=1024,chunk=65536"),
        ("TUTTI_MAX_SCRATCH", "16M", "rank 1 has TUTTI_MAX_SCRATCH=16777216"),
        ("TUTTI_PROTOCOL", "ring", "TUTTI_PROTOCOL=ring is not valid"),
    ] {
        // SAFETY: the other threads of this process are idle.
        let error = unsafe {
            is_odd.then(|| std::env::set_var(name, value));
            let error = join(rig, &Config::new())?.err().context("set-up succeeded")?;
            std::env::remove_var(name);
            error
        };
        ensure!(error.to_string().contains(words) && (is_odd || error.ranks().contains(&1)), "{error}");
    }
    if is_odd {
        let mut one = rustix::thread::CpuSet::new();
        one.set(rustix::thread::sched_getcpu());
        rustix::thread::sched_setaffinity(None, &one)?;
    }
    rig.connect(&Config::new())?;
    (0..=12).try_for_each(|power| {
        rig.check(Case { in_place: true, ..Case::sum(DType::F32, 1 << (2 * power)) }).map(drop)
    })
}

/// The ranks name their GPU in two ways.
pub(crate) fn a_gpu_is_known_by_its_uuid(rig: &mut Rig, _: &Setup) -> Result<()> {
    let large = Case { kind: Kind::Symmetric, ..Case::sum(DType::F32, 1 << 20) };
    ensure!(rig.comms[0].shares_gpu() && rig.check(large)?.protocol == Protocol::Direct);
    Ok(())
}

/// Neither rank may use the other's GPU, though nothing says so before the driver is handed its memory.
pub(crate) fn a_refused_import_is_logged_once(rig: &mut Rig, _: &Setup) -> Result<()> {
    let overheard = Overheard::start()?;
    rig.connect(&Config::new())?;
    let said = overheard.text()?;
    drop(overheard);
    let reason =
        "GPU calls will go through host memory, because rank 0: cuMemImportFromShareableHandle failed";
    ensure!(said.matches(reason).count() == usize::from(rig.ranks.start == 0), "it said: {said}");
    let large = Case { kind: Kind::Symmetric, ..Case::sum(DType::F32, 1 << 16) };
    ensure!(rig.check(large)?.protocol == Protocol::Staged);
    Ok(())
}

/// Rank 1 is shown no GPU.
pub(crate) fn a_hidden_gpu_fails_all_ranks(rig: &mut Rig, _: &Setup) -> Result<()> {
    let error = rig.comms[0].attach(0).err().context("it attached")?;
    expect(&error, ErrorKind::Unavailable, 1, &["rank 1: ", "need an NVIDIA GPU"])?;
    rig.check(Case::sum(DType::F32, 1000)).map(drop)
}
