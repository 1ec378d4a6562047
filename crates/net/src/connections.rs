//! A rank's connections for one purpose, and how a thread waits for them.

use std::sync::Arc;
use std::time::Duration;

use tutti_base::Result;
use tutti_base::op::DevicePtr;
use tutti_base::op::MemoryOps;
use tutti_base::os::poll::PollSet;
use tutti_base::settings::{Network, USUAL_TIMEOUT};
use tutti_base::wait::{Backoff, LONGEST_SLEEP};
use tutti_control::cluster::{Net, Purpose};

use crate::connection::Connection;
use crate::transport::Transport;
use crate::transport::bounce::{Bounce, Slots};
use crate::transport::tcp::{Helpers, Peer, Tcp};
use crate::transport::ucx::{Ucx, Worker};

/// How long the connections of a communicator that has failed go on delivering the data of earlier calls.
const AFTER_FAILURE: Duration = Duration::from_millis(200);

pub(crate) struct Connections {
    net: Arc<Net>,
    pub(crate) purpose: Purpose,
    /// It calls on the ranks below this one, and waits for the others to call.
    calls_below: usize,
    connections: Vec<Option<Box<Connection>>>,
    shared_worker: Option<Arc<Worker>>,
    helpers: Option<Arc<Helpers>>,
    /// It moves the bodies, if those are in GPU memory.
    pub(crate) device: Option<Arc<dyn MemoryOps<DevicePtr>>>,
}

impl Connections {
    /// Connections on which the higher of two ranks calls on the lower.
    pub(crate) fn new(
        net: Arc<Net>,
        purpose: Purpose,
        device: Option<Arc<dyn MemoryOps<DevicePtr>>>,
    ) -> Self {
        Self {
            connections: (0..net.size()).map(|_| None).collect(),
            calls_below: net.me,
            net,
            purpose,
            shared_worker: None,
            helpers: None,
            device,
        }
    }

    /// Connections on which this rank `calls` on all others, or on none.
    pub(crate) fn one_way(net: Arc<Net>, purpose: Purpose, calls: bool) -> Self {
        let mut connections = Self::new(net, purpose, None);
        connections.calls_below = if calls { usize::MAX } else { 0 };
        connections
    }

    /// The connection to a peer, which may have no transport yet. If this rank cannot make one, the communicator fails.
    #[inline]
    pub(crate) fn to(&mut self, peer: usize) -> Result<&mut Connection> {
        let has_transport =
            self.connections[peer].as_ref().is_some_and(|connection| connection.transport.is_some());
        let transport =
            if has_transport { None } else { self.connect(peer).map_err(|error| self.net.fail(error))? };
        let connection =
            self.connections[peer].get_or_insert_with(|| Box::new(Connection::new(self.device.is_some())));
        connection.transport = connection.transport.take().or(transport);
        Ok(connection)
    }

    /// The same, if there has been a need for one.
    #[inline]
    pub(crate) fn get(&mut self, peer: usize) -> Option<&mut Connection> {
        self.connections[peer].as_deref_mut()
    }

    pub(crate) fn moves(&self, peer: usize) -> u64 {
        self.connections[peer].as_ref().map_or(0, |connection| connection.moves)
    }

    #[cold]
    fn connect(&mut self, rank: usize) -> Result<Option<Box<dyn Transport>>> {
        let net = self.net.clone();
        if self.connections[rank].is_none() {
            // From now on, its death is seen at once.
            net.is_gone(rank);
        }
        let peer = Peer { net: net.clone(), rank, purpose: self.purpose, is_called: rank < self.calls_below };
        let Some(socket) = peer.socket(0)? else { return Ok(None) };
        let transport: Box<dyn Transport> = match net.network {
            Network::Ucx => Box::new(Ucx::new(self.worker()?, socket)?),
            _ => Box::new(Tcp::new(
                socket,
                peer,
                self.helpers.get_or_insert_with(|| Arc::new(Helpers::new(&net))).clone(),
            )),
        };
        Ok(Some(match self.device.clone().and_then(|device| Some((device.device_buffers()?, device))) {
            Some((buffers, device)) => {
                Box::new(Bounce::new(transport, device, buffers, Slots::of(&net.topology, net.me, rank)))
            }
            None => transport,
        }))
    }

    fn worker(&mut self) -> Result<Arc<Worker>> {
        if let Some(worker) = &self.shared_worker {
            return Ok(worker.clone());
        }
        let buffers = self.device.as_ref().and_then(|device| device.device_buffers());
        let context = crate::ucx_context(&self.net, buffers.and_then(|buffers| buffers.gpu))?;
        let is_direct = buffers.is_some_and(|buffers| buffers.direct.send.is_some());
        let worker = Worker::new(context, self.device.clone().filter(|_| is_direct))?;
        self.net.look_after(Arc::downgrade(&worker) as _);
        self.shared_worker = Worker::can_be_shared(context).then(|| worker.clone());
        Ok(worker)
    }

    /// Drops every connection, and with them every hold on a buffer. Calls that have succeeded may have left data in them, which is
    /// delivered first.
    pub(crate) fn close(&mut self) {
        let net = &self.net;
        let transports = self
            .connections
            .iter_mut()
            .enumerate()
            .filter_map(|(peer, connection)| Some((peer, connection.as_mut()?.transport.as_mut()?)));
        let mut transports: Vec<_> = transports.collect();
        let limit = || {
            if net.control().has_failed() { AFTER_FAILURE } else { net.settings.timeout.min(USUAL_TIMEOUT) }
        };
        let mut backoff = Backoff::without_polling();
        loop {
            transports.retain_mut(|(peer, transport)| !transport.drain() && !net.is_gone(*peer));
            if transports.is_empty() || backoff.waited() >= limit() {
                break;
            }
            backoff.pause();
        }
        self.connections.fill_with(|| None);
        (self.shared_worker, self.helpers) = (None, None);
    }
}

impl Drop for Connections {
    fn drop(&mut self) {
        self.close();
    }
}

/// Follows each look at some connections. Once it is time to stop polling, it returns a set for them to be watched in.
pub(crate) fn time_to_sleep(backoff: &mut Backoff, has_moved: bool) -> Option<PollSet> {
    if has_moved {
        backoff.reset();
        return None;
    }
    (!backoff.keeps_polling()).then(|| PollSet::new(LONGEST_SLEEP))
}
