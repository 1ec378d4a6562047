//! The start of a node group's shared memory: one abort flag, and a status block for each rank. All of it is atomics, and starts as
//! zeros. Kernels see it too, so `status.cuh` mirrors the parts that they use.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU32, AtomicU64};
use std::time::Duration;

use tutti_base::error::encoded;
use tutti_base::settings::{Settings, TimeoutSource, USUAL_TIMEOUT};
use tutti_plan::mirrored;

use super::fault::Fault;
use super::flight_recorder::FlightRecorder;
use super::inspect::{Entry, Listing};
use super::membership::Vote;

/// Written only at set-up and on failure, so that every rank keeps it in cache.
#[repr(C, align(128))]
pub struct AbortFlag {
    /// Calls from this number on must give up. Earlier ones can still finish.
    pub stop_from: AtomicU64,
    /// One more than a rank whose kernel has filled in its [`Fault`].
    pub(super) gpu_fault: AtomicU32,
    /// One more than the rank whose status block holds the first cause.
    pub(super) reporter: AtomicU32,
    /// 0 until set-up has succeeded or been called off: see `Control::settle`.
    pub(super) settled: AtomicU32,
    /// The latest decision on who is left: see `membership.rs`.
    pub(super) decision: AtomicU32,
    /// Set once other hosts have been told of the failure, or have told of it.
    pub(super) is_told: AtomicU32,
    pub(super) listing: Listing,
}

mirrored!(partial struct AbortFlag { stop_from, gpu_fault });

/// A long wait, posted by the waiter for monitors to time.
#[repr(C)]
pub struct WaitRecord {
    call: AtomicU64,
    /// One more than a rank that is awaited, or 0.
    peer: AtomicU32,
    /// Changes whenever a wait ends, so that many waits do not pass for one.
    pub(crate) ended: AtomicU32,
}

mirrored!(struct WaitRecord { call, peer, ended });

impl WaitRecord {
    pub fn post(&self, call: u64, peer: usize) {
        self.call.store(call, Relaxed);
        self.peer.store(peer as u32 + 1, Release);
    }

    pub fn end(&self) {
        self.peer.store(0, Relaxed);
        self.ended.fetch_add(1, Relaxed);
    }

    /// The call's number, and the awaited rank.
    pub fn read(&self) -> Option<(u64, usize)> {
        let peer = (self.peer.load(Acquire) as usize).checked_sub(1)?;
        Some((self.call.load(Relaxed), peer))
    }
}

/// Where a rank may be waiting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WaitSite {
    Host,
    /// On the host, for a send, a receive or a word of a heap. All its threads share the post, and each that still waits renews it.
    Connection,
    /// In a kernel. All its blocks share the post, and each that still waits renews it.
    Kernel,
    /// In a stream, for its doorbell.
    Stream,
    /// On the host, for the other ranks of a joint launch.
    Colocated,
}

impl WaitSite {
    pub(crate) const ALL: [Self; 5] =
        [Self::Host, Self::Connection, Self::Kernel, Self::Stream, Self::Colocated];

    pub(crate) fn is_for_gpu(self) -> bool {
        !matches!(self, Self::Host | Self::Connection)
    }
}

/// Tells a stopped process from a busy one, whose monitor still runs.
#[repr(C, align(128))]
pub(super) struct Heartbeat {
    /// Counted by the rank's own monitor.
    pub(super) beats: AtomicU32,
    /// One more than a count that a peer's monitor found unchanged for long.
    pub(super) stuck_at: AtomicU32,
}

/// The part of a status block that kernels use.
#[repr(C)]
pub struct GpuStatus {
    /// 0, `LEFT` or `DIED`. It is set after the last that this rank sent.
    pub gone: AtomicU32,
    /// What this rank's stream waits on where processes take turns.
    pub doorbell: AtomicU32,
    /// The last GPU call that would have gone direct, had every rank's buffers allowed.
    pub fell_back: AtomicU64,
    polling: WaitRecord,
    paused: WaitRecord,
    pub(super) fault: Fault,
}

mirrored!(struct GpuStatus { gone, doorbell, fell_back, polling, paused, fault });

/// A value with cache lines of its own.
#[repr(C, align(128))]
pub struct Padded<T>(pub T);

/// One rank's state.
#[repr(C)]
pub struct RankStatus {
    pub gpu: GpuStatus,
    /// One more than the peer whose signal this rank sleeps for. Peers read it in every round.
    pub futex: Padded<AtomicU32>,
    /// Odd while threads of this rank sleep for any of its connections.
    pub p2p_futex: Padded<AtomicU32>,
    /// The threads of this rank that read or write its peers' host buffers.
    pub inside: Padded<AtomicU32>,
    /// A bit for each rank that has written it a frame. A rank's first is followed by a ring of the futex word.
    pub senders: Padded<[AtomicU64; 2]>,
    /// For each site on the host, the thread that waits there for a call of its peer, or 0.
    pub(super) waiters: [AtomicI32; 2],
    /// For the host and the GPU, what `Control::stuck_word` gave for a wait in which the rank is stuck.
    pub(super) stuck: [AtomicU64; 2],
    host_wait: WaitRecord,
    p2p_wait: WaitRecord,
    colocated_wait: WaitRecord,
    timeout_ms: AtomicU64,
    /// Whether the program has set it, and not a variable.
    timeout_is_programs: AtomicBool,
    lacks_timeout: AtomicBool,
    /// The drops that wait for this rank's calls.
    pub drops: AtomicU32,
    /// Counts the rank's aborts, which also end its waits that a failure does not.
    pub(super) aborts: AtomicU32,
    pub(super) heartbeat: Heartbeat,
    pub(super) flight_recorder: FlightRecorder,
    pub(super) vote: Vote,
    pub(super) entry: Entry,
    pub(super) cause: [AtomicU8; encoded::MOST_BYTES],
}

impl RankStatus {
    pub fn set_timeout(&self, settings: &Settings) {
        self.timeout_ms.store(settings.timeout.as_millis() as u64, Relaxed);
        self.timeout_is_programs.store(settings.timeout_source() == TimeoutSource::Program, Relaxed);
        self.lacks_timeout.store(settings.lacks_timeout, Relaxed);
    }

    /// Gives the usual timeout to a rank that has none by default.
    pub fn require_timeout(&self) {
        if self.lacks_timeout.swap(false, Relaxed) {
            self.timeout_ms.store(USUAL_TIMEOUT.as_millis() as u64, Relaxed);
        }
    }

    pub(crate) fn timeout_source(&self) -> TimeoutSource {
        match self.timeout_is_programs.load(Relaxed) {
            _ if self.timeout() < Duration::from_millis(self.timeout_ms.load(Relaxed)) => TimeoutSource::Drop,
            true => TimeoutSource::Program,
            false => TimeoutSource::Variable,
        }
    }

    pub fn timeout(&self) -> Duration {
        let timeout = Duration::from_millis(self.timeout_ms.load(Relaxed));
        if self.drops.load(Relaxed) == 0 { timeout } else { timeout.min(USUAL_TIMEOUT) }
    }

    /// Whether the rank's process lives, but does not run.
    pub fn has_stopped(&self) -> bool {
        self.heartbeat.stuck_at.load(Relaxed) == self.heartbeat.beats.load(Relaxed).wrapping_add(1)
    }

    pub fn wait(&self, site: WaitSite) -> &WaitRecord {
        match site {
            WaitSite::Host => &self.host_wait,
            WaitSite::Connection => &self.p2p_wait,
            WaitSite::Kernel => &self.gpu.polling,
            WaitSite::Stream => &self.gpu.paused,
            WaitSite::Colocated => &self.colocated_wait,
        }
    }
}
