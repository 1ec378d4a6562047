//! Ranks that die are named, and the rest shrink, grow and go on in the same process and context.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use rustix::process::{Signal, getpid, kill_process};
use tutti::raw::Call;
use tutti::{Communicator, DType, ErrorKind, UniqueId};
use tutti_check::{Case, Collective, Kind, Rig, Team};

use crate::failures::{error_of, expect};
use crate::setups::Setup;

/// Checks every even collective on a communicator, which must have these ranks of its parent.
fn carry_on(comm: Communicator, parents: &[usize], on_gpu: bool) -> Result<()> {
    ensure!(
        (0..comm.size()).filter_map(|rank| comm.parent_rank(rank)).eq(parents.iter().copied()),
        "{comm:?} has other ranks"
    );
    let team = comm.duplicate()?;
    let gpu = on_gpu.then(|| comm.device().unwrap_or(0));
    let mut rig = Rig::new(Team(Some(&team)), comm.size(), gpu.as_slice(), 32 << 20)?;
    gpu.map(|gpu| comm.attach(gpu)).transpose()?;
    rig.comms = vec![comm];
    let large = if tutti_check::cuda::is_stand_in() { 7001 } else { 700_001 };
    for (&collective, count) in
        Collective::even().iter().flat_map(|collective| [(collective, 3), (collective, large)])
    {
        rig.check(Case { collective, ..Case::sum(DType::F32, count) })?;
    }
    rig.meet()
}

fn survive(rig: &mut Rig, error: &tutti::Error, victim: usize) -> Result<()> {
    expect(error, ErrorKind::Died, victim, &[&format!("rank {victim} died")])?;
    rig.comms[0].abort();
    let survivors: Vec<_> = (0..rig.size).filter(|rank| *rank != victim).collect();
    carry_on(rig.comms[0].shrink()?, &survivors, rig.on_gpu())
}

/// A rank is killed while all loop a call of 64 MiB. Where that is rank 0, the call is a graph's on symmetric memory. Where
/// processes map each other's buffers, it is otherwise a graph's on those.
pub(crate) fn a_killed_rank_is_survived(rig: &mut Rig, setup: &Setup) -> Result<()> {
    let victim = setup.victim.context("no victim")?;
    let kind = if victim == 0 { Kind::Symmetric } else { Kind::Plain };
    let count = if tutti_check::cuda::is_stand_in() { 1 << 18 } else { 16 << 20 };
    let trial = rig.load(Case { kind, ..Case::sum(DType::F32, count) })?;
    let call = || rig.call(&trial, 0..trial.case.count);
    let graphs = (rig.on_gpu() && victim == 0 || setup.maps_buffers()?)
        .then(|| rig.capture(|| Ok(call()?)))
        .transpose()?;
    if rig.ranks.start == victim {
        std::thread::spawn(|| {
            std::thread::sleep(Duration::from_millis(200));
            kill_process(getpid(), Signal::KILL)
        });
    }
    let error = loop {
        let outcome = if let Some(graphs) = &graphs { rig.replay(graphs).map(Ok)? } else { call() };
        rig.places[0].wait()?;
        if let Err(error) = outcome.and_then(|()| rig.comms[0].check()) {
            break error;
        }
    };
    ensure!(trial.parts[0].count_harmed(&mut rig.places[0])? == 0, "the input has changed");
    survive(rig, &error, victim)
}

/// The victim's process exits, with status 0 and no drop, while the others wait to receive from it.
pub(crate) fn an_exit_is_survived(rig: &mut Rig, setup: &Setup) -> Result<()> {
    let (victim, trial) = (setup.victim.context("no victim")?, rig.load(Case::sum(DType::F32, 1000))?);
    if rig.ranks.start == victim {
        std::thread::sleep(Duration::from_millis(100));
        std::process::exit(0);
    }
    let output = trial.parts[0].arguments.buffers.output.address();
    // SAFETY: the trial has room for it.
    let error = error_of(rig, unsafe { rig.submit(|_| Call::receive(output, 1000, DType::F32, victim)) })?;
    survive(rig, &error, victim)
}

/// All ranks but the last two are lost to a failure, and then come back as new ones.
pub(crate) fn a_communicator_shrinks_and_grows(rig: &mut Rig, _: &Setup) -> Result<()> {
    let (rank, size, lost) = (rig.ranks.start, rig.size, rig.size - 2);
    let mut id = if rank == 0 { UniqueId::new()?.to_bytes() } else { [0; 128] };
    rig.team.share(&mut id)?;
    let (id, comm) = (UniqueId::from_bytes(id)?, rig.comms.remove(0));
    comm.abort();
    if rank < lost {
        drop(comm);
        rig.meet()?;
        return carry_on(Communicator::join(&id, 2 + rank, size)?, &[], rig.on_gpu());
    }
    let shrunk = comm.shrink()?;
    ensure!(shrunk.device() == comm.device());
    carry_on(comm.shrink()?, &[lost, lost + 1], rig.on_gpu())?;
    rig.meet()?;
    carry_on(shrunk.grow(Some(&id).filter(|_| rank == lost), size)?, &[0, 1], rig.on_gpu())
}
