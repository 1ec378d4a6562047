//! Communicators across hosts, with threads that pose as those, on loopback.

mod common;

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use common::{assert_fails, each, members, within};
use tutti::raw::Memory;
use tutti::{
    Communicator, Config, ErrorKind, Group, Heap, Host, Network, Op, Operator, Protocol, Symmetric, UniqueId,
};

/// An id whose port was free a moment ago. No two tests use the same address.
fn id_at(ip: &str) -> UniqueId {
    UniqueId::at(&TcpListener::bind((ip, 0)).unwrap().local_addr().unwrap().to_string()).unwrap()
}

fn fresh_id() -> UniqueId {
    static MADE: std::sync::atomic::AtomicU8 = std::sync::atomic::AtomicU8::new(2);
    id_at(&format!("127.0.0.{}", MADE.fetch_add(1, std::sync::atomic::Ordering::Relaxed)))
}

fn join_as(config: &Config, id: UniqueId, hosts: &[u64]) -> Vec<Communicator> {
    let join =
        |(rank, host): (usize, &u64)| config.clone().host_id(*host).join(&id, rank, hosts.len()).unwrap();
    each(hosts.iter().enumerate(), join)
}

/// TCP, and UCX if that loads.
fn networks() -> Vec<Network> {
    let id = fresh_id();
    let has_ucx =
        each(0..2, |rank| within(30).network(Network::Ucx).host_id(rank as u64).join(&id, rank, 2).is_ok())
            [0];
    [Network::Tcp].into_iter().chain(has_ucx.then_some(Network::Ucx)).collect()
}

fn on(hosts: &[u64]) -> Vec<Communicator> {
    join_as(&within(30).network(Network::Tcp), fresh_id(), hosts)
}

fn sum(comm: &Communicator) -> tutti::Result<u64> {
    let mut data = [1 << (comm.rank() % 60)];
    comm.all_reduce_in_place(&mut data, Op::Sum).map(|()| data[0])
}

/// Rank 1 is the root of the second host, and its looks around are the clock. Rank 2 says hello to it and aborts.
/// Rank 0 has the port, and answers rank 1 at each of the times near that.
#[test]
fn an_abort_is_heard_although_its_hosts_root_gives_way() {
    each(1..6, |answers_at| {
        let (id, looks) = (fresh_id(), AtomicUsize::new(0));
        let stall = |during: Range<usize>| {
            while during.contains(&looks.load(SeqCst)) {
                thread::sleep(Duration::from_millis(1));
            }
        };
        let outcomes = each(0..3, |rank| {
            let gives_up = || {
                match rank {
                    0 => stall(1..answers_at),
                    1 => {
                        thread::sleep(Duration::from_millis(30));
                        looks.fetch_add(1, SeqCst);
                        thread::sleep(Duration::from_millis(60));
                    }
                    _ => stall(0..2),
                }
                rank == 2 && looks.load(SeqCst) >= 4
            };
            let outcome = within(20).host_id(rank.min(1) as u64).join_unless(&id, rank, 3, gives_up);
            looks.fetch_add(9, SeqCst);
            outcome
        });
        for outcome in outcomes {
            assert_fails(outcome, ErrorKind::Aborted, &[2], "rank 2 aborted");
        }
    });
}

#[test]
fn ranks_know_their_hosts_and_one_host_needs_no_network() {
    for comm in on(&[7, 3, 7, 9]) {
        assert_eq!(
            [0, 1, 2, 3, 4].map(|rank| comm.host_of(rank)),
            [Some(0), Some(1), Some(0), Some(2), None]
        );
        assert_eq!(comm.network(), Some(Network::Tcp));
    }
    assert_eq!(
        each(on(&[5, 5, 5]), |comm| (comm.network(), sum(&comm))),
        [(None, Ok(7)), (None, Ok(7)), (None, Ok(7))]
    );
}

#[test]
fn there_may_be_more_ranks_than_one_host_holds() {
    let hosts: Vec<_> = (0..270).map(|rank| rank / 9).collect();
    let comms = join_as(&within(120).network(Network::Tcp), fresh_id(), &hosts);
    for outcome in each(&comms, |comm| {
        let (mut mean, mut word) = ([comm.rank() as f32], [comm.rank() as u32]);
        comm.all_reduce_in_place(&mut mean, Op::Average).unwrap();
        comm.broadcast_in_place(&mut word, 269).unwrap();
        assert_eq!((mean, word), ([134.5], [269]));
        // The roots differ only beyond their first byte.
        comm.broadcast_in_place(&mut word, if comm.rank() == 260 { 257 } else { 1 })
    }) {
        assert_fails(
            outcome,
            ErrorKind::Mismatch,
            &[260],
            "rank 260 called broadcast(u32 x 1, root 257), but",
        );
    }
}

/// Among so many ranks, short shards pass through others. The hosts are unequal and interleaved.
#[test]
fn routed_shards_reach_their_ranks() {
    const RANKS: usize = 72;
    let shard = |from: usize, to: usize| [(from * RANKS + to) as u32, !(from as u32), to as u32];
    each(on(&Vec::from_iter((0..RANKS as u64).map(|rank| rank * rank % 71 % 12))), |comm| {
        let me = comm.rank();
        let given = Vec::from_iter((0..RANKS).flat_map(|to| shard(me, to)));
        let expected = Vec::from_iter((0..RANKS).flat_map(|from| shard(from, me)));
        let [mut exchanged, mut gathered] = [(); 2].map(|()| vec![u32::MAX; 3 * RANKS]);
        let mut scattered = [u32::MAX; 3];
        comm.all_to_all(&given, &mut exchanged).unwrap();
        comm.gather(&shard(me, 70), &mut gathered, 70).unwrap();
        comm.scatter(&given, &mut scattered, 33).unwrap();
        assert!(exchanged == expected && (me != 70 || gathered == expected) && scattered == shard(33, me));
    });
}

#[test]
fn set_up_names_the_rank_at_fault() {
    let join = |ranks: Vec<(usize, Config)>, size| {
        let id = fresh_id();
        each(ranks, move |(rank, config)| config.host_id(rank as u64).join(&id, rank, size))
    };
    for outcome in join([0, 1, 3].map(|rank| (rank, within(2))).into(), 4) {
        assert_fails(outcome, ErrorKind::Timeout, &[2], "rank 2 did not come");
    }
    for outcome in join(vec![(0, within(20)), (1, within(20).network(Network::Tcp))], 2) {
        assert_fails(outcome, ErrorKind::Mismatch, &[0, 1], "rank 1 has Config::network(tcp)");
    }
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    assert_fails(
        within(1).join(&UniqueId::at(&address).unwrap(), 0, 2),
        ErrorKind::Timeout,
        &[1],
        "Address already in use",
    );
    assert_fails(UniqueId::at("node0"), ErrorKind::InvalidArgument, &[], "an address like");
    assert_fails(
        Communicator::join(&UniqueId::named("local").unwrap(), 0, 129),
        ErrorKind::InvalidArgument,
        &[],
        "on one host",
    );
}

/// The ports that this process listens at.
fn listening_ports() -> Vec<u16> {
    let links = std::fs::read_dir("/proc/self/fd")
        .unwrap()
        .filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok());
    let sockets: Vec<_> = links.map(|link| link.to_string_lossy().into_owned()).collect();
    let port = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let is_ours = fields[3] == "0A" && sockets.contains(&format!("socket:[{}]", fields[9]));
        u16::from_str_radix(fields[1].strip_prefix("0100007F:").filter(|_| is_ours)?, 16).ok()
    };
    std::fs::read_to_string("/proc/self/net/tcp").unwrap().lines().skip(1).filter_map(port).collect()
}

/// Nothing, noise, a message of 4 GiB, and a handshake as rank 1 with a wrong secret.
fn pester(address: std::net::SocketAddr) -> Vec<TcpStream> {
    let handshake = [&[44u32, 1, 0, 1].map(u32::to_le_bytes).concat()[..], &[7; 32]].concat();
    let call = |bytes: &&[u8]| {
        let mut stream = TcpStream::connect(address).ok()?;
        stream.write_all(bytes).ok().map(|()| stream)
    };
    [&[][..], b"GET / HTTP/1.1\r\n\r\n", &[0xff; 9], &handshake].iter().filter_map(call).collect()
}

#[test]
fn strangers_disturb_neither_the_meeting_nor_the_job() {
    let (id, config) = (fresh_id(), within(30).network(Network::Tcp));
    let (comms, _strangers) = thread::scope(|scope| {
        let first = scope.spawn(|| config.clone().host_id(0).join(&id, 0, 2).unwrap());
        let mut strangers = Vec::new();
        while strangers.len() < 100 {
            strangers.extend(pester(id.address().unwrap()));
        }
        let mut other = id.to_bytes();
        other[30] ^= 1;
        let outsider = within(1).host_id(2).join(&UniqueId::from_bytes(other).unwrap(), 1, 2);
        assert_fails(outsider, ErrorKind::Timeout, &[0], "has another secret");
        let second = config.clone().host_id(1).join(&id, 1, 2).unwrap();
        ([first.join().unwrap(), second], strangers)
    });
    let strangers: Vec<_> =
        listening_ports().into_iter().flat_map(|port| pester(([127, 0, 0, 1], port).into())).collect();
    assert!(strangers.len() >= 8);
    thread::sleep(Duration::from_millis(100));
    assert_eq!(each(&comms, sum), [Ok(3), Ok(3)]);
}

#[test]
fn parts_on_one_host_share_memory_again() {
    each(on(&[0, 1, 0, 1, 2]), |comm| {
        let host = comm.host_of(comm.rank()).unwrap();
        let local = comm.split(Some(host as u64), 0).unwrap().unwrap();
        assert_eq!(
            (local.network(), members(&local)),
            (None, [vec![0, 2], vec![1, 3], vec![4]][host].clone())
        );
        Heap::new(&local, Memory::Host).unwrap();
        let leaders = comm.split((local.rank() == 0).then_some(0), -(comm.rank() as i64)).unwrap();
        assert!(leaders.is_none_or(|leaders| leaders.network().is_some() && members(&leaders) == [4, 1, 0]));
    });
}

#[test]
fn a_heap_maps_its_own_host_and_reaches_the_others() {
    const LEN: usize = 90_001;
    each(on(&[0, 1, 0, 0]), |comm| {
        let (heap, me) = (Heap::new(&comm, Memory::Host).unwrap(), comm.rank());
        let node = if me == 1 { vec![1] } else { vec![0, 2, 3] };
        assert_eq!(
            (members(heap.node()), heap.node().pe(node.len() - 1)),
            (node.clone(), node.last().copied())
        );
        let (word, data) = (heap.allocate(8, 8).unwrap(), Symmetric::<u32>::in_heap(&heap, 3 * LEN).unwrap());
        for pe in 0..4 {
            assert_eq!(
                (heap.peer(word.as_ptr(), pe).ok(), word.peer(pe).is_some()),
                (word.peer(pe), node.contains(&pe))
            );
        }
        // Longer than what one request packs.
        let (values, mut back) =
            (|pe: usize| Vec::from_iter((0..LEN as u32).map(|at| 4 * at + pe as u32)), vec![7; 2 * LEN]);
        heap.put_strided(&data, &values(me), [3, 1], (me + 1) % 4).unwrap();
        heap.get_strided(&mut back, &data, [2, 3], (me + 1) % 4).unwrap();
        assert!(back == Vec::from_iter(values(me).into_iter().flat_map(|value| [value, 7])));
        comm.barrier().unwrap();
        assert!(
            data.to_vec() == Vec::from_iter(values((me + 3) % 4).into_iter().flat_map(|value| [value, 0, 0]))
        );

        let kept = Some((heap, word, data)).filter(|_| me != 1);
        comm.barrier().unwrap();
        // A PE that has dropped the heap is still reached, even after the next is made.
        let _next = Heap::new(&comm, Memory::Host).unwrap();
        if let Some((heap, _, data)) = &kept {
            heap.get_strided(&mut back, data, [2, 3], 1).unwrap();
            assert!(back.into_iter().step_by(2).eq(values(0)));
        }
        comm.barrier().unwrap();
    });
}

#[test]
fn survivors_agree_whoever_is_lost() {
    for lost in [&[0][..], &[1, 2], &[0, 1, 4], &[2, 3, 4], &[0, 1, 2, 3]] {
        let mut comms = on(&[0, 0, 1, 1, 2]);
        comms.retain(|comm| !lost.contains(&comm.rank()));
        let left: Vec<_> = comms.iter().map(Communicator::rank).collect();
        each(comms, |comm| {
            let error = sum(&comm).unwrap_err();
            assert!(error.kind() == ErrorKind::Left && lost.contains(&error.ranks()[0]), "{error}");
            for _ in 0..2 {
                assert_eq!(members(&comm.shrink().unwrap()), left);
            }
        });
    }
}

#[test]
fn a_rank_that_a_timeout_has_named_stays_out() {
    for late in [0, 2] {
        let comms = on(&[0, 1, 1, 2]);
        each(comms.iter().filter(|comm| comm.rank() != late), |comm| {
            comm.set_timeout(Some(Duration::from_secs(1))).unwrap();
            assert_fails(sum(comm), ErrorKind::Timeout, &[late], "alive but late");
            assert_eq!(members(&comm.shrink().unwrap()), Vec::from_iter((0..4).filter(|rank| *rank != late)));
        });
        let late = comms.into_iter().nth(late).unwrap();
        assert_fails(late.shrink(), ErrorKind::LeftOut, &[late.rank()], "is left out");
    }
}

#[test]
fn ranks_that_blame_each_other_both_stay() {
    for _ in 0..3 {
        each(on(&[0, 1]), |comm| {
            comm.barrier().unwrap();
            comm.set_timeout(Some(Duration::from_millis(300))).unwrap();
            assert_eq!(comm.receive(&mut [0u8], 1 - comm.rank()).unwrap_err().kind(), ErrorKind::Timeout);
            assert_eq!(members(&comm.shrink().unwrap()), [0, 1]);
        });
    }
}

#[test]
fn a_silent_chair_costs_no_punctual_rank_its_place() {
    let comms = join_as(&within(4).network(Network::Tcp), fresh_id(), &[0, 1, 2]);
    comms[1].abort();
    each(&comms[1..], |comm| {
        thread::sleep(Duration::from_secs(3 * (comm.rank() as u64 - 1)));
        assert_eq!(members(&comm.shrink().unwrap()), [1, 2]);
    });
}

#[test]
fn a_lost_rank_is_named_while_another_is_late() {
    let mut comms = on(&[0, 1, 2]);
    comms.pop();
    let (mut group, mut data) = (Group::new(), [[0u8]; 2]);
    for (peer, data) in (1..).zip(&mut data) {
        group.on(&comms[0], &Host).receive(data, peer).unwrap();
    }
    assert_fails(group.launch(), ErrorKind::Left, &[2], "from rank 2 to rank 0");
}

#[test]
fn ranks_may_leave_as_soon_as_they_are_done() {
    let configs = networks().into_iter().map(|network| within(30).network(network));
    for (round, config) in (0..40).zip(configs.collect::<Vec<_>>().iter().cycle()) {
        each(join_as(config, fresh_id(), &[0, 1, 1, 2, 0]), |comm| {
            let (mine, mut all) = (
                vec![comm.rank() as u32; [1, 50_000][round / 2 % 2]],
                vec![9; 5 * [1, 50_000][round / 2 % 2]],
            );
            comm.gather(&mine, &mut all, round % 5).unwrap();
            assert!(
                comm.rank() != round % 5
                    || all
                        .chunks(mine.len())
                        .zip(0..)
                        .all(|(shard, rank)| shard.iter().all(|at| *at == rank))
            );
        });
    }
}

#[test]
fn a_sound_communicator_shrinks_in_two_and_works_on() {
    each(on(&[0, 1, 2, 3]), |comm| {
        let others = if comm.rank() < 2 { [2, 3] } else { [0, 1] };
        assert_eq!(members(&comm.shrink_without(&others).unwrap()), others.map(|rank| rank ^ 2));
        assert_eq!((sum(&comm), members(&comm.shrink().unwrap())), (Ok(15), vec![0, 1, 2, 3]));
    });
}

#[test]
fn an_abort_ends_a_shrink() {
    let comms = on(&[0, 1, 2]);
    thread::scope(|scope| {
        let shrinks = [0, 1].map(|rank| {
            scope.spawn({
                let comm = &comms[rank];
                move || comm.shrink()
            })
        });
        while !shrinks.iter().all(|shrink| shrink.is_finished()) {
            thread::sleep(Duration::from_millis(50));
            comms[..2].iter().for_each(Communicator::abort);
        }
        for (rank, shrink) in shrinks.into_iter().enumerate() {
            assert_fails(shrink.join().unwrap(), ErrorKind::Aborted, &[rank], "shrink: aborted");
        }
    });
    each(&comms, |comm| assert_eq!(members(&comm.shrink().unwrap()), [0, 1, 2]));
}

#[test]
fn one_host_grows_to_two() {
    let (id, config) = (fresh_id(), within(30).network(Network::Tcp));
    let old = config.clone().host_id(0).local(2).unwrap();
    let grown = each(0..3, |rank| match old.get(rank) {
        Some(comm) => comm.grow(Some(&id), 3).unwrap(),
        None => config.clone().host_id(1).join(&id, 2, 3).unwrap(),
    });
    each(&grown, |comm| {
        assert_eq!((comm.host_of(2), members(comm)), (Some(1), vec![0, 1, 99]));
        let id = (comm.rank() == 0).then(|| UniqueId::named("local").unwrap());
        assert_fails(comm.grow(id.as_ref(), 4), ErrorKind::InvalidArgument, &[], "UniqueId::at");
    });
}

#[test]
fn a_group_drives_transfers_of_several_communicators() {
    let (far, near) = (on(&[0, 1]), Communicator::local(2).unwrap());
    let (sent, mut received) = (
        [1, 2, 3].map(|seed| Vec::from_iter((0..300_000u32).map(|at| at * seed))),
        [(); 3].map(|()| vec![0; 300_000]),
    );
    let mut group = Group::new();
    for ((from, to), (sent, received)) in [(&far[0], &far[1]), (&near[1], &near[0]), (&far[1], &far[1])]
        .into_iter()
        .zip(sent.iter().zip(&mut received))
    {
        group.on(to, &Host).receive(received, from.rank()).unwrap();
        group.on(from, &Host).send(sent, to.rank()).unwrap();
    }
    group.launch().unwrap();
    assert!(sent == received);
}

#[test]
fn a_split_or_a_shrink_refuses_settings_that_differ() {
    for shrinks in [false, true] {
        let errors = each(on(&[0, 1, 1]), |comm| {
            let config =
                if comm.rank() == 2 { Config::new().protocol(Protocol::Staged) } else { Config::new() };
            if shrinks {
                config.shrink_without(&comm, &[]).err()
            } else {
                config.split(&comm, Some(0), 0).err()
            }
        });
        for error in errors.into_iter().map(Option::unwrap) {
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[0, 2][..]));
            assert!(error.to_string().contains("rank 2 differs from rank 0 in Config::protocol"), "{error}");
        }
    }
}

#[test]
fn a_send_shows_until_it_is_received() {
    let comms = on(&[0, 1]);
    for (from, to) in [(0, 1), (1, 0)] {
        assert!(!comms[to].has_send_from(from));
        let pending = comms[from].start(vec![5u8; 9], |on, data| on.send(data, to));
        while !comms[to].has_send_from(from) {
            thread::yield_now();
        }
        let mut data = [0u8; 9];
        comms[to].receive(&mut data, from).unwrap();
        assert_eq!((pending.wait().unwrap(), comms[to].has_send_from(from)), (data.to_vec(), false));
    }
}

#[test]
fn an_operators_panic_reaches_every_host() {
    for outcome in each(on(&[0, 1, 1]), |comm| {
        let rank = comm.rank();
        let operator = Operator::new(
            "touchy",
            move |a: u32, b: u32| if rank == 1 { panic!("as planned") } else { a + b },
        );
        comm.all_reduce_in_place(&mut [1u32], &operator).and_then(|()| comm.barrier())
    }) {
        assert_fails(outcome, ErrorKind::Aborted, &[1], "operator `touchy` panicked");
    }
}

#[test]
fn a_minority_evicts_nobody_and_goes_on_only_if_it_asks() {
    let comms = join_as(&within(3).network(Network::Tcp), fresh_id(), &[0, 1, 1, 2, 2]);
    for outcome in each([&comms[1], &comms[4]], Communicator::shrink) {
        assert_fails(outcome, ErrorKind::NoQuorum, &[0, 2, 3], "ranks 1 and 4 came");
    }
    assert_eq!(each(&comms, sum), [const { Ok(31) }; 5]);
    each(&comms, |comm| {
        // The earlier refusal must not shorten its time.
        thread::sleep(Duration::from_secs((comm.rank() == 4).into()));
        assert_eq!(members(&comm.shrink().unwrap()), [0, 1, 2, 3, 4]);
    });
    assert_eq!(
        each([&comms[1], &comms[4]], |comm| members(&comm.shrink_without(&[0, 2, 3]).unwrap())),
        [[1, 4]; 2]
    );
}

#[test]
fn ranks_that_have_gone_on_do_not_pass_for_ended() {
    for has_failed in [false, true] {
        let mut comms = on(&[0, 1, 2]);
        let last = comms.remove(2);
        let shrunk = each(comms, |comm| {
            has_failed.then(|| comm.abort());
            // Only a descendant is left of each.
            comm.shrink_without(&[2]).unwrap().duplicate().unwrap()
        });
        assert_fails(last.shrink(), ErrorKind::LeftOut, &[2], "that leaves ranks 0 and 1");
        assert_eq!(each(&shrunk, sum), [Ok(3), Ok(3)]);
    }
}

#[test]
fn a_directory_may_be_longer_than_a_local_message() {
    let hosts: Vec<_> = (0..80).map(|rank| rank % 2).collect();
    assert!(on(&hosts).iter().all(|comm| comm.host_of(79) == Some(1)));
}
