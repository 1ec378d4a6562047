//! Whose GPUs a process uses, and their generations.

use std::fmt;
use std::str::FromStr;

use tutti_base::{Error, Result};

/// The maker of a GPU. A process uses the GPUs of only one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Vendor {
    /// Through CUDA.
    Nvidia,
    /// Through HIP.
    Amd,
}

impl Vendor {
    /// Refuses what Tutti offers only on NVIDIA's GPUs.
    #[doc(hidden)]
    pub fn must_be_nvidia(self, what: &str) -> Result<()> {
        match self {
            Self::Nvidia => Ok(()),
            Self::Amd => Err(Error::unavailable(format!(
                "{what} is offered only on NVIDIA GPUs, and this is an AMD GPU"
            ))),
        }
    }
}

impl FromStr for Vendor {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "nvidia" => Ok(Self::Nvidia),
            "amd" => Ok(Self::Amd),
            _ => Err("use nvidia or amd"),
        }
    }
}

/// A GPU's instruction set. It prints and parses as compilers name it: `sm_90`, or `gfx942`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Arch {
    /// NVIDIA's, such as 90.
    Sm(u32),
    /// AMD's, such as 0x942.
    Gfx(u32),
}

impl Arch {
    /// Whose it is.
    pub fn vendor(self) -> Vendor {
        if let Self::Sm(_) = self { Vendor::Nvidia } else { Vendor::Amd }
    }

    /// Whether it is NVIDIA's Hopper, or a later one.
    #[doc(hidden)]
    pub fn is_from_sm_90(self) -> bool {
        matches!(self, Self::Sm(90..))
    }

    /// The threads of a warp, or of a wave.
    #[doc(hidden)]
    pub fn warp_threads(self) -> u32 {
        if let Self::Sm(_) = self { 32 } else { 64 }
    }

    /// Refuses one that Tutti's kernels are not written for. AMD's others have shorter waves, or need a flush after each store to a peer.
    #[doc(hidden)]
    pub fn check_is_supported(self) -> Result<()> {
        let needed = match self {
            Self::Sm(80..) | Self::Gfx(0x90a | 0x942 | 0x950) => return Ok(()),
            Self::Sm(_) => "sm_80 (Ampere) or later",
            Self::Gfx(_) => "gfx90a, gfx942 or gfx950 (Instinct MI200 to MI350)",
        };
        Err(Error::unavailable(format!("it is {self}; Tutti needs {needed}")))
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sm(number) => write!(f, "sm_{number}"),
            Self::Gfx(number) => write!(f, "gfx{number:x}"),
        }
    }
}

impl FromStr for Arch {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.strip_prefix("gfx") {
            Some(number) => u32::from_str_radix(number, 16).map(Self::Gfx),
            None => text.trim_start_matches("sm_").parse().map(Self::Sm),
        }
        .map_err(|_| "name one such as 90, sm_90 or gfx942")
    }
}
