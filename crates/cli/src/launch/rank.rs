//! One rank's process.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc::Sender;
use std::{fmt, io, thread};

use rustix::io::{Errno, retry_on_intr};
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions};

use super::{Event, signals};

/// A rank leads a process group of its own. So a signal meant for the launcher's group, such as a terminal's
/// Ctrl-C, reaches it only once, through the launcher; and what it starts ends with it.
pub(super) struct Rank(Pid);

impl Rank {
    /// Starts the rank, and reports its end to `events`. Only rank 0 reads standard input.
    pub(super) fn start(index: usize, mut command: Command, events: Sender<Event>) -> io::Result<Self> {
        let launcher = process::getpid();
        command.process_group(0).stdin(if index == 0 { Stdio::inherit() } else { Stdio::null() });
        // SAFETY: `prepare` only makes system calls, which is allowed between fork and exec.
        unsafe { command.pre_exec(move || prepare(launcher)) };
        let pid = Pid::from_child(&command.spawn()?);
        thread::Builder::new().spawn(move || events.send(Event::Ended(index, await_end(pid))).is_ok())?;
        Ok(Self(pid))
    }

    pub(super) fn signal(&self, signal: Signal) {
        // The group may have nobody left in it.
        let _ = process::kill_process_group(self.0, signal);
    }
}

fn prepare(launcher: Pid) -> io::Result<()> {
    // This holds even if the keeper is killed along with the launcher.
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    if process::getppid() != Some(launcher) {
        return Err(Errno::SRCH.into());
    }
    // A background group is stopped when it reads its controlling terminal, so give that up. A new session
    // would do too, but Linux may schedule sessions apart, and ranks that share a core yield to each other.
    for descriptor in 0..3 {
        // SAFETY: the request takes no argument, and fails harmlessly on anything but that terminal.
        unsafe { libc::ioctl(descriptor, libc::TIOCNOTTY) };
    }
    Ok(())
}

/// Leaves the process unreaped, so that no stranger can get its group's number while we may still signal it.
fn await_end(pid: Pid) -> End {
    let wait = || process::waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
    let status = retry_on_intr(wait).ok().flatten();
    match status.and_then(|status| status.terminating_signal()) {
        Some(signal) => End::Killed(signal),
        None => End::Exited(status.and_then(|status| status.exit_status()).unwrap_or(1)),
    }
}

#[derive(Clone, Copy)]
pub(super) enum End {
    Exited(i32),
    Killed(i32),
}

impl End {
    /// The status that a shell would give.
    pub(super) fn status(self) -> u8 {
        match self {
            Self::Exited(status) => status as u8,
            Self::Killed(signal) => (128 + signal) as u8,
        }
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Exited(status) => write!(f, "exited with status {status}"),
            Self::Killed(signal) => write!(f, "was killed by {}", signals::name(signal)),
        }
    }
}
