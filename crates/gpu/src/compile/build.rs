//! One compilation: its options, its sources, and its name in the cache.

use std::ffi::CStr;
use std::sync::LazyLock;

use sha2::{Digest, Sha256};
use tutti_base::Result;
use tutti_base::log::log;
use tutti_base::secret::hex;
use tutti_hal::{Arch, Vendor};

use super::sources::{
    ALIAS_CHECK_KERNEL, COMM, COMM_KERNELS, CUSTOM_KERNEL, HEAP_KERNELS, LIBRARY, MULTICAST_PROBE_KERNEL,
    ORDERING_PROBE_KERNEL, OTHER_ARCHS, PROBE_KERNEL, PROXY_KERNEL, Source,
};
use super::{
    ALIAS_CHECKS, BATCH_CALLS, Fit, ITEMS_PER_BLOCK, Kernel, P2P_CAPACITIES, THREADS, Variant, WIDE_P2P_SIZE,
    WIDE_THREADS, cache, capacity_for, compiler, device_header, shipped,
};
use crate::abi::{self, COMMANDS};

/// One compilation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Build<'a> {
    pub(super) kernel: Kernel,
    pub(super) variant: Variant<'a>,
    pub(super) capacity: usize,
    pub(super) time_slicing: bool,
    pub(super) arch: Arch,
    /// Whether to stop at PTX, which the driver can finish for a later GPU.
    pub(super) portable: bool,
    /// The newest major version of NVRTC whose output the driver takes.
    pub(super) cuda: u32,
}

impl<'a> Build<'a> {
    pub(super) fn new(
        kernel: Kernel,
        fit: Fit,
        variant: Variant<'a>,
        arch: Arch,
        portable: bool,
        cuda: u32,
    ) -> Self {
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

    pub(super) fn name(self) -> &'static str {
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

    pub(super) fn threads(self) -> u32 {
        match self.kernel {
            Kernel::Wide | Kernel::WideP2p | Kernel::Custom => WIDE_THREADS,
            // That many carry data, beside the control warp.
            Kernel::WideInline => WIDE_THREADS + self.arch.warp_threads(),
            _ => THREADS,
        }
    }

    pub(super) fn options(self) -> Vec<String> {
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
    pub(super) fn users_text(self) -> &'a str {
        if let Variant::Custom { text, .. } | Variant::Program { text, .. } = self.variant {
            text
        } else {
            ""
        }
    }

    pub(super) fn entry(self) -> &'a CStr {
        if let Variant::Program { entry, .. } = self.variant { entry } else { c"tutti_kernel" }
    }

    /// The first includes the rest.
    pub(super) fn sources(self) -> Vec<Source<'a>> {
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
    pub(super) fn key(self) -> String {
        let mut hash = Sha256::new_with_prefix(format!("{} {:?}", self.cuda, self.options()));
        self.sources().iter().for_each(|(_, text)| hash.update(text));
        let digest = hex(&hash.finalize()[..12]);
        format!("{}-{}-{}-{digest}", self.name(), self.capacity, self.arch).to_lowercase()
    }

    /// Its image as it was installed. One for an earlier GPU of the same generation runs too.
    pub(super) fn shipped(self) -> Option<Vec<u8>> {
        if !matches!(self.variant, Variant::Plain | Variant::Converting | Variant::Multicast) {
            return None;
        }
        let folder = shipped::folder()?;
        let read = |arch| cache::read(&cache::file_of(folder, &Self { arch, ..self }.key()));
        let Arch::Sm(number) = self.arch else { return read(self.arch) };
        read(self.arch).or_else(|| read(Arch::Sm(number / 10 * 10)))
    }

    pub(super) fn compile(self, more_options: &[String]) -> Result<Vec<u8>> {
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
