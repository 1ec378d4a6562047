//! The `NCCL_` variables that mean something here. As in NCCL, they win over a config, and a bad value is ignored.

use std::io::Write;
use std::sync::Once;

use tracing::Level;
use tutti::UniqueId;
use tutti_ffi::Outcome;

use crate::abi::{self, VERSION};

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Acts on `NCCL_DEBUG`, before the process's first id or communicator.
pub(crate) fn start_logging() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        let level = match variable("NCCL_DEBUG").unwrap_or_default().to_ascii_uppercase().as_str() {
            "VERSION" => None,
            "WARN" => Some(Level::WARN),
            "INFO" => Some(Level::INFO),
            "TRACE" => Some(Level::DEBUG),
            _ => return,
        };
        let ([major, minor, patch], ours) = (VERSION, env!("CARGO_PKG_VERSION"));
        let line = format!(
            "NCCL version {major}.{minor}.{patch}+tutti{ours} (this is Tutti, not NVIDIA's library)\n"
        );
        let _ = std::io::stdout().write_all(line.as_bytes());
        let _ = level.map(|level| {
            tracing_subscriber::fmt().with_max_level(level).log_internal_errors(false).try_init()
        });
    });
}

/// The id that `NCCL_COMM_ID` stands for.
pub(crate) fn shared_id() -> Outcome<Option<UniqueId>> {
    Ok(variable("NCCL_COMM_ID").map(|address| UniqueId::at(&address)).transpose()?)
}

/// How to make a communicator.
#[derive(Clone)]
pub(crate) struct Options {
    pub(crate) config: tutti::Config,
    /// It is the parent's, or true, if nothing says.
    pub(crate) blocks: Option<bool>,
}

impl Options {
    /// # Safety
    /// `config` must be null, or an `ncclConfig_t` of any version.
    pub(crate) unsafe fn read(config: *const abi::Config) -> Outcome<Self> {
        start_logging();
        let number = |name| variable(name)?.parse::<usize>().ok();
        // SAFETY: NCCL asks the program for a null `config`, or one that its initialiser has set up.
        let ((blocks, most), mut config) = (unsafe { abi::Config::read(config) }?, tutti::Config::new());
        if let Some(most) = number("NCCL_MAX_CTAS").filter(|most| *most > 0).or(most) {
            config = config.max_blocks(most);
        }
        Ok(Self {
            // NCCL's programs may keep a rank waiting for as long as they like.
            config: config.no_default_timeout(),
            blocks: number("NCCL_COMM_BLOCKING")
                .filter(|value| *value < 2)
                .map(|value| value == 1)
                .or(blocks),
        })
    }
}
