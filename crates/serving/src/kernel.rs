//! Putting a kernel's source together, and launching it.

use std::ffi::c_void;
use std::ops::Range;

use tutti::raw::{Call, CustomCall, CustomKernel};
use tutti::{Communicator, DType, Result};

/// The threads of a block, and the bytes that each moves at once.
pub(crate) const THREADS: usize = 512;
pub(crate) const VECTOR: usize = 16;

/// A kernel for rows of a type. Its `files` follow `rows.cuh` and the `constants`, and precede the `assertions` about their types.
pub(crate) fn source(dtype: DType, constants: &[(&str, usize)], files: &[&str], assertions: &str) -> String {
    let format = dtype.to_string().to_uppercase();
    let constants = constants.iter().map(|(name, value)| format!("constexpr u32 {name} = {value};\n"));
    format!(
        "namespace custom {{\nusing namespace tutti;\nusing F = {format};\nstatic_assert(THREADS == {THREADS});\n{}{}{}{assertions}}}\n",
        String::from_iter(constants),
        include_str!("../device/rows.cuh"),
        files.concat()
    )
}

/// Which of its peers' blocks a kernel's block waits for, and the collective that it then makes.
pub(crate) enum WaitsFor<'a> {
    Nobody,
    SameBlock(Call<'a>),
    AllBlocks(Call<'a>),
}

/// Where the kernels of one call go.
pub(crate) struct Launcher<'a> {
    pub(crate) comm: &'a Communicator,
    pub(crate) stream: *mut c_void,
    pub(crate) may_capture: bool,
    pub(crate) buffers: &'a [Range<usize>],
}

impl Launcher<'_> {
    /// # Safety
    /// The arguments must be the kernel's own, and name only what the call has lent.
    pub(crate) unsafe fn launch<T>(
        &self,
        kernel: CustomKernel,
        blocks: usize,
        arguments: &T,
        waits: WaitsFor<'_>,
    ) -> Result<()> {
        let (collective, is_cooperative) = match waits {
            WaitsFor::Nobody => (None, false),
            WaitsFor::SameBlock(call) => (Some(call), false),
            WaitsFor::AllBlocks(call) => (Some(call), true),
        };
        let (blocks, arguments) = (blocks.max(1) as u32, std::ptr::from_ref(arguments).cast());
        let call = CustomCall { blocks, arguments, buffers: self.buffers, collective, is_cooperative };
        // SAFETY: passed on.
        unsafe { self.comm.launch_custom_kernel(kernel, &call, self.stream, self.may_capture) }
    }
}
