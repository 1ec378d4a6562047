//! The signals that the launcher passes on.

use std::sync::mpsc::Sender;
use std::{io, mem, ptr, thread};

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, c_int};
use rustix::process::Signal;
use signal_hook::iterator::Signals;
use signal_hook::low_level;

use super::Event;

const PASSED_ON: [c_int; 7] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP];

/// Turns signals into events. One that is ignored already, as under nohup, stays so for the ranks too.
pub(super) fn listen(events: Sender<Event>) -> io::Result<()> {
    // SAFETY: this installs no handler. Were SIGCHLD left ignored, the ranks' statuses would be lost.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    let mut signals = Signals::new(PASSED_ON.into_iter().filter(|&signal| !is_ignored(signal)))?;
    thread::Builder::new().spawn(move || {
        let mut received = signals.forever().filter_map(Signal::from_named_raw);
        received.all(|signal| events.send(Event::Signalled(signal)).is_ok())
    })?;
    Ok(())
}

fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills in the present one.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Stops the launcher, as Ctrl-Z asks, until it is continued.
pub(super) fn suspend() {
    // Raising a valid signal cannot fail.
    let _ = low_level::raise(libc::SIGSTOP);
}

pub(super) fn name(signal: c_int) -> String {
    low_level::signal_name(signal).map_or_else(|| format!("signal {signal}"), str::to_owned)
}
