//! Whether the host at the other end of a connection still answers.
//!
//! On an idle connection, the kernel's keepalives show that every second. But while data is unacknowledged, the kernel only
//! retransmits, at intervals that double, and would miss that an outage has ended. So a silent host is also probed with
//! fresh connections. That it refuses one shows that it lives, too.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use tutti_base::wait::Deadline;

use super::tcp::TcpSocket;

pub(super) const KEEPALIVE: Duration = Duration::from_secs(1);
/// A host that has been silent for so long has missed a keepalive.
const SUSPECT: Duration = Duration::from_millis(1500);
const BETWEEN_PROBES: Duration = Duration::from_millis(300);

/// Fresh connections to a silent host, one after another.
pub(super) struct Probe {
    address: SocketAddr,
    latest: Option<(TcpSocket, Instant)>,
}

impl Probe {
    pub(super) fn new(address: SocketAddr) -> Self {
        Self { address, latest: None }
    }

    pub(super) fn is_answered(&mut self) -> bool {
        self.latest.as_mut().is_some_and(|(socket, _)| socket.has_reached_host())
    }

    pub(super) fn is_refused(&mut self) -> bool {
        self.is_answered() && self.latest.as_ref().is_some_and(|(socket, _)| socket.addresses().is_none())
    }

    /// Begins the next connection, if the latest has had its time.
    pub(super) fn repeat(&mut self, round_trip: Duration) {
        if self.latest.as_ref().is_none_or(|(_, since)| since.elapsed() > BETWEEN_PROBES.max(2 * round_trip))
        {
            self.latest = TcpSocket::connect(self.address).ok().map(|socket| (socket, Instant::now()));
        }
    }
}

pub struct Liveness {
    timeout: Duration,
    is_kept_alive: bool,
    next_look: Instant,
    /// The time since it became suspect.
    silence: Option<Deadline>,
    probe: Probe,
    last_silent: Option<Instant>,
}

impl Liveness {
    /// `address` is one of that host's that connections are let through to.
    pub(crate) fn new(address: SocketAddr, timeout: Duration) -> Self {
        Self {
            timeout,
            is_kept_alive: false,
            next_look: Instant::now(),
            silence: Default::default(),
            probe: Probe::new(address),
            last_silent: Default::default(),
        }
    }

    /// Whether the host has been silent for longer than the timeout. It must be asked several times a second.
    pub(crate) fn is_lost(&mut self, socket: &TcpSocket) -> bool {
        let now = Instant::now();
        if now < self.next_look {
            return false;
        }
        if !self.is_kept_alive {
            // The next retransmission after an outage may come as long after it as it has lasted.
            let _ = socket.keep_alive(KEEPALIVE, 2 * (self.timeout + 2 * SUSPECT));
            self.is_kept_alive = socket.addresses().is_some();
        }
        let heard = if self.probe.is_answered() { Duration::ZERO } else { socket.silence() };
        if heard < SUSPECT {
            (self.silence, self.probe.latest, self.next_look) =
                (None, None, now + if self.is_kept_alive { SUSPECT - heard } else { Duration::ZERO });
            return false;
        }
        self.last_silent = Some(now);
        self.probe.repeat(socket.round_trip());
        // A time for which this process was stopped, and sent no probe, does not count.
        let silence = SUSPECT + self.silence.get_or_insert_with(Deadline::start).waited();
        // An outage may begin just before a keepalive is due.
        silence > self.timeout + KEEPALIVE
    }

    /// Whether the host has answered without a gap for so long.
    pub(super) fn has_answered_for(&self, time: Duration) -> bool {
        self.last_silent.is_none_or(|last| last.elapsed() > time)
    }
}
