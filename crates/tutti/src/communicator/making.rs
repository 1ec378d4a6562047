//! The ways to make a communicator.

use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex};

use tutti_base::error::Doing;
use tutti_base::log::{self, log};
use tutti_base::settings::Settings;
use tutti_base::sync::lock;
use tutti_base::{Error, Result};
use tutti_control::cluster::{AddressTable, Listeners, Net};
use tutti_control::node::NodeGroup;
use tutti_control::p2p::{ComposedLink, Link, P2pOwner};
use tutti_control::rendezvous::{self, Met, Rendezvous, check_size};
use tutti_cpu::ShmLink;
use tutti_net::{NetLink, RmaClient};

use super::{Communicator, Engine, HostRank, Parts};
use crate::{Config, UniqueId};
use tutti_base::op::HostPtr;

/// Runs `body` on a thread for each item, and returns each one's outcome. Should a thread not start, the communicator of its item
/// fails, since the others would wait for it.
fn outcomes_on_threads<T: Send, R: Send>(
    items: Vec<T>,
    comm_of: impl Fn(&T) -> &Communicator,
    body: impl Fn(T) -> R + Sync,
) -> Vec<Result<R>> {
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        let start = |item| {
            let (health, body) = (comm_of(&item).health(), &body);
            let (control, rank) = (health.control.clone(), health.rank());
            let thread = std::thread::Builder::new().spawn_scoped(scope, move || {
                health.control.callers.note(health.local_rank);
                drop(health);
                body(item)
            });
            thread.doing("start a thread").map_err(|error| control.fail(error.on_rank(rank), 0))
        };
        let threads: Vec<_> = items.into_iter().map(start).collect();
        threads
            .into_iter()
            .map(|thread| thread.map_or_else(|error| Ok(Err(error)), |thread| thread.join().map(Ok)))
            .collect()
    });
    outcomes.into_iter().collect::<Result<_, _>>().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// The same, which returns all results or the most telling error.
pub(crate) fn on_threads<T: Send, R: Send>(
    items: Vec<T>,
    comm_of: impl Fn(&T) -> &Communicator,
    body: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let mut results =
        Vec::from_iter(outcomes_on_threads(items, comm_of, body).into_iter().map(|outcome| outcome?));
    // When one rank gives up, the others only hear that it left. Its own error says why.
    let own_error =
        results.iter().position(|result| result.as_ref().is_err_and(|error| error.ranks().is_empty()));
    if let Some(own_error) = own_error {
        results.swap(0, own_error);
    }
    results.into_iter().collect()
}

/// Runs `body` as each of `size` ranks, a thread for each, and returns their results in rank order.
/// If `body` panics, so does this, once all threads have ended.
pub fn spawn<R: Send>(size: usize, body: impl Fn(&Communicator) -> Result<R> + Sync) -> Result<Vec<R>> {
    Config::new().spawn(size, body)
}

/// [`spawn`] for a body with an error type of its own. Of several errors it returns the first that was made, since the others
/// may only say that its rank has left.
///
/// ```
/// let sums = tutti::try_spawn(2, |comm| -> Result<u64, Box<dyn std::error::Error + Send + Sync>> {
///     let mut count: u64 = "3".parse()?;
///     comm.all_reduce_in_place(&mut count, tutti::Op::Sum)?;
///     Ok(count)
/// });
/// assert_eq!(sums.unwrap(), [6, 6]);
/// ```
pub fn try_spawn<R: Send, E: From<Error> + Send>(
    size: usize,
    body: impl Fn(&Communicator) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    Config::new().try_spawn(size, body)
}

impl Config {
    /// [`try_spawn`], with these settings.
    pub fn try_spawn<R: Send, E: From<Error> + Send>(
        &self,
        size: usize,
        body: impl Fn(&Communicator) -> Result<R, E> + Sync,
    ) -> Result<Vec<R>, E> {
        let first_error = Mutex::new(None);
        // A rank's error is noted before its communicator is dropped.
        let run = |comm: Communicator| {
            body(&comm).map_err(|error| _ = lock(&first_error).get_or_insert(error)).ok()
        };
        let results = outcomes_on_threads(self.local(size)?, |comm| comm, run)
            .into_iter()
            .collect::<Result<Vec<_>>>()?;
        lock(&first_error).take().map_or_else(|| Ok(results.into_iter().flatten().collect()), Err)
    }

    /// [`spawn`], with these settings.
    pub fn spawn<R: Send>(
        &self,
        size: usize,
        body: impl Fn(&Communicator) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        on_threads(self.local(size)?, |comm| comm, |comm| body(&comm))
    }

    /// [`Communicator::from_env`], with these settings.
    pub fn from_env(&self) -> Result<Communicator> {
        let (id, place) = rendezvous::from_launcher(&self.0)?;
        self.attend(&id, place.rank, place.size, true, || false)
    }

    /// [`Communicator::join`], with these settings.
    pub fn join(&self, id: &UniqueId, rank: usize, size: usize) -> Result<Communicator> {
        self.join_unless(id, rank, size, || false)
    }

    /// [`Self::join`], which asks `gives_up` often while it waits. A yes fails the set-up of all ranks.
    #[doc(hidden)]
    pub fn join_unless(
        &self,
        id: &UniqueId,
        rank: usize,
        size: usize,
        gives_up: impl Fn() -> bool,
    ) -> Result<Communicator> {
        self.attend(id, rank, size, false, gives_up)
    }

    fn attend(
        &self,
        id: &UniqueId,
        rank: usize,
        size: usize,
        is_launchers: bool,
        gives_up: impl Fn() -> bool,
    ) -> Result<Communicator> {
        check_size(size, Some(id))?;
        if rank >= size {
            return Err(Error::argument(format!(
                "rank {rank} is not in a job of {size}; ranks count from 0"
            )));
        }
        let watch = || if gives_up() { Err(tutti_control::rendezvous::aborted_set_up(rank)) } else { Ok(()) };
        Communicator::meet(&Rendezvous {
            id: *id,
            rank,
            size,
            settings: self.settings(),
            watch: &watch,
            has_newcomers: true,
            is_launchers,
            offers_ucx: tutti_net::offers_ucx,
        })
    }

    /// [`Communicator::local`], with these settings.
    pub fn local(&self, size: usize) -> Result<Vec<Communicator>> {
        check_size(size, None)?;
        let settings = self.settings()?;
        let node_group = NodeGroup::within_process(size, &settings)?;
        (0..size).map(|rank| Communicator::new(node_group.clone(), rank, settings, None)).collect()
    }

    /// [`Communicator::on_devices`], with these settings.
    pub fn on_devices(&self, devices: &[usize]) -> Result<Vec<Communicator>> {
        let ranks = self.local(devices.len())?.into_iter().zip(devices).collect();
        on_threads(ranks, |(comm, _)| comm, |(comm, device)| comm.attach(*device).map(|()| comm))
    }
}

impl Communicator {
    /// Joins the job that `tutti run`, torchrun, mpirun or srun started this process in, and waits for all its
    /// ranks. Each further call makes a further communicator.
    ///
    /// ```no_run
    /// let comm = tutti::Communicator::from_env()?;
    /// println!("this is rank {} of {}", comm.rank(), comm.size());
    /// # Ok::<(), tutti::Error>(())
    /// ```
    pub fn from_env() -> Result<Self> {
        Config::new().from_env()
    }

    /// Joins the job that `id` names as one of `size` ranks, and waits for the others.
    ///
    /// ```
    /// let id = tutti::UniqueId::new()?;
    /// let peer = std::thread::spawn(move || tutti::Communicator::join(&id, 1, 2)?.barrier());
    /// tutti::Communicator::join(&id, 0, 2)?.barrier()?;
    /// peer.join().unwrap()?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    pub fn join(id: &UniqueId, rank: usize, size: usize) -> Result<Self> {
        Config::new().join(id, rank, size)
    }

    /// Makes all ranks of a job within this process: to hand to threads, or to call in a [`Group`](crate::Group).
    ///
    /// ```
    /// let ranks = tutti::Communicator::local(2)?.into_iter();
    /// let threads = Vec::from_iter(ranks.map(|comm| std::thread::spawn(move || comm.barrier())));
    /// threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    pub fn local(size: usize) -> Result<Vec<Self>> {
        Config::new().local(size)
    }

    /// Like [`Self::local`], with rank `i` attached to GPU `devices[i]`. A GPU may be listed more than once.
    pub fn on_devices(devices: &[usize]) -> Result<Vec<Self>> {
        Config::new().on_devices(devices)
    }

    pub(crate) fn meet(rendezvous: &Rendezvous<'_>) -> Result<Self> {
        let _range = log::range(&"set-up");
        match rendezvous.attend()? {
            Met::NodeGroup(node_group) => {
                Self::new(node_group, rendezvous.rank, rendezvous.settings.clone()?, None)
            }
            Met::Hosts(address_table, listeners) => Self::enter(address_table, *listeners, rendezvous, false),
        }
    }

    /// Takes the place of a rendezvous's rank in an address table. If all ranks are on one host, they meet again there.
    ///
    /// Other hosts do not wait for this one's ranks to meet. So if those fail to, a `survivor` gets a communicator that has failed, with
    /// which it takes part in the others' next shrink.
    pub(crate) fn enter(
        address_table: AddressTable,
        listeners: Listeners,
        rendezvous: &Rendezvous<'_>,
        is_survivor: bool,
    ) -> Result<Self> {
        let settings = rendezvous.settings.clone()?;
        if address_table.is_one_host() {
            check_size(rendezvous.size, None)?;
            let id = UniqueId::derive(&address_table.secret, "one host");
            return Self::meet(&Rendezvous {
                id,
                settings: Ok(settings),
                has_newcomers: false,
                ..*rendezvous
            });
        }
        address_table.check_terms(&settings)?;
        let (net, alone) = Net::start(address_table, rendezvous.rank, listeners, settings)?;
        let met = match net.topology.beside(net.me) {
            [_] => Ok((alone, 0)),
            _ => match net.meet_host(rendezvous) {
                Ok(node_group) => Ok((node_group, net.topology.local_rank(net.me))),
                Err(_) if is_survivor => Ok((alone, 0)),
                Err(error) => Err(error.with_fatal(false)),
            },
        };
        let made = met.and_then(|(node_group, local_rank)| {
            Self::new(node_group, local_rank, settings, Some(net.clone()))
        });
        made.inspect_err(|_| net.leave())
    }

    fn new(
        node_group: Arc<NodeGroup>,
        local_rank: usize,
        settings: Settings,
        net: Option<Arc<Net>>,
    ) -> Result<Self> {
        let rank = node_group.control.name(local_rank);
        let size = net.as_ref().map_or(node_group.size(), |net| net.size());
        node_group.control.statuses()[local_rank].set_timeout(&settings);
        let (engine, p2p) = start_engines(&node_group, local_rank, net.as_ref())
            .map_err(|error| node_group.control.fail(error.on_rank(rank), 0))
            .inspect_err(|_| node_group.control.leave(local_rank))?;
        node_group.control.callers.note(local_rank);
        let host = HostRank::new(node_group.clone(), local_rank, size, engine);
        node_group.control.publish(size);
        log!(INFO, "rank {rank} of {size} is ready, in process {}", std::process::id());
        let (host, (background, gpu, shrinking, predecessors, in_collective)) =
            (Arc::new(Mutex::new(host)), Default::default());
        let rma_client = net.clone().map(RmaClient::new).map(Arc::new);
        let parts = ManuallyDrop::new(Parts {
            node_group,
            host,
            p2p,
            net,
            rma_client,
            background,
            gpu,
            shrinking,
            predecessors,
            in_collective,
            kept: Default::default(),
            hash: Default::default(),
        });
        Ok(Self {
            rank,
            local_rank,
            size,
            settings,
            parents: Vec::new(),
            parts,
            route: AtomicU32::new(u32::MAX),
        })
    }
}

fn start_engines(
    node_group: &Arc<NodeGroup>,
    local_rank: usize,
    net: Option<&Arc<Net>>,
) -> Result<(Engine, P2pOwner<HostPtr>)> {
    let control = node_group.control.clone();
    node_group.watch()?;
    let mut engine = Engine { node: tutti_cpu::Collectives::new(node_group.clone(), local_rank)?, net: None };
    let mut link: Box<dyn Link<_>> = Box::new(ShmLink::new(node_group.clone(), local_rank)?);
    if let Some(net) = net {
        let memory = Arc::new(tutti_cpu::HostMemory::new(node_group.clone())?);
        engine.net = Some(tutti_net::Collectives::on_host(net.clone(), node_group.clone(), memory)?);
        link = Box::new(ComposedLink::new(link, NetLink::on_host(net.clone()), control.clone()));
    }
    Ok((engine, P2pOwner::new(link, (control, local_rank), net.cloned(), false)?))
}
