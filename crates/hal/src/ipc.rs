//! A caller's own GPU memory, on its way to other processes.

use std::ffi::c_int;
use std::ops::Range;

use tutti_base::{Error, Result};

use crate::Device;
use crate::cuda::cuda;
use crate::pointer::{DEVICE_ORDINAL, IS_LEGACY_IPC_CAPABLE, MEMPOOL_HANDLE, attributes};

/// All of one `cuMemAlloc`, or of one mapping of virtual memory.
#[derive(Clone, PartialEq, Eq)]
pub struct Allocation {
    pub addresses: Range<usize>,
    /// Memory that is allocated again at the same address has another.
    id: u64,
    pub is_virtual: bool,
}

impl Allocation {
    /// Those of this GPU that a buffer lies in, in order. Only virtual memory can have several.
    pub fn under(device: &Device, buffer: &Range<usize>) -> Result<Vec<Self>> {
        let _current = device.enter_beside_captures()?;
        let mut all = Vec::new();
        let mut next = buffer.start;
        while next < buffer.end {
            let allocation = Self::at(device, next)?;
            next = allocation.addresses.end;
            all.push(allocation);
        }
        if all.len() > 1 && !all.iter().all(|allocation| allocation.is_virtual) {
            return Err(Error::unavailable("it spans several allocations"));
        }
        Ok(all)
    }

    fn at(device: &Device, address: usize) -> Result<Self> {
        const BUFFER_ID: c_int = 7;
        let [ordinal, is_plain, pool, id] =
            attributes(device, address, [DEVICE_ORDINAL, IS_LEGACY_IPC_CAPABLE, MEMPOOL_HANDLE, BUFFER_ID])?;
        if ordinal != device.ordinal as u64 || pool != 0 {
            return Err(Error::unavailable("it is from a pool, or not this GPU's"));
        }
        let (mut start, mut bytes) = (0, 0);
        // SAFETY: it writes two integers.
        unsafe { cuda!(device.driver, cuMemGetAddressRange_v2(&raw mut start, &raw mut bytes, address)) }?;
        let addresses = start..start + bytes;
        if !addresses.contains(&address) {
            return Err(Error::unavailable("its addresses in kernels are not those of its allocation"));
        }
        Ok(Self { addresses, id, is_virtual: is_plain == 0 })
    }
}

/// `CUipcMemHandle`, by which other processes open memory from `cuMemAlloc`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle(pub [u64; 8]);

impl IpcHandle {
    /// That of the allocation that starts there.
    pub fn of(device: &Device, start: usize) -> Result<Self> {
        let _current = device.enter_beside_captures()?;
        let mut handle = Self([0; 8]);
        // SAFETY: it writes one handle.
        unsafe { cuda!(device.driver, cuIpcGetMemHandle(&raw mut handle, start)) }?;
        Ok(handle)
    }

    pub fn open(self, device: &'static Device) -> Result<Opened> {
        const LAZY_ENABLE_PEER_ACCESS: u32 = 1;
        let _current = device.enter_beside_captures()?;
        let mut start = 0;
        // SAFETY: it writes one address.
        unsafe {
            cuda!(device.driver, cuIpcOpenMemHandle_v2(&raw mut start, self, LAZY_ENABLE_PEER_ACCESS))
        }?;
        Ok(Opened { device, start })
    }
}

/// Another process's allocation. Dropping it waits for the GPU's running kernels.
pub struct Opened {
    device: &'static Device,
    pub start: usize,
}

impl Drop for Opened {
    fn drop(&mut self) {
        let _current = self.device.enter_beside_captures();
        // SAFETY: we opened it.
        unsafe { (self.device.driver.cuIpcCloseMemHandle)(self.start) };
    }
}
