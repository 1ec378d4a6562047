//! What a heap's kernels need to reach other hosts: a thread that takes their calls to the network's engine, and a way into each
//! team's scratch.

use std::ops::Range;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use tutti_base::Result;
use tutti_base::error::Doing;
use tutti_base::op::{Packer, RmaOp};
use tutti_base::wait::Backoff;
use tutti_gpu::{RemoteQueue, TeamMemory};
use tutti_net::{Part, RmaClient};

use super::range::SymmetricRange;
use crate::{Communicator, Health};

pub(super) struct QueueServer {
    queue: Arc<RemoteQueue>,
    health: Health,
    thread: Option<JoinHandle<()>>,
}

impl QueueServer {
    /// A heap in host memory needs none.
    pub(super) fn start(
        comm: &Communicator,
        rma_client: &Arc<RmaClient>,
        range: &SymmetricRange,
    ) -> Result<Option<Self>> {
        let Some(queue) = range.gpu().ok().and_then(|gpu| gpu.remote_queue.clone()) else { return Ok(None) };
        let (served, rma_client, heap) = (queue.clone(), rma_client.clone(), range.name);
        let serve = move || {
            // SAFETY: this side of each call is host memory that the queue keeps.
            let outcome = served.serve(heap, |remote| unsafe { rma_client.send(remote, None) });
            let _ = outcome.map_err(|error| rma_client.fail(error));
        };
        let thread = std::thread::Builder::new()
            .name("tutti-queue".to_owned())
            .spawn(serve)
            .doing("start the heap's thread")?;
        Ok(Some(Self { queue, health: comm.health(), thread: Some(thread) }))
    }
}

impl Drop for QueueServer {
    fn drop(&mut self) {
        self.queue.close();
        // A forked child has no such thread.
        match self.thread.take() {
            Some(thread) if !self.health.is_inherited() => _ = thread.join(),
            thread => std::mem::forget(thread),
        }
    }
}

// Nothing looks inside it.
impl std::panic::UnwindSafe for QueueServer {}
impl std::panic::RefUnwindSafe for QueueServer {}

/// A member's scratch, which is copied to as its heap is.
struct TeamScratch {
    range: Arc<SymmetricRange>,
    addresses: Range<usize>,
    _memory: Arc<tutti_gpu::Part>,
}

/// Lets other hosts reach a team's scratch, for as long as it lives.
pub(super) struct ServedTeam(Arc<TeamScratch>);

impl ServedTeam {
    pub(super) fn new(range: &Arc<SymmetricRange>, team: &TeamMemory, name: u64) -> Option<Self> {
        let ((_memory, addresses), rma_client) = (team.scratch()?, range.rma_client.as_ref()?.upgrade()?);
        let scratch = Arc::new(TeamScratch { range: range.clone(), addresses, _memory });
        rma_client.serve_team(name, Arc::downgrade(&scratch) as _);
        Some(Self(scratch))
    }
}

impl Drop for ServedTeam {
    /// The serving thread holds the scratch until it has replied. It must not be the one to free it, since CUDA may hold that up.
    fn drop(&mut self) {
        Backoff::default().until(Duration::from_secs(1), || Arc::strong_count(&self.0) == 1);
    }
}

impl Part for TeamScratch {
    fn addresses(&self) -> Range<usize> {
        self.addresses.clone()
    }

    fn packer(&self) -> Option<&dyn Packer> {
        self.range.packer()
    }

    unsafe fn run(&self, rma_op: &RmaOp, writes: bool) -> Result<u64> {
        // SAFETY: passed on.
        unsafe { self.range.run(rma_op, writes) }
    }
}
