//! Speaking and leaving, in ways that cannot panic or hang.

use std::fmt::Display;
use std::io::{Write, stderr};

/// Prints a line on standard error in one write, so that ranks' lines do not mix.
pub(crate) fn say(message: impl Display) {
    // With standard error closed there is nobody left to tell.
    let _ = stderr().write_all(format!("tutti: {message}\n").as_bytes());
}

/// Ends the process without exit handlers: CUDA's and NCCL's can wait for kernels and peers.
pub(crate) fn exit_now(status: u8) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status.into()) }
}
