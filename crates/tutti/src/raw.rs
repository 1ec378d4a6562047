//! Calls on raw pointers and raw CUDA streams, for [`Communicator::submit`](crate::Communicator::submit) and
//! [`Group::submit`](crate::Group::submit).

pub use crate::api::memory::{Allocation, GpuMemory, Memory, Registration, Shareable};
pub use crate::heap::Access;
pub use crate::heap::handles::{HeapHandle, TeamHandle};
pub use tutti_base::wait::interrupt::interruptible;
pub use tutti_gpu::load_kernel;
pub use tutti_hal::nvml::nvml_index;
pub use tutti_hal::{KernelLaunch, context_device};

pub use crate::api::RawOperator as Operator;
pub use crate::api::call::{Call, Queue, Reduction};
