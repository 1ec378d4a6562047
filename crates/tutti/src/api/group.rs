//! Calls that one thread makes for several ranks.

use std::sync::Arc;

use tutti_plan::{Placement, Protocol};

use super::{On, Queue, Request, raw};
use crate::communicator::on_threads;
use crate::{Communicator, Result, cpu, gpu};

/// Calls that start together, so that one thread can make them for several ranks without waiting for itself.
///
/// The group borrows its buffers, and nothing happens before [`Self::launch`]. Each rank's calls keep their order.
/// If it holds all ranks of a communicator on one GPU, they become a single kernel.
///
/// ```
/// use tutti::{Communicator, Group, Host, Op};
///
/// let ranks = Communicator::local(2)?;
/// let mut data = [[1, 2], [10, 20]];
/// let mut group = Group::new();
/// for (comm, data) in ranks.iter().zip(&mut data) {
///     group.on(comm, &Host).all_reduce_in_place(data, Op::Sum)?;
/// }
/// group.launch()?;
/// assert_eq!(data, [[11, 22]; 2]);
/// # Ok::<(), tutti::Error>(())
/// ```
#[derive(Default)]
#[must_use = "nothing happens until the group is launched"]
pub struct Group<'a> {
    host: Vec<Entry<'a, Request>>,
    gpu: Vec<Entry<'a, gpu::Order<'a>>>,
    guards: Vec<Box<dyn Held + 'a>>,
}

struct Entry<'a, T> {
    comm: &'a Communicator,
    /// How many earlier calls this rank has in the group. The calls of one wave run together.
    wave: usize,
    call: T,
}

trait Held {}
impl<T> Held for T {}

fn push<'a, T>(entries: &mut Vec<Entry<'a, T>>, comm: &'a Communicator, call: T) {
    let earlier = entries.iter().rev().find(|entry| std::ptr::eq(entry.comm, comm));
    entries.push(Entry { comm, wave: earlier.map_or(0, |entry| entry.wave + 1), call });
}

impl<'a> Group<'a> {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the next call of one rank, on [`Host`](crate::Host) or a stream. Its arguments are checked at once.
    pub fn on<'group, Q: Queue>(&'group mut self, comm: &'a Communicator, queue: &'a Q) -> On<'group, 'a, Q> {
        On::new(comm, queue, Some(self))
    }

    /// Adds a call on raw pointers.
    ///
    /// # Safety
    /// As for [`Communicator::submit`], from now until the launched call completes.
    pub unsafe fn submit(
        &mut self,
        comm: &'a Communicator,
        call: &raw::Call,
        queue: raw::Queue,
    ) -> Result<()> {
        // SAFETY: passed on.
        unsafe { self.add(comm, call, queue, true, ()) }
    }

    pub(super) unsafe fn add(
        &mut self,
        comm: &'a Communicator,
        call: &raw::Call,
        queue: raw::Queue,
        may_capture: bool,
        guards: impl Sized + 'a,
    ) -> Result<()> {
        let request = call.request(comm.size())?;
        match queue {
            raw::Queue::Host => push(&mut self.host, comm, request),
            raw::Queue::Stream(stream) => {
                // SAFETY: passed on.
                push(&mut self.gpu, comm, unsafe { comm.gpu()?.order(request, stream, may_capture) }?);
            }
        }
        self.guards.push(Box::new(guards));
        Ok(())
    }

    /// Enqueues the GPU calls and completes the host calls.
    pub fn launch(mut self) -> Result<()> {
        self.gpu.sort_by_key(|entry| entry.wave);
        self.host.sort_by_key(|entry| entry.wave);
        self.gpu.chunk_by(|a, b| a.wave == b.wave).try_for_each(launch_on_gpus)?;
        self.host.chunk_by(|a, b| a.wave == b.wave).try_for_each(run_on_host)
    }
}

fn launch_on_gpus(wave: &[Entry<'_, gpu::Order<'_>>]) -> Result<()> {
    let took = |index: usize, (protocol, placement)| wave[index].comm.took(protocol, placement, true);
    gpu::launch_together(wave.iter().map(|entry| &entry.call), took)
}

fn run_on_host(wave: &[Entry<'_, Request>]) -> Result<()> {
    let job = wave[0].comm.job();
    if wave.len() < job.size() || !wave.iter().all(|entry| Arc::ptr_eq(entry.comm.job(), job)) {
        // These ranks have peers elsewhere, so each needs a thread to wait with.
        let run = |entry: &Entry<'_, Request>| {
            // SAFETY: promised when the call was added.
            let protocol = unsafe { entry.comm.host()?.call(&entry.call) }?;
            entry.comm.took(protocol, Placement::Host, false);
            Ok(())
        };
        return if let [only] = wave { run(only) } else { on_threads(wave.iter().collect(), run).map(drop) };
    }
    let mut entries: Vec<_> = wave.iter().collect();
    entries.sort_by_key(|entry| entry.comm.rank());
    let mut ranks = entries.iter().map(|entry| entry.comm.host()).collect::<Result<Vec<_>>>()?;
    let mut calls: Vec<_> =
        ranks.iter_mut().zip(&entries).map(|(rank, entry)| (&mut **rank, &entry.call)).collect();
    // SAFETY: promised when the calls were added.
    unsafe { cpu::run_fused(&mut calls) }?;
    wave.iter().for_each(|entry| entry.comm.took(Protocol::Direct, Placement::Fused, false));
    Ok(())
}
