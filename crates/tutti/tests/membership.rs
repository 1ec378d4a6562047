//! Who is in a communicator, and who is not: set-up, strangers, shrink and grow, on the host.

mod common;

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use common::{assert_fails, each, members, within};
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketType};
use tutti::{Communicator, Config, ErrorKind, Op, Protocol, Result, UniqueId, raw};

#[test]
fn set_up_names_the_rank_at_fault() {
    let join = |ranks: [(usize, Config); 3]| {
        let id = UniqueId::new().unwrap();
        each(ranks, move |(rank, config)| config.join(&id, rank, 4))
    };
    for outcome in join([0, 1, 2].map(|rank| (rank, within(2)))) {
        assert_fails(outcome, ErrorKind::Timeout, &[3], "rank 3 did not come");
    }
    for outcome in join([0, 1, 1].map(|rank| (rank, within(5)))) {
        assert_fails(outcome, ErrorKind::Mismatch, &[1], "two callers claim rank 1");
    }
    let id = UniqueId::new().unwrap();
    for outcome in
        each([within(20), within(20).protocol(Protocol::Staged)].into_iter().enumerate(), |(rank, config)| {
            config.join(&id, rank, 2)
        })
    {
        assert_fails(outcome, ErrorKind::Mismatch, &[0, 1], "rank 1 has Config::protocol(staged)");
    }
}

#[test]
fn a_rank_that_comes_after_a_failure_hears_its_cause() {
    let id = UniqueId::new().unwrap();
    assert_fails(Config::new().max_blocks(0).join(&id, 1, 3), ErrorKind::InvalidArgument, &[], "max_blocks");
    for rank in [0, 2] {
        assert_fails(
            within(60).join(&id, rank, 3),
            ErrorKind::InvalidArgument,
            &[1],
            "rank 1: the timeout and max_blocks",
        );
    }
}

/// The root stands still meanwhile, so the other rank has called it, and has had no answer.
#[test]
fn a_rank_that_gives_up_before_it_has_said_hello_is_named() {
    for looks_before in 0..4 {
        let id = UniqueId::new().unwrap();
        let (root_looks, looks) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let wait_until = |count: &AtomicUsize, least| {
            while count.load(SeqCst) < least {
                thread::sleep(Duration::from_millis(1));
            }
        };
        let outcomes = each([0, 1], |rank| {
            if rank == 1 {
                wait_until(&root_looks, 2);
                return within(20).join_unless(&id, 1, 2, || looks.fetch_add(1, SeqCst) >= looks_before);
            }
            within(20).join_unless(&id, 0, 2, || {
                // A rank looks once before it becomes the root.
                if root_looks.fetch_add(1, SeqCst) == 1 {
                    wait_until(&looks, looks_before + 1);
                }
                false
            })
        });
        for outcome in outcomes {
            assert_fails(outcome, ErrorKind::Aborted, &[1], "rank 1 aborted");
        }
    }
}

/// Connects to this test's own rendezvous, once that is open.
fn call_on(id: &UniqueId) -> OwnedFd {
    let name = format!("{id:?}");
    let name =
        format!("{}-{}", &name["UniqueId(".len()..name.len() - 1], rustix::process::geteuid().as_raw());
    let address = SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap();
    loop {
        let socket = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
        if net::connect(&socket, &address).is_ok() {
            return socket;
        }
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn strangers_are_dropped_and_disturb_nothing() {
    let id = UniqueId::new().unwrap();
    let host = thread::spawn(move || within(60).join(&id, 0, 2));
    let _silent: Vec<_> = (0..200).map(|_| call_on(&id)).collect();
    for len in [3, 300, 100_000] {
        net::send(call_on(&id), &vec![1; len], SendFlags::NOSIGNAL).unwrap();
    }
    // The socket's name is no secret, and does not do without the rest.
    let mut forged = id.to_bytes();
    forged[30] ^= 1;
    assert_fails(
        within(60).join(&UniqueId::from_bytes(forged).unwrap(), 1, 2),
        ErrorKind::InvalidUsage,
        &[],
        "another unique id",
    );

    let ranks = [within(60).join(&id, 1, 2), host.join().unwrap()].map(Result::unwrap);
    assert_eq!(each(&ranks, members), [[99; 2]; 2]);
}

#[test]
fn all_ranks_go_on_after_a_mismatch() {
    let outcomes = within(60).spawn(3, |comm| {
        assert_fails(
            comm.all_reduce_in_place(&mut vec![0u8; comm.rank() / 2], Op::Sum),
            ErrorKind::Mismatch,
            &[2],
            "call 1",
        );
        Ok(members(&comm.shrink()?))
    });
    assert_eq!(outcomes.unwrap(), [[0, 1, 2]; 3]);
}

#[test]
fn a_rank_that_timed_out_is_left_out_for_good() {
    let ranks = within(1).local(3).unwrap();
    let shrunk = each(&ranks[1..], |comm| {
        assert_fails(
            comm.barrier(),
            ErrorKind::Timeout,
            &[0],
            "barrier() timed out after 1s, waiting for rank 0",
        );
        comm.shrink().unwrap()
    });
    for _ in 0..2 {
        assert_fails(ranks[0].shrink(), ErrorKind::LeftOut, &[0], "that leaves ranks 1 and 2");
        assert_fails(ranks[0].shrink_without(&[1, 2]), ErrorKind::LeftOut, &[0], "rank 0 is left out");
    }
    assert_eq!(each(&shrunk, members), [[1, 2]; 2]);
}

#[test]
fn a_rank_that_never_shrinks_is_left_out_at_the_timeout() {
    let ranks = within(1).local(3).unwrap();
    assert_eq!(each(&ranks[..2], |comm| members(&comm.shrink().unwrap())), [[0, 1]; 2]);
    assert_fails(ranks[2].barrier(), ErrorKind::Timeout, &[2], "shrink: rank 2 did not come");
    assert_fails(ranks[2].shrink(), ErrorKind::LeftOut, &[2], "is left out");
}

#[test]
fn a_working_communicator_shrinks_any_number_of_times() {
    let outcomes = within(60).spawn(4, |comm| {
        assert_fails(comm.shrink_without(&[4]), ErrorKind::InvalidArgument, &[], "not one of the 4 ranks");
        assert_fails(comm.shrink_without(&[comm.rank()]), ErrorKind::LeftOut, &[comm.rank()], "is left out");
        // A rank that sits one out goes straight on to the next.
        for unwanted in (0..40).map(|turn| turn * 3 % 4).filter(|unwanted| *unwanted != comm.rank()) {
            let others: Vec<_> = (0..4).filter(|rank| *rank != unwanted).collect();
            assert_eq!(members(&comm.shrink_without(&[unwanted])?), others);
        }
        comm.barrier()
    });
    outcomes.unwrap();
}

#[test]
fn an_abort_ends_a_shrink_a_split_and_a_grow() {
    type Call = fn(&Communicator) -> Result<Communicator>;
    let calls: [(usize, Call); 3] = [
        (2, Communicator::shrink),
        (2, Communicator::duplicate),
        (1, |comm| comm.grow(Some(&UniqueId::new()?), 2)),
    ];
    for (size, call) in calls {
        let ranks = Config::new().timeout(Duration::MAX).local(size).unwrap();
        thread::scope(|scope| {
            let waiter = scope.spawn(|| call(&ranks[0]));
            while !waiter.is_finished() {
                thread::sleep(Duration::from_millis(50));
                ranks[0].abort();
            }
            assert_fails(waiter.join().unwrap(), ErrorKind::Aborted, &[0], "aborted");
        });
    }
}

#[test]
fn a_grow_that_fails_leaves_the_communicator_working() {
    let outcomes = within(1).spawn(2, |comm| {
        let (id, bad) = (UniqueId::new()?, ErrorKind::InvalidArgument);
        assert_fails(comm.grow(Some(&id), 1), bad, &[], "cannot grow to 1");
        assert_fails(comm.grow(None, 3), bad, &[], "the ranks passed 0");
        assert_fails(comm.grow(Some(&id), 3), bad, &[], "the ranks passed 2");
        assert_fails(
            comm.grow(Some(&id).filter(|_| comm.rank() == 1), 3),
            ErrorKind::Timeout,
            &[2],
            "rank 2 did not come",
        );
        comm.barrier()
    });
    outcomes.unwrap();
}

#[test]
fn a_rank_that_was_shrunk_away_does_not_go_on_alone() {
    let mut ranks = within(60).local(3).unwrap();
    let (last, shrunk) = (ranks.remove(2), each(ranks, |comm| comm.shrink_without(&[2]).unwrap()));
    assert_fails(last.shrink(), ErrorKind::LeftOut, &[2], "that leaves ranks 0 and 1");
    assert_fails(last.barrier(), ErrorKind::Left, &[0], "rank 0");
    assert_fails(last.shrink_without(&[0, 1]), ErrorKind::LeftOut, &[2], "that leaves ranks 0 and 1");
    assert_eq!(each(&shrunk, members), [[0, 1]; 2]);
}

#[test]
fn a_new_rank_hears_that_its_grow_has_failed() {
    let (id, comm) = (UniqueId::new().unwrap(), within(60).local(1).unwrap().remove(0));
    thread::scope(|scope| {
        let grower = scope.spawn(|| comm.grow(Some(&id), 2));
        drop(call_on(&id));
        comm.abort();
        assert_fails(grower.join().unwrap(), ErrorKind::Aborted, &[0], "rank 0 aborted");
    });
    assert_fails(within(60).join(&id, 1, 2), ErrorKind::Aborted, &[0], "rank 0 aborted");
}

#[test]
fn a_minority_evicts_nobody_and_goes_on_only_if_it_asks() {
    let ranks = within(1).local(5).unwrap();
    for outcome in each([&ranks[0], &ranks[3]], Communicator::shrink) {
        assert_fails(outcome, ErrorKind::NoQuorum, &[1, 2, 4], "`shrink_without(error.ranks())`");
    }
    assert_eq!(each(&ranks, Communicator::barrier), [const { Ok(()) }; 5]);
    assert_eq!(
        each([&ranks[0], &ranks[3]], |comm| members(&comm.shrink_without(&[1, 2, 4]).unwrap())),
        [[0, 3]; 2]
    );
}

#[test]
fn a_rank_with_a_bad_argument_does_not_evict_the_rest() {
    let gather_and_shrink = |comm: Communicator| {
        let error = comm.all_gather(&vec![1u8; 2 + usize::from(comm.rank() == 1)], &mut [0; 6]).unwrap_err();
        (error.kind(), comm.shrink().map(|comm| members(&comm)).map_err(|error| error.kind()))
    };
    let mut ranks = within(1).local(3).unwrap();
    assert_eq!(gather_and_shrink(ranks.remove(1)), (ErrorKind::InvalidArgument, Err(ErrorKind::NoQuorum)));
    assert_eq!(each(ranks, gather_and_shrink), vec![(ErrorKind::Left, Ok(vec![0, 2])); 2]);
}

#[test]
fn a_tie_goes_to_the_lowest_rank_and_ranks_that_have_ended_do_not_count() {
    for (asking, outcome) in [([1, 4], Ok(vec![1, 4])), ([2, 4], Err(vec![1, 3]))] {
        let ranks: Vec<_> =
            within(1).local(7).unwrap().into_iter().filter(|comm| (1..=4).contains(&comm.rank())).collect();
        let shrink = |rank: usize| {
            ranks[rank - 1].shrink().map(|comm| members(&comm)).map_err(|error| error.ranks().to_vec())
        };
        assert_eq!(each(asking, shrink), [outcome.clone(), outcome]);
    }
}

#[test]
fn two_threads_in_collectives_of_one_rank_fail_it() {
    static IS_INSIDE: AtomicBool = AtomicBool::new(false);
    type Second = fn(&Communicator) -> Result<()>;
    let seconds: [Second; 3] = [
        |comm| comm.all_reduce_in_place(&mut [100], Op::Sum),
        |comm| comm.start([100], |on, data| on.all_reduce_in_place(data, Op::Sum)).wait().map(drop),
        |comm| comm.duplicate().map(drop),
    ];
    for second in seconds {
        let ranks = within(60).local(2).unwrap();
        let is_inside = || {
            IS_INSIDE.store(true, SeqCst);
            false
        };
        IS_INSIDE.store(false, SeqCst);
        thread::scope(|scope| {
            let first = scope
                .spawn(|| raw::interruptible(is_inside, || ranks[0].all_reduce_in_place(&mut [1], Op::Sum)));
            while !IS_INSIDE.load(SeqCst) {
                thread::yield_now();
            }
            let peer = || ranks[1].all_reduce_in_place(&mut [100], Op::Sum);
            for outcome in [second(&ranks[0]), peer(), first.join().unwrap()] {
                assert_fails(outcome, ErrorKind::InvalidUsage, &[0], "two threads are in collectives");
            }
        });
    }
}
