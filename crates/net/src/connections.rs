//! A rank's connections for one purpose, and how a thread waits for them.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use tutti_base::Result;
use tutti_base::codec::encode;
use tutti_base::op::DevicePtr;
use tutti_base::op::{DeviceBuffers, MemoryOps};
use tutti_base::os::poll::PollSet;
use tutti_base::os::private::Private;
use tutti_base::os::socket::Socket;
use tutti_base::settings::{Network, USUAL_TIMEOUT};
use tutti_base::wait::{Backoff, LONGEST_SLEEP};
use tutti_control::cluster::{Arrival, Handshake, Net, Purpose};

use crate::buffer_sizes::ring_at;
use crate::connection::Connection;
use crate::transport::Transport;
use crate::transport::bounce::Bounce;
use crate::transport::gpu_ring::GpuRing;
use crate::transport::ring::Ring;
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
    fn connect(&mut self, peer: usize) -> Result<Option<Box<dyn Transport>>> {
        let net = self.net.clone();
        let peer_address = &net.address_table.peer_addresses[peer];
        let capacity = || Ring::capacity(net.topology.beside(net.me).count());
        let ring = |memory, ends, socket| {
            Ok(Some(self.over_ring(Ring::new(&memory, capacity(), ends, socket)?, peer)))
        };
        if self.connections[peer].is_none() {
            // From now on, its death is seen at once.
            net.is_gone(peer);
        }
        let socket = if peer == net.me {
            return ring(Ring::memory(capacity())?, [0, 0], None);
        } else if peer >= self.calls_below {
            match net.take_arrival(peer, self.purpose) {
                None => return Ok(None),
                Some(Arrival::IntraNode(socket, memory)) => return ring(memory, [0, 1], Some(socket)),
                Some(Arrival::InterNode(socket)) => socket,
            }
        } else if net.topology.host_of(peer) == net.topology.host_of(net.me) {
            let Some(socket) =
                Socket::connect(&peer_address.socket_name())?.filter(Socket::peer_is_this_user)
            else {
                return Ok(None);
            };
            let memory = Ring::memory(capacity())?;
            socket.send(
                &encode(&Handshake::new(&net.address_table, net.me, peer, self.purpose)?),
                &[memory.as_fd()],
            )?;
            return ring(memory, [1, 0], Some(Private::new(socket)));
        } else {
            net.address_table.connect(net.me, peer, self.purpose)?
        };
        let transport: Box<dyn Transport> = match net.network {
            Network::Ucx => Box::new(Ucx::new(self.worker()?, socket)?),
            _ => Box::new(socket),
        };
        let Some((device, buffers)) = self.device_with_buffers() else { return Ok(Some(transport)) };
        Ok(Some(Box::new(Bounce::new(transport, device, buffers, peer))))
    }

    fn device_with_buffers(&self) -> Option<(Arc<dyn MemoryOps<DevicePtr>>, DeviceBuffers)> {
        self.device.as_ref().and_then(|device| Some((device.clone(), device.device_buffers()?)))
    }

    fn worker(&mut self) -> Result<Arc<Worker>> {
        if let Some(worker) = &self.shared_worker {
            return Ok(worker.clone());
        }
        let context = crate::ucx_context(&self.net)?;
        let worker = Worker::new(context)?;
        self.net.look_after(Arc::downgrade(&worker) as _);
        self.shared_worker = Worker::can_be_shared(context).then(|| worker.clone());
        Ok(worker)
    }

    fn over_ring(&self, ring: Ring, peer: usize) -> Box<dyn Transport> {
        let Some((device, buffers)) = self.device_with_buffers() else { return Box::new(ring) };
        let [own, theirs] = [self.net.me, peer]
            .map(|rank| self.net.topology.beside(rank).filter(|other| *other < rank).count());
        let twin = |(writer, reader)| {
            buffers.rings
                + reader * buffers.rings_stride
                + ring_at(&buffers.buffer_sizes, writer, self.purpose)
        };
        let twins = [(own, theirs), (theirs, own)].map(twin);
        Box::new(GpuRing::new(ring, device, twins))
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
        let limit =
            || if net.control.has_failed() { AFTER_FAILURE } else { net.settings.timeout.min(USUAL_TIMEOUT) };
        let mut backoff = Backoff::without_polling();
        loop {
            transports.retain_mut(|(peer, transport)| !transport.drain() && !net.is_gone(*peer));
            if transports.is_empty() || backoff.waited() >= limit() {
                break;
            }
            backoff.pause();
        }
        self.connections.fill_with(|| None);
        self.shared_worker = None;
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
