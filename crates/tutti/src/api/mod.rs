//! What users call. Typed, safe calls become raw ones, which become checked requests.

mod buffer;
pub(crate) mod call;
mod checks;
mod collectives;
#[cfg(feature = "cudarc")]
pub(crate) mod cudarc;
pub(crate) mod custom_kernel;
mod group;
mod host;
pub(crate) mod memory;
mod on;
mod operator;
mod pending;
mod request;
mod scope;
pub(crate) mod segments;
mod status;
mod submit;
mod symmetric;
mod transfers;
mod uneven;

pub use buffer::{Element, Host, Input, Output, Queue};
pub use group::Group;
pub use on::On;
pub use operator::{Operator, Premultiplied, PremultipliedBy, RawOperator, Reduction, ToF32};
pub use pending::Pending;
pub use request::{Request, wait_all, wait_any};
pub use scope::Scope;
pub use status::{Source, Status, Tag};
pub use symmetric::Symmetric;
pub(crate) use symmetric::bytes_of;
pub use uneven::packed;
