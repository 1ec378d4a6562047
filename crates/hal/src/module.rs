//! A program's own device code.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use tutti_base::Result;
use tutti_base::op::{DevicePtr, Ptr};

use crate::Device;
use crate::cuda::{Handle, cuda};

/// A `CUmodule` in a device's context. It must stay loaded for as long as this is used.
pub struct Module<'a> {
    device: &'a Device,
    handle: Handle,
}

impl<'a> Module<'a> {
    /// # Safety
    /// It must be a `CUmodule`.
    pub unsafe fn from_raw(device: &'a Device, handle: *mut c_void) -> Self {
        Self { device, handle }
    }

    /// # Safety
    /// It must be a `CUlibrary`.
    pub unsafe fn of_library(device: &'a Device, library: *mut c_void) -> Result<Self> {
        let (_current, mut handle) = (device.enter()?, null_mut());
        // SAFETY: it writes one handle.
        unsafe { cuda!(device.driver, cuLibraryGetModule(&raw mut handle, library)) }?;
        Ok(Self { device, handle })
    }

    /// # Safety
    /// It must be a `CUfunction`.
    pub unsafe fn of_kernel(device: &'a Device, kernel: *mut c_void) -> Result<Self> {
        let (_current, mut handle) = (device.enter()?, null_mut());
        // SAFETY: it writes one handle.
        unsafe { cuda!(device.driver, cuFuncGetModule(&raw mut handle, kernel)) }?;
        Ok(Self { device, handle })
    }

    /// The address and the size of a variable.
    pub fn global(&self, name: &CStr) -> Result<(DevicePtr, usize)> {
        let (_current, mut address, mut bytes) = (self.device.enter()?, 0, 0);
        // SAFETY: it writes two values.
        unsafe {
            cuda!(
                self.device.driver,
                cuModuleGetGlobal_v2(&raw mut address, &raw mut bytes, self.handle, name.as_ptr())
            )
        }?;
        Ok((DevicePtr::new(address), bytes))
    }

    /// Loads all its kernels, which CUDA would otherwise load at their first launches.
    pub fn load_kernels(&self) -> Result<()> {
        let (_current, driver, mut count) = (self.device.enter()?, self.device.driver, 0);
        // SAFETY: the list has room for the count, and its handles are the driver's.
        unsafe {
            cuda!(driver, cuModuleGetFunctionCount(&raw mut count, self.handle))?;
            if count == 0 {
                return Ok(());
            }
            let mut kernels = vec![null_mut(); count as usize];
            cuda!(driver, cuModuleEnumerateFunctions(kernels.as_mut_ptr(), count, self.handle))?;
            kernels.into_iter().try_for_each(|kernel| cuda!(driver, cuFuncLoad(kernel)))
        }
    }
}
