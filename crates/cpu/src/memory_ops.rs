//! The copies and reductions of a call across hosts on host memory. The calling thread makes them.

use std::sync::Arc;

use tutti_base::op::HostRequest;
use tutti_base::op::{Direction, HostPtr, Ptr};
use tutti_base::op::{MemoryOps, Operand, Sequence};
use tutti_base::{Error, ErrorKind, Result, unwind};
use tutti_plan::hosts::Branch;
use tutti_simd::{Simd, Store, Tree};

use crate::chosen_simd;
use crate::p2p::copy_between;
use crate::reduce_copy::{closure_of, store_for};
use tutti_control::node::NodeGroup;

pub struct HostMemory {
    simd: Simd,
    node_group: Arc<NodeGroup>,
}

impl HostMemory {
    pub fn new(node_group: Arc<NodeGroup>) -> Result<Self> {
        Ok(Self { simd: chosen_simd()?, node_group })
    }
}

impl MemoryOps<HostPtr> for HostMemory {
    unsafe fn copy(&self, from: HostPtr, to: HostPtr, bytes: usize) -> Result<Sequence> {
        // SAFETY: the caller has lent both places.
        unsafe { copy_between(self.simd, from.addr(), &(to.addr()..to.addr() + bytes), Store::Cached) };
        Ok(Sequence::default())
    }

    unsafe fn copy_to_output(
        &self,
        request: &HostRequest,
        from: HostPtr,
        to: HostPtr,
        bytes: usize,
    ) -> Result<()> {
        let store = store_for(request.output.len(), Store::Streaming);
        // SAFETY: the caller has lent both places.
        unsafe { copy_between(self.simd, from.addr(), &(to.addr()..to.addr() + bytes), store) };
        Ok(())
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

    fn scratch(&self, local_rank: usize) -> HostPtr {
        let first = self.node_group.layout.inter_node_scratch();
        HostPtr::new(self.node_group.control.at(first.start).expose_provenance()) + local_rank * first.len()
    }

    fn scratch_bytes(&self) -> usize {
        self.node_group.layout.inter_node_scratch().len()
    }
}
