//! A GPU, its context and its loaded kernels. All three last as long as the process.

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;
use std::sync::Mutex;

use tutti_base::sync::lock;
use tutti_base::{Error, Result};

use crate::cuda::{Handle, cuda};
use crate::driver::{Driver, driver};
use crate::{Arch, Vendor, hip};
use attributes::*;

/// CUDA's numbers for those of a device.
pub(crate) mod attributes {
    use std::ffi::c_int;

    pub(crate) const MULTIPROCESSOR_COUNT: c_int = 16;
    pub(crate) const PCI_BUS_ID: c_int = 33;
    pub(crate) const PCI_DEVICE_ID: c_int = 34;
    pub(crate) const PCI_DOMAIN_ID: c_int = 50;
    pub(crate) const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
    pub(crate) const COMPUTE_CAPABILITY_MINOR: c_int = 76;
    pub(crate) const VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: c_int = 102;
    pub(crate) const GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED: c_int = 110;
    pub(crate) const MULTICAST_SUPPORTED: c_int = 132;
    pub(crate) const MPS_ENABLED: c_int = 133;
}

const CAPTURE_MODE_RELAXED: c_int = 2;
const PEER_ACCESS_ALREADY_ENABLED: c_int = 704;

/// A GPU that this process can see.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuInfo {
    /// Its product name.
    pub name: String,
    /// Its UUID, which is the same in every process.
    pub uuid: [u8; 16],
    /// Its instruction set, which also tells its maker.
    pub arch: Arch,
}

fn attribute(driver: &Driver, which: c_int, ordinal: c_int) -> Result<u32> {
    let mut value = 0;
    // SAFETY: it writes one integer.
    unsafe { cuda!(driver, cuDeviceGetAttribute(&raw mut value, which, ordinal)) }.map(|()| value as u32)
}

fn arch_of(driver: &Driver, ordinal: c_int) -> Result<Arch> {
    if driver.vendor == Vendor::Amd {
        let arch = hip::arch_name(ordinal).and_then(|name| name.parse().ok());
        return arch.ok_or_else(|| {
            Error::unavailable(format!("HIP does not name the architecture of GPU {ordinal}"))
        });
    }
    let part = |which| attribute(driver, which, ordinal);
    Ok(Arch::Sm(10 * part(COMPUTE_CAPABILITY_MAJOR)? + part(COMPUTE_CAPABILITY_MINOR)?))
}

/// The GPUs by their ordinals in CUDA or HIP, or why none can be used. This initialises the driver, but makes no context.
pub fn gpus() -> Result<Vec<GpuInfo>> {
    let (driver, mut count) = (driver()?, 0);
    let describe = |ordinal| {
        let (mut name, mut uuid) = ([0u8; 256], [0; 16]);
        // SAFETY: each call writes at most its buffer.
        unsafe {
            cuda!(driver, cuDeviceGetName(name.as_mut_ptr().cast(), 255, ordinal))?;
            cuda!(driver, cuDeviceGetUuid_v2(&raw mut uuid, ordinal))?;
        }
        Ok(GpuInfo {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            uuid,
            arch: arch_of(driver, ordinal)?,
        })
    };
    // SAFETY: it writes one integer.
    unsafe { cuda!(driver, cuDeviceGetCount(&raw mut count)) }?;
    (0..count).map(describe).collect()
}

/// The GPU of the calling thread's CUDA context. Without one it is 0, as for CUDA's runtime.
pub fn current_device() -> Result<usize> {
    Ok(context_device()?.unwrap_or(0))
}

/// The GPU of the calling thread's CUDA context, if it has one.
#[doc(hidden)]
pub fn context_device() -> Result<Option<usize>> {
    let driver = driver()?;
    let mut context = null_mut();
    let mut ordinal = 0;
    // SAFETY: each call writes one value.
    unsafe {
        cuda!(driver, cuCtxGetCurrent(&raw mut context))?;
        if !context.is_null() {
            cuda!(driver, cuCtxGetDevice(&raw mut ordinal))?;
        }
    }
    Ok((!context.is_null()).then_some(ordinal as usize))
}

pub struct Device {
    pub(crate) driver: &'static Driver,
    pub(crate) context: Handle,
    is_primary: bool,
    second_context: Mutex<Option<&'static Device>>,
    pub ordinal: usize,
    pub name: String,
    pub uuid: [u8; 16],
    pub arch: Arch,
    pub multiprocessors: u64,
    /// Its domain, bus and number, if the driver tells.
    pub pci_address: Option<[u32; 3]>,
    /// Whether the kernels of several processes run side by side, as they always do on AMD's GPUs.
    pub under_mps: bool,
    pub has_multicast: bool,
    /// Some virtual GPUs have none.
    pub has_virtual_memory: bool,
    /// Whether a network card can be given its virtual memory.
    pub(crate) has_rdma: bool,
    /// Each with its context's incarnation, and its options and source as text. A load holds the lock and may wait for this
    /// GPU's kernels, so other GPUs have their own.
    pub kernels: Mutex<Vec<((u64, String), Function)>>,
}

impl std::fmt::Debug for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "GPU {}", self.ordinal)
    }
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Sync for Device {}

/// A kernel, loaded into a device's context.
#[derive(Clone, Copy)]
pub struct Function {
    pub(crate) handle: usize,
    pub(crate) threads: u32,
    /// Whether it waits for the kernel ahead of it by itself, and so may be started early.
    pub(crate) starts_early: bool,
}

impl Function {
    pub fn in_one_warp(self, device: &Device) -> Self {
        Self { threads: device.arch.warp_threads(), ..self }
    }

    pub fn raw(self) -> Handle {
        self.handle as Handle
    }
}

impl Device {
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static DEVICES: Mutex<Vec<&'static Device>> = Mutex::new(Vec::new());
        let known =
            |devices: &[&'static Self]| devices.iter().find(|device| device.ordinal == ordinal).copied();
        if let Some(device) = known(&lock(&DEVICES)) {
            return Ok(device);
        }
        // Making a context takes long, so several GPUs do it at once.
        let device = Self::open(ordinal)?;
        let mut devices = lock(&DEVICES);
        Ok(known(&devices).unwrap_or_else(|| {
            let device = &*Box::leak(Box::new(device));
            devices.push(device);
            device
        }))
    }

    fn open(ordinal: usize) -> Result<Self> {
        let (driver, gpus) = (driver()?, gpus()?);
        let GpuInfo { name, uuid, arch } = gpus.get(ordinal).ok_or_else(|| {
            let seen = gpus.len();
            Error::argument(format!(
                "there is no GPU {ordinal}: this process sees {seen}; check CUDA_VISIBLE_DEVICES"
            ))
        })?;
        let attribute = |which| attribute(driver, which, ordinal as c_int);
        let multiprocessors = attribute(MULTIPROCESSOR_COUNT)?.into();
        let under_mps = attribute(MPS_ENABLED)? != 0;
        let mut context = null_mut();
        // SAFETY: it writes one handle.
        unsafe { cuda!(driver, cuDevicePrimaryCtxRetain(&raw mut context, ordinal as c_int)) }?;
        let has = |which| attribute(which).is_ok_and(|has| has != 0);
        let [domain, bus, number] =
            [PCI_DOMAIN_ID, PCI_BUS_ID, PCI_DEVICE_ID].map(|which| attribute(which).ok());
        let pci_address = domain.zip(bus).zip(number).map(|((domain, bus), number)| [domain, bus, number]);
        let name = name.clone();
        let uuid = *uuid;
        let kernels = Mutex::default();
        Ok(Self {
            driver,
            context,
            is_primary: true,
            second_context: Mutex::default(),
            ordinal,
            name,
            uuid,
            arch: *arch,
            multiprocessors,
            pci_address,
            under_mps,
            has_multicast: has(MULTICAST_SUPPORTED),
            has_virtual_memory: has(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED),
            has_rdma: has(GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED),
            kernels,
        })
    }

    /// The same GPU in a context of Tutti's own, whose work goes on while CUDA holds up the primary one's. The two take turns
    /// unless MPS runs. The first call makes it, which takes hundreds of MiB.
    pub fn second_context(&self) -> Result<&'static Self> {
        let mut second = lock(&self.second_context);
        if let Some(second) = *second {
            return Ok(second);
        }
        let mut current =
            Current { driver: self.driver, pushed: false, capture_mode: None }.beside_captures()?;
        let mut context = null_mut();
        // SAFETY: it writes one handle.
        unsafe { cuda!(self.driver, cuCtxCreate_v2(&raw mut context, 0, self.ordinal as c_int)) }?;
        current.pushed = true;
        let (name, kernels, second_context) = (self.name.clone(), Mutex::default(), Mutex::default());
        let device = Self { context, is_primary: false, second_context, name, kernels, ..*self };
        Ok(second.insert(Box::leak(Box::new(device))))
    }

    pub fn vendor(&self) -> Vendor {
        self.driver.vendor
    }

    /// Refuses a GPU that Tutti's kernels are not for.
    pub fn check_is_supported(&self) -> Result<()> {
        self.arch
            .check_is_supported()
            .map_err(|error| error.about(format_args!("GPU {} ({})", self.ordinal, self.name)))
    }

    /// Makes this device's context current, until the guard gives the caller's back.
    #[inline]
    pub fn enter(&self) -> Result<Current> {
        let mut current = null_mut();
        // SAFETY: the first writes one handle, and our context is never released.
        unsafe {
            cuda!(self.driver, cuCtxGetCurrent(&raw mut current))?;
            if current != self.context {
                cuda!(self.driver, cuCtxPushCurrent_v2(self.context))?;
            }
        }
        Ok(Current { driver: self.driver, pushed: current != self.context, capture_mode: None })
    }

    /// Like [`Self::enter`], for calls that would otherwise spoil a capture on some other stream.
    pub fn enter_beside_captures(&self) -> Result<Current> {
        self.enter()?.beside_captures()
    }

    /// A name for the context, which changes when `cudaDeviceReset` has unloaded its kernels.
    pub fn incarnation(&self) -> Result<u64> {
        let (mut id, mut context) = (0, self.context);
        // SAFETY: each call writes one value. Retaining revives a context that has been reset, under its old handle.
        unsafe {
            if self.is_primary {
                cuda!(self.driver, cuDevicePrimaryCtxRetain(&raw mut context, self.ordinal as c_int))?;
            }
            cuda!(self.driver, cuCtxGetId(context, &raw mut id)).map(|()| id)
        }
    }

    /// Waits for all work of its context, whoever made it.
    pub fn synchronize(&self) -> Result<()> {
        let _current = self.enter_beside_captures()?;
        // SAFETY: it takes no pointer.
        unsafe { cuda!(self.driver, cuCtxSynchronize()) }
    }

    pub fn can_reach(&self, peer: usize) -> bool {
        let mut can = 0;
        // SAFETY: it writes one integer.
        unsafe { (self.driver.cuDeviceCanAccessPeer)(&raw mut can, self.ordinal as c_int, peer as c_int) };
        peer == self.ordinal || can != 0
    }

    /// Whether its atomics on a peer's memory are atomic for all GPUs. Over PCIe they are not.
    pub fn has_atomics_on(&self, peer: usize) -> bool {
        const NATIVE_ATOMIC_SUPPORTED: c_int = 3;
        let mut has = 0;
        // SAFETY: it writes one integer.
        unsafe {
            (self.driver.cuDeviceGetP2PAttribute)(
                &raw mut has,
                NATIVE_ATOMIC_SUPPORTED,
                self.ordinal as c_int,
                peer as c_int,
            )
        };
        has != 0
    }

    /// Lets this device's kernels use the peer's plain allocations.
    pub fn enable_peer_access(&self, peer: &Self) -> Result<()> {
        let _current = self.enter_beside_captures()?;
        // SAFETY: neither context is ever released.
        match unsafe { (self.driver.cuCtxEnablePeerAccess)(peer.context, 0) } {
            0 | PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            code => Err(self.driver.error("cuCtxEnablePeerAccess", code)),
        }
    }

    /// Loads a kernel now, since a lazy load could wait for a kernel that waits for this rank.
    ///
    /// # Safety
    /// `image` must be a whole cubin or code object, or PTX that ends with a zero byte.
    pub unsafe fn load(
        &self,
        image: &[u8],
        name: &CStr,
        threads: u32,
        starts_early: bool,
    ) -> Result<Function> {
        const NOT_FOUND: c_int = 500;
        let _current = self.enter_beside_captures()?;
        let (mut module, mut handle) = (null_mut(), null_mut());
        // SAFETY: the driver reads the image only as far as its end, and each call writes one handle.
        unsafe {
            cuda!(self.driver, cuModuleLoadData(&raw mut module, image.as_ptr().cast()))?;
            match (self.driver.cuModuleGetFunction)(&raw mut handle, module, name.as_ptr()) {
                0 => {}
                NOT_FOUND => {
                    return Err(Error::argument("its source has no extern \"C\" kernel of that name"));
                }
                code => return Err(self.driver.error("cuModuleGetFunction", code)),
            }
        }
        Ok(Function { handle: handle.expose_provenance(), threads, starts_early })
    }

    /// How many blocks of a kernel this device runs at once.
    pub fn resident_blocks(&self, kernel: Function) -> Result<u64> {
        // SAFETY: kernels are never unloaded.
        unsafe { self.occupancy(kernel.handle as Handle, kernel.threads, 0) }
    }

    /// The same for any `CUfunction`.
    ///
    /// # Safety
    /// It must be loaded.
    pub unsafe fn occupancy(&self, kernel: Handle, threads: u32, shared_bytes: u32) -> Result<u64> {
        let _current = self.enter_beside_captures()?;
        let mut blocks = 0;
        let (threads, bytes) = (threads as c_int, shared_bytes as usize);
        // SAFETY: it writes one integer.
        unsafe {
            cuda!(
                self.driver,
                cuOccupancyMaxActiveBlocksPerMultiprocessor(&raw mut blocks, kernel, threads, bytes)
            )
        }?;
        Ok(blocks as u64 * self.multiprocessors)
    }
}

/// Proof that a device's context is current on this thread.
pub struct Current {
    driver: &'static Driver,
    pushed: bool,
    capture_mode: Option<c_int>,
}

impl Current {
    fn beside_captures(mut self) -> Result<Self> {
        let mut mode = CAPTURE_MODE_RELAXED;
        // SAFETY: it swaps one integer.
        unsafe { cuda!(self.driver, cuThreadExchangeStreamCaptureMode(&raw mut mode)) }?;
        self.capture_mode = Some(mode);
        Ok(self)
    }
}

impl Drop for Current {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: these undo what `enter` did on this thread.
        unsafe {
            if let Some(mode) = &mut self.capture_mode {
                (self.driver.cuThreadExchangeStreamCaptureMode)(mode);
            }
            if self.pushed {
                (self.driver.cuCtxPopCurrent_v2)(&mut null_mut());
            }
        }
    }
}
