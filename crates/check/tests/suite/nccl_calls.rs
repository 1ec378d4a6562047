//! How the tests of `libnccl.so.2` make communicators, turn a case into NCCL's calls, and check the codes.
#![expect(clippy::undocumented_unsafe_blocks, reason = "each is a call of NCCL's, on a trial's buffers")]

use std::ffi::{CStr, c_void};
use std::ptr::null;
use std::sync::atomic::{AtomicUsize, Ordering::Acquire};
use std::time::Duration;

use ::nccl::*;
use anyhow::{Context as _, Result, ensure};
use tutti::{DType, Op};
use tutti_check::{Arguments, Case, Collective, Rig, Trial, Variant};

pub(crate) const FLOAT: i32 = 7;

pub(crate) static REFUSING: std::sync::Mutex<()> = std::sync::Mutex::new(());

pub(crate) fn last_error() -> String {
    unsafe { CStr::from_ptr(ncclGetLastError(0)) }.to_string_lossy().into_owned()
}

/// In the order of their numbers. The stand-in's AMD GPUs are MI300s.
pub(crate) fn dtypes() -> [DType; 12] {
    use DType::*;
    let [e4m3, e5m2] = if tutti_check::hip::is_amd() { [F8E4M3Fnuz, F8E5M2Fnuz] } else { [F8E4M3, F8E5M2] };
    [I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, e4m3, e5m2]
}

pub(crate) fn succeeds(code: Code) -> Result<()> {
    ensure!(code == Code::Success, "{code:?}: {}", last_error());
    Ok(())
}

/// Makes a call, which must give this code, or else success.
macro_rules! expect_of_nccl {
    ($call:expr) => {
        $crate::nccl_calls::nccl!($call, Success, "")
    };
    ($call:expr, $code:ident, $words:expr) => {{
        // The last error is the process's, so threads take turns at refusals, which wait for no peer.
        let _turn = (Code::$code == Code::InvalidArgument).then(|| $crate::nccl_calls::REFUSING.lock());
        let code = unsafe { $call };
        ensure!(
            code == Code::$code && last_error().contains($words),
            "{} gave {code:?}: {}",
            stringify!($call),
            last_error()
        );
    }};
}

pub(crate) use expect_of_nccl as nccl;

/// A place for a handle.
pub(crate) fn slot() -> &'static AtomicUsize {
    Box::leak(Box::default())
}

/// Makes a call for each of the thread's ranks in a group, and returns the handles that they were given.
pub(crate) fn grouped(
    rig: &Rig,
    call: impl Fn(usize, Option<&'static AtomicUsize>) -> Result<()>,
) -> Result<Vec<Handle>> {
    let slots: Vec<_> = rig.ranks.clone().map(|_| slot()).collect();
    nccl!(ncclGroupStart());
    slots.iter().enumerate().try_for_each(|(index, slot)| call(index, Some(slot)))?;
    nccl!(ncclGroupEnd());
    Ok(slots.iter().map(|slot| slot.load(Acquire)).collect())
}

pub(crate) fn shared_id(rig: &Rig) -> Result<Id> {
    let mut id = Id([0; 128]);
    if rig.ranks.start == 0 {
        nccl!(ncclGetUniqueId(Some(&mut id)));
    }
    rig.team.share(&mut id.0).map(|()| id)
}

pub(crate) fn init(rig: &Rig, config: &Config) -> Result<Vec<Handle>> {
    let (id, size) = (shared_id(rig)?, rig.size as i32);
    grouped(rig, |index, slot| {
        rig.places[index].stream()?.context.enter()?;
        succeeds(unsafe { ncclCommInitRankConfig(slot, size, id, (rig.ranks.start + index) as i32, config) })
    })
}

pub(crate) fn state(comm: Handle) -> Result<i32> {
    loop {
        let mut state = -1;
        nccl!(ncclCommGetAsyncError(comm, Some(&mut state)));
        if state != Code::InProgress as i32 {
            return Ok(state);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// One rank's call of a case.
pub(crate) fn call(
    case: &Case,
    arguments: &Arguments,
    (rank, ranks): (usize, usize),
    comm: Handle,
    stream: *mut c_void,
) -> Result<()> {
    let dtype = dtypes().iter().position(|known| *known == case.dtype);
    let op = [Op::Sum, Op::Product, Op::Max, Op::Min, Op::Average].iter().position(|known| *known == case.op);
    let (dtype, mut op) =
        (dtype.context("not NCCL's type")? as i32, op.context("not NCCL's operator")? as i32);
    let (from, to) = (arguments.buffers.input.address(), arguments.buffers.output.address());
    let (count, root, [next, previous]) = (case.count, case.root as i32, case.neighbours(rank, ranks));
    let [sent, received] = arguments
        .shards
        .each_ref()
        .map(|shards| shards.iter().map(|shard| (shard.len(), shard.start)).unzip::<_, _, Vec<_>, Vec<_>>());
    match (case.variant, case.scalars(ranks).chunks(case.dtype.size()).nth(rank)) {
        (Variant::Premultiplied, Some(scalar)) => {
            nccl!(ncclRedOpCreatePreMulSum(Some(&mut op), scalar.as_ptr().cast(), dtype, 1, comm))
        }
        (Variant::PremultipliedBy, _) => {
            nccl!(ncclRedOpCreatePreMulSum(Some(&mut op), arguments.notes[0].address(), dtype, 0, comm))
        }
        _ => {}
    }
    nccl!(ncclGroupStart());
    nccl!(match case.collective {
        Collective::AllReduce => ncclAllReduce(from, to, count, dtype, op, comm, stream),
        Collective::Reduce => ncclReduceConfig(from, to, count, dtype, op, root, comm, stream, null()),
        Collective::Broadcast if case.in_place => ncclBcast(to, count, dtype, root, comm, stream),
        Collective::Broadcast => ncclBroadcast(from, to, count, dtype, root, comm, stream),
        Collective::ReduceScatter => ncclReduceScatter(from, to, count, dtype, op, comm, stream),
        Collective::AllGather => ncclAllGather(from, to, count, dtype, comm, stream),
        Collective::Gather => ncclGather(from, to, count, dtype, root, comm, stream),
        Collective::Scatter => ncclScatter(from, to, count, dtype, root, comm, stream),
        Collective::AllToAll if rank == 0 => ncclAllToAll(from, to, count, dtype, comm, stream),
        Collective::AllToAll => ncclAlltoAll(from, to, count, dtype, comm, stream),
        Collective::AllToAllV => [ncclAllToAllv, ncclAlltoAllv][rank % 2](
            from,
            sent.0.as_ptr(),
            sent.1.as_ptr(),
            to,
            received.0.as_ptr(),
            received.1.as_ptr(),
            dtype,
            comm,
            stream
        ),
        _ => ncclSend(from, count, dtype, next as i32, comm, stream),
    });
    if case.collective == Collective::SendReceive {
        // Only the bytes must agree.
        nccl!(ncclRecv(to, case.shard_bytes(), 0, previous as i32, comm, stream));
    }
    if case.variant != Variant::Plain {
        nccl!(ncclRedOpDestroy(op, comm));
    }
    succeeds(unsafe { ncclGroupEnd() })
}

/// Makes and checks a trial's call. Returns the blocks of a graph's largest kernel.
pub(crate) fn run(rig: &mut Rig, comms: &[Handle], trial: &Trial) -> Result<u32> {
    let one = |index: usize, _| {
        let (place, stream) = ((rig.ranks.start + index, rig.size), rig.places[index].stream()?.handle());
        call(&trial.case, &trial.parts[index].arguments, place, comms[index], stream)
    };
    let all = || grouped(rig, one).map(drop);
    let graphs = if trial.case.graph { rig.capture(all)? } else { all().map(|()| Vec::new())? };
    rig.replay(&graphs)?;
    rig.verify(trial)?;
    ensure!(comms.iter().all(|comm| state(*comm).is_ok_and(|state| state == 0)), "{}", last_error());
    Ok(graphs.iter().map(|graph| graph.blocks).max().unwrap_or(0))
}

pub(crate) fn check(rig: &mut Rig, comms: &[Handle], case: Case) -> Result<u32> {
    rig.load(case).and_then(|trial| run(rig, comms, &trial))
}

pub(crate) fn collectives() -> impl Iterator<Item = Collective> {
    Collective::even().iter().copied().chain([Collective::AllToAllV, Collective::SendReceive])
}

pub(crate) fn destroy(rig: &Rig, comms: &[Handle]) -> Result<()> {
    grouped(rig, |index, _| succeeds(unsafe { ncclCommFinalize(comms[index]) }))?;
    comms.iter().try_for_each(|comm| succeeds(unsafe { ncclCommDestroy(*comm) }))
}

/// The sum of `rank + 1` over a communicator's members.
pub(crate) fn signature_barrier(rig: &mut Rig, comm: Handle) -> Result<u8> {
    let (byte, stream) = (rig.places[0].allocate(1)?, rig.places[0].stream()?.handle());
    rig.places[0].write(&[rig.ranks.start as u8 + 1], byte)?;
    nccl!(ncclAllReduce(byte.address(), byte.address(), 1, 1, 0, comm, stream));
    Ok(rig.places[0].read(byte)?[0])
}
