//! A stream, with the copies, events and kernels that go on it.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use anyhow::{Context as _, Result};
use cudarc::driver::sys;

use super::{Context, attribute};
use crate::hip::{hip, is_amd};

const EMPTY_KERNEL: &CStr = c".version 7.0
.target sm_75
.address_size 64
.visible .entry own_work()
{
    ret;
}
";

/// Its blocks wait until all have started.
const GREEDY_KERNEL: &CStr = c".version 7.0
.target sm_75
.address_size 64
.visible .entry greedy(.param .u64 counter)
{
    .reg .u64 at;
    .reg .u32 seen, thread, blocks;
    .reg .pred p;
    ld.param.u64 at, [counter];
    mov.u32 thread, %tid.x;
    mov.u32 blocks, %nctaid.x;
    setp.eq.u32 p, thread, 0;
    @p red.global.add.u32 [at], 1;
again:
    ld.volatile.global.u32 seen, [at];
    setp.lt.u32 p, seen, blocks;
    @p bra again;
    ret;
}
";

/// A rank's stream. It does not synchronise with the default stream.
pub struct Stream {
    pub context: Context,
    raw: sys::CUstream,
    empty_kernel: sys::CUfunction,
}

#[derive(Clone, Copy)]
pub struct Event(sys::CUevent);

impl Stream {
    /// This loads a module, so no collective may be in flight.
    pub fn new(context: Context) -> Result<Self> {
        context.enter()?;
        let mut raw = null_mut();
        let mut module = null_mut();
        let mut empty_kernel = null_mut();
        // SAFETY: the calls read C strings and write to the places given.
        unsafe {
            driver!(
                cuStreamCreate
                    | hipStreamCreateWithFlags(&mut raw, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)
            )?;
            if is_amd() {
                let source = r#"extern "C" __global__ void own_work() {}"#;
                empty_kernel = tutti::raw::load_kernel(context.device as usize, source, "own_work")?.cast();
            } else {
                driver!(cuModuleLoadData(&mut module, EMPTY_KERNEL.as_ptr().cast()))?;
                driver!(cuModuleGetFunction(&mut empty_kernel, module, c"own_work".as_ptr()))?;
            }
        }
        let stream = Self { context, raw, empty_kernel };
        // Whatever loading the driver puts off until a first launch happens now.
        stream.launch_empty_kernel()?;
        stream.wait()?;
        Ok(stream)
    }

    pub fn handle(&self) -> *mut c_void {
        self.raw.cast()
    }

    /// The handle, with its context made current.
    pub(super) fn entered(&self) -> Result<sys::CUstream> {
        self.context.enter().map(|()| self.raw)
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is never destroyed.
        unsafe { driver!(cuStreamSynchronize | hipStreamSynchronize(self.entered()?)) }
    }

    pub fn launch_empty_kernel(&self) -> Result<()> {
        let kernel = self.empty_kernel;
        let stream = self.entered()?;
        let none = null_mut::<*mut c_void>();
        // SAFETY: the kernel takes no arguments and touches nothing.
        unsafe {
            driver!(cuLaunchKernel | hipModuleLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, stream, none, none))
        }
    }

    /// Loads a kernel that cannot start before a third of the multiprocessors are quite empty, as a matrix product may
    /// not, and returns what launches it. `counter` must be a zeroed word of GPU memory, which serves once.
    pub fn greedy_kernel(&self, counter: *mut c_void) -> Result<impl Fn() -> Result<()>> {
        use sys::CUdevice_attribute::*;
        let stream = self.entered()?;
        let mut module = null_mut();
        let mut kernel = null_mut();
        let blocks = attribute(self.context.device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32 / 3;
        let bytes = attribute(self.context.device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        // SAFETY: the calls read C strings and write to the places given.
        unsafe {
            driver!(cuModuleLoadData(&mut module, GREEDY_KERNEL.as_ptr().cast()))?;
            driver!(cuModuleGetFunction(&mut kernel, module, c"greedy".as_ptr()))?;
            driver!(cuFuncSetAttribute(
                kernel,
                sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                bytes
            ))?;
        }
        Ok(move || {
            let mut arguments = [(&raw const counter).cast_mut().cast()];
            // SAFETY: the kernel touches only the counter.
            unsafe {
                driver!(cuLaunchKernel(
                    kernel,
                    blocks,
                    1,
                    1,
                    32,
                    1,
                    1,
                    bytes as u32,
                    stream,
                    arguments.as_mut_ptr(),
                    null_mut()
                ))
            }
        })
    }

    /// # Safety
    /// Both ranges must last until the copy is done, and must not overlap.
    pub unsafe fn copy(&self, from: *mut u8, to: *mut u8, bytes: usize) -> Result<()> {
        const BY_ADDRESS: i32 = 4;
        let stream = self.entered()?;
        // SAFETY: the caller vouches for the ranges.
        unsafe {
            if is_amd() {
                hip!(hipMemcpyAsync(to, from, bytes, BY_ADDRESS, stream))
            } else {
                driver!(cuMemcpyAsync(to as u64, from as u64, bytes, stream))
            }
        }
    }

    /// # Safety
    /// `to` must be GPU memory with room for `from`.
    pub unsafe fn upload(&self, from: &[u8], to: *mut u8) -> Result<()> {
        // SAFETY: the caller vouches for `to`, and `from` is borrowed until the copy is done.
        unsafe { self.copy(from.as_ptr().cast_mut(), to, from.len())? };
        self.wait()
    }

    /// # Safety
    /// `from` must be GPU memory that can fill `to`.
    pub(crate) unsafe fn download(&self, from: *mut u8, to: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for `from`, and `to` is borrowed until the copy is done.
        unsafe { self.copy(from, to.as_mut_ptr(), to.len())? };
        self.wait()
    }

    pub fn new_event(&self) -> Result<Event> {
        self.context.enter()?;
        let mut event = null_mut();
        // SAFETY: the call only writes to the place given.
        unsafe {
            driver!(
                cuEventCreate
                    | hipEventCreateWithFlags(&mut event, sys::CUevent_flags::CU_EVENT_DEFAULT as u32)
            )?
        };
        Ok(Event(event))
    }

    pub fn record(&self, event: Event) -> Result<()> {
        // SAFETY: neither events nor streams are ever destroyed.
        unsafe { driver!(cuEventRecord | hipEventRecord(event.0, self.entered()?)) }
    }

    pub fn seconds_between(&self, start: Event, end: Event) -> Result<f64> {
        self.context.enter()?;
        let mut milliseconds = 0.0;
        // SAFETY: events are never destroyed.
        unsafe { driver!(cuEventElapsedTime_v2 | hipEventElapsedTime(&mut milliseconds, start.0, end.0))? };
        Ok(f64::from(milliseconds) / 1e3)
    }
}
