//! Has every peer's importer map a rank's memory, and learns where each has put it.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tutti_base::os::socket::{Received, Socket};
use tutti_base::sync::lock;
use tutti_base::wait::Backoff;
use tutti_base::{Result, codec};
use tutti_control::node::Control;
use tutti_hal::Device;
use tutti_hal::ipc::{Allocation, IpcHandle};
use tutti_hal::memory::{Physical, Reservation};

use super::message::{Reply, Request, socket_name};

/// An importer that is silent for this long is stopped, or held up in the driver. Nobody waits for it again until it replies.
const PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Exporter {
    device: &'static Device,
    control: Arc<Control>,
    rank: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// One for each rank, from the first export on.
    connections: Vec<Connection>,
    exports: u64,
}

#[derive(Default)]
struct Connection {
    /// There is none to this rank itself, or to a peer that is out of reach.
    socket: Option<Socket>,
    /// The requests that have yet to be answered.
    unanswered: usize,
    is_silent: bool,
    /// Where the peer has each export.
    starts: BTreeMap<u64, usize>,
}

impl Connection {
    fn send(&mut self, request: &Request, descriptors: &[BorrowedFd<'_>], is_answered: bool) {
        let message = codec::encode(request);
        // The socket is full while its peer works through many requests.
        let is_sent = Backoff::without_polling().until(PATIENCE, || {
            self.read_replies();
            self.socket.as_ref().is_none_or(|socket| socket.send(&message, descriptors).is_ok())
        });
        self.socket.take_if(|_| !is_sent);
        self.unanswered += usize::from(is_answered);
    }

    /// Returns whether no more are due.
    fn read_replies(&mut self) -> bool {
        while let Some(socket) = self.socket.as_ref().filter(|_| self.unanswered > 0) {
            match socket.receive() {
                Ok(Received::Nothing) => return false,
                Ok(Received::Message(bytes, _)) => {
                    (self.unanswered, self.is_silent) = (self.unanswered - 1, false);
                    match codec::decode(&bytes) {
                        Some(Reply { export, start: Some(start) }) => _ = self.starts.insert(export, start),
                        Some(Reply { export, start: None }) => _ = self.starts.remove(&export),
                        None => self.socket = None,
                    }
                }
                Ok(Received::Closed) | Err(_) => self.socket = None,
            }
        }
        true
    }

    fn await_replies(&mut self) {
        let patience = if self.is_silent { Duration::ZERO } else { PATIENCE };
        self.is_silent = !Backoff::without_polling().until(patience, || self.read_replies());
    }
}

impl Exporter {
    pub(super) fn new(device: &'static Device, control: Arc<Control>, rank: usize) -> Self {
        Self { device, control, rank, state: Mutex::default() }
    }

    /// Numbers a new export.
    fn begin(&self) -> u64 {
        let mut state = lock(&self.state);
        let connect = |peer| {
            let name = (peer != self.rank).then(|| socket_name(&self.control.member_list, peer));
            let socket = name.and_then(|name| Socket::connect(&name).ok()?).filter(Socket::peer_is_this_user);
            Connection { socket, ..Connection::default() }
        };
        if state.connections.is_empty() {
            state.connections = (0..self.control.member_list.size()).map(connect).collect();
        }
        state.exports += 1;
        state.exports
    }

    fn tell_all(&self, request: &Request, descriptors: &[BorrowedFd<'_>], is_answered: bool) {
        lock(&self.state)
            .connections
            .iter_mut()
            .for_each(|peer| peer.send(request, descriptors, is_answered));
    }

    pub(super) fn await_replies(&self) {
        lock(&self.state).connections.iter_mut().for_each(Connection::await_replies);
    }

    /// Starts to export neighbouring allocations, of which there is at least one.
    pub(super) fn export(self: &Arc<Self>, allocations: Vec<Allocation>) -> Result<Export> {
        let begin = |alias| Export {
            exporter: self.clone(),
            number: self.begin(),
            allocations: allocations.clone(),
            alias,
            shifts: OnceLock::new(),
        };
        if !allocations[0].is_virtual {
            let IpcHandle(handle) = IpcHandle::of(self.device, allocations[0].addresses.start)?;
            let export = begin(None);
            self.tell_all(&Request::Open { export: export.number, handle }, &[], true);
            return Ok(export);
        }
        let start = allocations[0].addresses.start;
        let total = allocations.iter().map(|allocation| allocation.addresses.len()).sum();
        let retain = |allocation: &Allocation| Physical::at(self.device, allocation.addresses.start);
        let parts = allocations.iter().map(retain).collect::<Result<Vec<_>>>()?;
        let mut alias = Reservation::new(self.device, total)?;
        for (memory, addresses) in &parts {
            alias.map(addresses.start - start, addresses.len(), memory, &[self.device.ordinal])?;
        }
        let export = begin(Some(alias));
        for (memory, addresses) in &parts {
            let (offset, bytes) = (addresses.start - start, addresses.len());
            let descriptor = memory.export()?;
            let request = Request::Map { export: export.number, total, offset, bytes };
            self.tell_all(&request, &[descriptor.as_fd()], offset + bytes == total);
        }
        Ok(export)
    }
}

/// Memory that peers have mapped, or have been asked to. No call on it may be in flight when it is dropped.
pub(crate) struct Export {
    exporter: Arc<Exporter>,
    number: u64,
    allocations: Vec<Allocation>,
    /// The owner's second mapping of virtual memory, which shows what the peers' mappings do.
    alias: Option<Reservation>,
    shifts: OnceLock<Vec<usize>>,
}

impl Export {
    pub(super) fn has(&self, allocations: &[Allocation]) -> bool {
        self.allocations.windows(allocations.len()).any(|some| some == allocations)
    }

    fn shift_to(&self, start: usize) -> usize {
        start.wrapping_sub(self.allocations[0].addresses.start)
    }

    /// What to add to one of its addresses, to have the same byte of the alias.
    pub(super) fn alias_shift(&self) -> Option<usize> {
        self.alias.as_ref().map(|alias| self.shift_to(alias.addresses.start))
    }

    /// The same for the mapping of each rank, once all have one.
    pub(crate) fn shifts(&self) -> Option<&[usize]> {
        if let Some(shifts) = self.shifts.get() {
            return Some(shifts);
        }
        let shift = |(rank, peer): (usize, &mut Connection)| {
            peer.read_replies();
            let shift = peer.starts.get(&self.number).map(|start| self.shift_to(*start));
            shift.or((rank == self.exporter.rank).then_some(0))
        };
        let mut state = lock(&self.exporter.state);
        let shifts: Vec<_> = state.connections.iter_mut().enumerate().map(shift).collect::<Option<_>>()?;
        Some(self.shifts.get_or_init(|| shifts))
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        if self.exporter.control.is_inherited() {
            return std::mem::forget(self.alias.take());
        }
        self.exporter.tell_all(&Request::Close { export: self.number }, &[], true);
        // The owner may be about to free the memory, and count on having it back.
        self.exporter.await_replies();
    }
}
