//! Collective communication for GPUs and CPUs: fast, the same bits every time, and an error that names the rank
//! at fault instead of a hang.
//!
//! A *rank* is a thread or a process, and a [`Communicator`] is its handle on the others. Calls on host memory
//! block. Calls [`on`](Communicator::on) a CUDA stream are ordered on that stream and return at once.
//!
//! ```
//! use tutti::Op;
//!
//! let sums = tutti::spawn(4, |comm| {
//!     let mut data = [comm.rank() as f32; 8];
//!     comm.all_reduce_in_place(&mut data, Op::Sum)?;
//!     Ok(data)
//! })?;
//! assert_eq!(sums, [[6.0; 8]; 4]);
//! # Ok::<(), tutti::Error>(())
//! ```
//!
//! Processes started by `tutti run`, torchrun, mpirun or srun call [`Communicator::from_env`] instead. One thread
//! drives several GPUs with [`Communicator::on_devices`] and a [`Group`]. [`On`] lists the calls, and
//! [`Reduction`] the operators. A [`Heap`] adds one-sided calls, teams, and collectives inside kernels.

mod api;
mod communicator;
mod config;
mod diagnose;
mod heap;
pub mod raw;

#[cfg(feature = "cudarc")]
pub use api::cudarc::GpuSymmetric;
pub use api::memory::{GpuMemory, Memory};
pub use api::{
    Element, Group, Host, Input, On, Operator, Output, Pending, Premultiplied, PremultipliedBy, Queue,
    Reduction, Request, Scope, Source, Status, Symmetric, Tag, ToF32, packed, wait_all, wait_any,
};
pub use communicator::{Communicator, Health, Route, spawn, try_spawn};
pub use config::Config;
#[cfg(feature = "cudarc")]
pub use cudarc;
#[doc(hidden)]
pub use diagnose::diagnose;
pub use heap::{Atomic, Compare, Heap, OnHeap, Team, Word};
#[doc(hidden)]
pub use tutti_base::diagnostic::Diagnostic;
pub use tutti_base::settings::Network;
#[doc(hidden)]
pub use tutti_base::settings::table;
pub use tutti_base::{Error, ErrorKind, Result};
#[doc(hidden)]
pub use tutti_control::node::{RunningCommunicator, RunningRank, running_communicators};
#[doc(hidden)]
pub use tutti_control::rendezvous::EndedRanks;
pub use tutti_control::rendezvous::{Launched, UniqueId, launched};
#[doc(hidden)]
pub use tutti_cpu::{chosen_simd, simd};
pub use tutti_gpu::device_header;
#[doc(hidden)]
pub use tutti_gpu::{check_kernels, describe_link, ship_kernels};
pub use tutti_hal::{Arch, GpuInfo, Vendor, current_device, gpus};
pub use tutti_plan::{DType, Op, ParseError, Placement, Protocol};
pub use {bytemuck, float8, half};
