//! Allocating blocks. Where a GPU has no room, the instances that were used least recently are evicted to pinned host memory.
//!
//! An eviction waits for nothing if its block has the size that is needed: the copy is a step, which the block's next user follows.

use std::rc::{Rc, Weak};
use std::sync::{Arc, mpsc};

use super::Planner;
use super::coherence::IfBlank;
use super::datum::Instance;
use super::pool::capacity_for;
use crate::gpu::Gpu;
use crate::run::{Block, Hold, Kind, Space, Step, Touch};
use crate::{Error, ErrorKind, Result};

/// A context's memory on one GPU.
#[derive(Default)]
pub(super) struct Budget {
    /// The bytes of its blocks, free ones too.
    held: usize,
    /// What it could have held when the driver last refused.
    full_at: Option<usize>,
    /// Instances with their data and their last uses, the least recent last. One that has been used since is passed over.
    victims: Vec<(u64, usize, Weak<Instance>)>,
}

fn is_out_of_memory<T>(outcome: &Result<T>) -> bool {
    outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory)
}

impl Planner {
    /// A block that `is_scratch` holds nothing from one replay to the next, so a recording may use it for other things too.
    pub(super) fn allocate(
        &mut self,
        index: usize,
        space: Space,
        bytes: usize,
        is_scratch: bool,
    ) -> Result<Arc<Block>> {
        let capacity = capacity_for(bytes);
        let in_draft =
            self.drafts.last_mut().filter(|_| is_scratch).and_then(|draft| draft.pool.reuse(space, capacity));
        if let Some(block) = in_draft.or_else(|| self.pool.reuse(space, capacity)) {
            return Ok(block);
        }
        let block = match space {
            Space::Gpu(gpu) => self.allocate_on_gpu(Gpu::get(gpu)?, capacity, is_scratch),
            _ => Block::allocate(space, capacity)
                .or_else(|error| self.pool.take(space, capacity).ok_or(error))
                .or_else(|_| {
                    self.empty_pool(space);
                    Block::allocate(space, capacity)
                }),
        };
        block.map_err(|error| {
            error.about(format_args!("`{}` needs {bytes} bytes on {}", self.data[index].name, space.place()))
        })
    }

    pub(super) fn give_back(&mut self, block: Arc<Block>) {
        self.drafts.last_mut().map_or(&mut self.pool, |draft| &mut draft.pool).give(block);
    }

    /// It waits only for the steps that use those blocks. Others may be waiting for a task that is yet to come.
    fn empty_pool(&mut self, space: Space) {
        let (blocks, (done, is_done)) = (self.pool.take_all(space), mpsc::channel());
        let holds = blocks.iter().map(|block| Hold::all(block, Touch::Order));
        self.scheduler.submit(Step::new(
            Kind::Order,
            "free memory",
            None,
            holds,
            move |_| Ok(done.send(())?),
        ));
        // The channel closes once the step has let go of its blocks.
        if is_done.iter().count() == 0 {
            // It was stopped by a failure on a GPU, which stays noted.
            let _ = self.scheduler.wait();
        }
    }

    fn budget(&mut self, gpu: &Gpu) -> &mut Budget {
        self.budgets.entry(gpu.ordinal).or_default()
    }

    /// The most that it expects to hold.
    fn most(&mut self, gpu: &Gpu) -> usize {
        self.budget(gpu).full_at.unwrap_or(usize::MAX).min(self.memory_limit)
    }

    fn new_gpu_block(&mut self, gpu: &'static Gpu, capacity: usize) -> Result<Arc<Block>> {
        let (limit, held) = (self.memory_limit, self.budget(gpu).held);
        if held.saturating_add(capacity) > limit {
            let why = format!("the context's limit is {limit} bytes, and {held} cannot be evicted");
            return Err(Error::new(ErrorKind::OutOfMemory, why));
        }
        let mut block = Block::allocate(Space::Gpu(gpu.ordinal), capacity);
        if is_out_of_memory(&block) {
            gpu.release_memory();
            block = Block::allocate(Space::Gpu(gpu.ordinal), capacity);
        }
        if is_out_of_memory(&block) {
            self.budget(gpu).full_at = Some(held + gpu.free_bytes()?);
        }
        block.inspect(|_| self.budget(gpu).held += capacity)
    }

    fn allocate_on_gpu(
        &mut self,
        gpu: &'static Gpu,
        capacity: usize,
        is_scratch: bool,
    ) -> Result<Arc<Block>> {
        let space = Space::Gpu(gpu.ordinal);
        if self.budget(gpu).held.saturating_add(capacity) <= self.most(gpu) {
            let block = self.new_gpu_block(gpu, capacity);
            if !is_out_of_memory(&block) {
                return block;
            }
        }
        if let Some(block) =
            self.drafts.last_mut().filter(|_| is_scratch).and_then(|draft| draft.pool.take(space, capacity))
        {
            return Ok(block);
        }
        loop {
            if let Some(block) = self.pool.take(space, capacity) {
                return Ok(block);
            }
            let (free, most) = (self.pool.bytes_in(space), self.most(gpu));
            let could_fit = capacity <= most;
            if could_fit
                && (self.budget(gpu).held - free).saturating_add(capacity) > most
                && self.evict_one(gpu)?
            {
                continue;
            }
            if free > 0 {
                self.empty_pool(space);
                self.budget(gpu).held -= free;
                gpu.release_memory();
            }
            let block = self.new_gpu_block(gpu, capacity);
            if !(could_fit && is_out_of_memory(&block) && self.evict_one(gpu)?) {
                return block;
            }
        }
    }

    /// Returns whether there was an instance that neither the present task nor a recording needs.
    fn evict_one(&mut self, gpu: &'static Gpu) -> Result<bool> {
        let Some((index, victim)) = self.next_victim(gpu).or_else(|| self.list_victims(gpu)) else {
            return Ok(false);
        };
        // It happens now, even within a recording.
        let drafts = std::mem::take(&mut self.drafts);
        let swap_states = |planner: &mut Self| {
            let datum = &mut planner.data[index];
            datum.suspended.iter_mut().take(1).for_each(|outside| std::mem::swap(outside, &mut datum.state));
        };
        swap_states(self);
        let evicted = self.evict(index, &victim, gpu);
        swap_states(self);
        self.drafts = drafts;
        evicted.map(|()| true)
    }

    fn next_victim(&mut self, gpu: &Gpu) -> Option<(usize, Rc<Instance>)> {
        let victims = &mut self.budgets.get_mut(&gpu.ordinal)?.victims;
        std::iter::from_fn(|| victims.pop()).find_map(|(last_use, index, victim)| {
            let is_listed = |victim: &Rc<Instance>| {
                self.data
                    .get(index)
                    .is_some_and(|datum| datum.instances.iter().any(|own| Rc::ptr_eq(own, victim)))
            };
            victim
                .upgrade()
                .filter(|victim| victim.may_go() && victim.last_use.get() == last_use && is_listed(victim))
                .map(|victim| (index, victim))
        })
    }

    /// Returns the first.
    fn list_victims(&mut self, gpu: &Gpu) -> Option<(usize, Rc<Instance>)> {
        let all = self
            .data
            .iter()
            .flat_map(|(index, datum)| datum.instances.iter().map(move |instance| (index, instance)));
        let idle = all.filter(|(_, instance)| {
            instance.block.space == Space::Gpu(gpu.ordinal) && instance.last_use.get() < self.tasks
        });
        let mut victims = Vec::from_iter(
            idle.map(|(index, instance)| (instance.last_use.get(), index, Rc::downgrade(instance))),
        );
        victims.sort_by_key(|(last_use, ..)| std::cmp::Reverse(*last_use));
        self.budget(gpu).victims = victims;
        self.next_victim(gpu)
    }

    fn evict(&mut self, index: usize, victim: &Rc<Instance>, gpu: &Gpu) -> Result<()> {
        let cells = self.held_only_by(index, victim);
        if !cells.is_empty() {
            let is_home = |other: &&Rc<Instance>| {
                matches!(other.block.space, Space::Pinned(_)) && other.bounds.contains(&victim.bounds)
            };
            let home = match self.data[index].instances.iter().find(is_home) {
                Some(home) => home.clone(),
                None => self.new_instance(index, Space::Pinned(gpu.ordinal), victim.bounds, true)?,
            };
            cells.iter().for_each(|cell| self.make_valid(index, &home, cell, &IfBlank::Leave));
        }
        self.remove_instance(index, victim);
        Ok(())
    }
}
