//! Pinned memory, through which a PE's threads move its GPU data to and from other hosts.

use std::sync::Arc;

use tutti_base::op::Ptr;
use tutti_base::op::{PACKED, Packer, RmaOp, Strided};
use tutti_base::os::memory::Mapping;
use tutti_base::sync::lock;
use tutti_base::{Error, Result};
use tutti_hal::Device;

use super::HeapMemory;
use crate::process_registry::HostRegistration;

pub(crate) struct BounceBuffer {
    pin: HostRegistration,
    mapping: Arc<Mapping>,
}

impl BounceBuffer {
    pub(super) fn new(device: &'static Device) -> Result<Self> {
        HostRegistration::fresh(device, PACKED).map(|(pin, mapping)| Self { pin, mapping })
    }

    /// [`Packer::pack`], where `complete` makes a copy on the GPU and waits for it.
    ///
    /// # Safety
    /// As for that, and no other thread may be using this buffer.
    pub(super) unsafe fn pack(
        &self,
        packing: &RmaOp,
        room: &mut [u8],
        is_back: bool,
        complete: impl FnOnce(&RmaOp) -> Result<()>,
    ) -> Result<()> {
        let (on_host, len) = (self.mapping.start(), room.len());
        // SAFETY: the buffer has room, and the GPU uses it only within `complete`.
        unsafe {
            on_host.copy_from_nonoverlapping(room.as_ptr(), if is_back { len } else { 0 });
            complete(&RmaOp { to: Strided::contiguous(self.pin.start.addr()), ..*packing }.turned(is_back))?;
            on_host.copy_to_nonoverlapping(room.as_mut_ptr(), if is_back { 0 } else { len });
        }
        Ok(())
    }
}

/// For this PE's own side of its calls.
impl Packer for HeapMemory {
    unsafe fn pack(&self, packing: &RmaOp, room: &mut [u8], is_back: bool) -> Result<()> {
        let bounce_buffer =
            lock(self.bounce_buffer.as_ref().ok_or_else(|| Error::usage("the heap is on one host"))?);
        // SAFETY: the lock keeps the buffer ours, and the caller vouches for the elements.
        unsafe { bounce_buffer.pack(packing, room, is_back, |copy| self.run(copy, true)) }
    }
}
