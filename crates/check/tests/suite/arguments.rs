//! What callers pass: bad buffers, and cudarc's types.

use std::ffi::c_void;
use std::sync::{Arc, OnceLock};

use anyhow::{Context as _, Result, ensure};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream};
use tutti::raw::Call;
use tutti::{Config, DType, ErrorKind, GpuSymmetric, Memory, Op, Protocol};
use tutti_check::memory::Buffers;
use tutti_check::{Arguments, Case, Collective, Kind, Rig};
use tutti_serving::{AllReduceNorm, Experts, ExpertsConfig};

use crate::failures::{expect, recover};
use crate::setups::Setup;

pub(crate) fn bad_buffers_are_refused(rig: &mut Rig, _: &Setup) -> Result<()> {
    let trial = rig.load(Case::sum(DType::F32, 1000))?;
    let mut on_host = [0f32; 1000];
    let on_host: *mut c_void = on_host.as_mut_ptr().cast();
    let (input, output) =
        (trial.parts[0].arguments.buffers.input.address(), trial.parts[0].arguments.buffers.output.address());
    let mut bad = vec![
        (input, input.wrapping_byte_add(4), 999, "partly overlap"),
        (output.wrapping_byte_add(4), output, 999, "partly overlap"),
        (input, output, usize::MAX / 2, "overflows"),
        (input, output.wrapping_byte_add(1), 10, "not aligned"),
        (std::ptr::null_mut(), output, 10, "input is a null pointer"),
    ];
    if rig.on_gpu() {
        bad.extend([
            (on_host, output, 1000, "is not GPU memory"),
            (input, on_host, 1000, "is not GPU memory"),
        ]);
        bad.push((output, output, 1 << 40, "past the end of its allocation"));
    }
    for (input, output, count, words) in bad {
        // SAFETY: the call is refused.
        let refused = unsafe { rig.submit(|_| Call::all_reduce(input, output, count, DType::F32, Op::Sum)) };
        let error = refused.err().with_context(|| format!("nothing said `{words}`"))?;
        ensure!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(words), "{error}");
    }
    rig.meet()?;
    rig.verify_untouched(&trial)?;
    rig.meet()?;
    rig.run(&trial).map(drop)
}

pub(crate) fn cudarc_slices(rig: &mut Rig, _: &Setup) -> Result<()> {
    const LEN: usize = 1 << 20;
    let (comm, stream) = (&rig.comms[0], CudaContext::new(0)?.new_stream()?);
    let values = |factor: usize| (0..LEN).map(|at| (at * factor) as u32).collect::<Vec<_>>();
    let (input, mut output) = (stream.clone_htod(&values(comm.rank() + 1))?, stream.alloc_zeros::<u32>(LEN)?);
    let mut symmetric = GpuSymmetric::<u32>::new(comm, &stream, LEN)?;
    stream.memcpy_dtod(&input, &mut symmetric.view_mut())?;
    stream.synchronize()?;
    rig.meet()?;

    let error = comm.on(&stream).all_reduce(&input, &mut output.slice_mut(1..), Op::Sum).unwrap_err();
    ensure!(error.to_string().contains("give the output 1048576"), "{error}");
    comm.on(&stream).all_reduce(&input, &mut output, Op::Sum)?;
    comm.on(&stream).all_reduce_in_place(&mut symmetric.view_mut(), Op::Max)?;
    comm.synchronize()?;
    assert_eq!(comm.last_route().map(|route| route.protocol), Some(Protocol::Direct));
    assert!(stream.clone_dtoh(&output)? == values(3) && stream.clone_dtoh(&symmetric.view())? == values(2));
    rig.meet()?;

    // cudarc's events do not go with a capture, so these buffers have none.
    // SAFETY: only this stream uses the buffer that is made without them.
    unsafe { stream.context().disable_event_tracking() };
    let mut data = stream.clone_htod(&values(comm.rank() + 1))?;
    stream.synchronize()?;
    rig.meet()?;
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    let error = comm.on(&stream).all_reduce_in_place(&mut data, Op::Sum).unwrap_err();
    ensure!(error.to_string().contains("capturable"), "{error}");
    // SAFETY: the buffer outlives the one replay.
    unsafe { comm.on(&stream).capturable() }.all_reduce_in_place(&mut data, Op::Sum)?;
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags)?.context("nothing was captured")?;
    graph.upload()?;
    rig.meet()?;
    graph.launch()?;
    stream.synchronize()?;
    comm.check()?;
    assert!(stream.clone_dtoh(&data)? == values(3));
    rig.meet()
}

/// Nothing may be remembered about an address, since other memory can come to have it.
pub(crate) fn memory_is_freed_and_allocated_again(rig: &mut Rig, _: &Setup) -> Result<()> {
    for kind in [Kind::Plain, Kind::Virtual, Kind::Pool, Kind::Managed, Kind::Pinned] {
        let mut addresses = Vec::new();
        for (collective, graph) in [
            (Collective::AllReduce, false),
            (Collective::SendReceive, true),
            (Collective::AllReduce, true),
            (Collective::SendReceive, false),
        ] {
            let (case, seed) =
                (Case { collective, graph, ..Case::sum(DType::F32, 400_000) }, rig.next_seed());
            let len = Arguments::room(&case, rig.size);
            // Ranks take turns, so that each gets back the address that it freed.
            let in_turn = |rig: &Rig, act: &mut dyn FnMut() -> Result<()>| {
                (0..rig.size).try_for_each(|rank| {
                    rig.meet().and_then(|()| if rank == rig.ranks.start { act() } else { Ok(()) })
                })
            };
            let mut memory = None;
            in_turn(rig, &mut || rig.places[0].allocate_as(kind, 2 * len).map(|span| memory = Some(span)))?;
            let memory = memory.context("every rank has a turn")?;
            addresses.push(memory.address());
            let room = Buffers { input: memory.part(0, len), output: memory.part(len, len) };
            let trial = rig.load_into(case, |rank, _| case.random_tile(seed, rank), vec![room])?;
            rig.run(&trial)?;
            // SAFETY: the trial is over.
            in_turn(rig, &mut || unsafe {
                rig.places[0].stream()?.free(kind, memory.address(), memory.len())
            })?;
        }
        ensure!(
            (1..addresses.len()).any(|at| addresses[..at].contains(&addresses[at])),
            "no {kind:?} address came again"
        );
    }
    Ok(())
}

/// cudarc remembers only the last stream that has read a slice, and a call may wait for long before it reads.
pub(crate) fn an_input_is_not_overwritten_in_flight(rig: &mut Rig, _: &Setup) -> Result<()> {
    const LEN: usize = 1 << 16;
    let (comm, context) = (&rig.comms[0], CudaContext::new(0)?);
    let (stream, other) = (context.new_stream()?, context.new_stream()?);
    let values = |rank: usize| Vec::from_iter((0..LEN as u32).map(|at| at + 7 * rank as u32));
    let (mut output, mut copy) = (stream.alloc_zeros::<u32>(LEN)?, stream.alloc_zeros::<u32>(LEN)?);
    for as_view in [false, true] {
        let mut input = stream.clone_htod(&values(comm.rank()))?;
        stream.synchronize()?;
        comm.barrier()?;
        std::thread::sleep(std::time::Duration::from_millis(300 * comm.rank() as u64));
        match as_view {
            true => comm.on(&stream).all_reduce(&input.slice(..), &mut output, Op::Sum)?,
            false => comm.on(&stream).all_reduce(&input, &mut output, Op::Sum)?,
        }
        other.memcpy_dtod(&input, &mut copy)?;
        other.memset_zeros(&mut input)?;
        other.synchronize()?;
        ensure!(
            stream.clone_dtoh(&output)? == Vec::from_iter((0..LEN as u32).map(|at| 2 * at + 7)),
            "the sums are wrong"
        );
    }
    Ok(())
}

/// The second rank's stream waits for the first rank's call as soon as it has the slice, so a second try could only hang.
pub(crate) fn an_input_of_two_threads_fails_both(rig: &mut Rig, _: &Setup) -> Result<()> {
    static INPUT: OnceLock<CudaSlice<f32>> = OnceLock::new();
    static STREAM: OnceLock<Arc<CudaStream>> = OnceLock::new();
    let first = STREAM.get_or_init(|| CudaContext::new(0).unwrap().new_stream().unwrap());
    let (input, stream) =
        (INPUT.get_or_init(|| first.alloc_zeros(8).unwrap()), first.context().new_stream()?);
    for call in ["all_reduce", "all_reduce_norm", "dispatch"] {
        rig.connect(&Config::new())?;
        let comm = &rig.comms[0];
        let norm = AllReduceNorm::new(comm, 8, DType::F32, Memory::Gpu)?;
        let experts = Experts::new(comm, &ExpertsConfig::new(2, 1, 8, DType::F32, 1), Memory::Gpu)?;
        let (mut output, mut rows) =
            (stream.alloc_zeros::<f32>(8)?, stream.alloc_zeros::<f32>(8 * experts.max_rows())?);
        let (ids, mut routing) =
            (stream.alloc_zeros::<i32>(1)?, experts.routing(|len| stream.alloc_zeros::<i32>(len))?);
        let mut make = || match call {
            "all_reduce" => comm.on(&stream).all_reduce(input, &mut output, Op::Sum),
            "all_reduce_norm" => norm.on(comm, &stream).run(input, &mut output),
            _ => experts.on(comm, &stream).dispatch(input, &ids, &mut rows, &mut routing),
        };
        stream.synchronize()?;
        rig.meet()?;
        (comm.rank() == 0).then(&mut make).transpose()?;
        rig.meet()?;
        let made = (comm.rank() == 1).then(make).transpose();
        stream.synchronize()?;
        let error = made.and(comm.check()).err().context("nothing was refused")?;
        expect(&error, ErrorKind::InvalidArgument, 1, &[call, "rank 0 has the same input"])?;
        ensure!(error.is_fatal());
    }
    recover(rig, &Config::new())
}

/// cudarc itself orders nothing once a slice's `CudaContext` has only default streams.
pub(crate) fn an_output_is_not_read_in_flight(rig: &mut Rig, _: &Setup) -> Result<()> {
    let comm = &rig.comms[0];
    for is_of_one_context in [true, false] {
        let (context, other) = (CudaContext::new(0)?, CudaContext::new(0)?);
        let stream = if is_of_one_context { &context } else { &other }.new_stream()?;
        let mut data = context.default_stream().clone_htod(&[comm.rank() as u32 + 1; 1000])?;
        context.default_stream().synchronize()?;
        comm.barrier()?;
        std::thread::sleep(std::time::Duration::from_millis(300 * comm.rank() as u64));
        comm.on(&stream).all_reduce_in_place(&mut data, Op::Sum)?;
        drop(stream);
        ensure!(context.default_stream().clone_dtoh(&data)? == [3; 1000], "it was read before the sum");
        comm.barrier()?;
    }
    Ok(())
}
