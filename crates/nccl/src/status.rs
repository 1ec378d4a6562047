//! NCCL's codes for the outcomes of calls.

use std::ffi::{CStr, c_int};

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use tutti::ErrorKind;
use tutti_ffi::{Failure, Outcome, catch, keep_error};

/// `ncclResult_t`. A timeout is a remote error, since most clients are older than its own code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum Code {
    Success,
    UnhandledCudaError,
    SystemError,
    InternalError,
    InvalidArgument,
    InvalidUsage,
    RemoteError,
    InProgress,
}

pub(crate) fn describe(code: c_int) -> &'static CStr {
    const TEXTS: [&CStr; 9] = [
        c"no error",
        c"unhandled cuda error (ncclGetLastError has the details)",
        c"unhandled system error (ncclGetLastError has the details)",
        c"internal error (ncclGetLastError has the details)",
        c"invalid argument (ncclGetLastError has the details)",
        c"invalid usage (ncclGetLastError has the details)",
        c"another rank has failed, left or died (ncclGetLastError names it)",
        c"NCCL operation in progress",
        c"timeout",
    ];
    TEXTS.get(code as usize).unwrap_or(&c"unknown result code")
}

/// Keeps a failure's message for `ncclGetLastError`, and gives its code.
pub(crate) fn publish(failure: Failure, function: &str) -> Code {
    let code = match &failure {
        Failure::InProgress => return Code::InProgress,
        Failure::Bug(_) => Code::InternalError,
        Failure::Error(error) => match error.kind() {
            ErrorKind::InvalidArgument => Code::InvalidArgument,
            ErrorKind::InvalidUsage | ErrorKind::Mismatch => Code::InvalidUsage,
            ErrorKind::Unavailable | ErrorKind::Cuda => Code::UnhandledCudaError,
            ErrorKind::OutOfMemory if error.raw_cuda_error().is_some() => Code::UnhandledCudaError,
            ErrorKind::System | ErrorKind::OutOfMemory => Code::SystemError,
            _ => Code::RemoteError,
        },
    };
    keep_error(
        format!("Tutti, in {function}: {failure}"),
        |message| tracing::warn!(target: "tutti", "{message}"),
    );
    code
}

/// Prints a failure that no call returns. PyTorch's watchdog ends the process without asking for its message.
pub(crate) fn warn_once(has_warned: &AtomicBool, error: &tutti::Error) {
    if !has_warned.swap(true, Relaxed) {
        tutti_base::log::log!(WARN, "a communicator has failed: {error}");
    }
}

#[inline]
pub(crate) fn report(function: &str, body: impl FnOnce() -> Outcome) -> Code {
    catch(body).map_or_else(|failure| publish(failure, function), |()| Code::Success)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_internal_error() {
        assert_eq!(report("ncclTest", || panic!("at {}", 7)), Code::InternalError);
        // SAFETY: the text is static.
        assert_eq!(unsafe { CStr::from_ptr(tutti_ffi::last_error()) }, c"Tutti, in ncclTest: a bug: at 7");
    }
}
