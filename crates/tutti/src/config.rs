//! The settings that a program makes.

use std::time::Duration;

use tutti_base::Result;
use tutti_base::settings::{Network, Options, Settings};
use tutti_plan::Protocol;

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
pub struct Config(pub(crate) Options);

impl Config {
    /// A configuration that sets nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long this rank waits for another, in a call or at set-up, before the communicator fails.
    /// The default is `TUTTI_TIMEOUT`, or 10 minutes. `Duration::MAX` waits for ever.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self(Options { timeout: Some(timeout), ..self.0 })
    }

    /// Waits for ever unless a timeout is set. A rank still gets the usual one once it captures a call on a GPU that it shares
    /// with another thread, since CUDA can make their graphs wait for each other.
    #[must_use]
    #[doc(hidden)]
    pub fn no_default_timeout(self) -> Self {
        Self(Options { no_default_timeout: true, ..self.0 })
    }

    /// Uses this protocol wherever it is able, and the staged one elsewhere. Results do not change.
    /// The default is `TUTTI_PROTOCOL`, or a choice by size. All ranks must agree.
    #[must_use]
    pub fn protocol(self, protocol: Protocol) -> Self {
        Self(Options { protocol: Some(protocol), ..self.0 })
    }

    /// The most thread blocks that this rank's kernel may have. The lowest of all ranks' limits applies.
    #[must_use]
    pub fn max_blocks(self, blocks: usize) -> Self {
        Self(Options { max_blocks: Some(blocks), ..self.0 })
    }

    /// The most bytes that [`scratch_bytes`](crate::Communicator::scratch_bytes) may come to. Less makes large
    /// calls slower. The default is `TUTTI_MAX_SCRATCH`, or what is fastest. All ranks must agree.
    #[must_use]
    pub fn max_scratch(self, bytes: usize) -> Self {
        Self(Options { max_scratch: Some(bytes), ..self.0 })
    }

    /// Lets GPU collectives on symmetric memory reduce in an NVSwitch where they can. Sums of floats then lose the fixed tree's
    /// bits. It has never run on such hardware. The default is `TUTTI_MULTICAST`, or off. All ranks must agree.
    #[must_use]
    pub fn multicast(self, is_allowed: bool) -> Self {
        Self(Options { multicast: Some(is_allowed), ..self.0 })
    }

    /// What carries data between hosts. The default is `TUTTI_NET`, or UCX if it has RDMA on every rank. All ranks must agree.
    #[must_use]
    pub fn network(self, network: Network) -> Self {
        Self(Options { network: Some(network), ..self.0 })
    }

    /// Names this rank's host, as `TUTTI_HOST_ID` does. Ranks with different names reach each other over the network, even if
    /// they are threads of one process.
    #[must_use]
    pub fn host_id(self, host: u64) -> Self {
        Self(Options { host_id: Some(host), ..self.0 })
    }

    pub(crate) fn settings(&self) -> Result<Settings> {
        tutti_cpu::chosen_simd().and(self.0.settings())
    }
}
