//! Replays reduce-copies byte by byte, and finds races, strays and wrong results.

use std::collections::HashMap;

use super::Actor;
use super::recorder::ReduceCopy;
use super::scene::{Address, Buffer, Scene, Symbol};
use crate::Tuning;

#[derive(Default)]
struct Cell {
    value: Option<Symbol>,
    writer: Option<Actor>,
    readers: Vec<Actor>,
}

pub(super) struct Memory<'a> {
    scenes: &'a [Scene],
    ranks: usize,
    tuning: &'a Tuning,
    cells: HashMap<Address, Cell>,
}

impl<'a> Memory<'a> {
    pub(super) fn new(scenes: &'a [Scene], ranks: usize, tuning: &'a Tuning) -> Self {
        Self { scenes, ranks, tuning, cells: HashMap::new() }
    }

    fn buffer_bytes(&self, call: usize, rank: usize) -> [u64; 2] {
        let scene = &self.scenes[call];
        match scene.ends.last() {
            Some(total) => [*total, (scene.ends[rank] - scene.shard_start(rank)) * scene.growth()],
            None => scene.call.buffer_bytes(rank, self.ranks).unwrap_or_default(),
        }
    }

    /// Which byte of its rank's input an address is, and which of its output.
    fn offsets(&self, (buffer, offset): Address) -> [Option<u64>; 2] {
        let (Buffer::Input { call, rank } | Buffer::Output { call, rank }) = buffer else { return [None; 2] };
        let starts = self.scenes[call].addresses(call, rank, 0);
        let sizes = self.buffer_bytes(call, rank);
        [0, 1].map(|side| {
            offset.checked_sub(starts[side].1).filter(|at| starts[side].0 == buffer && *at < sizes[side])
        })
    }

    /// The cell at an address, which starts with an input's symbol or with nothing.
    fn cell(&mut self, (buffer, offset): Address) -> Result<&mut Cell, String> {
        let [in_input, in_output] = self.offsets((buffer, offset));
        let (is_inside, value) = match buffer {
            Buffer::Input { call, rank } | Buffer::Output { call, rank } => (
                in_input.or(in_output).is_some(),
                in_input.map(|offset| Symbol { call, ranks: rank..rank + 1, offset, folded: false }),
            ),
            Buffer::Inline { .. } => (offset < self.tuning.inline_room(), None),
            Buffer::Scratch { .. } => (offset < self.tuning.half, None),
        };
        if !is_inside {
            return Err(format!("byte {offset} is outside {buffer:?}"));
        }
        Ok(self.cells.entry((buffer, offset)).or_insert(Cell { value, ..Cell::default() }))
    }

    fn read(&mut self, actor: Actor, address: Address) -> Result<Symbol, String> {
        let cell = self.cell(address)?;
        if let Some(writer) = cell.writer.filter(|writer| writer.races_with(actor)) {
            return Err(format!("a read by {actor:?} races with a write by {writer:?} at {address:?}"));
        }
        cell.readers.push(actor);
        cell.value.clone().ok_or_else(|| format!("{actor:?} reads {address:?}, which nobody wrote"))
    }

    fn write(&mut self, actor: Actor, address: Address, value: Symbol) -> Result<(), String> {
        let is_only_input = matches!(self.offsets(address), [Some(_), None]);
        let cell = self.cell(address)?;
        if let Some(other) = cell.readers.iter().chain(&cell.writer).find(|other| other.races_with(actor)) {
            return Err(format!("a write by {actor:?} races with {other:?} at {address:?}"));
        }
        if is_only_input {
            return Err(format!("{actor:?} writes to {address:?}"));
        }
        *cell = Cell { value: Some(value), writer: Some(actor), readers: Vec::new() };
        Ok(())
    }

    pub(super) fn replay(&mut self, one: &ReduceCopy) -> Result<(), String> {
        for at in 0..one.len {
            let operands =
                one.sources.iter().map(|(buffer, start)| self.read(one.actor, (*buffer, start + at)));
            let operands = operands.collect::<Result<Vec<_>, _>>()?;
            let mut result = operands.first().cloned().ok_or("a reduce-copy has no source")?;
            if one.folds {
                // The executors apply the fixed tree to a reduce-copy's sources, so those must be unrounded inputs of
                // consecutive ranks.
                let first = result.ranks.start;
                let leaf =
                    |index| Symbol { ranks: first + index..first + index + 1, folded: false, ..result };
                if operands.iter().enumerate().any(|(index, operand)| *operand != leaf(index)) {
                    return Err(format!("{:?} folds {operands:?}, which is not the fixed tree", one.actor));
                }
                let size = self.scenes[result.call].call.element_bytes();
                if at == 0 && (result.offset % size != 0 || !one.len.is_multiple_of(size)) {
                    return Err(format!("{:?} folds a part of an element", one.actor));
                }
                result = Symbol { ranks: first..first + operands.len(), folded: true, ..result };
            }
            for (buffer, start) in &one.destinations {
                for to in at * one.growth..(at + 1) * one.growth {
                    self.write(one.actor, (*buffer, start + to), result.clone())?;
                }
            }
        }
        Ok(())
    }

    pub(super) fn check_outputs(&mut self) -> Result<(), String> {
        for (call, scene) in self.scenes.iter().enumerate() {
            let sizes: Vec<_> = (0..self.ranks).map(|rank| self.buffer_bytes(call, rank)[1]).collect();
            for (rank, offset) in
                sizes.into_iter().enumerate().flat_map(|(rank, size)| (0..size).map(move |at| (rank, at)))
            {
                let expected = scene.expected(call, rank, self.ranks, offset);
                let found = &self.cell(scene.addresses(call, rank, offset)[1])?.value;
                // An exclusive scan leaves the first rank's output alone.
                let is_untouched =
                    expected.ranks.is_empty() && found.as_ref().is_none_or(|found| !found.folded);
                if found.as_ref() != Some(&expected) && !is_untouched {
                    return Err(format!(
                        "byte {offset} of rank {rank}'s output holds {found:?}, not {expected:?}"
                    ));
                }
            }
        }
        Ok(())
    }
}
