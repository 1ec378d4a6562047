//! A serial reference for Tutti's results, for tests and benchmarks.
//!
//! It is written to be plainly right, and shares no arithmetic with the library. Buffers are little-endian bytes.
//! It is internal to Tutti, and its API may change in any release.
#![forbid(unsafe_code)]

mod data;
mod element;
mod minifloat;
mod reduce;
pub mod serving;

pub use data::{awkward, random};
pub use element::{decode, differences, encode};
pub use reduce::{reduce, reduce_converting};
