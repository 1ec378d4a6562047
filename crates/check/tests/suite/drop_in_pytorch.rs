//! The calls that PyTorch's backend for NCCL makes from 2.15 on, in its order.
#![expect(clippy::undocumented_unsafe_blocks, reason = "each is a call of NCCL's, on a trial's buffers")]

use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::Acquire, Ordering::Relaxed};
use std::time::Duration;

use ::nccl::*;
use anyhow::{Result, ensure};
use tutti::DType;
use tutti_check::{Case, Collective, Pattern, Rig, Variant};

use crate::nccl_calls::{FLOAT, call, check, init, last_error, nccl, signature_barrier, slot, state};
use crate::setups::Setup;

/// Three processes.
pub(crate) fn nccl_serves_pytorch(rig: &mut Rig, _: &Setup) -> Result<()> {
    let (rank, mut config) = (rig.ranks.start as i32, Config::default());
    config.blocking = 1;
    let (world, is_over) = (init(rig, &config)?[0], AtomicBool::new(false));
    std::thread::scope(|scope| {
        let watchdog = scope.spawn(|| {
            while !is_over.load(Relaxed) {
                ensure!(state(world)? == 0, "{}", last_error());
                std::thread::sleep(Duration::from_millis(5));
            }
            Ok(())
        });
        let trained = train(rig, world);
        is_over.store(true, Relaxed);
        trained.and(watchdog.join().unwrap())
    })?;

    // A new group is a split, by the lowest member. Then the world loses a rank, and is destroyed without being finalized.
    let [part, shrunk, grown] = [(); 3].map(|()| slot());
    nccl!(ncclCommSplit(world, if rank == 0 { -1 } else { 1 }, rank, Some(part), &config));
    ensure!(rank == 0 || signature_barrier(rig, part.load(Acquire))? == 5);
    let mut id = Id([0; 128]);
    if rank != 2 {
        nccl!(ncclCommShrink(world, &2, 1, Some(shrunk), &config, 0));
    }
    nccl!(ncclCommDestroy(world));

    // No old rank passes the id when it grows again, not even the one that made it.
    if rank == 0 {
        nccl!(ncclCommGetUniqueId(shrunk.load(Acquire), Some(&mut id)));
    }
    rig.team.share(&mut id.0)?;
    nccl!(ncclCommGrow(
        shrunk.load(Acquire),
        3,
        (rank == 2).then_some(&id),
        if rank == 2 { 2 } else { -1 },
        Some(grown),
        &config
    ));
    let grown = grown.load(Acquire);
    ensure!(signature_barrier(rig, grown)? == 6);

    // The allocator's hook goes on after a failure.
    let (buffer, stream, mut handle) =
        (rig.places[0].allocate(1 << 20)?.address(), rig.places[0].stream()?.handle(), null_mut());
    rig.meet()?;
    let _ = unsafe { ncclAllReduce(buffer, buffer, 1 + rank as usize, FLOAT, 0, grown, stream) };
    rig.meet()?;
    ensure!(state(grown)? == Code::InvalidUsage as i32, "{}", last_error());
    nccl!(ncclCommRegister(grown, buffer, 1 << 20, Some(&mut handle)));
    nccl!(ncclCommDeregister(grown, handle));
    [grown, shrunk.load(Acquire), part.load(Acquire)].into_iter().try_for_each(|comm| {
        nccl!(ncclCommAbort(comm));
        Ok(())
    })
}

/// The watchdog would end rank 1 if it saw an error before that rank has called its own shrink.
pub(crate) fn nccl_spares_a_survivor_that_shrinks_late(rig: &mut Rig, _: &Setup) -> Result<()> {
    shrink_with_abort(rig, |_, world| {
        std::thread::sleep(Duration::from_secs(1));
        ensure!(state(world)? == 0, "{}", last_error());
        Ok(())
    })
}

pub(crate) fn nccl_releases_a_survivor_that_waits_for_its_stream(rig: &mut Rig, _: &Setup) -> Result<()> {
    shrink_with_abort(rig, |rig, world| {
        rig.places[0].wait()?;
        ensure!(state(world)? == Code::RemoteError as i32, "{}", last_error());
        Ok(())
    })
}

/// Three processes. Rank 2 never joins the others' call. Rank 0 shrinks at once, and rank 1 after a `delay`.
fn shrink_with_abort(rig: &mut Rig, delay: impl Fn(&Rig, Handle) -> Result<()>) -> Result<()> {
    const SHRINK_ABORT: i32 = 1;
    let (rank, config, shrunk) = (rig.ranks.start, Config::default(), slot());
    let (world, trial) = (init(rig, &config)?[0], rig.load(Case::sum(DType::F32, 100))?);
    rig.meet()?;
    if rank != 2 {
        call(&trial.case, &trial.parts[0].arguments, (rank, 3), world, rig.places[0].stream()?.handle())?;
        if rank == 1 {
            delay(rig, world)?;
        }
        nccl!(ncclCommShrink(world, &2, 1, Some(shrunk), &config, SHRINK_ABORT));
        ensure!(state(world)? == 0, "{}", last_error());
        ensure!(signature_barrier(rig, shrunk.load(Acquire))? == 3);
    }
    rig.meet()?;
    nccl!(ncclCommAbort(shrunk.load(Acquire)));
    nccl!(ncclCommAbort(world));
    Ok(())
}

fn train(rig: &mut Rig, world: Handle) -> Result<()> {
    let sum = Case::sum(DType::F32, 5000);
    for collective in [Collective::AllReduce, Collective::SendReceive, Collective::AllToAllV] {
        check(rig, &[world], Case { collective, pattern: Pattern::Ragged, ..sum })?;
    }
    check(
        rig,
        &[world],
        Case { collective: Collective::ReduceScatter, variant: Variant::Premultiplied, ..sum },
    )?;

    // A segment of a graph's pool is registered in the middle of the capture.
    let trial = rig.load(Case::sum(DType::F32, 200_000))?;
    let (buffers, stream, mut handle) =
        (trial.parts[0].arguments.buffers, rig.places[0].stream()?.handle(), null_mut());
    let graphs = rig.capture(|| {
        nccl!(ncclCommRegister(world, buffers.output.address(), buffers.output.len(), Some(&mut handle)));
        nccl!(ncclAllReduce(
            buffers.input.address(),
            buffers.output.address(),
            200_000,
            FLOAT,
            0,
            world,
            stream
        ));
        Ok(())
    })?;
    rig.replay(&graphs)?;
    rig.verify(&trial)?;
    nccl!(ncclCommDeregister(world, handle));

    // A list form is a group with a call for each rank, and only its root has an output.
    let trials = (0..rig.size)
        .map(|root| rig.load(Case { collective: Collective::Reduce, root, ..sum }))
        .collect::<Result<Vec<_>>>()?;
    nccl!(ncclGroupStart());
    for (root, trial) in trials.iter().enumerate() {
        let buffers = trial.parts[0].arguments.buffers;
        let output = if root == rig.ranks.start { buffers.output.address() } else { null_mut() };
        nccl!(ncclReduce(buffers.input.address(), output, sum.count, FLOAT, 0, root as i32, world, stream));
    }
    nccl!(ncclGroupEnd());
    trials.iter().try_for_each(|trial| rig.verify(trial))
}
