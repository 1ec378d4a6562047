//! Calls on raw pointers and raw CUDA streams, for [`Communicator::submit`] and [`Group::submit`](crate::Group::submit).

use std::ffi::c_void;
use std::sync::Arc;

use tutti_plan::{DType, Op};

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
#[derive(Clone, Copy, Debug)]
pub struct Call {
    call: tutti_plan::Call,
    input: usize,
    output: usize,
}

impl Call {
    /// An all-reduce of `count` elements. It is in place if the pointers are equal.
    pub fn all_reduce(input: *const c_void, output: *mut c_void, count: usize, dtype: DType, op: Op) -> Self {
        let call = tutti_plan::Call::all_reduce(count as u64, dtype, op);
        Self { call, input: input.expose_provenance(), output: output.expose_provenance() }
    }

    /// Checks all that can be checked without asking CUDA.
    #[inline]
    pub(crate) fn request(&self, ranks: usize) -> Result<Request> {
        let Self { call, input, output } = *self;
        let refuse = |why: &str| Err(Error::argument(format!("{call}: {why}")));
        let ends = call.buffer_bytes(ranks).and_then(|(input_bytes, output_bytes)| {
            input.checked_add(input_bytes as usize).zip(output.checked_add(output_bytes as usize))
        });
        let Some((input_end, output_end)) = ends else {
            return refuse("the size in bytes overflows; the count is in elements");
        };
        if call.count > 0 {
            if input == 0 || output == 0 {
                return refuse(if input == 0 {
                    "the input is a null pointer"
                } else {
                    "the output is a null pointer"
                });
            }
            if (input | output) & (call.dtype.size() - 1) != 0 {
                return refuse("a buffer is not aligned to the size of an element");
            }
            if input != output && input < output_end && output < input_end {
                return refuse(
                    "the input and output partly overlap; pass separate buffers, or the very same one",
                );
            }
        }
        Ok(Request { call, input: input..input_end, output: output..output_end })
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
