//! Tutti's control plane: how ranks find each other, fail together, and agree on who is left. It moves no call's data.
//!
//! - [`rendezvous`] brings ranks together, and [`bootstrap`] has the steps from which all further set-up is made.
//! - [`node`] is the control plane of one host, in shared memory, and [`cluster`] that of several, over sockets.
//! - `blame`, `deadlock` and `shrink` have the rules that those two share.
//! - [`p2p`] drives sends and receives over an engine's link, and waits for them.
//!
//! It is internal to Tutti, and its API may change in any release.

#![expect(missing_docs, reason = "an internal item has a comment only where its name does not say enough")]

mod blame;
pub mod bootstrap;
pub mod cluster;
mod deadlock;
#[cfg(test)]
#[path = "../../base/src/fuzz.rs"]
mod fuzz;
pub mod node;
pub mod p2p;
pub mod rendezvous;
mod shrink;

/// The atomics under `node::failure`, which its model test swaps for loom's.
mod sync {
    pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
}
