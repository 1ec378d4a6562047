//! A promise to one rank that a buffer stays allocated. No peer hears of it before a call uses that buffer.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tutti_base::sync::lock;
use tutti_base::wait::Backoff;

use super::Registered;
use crate::{GpuRank, State};

/// Lets peers in other processes map a buffer until it is dropped.
pub struct Registration {
    number: Option<u64>,
    rank: Weak<GpuRank>,
}

impl GpuRank {
    /// Registers a buffer that is not empty. With `at_once`, it waits a while for the peers to map that.
    pub fn register_locally(self: &Arc<Self>, addresses: Range<usize>, at_once: bool) -> Registration {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let number = Some(MADE.fetch_add(1, Relaxed));
        if self.shared.importer.is_some()
            && let Some(exports) = &mut lock(&self.state).exports
        {
            exports.registered.push(Registered { number, addresses, export: None });
            if at_once && exports.of_registered(exports.registered.len() - 1).is_some() {
                exports.exporter.await_replies();
            }
        }
        Registration { number, rank: Arc::downgrade(self) }
    }

    /// Peers unmap those that `end` once the rank's calls are over. It waits for that with some `patience`, and then leaves it for later.
    pub(super) fn deregister(&self, patience: Duration, end: impl Fn(&Registered) -> bool) {
        if self.shared.importer.is_none() || self.control().is_inherited() {
            return;
        }
        let mut state = lock(&self.state);
        let State { exports: Some(exports), retired, last_event, .. } = &mut *state else { return };
        let ended = Vec::from_iter(
            exports.registered.extract_if(.., |known| end(known)).filter_map(|known| known.export.flatten()),
        );
        if ended.is_empty() {
            return self.release_retired(state);
        }
        retired.extend(ended.into_iter().map(|export| export as _));
        let last = last_event.event();
        drop(state);
        Backoff::without_polling().until(patience, || self.is_done(last.as_ref()).unwrap_or(true));
        self.release_retired(lock(&self.state));
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.rank
            .upgrade()
            .inspect(|rank| rank.deregister(Duration::ZERO, |known| known.number == self.number));
    }
}
