//! All that the network engine knows of memory. The CPU's engine and the GPU's each carry it out in their own.

use tutti_plan::hosts::Branch;

use super::{DevicePtr, Direction, HostPtr, Lent};
use crate::Result;

/// Names a copy. Later ones have higher numbers.
#[derive(Clone, Copy, Default)]
pub struct Sequence(pub u64);

/// Only one thread uses it. Its copies and reductions may complete after they return.
pub trait MemoryOps<P>: Send + Sync {
    /// # Safety
    /// Both places must be lent until the call ends, in this kind of memory.
    unsafe fn copy(&self, from: P, to: P, bytes: usize) -> Result<Sequence>;

    /// Combines `count` elements of each branch of the fixed tree, into the call's result or a wide part of it.
    ///
    /// # Safety
    /// As for [`Self::copy`].
    unsafe fn reduce(
        &self,
        request: &Lent<P>,
        is_result: bool,
        branches: &[Branch<P>],
        to: P,
        count: usize,
    ) -> Result<()>;

    /// Reads a request's list of counts, which earlier work may have written.
    fn counts(&self, request: &Lent<P>, direction: Direction) -> Result<Vec<u64>>;

    /// The start of a scratch buffer. It may grow, which loses what is in it.
    fn scratch(&self, index: usize, bytes: usize) -> Result<P>;

    /// The address at which copies find a list of the caller's, until it is [taken back](Self::take_back).
    fn lend(&self, list: &mut [u64]) -> Result<P>;

    fn take_back(&self, _list: &mut [u64]) -> Result<()> {
        Ok(())
    }

    fn is_done(&self, _: Sequence) -> bool {
        true
    }

    /// Waits for all work so far.
    fn wait(&self) -> Result<()> {
        Ok(())
    }

    /// Makes the next work follow all so far.
    fn order(&self) -> Result<()> {
        Ok(())
    }

    /// What data passes through, if the CPU cannot reach this memory.
    fn device_buffers(&self) -> Option<DeviceBuffers> {
        None
    }
}

/// The sizes, in bytes, of the memory that GPU calls across hosts need. It is all set aside at attach, as allocating could wait for their kernels.
#[derive(Clone, Copy)]
pub struct BufferSizes {
    /// On the GPU: how many scratch buffers a schedule may have, and the size of each.
    pub scratch_buffers: usize,
    pub scratch_buffer: usize,
    /// Within the reach of all GPUs of the host: the rings that one rank reads.
    pub rings: usize,
    pub ring: usize,
    /// Pinned: how many branches a reduction may have, the size of the list buffer, and that of all ranks' buffers.
    pub leaves: usize,
    pub list_buffer: usize,
    pub bounces: usize,
    /// Each rank has one for sending, and then one for receiving.
    pub bounce: usize,
    /// Whether UCX is given large bodies where they lie.
    pub is_direct: bool,
}

/// Where that memory is.
#[derive(Clone, Copy)]
pub struct DeviceBuffers {
    pub buffer_sizes: BufferSizes,
    /// The start of the buffers through which data reaches the network, on the host and in kernels.
    pub bounces_on_host: HostPtr,
    pub bounces_on_device: DevicePtr,
    /// The rings that the host's first rank reads. The other ranks' follow, `rings_stride` apart.
    pub rings: DevicePtr,
    pub rings_stride: usize,
}
