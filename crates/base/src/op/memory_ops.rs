//! All that the network engine knows of memory. The CPU's engine and the GPU's each carry it out in their own.

use tutti_plan::hosts::Branch;

use super::{DevicePtr, Direction, HostPtr, Lent, PerDirection};
use crate::Result;

/// Names a copy. Later ones have higher numbers.
#[derive(Clone, Copy, Default)]
pub struct Sequence(pub u64);

/// Only one thread uses it. Its copies and reductions may complete after they return.
pub trait MemoryOps<P>: Send + Sync {
    /// # Safety
    /// Both places must be lent until the call ends, in this kind of memory.
    unsafe fn copy(&self, from: P, to: P, bytes: usize) -> Result<Sequence>;

    /// [`Self::copy`] into a request's output, which the call will hardly read again.
    ///
    /// # Safety
    /// As for [`Self::copy`].
    unsafe fn copy_to_output(&self, _request: &Lent<P>, from: P, to: P, bytes: usize) -> Result<()> {
        // SAFETY: passed on.
        unsafe { self.copy(from, to, bytes) }.map(drop)
    }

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

    /// The scratch of a rank of this host, which each can read.
    fn scratch(&self, local_rank: usize) -> P;

    /// The size of each rank's.
    fn scratch_bytes(&self) -> usize;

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

    /// Runs something that may call this memory's driver, on any thread.
    fn in_context(&self, work: &mut dyn FnMut()) {
        work();
    }

    /// What data passes through, if the CPU cannot reach this memory.
    fn device_buffers(&self) -> Option<DeviceBuffers> {
        None
    }
}

/// The sizes of the memory that GPU calls across hosts need. It is all set aside at attach, as allocating could wait for their kernels.
#[derive(Clone, Copy)]
pub struct BufferSizes {
    /// Bytes within the reach of all GPUs of the host.
    pub scratch: usize,
    /// How many branches a reduction may have.
    pub leaves: usize,
    /// Pinned bytes for small things that the host and a kernel both use.
    pub list_buffer: usize,
    /// The bytes of the buffers through which data reaches the network.
    pub bounces: usize,
}

/// Where those last buffers are.
#[derive(Clone, Copy)]
pub struct DeviceBuffers {
    /// Their start in pinned memory, on the host and in kernels.
    pub on_host: HostPtr,
    pub on_device: DevicePtr,
    /// The start of their twins in GPU memory, for each direction in which the network card is to use those.
    pub direct: PerDirection<Option<DevicePtr>>,
    pub gpu: Option<PciAddress>,
}

/// A device's domain, bus and number.
pub type PciAddress = [u32; 3];
