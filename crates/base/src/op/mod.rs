//! What the engines are asked to do, and what they know of each other.

mod address;
mod lent;
mod memory_ops;
mod registry;
mod request;
mod rma;

pub use address::{DevicePtr, HostPtr, Ptr};
pub use lent::{DeviceRequest, HostRequest, Lent};
pub use memory_ops::{BufferSizes, DeviceBuffers, MemoryOps, PciAddress, Sequence};
pub use registry::{RegistrationKey, Registry};
pub use request::{AllToAllLayout, Code, Extras, Matching, Operand, Overflow, Request, overlap};
pub use rma::{AtomicKind, Compare, Kind, PACKED, Packer, RemoteRma, RmaOp, Strided};
pub use tutti_plan::p2p::{Direction, PerDirection};
