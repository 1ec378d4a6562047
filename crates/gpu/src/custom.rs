//! Kernels that other crates build on the device library, launched among a communicator's own calls.

use std::ffi::c_void;
use std::ops::Range;

use tutti_base::op::DeviceRequest;
use tutti_base::sync::lock;
use tutti_base::{Error, Result};
use tutti_hal::{Function, Stream, Vendor};
use tutti_plan::{Call, Collective, Placement};

use crate::abi::CustomGrid;
use crate::compile::{self, Fit, Kernel, Variant};
use crate::{GpuRank, ValidatedOp};

/// What a communicator's custom kernels can do on this rank.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct KernelLimits {
    /// Whether they may write to every rank's part of an allocation.
    pub reaches_peers: bool,
    /// The most blocks of one that is a collective. It is 0 where kernels cannot wait for their peers.
    pub collective_blocks: u32,
    /// Those of the rank's GPU.
    pub multiprocessors: u32,
}

/// One launch of a custom kernel.
pub struct CustomLaunch<'a> {
    pub function: Function,
    pub blocks: u32,
    pub arguments: *const c_void,
    /// A graph keeps those of them that are ours.
    pub buffers: &'a [Range<usize>],
    /// What all ranks must agree on, if it is a collective.
    pub collective: Option<Call>,
    /// Whether all blocks of that collective must be resident at once.
    pub is_cooperative: bool,
}

impl GpuRank {
    pub fn kernel_limits(&self) -> KernelLimits {
        let shared = &self.shared;
        let reaches_peers = self.proxy.get().is_none()
            && shared.access.reaches_buffers()
            && self.device.vendor() == Vendor::Nvidia;
        let can_wait = reaches_peers && shared.placement != Placement::Turns && !self.colocated().meets;
        // One more block compares the calls.
        let blocks = (shared.tuning.channels + 1).min(shared.max_blocks).min(shared.waiting_blocks) - 1;
        KernelLimits {
            reaches_peers,
            collective_blocks: if can_wait { blocks as u32 } else { 0 },
            multiprocessors: self.device.multiprocessors as u32,
        }
    }

    pub fn load_custom(&self, source: &str) -> Result<Function> {
        if source.contains('\0') {
            return Err(Error::argument("a kernel's source may have no zero byte"));
        }
        let kernel = (Kernel::Custom, Variant::custom_kernel(source));
        Ok(compile::load(self.device, &[kernel], Fit::general(self.capacity()))?[0])
    }

    /// Refuses a buffer that this rank's kernels cannot use at its address.
    pub fn check_buffers<'a>(
        &self,
        call: &dyn std::fmt::Display,
        mut buffers: impl Iterator<Item = (&'a str, Range<usize>)>,
    ) -> Result<()> {
        let _current = self.device.enter()?;
        buffers.try_for_each(|(name, buffer)| {
            if self.locate(call, name, &buffer)? == buffer {
                return Ok(());
            }
            Err(Error::refusal(
                call,
                self.name(),
                format!("the {name} has another address on the GPU; pass that one"),
            ))
        })
    }

    /// Refuses the safe call that comes next, if a rank that shares this GPU and process has one of its inputs too.
    pub fn check_inputs_are_own(&self, call: &dyn std::fmt::Display, inputs: &[Range<usize>]) -> Result<()> {
        let number = lock(&self.state).calls + 1;
        self.colocated().check_inputs_are_own(self, call, number, inputs)
    }

    /// The blocks that a collective may launch at once, if each takes a whole multiprocessor. Further ones go a part at a time.
    /// A cooperative one takes half of its share, which leaves its last rank room for all of its blocks.
    fn room_for_collective(&self, is_cooperative: bool) -> u32 {
        let share = self.shared.blocks_at_once() >> u32::from(is_cooperative);
        share.min(self.shared.room_to_wait()).clamp(1, u32::MAX.into()) as u32
    }

    /// # Safety
    /// The function must be of this rank, the arguments must be its own, and the memory that it uses must outlast it.
    pub unsafe fn launch_custom(
        &self,
        custom: &CustomLaunch<'_>,
        stream: Stream,
        may_capture: bool,
    ) -> Result<()> {
        let CustomLaunch { function, mut blocks, arguments, buffers, collective, is_cooperative } = *custom;
        let is_collective = collective.is_some();
        let most = if is_collective { self.kernel_limits().collective_blocks } else { i32::MAX as u32 };
        if !(1..=most).contains(&blocks) {
            return Err(Error::argument(format!(
                "this kernel cannot have {blocks} blocks; the limit is {most}"
            )));
        }
        let _current = self.device.enter()?;
        let request =
            DeviceRequest::without_buffers(collective.unwrap_or(Call::untyped(Collective::Barrier, 0)));
        let op = ValidatedOp { rank: self, request, stream, may_capture };
        let mut pending = op.open()?;
        let at_once = if is_collective { self.room_for_collective(is_cooperative) } else { u32::MAX };
        if is_cooperative {
            blocks = blocks.min(at_once - 1).max(1);
        }
        let all = blocks + u32::from(is_collective);
        let launched = pending.begin_custom(is_collective, buffers).and_then(|call| {
            for first in (0..all).step_by(at_once as usize) {
                let grid = CustomGrid { first, blocks, is_collective };
                let arguments = [
                    (&raw const self.shared.comm).cast(),
                    (&raw const call).cast(),
                    (&raw const grid).cast(),
                    arguments,
                ];
                // SAFETY: the first three are as `kernels/custom.cuh` takes them, and the caller vouches for the rest.
                unsafe {
                    tutti_hal::launch(self.device, function, [at_once.min(all - first), 1], stream, arguments)
                }?;
            }
            pending.mark().and_then(|event| pending.ends_at(event))
        });
        launched.map_err(|error| pending.fail(error))
    }
}
