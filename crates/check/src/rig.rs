//! One thread's ranks, with the memory that their cases run in.
//!
//! Allocating, freeing and loading can wait for a kernel that waits for a peer. So they happen only between two
//! [`Rig::meet`]s.

use std::ops::Range;

use anyhow::{Context as _, Result, ensure};
use tutti::raw::{Allocation, Call};
use tutti::{Communicator, Config, Group, Route, UniqueId};

use crate::cuda::Graph;
use crate::memory::{Buffers, PAGE, Place, Span, allocate_symmetric};
use crate::tile::{self, GUARD, PERIOD};
use crate::trial::Part;
use crate::{Case, Kind, Team, Trial};

/// One thread's ranks: a single one, or all of them, for which it calls in groups.
pub struct Rig<'a> {
    /// The threads of the job.
    pub team: Team<'a>,
    /// The number of ranks in the job.
    pub size: usize,
    /// This thread's ranks.
    pub ranks: Range<usize>,
    /// The communicator under test, for each of them.
    pub comms: Vec<Communicator>,
    /// Where each of them works.
    pub places: Vec<Place>,
    gpu: Option<usize>,
    plain: Vec<Span>,
    symmetric: Vec<Allocation>,
    /// How much of each arena holds trials.
    used: usize,
    /// The trials so far, so that no earlier result passes for a new one.
    seed: u64,
}

impl<'a> Rig<'a> {
    /// Connects the thread's rank in `team`, or without one all `size` ranks. Each has `arena` bytes for trials.
    pub fn new(team: Team<'a>, size: usize, gpu: Option<usize>, arena: usize) -> Result<Self> {
        let ranks = team.0.map_or(0..size, |comm| comm.rank()..comm.rank() + 1);
        let places = ranks.clone().map(|_| Place::new(gpu)).collect::<Result<Vec<_>>>()?;
        let plain = places.iter().map(|place| place.allocate(arena)).collect::<Result<_>>()?;
        let (comms, symmetric) = Default::default();
        let mut rig = Self { team, size, ranks, comms, places, gpu, plain, symmetric, used: 0, seed: 0 };
        rig.connect(&Config::new()).map(|()| rig)
    }

    /// Replaces the communicator.
    pub fn connect(&mut self, config: &Config) -> Result<()> {
        self.meet()?;
        self.symmetric.clear();
        self.comms.clear();
        self.comms = match (self.team.0, self.gpu) {
            (None, None) => config.local(self.size)?,
            (None, Some(gpu)) => config.on_devices(&vec![gpu; self.size])?,
            (Some(_), gpu) => {
                let mut id = if self.ranks.start == 0 { UniqueId::new()?.to_bytes() } else { [0; 128] };
                self.team.share(&mut id)?;
                let comm = config.join(&UniqueId::from_bytes(id)?, self.ranks.start, self.size)?;
                gpu.map(|gpu| comm.attach(gpu)).transpose()?;
                vec![comm]
            }
        };
        self.meet()
    }

    /// Whether the buffers are on a GPU.
    pub fn on_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    /// Waits until no rank has work in flight.
    pub fn meet(&self) -> Result<()> {
        self.places.iter().try_for_each(Place::wait)?;
        self.team.barrier()
    }

    /// Waits for this thread's calls, and returns the communicator's error.
    pub fn finish(&self) -> Result<()> {
        self.places.iter().try_for_each(Place::wait)?;
        Ok(self.comms.iter().try_for_each(Communicator::check)?)
    }

    /// Loads a case with random data.
    pub fn load(&mut self, case: Case) -> Result<Trial> {
        let seed = self.next_seed();
        self.load_with(case, |rank| {
            tutti_reference::random(case.dtype, case.op, seed, rank, case.count.min(PERIOD))
        })
    }

    /// A number that all threads get alike, and never twice.
    pub fn next_seed(&mut self) -> u64 {
        self.seed += 1;
        self.seed
    }

    /// Loads a case, whose input on each rank repeats `tile(rank)`. It overwrites earlier trials only when the
    /// arena is full.
    pub fn load_with(&mut self, case: Case, tile: impl Fn(usize) -> Vec<u8>) -> Result<Trial> {
        if case.kind != Kind::Plain && self.symmetric.is_empty() {
            self.meet()?;
            self.symmetric = allocate_symmetric(&self.comms, self.plain[0].len(), self.on_gpu())?;
        }
        let room = (case.bytes() + 2 * GUARD.len() + 64).next_multiple_of(PAGE);
        let (needed, arena) = (if case.in_place { room } else { 2 * room }, self.plain[0].len());
        ensure!(needed <= arena, "{case:?} does not fit in the arena");
        let start = if self.used + needed > arena { 0 } else { self.used };
        self.used = start + needed;
        let carve = |index: usize, is_output: bool| {
            let rank = self.ranks.start + index;
            let arena = match (case.kind, rank) {
                (Kind::Plain, _) | (Kind::Mixed, 1) => self.plain[index],
                // SAFETY: the allocation is kept until `connect`, after which old trials are of no use.
                _ => unsafe { Span::new(self.symmetric[index].as_ptr(), arena) },
            };
            let shift = case.skew.map_or(0, |skew| (skew + 3 * rank + 5 * usize::from(is_output)) % 8);
            let at = start + usize::from(is_output) * room + shift * case.dtype.size();
            let guards = [at, at + GUARD.len() + case.bytes()].map(|at| arena.part(at, GUARD.len()));
            (arena.part(at + GUARD.len(), case.bytes()), guards)
        };
        let buffers = (0..self.places.len()).map(|index| {
            let ((input, before), (output, after)) = (carve(index, false), carve(index, !case.in_place));
            (Buffers { input, output }, [before, after].concat())
        });
        self.load_into(case, tile, buffers.collect())
    }

    /// Loads a case into the caller's buffers and guards, which come in the order of this thread's ranks.
    pub fn load_into(
        &self,
        case: Case,
        tile: impl Fn(usize) -> Vec<u8>,
        buffers: Vec<(Buffers, Vec<Span>)>,
    ) -> Result<Trial> {
        let tiles: Vec<_> = (0..self.size).map(tile).collect();
        let expected = tutti_reference::reduce(
            case.dtype,
            case.op,
            &tiles.iter().map(Vec::as_slice).collect::<Vec<_>>(),
        );
        let part = |(rank, (buffers, guards))| Part { rank, tile: Vec::clone(&tiles[rank]), buffers, guards };
        let parts: Vec<_> = self.ranks.clone().zip(buffers).map(part).collect();
        parts.iter().zip(&self.places).try_for_each(|(part, place)| part.write(place, &expected))?;
        self.meet().map(|()| Trial { case, expected, parts })
    }

    /// Makes the call that `call(index)` gives for each of this thread's ranks.
    ///
    /// # Safety
    /// As for [`Communicator::submit`].
    pub unsafe fn submit(&self, call: impl Fn(usize) -> Call) -> tutti::Result<()> {
        if self.team.0.is_some() {
            // SAFETY: passed on.
            return unsafe { self.comms[0].submit(&call(0), self.places[0].queue()) };
        }
        let mut group = Group::new();
        for (index, (comm, place)) in self.comms.iter().zip(&self.places).enumerate() {
            // SAFETY: passed on.
            unsafe { group.submit(comm, &call(index), place.queue()) }?;
        }
        group.launch()
    }

    /// Calls on some of a trial's elements.
    pub fn call(&self, trial: &Trial, elements: Range<usize>) -> tutti::Result<()> {
        // SAFETY: a trial's spans outlive every call, and are read only after waiting for the stream.
        unsafe { self.submit(|index| trial.call(index, elements.clone())) }
    }

    /// Captures what `work` enqueues, as a graph for each rank.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Vec<Graph>> {
        self.meet()?;
        self.places.iter().try_for_each(|place| place.stream()?.begin_capture())?;
        work()?;
        let graphs = self.places.iter().map(|place| place.stream()?.end_capture()).collect();
        self.meet().and(graphs)
    }

    /// Replays what [`Self::capture`] gave.
    pub fn replay(&self, graphs: &[Graph]) -> Result<()> {
        self.places.iter().zip(graphs).try_for_each(|(place, graph)| place.stream()?.replay(graph))
    }

    /// Waits for the calls, and checks the outputs, inputs and guards.
    pub fn verify(&mut self, trial: &Trial) -> Result<()> {
        self.finish()?;
        self.verify_outputs(trial, &trial.expected)
    }

    /// Checks that nothing of a trial has been written.
    pub fn verify_untouched(&mut self, trial: &Trial) -> Result<()> {
        self.verify_outputs(trial, &tile::poison(&trial.expected))
    }

    fn verify_outputs(&mut self, trial: &Trial, tile: &[u8]) -> Result<()> {
        trial
            .parts
            .iter()
            .zip(&mut self.places)
            .try_for_each(|(part, place)| part.verify(place, &trial.case, tile))
    }

    /// Makes a trial's call, checks it, and returns the route that it took.
    pub fn run(&mut self, trial: &Trial) -> Result<Route> {
        let call = || Ok(self.call(trial, 0..trial.case.count)?);
        if trial.case.graph {
            let graphs = self.capture(call)?;
            self.replay(&graphs)?;
            self.meet()?;
            self.places.iter().zip(graphs).try_for_each(|(place, graph)| place.stream()?.destroy(graph))?;
        } else {
            call()?;
        }
        self.verify(trial)?;
        self.comms[0].last_route().context("the call has no route")
    }

    /// Runs a case on random data.
    pub fn check(&mut self, case: Case) -> Result<Route> {
        self.load(case).and_then(|trial| self.run(&trial))
    }
}
