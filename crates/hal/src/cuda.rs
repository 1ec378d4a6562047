//! Bindings for the few driver calls that Tutti makes. Unlike generated ones, they report a missing driver as an
//! error, and take result codes as the integers that they are.

use std::ffi::{c_char, c_int, c_uint, c_void};

use libloading::Library;

use crate::ipc::IpcHandle;

/// A context, module, function, stream, event, graph or pool.
pub(crate) type Handle = *mut c_void;

pub(crate) const NOT_READY: c_int = 600;
pub(crate) const NOT_SUPPORTED: c_int = 801;

/// Who may use memory, or where it lies: `CUmemLocation`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Location {
    kind: c_int,
    ordinal: c_int,
}

impl Location {
    pub(crate) fn device(ordinal: usize) -> Self {
        Self { kind: 1, ordinal: ordinal as c_int }
    }
}

/// `CUmemAllocationProp`.
#[repr(C)]
pub(crate) struct AllocationProperties {
    pub(crate) kind: c_int,
    pub(crate) handle_types: c_int,
    pub(crate) location: Location,
    pub(crate) windows_attributes: usize,
    pub(crate) compression: u8,
    pub(crate) is_rdma_capable: u8,
    pub(crate) unused: [u8; 6],
}

/// `CUmulticastObjectProp`.
#[repr(C)]
pub(crate) struct MulticastProperties {
    pub(crate) devices: c_uint,
    pub(crate) bytes: usize,
    pub(crate) handle_types: u64,
    pub(crate) flags: u64,
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub(crate) struct Access {
    pub(crate) location: Location,
    pub(crate) flags: c_int,
}

/// `CUlaunchAttribute`.
#[repr(C)]
pub(crate) struct LaunchAttribute {
    pub(crate) id: c_int,
    pub(crate) value: [u64; 8],
}

impl LaunchAttribute {
    pub(crate) const fn switched_on(id: c_int) -> Self {
        Self { id, value: [1, 0, 0, 0, 0, 0, 0, 0] }
    }
}

/// `CUlaunchConfig`.
#[repr(C)]
pub(crate) struct LaunchConfig {
    pub(crate) grid: [c_uint; 3],
    pub(crate) block: [c_uint; 3],
    pub(crate) shared_bytes: c_uint,
    pub(crate) stream: Handle,
    pub(crate) attributes: *const LaunchAttribute,
    pub(crate) attribute_count: c_uint,
}

/// One end of a `CUDA_MEMCPY3D`.
#[derive(Default)]
#[repr(C)]
pub(crate) struct CopyEnd {
    pub(crate) corner: [usize; 4],
    pub(crate) kind: c_int,
    pub(crate) on_host: usize,
    pub(crate) address: usize,
    pub(crate) unused: [usize; 2],
    pub(crate) pitch: usize,
    pub(crate) rows: usize,
}

/// `CUDA_MEMCPY3D`.
#[repr(C)]
pub(crate) struct Copy3d {
    pub(crate) from: CopyEnd,
    pub(crate) to: CopyEnd,
    pub(crate) extent: [usize; 3],
}

/// `CUgraphNodeParams`, for a conditional node.
#[repr(C)]
pub(crate) struct ConditionalParameters {
    pub(crate) node_type: [c_int; 4],
    pub(crate) handle: u64,
    pub(crate) kind: c_int,
    pub(crate) bodies: c_uint,
    pub(crate) graphs: *const Handle,
    pub(crate) context: Handle,
    pub(crate) reserved: [u64; 26],
}

/// # Safety
/// `F` must be the function's type, and the library must never be unloaded.
pub(crate) unsafe fn function<F: Copy>(library: &Library, name: &str) -> Result<F, String> {
    // SAFETY: passed on.
    unsafe { library.get(name) }.map(|symbol| *symbol).map_err(|_| format!("it lacks {name}"))
}

/// Declares a table of C functions, which return an `int` unless they say otherwise, and its loader.
macro_rules! function_table {
    ($visibility:vis $table:ident { $(fn $name:ident($($parameter:ty),*) $(-> $result:ty)?;)* }) => {
        #[allow(non_snake_case)]
        $visibility struct $table {
            $(pub(crate) $name: unsafe extern "C" fn($($parameter),*) -> function_table!(@result $($result)?),)*
        }

        impl $table {
            fn bind(library: &'static libloading::Library) -> std::result::Result<Self, String> {
                Ok(Self {$(
                    // SAFETY: the signature is that of the vendor's header.
                    $name: unsafe { $crate::cuda::function(library, stringify!($name)) }?,
                )*})
            }
        }
    };
    (@result) => { std::ffi::c_int };
    (@result $result:ty) => { $result };
    // One that another vendor's library fills in a part of.
    (partial $visibility:vis $table:ident { $(fn $name:ident($($parameter:ty),*);)* }) => {
        function_table!($visibility $table { $(fn $name($($parameter),*);)* });

        impl $table {
            pub(crate) const ABSENT: Self = Self {$($name: {
                extern "C" fn absent($(_: $parameter),*) -> std::ffi::c_int {
                    $crate::cuda::NOT_SUPPORTED
                }
                absent
            },)*};
        }
    };
}
pub(crate) use function_table;

function_table!(partial pub Calls {
    fn cuInit(c_uint);
    fn cuDriverGetVersion(*mut c_int);
    fn cuGetErrorString(c_int, *mut *const c_char);
    fn cuDeviceGetCount(*mut c_int);
    fn cuDeviceGetName(*mut c_char, c_int, c_int);
    fn cuDeviceGetUuid_v2(*mut [u8; 16], c_int);
    fn cuDeviceGetAttribute(*mut c_int, c_int, c_int);
    fn cuDeviceCanAccessPeer(*mut c_int, c_int, c_int);
    fn cuDeviceGetP2PAttribute(*mut c_int, c_int, c_int, c_int);
    fn cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    fn cuCtxCreate_v2(*mut Handle, c_uint, c_int);
    fn cuCtxGetDevice(*mut c_int);
    fn cuCtxGetId(Handle, *mut u64);
    fn cuCtxGetCurrent(*mut Handle);
    fn cuCtxPushCurrent_v2(Handle);
    fn cuCtxPopCurrent_v2(*mut Handle);
    fn cuCtxSynchronize();
    fn cuCtxEnablePeerAccess(Handle, c_uint);
    fn cuModuleLoadData(*mut Handle, *const c_void);
    fn cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    fn cuModuleGetGlobal_v2(*mut usize, *mut usize, Handle, *const c_char);
    fn cuModuleGetFunctionCount(*mut c_uint, Handle);
    fn cuModuleEnumerateFunctions(*mut Handle, c_uint, Handle);
    fn cuLibraryGetModule(*mut Handle, Handle);
    fn cuFuncGetModule(*mut Handle, Handle);
    fn cuFuncLoad(Handle);
    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(*mut c_int, Handle, c_int, usize);
    fn cuFuncGetAttribute(*mut c_int, c_int, Handle);
    fn cuFuncSetAttribute(Handle, c_int, c_int);
    fn cuLaunchKernelEx(*const LaunchConfig, Handle, *const *const c_void, *const c_void);
    fn cuStreamCreateWithPriority(*mut Handle, c_uint, c_int);
    fn cuStreamDestroy_v2(Handle);
    fn cuStreamQuery(Handle);
    fn cuStreamSynchronize(Handle);
    fn cuStreamBeginCapture_v2(Handle, c_int);
    fn cuStreamBeginCaptureToGraph(Handle, Handle, *const Handle, *const c_void, usize, c_int);
    fn cuStreamUpdateCaptureDependencies_v2(Handle, *const Handle, *const c_void, usize, c_uint);
    fn cuStreamEndCapture(Handle, *mut Handle);
    fn cuStreamGetDevice(Handle, *mut c_int);
    fn cuStreamGetCtx(Handle, *mut Handle);
    fn cuStreamGetId(Handle, *mut u64);
    fn cuStreamWaitEvent(Handle, Handle, c_uint);
    fn cuStreamWriteValue32_v2(Handle, usize, u32, c_uint);
    fn cuStreamWaitValue32_v2(Handle, usize, u32, c_uint);
    fn cuStreamGetCaptureInfo_v3(Handle, *mut c_int, *mut u64, *mut Handle, *mut c_void, *mut c_void, *mut usize);
    fn cuThreadExchangeStreamCaptureMode(*mut c_int);
    fn cuUserObjectCreate(*mut Handle, *mut c_void, unsafe extern "C" fn(*mut c_void), c_uint, c_uint);
    fn cuGraphRetainUserObject(Handle, Handle, c_uint, c_uint);
    fn cuGraphAddEventRecordNode(*mut Handle, Handle, *const Handle, usize, Handle);
    fn cuGraphConditionalHandleCreate(*mut u64, Handle, Handle, c_uint, c_uint);
    fn cuGraphAddNode_v2(*mut Handle, Handle, *const usize, *const c_void, usize, *mut ConditionalParameters);
    fn cuGraphAddDependencies_v2(Handle, *const usize, *const usize, *const c_void, usize);
    fn cuGraphRemoveDependencies_v2(Handle, *const usize, *const usize, *const c_void, usize);
    fn cuGraphInstantiateWithFlags(*mut Handle, Handle, u64);
    fn cuGraphDestroy(Handle);
    fn cuGraphLaunch(Handle, Handle);
    fn cuGraphExecDestroy(Handle);
    fn cuEventCreate(*mut Handle, c_uint);
    fn cuEventDestroy_v2(Handle);
    fn cuEventRecord(Handle, Handle);
    fn cuEventQuery(Handle);
    fn cuEventElapsedTime_v2(*mut f32, Handle, Handle);
    fn cuMemGetInfo_v2(*mut usize, *mut usize);
    fn cuMemHostAlloc(*mut usize, usize, c_uint);
    fn cuMemFreeHost(usize);
    fn cuMemGetAllocationGranularity(*mut usize, *const AllocationProperties, c_int);
    fn cuMemAlloc_v2(*mut usize, usize);
    fn cuMemFree_v2(usize);
    fn cuMemCreate(*mut u64, usize, *const AllocationProperties, u64);
    fn cuMemRetainAllocationHandle(*mut u64, usize);
    fn cuMemGetAllocationPropertiesFromHandle(*mut AllocationProperties, u64);
    fn cuMemGetAddressRange_v2(*mut usize, *mut usize, usize);
    fn cuMemRelease(u64);
    fn cuMemExportToShareableHandle(*mut c_int, u64, c_int, u64);
    fn cuMemImportFromShareableHandle(*mut u64, usize, c_int);
    fn cuMemAddressReserve(*mut usize, usize, usize, usize, u64);
    fn cuMemAddressFree(usize, usize);
    fn cuMemMap(usize, usize, usize, u64, u64);
    fn cuMemUnmap(usize, usize);
    fn cuMemSetAccess(usize, usize, *const Access, usize);
    fn cuMemGetAccess(*mut u64, *const Location, usize);
    fn cuMemPoolGetAccess(*mut c_int, Handle, *const Location);
    fn cuMemPoolSetAccess(Handle, *const Access, usize);
    fn cuDeviceGetMemPool(*mut Handle, c_int);
    fn cuIpcGetMemHandle(*mut IpcHandle, usize);
    fn cuIpcOpenMemHandle_v2(*mut usize, IpcHandle, c_uint);
    fn cuIpcCloseMemHandle(usize);
    fn cuMemHostRegister_v2(usize, usize, c_uint);
    fn cuMemHostUnregister(usize);
    fn cuMemHostGetDevicePointer_v2(*mut usize, usize, c_uint);
    fn cuMulticastGetGranularity(*mut usize, *const MulticastProperties, c_int);
    fn cuMulticastCreate(*mut u64, *const MulticastProperties);
    fn cuMulticastAddDevice(u64, c_int);
    fn cuMulticastBindAddr(u64, usize, usize, usize, u64);
    fn cuMulticastUnbind(u64, c_int, usize, usize);
    fn cuMemcpyAsync(usize, usize, usize, Handle);
    fn cuMemcpy3DAsync_v2(*const Copy3d, Handle);
    fn cuMemsetD8Async(usize, u8, usize, Handle);
    fn cuMemsetD2D32Async(usize, usize, u32, usize, usize, Handle);
    fn cuPointerGetAttributes(c_uint, *const c_int, *const *mut u64, usize);
});

/// Calls the driver, which is `unsafe`, and turns its code into a `Result`.
macro_rules! cuda {
    ($driver:expr, $name:ident($($argument:expr),* $(,)?)) => {
        match ($driver.$name)($($argument),*) {
            0 => Ok(()),
            code => Err($driver.error(stringify!($name), code)),
        }
    };
}
pub(crate) use cuda;

pub(crate) fn load() -> Result<Calls, String> {
    // SAFETY: the driver's initialisers are meant to run in any process.
    let library =
        unsafe { Library::new("libcuda.so.1") }.map_err(|_| "no CUDA driver: libcuda.so.1 does not load")?;
    Calls::bind(Box::leak(Box::new(library))).map_err(|why| format!("the CUDA driver is too old: {why}"))
}
