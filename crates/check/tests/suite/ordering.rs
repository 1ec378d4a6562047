//! A rank's calls keep their order across streams, graphs and communicators, as NCCL's do.

use std::time::Duration;

use anyhow::{Result, ensure};
use cudarc::driver::sys;
use tutti::{Config, DType, ErrorKind, Protocol, UniqueId};
use tutti_check::memory::Place;
use tutti_check::{Case, Collective, Rig, submit};

use crate::failures::patient;
use crate::setups::Setup;

pub(crate) fn second_stream(rig: &Rig) -> Result<Place> {
    let place = Place::new(rig.comms[0].device())?;
    rig.meet().map(|()| place)
}

/// So that all of rank 0's work is pending at once.
fn hold_back_the_others(rig: &Rig) {
    std::thread::sleep(Duration::from_millis(if rig.ranks.start == 0 { 0 } else { 300 }));
}

pub(crate) fn replays_and_eager_calls_follow_each_other(rig: &mut Rig, _: &Setup) -> Result<()> {
    let streams = [second_stream(rig)?, second_stream(rig)?];
    let trials = [100, 200, 300, 400].map(|count| rig.load(Case::sum(DType::BF16, count)));
    let trials = trials.into_iter().collect::<Result<Vec<_>>>()?;
    let graphs = [
        rig.capture(|| Ok(rig.call_all(&[&trials[0]])?))?,
        rig.capture(|| Ok(rig.call_all(&[&trials[1]])?))?,
    ];
    hold_back_the_others(rig);
    rig.call_all(&[&trials[2]])?;
    streams.iter().zip(&graphs).try_for_each(|(place, graph)| place.stream()?.replay(&graph[0]))?;
    rig.call_all(&[&trials[3]])?;
    // The last call follows the replays, so their streams need no wait.
    trials.iter().try_for_each(|trial| rig.verify(trial))
}

/// CUDA lets nobody remove an edge of such a graph. The last kernel makes the node that ends the rank's calls a branch.
pub(crate) fn a_graph_may_allocate_between_calls(rig: &mut Rig, _: &Setup) -> Result<()> {
    let trials = [rig.load(Case::sum(DType::F32, 100))?, rig.load(Case::sum(DType::F32, 200))?];
    let (stream, mut memory) = (rig.places[0].stream()?, 0);
    let graphs = rig.capture(|| {
        rig.call_all(&[&trials[0]])?;
        // SAFETY: the stream is live, and nothing uses the memory.
        unsafe {
            sys::cuMemAllocAsync(&raw mut memory, 256, stream.handle().cast()).result()?;
            sys::cuMemFreeAsync(memory, stream.handle().cast()).result()?;
        }
        rig.call_all(&[&trials[1]])?;
        stream.launch_empty_kernel()
    })?;
    rig.replay(&graphs)?;
    trials.iter().try_for_each(|trial| rig.verify(trial))
}

/// Each rank's graph then has a branch, which must not hold up a peer in a hardware queue.
pub(crate) fn a_graph_may_go_on_after_its_last_call(rig: &mut Rig, _: &Setup) -> Result<()> {
    let trial = rig.load(Case::sum(DType::F32, 100))?;
    let graphs = rig.capture(|| {
        rig.call_all(&[&trial])
            .map_err(Into::into)
            .and_then(|()| rig.places[0].stream()?.launch_empty_kernel())
    })?;
    (0..20).try_for_each(|_| rig.replay(&graphs))?;
    rig.verify(&trial)
}

/// The first call's input is made on the second's stream, behind a call that waits for a late peer.
pub(crate) fn a_group_joins_all_its_streams(rig: &mut Rig, _: &Setup) -> Result<()> {
    let (other, second) = (second_stream(rig)?, rig.comms[0].duplicate()?);
    let trials = [100, 100, 200, 300].map(|count| rig.load(Case::sum(DType::F32, count)));
    let [first, saved, last, gate] =
        <[_; 4]>::try_from(trials.into_iter().collect::<Result<Vec<_>>>()?).ok().expect("there are four");
    let [input, stale, copy] = [
        first.parts[0].arguments.buffers.input,
        saved.parts[0].arguments.buffers.input,
        saved.parts[0].arguments.buffers.output,
    ];
    other
        .copy(input, copy)
        .and_then(|()| other.copy(stale, input))
        .and_then(|()| other.wait())
        .and_then(|()| rig.meet())?;
    hold_back_the_others(rig);
    // SAFETY: the spans outlive the calls, and are read only once the group's first stream is done, which follows all.
    unsafe {
        second.submit(&gate.call(0, 0..300), other.queue())?;
        other.copy(copy, input)?;
        submit(
            &[
                (&rig.comms[0], first.call(0, 0..100), rig.places[0].queue()),
                (&rig.comms[0], last.call(0, 0..200), other.queue()),
            ],
            true,
        )?;
    }
    [last, first, gate].iter().try_for_each(|trial| rig.verify(trial))
}

/// Loading the kernels for two ranks would wait for the call, whose peers come only after the set-up.
pub(crate) fn a_pair_is_made_while_a_wider_call_waits(rig: &mut Rig, _: &Setup) -> Result<()> {
    let (rank, trial) = (rig.ranks.start, rig.load(Case::sum(DType::F32, 100))?);
    let mut id = if rank == 0 { UniqueId::new()?.to_bytes() } else { [0; 128] };
    rig.team.share(&mut id)?;
    (rank == 0).then(|| rig.call_all(&[&trial])).transpose()?;
    rig.team.barrier()?;
    let pair = (rank < 2).then(|| Config::new().join(&UniqueId::from_bytes(id)?, rank, 2)).transpose()?;
    pair.iter().try_for_each(|pair| pair.attach(rig.comms[0].device().unwrap_or(0)))?;
    rig.team.barrier()?;
    (rank != 0).then(|| rig.call_all(&[&trial])).transpose()?;
    rig.verify(&trial)?;
    rig.meet()
}

/// While this thread's capture is open, another captures a call of the same rank, and then drops a second communicator that both have used.
pub(crate) fn another_thread_calls_beside_a_capture(rig: &mut Rig, _: &Setup) -> Result<()> {
    struct Sent<T>(T);
    // SAFETY: only one thread uses the trials' addresses at a time.
    unsafe impl<T> Send for Sent<T> {}

    let trials = [100, 200, 300]
        .map(|count| rig.load(Case::sum(DType::F32, count)))
        .into_iter()
        .collect::<Result<Vec<_>>>()?;
    let (comm, other, dropped) = (&rig.comms[0], second_stream(rig)?, rig.comms[0].duplicate()?);
    let (stream, unused) = (rig.places[0].stream()?, second_stream(rig)?);
    stream.begin_capture()?;
    unused.stream()?.begin_capture()?;
    // SAFETY: the spans outlive the graphs, and are read only once those are done.
    let call = |comm: &tutti::Communicator, trial: usize, place: &Place| unsafe {
        comm.submit(&trials[trial].call(0, 0..trials[trial].case.count), place.queue())
    };
    call(comm, 0, &rig.places[0])?;
    call(&dropped, 0, &unused)?;
    let beside = Sent(|| {
        other.stream()?.begin_capture()?;
        call(comm, 2, &other)?;
        drop(dropped);
        other.stream()?.end_capture().map(Sent)
    });
    let second =
        std::thread::scope(|scope| scope.spawn(|| ({ beside }.0)()).join()).expect("it does not panic")?.0;
    call(comm, 1, &rig.places[0])?;
    let (first, _) = (stream.end_capture()?, unused.stream()?.end_capture()?);
    rig.meet()?;
    stream.replay(&first)?;
    other.stream()?.replay(&second)?;
    other.wait()?;
    trials.iter().try_for_each(|trial| rig.verify(trial))
}

/// If each call were one launch, one rank's kernels together could fill the GPU.
pub(crate) fn many_communicators_call_at_once(rig: &mut Rig, _: &Setup) -> Result<()> {
    rig.connect(&patient().protocol(Protocol::Staged))?;
    let mut calls = Vec::new();
    for _ in 0..6 {
        calls.push((
            rig.comms[0].duplicate()?,
            second_stream(rig)?,
            rig.load(Case::sum(DType::F32, 1 << 19))?,
        ));
    }
    let capture = |(comm, place, trial): &(tutti::Communicator, Place, tutti_check::Trial)| {
        place.stream()?.begin_capture()?;
        // SAFETY: the spans outlive the graph, and are read only once that is done.
        unsafe { comm.submit(&trial.call(0, 0..trial.case.count), place.queue()) }?;
        place.stream()?.end_capture()
    };
    let graphs = calls.iter().map(capture).collect::<Result<Vec<_>>>()?;
    let fewest = graphs.iter().map(|graph| graph.kernels).min();
    ensure!(fewest > Some(2), "a call has only {fewest:?} launches, with its gate");
    rig.meet()?;
    for _ in 0..3 {
        calls.iter().zip(&graphs).try_for_each(|((_, place, _), graph)| place.stream()?.replay(graph))?;
    }
    for (comm, place, trial) in &calls {
        place.wait()?;
        comm.check()?;
        rig.verify(trial)?;
    }
    Ok(())
}

/// The ranks are threads on one GPU that pose as separate GPUs, so their transfers would poll.
pub(crate) fn blocking_launches_refuse_what_would_hang(rig: &mut Rig, _: &Setup) -> Result<()> {
    rig.check(Case::sum(DType::F32, 1000))?;
    let trial = rig.load(Case { collective: Collective::SendReceive, ..Case::sum(DType::F32, 1000) })?;
    let error = rig.call_all(&[&trial]).expect_err("it was launched");
    ensure!(
        error.kind() == ErrorKind::InvalidUsage && error.to_string().contains("CUDA_LAUNCH_BLOCKING"),
        "{error}"
    );
    rig.verify_untouched(&trial)?;
    rig.finish()
}
