//! The hot calls of an inference engine, on GPUs and CPUs. A token's bits depend on its own inputs alone.
//!
//! - [`AllReduceNorm`] sums the ranks' rows, adds the residual, and normalises: it ends each half of a tensor-parallel layer.
//! - [`Experts`] sends tokens to the experts that they have chosen, and sums what comes back.
//!
//! ```
//! use tutti::{DType, Host, Memory};
//! use tutti_serving::AllReduceNorm;
//!
//! tutti::spawn(2, |comm| {
//!     let norm = AllReduceNorm::new(comm, 4, DType::F32, Memory::Host)?;
//!     let (mut rows, mut residual) = ([0.5f32; 8], [1.0f32; 8]);
//!     norm.on(comm, &Host).residual_in_place(&mut residual).weight(&[3.0; 4], 1e-9).run_in_place(&mut rows)?;
//!     assert_eq!((residual, rows), ([2.0; 8], [3.0; 8]));
//!     Ok(())
//! })?;
//! # Ok::<(), tutti::Error>(())
//! ```
//!
//! `docs/serving.md` has the order of every sum.

// Each call has its checks in `mod.rs`, its safe form in `typed`, and one implementation each in `host` and `gpu`. The kernels are
// in the crate's `device/`.
mod buffer;
mod experts;
mod kernel;
mod loans;
mod norm;
mod rows;
mod setup;

pub use experts::{Experts, ExpertsConfig, OnExperts, Routing};
pub use norm::{AllReduceNorm, OnNorm, Scaling};

/// The arguments of calls on raw pointers.
pub mod raw {
    pub use crate::buffer::Buffer;
    pub use crate::experts::{Combine, Dispatch, MAX_PAYLOADS, Payload, Phase};
    pub use crate::norm::{AddBias, Norm};
}

/// The widest row.
pub const MAX_WIDTH: usize = 32_768;

/// How many elements share a scale in [`Scaling::Group`], and in a dispatch.
pub const GROUP: usize = 128;
