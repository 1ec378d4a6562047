//! From `.cuh` sources to loaded kernels: NVRTC or hipRTC compiles each once, and a disk cache keeps it.

mod ahead;
mod cache;
mod header;
mod shipped;
mod sources;

use std::ffi::{CStr, CString, c_void};
use std::panic::resume_unwind;
use std::sync::LazyLock;

pub use ahead::{compile_kernels, compile_with_lines, ship_kernels};
pub use header::device_header;
use sha2::{Digest, Sha256};
use sources::{
    ALIAS_CHECK_KERNEL, COMM, COMM_KERNELS, CUSTOM_KERNEL, HEAP_KERNELS, LIBRARY, MULTICAST_PROBE_KERNEL,
    ORDERING_PROBE_KERNEL, OTHER_ARCHS, PROBE_KERNEL, PROXY_KERNEL, Source,
};
use tutti_base::env::variable;
use tutti_base::log::log;
use tutti_base::sync::lock;
use tutti_base::{Error, Result};
use tutti_hal::{Arch, Device, Function, Vendor, driver, hip, nvrtc};

use crate::abi::{self, COMMANDS};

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

/// One compilation.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Build<'a> {
    kernel: Kernel,
    variant: Variant<'a>,
    capacity: usize,
    time_slicing: bool,
    arch: Arch,
    /// Whether to stop at PTX, which the driver can finish for a later GPU.
    portable: bool,
    /// The newest major version of NVRTC whose output the driver takes.
    cuda: u32,
}

impl<'a> Build<'a> {
    fn new(kernel: Kernel, fit: Fit, variant: Variant<'a>, arch: Arch, portable: bool, cuda: u32) -> Self {
        let is_for_any = !matches!(
            kernel,
            Kernel::Inline
                | Kernel::WideInline
                | Kernel::Rank
                | Kernel::Wide
                | Kernel::Colocated
                | Kernel::Fused
                | Kernel::Batch
                | Kernel::User
                | Kernel::Custom
        );
        let capacity = capacity_for(if is_for_any { tutti_plan::MAX_RANKS } else { fit.ranks });
        let time_slicing = match kernel {
            Kernel::Inline | Kernel::Rank | Kernel::P2p(_) => fit.time_slicing,
            kernel => kernel == Kernel::Colocated,
        };
        // No processes take turns on AMD's GPUs.
        let time_slicing = time_slicing && arch.vendor() == Vendor::Nvidia;
        Self { kernel, variant, capacity, time_slicing, arch, portable, cuda }
    }

    fn name(self) -> &'static str {
        match self.kernel {
            Kernel::Inline => "inline",
            Kernel::WideInline => "wide_inline",
            Kernel::Rank => "rank",
            Kernel::Wide => "wide",
            Kernel::Colocated => "colocated",
            Kernel::Fused => "fused",
            Kernel::Batch => "batch",
            Kernel::ArrivalBarrier => "arrival_barrier",
            Kernel::P2p(_) | Kernel::WideP2p => "p2p",
            Kernel::Proxy => "proxy",
            Kernel::Probe => "probe",
            Kernel::OrderingProbe => "ordering_probe",
            Kernel::Rma => "rma",
            Kernel::MulticastProbe => "multicast_probe",
            Kernel::AliasCheck => "alias_check",
            Kernel::User => "user",
            Kernel::Custom => "custom",
        }
    }

    fn threads(self) -> u32 {
        match self.kernel {
            Kernel::Wide | Kernel::WideP2p | Kernel::Custom => WIDE_THREADS,
            // That many carry data, beside the control warp.
            Kernel::WideInline => WIDE_THREADS + self.arch.warp_threads(),
            _ => THREADS,
        }
    }

    fn options(self) -> Vec<String> {
        let (common, own): (_, &[_]) = match self.arch {
            // A fused multiply-add would round differently from the CPU.
            Arch::Sm(number) => (
                [
                    format!("-arch={}_{number}", if self.portable { "compute" } else { "sm" }),
                    "-default-device".to_owned(),
                ],
                &["--fmad=false"],
            ),
            arch => (
                [format!("--offload-arch={arch}"), "-O3".to_owned()],
                &[
                    "-ffp-contract=off",
                    "-fno-strict-aliasing",
                    "-w",
                    "-Wno-c++11-narrowing",
                    // Arguments are read where they lie, however often they are used.
                    "-mllvm",
                    "-instcombine-max-copied-from-constant-users=100000",
                    // A call would put what it is given by reference on a stack in memory.
                    "-mllvm",
                    "-amdgpu-early-inline-all=true",
                    "-mllvm",
                    "-amdgpu-function-calls=false",
                ],
            ),
        };
        let common = common.into_iter().chain(["-std=c++17".to_owned()]);
        if self.kernel == Kernel::User {
            return common.collect();
        }
        let (transfers, comms) = P2P_CAPACITIES[match self.kernel {
            Kernel::P2p(index) => index,
            Kernel::WideP2p => WIDE_P2P_SIZE,
            _ => 0,
        }];
        let macros = [
            ("MAX_RANKS", self.capacity),
            ("THREADS", self.threads() as usize),
            ("WIDE", usize::from(matches!(self.kernel, Kernel::Wide | Kernel::WideP2p))),
            ("TIME_SLICED", self.time_slicing.into()),
            ("ALIAS_CHECKS", ALIAS_CHECKS),
            ("MULTICAST", usize::from(self.variant == Variant::Multicast)),
            ("COMMANDS", COMMANDS),
            ("BATCH_CALLS", BATCH_CALLS),
            ("ITEMS_PER_BLOCK", ITEMS_PER_BLOCK),
            ("MOST_TRANSFERS", transfers),
            ("MOST_COMMS", comms),
        ];
        let variant = match self.variant {
            Variant::Custom { size, alignment, .. } => {
                vec![("CONVERTS", 0), ("ELEMENT_BYTES", size), ("ELEMENT_ALIGNMENT", alignment)]
            }
            variant => vec![("CONVERTS", usize::from(variant == Variant::Converting))],
        };
        let own = own
            .iter()
            .map(|option| (*option).to_owned())
            .chain([format!("-DKERNEL_{}", self.name()).to_uppercase()]);
        macros
            .iter()
            .chain(&variant)
            .map(|(name, value)| format!("-D{name}={value}"))
            .chain(own)
            .chain(common)
            .collect()
    }

    /// The part of its source that is a user's.
    fn users_text(self) -> &'a str {
        if let Variant::Custom { text, .. } | Variant::Program { text, .. } = self.variant {
            text
        } else {
            ""
        }
    }

    fn entry(self) -> &'a CStr {
        if let Variant::Program { entry, .. } = self.variant { entry } else { c"tutti_kernel" }
    }

    /// The first includes the rest.
    fn sources(self) -> Vec<Source<'a>> {
        static ASSERTIONS: LazyLock<[String; 8]> = LazyLock::new(|| {
            [
                abi::of_calls,
                abi::of_custom,
                abi::of_proxy,
                abi::of_heap,
                abi::of_argument::<abi::Probe>,
                abi::of_argument::<abi::OrderingProbe>,
                abi::of_argument::<abi::MulticastProbe>,
                abi::of_argument::<abi::AliasCheck>,
            ]
            .map(|assertions| assertions())
        });
        let [calls, custom, proxy, heap, probe, ordering_probe, multicast_probe, alias_check] =
            ASSERTIONS.each_ref().map(|text| ("abi.cuh", text.as_str()));
        let header = ("tutti.cuh", device_header());
        let mut sources = match self.kernel {
            Kernel::User => vec![("kernel.cu", self.users_text()), header],
            Kernel::Custom => {
                [CUSTOM_KERNEL, LIBRARY, COMM, &[("custom.cu", self.users_text()), custom]].concat()
            }
            Kernel::Rma => [HEAP_KERNELS, &[header, heap]].concat(),
            Kernel::MulticastProbe => [MULTICAST_PROBE_KERNEL, &[header, multicast_probe]].concat(),
            Kernel::AliasCheck => [ALIAS_CHECK_KERNEL, LIBRARY, &[alias_check]].concat(),
            Kernel::Probe => [PROBE_KERNEL, LIBRARY, &[probe]].concat(),
            Kernel::OrderingProbe => [ORDERING_PROBE_KERNEL, LIBRARY, &[ordering_probe]].concat(),
            Kernel::Proxy => [PROXY_KERNEL, LIBRARY, COMM, &[proxy]].concat(),
            _ => [COMM_KERNELS, LIBRARY, COMM, &[calls]].concat(),
        };
        sources.extend(OTHER_ARCHS);
        if let Variant::Custom { text, .. } = self.variant {
            sources.push(("operator.cu", text));
        }
        sources
    }

    /// NVRTC's own version is left out, so that a warm cache needs no NVRTC.
    fn key(self) -> String {
        let mut hash = Sha256::new_with_prefix(format!("{} {:?}", self.cuda, self.options()));
        self.sources().iter().for_each(|(_, text)| hash.update(text));
        let digest: String = hash.finalize()[..12].iter().map(|byte| format!("{byte:02x}")).collect();
        format!("{}-{}-{}-{digest}", self.name(), self.capacity, self.arch).to_lowercase()
    }

    /// Its image as it was installed. One for an earlier GPU of the same generation runs too.
    fn shipped(self) -> Option<Vec<u8>> {
        if !matches!(self.variant, Variant::Plain | Variant::Converting | Variant::Multicast) {
            return None;
        }
        let folder = shipped::folder()?;
        let read = |arch| cache::read(&cache::file_of(folder, &Self { arch, ..self }.key()));
        let Arch::Sm(number) = self.arch else { return read(self.arch) };
        read(self.arch).or_else(|| read(Arch::Sm(number / 10 * 10)))
    }

    fn compile(self, more_options: &[String]) -> Result<Vec<u8>> {
        let nvrtc = compiler(self.arch.vendor(), self.cuda)?;
        log!(INFO, "compiling the kernel {}", self.key());
        // A GPU newer than this NVRTC gets PTX.
        let build = match self.arch {
            Arch::Sm(number @ 91..) if !nvrtc.knows(number) => {
                Self { arch: Arch::Sm(90), portable: true, ..self }
            }
            _ => self,
        };
        nvrtc.compile(&self.sources(), &[&build.options(), more_options].concat(), build.portable)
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
