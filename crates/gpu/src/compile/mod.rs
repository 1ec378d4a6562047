//! From `.cuh` sources to loaded kernels: NVRTC or hipRTC compiles each once, and a disk cache keeps it.

mod ahead;
mod build;
mod cache;
mod header;
mod shipped;
mod sources;

use std::ffi::{CStr, CString, c_void};
use std::panic::resume_unwind;

use tutti_base::env::variable;
use tutti_base::sync::lock;
use tutti_base::{Error, Result};
use tutti_hal::{Arch, Device, Function, Vendor, driver, hip, nvrtc};

use build::Build;

pub use ahead::{compile_kernels, compile_with_lines, ship_kernels};
pub use header::device_header;

pub(super) const THREADS: u32 = 256;
const WIDE_THREADS: u32 = 512;
/// The most that one launch makes.
pub(super) const ALIAS_CHECKS: usize = 16;
/// The most calls in a shared launch.
pub(super) const BATCH_CALLS: usize = 32;
/// The most work items that one block serves.
pub(super) const ITEMS_PER_BLOCK: usize = 128;
/// The transfers and the communicators that each kernel for transfers has room for. A launch costs more the larger its
/// argument is.
pub(super) const P2P_CAPACITIES: [(usize, usize); 3] = [(16, 1), (128, 4), (352, 32)];
pub(super) const WIDE_P2P_SIZE: usize = 1;

/// The entry points in `device/kernels`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kernel {
    /// One rank's call in the inline protocol.
    Inline,
    /// The same with more threads, for long chunks.
    WideInline,
    /// One rank's call in the other protocols, or with a user's operator in any.
    Rank,
    /// The same in blocks that each take a multiprocessor, and move all that it can.
    Wide,
    Colocated,
    Fused,
    Batch,
    ArrivalBarrier,
    /// With an index into [`P2P_CAPACITIES`].
    P2p(usize),
    /// The same in wide blocks, with the capacity [`WIDE_P2P_SIZE`].
    WideP2p,
    Proxy,
    Probe,
    OrderingProbe,
    Rma,
    MulticastProbe,
    AliasCheck,
    /// That of a [`Variant::Program`].
    User,
    /// Ours, around the code of a [`Variant::Program`].
    Custom,
}

/// The reductions that a kernel makes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Variant<'a> {
    Plain,
    /// Premultiplied sums, and reductions into `f32`.
    Converting,
    /// Plain ones, in a switch where it can make them.
    Multicast,
    /// A user's operator.
    Custom {
        text: &'a str,
        size: usize,
        alignment: usize,
    },
    /// None of ours: a user's whole program, and the kernel that is wanted of it.
    Program {
        text: &'a str,
        entry: &'a CStr,
    },
}

impl<'a> Variant<'a> {
    pub(super) fn custom_kernel(text: &'a str) -> Self {
        Self::Program { text, entry: c"tutti_kernel" }
    }
}

/// The rank counts that kernels are built for. A communicator takes the smallest that holds it.
pub(super) const CAPACITIES: [usize; 4] = [2, 4, 8, tutti_plan::MAX_RANKS];

pub(super) fn capacity_for(ranks: usize) -> usize {
    CAPACITIES.into_iter().find(|capacity| ranks <= *capacity).unwrap_or(tutti_plan::MAX_RANKS)
}

/// The communicators that a kernel is to serve.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Fit {
    /// The most ranks.
    pub(crate) ranks: usize,
    /// Whether those of processes that are time-sliced are among them.
    pub(crate) time_slicing: bool,
    /// Whether the wide kernels are loaded, for ranks with a GPU each.
    pub(crate) wide: bool,
}

impl Fit {
    /// For a kernel that does not depend on its communicator.
    pub(crate) const ANY: Self = Self::general(0);

    /// Any communicator of so many ranks.
    pub(crate) const fn general(ranks: usize) -> Self {
        Self { ranks, time_slicing: true, wide: false }
    }
}

fn compiler(vendor: Vendor, cuda: u32) -> Result<&'static nvrtc::Nvrtc> {
    if vendor == Vendor::Amd { hip::compiler() } else { nvrtc::find(cuda) }
}

/// HIP takes the output of any hipRTC, and its version is above all of these.
fn newest_cuda() -> Result<u32> {
    Ok((driver()?.version() as u32 / 1000).min(nvrtc::NEWEST))
}

fn present_compiler() -> Result<&'static nvrtc::Nvrtc> {
    compiler(driver().map_or(Vendor::Nvidia, |driver| driver.vendor), newest_cuda().unwrap_or(nvrtc::NEWEST))
}

fn image(build: &Build<'_>) -> Result<Vec<u8>> {
    build.shipped().map_or_else(|| cache::get_or_make(&build.key(), || build.compile(&[])), Ok)
}

/// The images of some builds, which are compiled side by side.
fn images(builds: &[Build<'_>]) -> Result<Vec<Vec<u8>>> {
    std::thread::scope(|scope| {
        let start = |build| (build, std::thread::Builder::new().spawn_scoped(scope, move || image(build)));
        let threads: Vec<_> = builds.iter().map(start).collect();
        let finish = |(build, thread): (_, std::io::Result<std::thread::ScopedJoinHandle<'_, _>>)| {
            thread.map_or_else(
                |_| image(build),
                |thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)),
            )
        };
        threads.into_iter().map(finish).collect()
    })
}

/// Loads kernels on a device, unless they are loaded.
pub(super) fn load(device: &Device, kernels: &[(Kernel, Variant<'_>)], fit: Fit) -> Result<Vec<Function>> {
    device.check_is_supported()?;
    let older =
        variable::<u32>("TUTTI_GPU_ARCH")?.filter(|_| device.vendor() == Vendor::Nvidia).map(Arch::Sm);
    let cuda = newest_cuda()?;
    let build = |&(kernel, variant)| {
        Build::new(kernel, fit, variant, older.unwrap_or(device.arch), older.is_some(), cuda)
    };
    let context = device.incarnation()?;
    let key = |build: &Build<'_>| {
        (context, format!("{:?} {:?} {}", build.options(), build.entry(), build.users_text()))
    };
    let find = |loaded: &[(_, Function)], key| {
        loaded.iter().find(|(other, _)| *other == key).map(|(_, function)| *function)
    };

    let (builds, mut loaded): (Vec<_>, _) = (kernels.iter().map(build).collect(), lock(&device.kernels));
    let missing: Vec<_> =
        builds.iter().copied().filter(|build| find(&loaded, key(build)).is_none()).collect();
    for (build, image) in missing.iter().zip(images(&missing)?) {
        // SAFETY: the image is NVRTC's output, and the cache has checked that it is whole.
        loaded.push((key(build), unsafe {
            device.load(&image, build.entry(), build.threads(), build.arch.is_from_sm_90())
        }?));
    }
    Ok(builds.iter().filter_map(|build| find(&loaded, key(build))).collect())
}

/// Compiles CUDA source, which may `#include "tutti.cuh"`, and loads it in a GPU's primary context for good. It returns
/// the `CUfunction` of the `extern "C"` kernel with that name.
///
/// The result is cached, on disk too. Loading can wait for running kernels, so none may be waiting for this thread.
pub fn load_kernel(device: usize, source: &str, name: &str) -> Result<*mut c_void> {
    let entry = if source.contains('\0') { None } else { CString::new(name).ok() };
    let entry = entry.ok_or_else(|| Error::argument("a kernel's source and name may have no zero byte"))?;
    let program = (Kernel::User, Variant::Program { text: source, entry: &entry });
    let loaded = load(Device::get(device)?, &[program], Fit::ANY)
        .map_err(|error| error.about(format_args!("the kernel `{name}`")))?;
    Ok(loaded[0].raw())
}

/// Compiles what [`load_kernel`] takes into the cache, and returns its size. It needs no GPU.
pub fn compile_program(arch: u32, source: &str) -> Result<usize> {
    let program = Variant::Program { text: source, entry: c"" };
    Ok(image(&Build::new(Kernel::User, Fit::ANY, program, Arch::Sm(arch), false, nvrtc::NEWEST))?.len())
}

/// The same for the source of a custom kernel among so many ranks. It fails if a register is spilled.
pub fn compile_custom(arch: Arch, ranks: usize, source: &str) -> Result<usize> {
    let build = Build::new(
        Kernel::Custom,
        Fit::general(ranks),
        Variant::custom_kernel(source),
        arch,
        false,
        nvrtc::NEWEST,
    );
    Ok(ahead::image_without_spills(&build)?.len())
}

/// Checks that the built-in kernels are installed, or else that NVRTC, which compiles them, is found.
pub fn check_kernels() -> Result<()> {
    let cuda = newest_cuda().unwrap_or(nvrtc::NEWEST);
    if shipped::folder().is_some() && cuda == nvrtc::NEWEST { Ok(()) } else { present_compiler().map(drop) }
}

/// The NVRTC that would compile the kernels, the folder that would keep them, and those that are installed.
pub(crate) fn describe_compiler() -> [Result<String>; 3] {
    let cuda = newest_cuda().unwrap_or(nvrtc::NEWEST);
    let version = present_compiler().map(nvrtc::Nvrtc::version);
    let is_shipped = |arch: &Arch| {
        Build::new(Kernel::ArrivalBarrier, Fit::ANY, Variant::Plain, *arch, false, cuda).shipped().is_some()
    };
    let archs: Vec<_> = (80..200)
        .step_by(10)
        .map(Arch::Sm)
        .chain([0x90a, 0x942, 0x950].map(Arch::Gfx))
        .filter(is_shipped)
        .map(|arch| arch.to_string())
        .collect();
    let shipped = match shipped::folder() {
        Some(folder) if !archs.is_empty() => {
            format!("installed for {} in {}", archs.join(", "), folder.display())
        }
        _ => "compiled when first used".to_owned(),
    };
    [version.map(|(major, minor)| format!("{major}.{minor}")), cache::describe(), Ok(shipped)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_or_a_variant_out_of_place_does_not_compile() {
        let build =
            Build::new(Kernel::ArrivalBarrier, Fit::ANY, Variant::Plain, Arch::Sm(90), false, nvrtc::NEWEST);
        for (right, wrong, named) in [
            ("u8 comm, me, peer;", "u8 comm, peer, me;", "Transfer::peer differs"),
            ("{ Working, Failed, Closed }", "{ Working, Closed, Failed }", "Condition::Closed differs"),
        ] {
            let changed = Vec::from_iter(
                build.sources().into_iter().map(|(name, text)| (name, text.replace(right, wrong))),
            );
            let sources = Vec::from_iter(changed.iter().map(|(name, text)| (*name, text.as_str())));
            let error =
                nvrtc::find(build.cuda).unwrap().compile(&sources, &build.options(), false).unwrap_err();
            assert!(error.to_string().contains(named), "{error}");
        }
    }
}
