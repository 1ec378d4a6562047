//! What would hang elsewhere gives an error that names the rank, and leaves the process able to go on.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use rustix::process::{Signal, getpid, kill_process};
use tutti::{Config, DType, Error, ErrorKind, Op};
use tutti_check::{Case, Collective, Kind, Rig};

use crate::setups::Setup;

/// The error of a call: at once on the host, and once it has completed on a GPU.
pub(crate) fn error_of(rig: &Rig, submitted: tutti::Result<()>) -> Result<Error> {
    rig.places.iter().try_for_each(|place| place.wait())?;
    let outcome = submitted.and_then(|()| if rig.on_gpu() { rig.comms[0].check() } else { Ok(()) });
    let error = outcome.err().context("the call succeeded")?;
    ensure!(
        rig.comms.iter().all(|comm| comm.check() == Err(error.clone())),
        "the error did not stay: {error}"
    );
    Ok(error)
}

fn expect(error: &Error, kind: ErrorKind, rank: usize, words: &[&str]) -> Result<()> {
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

pub(crate) fn an_absent_rank_is_named(rig: &mut Rig, _: &Setup) -> Result<()> {
    for kind in [ErrorKind::Aborted, ErrorKind::Left, ErrorKind::Timeout] {
        for (count, buffers) in [(10, Kind::Plain), (1 << 20, Kind::Plain), (1 << 20, Kind::Symmetric)] {
            rig.connect(&Config::new().timeout(Duration::from_secs(if kind == ErrorKind::Timeout {
                1
            } else {
                60
            })))?;
            let trial = rig.load(Case { kind: buffers, ..Case::sum(DType::F32, count) })?;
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

/// Rank 0 is killed while all loop a call, which on a GPU is a graph's.
pub(crate) fn a_dead_rank_is_named(rig: &mut Rig, _: &Setup) -> Result<()> {
    let trial = rig.load(Case { kind: Kind::Symmetric, ..Case::sum(DType::F32, 1 << 20) })?;
    let call = || rig.call(&trial, 0..trial.case.count);
    let graphs = if rig.on_gpu() { rig.capture(|| Ok(call()?))? } else { Vec::new() };
    if rig.ranks.start == 0 {
        std::thread::spawn(|| {
            std::thread::sleep(Duration::from_millis(100));
            kill_process(getpid(), Signal::KILL)
        });
    }
    let error = loop {
        let outcome = if rig.on_gpu() { rig.replay(&graphs).map(Ok)? } else { call() };
        rig.places[0].wait()?;
        if let Err(error) = outcome.and_then(|()| rig.comms[0].check()) {
            break error;
        }
    };
    expect(&error, ErrorKind::Died, 0, &["rank 0 died"])?;

    let mut alone = Rig::new(tutti_check::Team(None), 2, if rig.on_gpu() { &[0] } else { &[] }, 1 << 20)?;
    alone.check(Case::sum(DType::F32, 1000)).map(drop)
}
