//! The copies and reductions of a call across hosts on host memory. The calling thread makes them.

use std::sync::Mutex;

use tutti_base::op::HostRequest;
use tutti_base::op::{Direction, HostPtr, Ptr};
use tutti_base::op::{MemoryOps, Operand, Sequence};
use tutti_base::sync::lock;
use tutti_base::{Error, ErrorKind, Result, unwind};
use tutti_plan::hosts::Branch;
use tutti_simd::{Simd, Tree};

use crate::chosen_simd;
use crate::reduce_copy::closure_of;

pub struct HostMemory {
    simd: Simd,
    /// They are only ever used through pointers.
    scratch: Mutex<Vec<Vec<u128>>>,
}

impl HostMemory {
    pub fn new() -> Result<Self> {
        Ok(Self { simd: chosen_simd()?, scratch: Mutex::default() })
    }
}

impl MemoryOps<HostPtr> for HostMemory {
    unsafe fn copy(&self, from: HostPtr, to: HostPtr, bytes: usize) -> Result<Sequence> {
        // SAFETY: the caller has lent both places.
        unsafe { from.as_ptr().copy_to(to.as_ptr(), bytes) };
        Ok(Sequence::default())
    }

    unsafe fn reduce(
        &self,
        request: &HostRequest,
        is_result: bool,
        branches: &[Branch<HostPtr>],
        to: HostPtr,
        count: usize,
    ) -> Result<()> {
        let code = if let Some(Operand::Code(code)) = request.operand() { Some(&**code) } else { None };
        let branches =
            Vec::from_iter(branches.iter().map(|branch| branch.placed(branch.at.as_ptr().cast_const())));
        // SAFETY: the caller has lent the request's buffers, the branches and the result's place.
        let reduce = || unsafe {
            let tree = Tree {
                simd: self.simd,
                call: request.call,
                is_root: is_result,
                scalar: request.scalar(),
                custom: code.and_then(closure_of),
            };
            tree.reduce(&branches, to.as_ptr(), count);
        };
        let name = code.map_or("", |code| &code.name);
        unwind::catch(reduce)
            .map_err(|_| Error::new(ErrorKind::Aborted, format!("operator `{name}` panicked")))
    }

    fn counts(&self, request: &HostRequest, direction: Direction) -> Result<Vec<u64>> {
        Ok(request.counts(direction))
    }

    fn lend(&self, list: &mut [u64]) -> Result<HostPtr> {
        Ok(HostPtr::new(list.as_mut_ptr().expose_provenance()))
    }

    fn scratch(&self, index: usize, bytes: usize) -> Result<HostPtr> {
        let mut buffers = lock(&self.scratch);
        if buffers.len() <= index {
            buffers.resize_with(index + 1, Vec::new);
        }
        let reserved = buffers[index].try_reserve_exact((bytes + 64).div_ceil(size_of::<u128>()));
        reserved.map_err(|why| Error::out_of_memory(format!("no scratch memory: {why}")))?;
        Ok(HostPtr::new(buffers[index].as_mut_ptr().expose_provenance().next_multiple_of(64)))
    }
}
