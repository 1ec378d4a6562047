//! A GPU for each rank. On the stand-in, its rules check much that these scenarios do not assert.

use anyhow::{Result, ensure};
use cudarc::driver::sys;
use tutti::raw::{Access, Call, Queue};
use tutti::{Atomic, DType, ErrorKind, Protocol};
use tutti_check::cuda::link_counts;
use tutti_check::heap::heap_of;
use tutti_check::{Case, Collective, Kind, Rig};

use crate::heap::{at, read};
use crate::results::in_each_protocol;
use crate::setups::{Layout, Setup};

/// Each collective, eager or replayed, on plain or symmetric buffers.
pub(crate) fn every_collective_is_right(rig: &mut Rig, setup: &Setup) -> Result<()> {
    in_each_protocol(rig, setup, |rig, protocol| {
        for (turn, &collective) in Collective::two_sided().iter().enumerate() {
            let turn = turn + protocol as usize;
            let count =
                if protocol == Protocol::Inline { 67 } else { 9001 } / collective.most_shards(rig.size);
            let (dtype, kind) = (
                [DType::F32, DType::BF16][turn % 2],
                [Kind::Symmetric, Kind::Plain, Kind::Symmetric][turn % 3],
            );
            rig.check(Case { collective, kind, graph: turn.is_multiple_of(4), ..Case::sum(dtype, count) })?;
        }
        Ok(())
    })
}

/// Only with peer access that works and is allowed, and only on memory that it covers.
pub(crate) fn calls_go_direct_only_where_they_can(rig: &mut Rig, setup: &Setup) -> Result<()> {
    rig.connect(&tutti::Config::new().protocol(Protocol::Direct))?;
    let is_one_process = setup.layout != Layout::Processes;
    for (kind, is_open) in [
        (Kind::Symmetric, true),
        (Kind::Plain, is_one_process),
        (Kind::Pool, is_one_process),
        (Kind::Virtual, false),
    ] {
        rig.check(Case { kind, ..Case::sum(DType::F32, 3001) })?;
        let expected = if is_open && setup.has_peer_access() { Protocol::Direct } else { Protocol::Staged };
        let taken = rig.comms[0].last_route().map(|route| route.protocol);
        ensure!(taken == Some(expected), "a call on {kind:?} memory went {taken:?}");
    }
    Ok(())
}

pub(crate) fn without_atomics_a_signal_is_set_and_an_add_refused(rig: &mut Rig, _: &Setup) -> Result<()> {
    let (heap, queue) = (heap_of(&rig.comms[0])?, rig.places[0].queue());
    let (words, next) = (heap.allocate(16, 8)?, (heap.pe() + 1) % heap.pes());
    let set = Access::atomic(at::<u64>(&words, 0), Atomic::Set(10 + next as u64), next);
    let add_to = |pe| Access::atomic(at::<u64>(&words, 1), Atomic::Add(5), pe);
    // SAFETY: the words are in the heap, and the stream is waited for.
    unsafe { heap.submit(&[set, add_to(heap.pe())], queue) }?;
    rig.meet()?;
    ensure!(read(&heap, at::<u64>(&words, 0), 2)? == [10 + heap.pe() as u64, 5]);
    rig.meet()?;
    if heap.pe() == 0 {
        // SAFETY: as above.
        unsafe { heap.submit(&[add_to(next)], queue) }?;
        rig.places[0].wait()?;
        let error = heap.world().check().expect_err("the add was made");
        ensure!(
            error.kind() == ErrorKind::Unavailable && error.to_string().contains("has no atomics"),
            "{error}"
        );
    }
    rig.meet()
}

/// The usual exchange of halos: a kernel stores to a peer, and after a barrier that peer's kernel reads it.
pub(crate) fn a_barrier_completes_earlier_stores(rig: &mut Rig, _: &Setup) -> Result<()> {
    const SOURCE: &str = r#"extern "C" __global__ void add(unsigned* to, const unsigned* from, unsigned more) { *to = *from + more; }"#;
    let (comm, place) = (&rig.comms[0], &rig.places[0]);
    let (heap, kernel) =
        (heap_of(comm)?, tutti::raw::load_kernel(comm.device().unwrap_or(0), SOURCE, "add")?);
    let (words, stream) = (heap.allocate(12, 4)?, place.stream()?.handle());
    let halo = heap.peer(at::<u32>(&words, 1).cast(), (heap.pe() + 1) % heap.pes())?.cast::<u32>();
    let add = |mut to: *mut u32, mut from: *mut u32, mut more: u32| {
        let mut arguments = [(&raw mut to).cast(), (&raw mut from).cast(), (&raw mut more).cast()];
        // SAFETY: these are the kernel's arguments, and the words outlast it.
        unsafe {
            sys::cuLaunchKernel(
                kernel.cast(),
                1,
                1,
                1,
                1,
                1,
                1,
                0,
                stream.cast(),
                arguments.as_mut_ptr(),
                std::ptr::null_mut(),
            )
        }
        .result()
    };
    let graphs = rig.capture(|| {
        add(halo, at(&words, 0), 100 + heap.pe() as u32)?;
        // SAFETY: it has no buffers.
        unsafe { comm.submit(&Call::barrier(), Queue::Stream(stream)) }?;
        add(at(&words, 2), at(&words, 1), 1)?;
        // It keeps the graph's end from completing the stores in the barrier's place.
        // SAFETY: as above.
        Ok(unsafe { comm.submit(&Call::barrier(), Queue::Stream(stream)) }?)
    })?;
    rig.replay(&graphs).and_then(|()| rig.finish())?;
    let previous = (heap.pe() + heap.pes() - 1) % heap.pes();
    ensure!(read(&heap, at::<u32>(&words, 2), 1)? == [101 + previous as u32]);
    rig.meet()
}

/// In CUDA's default mode, asking about a pool spoils a capture.
pub(crate) fn a_strict_capture_takes_pool_memory(rig: &mut Rig, _: &Setup) -> Result<()> {
    rig.connect(&tutti::Config::new().protocol(Protocol::Direct))?;
    let (trial, stream) =
        (rig.load(Case { kind: Kind::Pool, ..Case::sum(DType::F32, 3001) })?, rig.places[0].stream()?);
    // SAFETY: the stream is live.
    unsafe {
        sys::cuStreamBeginCapture_v2(
            stream.handle().cast(),
            sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
        )
    }
    .result()?;
    rig.call_all(&[&trial])?;
    let graph = stream.end_capture()?;
    rig.meet().and_then(|()| stream.replay(&graph))?;
    rig.verify(&trial)
}

/// A pair's all-reduce needs the message to cross once each way. Headers, and the flags of inline packets, come on top.
pub(crate) fn links_carry_what_they_must(rig: &mut Rig, _: &Setup) -> Result<()> {
    for (protocol, bytes, most) in [
        (Protocol::Inline, 8 << 10, 2.2),
        (Protocol::Staged, 1 << 20, 1.02),
        (Protocol::Direct, 1 << 20, 1.02),
    ] {
        rig.connect(&tutti::Config::new().protocol(protocol))?;
        let trial = rig.load(Case::sum(DType::F32, bytes / 4))?;
        let before = [link_counts(0, 1), link_counts(1, 0)];
        ensure!(rig.run(&trial)?.protocol == protocol);
        let [there, back] = [link_counts(0, 1), link_counts(1, 0)];
        let crossed = there.stored - before[0].stored + back.loaded - before[1].loaded;
        ensure!(
            (1.0..=most).contains(&(crossed as f64 / bytes as f64)),
            "{crossed} bytes crossed for {bytes} in {protocol}"
        );
        let fences = there.fences - before[0].fences;
        ensure!((fences == 0) == (protocol == Protocol::Inline), "{protocol} has {fences} fences");
    }
    Ok(())
}
