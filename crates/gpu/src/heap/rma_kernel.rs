//! Starting a one-sided call on this host's GPUs. A contiguous copy is the driver's, and the rest is `kernels/heap.cuh`.

use tutti_base::Result;
use tutti_base::op::{Kind, RmaOp};
use tutti_hal::{Device, Function, Stream};

use crate::abi::{HeapHandle, Revocable};
use crate::compile::{self, Kernel, THREADS, Variant};

/// The kernel in one context, which must be current when it is started.
#[derive(Clone, Copy)]
pub(super) struct RmaKernel {
    pub(super) device: &'static Device,
    pub(super) handle: HeapHandle,
    function: Function,
}

impl RmaKernel {
    pub(super) fn load(device: &'static Device, handle: HeapHandle) -> Result<Self> {
        let function = compile::load(device, &[(Kernel::Rma, Variant::Plain)], compile::Fit::ANY)?[0];
        Ok(Self { device, handle, function })
    }

    /// # Safety
    /// Its addresses must be valid until it ends. That holds for the next two as well.
    pub(super) unsafe fn start(&self, rma_op: &RmaOp, stream: Stream) -> Result<()> {
        let RmaOp { to, from, count, element_bytes, .. } = *rma_op;
        let blocks = count.div_ceil(THREADS as usize).min(8 * self.device.multiprocessors as usize);
        // SAFETY: passed on.
        unsafe {
            match rma_op.kind {
                _ if count == 0 => Ok(()),
                Kind::Copy if rma_op.is_contiguous() => {
                    stream.copy(self.device, to.first, from.first, count * element_bytes)
                }
                Kind::Copy => self.launch(self.function, blocks, rma_op, &Revocable::NEVER, stream),
                // It must fit beside a grid that waits for it.
                _ => {
                    self.launch(self.function.in_one_warp(self.device), 1, rma_op, &Revocable::NEVER, stream)
                }
            }
        }
    }

    pub(super) unsafe fn start_revocably(
        &self,
        rma_op: &RmaOp,
        revocable: &Revocable,
        stream: Stream,
    ) -> Result<()> {
        let blocks = rma_op.count.div_ceil(revocable.share);
        // SAFETY: passed on.
        unsafe { self.launch(self.function.in_one_warp(self.device), blocks, rma_op, revocable, stream) }
    }

    unsafe fn launch(
        &self,
        function: Function,
        blocks: usize,
        rma_op: &RmaOp,
        revocable: &Revocable,
        stream: Stream,
    ) -> Result<()> {
        let arguments = [
            (&raw const self.handle).cast(),
            std::ptr::from_ref(rma_op).cast(),
            std::ptr::from_ref(revocable).cast(),
        ];
        // SAFETY: the arguments are the kernel's, which touches only their addresses.
        unsafe { tutti_hal::launch(self.device, function, [blocks as u32, 1], stream, arguments) }
    }
}
