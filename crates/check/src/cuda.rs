//! The few CUDA driver calls that tests and benchmarks make. Those that `tutti check` and `tutti bench` need go to HIP on AMD's GPUs.
//!
//! Only a run that `tutti::gpus` has approved gets here, so cudarc finds the driver and does not panic.
//! Nothing is freed on drop: freeing can wait for ever on a kernel that waits for a peer.
#![expect(missing_docs, reason = "most items only wrap the call that they are named for")]

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use anyhow::{Context as _, Result};
use cudarc::driver::sys;

use crate::Kind;
use crate::hip::{KernelNode, hip, is_amd};

/// Calls the driver, and names the call if it fails. The caller supplies the `unsafe`.
macro_rules! driver {
    ($function:ident($($argument:expr),*)) => {
        sys::$function($($argument),*).result().context(concat!(stringify!($function), " failed"))
    };
    ($function:ident | $in_hip:ident($($argument:expr),*)) => {
        if is_amd() { hip!($in_hip($($argument),*)) } else { driver!($function($($argument),*)) }
    };
}

const GRANULE: usize = 2 << 20;
/// Virtual memory is made of exportable allocations of this size, as PyTorch's expandable segments are.
pub const VIRTUAL_ALLOCATION: usize = 20 << 20;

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

/// A rank's stream. It does not synchronise with the default stream.
pub struct Stream {
    pub context: Context,
    raw: sys::CUstream,
    empty_kernel: sys::CUfunction,
}

#[derive(Clone, Copy)]
pub struct Event(sys::CUevent);

pub struct Graph {
    raw: sys::CUgraphExec,
    pub kernels: usize,
    /// The thread blocks of its largest kernel.
    pub blocks: u32,
}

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
    fn entered(&self) -> Result<sys::CUstream> {
        self.context.enter().map(|()| self.raw)
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is never destroyed.
        unsafe { driver!(cuStreamSynchronize | hipStreamSynchronize(self.entered()?)) }
    }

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

    /// The capture is relaxed, as other threads use the driver meanwhile.
    pub fn begin_capture(&self) -> Result<()> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is never destroyed.
        unsafe { driver!(cuStreamBeginCapture_v2 | hipStreamBeginCapture(self.entered()?, mode)) }
    }

    /// This allocates and uploads, so no collective may be in flight.
    pub fn end_capture(&self) -> Result<Graph> {
        let stream = self.entered()?;
        let mut captured = null_mut();
        let mut graph = null_mut();
        let mut nodes = 0;
        let (mut kernels, mut blocks) = (0, 0);
        // SAFETY: each call gets the handle that the one before made; an instance outlives its template.
        unsafe {
            driver!(cuStreamEndCapture | hipStreamEndCapture(stream, &mut captured))?;
            driver!(cuGraphInstantiateWithFlags | hipGraphInstantiateWithFlags(&mut graph, captured, 0u64))?;
            driver!(
                cuGraphGetNodes | hipGraphGetNodes(captured, null_mut::<sys::CUgraphNode>(), &mut nodes)
            )?;
            let mut all = vec![null_mut(); nodes];
            (nodes > 0)
                .then(|| driver!(cuGraphGetNodes | hipGraphGetNodes(captured, all.as_mut_ptr(), &mut nodes)))
                .transpose()?;
            for node in all {
                // Other kinds of node leave the zeros.
                let (mut of_cuda, mut of_hip) =
                    (std::mem::zeroed::<sys::CUDA_KERNEL_NODE_PARAMS>(), KernelNode::default());
                let asked = if is_amd() {
                    hip!(hipGraphKernelNodeGetParams(node, &mut of_hip))
                } else {
                    driver!(cuGraphKernelNodeGetParams_v2(node, &mut of_cuda))
                };
                kernels += usize::from(asked.is_ok());
                blocks = blocks.max(of_cuda.gridDimX * of_cuda.gridDimY + of_hip.grid[0] * of_hip.grid[1]);
            }
            driver!(cuGraphDestroy | hipGraphDestroy(captured))?;
            driver!(cuGraphUpload | hipGraphUpload(graph, stream))?;
        }
        Ok(Graph { raw: graph, kernels, blocks })
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: the graph lives until `destroy` takes it, and the buffers that it names outlive all calls.
        unsafe { driver!(cuGraphLaunch | hipGraphLaunch(graph.raw, self.entered()?)) }
    }

    /// This frees memory, so no collective may be in flight.
    pub fn destroy(&self, graph: Graph) -> Result<()> {
        self.context.enter()?;
        // SAFETY: the only handle to the graph is given up.
        unsafe { driver!(cuGraphExecDestroy | hipGraphExecDestroy(graph.raw)) }
    }
}

/// Whether the driver is the stand-in, which runs kernels on the CPU.
pub fn is_stand_in() -> bool {
    tutti::gpus().is_ok_and(|gpus| gpus.iter().any(|gpu| gpu.name == "stand-in"))
}

/// What one of the stand-in's GPUs has done to another in this process so far.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct LinkCounts {
    /// The bytes that its kernels have loaded from there.
    pub loaded: u64,
    /// Those that they have stored there.
    pub stored: u64,
    /// Those that it has copied there with no peer access.
    pub staged: u64,
    /// All its fences of system scope.
    pub fences: u64,
}

/// The driver must be the stand-in.
pub fn link_counts(gpu: i32, peer: i32) -> LinkCounts {
    let mut counts = LinkCounts::default();
    // SAFETY: that is the function's signature in `access.cpp`.
    unsafe {
        let read = sys::culib().get::<extern "C" fn(i32, i32, &mut LinkCounts)>("stand_in_counts");
        read.expect("the driver is the stand-in")(gpu, peer, &mut counts);
    }
    counts
}
