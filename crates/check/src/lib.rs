//! Makes Tutti's calls on host or GPU buffers alike, and checks them against the serial reference. The test suite,
//! `tutti check` and `tutti bench` share it. It is no public API.

mod arguments;
mod case;
pub mod cuda;
pub mod heap;
pub mod hip;
mod holdings;
mod hosts;
pub mod matrix;
pub mod memory;
mod part;
mod rig;
pub mod serving;
mod team;
pub mod tile;

pub use arguments::{Arguments, custom_sum, submit};
pub use case::{Case, Collective, Kind, Pattern, Variant, hash, spelling};
pub use heap::{Scope, Shape};
pub use holdings::Holdings;
pub use hosts::{HeldPort, lacks_ucx};
pub use part::Part;
pub use rig::{Rig, Trial};
pub use team::{Team, host_seconds, on_each};
