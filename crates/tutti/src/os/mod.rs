//! Safe wrappers over what Tutti needs from Linux. Only `files` makes names in a file system, so nothing of a job is left
//! behind, however a process ends.

pub(crate) mod files;
pub(crate) mod futex;
pub(crate) mod memory;
pub(crate) mod poll;
pub(crate) mod private;
pub(crate) mod process;
pub(crate) mod socket;
