//! Schedules across hosts, on symbols.

use proptest::prelude::*;
use tutti_plan::hosts::{Arguments, ChunkSizes, HostTopology, InterNodeSchedule};
use tutti_plan::simulator::{Simulation, traffic};
use tutti_plan::{Call, Collective, Collective::*, DType, Op, Reducer};

const EVEN: [Collective; 11] = [
    Scan,
    ExclusiveScan,
    AllReduce,
    Reduce,
    Broadcast,
    Barrier,
    ReduceScatter,
    AllGather,
    Gather,
    Scatter,
    AllToAll,
];

fn call(collective: Collective, count: u64, dtype: DType, root: usize) -> Call {
    let op = matches!(collective, AllReduce | Reduce | ReduceScatter | ReduceScatterV | Scan | ExclusiveScan)
        .then_some(Reducer::plain(Op::Sum));
    Call { dtype, op, root: if collective.has_root() { root } else { 0 }, ..Call::untyped(collective, count) }
}

fn blocks(hosts: usize, ranks: usize) -> HostTopology {
    HostTopology::new((0..hosts * ranks).map(|rank| rank / ranks), HostTopology::WIDTH)
}

/// The peers that each of a rank's steps sends to and receives from.
fn ways(mut schedule: InterNodeSchedule<'_>) -> Vec<[Vec<usize>; 2]> {
    let mut steps = Vec::new();
    while schedule.advance() {
        steps.push([0, 1].map(|side| {
            let ends = schedule.stages(0).flat_map(|(stage, _)| [&stage.sends, &stage.receives][side]);
            std::collections::BTreeSet::from_iter(ends.map(|end| end.peer)).into_iter().collect::<Vec<_>>()
        }));
    }
    steps.retain(|step| step.iter().any(|peers| !peers.is_empty()));
    steps
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, rng_seed: prop::test_runner::RngSeed::Fixed(9), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_call_on_any_layout_is_right(
        mut hosts in prop::collection::vec(0..9u8, 1..19),
        is_sorted in any::<bool>(),
        width in prop::sample::select(&[2, 4, 32][..]),
        collective in prop::sample::select([&EVEN[..], &[ReduceScatterV, AllGatherV, AllToAllV]].concat()),
        count in prop::sample::select(&[0, 1, 3, 50, 700][..]),
        dtype in prop::sample::select(&[DType::F32, DType::BF16, DType::F8E4M3][..]),
        (variant, root, in_place) in (0..6, any::<prop::sample::Index>(), any::<bool>()),
        (are_exposed, pairwise_ranks) in (any::<bool>(), prop::sample::select(&[0, 64][..])),
        (small, round) in (prop::sample::select(&[0, 200, 1 << 16][..]), prop::sample::select(&[512, 1 << 20][..])),
    ) {
        hosts.push((hosts[0] + 1) % 9);
        if is_sorted {
            hosts.sort_unstable();
        }
        let (topology, chunk_sizes) = (HostTopology::new(&hosts, width), ChunkSizes { small, round, message: 1, largest_round: round, pairwise_ranks, routed_shard: 1 << 12 });
        let mut call = call(collective, count, dtype, root.index(hosts.len()));
        call.op = call.op.map(|_| match variant {
            0 => Reducer::custom("odd", 12).0,
            5 => Reducer::plain(Op::Max),
            _ => Reducer::Builtin { op: Op::Sum, scales: variant & 2 != 0, widens: variant > 2 && dtype == DType::BF16 },
        });
        let len = |from: usize, to: usize| {
            let who = match collective { ReduceScatterV => to, AllGatherV => from, _ => 3 * from + to };
            count * (who as u64 % 4) * call.element_bytes()
        };
        let len = (!EVEN.contains(&collective)).then_some(&len as &dyn Fn(usize, usize) -> u64);
        prop_assert_eq!(Simulation { topology: &topology, call, in_place, are_exposed, traces_every: 1, len }.simulate(&chunk_sizes), Ok(()));

        for rank in (0..hosts.len()).filter(|_| len.is_none()) {
            let schedule = InterNodeSchedule::new(&topology, &call, rank, Arguments::default(), &chunk_sizes);
            let barrier = ways(InterNodeSchedule::signature_barrier(&topology, rank));
            if !schedule.needs_signature_barrier() {
                let own = ways(schedule);
                let includes = |(step, side): (usize, usize)| barrier[step][side].iter().all(|peer| own[step][side].contains(peer));
                prop_assert!((0..barrier.len()).flat_map(|step| [(step, 0), (step, 1)]).all(includes));
            }
        }
    }
}

#[test]
fn the_simulator_finds_ranks_that_disagree() {
    let (topology, len) = (blocks(4, 1), |from: usize, to: usize| 4 * (1 + from + to) as u64);
    let simulation = Simulation {
        topology: &topology,
        call: call(ReduceScatterV, 7, DType::F32, 0),
        in_place: false,
        are_exposed: false,
        traces_every: 1,
        len: Some(&len),
    };
    assert!(simulation.simulate(&ChunkSizes::default()).unwrap_err().contains("is not sent"));
}

#[test]
fn a_large_call_sends_the_fewest_bytes_that_the_tree_allows() {
    const COUNT: u64 = 3 << 22;
    // For each element, every subtree but one goes to the host that ends it, and the result goes to every other host.
    for (hosts, dtype, bytes_for_each) in [
        (&[0, 0, 1, 1][..], DType::F32, 4 + 4),
        (&[0, 0, 1, 1, 2, 2], DType::F32, 2 * 4 + 2 * 4),
        (&[0, 0, 1, 1], DType::BF16, 4 + 2),
        (&[0, 1, 2], DType::BF16, 2 * 2 + 2 * 2),
        (&[0, 1, 0, 1], DType::BF16, 2 * 2 + 2),
        (&[0, 1, 0, 1], DType::F32, 2 * 4 + 4),
    ] {
        let (topology, call) =
            (HostTopology::new(hosts, HostTopology::WIDTH), call(AllReduce, COUNT, dtype, 0));
        let bytes: u64 =
            (0..hosts.len()).map(|rank| traffic(&topology, &call, rank, &ChunkSizes::default()).bytes).sum();
        assert!(bytes.abs_diff(COUNT * bytes_for_each) < 1000, "{hosts:?} send {bytes} bytes of {dtype}");
    }
}

#[test]
fn a_maximum_is_not_widened_on_the_wire() {
    let (topology, count) = (blocks(4, 2), 1 << 22);
    let bytes = |op| -> u64 {
        let call = Call::all_reduce(count, DType::BF16, op);
        (0..8).map(|rank| traffic(&topology, &call, rank, &ChunkSizes::default()).bytes).sum()
    };
    assert_eq!([Op::Sum, Op::Max].map(bytes), [3 * count * (4 + 2), 3 * count * (2 + 2)]);
}

#[test]
fn scratch_is_bounded() {
    let scratch =
        |hosts, ranks| InterNodeSchedule::most_scratch(&blocks(hosts, ranks), 0, &ChunkSizes::default());
    let all = [scratch(2, 1), scratch(2, 8), scratch(16, 8), scratch(1024, 8)].map(|bytes| bytes >> 20);
    assert!(all[0] < 16 && all[1] < 16 && all[2] < 48 && all[3] < 160, "{all:?} MiB");
}

/// Verifies calls on hosts of 8 ranks, and prints the most that they cost any of some ranks.
fn at_scale(hosts: usize, calls: &[(Collective, u64)]) -> Vec<[u64; 3]> {
    let (topology, chunk_sizes) = (blocks(hosts, 8), ChunkSizes::default());
    let cost = |&(collective, count): &(Collective, u64)| {
        let call = call(collective, count, DType::F32, 5 * hosts);
        let has_shards =
            collective.shapes().is_some_and(|sides| sides.iter().any(|side| side.shard_for_each));
        let traces_every = if has_shards { 509 } else { 1 };
        let simulation = Simulation {
            topology: &topology,
            call,
            in_place: false,
            are_exposed: false,
            traces_every,
            len: None,
        };
        assert_eq!(simulation.simulate(&chunk_sizes), Ok(()));
        let ranks = (0..16).chain(call.root..call.root + 8);
        let all: Vec<_> = ranks.map(|rank| traffic(&topology, &call, rank, &chunk_sizes)).collect();
        let most = |of: fn(&tutti_plan::simulator::Traffic) -> u64| all.iter().map(of).max().unwrap();
        let [steps, bytes, connections] =
            [most(|one| one.steps), most(|one| one.bytes), most(|one| one.connections)];
        println!("{call}: {steps} steps, {bytes} bytes to other hosts, {connections} connections");
        [steps, bytes, connections]
    };
    calls.iter().map(cost).collect()
}

const SHORT_SHARDS: [(Collective, u64); 5] =
    [(Gather, 16), (Scatter, 16), (ReduceScatter, 16), (AllGather, 16), (AllToAll, 16)];

#[test]
fn a_thousand_hosts_need_few_steps_and_connections() {
    let costs = at_scale(
        1024,
        &[(AllReduce, 2), (AllReduce, 1 << 20), (Broadcast, 1 << 20), (Reduce, 1 << 20), (Barrier, 0)],
    );
    assert_eq!(costs[..2], [[3, 2 * 31 * 8, 62], [7, 2 * 1023 * (4 << 20) / 8192, 62]]);
    assert!(costs.iter().all(|[_, _, connections]| *connections == 62));
    assert!(
        at_scale(1024, &[(Scan, 256), (ExclusiveScan, 256)])
            .iter()
            .all(|[_, _, connections]| *connections <= 72)
    );
}

#[test]
fn short_shards_need_no_connection_for_each_pair() {
    assert!(at_scale(64, &SHORT_SHARDS).iter().all(|[_, _, connections]| *connections == 14));
}

#[test]
#[ignore = "it takes minutes, and 16 GB"]
fn a_thousand_hosts_have_a_shard_for_each_rank() {
    assert!(at_scale(1024, &SHORT_SHARDS).iter().all(|[_, _, connections]| *connections == 62));
}
