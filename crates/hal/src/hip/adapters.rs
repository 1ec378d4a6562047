//! Calls with CUDA's signatures and contracts, made of HIP's. A context is one more than its GPU's ordinal.
//!
//! HIP keeps each failure for the thread's next `hipGetLastError`, where PyTorch would take it for its own. So ours are cleared.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::ManuallyDrop;
use std::ptr::null;

use super::RUNTIME;
use crate::Stream;
use crate::cuda::{Handle, LaunchConfig, NOT_SUPPORTED};
use crate::device::attributes::*;
use crate::pointer::{DEVICE_POINTER, MEMORY_TYPE, RANGE_SIZE, RANGE_START};

/// Calls the runtime, and returns from the adapter if that fails.
macro_rules! hip {
    ($name:ident($($argument:expr),*)) => {{
        let code = RUNTIME.get().map_or(NOT_SUPPORTED, |runtime| (runtime.$name)($($argument),*));
        if code != 0 {
            forget_error();
            return code;
        }
    }};
}

/// Defines functions whose callers keep the contracts of the CUDA calls that they stand for. They succeed unless they return.
macro_rules! adapters {
    ($($(#[$doc:meta])* fn $name:ident($($parameter:tt: $type:ty),*) $body:block)*) => {$(
        $(#[$doc])*
        #[allow(unsafe_op_in_unsafe_fn)]
        pub(crate) unsafe extern "C" fn $name($($parameter: $type),*) -> c_int {
            $body;
            0
        }
    )*};
}

pub(super) fn forget_error() {
    // SAFETY: it takes no pointer.
    RUNTIME.get().inspect(|runtime| _ = unsafe { (runtime.hipGetLastError)() });
}

fn context(ordinal: c_int) -> Handle {
    std::ptr::without_provenance_mut(ordinal as usize + 1)
}

fn ordinal(context: Handle) -> c_int {
    context.addr() as c_int - 1
}

// The GPUs that this thread is to go back to. It has no destructor, so that it still works in a program's exit handlers.
thread_local!(static PUSHED: RefCell<ManuallyDrop<Vec<c_int>>> = RefCell::default());

/// `hipDeviceProp_t`.
#[repr(C, align(8))]
pub(super) struct Properties {
    before: [u8; 1160],
    arch_name: [u8; 256],
    after: [u8; 56],
}

/// Such as "gfx942".
pub(crate) fn arch_name(device: c_int) -> Option<String> {
    let mut found = Properties { before: [0; _], arch_name: [0; _], after: [0; _] };
    // SAFETY: it writes one such struct.
    unsafe { (RUNTIME.get()?.hipGetDevicePropertiesR0600)(&raw mut found, device) };
    let with_features = CStr::from_bytes_until_nul(&found.arch_name).ok()?.to_str().ok()?;
    with_features.split(':').next().map(str::to_owned)
}

adapters! {
    fn error_string(code: c_int, text: *mut *const c_char) {
        forget_error();
        *text = RUNTIME.get().map_or(null(), |runtime| (runtime.hipGetErrorString)(code));
    }

    /// Some GPUs have no UUID, and the partitions of one may share it, so the address on the bus is mixed in.
    fn uuid(uuid: *mut [u8; 16], device: c_int) {
        let mut address = [0; 17];
        hip!(hipDeviceGetUuid(uuid, device));
        hip!(hipDeviceGetPCIBusId(address.as_mut_ptr(), 16, device));
        (*uuid).iter_mut().zip(address).for_each(|(byte, letter)| *byte ^= letter.rotate_left(4));
    }

    fn attribute(value: *mut c_int, which: c_int, device: c_int) {
        match which {
            MULTIPROCESSOR_COUNT => hip!(hipDeviceGetAttribute(value, 63, device)),
            PCI_BUS_ID => hip!(hipDeviceGetAttribute(value, 67, device)),
            PCI_DEVICE_ID => hip!(hipDeviceGetAttribute(value, 68, device)),
            PCI_DOMAIN_ID => hip!(hipDeviceGetAttribute(value, 69, device)),
            // The kernels of several processes always run side by side.
            MPS_ENABLED => *value = 1,
            _ => *value = 0,
        }
    }

    /// That is the only attribute of a pair that is asked for. Only xGMI has all atomics.
    fn has_atomics(value: *mut c_int, _: c_int, device: c_int, peer: c_int) {
        const XGMI: u32 = 4;
        let (mut link, mut hops) = (0, 0);
        hip!(hipExtGetLinkTypeAndHopCount(device, peer, &raw mut link, &raw mut hops));
        *value = (link == XGMI).into();
    }

    fn context_of_device(found: *mut Handle, device: c_int) {
        *found = context(device);
    }

    fn context_id(context: Handle, id: *mut u64) {
        *id = context.addr() as u64;
    }

    fn current_context(found: *mut Handle) {
        let mut device = 0;
        hip!(hipGetDevice(&raw mut device));
        *found = context(device);
    }

    fn push_context(context: Handle) {
        let mut device = 0;
        hip!(hipGetDevice(&raw mut device));
        hip!(hipSetDevice(ordinal(context)));
        PUSHED.with_borrow_mut(|pushed| pushed.push(device));
    }

    fn pop_context(_: *mut Handle) {
        if let Some(device) = PUSHED.with_borrow_mut(|pushed| pushed.pop()) {
            hip!(hipSetDevice(device));
        }
    }

    fn enable_peer_access(peer: Handle, flags: c_uint) {
        hip!(hipDeviceEnablePeerAccess(ordinal(peer), flags));
    }

    fn launch(config: *const LaunchConfig, kernel: Handle, arguments: *const *const c_void, more: *const c_void) {
        let LaunchConfig { grid: [x, y, z], block: [width, height, depth], shared_bytes, stream, .. } = *config;
        hip!(hipModuleLaunchKernel(kernel, x, y, z, width, height, depth, shared_bytes, stream, arguments, more));
    }

    fn context_of_stream(stream: Handle, found: *mut Handle) {
        let mut device = 0;
        hip!(hipStreamGetDevice(stream, &raw mut device));
        *found = context(device);
    }

    /// A handle may be reused, but destroying a stream waits for its work, so nothing is left to follow.
    fn stream_id(stream: Handle, id: *mut u64) {
        static THREADS: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(1 << 63);
        thread_local!(static OWN: u64 = THREADS.fetch_add(1, std::sync::atomic::Ordering::Relaxed));
        *id = if stream == Stream::PER_THREAD.raw() { OWN.with(|own| *own) } else { stream.addr() as u64 };
    }

    fn capture_info(stream: Handle, status: *mut c_int, id: *mut u64, graph: *mut Handle, nodes: *mut c_void, _: *mut c_void, count: *mut usize) {
        hip!(hipStreamGetCaptureInfo_v2(stream, status, id, graph, nodes, count));
    }

    fn add_edges(graph: Handle, from: *const usize, to: *const usize, _: *const c_void, count: usize) {
        hip!(hipGraphAddDependencies(graph, from, to, count));
    }

    fn remove_edges(graph: Handle, from: *const usize, to: *const usize, _: *const c_void, count: usize) {
        hip!(hipGraphRemoveDependencies(graph, from, to, count));
    }

    /// As `cuMemAlloc`, of memory that no GPU caches.
    fn allocate_uncached(start: *mut usize, bytes: usize) {
        const UNCACHED: c_uint = 3;
        hip!(hipExtMallocWithFlags(start, bytes, UNCACHED));
    }

    fn copy(to: usize, from: usize, bytes: usize, stream: Handle) {
        const BY_ADDRESS: c_int = 4;
        hip!(hipMemcpyAsync(to, from, bytes, BY_ADDRESS, stream));
    }

    fn set_words(start: usize, pitch: usize, value: u32, width: usize, rows: usize, stream: Handle) {
        for row in 0..rows {
            hip!(hipMemsetD32Async(start + row * pitch, value, width, stream));
        }
    }

    /// HIP has the same numbers. But it fails where CUDA leaves a zero, and gives only 32 bits of a range's size.
    fn pointer_attribute(value: *mut u64, which: c_int, address: usize) {
        let (mut start, mut bytes) = (0, 0);
        match which {
            RANGE_START | RANGE_SIZE => {
                hip!(hipMemGetAddressRange(&raw mut start, &raw mut bytes, address));
                *value = if which == RANGE_START { start } else { bytes } as u64;
            }
            MEMORY_TYPE | DEVICE_POINTER => hip!(hipPointerGetAttribute(value, which, address)),
            _ => {}
        }
    }

    fn pointer_attributes(count: c_uint, which: *const c_int, values: *const *mut u64, address: usize) {
        for at in 0..count as usize {
            pointer_attribute(*values.add(at), *which.add(at), address);
        }
    }
}
