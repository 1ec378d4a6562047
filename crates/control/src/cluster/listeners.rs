//! Where a rank listens, and what a caller must say.

use std::net::SocketAddr;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tutti_base::codec::{decode, encode};
use tutti_base::error::Doing;
use tutti_base::os::process::random;
use tutti_base::secret::{Proof, Secret};
use tutti_base::settings::Settings;
use tutti_base::{Error, ErrorKind, Result};

use super::address::host_name;
use super::tcp::{Listener, TcpSocket};
use super::{Address, Interface};

/// What all ranks know of each.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct PeerAddress {
    pub(crate) host: [u8; 16],
    /// Random, so it tells these listeners from any others.
    name: [u8; 16],
    pub(crate) address: Address,
    pub(super) has_ucx: u8,
    /// Set in a shrink, whose new communicator has GPUs only if all its ranks had.
    pub has_gpu: u8,
    /// A digest of the settings that all ranks must share: a byte for each, and then the rest for all.
    terms: [u8; 12],
}

fn digest(settings: &Settings) -> [u8; 12] {
    let values = settings.shared().map(|term| term.value);
    let mut bytes =
        values.iter().map(|value| Sha256::digest(value)[0]).chain(Sha256::digest(values.join("\n")));
    [(); 12].map(|()| bytes.next().unwrap_or(0))
}

/// What is sent of an [`AddressTable`].
#[derive(Clone, Serialize, Deserialize)]
pub struct AddressList {
    /// Random, so it also tells one list from another.
    pub salt: [u8; 16],
    pub peer_addresses: Vec<PeerAddress>,
}

/// Where each rank of a communicator that may span hosts listens.
#[derive(Clone)]
pub struct AddressTable {
    pub secret: Secret,
    salt: [u8; 16],
    pub peer_addresses: Vec<PeerAddress>,
}

impl AddressTable {
    /// Its secret follows from one that its ranks have in common already, and a random salt.
    pub fn new(known: &Secret, AddressList { salt, peer_addresses }: AddressList) -> Self {
        Self { secret: known.derive(&salt), salt, peer_addresses }
    }

    pub fn is_one_host(&self) -> bool {
        self.peer_addresses.iter().all(|peer_address| peer_address.host == self.peer_addresses[0].host)
    }

    /// The rendezvous compares settings, but across hosts a split or a shrink has none. All ranks get the same error.
    pub fn check_terms(&self, settings: &Settings) -> Result<()> {
        let first = self.peer_addresses[0].terms;
        let Some(rank) = self.peer_addresses.iter().position(|peer_address| peer_address.terms != first)
        else {
            return Ok(());
        };
        // Their variables were compared when they first met, so it is the program's doing.
        let differing =
            (0..first.len()).find(|index| first[*index] != self.peer_addresses[rank].terms[*index]);
        let name = differing.and_then(|index| settings.shared().get(index)?.method.clone());
        let name = name.unwrap_or("a setting".to_owned());
        let message = format!("set-up: rank {rank} differs from rank 0 in {name}");
        Err(Error::new(ErrorKind::Mismatch, message).blaming([0, rank]))
    }

    pub(crate) fn list(&self) -> AddressList {
        AddressList { salt: self.salt, peer_addresses: self.peer_addresses.clone() }
    }
}

/// Where a rank takes callers. It opens before its peer address is given out, so a refused call means that it has gone.
pub struct Listeners {
    pub peer_address: PeerAddress,
    pub(super) bind_address: BindAddress,
    pub(super) listener: Listener,
}

/// What the listeners of a rank's further communicators have in common with its first.
#[derive(Clone)]
pub struct BindAddress {
    pub interface: Interface,
    host: [u8; 16],
    offers_ucx: OffersUcx,
}

/// Whether this rank can use UCX beside the named interface. Only the network engine knows.
pub type OffersUcx = fn(&str, &Settings) -> Result<bool>;

impl BindAddress {
    /// On the interface that reaches the rendezvous.
    pub(crate) fn toward(rendezvous: SocketAddr, settings: &Settings, offers_ucx: OffersUcx) -> Result<Self> {
        Ok(Self {
            offers_ucx,
            host: host_name(settings.posed_host().as_deref()),
            interface: Interface::choose(Some(rendezvous))?,
        })
    }

    pub fn open(&self, settings: &Settings) -> Result<Listeners> {
        let has_ucx = (self.offers_ucx)(&self.interface.name, settings)?;
        let ip = self.interface.ip;
        let listen = || {
            let listener = Listener::new(SocketAddr::new(ip, 0))?;
            listener.port().map(|port| (listener, port))
        };
        let (listener, port) = listen().doing(&format!("listen at {ip}"))?;
        let address = SocketAddr::new(ip, port).into();
        let peer_address = PeerAddress {
            host: self.host,
            name: random()?,
            address,
            has_ucx: has_ucx.into(),
            has_gpu: 0,
            terms: digest(settings),
        };
        Ok(Listeners { peer_address, bind_address: self.clone(), listener })
    }
}

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Purpose {
    Control,
    Collectives,
    /// The frames of sends and receives, which are in no order with collectives. Each rank calls on those that it sends to.
    Frames,
    /// The data of large messages.
    Transfers,
    /// One-sided calls on heaps. Each rank calls on those whose memory it uses.
    Rma,
    GpuCollectives,
    GpuFrames,
    GpuTransfers,
    /// It carries nothing, so that how it ends shows whether a rank has.
    Idle,
}

/// Which of a pair's connections one is: its purpose, and 0 or the number of a further socket for long messages.
pub type Stream = (Purpose, u8);

/// A caller's first message. Its proof holds for one connection to one rank, which answers with a proof of its own.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Handshake {
    caller: usize,
    callee: usize,
    stream: Stream,
    pub(super) nonce: [u8; 16],
    proof: Proof,
}

impl Handshake {
    fn new(address_table: &AddressTable, caller: usize, callee: usize, stream: Stream) -> Result<Self> {
        let handshake = Self { caller, callee, stream, nonce: random()?, proof: Proof::default() };
        Ok(Self { proof: address_table.secret.prove("handshake", &handshake.claim()), ..handshake })
    }

    /// Reads a member's handshake at a listener of rank `me`.
    pub(super) fn read(
        address_table: &AddressTable,
        me: usize,
        message: &[u8],
    ) -> Option<(Self, usize, Stream)> {
        let handshake: Self = decode(message)?;
        let is_member = address_table.secret.verifies("handshake", &handshake.claim(), &handshake.proof)
            && handshake.callee == me
            && handshake.caller < address_table.peer_addresses.len();
        is_member.then_some((handshake, handshake.caller, handshake.stream))
    }

    fn claim(&self) -> Vec<u8> {
        encode(&(self.caller, self.callee, self.stream, self.nonce))
    }

    pub(super) fn answer(&self, address_table: &AddressTable) -> Proof {
        address_table.secret.prove("answer", &self.claim())
    }
}

impl AddressTable {
    /// Begins a connection from rank `me` to another's listeners.
    pub fn connect(&self, me: usize, peer: usize, stream: Stream) -> Result<TcpSocket> {
        let handshake = Handshake::new(self, me, peer, stream)?;
        let mut socket =
            TcpSocket::connect(self.peer_addresses[peer].address.get()).doing("connect to another rank")?;
        socket.send(&encode(&handshake));
        socket.require(handshake.answer(self));
        Ok(socket)
    }
}
