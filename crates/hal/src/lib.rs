//! The CUDA driver, NVML and NVRTC, or else HIP and hipRTC, loaded at run time, under thin owners. Nothing else in Tutti calls them, and
//! nothing here knows about collectives.
//!
//! It is internal to Tutti, and its API may change in any release.

#![expect(missing_docs, reason = "an internal item has a comment only where its name does not say enough")]

mod cuda;
mod device;
mod driver;
mod event;
mod graph;
pub mod hip;
pub mod ipc;
mod launch;
pub mod memory;
mod module;
pub mod nvml;
pub mod nvrtc;
pub mod pointer;
mod stream;
mod vendor;

pub use device::{Current, Device, Function, GpuInfo, context_device, current_device, gpus};
pub use driver::driver;
pub use event::Event;
pub use graph::{Capture, Condition, Graph, RecordNode};
pub use launch::{
    KernelLaunch, allow_all_shared_memory, launch, launch_foreign, launches_block, launches_would_block,
};
pub use module::Module;
pub use stream::{OwnStream, PrivateStream, Stream};
pub use vendor::{Arch, Vendor};
