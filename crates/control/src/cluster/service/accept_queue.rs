//! A rank's listeners, and the callers at them that have yet to handshake.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use tutti_base::Result;
use tutti_base::error::Doing;
use tutti_base::os::poll::PollSet;
use tutti_base::secret::Proof;

use crate::cluster::listeners::Handshake;
use crate::cluster::tcp::TcpSocket;
use crate::cluster::{Listeners, Net, Stream};

/// Callers that have sent no handshake yet, beyond as many as could be members. With more, the oldest is dropped.
const MOST_STRANGERS: usize = 32;
/// How long a caller has to handshake, once there are no descriptors left.
const HANDSHAKE: Duration = Duration::from_secs(1);

/// The most connections that one member has reason to begin at once.
const MOST_STREAMS: usize = 24;

pub(super) struct AcceptQueue {
    listeners: Listeners,
    callers: Vec<(TcpSocket, Instant)>,
    /// The nonces of the handshakes so far, so that none can be replayed.
    heard: HashSet<[u8; 16]>,
}

impl AcceptQueue {
    pub(super) fn new(listeners: Listeners) -> Self {
        Self { listeners, callers: Vec::new(), heard: HashSet::new() }
    }

    /// Returns the members whose handshakes have come. No stranger can fail this, or hold it up.
    pub(super) fn answer(&mut self, net: &Net) -> Result<Vec<((usize, Stream), TcpSocket)>> {
        for _ in 0..MOST_STRANGERS {
            match self.listeners.listener.accept().doing("accept another rank") {
                Ok(None) => break,
                Ok(Some(socket)) => self.callers.push((socket, Instant::now())),
                // Strangers may have taken the last descriptors.
                Err(_) if !self.callers.is_empty() => {
                    self.callers.retain(|(_, since)| since.elapsed() < HANDSHAKE);
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        let mut members = Vec::new();
        let surplus = self.callers.len().saturating_sub(MOST_STRANGERS + MOST_STREAMS * net.size());
        for (mut socket, since) in std::mem::take(&mut self.callers).into_iter().skip(surplus) {
            match socket.receive() {
                Ok(None) => self.callers.push((socket, since)),
                Ok(Some(message)) => {
                    let handshake = Handshake::read(&net.address_table, net.me, &message)
                        .filter(|(handshake, ..)| self.heard.insert(handshake.nonce));
                    // A caller that is refused must not take this rank for dead.
                    socket
                        .send(&handshake.map_or(Proof::default(), |(handshake, ..)| {
                            handshake.answer(&net.address_table)
                        }));
                    members.extend(handshake.map(|(_, peer, stream)| ((peer, stream), socket)));
                }
                Err(_) => {}
            }
        }
        Ok(members)
    }

    pub(super) fn watch(&self, poll_set: &mut PollSet) {
        poll_set.add(&self.listeners.listener, true, false);
        self.callers.iter().for_each(|(socket, _)| socket.watch(poll_set));
    }
}
