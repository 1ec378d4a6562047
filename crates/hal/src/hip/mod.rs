//! AMD's HIP runtime and hipRTC, in the shape of CUDA's driver and NVRTC. Most calls differ only in name, and `adapters` and `events` have the rest.
//! Those that only NVIDIA's features need stay absent.

#[macro_use]
mod adapters;
mod events;

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::path::PathBuf;
use std::sync::OnceLock;

use libloading::Library;
use libloading::os::unix::{self, RTLD_LAZY};
use tutti_base::{Error, Result};

use crate::cuda::{Calls, Handle, function, function_table};
use crate::nvrtc::Nvrtc;

function_table!(Runtime {
    fn hipGetErrorString(c_int) -> *const c_char;
    fn hipGetLastError();
    fn hipGetDevice(*mut c_int);
    fn hipSetDevice(c_int);
    fn hipDeviceGetUuid(*mut [u8; 16], c_int);
    fn hipDeviceGetPCIBusId(*mut u8, c_int, c_int);
    fn hipDeviceGetAttribute(*mut c_int, c_int, c_int);
    fn hipGetDevicePropertiesR0600(*mut adapters::Properties, c_int);
    fn hipExtGetLinkTypeAndHopCount(c_int, c_int, *mut u32, *mut u32);
    fn hipDeviceEnablePeerAccess(c_int, c_uint);
    fn hipModuleLaunchKernel(Handle, u32, u32, u32, u32, u32, u32, u32, Handle, *const *const c_void, *const c_void);
    fn hipStreamGetDevice(Handle, *mut c_int);
    fn hipStreamIsCapturing(Handle, *mut c_int);
    fn hipEventRecord(Handle, Handle);
    fn hipEventQuery(Handle);
    fn hipEventDestroy(Handle);
    fn hipGraphCreate(*mut Handle, c_uint);
    fn hipGraphDestroy(Handle);
    fn hipGraphInstantiateWithFlags(*mut Handle, Handle, u64);
    fn hipGraphLaunch(Handle, Handle);
    fn hipGraphExecDestroy(Handle);
    fn hipStreamWaitEvent(Handle, Handle, c_uint);
    fn hipStreamGetCaptureInfo_v2(Handle, *mut c_int, *mut u64, *mut Handle, *mut c_void, *mut usize);
    fn hipStreamUpdateCaptureDependencies(Handle, *const Handle, usize, c_uint);
    fn hipGraphAddEventWaitNode(*mut Handle, Handle, *const Handle, usize, Handle);
    fn hipGraphAddDependencies(Handle, *const usize, *const usize, usize);
    fn hipGraphRemoveDependencies(Handle, *const usize, *const usize, usize);
    fn hipExtMallocWithFlags(*mut usize, usize, c_uint);
    fn hipMemcpyAsync(usize, usize, usize, c_int, Handle);
    fn hipMemsetD32Async(usize, u32, usize, Handle);
    fn hipMemGetAddressRange(*mut usize, *mut usize, usize);
    fn hipPointerGetAttribute(*mut u64, c_int, usize);
});

/// It is set before any adapter can be called.
static RUNTIME: OnceLock<Runtime> = OnceLock::new();

/// Lists each of CUDA's calls with its name in HIP, and with its adapter if it needs one.
macro_rules! counterparts {
    ($($cuda:ident = $hip:ident $(by $adapter:ident)?,)*) => {
        fn bind(library: &Library) -> Result<Calls, String> {
            use {adapters::*, events::*};
            Ok(Calls { $($cuda: counterparts!(@one library $hip $($adapter)?),)* ..Calls::ABSENT })
        }

        pub(crate) fn name_of(call: &str) -> &str {
            match call {
                $(stringify!($cuda) => stringify!($hip),)*
                _ => call,
            }
        }
    };
    (@one $library:ident $hip:ident $adapter:ident) => { $adapter };
    // SAFETY: it has the signature of CUDA's.
    (@one $library:ident $hip:ident) => { unsafe { function($library, stringify!($hip)) }? };
}

counterparts! {
    cuInit = hipInit,
    cuDriverGetVersion = hipRuntimeGetVersion,
    cuGetErrorString = hipGetErrorString by error_string,
    cuDeviceGetCount = hipGetDeviceCount,
    cuDeviceGetName = hipDeviceGetName,
    cuDeviceGetUuid_v2 = hipDeviceGetUuid by uuid,
    cuDeviceGetAttribute = hipDeviceGetAttribute by attribute,
    cuDeviceCanAccessPeer = hipDeviceCanAccessPeer,
    cuDeviceGetP2PAttribute = hipExtGetLinkTypeAndHopCount by has_atomics,
    cuDevicePrimaryCtxRetain = hipSetDevice by context_of_device,
    cuCtxGetDevice = hipGetDevice,
    cuCtxGetId = hipGetDevice by context_id,
    cuCtxGetCurrent = hipGetDevice by current_context,
    cuCtxPushCurrent_v2 = hipSetDevice by push_context,
    cuCtxPopCurrent_v2 = hipSetDevice by pop_context,
    cuCtxSynchronize = hipDeviceSynchronize,
    cuCtxEnablePeerAccess = hipDeviceEnablePeerAccess by enable_peer_access,
    cuModuleLoadData = hipModuleLoadData,
    cuModuleGetFunction = hipModuleGetFunction,
    cuOccupancyMaxActiveBlocksPerMultiprocessor = hipModuleOccupancyMaxActiveBlocksPerMultiprocessor,
    cuLaunchKernelEx = hipModuleLaunchKernel by launch,
    cuStreamCreateWithPriority = hipStreamCreateWithPriority,
    cuStreamDestroy_v2 = hipStreamDestroy,
    cuStreamQuery = hipStreamQuery,
    cuStreamSynchronize = hipStreamSynchronize,
    cuStreamGetDevice = hipStreamGetDevice,
    cuStreamGetCtx = hipStreamGetDevice by context_of_stream,
    cuStreamGetId = hipStreamGetDevice by stream_id,
    cuStreamWaitEvent = hipStreamWaitEvent by wait_for_event,
    cuStreamGetCaptureInfo_v3 = hipStreamGetCaptureInfo_v2 by capture_info,
    cuThreadExchangeStreamCaptureMode = hipThreadExchangeStreamCaptureMode,
    cuUserObjectCreate = hipUserObjectCreate,
    cuGraphRetainUserObject = hipGraphRetainUserObject,
    cuGraphAddEventRecordNode = hipGraphAddEventRecordNode,
    cuGraphAddDependencies_v2 = hipGraphAddDependencies by add_edges,
    cuGraphRemoveDependencies_v2 = hipGraphRemoveDependencies by remove_edges,
    cuEventCreate = hipEventCreateWithFlags,
    cuEventDestroy_v2 = hipEventDestroy by destroy_event,
    cuEventRecord = hipEventRecord by record_event,
    cuEventQuery = hipEventQuery by query_event,
    cuMemAlloc_v2 = hipMalloc,
    cuMemFree_v2 = hipFree,
    cuIpcGetMemHandle = hipIpcGetMemHandle,
    cuIpcOpenMemHandle_v2 = hipIpcOpenMemHandle,
    cuIpcCloseMemHandle = hipIpcCloseMemHandle,
    cuMemHostRegister_v2 = hipHostRegister,
    cuMemHostUnregister = hipHostUnregister,
    cuMemHostGetDevicePointer_v2 = hipHostGetDevicePointer,
    cuMemcpyAsync = hipMemcpyAsync by copy,
    cuMemsetD8Async = hipMemsetD8Async,
    cuMemsetD2D32Async = hipMemsetD32Async by set_words,
    cuPointerGetAttributes = hipPointerGetAttribute by pointer_attributes,
}

pub(crate) use adapters::{allocate_uncached, arch_name};

/// The names of one of ROCm's libraries, newest first.
fn file_names(library: &str) -> [String; 3] {
    [".7", ".6", ""].map(|version| format!("lib{library}.so{version}"))
}

fn already_loaded(library: &str) -> Option<Library> {
    // SAFETY: no initialiser runs.
    let find = |name| unsafe { unix::Library::open(Some(name), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok();
    file_names(library).into_iter().find_map(find).map(Library::from)
}

pub(crate) fn is_loaded() -> bool {
    already_loaded("amdhip64").is_some()
}

/// The program's own copy comes first, since PyTorch brings one. It is never unloaded.
fn open(library: &str) -> Option<&'static Library> {
    let roots = std::env::var_os("ROCM_PATH").into_iter().map(|root| PathBuf::from(root).join("lib"));
    let folders = roots.filter(|folder| folder.is_absolute()).chain(["", "/opt/rocm/lib"].map(PathBuf::from));
    let mut files = folders.flat_map(|folder| file_names(library).map(|name| folder.join(name)));
    // SAFETY: these are AMD's libraries, from where the user keeps them.
    let found = already_loaded(library).or_else(|| files.find_map(|file| unsafe { Library::new(file) }.ok()));
    found.map(|found| &*Box::leak(Box::new(found)))
}

/// The runtime that Tutti uses, for a program's own calls.
pub fn hip_library() -> Option<&'static Library> {
    static LIBRARY: OnceLock<Option<&'static Library>> = OnceLock::new();
    *LIBRARY.get_or_init(|| open("amdhip64"))
}

pub(crate) fn load() -> Result<Calls, String> {
    let library =
        hip_library().ok_or("no HIP runtime: libamdhip64.so does not load; ROCM_PATH says where it is")?;
    let too_old = |why| format!("the HIP runtime is too old: {why}");
    let _ = RUNTIME.set(Runtime::bind(library).map_err(too_old)?);
    bind(library).map_err(too_old)
}

/// hipRTC, which has no PTX.
pub fn compiler() -> Result<&'static Nvrtc> {
    static COMPILER: OnceLock<Option<Nvrtc>> = OnceLock::new();
    // SAFETY: each has the signature of NVRTC's.
    let bind = |library| unsafe {
        Ok::<_, String>(Nvrtc {
            nvrtcVersion: function(library, "hiprtcVersion")?,
            nvrtcCreateProgram: function(library, "hiprtcCreateProgram")?,
            nvrtcDestroyProgram: function(library, "hiprtcDestroyProgram")?,
            nvrtcCompileProgram: function(library, "hiprtcCompileProgram")?,
            nvrtcGetProgramLogSize: function(library, "hiprtcGetProgramLogSize")?,
            nvrtcGetProgramLog: function(library, "hiprtcGetProgramLog")?,
            nvrtcGetCUBINSize: function(library, "hiprtcGetCodeSize")?,
            nvrtcGetCUBIN: function(library, "hiprtcGetCode")?,
            ..Nvrtc::ABSENT
        })
    };
    COMPILER.get_or_init(|| bind(open("hiprtc")?).ok()).as_ref().ok_or_else(|| {
        Error::unavailable("no hipRTC was found, and it compiles the GPU kernels; set ROCM_PATH to the folder that holds lib/libhiprtc.so")
    })
}
