//! Turns each task into a step, after the copies and merges that give it valid data at its place.
//!
//! - `request` is a task, `task` checks and submits it, and `slot` is what it is given. `placement` chooses its GPU if asked to.
//! - `datum` knows which instances are valid, and `coherence` has them `copy` what they lack.
//! - `memory` allocates and evicts, and `pool` has the free blocks.
//! - `batch` holds the parts of relaxed tasks, which an `operator` merges.
//! - `draft` is a recording in the making, and `control` makes a loop or a branch of one.
//! - `freeze` lends data out, and `drawing` is a picture of the tasks.

mod batch;
mod coherence;
mod control;
mod copy;
mod datum;
mod draft;
mod drawing;
mod freeze;
mod memory;
mod operator;
mod placement;
mod pool;
mod request;
mod slot;
mod task;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use batch::Batch;
pub(crate) use batch::position;
use datum::Datum;
pub(crate) use datum::{Handle, Origin};
use draft::Draft;
pub(crate) use draft::Recorded;
use drawing::Drawing;
use memory::Budget;
pub(crate) use operator::{Custom, Operator};
use placement::Placement;
use pool::Pool;
pub(crate) use request::{Mode, Request, Use, Window};
use slab::Slab;
pub(crate) use slot::Slot;
use tutti::Communicator;

use crate::gpu::Gpu;
use crate::region::Region;
use crate::run::{Block, Name, Scheduler, Step};
use crate::{Error, Place, Result};

/// What a [`Config`](crate::Config) has.
#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub(crate) threads: Option<usize>,
    pub(crate) draws: bool,
    pub(crate) traces: bool,
    pub(crate) memory_limit: Option<usize>,
    pub(crate) gpus: Option<Vec<usize>>,
}

pub(crate) struct Planner {
    /// It comes first, so that it has waited for all steps before any block is dropped.
    scheduler: Scheduler,
    /// Those so far, refused ones too.
    tasks: u64,
    data: Slab<Datum>,
    /// The data whose last handle has gone. It also tells this context's handles from others'.
    dropped: Rc<RefCell<Vec<usize>>>,
    pool: Pool,
    /// For each GPU.
    memory_limit: usize,
    budgets: HashMap<usize, Budget>,
    placement: Placement,
    /// Collectives take turns on a token, so that every rank makes them in one order. Ranks on other GPUs may be peers, which
    /// wait for each other, so each GPU has its own. Communicators with no GPU share that of the first.
    collectives: Vec<(Option<usize>, Arc<Block>)>,
    /// The rank that makes its calls on each of those tokens, for each communicator by its hash.
    callers: HashMap<(usize, u64), usize>,
    /// The outermost comes first.
    drafts: Vec<Draft>,
    /// Each datum that is lent out, which part of it, and whether only to be read.
    frozen: Vec<(usize, Region, bool)>,
    drawing: Option<Drawing>,
}

impl Planner {
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        Ok(Self {
            scheduler: Scheduler::new(settings.threads, settings.traces)?,
            tasks: 0,
            data: Slab::new(),
            dropped: Rc::default(),
            pool: Pool::default(),
            memory_limit: settings.memory_limit.unwrap_or(usize::MAX),
            budgets: HashMap::new(),
            placement: Placement::among(settings.gpus.clone()),
            collectives: vec![(None, Block::token())],
            callers: HashMap::new(),
            drafts: Vec::new(),
            frozen: Vec::new(),
            drawing: settings.draws.then(Drawing::default),
        })
    }

    pub(crate) fn declare(&mut self, name: Name, bytes: usize, element: usize, origin: Origin) -> Rc<Handle> {
        self.collect();
        let depth = if origin == Origin::Shape { self.drafts.len() } else { 0 };
        let index = self.data.insert(Datum::new(name.clone(), bytes, element, origin, depth));
        let handle = Rc::new(Handle { name, index, dropped: self.dropped.clone() });
        if let Some(draft) = self.drafts.last_mut().filter(|_| depth > 0) {
            draft.locals.push(Rc::downgrade(&handle));
        }
        handle
    }

    #[inline]
    fn owns(&self, handle: &Handle) -> bool {
        Rc::ptr_eq(&handle.dropped, &self.dropped)
    }

    fn collectives_token(&mut self, comm: &Communicator) -> Result<Arc<Block>> {
        let (gpu, (first, _)) = (comm.device(), &mut self.collectives[0]);
        *first = first.or(gpu);
        let known = self.collectives.iter().position(|(other, _)| gpu.is_none() || *other == gpu);
        self.collectives.extend(known.is_none().then(|| (gpu, Block::token())));
        let token = known.unwrap_or(self.collectives.len() - 1);
        let rank = comm.rank();
        let first = *self.callers.entry((token, comm.hash())).or_insert(rank);
        if first != rank {
            let why = format!(
                "ranks {first} and {rank} would wait for each other in one context; give each a context, or a GPU of its own"
            );
            return Err(Error::refusal(why));
        }
        Ok(self.collectives[token].1.clone())
    }

    #[inline]
    fn emit(&mut self, step: Step) {
        match self.drafts.last_mut() {
            Some(draft) => draft.steps.push(step),
            None => self.scheduler.submit(step),
        }
    }

    /// Retires the data that have no handle left. While recording, those from outside have to wait.
    fn collect(&mut self) {
        if self.dropped.borrow().is_empty() {
            return;
        }
        for index in self.dropped.take() {
            let depth = self.drafts.len();
            if let Some(draft) = self.drafts.last_mut().filter(|_| self.data[index].depth < depth) {
                draft.postponed.push(index);
                continue;
            }
            self.write_back(index);
            let Datum { instances, state, frame, .. } = self.data.remove(index);
            instances.iter().for_each(|instance| self.give_back_instance(instance, frame.is_some()));
            state.batch.into_iter().for_each(|batch| self.give_back(batch.block));
            self.drawing.iter_mut().for_each(|drawing| drawing.forget(index));
        }
    }

    pub(crate) fn wait(&mut self) -> Result<()> {
        self.refuse_while_recording("wait")?;
        self.collect();
        self.scheduler.wait()
    }

    pub(crate) fn set_fetching(&mut self, is_fetching: bool) {
        // Other data's write-backs must not hold a fetch up.
        self.collect();
        self.scheduler.is_fetching = is_fetching;
    }

    pub(crate) fn failure(&self) -> Result<()> {
        self.scheduler.failure()
    }

    pub(crate) fn finalize(mut self) -> Result<()> {
        let all: Vec<_> = self.data.iter().map(|(index, _)| index).collect();
        all.into_iter().for_each(|index| self.write_back(index));
        self.scheduler.wait().map_err(|error| error.spoiling(self.scheduler.spoiled_data()))
    }

    pub(crate) fn refuse_while_recording(&self, verb: &str) -> Result<()> {
        if self.is_recording() {
            return Err(Error::refusal(format!("a context cannot {verb} while it records")));
        }
        Ok(())
    }

    pub(crate) fn trace(&mut self) -> Result<String> {
        self.refuse_while_recording("wait")?;
        // The trace of a failure is of use too.
        let _ = self.wait();
        let why = || Error::refusal("the context keeps no trace; ask for one with `Config::trace`");
        self.scheduler.environment().trace.as_ref().ok_or_else(why)?.json()
    }

    /// Fails the context, for a task that was submitted only in part.
    pub(crate) fn fail(&self, error: Error) {
        self.scheduler.fail(error);
    }

    pub(crate) fn dot(&self) -> Result<String> {
        let why = || Error::refusal("the context keeps no picture; ask for one with `Config::draw`");
        self.drawing.as_ref().map(Drawing::dot).ok_or_else(why)
    }
}

pub(crate) fn gpu_of(place: Place) -> Result<Option<&'static Gpu>> {
    match place {
        Place::Host => Ok(None),
        Place::Gpu(ordinal) => Gpu::get(ordinal).map(Some),
    }
}
