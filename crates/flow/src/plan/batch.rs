//! Relaxed access. Each task gets a part of its own in a *batch*, a block of parts that one step has set to the identity.
//!
//! A full batch is merged at once, so memory is bounded. Part `n` lies at `n` with its bits reversed. Combining the upper
//! half into the lower then pairs parts 0 and 1, 2 and 3, and so on. That is Tutti's tree, in one call for each level.

use std::sync::Arc;

use super::coherence::IfBlank;
use super::datum::{Kept, Valid};
use super::operator::{Operator, Placed};
use super::{Planner, Request};
use crate::Result;
use crate::region::Region;
use crate::run::{Block, Hold, Kind, Space, Step, Touch};

/// A batch has as many parts as fit in this, from one up to the limit. That fixes the order of a merge.
const BATCH_BYTES: usize = 256 << 10;
const MOST_PARTS: usize = 64;

pub(super) struct Batch {
    pub(super) block: Arc<Block>,
    /// The datum's instance at the same place.
    target: Kept,
    /// Whether the context chooses its tasks' GPUs. They then share it wherever they run, so that the choice changes no bit.
    is_for_any_gpu: bool,
    operator: Placed,
    /// A power of two.
    capacity: usize,
    pub(super) used: usize,
}

/// Where part `number` of so many lies.
pub(crate) fn position(number: usize, parts: usize) -> usize {
    number.reverse_bits().checked_shr(usize::BITS - parts.ilog2()).unwrap_or(0)
}

impl Batch {
    fn next_address(&self, bytes: usize) -> usize {
        self.block.address + position(self.used, self.capacity) * bytes
    }
}

impl Planner {
    /// The address of a task's part, or of all its parts, and their block. That is one of its own if the batch is on another GPU.
    pub(super) fn next_part(
        &mut self,
        index: usize,
        request: &Request<'_>,
        operator: &Operator,
        keeps: bool,
    ) -> Result<(usize, Arc<Block>)> {
        let &Request { place, parts, is_placed_automatically: is_for_any_gpu, .. } = request;
        let bytes = self.data[index].bytes;
        let fits = |batch: &&Batch| {
            keeps
                && parts == 1
                && batch.operator.is(operator)
                && batch.is_for_any_gpu == is_for_any_gpu
                && (is_for_any_gpu || batch.block.place() == place)
        };
        let open = self.data[index].state.batch.as_deref().filter(fits);
        if let Some(batch) = open.filter(|batch| batch.block.place() == place) {
            return Ok((batch.next_address(bytes), batch.block.clone()));
        }
        let (is_elsewhere, name) = (open.is_some(), &self.data[index].name);
        let operator = operator.at(place).map_err(|error| error.about(format_args!("`{name}`")))?;
        if is_elsewhere {
            let block = self.allocate(index, Space::of(place), bytes, true)?;
            self.emit(operator.identity(&self.data[index].name, &block, bytes));
            return Ok((block.address, block));
        }
        self.merge(index);
        let capacity =
            if parts > 1 { parts } else { 1 << (BATCH_BYTES / bytes.max(1)).clamp(1, MOST_PARTS).ilog2() };
        let target = Kept::new(&self.instance_for(index, place, None, false)?);
        let block = self.allocate(index, Space::of(place), capacity * bytes, true)?;
        self.emit(operator.identity(&self.data[index].name, &block, capacity * bytes));
        self.data[index].state.batch = Some(Box::new(Batch {
            block: block.clone(),
            target,
            is_for_any_gpu,
            operator,
            capacity,
            used: 0,
        }));
        Ok((block.address, block))
    }

    /// Takes back what a task was given, if that is then refused.
    pub(super) fn return_part(&mut self, index: usize, block: &Arc<Block>) {
        if self.data[index].state.batch.as_ref().is_some_and(|batch| !Arc::ptr_eq(&batch.block, block)) {
            self.give_back(block.clone());
        }
    }

    /// Notes that a task has been given its parts in this block.
    pub(super) fn count_parts(&mut self, index: usize, keeps: bool, parts: usize, block: &Arc<Block>) {
        let datum = &mut self.data[index];
        if !keeps {
            datum.state.valid.set(&Region::ALL, Valid::default());
        }
        let Some(batch) = &mut datum.state.batch else { return };
        let sent =
            (!Arc::ptr_eq(&batch.block, block)).then(|| send_part(&datum.name, batch, block, datum.bytes));
        batch.used += parts;
        let is_full = batch.used == batch.capacity;
        if let Some(step) = sent {
            self.emit(step);
            self.give_back(block.clone());
        }
        if is_full {
            self.merge(index);
        }
    }

    /// Combines a datum's open batch, if any, into its value.
    #[inline]
    pub(super) fn merge(&mut self, index: usize) {
        let Some(batch) = self.data[index].state.batch.take() else { return };
        let Batch { block, target: Kept(target), operator, capacity, used, .. } = &*batch;
        if *used > 0 {
            self.make_valid(index, target, &Region::ALL, &IfBlank::SetIdentity(operator.clone()));
            self.note_write(index, target.clone(), &Region::ALL);
            let datum = &self.data[index];
            self.emit(operator.merge(&datum.name, &target.block, block, datum.bytes, *capacity, *used));
        }
        self.give_back(block.clone());
    }
}

/// Copies a part to its place in a batch on another GPU.
fn send_part(name: &str, batch: &Batch, part: &Arc<Block>, bytes: usize) -> Step {
    // It follows the task that has written the part.
    let uses = [Hold::all(&batch.block, Touch::Share), Hold::all(part, Touch::Update)];
    let (to, from) = (batch.next_address(bytes), part.address);
    let gpu = part.gpu();
    Step::new(Kind::Copy, format!("copy a part of `{name}`"), gpu, uses, move |stream| {
        // SAFETY: the step has both blocks, and its stream is live.
        Ok(gpu.iter().try_for_each(|gpu| unsafe {
            tutti_hal::Stream::from_raw(stream).copy(gpu.device, to, from, bytes)
        })?)
    })
}
