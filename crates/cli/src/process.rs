//! Speaking and leaving, in ways that cannot panic or hang.

use std::fmt::Display;
use std::io::{ErrorKind, Write, stderr, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};

/// Prints a line on standard error in one write, so that ranks' lines do not mix.
pub(crate) fn say(message: impl Display) {
    // With standard error closed there is nobody left to tell.
    let _ = stderr().write_all(format!("tutti: {message}\n").as_bytes());
}

/// Writes to standard output. A reader that has seen enough, as `head` does, is no failure.
pub(crate) fn print(text: &[u8]) -> Result<()> {
    match stdout().write_all(text) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot print the results"),
    }
}

/// An error and its causes. The library's messages hold their own already.
pub(crate) fn explain(error: &anyhow::Error) -> String {
    let causes = error.chain().position(|cause| cause.is::<tutti::Error>()).map_or(usize::MAX, |at| at + 1);
    Vec::from_iter(error.chain().take(causes).map(ToString::to_string)).join(": ")
}

/// This program, to start it again.
pub(crate) fn program() -> Result<PathBuf> {
    std::env::current_exe().context("cannot find the tutti program")
}

/// A bar on standard error, if that is a terminal.
pub(crate) fn progress_bar(title: String, steps: usize) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}").unwrap_or(ProgressStyle::default_bar());
    ProgressBar::new(steps as u64).with_style(style).with_message(title)
}

/// Ends the process without exit handlers: CUDA's and NCCL's can wait for kernels and peers.
pub(crate) fn exit_now(status: u8) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status.into()) }
}

/// Gives a variable a default, and returns `NAME=value` if that took effect. For use during set-up only.
pub(crate) fn set_if_unset(name: &str, value: &str) -> Option<String> {
    std::env::var_os(name).is_none().then(|| {
        // SAFETY: set-up precedes the ranks' threads and NCCL's. Any others, CUDA's and Tutti's own, are idle
        // and do not read the environment.
        unsafe { std::env::set_var(name, value) };
        format!("{name}={value}")
    })
}
