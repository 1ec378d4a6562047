//! Makes Tutti's calls on host or GPU buffers alike, and checks them against the serial reference. The test suite
//! and `tutti bench` share it. It is no public API.

pub mod cuda;
pub mod memory;
mod rig;
mod team;
pub mod tile;
mod trial;

pub use rig::Rig;
pub use team::Team;
pub use trial::{Case, Kind, Trial};
