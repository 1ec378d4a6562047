//! A process that outlives the launcher just long enough to kill what is left of the job.
//!
//! It reads the ranks' process groups from a pipe, which closes however the launcher ends, SIGKILL included.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, getpid, kill_process_group};

/// The hidden subcommand that runs [`serve`].
pub(crate) const COMMAND: &str = "keep-ranks";

pub(super) struct Keeper(Child);

impl Keeper {
    pub(super) fn start() -> io::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        // In a group of its own, it is spared a signal that kills the launcher's.
        command.arg(COMMAND).process_group(0).stdin(Stdio::piped()).stdout(Stdio::null());
        command.spawn().map(Self)
    }

    /// Has the command's process enrol itself, so that the keeper knows of it before it can start another.
    pub(super) fn adopt(&self, command: &mut Command) -> io::Result<()> {
        let pipe = self.0.stdin.as_ref().ok_or(io::ErrorKind::BrokenPipe)?;
        let mut pipe = io::PipeWriter::from(pipe.as_fd().try_clone_to_owned()?);
        // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
        unsafe { command.pre_exec(move || pipe.write_all(&getpid().as_raw_pid().to_ne_bytes())) };
        Ok(())
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // Waiting closes the pipe first.
        let _ = self.0.wait();
    }
}

/// The keeper's whole life.
pub(crate) fn serve() -> io::Result<()> {
    let mut enrolled = Vec::new();
    io::stdin().read_to_end(&mut enrolled)?;
    let groups = enrolled.as_chunks().0.iter().copied().map(i32::from_ne_bytes);
    // To `kill`, group 1 means every process.
    for group in groups.filter(|&group| group > 1).filter_map(Pid::from_raw) {
        // Most groups have ended by themselves.
        let _ = kill_process_group(group, Signal::KILL);
    }
    Ok(())
}
