//! A communicator's settings, from the program and from the environment.

pub mod table;
mod terms;

use std::sync::Once;
use std::time::Duration;

use tutti_plan::hosts::ChunkSizes;
use tutti_plan::{Overrides, Protocol};

use crate::env::{Bytes, Distance, Link, Sockets, Switch, Timeout, unknown_variables, variable};
use crate::log::{self, log};
use crate::{Error, Result};
use table::{Table, Tuned};
use terms::SetByProgram;

pub use terms::{Term, TimeoutSource};

/// What carries data between hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Network {
    /// Plain sockets.
    Tcp,
    /// UCX, which is loaded at run time, and uses RDMA where there is any.
    Ucx,
}

impl std::fmt::Display for Network {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(if *self == Self::Tcp { "tcp" } else { "ucx" })
    }
}

impl std::str::FromStr for Network {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = [Self::Tcp, Self::Ucx].into_iter().find(|one| one.to_string().eq_ignore_ascii_case(text));
        found.ok_or_else(|| Error::argument("use ucx or tcp"))
    }
}

/// What a program has set. The rest comes from the environment, or has a default.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub timeout: Option<Duration>,
    pub no_default_timeout: bool,
    pub protocol: Option<Protocol>,
    pub max_blocks: Option<usize>,
    pub max_scratch: Option<usize>,
    pub multicast: Option<bool>,
    pub network: Option<Network>,
    pub host_id: Option<u64>,
}

impl Options {
    pub fn settings(&self) -> Result<Settings> {
        static WARNED: Once = Once::new();
        WARNED.call_once(|| unknown_variables().iter().for_each(|remark| log!(WARN, "{remark}")));
        log::asked().and(variable::<u32>("TUTTI_GPU_ARCH"))?;
        let protocol = variable("TUTTI_PROTOCOL")?;
        let timeout = variable("TUTTI_TIMEOUT")?.map(|Timeout(timeout)| timeout);
        self.over(Settings {
            timeout: timeout.unwrap_or(if self.no_default_timeout { FOR_EVER } else { USUAL_TIMEOUT }),
            lacks_timeout: self.no_default_timeout && timeout.is_none(),
            max_blocks: usize::MAX,
            overrides: Overrides { protocol, ..variable("TUTTI_TUNING")?.unwrap_or_default() },
            table: Table::current()?,
            link: variable("TUTTI_GPU_LINK")?.unwrap_or_default(),
            p2p_level: Distance::allowed(),
            orders_replays: variable("TUTTI_GRAPH_ORDER")?
                .map_or(variable("NCCL_GRAPH_MIXING_SUPPORT") != Ok(Some(0)), |Switch(is_on)| is_on),
            registers_graphs: variable("TUTTI_GRAPH_REGISTER")?
                .map_or(variable("NCCL_GRAPH_REGISTER") != Ok(Some(0)), |Switch(is_on)| is_on),
            max_scratch: variable("TUTTI_MAX_SCRATCH")?.map(|Bytes(bytes)| bytes),
            multicast: variable("TUTTI_MULTICAST")?.is_some_and(|Switch(is_on)| is_on),
            network: variable("TUTTI_NET")?,
            sockets: variable("TUTTI_SOCKETS")?.map(|Sockets(count)| count),
            inter_node_scratch: 0,
            gpu_direct: variable("TUTTI_GPU_DIRECT")?.map(|Switch(is_on)| is_on),
            host_timeout: variable("TUTTI_HOST_TIMEOUT")?
                .map_or(HOST_TIMEOUT, |Timeout(timeout)| timeout.min(FOR_EVER)),
            host_id: self.host_id,
            by_program: SetByProgram::default(),
        })
    }

    /// What this sets, and otherwise `rest`.
    pub fn over(&self, rest: Settings) -> Result<Settings> {
        if self.timeout == Some(Duration::ZERO) || self.max_blocks == Some(0) {
            return Err(Error::argument("the timeout and max_blocks must be above zero"));
        }
        Ok(Settings {
            timeout: self.timeout.unwrap_or(rest.timeout).clamp(Duration::from_millis(1), FOR_EVER),
            lacks_timeout: rest.lacks_timeout && self.timeout.is_none(),
            max_blocks: self.max_blocks.unwrap_or(rest.max_blocks),
            overrides: Overrides { protocol: self.protocol.or(rest.overrides.protocol), ..rest.overrides },
            max_scratch: self.max_scratch.or(rest.max_scratch),
            multicast: self.multicast.unwrap_or(rest.multicast),
            network: self.network.or(rest.network),
            by_program: rest.by_program.with(self),
            ..rest
        })
    }
}

/// The host that this process poses as, if any.
pub fn posed_host() -> Option<String> {
    variable("TUTTI_HOST_ID").ok().flatten()
}

/// The default, and the most for any wait that nobody can end, as in a drop.
pub const USUAL_TIMEOUT: Duration = Duration::from_secs(600);
/// Long enough for TCP to get through heavy loss.
pub const HOST_TIMEOUT: Duration = Duration::from_secs(10);
/// Long enough never to pass, and short enough to add to the clock.
pub const FOR_EVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// [`Options`] with nothing left open.
#[derive(Clone, Copy)]
pub struct Settings {
    pub timeout: Duration,
    /// Whether that is [`FOR_EVER`] only because nothing has set it.
    pub lacks_timeout: bool,
    pub max_blocks: usize,
    pub overrides: Overrides,
    pub table: &'static Table,
    pub link: Link,
    /// The furthest that peer access may reach, if the user has said.
    pub p2p_level: Option<Distance>,
    pub orders_replays: bool,
    pub registers_graphs: bool,
    pub max_scratch: Option<usize>,
    pub multicast: bool,
    pub network: Option<Network>,
    pub sockets: Option<u8>,
    /// The shared memory that each rank of a node group needs for calls across hosts. Only that node group's set-up has it.
    pub inter_node_scratch: usize,
    pub gpu_direct: Option<bool>,
    pub host_timeout: Duration,
    pub host_id: Option<u64>,
    pub by_program: SetByProgram,
}

impl Settings {
    /// The host that this rank poses as, if any.
    pub fn posed_host(&self) -> Option<String> {
        self.host_id.map(|host| host.to_string()).or_else(posed_host)
    }

    /// Across hosts, `inline` stands for calls in the fewest steps, and the other protocols for those in the fewest bytes.
    pub fn chunk_sizes(&self, on_gpu: bool) -> ChunkSizes {
        let usual = ChunkSizes::default();
        let overrides = self.overrides;
        let small = match overrides.protocol {
            Some(Protocol::Inline) => usual.round,
            Some(_) => 0,
            None => overrides.inline_up_to.unwrap_or(usual.small).min(usual.largest_round),
        };
        // A CPU's round should stay in its cache, and a GPU's be worth the trips to its host.
        let round = if on_gpu { 4 * usual.round } else { usual.round };
        ChunkSizes { small, round: overrides.chunk.unwrap_or(round), ..usual }
    }

    /// The roomiest of the layouts that `lay_out` gives whose `cost` keeps within the limit on scratch.
    pub fn within_scratch<T>(
        &self,
        tuned: Tuned,
        lay_out: impl Fn(Overrides) -> T,
        cost: impl Fn(&T) -> usize,
    ) -> Result<T> {
        let layout = |scratch_level| lay_out(Overrides { scratch_level, ..tuned.under(self.overrides) });
        let limit = self.max_scratch.unwrap_or(usize::MAX);
        (0..=Overrides::MOST_SCRATCH_LEVEL).map(layout).find(|layout| cost(layout) <= limit).ok_or_else(
            || {
                let least = cost(&layout(Overrides::MOST_SCRATCH_LEVEL));
                Error::argument(format!(
                    "{} is too little; these ranks need {least} bytes each",
                    self.max_scratch_term()
                ))
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tutti_plan::{Call, DType, Op, Placement, Schedule, Tuning};

    use super::*;
    use crate::fuzz;

    proptest! {
        #![proptest_config(fuzz::config())]

        #[test]
        fn any_tuning_that_parses_can_be_used(
            text in fuzz::text(&["inline=64K, lanes=16", "one-shot=16777215T,chunk=1", "scratch=1G,inline=16777215T", "scratch=1,lanes=1024"]),
            ranks in 1..=128usize,
            placement in prop::sample::select(Placement::ALL),
            scratch_level in 0..=Overrides::MOST_SCRATCH_LEVEL,
            count in prop::sample::select(&[0, 1, 1000, 1 << 30][..]),
        ) {
            let Ok(overrides) = text.parse::<Overrides>() else { return Ok(()) };
            prop_assert_eq!(overrides.to_string().parse(), Ok(overrides));
            let tuning = Tuning::new(placement, tutti_plan::LinkClass::NvLink, ranks, 264, &Overrides { scratch_level, ..overrides });
            let schedule = Schedule::new(&Call::all_reduce(count, DType::F32, Op::Sum), 0, ranks, &tuning);
            prop_assert!((1..=tuning.channels).contains(&schedule.channels.into()));
        }
    }
}
