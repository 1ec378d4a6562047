//! Cases on a symmetric heap: on any shape of team, from the host, a stream or a kernel.

use std::ffi::c_void;

use anyhow::{Context as _, Result};
use clap::ValueEnum;
use tutti::raw::{Access, KernelLaunch, Memory, Queue};
use tutti::{Communicator, DType, Heap, Op};

use crate::memory::{Buffers, Span};
use crate::{Arguments, Case, Collective, Part, Rig, Variant, custom_sum, submit};

/// Who makes a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ValueEnum)]
pub enum Scope {
    /// The host, on a stream if there is a GPU
    #[value(alias = "host")]
    Stream,
    /// 256 threads of a kernel
    Block,
    /// 32 threads of a kernel
    Warp,
    /// One thread of a kernel
    Thread,
}

/// The calls that kernels have, by their numbers in `in_kernel.cuh`.
const IN_KERNELS: [Collective; 8] = {
    use Collective::*;
    [AllReduce, ReduceScatter, Broadcast, AllGather, AllToAll, Barrier, Put, Get]
};

fn element_name(dtype: DType) -> Option<&'static str> {
    let names = [
        "signed char",
        "u8",
        "short",
        "u16",
        "int",
        "u32",
        "long long",
        "u64",
        "f16",
        "bf16",
        "float",
        "double",
    ];
    names.get(dtype as usize).copied()
}

impl Scope {
    /// Whether it can make a case's call.
    pub fn takes(self, case: &Case) -> bool {
        let can_reduce =
            element_name(case.dtype).is_some() && case.op != Op::Average && case.variant == Variant::Plain;
        self == Self::Stream
            || IN_KERNELS.contains(&case.collective) && (can_reduce || !case.collective.reduces())
    }
}

/// Which PEs make a call together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ValueEnum)]
pub enum Shape {
    /// All
    World,
    /// Every second, from the last down
    Strided,
    /// Each row of three, of which the last may be short
    Row,
    /// Each column of those rows
    Column,
}

/// The CUDA source that makes a case's call inside a kernel.
pub fn program(case: &Case) -> String {
    let element = if case.collective.reduces() { element_name(case.dtype) } else { None };
    let macros =
        element.map(|element| format!("#define ELEMENT {element}\n#define OPERATOR Op::{:?}\n", case.op));
    format!("#define SCOPE {:?}\n{}{}", case.scope, macros.unwrap_or_default(), include_str!("in_kernel.cuh"))
}

#[repr(C)]
struct Order {
    dest: *mut c_void,
    source: *mut c_void,
    count: usize,
    call: i32,
    peer: i32,
    repeats: u32,
}

/// One PE's way to make a case's call on a team.
pub struct HeapCall<'a> {
    heap: &'a Heap<'a>,
    team: &'a tutti::Team<'a>,
    case: Case,
    /// The `CUfunction`, if a kernel makes the call.
    kernel: Option<*mut c_void>,
}

impl<'a> HeapCall<'a> {
    /// This may load a kernel, so no call may be in flight.
    pub fn new(heap: &'a Heap<'a>, team: &'a tutti::Team<'a>, case: &Case) -> Result<Self> {
        let device = if case.scope != Scope::Stream { team.device() } else { None };
        let kernel =
            device.map(|device| tutti::raw::load_kernel(device, &program(case), "calls")).transpose()?;
        Ok(Self { heap, team, case: *case, kernel })
    }

    /// Makes the call so many times.
    ///
    /// # Safety
    /// As for [`Communicator::submit`]. The buffers must have the same offsets in the heap on all PEs.
    pub unsafe fn make(&self, arguments: &Arguments, queue: Queue, repeats: u32) -> Result<()> {
        let (Self { heap, team, case, .. }, Buffers { input, output }) = (self, arguments.buffers);
        let dest = output.address();
        let source = input.address();
        let bytes = case.shard_bytes();
        let [next, previous] =
            case.neighbours(team.rank(), team.size()).map(|rank| team.pe(rank).unwrap_or(0));
        if let (Some(function), Queue::Stream(stream)) = (self.kernel, queue) {
            let call = IN_KERNELS
                .iter()
                .position(|call| *call == case.collective)
                .context("kernels lack that call")?;
            let peer = match case.collective {
                Collective::Put => next,
                Collective::Get => previous,
                _ => case.root,
            };
            let count = if case.collective.reduces() { case.count } else { bytes };
            let handle = team.handle()?;
            let order = Order { dest, source, count, call: call as i32, peer: peer as i32, repeats };
            let arguments = [(&raw const handle).cast(), (&raw const order).cast()];
            let block = [[0, 256, 32, 1][case.scope as usize], 1, 1];
            let launch = KernelLaunch::new(function, [1; 3], block, arguments.as_ptr());
            // SAFETY: these are the kernel's arguments, and the caller vouches for the buffers.
            return Ok(unsafe { heap.launch(&launch, stream) }?);
        }
        let (call, more) = arguments.calls();
        let calls: Vec<_> = [call].into_iter().chain(more).map(|call| (&***team, call, queue)).collect();
        // SAFETY: passed on.
        let once = |_| unsafe {
            match case.collective {
                Collective::Put => heap.submit(&[Access::put(dest, source, bytes, 1, next)], queue),
                Collective::Get => heap.submit(&[Access::get(dest, source, bytes, 1, previous)], queue),
                _ => submit(&calls, false),
            }
        };
        Ok((0..repeats).try_for_each(once)?)
    }
}

/// A heap in the memory that a communicator's calls are on.
pub fn heap_of(comm: &Communicator) -> Result<Heap<'_>> {
    Ok(Heap::new(comm, if comm.device().is_some() { Memory::Gpu } else { Memory::Host })?)
}

/// Runs cases on a rig of one rank, whose inputs repeat `tile(case, rank, shard)`. It tells `done` the outcome of each,
/// which is this PE's count of wrong values.
pub fn run(
    rig: &mut Rig,
    cases: &[Case],
    tile: impl Fn(&Case, usize, usize) -> Vec<u8>,
    mut done: impl FnMut(&Case, Result<u64>) -> Result<()>,
) -> Result<()> {
    let Rig { team: all, comms, places, size, .. } = rig;
    let heap = heap_of(&comms[0])?;
    let place = &mut places[0];
    let needs = |shapes: &[Shape]| cases.iter().any(|case| shapes.contains(&case.shape));
    let strided =
        needs(&[Shape::Strided]).then(|| heap.world().split_strided(*size - 1, -2, size.div_ceil(2)));
    let (row, column) =
        needs(&[Shape::Row, Shape::Column]).then(|| heap.world().split_2d(3)).transpose()?.unzip();
    let strided = strided.transpose()?.flatten();
    let teams = [Some(heap.world()), strided.as_ref(), row.as_ref(), column.as_ref()];

    let most_room =
        |case| (1..=*size).map(|members| Rig::room_for(&Case { in_place: true, ..case }, members)).max();
    let room = cases.iter().copied().filter_map(most_room).max().unwrap_or(0);
    let arena = heap.allocate(2 * room, 1)?;
    for case in cases {
        let mut check = || {
            let Some(team) = teams[case.shape as usize] else {
                return all.barrier().and(all.barrier()).map(|()| 0);
            };
            let local = Case { root: case.root % team.size(), ..*case };
            let [input, output] = [0, usize::from(!case.in_place)].map(|second| {
                let shift =
                    case.skew.map_or(0, |skew| (skew + 1 + 5 * second) % 8) * case.dtypes()[second].size();
                // SAFETY: the arena outlives the calls, which are waited for.
                unsafe { Span::new(arena.as_ptr(), 2 * room) }
                    .part(second * room + shift, Arguments::room(&local, team.size()))
            });
            let first = team.pe(0).unwrap_or(0);
            let mut part =
                Part::new(&local, team.rank(), team.size(), Buffers { input, output }, |rank, shard| {
                    tile(case, first + rank, shard)
                });
            part.arguments.operator =
                (case.variant == Variant::Custom).then(|| custom_sum(team)).transpose()?;
            let call = HeapCall::new(&heap, team, &local)?;
            part.write(place)?;
            place.wait().and_then(|()| all.barrier())?;
            // SAFETY: as above, and all PEs lay their buffers out alike.
            unsafe { call.make(&part.arguments, place.queue(), 1) }?;
            place.wait()?;
            heap.world().check().and(team.check())?;
            all.barrier()?;
            part.count_wrong(place, true)
        };
        done(case, check())?;
    }
    Ok(())
}
