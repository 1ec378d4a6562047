//! The `TUTTI_` variables: their names, and how their values read.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use tutti_plan::{ParseError, parse_bytes};

use crate::{Error, Result};

const NAMES: [&str; 26] = [
    "TUTTI_CACHE_DIR",
    "TUTTI_GPU_ARCH",
    "TUTTI_GPU_DIRECT",
    "TUTTI_GPU_LINK",
    "TUTTI_GPU_VENDOR",
    "TUTTI_GRAPH_ORDER",
    "TUTTI_GRAPH_REGISTER",
    "TUTTI_HOST_ID",
    "TUTTI_HOST_TIMEOUT",
    "TUTTI_INTERFACE",
    "TUTTI_LOG",
    "TUTTI_MAX_SCRATCH",
    "TUTTI_MULTICAST",
    "TUTTI_NET",
    "TUTTI_NVRTC",
    "TUTTI_PORT",
    "TUTTI_PROTOCOL",
    "TUTTI_RUN_ID",
    "TUTTI_SIMD",
    "TUTTI_SOCKETS",
    "TUTTI_TABLE",
    "TUTTI_TIMEOUT",
    "TUTTI_TOKEN",
    "TUTTI_TUNING",
    "TUTTI_UCX",
    "TUTTI_VLLM",
];

/// A remark on each variable that looks like ours and is not. None is an error, since it may be a later version's.
pub fn unknown_variables() -> Vec<String> {
    let remark = |name: String| {
        let distance = |known: &&str| strsim::damerau_levenshtein(&name.to_ascii_uppercase(), known);
        let advice = match NAMES.into_iter().min_by_key(distance).filter(|known| distance(known) <= 3) {
            Some(known) => format!("did you mean {known}?"),
            None => format!("the variables are {}", NAMES.join(", ")),
        };
        format!("{name} is set, but means nothing to Tutti; {advice}")
    };
    let names = std::env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
    let looks_like_ours =
        |name: &String| ["TUTTI_", "TUTI_"].iter().any(|start| name.to_ascii_uppercase().starts_with(start));
    names.filter(|name| looks_like_ours(name) && !NAMES.contains(&name.as_str())).map(remark).collect()
}

pub(crate) struct Bytes(pub(super) usize);

impl FromStr for Bytes {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        parse_bytes(text).map(|bytes| Self(bytes as usize))
    }
}

/// How many TCP connections carry a pair's long messages.
pub(crate) struct Sockets(pub(super) u8);

impl FromStr for Sockets {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse()
            .ok()
            .filter(|count| (1..=16).contains(count))
            .map(Self)
            .ok_or("use a number from 1 to 16")
    }
}

pub(crate) struct Switch(pub(super) bool);

impl FromStr for Switch {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "on" | "1" | "true" => Ok(Self(true)),
            "off" | "0" | "false" => Ok(Self(false)),
            _ => Err("use on or off"),
        }
    }
}

/// How GPU ranks reach each other's scratch memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Link {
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

/// How far apart two GPUs are, in the steps of `NCCL_P2P_LEVEL`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    SameGpu,
    NvLink,
    OneSwitch,
    Switches,
    HostBridge,
    AcrossHost,
}

impl Distance {
    /// The furthest that peer access may reach. Like NCCL, this passes over values that it does not know.
    pub(crate) fn allowed() -> Option<Self> {
        let read = |name| variable::<String>(name).ok().flatten().unwrap_or_default().to_ascii_uppercase();
        Some(match read("NCCL_P2P_LEVEL").as_str() {
            _ if read("NCCL_P2P_DISABLE") == "1" => Self::SameGpu,
            "LOC" | "0" => Self::SameGpu,
            "NVL" => Self::NvLink,
            "PIX" | "1" => Self::OneSwitch,
            "PXB" | "2" => Self::Switches,
            "PHB" | "3" => Self::HostBridge,
            "SYS" | "4" | "5" => Self::AcrossHost,
            _ => return None,
        })
    }
}

impl Display for Distance {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::SameGpu => "the same GPU",
            Self::NvLink => "NVLink",
            Self::OneSwitch => "PCIe under one switch",
            Self::Switches => "PCIe across switches",
            Self::HostBridge => "PCIe through the CPU",
            Self::AcrossHost => "PCIe across the host",
        })
    }
}

pub(crate) struct Timeout(pub(super) Duration);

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
pub fn variable<T: FromStr<Err: Display>>(name: &str) -> Result<Option<T>> {
    let value = std::env::var_os(name).unwrap_or_default();
    let value = value.to_string_lossy();
    let parsed = Some(value.trim()).filter(|value| !value.is_empty()).map(str::parse).transpose();
    parsed.map_err(|why| Error::argument(format!("{name}={value} is not valid: {why}")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fuzz;

    proptest! {
        #![proptest_config(fuzz::config())]

        #[test]
        fn any_text_is_a_setting_or_an_error(text in fuzz::text(&["1.5 S", "500ms", "never", "1e308h", "peer", "16_384 KiB"])) {
            prop_assert!(text.parse::<Timeout>().ok().is_none_or(|Timeout(time)| !time.is_zero()));
            if let Ok(Bytes(bytes)) = text.parse() {
                prop_assert_eq!(parse_bytes(&bytes.to_string()), Ok(bytes as u64));
            }
            if let Ok(link) = text.parse::<Link>() {
                prop_assert_eq!(format!("{:?}", link).to_lowercase(), text.to_lowercase());
            }
        }
    }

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
