//! Recorded steps, ready to be submitted again and again.
//!
//! A step's *stage* counts the changes of place on the longest path to it. A GPU's steps of one stage become one CUDA
//! graph, and the host's stay as they are. So a failure on the host still stops what depends on it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::history::History;
use super::{Block, Hold, Kind, Scheduler, Step, Touch, Work};
use crate::gpu::{Gpu, Graph, Mark, StreamPool};
use crate::region::{Region, RegionMap};
use crate::{Few, Result, lock};

/// Each step's work is shared with its replays.
#[derive(Default)]
pub(crate) struct Program(Vec<(Step, Arc<Mutex<Work<'static>>>)>);

pub(super) struct Staged {
    pub(super) step: Step,
    /// The stage, and the GPU.
    key: (usize, Option<usize>),
    number: usize,
    after: Vec<usize>,
}

impl Program {
    /// This runs the bodies of the GPU steps.
    pub(crate) fn new(steps: Vec<Step>) -> Result<Self> {
        let mut staged = stage(steps);
        staged.sort_by_key(|staged| staged.key);
        let mut program = Vec::new();
        let mut rest = staged.into_iter().peekable();
        while let Some(first) = rest.next() {
            let mut step = match (first.step.gpu, first.key) {
                (None, _) => first.step,
                (Some(gpu), key) => {
                    let same = std::iter::from_fn(|| rest.next_if(|next| next.key == key));
                    capture(gpu, [first].into_iter().chain(same).collect())?
                }
            };
            // Two replays never run one step at once, so its lock is always free.
            step.uses.push(Hold::all(&Block::token(), Touch::Order));
            let work = std::mem::replace(&mut step.work, Box::new(|_| Ok(())));
            program.push((step, Arc::new(Mutex::new(work))));
        }
        Ok(Self(program))
    }

    pub(crate) fn submit(&self, scheduler: &mut Scheduler) {
        for (Step { kind, name, gpu, uses, comms, .. }, work) in &self.0 {
            let work = work.clone();
            let step = Step::new(*kind, name.clone(), *gpu, uses.clone(), move |stream| lock(&work)(stream));
            scheduler.submit(Step { comms: comms.clone(), ..step });
        }
    }

    /// Has its steps follow only each other, from a fresh start. Some other step must hold their memory.
    pub(super) fn isolate(&mut self) {
        let mut tokens = HashMap::new();
        for hold in self.0.iter_mut().flat_map(|(step, _)| &mut step.uses) {
            // The map keeps the old block, so that no new one takes its address.
            let (_, token) = tokens
                .entry(Arc::as_ptr(&hold.block))
                .or_insert_with(|| (hold.block.clone(), Block::token()));
            hold.block = token.clone();
        }
    }

    /// Drops it once the GPUs are done with its replays, since what its bodies own may be their memory.
    pub(crate) fn retire(self, scheduler: &mut Scheduler) {
        let on_gpus = self.0.iter().filter(|(step, _)| step.gpu.is_some());
        let turns: Vec<_> = on_gpus.filter_map(|(step, _)| step.uses.last().cloned()).collect();
        if !turns.is_empty() {
            scheduler.submit(Step::new(Kind::Order, "drop a recording", None, turns, move |_| {
                let _ = &self;
                Ok(())
            }));
        }
    }
}

pub(super) fn stage(steps: Vec<Step>) -> Vec<Staged> {
    let (mut staged, mut histories) = (Vec::<Staged>::new(), HashMap::<_, RegionMap<History<usize>>>::new());
    for (number, step) in steps.into_iter().enumerate() {
        let gpu = step.gpu.map(|gpu| gpu.ordinal);
        let mut after = Vec::new();
        for hold in &step.uses {
            let history = histories.entry(Arc::as_ptr(&hold.block)).or_default();
            history.enter(hold.region(), &number, hold.touch.is_exclusive(), &mut after, |_| ());
        }
        let stages =
            after.iter().map(|earlier| staged[*earlier].key).map(|key| key.0 + usize::from(key.1 != gpu));
        staged.push(Staged { step, key: (stages.max().unwrap_or(0), gpu), number, after });
    }
    staged
}

/// Puts the steps of one GPU in the streams of a capture.
pub(super) fn issue(
    gpu: &'static Gpu,
    members: &mut [Staged],
    streams: &mut StreamPool,
    start: &Arc<Mark>,
) -> Result<()> {
    let mut marks = HashMap::new();
    for Staged { step, number, after, .. } in members {
        let mut after: Few<_> = after.iter().filter_map(|earlier| marks.get(earlier).cloned()).collect();
        after.extend(after.is_empty().then(|| start.clone()));
        let mut outcome = Ok(());
        marks.insert(*number, streams.issue(gpu, step.role(), after, |stream| outcome = step.run(stream))?);
        outcome?;
    }
    Ok(())
}

/// The uses of one step that stands for several in a row.
pub(super) fn joined<'a>(holds: impl Iterator<Item = &'a Hold>) -> Few<Hold> {
    let (mut blocks, mut places) = (Vec::<(_, RegionMap<Option<Touch>>)>::new(), HashMap::new());
    for hold in holds {
        let place = *places.entry(Arc::as_ptr(&hold.block)).or_insert(blocks.len());
        blocks.extend((place == blocks.len()).then(|| (&hold.block, RegionMap::default())));
        blocks[place].1.change(hold.region(), |touch| {
            *touch = Some(touch.map_or(hold.touch, |earlier| earlier.then(hold.touch)))
        });
    }
    let mut all = Few::new();
    for (block, touches) in &blocks {
        all.extend(
            touches
                .overlapping(&Region::ALL)
                .filter_map(|(cell, touch)| Some(Hold::new(block, (*touch)?, &cell))),
        );
    }
    all
}

/// One step that does the work of all.
fn capture(gpu: &'static Gpu, mut members: Vec<Staged>) -> Result<Step> {
    let graph = Graph::capture(gpu, |streams, start| issue(gpu, &mut members, streams, start))?;
    let uses = joined(members.iter().flat_map(|member| &member.step.uses));
    let comms = members.iter().flat_map(|member| member.step.comms.clone()).collect();
    let name = format!("the graph from `{}` on", members[0].step.name);
    let launch = move |stream| {
        // What the bodies own lasts as long as the graph.
        let _ = &members;
        // SAFETY: the step has the uses of all its members.
        Ok(unsafe { graph.launch(stream) }?)
    };
    Ok(Step { comms, ..Step::new(Kind::Task, name, Some(gpu), uses, launch) })
}
