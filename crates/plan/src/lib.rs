//! The plans behind Tutti's collectives, and a simulator that checks them.
//!
//! A [`Call`] says what the user asked for. A [`Plan`] says which bytes one rank gives, combines and takes.
//! The [`Tuning`] table picks a protocol and cuts the plan into chunks, which makes a [`Schedule`]. A schedule
//! runs on any [`Machine`]: the CPU executor and the [`simulator`] are machines, and the GPU kernel follows the
//! same steps.
//!
//! This crate is arithmetic only: no I/O, no `unsafe`, and no allocation on the path of a successful call. It is
//! an implementation detail of `tutti-ccl`, which re-exports the parts that are stable.
#![forbid(unsafe_code)]

mod call;
mod element;
mod plan;
mod schedule;
pub mod simulator;
mod text;
mod tuning;

pub use call::{Call, Collective, Shape, Signature, describe_mismatch};
pub use element::{DType, Op};
pub use plan::{Plan, Ranks, Shots, Span, Spans};
pub use schedule::{Machine, Offers, Place, Schedule};
pub use text::{ParseError, name_ranks, parse_bytes};
pub use tuning::{Overrides, Placement, Protocol, Tuning};

/// The most ranks that one host may hold.
pub const MAX_RANKS: usize = 128;
