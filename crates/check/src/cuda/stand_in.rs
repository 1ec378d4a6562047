//! What only the stand-in driver can tell.

use cudarc::driver::sys;

/// Whether the driver is the stand-in, which runs kernels on the CPU.
pub fn is_stand_in() -> bool {
    tutti::gpus().is_ok_and(|gpus| gpus.iter().any(|gpu| gpu.name == "stand-in"))
}

/// What one of the stand-in's GPUs has done to another in this process so far.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct LinkCounts {
    /// The bytes that its kernels have loaded from there.
    pub loaded: u64,
    /// Those that they have stored there.
    pub stored: u64,
    /// Those that it has copied there with no peer access.
    pub staged: u64,
    /// All its fences of system scope.
    pub fences: u64,
}

/// The driver must be the stand-in.
pub fn link_counts(gpu: i32, peer: i32) -> LinkCounts {
    let mut counts = LinkCounts::default();
    // SAFETY: that is the function's signature in `access.cpp`.
    unsafe {
        let read = sys::culib().get::<extern "C" fn(i32, i32, &mut LinkCounts)>("stand_in_counts");
        read.expect("the driver is the stand-in")(gpu, peer, &mut counts);
    }
    counts
}
