//! A rank's numbered calls on the host, and the steps of set-up that are made of them.
//!
//! Those steps are checked and bounded like any other call, and one rank's failure reaches all without ending the communicator.

use std::any::Any;
use std::fmt::Arguments;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use bytemuck::Pod;
use tutti_base::error::{CallName, Doing, encoded};
use tutti_base::op::HostRequest;
use tutti_base::op::Request;
use tutti_base::os::memory::{self, Mapping};
use tutti_base::os::socket::Received;
use tutti_base::sync::lock;
use tutti_base::{Error, ErrorKind, Result};
use tutti_plan::{Call, Collective, DType, Op, Protocol, SetupStep, describe_parties};

use crate::node::NodeGroup;

/// Room for the arguments of any step, as text.
const ARGUMENT_BYTES: usize = 96;

/// Host memory that holds a part for every rank, in a row.
pub struct Window {
    pub mapping: Mapping,
    pub stride: usize,
    ranks: usize,
}

impl Window {
    pub fn addresses(&self) -> Range<usize> {
        let start = self.mapping.start().expose_provenance();
        start..start + self.stride * self.ranks
    }
}

/// What makes a rank's collectives on host memory.
pub trait HostEngine {
    /// Makes call `number`, or a further part of it, and returns the protocol that it took.
    fn run(&mut self, request: &HostRequest, number: u64) -> Result<Protocol>;

    /// The same among the ranks of this host alone.
    fn run_within_host(&mut self, request: &HostRequest, number: u64) -> Result<Protocol> {
        self.run(request, number)
    }
}

pub struct HostCalls<E: ?Sized> {
    pub node_group: Arc<NodeGroup>,
    /// Its place among the ranks of its host.
    pub rank: usize,
    /// The ranks that make its calls, which across hosts are more than share its node group.
    size: usize,
    /// The number of the latest call.
    calls: u64,
    pub engine: E,
}

/// All that set-up knows of a rank's peers.
pub type Bootstrap = HostCalls<dyn HostEngine>;

impl<E: HostEngine> HostCalls<E> {
    pub fn new(node_group: Arc<NodeGroup>, rank: usize, size: usize, engine: E) -> Self {
        Self { node_group, rank, size, calls: 0, engine }
    }
}

impl<E: HostEngine + ?Sized> HostCalls<E> {
    pub fn calls(&self) -> u64 {
        self.calls
    }

    #[inline]
    pub fn spans_hosts(&self) -> bool {
        self.size > self.node_group.size()
    }

    /// Has the ranks of each host take a `step` among themselves, as a part of the latest call. If it fails on any host it fails on all.
    pub fn within_host<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if !self.spans_hosts() {
            return step(self);
        }
        let all = std::mem::replace(&mut self.size, self.node_group.size());
        let outcome = step(self);
        self.size = all;
        self.agree(outcome)
    }

    /// Counts a call, and returns its number.
    #[inline]
    pub fn number(&mut self, call: &Call) -> u64 {
        self.calls += 1;
        self.node_group.control.note(self.rank, CallName { on_gpu: false, number: self.calls }, call);
        self.calls
    }

    /// Makes a call, and returns the protocol that it took.
    #[inline]
    pub fn call(&mut self, request: &HostRequest) -> Result<Protocol> {
        let _range = tutti_base::log::range(&request.call);
        self.number(&request.call);
        self.run(request)
    }

    /// Like [`Self::call`], as a further part of the latest call.
    #[inline]
    fn run(&mut self, request: &HostRequest) -> Result<Protocol> {
        self.node_group.control.check()?;
        if self.spans_hosts() {
            self.engine.run(request, self.calls)
        } else {
            self.engine.run_within_host(request, self.calls)
        }
    }

    pub fn barrier(&mut self) -> Result<()> {
        self.call_without_buffers(Call::untyped(Collective::Barrier, 0))
    }

    fn call_without_buffers(&mut self, call: Call) -> Result<()> {
        self.call(&HostRequest::without_buffers(call)).map(drop)
    }

    /// Begins a step of set-up. It fails the communicator unless all ranks begin the same.
    pub fn begin(&mut self, step: SetupStep) -> Result<()> {
        self.call_without_buffers(step.call())
    }

    /// [`Self::begin`] for a step with arguments, which ranks compare as a mismatch would show them.
    pub fn begin_with(&mut self, step: SetupStep, arguments: Arguments<'_>) -> Result<()> {
        self.begin(step)?;
        let mut own = [0; ARGUMENT_BYTES];
        own.iter_mut().zip(arguments.to_string().bytes()).for_each(|(slot, byte)| *slot = byte);
        let all = self.gather(own)?;
        if all.iter().all(|theirs| *theirs == own) {
            return Ok(());
        }
        let describe = |text: &&[u8; ARGUMENT_BYTES]| {
            format!("{step}({})", String::from_utf8_lossy(*text).trim_end_matches('\0'))
        };
        let (ranks, message) = describe_parties(all.iter().enumerate(), describe);
        let name = CallName { on_gpu: false, number: self.calls };
        // Every rank finds the same, once it has finished this call.
        Err(self
            .node_group
            .control
            .fail(Error::new(ErrorKind::Mismatch, message).blaming(ranks).in_call(name), self.calls + 1))
    }

    /// Keeps only the flags that every rank has set.
    pub fn keep_unanimous(&mut self, flags: &mut [bool]) -> Result<()> {
        let call = Call::all_reduce(flags.len() as u64, DType::Bool, Op::And);
        let start = flags.as_mut_ptr();
        let flags = start.expose_provenance()..start.addr() + flags.len();
        // SAFETY: the buffer is ours.
        self.run(&unsafe { HostRequest::new(Request::new(call, flags.clone(), flags)) }).map(drop)
    }

    fn gather<T: Pod>(&mut self, own: T) -> Result<Vec<T>> {
        let mut all = vec![T::zeroed(); self.size];
        let span =
            |start: *const T, len: usize| start.expose_provenance()..start.addr() + len * size_of::<T>();
        let call = Call::untyped(Collective::AllGather, size_of::<T>() as u64);
        let request = Request::new(call, span(&raw const own, 1), span(all.as_mut_ptr(), all.len()));
        // SAFETY: both buffers are ours, and any bytes are a `T`.
        self.run(&unsafe { HostRequest::new(request) }).map(|_| all)
    }

    /// Waits for every rank's outcome. If any failed, all get the error of the lowest that did.
    pub fn agree<T>(&mut self, own: Result<T>) -> Result<T> {
        let Some(failed) = self.gather(u8::from(own.is_err()))?.iter().position(|failed| *failed != 0) else {
            return own;
        };
        let mut report = [0; encoded::MOST_BYTES];
        if let Err(error) = own {
            let bytes = encoded::to_bytes(&error.on_rank(self.node_group.control.name(self.rank)));
            report[..bytes.len()].copy_from_slice(&bytes);
        }
        Err(encoded::from_bytes(&self.gather(report)?[failed]))
    }

    /// Every rank's value, or the first failure to get one.
    pub fn all_gather<T: Pod>(&mut self, own: Result<T>) -> Result<Vec<T>> {
        let own = self.agree(own)?;
        self.gather(own)
    }

    pub fn is_leader(&self) -> bool {
        self.node_group.control.leader == self.rank
    }

    /// Passes a descriptor from the process of `owner` to the leader of each other process, who returns it. Only
    /// the leader of the owner's process passes `Some`.
    pub fn pass(&mut self, owner: usize, descriptor: Option<BorrowedFd<'_>>) -> Result<Option<OwnedFd>> {
        let node_group = self.node_group.clone();
        let lay = |descriptor| {
            node_group
                .member_list
                .leaders()
                .skip(1)
                .try_for_each(|_| node_group.descriptor_socket.lay.send(&[1], &[descriptor]))
        };
        let laid = self.agree(descriptor.map_or(Ok(()), lay));
        // Takers take even after a failure, so that the descriptor socket is left empty.
        let taken = (self.is_leader() && node_group.member_list.leader_of(owner) != self.rank).then(|| {
            let Received::Message(_, mut descriptors) = node_group.descriptor_socket.take.receive()? else {
                return Err(Error::usage("a descriptor was lost between ranks"));
            };
            descriptors.pop().ok_or(rustix::io::Errno::MFILE).doing("receive a peer's memory")
        });
        laid.and(self.agree(taken.transpose()))
    }

    /// Hands what each process's leader made to all of that process's ranks. Only leaders pass `Some`.
    pub fn share<T: Any + Send + Sync>(&mut self, made: Result<Option<T>>) -> Result<Arc<T>> {
        let node_group = self.node_group.clone();
        let shelve = |made: T| *lock(&node_group.broadcast_slot) = Some(Arc::new(made));
        let shelved = self.agree(made.map(|made| made.map(shelve)));
        let shared = lock(&node_group.broadcast_slot).clone().and_then(|shared| shared.downcast().ok());
        let shared =
            shelved.and_then(|_| self.agree(shared.ok_or_else(|| Error::usage("a leader shared nothing"))));
        if self.is_leader() {
            lock(&node_group.broadcast_slot).take();
        }
        shared
    }

    /// Maps `bytes` for every rank in every process. Only leaders get the window.
    pub fn map_window(&mut self, bytes: usize) -> Result<Option<Window>> {
        let ranks = self.node_group.size();
        let stride = memory::whole_pages(bytes.max(1)).filter(|stride| stride.checked_mul(ranks).is_some());
        let stride =
            stride.ok_or_else(|| Error::argument(format!("{bytes} bytes for each rank is too much")))?;
        let file = self.create_for_all(stride * ranks)?;
        let mapping = self.agree(file.map(|file| Mapping::new(file, stride * ranks)).transpose())?;
        Ok(mapping.map(|mapping| Window { mapping, stride, ranks }))
    }

    /// Makes zeroed memory, of which each process's leader gets a descriptor.
    fn create_for_all(&mut self, bytes: usize) -> Result<Option<OwnedFd>> {
        let made = self.agree((self.rank == 0).then(|| memory::create(bytes)).transpose())?;
        let received = self.pass(0, made.as_ref().map(AsFd::as_fd))?;
        Ok(made.or(received))
    }

    /// A window with `stride` addresses for every rank, and no memory yet.
    pub fn reserve_window(&mut self, stride: usize) -> Result<Arc<Window>> {
        let ranks = self.node_group.size();
        let reserve =
            || Mapping::reserve(stride * ranks).doing("reserve addresses for a heap with this limit");
        let mapping = self.is_leader().then(reserve).transpose();
        self.share(mapping.map(|mapping| mapping.map(|mapping| Window { mapping, stride, ranks })))
    }

    /// Puts zeroed memory behind these offsets of each rank's part.
    ///
    /// # Safety
    /// They must lie within a part, and not be in use.
    pub unsafe fn extend_window(&mut self, window: &Window, offsets: Range<usize>) -> Result<()> {
        let starts = (0..window.ranks).map(|rank| rank * window.stride + offsets.start);
        let file = self.create_for_all(offsets.len() * window.ranks)?;
        // SAFETY: the offsets lie within each part, and the caller vouches that nothing uses them.
        self.agree(file.map_or(Ok(()), |file| unsafe { window.mapping.place(file, starts, offsets.len()) }))
    }

    /// Allocates symmetric host memory, zeroed.
    pub fn allocate(&mut self, bytes: usize) -> Result<Arc<Window>> {
        self.begin_with(SetupStep::AllocateHost, format_args!("{bytes} bytes"))?;
        self.within_host(|host| host.map_window(bytes).and_then(|window| host.share(Ok(window))))
    }
}
