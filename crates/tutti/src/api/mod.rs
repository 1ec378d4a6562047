//! What users call. Typed, safe calls become [`raw::Call`]s, which become checked [`Request`]s.

mod buffer;
mod collectives;
#[cfg(feature = "cudarc")]
pub(crate) mod cudarc;
mod group;
pub mod raw;
mod split;
mod symmetric;

pub use buffer::{Element, Host, Input, Output, Queue};
pub use collectives::On;
pub use group::Group;
pub use symmetric::Symmetric;

/// A call whose arguments have been checked, with the addresses of its buffers.
#[derive(Clone)]
pub(crate) struct Request {
    pub(crate) call: tutti_plan::Call,
    pub(crate) input: std::ops::Range<usize>,
    pub(crate) output: std::ops::Range<usize>,
}
