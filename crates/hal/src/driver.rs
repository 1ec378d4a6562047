//! The process's one GPU driver: CUDA's, or HIP in its shape.

use std::ffi::{CStr, c_int};
use std::ops::Deref;
use std::sync::OnceLock;

use tutti_base::env::variable;
use tutti_base::{Error, Result};

use crate::cuda::NOT_READY;
use crate::cuda::{self, Calls, cuda};
use crate::{Vendor, hip};

pub struct Driver {
    pub vendor: Vendor,
    calls: Calls,
}

impl Deref for Driver {
    type Target = Calls;

    #[inline]
    fn deref(&self) -> &Calls {
        &self.calls
    }
}

/// The driver, initialised.
pub fn driver() -> Result<&'static Driver> {
    static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
    DRIVER.get_or_init(choose).as_ref().map_err(Error::clone)
}

/// A program that has loaded HIP is taken to want it. Where neither works, the error is of the one that is installed.
fn choose() -> Result<Driver> {
    let [first, second] = match variable("TUTTI_GPU_VENDOR")? {
        Some(vendor) => return Driver::load(vendor),
        None if hip::is_loaded() => [Vendor::Amd, Vendor::Nvidia],
        None => [Vendor::Nvidia, Vendor::Amd],
    };
    let has_only_hip = || first == Vendor::Nvidia && hip::is_loaded() && cuda::load().is_err();
    Driver::load(first)
        .or_else(|error| Driver::load(second).map_err(|later| if has_only_hip() { later } else { error }))
}

impl Driver {
    fn load(vendor: Vendor) -> Result<Self> {
        let (calls, oldest, cure) = match vendor {
            Vendor::Nvidia => (
                cuda::load(),
                12_080,
                "an NVIDIA GPU and its driver for CUDA 12.8 or later, or an AMD GPU and ROCm; a container needs `--gpus all`",
            ),
            Vendor::Amd => (
                hip::load(),
                60_300_000,
                "an AMD GPU and ROCm 6.3 or later, or an NVIDIA GPU; a container needs /dev/kfd and /dev/dri",
            ),
        };
        let unusable = |why: String| Error::unavailable(format!("{why}; GPU calls need {cure}"));
        let driver = Self { vendor, calls: calls.map_err(unusable)? };
        // SAFETY: it takes no pointer.
        unsafe { cuda!(driver, cuInit(0)) }.map_err(|error| unusable(error.to_string()))?;
        if driver.version() < oldest {
            return Err(unusable(format!("the driver is too old: it is for {}", driver.describe())));
        }
        Ok(driver)
    }

    /// Takes CUDA's name for the call.
    #[cold]
    pub(crate) fn error(&self, call: &str, code: c_int) -> Error {
        let mut text = std::ptr::null();
        // SAFETY: the driver leaves the pointer null, or points it at a static string.
        let text = unsafe {
            (self.cuGetErrorString)(code, &raw mut text);
            if text.is_null() { "an unknown error".into() } else { CStr::from_ptr(text).to_string_lossy() }
        };
        let (call, api) =
            if self.vendor == Vendor::Amd { (hip::name_of(call), "HIP") } else { (call, "CUDA") };
        Error::of_cuda(code, format!("{call} failed: {text} ({api} error {code})"))
    }

    /// Reads the code of a query.
    pub(crate) fn is_ready(&self, call: &str, code: c_int) -> Result<bool> {
        match code {
            0 | NOT_READY => Ok(code == 0),
            _ => Err(self.error(call, code)),
        }
    }

    /// CUDA's is 1000 * major + 10 * minor, and HIP's 10,000,000 * major + 100,000 * minor and more.
    pub fn version(&self) -> c_int {
        let mut version = 0;
        // SAFETY: it writes one integer.
        unsafe { (self.cuDriverGetVersion)(&raw mut version) };
        version
    }

    /// Such as "CUDA 13.0".
    pub fn describe(&self) -> String {
        let (api, version) = match self.vendor {
            Vendor::Nvidia => ("CUDA", self.version() / 10),
            Vendor::Amd => ("HIP", self.version() / 100_000),
        };
        format!("{api} {}.{}", version / 100, version % 100)
    }
}
