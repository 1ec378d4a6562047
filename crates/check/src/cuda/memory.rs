//! Each kind of GPU memory that a buffer may be.

use std::ffi::c_void;
use std::ptr::null_mut;

use anyhow::{Context as _, Result};
use cudarc::driver::sys;

use super::{Context, Stream};
use crate::Kind;
use crate::hip::{hip, is_amd};

const GRANULE: usize = 2 << 20;
/// Virtual memory is made of exportable allocations of this size, as PyTorch's expandable segments are.
pub const VIRTUAL_ALLOCATION: usize = 20 << 20;

impl Context {
    pub(crate) fn allocate_managed(self, bytes: usize) -> Result<*mut u8> {
        self.enter()?;
        let mut address = 0;
        // SAFETY: the call only writes to the place given.
        unsafe {
            driver!(
                cuMemAllocManaged
                    | hipMallocManaged(
                        &mut address,
                        bytes,
                        sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32
                    )
            )?
        };
        Ok(address as *mut u8)
    }

    /// Maps at least `bytes` at the start of a longer reserved range, and returns what it mapped.
    pub fn allocate_virtual(self, bytes: usize) -> Result<(*mut u8, usize)> {
        let bytes = bytes.next_multiple_of(GRANULE);
        self.enter()?;
        let mut start = 0;
        // SAFETY: the call only writes to the place given.
        unsafe { driver!(cuMemAddressReserve(&mut start, bytes + GRANULE, 0, 0, 0))? };
        self.map_virtual(start, bytes).map(|()| (start as *mut u8, bytes))
    }

    /// Puts new memory behind what [`Self::allocate_virtual`] has mapped, or behind some of its allocations.
    ///
    /// # Safety
    /// Nothing may be using that.
    pub unsafe fn remap_virtual(self, start: *mut u8, bytes: usize) -> Result<()> {
        self.enter()?;
        // SAFETY: promised by the caller.
        unsafe { driver!(cuMemUnmap(start as u64, bytes))? };
        self.map_virtual(start as u64, bytes)
    }

    fn map_virtual(self, start: u64, bytes: usize) -> Result<()> {
        let location = sys::CUmemLocation {
            type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
            id: self.device,
        };
        let access = sys::CUmemAccessDesc {
            location,
            flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        // SAFETY: zeros are valid for all its fields.
        let mut properties: sys::CUmemAllocationProp = unsafe { std::mem::zeroed() };
        properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.requestedHandleTypes =
            sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        properties.location = location;
        for offset in (0..bytes).step_by(VIRTUAL_ALLOCATION) {
            let (start, bytes, mut handle) =
                (start + offset as u64, VIRTUAL_ALLOCATION.min(bytes - offset), 0);
            // SAFETY: the driver refuses a range that is not reserved and free.
            unsafe {
                driver!(cuMemCreate(&mut handle, bytes, &properties, 0))?;
                driver!(cuMemMap(start, bytes, 0, handle, 0))?;
                driver!(cuMemRelease(handle))?;
                driver!(cuMemSetAccess(start, bytes, &access, 1))?;
            }
        }
        Ok(())
    }

    pub fn allocate(self, bytes: usize) -> Result<*mut u8> {
        self.enter()?;
        let mut address = 0;
        // SAFETY: the call only writes to the place given.
        unsafe { driver!(cuMemAlloc_v2 | hipMalloc(&mut address, bytes))? };
        Ok(address as *mut u8)
    }

    pub(crate) fn allocate_pinned(self, bytes: usize) -> Result<&'static mut [u8]> {
        self.enter()?;
        let mut address = null_mut();
        // SAFETY: the memory is ours alone, is never freed, and is initialised before it becomes a slice.
        unsafe {
            driver!(cuMemHostAlloc | hipHostMalloc(&mut address, bytes, sys::CU_MEMHOSTALLOC_PORTABLE))?;
            address.write_bytes(0, bytes);
            Ok(std::slice::from_raw_parts_mut(address.cast(), bytes))
        }
    }
}

impl Stream {
    pub(crate) fn allocate_from_pool(&self, bytes: usize) -> Result<*mut u8> {
        let mut address = 0;
        // SAFETY: the call only writes to the place given.
        unsafe { driver!(cuMemAllocAsync | hipMallocAsync(&mut address, bytes, self.entered()?))? };
        self.wait().map(|()| address as *mut u8)
    }

    /// # Safety
    /// The memory must be from `Place::allocate_as`, and is not to be used again.
    pub unsafe fn free(&self, kind: Kind, start: *mut c_void, bytes: usize) -> Result<()> {
        let stream = self.entered()?;
        let address = start as u64;
        let mapped = bytes.next_multiple_of(GRANULE);
        // SAFETY: promised by the caller.
        unsafe {
            match kind {
                Kind::Virtual => driver!(cuMemUnmap(address, mapped))
                    .and_then(|()| driver!(cuMemAddressFree(address, mapped + GRANULE))),
                Kind::Pool => driver!(cuMemFreeAsync(address, stream)),
                Kind::Pinned => driver!(cuMemFreeHost(start)),
                _ => {
                    let mut base = 0;
                    driver!(cuMemGetAddressRange_v2(&mut base, null_mut(), address))
                        .and_then(|()| driver!(cuMemFree_v2(base)))
                }
            }
        }
    }
}
