//! Kernels from CUDA source, and their launches.

use std::ffi::c_void;

use tutti_hal::{Device, KernelLaunch};

use super::{Gpu, Stream};
use crate::{Error, Result, lock};

/// A kernel, loaded on one GPU for as long as the process lasts.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    function: usize,
    device: &'static Device,
}

impl Kernel {
    /// Compiles CUDA C++, and loads its `extern "C"` kernel of this name. Both steps are cached.
    ///
    /// The source has `View<T>` to take views with, and may `#include "tutti.cuh"`.
    pub fn load(gpu: usize, source: &str, name: &str) -> Result<Self> {
        let Gpu { kernels, device, .. } = Gpu::get(gpu)?;
        let key = (name.to_owned(), source.to_owned());
        if let Some(&function) = lock(kernels).get(&key) {
            return Ok(Self { function, device });
        }
        let function = tutti::raw::load_kernel(gpu, &Self::program(source), name)? as usize;
        // SAFETY: it has just been loaded.
        unsafe { tutti_hal::allow_all_shared_memory(device, function as _) }?;
        lock(kernels).insert(key, function);
        Ok(Self { function, device })
    }

    pub(crate) fn program(source: &str) -> String {
        [include_str!("view.cuh"), "#line 1\n", source].concat()
    }
}

/// How a kernel is launched, for [`Stream::launch_with`]. The fields are those of CUDA's launches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    /// The blocks, in x, y and z. With none, nothing is launched.
    pub grid: [u32; 3],
    /// The threads of each.
    pub block: [u32; 3],
    /// Each block's dynamic shared memory. It may be more than 48 KiB, if the GPU has that.
    pub shared_bytes: u32,
    /// Whether all blocks run at once, so that they may wait for each other. The launch fails if they cannot.
    pub is_cooperative: bool,
}

impl Launch {
    /// A launch in one dimension.
    pub fn new(blocks: u32, threads: u32) -> Self {
        Self::grid([blocks, 1, 1], [threads, 1, 1])
    }

    /// One in three.
    pub fn grid(grid: [u32; 3], block: [u32; 3]) -> Self {
        Self { grid, block, shared_bytes: 0, is_cooperative: false }
    }

    /// Sets [`Self::shared_bytes`].
    #[must_use]
    pub fn shared(self, shared_bytes: u32) -> Self {
        Self { shared_bytes, ..self }
    }

    /// Sets [`Self::is_cooperative`].
    #[must_use]
    pub fn cooperative(self) -> Self {
        Self { is_cooperative: true, ..self }
    }
}

/// One argument of a launch.
pub struct Argument {
    pub(crate) at: *const c_void,
    pub(crate) rust_type: &'static str,
    pub(crate) bytes: usize,
}

impl Argument {
    pub(crate) fn of<T>(value: &T) -> Self {
        Self {
            at: std::ptr::from_ref(value).cast(),
            rust_type: std::any::type_name::<T>(),
            bytes: size_of::<T>(),
        }
    }
}

/// What CUDA source calls a Rust type: the last part of its path.
pub(crate) fn source_name(rust_type: &str) -> &str {
    rust_type.split('<').next().and_then(|path| path.rsplit(':').next()).unwrap_or(rust_type)
}

/// The declarations that give these Rust types their meaning in CUDA source. Only they need the header, which is slow to compile.
pub(crate) fn half_and_heap_types<'a>(names: impl IntoIterator<Item = &'a str>) -> &'static str {
    if names.into_iter().any(|name| ["f16", "bf16", "HeapHandle", "TeamHandle"].contains(&name)) {
        "#include \"tutti.cuh\"\nusing tutti::f16, tutti::bf16;\nusing HeapHandle = tutti::Heap;\nusing TeamHandle = tutti::Team;\n#line 1\n"
    } else {
        ""
    }
}

impl Stream {
    /// # Safety
    /// As for [`Self::launch`].
    pub(crate) unsafe fn launch_listed(
        &self,
        kernel: Kernel,
        Launch { grid, block, shared_bytes, is_cooperative }: Launch,
        arguments: &[Argument],
    ) -> Result<()> {
        if kernel.device.ordinal != self.gpu {
            let (loaded, own) = (kernel.device.ordinal, self.gpu);
            return Err(Error::refusal(format!(
                "the kernel was loaded on GPU {loaded}, and the task is on GPU {own}"
            )));
        }
        if grid.contains(&0) {
            return Ok(());
        }
        let pointers = Vec::from_iter(arguments.iter().map(|argument| argument.at));
        let mut launch = KernelLaunch::new(kernel.function as _, grid, block, pointers.as_ptr());
        launch.shared_bytes = shared_bytes;
        // SAFETY: the kernel is loaded for good, the task holds the stream, and the arguments are the caller's.
        Ok(unsafe {
            tutti_hal::launch_foreign(
                kernel.device,
                &launch,
                tutti_hal::Stream::from_raw(self.raw),
                is_cooperative,
            )
        }?)
    }
}
