//! The rank that came first: it admits the others, and founds the job.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tutti_plan::name_ranks;

use super::meeting::{LINGER, Meeting, Met, NAP, went_away};
use super::venue::{Call, Listener};
use super::wire::{Hello, decode, encode};
use crate::config::USUAL_TIMEOUT;
use crate::job::{Due, Founding, Job, Patience, Roster};
use crate::log::log;
use crate::net::Directory;
use crate::os::poll::Nap;
use crate::os::process::random;
use crate::os::socket::Received;
use crate::{Error, ErrorKind, Result};

/// Callers that have not said hello yet, beyond which the oldest is dropped. A rank that is dropped calls again.
const MOST_STRANGERS: usize = 64;

pub(super) struct Host {
    /// The host itself is the first.
    attendees: Vec<Hello>,
    present: BTreeSet<usize>,
    /// The ranks that wait to hear from it.
    guests: Vec<(usize, Call)>,
    /// Closed once all have come.
    listener: Option<Listener>,
    strangers: Vec<Call>,
    patience: Patience,
    /// The earliest of all attendees' limits, on the host's clock.
    timeout: Duration,
    /// The first thing that went wrong.
    trouble: Option<Error>,
}

impl Host {
    pub(super) fn new(own: Hello, listener: Listener, patience: Patience) -> Self {
        let (timeout, trouble, (guests, strangers)) =
            (own.card.timeout(), own.terms.clone().err(), Default::default());
        Self {
            present: [own.card.rank].into(),
            attendees: vec![own],
            guests,
            listener: Some(listener),
            strangers,
            patience,
            timeout,
            trouble,
        }
    }

    pub(super) fn run(mut self, meeting: &Meeting<'_>) -> Result<Met<()>> {
        let job = self.gather(meeting).and_then(|()| {
            (self.listener, self.strangers) = (None, Vec::new());
            self.attendees.sort_by_key(|hello| hello.card.rank);
            if meeting.id.address().is_some() { self.list() } else { self.found(meeting).map(Met::Job) }
        });
        self.tell_guests(match &job {
            Ok(Met::Hosts(directory, ())) => Ok(directory.encode()),
            job => job.as_ref().map(|_| Vec::new()),
        });
        if let (Err(error), false) = (&job, self.has_all()) {
            let error = error.clone();
            meeting.tell_latecomers(move || self.turn_away(&error));
        }
        job
    }

    fn tell_guests(&mut self, news: Result<Vec<u8>, &Error>) {
        let message = encode(news.as_deref().map_err(|error| *error));
        for (_, mut guest) in self.guests.drain(..) {
            // A guest that died just now is noticed by the call that needs it.
            let _ = guest.send(&message, &[]);
            guest.hang_up();
        }
    }

    fn is_absent(&self, rank: usize) -> bool {
        !self.present.contains(&rank)
    }

    /// Sleeps until there is news, or it is time to look around. Returns whether each guest has any.
    fn nap(&self) -> impl Iterator<Item = bool> + use<> {
        let mut nap = Nap::new(NAP);
        self.guests
            .iter()
            .map(|(_, guest)| guest)
            .chain(&self.strangers)
            .for_each(|call| call.watch(&mut nap));
        self.listener.iter().for_each(|listener| listener.watch(&mut nap));
        nap.take()
    }

    /// Whether nobody else is to be expected. Callers are counted, not ranks, since two may claim the same.
    fn has_all(&self) -> bool {
        let dead = self.trouble.iter().filter(|error| error.kind() == ErrorKind::Died).flat_map(Error::ranks);
        let accounted_for = self.attendees.len() + dead.filter(|rank| self.is_absent(**rank)).count();
        self.attendees.iter().all(|hello| accounted_for >= hello.card.size)
    }

    /// Admits guests until all have come, or something is wrong.
    fn gather(&mut self, meeting: &Meeting<'_>) -> Result<()> {
        while self.trouble.is_none() && !self.has_all() {
            let gone = self.hear_guests(self.nap()).err();
            let answered = self.answer_door().map_err(|error| error.on_rank(meeting.rank));
            let found = answered.and_then(|()| meeting.look_around()).err().or(gone);
            self.trouble = self.trouble.take().or(found);

            let absent: Vec<_> = (0..meeting.size).filter(|rank| self.is_absent(*rank)).collect();
            match self.patience.due(self.timeout) {
                Due::Warning(waited) if !absent.is_empty() => {
                    let hint =
                        if meeting.id.address().is_some() { "" } else { ", which must be on this host" };
                    log!(WARN, "set-up has waited {waited:.1?} so far for {}{hint}", name_ranks(&absent));
                }
                Due::Timeout if !absent.is_empty() => {
                    let message = format!("set-up: {} did not come before the timeout", name_ranks(&absent));
                    self.trouble.get_or_insert(Error::new(ErrorKind::Timeout, message).blaming(absent));
                }
                _ => {}
            }
        }
        self.trouble.clone().map_or(Ok(()), Err)
    }

    /// Returns the guests that have said that all is well since the last look, or the first bad news.
    fn hear_guests(&mut self, mut has_news: impl Iterator<Item = bool>) -> Result<Vec<usize>> {
        let hear = |(rank, guest): &mut (usize, Call)| match (has_news.next(), &guest) {
            // A local guest's death may show on no socket.
            (Some(false), Call::Far(_)) => None,
            _ => match guest.receive() {
                Ok(Received::Nothing) => None,
                Ok(Received::Message(message, _)) => Some(decode(&message).map(|_| *rank)),
                Ok(Received::Closed) | Err(_) => Some(Err(went_away(*rank))),
            },
        };
        self.guests.iter_mut().filter_map(hear).collect()
    }

    /// Gives the bad news to each rank that still comes in time.
    fn turn_away(&mut self, error: &Error) {
        while !self.has_all() && self.patience.waited() < self.timeout.min(USUAL_TIMEOUT) {
            drop(self.nap());
            if self.answer_door().is_err() {
                return;
            }
            self.tell_guests(Err(error));
        }
    }

    /// Takes the next callers, and hears those that have spoken. No stranger can fail this, or hold it up.
    fn answer_door(&mut self) -> Result<()> {
        for _ in 0..MOST_STRANGERS / 2 {
            match self.listener.as_ref().map_or(Ok(None), Listener::accept) {
                Ok(None) => break,
                Ok(caller) => self.strangers.extend(caller),
                // They may have taken the last descriptors.
                Err(_) if !self.strangers.is_empty() => self.strangers.clear(),
                Err(error) => return Err(error),
            }
        }
        let surplus = self.strangers.len().saturating_sub(MOST_STRANGERS);
        for mut stranger in std::mem::take(&mut self.strangers).into_iter().skip(surplus) {
            match stranger.receive() {
                Ok(Received::Nothing) => self.strangers.push(stranger),
                // It has tired of waiting for a greeting, and calls again.
                Ok(Received::Message(..)) if stranger.has_rung_off() => {}
                Ok(Received::Message(message, _)) => self.admit(stranger, &message),
                Ok(Received::Closed) | Err(_) => {}
            }
        }
        Ok(())
    }

    fn admit(&mut self, mut socket: Call, message: &[u8]) {
        let host = self.attendees[0].card;
        let Some(guest) = Hello::decode(message, host.secret) else {
            log!(INFO, "set-up: dropped a caller that lacks the job's secret");
            let refusal = Error::usage("set-up: the rendezvous belongs to a job with another unique id");
            // A port serves one communicator after another, so the caller may only be early.
            if let Call::Near(_) = socket {
                let _ = socket.send(&encode(Err(&refusal)), &[]);
            }
            return;
        };
        let _ = socket.send(&encode(Ok(&(host.rank as u16).to_le_bytes())), &[]);
        self.timeout = self.timeout.min(self.patience.waited().saturating_add(guest.card.timeout()));
        self.trouble = self.trouble.take().or_else(|| self.judge(&guest).err());
        self.guests.push((guest.card.rank, socket));
        self.present.insert(guest.card.rank);
        self.attendees.push(guest);
    }

    fn judge(&self, guest: &Hello) -> Result<()> {
        let (host, rank) = (&self.attendees[0], guest.card.rank);
        let (theirs, ours) = (guest.terms.clone()?, host.terms.clone()?);
        let (message, mut ranks) = match theirs
            .lines()
            .zip(ours.lines())
            .find(|(theirs, ours)| theirs != ours)
        {
            _ if !self.is_absent(rank) => (format!("set-up: two callers claim rank {rank}"), vec![rank]),
            Some((theirs, ours)) => {
                let other = host.card.rank;
                (format!("set-up: rank {rank} has {theirs}, but rank {other} has {ours}"), vec![rank, other])
            }
            None => return Ok(()),
        };
        ranks.sort_unstable();
        Err(Error::new(ErrorKind::Mismatch, message).blaming(ranks))
    }

    /// The directory of the ranks' doors. Those that are known only by loopback get the address that others used.
    fn list(&self) -> Result<Met<()>> {
        let reached_at =
            |(_, guest): &(usize, Call)| if let Call::Far(wire) = guest { wire.own_address() } else { None };
        let outside =
            self.guests.iter().filter_map(reached_at).map(|at| at.ip()).find(|ip| !ip.is_loopback());
        let card = |hello: &Hello| {
            let (mut card, address) = (hello.card.door, hello.card.door.address.get());
            let ip = outside.filter(|_| address.ip().is_loopback()).unwrap_or(address.ip());
            card.address = SocketAddr::new(ip, address.port()).into();
            card
        };
        Ok(Met::Hosts(Directory { secret: random()?, cards: self.attendees.iter().map(card).collect() }, ()))
    }

    /// Makes the job, and sees every guest into it.
    fn found(&mut self, meeting: &Meeting<'_>) -> Result<Arc<Job>> {
        let mut enter = || {
            let (settings, roster) = (
                meeting.settings.clone()?,
                Roster::new(self.attendees.iter().map(|hello| (hello.card.process, hello.card.cores)))?,
            );
            let founding = Founding::new(roster, &settings)?;
            for (_, guest) in &mut self.guests {
                guest.send(&encode(Ok(bytemuck::bytes_of(&founding.roster))), &founding.descriptors())?;
            }
            Job::enter(founding, &settings)
        };
        let job = enter().map_err(|error| error.on_rank(meeting.rank))?;
        let timeout = self.timeout.max(self.patience.waited() + LINGER);
        let stopped = |mut ranks: Vec<_>| {
            ranks.sort_unstable();
            Error::new(ErrorKind::Timeout, format!("set-up: {} stopped answering", name_ranks(&ranks)))
                .blaming(ranks)
        };
        let mut awaited: Vec<_> = self.guests.iter().map(|(rank, _)| *rank).collect();
        while !awaited.is_empty() {
            let ready = self.hear_guests(self.nap())?;
            awaited.retain(|rank| !ready.contains(rank));
            meeting.look_around()?;
            if !awaited.is_empty() && self.patience.waited() > timeout {
                return Err(stopped(awaited));
            }
        }
        // A guest that calls it off has said why before.
        job.control
            .settle(true)
            .then_some(job)
            .ok_or_else(|| self.hear_guests(std::iter::empty()).err().unwrap_or(stopped(vec![meeting.rank])))
    }
}
