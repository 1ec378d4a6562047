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
use std::ops::Range;

const SCRATCH: usize = 2 << 20;
const SLOTS_AT: usize = 32 << 10;

pub struct TeamMemory {
    pub handle: TeamHandle,
    scratch: Option<Arc<Part>>,
    /// As a window of the team's communicator.
    _heap: Part,
}

impl TeamMemory {
    /// All members call this together, with their ranks in the team's communicator. It takes their PEs, the strides of those and of
    /// their local ranks if they have any, and the name of its scratch if they are on several hosts.
    pub fn new(
        heap: &HeapMemory,
        rank: &Arc<GpuRank>,
        bootstrap: &mut Bootstrap,
        pes: &[usize],
        [pe_stride, local_stride]: [Option<isize>; 2],
        name: Option<u64>,
        settings: &Settings,
    ) -> Result<Self> {
        let scratch = pe_stride.map(|_| rank.allocate(bootstrap, SCRATCH)).transpose()?;
        let members = pes.len();
        let mut handle = TeamHandle {
            scratch: scratch.as_ref().map_or(DevicePtr::NULL, |scratch| scratch.window.part(0)),
            scratch_stride: scratch.as_ref().map_or(0, Part::stride),
            slot: ((SCRATCH - SLOTS_AT) / (2 * members) / 128 * 128) as u32,
            first_pe: pes[0] as i16,
            name: name.unwrap_or(0),
            pe_stride: pe_stride.unwrap_or(0) as i16,
            only_pushes: local_stride.is_none(),
            me: rank.name() as u8,
            members: members as u8,
            algorithm: match settings.overrides.protocol {
                None => 0,
                Some(Protocol::Direct) => 2,
                Some(_) => 1,
            },
            ..TeamHandle::none(heap.handle())
        };
        if let Some(multicast) = scratch.as_ref().and_then(|scratch| scratch.window.multicast.as_ref()) {
            multicast.allow_late_reads();
            handle.multicast = multicast.start();
        }
        Ok(Self {
            handle,
            scratch: scratch.map(Arc::new),
            _heap: rank.adopt(heap.window.clone(), heap.own()),
        })
    }

    /// This member's, and its addresses.
    pub fn scratch(&self) -> Option<(Arc<Part>, Range<usize>)> {
        self.scratch.clone().map(|part| (part.clone(), part.start()..part.start() + SCRATCH))
    }

    pub fn multicasts(&self) -> bool {
        self.handle.multicast != DevicePtr::NULL
    }
}
