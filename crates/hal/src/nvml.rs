//! The driver's management library. It knows how GPUs are wired, also those that this process cannot see.

use std::ffi::{CString, c_char, c_int};
use std::ptr::null_mut;
use std::sync::OnceLock;

use crate::cuda::{Handle, function_table};
use crate::gpus;

function_table!(Nvml {
    fn nvmlInit_v2();
    fn nvmlDeviceGetHandleByUUID(*const c_char, *mut Handle);
    fn nvmlDeviceGetIndex(Handle, *mut u32);
    fn nvmlDeviceGetP2PStatus(Handle, Handle, c_int, *mut c_int);
    fn nvmlDeviceGetTopologyCommonAncestor(Handle, Handle, *mut c_int);
});

/// `nvmlGpuP2PCapsIndex_t`.
#[derive(Clone, Copy)]
pub enum Capability {
    Read,
    Write,
    NvLink,
    Atomics,
}

/// There is none without the library, or if it does not know the GPU, as with instances of MIG.
fn find(uuid: &[u8; 16]) -> Option<(&'static Nvml, Handle)> {
    static NVML: OnceLock<Option<Nvml>> = OnceLock::new();
    // SAFETY: its initialisers are meant to run in any process, and the call takes no pointer.
    let load = || unsafe {
        let nvml =
            Nvml::bind(Box::leak(Box::new(libloading::Library::new("libnvidia-ml.so.1").ok()?))).ok()?;
        ((nvml.nvmlInit_v2)() == 0).then_some(nvml)
    };
    let nvml = NVML.get_or_init(load).as_ref()?;
    let hex = format!("{:032x}", u128::from_be_bytes(*uuid));
    let name = ["GPU", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
    let name = CString::new(name).ok()?;
    let mut handle = null_mut();
    // SAFETY: it reads a C string, and writes one handle.
    (unsafe { (nvml.nvmlDeviceGetHandleByUUID)(name.as_ptr(), &raw mut handle) } == 0)
        .then_some((nvml, handle))
}

/// The number that NVML and `nvidia-smi` give the GPU with this CUDA ordinal. `CUDA_VISIBLE_DEVICES` does not change it.
pub fn nvml_index(device: usize) -> Option<usize> {
    let ((nvml, handle), mut index) = (find(&gpus().ok()?.get(device)?.uuid)?, 0);
    // SAFETY: it writes one integer.
    (unsafe { (nvml.nvmlDeviceGetIndex)(handle, &raw mut index) } == 0).then_some(index as usize)
}

/// Two GPUs.
pub struct Pair(&'static Nvml, [Handle; 2]);

impl Pair {
    pub fn find([first, second]: [&[u8; 16]; 2]) -> Option<Self> {
        let ((nvml, first), (_, second)) = (find(first)?, find(second)?);
        Some(Self(nvml, [first, second]))
    }

    pub fn has(&self, capability: Capability) -> Option<bool> {
        let (Self(nvml, [first, second]), mut status) = (self, 0);
        // SAFETY: it writes one integer.
        let code =
            unsafe { (nvml.nvmlDeviceGetP2PStatus)(*first, *second, capability as c_int, &raw mut status) };
        (code == 0).then_some(status == 0)
    }

    /// The nearest part of the PCIe tree that both are under: `nvmlGpuTopologyLevel_t`.
    pub fn common_ancestor(&self) -> Option<c_int> {
        let (Self(nvml, [first, second]), mut level) = (self, 0);
        // SAFETY: it writes one integer.
        (unsafe { (nvml.nvmlDeviceGetTopologyCommonAncestor)(*first, *second, &raw mut level) } == 0)
            .then_some(level)
    }
}
