//! A communicator's settings, from the program and from the environment.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use tutti_plan::{Overrides, Protocol};

use crate::{Error, Result};

/// Settings for a new communicator. What the program leaves unset comes from the environment, or has a default.
///
/// ```
/// use std::time::Duration;
///
/// let ranks = tutti::Config::new().timeout(Duration::from_secs(30)).local(2)?;
/// assert_eq!(ranks[1].rank(), 1);
/// # Ok::<(), tutti::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Config {
    timeout: Option<Duration>,
    protocol: Option<Protocol>,
    max_blocks: Option<usize>,
    first_epoch: u64,
}

impl Config {
    /// A configuration that sets nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long this rank waits for another, in a call or at set-up, before the communicator fails.
    /// The default is `TUTTI_TIMEOUT`, or 10 minutes. `Duration::MAX` waits for ever.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Uses this protocol wherever it is able, and the staged one elsewhere. Results do not change.
    /// The default is `TUTTI_PROTOCOL`, or a choice by size. All ranks must agree.
    #[must_use]
    pub fn protocol(self, protocol: Protocol) -> Self {
        Self { protocol: Some(protocol), ..self }
    }

    /// The most thread blocks that this rank's kernel may have. The lowest of all ranks' limits applies.
    #[must_use]
    pub fn max_blocks(self, blocks: usize) -> Self {
        Self { max_blocks: Some(blocks), ..self }
    }

    /// Starts every counter here, so that tests can watch them wrap.
    #[doc(hidden)]
    #[must_use]
    pub fn first_epoch(self, first_epoch: u64) -> Self {
        Self { first_epoch, ..self }
    }

    pub(crate) fn settings(&self) -> Result<Settings> {
        let timeout = self.timeout.or(variable("TUTTI_TIMEOUT")?.map(|Timeout(timeout)| timeout));
        if timeout == Some(Duration::ZERO) || self.max_blocks == Some(0) {
            return Err(Error::argument("the timeout and max_blocks must be above zero"));
        }
        let protocol = self.protocol.or(variable("TUTTI_PROTOCOL")?);
        Ok(Settings {
            timeout: timeout.unwrap_or(Duration::from_secs(600)).min(FOR_EVER),
            max_blocks: self.max_blocks.unwrap_or(usize::MAX),
            overrides: Overrides { protocol, ..variable("TUTTI_TUNING")?.unwrap_or_default() },
            link: variable("TUTTI_GPU_LINK")?.unwrap_or_default(),
            first_epoch: self.first_epoch,
        })
    }
}

/// Long enough never to pass, and short enough to add to the clock.
const FOR_EVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// A [`Config`] with nothing left open.
#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub(crate) timeout: Duration,
    pub(crate) max_blocks: usize,
    pub(crate) overrides: Overrides,
    pub(crate) link: Link,
    pub(crate) first_epoch: u64,
}

impl Settings {
    /// What all ranks must agree on, a line for each setting.
    pub(crate) fn shared(&self) -> String {
        let Self { overrides, link, first_epoch, .. } = self;
        let protocol = overrides.protocol.map_or("unset".to_owned(), |protocol| protocol.to_string());
        let tuning = Overrides { protocol: None, ..*overrides };
        format!(
            "TUTTI_PROTOCOL {protocol}\nTUTTI_TUNING {tuning:?}\nTUTTI_GPU_LINK {link:?}\nfirst epoch {first_epoch}"
        )
    }
}

/// How GPU ranks reach each other's scratch memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Link {
    /// The best way that the GPUs allow.
    #[default]
    Auto,
    /// As between GPUs with peer access, even if all ranks share one.
    Peer,
    /// Through pinned host memory, as between GPUs without peer access.
    Host,
}

impl FromStr for Link {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "peer" => Ok(Self::Peer),
            "host" => Ok(Self::Host),
            _ => Err("use auto, peer or host"),
        }
    }
}

struct Timeout(Duration);

impl FromStr for Timeout {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.to_ascii_lowercase();
        let (number, unit) =
            text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
        let seconds = match unit {
            "never" if number.is_empty() => return Ok(Self(Duration::MAX)),
            "ms" => 0.001,
            "" | "s" => 1.0,
            "m" | "min" => 60.0,
            "h" => 3600.0,
            _ => f64::NAN,
        };
        let timeout = Duration::try_from_secs_f64(number.trim().parse().unwrap_or(f64::NAN) * seconds).ok();
        timeout
            .filter(|time| !time.is_zero())
            .map(Self)
            .ok_or("write a time like 30, 500ms or 10min, or `never`")
    }
}

/// Reads an environment variable. An empty one counts as unset.
pub(crate) fn variable<T: FromStr<Err: Display>>(name: &str) -> Result<Option<T>> {
    let value = std::env::var_os(name).unwrap_or_default();
    let value = value.to_string_lossy();
    let parsed = Some(value.trim()).filter(|value| !value.is_empty()).map(str::parse).transpose();
    parsed.map_err(|why| Error::argument(format!("{name}={value} is not valid: {why}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeouts_read_with_their_units() {
        let millis = |text: &str| text.parse::<Timeout>().ok().map(|timeout| timeout.0.as_millis());
        let good = [("30", 30_000), ("1.5 S", 1500), ("500ms", 500), ("10min", 600_000), ("2h", 7_200_000)];
        for (text, expected) in good.into_iter().chain([("Never", Duration::MAX.as_millis())]) {
            assert_eq!(millis(text), Some(expected), "{text}");
        }
        for text in ["0", "-1", "ms", "3 days", "5never"] {
            assert_eq!(millis(text), None, "{text}");
        }
    }
}
