//! Giving a rank's scratch back to its GPU while the communicator is idle, and taking it again at the same addresses.
//!
//! The start of the scratch, with the rounds and the headers, stays. So graphs go on working after a resume, and one that is replayed
//! before it finds the rank closed.

use std::time::Duration;

use tutti_base::sync::lock;
use tutti_base::{Error, Result};
use tutti_control::bootstrap::Bootstrap;
use tutti_plan::SetupStep;

use crate::GpuRank;
use crate::abi::Condition;

impl GpuRank {
    pub fn is_suspended(&self) -> bool {
        lock(&self.state).is_suspended
    }

    /// The bytes that it holds on its GPU while it works, and those of them that suspending releases.
    pub fn gpu_bytes(&self) -> (usize, usize) {
        let direct = self.proxy.get().map_or(0, |proxy| proxy.proxy_kernel.bytes_on_gpu());
        (self.shared.scratch.bytes_on_gpu() + direct, self.shared.scratch.releasable.len())
    }

    /// All ranks call this together.
    pub fn suspend(&self, bootstrap: &mut Bootstrap) -> Result<()> {
        bootstrap.begin(SetupStep::Suspend)?;
        if std::mem::replace(&mut lock(&self.state).is_suspended, true) {
            return Err(Error::usage("the communicator is suspended already"));
        }
        // A peer's last call may still be reading this rank's scratch, so all wait before any closes.
        let closed = bootstrap
            .agree(self.wait_for_replays_too())
            .and_then(|()| bootstrap.agree(self.set_condition(Condition::Closed)));
        closed.map_err(|error| self.control().fail(error, 0))?;
        self.release_scratch(bootstrap);
        // The memory is free once no process has it mapped.
        bootstrap.agree(Ok(()))
    }

    /// All ranks call this together. If any GPU lacks the memory, all stay suspended.
    pub fn resume(&self, bootstrap: &mut Bootstrap) -> Result<()> {
        bootstrap.begin(SetupStep::Resume)?;
        if !self.is_suspended() {
            return Err(Error::usage("the communicator is not suspended"));
        }
        let topology = &self.shared.topology;
        let scratch = &self.shared.scratch;
        let restored = bootstrap
            .within_host(|bootstrap| scratch.extend(bootstrap, topology, scratch.releasable.clone()));
        restored.inspect_err(|_| self.release_scratch(bootstrap))?;
        bootstrap
            .agree(self.set_condition(Condition::Working))
            .map_err(|error| self.control().fail(error, 0))?;
        lock(&self.state).is_suspended = false;
        Ok(())
    }

    fn release_scratch(&self, bootstrap: &Bootstrap) {
        if bootstrap.is_leader() {
            self.shared.scratch.release(self.shared.scratch.releasable.clone());
        }
    }

    /// The monitor bounds this wait, as far as our own kernels hold it up.
    fn wait_for_replays_too(&self) -> Result<()> {
        self.wait(Duration::MAX)?;
        let order = lock(&self.state).captures.order();
        match order {
            None if self.is_in_graphs() => self.device.synchronize(),
            _ => self.wait_until(Duration::MAX, || self.is_done(order.as_ref())).map(drop),
        }
    }
}
