//! The meeting at which ranks become a job. Whichever rank comes first is the host, so that any absent rank can
//! be named.
//!
//! 1. Each guest sends a hello, with the id's secret. The host answers with its own rank.
//! 2. When all have come, the host sends everyone the job's founding papers.
//! 3. Each guest maps the shared memory and says so. The host then says go.
//!
//! A failure on any rank goes to the host in place of a message, and from the host to all.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use tutti_plan::name_ranks;

use super::UniqueId;
use crate::config::Settings;
use crate::job::{Founding, Job, Roster};
use crate::os::process;
use crate::os::socket::{self, Received, Socket};
use crate::{Error, ErrorKind, Result};

/// The first byte of each message.
const GOOD: u8 = 1;
const FAILED: u8 = 2;

/// How long a host that already has bad news waits for more ranks to tell it to.
const LINGER: Duration = Duration::from_secs(2);
/// Callers that have not said hello yet, beyond which the oldest is dropped.
const MOST_STRANGERS: usize = 256;

/// What a rank says of itself, followed by its shared settings as text.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Hello {
    secret: [u8; 16],
    rank: u64,
    size: u64,
    process: u64,
    patience_ms: u64,
    cores: [u64; 16],
}

/// Joins the job that `id` names. A rank whose settings are bad still comes, to tell the others.
pub(crate) fn meet(id: &UniqueId, rank: usize, size: usize, settings: &Result<Settings>) -> Result<Arc<Job>> {
    let patience = settings.as_ref().map_or(LINGER, |settings| settings.timeout);
    let hello = Hello {
        secret: bytemuck::pod_read_unaligned(id.secret()),
        rank: rank as u64,
        size: size as u64,
        process: process::identity()?,
        patience_ms: patience.as_millis() as u64,
        cores: process::allowed_cores(),
    };
    let terms = settings
        .as_ref()
        .map(|settings| format!("version {}\n{}", env!("CARGO_PKG_VERSION"), settings.shared()));
    let own = Attendee { hello, terms: terms.map_err(|error| error.clone().on_rank(rank)), socket: None };
    let deadline = Instant::now() + patience;
    let outcome = loop {
        if let Some(listener) = Socket::listen(&id.socket_name())? {
            break Host { attendees: vec![own], deadline }.run(listener, settings);
        }
        if let Some(socket) = Socket::connect(&id.socket_name())? {
            break visit(&socket, &own, deadline, settings);
        }
        if Instant::now() > deadline {
            break Err(Error::new(
                ErrorKind::Timeout,
                "set-up: the rendezvous is taken, but does not answer",
            ));
        }
        std::thread::sleep(Duration::from_millis(1));
    };
    settings.as_ref().map_err(Error::clone).and(outcome)
}

fn send(socket: &Socket, news: Result<&[u8], &Error>, descriptors: &[BorrowedFd<'_>]) -> Result<()> {
    socket.send(&encode(news), descriptors)
}

fn encode(news: Result<&[u8], &Error>) -> Vec<u8> {
    news.map_or_else(|error| [&[FAILED], &error.encode()[..]].concat(), |body| [&[GOOD], body].concat())
}

fn decode(message: &[u8]) -> Result<&[u8]> {
    message.strip_prefix(&[GOOD]).ok_or_else(|| Error::decode(message.get(1..).unwrap_or_default()))
}

/// The next message from `rank`, or the failure that came in its place.
fn hear(socket: &Socket, rank: Option<usize>, deadline: Instant) -> Result<(Vec<u8>, Vec<OwnedFd>)> {
    let (kind, what) = loop {
        match socket.receive()? {
            Received::Message(message, descriptors) => return Ok((decode(&message)?.to_vec(), descriptors)),
            Received::Closed => break (ErrorKind::Died, "went away"),
            Received::Nothing if Instant::now() > deadline => {
                break (ErrorKind::Timeout, "stopped answering");
            }
            Received::Nothing => socket::wait([socket], deadline.saturating_duration_since(Instant::now())),
        }
    };
    let who = rank.map_or("the rank that hosts the rendezvous".to_owned(), |rank| name_ranks(&[rank]));
    Err(Error::new(kind, format!("set-up: {who} {what}")).blaming(rank))
}

fn visit(host: &Socket, own: &Attendee, deadline: Instant, settings: &Result<Settings>) -> Result<Arc<Job>> {
    if !host.peer_is_this_user() {
        return Err(Error::usage(
            "set-up: another user holds the rendezvous; all ranks must run as one user",
        ));
    }
    // The host times out first, and knows who is missing.
    let deadline = deadline + LINGER;
    let terms = encode(own.terms.as_ref().map(String::as_bytes));
    // Where a send fails, the next receive tells why.
    let _ = host.send(&[bytemuck::bytes_of(&own.hello), &terms].concat(), &[]);
    let host_rank = hear(host, None, deadline)?.0.first().map(|rank| usize::from(*rank));
    let (roster, descriptors) = hear(host, host_rank, deadline)?;
    let job =
        settings.clone().and_then(|settings| Job::enter(Founding::read(&roster, descriptors)?, &settings));
    let job = job.map_err(|error| error.on_rank(own.rank()));
    let _ = send(host, job.as_ref().map(|_| &[][..]), &[]);
    let job = job?;
    hear(host, host_rank, deadline + LINGER).map(|_| job)
}

struct Attendee {
    hello: Hello,
    terms: Result<String>,
    /// The host has none.
    socket: Option<Socket>,
}

impl Attendee {
    fn rank(&self) -> usize {
        self.hello.rank as usize
    }
}

struct Host {
    /// The host itself is the first.
    attendees: Vec<Attendee>,
    deadline: Instant,
}

impl Host {
    fn run(mut self, listener: Socket, settings: &Result<Settings>) -> Result<Arc<Job>> {
        let job = self.gather(listener).and_then(|()| self.found(&settings.clone()?));
        for (_, guest) in self.guests() {
            // A guest that died just now is noticed by the monitor.
            let _ = send(guest, job.as_ref().map(|_| &[][..]), &[]);
        }
        job
    }

    fn guests(&self) -> impl Iterator<Item = (usize, &Socket)> {
        self.attendees.iter().filter_map(|attendee| Some((attendee.rank(), attendee.socket.as_ref()?)))
    }

    /// Admits guests until there are enough, and returns the first thing wrong with them.
    fn gather(&mut self, listener: Socket) -> Result<()> {
        let size = self.attendees[0].hello.size as usize;
        let mut trouble = self.attendees[0].terms.clone().err();
        let mut strangers: Vec<Socket> = Vec::new();
        while self.attendees.len() < size {
            let Some(left) = self.deadline.checked_duration_since(Instant::now()) else {
                let absent: Vec<_> =
                    (0..size).filter(|rank| self.attendees.iter().all(|a| a.rank() != *rank)).collect();
                let message = format!("set-up: {} did not come before the timeout", name_ranks(&absent));
                return Err(trouble.unwrap_or(Error::new(ErrorKind::Timeout, message).blaming(absent)));
            };
            let guests = self.guests().map(|(_, guest)| guest).filter(|_| trouble.is_none());
            socket::wait(guests.chain(&strangers).chain([&listener]), left);
            strangers.extend(listener.accept()?.filter(Socket::peer_is_this_user));
            for stranger in std::mem::take(&mut strangers).into_iter().rev().take(MOST_STRANGERS).rev() {
                match stranger.receive() {
                    Ok(Received::Nothing) => strangers.push(stranger),
                    Ok(Received::Message(message, _)) => {
                        trouble = trouble.or(self.admit(stranger, &message).err())
                    }
                    Ok(Received::Closed) | Err(_) => {}
                }
            }
            // Guests have nothing to say now, so any news is that one has gone.
            let gone = self.guests().find(|(_, guest)| !matches!(guest.receive(), Ok(Received::Nothing)));
            let died = |(rank, _)| {
                Error::new(ErrorKind::Died, format!("set-up: rank {rank} went away")).blaming([rank])
            };
            trouble = trouble.or(gone.map(died));
            if trouble.is_some() {
                self.deadline = self.deadline.min(Instant::now() + LINGER);
            }
        }
        trouble.map_or(Ok(()), Err)
    }

    /// Drops a caller without the secret. An error is about a real member of the job.
    fn admit(&mut self, socket: Socket, message: &[u8]) -> Result<()> {
        let Some((hello, terms)) = message.split_at_checked(size_of::<Hello>()) else { return Ok(()) };
        let (hello, host): (Hello, _) = (bytemuck::pod_read_unaligned(hello), self.attendees[0].hello);
        if u128::from_ne_bytes(hello.secret) != u128::from_ne_bytes(host.secret) || hello.rank >= hello.size {
            let refusal = Error::usage("set-up: the rendezvous belongs to a job with another unique id");
            let _ = send(&socket, Err(&refusal), &[]);
            return Ok(());
        }
        let _ = send(&socket, Ok(&[host.rank as u8]), &[]);
        let patience = Duration::from_millis(hello.patience_ms);
        self.deadline =
            Instant::now().checked_add(patience).map_or(self.deadline, |end| end.min(self.deadline));
        let terms = decode(terms).map(|terms| String::from_utf8_lossy(terms).into_owned());
        let guest = Attendee { hello, terms, socket: Some(socket) };
        let verdict = self.judge(&guest);
        self.attendees.push(guest);
        verdict
    }

    fn judge(&self, guest: &Attendee) -> Result<()> {
        let (host, rank) = (&self.attendees[0], guest.rank());
        let terms = |one: &Attendee| Ok(format!("size {}\n{}", one.hello.size, one.terms.clone()?));
        let (theirs, ours): (String, String) = (terms(guest)?, terms(host)?);
        let message = if self.attendees.iter().any(|other| other.rank() == rank) {
            format!("set-up: two callers claim rank {rank}")
        } else if let Some((theirs, ours)) =
            theirs.lines().zip(ours.lines()).find(|(theirs, ours)| theirs != ours)
        {
            format!("set-up: rank {rank} has {theirs}, but rank {} has {ours}", host.rank())
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Mismatch, message).blaming([rank]))
    }

    /// Makes the job, and sees every guest into it.
    fn found(&self, settings: &Settings) -> Result<Arc<Job>> {
        let mut members: Vec<_> = self.attendees.iter().map(|attendee| attendee.hello).collect();
        members.sort_by_key(|hello| hello.rank);
        let own_fault = |error: Error| error.on_rank(self.attendees[0].rank());
        let roster =
            Roster::new(members.iter().map(|hello| (hello.process, hello.cores))).map_err(own_fault)?;
        let founding = Founding::new(roster, settings).map_err(own_fault)?;
        for (_, guest) in self.guests() {
            let _ = send(guest, Ok(bytemuck::bytes_of(&roster)), &founding.descriptors());
        }
        let job = Job::enter(founding, settings).map_err(own_fault)?;
        let deadline = self.deadline.max(Instant::now() + LINGER);
        self.guests().try_for_each(|(rank, guest)| hear(guest, Some(rank), deadline).map(drop))?;
        Ok(job)
    }
}
