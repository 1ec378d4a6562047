//! Runs schedules on real memory.

use std::collections::VecDeque;
use std::sync::Arc;

use tutti_base::error::CallName;
use tutti_base::op::MemoryOps;
use tutti_base::op::{DevicePtr, HostPtr, Lent, Ptr};
use tutti_base::op::{Direction, PerDirection};
use tutti_base::wait::Backoff;
use tutti_base::{Error, Result};
use tutti_control::cluster::{Net, Purpose, WaitState};
use tutti_control::node::{overflow, unequal_ends};
use tutti_plan::hosts::{At, ChunkSizes, InterNodeSchedule, Work};
use tutti_plan::{Call, Collective, Span};

use crate::connection::FrameHeader;
use crate::connections::{Connections, time_to_sleep};
use crate::transport::Bytes;

/// Each rank's shard of the input, and of the output.
type Shards<'a> = PerDirection<&'a [Span]>;

/// A frame that a step waits for.
struct Expected {
    header: FrameHeader,
    rest: Bytes,
    has_begun: bool,
}

/// A call under way.
struct Operation<'a, P> {
    request: &'a Lent<P>,
    name: CallName,
    /// What all its frames have in common.
    header: FrameHeader,
}

/// One rank's state for collectives.
pub struct Collectives<P> {
    pub(crate) net: Arc<Net>,
    memory: Arc<dyn MemoryOps<P>>,
    chunk_sizes: ChunkSizes,
    connections: Connections,
    /// For each rank.
    expected: Vec<VecDeque<Expected>>,
    /// The ranks that the step has frames to or from.
    peers: Vec<usize>,
    has_made_a_call: bool,
}

impl Collectives<HostPtr> {
    pub fn on_host(net: Arc<Net>, memory: Arc<dyn MemoryOps<HostPtr>>) -> Self {
        Self::new(net.clone(), memory, Connections::new(net, Purpose::Collectives, None))
    }
}

impl Collectives<DevicePtr> {
    pub fn on_device(net: Arc<Net>, memory: Arc<dyn MemoryOps<DevicePtr>>) -> Self {
        Self::new(net.clone(), memory.clone(), Connections::new(net, Purpose::GpuCollectives, Some(memory)))
    }
}

impl<P: Ptr> Collectives<P> {
    fn new(net: Arc<Net>, memory: Arc<dyn MemoryOps<P>>, connections: Connections) -> Self {
        let expected = (0..net.size()).map(|_| VecDeque::new()).collect();
        Self {
            chunk_sizes: net.settings.chunk_sizes(),
            net,
            memory,
            connections,
            expected,
            peers: Vec::new(),
            has_made_a_call: false,
        }
    }

    pub fn close(&mut self) {
        self.connections.close();
        self.peers.drain(..).for_each(|peer| self.expected[peer].clear());
    }

    /// Makes a call, or a further part of it. An error has failed the communicator.
    pub fn run(&mut self, request: &Lent<P>, number: u64) -> Result<()> {
        let signature = request.call.signature(number).0;
        let root = request.call.root as u64;
        let operation = Operation {
            request,
            name: CallName { on_gpu: self.connections.device.is_some(), number },
            header: FrameHeader { signature, root, len: 0, note: 0 },
        };
        self.net.begin_call(operation.name, (operation.header.signature, operation.header.root));
        self.make(&operation).inspect_err(|_| {
            // Peers must hear why before they find their connections closed.
            self.net.spread_failure();
            self.close();
        })?;
        if !std::mem::replace(&mut self.has_made_a_call, true) {
            self.net.confirm_members();
        }
        Ok(())
    }

    /// # Safety
    /// The `buffers` must be lent for the sizes that the schedule uses, until it ends or the connections are closed.
    unsafe fn run_uneven(
        &mut self,
        operation: &Operation<'_, P>,
        call: &Call,
        shards: Shards<'_>,
        buffers: PerDirection<P>,
    ) -> Result<()> {
        let net = self.net.clone();
        // SAFETY: the schedule is this call's, so it stays within the buffers.
        unsafe {
            self.run_schedule(
                operation,
                InterNodeSchedule::new(
                    &net.topology,
                    call,
                    net.me,
                    Some([shards.send, shards.receive]),
                    &self.chunk_sizes,
                ),
                buffers,
                None,
            )
        }
    }

    fn make(&mut self, operation: &Operation<'_, P>) -> Result<()> {
        let net = self.net.clone();
        let request = operation.request;
        let call = operation.request.call;
        let planned = PerDirection::new(|direction| request.start(direction));
        // SAFETY: the schedules stay within the buffers of their calls, as the simulator shows.
        unsafe {
            if call.collective == Collective::ReduceScatterV {
                let start = |rank: usize| rank.checked_sub(1).map_or(0, |before| request.ends()[before]);
                let shard = |rank| Span { start: start(rank), len: request.ends()[rank] - start(rank) };
                let shards = PerDirection {
                    send: &Vec::from_iter((0..net.size()).map(shard))[..],
                    receive: &vec![shard(net.me); net.size()],
                };
                // The signature barrier compares the counts, which are in the signature.
                self.run_signature_barrier(operation)?;
                return self.run_uneven(operation, &call, shards, planned);
            }
            let Some(all_to_all) = request.all_to_all() else {
                return self.begin(operation, &call, planned, None);
            };
            if all_to_all.shards.is_none() {
                self.begin(operation, &call, planned, None)?;
            }
            let spans = |direction| {
                let list = self.memory.counts(request, direction)?;
                let too_many =
                    |rows| net.fail_in(overflow(net.me, direction, rows, operation.name), operation.name);
                all_to_all.spans(&request.call, &list, direction).map_err(too_many)
            };
            let sent = spans(Direction::Send)?;
            let received = spans(Direction::Receive)?;
            let shards = PerDirection { send: &sent[..], receive: &received[..] };
            let buffers = PerDirection::new(|direction| P::new(all_to_all.buffers[direction].start));
            if call.collective.has_root() {
                // Only a receiver compares lengths, so a sender must hear from it afterwards.
                self.run_signature_barrier(operation)?;
                self.run_uneven(operation, &call, shards, buffers)?;
                return self.run_signature_barrier(operation);
            }
            if call.collective == Collective::AllGatherV {
                self.compare_lengths(operation, shards)?;
                return self.run_uneven(operation, &call, shards, buffers);
            }
            self.begin(operation, &Call { collective: Collective::AllToAllV, ..call }, buffers, Some(shards))
        }
    }

    /// Runs a call's schedule, after a signature barrier if it needs one.
    ///
    /// # Safety
    /// The `buffers` must be lent for the sizes that the schedule uses, until it ends or the connections are closed.
    unsafe fn begin(
        &mut self,
        operation: &Operation<'_, P>,
        call: &Call,
        buffers: PerDirection<P>,
        shards: Option<Shards<'_>>,
    ) -> Result<()> {
        let net = self.net.clone();
        let schedule = InterNodeSchedule::new(
            &net.topology,
            call,
            net.me,
            shards.map(|shards| [shards.send, shards.receive]),
            &self.chunk_sizes,
        );
        if !schedule.needs_signature_barrier() {
            self.run_signature_barrier(operation)?;
        }
        // SAFETY: the schedule is this call's, so it stays within the buffers.
        unsafe { self.run_schedule(operation, schedule, buffers, shards) }
    }

    fn run_signature_barrier(&mut self, operation: &Operation<'_, P>) -> Result<()> {
        let net = self.net.clone();
        // SAFETY: it has no buffers.
        unsafe {
            self.run_schedule(
                operation,
                InterNodeSchedule::signature_barrier(&net.topology, net.me),
                PerDirection::default(),
                None,
            )
        }
    }

    /// Returns once every pair is known to agree on its shards, which ranks between them will carry.
    fn compare_lengths(&mut self, operation: &Operation<'_, P>, shards: Shards<'_>) -> Result<()> {
        let ranks = self.net.size();
        let mut lengths = Vec::from_iter(shards.send.iter().map(|span| span.len).chain(vec![0; ranks]));
        let start = self.memory.lend(&mut lengths)?;
        // SAFETY: each half has a length for every rank, and after an error the connections are closed before it is freed.
        unsafe {
            self.begin(
                operation,
                &Call::untyped(Collective::AllToAll, 8),
                PerDirection { send: start, receive: start + 8 * ranks },
                None,
            )
        }
        .inspect_err(|_| self.close())?;
        self.memory.take_back(&mut lengths)?;
        let told = &lengths[ranks..];
        match (0..told.len()).find(|peer| told[*peer] != shards.receive[*peer].len) {
            Some(peer) => {
                Err(self.unequal(operation, (peer, told[peer]), (self.net.me, shards.receive[peer].len)))
            }
            None => self.run_signature_barrier(operation),
        }
    }

    #[cold]
    fn unequal(&self, operation: &Operation<'_, P>, sender: (usize, u64), receiver: (usize, u64)) -> Error {
        let end = |(rank, bytes)| (rank, operation.request.call.transfer_signature(bytes));
        self.net.fail_in(unequal_ends(end(sender), end(receiver), operation.name), operation.name)
    }

    /// With `shards`, each frame also says how much its sender expects in return, so that both see a mismatch.
    ///
    /// # Safety
    /// The `buffers` must be lent for the sizes that the schedule uses, until it ends or the connections are closed.
    unsafe fn run_schedule(
        &mut self,
        operation: &Operation<'_, P>,
        mut schedule: InterNodeSchedule<'_>,
        buffers: PerDirection<P>,
        shards: Option<Shards<'_>>,
    ) -> Result<()> {
        let note = |direction, peer: usize| shards.map_or(0, |shards| shards[direction][peer].len);
        let address = |at, scratch_buffer: P| match at {
            At::Input(offset) => buffers.send + offset as usize,
            At::Output(offset) => buffers.receive + offset as usize,
            At::Scratch(offset) => scratch_buffer + offset as usize,
        };
        while schedule.advance() {
            self.memory.order()?;
            for (stage, scratch_buffer, room) in schedule.stages() {
                let scratch_buffer = self
                    .memory
                    .scratch(scratch_buffer, room as usize)
                    .map_err(|error| self.give_up(operation, error))?;
                let bytes = |at, len| {
                    address(at, scratch_buffer).addr()..address(at, scratch_buffer).addr() + len as usize
                };
                for sent in &stage.sends {
                    // SAFETY: the step lasts until it is sent.
                    unsafe {
                        self.connections.to(sent.peer)?.post(
                            FrameHeader { note: note(Direction::Receive, sent.peer), ..operation.header },
                            bytes(sent.at, sent.len),
                        )
                    };
                }
                for due in &stage.receives {
                    let header = FrameHeader {
                        len: due.len,
                        note: note(Direction::Send, due.peer),
                        ..operation.header
                    };
                    self.expected[due.peer].push_back(Expected {
                        header,
                        rest: bytes(due.at, due.len),
                        has_begun: false,
                    });
                }
                self.peers.extend(stage.sends.iter().chain(&stage.receives).map(|end| end.peer));
            }
            self.finish_step(operation)?;
            self.memory.order()?;
            for (stage, scratch_buffer, room) in schedule.stages() {
                let scratch_buffer = self.memory.scratch(scratch_buffer, room as usize)?;
                // SAFETY: the schedule stays within the buffers and its scratch.
                let work = |work| unsafe {
                    perform(&*self.memory, operation.request, work, |at| address(at, scratch_buffer))
                };
                stage.work.iter().try_for_each(work).map_err(|error| self.give_up(operation, error))?;
            }
        }
        Ok(())
    }

    /// Fails the communicator because of this rank's own trouble in a call.
    #[cold]
    fn give_up(&self, operation: &Operation<'_, P>, error: Error) -> Error {
        self.net.fail_in(error.on_rank(self.net.me).in_call(operation.name), operation.name)
    }

    /// Waits until all frames of a step have been sent and received.
    fn finish_step(&mut self, operation: &Operation<'_, P>) -> Result<()> {
        // Each rank starts with the next, so that they do not all go for the same one.
        let net = self.net.clone();
        let mut backoff = Backoff::default();
        let mut wait_state = None;
        self.peers.sort_unstable_by_key(|peer| peer.wrapping_sub(net.me));
        self.peers.dedup();
        loop {
            let mut has_moved = false;
            for at in (0..self.peers.len()).rev() {
                let (moved, is_done) = self.progress(operation, self.peers[at])?;
                has_moved |= moved;
                if is_done {
                    self.peers.remove(at);
                }
            }
            if self.peers.is_empty() {
                return Ok(());
            }
            wait_state.iter_mut().filter(|_| has_moved).for_each(WaitState::note_progress);
            let Some(mut poll_set) = time_to_sleep(&mut backoff, has_moved) else { continue };
            let mut awaited = Vec::new();
            for &peer in &self.peers {
                let connection = self.connections.to(peer)?;
                connection.watch(!self.expected[peer].is_empty(), &mut backoff, &mut poll_set);
                awaited.push(connection.awaited(peer));
            }
            wait_state
                .get_or_insert_with(|| WaitState::new(&net, operation.name, Some(operation.request.call)))
                .keep(&awaited)?;
            drop(poll_set.wait());
        }
    }

    /// Returns whether anything has moved to or from a peer, and whether all has.
    #[inline]
    fn progress(&mut self, operation: &Operation<'_, P>, peer: usize) -> Result<(bool, bool)> {
        let connection = self.connections.to(peer)?;
        let expected = &mut self.expected[peer];
        let before = connection.moves;
        connection.flush();
        while let Some(next) = expected.front_mut() {
            if !next.has_begun {
                let Some(header) = connection.header() else { break };
                if header != next.header {
                    let own = next.header;
                    return Err(self.disagreement(operation, peer, &own, &header));
                }
                next.has_begun = true;
            }
            // SAFETY: the step lasts until it is filled.
            if !unsafe { connection.body(&mut next.rest) } {
                break;
            }
            expected.pop_front();
        }
        Ok((connection.moves != before, expected.is_empty() && connection.is_flushed()))
    }

    #[cold]
    fn disagreement(
        &self,
        operation: &Operation<'_, P>,
        peer: usize,
        own: &FrameHeader,
        theirs: &FrameHeader,
    ) -> Error {
        let me = self.net.me;
        match (theirs.signature, theirs.root) != (own.signature, own.root) {
            true => self.net.report_mismatch(operation.name, peer, (theirs.signature, theirs.root)),
            // If both ways are wrong, both ranks name the same.
            _ if theirs.note == own.note || theirs.len != own.len && peer < me => {
                self.unequal(operation, (peer, theirs.len), (me, own.len))
            }
            _ => self.unequal(operation, (me, own.note), (peer, theirs.note)),
        }
    }
}

/// Does some work of a call.
///
/// # Safety
/// What `address` gives must be lent, in that kind of memory.
#[inline]
unsafe fn perform<P: Ptr>(
    memory: &dyn MemoryOps<P>,
    request: &Lent<P>,
    work: &Work,
    address: impl Fn(At) -> P,
) -> Result<()> {
    // SAFETY: the caller vouches for the addresses.
    unsafe {
        match work {
            &Work::Copy(from, to, len) if len == 0 || address(from) == address(to) => Ok(()),
            &Work::Copy(from, to, len) => memory.copy(address(from), address(to), len as usize).map(drop),
            Work::Reduce { branches, to, count, is_result } => {
                let branches =
                    Vec::from_iter(branches.iter().map(|branch| branch.placed(address(branch.at))));
                memory.reduce(request, *is_result, &branches, address(*to), *count as usize)
            }
        }
    }
}
