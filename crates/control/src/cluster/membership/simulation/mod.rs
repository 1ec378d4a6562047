//! Shrinks under seeded faults and timings. `SHRINK_SEEDS` sets how many of each kind.

mod world;

use std::collections::BTreeSet;

use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};
use tutti_plan::hosts::HostTopology;

use world::{HOST_TIMEOUT, NEVER, Scene, TIMEOUT, Time, World};

/// A shrink that waits for no timeout has ended by then.
const SOON: Time = 10 * HOST_TIMEOUT;

impl Scene {
    /// Ranks on at least two hosts, which call at about the time when a lost host is noticed.
    fn without_faults(random: &mut TestRng) -> Self {
        let size = random.random_range(2..10);
        let mut hosts = Vec::from_iter((0..size).map(|_| random.random_range(0..5)));
        hosts[random.random_range(1..size)] = 5;
        let spread = [3, 10, 300, 1500][random.random_range(0..4)];
        let first_call = HOST_TIMEOUT + 300 * random.random_range(0..2);
        Self {
            topology: HostTopology::new(hosts, HostTopology::WIDTH),
            broken: BTreeSet::new(),
            healing: NEVER,
            calls: (0..size).map(|_| first_call + random.random_range(0..spread)).collect(),
            deaths: vec![NEVER; size],
            suspects: BTreeSet::new(),
            retries: random.random_bool(0.3).into(),
            exits: random.random(),
        }
    }

    fn ranks(&self) -> std::ops::Range<usize> {
        0..self.topology.ranks()
    }

    fn ranks_outside(&self, host: usize) -> usize {
        self.ranks().filter(|rank| self.topology.host_of(*rank) != host).count()
    }

    fn cut(&mut self, is_cut: impl Fn(usize, usize) -> bool) {
        let hosts = self.topology.hosts();
        let pairs = (0..hosts).flat_map(|one| (0..one).map(move |other| (one, other)));
        self.broken
            .extend(pairs.filter(|(one, other)| is_cut(*one, *other)).flat_map(|(a, b)| [[a, b], [b, a]]));
    }

    /// Splits the hosts in two, and returns the ranks of the side that is a quorum.
    fn partition(&mut self, random: &mut TestRng) -> Vec<usize> {
        let island = random.random_range(1..(1u32 << self.topology.hosts()) - 1);
        self.cut(|one, other| island >> one & 1 != island >> other & 1);
        let side = |rank: usize| island >> self.topology.host_of(rank) & 1;
        let (first, second): (Vec<_>, Vec<_>) = self.ranks().partition(|rank| side(*rank) == side(0));
        if first.len() >= second.len() { first } else { second }
    }

    /// The members of the one decision, if there is any. Every rank that lives has returned by `end`, and each member has taken it.
    fn members(&self, random: &mut TestRng, end: Time) -> Vec<usize> {
        let outcomes = World::run(self, random, end);
        let lives = |rank: &usize| self.deaths[*rank] == NEVER;
        let waiting = Vec::from_iter(self.ranks().filter(lives).filter(|rank| outcomes[*rank].is_none()));
        assert_eq!(waiting, [0; 0], "ranks still wait");
        let taken = |rank: usize| outcomes[rank].as_ref().and_then(|(outcome, _)| outcome.as_ref().ok());
        let takers = Vec::from_iter(self.ranks().filter(lives).filter(|rank| taken(*rank).is_some()));
        let decisions =
            BTreeSet::from_iter(takers.iter().flat_map(|rank| taken(*rank)).map(|one| one.addresses.salt));
        assert!(decisions.len() <= 1, "there are two decisions");
        let members =
            takers.first().and_then(|rank| taken(*rank)).map_or(Vec::new(), |one| one.members.clone());
        assert_eq!(Vec::from_iter(members.into_iter().filter(lives)), takers, "a member has not gone on");
        takers
    }
}

fn for_each_seed(check: impl Fn(Scene, &mut TestRng)) {
    let seeds: u64 = std::env::var("SHRINK_SEEDS").map_or(1000, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let random = &mut TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4));
        let check = std::panic::AssertUnwindSafe(|| check(Scene::without_faults(random), random));
        assert!(std::panic::catch_unwind(check).is_ok(), "at seed {seed}");
    }
}

#[test]
fn exactly_the_quorum_of_a_partition_goes_on() {
    for_each_seed(|mut scene, random| {
        let quorum = scene.partition(random);
        assert_eq!(scene.members(random, SOON), quorum);
    });
}

#[test]
fn a_quorum_goes_on_whenever_a_partition_heals() {
    for_each_seed(|mut scene, random| {
        scene.partition(random);
        let span = [600, 3 * HOST_TIMEOUT][random.random_range(0..2)];
        scene.healing = HOST_TIMEOUT - 300 + random.random_range(0..span);
        let members = scene.members(random, SOON);
        assert!(2 * members.len() >= scene.ranks().len(), "only {members:?} go on");
    });
}

/// If they are the first two, each has a coordinator that the rest can follow.
#[test]
fn one_of_two_hosts_that_lose_each_other_goes_on_with_the_rest() {
    for_each_seed(|mut scene, random| {
        let one = if random.random() { 1 } else { random.random_range(1..scene.topology.hosts()) };
        let pair = (one, random.random_range(0..one));
        scene.cut(|one, other| (one, other) == pair);
        let (members, size) = (scene.members(random, SOON), scene.ranks().len());
        let has_majority = 2 * scene.ranks_outside(pair.0).max(scene.ranks_outside(pair.1)) > size;
        assert!(2 * members.len() >= size || !has_majority, "only {members:?} go on");
    });
}

#[test]
fn a_host_that_reaches_only_one_other_does_not_stop_the_rest() {
    for_each_seed(|mut scene, random| {
        let (lonely, link) = (random.random_range(0..2), random.random_range(0..scene.topology.hosts()));
        scene.cut(|one, other| [one, other].contains(&lonely) && ![one, other].contains(&link));
        let (members, size) = (scene.members(random, SOON), scene.ranks().len());
        assert!(
            2 * members.len() >= size || 2 * scene.ranks_outside(lonely) <= size,
            "only {members:?} go on"
        );
    });
}

#[test]
fn no_set_of_broken_links_stalls_a_shrink() {
    for_each_seed(|mut scene, random| {
        let links: u64 = random.random::<u64>() & random.random::<u64>();
        scene.cut(|one, other| links >> (8 * one + other) & 1 == 1);
        if random.random() {
            scene.healing = HOST_TIMEOUT + random.random_range(0..3 * HOST_TIMEOUT);
        }
        scene.members(random, SOON);
    });
}

#[test]
fn all_that_live_go_on_whoever_dies_meanwhile() {
    for_each_seed(|mut scene, random| {
        let last_call = scene.calls.iter().copied().max().unwrap();
        for rank in scene.ranks().skip(random.random_range(0..2)).take(random.random_range(1..4)) {
            scene.deaths[rank] = last_call - 5 + random.random_range(0..40);
        }
        let living = Vec::from_iter(scene.ranks().filter(|rank| scene.deaths[*rank] == NEVER));
        assert_eq!(scene.members(random, SOON), living);
    });
}

#[test]
fn a_late_rank_costs_no_other_its_place() {
    for_each_seed(|mut scene, random| {
        let late = random.random_range(0..2);
        let is_named = random.random_bool(0.9);
        scene.suspects.extend(is_named.then_some(late));
        let waited = if is_named { 0 } else { TIMEOUT };
        scene.calls[late] = HOST_TIMEOUT + waited + random.random_range(0..5000);
        let members = scene.members(random, SOON + waited);
        let stays = |rank| rank == late || members.contains(&rank);
        assert!(scene.ranks().all(stays) || (scene.ranks().len(), late) == (2, 0), "only {members:?} go on");
    });
}
