//! Calls on raw pointers and raw CUDA streams, for [`Communicator::submit`] and [`Group::submit`](crate::Group::submit).

use std::ffi::c_void;
use std::sync::Arc;

use tutti_plan::{Collective, DType, Op};

use super::Request;
use crate::{Communicator, Error, Result, cpu, gpu};

/// Where a call runs, which also says what kind of memory its buffers are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// On the calling thread, with host memory.
    Host,
    /// On a `CUstream` or `cudaStream_t`, with memory that its GPU can address.
    Stream(*mut c_void),
}

/// A collective and its buffers, which need only the alignment of an element.
///
/// A buffer holds one *piece* of `count` elements, or a piece for each rank. A call is in place if its pointers are
/// equal, or if the one piece is this rank's piece of the other buffer. No other overlap is allowed. Where only the
/// root has some buffer, the other ranks may pass a null pointer. [`On`](crate::On) says what each collective does.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    call: tutti_plan::Call,
    input: usize,
    output: usize,
}

macro_rules! constructors {
    ($($(#[$doc:meta])* $name:ident($($extra:ident: $kind:ty),*) => $collective:ident, $op:expr, $root:expr;)*) => {$(
        $(#[$doc])*
        pub fn $name(input: *const c_void, output: *mut c_void, count: usize, dtype: DType, $($extra: $kind),*) -> Self {
            let call = tutti_plan::Call { collective: Collective::$collective, count: count as u64, dtype, op: $op, root: $root };
            Self::new(call, input, output)
        }
    )*};
}

impl Call {
    constructors! {
        /// Both buffers hold one piece.
        all_reduce(op: Op) => AllReduce, Some(op), 0;
        /// Both buffers hold one piece, and only the root has an output.
        reduce(op: Op, root: usize) => Reduce, Some(op), root;
        /// Both buffers hold one piece, and only the root has an input.
        broadcast(root: usize) => Broadcast, None, root;
        /// The input holds a piece for each rank.
        reduce_scatter(op: Op) => ReduceScatter, Some(op), 0;
        /// The output holds a piece for each rank.
        all_gather() => AllGather, None, 0;
        /// Only the root has an output, which holds a piece for each rank.
        gather(root: usize) => Gather, None, root;
        /// Only the root has an input, which holds a piece for each rank.
        scatter(root: usize) => Scatter, None, root;
        /// Both buffers hold a piece for each rank. It cannot be in place.
        all_to_all() => AllToAll, None, 0;
    }

    /// It completes on no rank before all have reached it.
    pub fn barrier() -> Self {
        Self { call: tutti_plan::Call::untyped(Collective::Barrier, 0), input: 0, output: 0 }
    }

    pub(super) fn new(call: tutti_plan::Call, input: *const c_void, output: *mut c_void) -> Self {
        Self { call, input: input.expose_provenance(), output: output.expose_provenance() }
    }

    /// Checks all that can be checked without asking CUDA.
    #[inline]
    pub(crate) fn request(&self, rank: usize, ranks: usize) -> Result<Request> {
        let Self { call, input, output } = *self;
        let refuse = |why: &str| Err(Error::argument(format!("{call}: {why}")));
        if call.root >= ranks {
            return refuse(&format!("the root is not one of the {ranks} ranks; they count from 0"));
        }
        if call.op.is_some_and(|op| !call.dtype.ops().contains(&op)) {
            return refuse("that operator is for integers only");
        }
        let ends = call.buffer_bytes(rank, ranks).and_then(|[input_bytes, output_bytes]| {
            input.checked_add(input_bytes as usize).zip(output.checked_add(output_bytes as usize))
        });
        let Some((input_end, output_end)) = ends else {
            return refuse("the size in bytes overflows; the count is in elements");
        };
        let (input, output) = (input..input_end, output..output_end);
        for (name, buffer) in [("input", &input), ("output", &output)] {
            if !buffer.is_empty() && buffer.start == 0 {
                return refuse(&format!("the {name} is a null pointer"));
            }
            if !buffer.is_empty() && buffer.start & (call.dtype.size() - 1) != 0 {
                return refuse(&format!("the {name} is not aligned to the size of an element"));
            }
        }
        if input.start.max(output.start) < input.end.min(output.end) {
            let Some([input_at, output_at]) = call.in_place_offsets(rank) else {
                return refuse(
                    "the input and output overlap, and it cannot be in place; pass separate buffers",
                );
            };
            if input.start + output_at as usize != output.start + input_at as usize {
                return refuse(
                    "the input and output partly overlap; pass separate buffers, or make the call in place",
                );
            }
        }
        Ok(Request { call, input, output })
    }
}

/// A kind of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Memory {
    /// For host calls.
    Host,
    /// On this rank's GPU.
    Gpu,
}

/// This rank's part of a symmetric allocation, from [`Communicator::allocate`].
///
/// Dropping it needs no peer. It waits for the communicator's GPU calls, but not for the caller's own kernels.
/// A captured call keeps the memory for as long as its graph lives.
pub struct Allocation {
    start: usize,
    len: usize,
    _owner: Owner,
}

#[expect(dead_code, reason = "held only to keep the memory")]
enum Owner {
    Host(Arc<cpu::Window>),
    Gpu(gpu::Part),
}

impl Allocation {
    /// The first byte, aligned to a page.
    pub fn as_ptr(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.start)
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl std::fmt::Debug for Allocation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Allocation({} bytes at {:#x})", self.len, self.start)
    }
}

impl Communicator {
    /// Allocates `bytes` of zeroed memory on every rank, which all ranks can reach.
    ///
    /// Between processes, a large call is fastest when all ranks take their inputs from one such allocation, and
    /// their outputs from one, at any offsets. All ranks call this together with the same size, and it waits for
    /// them. If it fails on any rank it fails on all, and the communicator still works.
    pub fn allocate(&self, bytes: usize, memory: Memory) -> Result<Allocation> {
        let (start, _owner) = match memory {
            Memory::Host => {
                let window = self.host()?.allocate(bytes)?;
                (window.addresses().start + self.rank() * window.stride, Owner::Host(window))
            }
            Memory::Gpu => {
                let part = self.gpu()?.allocate(&mut *self.host()?, bytes)?;
                (part.start(), Owner::Gpu(part))
            }
        };
        Ok(Allocation { start, len: bytes, _owner })
    }
}
