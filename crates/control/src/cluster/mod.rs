//! The control plane of a communicator that spans hosts.
//!
//! Each rank has [`Listeners`], at which its control service takes callers. Connections are made when they are first needed. Control services use
//! theirs for news of failures and waits, and hand the others to the network engine.

mod address;
mod listeners;
mod liveness;
mod service;
pub mod tcp;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

pub use address::{Address, Interface, check_route, is_local, resolve};
pub use listeners::{
    AddressList, AddressTable, BindAddress, Handshake, Listeners, OffersUcx, PeerAddress, Purpose,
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
use tutti_plan::hosts::HostTopology;
use tutti_plan::{MAX_RANKS, name_ranks};

use crate::node::Control;
use service::ControlService;

pub use liveness::Liveness;
pub use service::{Agreement, Arrival, Awaited, IdleProgress, KernelWatch, WaitState};

/// One rank of such a communicator, as all its threads see it.
pub struct Net {
    pub me: usize,
    pub topology: HostTopology,
    pub network: Network,
    pub bind_address: BindAddress,
    pub address_table: AddressTable,
    pub control: Arc<Control>,
    pub settings: Settings,
    service: Mutex<ControlService>,
    /// Counts the callers that it has taken for the network engine.
    arrivals: AtomicU64,
    /// Has the monitor run the control service.
    waker: Waker,
    task: Mutex<Option<Arc<Task>>>,
}

impl Net {
    /// Starts the control service, which runs until [`Self::leave`].
    pub fn start(
        address_table: AddressTable,
        me: usize,
        listeners: Listeners,
        control: Arc<Control>,
        settings: Settings,
    ) -> Result<Arc<Self>> {
        let topology = HostTopology::new(
            address_table.peer_addresses.iter().map(|peer_address| peer_address.host),
            HostTopology::WIDTH,
        );
        let mut ranks_on_host = vec![0; topology.ranks()];
        (0..topology.ranks()).for_each(|rank| ranks_on_host[topology.host_of(rank)] += 1);
        if let Some(rank) =
            (0..topology.ranks()).find(|rank| ranks_on_host[topology.host_of(*rank)] > MAX_RANKS)
        {
            let ranks: Vec<_> = topology.beside(rank).collect();
            let message =
                format!("set-up: {} are on one host, which may hold {MAX_RANKS}", name_ranks(&ranks));
            return Err(Error::argument(message).blaming(ranks));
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
        let net = Arc::new(Self {
            me,
            topology,
            network,
            bind_address,
            address_table,
            control,
            settings,
            service: Default::default(),
            arrivals: Default::default(),
            waker: Waker::new()?,
            task: Default::default(),
        });
        *lock(&net.task) = Some(Arc::new(service::start(net.clone(), listeners)?));
        Ok(net)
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
        let cause = self.control.fail(error, number);
        self.waker.ring();
        cause
    }
}
