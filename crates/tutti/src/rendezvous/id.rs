//! The 128 bytes that name a communicator to be.

use std::collections::VecDeque;
use std::fmt;
use std::net::{SocketAddr, TcpListener};
use std::num::NonZeroU16;
use std::ops::Range;
use std::sync::Mutex;

use sha2::{Digest, Sha256};

use super::launcher;
use crate::config::variable;
use crate::error::{Doing, lock};
use crate::net::{Address, resolve, wire};
use crate::os::process::{PerProcess, identity, random};
use crate::{Error, Result};

const MAGIC: &[u8; 8] = b"tutti-1\0";
/// Anyone on the host can list socket names, so the name is no secret.
const NAME: Range<usize> = 8..24;
const SECRET: Range<usize> = 24..40;
/// Zeros, unless the ranks meet at a port.
const ADDRESS: Range<usize> = 40..58;
const IS_AMBIGUOUS: usize = 58;
/// The ports of the latest ids are held, so that the system gives them to nobody else before their meetings.
const PORTS_HELD: usize = 16;

/// The key to one new communicator. One process makes it and passes it to the others by any means; each then
/// calls [`Communicator::join`](crate::Communicator::join). It holds a secret, and prints and parses as hex.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId([u8; 128]);

/// The secret that a launcher gave this job, which may be empty.
pub(super) fn token() -> Result<String> {
    Ok(variable("TUTTI_TOKEN")?.unwrap_or_default())
}

impl UniqueId {
    /// Makes a fresh, random id. It listens nowhere, so any process may make it.
    ///
    /// It serves ranks on several hosts if the launcher says that the job has several, or `TUTTI_INTERFACE` or
    /// `TUTTI_HOST_ID` is set. Then it names a free port of this host, and at least one rank must run here.
    pub fn new() -> Result<Self> {
        static HELD: PerProcess<Mutex<VecDeque<TcpListener>>> = PerProcess::new();
        let Some(ip) = launcher::own_address()? else { return Self::local() };
        let hold = || wire::bind(SocketAddr::new(ip, 0)).and_then(|port| Ok((port.local_addr()?, port)));
        let ((address, port), mut held) =
            (hold().doing(&format!("find a free port at {ip}"))?, lock(HELD.get(identity()?)));
        held.push_front(port);
        held.truncate(PORTS_HELD);
        Ok(Self::local()?.meeting_at(address, false))
    }

    pub(crate) fn local() -> Result<Self> {
        Ok(Self::of(&random::<16>()?, &random::<16>()?))
    }

    /// The id that processes on any hosts get from the same `host:port` and `TUTTI_TOKEN`, which is its only secret.
    /// They meet at that port, so at least one rank must run on that host.
    pub fn at(address: &str) -> Result<Self> {
        let parts = address
            .trim()
            .rsplit_once(':')
            .and_then(|(host, port)| Some((host, port.parse::<NonZeroU16>().ok()?)));
        let (host, port) = parts
            .ok_or_else(|| Error::argument(format!("`{address}` is not an address like node0:29501")))?;
        Self::of_job_at(host, port.get(), "")
    }

    pub(super) fn of_job_at(host: &str, port: u16, job: &str) -> Result<Self> {
        let (token, address) = (token()?, resolve(host, port)?);
        let is_ambiguous = address.ip().is_loopback() && !launcher::is_loopback(host);
        Ok(Self::derive(&format!("{port}\0{job}"), &token).meeting_at(address, is_ambiguous))
    }

    fn meeting_at(mut self, address: SocketAddr, is_ambiguous: bool) -> Self {
        self.0[ADDRESS].copy_from_slice(bytemuck::bytes_of(&Address::from(address)));
        self.0[IS_AMBIGUOUS] = is_ambiguous.into();
        self
    }

    /// Where its ranks meet, if they may be on several hosts.
    pub fn address(&self) -> Option<SocketAddr> {
        Some(bytemuck::pod_read_unaligned::<Address>(&self.0[ADDRESS]).get())
            .filter(|address| address.port() != 0)
    }

    /// Whether the address is loopback only because this host's own name stands for that here, as on Debian.
    pub(super) fn is_ambiguous(&self) -> bool {
        self.0[IS_AMBIGUOUS] != 0
    }

    /// The id that all this user's processes get from the same `name` and `TUTTI_TOKEN`, which is its only secret.
    pub fn named(name: &str) -> Result<Self> {
        Ok(Self::derive(&format!("{}\0{name}", rustix::process::geteuid().as_raw()), &token()?))
    }

    /// The id's bytes.
    pub fn to_bytes(self) -> [u8; 128] {
        self.0
    }

    /// Reads what [`Self::to_bytes`] gave.
    pub fn from_bytes(bytes: [u8; 128]) -> Result<Self> {
        if !bytes.starts_with(MAGIC) {
            return Err(Error::argument(
                "these bytes are not a Tutti unique id; pass on what UniqueId::new made",
            ));
        }
        Ok(Self(bytes))
    }

    /// The id that every process derives from the same description of its job and the same token.
    pub(crate) fn derive(job: &str, token: &str) -> Self {
        let digest = Sha256::digest(format!("{job}\0{token}"));
        Self::of(&digest[..16], &digest[16..])
    }

    fn of(name: &[u8], secret: &[u8]) -> Self {
        let mut bytes = [0; 128];
        bytes[..SECRET.end].copy_from_slice(&[MAGIC, name, secret].concat());
        Self(bytes)
    }

    pub(super) fn socket_name(&self) -> String {
        format!("tutti-{}", hex(&self.0[NAME]))
    }

    pub(crate) fn secret(&self) -> [u8; 16] {
        bytemuck::pod_read_unaligned(&self.0[SECRET])
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl fmt::Display for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex(&self.0))
    }
}

/// Leaves the secret out.
impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UniqueId({})", self.socket_name())
    }
}

impl std::str::FromStr for UniqueId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digits: Option<Vec<u32>> = text.trim().chars().map(|digit| digit.to_digit(16)).collect();
        let digits = digits.filter(|digits| digits.len() == 256);
        let digits = digits.ok_or_else(|| Error::argument("a unique id is written as 256 hex digits"))?;
        Self::from_bytes(std::array::from_fn(|at| (digits[2 * at] << 4 | digits[2 * at + 1]) as u8))
    }
}
