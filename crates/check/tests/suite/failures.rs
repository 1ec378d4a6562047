//! What would hang elsewhere gives an error that names the rank, and leaves the process able to go on.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use tutti::raw::Queue;
use tutti::{Config, DType, Error, ErrorKind, Op, Placement};
use tutti_check::memory::Place;
use tutti_check::{Case, Collective, Kind, Rig};

use crate::setups::{Layout, Setup};

/// The error of a call: at once on the host, and once it has completed on a GPU.
pub(crate) fn error_of(rig: &Rig, submitted: tutti::Result<()>) -> Result<Error> {
    rig.places.iter().try_for_each(|place| place.wait())?;
    let outcome = submitted.and_then(|()| if rig.on_gpu() { rig.comms[0].check() } else { Ok(()) });
    let error = outcome.err().context("the call succeeded")?;
    ensure!(
        rig.comms.iter().all(|comm| comm.check() == Err(error.clone())),
        "the error did not stay: {error}"
    );
    ensure!(error.is_fatal(), "it is not called fatal: {error}");
    Ok(error)
}

pub(crate) fn expect(error: &Error, kind: ErrorKind, rank: usize, words: &[&str]) -> Result<()> {
    let says_it = words.iter().all(|words| error.to_string().contains(words));
    ensure!(
        error.kind() == kind && error.ranks() == [rank] && says_it,
        "expected {kind:?}, but got: {error}"
    );
    Ok(())
}

/// A new communicator works in the same process and context.
pub(crate) fn recover(rig: &mut Rig, config: &Config) -> Result<()> {
    rig.connect(config)?;
    rig.check(Case::sum(DType::F32, 100_000)).map(drop)
}

pub(crate) fn unequal_counts(rig: &mut Rig, _: &Setup) -> Result<()> {
    for (odd, usual) in [(409_600, 409_598), (409_600, 32_768_000), (0, 409_598), (3, 4), (409_600, 1)] {
        rig.connect(&Config::new())?;
        let trial = rig.load(Case { in_place: true, ..Case::sum(DType::F32, usual.max(odd)) })?;
        rig.call(&trial, 0..1)?;
        let count = |index| if rig.ranks.start + index == 0 { odd } else { usual };
        // SAFETY: the trial has room for either count.
        let error = error_of(rig, unsafe { rig.submit(|index| trial.call(index, 0..count(index))) })?;
        let (odd, usual) = (format!("rank 0 called all_reduce(sum, f32 x {odd})"), format!("f32 x {usual})"));
        expect(&error, ErrorKind::Mismatch, 0, &["call 2", &odd, "ranks 1, 2 and 3", &usual])?;
    }
    recover(rig, &Config::new())
}

/// After 100 good calls, rank 2 makes another than the rest, of the same size in bytes.
pub(crate) fn unlike_calls(rig: &mut Rig, _: &Setup) -> Result<()> {
    let sum = Case::sum(DType::F32, 1024);
    let broadcast = Case { collective: Collective::Broadcast, ..sum };
    let variants = [
        (sum, Case { collective: Collective::AllGather, ..sum }, "all_gather(f32 x 1024)"),
        (sum, Case { op: Op::Max, ..sum }, "all_reduce(max, f32 x 1024)"),
        (sum, Case { dtype: DType::I32, ..sum }, "all_reduce(sum, i32 x 1024)"),
        (broadcast, Case { root: 1, ..broadcast }, "broadcast(f32 x 1024, root 1)"),
    ];
    for (usual, odd, words) in variants {
        rig.connect(&Config::new())?;
        let trials = [rig.load(usual)?, rig.load(odd)?];
        (0..100).try_for_each(|_| rig.call(&trials[0], 0..1024))?;
        let call = |index| trials[usize::from(rig.ranks.start + index == 2)].call(index, 0..1024);
        // SAFETY: each call is on its own trial's buffers.
        let error = error_of(rig, unsafe { rig.submit(call) })?;
        expect(
            &error,
            ErrorKind::Mismatch,
            2,
            &[&format!("call 101: rank 2 called {words}, but ranks 0, 1 and 3")],
        )?;
    }
    Ok(())
}

/// Each rank names the next as the root, so all wait for data and none sends any.
pub(crate) fn nobody_is_its_own_root(rig: &mut Rig, _: &Setup) -> Result<()> {
    rig.connect(&patient())?;
    let broadcast = Case { collective: Collective::Broadcast, ..Case::sum(DType::F32, 16) };
    let roots = Vec::from_iter(rig.ranks.clone().map(|rank| (rank + 1) % rig.size));
    let trials =
        roots.into_iter().map(|root| rig.load(Case { root, ..broadcast })).collect::<Result<Vec<_>>>()?;
    // SAFETY: each call is on its own trial's buffers.
    let error = error_of(rig, unsafe { rig.submit(|index| trials[index].call(index, 0..16)) })?;
    ensure!(error.kind() == ErrorKind::Mismatch && error.to_string().contains("root 0"), "{error}");
    Ok(())
}

/// With a timeout that only a hang reaches.
pub(crate) fn patient() -> Config {
    Config::new().timeout(Duration::from_secs(60))
}

/// Shortens the timeout if one is expected. That waits until now, since set-up takes long on a busy machine.
pub(crate) fn prepare_for(expected: ErrorKind, rig: &Rig) -> Result<()> {
    rig.meet()?;
    let timeout = (expected == ErrorKind::Timeout).then_some(Duration::from_secs(1));
    Ok(rig.comms.iter().try_for_each(|comm| comm.set_timeout(timeout))?)
}

pub(crate) fn an_absent_rank_is_named(rig: &mut Rig, _: &Setup) -> Result<()> {
    for kind in [ErrorKind::Aborted, ErrorKind::Left, ErrorKind::Timeout] {
        for (count, buffers) in [(10, Kind::Plain), (1 << 20, Kind::Plain), (1 << 20, Kind::Symmetric)] {
            rig.connect(&patient())?;
            let trial = rig.load(Case { kind: buffers, ..Case::sum(DType::F32, count) })?;
            prepare_for(kind, rig)?;
            if rig.ranks.start == 1 {
                std::thread::sleep(Duration::from_millis(50));
                match kind {
                    ErrorKind::Aborted => rig.comms[0].abort(),
                    ErrorKind::Left => rig.comms.clear(),
                    _ => {}
                }
            } else {
                expect(&error_of(rig, rig.call(&trial, 0..count))?, kind, 1, &["rank 1"])?;
            }
            rig.meet()?;
            rig.verify_untouched(&trial)?;
            if kind == ErrorKind::Timeout {
                break;
            }
        }
    }
    recover(rig, &Config::new())
}

pub(crate) fn a_graph_outlives_its_communicator(rig: &mut Rig, _: &Setup) -> Result<()> {
    for count in [1000, 1 << 20] {
        let case = Case { kind: Kind::Symmetric, ..Case::sum(DType::F32, count) };
        let trial = rig.load(case)?;
        let graphs = rig.capture(|| Ok(rig.call(&trial, 0..count)?))?;
        rig.replay(&graphs)?;
        rig.verify(&trial)?;
        let health = rig.comms[0].health();
        // This drops the symmetric buffers too.
        recover(rig, &Config::new())?;
        rig.replay(&graphs)?;
        rig.meet()?;
        let error = health.check().err().context("a late replay succeeded")?;
        ensure!(error.to_string().contains("replayed a graph after dropping"), "{error}");
        rig.check(case)?;
    }
    Ok(())
}

/// CUDA can make the graphs of threads on one GPU wait for each other. That must end in an error under the drop-in for NCCL too.
pub(crate) fn only_graphs_of_threads_get_a_timeout(rig: &mut Rig, setup: &Setup) -> Result<()> {
    let (usual, year) = (Duration::from_secs(600), Duration::from_secs(365 * 24 * 3600));
    let unset = Config::new().no_default_timeout();
    for (config, gets_one) in [(unset.clone(), setup.layout == Layout::Threads), (unset.timeout(year), false)]
    {
        rig.connect(&config)?;
        let trial = rig.load(Case::sum(DType::F32, 1000))?;
        rig.run(&trial)?;
        let before = rig.comms[0].timeout();
        ensure!(before >= year, "an eager call waits {before:?}");
        rig.capture(|| Ok(rig.call(&trial, 0..1000)?))?;
        let after = rig.comms[0].timeout();
        ensure!(after == if gets_one { usual } else { before }, "a captured call waits {after:?}");
    }
    Ok(())
}

/// Rank 0 drops its communicator while its replay waits for rank 1.
pub(crate) fn a_replay_outlives_its_communicator(rig: &mut Rig, _: &Setup) -> Result<()> {
    let trial = rig.load(Case::sum(DType::F32, 1000))?;
    let (graphs, health) = (rig.capture(|| Ok(rig.call(&trial, 0..1000)?))?, rig.comms[0].health());
    if rig.ranks.start == 0 {
        rig.replay(&graphs)?;
        std::thread::sleep(Duration::from_millis(50));
        rig.comms.clear();
    }
    rig.meet()?;
    let error = health.check().err().context("the replay ended with no error")?;
    expect(&error, ErrorKind::InvalidUsage, 0, &["after dropping"])
}

/// Rank 0 waits on two communicators, for which rank 1 never calls, and a further thread aborts them.
pub(crate) fn an_abort_waits_for_nothing(rig: &mut Rig, _: &Setup) -> Result<()> {
    let trials = [rig.load(Case::sum(DType::F32, 1 << 20))?, rig.load(Case::sum(DType::F32, 10))?];
    let (other, place) = (rig.comms[0].duplicate()?, Place::new(rig.comms[0].device())?);
    rig.meet()?;
    if rig.ranks.start == 0 {
        let (comms, call) = ([&rig.comms[0], &other], trials[1].call(0, 0..10));
        let queue = Shared(place.queue());
        let errors = std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(Duration::from_millis(100));
                [0, 1, 0].into_iter().for_each(|which| comms[which].abort());
            });
            // SAFETY: the stream is waited for before the trial is read.
            let second = scope
                .spawn(|| unsafe { other.submit(&call, queue.get()) }.and_then(|()| other.synchronize()));
            Ok::<_, anyhow::Error>([
                Some(error_of(rig, rig.call(&trials[0], 0..1 << 20))?),
                second.join().unwrap().err(),
            ])
        })?;
        for error in errors {
            expect(&error.context("the call succeeded")?, ErrorKind::Aborted, 0, &["rank 0 aborted"])?;
        }
        drop((other, rig.comms.pop()));
    }
    rig.meet()?;
    trials.iter().try_for_each(|trial| rig.verify_untouched(trial))?;
    recover(rig, &Config::new())
}

struct Shared(Queue);

// SAFETY: a stream may be used from any thread.
unsafe impl Sync for Shared {}

impl Shared {
    fn get(&self) -> Queue {
        self.0
    }
}

/// Both ranks drop one communicator while rank 0's kernel of another waits for rank 1.
pub(crate) fn a_drop_waits_for_no_other_communicator(rig: &mut Rig, _: &Setup) -> Result<()> {
    rig.connect(&Config::new().timeout(Duration::from_secs(20)))?;
    let (trial, other) = (rig.load(Case::sum(DType::F32, 1000))?, rig.comms[0].duplicate()?);
    let call_if = |rank| if rig.ranks.start == rank { rig.call(&trial, 0..1000) } else { Ok(()) };
    call_if(0)?;
    rig.team.barrier()?;
    drop(other);
    rig.team.barrier()?;
    call_if(1)?;
    rig.verify(&trial)
}

/// Rank 1 loads a kernel and frees memory before it joins rank 0's call, and CUDA makes both wait for running kernels.
pub(crate) fn a_thread_is_held_up_by_cuda(rig: &mut Rig, setup: &Setup) -> Result<()> {
    let is_polled = setup.placement()? == Placement::SideBySide;
    rig.connect(&Config::new().timeout(Duration::from_secs(if is_polled { 2 } else { 60 })))?;
    let (spare, trial) = (rig.places[0].allocate(1 << 20)?, rig.load(Case::sum(DType::F32, 1000))?);
    if rig.ranks.start == 1 {
        std::thread::sleep(Duration::from_millis(200));
        // SAFETY: nothing else has it.
        unsafe { Place::new(Some(0))?.stream()?.free(Kind::Plain, spare.address(), spare.len()) }?;
    }
    let submitted = rig.call(&trial, 0..1000);
    if !is_polled {
        return submitted.map_err(Into::into).and_then(|()| rig.verify(&trial));
    }
    expect(&error_of(rig, submitted)?, ErrorKind::Timeout, 1, &["loads a kernel or frees GPU memory"])?;
    recover(rig, &Config::new())
}
