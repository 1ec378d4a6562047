//! The NCCL or RCCL library that `--against` names, loaded at run time.
//!
//! Nothing of NCCL's is torn down: that is slow and collective, and the end of the process does it too.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{Context as _, Result, bail, ensure};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use tutti::{Communicator, DType, Op};
use tutti_check::cuda::Context;
use tutti_check::memory::{Buffers, Span};
use tutti_check::{Arguments, Case, Collective, Team, Variant};

use crate::process::set_if_unset;
use clap::ValueEnum;

type Status = c_int;
type Handle = *mut c_void;

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

/// The function that a collective is made of, if NCCL is timed on it. Uneven ones are groups, as NCCL's users write them.
fn function_of(collective: Collective) -> Option<&'static str> {
    use Collective::*;
    Some(match collective {
        AllReduce => "ncclAllReduce",
        Reduce | ReduceScatterV => "ncclReduce",
        Broadcast | AllGatherV => "ncclBroadcast",
        ReduceScatter => "ncclReduceScatter",
        AllGather => "ncclAllGather",
        Gather => "ncclGather",
        Scatter => "ncclScatter",
        AllToAll => "ncclAlltoAll",
        AllToAllV | SendReceive => "ncclSend",
        AllToAllCounted | GatherV | ScatterV | Scan | ExclusiveScan | Barrier | Put | Get => return None,
    })
}
const SYMMETRIC_WINDOW: c_int = 1;
const FIRST_WITH_FP8: c_int = 22400;
const FIRST_WITH_SHARED_GPUS: c_int = 23000;

pub(super) struct Nccl {
    library: &'static Library,
    version: c_int,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
    group_start: unsafe extern "C" fn() -> Status,
    group_end: unsafe extern "C" fn() -> Status,
    /// By the order of `Collective`. Old versions lack some.
    collectives: Vec<Option<unsafe extern "C" fn()>>,
    receive: unsafe extern "C" fn(),
}

/// NCCL's side of one rank.
pub(super) struct Member {
    pub(super) comm: Handle,
    pub(super) buffers: Buffers,
    pub(super) context: Context,
}

/// Sets the variables that NCCL needs here and the user has not set, and returns them.
pub(super) fn set_variables(ranks_per_gpu: usize, is_one_machine: bool) -> Vec<String> {
    // Every rank's blocks must be resident at once. NVIDIA promises that for two ranks only.
    let blocks = (128 / ranks_per_gpu).max(1).to_string();
    let defaults = [
        ("NCCL_SOCKET_IFNAME", "lo", is_one_machine),
        ("NCCL_IB_DISABLE", "1", is_one_machine),
        ("NCCL_RAS_ENABLE", "0", is_one_machine),
        ("NCCL_MULTI_RANK_GPU_ENABLE", "1", ranks_per_gpu > 1),
        ("NCCL_MAX_CTAS", &blocks, ranks_per_gpu > 2),
    ];
    let needed = defaults.into_iter().filter(|&(_, _, needed)| needed);
    needed.filter_map(|(name, value, _)| set_if_unset(name, value)).collect()
}

/// # Safety
/// `F` must be the function's type.
unsafe fn function<F: Copy>(library: &'static Library, name: &str) -> Result<F> {
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    let symbol = unsafe { library.get::<F>(name) };
    Ok(*symbol.with_context(|| format!("the library given to --against has no {name}"))?)
}

impl Nccl {
    pub(super) fn load(path: &Path, shared_gpu: bool) -> Result<Self> {
        // SAFETY: the user asked for this library to be run, and the types are those of nccl.h.
        let nccl = unsafe {
            let library = Library::open(Some(path), RTLD_NOW | RTLD_LOCAL);
            let library = Box::leak(Box::new(library.context("cannot load the library given to --against")?));
            let mut version = 0;
            function::<unsafe extern "C" fn(*mut c_int) -> Status>(library, "ncclGetVersion")?(&mut version);
            Self {
                library,
                version,
                error_string: function(library, "ncclGetErrorString")?,
                group_start: function(library, "ncclGroupStart")?,
                group_end: function(library, "ncclGroupEnd")?,
                receive: function(library, "ncclRecv")?,
                collectives: Collective::value_variants()
                    .iter()
                    .map(|one| {
                        // RCCL spells it ncclAllToAll.
                        let name = function_of(*one)?;
                        function(library, name)
                            .or_else(|_| function(library, &name.replace("Allto", "AllTo")))
                            .ok()
                    })
                    .collect(),
            }
        };
        ensure!(
            !shared_gpu || nccl.version >= FIRST_WITH_SHARED_GPUS,
            "NCCL {} cannot put two ranks on one GPU; use 2.30 or later, or a GPU for each rank",
            nccl.version()
        );
        Ok(nccl)
    }

    pub(super) fn version(&self) -> String {
        format!("{}.{}.{}", self.version / 10_000, self.version / 100 % 100, self.version % 100)
    }

    pub(super) fn check(&self, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NCCL returns a static string for any status.
        let text = unsafe { CStr::from_ptr((self.error_string)(status)) };
        bail!("NCCL failed: {}", text.to_string_lossy())
    }

    /// # Safety
    /// The buffers must hold this case, on the GPU of `member` and `stream`.
    pub(super) unsafe fn call(
        &self,
        case: &Case,
        comm: &Communicator,
        Arguments { buffers, shards, .. }: &Arguments,
        member: &Member,
        stream: Handle,
    ) -> Result<()> {
        let function = self.collectives[case.collective as usize].context("NCCL lacks this collective")?;
        let ((dtype, op), root, count) = (codes(case)?, case.root as c_int, case.count);
        let input = buffers.input.address();
        let output = buffers.output.address();
        macro_rules! call {
            ($function:expr, $($argument:expr => $type:ty),*) => {{
                type Function = unsafe extern "C" fn($($type,)* Handle, Handle) -> Status;
                // SAFETY: that is its type in nccl.h, and the caller vouches for the buffers and the stream.
                self.check(unsafe {
                    std::mem::transmute::<unsafe extern "C" fn(), Function>($function)($($argument,)* member.comm, stream)
                })
            }};
        }
        let reduce = |input, output, count, root| call!(function, input => Handle, output => Handle, count => usize, dtype => c_int, op => c_int, root => c_int);
        let with_one = |input, output, count, extra| call!(function, input => Handle, output => Handle, count => usize, dtype => c_int, extra => c_int);
        let at =
            |buffer: Handle, shard: &Range<usize>| buffer.wrapping_byte_add(shard.start * case.dtype.size());
        let swap = |[sent, received]: [&Range<usize>; 2], [to, from]: [usize; 2]| {
            call!(function, at(input, sent) => Handle, sent.len() => usize, dtype => c_int, to as c_int => c_int)?;
            call!(self.receive, at(output, received) => Handle, received.len() => usize, dtype => c_int, from as c_int => c_int)
        };
        let for_each_peer =
            |call: &dyn Fn(usize) -> Result<()>| self.grouped(|| (0..comm.size()).try_for_each(call));
        match case.collective {
            Collective::Reduce => reduce(input, output, count, root),
            Collective::AllReduce | Collective::ReduceScatter => with_one(input, output, count, op),
            Collective::Broadcast | Collective::Gather | Collective::Scatter => {
                with_one(input, output, count, root)
            }
            Collective::ReduceScatterV => for_each_peer(&|peer| {
                reduce(at(input, &shards[0][peer]), output, shards[0][peer].len(), peer as c_int)
            }),
            Collective::AllGatherV => for_each_peer(&|peer| {
                with_one(input, at(output, &shards[1][peer]), shards[1][peer].len(), peer as c_int)
            }),
            Collective::AllToAllV => {
                for_each_peer(&|peer| swap([&shards[0][peer], &shards[1][peer]], [peer; 2]))
            }
            Collective::SendReceive => {
                self.grouped(|| swap([&(0..count); 2], case.neighbours(comm.rank(), comm.size())))
            }
            _ => call!(function, input => Handle, output => Handle, count => usize, dtype => c_int),
        }
    }

    fn grouped(&self, calls: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: the call has no preconditions.
        self.check(unsafe { (self.group_start)() })?;
        calls()?;
        // SAFETY: as above.
        self.check(unsafe { (self.group_end)() })
    }

    /// Calls for each of a thread's ranks: in a group, if there are several.
    pub(super) fn for_each<I: ExactSizeIterator>(
        &self,
        mut ranks: I,
        call: impl FnMut(I::Item) -> Result<()>,
    ) -> Result<()> {
        if ranks.len() == 1 { ranks.try_for_each(call) } else { self.grouped(|| ranks.try_for_each(call)) }
    }

    /// Makes a communicator of `size` ranks, of which this thread holds `mine`. Collective.
    pub(super) fn join(
        &self,
        team: Team,
        size: usize,
        mine: &[(usize, Context, Buffers)],
    ) -> Result<Vec<Member>> {
        type GetUniqueId = unsafe extern "C" fn(*mut UniqueId) -> Status;
        type CommInitRank = unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int) -> Status;

        let mut id = UniqueId([0; 128]);
        if mine.iter().any(|&(rank, ..)| rank == 0) {
            // SAFETY: the type is that of nccl.h, and the call only writes the id.
            self.check(unsafe { function::<GetUniqueId>(self.library, "ncclGetUniqueId")?(&mut id) })?;
        }
        team.share(&mut id.0)?;

        // SAFETY: the type is that of nccl.h.
        let init: CommInitRank = unsafe { function(self.library, "ncclCommInitRank")? };
        let mut comms = vec![null_mut(); mine.len()];
        self.for_each(mine.iter().zip(&mut comms), |(&(rank, context, _), comm)| {
            context.enter()?;
            // SAFETY: the handle's place outlives the group, at whose end it is written.
            self.check(unsafe { init(comm, size as c_int, id, rank as c_int) })
        })?;
        Ok(mine
            .iter()
            .zip(comms)
            .map(|(&(_, context, buffers), comm)| Member { comm, buffers, context })
            .collect())
    }

    /// Gives each member a symmetric window of `len` bytes. Collective.
    pub(super) fn allocate_windows(&self, members: &[Member], len: usize) -> Result<Vec<Span>> {
        type MemAlloc = unsafe extern "C" fn(*mut *mut c_void, usize) -> Status;
        type WindowRegister = unsafe extern "C" fn(Handle, *mut c_void, usize, *mut Handle, c_int) -> Status;
        // SAFETY: the types are those of nccl.h.
        let (allocate, register): (MemAlloc, WindowRegister) = unsafe {
            (function(self.library, "ncclMemAlloc")?, function(self.library, "ncclCommWindowRegister")?)
        };

        let mut spans = Vec::new();
        for member in members {
            member.context.enter()?;
            let mut start = null_mut();
            // SAFETY: the call only writes the address, and the memory is never freed.
            spans.push(unsafe { self.check(allocate(&mut start, len)).map(|()| Span::new(start, len))? });
        }
        let mut windows = vec![null_mut(); members.len()];
        self.for_each(members.iter().zip(&spans).zip(&mut windows), |((member, span), window)| {
            // SAFETY: the span is NCCL's own, and the handle's place outlives the group.
            self.check(unsafe { register(member.comm, span.address(), len, window, SYMMETRIC_WINDOW) })
        })?;
        ensure!(!windows.contains(&null_mut()), "NCCL has no symmetric windows here; use --buffers plain");
        Ok(spans)
    }

    /// Why NCCL cannot run this case on the member's GPU, if it cannot.
    pub(super) fn lacks(&self, case: &Case, member: &Member) -> Result<Option<String>> {
        let Some(name) = function_of(case.collective).filter(|_| case.variant == Variant::Plain) else {
            return Ok(Some("NCCL is not timed on such a call".to_owned()));
        };
        if self.collectives[case.collective as usize].is_none() {
            return Ok(Some(format!("this NCCL has no {name}")));
        }
        let fp8 = matches!(case.dtype, DType::F8E4M3 | DType::F8E5M2);
        if fp8 && (self.version < FIRST_WITH_FP8 || !member.context.arch()?.is_from_sm_90()) {
            return Ok(Some(
                "fp8 is compared only with NCCL from version 2.24, on sm_90 or later".to_owned(),
            ));
        }
        Ok(codes(case).err().map(|why| why.to_string()))
    }
}

/// Whether NCCL's result for exact data is exact. It averages floats by scaling each with a rounded 1/N.
pub(super) fn is_exact(case: &Case, ranks: usize) -> bool {
    use DType::*;
    let float = matches!(case.dtype, F16 | BF16 | F32 | F64 | F8E4M3 | F8E5M2);
    !float || case.op != Op::Average || ranks.is_power_of_two()
}

/// The case's `ncclDataType_t` and `ncclRedOp_t`.
fn codes(case: &Case) -> Result<(c_int, c_int)> {
    use DType::*;
    const DTYPES: [DType; 12] = [I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, F8E4M3, F8E5M2];
    const OPS: [Op; 5] = [Op::Sum, Op::Product, Op::Max, Op::Min, Op::Average];
    match (DTYPES.iter().position(|&dtype| dtype == case.dtype), OPS.iter().position(|&op| op == case.op)) {
        (Some(dtype), Some(op)) => Ok((dtype as c_int, op as c_int)),
        (None, _) => bail!("NCCL has no {}", case.dtype),
        (_, None) => bail!("NCCL has no {}", case.op),
    }
}
