//! How messages name a setting: by its variable, or by the method of `Config` that overrode that.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Options, Settings};

/// The settings that the program has made, which no variable then changes.
#[derive(Clone, Copy, Default)]
pub struct SetByProgram {
    timeout: bool,
    protocol: bool,
    max_scratch: bool,
    multicast: bool,
    network: bool,
}

impl SetByProgram {
    pub(super) fn with(self, config: &Options) -> Self {
        Self {
            timeout: self.timeout || config.timeout.is_some(),
            protocol: self.protocol || config.protocol.is_some(),
            max_scratch: self.max_scratch || config.max_scratch.is_some(),
            multicast: self.multicast || config.multicast.is_some(),
            network: self.network || config.network.is_some(),
        }
    }
}

/// What has set a wait's time.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum TimeoutSource {
    Variable,
    Program,
    Drop,
}

impl fmt::Display for TimeoutSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Variable => "TUTTI_TIMEOUT sets the time",
            Self::Program => "the program set the time, by `Config::timeout` or a `timeout` argument",
            Self::Drop => "a drop waits no longer than that",
        })
    }
}

/// A setting that all ranks must agree on.
#[derive(Clone, Serialize, Deserialize)]
pub struct Term {
    variable: String,
    /// The method that can override the variable.
    pub method: Option<String>,
    is_by_program: bool,
    /// It is empty if it is unset.
    pub value: String,
}

impl Term {
    pub fn new(variable: &str, value: Option<impl ToString>) -> Self {
        let value = value.map(|value| value.to_string()).unwrap_or_default();
        Self { variable: variable.to_owned(), method: None, is_by_program: false, value }
    }

    fn or_method(self, method: &str, is_by_program: bool) -> Self {
        Self { method: Some(format!("Config::{method}")), is_by_program, ..self }
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.method {
            Some(method) if self.is_by_program => write!(f, "{method}({})", self.value),
            _ if self.value.is_empty() => write!(f, "{} unset", self.variable),
            _ => write!(f, "{}={}", self.variable, self.value),
        }
    }
}

impl Settings {
    pub fn shared(&self) -> [Term; 7] {
        let set = self.by_program;
        [
            Term::new("TUTTI_PROTOCOL", self.overrides.protocol).or_method("protocol", set.protocol),
            Term::new("TUTTI_TUNING", Some(self.overrides)),
            Term::new("TUTTI_GPU_LINK", Some(format!("{:?}", self.link).to_lowercase())),
            self.max_scratch_term(),
            Term::new("TUTTI_MULTICAST", Some(self.multicast)).or_method("multicast", set.multicast),
            Term::new("TUTTI_NET", self.network).or_method("network", set.network),
            Term::new("TUTTI_SOCKETS", self.sockets),
        ]
    }

    pub(super) fn max_scratch_term(&self) -> Term {
        Term::new("TUTTI_MAX_SCRATCH", self.max_scratch).or_method("max_scratch", self.by_program.max_scratch)
    }

    pub fn timeout_source(&self) -> TimeoutSource {
        if self.by_program.timeout { TimeoutSource::Program } else { TimeoutSource::Variable }
    }
}
