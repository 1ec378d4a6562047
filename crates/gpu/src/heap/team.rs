//! The scratch of a team's collectives inside kernels, which `heap/round.cuh` lays out.

use std::sync::Arc;

use tutti_base::Result;
use tutti_base::op::DevicePtr;
use tutti_base::settings::Settings;
use tutti_control::bootstrap::Bootstrap;
use tutti_plan::Protocol;

use super::HeapMemory;
use crate::abi::TeamHandle;
use crate::{GpuRank, Part};

const SCRATCH: usize = 2 << 20;
const SLOTS_AT: usize = 32 << 10;

pub struct TeamMemory {
    pub handle: TeamHandle,
    /// The scratch, and the heap as a window of the team's communicator.
    _parts: (Option<Part>, Part),
}

impl TeamMemory {
    /// All members call this together, with their ranks in the team's communicator.
    pub fn new(
        heap: &HeapMemory,
        rank: &Arc<GpuRank>,
        bootstrap: &mut Bootstrap,
        (pes, pe_stride, serves_kernels): (&[usize], isize, bool),
        settings: &Settings,
    ) -> Result<Self> {
        let scratch = serves_kernels.then(|| rank.allocate(bootstrap, SCRATCH)).transpose()?;
        let members = pes.len();
        let mut handle = TeamHandle {
            scratch: scratch.as_ref().map_or(DevicePtr::NULL, |scratch| scratch.window.part(0)),
            scratch_stride: scratch.as_ref().map_or(0, Part::stride),
            slot: ((SCRATCH - SLOTS_AT) / (2 * members) / 128 * 128) as u32,
            first_pe: pes[0] as i16,
            pe_stride: pe_stride as i16,
            me: rank.name() as u8,
            members: members as u8,
            algorithm: match settings.overrides.protocol {
                None => 0,
                Some(Protocol::Direct) => 2,
                Some(_) => 1,
            },
            ..TeamHandle::none(heap.handle)
        };
        if let Some(multicast) = scratch.as_ref().and_then(|scratch| scratch.window.multicast.as_ref()) {
            multicast.allow_late_reads();
            handle.multicast = multicast.start();
        }
        Ok(Self { handle, _parts: (scratch, rank.adopt(heap.window.clone(), heap.own())) })
    }

    pub fn multicasts(&self) -> bool {
        self.handle.multicast != DevicePtr::NULL
    }
}
