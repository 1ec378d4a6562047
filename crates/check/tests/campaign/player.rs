//! A process of the campaign. It plays ranks in one act after another, until one kills it.

use std::io::Write;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, getpid, kill_process};
use tutti::raw::Memory;
use tutti::{Communicator, Config, DType, ErrorKind, UniqueId};
use tutti_check::memory::{Buffers, Place, Span};
use tutti_check::{Holdings, Kind, Part, hash, host_seconds, on_each, submit};

use crate::act::{ARENA, Act, Cue, Fault, MOST_RANKS, News, Report, STEPS, Stage};
use crate::namespaces::Switch;
use clap::ValueEnum;
use tutti_check::serving::{ServingCall, ServingCase};

fn tell(news: &News) {
    let line = serde_json::to_string(news).expect("it is plain data") + "\n";
    std::io::stdout().write_all(line.as_bytes()).expect("the director listens");
}

/// Where a rank works.
struct Seat(Place, Span);

// SAFETY: CUDA's handles work on any thread, and the memory is the seat's own.
unsafe impl Send for Seat {}

pub(crate) fn serve(on_gpu: bool) -> Result<()> {
    let seat = |_| {
        Place::new(on_gpu.then_some(0))
            .and_then(|place| Ok((place.allocate(ARENA)?, place)))
            .map(|(arena, place)| Seat(place, arena))
    };
    let mut seats = (0..MOST_RANKS).map(seat).collect::<Result<Vec<_>>>()?;
    // Loading the kernels could outlast an act's timeout.
    for ranks in [2, 4, 8].into_iter().filter(|_| on_gpu) {
        let comms = Communicator::on_devices(&vec![0; ranks])?;
        for call in ServingCall::value_variants() {
            on_each(&comms, |comm| {
                ServingCase::drawn(*call, DType::BF16, 0, ranks, true).set_up(comm, true)
            })?;
        }
    }
    // UCX keeps some descriptors once it has started.
    if std::env::var_os("TUTTI_NET").is_some_and(|network| network == "ucx") {
        tutti_check::lacks_ucx().map_or(Ok(()), |why| Err(anyhow::anyhow!(why)))?;
    }
    let holdings = Holdings::now()?;
    tell(&News::Idle);
    for line in std::io::stdin().lines() {
        let Cue { act, id, ranks, switch } = serde_json::from_str(&line?)?;
        let id = if act.stage == Stage::Hosts { UniqueId::at(&id)? } else { id.parse()? };
        thread::scope(|scope| {
            for (rank, seat) in ranks.into_iter().zip(&mut seats) {
                let report = Report { rank, ..Report::default() };
                let player = Player { act, seat, switch: switch.clone(), timer: None, report };
                scope.spawn(move || {
                    tell(
                        &player
                            .play(&id)
                            .map_or_else(|why| News::Broken(format!("rank {rank}: {why:#}")), News::Done),
                    )
                });
            }
        });
        tell(&holdings.check_is_all().map_or_else(|why| News::Broken(why.to_string()), |()| News::Idle));
    }
    Ok(())
}

struct Player<'a> {
    act: Act,
    seat: &'a mut Seat,
    switch: Option<Switch>,
    timer: Option<JoinHandle<()>>,
    report: Report,
}

impl Player<'_> {
    fn play(mut self, id: &UniqueId) -> Result<Report> {
        let (act, rank) = (self.act, self.report.rank);
        if rank == act.victim && act.step.is_none() {
            self.strike(None)?;
        }
        // So that a fault finds set-up at any point.
        if act.stage == Stage::Hosts && act.step.is_none() {
            thread::sleep(Duration::from_millis(act.roll(("start", rank), 20) as u64));
        }
        match Config::new().timeout(act.timeout()).join(id, rank, act.ranks) {
            Ok(comm) => self.carry_on(comm)?,
            Err(error) => self.note(&error),
        }
        self.await_timer().map(|()| self.report)
    }

    /// Runs the program until it has got through once, shrinking after each failure.
    fn carry_on(&mut self, mut comm: Communicator) -> Result<()> {
        let mut members: Vec<_> = (0..comm.size()).collect();
        for life in 0..=2 {
            match self.perform(&comm, life) {
                Ok(stays) => {
                    self.report.members = stays.then_some(members);
                    return Ok(());
                }
                Err(error) => self.note(&error.downcast()?),
            }
            if self.act.second_victim == Some(self.report.rank) {
                let most = Duration::from_millis(if self.act.on_gpu() { 150 } else { 60 });
                self.start_timer(self.act.moment("second", most), || signal(Signal::KILL));
            }
            let asked = host_seconds();
            comm = match comm.shrink() {
                Err(error) if error.kind() == ErrorKind::LeftOut => return Ok(()),
                Err(error) if error.kind() == ErrorKind::NoQuorum => {
                    self.report.had_no_quorum = true;
                    return Ok(());
                }
                shrunk => shrunk?,
            };
            self.report.shrink.get_or_insert([asked, host_seconds()]);
            members = (0..comm.size())
                .map(|rank| Ok(members[comm.parent_rank(rank).context("a new rank")?]))
                .collect::<Result<_>>()?;
        }
        anyhow::bail!("more failures than faults")
    }

    fn note(&mut self, error: &tutti::Error) {
        tell(&News::Failed);
        self.report.failure.get_or_insert((
            format!("{:?}", error.kind()),
            error.ranks().to_vec(),
            error.to_string(),
            host_seconds(),
        ));
    }

    /// Returns false if this rank is to leave.
    fn perform(&mut self, comm: &Communicator, life: usize) -> Result<bool> {
        let act = self.act;
        act.on_gpu().then(|| comm.attach(0)).transpose()?;
        if act.roll((life, "duplicate"), 2) == 0 {
            comm.duplicate()?;
        }
        let allocation = comm.allocate(ARENA, if act.on_gpu() { Memory::Gpu } else { Memory::Host })?;
        // SAFETY: each step waits for its call, and the allocation outlives them all.
        let symmetric = unsafe { Span::new(allocation.as_ptr(), ARENA) };
        for step in 0..STEPS {
            let stays = match act.serving_case((life, step), comm.rank(), comm.size()) {
                Some(case) => self.serve(comm, (life, step), &case)?,
                None => self.call_collective(comm, (life, step), symmetric)?,
            };
            if !stays {
                return Ok(false);
            }
            self.report.checked_calls += 1;
        }
        // No fault may come so late that only some ranks see it. One side of a partition may still pass the first barrier.
        self.await_timer()?;
        comm.barrier()?;
        Ok(comm.barrier().map(|()| true)?)
    }

    /// This and the next two return false if this rank is to leave.
    fn begin_step(&mut self, comm: &Communicator, (life, step): (usize, usize)) -> Result<bool> {
        let leaves = (life, Some(step), comm.rank()) == (0, self.act.step, self.act.victim)
            && !self.strike(Some(comm))?;
        leaves.then(|| self.seat.0.wait()).transpose().map(|_| !leaves)
    }

    fn call_collective(
        &mut self,
        comm: &Communicator,
        (life, step): (usize, usize),
        symmetric: Span,
    ) -> Result<bool> {
        let (act, case) = (self.act, self.act.case((life, step), comm.rank(), comm.size()));
        let arena = if case.kind == Kind::Symmetric { symmetric } else { self.seat.1 };
        let room = Buffers { input: arena.part(0, ARENA / 2), output: arena.part(ARENA / 2, ARENA / 2) };
        let tile = |rank, shard| case.random_tile(hash((act.seed, life, step, shard)), rank);
        let part = Part::new(&case, comm.rank(), comm.size(), room, tile);
        part.write(&self.seat.0)?;
        if !self.begin_step(comm, (life, step))? {
            return Ok(false);
        }
        let (call, more) = part.arguments.calls();
        let calls: Vec<_> =
            [call].into_iter().chain(more).map(|call| (comm, call, self.seat.0.queue())).collect();
        // SAFETY: the stream is waited for before the buffers are read.
        let outcome = self.call(comm, case.graph, || unsafe { submit(&calls, false) });
        let place = &mut self.seat.0;
        let wrong = if outcome.is_ok() { part.count_wrong(place, true)? } else { part.count_harmed(place)? };
        ensure!(wrong == 0, "{wrong} wrong values after {outcome:?} in {case:?}");
        outcome.map(|()| true)
    }

    fn serve(&mut self, comm: &Communicator, when: (usize, usize), case: &ServingCase) -> Result<bool> {
        let handle = case.set_up(comm, self.act.on_gpu())?;
        let (calls, arena) = case.load(comm.rank(), comm.size(), &self.seat.0, self.seat.1)?;
        if !self.begin_step(comm, when)? {
            return Ok(false);
        }
        let outcome = self.call(comm, case.graph, || handle.call(comm, &calls, self.seat.0.queue()));
        let place = &mut self.seat.0;
        let wrong = if outcome.is_ok() { arena.count_wrong(place)? } else { arena.count_harmed(place)? };
        ensure!(wrong == 0, "{wrong} wrong values after {outcome:?} in {case:?}");
        outcome.map(|()| true)
    }

    fn call(&self, comm: &Communicator, in_graph: bool, call: impl Fn() -> tutti::Result<()>) -> Result<()> {
        let place = &self.seat.0;
        if !in_graph {
            let made = call();
            place.wait()?;
            return Ok(made.and_then(|()| if self.act.on_gpu() { comm.check() } else { Ok(()) })?);
        }
        // Making or destroying a graph could wait for the kernel of another thread of this process.
        let (stream, meet) = (place.stream()?, || self.act.threads_of.map_or(Ok(()), |_| comm.barrier()));
        meet()?;
        stream.begin_capture()?;
        let (made, graph) = (call(), stream.end_capture()?);
        let made = made.and_then(|()| meet());
        made.is_ok().then(|| stream.replay(&graph)).transpose()?;
        stream.wait()?;
        let outcome = made.and_then(|()| comm.check()).and_then(|()| meet());
        stream.destroy(graph)?;
        Ok(outcome.and_then(|()| meet())?)
    }

    /// Brings the fault about, now or soon. Returns false if this rank is to leave.
    fn strike(&mut self, comm: Option<&Communicator>) -> Result<bool> {
        let (act, announce) = (self.act, || tell(&News::Struck(host_seconds())));
        let most = if comm.is_none() && act.on_gpu() { 200 } else { 20 };
        let moment = match (act.stage, comm) {
            (Stage::Hosts, None) => Duration::from_micros(act.roll("moment", 40_000) as u64),
            _ => act.moment("moment", Duration::from_millis(most)),
        };
        match (act.fault, comm) {
            (Fault::Kill, _) => self.start_timer(moment, move || (announce(), signal(Signal::KILL)).1),
            (Fault::Stop | Fault::Freeze, _) => {
                self.start_timer(moment, move || (announce(), signal(Signal::STOP)).1)
            }
            (Fault::Abort, Some(comm)) => {
                let health = comm.health();
                self.start_timer(moment, move || (announce(), health.abort()).1);
            }
            (Fault::Late, Some(comm)) => {
                announce();
                while comm.check().is_ok() {
                    thread::sleep(Duration::from_millis(5));
                }
                thread::sleep(act.moment("lateness", Duration::from_secs(1)));
            }
            (fault, _) if fault.is_of_network() => {
                let switch = self.switch.clone().context("no switch")?;
                self.start_timer(moment, move || {
                    announce();
                    switch.cut_off(&act.island()).expect("the switch works");
                    if let Some(outage) = act.outage() {
                        thread::sleep(outage);
                        switch.reconnect(&act.island()).expect("the switch works");
                    }
                });
            }
            (Fault::Delay, _) => (announce(), thread::sleep(moment * 10)).1,
            _ => announce(),
        }
        Ok(act.fault != Fault::Leave)
    }

    fn start_timer(&mut self, time: Duration, act: impl FnOnce() + Send + 'static) {
        self.timer = Some(thread::spawn(move || (thread::sleep(time), act()).1));
    }

    fn await_timer(&mut self) -> Result<()> {
        self.timer.take().map_or(Ok(()), |timer| timer.join().ok().context("the timer panicked"))
    }
}

fn signal(signal: Signal) {
    kill_process(getpid(), signal).expect("a process may signal itself");
}
