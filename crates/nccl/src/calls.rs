//! The calls that move data, and their operators.

use std::ffi::c_int;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed, Ordering::SeqCst};

use tutti::raw::{Call, Queue, Reduction};
use tutti::{DType, Group, Op};
use tutti_base::op::overlap;
use tutti_base::sync::lock;
use tutti_ffi::{Failure, Outcome, natural, needed};
use tutti_serving::raw::{AddBias, Buffer};

use crate::abi::{self, CallConfig, Handle, Input, OPS, Output, Stream};
use crate::exports;
use crate::group::{Task, submit};
use crate::handle::Comm;

/// A call that waits for the end of its group.
pub(crate) struct Queued {
    comm: Arc<Comm>,
    stream: Stream,
    what: What,
}

enum What {
    Even(Call<'static>),
    /// A sum, and what is added to it.
    Biased(Call<'static>, AddBias),
    /// The bytes to send to each rank, and to receive from each.
    Listed(Input, Output, [Vec<Range<usize>>; 2]),
}

impl Queued {
    #[inline]
    fn call(&self) -> Call<'_> {
        match &self.what {
            What::Even(call) | What::Biased(call, _) => *call,
            What::Listed(input, output, [sends, receives]) => {
                Call::all_to_all_v(*input, sends, *output, receives, DType::U8).overlapping()
            }
        }
    }

    pub(crate) fn check(&self) -> Outcome {
        Ok(self.call().check(self.comm.working()?)?)
    }

    #[inline]
    pub(crate) fn launch(calls: &[Self]) -> Outcome {
        Self::check_none_follows_a_bias(calls)?;
        // Either a stop sees these counts, or `working` sees the stop.
        calls.iter().for_each(|queued| _ = queued.comm.launchers.fetch_add(1, SeqCst));
        let outcome = Self::submit(calls).and_then(|()| calls.iter().try_for_each(Self::add_bias));
        calls.iter().for_each(|queued| _ = queued.comm.launchers.fetch_sub(1, SeqCst));
        outcome
    }

    /// Biases are added after all calls of a group, so a later call would take sums that lack theirs.
    #[inline]
    fn check_none_follows_a_bias(calls: &[Self]) -> Outcome {
        for (at, queued) in calls.iter().enumerate() {
            let What::Biased(_, add) = &queued.what else { continue };
            let [sums, bias] = add.buffers();
            for later in &calls[at + 1..] {
                let buffers = later.call().buffers(later.comm.working()?)?;
                let mut outputs = buffers.iter().skip(1).step_by(2);
                if buffers.iter().any(|buffer| overlap(buffer, sums))
                    || outputs.any(|output| overlap(output, bias))
                {
                    return Err(Failure::usage(
                        "a call uses the output of an earlier ncclAllReduceWithBias of its group, or writes that one's bias; \
                         end the group between them",
                    ));
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn add_bias(&self) -> Outcome {
        let What::Biased(_, bias) = &self.what else { return Ok(()) };
        // SAFETY: RCCL's callers lend the bias as they do the other buffers.
        Ok(unsafe { bias.launch(self.comm.working()?, self.stream) }?)
    }

    #[inline]
    fn submit(calls: &[Self]) -> Outcome {
        let mut group = Group::new();
        for queued in calls {
            let comm = queued.comm.working()?;
            let call = queued.call();
            let queue = Queue::Stream(queued.stream);
            // SAFETY: NCCL's callers lend the buffers and the stream on the same terms.
            unsafe {
                if calls.len() == 1 {
                    return Ok(comm.submit(&call, queue)?);
                }
                group.submit(comm, &call, queue)?;
            }
        }
        Ok(group.launch()?)
    }
}

/// A call's count and type. Ranks that only copy need agree on no more than the bytes.
#[inline]
fn bytes(count: usize, dtype: c_int) -> Outcome<usize> {
    count
        .checked_mul(abi::dtype(dtype)?.size())
        .ok_or_else(|| Failure::argument("the size in bytes overflows; the count is in elements"))
}

#[inline]
fn reduction(comm: &Comm, op: c_int, dtype: DType) -> Outcome<Reduction<'static>> {
    if let Some(op) = OPS.get(op as usize) {
        return Ok((*op).into());
    }
    match lock(&comm.operators).get(&op) {
        Some((made_for, reduction)) if *made_for == dtype => Ok(*reduction),
        Some((made_for, _)) => {
            Err(Failure::argument(format_args!("operator {op} was made for {made_for}, not {dtype}")))
        }
        None => Err(Failure::argument(format_args!("{op} is not an operator of this communicator"))),
    }
}

#[inline]
fn transfer(comm: Handle, stream: Stream, what: impl FnOnce(&Comm) -> Outcome<What>) -> Outcome {
    submit(|| {
        Comm::get(comm).and_then(|comm| Ok(Some(Task::Call(Queued { what: what(&comm)?, comm, stream }))))
    })
}

/// An empty collective is checked, and then waits for nobody.
///
/// # Safety
/// `config` must be null, or an `ncclCollConfig_t`.
#[inline]
unsafe fn collective(
    (count, comm, stream, config): (usize, Handle, Stream, *const CallConfig),
    call: impl FnOnce(&Comm) -> Outcome<Call<'static>>,
) -> Outcome {
    submit(|| {
        // SAFETY: NCCL asks the program for a null `config`, or one that its initialiser has set up.
        if unsafe { abi::versioned(config, CallConfig::default()) }?.launch_event != 0 {
            return Err(Failure::usage("launchCompletionEvent is not offered"));
        }
        let comm = Comm::get(comm)?;
        let queued = Queued { what: What::Even(call(&comm)?), comm, stream };
        if count == 0 { queued.check().map(|()| None) } else { Ok(Some(Task::Call(queued))) }
    })
}

/// Exports each collective with a config and without. A body makes the call, given the communicator.
macro_rules! collectives {
    ($(fn $name:ident, $configured:ident($input:ident, $output:ident, $count:ident $(, $more:ident)*) |$comm:tt| $call:expr;)*) => {
        exports! {$(
            fn $name($input: Input, $output: Output, $count: usize, $($more: c_int,)* comm: Handle, stream: Stream) {
                // SAFETY: there is no config.
                unsafe { collective(($count, comm, stream, std::ptr::null()), |$comm| Ok($call)) }
            }

            fn $configured($input: Input, $output: Output, $count: usize, $($more: c_int,)* comm: Handle, stream: Stream, config: *const CallConfig) {
                // SAFETY: NCCL asks the program to keep the buffers and the stream until the call completes.
                unsafe { collective(($count, comm, stream, config), |$comm| Ok($call)) }
            }
        )*}
    };
}

collectives! {
    fn ncclAllReduce, ncclAllReduceConfig(input, output, count, dtype, op) |comm| {
        let dtype = abi::dtype(dtype)?;
        Call::all_reduce(input, output, count, dtype, reduction(comm, op, dtype)?)
    };
    fn ncclReduce, ncclReduceConfig(input, output, count, dtype, op, root) |comm| {
        let dtype = abi::dtype(dtype)?;
        Call::reduce(input, output, count, dtype, reduction(comm, op, dtype)?, natural(root, "root")?)
    };
    fn ncclReduceScatter, ncclReduceScatterConfig(input, output, count, dtype, op) |comm| {
        let dtype = abi::dtype(dtype)?;
        Call::reduce_scatter(input, output, count, dtype, reduction(comm, op, dtype)?)
    };
    fn ncclBroadcast, ncclBroadcastConfig(input, output, count, dtype, root) |_|
        Call::broadcast(input, output, bytes(count, dtype)?, DType::U8, natural(root, "root")?);
    fn ncclAllGather, ncclAllGatherConfig(input, output, count, dtype) |_|
        Call::all_gather(input, output, bytes(count, dtype)?, DType::U8);
    fn ncclGather, ncclGatherConfig(input, output, count, dtype, root) |_|
        Call::gather(input, output, bytes(count, dtype)?, DType::U8, natural(root, "root")?);
    fn ncclScatter, ncclScatterConfig(input, output, count, dtype, root) |_|
        Call::scatter(input, output, bytes(count, dtype)?, DType::U8, natural(root, "root")?);
    fn ncclAlltoAll, ncclAlltoAllConfig(input, output, count, dtype) |_| all_to_all(input, output, count, dtype)?;
}

/// nccl-tests times this in place, and ignores the result.
fn all_to_all(input: Input, output: Output, count: usize, dtype: c_int) -> Outcome<Call<'static>> {
    Ok(Call::all_to_all(input, output, bytes(count, dtype)?, DType::U8).overlapping())
}

/// Each rank's range of a buffer, in bytes.
///
/// # Safety
/// Both lists must be null, or have an item for each rank.
unsafe fn ranges(
    counts: *const usize,
    offsets: *const usize,
    dtype: c_int,
    ranks: usize,
) -> Outcome<Vec<Range<usize>>> {
    // SAFETY: each of the program's lists has an entry for every rank.
    let (counts, offsets) =
        unsafe { (abi::list(counts, ranks, "counts")?, abi::list(offsets, ranks, "displs")?) };
    let range = |(count, offset): (&usize, &usize)| match count {
        0 => Ok(0..0),
        _ => Ok(bytes(*offset, dtype)?..bytes(offset.saturating_add(*count), dtype)?),
    };
    abi::dtype(dtype).and_then(|_| counts.iter().zip(offsets).map(range).collect())
}

/// A buffer, and the counts and the offsets of its shards.
type Shards<Buffer> = (Buffer, *const usize, *const usize);

/// # Safety
/// Each list must be null, or have an entry for each rank.
unsafe fn all_to_all_v(
    sent: Shards<Input>,
    received: Shards<Output>,
    dtype: c_int,
    comm: Handle,
    stream: Stream,
) -> Outcome {
    transfer(comm, stream, |comm| {
        let ranks = comm.ready()?.size();
        // SAFETY: each of the program's lists has an entry for every rank.
        let lists =
            unsafe { [ranges(sent.1, sent.2, dtype, ranks)?, ranges(received.1, received.2, dtype, ranks)?] };
        Ok(What::Listed(sent.0, received.0, lists))
    })
}

exports! {
    fn ncclBcast(data: Output, count: usize, dtype: c_int, root: c_int, comm: Handle, stream: Stream) {
        let call = |_: &Comm| Ok(Call::broadcast(data, data, bytes(count, dtype)?, DType::U8, natural(root, "root")?));
        // SAFETY: there is no config.
        unsafe { collective((count, comm, stream, std::ptr::null()), call) }
    }

    /// RCCL's older spelling.
    fn ncclAllToAll(input: Input, output: Output, count: usize, dtype: c_int, comm: Handle, stream: Stream) {
        // SAFETY: there is no config.
        unsafe { collective((count, comm, stream, std::ptr::null()), |_| all_to_all(input, output, count, dtype)) }
    }

    /// RCCL's older spelling.
    fn ncclAllToAllv(
        input: Input, send_counts: *const usize, send_offsets: *const usize,
        output: Output, receive_counts: *const usize, receive_offsets: *const usize,
        dtype: c_int, comm: Handle, stream: Stream
    ) {
        // SAFETY: the caller's lists have an entry for each rank.
        unsafe { all_to_all_v((input, send_counts, send_offsets), (output, receive_counts, receive_offsets), dtype, comm, stream) }
    }

    /// RCCL's.
    fn ncclAlltoAllv(
        input: Input, send_counts: *const usize, send_offsets: *const usize,
        output: Output, receive_counts: *const usize, receive_offsets: *const usize,
        dtype: c_int, comm: Handle, stream: Stream
    ) {
        // SAFETY: the caller's lists have an entry for each rank.
        unsafe { all_to_all_v((input, send_counts, send_offsets), (output, receive_counts, receive_offsets), dtype, comm, stream) }
    }

    /// RCCL's.
    fn ncclAllReduceWithBias(input: Input, output: Output, count: usize, dtype: c_int, op: c_int, comm: Handle, stream: Stream, bias: Input) {
        transfer(comm, stream, |comm| {
            let dtype = abi::dtype(dtype)?;
            if OPS.get(op as usize) != Some(&Op::Sum) {
                return Err(Failure::argument("a bias goes only with ncclSum"));
            }
            let bias = AddBias::new(comm.working()?, Buffer::unchecked(output), Buffer::unchecked(bias), count, dtype)?;
            Ok(What::Biased(Call::all_reduce(input, output, count, dtype, Op::Sum), bias))
        })
    }

    fn ncclSend(input: Input, count: usize, dtype: c_int, peer: c_int, comm: Handle, stream: Stream) {
        transfer(comm, stream, |_| Ok(What::Even(Call::send(input, bytes(count, dtype)?, DType::U8, natural(peer, "peer")?))))
    }

    fn ncclRecv(output: Output, count: usize, dtype: c_int, peer: c_int, comm: Handle, stream: Stream) {
        transfer(comm, stream, |_| Ok(What::Even(Call::receive(output, bytes(count, dtype)?, DType::U8, natural(peer, "peer")?))))
    }

    fn ncclRedOpCreatePreMulSum(op: Option<&mut c_int>, scalar: Input, dtype: c_int, residence: c_int, comm: Handle) {
        // Numbers are of the process, so that one communicator's does not pass for another's.
        static MADE: AtomicI32 = AtomicI32::new(0);
        let op = needed(op, "op")?;
        let dtype = abi::dtype(dtype)?;
        let comm = Comm::get(comm)?;
        // SAFETY: on the host, it is one element.
        let host_bytes = || unsafe { abi::list(scalar.cast::<u8>(), dtype.size(), "scalar") };
        let reduction = match residence {
            0 => Reduction::premultiplied_by(needed((!scalar.is_null()).then_some(scalar), "scalar")?),
            1 => Reduction::premultiplied(host_bytes()?.iter().rfold(0, |bits, byte| bits << 8 | u64::from(*byte))),
            _ => return Err(Failure::argument(format_args!("{residence} is not a scalar's residence"))),
        };
        *op = OPS.len() as c_int + MADE.fetch_add(1, Relaxed).rem_euclid(1 << 30);
        lock(&comm.operators).insert(*op, (dtype, reduction));
        Ok(())
    }

    /// Calls that have it keep their copy.
    fn ncclRedOpDestroy(op: c_int, comm: Handle) {
        let unknown = || Failure::argument(format_args!("{op} is not an operator that was made for this communicator"));
        lock(&Comm::get(comm)?.operators).remove(&op).map(drop).ok_or_else(unknown)
    }
}
