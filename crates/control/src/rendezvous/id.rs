//! The 128 bytes that name a communicator to be.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroU16;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use tutti_base::env::variable;
use tutti_base::log::log;
use tutti_base::os::process::random;
use tutti_base::secret::{Secret, digest, hex};
use tutti_base::settings::{Options, USUAL_TIMEOUT, posed_host};
use tutti_base::wait::delay_retry;
use tutti_base::wait::interrupt;
use tutti_base::{Error, ErrorKind, Result};

use super::{key, launcher};
use crate::cluster::{Address, is_local, resolve};

const MAGIC: [u8; 8] = *b"tutti-2\0";
/// The ports that a job tries, unless its user has named one.
const PORTS: usize = 4;

/// Its secret can be guessed, so at a port it is combined with the user's key.
const NEEDS_KEY: u8 = 1;
/// Its ranks are known to be on several hosts.
const SPANS_HOSTS: u8 = 1 << 1;
/// Its address is that of the host where it was made. Its ranks may all be on another.
const IS_RANDOM: u8 = 1 << 2;
const HAS_ONE_PORT: u8 = 1 << 3;
/// Other hosts may know the first by another address.
const LISTENS_ON_ALL: u8 = 1 << 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Fields {
    magic: [u8; 8],
    /// Anyone on the host can list socket names, so it is no secret.
    name: [u8; 16],
    secret: Secret,
    /// Zeros, unless the ranks may be on several hosts.
    address: Address,
    flags: u8,
    /// What anyone can know of the job. Ranks that have the same, and another secret, have been started wrongly.
    label: [u8; 16],
    unused: [u8; 53],
}

/// The key to one new communicator. One process makes it and passes it to the others by any means; each then
/// calls `Communicator::join`. It holds a secret, and prints and parses as hex.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId([u8; 128]);

/// The secret that the user or `tutti run` gave this job.
pub(super) fn token() -> Result<Option<String>> {
    variable("TUTTI_TOKEN")
}

/// The host that ranks meet at, as their user wrote it.
pub(super) struct FirstHost {
    name: String,
    ip: IpAddr,
}

impl FirstHost {
    pub(super) fn find_now(name: &str) -> Result<Self> {
        Ok(Self { ip: resolve(name, 1)?.ip(), name: name.to_owned() })
    }

    /// A pod's name resolves only once it has started, so a name that could be one is asked for until the timeout.
    pub(super) fn find(name: &str, config: &Options) -> Result<Self> {
        let is_label =
            |label: &str| !label.is_empty() && label.chars().all(|c| c.is_alphanumeric() || "-_".contains(c));
        let could_be_one = name.strip_suffix('.').unwrap_or(name).split('.').all(is_label);
        let start = Instant::now();
        let mut next_warning = Duration::from_secs(2);
        loop {
            let error = match Self::find_now(name) {
                Err(error) if could_be_one => error,
                outcome => return outcome,
            };
            if start.elapsed() > config.settings().map_or(USUAL_TIMEOUT, |settings| settings.timeout) {
                return Err(error);
            }
            if start.elapsed() > next_warning {
                log!(WARN, "set-up keeps trying, but {error}");
                next_warning = 2 * start.elapsed();
            }
            if interrupt::is_wanted() {
                return Err(Error::new(ErrorKind::Aborted, "set-up: aborted"));
            }
            delay_retry(Duration::from_millis(250));
        }
    }

    /// What tells jobs at this host from others, however it is spelled. Any name of this very host gives nothing.
    pub(super) fn term(&self) -> String {
        // The last is where Debian puts a host's own name.
        let usual: [IpAddr; 3] =
            [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into(), [127, 0, 1, 1].into()];
        let is_this_host = if self.ip.is_loopback() { usual.contains(&self.ip) } else { is_local(self.ip) };
        if is_this_host { String::new() } else { self.ip.to_string() }
    }

    /// The same where ranks may be on several hosts, which know it by different addresses. The port tells those jobs apart.
    pub(super) fn shared_term(&self) -> String {
        if self.ip.is_loopback() { self.term() } else { String::new() }
    }
}

impl UniqueId {
    /// Makes a fresh, random id. It listens nowhere, so any process may make it.
    ///
    /// It names the host where it is made. If its ranks are on several hosts, at least one must run there.
    pub fn new() -> Result<Self> {
        let id = Self::local()?;
        let Some(ip) = launcher::own_address()? else { return Ok(id) };
        let spans_hosts = if launcher::spans_hosts() { SPANS_HOSTS } else { 0 };
        Ok(id.rendezvous_at(SocketAddr::new(ip, id.spare_port(0)), IS_RANDOM | spans_hosts))
    }

    /// A random id for ranks of this host.
    #[doc(hidden)]
    pub fn local() -> Result<Self> {
        Ok(Self::of(random()?, random()?, Secret(random()?), 0))
    }

    /// The id that processes on any hosts get from the same `host:port`. They meet at that port, so at least one rank
    /// must run on that host. Its secret is `TUTTI_TOKEN`, or else the user's key file.
    ///
    /// If the host's name does not resolve yet, this waits for that, for at most `TUTTI_TIMEOUT`.
    pub fn at(address: &str) -> Result<Self> {
        let parts = address
            .trim()
            .rsplit_once(':')
            .and_then(|(host, port)| Some((host, port.parse::<NonZeroU16>().ok()?)));
        let (host, port) = parts
            .ok_or_else(|| Error::argument(format!("`{address}` is not an address like node0:29501")))?;
        let host = FirstHost::find(host, &Options::default())?;
        let label = format!("at {} {port}", host.shared_term());
        Ok(Self::of_job(&label, "", token()?).at_host(&host, Some(port.get()), true, posed_host().is_some()))
    }

    /// The id that all this user's processes on one host get from the same `name` and `TUTTI_TOKEN`.
    pub fn named(name: &str) -> Result<Self> {
        Ok(Self::of_job(name, "", token()?))
    }

    /// The id of the job that `label` and `more` describe.
    pub(super) fn of_job(label: &str, more: &str, secret: Option<String>) -> Self {
        let flags = if secret.is_some() { 0 } else { NEEDS_KEY };
        let whole = Secret(digest(format!("{label:?} {more:?} {secret:?}")));
        Self::of(digest(label), whole.prove("name", &[]), whole.derive(&[]), flags)
    }

    /// An id for ranks of this host that have a secret in common already.
    #[doc(hidden)]
    pub fn derive(known: &Secret, purpose: &str) -> Self {
        let name = known.prove("name", purpose.as_bytes());
        Self::of(name, name, known.derive(purpose.as_bytes()), 0)
    }

    fn of(label: [u8; 16], name: [u8; 16], secret: Secret, flags: u8) -> Self {
        Self(bytemuck::cast(Fields { magic: MAGIC, name, secret, flags, label, ..Fields::zeroed() }))
    }

    fn fields(&self) -> &Fields {
        bytemuck::cast_ref(&self.0)
    }

    fn has(&self, flag: u8) -> bool {
        self.fields().flags & flag != 0
    }

    fn rendezvous_at(self, address: SocketAddr, flags: u8) -> Self {
        let fields = *self.fields();
        Self(bytemuck::cast(Fields { address: address.into(), flags: fields.flags | flags, ..fields }))
    }

    /// Its ranks try `port` first, and unless that `is_named` by the user, then others.
    pub(super) fn at_host(
        self,
        host: &FirstHost,
        port: Option<u16>,
        is_named: bool,
        spans_hosts: bool,
    ) -> Self {
        // Whoever names loopback opens no other address, unless the job is known to have other hosts.
        let keeps_to_loopback = launcher::is_loopback(&host.name) && (!spans_hosts || posed_host().is_some());
        let flags =
            [(HAS_ONE_PORT, is_named), (SPANS_HOSTS, spans_hosts), (LISTENS_ON_ALL, !keeps_to_loopback)];
        let flags = flags.into_iter().filter(|(_, is_set)| *is_set).map(|(flag, _)| flag).sum();
        self.rendezvous_at(SocketAddr::new(host.ip, port.unwrap_or_else(|| self.spare_port(0))), flags)
    }

    /// It lies below the ports that Linux hands out by itself.
    fn spare_port(&self, index: usize) -> u16 {
        20_000 + u16::from_le_bytes([0, 1].map(|byte| self.fields().label[2 * index + byte])) % 9000
    }

    /// Where its ranks meet if they are on several hosts. Unless the user named that port, they take another if it is taken.
    pub fn address(&self) -> Option<SocketAddr> {
        Some(self.fields().address.get()).filter(|address| address.port() != 0)
    }

    /// All places where they may meet, in the order that they try them.
    pub(super) fn addresses(&self) -> Vec<SocketAddr> {
        let Some(first) = self.address() else { return Vec::new() };
        if self.has(HAS_ONE_PORT) {
            return vec![first];
        }
        let spares = (1..PORTS).map(|index| SocketAddr::new(first.ip(), self.spare_port(index)));
        [first].into_iter().chain(spares).collect()
    }

    pub(super) fn spans_hosts(&self) -> bool {
        self.has(SPANS_HOSTS)
    }

    pub(super) fn is_random(&self) -> bool {
        self.has(IS_RANDOM)
    }

    pub(super) fn listens_on_all(&self) -> bool {
        self.has(LISTENS_ON_ALL)
    }

    pub(super) fn needs_key(&self) -> bool {
        self.has(NEEDS_KEY)
    }

    /// The id's bytes.
    pub fn to_bytes(self) -> [u8; 128] {
        self.0
    }

    /// Reads what [`Self::to_bytes`] gave.
    pub fn from_bytes(bytes: [u8; 128]) -> Result<Self> {
        if !bytes.starts_with(&MAGIC) {
            return Err(Error::argument(
                "these bytes are not a unique id of this version of Tutti; pass on what UniqueId::new made",
            ));
        }
        Ok(Self(bytes))
    }

    /// Hides its secret from whoever lacks `pad`, or shows it again.
    #[doc(hidden)]
    pub fn masked(self, pad: &Secret) -> Self {
        let fields = *self.fields();
        let secret = Secret(std::array::from_fn(|at| fields.secret.0[at] ^ pad.0[at]));
        Self(bytemuck::cast(Fields { secret, ..fields }))
    }

    pub(super) fn label(&self) -> [u8; 16] {
        self.fields().label
    }

    pub(super) fn name(&self) -> String {
        format!("tutti-{}", hex(&self.fields().name))
    }

    /// What ranks of one host prove that they know. There the kernel keeps other users out.
    pub(crate) fn secret(&self) -> Secret {
        self.fields().secret
    }

    /// What they prove that they know at a port.
    pub(super) fn network_secret(&self) -> Result<Secret> {
        Ok(if self.needs_key() { key::get()?.derive(&self.secret().0) } else { self.secret() })
    }
}

impl fmt::Display for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex(&self.0))
    }
}

/// Leaves the secret out.
impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UniqueId({})", self.name())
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fuzz;

    proptest! {
        #![proptest_config(fuzz::config())]

        #[test]
        fn any_text_is_an_id_or_an_error(text in fuzz::text(&[&UniqueId::of_job("job", "", None).to_string()])) {
            if let Ok(id) = text.parse::<UniqueId>() {
                prop_assert_eq!(id.to_string(), text.trim().to_lowercase());
                prop_assert_eq!(UniqueId::from_bytes(id.to_bytes()), Ok(id));
                prop_assert!(id.addresses().len() <= PORTS);
            }
        }
    }
}
