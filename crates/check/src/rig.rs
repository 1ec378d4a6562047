//! One thread's ranks, with the memory that their cases run in.
//!
//! Allocating, freeing and loading can wait for a kernel that waits for a peer. So they happen only between two
//! [`Rig::meet`]s.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context as _, Result, ensure};
use tutti::raw::{Allocation, Call};
use tutti::{Communicator, Config, Route, UniqueId};

use crate::cuda::Graph;
use crate::memory::{Buffers, PAGE, Place, Span, allocate_symmetric};
use crate::{Arguments, Case, Kind, Part, Team, Variant, custom_sum, submit};

/// A case whose inputs are written, and whose outputs are poisoned.
pub struct Trial {
    /// What it is.
    pub case: Case,
    /// One for each of the thread's ranks.
    pub parts: Vec<Part>,
}

impl Trial {
    /// [`Arguments::part`] for the thread's rank number `index`.
    pub fn call(&self, index: usize, elements: Range<usize>) -> Call<'_> {
        self.parts[index].arguments.part(elements)
    }
}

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
    /// The GPU of every rank of the job, or none.
    gpus: Vec<usize>,
    /// The size of each rank's memory of each kind, which is allocated when it is first needed.
    arena: usize,
    private: HashMap<Kind, Vec<Span>>,
    symmetric: Vec<Allocation>,
    /// How much of each arena holds trials.
    used: usize,
    /// The trials so far, so that no earlier result passes for a new one.
    seed: u64,
}

impl<'a> Rig<'a> {
    /// Connects the thread's rank in `team`, or without one all `size` ranks. Each has `arena` bytes for trials.
    /// Ranks take the `gpus` in turn, and run on the CPU if there are none.
    pub fn new(team: Team<'a>, size: usize, gpus: &[usize], arena: usize) -> Result<Self> {
        let ranks = team.0.map_or(0..size, |comm| comm.rank()..comm.rank() + 1);
        let gpus: Vec<_> = gpus.iter().copied().cycle().take(size).collect();
        let places =
            ranks.clone().map(|rank| Place::new(gpus.get(rank).copied())).collect::<Result<Vec<_>>>()?;
        let mut rig = Self {
            team,
            size,
            ranks,
            comms: Default::default(),
            places,
            gpus,
            arena,
            private: Default::default(),
            symmetric: Default::default(),
            used: 0,
            seed: 0,
        };
        rig.connect(&Config::new()).map(|()| rig)
    }

    /// Replaces the communicator.
    pub fn connect(&mut self, config: &Config) -> Result<()> {
        self.meet()?;
        self.symmetric.clear();
        self.comms.clear();
        self.comms = match (self.team.0, self.gpus.get(self.ranks.start)) {
            (None, None) => config.local(self.size)?,
            (None, Some(_)) => config.on_devices(&self.gpus)?,
            (Some(_), gpu) => {
                let mut id = if self.ranks.start == 0 { UniqueId::new()?.to_bytes() } else { [0; 128] };
                self.team.share(&mut id)?;
                let comm = config.join(&UniqueId::from_bytes(id)?, self.ranks.start, self.size)?;
                gpu.map(|gpu| comm.attach(*gpu)).transpose()?;
                vec![comm]
            }
        };
        self.meet()
    }

    /// Whether the buffers are on a GPU.
    pub fn on_gpu(&self) -> bool {
        !self.gpus.is_empty()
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
        self.load_with(case, |rank, shard| case.random_tile(seed << 8 | shard as u64, rank))
    }

    /// A number that all threads get alike, and never twice.
    pub fn next_seed(&mut self) -> u64 {
        self.seed += 1;
        self.seed
    }

    /// How much of an arena a case takes.
    pub fn room_for(case: &Case, ranks: usize) -> usize {
        (Arguments::room(case, ranks) + 64).next_multiple_of(PAGE) * if case.in_place { 1 } else { 2 }
    }

    /// The arenas of this thread's ranks.
    pub fn arenas(&mut self, kind: Kind) -> Result<Vec<Span>> {
        let private = if kind.needs_gpu() { kind } else { Kind::Plain };
        if kind != Kind::Symmetric && !self.private.contains_key(&private) {
            self.meet()?;
            let arenas = self.places.iter().map(|place| place.allocate_as(kind, self.arena));
            self.private.insert(private, arenas.collect::<Result<_>>()?);
        }
        if matches!(kind, Kind::Symmetric | Kind::Mixed) && self.symmetric.is_empty() {
            self.meet()?;
            self.symmetric = allocate_symmetric(&self.comms, self.arena, self.on_gpu())?;
        }
        let arena = |(index, rank): (usize, usize)| {
            if kind != Kind::Symmetric && (kind != Kind::Mixed || rank == 1) {
                return self.private[&private][index];
            }
            // SAFETY: the allocation is kept until `connect`, after which old trials are of no use.
            unsafe { Span::new(self.symmetric[index].as_ptr(), self.arena) }
        };
        Ok(self.ranks.clone().enumerate().map(arena).collect())
    }

    /// Loads a case in which each shard of each input repeats `tile(rank, shard)`. It overwrites earlier trials
    /// only when the arena is full.
    pub fn load_with(&mut self, case: Case, tile: impl Fn(usize, usize) -> Vec<u8>) -> Result<Trial> {
        let needed = Self::room_for(&case, self.size);
        let room = Arguments::room(&case, self.size);
        ensure!(needed <= self.arena, "{case:?} does not fit in the arena");
        let start = if self.used + needed > self.arena { 0 } else { self.used };
        self.used = start + needed;
        let rooms = self.arenas(case.kind)?.into_iter().zip(self.ranks.clone()).map(|(arena, rank)| {
            let [input, output] = [0, usize::from(!case.in_place)].map(|second| {
                let shift = case.skew.map_or(0, |skew| (skew + 3 * rank + 5 * second) % 8);
                arena.part(start + second * needed / 2 + shift * case.dtypes()[second].size(), room)
            });
            Buffers { input, output }
        });
        self.load_into(case, tile, rooms.collect())
    }

    /// Loads a case into room that the caller has for each of this thread's ranks.
    pub fn load_into(
        &self,
        case: Case,
        tile: impl Fn(usize, usize) -> Vec<u8>,
        rooms: Vec<Buffers>,
    ) -> Result<Trial> {
        let part = |(rank, room)| Part::new(&case, rank, self.size, room, &tile);
        let mut parts: Vec<_> = self.ranks.clone().zip(rooms).map(part).collect();
        if case.variant == Variant::Custom {
            self.meet()?;
            for (part, comm) in parts.iter_mut().zip(&self.comms) {
                part.arguments.operator = Some(custom_sum(comm)?);
            }
        }
        parts.iter().zip(&self.places).try_for_each(|(part, place)| part.write(place))?;
        self.meet().map(|()| Trial { case, parts })
    }

    /// Makes the call that `call(index)` gives for each of this thread's ranks.
    ///
    /// # Safety
    /// As for [`Communicator::submit`].
    pub unsafe fn submit<'c>(&self, call: impl Fn(usize) -> Call<'c>) -> tutti::Result<()> {
        if self.team.0.is_some() {
            // SAFETY: passed on.
            return unsafe { self.comms[0].submit(&call(0), self.places[0].queue()) };
        }
        // SAFETY: passed on.
        unsafe { self.submit_all(|index| [call(index)]) }
    }

    /// The same for any number of calls for each, which are grouped.
    ///
    /// # Safety
    /// As for [`Communicator::submit`].
    pub unsafe fn submit_all<'c, I: IntoIterator<Item = Call<'c>>>(
        &self,
        calls: impl Fn(usize) -> I,
    ) -> tutti::Result<()> {
        let ranks = self.comms.iter().zip(&self.places).enumerate();
        let calls = ranks.flat_map(|(index, (comm, place))| {
            calls(index).into_iter().map(move |call| (comm, call, place.queue()))
        });
        // SAFETY: passed on.
        unsafe { submit(&calls.collect::<Vec<_>>(), self.team.0.is_none()) }
    }

    /// Makes the whole calls of some trials together.
    pub fn call_all(&self, trials: &[&Trial]) -> tutti::Result<()> {
        let calls = |index: usize| trials.iter().map(move |trial| trial.parts[index].arguments.calls());
        // SAFETY: a trial's spans outlive every call, and are read only after waiting for the stream.
        unsafe {
            self.submit_all(|index| calls(index).flat_map(|(call, more)| [call].into_iter().chain(more)))
        }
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

    /// Counts what is wrong in and around this thread's buffers. Unless `was_called`, nothing may have changed.
    pub fn count_wrong(&mut self, trial: &Trial, was_called: bool) -> Result<u64> {
        trial
            .parts
            .iter()
            .zip(&mut self.places)
            .map(|(part, place)| part.count_wrong(place, was_called))
            .sum()
    }

    /// Waits for the calls, and checks the outputs, inputs and guards.
    pub fn verify(&mut self, trial: &Trial) -> Result<()> {
        self.finish()?;
        let wrong = self.count_wrong(trial, true)?;
        ensure!(wrong == 0, "ranks {:?} have {wrong} wrong values after {:?}", self.ranks, trial.case);
        Ok(())
    }

    /// Checks that nothing of a trial has been written.
    pub fn verify_untouched(&mut self, trial: &Trial) -> Result<()> {
        let changed = self.count_wrong(trial, false)?;
        ensure!(changed == 0, "ranks {:?} have {changed} changed bytes in {:?}", self.ranks, trial.case);
        Ok(())
    }

    /// Makes a trial's call, and waits for it.
    pub fn make(&self, trial: &Trial) -> Result<()> {
        self.make_with(trial.case.graph, || Ok(self.call_all(&[trial])?))
    }

    /// The same for any call, which may be replayed from a graph.
    pub fn make_with(&self, in_graph: bool, call: impl FnOnce() -> Result<()>) -> Result<()> {
        if in_graph {
            let graphs = self.capture(call)?;
            self.replay(&graphs)?;
            self.meet()?;
            self.places.iter().zip(graphs).try_for_each(|(place, graph)| place.stream()?.destroy(graph))?;
        } else {
            call()?;
        }
        self.finish()
    }

    /// Makes a trial's call, checks it, and returns the route that it took.
    pub fn run(&mut self, trial: &Trial) -> Result<Route> {
        self.make(trial)?;
        self.verify(trial)?;
        self.comms[0].last_route().context("the call has no route")
    }

    /// Runs a case on random data.
    pub fn check(&mut self, case: Case) -> Result<Route> {
        self.load(case).and_then(|trial| self.run(&trial))
    }
}
