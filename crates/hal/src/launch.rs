//! Launching kernels. The stream's context must be current.

use std::ffi::c_void;
use std::ptr::null;
use std::sync::LazyLock;

use tutti_base::env::variable;
use tutti_base::{Error, Result};

use crate::cuda::{Handle, LaunchAttribute, LaunchConfig, cuda};
use crate::{Device, Function, Stream};

/// Whether a launch outside a capture returns only once its kernel has ended.
#[inline]
pub fn launches_block() -> bool {
    static BLOCK: LazyLock<bool> = LazyLock::new(|| {
        ["CUDA_LAUNCH_BLOCKING", "HIP_LAUNCH_BLOCKING"]
            .into_iter()
            .any(|name| variable::<u8>(name) == Ok(Some(1)))
    });
    *BLOCK
}

pub fn launches_would_block(what: &str) -> Error {
    Error::usage(format!(
        "{what} need two kernels of this process on one GPU at once, which CUDA_LAUNCH_BLOCKING=1 rules out; unset it"
    ))
}

/// Launches a kernel on a grid of columns and rows.
///
/// # Safety
/// `arguments` must point at the kernel's own, and the memory that they name must outlast it.
#[inline]
pub unsafe fn launch<const N: usize>(
    device: &Device,
    kernel: Function,
    [columns, rows]: [u32; 2],
    stream: Stream,
    arguments: [*const c_void; N],
) -> Result<()> {
    const PROGRAMMATIC_STREAM_SERIALIZATION: LaunchAttribute = LaunchAttribute::switched_on(6);
    let config = LaunchConfig {
        grid: [columns, rows, 1],
        block: [kernel.threads, 1, 1],
        shared_bytes: 0,
        stream: stream.raw(),
        attributes: &PROGRAMMATIC_STREAM_SERIALIZATION,
        attribute_count: kernel.starts_early.into(),
    };
    // SAFETY: the driver has read the configuration when it returns, and the caller vouches for the arguments.
    unsafe {
        cuda!(
            device.driver,
            cuLaunchKernelEx(&raw const config, kernel.handle as Handle, arguments.as_ptr(), null())
        )
    }
}

/// A kernel and its arguments, for `Heap::launch`. The fields are those of `cuLaunchKernel`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct KernelLaunch {
    /// A `CUfunction`.
    pub function: *mut c_void,
    /// The blocks. All zeros stand for one fewer than can be resident, which leaves room for signals from the host.
    pub grid: [u32; 3],
    /// The threads of each.
    pub block: [u32; 3],
    /// Each block's dynamic shared memory.
    pub shared_bytes: u32,
    /// A pointer to each argument.
    pub arguments: *const *const c_void,
}

impl KernelLaunch {
    /// A launch with no dynamic shared memory.
    pub fn new(
        function: *mut c_void,
        grid: [u32; 3],
        block: [u32; 3],
        arguments: *const *const c_void,
    ) -> Self {
        Self { function, grid, block, shared_bytes: 0, arguments }
    }
}

/// Lets a kernel have all of a block's shared memory, and not only 48 KiB.
///
/// # Safety
/// It must be loaded.
pub unsafe fn allow_all_shared_memory(device: &Device, kernel: *mut c_void) -> Result<()> {
    const MOST_FOR_A_BLOCK: i32 = 97;
    const STATIC_BYTES: i32 = 1;
    const MOST_DYNAMIC_BYTES: i32 = 8;
    let (_current, mut most, mut taken) = (device.enter_beside_captures()?, 0, 0);
    // SAFETY: the kernel is loaded, and the first two calls write one integer each.
    unsafe {
        cuda!(device.driver, cuDeviceGetAttribute(&raw mut most, MOST_FOR_A_BLOCK, device.ordinal as i32))?;
        cuda!(device.driver, cuFuncGetAttribute(&raw mut taken, STATIC_BYTES, kernel))?;
        cuda!(device.driver, cuFuncSetAttribute(kernel, MOST_DYNAMIC_BYTES, most - taken))
    }
}

/// Launches a user's kernel.
///
/// # Safety
/// It must be loaded, and the rest is as for [`launch`].
pub unsafe fn launch_foreign(
    device: &Device,
    launch: &KernelLaunch,
    stream: Stream,
    is_cooperative: bool,
) -> Result<()> {
    const COOPERATIVE: LaunchAttribute = LaunchAttribute::switched_on(2);
    let KernelLaunch { function, grid, block, shared_bytes, arguments } = *launch;
    let config = LaunchConfig {
        grid,
        block,
        shared_bytes,
        stream: stream.raw(),
        attributes: &COOPERATIVE,
        attribute_count: is_cooperative.into(),
    };
    // SAFETY: the driver has read the configuration when it returns, and the caller vouches for the arguments.
    unsafe { cuda!(device.driver, cuLaunchKernelEx(&raw const config, function, arguments, null())) }
}
