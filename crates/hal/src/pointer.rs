//! What the driver knows of a caller's pointer, and which GPUs can use it.

use std::ffi::c_int;

use tutti_base::Result;

use crate::Device;
use crate::cuda::{Handle, Location, cuda};
use crate::memory::{READ_WRITE, read_write};

/// What the driver knows of an address.
pub struct Pointer {
    /// The address at which the current context's kernels can use it, or 0.
    pub on_device: usize,
    /// The end of the allocation, or of the reserved range, that it lies in.
    pub end: usize,
    pub is_known: bool,
}

pub(crate) fn attributes<const N: usize>(
    device: &Device,
    address: usize,
    which: [c_int; N],
) -> Result<[u64; N]> {
    let mut values = [0; N];
    let outputs = values.each_mut().map(std::ptr::from_mut);
    // SAFETY: no attribute that we ask for is wider than 8 bytes. An unknown address leaves zeros.
    unsafe {
        cuda!(device.driver, cuPointerGetAttributes(N as u32, which.as_ptr(), outputs.as_ptr(), address))
    }?;
    Ok(values)
}

pub(crate) const MEMORY_TYPE: c_int = 2;
pub(crate) const DEVICE_POINTER: c_int = 3;
pub(crate) const DEVICE_ORDINAL: c_int = 9;
pub(crate) const IS_LEGACY_IPC_CAPABLE: c_int = 10;
pub(crate) const RANGE_START: c_int = 11;
pub(crate) const RANGE_SIZE: c_int = 12;
pub(crate) const MEMPOOL_HANDLE: c_int = 17;

#[inline]
pub fn inspect(device: &Device, address: usize) -> Result<Pointer> {
    let [kind, on_device, start, size] =
        attributes(device, address, [MEMORY_TYPE, DEVICE_POINTER, RANGE_START, RANGE_SIZE])?;
    Ok(Pointer {
        on_device: on_device as usize,
        end: start.saturating_add(size) as usize,
        is_known: kind != 0,
    })
}

/// Whether kernels on other GPUs, which have peer access to this one, can use an address. Peer access covers
/// plain allocations only: pools and virtual memory have their own lists.
pub fn is_open_to(device: &Device, address: usize, peers: &[usize]) -> Result<bool> {
    let [ordinal, is_plain, pool] =
        attributes(device, address, [DEVICE_ORDINAL, IS_LEGACY_IPC_CAPABLE, MEMPOOL_HANDLE])?;
    if ordinal != device.ordinal as u64 || is_plain != 0 && pool == 0 {
        return Ok(ordinal == device.ordinal as u64);
    }
    // Asking about a pool would spoil a capture in CUDA's default mode.
    let _current = device.enter_beside_captures()?;
    let is_open = |peer: &usize| {
        let location = Location::device(*peer);
        let mut of_pool = 0;
        let mut of_mapping = 0;
        // SAFETY: each writes one integer, or fails for another kind of memory.
        unsafe {
            match pool {
                0 => (device.driver.cuMemGetAccess)(&raw mut of_mapping, &raw const location, address),
                _ => {
                    (device.driver.cuMemPoolGetAccess)(&raw mut of_pool, pool as Handle, &raw const location)
                }
            };
        }
        of_pool == READ_WRITE || of_mapping == READ_WRITE as u64
    };
    Ok(peers.iter().all(is_open))
}

/// Lets kernels on other GPUs use what a GPU's streams allocate, as peer access does for plain allocations.
pub fn open_pool_to(device: &Device, peers: &[usize]) -> Result<()> {
    let _current = device.enter_beside_captures()?;
    let access = read_write(peers);
    let mut pool = std::ptr::null_mut();
    // SAFETY: the first writes one handle, and the second reads the list.
    unsafe {
        cuda!(device.driver, cuDeviceGetMemPool(&raw mut pool, device.ordinal as c_int))?;
        cuda!(device.driver, cuMemPoolSetAccess(pool, access.as_ptr(), access.len()))
    }
}
