//! A root's listening sockets, and the callers at them that have yet to say who they are. No stranger can hold it up.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};
use tutti_base::log::log;
use tutti_base::os::poll::PollSet;
use tutti_base::os::process::allow_more_files;
use tutti_base::os::socket::{Received, Socket};
use tutti_base::{Error, ErrorKind, Result};

use super::connection::Connection;
use super::handshake::{Accepting, Progress};
use super::join::Endpoint;
use super::message::{Hello, Message};
use super::port::{GRACE, Port};

/// Callers that have not said hello yet, beyond as many as could be ranks. With more, the oldest is dropped, and calls
/// again if it is a rank.
const MOST_STRANGERS: usize = 64;
/// The descriptors that a process needs beside a root's one for each rank.
const SPARE_FILES: u64 = 32;

pub(super) struct Lobby {
    endpoint: Endpoint,
    size: usize,
    socket: Socket,
    port: Option<Port>,
    /// Each with whether it has proved itself.
    callers: Vec<(Accepting, bool)>,
    /// The ranks that callers with another key of this user's have claimed to be, and when first and last.
    shut_out: BTreeMap<usize, (Instant, Instant)>,
    /// Whether any caller has had a wrong secret.
    has_refused: bool,
    /// Whether any caller has hung up before it said hello.
    pub(super) has_lost_caller: bool,
}

impl Lobby {
    pub(super) fn new(endpoint: &Endpoint, own: &Hello, socket: Socket) -> Self {
        Self {
            endpoint: endpoint.clone(),
            size: own.size,
            socket,
            port: Port::new(endpoint, own.rank),
            callers: Default::default(),
            shut_out: Default::default(),
            has_refused: Default::default(),
            has_lost_caller: false,
        }
    }

    /// See [`Port::advance`].
    pub(super) fn look_for_other_root(
        &mut self,
        waited: Duration,
        has_rank_0: bool,
        has_callers: bool,
    ) -> Result<Option<usize>> {
        self.port.as_mut().map_or(Ok(None), |port| port.advance(waited, has_rank_0, has_callers))
    }

    /// Returns whether it had one.
    pub(super) fn close_port(&mut self) -> bool {
        self.port.take().is_some()
    }

    /// The callers that have proved themselves since the last look, with their first messages.
    pub(super) fn take_members(&mut self) -> Result<Vec<(Connection, Message)>> {
        let accepted = self.accept();
        let surplus = self.callers.len().saturating_sub(MOST_STRANGERS + self.size);
        let mut members = Vec::new();
        for (mut caller, mut is_proven) in std::mem::take(&mut self.callers).into_iter().skip(surplus) {
            match if is_proven { Progress::Proven } else { caller.advance() } {
                Progress::Pending => {}
                Progress::Proven => {
                    if !std::mem::replace(&mut is_proven, true) {
                        caller.connection.trust(self.endpoint.host_timeout);
                    }
                    match caller.connection.receive() {
                        Ok(Received::Nothing) => {}
                        Ok(Received::Message(message, _)) => {
                            members.push((caller.connection, Message::decode(&message)));
                            continue;
                        }
                        Ok(Received::Closed) | Err(_) => {
                            self.has_lost_caller = true;
                            continue;
                        }
                    }
                }
                Progress::WrongSecret => {
                    self.note_refusal(&caller);
                    continue;
                }
                Progress::Closed => {
                    self.has_lost_caller = true;
                    continue;
                }
                Progress::Foreign => continue,
            }
            self.callers.push((caller, is_proven));
        }
        match accepted {
            Err(error) if members.is_empty() && self.callers.is_empty() => return Err(error),
            // Strangers may have taken the last descriptors.
            Err(_) => self.callers.retain(|(caller, _)| caller.since.elapsed() < Duration::from_secs(1)),
            Ok(()) => {}
        }
        Ok(members)
    }

    fn accept(&mut self) -> Result<()> {
        for _ in 0..MOST_STRANGERS / 2 {
            let before = self.callers.len();
            let accepted = self.accept_once().or_else(|_| {
                allow_more_files();
                self.accept_once()
            });
            if accepted.map(|()| self.callers.len())? == before {
                break;
            }
        }
        Ok(())
    }

    fn accept_once(&mut self) -> Result<()> {
        if let Some(socket) = self.socket.accept()?.filter(Socket::peer_is_this_user) {
            self.callers.push((
                Accepting::new(Connection::Local(socket), self.endpoint.credentials(None)?, None)?,
                false,
            ));
        }
        let remote = self.port.as_ref().map_or(Ok(None), Port::accept)?;
        self.callers.extend(remote.map(|caller| (caller, false)));
        Ok(())
    }

    /// A root keeps a connection to every rank.
    pub(super) fn check_open_files(&self) -> Result<()> {
        let needed = self.size as u64 + SPARE_FILES;
        if getrlimit(Resource::Nofile).current.is_none_or(|limit| limit >= needed + SPARE_FILES) {
            return Ok(());
        }
        match allow_more_files() {
            most if most >= needed => Ok(()),
            most => Err(Error::new(
                ErrorKind::System,
                format!(
                    "set-up of {} ranks needs {needed} open files, and the hard limit is {most}; raise `ulimit -Hn`",
                    self.size
                ),
            )),
        }
    }

    fn note_refusal(&mut self, caller: &Accepting) {
        if !std::mem::replace(&mut self.has_refused, true) {
            let from = caller
                .connection
                .addresses()
                .map_or("this host".to_owned(), |[_, theirs]| theirs.ip().to_string());
            log!(WARN, "set-up has refused a caller from {from}, which lacks the job's secret");
        }
        if let Some(claim) = caller.claim.filter(|claim| Some(claim.key_owner) == self.endpoint.key_owner())
            && (claim.rank as usize) < self.size
        {
            let now = Instant::now();
            self.shut_out.entry(claim.rank as usize).or_insert((now, now)).1 = now;
        }
    }

    /// Fails if an absent rank has come, but from a host with another key file. A job with a token never does, so that
    /// no stranger can fail it.
    pub(super) fn check_none_is_shut_out(&self, absent: &[usize]) -> Result<()> {
        // A rank keeps calling until its own grace is over. One of a job that has just ended does not.
        let has_insisted =
            |(first, last): &(Instant, Instant)| first.elapsed() > GRACE && *last - *first > GRACE / 2;
        let mut overdue =
            self.shut_out.iter().filter(|(rank, calls)| has_insisted(calls) && absent.contains(rank));
        match overdue.next().zip(self.port.as_ref()) {
            Some(((rank, _), port)) => {
                Err(port.wrong_secret(&format!("rank {rank}")).about("set-up").blaming([*rank]))
            }
            None => Ok(()),
        }
    }

    /// Completes "they did not come", with what that may be due to.
    pub(super) fn hint(&self, has_callers: bool) -> String {
        match &self.port {
            Some(port) if self.has_refused => format!("; {}", port.wrong_secret("a caller")),
            Some(port) => port.hint(has_callers),
            None => "; all ranks must be on this host, as one user".to_owned(),
        }
    }

    pub(super) fn watch(&self, poll_set: &mut PollSet) {
        poll_set.add(&self.socket, true, false);
        self.callers.iter().for_each(|(caller, _)| caller.connection.watch(poll_set));
        self.port.iter().for_each(|port| port.watch(poll_set));
    }
}
