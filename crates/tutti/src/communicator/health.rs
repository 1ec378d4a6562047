//! Watching and aborting a communicator from elsewhere.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

#[cfg(doc)]
use super::Communicator;
use tutti_base::Result;
use tutti_control::node::Control;

/// A handle for watchdogs. It can be cloned, and outlives its [`Communicator`].
#[derive(Clone)]
pub struct Health {
    pub(super) control: Arc<Control>,
    pub(super) local_rank: usize,
}

impl Health {
    /// See [`Communicator::check`].
    pub fn check(&self) -> Result<()> {
        self.control.check()
    }

    /// See [`Communicator::abort`].
    pub fn abort(&self) {
        self.control.abort(self.local_rank);
    }

    pub(crate) fn rank(&self) -> usize {
        self.control.name(self.local_rank)
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.control.is_inherited()
    }

    /// Runs a drop's wait for this rank's calls, under a timeout that will pass.
    pub(crate) fn while_dropping<T>(&self, wait: impl FnOnce() -> T) -> T {
        let drops = &self.control.statuses()[self.local_rank].drops;
        let counts = u32::from(!self.is_inherited());
        drops.fetch_add(counts, Relaxed);
        let outcome = wait();
        drops.fetch_sub(counts, Relaxed);
        outcome
    }
}

impl std::fmt::Debug for Health {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Health").field("rank", &self.rank()).finish_non_exhaustive()
    }
}
