//! Untyped symmetric memory.

use std::ffi::c_void;
use std::sync::Arc;

use crate::error::lock;
use crate::{Communicator, Result, cpu, gpu};

/// A kind of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Memory {
    /// For host calls.
    Host,
    /// On this rank's GPU.
    Gpu,
}

/// This rank's part of a symmetric allocation, from [`Communicator::allocate`].
///
/// Dropping it needs no peer. It waits for the communicator's GPU calls, but not for the caller's own kernels.
/// A captured call keeps the memory for as long as its graph lives.
pub struct Allocation {
    start: usize,
    len: usize,
    _owner: Owner,
}

#[expect(dead_code, reason = "held only to keep the memory")]
enum Owner {
    Host(Arc<cpu::Window>),
    Gpu(gpu::Part),
}

impl Allocation {
    /// The first byte, aligned to a page.
    pub fn as_ptr(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.start)
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl std::fmt::Debug for Allocation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Allocation({} bytes at {:#x})", self.len, self.start)
    }
}

impl Communicator {
    /// Allocates `bytes` of zeroed memory on every rank, which all ranks can reach.
    ///
    /// Between processes, a large call is fastest when all ranks take their inputs from one such allocation, and
    /// their outputs from one, at any offsets. All ranks call this together with the same size, and it waits for
    /// them. If it fails on any rank it fails on all, and the communicator still works.
    pub fn allocate(&self, bytes: usize, memory: Memory) -> Result<Allocation> {
        let (start, _owner) = match memory {
            Memory::Host => {
                // The lock is kept, so that both lists number the windows alike.
                let mut host = self.host()?;
                let window = host.allocate(bytes)?;
                lock(self.links()).windows.add(&window, window.addresses());
                (window.addresses().start + self.rank() * window.stride, Owner::Host(window))
            }
            Memory::Gpu => {
                let part = self.gpu()?.allocate(&mut *self.host()?, bytes)?;
                (part.start(), Owner::Gpu(part))
            }
        };
        Ok(Allocation { start, len: bytes, _owner })
    }
}
