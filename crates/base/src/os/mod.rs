//! Safe wrappers over what Tutti needs from Linux. Only `files` makes names in a file system, so nothing of a job is left
//! behind, however a process ends.

pub mod files;
pub mod futex;
pub mod memory;
pub mod poll;
pub mod private;
pub mod process;
pub mod socket;
pub mod threads;
