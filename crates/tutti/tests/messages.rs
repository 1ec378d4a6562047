//! Tags, probes, requests and scopes on the host: within one host, and between threads that pose as several.

use std::net::TcpListener;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use proptest::prelude::*;
use tutti::{
    Communicator, Config, DType, ErrorKind, Network, Op, Result, Source, Tag, UniqueId, wait_all, wait_any,
};

const LARGE: usize = 100_000;

/// Runs `body` as each rank, on one host or with two ranks on each.
fn job<R: Send>(
    seconds: f64,
    ranks: usize,
    spans_hosts: bool,
    body: impl Fn(Communicator) -> R + Sync,
) -> Vec<R> {
    let config = Config::new().timeout(Duration::from_secs(60)).network(Network::Tcp);
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let id = if spans_hosts { UniqueId::at(&address) } else { UniqueId::new() }.unwrap();
    let join = |rank: usize| {
        let host = u64::from(spans_hosts) * rank.div_ceil(2) as u64;
        let comm = config.clone().host_id(host).join(&id, rank, ranks)?;
        comm.set_timeout(Some(Duration::from_secs_f64(seconds))).map(|()| comm)
    };
    thread::scope(|scope| {
        let (join, body) = (&join, &body);
        let threads = Vec::from_iter((0..ranks).map(|rank| scope.spawn(move || body(join(rank).unwrap()))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn everywhere(seconds: f64, ranks: usize, body: impl Fn(&Communicator) -> Result<()> + Sync) {
    for spans_hosts in [false, true] {
        job(seconds, ranks, spans_hosts, |comm| body(&comm).unwrap());
    }
}

fn data(seed: usize, len: usize) -> Vec<u32> {
    (0..len).map(|at| (seed * 1_000_003 + at) as u32).collect()
}

fn block_on<F: Future>(future: F) -> F::Output {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unpark(thread::current()))));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => thread::park(),
        }
    }
}

#[test]
fn a_probe_tells_what_a_receive_will_take() {
    everywhere(20.0, 2, |comm| {
        if comm.rank() == 1 {
            comm.barrier()?;
            comm.send_tagged(&[[1.5f64; 3]; 2], 0, 4)?;
            comm.send_tagged(&data(1, 3), 0, 5)?;
            return comm.send_tagged(&data(2, LARGE), 0, 6);
        }
        assert_eq!(comm.try_probe(Source::Any, Tag::Any)?, None);
        comm.barrier()?;
        let status = comm.probe(Source::Any, 6)?;
        assert_eq!((status.source, status.tag, status.count, status.dtype), (1, 6, LARGE, DType::U32));
        assert_eq!(comm.receive_vec::<u32>(1, 6)?, (data(2, LARGE), status));
        let mut room = [7u32; 5];
        assert_eq!(comm.receive_up_to(&mut room, 1, 5)?.count, 3);
        assert_eq!(room[..], [data(1, 3), vec![7, 7]].concat());
        assert_eq!(comm.try_probe(1, Tag::Any)?.map(|status| (status.tag, status.count)), Some((4, 6)));
        assert_eq!(comm.receive_tagged(&mut [[0.0f64; 3]; 2], Source::Any, Tag::Any)?.count, 2);
        assert_eq!(comm.probe(2, 0).unwrap_err().kind(), ErrorKind::InvalidArgument);
        Ok(())
    });
}

#[test]
fn a_longer_message_or_a_part_of_an_element_is_a_mismatch() {
    for len in [7, 4] {
        let error = tutti::spawn(2, |comm| match comm.rank() {
            0 => comm.send(&data(0, len), 1),
            _ => comm.receive_up_to(&mut [[0u32; 3]; 2], 0, 0).map(drop),
        });
        let words = format!("rank 0 sends u32 x {len} to rank 1, but rank 1 expects u32 x 6");
        assert!(error.unwrap_err().to_string().contains(&words));
    }
}

#[test]
fn a_posted_receive_is_timed_only_while_it_is_waited_for() {
    everywhere(1.0, 2, |comm| {
        let peer = 1 - comm.rank();
        let mut standing = comm.start([0u8], |on, data| on.receive_tagged(data, Source::Any, 9));
        let cancelled = comm.start([7u8], move |on, data| on.receive(data, peer));
        assert!(cancelled.cancel() && !standing.is_done());
        let (kept, outcome) = cancelled.settle();
        assert_eq!((kept, outcome.unwrap_err().to_string()), ([7], "the receive was cancelled".to_owned()));
        thread::sleep(Duration::from_millis(1600));
        let mut theirs = 0;
        comm.send_receive(&comm.rank(), peer, &mut theirs, peer)?;
        assert_eq!(theirs, peer);
        if comm.rank() == 0 {
            std::mem::forget(standing);
        } else {
            // The other rank leaves meanwhile.
            thread::sleep(Duration::from_millis(300));
        }
        comm.check()
    });
}

#[test]
fn every_call_can_be_awaited() {
    everywhere(20.0, 2, |comm| {
        let (rank, peer) = (comm.rank(), 1 - comm.rank());
        thread::sleep(Duration::from_millis(300) * rank as u32);
        block_on(async {
            let receive = comm.start(vec![0; LARGE], move |on, data| on.receive(data, peer));
            let send = comm.start(data(rank, LARGE), move |on, data| on.send(data, peer));
            assert_eq!(receive.await?, data(peer, LARGE));
            thread::sleep(Duration::from_millis(20) * rank as u32);
            assert_eq!(comm.start(rank + 1, |on, sum| on.all_reduce_in_place(sum, Op::Sum)).await?, 3);
            send.await.map(drop)
        })
    });
}

#[test]
fn an_awaited_receive_times_out() {
    for spans_hosts in [false, true] {
        job(1.0, 2, spans_hosts, |comm| {
            if comm.rank() == 0 {
                let error = block_on(comm.start([0u8], |on, data| on.receive(data, 1))).unwrap_err();
                assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[1][..]), "{error}");
            }
            while comm.check().is_ok() {
                thread::sleep(Duration::from_millis(10));
            }
        });
    }
}

#[test]
fn a_wait_for_any_rank_outlasts_those_that_leave() {
    everywhere(20.0, 3, |comm| match comm.rank() {
        0 => {
            let mut receives =
                Vec::from_iter((1..3).map(|from| comm.start([0u8], move |on, data| on.receive(data, from))));
            assert_eq!(wait_any(&receives), Some(1));
            receives.clear();
            assert_eq!(comm.receive_tagged(&mut 0u8, Source::Any, 0)?.source, 2);
            let error = comm.receive_tagged(&mut 0u8, Source::Any, 0).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Left, "{error}");
            Ok(())
        }
        1 => Ok(()),
        _ => (0..2).try_for_each(|_| (thread::sleep(Duration::from_millis(900)), comm.send(&1u8, 0)).1),
    });
}

#[test]
fn a_scope_ends_its_calls_however_it_ends() {
    everywhere(20.0, 2, |comm| {
        let (peer, mut halo, mut sum) = (1 - comm.rank(), vec![0; LARGE], [1, 2]);
        let own = data(comm.rank(), LARGE);
        let unwound = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            comm.scope(|scope| -> Result<()> {
                std::mem::forget(scope.start(|on| on.receive(&mut halo, peer)));
                std::panic::resume_unwind(Box::new(()))
            })
        }));
        assert!(unwound.is_err());
        comm.barrier()?;
        comm.scope(|scope| {
            std::mem::forget(scope.start(|on| on.send_receive(&own, peer, &mut halo, peer)));
            let requests =
                [scope.start(|on| on.all_reduce_in_place(&mut sum, Op::Sum)), scope.start(|on| on.barrier())];
            assert!(wait_any(&requests).is_some());
            wait_all(&requests)
        })?;
        assert!(halo == data(peer, LARGE) && sum == [2, 4]);
        let unseen = comm.scope(|scope| {
            scope.start(|on| on.send(&own, 2));
            Ok(())
        });
        assert_eq!(unseen.unwrap_err().kind(), ErrorKind::InvalidArgument);
        Ok(())
    });
}

/// It seems a deadlock for longer than it takes to name one.
#[test]
fn a_cycle_that_another_thread_can_break_is_no_error() {
    thread::scope(|scope| {
        for (spans_hosts, waits_itself) in [(false, false), (false, true), (true, false), (true, true)] {
            scope.spawn(move || {
                job(30.0, 2, spans_hosts, |comm| {
                    let peer = 1 - comm.rank();
                    let receive = || comm.receive(&mut 0u8, peer).unwrap();
                    let send = || (thread::sleep(Duration::from_secs(5)), comm.send(&1u8, peer).unwrap()).1;
                    match (comm.rank(), waits_itself) {
                        (1, _) => (receive(), comm.send(&1u8, peer).unwrap()).0,
                        (_, true) => thread::scope(|scope| (scope.spawn(send), receive()).1),
                        (_, false) => thread::scope(|scope| (scope.spawn(receive), send()).1),
                    }
                })
            });
        }
    });
}

const RANKS: usize = 3;

#[derive(Clone, Copy, Debug)]
struct Message {
    from: usize,
    to: usize,
    tag: u32,
    len: usize,
    is_synchronous: bool,
    /// Orders its receive among the others.
    priority: u8,
}

/// Messages that are all under way at once, with a scan among them.
#[derive(Clone, Debug)]
struct Round {
    messages: Vec<Message>,
    /// What each rank's receives leave open: nothing, the source, or the tag.
    wildcards: [u8; RANKS],
    receives_first: [bool; RANKS],
}

fn round() -> impl Strategy<Value = Round> {
    let len = prop_oneof![0..30usize, 0..3000usize, 16_380..16_390usize, 0..LARGE];
    let message = (0..RANKS, 0..RANKS, 0..3u32, len, prop::bool::weighted(0.1), any::<u8>()).prop_map(
        |(from, to, tag, len, is_synchronous, priority)| Message {
            from,
            to,
            tag,
            len,
            is_synchronous,
            priority,
        },
    );
    (prop::collection::vec(message, 0..60), [0..3u8, 0..3u8, 0..3u8], any::<[bool; RANKS]>())
        .prop_map(|(messages, wildcards, receives_first)| Round { messages, wildcards, receives_first })
}

/// Plays a round, and compares it with the serial model: given its source, a receive takes the oldest message that fits.
fn play(comm: &Communicator, number: usize, round: &Round) -> Result<()> {
    let (me, tag_of) = (comm.rank(), |message: &Message| 10 * number as u32 + message.tag);
    let seeded = || round.messages.iter().enumerate().map(|(index, message)| (100 * number + index, message));
    let start_sends = || {
        let send = |(seed, &message): (usize, &Message)| {
            comm.start(data(seed, message.len), |on, data| match message.is_synchronous {
                true => on.send_synchronous_tagged(data, message.to, tag_of(&message)),
                false => on.send_tagged(data, message.to, tag_of(&message)),
            })
        };
        Vec::from_iter(seeded().filter(|(_, message)| message.from == me).map(send))
    };
    let mut sends = if round.receives_first[me] { Vec::new() } else { start_sends() };
    let mut due = Vec::from_iter(seeded().filter(|(_, message)| message.to == me));
    let mut wanted = due.clone();
    wanted.sort_by_key(|(_, message)| message.priority);
    let receive = |(_, message): (usize, &Message)| {
        let source = if round.wildcards[me] == 1 { Source::Any } else { message.from.into() };
        let tag = if round.wildcards[me] == 2 { Tag::Any } else { tag_of(message).into() };
        if message.priority % 4 == 0 {
            assert!(
                comm.start(0u8, |on, data| on.receive_tagged(data, source, 9)).cancel()
                    || comm.check().is_err()
            );
        }
        (tag, comm.start(vec![u32::MAX; LARGE], |on, data| on.receive_up_to(data, source, tag)))
    };
    let receives = Vec::from_iter(wanted.into_iter().map(receive));
    let mut sum = me + number;
    comm.scan_in_place(&mut sum, Op::Sum)?;
    assert_eq!(sum, (0..=me).map(|rank| rank + number).sum());
    if round.receives_first[me] {
        sends = start_sends();
    }
    for (tag, receive) in receives {
        let (found, status) = receive.wait_with_status()?;
        let fits = |(_, message): &(_, &Message)| {
            message.from == status.source && [Tag::Any, tag_of(message).into()].contains(&tag)
        };
        let (seed, message) = due.remove(due.iter().position(fits).unwrap());
        assert_eq!((status.tag, status.count), (tag_of(message), message.len));
        assert!(
            found[..message.len] == data(seed, message.len)
                && found[message.len..].iter().all(|rest| *rest == u32::MAX)
        );
    }
    wait_all(&sends)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: prop::test_runner::RngSeed::Fixed(3), failure_persistence: None, max_shrink_iters: 0, ..ProptestConfig::default() })]
    /// A fault is a rank that leaves before some round, or aborts within it. All the rest then name it, and none has wrong data.
    #[test]
    fn random_programs_equal_a_serial_model(
        rounds in prop::collection::vec(round(), 1..5),
        spans_hosts in any::<bool>(),
        fault in prop::option::of((0..RANKS, any::<prop::sample::Index>(), prop::option::of(0..2000u64))),
    ) {
        let outcomes = job(30.0, RANKS, spans_hosts, |comm| {
            let mut timer = None;
            for (number, round) in rounds.iter().enumerate() {
                if let Some((_, _, delay)) = fault.filter(|(victim, when, _)| (*victim, when.index(rounds.len())) == (comm.rank(), number)) {
                    let (Some(delay), health) = (delay, comm.health()) else { return Ok(()) };
                    timer = Some(thread::spawn(move || (thread::sleep(Duration::from_micros(delay)), health.abort())));
                }
                play(&comm, number, round)?;
            }
            timer.map(thread::JoinHandle::join);
            comm.barrier()
        });
        for (_, outcome) in outcomes.iter().enumerate().filter(|(rank, _)| fault.is_none_or(|(victim, ..)| victim != *rank)) {
            let found = outcome.as_ref().err().map(|error| (error.kind(), error.ranks().to_vec()));
            let kind = |delay: Option<u64>| if delay.is_some() { ErrorKind::Aborted } else { ErrorKind::Left };
            prop_assert_eq!(found, fault.map(|(victim, _, delay)| (kind(delay), vec![victim])), "{:?}", outcome);
        }
    }
}
