//! The second half of RCCL's `ncclAllReduceWithBias`, whose bias is as long as the buffer.

use std::ffi::c_void;
use std::ops::Range;

use tutti::raw::{CustomKernel, Queue};
use tutti::{Communicator, DType, Memory, Result};

use super::{CheckedNorm, gpu};
use crate::buffer::{Buffer, Checks};
use crate::kernel::{Launcher, THREADS, VECTOR, WaitsFor};
use crate::setup::check_rows;

/// The adding of one buffer of f16, bf16 or f32 to another on a GPU, checked and ready. Each sum is rounded as a residual's is.
pub struct AddBias {
    kernel: CustomKernel,
    /// The sums, and the bias.
    buffers: [Range<usize>; 2],
    element: usize,
}

impl AddBias {
    /// For `count` elements. It involves no peer. The first for a type loads a kernel, which can wait for those that run.
    pub fn new(comm: &Communicator, sums: Buffer, bias: Buffer, count: usize, dtype: DType) -> Result<Self> {
        check_rows(1, dtype)?;
        let (mut checks, element) = (Checks::new(comm, "all_reduce_with_bias"), dtype.size());
        let starts =
            [checks.output("output", sums, (count, element))?, checks.input("bias", bias, (count, element))?];
        checks.finish(Memory::Gpu, Queue::Stream(std::ptr::null_mut()), &[])?;
        let [source, _] = gpu::sources(1, dtype);
        Ok(Self {
            kernel: comm.load_custom_kernel(&source)?,
            buffers: starts.map(|start| start..start + count * element),
            element,
        })
    }

    /// The addresses of the sums, and of the bias.
    pub fn buffers(&self) -> &[Range<usize>; 2] {
        &self.buffers
    }

    /// Adds behind the rank's earlier calls. It may be captured in a graph.
    ///
    /// # Safety
    /// As for [`Communicator::submit`], on the communicator that it was made for.
    pub unsafe fn launch(&self, comm: &Communicator, stream: *mut c_void) -> Result<()> {
        const ROW: usize = THREADS * VECTOR;
        let Self { kernel, buffers: buffers @ [sums, bias], element } = self;
        let launcher = Launcher { comm, stream, may_capture: true, buffers };
        let (rows, rest) = (sums.len() / ROW, sums.len() % ROW);
        // Whole rows, and then a short one.
        for (at, rows, bytes) in [(0, rows, ROW), (rows * ROW, rest.min(1), rest)] {
            let width = (bytes / element) as u32;
            let norm = CheckedNorm {
                output: sums.start + at,
                residual: bias.start + at,
                width,
                ..CheckedNorm::default()
            };
            if rows > 0 {
                // SAFETY: passed on, and the rows lie within both buffers.
                unsafe { launcher.launch(*kernel, rows, &norm, WaitsFor::Nobody) }?;
            }
        }
        Ok(())
    }
}
