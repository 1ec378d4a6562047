//! A cache of GPU memory, and one of pinned host memory. Freeing waits for the whole GPU, so memory goes back to the driver only on demand.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;

use super::{GPUS, Gpu};
use crate::{Error, ErrorKind, Result, lock};
use tutti_base::op::Ptr;
use tutti_hal::memory::{HostAllocation, Plain};

/// The driver's own unit. Sizes up to half of it are cut from one.
const CHUNK: usize = 2 << 20;

/// What data leaves of a GPU. The driver needs memory too, for the streams and kernels that even an eviction takes.
const HEADROOM: usize = 64 << 20;

/// The addresses that nothing uses, by their size.
#[derive(Default)]
pub(super) struct Cache {
    idle: HashMap<usize, Vec<usize>>,
    /// All that the driver has given, by its address, with the number of its pieces that are in use.
    owned: BTreeMap<usize, (Box<dyn Send>, usize)>,
    /// What is left of the latest chunk.
    rest: std::ops::Range<usize>,
}

/// It must be dropped only when no stream uses it.
pub(crate) struct Allocation {
    cache: &'static Mutex<Cache>,
    pub(crate) address: usize,
    bytes: usize,
}

impl Allocation {
    /// `bytes` is a multiple of the alignment that it gets, which is 256.
    pub(crate) fn new(gpu: &'static Gpu, is_on_host: bool, bytes: usize) -> Result<Self> {
        let cache = &gpu.caches[usize::from(is_on_host)];
        let from_driver = |bytes| -> Result<usize> {
            let (address, memory): (_, Box<dyn Send>) = if is_on_host {
                HostAllocation::new(gpu.device, bytes).map(|memory| (memory.start, Box::new(memory) as _))?
            } else if bytes > gpu.free_bytes()? {
                let why = format!(
                    "less than that is free, beside {} MiB that are left to the driver",
                    HEADROOM >> 20
                );
                return Err(Error::new(ErrorKind::OutOfMemory, why));
            } else {
                Plain::new(gpu.device, bytes).map(|memory| (memory.start.addr(), Box::new(memory) as _))?
            };
            lock(cache).owned.insert(address, (memory, 1));
            Ok(address)
        };
        let cached = lock(cache).take(bytes);
        // The driver may wait for other threads' kernels, so it is called without the lock.
        let address = match cached {
            Some(address) => address,
            None if bytes > CHUNK / 2 => from_driver(bytes)?,
            None => from_driver(CHUNK).inspect(|chunk| lock(cache).rest = chunk + bytes..chunk + CHUNK)?,
        };
        Ok(Self { cache, address, bytes })
    }
}

impl Cache {
    fn take(&mut self, bytes: usize) -> Option<usize> {
        let address = self.idle.get_mut(&bytes).and_then(Vec::pop).or_else(|| {
            let start = self.rest.start;
            let fits = bytes <= self.rest.len().min(CHUNK / 2);
            fits.then_some(start).inspect(|_| self.rest.start += bytes)
        })?;
        *self.users_of(address)? += 1;
        Some(address)
    }

    fn users_of(&mut self, address: usize) -> Option<&mut usize> {
        self.owned.range_mut(..=address).next_back().map(|(_, (_, users))| users)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let mut cache = lock(self.cache);
        cache.users_of(self.address).into_iter().for_each(|users| *users -= 1);
        cache.idle.entry(self.bytes).or_default().push(self.address);
    }
}

/// Gives the driver back the GPU memory and pinned memory that finished contexts have left in the cache.
/// It may wait for all work on those GPUs. A context does this for a GPU before it reports that one to be out of memory.
pub fn release_memory() -> Result<()> {
    let gpus = lock(&GPUS).clone();
    gpus.iter().flat_map(|gpu| &gpu.caches).for_each(release);
    Ok(())
}

impl Gpu {
    /// What data may yet take of its memory.
    pub(crate) fn free_bytes(&self) -> Result<usize> {
        Ok(tutti_hal::memory::free_bytes(self.device)?.saturating_sub(HEADROOM))
    }

    pub(crate) fn release_memory(&self) {
        release(&self.caches[0]);
    }
}

fn release(cache: &Mutex<Cache>) {
    let mut cache = lock(cache);
    let Cache { idle, owned, rest } = &mut *cache;
    let is_in_use =
        |address: &usize| owned.range(..=*address).next_back().is_some_and(|(_, (_, users))| *users > 0);
    idle.values_mut().for_each(|addresses| addresses.retain(is_in_use));
    if !is_in_use(&rest.start) {
        *rest = 0..0;
    }
    let unused;
    (unused, *owned) = std::mem::take(owned).into_iter().partition(|(_, (_, users))| *users == 0);
    // Freeing may wait for other threads' kernels, so it comes after the lock.
    drop(cache);
    drop(unused);
}
