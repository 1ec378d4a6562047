//! Random programs through the simulator, and broken schedules that it must catch.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tutti_plan::simulator::{Scene, Sent, simulate, simulate_p2p, simulate_with};
use tutti_plan::{
    Call, Collective, DType, LinkClass, MAX_RANKS, Op, Overrides, P2pProtocol, P2pTuning, Placement, Plan,
    Protocol, Reducer, Schedule, Shots, Tuning,
};

const P2P: P2pTuning =
    P2pTuning { channels: 3, slot: 64, least_share: 200, inline_up_to: 300, inline_room: 128 };

/// A table in miniature, so that a few hundred bytes take many channels and rounds.
fn miniature(ranks: usize) -> Tuning {
    let half = 48 * ranks as u64;
    Tuning {
        inline_up_to: 24,
        inline_shard: 24,
        two_shot_inline_from: 1,
        two_shot_inline_up_to: 0,
        one_shot_up_to: 100,
        spares_root: true,
        p2p: P2P,
        eager: Default::default(),
        frames: 0,
        direct: true,
        loads_from_peers: true,
        pushes: false,
        channels: 3,
        most_inline_channels: 2,
        half,
        least_inline_chunk: 8,
        least_chunk: 16,
        grain: 8,
    }
}

fn sum(count: u64, in_place: bool, reachable: &[bool]) -> Scene {
    Scene {
        call: Call::all_reduce(count, DType::F32, Op::Sum),
        in_place,
        reachable: reachable.to_vec(),
        ends: Vec::new(),
    }
}

fn any_call(collective: Collective, reducer: Reducer, root: usize, count: u64, ranks: usize) -> Call {
    use Collective::*;
    let has_shards = collective.shapes().into_iter().flatten().any(|shape| shape.shard_for_each);
    let call = Call {
        dtype: DType::F16,
        op: matches!(collective, AllReduce | Reduce | ReduceScatter | ReduceScatterV | Scan | ExclusiveScan)
            .then_some(reducer),
        root: if collective.has_root() { root } else { 0 },
        ..Call::untyped(collective, if has_shards { count / ranks as u64 } else { count })
    };
    Call { count: (2 * call.count).div_ceil(call.element_bytes()), ..call }
}

/// Shards of any length up to the call's count.
fn uneven_ends(call: &Call, rolls: Vec<u64>) -> Vec<u64> {
    let rolls = rolls.into_iter().filter(|_| call.collective == Collective::ReduceScatterV);
    let end = |end: &mut u64, roll: u64| {
        *end += (roll % (2 * call.count + 1)).min(call.count) * call.element_bytes();
        Some(*end)
    };
    rolls.scan(0, end).collect()
}

fn any_tuning(ranks: usize) -> impl Strategy<Value = Tuning> {
    let choices = (0..64u64, 0..400u64, any::<[bool; 4]>(), 1..5u64);
    choices.prop_map(move |(inline, one_shot, [direct, pushes, two_shots, spares_root], channels)| Tuning {
        inline_up_to: inline,
        inline_shard: inline,
        two_shot_inline_up_to: if two_shots { inline * ranks as u64 } else { 0 },
        one_shot_up_to: one_shot,
        spares_root,
        direct,
        pushes,
        channels,
        most_inline_channels: channels.min(2 + inline % 3),
        half: if pushes { 96 } else { 48 } * ranks as u64,
        ..miniature(ranks)
    })
}

fn program(
    ranks: impl Strategy<Value = usize>,
    most: u64,
) -> impl Strategy<Value = (usize, Tuning, Vec<Scene>)> {
    ranks.prop_flat_map(move |ranks| {
        let reducer = prop_oneof![
            (any::<bool>(), any::<bool>()).prop_map(|(scales, widens)| Reducer::Builtin { op: Op::Sum, scales, widens }),
            prop::sample::select(&[1, 3, 8, 12, 16, 24][..]).prop_map(|size| Reducer::custom("any", size).0),
        ];
        let call = prop_oneof![
            4 => (0..most, prop::sample::select(DType::ALL))
                .prop_map(|(bytes, dtype)| Call::all_reduce(bytes / dtype.size() as u64, dtype, Op::Sum)),
            3 => (0..9u64).prop_map(move |packets| Call::all_reduce(2 * packets * ranks as u64, DType::F32, Op::Sum)),
            2 => (0..8u64).prop_map(|count| Call::all_reduce(count, DType::I32, Op::Max)),
            20 => (prop::sample::select(Collective::ALL), reducer, 0..ranks, prop_oneof![0..8u64, 0..most / 2])
                .prop_map(move |(collective, reducer, root, count)| any_call(collective, reducer, root, count, ranks)),
            1 => Just(Call::untyped(Collective::Barrier, 0)),
        ];
        let reachable = prop_oneof![
            any::<bool>().prop_map(move |all| vec![all; ranks]),
            prop::collection::vec(any::<bool>(), ranks)
        ];
        let scene = (call, any::<bool>(), reachable, prop::collection::vec(any::<u64>(), ranks));
        let scene = scene.prop_map(|(call, in_place, reachable, rolls)| {
            Scene { call, in_place, reachable, ends: uneven_ends(&call, rolls) }
        });
        (Just(ranks), any_tuning(ranks), prop::collection::vec(scene, 1..4))
    })
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(seeded(1000))]
    #[test]
    fn programs_of_few_ranks_are_right((ranks, tuning, scenes) in program(1..10usize, 900)) {
        prop_assert_eq!(simulate(ranks, &tuning, &scenes).err(), None);
    }
}

proptest! {
    #![proptest_config(seeded(16))]
    #[test]
    fn programs_of_many_ranks_are_right(
        (ranks, tuning, scenes) in program(prop_oneof![10..MAX_RANKS, Just(MAX_RANKS)], 1500)
    ) {
        prop_assert_eq!(simulate(ranks, &tuning, &scenes).err(), None);
    }
}

fn transfers(most: u64) -> impl Strategy<Value = Vec<Sent>> {
    let sent = (prop_oneof![0..4u64, 0..400u64, 0..most], [0..3u64, 0..3u64]);
    prop::collection::vec(sent.prop_map(|(bytes, exposes)| Sent { bytes, exposes }), 1..6)
}

proptest! {
    #![proptest_config(seeded(300))]
    #[test]
    fn transfers_are_right(transfers in transfers(3000), channels in 3..6u32) {
        prop_assert_eq!(simulate_p2p(&P2pTuning { channels, ..P2P }, &transfers).err(), None);
    }

    #[test]
    fn transfers_fit_every_row_of_the_real_table(
        transfers in transfers(20_000),
        placement in prop::sample::select(Placement::ALL),
        ranks in 2..=MAX_RANKS,
        channels in 1..20u64,
        inline_up_to in prop::option::of(0..9000u64),
    ) {
        let channels = if placement == Placement::Host { 1 } else { channels };
        let tuning = Tuning::new(placement, LinkClass::NvLink, ranks, channels, &Overrides { inline_up_to, ..Overrides::default() });
        prop_assert_eq!(simulate_p2p(&tuning.p2p, &transfers).err(), None);
    }
}

#[test]
fn a_transfer_goes_direct_only_if_both_ends_expose_the_same() {
    let sent = [(300, [1, 1]), (301, [1, 1]), (301, [0, 1]), (301, [1, 0]), (301, [1, 2])];
    let sent = sent.map(|(bytes, exposes)| Sent { bytes, exposes });
    assert_eq!(
        simulate_p2p(&P2P, &sent),
        Ok(vec![
            P2pProtocol::Inline,
            P2pProtocol::Direct,
            P2pProtocol::Staged,
            P2pProtocol::Late,
            P2pProtocol::Late
        ])
    );
    assert!(simulate_p2p(&P2pTuning { channels: 2, ..P2P }, &sent).unwrap_err().contains("may not copy"));
}

#[test]
fn a_call_goes_direct_only_if_every_rank_can() {
    let scenes =
        [sum(2, false, &[true; 3]), sum(90, false, &[true; 3]), sum(90, false, &[true, false, true])];
    assert_eq!(
        simulate(3, &miniature(3), &scenes),
        Ok(vec![Protocol::Inline, Protocol::Direct, Protocol::Staged])
    );
}

#[test]
fn every_row_of_the_real_table_fits_its_scratch() {
    let forced = [None, Some(Protocol::Inline), Some(Protocol::Staged)];
    let off_nvlink = [LinkClass::Pcie, LinkClass::HostMemory].map(|link| (Placement::OwnGpu, link));
    let rows = Placement::ALL.iter().map(|placement| (*placement, LinkClass::NvLink)).chain(off_nvlink);
    for ((placement, link), protocol) in rows.flat_map(|row| forced.map(|one| (row, one))) {
        for (ranks, channels) in
            (1..=MAX_RANKS).flat_map(|ranks| [1, 7, 264].map(|channels| (ranks, channels)))
        {
            let tuning = Tuning::new(
                placement,
                link,
                ranks,
                channels,
                &Overrides { protocol, ..Overrides::default() },
            );
            for bytes in (0..40).map(|shift| (1 << shift) + 1).chain([
                0,
                tuning.inline_up_to,
                tuning.two_shot_inline_up_to / (8 * ranks as u64) * (8 * ranks as u64),
            ]) {
                let schedule = Schedule::new(&Call::all_reduce(bytes, DType::U8, Op::Sum), 0, ranks, &tuning);
                let Schedule { plan, chunk, .. } = schedule;
                let turns = u64::from(schedule.rounds) - u64::from(plan.writes_peers);
                assert!(
                    schedule.is_endless() || turns * u64::from(schedule.channels) * chunk >= plan.longest()
                );
                assert!(u64::from(schedule.channels) <= channels);
                match schedule.protocol {
                    Protocol::Inline => {
                        assert!(turns == 1 && chunk <= tuning.inline_room());
                        assert!(u64::from(schedule.channels) <= tuning.inline_channels());
                    }
                    _ => assert!(chunk * u64::from(plan.slots) <= tuning.half),
                }
            }
        }
    }
}

#[test]
fn the_element_with_the_largest_grain_fits_any_row() {
    let call = any_call(Collective::AllReduce, Reducer::custom("any", 255).0, 0, 1 << 20, 1);
    for link in [LinkClass::NvLink, LinkClass::Pcie, LinkClass::HostMemory] {
        for (&placement, ranks) in
            Placement::ALL.iter().flat_map(|at| (1..=MAX_RANKS).map(move |ranks| (at, ranks)))
        {
            let tuning = Tuning::new(placement, link, ranks, 264, &Overrides::default());
            assert!(
                !Schedule::new(&call, 0, ranks, &tuning).is_endless(),
                "{ranks} ranks, {placement}, {link:?}"
            );
        }
    }
}

#[test]
fn a_call_whose_transfers_carry_the_data_is_one_inline_round() {
    let protocols = Protocol::ALL.iter().copied().map(Some).chain([None]);
    for (protocol, &placement) in
        protocols.flat_map(|protocol| Placement::ALL.iter().map(move |at| (protocol, at)))
    {
        let tuning =
            Tuning::new(placement, LinkClass::NvLink, 6, 44, &Overrides { protocol, ..Overrides::default() });
        for collective in
            [Collective::AllGatherV, Collective::AllToAllV, Collective::GatherV, Collective::ScatterV]
        {
            for &dtype in DType::ALL {
                let call = Call { dtype, ..Call::untyped(collective, 0) };
                let Schedule { protocol, rounds, channels, .. } = Schedule::new(&call, 5, 6, &tuning);
                assert_eq!((protocol, rounds, channels), (Protocol::Inline, 1, 1), "{call} at {placement}");
            }
        }
    }
}

#[test]
fn the_simulator_catches_broken_schedules() {
    let flaw = |scene: Scene, damage: &dyn Fn(&mut Schedule, &Call, usize)| {
        let tuning = miniature(3);
        let damaged = |call: &Call, rank| {
            let mut schedule = Schedule::new(call, rank, 3, &tuning);
            damage(&mut schedule, call, rank);
            schedule
        };
        simulate_with(3, &tuning, &[scene], damaged).unwrap_err()
    };
    let staged = || sum(200, false, &[false; 3]);
    let one_shot = |call: &Call, rank| Plan::new(call, rank, 3, Shots::One, 8);

    assert!(flaw(staged(), &|schedule, _, rank| schedule.rounds += rank as u32).contains("stalls"));
    assert!(flaw(staged(), &|schedule, _, _| schedule.rounds -= 1).contains("output holds None"));
    assert!(flaw(staged(), &|schedule, _, _| schedule.chunk *= 2).contains("outside Scratch"));
    assert!(
        flaw(staged(), &|schedule, _, _| schedule.plan.sends_alike = true).contains("not the fixed tree")
    );
    let alone = |schedule: &mut Schedule, call: &Call, rank| {
        schedule.plan.sources = one_shot(call, rank).destinations
    };
    assert!(flaw(staged(), &alone).contains("output holds Some"));
    let in_place = sum(200, true, &[true; 3]);
    assert!(flaw(in_place, &|schedule, call, rank| schedule.direct = one_shot(call, rank)).contains("races"));
}
