//! The plans behind Tutti's collectives, and a simulator that checks them.
//!
//! This crate is arithmetic only: no I/O, no `unsafe`, and no allocation outside the simulator. It is an
//! implementation detail of `tutti-ccl`, which re-exports the parts that are stable.
#![forbid(unsafe_code)]

mod element;
mod text;

pub use element::{DType, Op};
pub use text::{ParseError, parse_bytes};

/// The most ranks that one host may hold.
pub const MAX_RANKS: usize = 128;
