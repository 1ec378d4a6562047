//! Logical data: one value, with instances of all or part of it at the places that have used it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use super::Batch;
use super::slot::{Slot, strides_of};
use crate::region::{Region, RegionMap};
use crate::run::{Block, Hold, Name, Touch};
use crate::{Few, Place};

/// A user's hold on a datum.
pub(crate) struct Handle {
    pub(crate) name: Name,
    pub(super) index: usize,
    pub(super) dropped: Rc<RefCell<Vec<usize>>>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.dropped.borrow_mut().push(self.index);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The user's memory at this address, which is its first instance.
    Borrowed(Place, usize),
    Constant(usize),
    Shape,
    Token,
}

/// A block that holds a region of a datum, densely.
pub(super) struct Instance {
    pub(super) block: Arc<Block>,
    pub(super) bounds: Region,
    /// The number of the latest task that used it.
    pub(super) last_use: Cell<u64>,
    /// When its latest writer is thought to end: see `placement`.
    pub(super) ready: Cell<f64>,
    keepers: Cell<usize>,
}

impl Instance {
    pub(super) fn new(block: Arc<Block>, bounds: Region) -> Rc<Self> {
        Rc::new(Self { block, bounds, last_use: 0.into(), ready: 0.0.into(), keepers: 0.into() })
    }

    /// Whether its memory is the context's, and nothing counts on its address.
    pub(super) fn may_go(&self) -> bool {
        self.block.capacity > 0 && self.keepers.get() == 0
    }

    /// A view in which `origin` is the index 0.
    pub(super) fn slot(&self, frame: [usize; 3], origin: [usize; 3], element: usize) -> Slot {
        let bounds = self.bounds.within(&Region::of(frame));
        let at_bounds = Slot { strides: strides_of(bounds.extent()), ..Slot::dense(0, bounds.extent()) };
        let [first, wanted] = [bounds.start, origin].map(|index| at_bounds.address_of(index, element));
        Slot { address: self.block.address.wrapping_add(wanted).wrapping_sub(first), ..at_bounds }
    }
}

/// Keeps an instance from being evicted.
pub(super) struct Kept(pub(super) Rc<Instance>);

impl Kept {
    pub(super) fn new(instance: &Rc<Instance>) -> Self {
        instance.keepers.update(|keepers| keepers + 1);
        Self(instance.clone())
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        self.0.keepers.update(|keepers| keepers - 1);
    }
}

pub(super) struct Datum {
    pub(super) name: Name,
    pub(super) bytes: usize,
    /// The size of an element.
    pub(super) element: usize,
    pub(super) origin: Origin,
    /// The shape that its regions are in, from the first task on that uses only a part.
    pub(super) frame: Option<[usize; 3]>,
    /// How many recordings were under way when it was made from a shape, and still are. To the innermost of those it is *local*.
    pub(super) depth: usize,
    /// The latest task that named it, and whether only to read.
    pub(super) named: (u64, bool),
    /// The user's memory comes first.
    pub(super) instances: Vec<Rc<Instance>>,
    pub(super) state: State,
    /// The states that recordings have set aside, and will give back. The outermost comes first.
    pub(super) suspended: Vec<State>,
}

/// The value is that of any valid instance, combined with the parts of the batch.
#[derive(Default)]
pub(super) struct State {
    pub(super) valid: RegionMap<Valid>,
    pub(super) batch: Option<Box<Batch>>,
}

/// Where the value of a region is.
#[derive(Clone, Default)]
pub(super) struct Valid {
    pub(super) instances: Few<Rc<Instance>>,
    /// While a recording has not changed the value, it is whatever a replay finds.
    pub(super) is_as_at_entry: bool,
}

impl Valid {
    #[inline]
    pub(super) fn only_in(instance: Rc<Instance>) -> Self {
        Self { instances: Few::from_iter([instance]), is_as_at_entry: false }
    }

    #[inline]
    pub(super) fn is_in(&self, instance: &Rc<Instance>) -> bool {
        self.instances.iter().any(|valid| Rc::ptr_eq(valid, instance))
    }

    #[inline]
    pub(super) fn exists(&self) -> bool {
        self.is_as_at_entry || !self.instances.is_empty()
    }
}

impl Datum {
    pub(super) fn new(name: Name, bytes: usize, element: usize, origin: Origin, depth: usize) -> Self {
        let block = match origin {
            Origin::Borrowed(place, address) => Some(Block::borrowed(place, address, name.clone())),
            Origin::Constant(address) => Some(Block::borrowed(Place::Host, address, name.clone())),
            Origin::Token => Some(Block::token()),
            Origin::Shape => None,
        };
        let instances = Vec::from_iter(block.map(|block| Instance::new(block, Region::ALL)));
        let valid = RegionMap::new(instances.first().cloned().map(Valid::only_in).unwrap_or_default());
        let state = State { valid, batch: None };
        Self {
            name,
            bytes,
            element,
            origin,
            frame: None,
            depth,
            named: (0, true),
            instances,
            state,
            suspended: Vec::new(),
        }
    }

    pub(super) fn set_frame(&mut self, frame: [usize; 3]) {
        self.frame = Some(frame);
        self.suspended.iter_mut().chain([&mut self.state]).for_each(|state| state.valid.restrict(frame));
    }

    /// A step's use of a region in an instance. Where that ends with the instance it is made endless, so that all the parts of a block
    /// are together the same as all of it.
    #[inline]
    pub(super) fn hold(&self, instance: &Instance, touch: Touch, region: &Region) -> Hold {
        let Some(frame) = self.frame.filter(|_| region.len() > 0) else {
            return Hold::new(&instance.block, touch, region);
        };
        let bounds = instance.bounds.within(&Region::of(frame));
        let start =
            [0, 1, 2].map(|at| if region.start[at] > bounds.start[at] { region.start[at] } else { 0 });
        let end =
            [0, 1, 2].map(|at| if region.end[at] < bounds.end[at] { region.end[at] } else { usize::MAX });
        Hold::new(&instance.block, touch, &Region { start, end })
    }

    /// The region, as [`Region::ALL`] if it is that.
    pub(super) fn normal(&self, region: Region) -> Region {
        self.frame.map_or(region, |frame| region.in_shape(frame))
    }

    pub(super) fn bytes_in(&self, region: &Region) -> usize {
        region.len().saturating_mul(self.element).min(self.bytes)
    }

    /// Why a region cannot be read, if it cannot. One that `may_be_blank` needs a value everywhere or nowhere.
    #[inline]
    pub(super) fn lack(&self, region: &Region, may_be_blank: bool) -> Option<&'static str> {
        let State { valid, batch } = &self.state;
        if valid.overlapping(region).all(|(_, valid)| valid.exists())
            || batch.as_ref().is_some_and(|batch| batch.used > 0)
        {
            return None;
        }
        if valid.overlapping(&Region::ALL).any(|(_, valid)| valid.exists())
            || may_be_blank && *region != Region::ALL
        {
            return Some("is read, but part of it was never written");
        }
        (!may_be_blank).then_some("is read, but was never written")
    }
}
