//! GPU memory that processes can share, and pinned host memory.

use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use tutti_base::op::{DevicePtr, Ptr};
use tutti_base::{Error, Result};

use crate::Device;
use crate::cuda::{Access, AllocationProperties, Location, MulticastProperties, cuda};
use crate::pointer::{IS_LEGACY_IPC_CAPABLE, MEMPOOL_HANDLE, attributes};

const POSIX_FILE_DESCRIPTOR: c_int = 1;
pub(crate) const READ_WRITE: c_int = 3;
const USUAL_GRANULARITY: usize = 2 << 20;

fn properties(device: &Device, shareable: bool) -> AllocationProperties {
    const PINNED: c_int = 1;
    let handle_types = if shareable { POSIX_FILE_DESCRIPTOR } else { 0 };
    AllocationProperties {
        kind: PINNED,
        handle_types,
        location: Location::device(device.ordinal),
        windows_attributes: 0,
        compression: 0,
        is_rdma_capable: device.has_rdma.into(),
        unused: [0; 6],
    }
}

pub(crate) fn read_write(users: &[usize]) -> Vec<Access> {
    users.iter().map(|user| Access { location: Location::device(*user), flags: READ_WRITE }).collect()
}

/// What the sizes of a device's [`Physical`] memory must be multiples of.
pub fn granularity(device: &Device) -> Result<usize> {
    if !device.has_virtual_memory {
        return Ok(USUAL_GRANULARITY);
    }
    let mut bytes = 0;
    // SAFETY: it writes one integer.
    unsafe {
        cuda!(device.driver, cuMemGetAllocationGranularity(&raw mut bytes, &properties(device, false), 0))
    }?;
    Ok(bytes)
}

/// GPU memory without an address. It lasts while any process has a handle on it or has it mapped.
pub struct Physical {
    device: &'static Device,
    handle: u64,
}

impl Physical {
    pub fn new(device: &'static Device, bytes: usize, shareable: bool) -> Result<Self> {
        let _current = device.enter_beside_captures()?;
        let mut handle = 0;
        // SAFETY: it writes one handle.
        unsafe {
            cuda!(device.driver, cuMemCreate(&raw mut handle, bytes, &properties(device, shareable), 0))
        }?;
        Ok(Self { device, handle })
    }

    /// The memory that is mapped at an address, and all its addresses. It must be this GPU's, and fit to export.
    pub fn at(device: &'static Device, address: usize) -> Result<(Self, Range<usize>)> {
        let _current = device.enter_beside_captures()?;
        // The driver would refuse these too, but compute-sanitizer counts that as the program's error.
        if attributes(device, address, [IS_LEGACY_IPC_CAPABLE, MEMPOOL_HANDLE])? != [0, 0] {
            return Err(Error::unavailable("the memory is from cuMemAlloc or a pool"));
        }
        let wanted = properties(device, true);
        let mut handle = 0;
        let mut found = properties(device, false);
        let mut start = 0;
        let mut bytes = 0;
        // SAFETY: each call writes only the places given.
        let memory = unsafe {
            cuda!(device.driver, cuMemRetainAllocationHandle(&raw mut handle, address))?;
            let memory = Self { device, handle };
            cuda!(device.driver, cuMemGetAllocationPropertiesFromHandle(&raw mut found, handle))?;
            cuda!(device.driver, cuMemGetAddressRange_v2(&raw mut start, &raw mut bytes, address))?;
            memory
        };
        if found.handle_types & POSIX_FILE_DESCRIPTOR == 0 || found.location != wanted.location {
            return Err(Error::unavailable("the memory is not this GPU's, or cannot be exported"));
        }
        Ok((memory, start..start + bytes))
    }

    pub fn export(&self) -> Result<OwnedFd> {
        let _current = self.device.enter_beside_captures()?;
        let mut raw = -1;
        // SAFETY: it writes one descriptor, which is then ours.
        unsafe {
            cuda!(
                self.device.driver,
                cuMemExportToShareableHandle(&raw mut raw, self.handle, POSIX_FILE_DESCRIPTOR, 0)
            )?;
            Ok(OwnedFd::from_raw_fd(raw))
        }
    }

    pub fn import(device: &'static Device, descriptor: BorrowedFd<'_>) -> Result<Self> {
        let _current = device.enter_beside_captures()?;
        let mut handle = 0;
        let raw = descriptor.as_raw_fd() as usize;
        // SAFETY: it writes one handle.
        unsafe {
            cuda!(device.driver, cuMemImportFromShareableHandle(&raw mut handle, raw, POSIX_FILE_DESCRIPTOR))
        }?;
        Ok(Self { device, handle })
    }
}

/// A multicast object is exported, imported, mapped and released as memory is.
impl Physical {
    /// An object for `bytes` on each of so many GPUs.
    pub fn multicast(device: &'static Device, gpus: usize, bytes: usize, shareable: bool) -> Result<Self> {
        let handle_types = properties(device, shareable).handle_types as u64;
        let wanted = MulticastProperties { devices: gpus as u32, bytes, handle_types, flags: 0 };
        let _current = device.enter_beside_captures()?;
        let mut least = 1;
        let mut handle = 0;
        // SAFETY: each call writes one value.
        unsafe {
            cuda!(device.driver, cuMulticastGetGranularity(&raw mut least, &raw const wanted, 0))?;
            if !bytes.is_multiple_of(least) {
                return Err(Error::unavailable(format!("multicast needs a multiple of {least} bytes")));
            }
            cuda!(device.driver, cuMulticastCreate(&raw mut handle, &raw const wanted))?;
        }
        Ok(Self { device, handle })
    }

    pub fn add_device(&self, device: &Device) -> Result<()> {
        let _current = device.enter_beside_captures()?;
        // SAFETY: it takes no pointer.
        unsafe { cuda!(device.driver, cuMulticastAddDevice(self.handle, device.ordinal as c_int)) }
    }
}

/// Memory that is one GPU's copy of a multicast object. A switch has few groups, and gets one back only once all its GPUs are unbound.
pub struct Binding {
    object: Arc<Physical>,
    device: &'static Device,
    bytes: usize,
}

impl Binding {
    /// Of the memory that is mapped at `start`.
    pub fn new(
        object: Arc<Physical>,
        device: &'static Device,
        start: DevicePtr,
        bytes: usize,
    ) -> Result<Self> {
        let _current = device.enter_beside_captures()?;
        // SAFETY: the driver refuses a range that is not mapped.
        unsafe { cuda!(device.driver, cuMulticastBindAddr(object.handle, 0, start.addr(), bytes, 0)) }?;
        Ok(Self { object, device, bytes })
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        let _current = self.device.enter_beside_captures();
        let ordinal = self.device.ordinal as c_int;
        // SAFETY: it takes no pointer.
        unsafe { (self.device.driver.cuMulticastUnbind)(self.object.handle, ordinal, 0, self.bytes) };
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        let _current = self.device.enter_beside_captures();
        // SAFETY: the handle is ours, and mappings keep the memory by themselves.
        unsafe { (self.device.driver.cuMemRelease)(self.handle) };
    }
}

/// A range of GPU addresses, and what is mapped in it. No kernel may be using it when it is dropped.
pub struct Reservation {
    device: &'static Device,
    pub addresses: Range<usize>,
    mapped: Vec<Range<usize>>,
}

impl Reservation {
    pub fn new(device: &'static Device, bytes: usize) -> Result<Self> {
        if !device.has_virtual_memory {
            return Err(Error::unavailable(
                "its GPU has no virtual memory management, which memory for peers needs",
            ));
        }
        let _current = device.enter_beside_captures()?;
        let mut start = 0;
        // SAFETY: it writes one address.
        unsafe { cuda!(device.driver, cuMemAddressReserve(&raw mut start, bytes, 0, 0, 0)) }?;
        Ok(Self { device, addresses: start..start + bytes, mapped: Vec::new() })
    }

    /// Maps memory at an offset, for kernels on the given GPUs.
    pub fn map(&mut self, offset: usize, bytes: usize, memory: &Physical, users: &[usize]) -> Result<()> {
        let _current = self.device.enter_beside_captures()?;
        let start = self.addresses.start + offset;
        let access = read_write(users);
        // SAFETY: the driver refuses a range that is not reserved and free.
        unsafe {
            cuda!(self.device.driver, cuMemMap(start, bytes, 0, memory.handle, 0))?;
            self.mapped.push(start..start + bytes);
            cuda!(self.device.driver, cuMemSetAccess(start, bytes, access.as_ptr(), access.len()))
        }
    }

    /// Undoes the mappings at the offsets that `is_unwanted` picks.
    pub fn unmap(&mut self, is_unwanted: impl Fn(usize) -> bool) {
        let _current = self.device.enter_beside_captures();
        let start = self.addresses.start;
        for range in self.mapped.extract_if(.., |range| is_unwanted(range.start - start)) {
            // SAFETY: the range is ours.
            unsafe { (self.device.driver.cuMemUnmap)(range.start, range.len()) };
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let _current = self.device.enter_beside_captures();
        self.unmap(|_| true);
        // SAFETY: the range is ours.
        unsafe { (self.device.driver.cuMemAddressFree)(self.addresses.start, self.addresses.len()) };
    }
}

/// Memory from `cuMemAlloc`. Dropping it waits for the GPU's running kernels.
pub struct Plain {
    device: &'static Device,
    pub start: DevicePtr,
}

impl Plain {
    pub fn new(device: &'static Device, bytes: usize) -> Result<Self> {
        let _current = device.enter_beside_captures()?;
        let mut start = 0;
        // SAFETY: it writes one address.
        unsafe { cuda!(device.driver, cuMemAlloc_v2(&raw mut start, bytes)) }?;
        Ok(Self { device, start: DevicePtr::new(start) })
    }

    /// Memory of an AMD GPU that no GPU caches.
    pub fn uncached(device: &'static Device, bytes: usize) -> Result<Self> {
        let _current = device.enter_beside_captures()?;
        let mut start = 0;
        // SAFETY: it writes one address.
        match unsafe { crate::hip::allocate_uncached(&raw mut start, bytes) } {
            0 => Ok(Self { device, start: DevicePtr::new(start) }),
            code => Err(device.driver.error("hipExtMallocWithFlags", code)),
        }
    }
}

impl Drop for Plain {
    fn drop(&mut self) {
        let _current = self.device.enter_beside_captures();
        // SAFETY: the memory is ours.
        unsafe { (self.device.driver.cuMemFree_v2)(self.start.addr()) };
    }
}

/// The bytes that a GPU has left.
pub fn free_bytes(device: &Device) -> Result<usize> {
    let (_current, mut free, mut total) = (device.enter_beside_captures()?, 0, 0);
    // SAFETY: it writes two integers.
    unsafe { cuda!(device.driver, cuMemGetInfo_v2(&raw mut free, &raw mut total)) }.map(|()| free)
}

/// Pinned host memory from the driver, which any GPU can copy without the host's help.
pub struct HostAllocation {
    device: &'static Device,
    pub start: usize,
}

impl HostAllocation {
    pub fn new(device: &'static Device, bytes: usize) -> Result<Self> {
        const PORTABLE: u32 = 1;
        let (_current, mut start) = (device.enter_beside_captures()?, 0);
        // SAFETY: it writes one address.
        unsafe { cuda!(device.driver, cuMemHostAlloc(&raw mut start, bytes, PORTABLE)) }
            .map(|()| Self { device, start })
    }
}

impl Drop for HostAllocation {
    fn drop(&mut self) {
        let _current = self.device.enter_beside_captures();
        // SAFETY: the memory is ours.
        unsafe { (self.device.driver.cuMemFreeHost)(self.start) };
    }
}

/// Host memory that every GPU can address.
pub struct Pinned {
    device: &'static Device,
    host_start: usize,
    /// Its address in kernels.
    pub start: DevicePtr,
}

impl Pinned {
    /// # Safety
    /// The memory must stay mapped until this is dropped.
    pub unsafe fn new(device: &'static Device, memory: Range<usize>) -> Result<Self> {
        const PORTABLE_AND_MAPPED: u32 = 3;
        let _current = device.enter_beside_captures()?;
        // SAFETY: the memory outlasts the pin, and the second call writes one address.
        unsafe {
            cuda!(device.driver, cuMemHostRegister_v2(memory.start, memory.len(), PORTABLE_AND_MAPPED))?;
            let mut pinned = Self { device, host_start: memory.start, start: DevicePtr::NULL };
            cuda!(
                device.driver,
                cuMemHostGetDevicePointer_v2((&raw mut pinned.start).cast(), memory.start, 0)
            )
            .map(|()| pinned)
        }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _current = self.device.enter_beside_captures();
        // SAFETY: we registered it.
        unsafe { (self.device.driver.cuMemHostUnregister)(self.host_start) };
    }
}
