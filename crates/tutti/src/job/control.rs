//! The start of a job's shared memory: one alarm, and a desk for each rank. Kernels see it too, so
//! `arguments.cuh` mirrors the parts that they use.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, fence};
use std::time::Duration;

use tutti_plan::{MAX_RANKS, Signature, describe_mismatch, describe_unequal_ends, name_ranks};

use crate::error::{CallName, lock};
use crate::os::memory::Mapping;
use crate::os::{futex, process};
use crate::{Error, ErrorKind, Result};

/// Written only on failure, so that every rank keeps it in cache.
#[repr(C, align(128))]
pub(crate) struct Alarm {
    /// Calls from this number on must give up. Earlier ones can still finish.
    pub(crate) stop_from: AtomicU64,
    /// One more than a rank whose kernel has filled in its [`Fault`].
    gpu_fault: AtomicU32,
    /// One more than the rank whose desk holds the first cause.
    reporter: AtomicU32,
}

/// A long wait, posted by the waiter for monitors to time.
#[repr(C)]
pub(crate) struct WaitPost {
    pub(crate) call: AtomicU64,
    /// One more than a rank that is awaited, or 0.
    pub(crate) peer: AtomicU32,
    /// Changes whenever a wait ends, so that many waits do not pass for one.
    pub(crate) ended: AtomicU32,
}

impl WaitPost {
    pub(crate) fn post(&self, call: u64, peer: usize) {
        self.call.store(call, Relaxed);
        self.peer.store(peer as u32 + 1, Release);
    }

    pub(crate) fn end(&self) {
        self.peer.store(0, Relaxed);
        self.ended.fetch_add(1, Relaxed);
    }

    pub(crate) fn awaited(&self) -> Option<usize> {
        (self.peer.load(Acquire) as usize).checked_sub(1)
    }
}

/// Where a rank may be waiting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Host,
    /// On the host, for a send or a receive. All its threads share the post, and each that still waits renews it.
    Link,
    /// In a kernel. All its blocks share the post, and each that still waits renews it.
    Kernel,
    /// In a stream, for its doorbell.
    Stream,
    /// On the host, for the other ranks of a joint launch.
    Crew,
}

/// Why a kernel gave up.
#[repr(C)]
struct Fault {
    kind: AtomicU32,
    peer: AtomicU32,
    call: AtomicU64,
    signatures: [[AtomicU64; 2]; MAX_RANKS],
}

const LEFT: u32 = 1;
const DIED: u32 = 2;

/// The part of a desk that kernels use.
#[repr(C)]
pub(crate) struct GpuDesk {
    /// 0, `LEFT` or `DIED`. It is set after the last that this rank sent.
    pub(crate) gone: AtomicU32,
    /// What this rank's stream waits on where processes take turns.
    pub(crate) doorbell: AtomicU32,
    /// The last GPU call that would have gone direct, had every rank's buffers allowed.
    pub(crate) fell_back: AtomicU64,
    polling: WaitPost,
    parked: WaitPost,
    fault: Fault,
}

/// A value with cache lines of its own.
#[repr(C, align(128))]
pub(crate) struct Padded<T>(pub(crate) T);

/// One rank's state.
#[repr(C)]
pub(crate) struct Desk {
    pub(crate) gpu: GpuDesk,
    /// One more than the peer whose signal this rank sleeps for. Peers read it in every round.
    pub(crate) bell: Padded<AtomicU32>,
    /// Odd while threads of this rank sleep for any of its links.
    pub(crate) link_bell: Padded<AtomicU32>,
    /// The threads of this rank that read or write its peers' host buffers.
    pub(crate) inside: Padded<AtomicU32>,
    host_wait: WaitPost,
    link_wait: WaitPost,
    crew_wait: WaitPost,
    pub(crate) timeout_ms: AtomicU64,
    cause: [AtomicU8; Error::ENCODED_BYTES],
}

impl Desk {
    pub(crate) fn timeout(&self) -> Duration {
        Duration::from_millis(self.timeout_ms.load(Relaxed))
    }

    pub(crate) fn wait(&self, side: Side) -> &WaitPost {
        match side {
            Side::Host => &self.host_wait,
            Side::Link => &self.link_wait,
            Side::Kernel => &self.gpu.polling,
            Side::Stream => &self.gpu.parked,
            Side::Crew => &self.crew_wait,
        }
    }
}

/// This process's view of a job's shared memory.
pub(crate) struct Control {
    pub(crate) mapping: Mapping,
    file: OwnedFd,
    size: usize,
    identity: u64,
    /// The rank on whose desk this process reports, and whose byte of the file it locks.
    pub(crate) leader: usize,
    reporting: Mutex<()>,
}

impl Control {
    /// The first bytes of fresh memory: no call is stopped. The rest starts as zeros.
    pub(super) const OPENING: [u8; 8] = u64::MAX.to_ne_bytes();
    pub(crate) const DESKS_AT: usize = size_of::<Alarm>();

    /// The size of the control region, in whole pages of any size.
    pub(crate) fn bytes(size: usize) -> usize {
        (Self::DESKS_AT + size * size_of::<Desk>()).next_multiple_of(1 << 16)
    }

    pub(super) fn new(
        file: OwnedFd,
        bytes: usize,
        size: usize,
        identity: u64,
        leader: usize,
    ) -> Result<Self> {
        let mapping = Mapping::new(&file, bytes)?;
        process::show_presence(file.as_fd(), leader)?;
        Ok(Self { mapping, file, size, identity, leader, reporting: Mutex::new(()) })
    }

    #[inline]
    pub(crate) fn alarm(&self) -> &Alarm {
        // SAFETY: the mapping opens with an `Alarm`, which is all atomics.
        unsafe { &*self.mapping.start().cast() }
    }

    #[inline]
    pub(crate) fn desks(&self) -> &[Desk] {
        // SAFETY: `size` desks follow the alarm, and they are all atomics.
        unsafe { std::slice::from_raw_parts(self.mapping.start().add(Self::DESKS_AT).cast(), self.size) }
    }

    /// Whether this is a copy in a forked child, which is no member and must disturb nothing.
    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        !process::is(self.identity)
    }

    /// The communicator's first failure, if it has failed.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        if self.is_inherited() {
            return Err(Error::usage(
                "this communicator belongs to the parent process; make a new one after fork",
            ));
        }
        let alarm = self.alarm();
        if alarm.stop_from.load(Acquire) == u64::MAX && alarm.gpu_fault.load(Acquire) == 0 {
            return Ok(());
        }
        Err(self.cause())
    }

    /// The first cause of a communicator that has failed.
    #[cold]
    pub(crate) fn cause(&self) -> Error {
        let desk =
            |word: &AtomicU32| (word.load(Acquire) as usize).checked_sub(1).filter(|rank| *rank < self.size);
        match (desk(&self.alarm().reporter), desk(&self.alarm().gpu_fault)) {
            (Some(rank), _) => {
                Error::decode(&self.desks()[rank].cause.each_ref().map(|byte| byte.load(Relaxed)))
            }
            (None, Some(rank)) => self.fail(self.explain_fault(rank), 0),
            (None, None) => Error::decode(&[]),
        }
    }

    /// Fails the communicator from call `from` on, wakes whoever waits, and returns the first cause.
    #[cold]
    pub(crate) fn fail(&self, error: Error, from: u64) -> Error {
        let alarm = self.alarm();
        // The report is whole before it is claimed, so a reporter's death cannot leave others waiting for it.
        let reporting = lock(&self.reporting);
        if alarm.reporter.load(Acquire) == 0 {
            let cause = &self.desks()[self.leader].cause;
            cause.iter().zip(error.encode()).for_each(|(byte, value)| byte.store(value, Relaxed));
            let _ = alarm.reporter.compare_exchange(0, self.leader as u32 + 1, SeqCst, SeqCst);
        }
        drop(reporting);
        alarm.stop_from.fetch_min(from, SeqCst);
        self.rouse();
        self.cause()
    }

    /// Makes every sleeping thread and waiting stream look at the alarm and the desks again.
    pub(crate) fn rouse(&self) {
        fence(SeqCst);
        for desk in self.desks() {
            desk.gpu.doorbell.store(1, Relaxed);
            // Whoever cleared the bell before may have died before it could wake the sleeper.
            desk.bell.0.swap(0, Relaxed);
            desk.link_bell.0.fetch_add(2, Relaxed);
            futex::wake(&desk.bell.0);
            futex::wake(&desk.link_bell.0);
        }
    }

    pub(crate) fn abort(&self, rank: usize) {
        if !self.is_inherited() {
            let _ = self.check();
            self.fail(
                Error::new(ErrorKind::Aborted, format!("rank {rank} aborted the communicator"))
                    .blaming([rank]),
                0,
            );
        }
    }

    /// Says that `rank` will send no more.
    pub(crate) fn leave(&self, rank: usize) {
        self.desks()[rank].gpu.gone.store(LEFT, SeqCst);
        self.rouse();
    }

    /// Marks `rank` as dead unless it had left. Returns whether that is news.
    pub(super) fn bury(&self, rank: usize) -> bool {
        self.desks()[rank].gpu.gone.compare_exchange(0, DIED, SeqCst, SeqCst).is_ok()
    }

    pub(crate) fn is_gone(&self, rank: usize) -> bool {
        self.desks()[rank].gpu.gone.load(Acquire) != 0
    }

    pub(super) fn process_is_absent(&self, leader: usize) -> bool {
        process::is_absent(self.file.as_fd(), leader)
    }

    /// The error of a call that needs a rank which is gone.
    pub(crate) fn explain_absence(&self, rank: usize, call: CallName) -> Error {
        let (kind, what) = match self.desks().get(rank).map(|desk| desk.gpu.gone.load(Acquire)) {
            Some(LEFT) => (ErrorKind::Left, "dropped its communicator without making this call"),
            _ => (ErrorKind::Died, "died: its process has ended"),
        };
        Error::new(kind, format!("rank {rank} {what}")).blaming([rank]).in_call(call)
    }

    pub(crate) fn time_out(&self, late: Vec<usize>, timeout: Duration, call: CallName) {
        let who = name_ranks(&late);
        let message =
            format!("{who} did not come within the timeout of {timeout:?}; TUTTI_TIMEOUT changes it");
        self.fail(Error::new(ErrorKind::Timeout, message).blaming(late).in_call(call), 0);
    }

    /// Fails the communicator because its ranks made different calls.
    pub(crate) fn fail_mismatch(&self, signatures: &[Signature], call: CallName) -> Error {
        self.fail_in(mismatch(signatures, call), call)
    }

    /// Fails the communicator because of a call. The host's collectives before it can still finish.
    pub(crate) fn fail_in(&self, error: Error, call: CallName) -> Error {
        self.fail(error, if call.on_gpu || call.is_transfer() { 0 } else { call.number })
    }

    /// Reads a kernel's report. The kinds are `FaultKind` in `arguments.cuh`.
    fn explain_fault(&self, rank: usize) -> Error {
        let fault = &self.desks()[rank].gpu.fault;
        let call = CallName { on_gpu: true, number: fault.call.load(Relaxed) };
        let misuse = |what: &str| Error::usage(format!("rank {rank} {what}")).blaming([rank]).in_call(call);
        let peer = fault.peer.load(Relaxed) as usize;
        let read =
            |index: usize| Signature(fault.signatures[index].each_ref().map(|word| word.load(Relaxed)));
        match fault.kind.load(Relaxed) {
            1 => mismatch(&(0..self.size).map(read).collect::<Vec<_>>(), call),
            5 => unequal_ends((rank, read(0)), (peer, read(1)), call),
            6 => unequal_ends((peer, read(1)), (rank, read(0)), call),
            kind @ (7 | 8) => overflow(rank, kind == 7, read(0).0, call),
            2 => self.explain_absence(peer, call),
            3 => misuse(
                "ran two calls of one communicator at once; order a graph's replay after the communicator's other \
                 calls, with one stream or with events",
            ),
            _ => misuse("replayed a graph after dropping its communicator"),
        }
    }
}

fn mismatch(signatures: &[Signature], call: CallName) -> Error {
    let (ranks, message) = describe_mismatch(signatures, call.number);
    Error::new(ErrorKind::Mismatch, message).blaming(ranks).in_call(call)
}

/// The error of a sender and a receiver that disagree, given their ranks and signatures.
pub(crate) fn unequal_ends(
    sender: (usize, Signature),
    receiver: (usize, Signature),
    call: CallName,
) -> Error {
    let mut ranks = vec![sender.0.min(receiver.0), sender.0.max(receiver.0)];
    ranks.dedup();
    Error::new(ErrorKind::Mismatch, describe_unequal_ends(sender, receiver)).blaming(ranks).in_call(call)
}

/// The error of counts that add up to more rows than a buffer has room for.
pub(crate) fn overflow(rank: usize, sends: bool, [rows, room]: [u64; 2], call: CallName) -> Error {
    let (verb, buffer) = if sends { ("send", "input") } else { ("receive", "output") };
    let message = format!("rank {rank} is to {verb} {rows} rows, but its {buffer} has room for {room}");
    Error::argument(message).blaming([rank]).in_call(call)
}
