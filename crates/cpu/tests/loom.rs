//! Model-checks the CPU protocol: the library's own `rounds.rs` and `failure.rs`, on loom's atomics. Loom fails a
//! model on a data race, and when threads sleep for ever.

#[path = "../../control/src/node/failure.rs"]
mod failure;
#[path = "../src/rounds.rs"]
mod rounds;

mod sync {
    pub(super) use loom::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
}

use std::rc::Rc;

use failure::{FailureWords, RankWords};
use loom::cell::Cell;
use loom::sync::{Condvar, Mutex};
use rounds::{Interrupt, P2pFutex, Rounds, SyncBackend};
use sync::Ordering::{Acquire, Relaxed};
use sync::{AtomicU32, AtomicU64};

const CALL: u64 = 1;

#[derive(Default)]
struct RankStatus {
    flags: [AtomicU64; 2],
    futex: AtomicU32,
    p2p_futex: AtomicU32,
    doorbell: AtomicU32,
    inside: AtomicU32,
    gone: AtomicU32,
    /// The kernel's queue for the futex word.
    sleepers: (Mutex<()>, Condvar),
    /// Plain memory, on which loom looks for races.
    halves: [Cell<u64>; 2],
    cause: Cell<u64>,
}

/// One thread's view of a job. Loom runs all threads on one real thread, so `Rc` will do.
#[derive(Clone)]
struct NodeGroup {
    statuses: Rc<[RankStatus]>,
    stop_from: Rc<AtomicU64>,
    reporter: Rc<AtomicU32>,
    /// The thread is killed once it has rung the futex words: it wakes nobody and waits for nothing.
    doomed: bool,
}

impl SyncBackend for NodeGroup {
    fn flag(&self, rank: usize, round: u64) -> &AtomicU64 {
        &self.statuses[rank].flags[round as usize % 2]
    }

    fn futex(&self, rank: usize) -> &AtomicU32 {
        &self.statuses[rank].futex
    }

    fn inside(&self, rank: usize) -> &AtomicU32 {
        &self.statuses[rank].inside
    }

    fn gone(&self, rank: usize) -> &AtomicU32 {
        &self.statuses[rank].gone
    }

    fn stop_from(&self) -> &AtomicU64 {
        &self.stop_from
    }

    fn spin(&self, mut ready: impl FnMut() -> bool) -> bool {
        self.doomed || ready()
    }

    fn sleep(&self, rank: usize, value: u32) {
        self.sleep_on(rank, self.futex(rank), value);
    }

    fn wake(&self, rank: usize) {
        if !self.doomed {
            let (lock, queue) = &self.statuses[rank].sleepers;
            let _held = lock.lock().unwrap();
            queue.notify_all();
        }
    }

    fn post(&self, _: Option<usize>) {}

    fn pause(&self) {
        loom::thread::yield_now();
    }
}

impl FailureWords for NodeGroup {
    fn ranks(&self) -> usize {
        self.statuses.len()
    }

    fn rank_words(&self, rank: usize) -> RankWords<'_> {
        let RankStatus { gone, doorbell, futex, p2p_futex, .. } = &self.statuses[rank];
        RankWords { gone, doorbell, futex, p2p_futex }
    }

    fn stop_from_word(&self) -> &AtomicU64 {
        &self.stop_from
    }

    fn reporter_word(&self) -> &AtomicU32 {
        &self.reporter
    }

    fn wake_rank(&self, rank: usize) {
        self.wake(rank);
    }
}

impl NodeGroup {
    /// It never returns early, since that could hide a lost wake-up.
    fn sleep_on(&self, rank: usize, word: &AtomicU32, value: u32) {
        let (lock, queue) = &self.statuses[rank].sleepers;
        let held = lock.lock().unwrap();
        if word.load(Relaxed) == value {
            drop(queue.wait(held));
        }
    }

    fn rank(&self, me: usize) -> Rounds {
        Rounds::new(me, self.statuses.len())
    }
}

/// Runs `body` on numbered threads, in every order that has at most so many preemptions.
fn model(ranks: usize, threads: usize, preemptions: Option<usize>, body: fn(&NodeGroup, usize)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = preemptions;
    builder.check(move || {
        let statuses = (0..ranks).map(|_| RankStatus::default()).collect();
        let node_group = NodeGroup {
            statuses,
            stop_from: Rc::new(AtomicU64::new(u64::MAX)),
            reporter: Rc::default(),
            doomed: false,
        };
        for thread in 1..threads {
            let node_group = node_group.clone();
            loom::thread::spawn(move || body(&node_group, thread));
        }
        body(&node_group, 0);
    });
}

/// The third round is the first to use a half again.
fn all_to_all<const ROUNDS: u64>(node_group: &NodeGroup, me: usize) {
    let mut rank = node_group.rank(me);
    for round in 1..=ROUNDS {
        let half = |owner: usize| &node_group.statuses[owner].halves[round as usize % 2];
        half(me).set(round);
        assert_eq!(rank.round(node_group, CALL, |_| {}), Ok(()));
        rank.peers().for_each(|peer| assert_eq!(half(peer).get(), round));
    }
}

#[test]
fn two_ranks_see_each_others_data() {
    model(2, 2, Some(3), all_to_all::<3>);
}

#[test]
fn three_ranks_see_each_others_data() {
    model(3, 3, Some(1), all_to_all::<3>);
}

#[test]
fn no_wake_up_is_lost() {
    model(2, 2, None, all_to_all::<1>);
    model(3, 3, Some(2), all_to_all::<1>);
}

#[test]
fn a_stop_ends_a_sleeper() {
    model(2, 2, None, |node_group, me| match me {
        0 => assert_eq!(node_group.rank(0).round(node_group, CALL, |_| {}), Err(Interrupt::Stopped)),
        _ => failure::stop(node_group, CALL),
    });
}

#[test]
fn a_stop_spares_earlier_calls() {
    model(2, 2, Some(4), |node_group, me| {
        if me == 1 {
            failure::stop(node_group, CALL + 1);
        }
        all_to_all::<1>(node_group, me);
        assert_eq!(node_group.rank(me).access(node_group, CALL, || ()), Ok(()));
    });
}

#[test]
fn leaving_after_the_last_signal_fails_nobody() {
    let body = |node_group: &NodeGroup, me| {
        all_to_all::<1>(node_group, me);
        if me == node_group.statuses.len() - 1 {
            failure::leave(node_group, me);
        }
    };
    model(2, 2, None, body);
    model(3, 3, Some(2), body);
}

#[test]
fn leaving_before_the_signal_is_named() {
    // Of three ranks, rank 0 sleeps for rank 1, which never comes.
    for ranks in [2, 3] {
        model(ranks, 2, None, |node_group, me| match (me, node_group.statuses.len() - 1) {
            (0, last) => {
                assert_eq!(node_group.rank(0).round(node_group, CALL, |_| {}), Err(Interrupt::Gone(last)))
            }
            (_, last) => failure::leave(node_group, last),
        });
    }
}

#[test]
fn a_rank_killed_before_its_wake_up_strands_nobody() {
    model(2, 2, None, |node_group, me| {
        assert_eq!(
            node_group.rank(me).round(&NodeGroup { doomed: me == 1, ..node_group.clone() }, CALL, |_| {}),
            Ok(())
        );
        if me == 1 {
            // What a survivor's monitor does.
            assert!(failure::mark_dead(node_group, 1));
            failure::wake_all(node_group);
        }
    });
}

/// A direct call in which rank 1 writes the buffer of rank 0, while a third thread aborts.
#[test]
fn a_buffer_is_its_owners_again_however_the_call_ends() {
    model(2, 3, Some(3), |node_group, me| {
        if me == 2 {
            return failure::stop(node_group, 0);
        }
        let (mut rank, buffer) = (node_group.rank(me), &node_group.statuses[0].halves[0]);
        if me == 1 {
            let _ = rank
                .access(node_group, CALL, || buffer.set(1))
                .and_then(|()| rank.round(node_group, CALL, |_| {}));
        } else {
            match rank.round(node_group, CALL, |_| {}) {
                Ok(()) => assert_eq!(buffer.get(), 1),
                Err(_) => rank.revoke(node_group, |_| true),
            }
            buffer.set(2);
        }
    });
}

/// Two threads of rank 0 each wait for a connection of their own, which rank 1 signals in turn.
#[test]
fn no_sleeper_on_a_connection_is_missed() {
    model(2, 3, Some(3), |node_group, thread| {
        let flag = |connection| node_group.flag(1, connection as u64);
        if thread == 2 {
            for connection in 0..2 {
                flag(connection).store(1, Relaxed);
                P2pFutex::ring([P2pFutex(node_group.futex(0))].into_iter(), |_| node_group.wake(0));
            }
            return;
        }
        let mut futex = P2pFutex(node_group.futex(0)).set();
        while flag(thread).load(Relaxed) == 0 {
            node_group.sleep(0, futex);
            futex = P2pFutex(node_group.futex(0)).set();
        }
    });
}

#[test]
fn a_stop_ends_a_sleeper_on_a_connection() {
    model(1, 2, None, |node_group, thread| {
        if thread == 1 {
            return failure::stop(node_group, 0);
        }
        let word = &node_group.statuses[0].p2p_futex;
        let mut value = P2pFutex(word).set();
        while node_group.stop_from.load(Acquire) != 0 {
            node_group.sleep_on(0, word, value);
            value = P2pFutex(word).set();
        }
    });
}

/// Ranks 1 and 2 fail at once, while rank 0 is in a call.
#[test]
fn whoever_is_stopped_finds_a_whole_cause() {
    model(3, 3, Some(2), |node_group, me| {
        if me == 0 {
            assert_eq!(node_group.rank(0).round(node_group, CALL, |_| {}), Err(Interrupt::Stopped));
        } else {
            failure::report(node_group, me, || node_group.statuses[me].cause.set(me as u64));
            failure::stop(node_group, 0);
        }
        let first = failure::reporter(node_group).unwrap();
        assert_eq!(node_group.statuses[first].cause.get(), first as u64);
    });
}
