//! The steps of a schedule, on real memory and real connections.

use tutti_base::op::Lent;
use tutti_base::op::{Direction, MemoryOps, PerDirection, Ptr};
use tutti_base::wait::Backoff;
use tutti_base::{Error, ErrorKind, Result};
use tutti_control::cluster::WaitState;
use tutti_plan::Span;
use tutti_plan::hosts::{At, Branch, Buffer, InterNodeSchedule, Work};

use super::{Collectives, Operation, Pairs};
use crate::connection::FrameHeader;
use crate::connections::time_to_sleep;
use crate::transport::Bytes;

/// A frame that a step waits for.
pub(super) struct Expected {
    header: FrameHeader,
    rest: Bytes,
    has_begun: bool,
}

impl<P: Ptr> Collectives<P> {
    /// `buffers` has the input and the output of each rank of this host, as far as the schedule uses them. With `pairs`, each frame
    /// also tells both lengths of its pair's shards, so that both ranks see a mismatch.
    ///
    /// # Safety
    /// The buffers must be lent for the sizes that the schedule uses, until the call ends or the connections are closed.
    pub(super) unsafe fn run_schedule(
        &mut self,
        operation: &Operation<'_, P>,
        schedule: &mut InterNodeSchedule<'_>,
        buffers: &[PerDirection<P>],
        pairs: Option<Pairs<'_>>,
    ) -> Result<()> {
        let (memory, own) = (self.memory.clone(), self.net.topology.local_rank(self.net.me));
        let scratch_bytes = memory.scratch_bytes() as u64;
        let address = |at: At, scratch_buffer: Span| {
            let rank = at.peer.map_or(own, usize::from);
            let start = match at.buffer {
                Buffer::Input => buffers[rank].send,
                Buffer::Output => buffers[rank].receive,
                Buffer::Scratch => memory.scratch(rank) + scratch_buffer.start as usize,
            };
            start + at.offset as usize
        };
        let header = |direction: Direction, peer| {
            let [sends, expects] = pairs.map_or([0; 2], |pairs| pairs.lengths(peer));
            let (total, note) = direction.sender_first(sends, expects);
            FrameHeader { total, note, ..operation.header }
        };
        while schedule.advance() {
            let stages = schedule.stages(scratch_bytes).map(|(stage, buffer)| Some((stage, buffer?)));
            let too_little =
                || Error::new(ErrorKind::System, "this call needs more scratch memory than was set aside");
            let stages =
                stages.collect::<Option<Vec<_>>>().ok_or_else(|| self.give_up(operation, too_little()))?;
            if stages.iter().any(|(stage, _)| stage.follows_barrier) {
                self.pass_barrier(operation)?;
            } else if stages
                .iter()
                .any(|(stage, _)| stage.sends.len() + stage.receives.len() + stage.work.len() > 0)
            {
                self.memory.order()?;
            }
            for &(stage, scratch_buffer) in &stages {
                let bytes = |at, len| {
                    address(at, scratch_buffer).addr()..address(at, scratch_buffer).addr() + len as usize
                };
                for sent in &stage.sends {
                    let connection = self.connections.to(sent.peer)?;
                    // SAFETY: the step lasts until it is sent.
                    unsafe { connection.post(header(Direction::Send, sent.peer), bytes(sent.at, sent.len)) };
                }
                for due in &stage.receives {
                    let header = FrameHeader { len: due.len, ..header(Direction::Receive, due.peer) };
                    self.expected[due.peer].push_back(Expected {
                        header,
                        rest: bytes(due.at, due.len),
                        has_begun: false,
                    });
                }
                self.peers.extend(stage.sends.iter().chain(&stage.receives).map(|end| end.peer));
            }
            // Each rank starts with the next, so that they do not all go for the same one.
            self.peers.sort_unstable_by_key(|peer| peer.wrapping_sub(self.net.me));
            self.peers.dedup();
            // The network goes on meanwhile.
            self.progress_all(operation)?;
            for &(stage, scratch_buffer) in &stages {
                // SAFETY: the schedule stays within the buffers and its scratch.
                let work = |work| unsafe {
                    perform(&*memory, operation.request, work, |at| address(at, scratch_buffer))
                };
                stage.work.iter().try_for_each(work).map_err(|error| self.give_up(operation, error))?;
            }
            self.finish_step(operation)?;
        }
        Ok(())
    }

    /// Fails the communicator because of this rank's own trouble in a call.
    #[cold]
    fn give_up(&self, operation: &Operation<'_, P>, error: Error) -> Error {
        self.net.fail_in(error.on_rank(self.net.me).in_call(operation.name), operation.name)
    }

    /// Returns whether anything has moved.
    fn progress_all(&mut self, operation: &Operation<'_, P>) -> Result<bool> {
        let mut has_moved = false;
        for at in (0..self.peers.len()).rev() {
            let (moved, is_done) = self.progress(operation, self.peers[at])?;
            has_moved |= moved;
            if is_done {
                self.peers.remove(at);
            }
        }
        Ok(has_moved)
    }

    /// Waits until all frames of a step have been sent and received.
    fn finish_step(&mut self, operation: &Operation<'_, P>) -> Result<()> {
        let mut backoff = Backoff::default();
        let mut wait_state = None;
        loop {
            let has_moved = self.progress_all(operation)?;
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
                .get_or_insert_with(|| {
                    WaitState::new(&self.net, operation.name, Some(operation.request.call))
                })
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
            if !unsafe { connection.begin_body(&mut next.rest) } {
                break;
            }
            expected.pop_front();
        }
        Ok((
            connection.moves != before,
            expected.is_empty() && connection.is_flushed() && connection.has_received_all(),
        ))
    }

    #[cold]
    fn disagreement(
        &self,
        operation: &Operation<'_, P>,
        peer: usize,
        own: &FrameHeader,
        theirs: &FrameHeader,
    ) -> Error {
        if (theirs.signature, theirs.root) != (own.signature, own.root) {
            return self.net.report_mismatch(operation.name, peer, (theirs.signature, theirs.root));
        }
        let [own, theirs] = match (theirs.total, theirs.note) == (own.total, own.note) {
            true => [[0, own.len], [theirs.len, 0]],
            false => [[own.note, own.total], [theirs.total, theirs.note]],
        };
        self.unequal_pair(operation, peer, own, theirs)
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
            &Work::Copy(from, to, _) if address(from) == address(to) => Ok(()),
            &Work::Copy(from, to, len) if from.peer.is_some() && to.buffer == Buffer::Output => {
                memory.copy_to_output(request, address(from), address(to), len as usize)
            }
            &Work::Copy(from, to, len) => memory.copy(address(from), address(to), len as usize).map(drop),
            Work::Reduce { branches, to, count, is_result } => {
                // Otherwise each part is as narrow as a result.
                let are_wide = request.call.has_wide_partials();
                let place = |branch: &Branch| Branch {
                    is_wide: branch.is_wide && are_wide,
                    ..branch.placed(address(branch.at))
                };
                let branches = Vec::from_iter(branches.iter().map(place));
                memory.reduce(request, *is_result || !are_wide, &branches, address(*to), *count as usize)
            }
        }
    }
}
