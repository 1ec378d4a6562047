//! Tutti's reductions and copies on the CPU.
//!
//! One generic body works on a cache line at a time, and is compiled once for each instruction set.
//! Every instruction set gives the same bits.
//!
//! It is internal to Tutti, and its API may change in any release.

#[cfg(target_arch = "x86_64")]
mod assembly;
mod convert;
mod copy;
mod custom;
mod float_mode;
mod format;
mod kernel;
mod line;
mod operator;
mod partial;
mod portable;
mod recode;
mod reduce;
mod store;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::fmt;

use tutti_plan::{DType, Op};

pub use crate::convert::Conversion;
use crate::convert::Task;
pub use crate::custom::Custom;
use crate::float_mode::DefaultFloatMode;
use crate::kernel::Kernels;
use crate::line::Line;
pub use crate::partial::Tree;
use crate::recode::Recoding;
pub use crate::store::Store;

/// An instruction set that this CPU supports.
#[derive(Clone, Copy)]
pub struct Simd(&'static Level);

struct Level {
    name: &'static str,
    is_supported: fn() -> bool,
    kernels: Kernels,
    convert: unsafe fn(&Task<'_>, DType, Op),
    recode: unsafe fn(&Recoding),
    stream_copy: unsafe fn(*const u8, *mut u8, usize),
}

impl Level {
    const fn of<L: Line>() -> Self {
        Self {
            name: L::NAME,
            is_supported: L::is_supported,
            kernels: Kernels::of::<L>(),
            convert: L::convert,
            recode: L::recode,
            stream_copy: L::stream_copy,
        }
    }
}

/// From slowest to fastest.
static LEVELS: &[Level] = &[
    Level::of::<portable::Portable>(),
    #[cfg(target_arch = "x86_64")]
    Level::of::<x86::Avx2>(),
    #[cfg(target_arch = "x86_64")]
    Level::of::<x86::Avx512>(),
];

impl Simd {
    /// The fastest instruction set that this CPU supports.
    pub fn best() -> Self {
        Self::available().last().unwrap_or(Self(&LEVELS[0]))
    }

    /// Those of `portable`, `avx2` and `avx512` that this CPU supports, slowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        LEVELS.iter().filter(|level| (level.is_supported)()).map(Self)
    }

    /// The instruction set of that name, unless it is unknown or this CPU lacks it.
    pub fn named(name: &str) -> Option<Self> {
        Self::available().find(|simd| simd.0.name == name)
    }

    /// Combines `bytes` from each source in the fixed tree, and writes the result to every destination.
    ///
    /// The caller's floating-point mode has no effect on the result, and is left as it was.
    ///
    /// # Safety
    /// - There are 1 to 128 sources, readable for `bytes`, and every destination is writable for `bytes`.
    /// - The pointers and `bytes` are multiples of the element size.
    /// - A destination may be equal to a source, but overlaps nothing otherwise.
    /// - Nobody else writes to the sources or touches the destinations during the call.
    #[inline]
    pub unsafe fn reduce(
        self,
        dtype: DType,
        op: Op,
        sources: &[*const u8],
        destinations: &[*mut u8],
        bytes: usize,
        store: Store,
    ) {
        let kernel = self.0.kernels.get(dtype, op);
        #[cfg(target_arch = "x86_64")]
        if cfg!(unoptimised)
            && self.0.name != portable::Portable::NAME
            && let Some(sum) = assembly::Sum::of(dtype, op)
        {
            // SAFETY: every other level has AVX2 and F16C, and the caller vouches for the buffers.
            return unsafe {
                kernel.run_with(sources, destinations, bytes, store, |lines| {
                    sum.lines(sources, destinations, lines)
                })
            };
        }
        // SAFETY: a `Simd` exists only for a supported level, and the caller vouches for the buffers.
        unsafe { kernel.run(sources, destinations, bytes, store) }
    }

    /// Like [`Self::reduce`], with a conversion. Unless it widens `f16` or `bf16`, it sums, whatever `op` is.
    ///
    /// # Safety
    /// As for that. If it widens, each destination is writable for twice `bytes`, and is no source.
    pub unsafe fn convert(
        self,
        (dtype, op): (DType, Op),
        conversion: Conversion<'_>,
        sources: &[*const u8],
        destinations: &[*mut u8],
        bytes: usize,
    ) {
        let _mode = DefaultFloatMode::enter();
        // SAFETY: as in `reduce`.
        unsafe { (self.0.convert)(&Task { conversion, sources, destinations, bytes }, dtype, op) }
    }

    /// Runs `body` in the default floating-point mode. All that is `#[inline(always)]` in it, itself too, is compiled for this instruction set.
    #[inline]
    pub fn vectorize<T>(self, body: impl FnOnce() -> T) -> T {
        let _mode = DefaultFloatMode::enter();
        // SAFETY: a `Simd` exists only for a supported level.
        unsafe {
            match self.0.name {
                #[cfg(target_arch = "x86_64")]
                x86::Avx512::NAME => x86::Avx512::vectorize(body),
                #[cfg(target_arch = "x86_64")]
                x86::Avx2::NAME => x86::Avx2::vectorize(body),
                _ => portable::Portable::vectorize(body),
            }
        }
    }

    /// Copies `bytes` from `source` to `destination`.
    ///
    /// # Safety
    /// As for [`std::ptr::copy_nonoverlapping`].
    #[inline]
    pub unsafe fn copy(self, source: *const u8, destination: *mut u8, bytes: usize, store: Store) {
        // SAFETY: a `Simd` exists only for a supported level, and the caller vouches for the buffers.
        unsafe {
            match store {
                Store::Cached => source.copy_to_nonoverlapping(destination, bytes),
                Store::Streaming | Store::StreamingAll => (self.0.stream_copy)(source, destination, bytes),
            }
        }
    }
}

impl fmt::Display for Simd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0.name)
    }
}

impl fmt::Debug for Simd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Starts loading the cache line at any address, where the CPU has a way to.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    let _ = address;
}
