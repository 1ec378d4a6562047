//! The functions of `libnccl.so.2`, called as a C program would. `crates/nccl/tests` has all that needs no GPU.
#![expect(clippy::undocumented_unsafe_blocks, reason = "each is a call of NCCL's, on a trial's buffers")]

use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicUsize, Ordering::Acquire};

use ::nccl::*;
use anyhow::{Context as _, Result, ensure};
use tutti::{DType, Op, Protocol};
use tutti_check::memory::{Buffers, Span};
use tutti_check::{Case, Collective, Pattern, Rig, Variant};

use crate::nccl_calls::{
    FLOAT, call, check, collectives, destroy, dtypes, grouped, init, last_error, nccl, run, shared_id,
    signature_barrier, slot, state, succeeds,
};
use crate::setups::{Layout, Setup};

pub(crate) fn nccl_makes_every_call(rig: &mut Rig, setup: &Setup) -> Result<()> {
    let comms = if setup.layout == Layout::Group {
        let slots: Vec<AtomicUsize> = (0..rig.size).map(|_| 0.into()).collect();
        let devices = Vec::from_iter(rig.comms.iter().map(|comm| comm.device().unwrap_or(0) as i32));
        nccl!(ncclCommInitAll(slots.as_ptr(), rig.size as i32, devices.as_ptr()));
        slots.into_iter().map(AtomicUsize::into_inner).collect()
    } else {
        init(rig, &Config::default())?
    };
    for (turn, (collective, count)) in collectives()
        .flat_map(|collective| [0, 5, 40_001, 500_000].map(|count| (collective, count)))
        .enumerate()
    {
        let (root, in_place) = (
            if collective.has_root() { turn % rig.size } else { 0 },
            collective.can_be_in_place() && turn % 3 == 0,
        );
        let graph = turn % 5 == 1 && (setup.layout != Layout::Threads || setup.has_queues());
        check(
            rig,
            &comms,
            Case {
                collective,
                root,
                in_place,
                graph,
                pattern: Pattern::Ragged,
                ..Case::sum(DType::BF16, count)
            },
        )?;
    }
    for dtype in dtypes() {
        let plain = [Op::Sum, Op::Product, Op::Max, Op::Min, Op::Average].map(|op| (op, Variant::Plain));
        for (op, variant) in
            plain.into_iter().chain([(Op::Sum, Variant::Premultiplied), (Op::Sum, Variant::PremultipliedBy)])
        {
            check(rig, &comms, Case { op, variant, ..Case::sum(dtype, 1000) })?;
        }
    }
    destroy(rig, &comms)
}

/// The count ends within a row of the kernel that adds.
pub(crate) fn rccl_adds_a_bias(rig: &mut Rig, _: &Setup) -> Result<()> {
    const COUNT: usize = 2 * 4096 + 77;
    const BFLOAT16: i32 = 9;
    let (comms, (me, bytes)) = (init(rig, &Config::default())?, (rig.ranks.start, 2 * COUNT));
    let data = |seed, rank| tutti_reference::random(DType::BF16, Op::Sum, seed, rank, COUNT);
    let place = &mut rig.places[0];
    let [input, bias, output] = [data(1, me), data(2, me), vec![0xa5; bytes + 64]].map(|data| {
        let span = place.allocate(data.len()).unwrap();
        unsafe { place.stream().unwrap().upload(&data, span.address().cast()) }.unwrap();
        span
    });
    let stream = place.stream()?.handle();
    let call = |op, bias| unsafe {
        ncclAllReduceWithBias(input.address(), output.address(), COUNT, BFLOAT16, op, comms[0], stream, bias)
    };
    for (op, bias) in [(2, bias.address()), (0, output.address()), (0, null_mut())] {
        ensure!(call(op, bias) == Code::InvalidArgument, "{}", last_error());
    }
    for (from, to) in [(output, input), (input, output), (input, bias)] {
        nccl!(ncclGroupStart());
        succeeds(call(0, bias.address()))?;
        nccl!(ncclAllReduce(from.address(), to.address(), COUNT, BFLOAT16, 0, comms[0], stream));
        ensure!(
            unsafe { ncclGroupEnd() } == Code::InvalidUsage && last_error().contains("end the group between")
        );
    }
    // A later call may read the bias.
    nccl!(ncclGroupStart());
    succeeds(call(0, bias.address()))?;
    nccl!(ncclAllReduce(bias.address(), input.address(), COUNT, BFLOAT16, 0, comms[0], stream));
    nccl!(ncclGroupEnd());
    let reduce = |all: &[Vec<u8>]| {
        tutti_reference::reduce(DType::BF16, Op::Sum, &Vec::from_iter(all.iter().map(Vec::as_slice)))
    };
    let sum = reduce(&Vec::from_iter((0..rig.size).map(|rank| data(1, rank))));
    ensure!(rig.places[0].read(output)? == [reduce(&[sum, data(2, me)]), vec![0xa5; 64]].concat());
    destroy(rig, &comms)
}

pub(crate) fn nccl_windows_go_direct(rig: &mut Rig, setup: &Setup) -> Result<()> {
    const ROOM: usize = 40 << 20;
    let comms = init(rig, &Config::default())?;
    for is_shareable in [true, false] {
        // Each rank's window lies elsewhere in an allocation of another size.
        let allocate = |index: usize| {
            let (mut start, skip) = (null_mut(), (rig.ranks.start + index) * (3 << 20));
            match is_shareable {
                true => nccl!(ncclMemAlloc(Some(&mut start), skip + ROOM)),
                false => start = rig.places[index].allocate(skip + ROOM)?.address(),
            }
            Ok((start, unsafe { Span::new(start, skip + ROOM) }.part(skip, ROOM)))
        };
        let (mut rooms, mut windows) = (Vec::new(), Vec::new());
        for _ in 0..2 {
            let room = (0..comms.len()).map(allocate).collect::<Result<Vec<_>>>()?;
            windows.push(grouped(rig, |index, slot| {
                succeeds(unsafe {
                    ncclCommWindowRegister(comms[index], room[index].1.address(), ROOM, slot, 1)
                })
            })?);
            rooms.push(room);
        }
        for (turn, collective) in collectives().enumerate() {
            let case = Case {
                collective,
                graph: turn % 3 == 0,
                in_place: collective.can_be_in_place() && turn % 2 == 0,
                ..Case::sum(DType::F32, 1_500_001)
            };
            let (buffers, seed) = (
                |index: usize| Buffers { input: rooms[0][index].1, output: rooms[1][index].1 },
                rig.next_seed(),
            );
            let tile = |rank, shard| case.random_tile(seed << 8 | shard as u64, rank);
            let trial = rig.load_into(case, tile, (0..comms.len()).map(buffers).collect())?;
            run(rig, &comms, &trial)?;
            let route = inspect(comms[0], |comm| comm.last_route()).flatten().context("no route")?;
            let expected = if is_shareable || setup.layout != Layout::Processes || setup.maps_buffers()? {
                Protocol::Direct
            } else {
                Protocol::Staged
            };
            // The sends and the receives of these lie in different windows.
            ensure!(
                route.protocol == expected || collective == Collective::SendReceive,
                "{route:?} for {case:?}"
            );
        }
        rig.meet()?;
        for (index, (window, (start, span))) in windows
            .into_iter()
            .zip(rooms)
            .flat_map(|(windows, room)| windows.into_iter().zip(room).enumerate())
        {
            let mut address = null_mut();
            nccl!(ncclWinGetUserPtr(comms[index], window, Some(&mut address)));
            ensure!(address == span.address());
            nccl!(ncclCommWindowDeregister(comms[index], window));
            nccl!(ncclMemFree(if is_shareable { start } else { null_mut() }));
        }
    }
    destroy(rig, &comms)
}

pub(crate) fn nccl_keeps_to_max_ctas(rig: &mut Rig, _: &Setup) -> Result<()> {
    let (mut config, large) = (Config::default(), Case { graph: true, ..Case::sum(DType::F32, 1 << 20) });
    let free = init(rig, &config)?;
    ensure!(check(rig, &free, large)? > 8);
    config.max_blocks = 3;
    let split =
        grouped(rig, |index, slot| succeeds(unsafe { ncclCommSplit(free[index], 0, 0, slot, &config) }))?;
    for comms in [init(rig, &config)?, split] {
        for collective in collectives() {
            let blocks = check(rig, &comms, Case { collective, ..large })?;
            ensure!((1..=3).contains(&blocks), "{collective:?} has {blocks} blocks");
        }
    }
    Ok(())
}

/// Four processes, whose calls do not block.
pub(crate) fn nccl_splits_shrinks_and_grows(rig: &mut Rig, _: &Setup) -> Result<()> {
    let (rank, id, mut config) = (rig.ranks.start as i32, shared_id(rig)?, Config::default());
    let [world, part, shrunk, grown, last] = [(); 5].map(|()| slot());
    let settle = |comm: &AtomicUsize| {
        state(comm.load(Acquire)).and_then(|state| (state == 0).then_some(()).with_context(last_error))
    };
    config.blocking = 0;
    nccl!(ncclCommInitRankScalable(Some(world), 4, rank, 1, Some(&id), &config), InProgress, "");
    settle(world)?;
    let comm = world.load(Acquire);

    nccl!(ncclCommSplit(comm, if rank == 1 { -1 } else { 7 }, -rank, Some(part), null()), InProgress, "");
    settle(world)?;
    if rank != 1 {
        let (mut new_rank, mut size) = (-1, -1);
        nccl!(ncclCommUserRank(part.load(Acquire), Some(&mut new_rank)));
        nccl!(ncclCommCount(part.load(Acquire), Some(&mut size)));
        ensure!(
            (new_rank, size, signature_barrier(rig, part.load(Acquire))?)
                == ([2, -1, 1, 0][rank as usize], 3, 8)
        );
    }
    ensure!((part.load(Acquire) == 0) == (rank == 1));
    nccl!(ncclCommAbort(part.load(Acquire)));

    // Rank 2 never joins the others' call, which they end with their shrink.
    let (trial, id) = (rig.load(Case::sum(DType::F32, 100))?, shared_id(rig)?);
    if rank == 2 {
        nccl!(ncclCommGrow(0, 4, Some(&id), 3, Some(grown), &config), InProgress, "");
        settle(grown)?;
    } else {
        call(
            &trial.case,
            &trial.parts[0].arguments,
            (rank as usize, 4),
            comm,
            rig.places[0].stream()?.handle(),
        )?;
        nccl!(ncclCommShrink(comm, &2, 1, Some(shrunk), null(), 1), InProgress, "");
        settle(world)?;
        ensure!(signature_barrier(rig, shrunk.load(Acquire))? == 7);
        nccl!(
            ncclCommGrow(shrunk.load(Acquire), 4, Some(&id).filter(|_| rank == 0), -1, Some(grown), null()),
            InProgress,
            ""
        );
        settle(shrunk)?;
    }
    let comm = grown.load(Acquire);
    ensure!(signature_barrier(rig, comm)? == 10);

    rig.meet()?;
    if rank == 0 {
        call(&trial.case, &trial.parts[0].arguments, (0, 4), comm, rig.places[0].stream()?.handle())?;
    }
    nccl!(ncclCommRevoke(comm, 0));
    rig.meet()?;
    nccl!(ncclBcast(null_mut(), 0, FLOAT, 0, comm, null_mut()), InvalidUsage, "revoked");
    nccl!(ncclCommSplit(comm, rank % 2, 0, Some(last), null()), InProgress, "");
    settle(grown)?;
    ensure!(signature_barrier(rig, last.load(Acquire))? == [4, 6][rank as usize % 2]);
    [world, shrunk, grown, last]
        .iter()
        .try_for_each(|comm| succeeds(unsafe { ncclCommDestroy(comm.load(Acquire)) }))
}

pub(crate) fn nccl_is_lenient_only_where_nccl_is(rig: &mut Rig, _: &Setup) -> Result<()> {
    let (comm, trial) = (init(rig, &Config::default())?[0], rig.load(Case::sum(DType::F32, 1000))?);
    let (Buffers { input, output }, stream) =
        (trial.parts[0].arguments.buffers, rig.places[0].stream()?.handle());
    let (from, to, rank, mut op) = (input.address(), output.address(), rig.ranks.start, 0);
    nccl!(ncclAllReduce(from, to, 0, 12, 0, comm, stream), InvalidArgument, "is not a data type");
    nccl!(ncclAllReduce(from, to, 1, FLOAT, 5, comm, stream), InvalidArgument, "is not an operator");
    nccl!(
        ncclBroadcast(from, to, 0, FLOAT, 2, comm, stream),
        InvalidArgument,
        "the root is not one of the 2 ranks"
    );
    nccl!(ncclSend(from, 1, FLOAT, -1, comm, stream), InvalidArgument, "`peer` is -1");
    nccl!(ncclAllGather(from, to, usize::MAX / 2, FLOAT, comm, stream), InvalidArgument, "overflows");
    nccl!(
        ncclAllReduce((&raw const op).cast(), to, 1, FLOAT, 0, comm, stream),
        InvalidArgument,
        "is not GPU memory"
    );
    nccl!(ncclRedOpCreatePreMulSum(Some(&mut op), from, FLOAT, 0, comm));
    nccl!(ncclAllReduce(from, to, 1, 2, op, comm, stream), InvalidArgument, "was made for f32, not i32");
    rig.verify_untouched(&trial)?;

    // An empty call of one rank's is none, and overlapping buffers are the caller's affair.
    if rank == 0 {
        nccl!(ncclAllReduce(null(), null_mut(), 0, FLOAT, 0, comm, stream));
    }
    nccl!(ncclAlltoAll(to, to, 500, FLOAT, comm, stream));
    nccl!(ncclBroadcast(from, to, [1000, 4000][rank], [FLOAT, 1][rank], 0, comm, stream));
    run(rig, &[comm], &trial)?;

    // An abort after the last call is no failure of a peer that is still to check it.
    let other = init(rig, &Config::default())?[0];
    run(rig, &[other], &trial)?;
    if rank == 0 {
        nccl!(ncclCommAbort(other));
    }
    rig.meet()?;
    ensure!(rank == 0 || state(other)? == 0);

    let submitted = unsafe { ncclAllReduce(from, to, 1000, FLOAT, rank as i32, comm, stream) };
    rig.meet()?;
    ensure!(
        matches!(submitted, Code::Success | Code::InvalidUsage) && state(comm)? == Code::InvalidUsage as i32
    );
    ensure!(
        last_error().contains("rank 1 called all_reduce(product, f32 x 1000), but rank 0"),
        "{}",
        last_error()
    );
    succeeds(unsafe { ncclCommAbort(comm) })
}

/// A window is freed while a graph has it, and other memory takes its address. Then the graph outlives a destroy.
pub(crate) fn nccl_graphs_outlive_what_they_used(rig: &mut Rig, _: &Setup) -> Result<()> {
    const ROOM: usize = 16 << 20;
    let (comm, case) =
        (init(rig, &Config::default())?[0], Case { in_place: true, ..Case::sum(DType::F32, 1 << 20) });
    let (stream, place) = (rig.places[0].stream()?.handle(), (rig.ranks.start, rig.size));
    let mut addresses = Vec::new();
    let mut load = |rig: &mut Rig| {
        let (mut start, seed) = (null_mut(), rig.next_seed());
        nccl!(ncclMemAlloc(Some(&mut start), ROOM));
        addresses.push(start);
        let room = unsafe { Span::new(start, ROOM) };
        Ok((
            start,
            rig.load_into(
                case,
                |rank, _| case.random_tile(seed, rank),
                vec![Buffers { input: room, output: room }],
            )?,
        ))
    };
    let (start, first) = load(rig)?;
    let window =
        grouped(rig, |_, slot| succeeds(unsafe { ncclCommWindowRegister(comm, start, ROOM, slot, 1) }))?[0];
    let _graphs = rig.capture(|| call(&case, &first.parts[0].arguments, place, comm, stream))?;
    nccl!(ncclCommWindowDeregister(comm, window));
    nccl!(ncclMemFree(start));
    let (_, second) = load(rig)?;
    ensure!(addresses[0] == addresses[1], "the address was not used again, so this shows nothing");
    run(rig, &[comm], &second)?;

    let trial = rig.load(case)?;
    let graphs = rig.capture(|| call(&case, &trial.parts[0].arguments, place, comm, stream))?;
    nccl!(ncclCommDestroy(comm));
    rig.replay(&graphs)?;
    rig.verify(&trial)
}

/// Rank 1 never calls. Rank 0 cleans up first the communicator whose call is queued behind the other's.
pub(crate) fn nccl_aborts_in_any_order(rig: &mut Rig, _: &Setup) -> Result<()> {
    let mut config = Config::default();
    let [first, second] = [init(rig, &config)?[0], init(rig, &config)?[0]];
    let (trial, mut start) = (rig.load(Case::sum(DType::F32, 1000))?, null_mut());
    nccl!(ncclMemAlloc(Some(&mut start), 1000));
    let window =
        grouped(rig, |_, slot| succeeds(unsafe { ncclCommWindowRegister(second, start, 1000, slot, 1) }))?[0];
    let (third, part) = (slot(), slot());
    config.blocking = 0;
    nccl!(
        ncclCommInitRankConfig(Some(third), 2, shared_id(rig)?, rig.ranks.start as i32, &config),
        InProgress,
        ""
    );
    ensure!(state(third.load(Acquire))? == 0);
    rig.meet()?;
    if rig.ranks.start == 0 {
        for comm in [first, second] {
            call(&trial.case, &trial.parts[0].arguments, (0, 2), comm, rig.places[0].stream()?.handle())?;
        }
        nccl!(ncclCommWindowDeregister(second, window));
        nccl!(ncclCommSplit(third.load(Acquire), 0, 0, Some(part), null()), InProgress, "");
        [third.load(Acquire), second, first]
            .into_iter()
            .try_for_each(|comm| succeeds(unsafe { ncclCommAbort(comm) }))?;
    }
    rig.meet()?;
    for comm in [first, second].into_iter().filter(|_| rig.ranks.start == 1) {
        ensure!(
            state(comm)? == Code::RemoteError as i32 && last_error().contains("rank 0 aborted"),
            "{}",
            last_error()
        );
    }
    ensure!(part.load(Acquire) == 0);
    rig.verify_untouched(&trial)
}

pub(crate) fn nccl_sleeps_and_wakes(rig: &mut Rig, _: &Setup) -> Result<()> {
    let (comms, case) = (init(rig, &Config::default())?, Case::sum(DType::F32, 30_001));
    let statistics = || {
        let mut values = [u64::MAX; 4];
        for (which, value) in values.iter_mut().enumerate() {
            nccl!(ncclCommMemStats(comms[0], which as i32, Some(value)));
        }
        Ok(values)
    };
    let [suspendable, is_suspended, persistent, total] = statistics()?;
    ensure!(is_suspended == 0 && suspendable > persistent && total == suspendable + persistent);
    // Without the flag there is nothing to suspend.
    nccl!(ncclCommSuspend(comms[0], 0));
    check(rig, &comms, case)?;
    grouped(rig, |index, _| succeeds(unsafe { ncclCommSuspend(comms[index], 1) }))?;
    ensure!(statistics()? == [suspendable, 1, persistent, total]);
    let (byte, stream) = (rig.places[0].allocate(1)?.address(), rig.places[0].stream()?.handle());
    nccl!(ncclAllReduce(byte, byte, 1, 1, 0, comms[0], stream), InvalidUsage, "is suspended");
    rig.meet()?;
    grouped(rig, |index, _| succeeds(unsafe { ncclCommResume(comms[index]) }))?;
    check(rig, &comms, case)?;
    destroy(rig, &comms)
}

pub(crate) fn nccl_properties_are_true(rig: &mut Rig, setup: &Setup) -> Result<()> {
    // `ncclCommProperties_t` of NCCL 2.32, as 4-byte words. A guard follows it.
    let properties = |comm| {
        let mut words = [u32::MAX; 40];
        words[..4].copy_from_slice(&[152, 0, 0xcafe_beef, 23207]);
        let mut aligned: [u64; 20] = unsafe { std::mem::transmute(words) };
        nccl!(ncclCommQueryProperties(comm, aligned.as_mut_ptr().cast()));
        Ok((unsafe { std::mem::transmute::<[u64; 20], [u32; 40]>(aligned) }, aligned[7]))
    };
    let (first, second) = (init(rig, &Config::default())?[0], init(rig, &Config::default())?[0]);
    let ((words, hash), (rank, size)) = (properties(first)?, (rig.ranks.start as u32, rig.size as u32));
    // Where each rank sees only its own GPU, that is the first to CUDA alone.
    let nvml_index = if setup.needs_stand_in { rank } else { words[7] };
    ensure!(words[4..13] == [rank, size, 0, nvml_index, 0, 0, size, 0, 0], "{words:?}");
    ensure!(words[16..38] == [0; 22] && words[38..] == [u32::MAX; 2]);
    let mut of_rank_0 = if rank == 0 { hash.to_ne_bytes() } else { [0; 8] };
    rig.team.share(&mut of_rank_0)?;
    ensure!(hash.to_ne_bytes() == of_rank_0 && hash != properties(second)?.1);
    Ok(())
}
