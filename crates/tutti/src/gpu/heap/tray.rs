//! Pinned memory, through which a PE's threads move its GPU data to and from other hosts.

use std::sync::Arc;

use super::HeapMemory;
use crate::error::lock;
use crate::gpu::cuda::Device;
use crate::gpu::residents::Pin;
use crate::heap::Errand;
use crate::net::{PACKED, Packer};
use crate::os::memory::Mapping;
use crate::{Error, Result};

pub(super) struct Tray {
    pin: Pin,
    mapping: Arc<Mapping>,
}

impl Tray {
    pub(super) fn new(device: &'static Device) -> Result<Self> {
        Pin::fresh(device, PACKED).map(|(pin, mapping)| Self { pin, mapping })
    }
}

impl Packer for HeapMemory {
    unsafe fn pack(&self, packing: &Errand, room: &mut [u8], is_back: bool) -> Result<()> {
        let tray = lock(self.tray.as_ref().ok_or_else(|| Error::usage("the heap is on one host"))?);
        let (on_host, len) = (tray.mapping.start(), room.len());
        // SAFETY: the tray is this thread's, and has room. The caller vouches for the elements, and the copy is waited for.
        unsafe {
            on_host.copy_from_nonoverlapping(room.as_ptr(), if is_back { len } else { 0 });
            self.run(&Errand { to: tray.pin.start, ..*packing }.turned(is_back), true)?;
            on_host.copy_to_nonoverlapping(room.as_mut_ptr(), if is_back { 0 } else { len });
        }
        Ok(())
    }
}
