//! Runs all ranks' schedules on symbols, a step at a time. Every message of a step must meet its other end in that
//! step, so no order of arrival can stall them.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::ops::Range;

use crate::hosts::{At, Branch, ChunkSizes, HostTopology, InterNodeSchedule, Work};
use crate::{Call, Collective, Span};

/// What a call costs one rank, with its signature barrier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// The steps in which it sends or receives.
    pub steps: u64,
    /// The bytes that it sends to other hosts.
    pub bytes: u64,
    /// Its peers on other hosts.
    pub connections: u64,
    /// The most scratch memory that it holds.
    pub scratch: u64,
}

/// Counts what an even call costs a rank.
pub fn traffic(topology: &HostTopology, call: &Call, me: usize, chunk_sizes: &ChunkSizes) -> Traffic {
    let schedule = InterNodeSchedule::new(topology, call, me, None, chunk_sizes);
    let signature_barrier =
        (!schedule.needs_signature_barrier()).then(|| InterNodeSchedule::signature_barrier(topology, me));
    let mut traffic = Traffic::default();
    let mut peers = HashSet::new();
    let mut scratch_buffers = HashMap::new();
    let is_far = |peer| topology.host_of(peer) != topology.host_of(me);
    for mut schedule in signature_barrier.into_iter().chain([schedule]) {
        while schedule.advance() {
            let mut is_busy = false;
            for (stage, scratch_buffer, scratch) in schedule.stages() {
                is_busy |= stage.sends.len() + stage.receives.len() > 0;
                traffic.bytes +=
                    stage.sends.iter().filter(|sent| is_far(sent.peer)).map(|sent| sent.len).sum::<u64>();
                peers.extend(
                    stage
                        .sends
                        .iter()
                        .chain(&stage.receives)
                        .map(|end| end.peer)
                        .filter(|peer| is_far(*peer)),
                );
                scratch_buffers.insert(
                    scratch_buffer,
                    scratch.max(scratch_buffers.get(&scratch_buffer).copied().unwrap_or(0)),
                );
            }
            traffic.steps += u64::from(is_busy);
        }
    }
    Traffic { connections: peers.len() as u64, scratch: scratch_buffers.values().sum(), ..traffic }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    Input,
    Wide,
    Result,
}

/// Bytes that hold what a subtree's inputs have become.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Symbol {
    ranks: Range<usize>,
    form: Form,
    /// Its bytes, within those inputs as they would be if all were in this form.
    span: Span,
}

/// Symbols by their addresses. Neighbours that continue each other are one.
#[derive(Default)]
struct Memory(BTreeMap<u64, Symbol>);

impl Memory {
    fn read(&self, mut at: u64, len: u64) -> Result<Vec<Symbol>, String> {
        let (end, mut symbols) = (at + len, Vec::new());
        while at < end {
            let found =
                self.0.range(..=at).next_back().filter(|(start, symbol)| at < **start + symbol.span.len);
            let (start, symbol) = found.ok_or_else(|| format!("reads byte {at:#x}, which holds nothing"))?;
            let span = symbol.span.part(at - start, end - at);
            symbols.push(Symbol { span, ..symbol.clone() });
            at += span.len;
        }
        Ok(symbols)
    }

    fn erase(&mut self, range: Range<u64>) {
        while let Some((&start, symbol)) = self.0.range(..range.end).next_back()
            && range.start.max(start) < range.end.min(start + symbol.span.len)
        {
            let symbol = symbol.clone();
            let _ = self.0.remove(&start);
            let before = symbol.span.part(0, range.start.saturating_sub(start));
            let kept = [(start, before), (range.end, symbol.span.part(range.end - start, u64::MAX))];
            self.0.extend(
                kept.into_iter()
                    .filter(|(_, span)| span.len > 0)
                    .map(|(at, span)| (at, Symbol { span, ..symbol.clone() })),
            );
        }
    }

    fn write(&mut self, mut at: u64, symbols: impl IntoIterator<Item = Symbol>) {
        for symbol in symbols.into_iter().filter(|symbol| symbol.span.len > 0) {
            let end = at + symbol.span.len;
            self.erase(at..end);
            self.0.insert(at, symbol);
            [end, at].into_iter().for_each(|seam| self.join(seam));
            at = end;
        }
    }

    fn join(&mut self, seam: u64) {
        let Some(right) = self.0.get(&seam).cloned() else { return };
        if let Some((start, left)) = self.0.range_mut(..seam).next_back()
            && (start + left.span.len, left.span.start + left.span.len) == (seam, right.span.start)
            && (&left.ranks, left.form) == (&right.ranks, right.form)
        {
            left.span.len += right.span.len;
            self.0.remove(&seam);
        }
    }
}

/// The caller's buffers and scratch buffers lie this far apart.
const REGION: u64 = 1 << 48;

struct Rank<'a> {
    schedule: InterNodeSchedule<'a>,
    memory: Memory,
    /// Where its input and its output start, and their sizes.
    buffers: [Span; 2],
}

impl Rank<'_> {
    /// The address of `len` bytes, which must lie within their buffer.
    fn address(&self, at: At, len: u64, (scratch_buffer, room): (usize, u64)) -> Result<u64, String> {
        let (buffer, offset) = match at {
            At::Input(offset) => (self.buffers[0], offset),
            At::Output(offset) => (self.buffers[1], offset),
            At::Scratch(offset) => (Span { start: (2 + scratch_buffer as u64) * REGION, len: room }, offset),
        };
        let fits = len == 0 || offset + len <= buffer.len;
        fits.then_some(buffer.start + offset)
            .ok_or_else(|| format!("{len} bytes at {at:?} are out of bounds"))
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
    /// See above.
    pub len: Option<&'a dyn Fn(usize, usize) -> u64>,
}

impl Simulation<'_> {
    fn size(&self, form: Form) -> u64 {
        let input = if self.call.op.is_some() { self.call.element_bytes() } else { return 1 };
        match form {
            Form::Input => input,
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

    /// Returns the first flaw, if there is one.
    pub fn simulate(&self, chunk_sizes: &ChunkSizes) -> Result<(), String> {
        let (call, size) = (&self.call, self.topology.ranks());
        let list = |rank, side| (0..size).map(|peer| self.shard(side, rank, peer)).collect::<Vec<_>>();
        let shards: Vec<_> =
            (0..size).map(|rank| self.len.map(|_| [0, 1].map(|side| list(rank, side)))).collect();
        let start = |me: usize| {
            let shards = shards[me].as_ref().map(|[sent, received]| [&sent[..], &received[..]]);
            let offsets = if self.in_place && self.len.is_none() {
                call.in_place_offsets(call.shard_bytes() * me as u64)
            } else {
                None
            };
            let buffers = [0, 1].map(|side| {
                let last = self.shard(side, me, size - 1);
                let has_it = self.has(side, me);
                let len = (last.start + last.len) << u8::from(side == 1 && call.widens());
                Span {
                    start: offsets.map_or(side as u64 * REGION, |offsets| offsets[side]),
                    len: if has_it { len } else { 0 },
                }
            });
            let mut memory = Memory::default();
            let span = Span { start: 0, len: buffers[0].len };
            memory.write(buffers[0].start, [Symbol { ranks: me..me + 1, form: Form::Input, span }]);
            Rank {
                schedule: InterNodeSchedule::new(self.topology, call, me, shards, chunk_sizes),
                memory,
                buffers,
            }
        };
        let mut ranks: Vec<_> = (0..size).map(start).collect();
        let mut has_heard = false;
        while ranks.iter_mut().fold(false, |any, rank| rank.schedule.advance() | any) {
            has_heard |= self.step(&mut ranks)?;
        }
        let blame = |(me, rank)| self.judge(me, rank).map_err(|flaw| format!("rank {me} {flaw}"));
        ranks.iter().enumerate().try_for_each(blame)?;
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
    fn step(&self, ranks: &mut [Rank<'_>]) -> Result<bool, String> {
        let mut post: HashMap<_, VecDeque<_>> = HashMap::new();
        for (me, rank) in ranks.iter().enumerate() {
            let mut touched = Vec::new();
            for (stage, scratch_buffer, room) in rank.schedule.stages() {
                for (end, writes) in stage
                    .sends
                    .iter()
                    .map(|end| (end, false))
                    .chain(stage.receives.iter().map(|end| (end, true)))
                {
                    let at = rank.address(end.at, end.len, (scratch_buffer, room))?;
                    touched.extend((end.len > 0).then_some((at, at + end.len, writes)));
                    if !writes {
                        post.entry((me, end.peer))
                            .or_default()
                            .push_back((end.len, rank.memory.read(at, end.len)?));
                    }
                }
            }
            touched.sort_unstable();
            let (mut read_up_to, mut written_up_to) = (0, 0);
            for (start, end, writes) in touched {
                if start < written_up_to || writes && start < read_up_to {
                    return Err(format!("two messages of rank {me} race for byte {start:#x}"));
                }
                let reached = if writes { &mut written_up_to } else { &mut read_up_to };
                *reached = end.max(*reached);
            }
        }
        let has_any = !post.is_empty();
        for (me, rank) in ranks.iter_mut().enumerate() {
            let mut memory = std::mem::take(&mut rank.memory);
            for (stage, scratch_buffer, room) in rank.schedule.stages() {
                for end in &stage.receives {
                    let sent = post
                        .get_mut(&(end.peer, me))
                        .and_then(VecDeque::pop_front)
                        .filter(|(len, _)| *len == end.len);
                    let (_, symbols) = sent.ok_or_else(|| format!("rank {me} is not sent {end:?}"))?;
                    memory.write(rank.address(end.at, end.len, (scratch_buffer, room))?, symbols);
                }
            }
            for (stage, scratch_buffer, room) in rank.schedule.stages() {
                for work in &stage.work {
                    let address = |at, len| rank.address(at, len, (scratch_buffer, room));
                    self.work(work, me, &mut memory, address)
                        .map_err(|flaw| format!("rank {me}, in {work:?}, {flaw}"))?;
                }
            }
            rank.memory = memory;
        }
        match post.iter().find(|(_, left)| !left.is_empty()) {
            Some(((from, to), _)) => Err(format!("rank {to} does not receive all that rank {from} sends")),
            None => Ok(has_any),
        }
    }

    fn work(
        &self,
        work: &Work,
        me: usize,
        memory: &mut Memory,
        address: impl Fn(At, u64) -> Result<u64, String>,
    ) -> Result<(), String> {
        let (branches, to, count, is_result) = match work {
            Work::Copy(from, to, len) => {
                let symbols = memory.read(address(*from, *len)?, *len)?;
                memory.write(address(*to, *len)?, symbols);
                return Ok(());
            }
            Work::Reduce { branches, to, count, is_result } => (branches, *to, *count, *is_result),
        };
        // The elements of the inputs that a branch holds.
        let elements = |Branch { ranks, is_wide, at }: &Branch| {
            let form = if *is_wide { Form::Wide } else { Form::Input };
            let size = self.size(form);
            let is_own = branches.len() == 1 && !is_result && *ranks == (me..me + 1);
            let symbols = memory.read(address(*at, count * size)?, count * size)?;
            let is_scaled = *is_wide || is_own || !self.call.scales();
            if !is_scaled || symbols.iter().any(|symbol| (&symbol.ranks, symbol.form) != (ranks, form)) {
                return Err(format!("finds {symbols:?}"));
            }
            Ok(symbols
                .iter()
                .map(|symbol| (symbol.span.start / size, symbol.span.len / size))
                .collect::<Vec<_>>())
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
        let symbol = |(first, count): &(u64, u64)| Symbol {
            ranks: ranks.clone(),
            form,
            span: Span { start: first * self.size(form), len: count * self.size(form) },
        };
        memory.write(address(to, count * self.size(form))?, all[0].iter().map(symbol));
        Ok(())
    }

    /// Compares a rank's output with what the collective is defined to give.
    fn judge(&self, me: usize, rank: &Rank<'_>) -> Result<(), String> {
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
            expected.write(0, [Symbol { ranks: 0..self.leaves(me), form: Form::Result, span }]);
        } else {
            for from in (0..size).filter(|from| rank.buffers[1].len > 0 && self.has(0, *from)) {
                let symbol =
                    Symbol { ranks: from..from + 1, form: Form::Input, span: self.shard(0, from, me) };
                expected.write(self.shard(1, me, from).start, [symbol]);
            }
        }
        let Span { start, len } = rank.buffers[1];
        let found = rank.memory.read(start, len)?;
        let expected = expected.read(0, len)?;
        if found == expected { Ok(()) } else { Err(format!("ends with {found:?}, not {expected:?}")) }
    }
}
