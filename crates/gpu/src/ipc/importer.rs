//! Maps what peers export. A thread does that, whatever the program is doing meanwhile. It starts with the first export.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use tutti_base::log::log;
use tutti_base::monitor::{TICK, Task};
use tutti_base::os::poll::{PollSet, Waker};
use tutti_base::os::socket::{Received, Socket};
use tutti_base::sync::lock;
use tutti_base::{Error, Result, codec};
use tutti_control::node::Control;
use tutti_hal::Device;
use tutti_hal::ipc::{IpcHandle, Opened};
use tutti_hal::memory::{Physical, Reservation};

use super::message::{Reply, Request, socket_name};
use crate::process_registry;

const THREAD_NAME: &str = "tutti-importer";

/// No kernel of its communicator may be running when it is dropped.
pub(crate) struct Importer {
    /// The monitor's, which starts the thread.
    listening: Option<Task>,
    stop: Arc<Stop>,
    thread: Arc<Mutex<Option<JoinHandle<()>>>>,
}

struct Stop {
    is_wanted: AtomicBool,
    waker: Waker,
}

impl Importer {
    pub(crate) fn listen(device: &'static Device, control: Arc<Control>, rank: usize) -> Result<Self> {
        let listener = Socket::listen(&socket_name(&control.member_list, rank))?;
        let listener =
            listener.ok_or_else(|| Error::unavailable("its socket for peers' buffers is taken"))?;
        let stop = Arc::new(Stop { is_wanted: AtomicBool::new(false), waker: Waker::new()? });
        let mut server = Some(Server { device, control, listener, peers: Vec::new(), stop: stop.clone() });
        let thread = Arc::new(Mutex::new(None));
        let started = thread.clone();
        let listening = Task::start(move || {
            if let Some(server) = server.take_if(|server| server.accept()) {
                let thread = std::thread::Builder::new().name(THREAD_NAME.to_owned());
                // Without a thread the connections close, and the peers' calls are staged.
                *lock(&started) = thread.spawn(|| server.run()).ok();
            }
            let mut poll_set = PollSet::new(TICK);
            server.iter().for_each(|server| poll_set.add(&server.listener, true, false));
            poll_set
        })?;
        Ok(Self { listening: Some(listening), stop, thread })
    }
}

impl Drop for Importer {
    fn drop(&mut self) {
        self.listening = None;
        self.stop.is_wanted.store(true, Relaxed);
        self.stop.waker.ring();
        // An importer's thread may have had the last hold on a rank, and must not wait for itself or for another.
        if std::thread::current().name() != Some(THREAD_NAME) {
            lock(&self.thread).take().map(JoinHandle::join);
        }
    }
}

enum Import {
    Plain(Opened),
    Virtual(Reservation),
}

impl Import {
    fn close(self) {
        if let Self::Plain(opened) = self {
            process_registry::close_when_idle(opened);
        }
    }
}

struct Peer {
    /// Its imports outlast this, since a peer may die while our kernel is in its buffers.
    socket: Option<Socket>,
    imports: BTreeMap<u64, Import>,
}

struct Server {
    device: &'static Device,
    control: Arc<Control>,
    listener: Socket,
    peers: Vec<Peer>,
    stop: Arc<Stop>,
}

impl Server {
    /// Returns whether any peer has connected so far.
    fn accept(&mut self) -> bool {
        while let Ok(Some(socket)) = self.listener.accept() {
            if socket.peer_is_this_user() {
                self.peers.push(Peer { socket: Some(socket), imports: BTreeMap::new() });
            }
        }
        !self.peers.is_empty()
    }

    fn run(mut self) {
        const RETRY: Duration = Duration::from_millis(5);
        const LONG: Duration = Duration::from_secs(3600);
        loop {
            let mut poll_set = PollSet::new(LONG);
            self.stop.waker.set(&mut poll_set);
            if self.stop.is_wanted.load(Relaxed) {
                return self
                    .peers
                    .into_iter()
                    .flat_map(|peer| peer.imports.into_values())
                    .for_each(Import::close);
            }
            self.accept();
            self.peers.iter_mut().for_each(|peer| peer.serve(self.device, &self.control));
            let sockets = self.peers.iter().filter_map(|peer| peer.socket.as_ref());
            sockets.chain([&self.listener]).for_each(|socket| poll_set.add(socket, true, false));
            if !process_registry::close_imports() {
                poll_set.at_most(RETRY);
            }
            poll_set.wait().for_each(drop);
        }
    }
}

impl Peer {
    fn serve(&mut self, device: &'static Device, control: &Control) {
        while let Some(socket) = self.socket.take() {
            let reply = match socket.receive() {
                Ok(Received::Nothing) => return self.socket = Some(socket),
                Ok(Received::Message(bytes, descriptors)) => codec::decode(&bytes)
                    .and_then(|request| self.answer(request, descriptors, device, control)),
                Ok(Received::Closed) | Err(_) => return,
            };
            // An owner that reads no replies never learns where its memory is, and so never exposes it.
            reply.inspect(|reply| _ = socket.send(&codec::encode(reply), &[]));
            self.socket = Some(socket);
        }
    }

    fn answer(
        &mut self,
        request: Request,
        descriptors: Vec<OwnedFd>,
        device: &'static Device,
        control: &Control,
    ) -> Option<Reply> {
        let (export, import, is_whole) = match request {
            Request::Open { export, handle } => {
                (export, IpcHandle(handle).open(device).map(Import::Plain), true)
            }
            Request::Map { export, total, offset, bytes } => {
                let reserved = match self.imports.remove(&export) {
                    Some(Import::Virtual(so_far)) => Ok(so_far),
                    _ if offset == 0 => Reservation::new(device, total),
                    _ => Err(Error::unavailable("an earlier part of it was not mapped")),
                };
                let mapped = reserved.and_then(|mut addresses| {
                    let descriptor =
                        descriptors.first().ok_or_else(|| Error::unavailable("too many files are open"))?;
                    addresses.map(
                        offset,
                        bytes,
                        &Physical::import(device, descriptor.as_fd())?,
                        &[device.ordinal],
                    )?;
                    Ok(Import::Virtual(addresses))
                });
                (export, mapped, offset + bytes == total)
            }
            Request::Close { export } => {
                // A call ends well only once all peers have left its buffers. After a failure, ours may still be inside.
                if !control.has_failed() {
                    self.imports.remove(&export).into_iter().for_each(Import::close);
                }
                return Some(Reply { export, start: None });
            }
        };
        let import = import
            .inspect_err(|why| log!(INFO, "calls on a peer's buffer will be staged, because {why}"))
            .ok();
        let start = import.as_ref().map(|import| match import {
            Import::Plain(opened) => opened.start,
            Import::Virtual(reservation) => reservation.addresses.start,
        });
        self.imports.extend(import.map(|import| (export, import)));
        is_whole.then_some(Reply { export, start })
    }
}
