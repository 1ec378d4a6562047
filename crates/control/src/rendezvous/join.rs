//! One rank's way into a job: it finds the root, or becomes it.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use tutti_base::log::log;
use tutti_base::os::process;
use tutti_base::os::socket::Socket;
use tutti_base::secret::{Secret, digest};
use tutti_base::settings::{HOST_TIMEOUT, Settings, Term, USUAL_TIMEOUT, posed_host};
use tutti_base::wait::delay_retry;
use tutti_base::wait::{Deadline, Due};
use tutti_base::{Error, ErrorKind, Result};

use super::client::{self, Setback};
use super::connection::Connection;
use super::handshake::{Calling, Credentials};
use super::message::{Failure, Hello};
use super::root::{Outcome, Root};
use super::{UniqueId, launcher};
use crate::cluster::{AddressTable, Listeners, is_local};
use crate::node::NodeGroup;

/// How long a rank with bad news holds up its caller, who may well exit, to tell those that have yet to come. Also
/// how much longer than the root a client waits, since the root knows who is missing.
pub(super) const LINGER: Duration = Duration::from_secs(1);

/// The longest sleep, after which a rank looks around.
pub(super) const NAP: Duration = Duration::from_millis(20);

/// Whether a rank of this process has been through a rendezvous.
static HAS_MET: AtomicBool = AtomicBool::new(false);

/// The error of a rank that has gone during set-up, whoever finds that.
pub fn went_away(rank: usize) -> Error {
    Error::new(ErrorKind::Died, format!("set-up: rank {rank} died or gave up")).blaming([rank])
}

/// The same for a rank whose connection has ended.
pub(super) fn lost(rank: usize, connection: &Connection) -> Error {
    if !connection.is_cut_off() {
        return went_away(rank);
    }
    let message = format!(
        "set-up: the host of rank {rank} is dead or cut off; TUTTI_HOST_TIMEOUT sets how long it may be silent"
    );
    Error::new(ErrorKind::Died, message).blaming([rank])
}

pub fn aborted_set_up(rank: usize) -> Error {
    Error::new(ErrorKind::Aborted, format!("set-up: rank {rank} aborted")).blaming([rank])
}

/// One rank's part in a rendezvous.
pub struct Rendezvous<'a> {
    pub id: UniqueId,
    pub rank: usize,
    pub size: usize,
    /// A rank whose settings are bad still comes, to tell the others.
    pub settings: Result<Settings>,
    /// Asked often. Its error ends the rendezvous.
    pub watch: &'a dyn Fn() -> Result<()>,
    /// Whether some rank shares no communicator with the others, and so can hear of a failure only here.
    pub has_newcomers: bool,
    /// Whether its ranks are the launcher's, and no others can take their places.
    pub is_launchers: bool,
    pub offers_ucx: crate::cluster::OffersUcx,
}

/// What a rendezvous gives a rank.
pub enum Met {
    NodeGroup(Arc<NodeGroup>),
    Hosts(AddressTable, Box<Listeners>),
}

/// Where a rank looks for the others, and what it shows them.
#[derive(Clone)]
pub(super) struct Endpoint {
    pub(super) id: UniqueId,
    /// That of the root among the ranks that could share memory with this one.
    socket_name: String,
    pub(super) spans_hosts: bool,
    pub(super) host_timeout: Duration,
    network_secret: OnceLock<Result<Secret>>,
}

impl Endpoint {
    fn new(rendezvous: &Rendezvous<'_>) -> Self {
        let id = rendezvous.id;
        let settings = rendezvous.settings.as_ref().ok();
        let pose = id.address().and_then(|_| settings.map_or_else(posed_host, Settings::posed_host));
        // Jobs that differ only in their first hosts must not meet on a host that they have in common.
        let elsewhere = id.address().map(|address| address.ip()).filter(|ip| !is_local(*ip));
        let place = u128::from_ne_bytes(digest(format!("{pose:?} {elsewhere:?}"))) as u64;
        let socket_name = match (&pose, elsewhere, rustix::process::geteuid().as_raw()) {
            (None, None, user) => format!("{}-{user}", id.name()),
            (_, _, user) => format!("{}-{user}-{place:x}", id.name()),
        };
        let host_timeout = settings.map_or(HOST_TIMEOUT, |settings| settings.host_timeout);
        Self {
            id,
            socket_name,
            spans_hosts: id.spans_hosts() || pose.is_some(),
            host_timeout,
            network_secret: OnceLock::new(),
        }
    }

    pub(super) fn network_secret(&self) -> Result<Secret> {
        self.network_secret.get_or_init(|| self.id.network_secret()).clone()
    }

    /// For the id's address of this index, or for the local socket.
    pub(super) fn credentials(&self, port: Option<usize>) -> Result<Credentials> {
        let secret = if port.is_some() { self.network_secret()? } else { self.id.secret() };
        Ok(Credentials { label: self.id.label(), secret, port: port.map_or(u8::MAX, |index| index as u8) })
    }

    /// This user, if the job's secret is from a key file.
    pub(super) fn key_owner(&self) -> Option<u32> {
        self.id.needs_key().then(|| rustix::process::geteuid().as_raw())
    }

    pub(super) fn call(
        &self,
        connection: Connection,
        port: Option<usize>,
        rank: usize,
        called: Option<SocketAddr>,
    ) -> Result<Calling> {
        Calling::new(connection, self.credentials(port)?, rank, self.key_owner(), called.map(Into::into))
    }
}

impl Rendezvous<'_> {
    /// Waits for all ranks. Either all that live get the job, or none does.
    pub fn attend(&self) -> Result<Met> {
        let shared = self.settings.iter().flat_map(Settings::shared);
        let own = Hello {
            rank: self.rank,
            size: self.size,
            process: process::identity()?,
            timeout: self.settings.as_ref().map_or(USUAL_TIMEOUT, |settings| settings.timeout),
            waited: Duration::ZERO,
            cores: process::allowed_cores(),
            terms: [Term::new("size", Some(self.size))].into_iter().chain(shared).collect(),
            failure: self.settings.as_ref().err().map(|error| Failure(error.clone().on_rank(self.rank))),
        };
        let outcome = self.attend_as(&Endpoint::new(self), own, None);
        HAS_MET.fetch_or(outcome.is_ok(), Relaxed);
        self.settings.clone().and(outcome)
    }

    /// Starts at the id's address of the index `port`, or at the local socket.
    pub(super) fn attend_as(&self, endpoint: &Endpoint, own: Hello, mut port: Option<usize>) -> Result<Met> {
        let mut deadline = Deadline::start();
        let silence = "the rendezvous is taken, but does not answer";
        loop {
            match deadline.due(own.timeout + LINGER) {
                Due::Nothing => {}
                Due::Warning(waited) => log!(WARN, "set-up has waited {waited:.1?} so far: {silence}"),
                Due::Timeout => return Err(Error::new(ErrorKind::Timeout, format!("set-up: {silence}"))),
            }
            self.look_around().map_err(|error| self.pass_on(endpoint, &own, error))?;
            let address = port.and_then(|index| endpoint.id.addresses().get(index).copied());
            let calling = match address {
                Some(address) => {
                    Some(endpoint.call(Connection::to(address)?, port.take(), self.rank, Some(address))?)
                }
                None => {
                    if let Some(socket) = Socket::listen(&endpoint.socket_name)? {
                        match Root::new(endpoint.clone(), own.clone(), socket, deadline.clone()).run(self)? {
                            Outcome::Met(met) => return Ok(met),
                            Outcome::GaveWay(index, waited) => (port, deadline) = (Some(index), waited),
                        }
                        continue;
                    }
                    self.call_local_root(endpoint)?
                }
            };
            match calling.map(|calling| client::visit(self, endpoint, calling, &own, &mut deadline)) {
                None | Some(Err(Setback::Ignored)) => delay_retry(
                    (deadline.waited() / 16).clamp(Duration::from_millis(2), Duration::from_millis(50)),
                ),
                Some(Ok(met)) => return Ok(met),
                Some(Err(Setback::Redirected(index))) => port = Some(index),
                Some(Err(Setback::Failed(error))) => return Err(error),
                Some(Err(Setback::Untold(error))) => return Err(self.pass_on(endpoint, &own, error)),
            }
        }
    }

    fn call_local_root(&self, endpoint: &Endpoint) -> Result<Option<Calling>> {
        match Socket::connect(&endpoint.socket_name)? {
            Some(socket) if !socket.peer_is_this_user() => Err(Error::usage(
                "set-up: another user holds the rendezvous; give the job another TUTTI_TOKEN",
            )),
            socket => socket
                .map(|socket| endpoint.call(Connection::Local(socket), None, self.rank, None))
                .transpose(),
        }
    }

    /// Comes to the rendezvous, anew if need be, only to tell of a failure that no root knows.
    fn pass_on(&self, endpoint: &Endpoint, own: &Hello, error: Error) -> Error {
        let endpoint = endpoint.clone();
        let own = own.clone();
        let told = error.clone();
        self.tell_latecomers(move || report(&endpoint, own, told, None));
        error
    }

    pub(super) fn look_around(&self) -> Result<()> {
        if tutti_base::wait::interrupt::is_wanted() { Err(aborted_set_up(self.rank)) } else { (self.watch)() }
    }

    /// Fails if the launcher knows that one of these ranks will never come.
    pub(super) fn check_may_come(&self, absent: &[usize]) -> Result<()> {
        // Only ranks that have been in no communicator yet are sure to have the launcher's numbers.
        let applies =
            (self.is_launchers || !HAS_MET.load(Relaxed)) && launcher::is_own_rank(self.rank, self.size);
        if applies { super::ended::check(absent, self.size, !self.is_launchers) } else { Ok(()) }
    }

    /// Runs `tell` on a thread, which goes on alone if it takes long.
    pub(super) fn tell_latecomers(&self, tell: impl FnOnce() + Send + 'static) {
        if !self.has_newcomers {
            return;
        }
        let (done, told) = mpsc::channel::<()>();
        let thread =
            std::thread::Builder::new().name("tutti-set-up".to_owned()).spawn(move || (tell(), drop(done)));
        if let (Ok(thread), Err(mpsc::RecvTimeoutError::Disconnected)) = (thread, told.recv_timeout(LINGER)) {
            let _ = thread.join();
        }
    }
}

/// Attends a rendezvous as a rank that has failed.
pub(super) fn report(endpoint: &Endpoint, own: Hello, error: Error, port: Option<usize>) {
    let rank = own.rank;
    let size = own.size;
    let settings = Err(error.clone());
    let rendezvous = Rendezvous {
        offers_ucx: |_, _| Ok(false),
        id: endpoint.id,
        rank,
        size,
        settings,
        watch: &|| Ok(()),
        has_newcomers: true,
        is_launchers: false,
    };
    let _ = rendezvous.attend_as(
        endpoint,
        Hello { failure: Some(Failure(error)), timeout: own.timeout.min(USUAL_TIMEOUT), ..own },
        port,
    );
}
