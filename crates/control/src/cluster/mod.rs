//! The control plane of a communicator that spans hosts.
//!
//! Each rank has [`Listeners`], at which its control service takes callers. Connections are made when they are first needed. Control services use
//! theirs for news of failures and waits, and hand the others to the network engine.

mod address;
mod listeners;
mod liveness;
mod membership;
mod service;
pub mod tcp;

use std::sync::atomic::{AtomicU64, Ordering::Acquire};
use std::sync::{Arc, Mutex, OnceLock};

pub use address::{Address, Interface, check_route, is_local, resolve};
pub use listeners::{
    AddressList, AddressTable, BindAddress, Listeners, OffersUcx, PeerAddress, Purpose, Stream,
};
use tutti_base::error::Numbered;
use tutti_base::log::log;
use tutti_base::monitor::Task;
use tutti_base::os::poll::Waker;
use tutti_base::os::process::allow_more_files;
use tutti_base::secret::Secret;
use tutti_base::settings::{Network, Settings};
use tutti_base::sync::lock;
use tutti_base::{Error, Result};
use tutti_plan::hosts::{HostTopology, InterNodeSchedule};
use tutti_plan::{MAX_RANKS, name_ranks};

use crate::node::{Control, NodeGroup};
use service::ControlService;

pub use liveness::Liveness;
pub use service::{Agreement, Awaited, IdleProgress, WaitState};

/// One rank of such a communicator, as all its threads see it.
pub struct Net {
    pub me: usize,
    pub topology: HostTopology,
    pub network: Network,
    pub bind_address: BindAddress,
    pub address_table: AddressTable,
    /// That of a node group of this rank alone, and that of its host's once they have met.
    first_control: Arc<Control>,
    control: OnceLock<Arc<Control>>,
    pub settings: Settings,
    service: Mutex<ControlService>,
    /// Counts the callers that it has taken for the network engine.
    arrivals: AtomicU64,
    /// Has the monitor run the control service.
    waker: Waker,
    task: Mutex<Option<Arc<Task>>>,
}

/// The settings of the node group that a rank has on its host.
pub(crate) fn node_settings(topology: &HostTopology, me: usize, settings: Settings) -> Settings {
    let scratch = InterNodeSchedule::most_scratch(topology, me, &settings.chunk_sizes(false));
    Settings { inter_node_scratch: (scratch as usize).next_multiple_of(1 << 12), ..settings }
}

impl Net {
    /// Takes the node group in which the ranks of this host have met.
    pub(crate) fn move_to(&self, node_group: &NodeGroup) {
        let control = &node_group.control;
        control.join_hosts(self.topology.beside(self.me));
        control.statuses()[self.topology.local_rank(self.me)].set_timeout(&self.settings);
        // The control service fails the communicator under this lock.
        let _service = lock(&self.service);
        self.control.get_or_init(|| control.clone());
        if let Err(cause) = self.first_control.check() {
            control.fail(cause, self.first_control.abort_flag().stop_from.load(Acquire));
        }
    }

    /// Starts the control service, which runs until [`Self::leave`]. It comes with a node group of this rank alone.
    pub fn start(
        address_table: AddressTable,
        me: usize,
        listeners: Listeners,
        settings: Settings,
    ) -> Result<(Arc<Self>, Arc<NodeGroup>)> {
        let topology = HostTopology::new(
            address_table.peer_addresses.iter().map(|peer_address| peer_address.host),
            HostTopology::WIDTH,
        );
        if let Some(ranks) =
            (0..topology.ranks()).map(|rank| topology.beside(rank)).find(|ranks| ranks.len() > MAX_RANKS)
        {
            let message =
                format!("set-up: {} are on one host, which may hold {MAX_RANKS}", name_ranks(ranks));
            return Err(Error::argument(message).blaming(ranks.iter().copied()));
        }
        let network = if address_table.peer_addresses.iter().all(|peer_address| peer_address.has_ucx != 0) {
            Network::Ucx
        } else {
            Network::Tcp
        };
        // A rank may come to have several connections to every other.
        allow_more_files();
        let bind_address = listeners.bind_address.clone();
        let Interface { name, ip } = &bind_address.interface;
        log!(
            INFO,
            "rank {me} is on host {}, and reaches the others over {network} from {ip} ({name})",
            topology.host_of(me)
        );
        let alone = NodeGroup::within_process(1, &node_settings(&topology, me, settings))?;
        alone.control.join_hosts(&[me]);
        alone.control.statuses()[0].set_timeout(&settings);
        let net = Arc::new(Self {
            me,
            topology,
            network,
            bind_address,
            address_table,
            first_control: alone.control.clone(),
            control: OnceLock::new(),
            settings,
            service: Default::default(),
            arrivals: Default::default(),
            waker: Waker::new()?,
            task: Default::default(),
        });
        *lock(&net.task) = Some(Arc::new(service::start(net.clone(), listeners)?));
        Ok((net, alone))
    }

    #[inline]
    pub fn control(&self) -> &Arc<Control> {
        self.control.get().unwrap_or(&self.first_control)
    }

    /// That, and this rank's place in it.
    pub(crate) fn place(&self) -> (&Arc<Control>, usize) {
        self.control
            .get()
            .map_or((&self.first_control, 0), |control| (control, self.topology.local_rank(self.me)))
    }

    pub fn size(&self) -> usize {
        self.topology.ranks()
    }

    /// Fails the communicator because of this rank's own trouble.
    pub fn fail(&self, error: Error) -> Error {
        self.fail_from(error.on_rank(self.me), 0)
    }

    /// Fails the communicator because of a call.
    pub fn fail_in(&self, error: Error, call: impl Numbered) -> Error {
        self.fail_from(error, call.place().unwrap_or(0))
    }

    /// What all its ranks know, and nobody else.
    pub fn secret(&self) -> &Secret {
        &self.address_table.secret
    }

    /// Fails the communicator from a collective on, and has the control service tell the others.
    pub fn fail_from(&self, error: Error, number: u64) -> Error {
        let cause = self.control().fail(error, number);
        self.waker.ring();
        cause
    }
}
