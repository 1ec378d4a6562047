//! Sends, receives, groups, and counts that only two ranks know.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use cudarc::driver::CudaContext;
use tutti::raw::Call;
use tutti::{Config, DType, Error, ErrorKind, Group};
use tutti_check::memory::Place;
use tutti_check::{Case, Collective, Kind, Pattern, Rig, hash, submit};

use crate::failures::{error_of, patient, prepare_for, recover};
use crate::sequences::dawdle;
use crate::setups::Setup;

fn ring(count: usize, skip: usize) -> Case {
    Case { collective: Collective::SendReceive, root: skip, ..Case::sum(DType::I32, count) }
}

fn says(error: &Error, kind: ErrorKind, ranks: &[usize], words: &str) -> Result<()> {
    ensure!(
        error.kind() == kind && error.ranks() == ranks && error.to_string().contains(words),
        "expected `{words}`, but got: {error}"
    );
    Ok(())
}

/// Rings on two communicators and two streams, too large for any buffering, which each rank adds in another order.
pub(crate) fn a_group_progresses_together(rig: &mut Rig, _: &Setup) -> Result<()> {
    let (other, second) = (rig.comms[0].duplicate()?, Place::new(rig.comms[0].device())?);
    let cases = [
        ring(1_500_000, 0),
        ring(1_200_001, 1),
        Case { kind: Kind::Symmetric, ..ring(700_000, 1) },
        ring(5, 2),
        Case::sum(DType::F32, 99),
    ];
    let trials = cases.map(|case| rig.load(case)).into_iter().collect::<Result<Vec<_>>>()?;
    let mut calls = Vec::new();
    for (turn, trial) in trials.iter().enumerate() {
        let (comm, place, (call, more)) = (
            [&rig.comms[0], &other][turn % 2],
            [&rig.places[0], &second][turn / 2 % 2],
            trial.parts[0].arguments.calls(),
        );
        calls.extend([call].into_iter().chain(more).map(|call| (comm, call, place.queue())));
    }
    calls.rotate_left(3 * rig.ranks.start);
    // SAFETY: both streams are waited for before the trials are read.
    unsafe { submit(&calls, true) }?;
    second.wait()?;
    other.check()?;
    trials.iter().try_for_each(|trial| rig.verify(trial))?;
    rig.meet()
}

/// More than one launch holds, of all sizes, matched in order.
pub(crate) fn hundreds_in_one_group(rig: &mut Rig, _: &Setup) -> Result<()> {
    let case = |turn: u64| ring([0, 3, 600, 20_000][hash(turn) as usize % 4], usize::from(turn % 50 == 7));
    let trials = (0..200).map(|turn| rig.load(case(turn))).collect::<Result<Vec<_>>>()?;
    rig.call_all(&trials.iter().collect::<Vec<_>>())?;
    trials.iter().try_for_each(|trial| rig.verify(trial))
}

/// One rank groups nothing, and a large call and an uneven one interrupt the small ones.
pub(crate) fn small_calls_in_one_group(rig: &mut Rig, _: &Setup) -> Result<()> {
    let case = |turn: usize| match turn {
        40 => Case::sum(DType::F32, 500_000),
        45 => {
            Case { collective: Collective::AllToAllV, pattern: Pattern::Ragged, ..Case::sum(DType::F32, 500) }
        }
        _ => Case {
            collective: Collective::even()[turn % 8],
            root: turn % 3,
            ..Case::sum(DType::F32, 1 + hash(turn) as usize % 3000)
        },
    };
    let trials = (0..50).map(|turn| rig.load(case(turn))).collect::<Result<Vec<_>>>()?;
    let all: Vec<_> = trials.iter().collect();
    dawdle(rig, 0);
    all.chunks(if rig.ranks.start == 1 { 1 } else { all.len() })
        .try_for_each(|trials| rig.call_all(trials))?;
    trials.iter().try_for_each(|trial| rig.verify(trial))?;

    // Each of these reads what the one before it wrote, in other blocks.
    let trial = rig.load_with(Case { in_place: true, ..Case::sum(DType::U32, 5000) }, |_, _| {
        1u32.to_ne_bytes().to_vec()
    })?;
    // SAFETY: the calls are on the trial's buffer, which is read after waiting.
    unsafe { rig.submit_all(|index| [0, 1000, 2000].map(|start| trial.call(index, start..5000))) }?;
    rig.finish()?;
    let sums =
        [(1000, 3u32), (1000, 9), (3000, 27)].map(|(count, sum)| sum.to_ne_bytes().repeat(count)).concat();
    assert!(rig.places[0].read(trial.parts[0].arguments.buffers.output)? == sums);
    Ok(())
}

pub(crate) fn a_groups_small_calls_are_one_kernel(rig: &mut Rig, _: &Setup) -> Result<()> {
    let sums = (1..=20).map(|turn| Case::sum(DType::F32, 100 * turn));
    let trials = sums
        .chain((0..3).map(|turn| ring(5000 * turn, turn)))
        .map(|case| rig.load(case))
        .collect::<Result<Vec<_>>>()?;
    let graphs = rig.capture(|| Ok(rig.call_all(&trials.iter().collect::<Vec<_>>())?))?;
    assert_eq!(graphs[0].kernels, 2, "one for the collectives, and one for the transfers");
    rig.replay(&graphs)?;
    trials.iter().try_for_each(|trial| rig.verify(trial))
}

/// On a shared GPU, a rank with wide shards greets its peers in a launch of its own, and they in that of their transfers.
pub(crate) fn only_some_ranks_wait_behind_an_arrival_barrier(rig: &mut Rig, _: &Setup) -> Result<()> {
    for &dtype in DType::ALL {
        let mut were_unlike = false;
        for (collective, bytes) in [Collective::AllGatherV, Collective::AllToAllV]
            .into_iter()
            .flat_map(|collective| [684, 1000, 2000, 3000].map(|bytes| (collective, bytes)))
        {
            let case =
                Case { collective, pattern: Pattern::Skewed, ..Case::sum(dtype, bytes / dtype.size()) };
            let trial = rig.load(case)?;
            let graphs = rig.capture(|| Ok(rig.call_all(&[&trial])?))?;
            rig.replay(&graphs)?;
            rig.verify(&trial)?;
            were_unlike |= rig.team.any(graphs[0].kernels == 1)? & rig.team.any(graphs[0].kernels == 2)?;
        }
        ensure!(were_unlike, "all ranks launched {dtype} alike");
    }
    Ok(())
}

pub(crate) fn unequal_ends(rig: &mut Rig, setup: &Setup) -> Result<()> {
    // Rank 2 expects less from rank 1 than it is sent. It has no room for more, and guards to show it.
    for (sent, expected) in [(10, 9), (10, 0), (900_000, 899_999), (900_000, 5)] {
        for collective in [Collective::SendReceive, Collective::AllToAllV] {
            rig.connect(&Config::new())?;
            let (large, small) =
                (rig.load(Case::sum(DType::I32, sent))?, rig.load(Case::sum(DType::I32, 2 * sent))?);
            let guarded = rig.load(Case::sum(DType::I32, expected))?;
            let lists = |rank| {
                [(1, 2, sent), (2, 1, expected)].map(|(owner, peer, len)| {
                    tutti::packed((0..3).map(|other| if (rank, other) == (owner, peer) { len } else { 0 }))
                })
            };
            let lists = [0, 1, 2].map(lists);
            let calls = |index: usize| {
                let (rank, input) =
                    (rig.ranks.start + index, small.parts[index].arguments.buffers.input.address());
                let output = [&large, &large, &guarded][rank].parts[index].arguments.buffers.output.address();
                match (collective, rank) {
                    (Collective::AllToAllV, _) => {
                        Some(Call::all_to_all_v(input, &lists[rank][0], output, &lists[rank][1], DType::I32))
                    }
                    (_, 1) => Some(Call::send(input, sent, DType::I32, 2).synchronous()),
                    (_, 2) => Some(Call::receive(output, expected, DType::I32, 1)),
                    _ => None,
                }
            };
            // SAFETY: each call's buffers have room for what that rank says.
            let submitted = unsafe { rig.submit_all(calls) };
            if rig.ranks.end > 1 {
                let within =
                    if collective == Collective::SendReceive { " to" } else { " in all_to_all_v to" };
                let words =
                    format!("rank 1 sends i32 x {sent}{within} rank 2, but rank 2 expects i32 x {expected}");
                says(&error_of(rig, submitted)?, ErrorKind::Mismatch, &[1, 2], &words)?;
            }
            rig.meet()?;
            // Between hosts the news takes time, but no further call gets past it.
            let outcome = if setup.spans_hosts() { rig.comms[0].barrier() } else { rig.comms[0].check() };
            let kind = outcome.err().map(|error| error.kind());
            ensure!(kind == Some(ErrorKind::Mismatch), "a rank has not heard of the failure");
            rig.verify_untouched(&guarded)?;
        }
    }
    recover(rig, &Config::new())
}

/// Rank 0 waits for rank 2, while rank 1 has no part in it and is not blamed.
pub(crate) fn an_absent_peer_is_named(rig: &mut Rig, _: &Setup) -> Result<()> {
    for (kind, count, sends) in [
        (ErrorKind::Left, 4, true),
        (ErrorKind::Aborted, 1 << 20, false),
        (ErrorKind::Timeout, 1 << 20, true),
    ] {
        rig.connect(&patient())?;
        let trial = rig.load(Case { kind: Kind::Symmetric, ..ring(count, usize::from(sends)) })?;
        let (send, receive) = trial.parts[0].arguments.calls();
        let send = send.synchronous();
        prepare_for(kind, rig)?;
        match (rig.ranks.start, kind) {
            (0, _) => {
                // SAFETY: the buffers are the trial's.
                let error =
                    error_of(rig, unsafe { rig.submit(|_| receive.filter(|_| !sends).unwrap_or(send)) })?;
                let words = match kind {
                    ErrorKind::Aborted => "rank 2 aborted",
                    ErrorKind::Left => "transfer 1 from rank 0 to rank 2: rank 2 dropped",
                    _ => {
                        "transfer 1 from rank 0 to rank 2: send(i32 x 1048576, to rank 2) timed out after 1s, waiting for rank 2"
                    }
                };
                says(&error, kind, &[2], words)?;
            }
            (2, ErrorKind::Left) => rig.comms.clear(),
            (2, ErrorKind::Aborted) => {
                std::thread::sleep(Duration::from_millis(50));
                rig.comms[0].abort();
            }
            _ => {}
        }
        rig.meet()?;
        rig.verify_untouched(&trial)?;
    }
    recover(rig, &Config::new())
}

/// On a GPU one graph serves every routing: even, empty, all to one, and then more than that one has room for.
pub(crate) fn routing_changes_between_replays(rig: &mut Rig, _: &Setup) -> Result<()> {
    const ROW: usize = 7392;
    const ROOM: [usize; 2] = [48, 100];
    let allocate = |place: &Place| {
        Ok([
            place.allocate(ROOM[0] * ROW)?,
            place.allocate((ROOM[1] + 1) * ROW)?,
            place.allocate(32)?,
            place.allocate(32)?,
        ])
    };
    let buffers = rig.places.iter().map(allocate).collect::<Result<Vec<_>>>()?;
    let call = |index: usize| {
        let [input, output, sent, received] = buffers[index].map(|span| span.address());
        Call::all_to_all_counted(
            (input, ROOM[0], sent.cast()),
            (output, ROOM[1], received.cast()),
            ROW,
            DType::F8E4M3,
        )
    };
    // SAFETY: the buffers are never freed, and are used only between waits.
    let graphs = rig.on_gpu().then(|| rig.capture(|| Ok(unsafe { rig.submit(call) }?))).transpose()?;
    let routings: [fn(usize, usize) -> usize; 5] = [
        |_, _| 12,
        |_, _| 0,
        |_, to| 25 * usize::from(to == 3),
        |from, to| (5 * from + to) % 7,
        |_, to| 26 * usize::from(to == 3),
    ];
    for (turn, rows) in routings.into_iter().enumerate() {
        let shard = |from, to| {
            tutti_reference::random(
                DType::U8,
                tutti::Op::Sum,
                (4 * turn + to) as u64,
                from,
                rows(from, to) * ROW,
            )
        };
        let list = |counts: [usize; 4]| counts.map(usize::to_ne_bytes).concat();
        for ((place, [input, output, sent, received]), rank) in
            rig.places.iter().zip(&buffers).zip(rig.ranks.clone())
        {
            place.write(&[0, 1, 2, 3].map(|to| shard(rank, to)).concat(), *input)?;
            place.write(&list([0, 1, 2, 3].map(|to| rows(rank, to))), *sent)?;
            [output, received]
                .into_iter()
                .try_for_each(|span| place.write(&vec![0xa5; span.len()], *span))?;
        }
        rig.meet()?;
        // SAFETY: as above.
        let made = graphs
            .as_ref()
            .map_or_else(|| Ok(unsafe { rig.submit(call) }), |graphs| rig.replay(graphs).map(Ok))?;
        if turn == 4 {
            says(
                &error_of(rig, made)?,
                ErrorKind::InvalidArgument,
                &[3],
                "rank 3 is to receive 104 rows, but its output has room for 100",
            )?;
        } else {
            made.map_err(anyhow::Error::from).and_then(|()| rig.finish())?;
        }
        for ((place, [_, output, _, received]), rank) in
            rig.places.iter_mut().zip(&buffers).zip(rig.ranks.clone())
        {
            let mut expected =
                if turn == 4 { Vec::new() } else { [0, 1, 2, 3].map(|from| shard(from, rank)).concat() };
            expected.resize(output.len(), 0xa5);
            ensure!(place.read(*output)? == expected, "routing {turn} is wrong on rank {rank}");
            ensure!(
                turn == 4 || place.read(*received)? == list([0, 1, 2, 3].map(|from| rows(from, rank))),
                "its counts are wrong"
            );
        }
    }
    Ok(())
}

/// Through the safe calls, whose guards must order the reader after a launch that comes later than the calls.
pub(crate) fn a_nested_scatter_is_read_on_another_stream(rig: &mut Rig, _: &Setup) -> Result<()> {
    const LEN: usize = 1 << 20;
    let (comm, context) = (&rig.comms[0], CudaContext::new(0)?);
    let (stream, reader) = (context.new_stream()?, context.new_stream()?);
    let shard = |to: usize| (0..LEN).map(|at| (3 * at + to) as u32).collect::<Vec<_>>();
    let shards = (0..3).map(|to| stream.clone_htod(&shard(to))).collect::<Result<Vec<_>, _>>()?;
    let (mut output, mut copy) = (stream.alloc_zeros::<u32>(LEN)?, reader.alloc_zeros::<u32>(LEN)?);
    reader.memcpy_dtod(&output, &mut copy)?;
    context.synchronize()?;
    rig.meet()?;

    // A group that is forgotten, or dropped by a panic, has started nothing.
    let mut forgotten = Group::new();
    forgotten.on(comm, &stream).send(&shards[0], 1)?;
    std::mem::forget(forgotten);
    let open = std::panic::AssertUnwindSafe(|| {
        let mut group = Group::new();
        group.on(comm, &stream).receive(&mut output, 0).unwrap();
        std::panic::resume_unwind(Box::new(()))
    });
    std::panic::catch_unwind(open).err().context("it did not unwind")?;

    let (mut outer, mut inner) = (Group::new(), Group::new());
    if comm.rank() == 0 {
        std::thread::sleep(Duration::from_millis(50));
        shards.iter().enumerate().try_for_each(|(to, shard)| inner.on(comm, &stream).send(shard, to))?;
    }
    outer.nest(inner);
    outer.on(comm, &stream).receive(&mut output, 0)?;
    outer.launch()?;
    reader.memcpy_dtod(&output, &mut copy)?;
    reader.synchronize()?;
    rig.meet()?;
    assert!(reader.clone_dtoh(&copy)? == shard(comm.rank()));
    Ok(comm.check()?)
}

/// Rank 0 has other counts than the rest: with the same longest shard and the same shard for rank 1, or with a longer one.
pub(crate) fn unequal_lists_of_counts(rig: &mut Rig, _: &Setup) -> Result<()> {
    for (scale, odd) in [(1, [1, 2, 3]), (100_000, [1, 2, 3]), (100_000, [3, 2, 3]), (100_000, [3, 2, 9])] {
        rig.connect(&Config::new())?;
        let counts = [odd, [3, 2, 1], [3, 2, 1]].map(|counts| counts.map(|count| count * scale));
        let trial = rig.load(Case::sum(DType::I32, 14 * scale))?;
        let call = |index: usize| {
            let (buffers, counts) = (trial.parts[index].arguments.buffers, &counts[rig.ranks.start + index]);
            Call::reduce_scatter_v(
                buffers.input.address(),
                buffers.output.address(),
                counts,
                DType::I32,
                tutti::Op::Sum,
            )
        };
        // SAFETY: each call's buffers have room for what that rank says.
        let error = error_of(rig, unsafe { rig.submit(call) })?;
        says(&error, ErrorKind::Mismatch, &[0], "rank 0 called reduce_scatter_v(sum, longest shard i32 x")?;
        rig.meet()?;
    }
    recover(rig, &Config::new())
}
