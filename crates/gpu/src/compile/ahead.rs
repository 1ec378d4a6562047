//! Compiling all kernels of an architecture with no GPU: for an installation, and for the tests.

use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tutti_base::Result;
use tutti_base::error::Doing;
use tutti_hal::{Arch, Vendor, nvrtc};

use super::{Build, Fit, Kernel, P2P_CAPACITIES, Variant, cache, image};

/// Compiles the kernels for communicators of these sizes and one architecture into the cache, and returns the size
/// of each. With an operator's source and element size, they are that operator's. Unless `names` is empty, they are
/// only those named, in one form each. It needs no GPU.
pub fn compile_kernels(
    arch: Arch,
    sizes: &[usize],
    names: &[&str],
    operator: Option<(&str, usize)>,
) -> Result<Vec<usize>> {
    let mut builds = all_builds(arch, sizes, operator);
    if !names.is_empty() {
        builds.retain(|build| {
            names.contains(&build.name()) && (!build.time_slicing || build.kernel == Kernel::Colocated)
        });
    }
    Ok(compile_all(&builds, image_without_spills)?.iter().map(Vec::len).collect())
}

/// The name and the image of each named kernel for an AMD GPU, with the source line of every instruction.
pub fn compile_with_lines(arch: Arch, ranks: usize, names: &[&str]) -> Result<Vec<(String, Vec<u8>)>> {
    let mut builds = all_builds(arch, &[ranks], None);
    builds.retain(|build| names.contains(&build.name()));
    let with_lines = |build: &Build<'_>| {
        cache::get_or_make(&format!("{}-lines", build.key()), || {
            build.compile(&["-gline-tables-only".to_owned()])
        })
    };
    Ok(builds.iter().map(|build| build.key()).zip(compile_all(&builds, with_lines)?).collect())
}

/// Writes the built-in kernels into a folder, for installing as `share/tutti/kernels`.
pub fn ship_kernels(folder: &Path, arch: Arch, sizes: &[usize]) -> Result<()> {
    arch.check_is_supported().map_err(|error| error.about("the architecture"))?;
    std::fs::create_dir_all(folder).doing("make the folder for the kernels")?;
    let builds = all_builds(arch, sizes, None);
    builds.iter().zip(compile_all(&builds, image)?).try_for_each(|(build, image)| {
        std::fs::write(cache::file_of(folder, &build.key()), cache::sealed(&image)).doing("write a kernel")
    })
}

/// Returns their images, which it compiles on all cores.
fn compile_all(builds: &[Build<'_>], image: fn(&Build<'_>) -> Result<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
    let next = AtomicUsize::new(0);
    let images = Vec::from_iter(builds.iter().map(|_| OnceLock::new()));
    let compile = || {
        while let Some((build, place)) = builds.iter().zip(&images).nth(next.fetch_add(1, Relaxed)) {
            place.get_or_init(|| image(build));
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..std::thread::available_parallelism().map_or(1, usize::from) {
            let _ = std::thread::Builder::new().spawn_scoped(scope, compile);
        }
        compile();
    });
    images.into_iter().filter_map(OnceLock::into_inner).collect()
}

fn all_builds<'a>(arch: Arch, sizes: &[usize], operator: Option<(&'a str, usize)>) -> Vec<Build<'a>> {
    use Kernel::*;
    let custom = |(text, size): (_, usize)| Variant::Custom {
        text,
        size,
        alignment: 1 << size.trailing_zeros().min(2),
    };
    let mut kernels = match operator.map(custom) {
        Some(variant) => vec![(Rank, variant), (Wide, variant), (Fused, variant), (Proxy, variant)],
        None => {
            let reduction = [Rank, Wide, Colocated, Fused]
                .into_iter()
                .flat_map(|kernel| [(kernel, Variant::Plain), (kernel, Variant::Converting)]);
            reduction
                .chain(
                    [
                        Inline,
                        WideInline,
                        WideP2p,
                        Batch,
                        ArrivalBarrier,
                        AliasCheck,
                        Proxy,
                        Probe,
                        OrderingProbe,
                        Rma,
                        MulticastProbe,
                    ]
                    .into_iter()
                    .chain((0..P2P_CAPACITIES.len()).map(P2p))
                    .map(|kernel| (kernel, Variant::Plain)),
                )
                .chain((arch.is_from_sm_90()).then_some((Wide, Variant::Multicast)))
                .collect()
        }
    };
    kernels.retain(|(kernel, _)| match arch.vendor() {
        Vendor::Amd => !matches!(kernel, Wide | WideP2p | Rma | MulticastProbe),
        _ => *kernel != OrderingProbe,
    });
    let mut builds = Vec::new();
    // A user's operator has only the general kernels.
    let fits = sizes.iter().flat_map(|&ranks| {
        [true, operator.is_some()].map(|time_slicing| Fit { ranks, time_slicing, wide: true })
    });
    for fit in fits {
        for &(kernel, variant) in &kernels {
            let build = Build::new(kernel, fit, variant, arch, false, nvrtc::NEWEST);
            // A pair gains nothing by a switch.
            if !builds.contains(&build) && (variant != Variant::Multicast || build.capacity > 2) {
                builds.push(build);
            }
        }
    }
    builds
}

/// Fails if a kernel for up to 8 ranks with a GPU each spills a register. Another NVRTC may, so only the tests ask for this.
pub(super) fn image_without_spills(build: &Build<'_>) -> Result<Vec<u8>> {
    let must_not_spill = match build.kernel {
        Kernel::Wide if matches!(build.variant, Variant::Custom { .. }) => false,
        Kernel::Wide => {
            build.capacity <= 8 && (build.variant == Variant::Plain || build.arch.is_from_sm_90())
        }
        // These have half the registers, and are fitted to one architecture.
        Kernel::Inline | Kernel::WideInline | Kernel::Batch => {
            build.capacity <= 8 && build.arch == Arch::Sm(90)
        }
        Kernel::P2p(_) | Kernel::WideP2p => build.arch == Arch::Sm(90),
        Kernel::Custom => true,
        _ => false,
    };
    if !must_not_spill || build.time_slicing || build.arch.vendor() == Vendor::Amd {
        return image(build);
    }
    let strictly = ["-warn-spills", "-Werror"].map(|option| format!("--ptxas-options={option}"));
    let checked = cache::get_or_make(&format!("{}-checked", build.key()), || build.compile(&strictly));
    let checked = checked.map_err(|error| error.about(build.key()))?;
    cache::get_or_make(&build.key(), || Ok(checked))
}
