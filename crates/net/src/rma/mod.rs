//! One-sided calls on the heaps of other hosts. A thread of each PE serves its parts, whatever its own calls are doing.
//!
//! A caller sends a request, and for a put its data, and waits for the reply, which brings a get's data. So each call is
//! complete when it returns. Contiguous data goes straight between the two ends, and strided data is packed,
//! as is all that lies in GPU memory.

mod serving;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;

use bytemuck::{Pod, Zeroable};
use tutti_base::error::{CallName, Doing};
use tutti_base::op::{Kind, PACKED, Packer, RemoteRma, RmaOp, Strided};
use tutti_base::sync::lock;
use tutti_base::wait::Backoff;
use tutti_base::{Error, Result};
use tutti_control::cluster::Purpose;
use tutti_control::cluster::{Net, WaitState};

use crate::connection::FrameHeader;
use crate::connections::{Connections, time_to_sleep};
use crate::transport::Bytes;

const NAME: CallName = CallName { on_gpu: false, number: CallName::OF_HEAP };

/// A PE's own part of a heap.
pub trait Part: Send + Sync {
    fn addresses(&self) -> Range<usize>;

    fn packer(&self) -> Option<&dyn Packer>;

    /// Makes an atomic, or an empty copy that follows a real one. It wakes the PE if it `writes`, and returns an atomic's old value.
    ///
    /// # Safety
    /// The RMA operation's addresses must be valid, and a word's aligned.
    unsafe fn run(&self, rma_op: &RmaOp, writes: bool) -> Result<u64>;
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Request {
    heap: u64,
    /// Of the first element, in the part.
    offset: usize,
    stride: isize,
    count: usize,
    element_bytes: usize,
    operand: u64,
    expected: u64,
    /// The number of an atomic, or -1 for a copy.
    atomic: i32,
    writes: u32,
}

fn span<T>(values: &mut [T]) -> Bytes {
    let start = values.as_mut_ptr().expose_provenance();
    start..start + size_of_val(values)
}

/// One side of a copy, as bytes that can travel: its own if they are contiguous, and otherwise room to pack them in.
struct Load {
    /// From the elements to the room.
    packing: RmaOp,
    bytes: Bytes,
    room: Vec<u8>,
}

impl Load {
    fn new(elements: Strided, count: usize, element_bytes: usize, must_pack: bool) -> Self {
        let mut packing = RmaOp::copy(Strided::contiguous(0), elements, count, element_bytes);
        let mut room = vec![0; if packing.is_contiguous() && !must_pack { 0 } else { count * element_bytes }];
        let bytes = if room.is_empty() {
            elements.first..elements.first + count * element_bytes
        } else {
            span(&mut room)
        };
        packing.to.first = bytes.start;
        Self { packing, bytes, room }
    }

    /// Copies the elements into the room, or back.
    ///
    /// # Safety
    /// The elements must be valid.
    unsafe fn pack(&mut self, is_back: bool, packer: Option<&dyn Packer>) -> Result<()> {
        // SAFETY: the caller vouches for the elements, and the room is ours.
        unsafe {
            match packer {
                _ if self.room.is_empty() => {}
                Some(packer) => packer.pack(&self.packing, &mut self.room, is_back)?,
                None => self.packing.turned(is_back).copy_on_host(),
            }
        }
        Ok(())
    }
}

/// What the serving thread shares with its PE.
#[derive(Default)]
struct RmaServer {
    parts: Mutex<BTreeMap<u64, Arc<dyn Part>>>,
    /// The scratch of teams, whose members use each other's only while all of them are in a collective.
    teams: Mutex<BTreeMap<u64, Weak<dyn Part>>>,
    is_closed: AtomicBool,
}

/// One rank's state for such calls.
pub struct RmaClient {
    net: Arc<Net>,
    connections: Mutex<Connections>,
    server: Arc<RmaServer>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl RmaClient {
    pub fn new(net: Arc<Net>) -> Self {
        let (connections, (server, thread)) =
            (Mutex::new(Connections::one_way(net.clone(), Purpose::Rma, true)), Default::default());
        Self { net, connections, server, thread }
    }

    /// Lets other hosts reach a part of the heap with this name. As on one host, they still can once this PE has dropped
    /// it, so earlier parts go only now, if `keep_unanimous` finds that all PEs have dropped them.
    pub fn serve(
        &self,
        heap: u64,
        part: Arc<dyn Part>,
        keep_unanimous: impl FnOnce(&mut [bool]) -> Result<()>,
    ) -> Result<()> {
        let mut dropped: Vec<_> =
            lock(&self.server.parts).values().map(|part| Arc::strong_count(part) == 1).collect();
        keep_unanimous(&mut dropped)?;
        let mut dropped = dropped.into_iter();
        let mut parts = lock(&self.server.parts);
        let unused: BTreeMap<_, _>;
        (unused, *parts) =
            std::mem::take(&mut *parts).into_iter().partition(|_| dropped.next() == Some(true));
        parts.insert(heap, part);
        // Freeing them may wait for kernels, which may wait for the serving thread, which needs the lock.
        drop(parts);
        drop(unused);
        let mut thread = lock(&self.thread);
        if thread.is_none() {
            let net = self.net.clone();
            let server = self.server.clone();
            let builder = std::thread::Builder::new().name("tutti-heap".to_owned());
            *thread = Some(
                builder.spawn(move || _ = serving::serve(&net, &server)).doing("start the heap's thread")?,
            );
        }
        Ok(())
    }

    /// Lets other hosts reach a team's scratch for as long as that lives. Its heap is being served.
    pub fn serve_team(&self, name: u64, scratch: Weak<dyn Part>) {
        let mut teams = lock(&self.server.teams);
        teams.retain(|_, scratch| scratch.strong_count() > 0);
        teams.insert(name, scratch);
    }

    /// Fails the communicator because of this rank's own trouble.
    pub fn fail(&self, error: Error) -> Error {
        self.net.fail(error)
    }

    pub fn close(&self) {
        self.server.is_closed.store(true, Relaxed);
        lock(&self.connections).close();
        lock(&self.thread).take().map(JoinHandle::join);
    }

    /// Makes a copy or an atomic on a PE, and returns an atomic's old value.
    ///
    /// # Safety
    /// This rank's side of a copy must be valid: for the `packer`, or else in host memory.
    pub unsafe fn send(&self, remote: &RemoteRma, packer: Option<&dyn Packer>) -> Result<u64> {
        let RemoteRma { heap, pe, mut rma_op, writes } = *remote;
        if rma_op.kind == Kind::Copy && rma_op.is_contiguous() {
            rma_op = RmaOp {
                count: rma_op.count * rma_op.element_bytes,
                element_bytes: 1,
                to: Strided::contiguous(rma_op.to.first),
                from: Strided::contiguous(rma_op.from.first),
                ..rma_op
            };
        }
        let RmaOp { count, element_bytes, operand, expected, .. } = rma_op;
        let is_copy = rma_op.kind == Kind::Copy;
        let (theirs, own) =
            if is_copy && !writes { (rma_op.from, rma_op.to) } else { (rma_op.to, rma_op.from) };
        let most =
            if rma_op.is_contiguous() && packer.is_none() { count } else { PACKED / element_bytes.max(1) };
        if element_bytes == 0 {
            return Ok(0);
        }
        let mut connections = lock(&self.connections);
        let mut old = 0;
        for done in (0..count).step_by(most.max(1)) {
            let rest = |end: Strided| end.after(done, element_bytes);
            let count = most.max(1).min(count - done);
            let atomic = if is_copy { -1 } else { rma_op.atomic as i32 };
            let Strided { first: offset, stride } = rest(theirs);
            let mut request = [Request {
                heap,
                offset,
                stride,
                count,
                element_bytes,
                operand,
                expected,
                atomic,
                writes: writes.into(),
            }];
            let mut load =
                Load::new(rest(own), if is_copy { count } else { 0 }, element_bytes, packer.is_some());
            let [given, taken] = [writes, !writes].map(|moves| if moves { load.bytes.clone() } else { 0..0 });
            // SAFETY: this rank's side is valid until this returns, and after an error no connection has it.
            unsafe {
                if writes {
                    load.pack(false, packer)?;
                }
                old = self
                    .ask(&mut connections, pe, [span(&mut request), given], taken)
                    .inspect_err(|_| connections.close())?;
                if !writes {
                    load.pack(true, packer)?;
                }
            }
        }
        Ok(old)
    }

    /// # Safety
    /// `frames` and `taken` must be lent until it succeeds or the connections are closed.
    unsafe fn ask(
        &self,
        connections: &mut Connections,
        pe: usize,
        frames: [Bytes; 2],
        mut taken: Bytes,
    ) -> Result<u64> {
        // A reply's note is an atomic's old value.
        let net = &self.net;
        let mut backoff = Backoff::default();
        let mut wait_state = None;
        let mut reply = None;
        net.control().check()?;
        for frame in frames {
            // SAFETY: the reply follows both.
            unsafe { connections.to(pe)?.post(FrameHeader::zeroed(), frame) };
        }
        loop {
            let connection = connections.to(pe)?;
            let before = connection.moves;
            connection.flush();
            reply = reply.or_else(|| connection.header());
            if let Some(reply) = reply
                && connection.is_flushed()
                // SAFETY: `taken` is lent until this succeeds or the connections are closed.
&& unsafe { connection.body(&mut taken) }
            {
                return Ok(reply.note);
            }
            let Some(mut poll_set) = time_to_sleep(&mut backoff, connection.moves != before) else {
                continue;
            };
            connection.watch(true, &mut backoff, &mut poll_set);
            wait_state
                .get_or_insert_with(|| WaitState::new(net, NAME, None))
                .keep(&[connection.awaited(pe)])?;
            drop(poll_set.wait());
        }
    }
}
