//! Promises that memory stays allocated. No peer hears of one before a call uses that memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use tutti_base::sync::lock;

use super::{Registered, holds};
use crate::{GpuRank, State, process_registry};

/// Those that hold for all communicators, by their GPU and their start: each one's number and end.
static FOR_ALL_RANKS: Mutex<BTreeMap<(usize, usize), (u64, usize)>> = Mutex::new(BTreeMap::new());

/// Lets peers in other processes map a buffer until it is dropped.
pub struct Registration {
    number: u64,
    scope: Scope,
}

enum Scope {
    Rank(Weak<GpuRank>),
    AllRanks { gpu: usize, start: usize },
}

impl Registration {
    fn new(scope: Scope) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        Self { number: MADE.fetch_add(1, Relaxed), scope }
    }

    pub(crate) fn for_all_ranks(gpu: usize, addresses: Range<usize>) -> Self {
        let registration = Self::new(Scope::AllRanks { gpu, start: addresses.start });
        lock(&FOR_ALL_RANKS).insert((gpu, addresses.start), (registration.number, addresses.end));
        registration
    }
}

/// The number and the addresses of the registration for all ranks that holds a buffer.
pub(super) fn for_all_ranks(gpu: usize, buffer: &Range<usize>) -> Option<(u64, Range<usize>)> {
    let all = lock(&FOR_ALL_RANKS);
    let (&(_, start), &(number, end)) = all.range((gpu, 0)..=(gpu, buffer.start)).next_back()?;
    holds(&(start..end), buffer).then_some((number, start..end))
}

impl GpuRank {
    /// Registers a buffer that is not empty. With `at_once`, it waits a while for the peers to map that.
    pub fn register_locally(self: &Arc<Self>, addresses: Range<usize>, at_once: bool) -> Registration {
        let registration = Registration::new(Scope::Rank(Arc::downgrade(self)));
        if self.shared.importer.is_some()
            && let Some(exports) = &mut lock(&self.state).exports
        {
            exports.registered.push(Registered { number: registration.number, addresses, export: None });
            if at_once && exports.of_registered(exports.registered.len() - 1).is_some() {
                exports.exporter.await_replies();
            }
        }
        registration
    }

    fn deregister(&self, number: u64) {
        if self.shared.importer.is_none() || self.control().is_inherited() {
            return;
        }
        let mut state = lock(&self.state);
        if let State { exports: Some(exports), retired, .. } = &mut *state {
            let ended = exports.registered.extract_if(.., |known| known.number == number);
            retired.extend(ended.filter_map(|known| known.export.flatten()).map(|export| export as _));
        }
        self.release_retired(state);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let ranks = match &self.scope {
            Scope::Rank(rank) => Vec::from_iter(rank.upgrade()),
            Scope::AllRanks { gpu, start } => {
                lock(&FOR_ALL_RANKS).remove(&(*gpu, *start));
                process_registry::ranks()
            }
        };
        ranks.iter().for_each(|rank| rank.deregister(self.number));
    }
}
