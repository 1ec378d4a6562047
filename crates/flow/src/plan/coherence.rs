//! Finding an instance for a use, and bringing the value into it.

use std::rc::Rc;

use super::copy::copy;
use super::datum::{Instance, Kept, Valid};
use super::operator::Placed;
use super::slot::{is_contiguous, strides_of};
use super::{Origin, Planner, Window};
use crate::region::Region;
use crate::run::{Hold, Kind, Space, Step, Touch};
use crate::{Few, Place, Result};

/// Up to so many are searched for the largest.
const FEW_INSTANCES: usize = 32;

/// What becomes of a region that is needed, and has no value.
#[derive(Clone)]
pub(super) enum IfBlank {
    Refuse,
    Leave,
    SetIdentity(Placed),
}

impl Planner {
    /// An instance at a place that holds a window or all, whether or not its contents are valid. Taking the largest lets smaller ones go.
    pub(super) fn instance_for(
        &mut self,
        index: usize,
        place: Place,
        window: Option<&Window>,
        is_contiguous_needed: bool,
    ) -> Result<Rc<Instance>> {
        let datum = &self.data[index];
        let region = window.map_or(Region::ALL, |window| datum.normal(window.region));
        let serves = |instance: &&Rc<Instance>| {
            let lies_end_to_end = |window: &Window| {
                is_contiguous(
                    window.region.extent(),
                    strides_of(instance.bounds.within(&Region::of(window.frame)).extent()),
                )
            };
            instance.block.place() == place
                && instance.bounds.contains(&region)
                && window.is_none_or(|window| !is_contiguous_needed || lies_end_to_end(window))
        };
        // One that is valid spares the search among all of a matrix's tiles.
        let valid = datum
            .state
            .valid
            .overlapping(&region)
            .next()
            .and_then(|(_, valid)| valid.instances.iter().find(serves));
        let largest =
            || datum.instances.iter().rev().filter(serves).max_by_key(|instance| instance.bounds.len());
        let instance = match valid
            .filter(|valid| valid.bounds == Region::ALL || datum.instances.len() > FEW_INSTANCES)
            .or_else(largest)
        {
            Some(instance) => instance.clone(),
            None => {
                let room = window
                    .filter(|_| !is_contiguous_needed)
                    .map_or(region, |window| datum.normal(window.room));
                self.new_instance(index, Space::of(place), room, room == region)?
            }
        };
        self.note_use(&instance);
        Ok(instance)
    }

    /// Unless its first use `fills` it, the rest may come to hold values from outside a recording, so it cannot be that one's scratch.
    pub(super) fn new_instance(
        &mut self,
        index: usize,
        space: Space,
        bounds: Region,
        fills: bool,
    ) -> Result<Rc<Instance>> {
        let datum = &self.data[index];
        let block =
            self.allocate(index, space, datum.bytes_in(&bounds), fills && datum.depth == self.drafts.len())?;
        let instance = Instance::new(block, bounds);
        self.data[index].instances.push(instance.clone());
        Ok(instance)
    }

    #[inline]
    pub(super) fn note_use(&mut self, instance: &Rc<Instance>) {
        instance.last_use.set(self.tasks);
        if let Some(draft) = self.drafts.last_mut() {
            draft.kept.entry(Rc::as_ptr(instance)).or_insert_with(|| Kept::new(instance));
        }
    }

    /// Brings the value of a region into an instance.
    #[inline]
    pub(super) fn make_valid(
        &mut self,
        index: usize,
        instance: &Rc<Instance>,
        region: &Region,
        if_blank: &IfBlank,
    ) {
        if !self.data[index].state.valid.overlapping(region).all(|(_, valid)| valid.is_in(instance)) {
            self.fill(index, instance, region, if_blank);
        }
    }

    fn fill(&mut self, index: usize, instance: &Rc<Instance>, region: &Region, if_blank: &IfBlank) {
        let datum = &self.data[index];
        let missing = datum.state.valid.overlapping(region).filter(|(_, valid)| !valid.is_in(instance));
        for (cell, valid) in Few::from_iter(missing.map(|(cell, valid)| (datum.normal(cell), valid.clone())))
        {
            if let Some(draft) = self.drafts.last_mut().filter(|_| valid.is_as_at_entry) {
                draft.need(index, instance, cell, if_blank);
                continue;
            }
            let datum = &mut self.data[index];
            let speed = |source: &&Rc<Instance>| {
                (
                    source.block.place() == instance.block.place(),
                    matches!(source.block.space, Space::Gpu(_)),
                    source.block.space != Space::Pageable,
                )
            };
            let step = match (valid.instances.iter().max_by_key(speed), if_blank) {
                (Some(source), _) => {
                    instance.ready.set(instance.ready.get().max(source.ready.get()));
                    copy(datum, instance, source, &cell)
                }
                (None, IfBlank::SetIdentity(operator)) => {
                    operator.identity(&datum.name, &instance.block, datum.bytes)
                }
                // A failure that the block's last data met must not stop this one's tasks.
                (None, _) => {
                    let step = overwrite("clear a block", datum.hold(instance, Touch::Overwrite, &cell));
                    self.emit(step);
                    continue;
                }
            };
            datum.state.valid.change(&cell, |valid| valid.instances.push(instance.clone()));
            self.emit(step);
        }
    }

    #[inline]
    pub(super) fn note_write(&mut self, index: usize, instance: Rc<Instance>, region: &Region) {
        self.data[index].state.valid.set(region, Valid::only_in(instance));
    }

    /// The cells whose value would go with an instance.
    pub(super) fn held_only_by(&self, index: usize, instance: &Rc<Instance>) -> Few<Region> {
        let cells = self.data[index].state.valid.overlapping(&instance.bounds);
        cells
            .filter(|(_, valid)| valid.instances.len() == 1 && valid.is_in(instance))
            .map(|(cell, _)| cell)
            .collect()
    }

    /// Drops an instance, whose values must be elsewhere too.
    pub(super) fn remove_instance(&mut self, index: usize, instance: &Rc<Instance>) {
        let datum = &mut self.data[index];
        datum
            .state
            .valid
            .change(&instance.bounds, |valid| valid.instances.retain(|other| !Rc::ptr_eq(other, instance)));
        datum.instances.retain(|other| !Rc::ptr_eq(other, instance));
        self.give_back_instance(instance, self.data[index].frame.is_some());
    }

    /// Drops the instances that a new one at their place contains.
    pub(super) fn absorb_smaller(&mut self, index: usize, larger: &Rc<Instance>) {
        let is_smaller = |other: &&Rc<Instance>| {
            other.may_go()
                && other.block.space == larger.block.space
                && other.bounds != larger.bounds
                && larger.bounds.contains(&other.bounds)
        };
        for smaller in Vec::from_iter(self.data[index].instances.iter().filter(is_smaller).cloned()) {
            for cell in self.held_only_by(index, &smaller) {
                self.make_valid(index, larger, &cell, &IfBlank::Leave);
            }
            self.remove_instance(index, &smaller);
        }
    }

    /// The regions of the block's next data will be other ones. So if it `was_split`, a step that follows all its users comes between.
    pub(super) fn give_back_instance(&mut self, instance: &Instance, was_split: bool) {
        let block = &instance.block;
        if was_split && block.capacity > 0 {
            self.emit(overwrite("free a block", Hold::all(block, Touch::Overwrite)));
        }
        self.give_back(block.clone());
    }

    pub(super) fn write_back(&mut self, index: usize) {
        if let Origin::Borrowed(..) = self.data[index].origin {
            self.merge(index);
            self.make_valid(index, &self.data[index].instances[0].clone(), &Region::ALL, &IfBlank::Leave);
        }
    }
}

/// A step with no work, at its block's place.
fn overwrite(name: &'static str, hold: Hold) -> Step {
    Step::new(Kind::Order, name, hold.block.gpu(), [hold], |_| Ok(()))
}
