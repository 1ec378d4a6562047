//! Calls that one thread makes for several ranks.

use std::sync::Arc;

use tutti_plan::{Placement, Protocol};

use super::{On, Queue, Request, raw};
use crate::communicator::on_threads;
use crate::{Communicator, Error, Result, cpu, gpu};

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
        let request = call.request(comm.rank(), comm.size())?;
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

    /// Enqueues the GPU calls and completes the host calls. After an error, either no call was made, or each was
    /// made or has failed its communicator.
    pub fn launch(mut self) -> Result<()> {
        self.gpu.sort_by_key(|entry| entry.wave);
        let mut made_any = false;
        let on_gpus = self.gpu.chunk_by(|a, b| a.wave == b.wave).try_for_each(|wave| {
            gpu::launch_together(wave.iter().map(|entry| &entry.call), |index, (protocol, placement)| {
                made_any = true;
                wave[index].comm.took(protocol, placement, true);
            })
        });
        if let (Err(error), true) = (&on_gpus, made_any) {
            self.gpu.iter().for_each(|entry| entry.fail(error));
            self.host.iter().for_each(|entry| entry.fail(error));
        }
        on_gpus?;
        if self.host.is_empty() { Ok(()) } else { run_on_host(self.host) }
    }
}

impl<T> Entry<'_, T> {
    /// Peers would otherwise pair their call with this rank's next.
    fn fail(&self, cause: &Error) {
        self.comm.job().control.fail(cause.clone().on_rank(self.comm.rank()), 0);
    }
}

/// This thread fuses the calls of each communicator whose ranks are all here. Any other rank may have to wait,
/// and so gets a thread.
fn run_on_host(mut entries: Vec<Entry<'_, Request>>) -> Result<()> {
    entries.sort_by_key(|entry| (Arc::as_ptr(entry.comm.job()), entry.comm.rank(), entry.wave));
    let (mut outcome, mut waiters) = (Ok(()), Vec::new());
    for job in entries.chunk_by(|a, b| Arc::ptr_eq(a.comm.job(), b.comm.job())) {
        let ranks: Vec<_> = job.chunk_by(|a, b| a.comm.rank() == b.comm.rank()).collect();
        let waves = ranks[0].len();
        if ranks.len() == job[0].comm.size() && ranks.iter().all(|calls| calls.len() == waves) {
            outcome =
                outcome.and((0..waves).try_for_each(|wave| fuse(ranks.iter().map(|calls| &calls[wave]))));
        } else {
            waiters.extend(ranks);
        }
    }
    let run = |calls: &[Entry<'_, Request>]| {
        calls.iter().try_for_each(|entry| {
            // SAFETY: promised when the call was added.
            let protocol = unsafe { entry.comm.host()?.call(&entry.call) }?;
            entry.comm.took(protocol, Placement::Host, false);
            Ok(())
        })
    };
    outcome.and(match waiters[..] {
        [only] => run(only),
        _ => on_threads(waiters, |calls| calls[0].comm, run).map(drop),
    })
}

fn fuse<'a>(entries: impl Iterator<Item = &'a Entry<'a, Request>> + Clone) -> Result<()> {
    let mut ranks = entries.clone().map(|entry| entry.comm.host()).collect::<Result<Vec<_>>>()?;
    let mut calls: Vec<_> =
        ranks.iter_mut().zip(entries.clone()).map(|(rank, entry)| (&mut **rank, &entry.call)).collect();
    // SAFETY: promised when the calls were added.
    unsafe { cpu::run_fused(&mut calls) }?;
    entries.for_each(|entry| entry.comm.took(Protocol::Direct, Placement::Fused, false));
    Ok(())
}
