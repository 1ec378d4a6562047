//! Runs all ranks' schedules on symbols, a step at a time. Every message of a step must meet its other end in that
//! step, so no order of arrival can stall them. Within a host, only barriers order a rank's writes and its peers' reads.

mod memory;

use std::collections::{HashMap, HashSet, VecDeque};

use crate::hosts::{Arguments, At, Branch, Buffer, ChunkSizes, HostTopology, InterNodeSchedule, Work};
use crate::{Call, Collective, Span};
use memory::{Accesses, Form, Memory, Symbol};

/// What a call costs one rank, with its signature barrier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// The steps in which it sends or receives.
    pub steps: u64,
    /// The bytes that it sends to other hosts.
    pub bytes: u64,
    /// Its peers on other hosts.
    pub connections: u64,
}

/// Counts what an even call costs a rank.
pub fn traffic(topology: &HostTopology, call: &Call, me: usize, chunk_sizes: &ChunkSizes) -> Traffic {
    let schedule = InterNodeSchedule::new(topology, call, me, Arguments::default(), chunk_sizes);
    let signature_barrier =
        schedule.needs_signature_barrier().then(|| InterNodeSchedule::signature_barrier(topology, me));
    let mut traffic = Traffic::default();
    let mut peers = HashSet::new();
    for mut schedule in signature_barrier.into_iter().chain([schedule]) {
        while schedule.advance() {
            let stages = || schedule.stages(0).map(|(stage, _)| stage);
            let ends = || stages().flat_map(|stage| stage.sends.iter().chain(&stage.receives));
            traffic.bytes += stages().flat_map(|stage| &stage.sends).map(|sent| sent.len).sum::<u64>();
            traffic.steps += u64::from(ends().next().is_some());
            peers.extend(ends().map(|end| end.peer));
        }
    }
    Traffic { connections: peers.len() as u64, ..traffic }
}

/// The caller's buffers and the scratch lie this far apart.
const REGION: u64 = 1 << 48;

struct Rank {
    memory: Memory,
    /// Where its input and its output start, and their sizes.
    buffers: [Span; 2],
    /// Its own accesses in this step.
    in_step: Accesses,
    /// Its writes and its peers' reads since the last barrier.
    since_barrier: Accesses,
}

/// All ranks' memory, as one of them uses it in one stage.
struct View<'a> {
    simulation: &'a Simulation<'a>,
    ranks: &'a mut [Rank],
    me: usize,
    scratch: Span,
}

impl View<'_> {
    /// The owner and the address of `len` bytes, which must lie within their buffer.
    fn find(&self, at: At, len: u64) -> Result<(usize, u64), String> {
        let owner =
            at.peer.map_or(self.me, |peer| self.simulation.topology.beside(self.me)[usize::from(peer)]);
        let buffer = match at.buffer {
            Buffer::Scratch => Span { start: 2 * REGION + self.scratch.start, ..self.scratch },
            _ if owner != self.me && !self.simulation.are_exposed => {
                return Err(format!("{at:?} is not exposed"));
            }
            buffer => self.ranks[owner].buffers[usize::from(buffer == Buffer::Output)],
        };
        // What a peer has written is within its own bounds.
        let fits =
            len == 0 || at.offset + len <= buffer.len || owner != self.me && at.buffer == Buffer::Scratch;
        fits.then_some((owner, buffer.start + at.offset))
            .ok_or_else(|| format!("{len} bytes at {at:?} are out of bounds"))
    }

    /// Reading what the same work then writes is no race.
    fn read(&mut self, at: At, len: u64, written: Option<At>) -> Result<Vec<Symbol>, String> {
        let (owner, address) = self.find(at, len)?;
        let is_in_place = written.is_some_and(|written| self.find(written, 0) == Ok((owner, address)));
        let rank = &mut self.ranks[owner];
        if owner != self.me {
            rank.since_barrier.note(address, len, false);
        } else if !is_in_place {
            rank.in_step.note(address, len, false);
        }
        rank.memory.read(address, len)
    }

    fn write(&mut self, at: At, symbols: Vec<Symbol>) -> Result<(), String> {
        let len = symbols.iter().map(|symbol| symbol.span.len).sum();
        let (owner, address) = self.find(at, len)?;
        if owner != self.me {
            return Err(format!("writes a peer's {at:?}"));
        }
        let rank = &mut self.ranks[owner];
        rank.in_step.note(address, len, true);
        rank.since_barrier.note(address, len, true);
        rank.memory.write(address, symbols);
        Ok(())
    }
}

/// A call as all ranks make it. `len(from, to)` is the bytes that one gives another in an uneven call.
pub struct Simulation<'a> {
    /// Where the ranks are.
    pub topology: &'a HostTopology,
    /// The call.
    pub call: Call,
    /// Whether each rank's input and output lie in one buffer, where an even call allows that.
    pub in_place: bool,
    /// Whether the ranks of a host can read each other's buffers.
    pub are_exposed: bool,
    /// Only the data of every so many ranks is followed, which saves memory: the shards for them, or else their inputs. It is 1 unless
    /// the call has a shard for each rank.
    pub traces_every: usize,
    /// See above.
    pub len: Option<&'a dyn Fn(usize, usize) -> u64>,
}

impl Simulation<'_> {
    fn size(&self, form: Form) -> u64 {
        let input = if self.call.op.is_some() { self.call.element_bytes() } else { return 1 };
        match form {
            Form::Wide if !self.call.has_wide_partials() => input,
            Form::Input | Form::Blank => input,
            Form::Wide => input.max(self.call.dtype.wide().size() as u64),
            Form::Result => input << u8::from(self.call.widens()),
        }
    }

    /// The shard of a rank's input that is for a peer, or of its output that is from one.
    fn shard(&self, side: usize, rank: usize, peer: usize) -> Span {
        let has_each = match self.call.collective.shapes() {
            Some(sides) => sides[side].shard_for_each,
            None => side == 1 || self.call.collective == Collective::AllToAllV,
        };
        let Some(len) = self.len else {
            let len = self.call.collective.shapes().map_or(0, |_| self.call.shard_bytes());
            return Span { start: if has_each { peer as u64 * len } else { 0 }, len };
        };
        let len = |peer| if side == 0 { len(rank, peer) } else { len(peer, rank) };
        Span { start: if has_each { (0..peer).map(len).sum() } else { 0 }, len: len(peer) }
    }

    /// What a rank's input holds for a peer.
    fn input(&self, from: usize, to: usize) -> Symbol {
        let span = self.shard(0, from, to);
        let has_each = self.call.collective.shapes().is_some_and(|sides| sides[0].shard_for_each);
        let is_traced = if has_each { to } else { from }.is_multiple_of(self.traces_every);
        if is_traced {
            Symbol { ranks: from..from + 1, form: Form::Input, span }
        } else {
            Symbol::blank(span.len)
        }
    }

    fn start(&self, me: usize) -> Rank {
        let (call, size) = (&self.call, self.topology.ranks());
        let is_in_place = self.in_place && self.len.is_none();
        let offsets = call.in_place_offsets(call.shard_bytes() * me as u64).filter(|_| is_in_place);
        let buffers = [0, 1].map(|side| {
            let last = self.shard(side, me, size - 1);
            let len = (last.start + last.len) << u8::from(side == 1 && call.widens());
            let start = offsets.map_or(side as u64 * REGION, |offsets| offsets[side]);
            Span { start, len: if self.has(side, me) { len } else { 0 } }
        });
        let mut memory = Memory::default();
        let shards = if self.shard(0, me, size - 1).start > 0 { 0..size } else { size - 1..size };
        memory.write(buffers[0].start, shards.filter(|_| buffers[0].len > 0).map(|to| self.input(me, to)));
        Rank { memory, buffers, in_step: Accesses::default(), since_barrier: Accesses::default() }
    }

    /// Returns the first flaw, if there is one.
    pub fn simulate(&self, chunk_sizes: &ChunkSizes) -> Result<(), String> {
        let (topology, size) = (self.topology, self.topology.ranks());
        let list = |rank, side| (0..size).map(|peer| self.shard(side, rank, peer)).collect::<Vec<_>>();
        let shards: Vec<_> =
            (0..size).map(|rank| self.len.map(|_| [0, 1].map(|side| list(rank, side)))).collect();
        let plan = |me: usize| {
            let residents = topology.beside(me);
            let lens = |len: &dyn Fn(usize, usize) -> u64| {
                let pairs = residents.iter().flat_map(|from| residents.iter().map(move |to| (*from, *to)));
                pairs.filter(|(from, to)| from != to).map(|(from, to)| len(from, to)).max()
            };
            let arguments = Arguments {
                shards: shards[me].as_ref().map(|[sent, received]| [&sent[..], &received[..]]),
                longest_local: self.len.and_then(lens).unwrap_or(0),
                are_exposed: self.are_exposed,
            };
            InterNodeSchedule::new(topology, &self.call, me, arguments, chunk_sizes)
        };
        let mut schedules: Vec<_> = (0..size).map(plan).collect();
        let mut ranks: Vec<_> = (0..size).map(|me| self.start(me)).collect();
        // For a large job, working that out for each rank would take too long.
        let most_scratch =
            |me| if size > 64 { REGION } else { InterNodeSchedule::most_scratch(topology, me, chunk_sizes) };
        let scratch: Vec<_> = (0..size).map(most_scratch).collect();
        let mut has_heard = false;
        while schedules.iter_mut().fold(false, |any, schedule| schedule.advance() | any) {
            has_heard |= self.step(&schedules, &scratch, &mut ranks)?;
        }
        for (me, rank) in ranks.iter_mut().enumerate() {
            // The caller may then write its buffers.
            for buffer in rank.buffers.iter().filter(|_| !schedules[me].is_direct()) {
                rank.since_barrier.note(buffer.start, buffer.len, true);
            }
            pass_barrier(me, rank)?;
            self.judge(me, rank).map_err(|flaw| format!("rank {me} {flaw}"))?;
        }
        if has_heard { Ok(()) } else { Err("no message was sent".to_owned()) }
    }

    /// The ranks whose inputs a rank's result is of.
    fn leaves(&self, rank: usize) -> usize {
        match self.call.collective {
            Collective::Scan => rank + 1,
            Collective::ExclusiveScan => rank,
            _ => self.topology.ranks(),
        }
    }

    fn has(&self, side: usize, rank: usize) -> bool {
        rank == self.call.root || self.call.collective.shapes().is_none_or(|sides| !sides[side].root_only)
    }

    /// Returns whether there was any message.
    fn step(
        &self,
        schedules: &[InterNodeSchedule<'_>],
        scratch: &[u64],
        ranks: &mut [Rank],
    ) -> Result<bool, String> {
        let has_barrier =
            Vec::from_iter(schedules.iter().map(|one| one.stages(0).any(|(stage, _)| stage.follows_barrier)));
        for (me, rank) in ranks.iter_mut().enumerate() {
            if has_barrier[me] != has_barrier[self.topology.beside(me)[0]] {
                return Err(format!("rank {me} is out of step with its host's barriers"));
            } else if has_barrier[me] {
                pass_barrier(me, rank)?;
            }
        }
        let mut post: HashMap<_, VecDeque<_>> = HashMap::new();
        for is_sending in [true, false] {
            for (me, schedule) in schedules.iter().enumerate() {
                for (stage, scratch) in schedule.stages(scratch[me]) {
                    let scratch = scratch.ok_or_else(|| format!("rank {me} has too little scratch"))?;
                    let mut view = View { simulation: self, ranks, me, scratch };
                    for end in stage.sends.iter().filter(|_| is_sending) {
                        if self.topology.host_of(end.peer) == self.topology.host_of(me) {
                            return Err(format!("rank {me} sends {end:?} within its host"));
                        }
                        post.entry((me, end.peer))
                            .or_default()
                            .push_back((end.len, view.read(end.at, end.len, None)?));
                    }
                    for end in stage.receives.iter().filter(|_| !is_sending) {
                        let sent = post.get_mut(&(end.peer, me)).and_then(VecDeque::pop_front);
                        let sent = sent.filter(|(len, _)| *len == end.len);
                        view.write(end.at, sent.ok_or_else(|| format!("rank {me} is not sent {end:?}"))?.1)?;
                    }
                    for work in stage.work.iter().filter(|_| !is_sending) {
                        self.work(work, &mut view)
                            .map_err(|flaw| format!("rank {me}, in {work:?}, {flaw}"))?;
                    }
                }
            }
        }
        for (me, rank) in ranks.iter_mut().enumerate() {
            if let Some(byte) = rank.in_step.take_race(false) {
                return Err(format!("two parts of a step of rank {me} race for byte {byte:#x}"));
            }
        }
        match post.iter().find(|(_, left)| !left.is_empty()) {
            Some(((from, to), _)) => Err(format!("rank {to} does not receive all that rank {from} sends")),
            None => Ok(!post.is_empty()),
        }
    }

    fn work(&self, work: &Work, view: &mut View<'_>) -> Result<(), String> {
        let me = view.me;
        let (branches, to, count, is_result) = match *work {
            Work::Copy(from, to, len) if view.find(from, len)? == view.find(to, len)? => return Ok(()),
            Work::Copy(from, to, len) => {
                return view.read(from, len, None).and_then(|symbols| view.write(to, symbols));
            }
            Work::Reduce { ref branches, to, count, is_result } => (branches, to, count, is_result),
        };
        // The elements of the inputs that a branch holds: the first of each run, unless that is not traced, and how many.
        let elements = |Branch { ranks, is_wide, at }: &Branch| {
            let form = if *is_wide { Form::Wide } else { Form::Input };
            let size = self.size(form);
            let is_own = branches.len() == 1 && !is_result && *ranks == (me..me + 1);
            let symbols = view.read(*at, count * size, Some(to))?;
            let is_scaled = *is_wide || is_own || !self.call.scales();
            let is_right =
                |symbol: &Symbol| (&symbol.ranks, symbol.form) == (ranks, form) || symbol.form == Form::Blank;
            if !is_scaled || !symbols.iter().all(is_right) {
                return Err(format!("finds {symbols:?}"));
            }
            let run = |symbol: &Symbol| {
                ((symbol.form == form).then_some(symbol.span.start / size), symbol.span.len / size)
            };
            Ok(symbols.iter().map(run).collect::<Vec<_>>())
        };
        let (all, size) =
            (branches.iter().map(elements).collect::<Result<Vec<_>, String>>()?, self.topology.ranks());
        let ranks = branches[0].ranks.start..branches[branches.len() - 1].ranks.end;
        // The tree of a scan's result has only its own leaves.
        let size = if is_result { self.leaves(me) } else { size };
        let is_aligned = |Branch { ranks, .. }: &Branch| {
            let room = ranks.len().next_power_of_two();
            ranks.start % room == 0 && ranks.end == size.min(ranks.start + room)
        };
        let is_subtree =
            branches.iter().chain([&Branch { ranks: ranks.clone(), is_wide: true, at: to }]).all(is_aligned);
        if !is_subtree
            || all.windows(2).any(|pair| pair[0] != pair[1])
            || branches.windows(2).any(|pair| pair[0].ranks.end != pair[1].ranks.start)
        {
            return Err("combines what does not belong together".to_owned());
        }
        let form = if is_result { Form::Result } else { Form::Wide };
        let size = self.size(form);
        let symbol = |&(first, count): &(Option<u64>, u64)| match first {
            Some(first) => {
                Symbol { ranks: ranks.clone(), form, span: Span { start: first * size, len: count * size } }
            }
            None => Symbol::blank(count * size),
        };
        view.write(to, all[0].iter().map(symbol).collect())
    }

    /// Compares a rank's output with what the collective is defined to give.
    fn judge(&self, me: usize, rank: &Rank) -> Result<(), String> {
        let size = self.topology.ranks();
        let mut expected = Memory::default();
        if self.leaves(me) == 0 {
            let found = rank.memory.read(rank.buffers[1].start, rank.buffers[1].len).unwrap_or_default();
            return if found.iter().all(|symbol| symbol.form == Form::Input) {
                Ok(())
            } else {
                Err("writes its output".to_owned())
            };
        }
        if self.call.op.is_some() {
            let (Span { start, len }, growth) = (self.shard(0, 0, me), u8::from(self.call.widens()));
            let span = Span { start: start << growth, len: len << growth };
            let is_traced = self.input(0, me).form == Form::Input;
            let result = Symbol { ranks: 0..self.leaves(me), form: Form::Result, span };
            expected.write(0, [if is_traced { result } else { Symbol::blank(span.len) }]);
        } else {
            for from in (0..size).filter(|from| rank.buffers[1].len > 0 && self.has(0, *from)) {
                expected.write(self.shard(1, me, from).start, [self.input(from, me)]);
            }
        }
        let Span { start, len } = rank.buffers[1];
        let found = rank.memory.read(start, len)?;
        let expected = expected.read(0, len)?;
        if found == expected { Ok(()) } else { Err(format!("ends with {found:?}, not {expected:?}")) }
    }
}

fn pass_barrier(me: usize, rank: &mut Rank) -> Result<(), String> {
    let race = rank.since_barrier.take_race(true);
    race.map_or(Ok(()), |byte| Err(format!("rank {me} writes byte {byte:#x} while a peer may read it")))
}
