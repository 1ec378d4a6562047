//! What all of Tutti's layers share: errors, the log, settings, the operating system, waiting, and what the engines are asked to do.
//!
//! It is internal to Tutti, and its API may change in any release.

#![expect(missing_docs, reason = "an internal item has a comment only where its name does not say enough")]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("Tutti runs on 64-bit Linux only");

pub mod codec;
pub mod diagnostic;
pub mod env;
pub mod error;
#[cfg(test)]
mod fuzz;
pub mod log;
pub mod monitor;
pub mod op;
pub mod os;
pub mod secret;
pub mod settings;
pub mod sync;
pub mod unwind;
pub mod wait;

pub use error::{Error, ErrorKind, Result};
