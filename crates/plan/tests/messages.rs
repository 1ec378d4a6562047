//! The protocol of sends and receives, in the simulator.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tutti_plan::p2p::Selector;
use tutti_plan::simulator::{Action, SIMULATED_LIMIT, simulate_messages, simulate_rings};
use tutti_plan::{LinkClass, Overrides, Placement, Tuning};

fn action(ranks: usize) -> impl Strategy<Value = Action> {
    let bytes = prop_oneof![0..12u64, 0..=SIMULATED_LIMIT, SIMULATED_LIMIT..3 * SIMULATED_LIMIT];
    let send = (0..ranks, 0..ranks, 0..3u32, bytes, prop::bool::weighted(0.1));
    let receive = (0..ranks, prop::option::weighted(0.7, 0..ranks), prop::option::of(0..3u32));
    prop_oneof![
        5 => send.prop_map(|(rank, to, tag, bytes, synchronous)| Action::Send { rank, to, tag, bytes, synchronous }),
        5 => receive.prop_map(|(rank, source, tag)| Action::Receive { rank, selector: Selector { source, tag } }),
        1 => (0..ranks).prop_map(|rank| Action::Cancel { rank }),
        6 => (0..ranks, any::<bool>()).prop_map(|(rank, reads_all)| Action::Progress { rank, reads_all }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
    #[test]
    fn random_programs_equal_the_serial_model(
        (ranks, program) in (1..4usize).prop_flat_map(|ranks| (Just(ranks), prop::collection::vec(action(ranks), 1..150))),
        luck in any::<u64>(),
    ) {
        prop_assert_eq!(simulate_messages(ranks, &program, luck).err(), None);
    }

    #[test]
    fn a_kernels_rings_hold_the_limit_in_messages_of_any_size(
        placement in prop::sample::select(&Placement::ALL[1..]),
        ranks in 2..=20usize,
        channels in 1..140u64,
        scratch_level in 0..=Overrides::MOST_SCRATCH_LEVEL,
        bytes in prop_oneof![0..40u64, 0..4000u64, 0..=65536u64],
    ) {
        let overrides = Overrides { scratch_level, ..Overrides::default() };
        let rings = Tuning::new(placement, LinkClass::NvLink, ranks, channels, &overrides).eager;
        let sizes = vec![bytes; (u64::from(rings.limit) / bytes.max(32)) as usize];
        prop_assert_eq!(simulate_rings(&rings, &sizes).err(), None);
    }
}

#[test]
fn a_message_overtakes_any_number_with_another_tag() {
    let send = |tag| Action::Send { rank: 0, to: 1, tag, bytes: SIMULATED_LIMIT, synchronous: false };
    let receive = Action::Receive { rank: 1, selector: Selector { source: None, tag: Some(1) } };
    let program = [vec![send(0); 50], vec![send(1), receive]].concat();
    assert_eq!(simulate_messages(2, &program, 0), Ok(1));
}
