//! The symmetric heap as the host uses it, in host and GPU memory alike.

use std::ffi::c_void;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use clap::ValueEnum;
use tutti::raw::{Access, Allocation, Call, Memory, Queue};
use tutti::{Atomic, Compare, Config, DType, ErrorKind, Heap, Op, Protocol, Word};
use tutti_check::heap::heap_of;
use tutti_check::matrix::{self, Matrix};
use tutti_check::{Kind, Rig, Scope};

use crate::failures::expect;
use crate::setups::Setup;

pub(crate) fn at<T>(allocation: &Allocation, index: usize) -> *mut T {
    allocation.as_ptr().cast::<T>().wrapping_add(index)
}

/// Reads this PE's own elements.
pub(crate) fn read<T: Copy + Default>(heap: &Heap, from: *mut T, len: usize) -> Result<Vec<T>> {
    let mut values = vec![T::default(); len];
    let get = Access::get(values.as_mut_ptr().cast(), from.cast(), len, size_of::<T>(), heap.pe());
    // SAFETY: the vector has room, and the call is complete when it returns.
    unsafe { heap.submit(&[get], Queue::Host) }?;
    Ok(values)
}

pub(crate) fn write<T>(heap: &Heap, to: *mut T, values: &[T]) -> Result<()> {
    let put = Access::put(to.cast(), values.as_ptr().cast(), values.len(), size_of::<T>(), heap.pe());
    // SAFETY: as in `read`.
    Ok(unsafe { heap.submit(&[put], Queue::Host) }?)
}

#[track_caller]
pub(crate) fn assert_refused<T>(outcome: tutti::Result<T>, words: &str) {
    let error = outcome.err().unwrap_or_else(|| panic!("it was not refused with `{words}`"));
    assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(words), "{error:?}");
    assert!(!error.is_fatal());
}

pub(crate) fn run_matrix(rig: &mut Rig, matrix: Matrix) -> Result<()> {
    let cases = Matrix { buffers: vec![Kind::Heap], ..matrix }.cases(
        rig.size,
        rig.on_gpu(),
        Scope::value_variants(),
        1,
    );
    ensure!(cases.iter().any(|(_, cases)| !cases.is_empty()), "no case passes the filters");
    matrix::run(rig, &cases, |flags, wrong| assert_eq!(wrong, 0, "{flags}"))
}

pub(crate) fn every_collective_on_every_team(rig: &mut Rig, _: &Setup) -> Result<()> {
    let (scope, dtypes, ops) = (vec![Scope::Stream], vec![DType::F32], vec![Op::Sum]);
    let (count, root, protocol) = (vec![1031], vec![1], vec![matrix::Choice::Direct]);
    run_matrix(
        rig,
        Matrix {
            full: true,
            scope,
            dtypes,
            ops,
            count,
            root,
            protocol,
            misaligned: Some(true),
            ..Matrix::default()
        },
    )
}

/// Each PE signals the next that its data has come. A barrier would hide a signal that overtook the data.
pub(crate) fn puts_come_before_their_signals(rig: &mut Rig, setup: &Setup) -> Result<()> {
    const LEN: usize = 50_001;
    let (heap, me) = (heap_of(&rig.comms[0])?, rig.ranks.start);
    let (next, previous) = ((me + 1) % rig.size, (me + rig.size - 1) % rig.size);
    let [source, inbox, copy, flags] =
        [4 * LEN, 4 * LEN + 8, 4 * LEN, 16].map(|bytes| heap.allocate(bytes, 1).unwrap());
    let data = |pe: usize, round: u64| {
        (0..LEN as u32).map(|index| index * 131 + pe as u32 + 1000 * round as u32).collect::<Vec<_>>()
    };
    let copying = |way: fn(*mut c_void, *const c_void, usize, usize, usize) -> Access,
                   to: *mut u32,
                   from: *mut u32,
                   pe| way(to.cast(), from.cast(), LEN, 4, pe);
    for round in 1..=setup.calls(20)? as u64 {
        write(&heap, at(&source, 0), &data(me, round))?;
        let calls = [
            Access::wait_until(at(&flags, 1), Compare::GreaterOrEqual, round - 1),
            copying(Access::put, at(&inbox, 1), at(&source, 0), next).nonblocking(),
            Access::atomic(at(&flags, 0), Atomic::Set(round), next),
            Access::wait_until(at(&flags, 0), Compare::Equal, round),
            copying(Access::get, at(&copy, 0), at(&inbox, 1), me).nonblocking(),
            Access::atomic(at(&flags, 1), Atomic::Add(1u64), previous).nonblocking(),
        ];
        // SAFETY: all is in the heap, and is waited for.
        unsafe { heap.submit(&calls, if round % 2 == 0 { Queue::Host } else { rig.places[0].queue() }) }?;
        rig.places[0].wait()?;
        heap.quiet()?;
        ensure!(read::<u32>(&heap, at(&copy, 0), LEN)? == data(previous, round), "round {round} is wrong");
    }
    ensure!([0, LEN + 1].map(|guard| read::<u32>(&heap, at(&inbox, guard), 1).unwrap()[0]) == [0, 0]);
    rig.meet()
}

pub(crate) fn strides_go_either_way(rig: &mut Rig, _: &Setup) -> Result<()> {
    const ROOM: usize = 64 << 10;
    let (heap, me, queue) = (heap_of(&rig.comms[0])?, rig.ranks.start, rig.places[0].queue());
    let (next, previous) = ((me + 1) % rig.size, (me + rig.size - 1) % rig.size);
    let (source, dest) = (heap.allocate(ROOM, 1)?, heap.allocate(ROOM, 1)?);
    let data = |pe| tutti_reference::random(DType::U8, Op::Sum, 5, pe, ROOM);
    write(&heap, at(&source, 0), &data(me))?;
    for (size, strides, gets) in [
        (1, [3, 1], false),
        (2, [1, -2], true),
        (4, [-1, 5], false),
        (8, [2, 0], true),
        (16, [-2, -3], false),
    ] {
        write(&heap, at(&dest, 0), &[0xa5u8; ROOM])?;
        rig.meet()?;
        let (count, middle) = (601usize, ROOM / 2);
        let (way, pe) =
            if gets { (Access::get as fn(_, _, _, _, _) -> _, previous) } else { (Access::put as _, next) };
        let call: Access = way(
            at::<u8>(&dest, middle).cast(),
            at::<u8>(&source, middle).cast_const().cast(),
            count,
            size,
            pe,
        );
        // SAFETY: all is in the heap, and is waited for.
        unsafe { heap.submit(&[call.strided(strides[0], strides[1])], queue) }?;
        rig.meet()?;
        let (mut expected, theirs) = (vec![0xa5u8; ROOM], data(previous));
        for index in 0..count as isize {
            let [to, from] = strides.map(|stride| middle.wrapping_add_signed(index * stride * size as isize));
            expected[to..to + size].copy_from_slice(&theirs[from..from + size]);
        }
        ensure!(read::<u8>(&heap, at(&dest, 0), ROOM)? == expected, "{size} bytes by {strides:?}");
    }
    rig.meet()
}

pub(crate) fn atomics_count_once(rig: &mut Rig, _: &Setup) -> Result<()> {
    fn sequence<W: Word + From<u8> + Default + std::fmt::Debug>(
        heap: &Heap,
        queue: Queue,
        extreme: W,
    ) -> Result<()> {
        use Atomic::*;
        let (words, next, n) = (heap.allocate(3 * size_of::<W>(), 1)?, (heap.pe() + 1) % heap.pes(), W::from);
        let steps = [
            (Set(n(12)), 0),
            (Add(n(3)), 12),
            (And(n(6)), 15),
            (Or(n(9)), 6),
            (Xor(n(5)), 15),
            (CompareSwap(n(9), n(1)), 10),
        ];
        for (op, old) in
            steps.into_iter().chain([(CompareSwap(n(10), n(2)), 10), (Fetch, 2), (Set(extreme), 2)])
        {
            // SAFETY: the word is in the heap.
            assert_eq!(unsafe { heap.fetch(at(&words, 1), op, next, queue) }?, n(old), "{op:?}");
        }
        let compare = if extreme < n(0) { Compare::Less } else { Compare::Greater };
        // SAFETY: as above, and the fetch follows the wait.
        unsafe {
            heap.submit(
                &[Access::wait_until(at(&words, 1), compare, n(if extreme < n(0) { 0 } else { 100 }))],
                queue,
            )?;
            heap.fetch(at::<W>(&words, 1), Fetch, heap.pe(), queue)?;
        }
        assert_eq!(read(heap, at::<W>(&words, 0), 3)?, [n(0), extreme, n(0)]);
        Ok(())
    }
    let (heap, queue) = (heap_of(&rig.comms[0])?, rig.places[0].queue());
    sequence(&heap, queue, i32::MIN)?;
    sequence(&heap, queue, u32::MAX)?;
    sequence(&heap, queue, i64::MIN)?;
    sequence(&heap, Queue::Host, u64::MAX)?;

    let (counter, each) = (heap.allocate(8, 1)?, if rig.on_gpu() { 50 } else { 5000 });
    // SAFETY: the word is in the heap.
    let draw = |_| unsafe { heap.fetch(at(&counter, 0), Atomic::Add(1u64), rig.size - 1, queue) };
    let mut all = vec![0; each * rig.size];
    heap.world().all_gather(&(0..each).map(draw).collect::<Result<Vec<_>, _>>()?, &mut all)?;
    all.sort_unstable();
    ensure!(all.into_iter().eq(0..(each * rig.size) as u64), "a ticket was drawn twice");
    Ok(())
}

pub(crate) fn it_grows_and_uses_places_again(rig: &mut Rig, _: &Setup) -> Result<()> {
    let (comm, me) = (&rig.comms[0], rig.ranks.start);
    let heap = Heap::with_limit(comm, if rig.on_gpu() { Memory::Gpu } else { Memory::Host }, 64 << 20)?;
    let (small, start) = (heap.allocate(100, 4096)?, heap.backed_bytes());
    write(&heap, at(&small, 0), &[me as u8 + 1; 100])?;
    // It spans several shards of memory.
    let large = heap.allocate(40 << 20, 1)?;
    ensure!(small.as_ptr().addr() % 4096 == 0 && start <= 2 << 20 && heap.backed_bytes() > 40 << 20);
    ensure!(read::<u8>(&heap, at(&small, 0), 100)? == [me as u8 + 1; 100], "growth moved an allocation");
    write(&heap, at(&large, 0), &vec![me as u32 + 1; 10 << 20])?;
    // SAFETY: the buffer is in the heap, and the call is waited for.
    unsafe {
        comm.submit(
            &Call::all_reduce(large.as_ptr(), large.as_ptr(), 10 << 20, DType::U32, Op::Max),
            rig.places[0].queue(),
        )
    }?;
    rig.finish()?;
    ensure!(comm.last_route().context("no route")?.protocol == Protocol::Direct);
    ensure!(read::<u32>(&heap, at(&large, 0), 10 << 20)?.iter().all(|max| *max == rig.size as u32));

    // While one PE holds the allocation, its place is nobody's to take.
    let (address, mut held) = (large.as_ptr(), Some(large).filter(|_| me == 1));
    assert_eq!(heap.allocate(30 << 20, 1).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert!(heap.allocate(usize::MAX, 1).unwrap_err().to_string().contains("within its limit of 67108864"));
    held.take();
    let (size, again) = (heap.backed_bytes(), heap.allocate(30 << 20, 1)?);
    ensure!(again.as_ptr() == address && heap.backed_bytes() == size);
    ensure!(read::<u64>(&heap, at(&again, 0), 30 << 17)?.iter().all(|word| *word == 0), "it is not zeroed");

    // More than any machine has.
    let vast = Heap::with_limit(comm, if rig.on_gpu() { Memory::Gpu } else { Memory::Host }, 1 << 40)?;
    let error = vast.allocate(1 << 40, 1).err().context("a terabyte was allocated")?;
    ensure!(error.to_string().contains("the symmetric heap is exhausted"), "{error}");
    ensure!(error.kind() == ErrorKind::OutOfMemory && !error.is_fatal(), "{error:?}");
    ensure!(read::<u8>(&vast, at(&vast.allocate(5 << 20, 1)?, (5 << 20) - 1), 1)? == [0]);
    rig.meet()
}

/// An allocation is a call like any other, and a heap can be made again.
pub(crate) fn allocations_are_checked(rig: &mut Rig, _: &Setup) -> Result<()> {
    type Act = fn([&Heap; 2]) -> tutti::Result<()>;
    let usual: Act = |heaps| heaps[0].allocate(1000, 1).map(drop);
    let odd: [(Act, _); 5] = [
        (
            |heaps| heaps[0].world().all_reduce_in_place(&mut [1f32], Op::Sum),
            "rank 1 called all_reduce(sum, f32 x 1), but ranks 0 and 2 called heap_allocate()",
        ),
        (|heaps| heaps[0].allocate(1001, 1).map(drop), "rank 1 called heap_allocate(u8 x 1001"),
        (|heaps| heaps[0].allocate(1000, 512).map(drop), "aligned to 512"),
        (|heaps| heaps[0].world().split_strided(2, -1, 2).map(drop), "rank 1 called split_strided()"),
        (
            |heaps| heaps[1].allocate(1000, 1).map(drop),
            "rank 1 called heap_allocate(u8 x 1000, aligned to 256, in the heap of call",
        ),
    ];
    for (odd, words) in odd {
        let heaps = [heap_of(&rig.comms[0])?, heap_of(&rig.comms[0])?];
        let outcome = if rig.ranks.start == 1 { odd } else { usual }(heaps.each_ref());
        expect(&outcome.err().context("it succeeded")?, ErrorKind::Mismatch, 1, &[words])?;
        drop(heaps);
        rig.connect(&Config::new())?;
    }
    for round in 1..=3 {
        let heap = heap_of(&rig.comms[0])?;
        let word = heap.allocate(4, 1)?;
        // SAFETY: the word is in the heap.
        unsafe { heap.fetch(at(&word, 0), Atomic::Add(round), 0, Queue::Host) }?;
        rig.meet()?;
        ensure!(
            // SAFETY: as above.
            unsafe { heap.fetch(at::<u32>(&word, 0), Atomic::Fetch, 0, Queue::Host) }?
                == round * rig.size as u32
        );
    }
    Ok(())
}

pub(crate) fn bad_arguments_write_nothing(rig: &mut Rig, _: &Setup) -> Result<()> {
    let (heap, queue) = (heap_of(&rig.comms[0])?, rig.places[0].queue());
    let (ones, words, mut outside) = (heap.allocate(64, 1)?, heap.allocate(64, 1)?, [0u64; 8]);
    write(&heap, at(&ones, 0), &[1u64; 8])?;
    let put = |dest: *mut u64, count, pe| Access::put(dest.cast(), ones.as_ptr(), count, 8, pe);
    let (good, first) = (put(at(&words, 0), 8, 0), at::<u64>(&words, 0));
    for (bad, why) in [
        (put(outside.as_mut_ptr(), 8, 0), "not within this PE's symmetric heap"),
        (put(at(&words, 1), 8, 0), "64 bytes at"),
        (put(first, usize::MAX, 0), "not within"),
        (put(first, 8, 0).strided(-100, 1), "not within"),
        (put(first, 3, 0).strided(isize::MIN, 1), "not within"),
        (put(heap.peer(first.cast(), 1 - heap.pe())?.cast(), 1, 0), "not within"),
        (put(first, 8, 2), "PE 2 is not one of the 2 PEs"),
        (Access::get(std::ptr::null_mut(), first.cast(), 1, 8, 0), "null pointer"),
        (Access::atomic(first.wrapping_byte_add(4), Atomic::Set(1), 0), "is not aligned"),
        (Access::wait_until(outside.as_ptr(), Compare::Equal, 1), "not within"),
    ] {
        // SAFETY: nothing is done.
        assert_refused(unsafe { heap.submit(&[good, bad], queue) }, why);
    }
    assert_refused(heap.allocate(8, 3), "not a power of two");
    assert_refused(heap.peer(outside.as_ptr().cast(), 0), "not within");
    for (start, stride, size) in
        [(0, 1, 3), (2, -1, 2), (0, 0, 2), (0, 1, 0), (0, isize::MIN, 2), (0, 1, usize::MAX)]
    {
        assert_refused(heap.world().split_strided(start, stride, size), "are no part of a team of 2");
    }
    assert_refused(heap.world().split_2d(0), "at least one member");
    if !rig.on_gpu() {
        assert_refused(heap.handle(), "serves no stream or kernel");
    }
    rig.meet()?;
    ensure!(read(&heap, first, 8)? == [0; 8] && outside == [0; 8]);
    Ok(heap.world().check()?)
}

/// Rank 1 never sets the word that the others wait for.
pub(crate) fn a_wait_names_the_absent_pe(rig: &mut Rig, setup: &Setup) -> Result<()> {
    let kinds: &[_] = if setup.victim.is_some() {
        &[ErrorKind::Died]
    } else {
        &[ErrorKind::Aborted, ErrorKind::Left, ErrorKind::Timeout]
    };
    for &kind in kinds {
        // A heap keeps the timeout that its communicator was made with.
        let seconds = if kind == ErrorKind::Timeout { 3 } else { 60 };
        rig.connect(&Config::new().timeout(Duration::from_secs(seconds)))?;
        let heap = heap_of(&rig.comms[0])?;
        let word = heap.allocate(8, 1)?;
        if rig.ranks.start != 1 {
            let queue = if rig.ranks.start == 0 { rig.places[0].queue() } else { Queue::Host };
            // SAFETY: the word is in the heap, and the stream is waited for.
            let waited =
                unsafe { heap.submit(&[Access::wait_until(at(&word, 0), Compare::NotEqual, 0u64)], queue) };
            rig.places[0].wait()?;
            expect(&waited.and(heap.world().check()).err().context("it succeeded")?, kind, 1, &["rank 1"])?;
        }
        drop(heap);
        match kind {
            ErrorKind::Died if rig.ranks.start == 1 => std::process::exit(0),
            ErrorKind::Died => return Ok(()),
            ErrorKind::Aborted if rig.ranks.start == 1 => rig.comms[0].abort(),
            ErrorKind::Left if rig.ranks.start == 1 => rig.comms.clear(),
            _ => {}
        }
        rig.meet()?;
    }
    Ok(())
}

pub(crate) fn teams_nest_and_translate(rig: &mut Rig, _: &Setup) -> Result<()> {
    let (heap, me, pes) = (heap_of(&rig.comms[0])?, rig.ranks.start, rig.size);
    let check = |team: &tutti::Team, members: Vec<usize>| {
        let mut gathered = vec![0; members.len()];
        team.all_gather(&[me as u64], &mut gathered)?;
        ensure!(
            gathered.iter().map(|pe| *pe as usize).eq(members.iter().copied()),
            "{team:?} is not {members:?}"
        );
        for pe in 0..=pes {
            let rank = members.iter().position(|member| *member == pe);
            ensure!(
                heap.world().translate(pe, team) == rank
                    && team.translate(pe, heap.node()) == members.get(pe).copied()
            );
        }
        Ok(())
    };
    let (row, column) = heap.world().split_2d(5)?;
    check(&row, (0..pes).filter(|pe| pe / 5 == me / 5).collect())?;
    check(&column, (0..pes).filter(|pe| pe % 5 == me % 5).collect())?;
    let odd: Vec<_> = (0..pes).rev().filter(|pe| pe % 2 == 1).collect();
    let Some(team) = heap.world().split_strided(odd[0], -2, odd.len())? else {
        ensure!(me % 2 == 0);
        return Ok(());
    };
    check(&team, odd.clone())?;
    let inner: Vec<_> = odd.iter().copied().rev().step_by(3).collect();
    let nested = team.split_strided(odd.len() - 1, -3, inner.len())?;
    ensure!(nested.is_some() == inner.contains(&me));
    nested.map_or(Ok(()), |nested| check(&nested, inner))
}
