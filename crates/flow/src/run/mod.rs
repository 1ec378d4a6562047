//! Runs steps in an order that their blocks of memory allow.
//!
//! - `block` is memory, `step` is work on some, and `history` says which earlier steps one must follow.
//! - `scheduler` makes a `job` of each step, and `executor` hands those that are ready to `threads` and to streams.
//! - `graphs` joins recorded steps into CUDA graphs, `control` makes one step of a loop or a branch, and `trace` times steps.

mod block;
mod control;
mod executor;
mod graphs;
mod history;
mod job;
mod scheduler;
mod step;
mod threads;
mod trace;

pub(crate) use block::{Block, Space};
pub(crate) use graphs::Program;
pub(crate) use history::History;
pub(crate) use scheduler::Scheduler;
pub(crate) use step::{Hold, Kind, Name, Step, Touch, Work};
