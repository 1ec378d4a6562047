//! Memory at one place, with what the scheduler knows of it.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::Name;
use super::history::History;
use super::job::Node;
use crate::gpu::{Allocation, Gpu};
use crate::region::{Region, RegionMap};
use crate::{Error, ErrorKind, Place, Result, lock};

/// A kind of memory. The number is a GPU's ordinal.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Space {
    Pageable,
    /// Host memory that streams can copy by themselves.
    Pinned(usize),
    Gpu(usize),
}

impl Space {
    pub(crate) fn of(place: Place) -> Self {
        if let Place::Gpu(gpu) = place { Self::Gpu(gpu) } else { Self::Pageable }
    }

    pub(crate) fn place(self) -> Place {
        if let Self::Gpu(gpu) = self { Place::Gpu(gpu) } else { Place::Host }
    }
}

/// Steps use its regions, which are in the indices of the data that it holds.
pub(crate) struct Block {
    pub(crate) space: Space,
    pub(crate) address: usize,
    /// 0 unless the memory is its own.
    pub(crate) capacity: usize,
    /// That of the data, if the memory is the caller's.
    pub(super) name: Option<Name>,
    /// Where the step that was to make its value failed or was stopped. Steps use it in their order.
    spoiled: Mutex<Option<Box<RegionMap<bool>>>>,
    was_ever_spoiled: AtomicBool,
    /// Only the submitting thread uses it.
    pub(super) history: Mutex<RegionMap<History<Arc<Node>>>>,
    _memory: Option<Box<dyn Send + Sync>>,
}

struct HostMemory(usize, Layout);

impl Block {
    pub(crate) const ALIGNMENT: usize = 256;

    /// Memory that outlives the context.
    pub(crate) fn borrowed(place: Place, address: usize, name: Name) -> Arc<Self> {
        Arc::new(Self { name: Some(name), ..Self::new(Space::of(place), address, 0, None) })
    }

    /// No memory: it only orders steps.
    pub(crate) fn token() -> Arc<Self> {
        Arc::new(Self::new(Space::Pageable, 0, 0, None))
    }

    /// `capacity` is a multiple of the alignment. A block that streams use must be kept until they are done with it.
    pub(crate) fn allocate(space: Space, capacity: usize) -> Result<Arc<Self>> {
        let (address, memory): (_, Box<dyn Send + Sync>) = if let Space::Gpu(gpu) | Space::Pinned(gpu) = space
        {
            let allocation = Allocation::new(Gpu::get(gpu)?, space != Space::Gpu(gpu), capacity)?;
            (allocation.address, Box::new(allocation))
        } else {
            let no_room = || Error::new(ErrorKind::OutOfMemory, "the allocator refused");
            // Aligning it here lets the allocator hand out zero pages without touching them.
            let layout =
                Layout::array::<u8>(capacity.saturating_add(Self::ALIGNMENT)).map_err(|_| no_room())?;
            // SAFETY: the size is not zero.
            let start = Some(unsafe { alloc_zeroed(layout) } as usize)
                .filter(|start| *start != 0)
                .ok_or_else(no_room)?;
            (start.next_multiple_of(Self::ALIGNMENT), Box::new(HostMemory(start, layout)))
        };
        Ok(Arc::new(Self::new(space, address, capacity, Some(memory))))
    }

    fn new(space: Space, address: usize, capacity: usize, _memory: Option<Box<dyn Send + Sync>>) -> Self {
        Self {
            space,
            address,
            capacity,
            name: None,
            spoiled: Mutex::default(),
            was_ever_spoiled: false.into(),
            history: Mutex::default(),
            _memory,
        }
    }

    pub(crate) fn place(&self) -> Place {
        self.space.place()
    }

    /// The one whose own memory it is.
    pub(crate) fn gpu(&self) -> Option<&'static Gpu> {
        if let Space::Gpu(gpu) = self.space { Gpu::get(gpu).ok() } else { None }
    }

    #[inline]
    pub(super) fn is_spoiled(&self, region: &Region) -> bool {
        self.was_ever_spoiled.load(Relaxed)
            && lock(&self.spoiled).iter().any(|map| map.overlapping(region).any(|(_, is)| *is))
    }

    #[inline]
    pub(super) fn set_spoiled(&self, region: &Region, is_spoiled: bool) {
        if is_spoiled || self.was_ever_spoiled.load(Relaxed) {
            self.was_ever_spoiled.store(true, Relaxed);
            lock(&self.spoiled).get_or_insert_default().set(region, is_spoiled);
        }
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: this is how it was allocated, and every step that uses a block holds it.
        unsafe { dealloc(self.0 as *mut u8, self.1) };
    }
}
