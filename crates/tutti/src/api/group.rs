//! Calls that one thread makes together.

use std::sync::Arc;

use tutti_base::op::{DeviceRequest, HostRequest};
use tutti_base::{Error, Result};
use tutti_hal::Stream;
use tutti_plan::{Placement, Protocol};

use super::on::Sink;
use super::{On, Queue, call as raw};
use crate::Communicator;
use crate::communicator::{Turn, on_threads};

/// Calls that start together: transfers that would otherwise wait for each other, small calls that can share a
/// launch, or one thread's calls for several ranks.
///
/// The group borrows its buffers, and nothing happens before [`Self::launch`]. Each rank's collectives keep their
/// order. All sends and receives progress together, whatever their communicators and streams. On a GPU they
/// follow the collectives, which all ranks must add in one order, even across communicators.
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
///
/// A buffer cannot be dropped, or touched, while a group holds it:
///
/// ```compile_fail,E0505
/// # fn f(comm: &tutti::Communicator, data: Vec<u8>) -> tutti::Result<()> {
/// let mut group = tutti::Group::new();
/// group.on(comm, &tutti::Host).send(&data, 1)?;
/// drop(data);
/// group.launch()
/// # }
/// ```
#[derive(Default)]
#[must_use = "nothing happens until the group is launched"]
pub struct Group<'a> {
    host: Vec<Entry<'a, HostRequest>>,
    gpu: Vec<Entry<'a, tutti_gpu::ValidatedOp<'a>>>,
    guards: Vec<Box<dyn Held + 'a>>,
}

struct Entry<'a, T> {
    comm: &'a Communicator,
    call: T,
}

trait Held {}
impl<T> Held for T {}

impl<'a> Group<'a> {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the next call of one rank, on [`Host`](crate::Host) or a stream. Its arguments are checked at once.
    pub fn on<'group, Q: Queue>(&'group mut self, comm: &'a Communicator, queue: &'a Q) -> On<'group, 'a, Q> {
        On::new(comm, queue, Sink::Group(self))
    }

    /// Nests a group in this one: its calls are added, in their order, and start when this is launched.
    pub fn nest(&mut self, inner: Self) {
        self.host.extend(inner.host);
        self.gpu.extend(inner.gpu);
        self.guards.extend(inner.guards);
    }

    /// Adds a call on raw pointers.
    ///
    /// # Safety
    /// As for [`Communicator::submit`], from now until the launched call completes.
    pub unsafe fn submit(
        &mut self,
        comm: &'a Communicator,
        call: &raw::Call<'_>,
        queue: raw::Queue,
    ) -> Result<()> {
        // SAFETY: the caller's promise covers replays too, so there is nothing to guard.
        unsafe { self.add(comm, call, queue, true, ()) }
    }

    /// # Safety
    /// As for [`Self::submit`].
    pub(super) unsafe fn add(
        &mut self,
        comm: &'a Communicator,
        call: &raw::Call<'_>,
        queue: raw::Queue,
        may_capture: bool,
        guards: impl Sized + 'a,
    ) -> Result<()> {
        let request = call.request(comm.rank(), comm.size())?;
        match queue {
            raw::Queue::Host => {
                tutti_cpu::check_operator(&request, comm.rank())?;
                // SAFETY: the caller lends the buffers until the group has been launched, which completes its host calls.
                self.host.push(Entry { comm, call: unsafe { HostRequest::new(request) } });
            }
            raw::Queue::Stream(stream) => {
                // SAFETY: the caller lends the buffers and the stream until the call completes.
                let (request, stream) = unsafe { (DeviceRequest::new(request), Stream::from_raw(stream)) };
                let call = comm.gpu()?.validate(request, stream, may_capture)?;
                self.gpu.push(Entry { comm, call });
            }
        }
        self.guards.push(Box::new(guards));
        Ok(())
    }

    /// Enqueues the GPU calls and completes the host calls. After an error, either no call was made, or each was
    /// made or has failed its communicator.
    pub fn launch(self) -> Result<()> {
        let _range = tutti_base::log::range(&"group");
        let (mut transfers, collectives): (Vec<_>, Vec<_>) =
            self.host.iter().partition(|entry| entry.call.call.collective.is_transfer());
        // A communicator that has failed takes no more transfers, and costs the others none of their calls.
        let mut refused = Ok(());
        transfers.retain(|entry| entry.comm.check().map_err(|error| refused = Err(error)).is_ok());
        check_self_transfers(&transfers)?;

        // The other calls may keep this thread waiting, and so may another rank's transfers.
        let needs_help = !collectives.is_empty()
            || !self.gpu.is_empty()
            || transfers.iter().any(|entry| !std::ptr::eq(entry.comm, transfers[0].comm));
        if needs_help {
            transfers.iter().try_for_each(|entry| entry.comm.p2p().start_progress_thread())?;
        }
        let posted: Vec<_> =
            transfers.iter().map(|entry| entry.comm.p2p().post(entry.call.clone())).collect();
        transfers.iter().filter(|_| needs_help).for_each(|entry| entry.comm.p2p().keep_going());

        let (ops, mut made_any): (Vec<_>, _) =
            (self.gpu.iter().map(|entry| &entry.call).collect(), !posted.is_empty());
        let on_gpus = take_turns(&self.gpu).and_then(|_turns| {
            tutti_gpu::launch_group(&ops, &mut |index, (protocol, placement)| {
                made_any = true;
                self.gpu[index].comm.took(protocol, placement, true);
            })
        });
        let on_gpus = on_gpus.map_err(|error| {
            if !made_any {
                return error;
            }
            self.gpu.iter().for_each(|entry| entry.fail(&error));
            self.host.iter().for_each(|entry| entry.fail(&error));
            error.with_fatal(true)
        });
        let outcome = on_gpus.and_then(|()| run_on_host(collectives));
        let mut ids = transfers
            .iter()
            .zip(&posted)
            .filter_map(|(entry, id)| Some((entry.comm, *id.as_ref().ok()?)))
            .peekable();
        while let Some(&(comm, _)) = ids.peek() {
            let own = std::iter::from_fn(|| ids.next_if(|(other, _)| std::ptr::eq(*other, comm)));
            comm.p2p().wait_all(&Vec::from_iter(own.map(|(_, id)| id)));
        }
        let finish = |(entry, id): (&&Entry<'_, _>, Result<_>)| {
            let finished = entry.comm.p2p().finish(id?)?;
            entry.comm.took(finished.protocol, Placement::Host, false);
            Ok(())
        };
        transfers.iter().zip(posted).map(finish).fold(outcome, Result::and).and(refused)
    }
}

impl<T> Entry<'_, T> {
    /// Peers would otherwise pair their call with this rank's next.
    fn fail(&self, cause: &Error) {
        self.comm.node_group().control.fail(cause.clone().on_rank(self.comm.rank()), 0);
    }
}

/// Refuses a rank's transfers to itself if the group has none the other way, and nothing else would end them.
fn check_self_transfers(transfers: &[&Entry<'_, HostRequest>]) -> Result<()> {
    let to_self = || transfers.iter().filter(|entry| entry.call.call.root == entry.comm.rank());
    let is_alone = |entry: &Entry<'_, HostRequest>| {
        !transfers.iter().any(|other| {
            std::ptr::eq(other.comm, entry.comm)
                && other.call.direction() != entry.call.direction()
                && (other.call.call.root == other.comm.rank() || other.call.matching.is_from_any)
        })
    };
    to_self()
        .filter(|entry| is_alone(entry))
        .try_for_each(|entry| entry.comm.p2p().check_self_transfer(&entry.call))
}

/// Takes the turn of each rank that has a collective among these.
fn take_turns<'a>(entries: &[Entry<'a, tutti_gpu::ValidatedOp<'a>>]) -> Result<Vec<Turn<'a>>> {
    let mut comms: Vec<_> =
        entries.iter().filter(|entry| !entry.call.is_transfer()).map(|entry| entry.comm).collect();
    comms.sort_unstable_by_key(|comm| std::ptr::from_ref(*comm));
    comms.dedup_by_key(|comm| std::ptr::from_ref(*comm));
    comms.into_iter().map(|comm| comm.take_turn(true)).collect()
}

/// This thread fuses the calls of each communicator whose ranks are all here. Any other rank may have to wait,
/// and so gets a thread.
fn run_on_host(mut entries: Vec<&Entry<'_, HostRequest>>) -> Result<()> {
    entries.sort_by_key(|entry| (Arc::as_ptr(entry.comm.node_group()), entry.comm.rank()));
    let (mut outcome, mut waiters) = (Ok(()), Vec::new());
    for node_group in entries.chunk_by(|a, b| Arc::ptr_eq(a.comm.node_group(), b.comm.node_group())) {
        let ranks: Vec<_> = node_group.chunk_by(|a, b| a.comm.rank() == b.comm.rank()).collect();
        let waves = ranks[0].len();
        if ranks.len() == node_group[0].comm.size() && ranks.iter().all(|calls| calls.len() == waves) {
            outcome =
                outcome.and((0..waves).try_for_each(|wave| fuse(ranks.iter().map(|calls| calls[wave]))));
        } else {
            waiters.extend(ranks);
        }
    }
    let run = |calls: &[&Entry<'_, HostRequest>]| {
        calls.iter().try_for_each(|entry| {
            let protocol = entry.comm.host()?.call(&entry.call)?;
            entry.comm.took(protocol, Placement::Host, false);
            Ok(())
        })
    };
    outcome.and(match waiters[..] {
        [] => Ok(()),
        [only] => run(only),
        _ => on_threads(waiters, |calls| calls[0].comm, run).map(drop),
    })
}

fn fuse<'a>(entries: impl Iterator<Item = &'a Entry<'a, HostRequest>> + Clone) -> Result<()> {
    let mut ranks = entries.clone().map(|entry| entry.comm.host()).collect::<Result<Vec<_>>>()?;
    let numbers = Vec::from_iter(
        ranks.iter_mut().zip(entries.clone()).map(|(rank, entry)| rank.number(&entry.call.call)),
    );
    let engines = ranks.iter().map(|rank| &rank.engine.node);
    let calls = Vec::from_iter(engines.zip(entries.clone().map(|entry| &entry.call)));
    tutti_cpu::run_fused(&calls, &numbers)?;
    entries.for_each(|entry| entry.comm.took(Protocol::Direct, Placement::Fused, false));
    Ok(())
}
