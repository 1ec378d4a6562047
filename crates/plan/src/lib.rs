//! The plans behind Tutti's collectives, and a simulator that checks them.
//!
//! A [`Call`] says what the user asked for. A [`Plan`] says which bytes one rank sends, combines and receives.
//! The [`Tuning`] table picks a protocol and cuts the plan into chunks, which makes a [`Schedule`]. A schedule
//! runs on any [`Executor`]: the CPU executor and the [`simulator`] are executors, and the GPU kernel follows the
//! same steps. What only two ranks know the size of is a transfer: see [`p2p`]. A call
//! across [`hosts`] is a schedule of messages.
//!
//! This crate is arithmetic only: no I/O, no `unsafe`, and no allocation on the path of a successful call. It is
//! an implementation detail of `tutti-ccl`, which re-exports the parts that are stable.
#![forbid(unsafe_code)]

pub mod abi;
mod call;
mod element;
mod fingerprint;
pub mod hosts;
mod label;
mod overrides;
pub mod p2p;
mod plan;
mod schedule;
mod setup;
mod signature;
pub mod simulator;
mod text;
mod tuning;

pub use call::{Call, Collective, Shape};
pub use element::{DType, MAX_ELEMENT, Op, Reducer};
pub use fingerprint::Fingerprint;
pub use label::Label;
pub use overrides::Overrides;
pub use p2p::{EagerRings, P2pPlace, P2pProtocol, P2pTuning, Slice, Step};
pub use plan::{Division, Plan, Ranks, Shots, Span, Spans};
pub use schedule::{Executor, Exposed, Place, Schedule};
pub use setup::SetupStep;
pub use signature::{Signature, describe_calls, describe_mismatch, describe_parties, describe_unequal_ends};
pub use text::{ParseError, name_bytes, name_ranks, parse_bytes};
pub use tuning::{LinkClass, Placement, Protocol, Tuning};

/// The most ranks that one host may hold.
pub const MAX_RANKS: usize = 128;

/// The most ranks of a communicator across hosts.
pub const MOST_RANKS: usize = 1 << 16;
