//! A rank that has found a root: it says who it is, and follows the root into the job.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use tutti_base::log::log;
use tutti_base::os::poll::PollSet;
use tutti_base::os::socket::Received;
use tutti_base::wait::{Deadline, Due};
use tutti_base::{Error, ErrorKind, Result};

use super::connection::Connection;
use super::handshake::{Calling, Progress};
use super::join::{Endpoint, LINGER, Met, NAP, Rendezvous, lost};
use super::message::{Failure, Hello, Message, damaged};
use crate::cluster::{AddressTable, BindAddress, is_local};
use crate::node::{MemberList, NodeGroup, ShmHandles};

/// How long a caller waits for a port's first word, before it starts again. Something else may have the port by now.
const GREETING: Duration = Duration::from_secs(5);

/// The end of a visit that gave no job.
pub(super) enum Setback {
    /// The root hung up without a word, so there may be another by now.
    Ignored,
    /// The root has given way to that at the id's address of this index.
    Redirected(usize),
    /// No root knows of it: that has gone, or has not heard from this rank yet.
    Untold(Error),
    Failed(Error),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// A client's waits for its root.
struct Waiter<'a> {
    rendezvous: &'a Rendezvous<'a>,
    deadline: &'a mut Deadline,
    timeout: Duration,
    /// The root's rank, once it has told it.
    root: Option<usize>,
    /// Whom the root last said that it waits for.
    awaited: Option<String>,
    /// Until then the root may give way to another.
    have_all_come: bool,
    /// Whether the root's last word may be on its way, and since when a rank has seemed to be gone.
    may_be_done: bool,
    gone_since: Option<Instant>,
}

pub(super) fn visit(
    rendezvous: &Rendezvous<'_>,
    endpoint: &Endpoint,
    mut calling: Calling,
    own: &Hello,
    deadline: &mut Deadline,
) -> Result<Met, Setback> {
    let mut waiter = Waiter {
        rendezvous,
        deadline,
        timeout: own.timeout,
        root: None,
        awaited: None,
        have_all_come: false,
        may_be_done: false,
        gone_since: None,
    };
    loop {
        match (calling.advance()?, calling.connection.is_local()) {
            (Progress::Proven, _) => break,
            (Progress::Pending, false) if calling.since.elapsed() > GREETING => return Err(Setback::Ignored),
            (Progress::Pending, _) => {
                rendezvous.look_around().map_err(Setback::Untold)?;
                waiter.sleep(&calling.connection, 1)?;
            }
            (Progress::WrongSecret | Progress::Foreign, true) => {
                Err(Error::usage("set-up: the rendezvous belongs to a job with another unique id"))?
            }
            _ => return Err(Setback::Ignored),
        }
    }
    let mut connection = calling.connection;
    connection.trust(endpoint.host_timeout);
    // Where a send fails, the next receive tells why.
    let _ = connection
        .send(&Message::hello(&Hello { waited: waiter.deadline.waited(), ..own.clone() }).encode(), &[]);
    let outcome = waiter.follow(endpoint, &mut connection);
    if let Err(Setback::Failed(error)) = &outcome {
        // The root must not take it for a death that this rank goes.
        let _ = connection.send(&Message::failed(error).encode(), &[]);
    }
    outcome
}

impl Waiter<'_> {
    fn follow(&mut self, endpoint: &Endpoint, connection: &mut Connection) -> Result<Met, Setback> {
        let (Message::Welcome(root), _) = self.hear(connection, 1)? else { return Err(damaged().into()) };
        self.root = Some(root);
        let next = self.hear(connection, 2)?;
        (self.awaited, self.have_all_come) = (None, true);
        match next {
            (Message::MemberList(member_list), memory) => self.share_memory(connection, member_list, memory),
            (Message::OpenListeners(ip), _) => self.open_listeners(endpoint, connection, ip),
            _ => Err(damaged().into()),
        }
    }

    fn share_memory(
        &mut self,
        connection: &mut Connection,
        member_list: MemberList,
        memory: Vec<OwnedFd>,
    ) -> Result<Met, Setback> {
        let enter = |settings| NodeGroup::enter(ShmHandles::received(member_list, memory)?, &settings);
        let node_group = self
            .rendezvous
            .settings
            .clone()
            .and_then(enter)
            .map_err(|error| error.on_rank(self.rendezvous.rank))?;
        let _ = connection.send(&Message::Ready.encode(), &[]);
        match self.hear(connection, 3) {
            Ok(_) => Ok(Met::NodeGroup(node_group)),
            // Its reason goes first, since the root asks for one as soon as it finds set-up called off.
            Err(setback) => {
                if let Setback::Failed(error) = &setback {
                    let _ = connection.send(&Message::failed(error).encode(), &[]);
                }
                if node_group.control.settle(false) { Ok(Met::NodeGroup(node_group)) } else { Err(setback) }
            }
        }
    }

    /// `reached_at` is the address by which other hosts reach the root's.
    fn open_listeners(
        &mut self,
        endpoint: &Endpoint,
        connection: &mut Connection,
        reached_at: IpAddr,
    ) -> Result<Met, Setback> {
        let called = connection.addresses().map(|[_, root]| root).filter(|root| !is_local(root.ip()));
        let open = |settings| {
            let bind_address = BindAddress::toward(
                called.unwrap_or(SocketAddr::new(reached_at, 1)),
                &settings,
                self.rendezvous.offers_ucx,
            )?;
            Ok((bind_address.open(&settings)?, endpoint.network_secret()?))
        };
        let (listeners, secret) = self
            .rendezvous
            .settings
            .clone()
            .and_then(open)
            .map_err(|error| error.on_rank(self.rendezvous.rank))?;
        let _ = connection.send(&Message::PeerAddress(listeners.peer_address).encode(), &[]);
        (*self.deadline, self.may_be_done) = (Deadline::start(), true);
        let (Message::AddressList(addresses), _) = self.hear(connection, 3)? else {
            return Err(damaged().into());
        };
        if addresses.peer_addresses.len() != self.rendezvous.size {
            return Err(damaged().into());
        }
        Ok(Met::Hosts(AddressTable::new(&secret, addresses), Box::new(listeners)))
    }

    /// The root's next word. It has so many `lingers` beyond the timeout for that.
    fn hear(
        &mut self,
        connection: &mut Connection,
        lingers: u32,
    ) -> Result<(Message, Vec<OwnedFd>), Setback> {
        loop {
            match connection.receive()? {
                Received::Message(message, descriptors) => match Message::decode(&message) {
                    Message::Awaiting(ranks) => self.awaited = Some(ranks),
                    Message::Redirect(index) => return Err(Setback::Redirected(index)),
                    Message::Failed(Failure(error)) => return Err(error.into()),
                    message => return Ok((message, descriptors)),
                },
                Received::Closed => {
                    return Err(self
                        .root
                        .map_or(Setback::Ignored, |root| Setback::Untold(lost(root, connection))));
                }
                Received::Nothing => {
                    self.look_around().map_err(|error| self.give_up(connection, error))?;
                    self.sleep(connection, lingers)?;
                }
            }
        }
    }

    /// A root that gives way reads no more, so this waits a while to see that the root has heard.
    fn give_up(&self, connection: &mut Connection, error: Error) -> Setback {
        if self.have_all_come || !self.rendezvous.has_newcomers {
            return Setback::Failed(error);
        }
        let _ = connection.send(&Message::failed(&error).encode(), &[]);
        let start = Instant::now();
        while start.elapsed() < LINGER {
            match connection.receive() {
                Ok(Received::Nothing) => nap(connection),
                Ok(Received::Message(message, _)) => match Message::decode(&message) {
                    Message::Welcome(_) | Message::Awaiting(_) => {}
                    Message::Redirect(_) => return Setback::Untold(error),
                    _ => break,
                },
                Ok(Received::Closed) | Err(_) => return Setback::Untold(error),
            }
        }
        Setback::Failed(error)
    }

    fn look_around(&mut self) -> Result<()> {
        if let Err(error) = self.rendezvous.look_around() {
            // A rank that has gone may have had its address table first.
            let may_be_done = self.may_be_done && error.kind() == ErrorKind::Died;
            if !may_be_done || self.gone_since.get_or_insert_with(Instant::now).elapsed() > LINGER {
                return Err(error);
            }
        }
        Ok(())
    }

    /// Returns when there is news, or it is time to look around.
    fn sleep(&mut self, connection: &Connection, lingers: u32) -> Result<()> {
        let root = || match (self.root, connection) {
            (Some(rank), _) => format!("rank {rank}"),
            (None, Connection::Local(socket)) => {
                format!("the rank that hosts it, in process {},", socket.peer().map_or(0, |peer| peer.pid))
            }
            (None, Connection::Tcp(_)) => "the rank that hosts it, at its port,".to_owned(),
        };
        if let Due::Warning(waited) = self.deadline.due(self.timeout) {
            let whom = self.awaited.clone().unwrap_or_else(|| format!("{} to answer", root()));
            log!(WARN, "set-up has waited {waited:.1?} so far for {whom}");
        }
        if self.deadline.waited() > self.timeout + LINGER * lingers {
            return Err(Error::new(ErrorKind::Timeout, format!("set-up: {} stopped answering", root()))
                .blaming(self.root));
        }
        nap(connection);
        Ok(())
    }
}

fn nap(connection: &Connection) {
    let mut poll_set = PollSet::new(NAP);
    connection.watch(&mut poll_set);
    drop(poll_set.wait());
}
