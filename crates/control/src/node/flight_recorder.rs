//! Each rank's last few calls. They lie in shared memory, so that any rank can tell those of a dead or late one.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tutti_base::error::CallName;
use tutti_base::log::{self, log};
use tutti_plan::{Call, Signature, name_ranks};

use super::Control;

const KEPT: usize = 8;

/// Calls of one kind, which their rank makes under one lock. A reader may see the newest half written.
#[repr(C, align(128))]
struct Ring {
    made: AtomicU64,
    /// Each call's number, and its signature.
    calls: [[AtomicU64; 3]; KEPT],
}

impl Ring {
    /// Oldest first.
    fn read(&self) -> impl DoubleEndedIterator<Item = (u64, Call)> {
        let made = self.made.load(Relaxed) as usize;
        (made.saturating_sub(KEPT)..made).filter_map(|at| {
            let [number, count, kind] = self.calls[at % KEPT].each_ref().map(|word| word.load(Relaxed));
            Some((number, Signature([count, kind]).call()?))
        })
    }
}

/// The collectives and the transfers on the host, and then those on the GPU.
#[repr(C)]
pub(crate) struct FlightRecorder([Ring; 4]);

impl FlightRecorder {
    #[inline]
    fn ring(&self, name: CallName) -> &Ring {
        &self.0[2 * usize::from(name.on_gpu) + usize::from(name.is_transfer())]
    }

    /// The call of this name, if it is recent.
    pub(super) fn find(&self, name: CallName) -> Option<Call> {
        self.ring(name).read().find(|(number, _)| *number == name.number).map(|(_, call)| call)
    }

    /// Whether the rank has got as far as making a collective. A graph's was made when it was captured.
    pub(super) fn has_reached(&self, name: CallName) -> bool {
        self.ring(name).read().next_back().is_some_and(|(latest, _)| latest >= name.number)
    }

    fn describe(&self, control: &Control) -> String {
        let lines = self.0.iter().enumerate().flat_map(|(kind, ring)| {
            ring.read().map(move |(number, call)| {
                format!("\n    {}: {call}", control.call_name(CallName { on_gpu: kind >= 2, number }))
            })
        });
        Some(lines.collect::<String>()).filter(|lines| !lines.is_empty()).unwrap_or(" none".to_owned())
    }
}

impl Control {
    /// Notes a call that `rank` is about to make.
    #[inline]
    pub fn note(&self, rank: usize, name: CallName, call: &Call) {
        let (ring, Signature([count, kind])) =
            (self.statuses()[rank].flight_recorder.ring(name), call.signature(0));
        let made = ring.made.load(Relaxed);
        let entry = ring.calls[made as usize % KEPT].iter();
        entry.zip([name.number, count, kind]).for_each(|(word, value)| word.store(value, Relaxed));
        ring.made.store(made + 1, Relaxed);
        if log::follows_calls() {
            log!(DEBUG, "rank {}, {name}: {call}", self.name(rank));
        }
    }

    /// Every rank's last calls, told once for the ranks that made the same.
    pub(super) fn last_calls(&self) -> String {
        let mut parties: Vec<(String, Vec<usize>)> = Vec::new();
        for (rank, calls) in
            self.statuses().iter().map(|status| status.flight_recorder.describe(self)).enumerate()
        {
            let rank = self.name(rank);
            match parties.iter_mut().find(|(theirs, _)| *theirs == calls) {
                Some((_, ranks)) => ranks.push(rank),
                None => parties.push((calls, vec![rank])),
            }
        }
        let tell = |(calls, ranks): &(String, Vec<usize>)| {
            format!("\n  last calls of {}:{calls}", name_ranks(ranks))
        };
        parties.iter().map(tell).collect()
    }
}
