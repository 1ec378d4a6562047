//! Calls on raw pointers and raw CUDA streams, for [`Communicator::submit`](crate::Communicator::submit) and
//! [`Group::submit`](crate::Group::submit).

pub use crate::api::custom_kernel::{CustomCall, CustomKernel};
pub use crate::api::memory::{Allocation, GpuMemory, Memory, Registration};
pub use crate::api::segments::{Shareable, deregister_segment, register_segment};
pub use crate::heap::Access;
pub use crate::heap::handles::{HeapHandle, TeamHandle};
pub use tutti_base::wait::interrupt::interruptible;
#[doc(hidden)]
pub use tutti_gpu::compile_custom;
pub use tutti_gpu::{KernelLimits, load_kernel};
#[doc(hidden)]
pub use tutti_hal::hip::hip_library;
pub use tutti_hal::nvml::nvml_index;
pub use tutti_hal::{KernelLaunch, context_device};
pub use tutti_plan::Label;

pub use crate::api::RawOperator as Operator;
pub use crate::api::call::{Call, Queue, Reduction};
