//! From `.cuh` sources to loaded kernels: NVRTC compiles each once, and a disk cache keeps it.

mod cache;
mod nvrtc;

use std::ffi::CStr;
use std::panic::resume_unwind;
use std::sync::Mutex;

use sha2::{Digest, Sha256};

use super::arguments::{Comm, FusedRank, Launch};
use super::cuda::{Device, Function, driver};
use crate::Result;
use crate::config::variable;
use crate::error::lock;
use crate::job::GpuDesk;

pub(super) const THREADS: u32 = 256;

macro_rules! sources {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../kernels/", $name)))),*] };
}

/// Names and texts. The first includes the rest.
const SOURCES: &[(&str, &str)] = sources!(
    "kernels.cuh",
    "arguments.cuh",
    "failure.cuh",
    "formats.cuh",
    "inline.cuh",
    "lane.cuh",
    "move.cuh",
    "plan.cuh",
    "ptx.cuh",
    "reduce.cuh",
    "rounds.cuh",
    "steps.cuh",
    "wait.cuh",
    "work.cuh"
);

/// The entry points of `kernels.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kernel {
    Rank,
    Crew,
    Fused,
}

/// The rank counts that kernels are built for. A communicator takes the smallest that holds it.
const CAPACITIES: [usize; 4] = [2, 4, 8, tutti_plan::MAX_RANKS];

pub(super) fn capacity_for(ranks: usize) -> usize {
    CAPACITIES.into_iter().find(|capacity| ranks <= *capacity).unwrap_or(tutti_plan::MAX_RANKS)
}

/// One compilation.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Build {
    kernel: Kernel,
    capacity: usize,
    arch: u32,
    /// Whether to stop at PTX, which the driver can finish for a later GPU.
    portable: bool,
    /// The newest major version of NVRTC whose output the driver takes.
    cuda: u32,
}

impl Build {
    fn new(device: &Device, kernel: Kernel, ranks: usize) -> Result<Self> {
        let older = variable::<u32>("TUTTI_GPU_ARCH")?;
        let (arch, portable) = (older.unwrap_or(device.arch), older.is_some());
        Ok(Self { kernel, capacity: capacity_for(ranks), arch, portable, cuda: newest_cuda()? })
    }

    fn options(self) -> Vec<String> {
        let macros = [
            ("MAX_RANKS", self.capacity),
            ("THREADS", THREADS as usize),
            ("BLOCKS_PER_SM", 4),
            ("COMM_BYTES", size_of::<Comm>()),
            ("LAUNCH_BYTES", size_of::<Launch>()),
            ("FUSED_RANK_BYTES", size_of::<FusedRank>()),
            ("GPU_DESK_BYTES", size_of::<GpuDesk>()),
        ];
        // A fused multiply-add would round differently from the CPU.
        let fixed = ["-std=c++17", "-default-device", "--fmad=false"].map(str::to_owned);
        let entry = format!("-DKERNEL_{:?}", self.kernel).to_uppercase();
        let arch = format!("-arch={}_{}", if self.portable { "compute" } else { "sm" }, self.arch);
        macros
            .iter()
            .map(|(name, value)| format!("-D{name}={value}"))
            .chain(fixed)
            .chain([entry, arch])
            .collect()
    }

    /// NVRTC's own version is left out, so that a warm cache needs no NVRTC.
    fn key(self) -> String {
        let mut hash = Sha256::new_with_prefix(format!("{} {:?}", self.cuda, self.options()));
        SOURCES.iter().for_each(|(_, text)| hash.update(text));
        let digest: String = hash.finalize()[..12].iter().map(|byte| format!("{byte:02x}")).collect();
        format!("{:?}-{}-sm{}-{digest}", self.kernel, self.capacity, self.arch).to_lowercase()
    }

    fn compile(self) -> Result<Vec<u8>> {
        let nvrtc = nvrtc::find(self.cuda)?;
        // A GPU newer than this NVRTC gets PTX.
        let build = if self.arch > 90 && !nvrtc.knows(self.arch) {
            Self { arch: 90, portable: true, ..self }
        } else {
            self
        };
        nvrtc.compile(SOURCES, &build.options(), build.portable)
    }
}

fn newest_cuda() -> Result<u32> {
    Ok((driver()?.version() as u32 / 1000).min(nvrtc::NEWEST))
}

/// The kernel for communicators of `ranks` ranks, loaded on a device.
pub(super) fn load(device: &Device, kernel: Kernel, ranks: usize) -> Result<Function> {
    static LOADED: Mutex<Vec<(usize, Build, Function)>> = Mutex::new(Vec::new());
    let build = Build::new(device, kernel, ranks)?;
    let mut loaded = lock(&LOADED);
    if let Some((.., function)) =
        loaded.iter().find(|(gpu, other, _)| (*gpu, *other) == (device.ordinal, build))
    {
        return Ok(*function);
    }
    let image = cache::get_or_make(&build.key(), || build.compile())?;
    let name: &CStr = match kernel {
        Kernel::Rank => c"tutti_rank",
        Kernel::Crew => c"tutti_crew",
        Kernel::Fused => c"tutti_fused",
    };
    // SAFETY: the image is NVRTC's output, and the cache has checked that it is whole.
    let function = unsafe { device.load(&image, name, THREADS, build.arch >= 90) }?;
    loaded.push((device.ordinal, build, function));
    Ok(function)
}

/// Checks that NVRTC, which compiles the GPU kernels, is found. Kernels that are already in the cache need none.
pub fn check_kernels() -> Result<()> {
    nvrtc::find(newest_cuda().unwrap_or(nvrtc::NEWEST)).map(drop)
}

/// Compiles every kernel for one architecture into the cache, and returns the size of each. It needs no GPU.
pub fn compile_all_kernels(arch: u32) -> Result<Vec<usize>> {
    let family = |capacity| {
        [Kernel::Rank, Kernel::Crew, Kernel::Fused].map(|kernel| {
            let build = Build { kernel, capacity, arch, portable: false, cuda: nvrtc::NEWEST };
            Ok(cache::get_or_make(&build.key(), || build.compile())?.len())
        })
    };
    std::thread::scope(|scope| {
        let threads = CAPACITIES.map(|capacity| scope.spawn(move || family(capacity)));
        threads
            .into_iter()
            .flat_map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
            .collect()
    })
}
