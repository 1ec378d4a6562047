//! The few CUDA driver calls that tests and benchmarks make. Those that `tutti check` and `tutti bench` need go to HIP on AMD's GPUs.
//!
//! Only a run that `tutti::gpus` has approved gets here, so cudarc finds the driver and does not panic.
//! Nothing is freed on drop: freeing can wait for ever on a kernel that waits for a peer.
#![expect(missing_docs, reason = "most items only wrap the call that they are named for")]

use std::ptr::null_mut;

use anyhow::{Context as _, Result};
use cudarc::driver::sys;

use crate::hip::{hip, is_amd};

/// Calls the driver, and names the call if it fails. The caller supplies the `unsafe`.
macro_rules! driver {
    ($function:ident($($argument:expr),*)) => {
        sys::$function($($argument),*).result().context(concat!(stringify!($function), " failed"))
    };
    ($function:ident | $in_hip:ident($($argument:expr),*)) => {
        if is_amd() { hip!($in_hip($($argument),*)) } else { driver!($function($($argument),*)) }
    };
}

mod graph;
mod memory;
mod stand_in;
mod stream;

pub use graph::Graph;
pub use memory::VIRTUAL_ALLOCATION;
pub use stand_in::{LinkCounts, is_stand_in, link_counts};
pub use stream::{Event, Stream};

fn attribute(device: sys::CUdevice, attribute: sys::CUdevice_attribute) -> Result<i32> {
    let mut value = 0;
    // SAFETY: the call only writes to the place given.
    unsafe { driver!(cuDeviceGetAttribute(&mut value, attribute, device))? };
    Ok(value)
}

/// Whether processes run side by side on GPU 0, as under MPS.
pub fn is_under_mps() -> Result<bool> {
    Ok(is_amd() || attribute(0, sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MPS_ENABLED)? != 0)
}

/// A GPU's primary context.
#[derive(Clone, Copy)]
pub struct Context {
    raw: sys::CUcontext,
    device: sys::CUdevice,
}

impl Context {
    pub fn retain(number: usize) -> Result<Self> {
        let (mut raw, mut device) = (null_mut(), 0);
        if is_amd() {
            return Ok(Self { raw, device: number.try_into()? });
        }
        // SAFETY: the calls only write to the places given.
        unsafe {
            driver!(cuInit(0))?;
            driver!(cuDeviceGet(&mut device, number.try_into()?))?;
            driver!(cuDevicePrimaryCtxRetain(&mut raw, device))?;
        }
        Ok(Self { raw, device })
    }

    /// Makes it the calling thread's context.
    pub fn enter(self) -> Result<()> {
        let mut current = null_mut();
        // SAFETY: the context is never released.
        unsafe {
            if is_amd() {
                return hip!(hipSetDevice(self.device));
            }
            driver!(cuCtxGetCurrent(&mut current))?;
            if current == self.raw { Ok(()) } else { driver!(cuCtxSetCurrent(self.raw)) }
        }
    }

    pub fn arch(self) -> Result<tutti::Arch> {
        Ok(tutti::gpus()?[self.device as usize].arch)
    }

    /// The GPU's memory that no process holds.
    pub fn free_bytes(self) -> Result<usize> {
        self.enter()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the call only writes to the places given.
        unsafe { driver!(cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok(free)
    }
}
