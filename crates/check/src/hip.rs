//! The harness's calls where the GPUs are AMD's.

use std::sync::LazyLock;

use tutti::Vendor;

/// Whether this process's GPUs are AMD's.
pub fn is_amd() -> bool {
    static IS_AMD: LazyLock<bool> = LazyLock::new(|| {
        tutti::gpus().is_ok_and(|gpus| gpus.iter().any(|gpu| gpu.arch.vendor() == Vendor::Amd))
    });
    *IS_AMD
}

/// Calls HIP, and names the call if it fails. The caller supplies the `unsafe`, and arguments of exactly the function's types.
macro_rules! hip {
    ($function:ident($($argument:expr),*)) => {{
        let name = stringify!($function);
        let library = tutti::raw::hip_library().context("HIP is not loaded")?;
        match library.get::<unsafe extern "C" fn($(hip!(@type $argument)),*) -> i32>(name)?($($argument),*) {
            0 => Ok(()),
            code => Err(anyhow::anyhow!("{name} failed with HIP error {code}")),
        }
    }};
    (@type $argument:expr) => { _ };
}
pub(crate) use hip;

/// `hipKernelNodeParams`.
#[derive(Default)]
#[repr(C, align(8))]
pub(crate) struct KernelNode {
    before: [u32; 8],
    pub(crate) grid: [u32; 3],
    after: [u32; 5],
}
