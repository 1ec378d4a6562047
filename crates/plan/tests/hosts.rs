//! Schedules across hosts, on symbols.

use proptest::prelude::*;
use tutti_plan::hosts::{ChunkSizes, HostTopology, InterNodeSchedule};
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
            let ends = schedule.stages().flat_map(|(stage, ..)| [&stage.sends, &stage.receives][side]);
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
        mut hosts in prop::collection::vec(0..9u8, 2..20),
        is_sorted in any::<bool>(),
        width in prop::sample::select(&[2, 4, 32][..]),
        collective in prop::sample::select([&EVEN[..], &[ReduceScatterV, AllGatherV, AllToAllV]].concat()),
        count in prop::sample::select(&[0, 1, 3, 50, 700][..]),
        dtype in prop::sample::select(&[DType::F32, DType::BF16, DType::F8E4M3][..]),
        (variant, root, in_place) in (0..5, any::<prop::sample::Index>(), any::<bool>()),
        (small, round) in (prop::sample::select(&[0, 200, 1 << 16][..]), prop::sample::select(&[512, 1 << 20][..])),
    ) {
        if is_sorted {
            hosts.sort_unstable();
        }
        let (topology, chunk_sizes) = (HostTopology::new(&hosts, width), ChunkSizes { small, round, message: 1, largest_round: round });
        let mut call = call(collective, count, dtype, root.index(hosts.len()));
        call.op = call.op.map(|_| match variant {
            0 => Reducer::custom("odd", 12).0,
            _ => Reducer::Builtin { op: Op::Sum, scales: variant & 2 != 0, widens: variant > 2 && dtype == DType::BF16 },
        });
        let len = |from: usize, to: usize| {
            let who = match collective { ReduceScatterV => to, AllGatherV => from, _ => 3 * from + to };
            count * (who as u64 % 4) * call.element_bytes()
        };
        let len = (!EVEN.contains(&collective)).then_some(&len as &dyn Fn(usize, usize) -> u64);
        prop_assert_eq!(Simulation { topology: &topology, call, in_place, len }.simulate(&chunk_sizes), Ok(()));

        for rank in (0..hosts.len()).filter(|_| len.is_none()) {
            let (schedule, signature_barrier) = (InterNodeSchedule::new(&topology, &call, rank, None, &chunk_sizes), ways(InterNodeSchedule::signature_barrier(&topology, rank)));
            prop_assert!(!schedule.needs_signature_barrier() || ways(schedule).starts_with(&signature_barrier));

            let (mut schedule, (scratch_buffers, bytes)) = (InterNodeSchedule::new(&topology, &call, rank, None, &chunk_sizes), InterNodeSchedule::most_scratch(&topology, rank, &chunk_sizes));
            while schedule.advance() {
                prop_assert!(schedule.stages().all(|(_, scratch_buffer, room)| scratch_buffer < scratch_buffers && room <= bytes));
            }
        }
    }
}

#[test]
fn the_simulator_finds_ranks_that_disagree() {
    let (topology, len) = (blocks(2, 2), |from: usize, to: usize| 4 * (1 + from + to) as u64);
    let simulation = Simulation {
        topology: &topology,
        call: call(ReduceScatterV, 7, DType::F32, 0),
        in_place: false,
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
fn scratch_does_not_grow_with_the_message() {
    let topology = HostTopology::new([0, 0, 0, 1, 2, 2, 1], HostTopology::WIDTH);
    for collective in EVEN {
        let scratch = |count| {
            traffic(&topology, &call(collective, count, DType::BF16, 3), 1, &ChunkSizes::default()).scratch
        };
        assert!(scratch(1 << 24) == scratch(1 << 26) && scratch(1 << 26) < 8 << 20, "{collective}");
    }
}

/// Verifies calls on 1,024 hosts of 8 ranks, and prints the most that they cost any rank.
fn at_scale(calls: &[(Collective, u64)]) -> Vec<[u64; 3]> {
    let (topology, chunk_sizes) = (blocks(1024, 8), ChunkSizes::default());
    let cost = |&(collective, count): &(Collective, u64)| {
        let call = call(collective, count, DType::F32, 5000);
        assert_eq!(
            Simulation { topology: &topology, call, in_place: false, len: None }.simulate(&chunk_sizes),
            Ok(())
        );
        let all: Vec<_> =
            (0..topology.ranks()).map(|rank| traffic(&topology, &call, rank, &chunk_sizes)).collect();
        let most = |of: fn(&tutti_plan::simulator::Traffic) -> u64| all.iter().map(of).max().unwrap();
        let [steps, bytes, connections] =
            [most(|one| one.steps), most(|one| one.bytes), most(|one| one.connections)];
        println!("{call}: {steps} steps, {bytes} bytes to other hosts, {connections} connections");
        [steps, bytes, connections]
    };
    calls.iter().map(cost).collect()
}

#[test]
fn a_thousand_hosts_need_few_steps_and_connections() {
    let costs = at_scale(&[(AllReduce, 2), (AllReduce, 1 << 20), (Broadcast, 1 << 20), (Reduce, 1 << 20)]);
    assert_eq!(costs[..2], [[5, 2 * 31 * 8, 62], [11, 2 * 1023 * (4 << 20) / 8192, 62]]);
    assert!(costs.iter().all(|[_, _, connections]| *connections == 62));
}

#[test]
#[ignore = "it takes minutes, and 20 GB"]
fn a_thousand_hosts_have_a_shard_for_each_rank() {
    at_scale(&[(Gather, 128), (Scatter, 128), (ReduceScatter, 128), (AllGather, 128)]);
}
