//! A context's free blocks. Each keeps its history, so its next user simply follows its last.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use crate::run::{Block, Space};

/// Following a block's last user is a false dependency. So a size has up to this many free blocks, and they take turns.
const MOST_IN_TURN: usize = 16;
/// Large blocks have fewer: those that fit in this, and at least two.
const BYTES_IN_TURN: usize = 256 << 20;

#[derive(Default)]
pub(super) struct Pool(HashMap<(Space, usize), VecDeque<Arc<Block>>>);

/// There are eight sizes for each power of two.
pub(super) fn capacity_for(bytes: usize) -> usize {
    bytes.max(1).next_multiple_of((bytes.next_power_of_two() / 16).max(Block::ALIGNMENT))
}

impl Pool {
    /// A free block, if so many are free that it has had its rest.
    pub(super) fn reuse(&mut self, space: Space, capacity: usize) -> Option<Arc<Block>> {
        let free = self.0.get_mut(&(space, capacity))?;
        (free.len() >= (BYTES_IN_TURN / capacity).clamp(2, MOST_IN_TURN)).then(|| free.pop_front())?
    }

    /// Any free block of this size.
    pub(super) fn take(&mut self, space: Space, capacity: usize) -> Option<Arc<Block>> {
        self.0.get_mut(&(space, capacity))?.pop_front()
    }

    pub(super) fn bytes_in(&self, space: Space) -> usize {
        self.0
            .iter()
            .filter(|((of, _), _)| *of == space)
            .map(|((_, capacity), free)| capacity * free.len())
            .sum()
    }

    pub(super) fn take_all(&mut self, space: Space) -> Vec<Arc<Block>> {
        self.0.extract_if(|(of, _), _| *of == space).flat_map(|(_, free)| free).collect()
    }

    pub(super) fn give(&mut self, block: Arc<Block>) {
        if block.capacity > 0 {
            self.0.entry((block.space, block.capacity)).or_default().push_back(block);
        }
    }

    pub(super) fn absorb(&mut self, other: Self) {
        other.0.into_values().flatten().for_each(|block| self.give(block));
    }
}
