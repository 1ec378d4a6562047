//! The rank that came first: it admits the others, and founds the job.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tutti_base::codec;
use tutti_base::log::log;
use tutti_base::os::poll::PollSet;
use tutti_base::os::process::random;
use tutti_base::os::socket::{Received, Socket};
use tutti_base::settings::USUAL_TIMEOUT;
use tutti_base::wait::Backoff;
use tutti_base::wait::{Deadline, Due};
use tutti_base::{Error, ErrorKind, Result};
use tutti_plan::name_ranks;

use super::check_size;
use super::connection::Connection;
use super::join::{Endpoint, LINGER, Met, NAP, Rendezvous, lost, report};
use super::lobby::Lobby;
use super::message::{Failure, Hello, Message, VERSION, damaged};
use crate::cluster::{AddressList, AddressTable, BindAddress};
use crate::node::{MemberList, NodeGroup, ShmHandles};
use tutti_plan::MOST_RANKS;

/// How often a root tells its clients whom it waits for, and asks the launcher about those.
const PROGRESS: Duration = Duration::from_millis(200);

pub(super) enum Outcome {
    Met(Met),
    /// Another root listens at the id's address of this index. The wait goes on there.
    GaveWay(usize, Deadline),
}

struct Client {
    rank: usize,
    connection: Connection,
    /// What it was last told of the absent ranks.
    told: Arc<str>,
}

pub(super) struct Root {
    endpoint: Endpoint,
    /// The root itself is the first.
    attendees: Vec<Hello>,
    present: BTreeSet<usize>,
    /// The ranks that wait to hear from it.
    clients: Vec<Client>,
    /// Closed once all have come.
    lobby: Option<Lobby>,
    /// The address by which other hosts reach this one, once a rank has come to its port.
    reached_at: Option<IpAddr>,
    deadline: Deadline,
    /// The earliest of all attendees' limits, on the root's clock.
    timeout: Duration,
    /// The first thing that went wrong.
    trouble: Option<Error>,
}

impl Root {
    pub(super) fn new(endpoint: Endpoint, own: Hello, socket: Socket, deadline: Deadline) -> Self {
        Self {
            lobby: Some(Lobby::new(&endpoint, &own, socket)),
            endpoint,
            present: [own.rank].into(),
            timeout: own.timeout,
            trouble: own.failure.clone().map(|Failure(error)| error),
            attendees: vec![own],
            clients: Vec::new(),
            reached_at: None,
            deadline,
        }
    }

    pub(super) fn run(mut self, rendezvous: &Rendezvous<'_>) -> Result<Outcome> {
        let outcome = match self.gather(rendezvous) {
            Ok(Some(index)) => {
                self.lobby = None;
                self.dismiss(&Message::Redirect(index));
                return Ok(Outcome::GaveWay(index, self.deadline));
            }
            Ok(None) => {
                self.lobby = None;
                self.attendees.sort_by_key(|hello| hello.rank);
                match self.reached_at {
                    Some(ip) => self.list_listeners(rendezvous, ip),
                    None => self.share_memory(rendezvous).map(Met::NodeGroup),
                }
            }
            Err(error) => Err(error),
        };
        self.dismiss(&match &outcome {
            Ok(Met::NodeGroup(_)) => Message::Go,
            Ok(Met::Hosts(address_table, _)) => Message::AddressList(address_table.list()),
            Err(error) => Message::failed(error),
        });
        if let (Err(error), false) = (&outcome, self.has_all()) {
            let error = error.clone();
            rendezvous.tell_latecomers(move || self.turn_away(error));
        }
        outcome.map(Outcome::Met)
    }

    fn tell_all(&mut self, message: &Message) {
        let message = message.encode();
        // A client that died just now is noticed by whatever needs it next.
        self.clients.iter_mut().for_each(|client| _ = client.connection.send(&message, &[]));
    }

    /// Sends its last word, and waits a while for that to leave, since closing would lose it.
    fn dismiss(&mut self, message: &Message) {
        self.tell_all(message);
        let mut backoff = Backoff::without_polling();
        while !self.clients.is_empty() && backoff.waited() < 2 * LINGER {
            let before = self.clients.len();
            self.clients.retain_mut(|client| !client.connection.flush());
            if self.clients.len() < before { backoff.reset() } else { backoff.pause() }
        }
        self.clients.clear();
    }

    fn absent(&self) -> Vec<usize> {
        (0..self.attendees[0].size).filter(|rank| !self.present.contains(rank)).collect()
    }

    /// Sleeps until there is news, or it is time to look around. Returns whether each client has any.
    fn poll_set(&self) -> impl Iterator<Item = bool> + use<> {
        let mut poll_set = PollSet::new(NAP);
        self.clients.iter().for_each(|client| client.connection.watch(&mut poll_set));
        self.lobby.iter().for_each(|lobby| lobby.watch(&mut poll_set));
        poll_set.wait()
    }

    /// Whether nobody else is to be expected. Callers are counted, not ranks, since two may claim the same.
    fn has_all(&self) -> bool {
        let dead = self.trouble.iter().filter(|error| error.kind() == ErrorKind::Died).flat_map(Error::ranks);
        let accounted_for = self.attendees.len() + dead.filter(|rank| !self.present.contains(rank)).count();
        self.attendees.iter().all(|hello| accounted_for >= hello.size)
    }

    /// Admits clients until all have come, something is wrong, or there is another root at the address whose index it returns.
    fn gather(&mut self, rendezvous: &Rendezvous<'_>) -> Result<Option<usize>> {
        let mut last_told = Instant::now();
        while self.trouble.is_none() && !self.has_all() {
            let answered = self.answer_callers().map_err(|error| error.on_rank(rendezvous.rank));
            if let (Ok(Some(index)), None) = (&answered, &self.trouble) {
                return Ok(Some(*index));
            }
            let mut found = answered.and_then(|_| rendezvous.look_around()).err();
            if found.is_none() && self.trouble.is_none() && !self.has_all() {
                found = self
                    .hear_clients(self.poll_set())
                    .and_then(|_| self.keep_time(rendezvous, &mut last_told))
                    .err();
            }
            self.trouble = self.trouble.take().or(found);
        }
        self.trouble.clone().map_or(Ok(None), Err)
    }

    /// Fails at the timeout, or once an absent rank is known never to come. Until then it keeps everyone told.
    fn keep_time(&mut self, rendezvous: &Rendezvous<'_>, last_told: &mut Instant) -> Result<()> {
        let due = self.deadline.due(self.timeout);
        if due == Due::Nothing && last_told.elapsed() < PROGRESS {
            return Ok(());
        }
        *last_told = Instant::now();
        let absent = self.absent();
        let hint = self.lobby.as_ref().map(|lobby| lobby.hint(self.reached_at.is_some())).unwrap_or_default();
        let awaited: Arc<str> = format!("{}{hint}", name_ranks(&absent)).into();
        match due {
            Due::Nothing => {}
            Due::Warning(waited) => log!(WARN, "set-up has waited {waited:.1?} so far for {awaited}"),
            Due::Timeout if self.was_given_up_on() => return Err(stopped_answering(vec![rendezvous.rank])),
            Due::Timeout => {
                let message =
                    format!("set-up: {} did not come before the timeout{hint}", name_ranks(&absent));
                return Err(Error::new(ErrorKind::Timeout, message).blaming(absent));
            }
        }
        let message = Message::Awaiting(awaited.chars().take(1000).collect()).encode();
        for client in self.clients.iter_mut().filter(|client| client.told != awaited) {
            let _ = client.connection.send(&message, &[]);
            client.told = awaited.clone();
        }
        self.lobby.iter().try_for_each(|lobby| lobby.check_none_is_shut_out(&absent))?;
        rendezvous.check_may_come(&absent)
    }

    /// Whether absent ranks may have come while this process was stopped, and have left again.
    fn was_given_up_on(&self) -> bool {
        self.deadline.longest_stop() >= Some(LINGER)
            && self.lobby.as_ref().is_some_and(|lobby| lobby.has_lost_caller)
    }

    /// Returns what clients have said since the last look, or the first bad news.
    fn hear_clients(&mut self, mut has_news: impl Iterator<Item = bool>) -> Result<Vec<(usize, Message)>> {
        let hear = |Client { rank, connection, .. }: &mut Client| {
            if has_news.next() == Some(false) && !connection.may_have_ended() {
                return None;
            }
            match connection.receive() {
                Ok(Received::Nothing) => None,
                Ok(Received::Message(message, _)) => Some(match Message::decode(&message) {
                    Message::Failed(Failure(error)) => Err(error),
                    message => Ok((*rank, message)),
                }),
                Ok(Received::Closed) | Err(_) => Some(Err(lost(*rank, connection))),
            }
        };
        self.clients.iter_mut().filter_map(hear).collect()
    }

    /// Gives the bad news to each rank that still comes in time, and to another root if there is one.
    fn turn_away(mut self, error: Error) {
        let limit = self.timeout.min(self.deadline.waited() + USUAL_TIMEOUT);
        while !self.has_all() && self.deadline.waited() < limit {
            let answered = self.answer_callers();
            self.dismiss(&Message::failed(&error));
            match answered {
                Ok(None) => drop(self.poll_set()),
                Ok(Some(index)) => {
                    self.lobby = None;
                    return report(&self.endpoint, self.attendees.swap_remove(0), error, Some(index));
                }
                // The port is of no use, but ranks of this host may still come.
                Err(_) if self.lobby.as_mut().is_some_and(Lobby::close_port) => {}
                Err(_) => return,
            }
        }
    }

    /// Admits the callers that have said hello, and returns the index of another root's address, if it has found one.
    fn answer_callers(&mut self) -> Result<Option<usize>> {
        let Some(lobby) = &mut self.lobby else { return Ok(None) };
        let other_root = lobby.look_for_other_root(
            self.deadline.waited(),
            self.present.contains(&0),
            self.reached_at.is_some(),
        )?;
        let members = lobby.take_members()?;
        if !members.is_empty() && self.trouble.is_none() {
            self.trouble = lobby.check_open_files().err().map(|error| error.on_rank(self.attendees[0].rank));
        }
        members.into_iter().for_each(|(connection, message)| self.admit(connection, message));
        Ok(if self.has_all() { None } else { other_root })
    }

    fn admit(&mut self, mut connection: Connection, message: Message) {
        let Message::Hello(version, rank, hello) = message else { return };
        let own = &self.attendees[0];
        let is_sound = |hello: &Hello| hello.rank < hello.size && hello.size <= MOST_RANKS;
        let hello = match codec::decode(&hello).filter(is_sound) {
            Some(hello) if version == VERSION => hello,
            _ => {
                let message = format!(
                    "set-up: rank {rank} has version {version} of Tutti, but rank {} has version {VERSION}",
                    own.rank
                );
                let error =
                    if version == VERSION { damaged() } else { Error::new(ErrorKind::Mismatch, message) };
                Hello {
                    rank,
                    failure: Some(Failure(error.blaming(BTreeSet::from([rank, own.rank])))),
                    ..own.clone()
                }
            }
        };
        let _ = connection.send(&Message::Welcome(own.rank).encode(), &[]);
        // An address that is not loopback serves all.
        let reached_at = connection.addresses().map(|[own, _]| own.ip());
        self.reached_at = self.reached_at.filter(|ip| !ip.is_loopback()).or(reached_at).or(self.reached_at);
        let waited = self.deadline.waited();
        // If this process was stopped, others have waited as long as this client, and are still in their handshakes.
        let least = if self.deadline.longest_stop().is_some() { LINGER / 2 } else { Duration::ZERO };
        let left = hello.timeout.saturating_sub(hello.waited).max(least);
        self.timeout = self.timeout.min(waited.saturating_add(left));
        self.trouble = self.trouble.take().or_else(|| self.judge(&hello).err());
        self.clients.push(Client { rank: hello.rank, connection, told: "".into() });
        self.present.insert(hello.rank);
        self.attendees.push(Hello { terms: Vec::new(), ..hello });
    }

    fn judge(&self, client: &Hello) -> Result<()> {
        let (own, rank) = (&self.attendees[0], client.rank);
        client.failure.clone().map_or(Ok(()), |Failure(error)| Err(error))?;
        let differing = client.terms.iter().zip(&own.terms).find(|(theirs, ours)| theirs.value != ours.value);
        let (message, ranks) = match differing {
            _ if self.present.contains(&rank) => {
                (format!("set-up: two callers claim rank {rank}"), BTreeSet::from([rank]))
            }
            Some((theirs, ours)) => (
                format!("set-up: rank {rank} has {theirs}, but rank {} has {ours}", own.rank),
                [rank, own.rank].into(),
            ),
            None => return Ok(()),
        };
        Err(Error::new(ErrorKind::Mismatch, message).blaming(ranks))
    }

    /// Waits for each client's answer.
    fn await_answers(
        &mut self,
        rendezvous: &Rendezvous<'_>,
        timeout: Duration,
    ) -> Result<BTreeMap<usize, Message>> {
        let mut answers = BTreeMap::new();
        while answers.len() < self.clients.len() {
            answers.extend(self.hear_clients(self.poll_set())?);
            rendezvous.look_around()?;
            let silent = || {
                let ranks =
                    self.clients.iter().map(|client| client.rank).filter(|rank| !answers.contains_key(rank));
                Vec::from_iter(BTreeSet::from_iter(ranks))
            };
            match self.deadline.due(timeout) {
                _ if answers.len() == self.clients.len() => {}
                Due::Nothing => {}
                Due::Warning(waited) => log!(
                    WARN,
                    "set-up has waited {waited:.1?} so far for {} to answer",
                    name_ranks(&silent())
                ),
                Due::Timeout => return Err(stopped_answering(silent())),
            }
        }
        Ok(answers)
    }

    /// Has every rank open its listeners, and lists those.
    fn list_listeners(&mut self, rendezvous: &Rendezvous<'_>, reached_at: IpAddr) -> Result<Met> {
        self.tell_all(&Message::OpenListeners(reached_at));
        let open = |settings| {
            BindAddress::toward(SocketAddr::new(reached_at, 1), &settings, rendezvous.offers_ucx)?
                .open(&settings)
        };
        let listeners =
            rendezvous.settings.clone().and_then(open).map_err(|error| error.on_rank(rendezvous.rank))?;
        self.deadline = Deadline::start();
        let shortest = self.attendees.iter().map(|hello| hello.timeout).min().unwrap_or_default();
        let mut answers = self.await_answers(rendezvous, shortest.max(LINGER))?;
        let peer_address = |rank| match answers.remove(&rank) {
            Some(Message::PeerAddress(address)) => Some(address),
            _ if rank == rendezvous.rank => Some(listeners.peer_address),
            _ => None,
        };
        let peer_addresses =
            (0..rendezvous.size).map(peer_address).collect::<Option<_>>().ok_or_else(damaged)?;
        Ok(Met::Hosts(
            AddressTable::new(
                &self.endpoint.network_secret()?,
                AddressList { salt: random()?, peer_addresses },
            ),
            Box::new(listeners),
        ))
    }

    /// Makes the job of one host, and sees every client into it.
    fn share_memory(&mut self, rendezvous: &Rendezvous<'_>) -> Result<Arc<NodeGroup>> {
        check_size(rendezvous.size, None)?;
        let mut enter = || {
            let settings = rendezvous.settings.clone()?;
            let member_list =
                MemberList::new(self.attendees.iter().map(|hello| (hello.process, hello.cores)))?;
            let shm_handles = ShmHandles::new(member_list, &settings)?;
            let message = Message::MemberList(shm_handles.member_list.clone()).encode();
            self.clients
                .iter_mut()
                .try_for_each(|client| client.connection.send(&message, &shm_handles.descriptors()))?;
            NodeGroup::enter(shm_handles, &settings)
        };
        let node_group = enter().map_err(|error| error.on_rank(rendezvous.rank))?;
        let timeout = self.timeout.max(self.deadline.waited() + LINGER);
        self.await_answers(rendezvous, timeout)?;
        if node_group.control.settle(true) {
            return Ok(node_group);
        }
        // A client that calls it off has said why before.
        Err(self.hear_clients(std::iter::empty()).err().unwrap_or(stopped_answering(vec![rendezvous.rank])))
    }
}

fn stopped_answering(ranks: Vec<usize>) -> Error {
    Error::new(ErrorKind::Timeout, format!("set-up: {} stopped answering", name_ranks(&ranks))).blaming(ranks)
}
