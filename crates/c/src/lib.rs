//! The C API, over the public one. `include/tutti.h` declares and documents its functions.
//!
//! - `communicator`, `memory` and `operator` make and free those, and `error` keeps each thread's latest error.
//! - `collectives` and `transfers` turn C's arguments into raw calls, which `submit` makes and `request` waits for. `serving` has its calls.
//!
//! All are unsafe in the same way: each pointer must be null or as the header says.

/// Defines C functions whose bodies give an `Outcome`. A body may use its arguments as the header allows.
macro_rules! c_functions {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, reason = "not every body follows a pointer")]
        unsafe extern "C" fn $name($($argument: $type),*) -> std::ffi::c_int {
            // SAFETY: the caller keeps to the header.
            crate::error::report(|| unsafe { $body })
        }
    )*};
}

mod collectives;
mod communicator;
mod error;
mod memory;
mod operator;
mod request;
mod serving;
mod submit;
mod transfers;
