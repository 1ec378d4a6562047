//! Who is to blame for a long wait, on one host or several.
//!
//! A rank that waits in turn passes the blame on. So a rank's [`Blame`] follows from its peers' own, and all that differs between
//! shared memory and the network is how it learns those.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tutti_base::{Error, ErrorKind};
use tutti_plan::{Call, name_ranks};

use crate::node::RankStatus;

/// What a rank can learn of a peer that it waits for.
pub(crate) trait PeerStatus {
    fn state(&mut self, peer: usize) -> PeerState;
}

pub(crate) enum PeerState {
    /// It waits for nobody, as far as is known.
    Running,
    /// Its process lives, but does not run.
    Stopped,
    Waiting(Blame),
}

/// Where a wait ends up.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Blame {
    /// The ranks that wait for nobody, each with those that have passed on the news of it.
    pub(crate) late: BTreeMap<usize, BTreeSet<usize>>,
    /// Those of them that do not run.
    stopped: BTreeSet<usize>,
    /// One chain of ranks that leads to them, and the [`title`] of the call that each waits in.
    path: Vec<(usize, String)>,
    /// If nobody is late, the rank that the chain comes back to.
    returns_to: Option<usize>,
}

impl Blame {
    /// That of a wait for these peers.
    pub(crate) fn of(peers: impl IntoIterator<Item = usize>, status: &mut impl PeerStatus) -> Self {
        let mut all = Self::default();
        let mut chains = Vec::new();
        let mut waiting = BTreeSet::new();
        for peer in peers {
            match status.state(peer) {
                PeerState::Running => _ = all.late.insert(peer, BTreeSet::new()),
                PeerState::Stopped => {
                    all.late.insert(peer, BTreeSet::new());
                    all.stopped.insert(peer);
                }
                PeerState::Waiting(theirs) => {
                    waiting.insert(peer);
                    chains.push(theirs);
                }
            }
        }
        // A peer's own word is newer than what others have heard of it.
        for chain in &mut chains {
            chain.forget(|rank, _| waiting.contains(&rank));
        }
        if all.late.is_empty()
            && let Some(chain) = chains.iter().find(|chain| !chain.late.is_empty()).or(chains.first())
        {
            all.path.clone_from(&chain.path);
            all.returns_to = chain.returns_to;
        }
        for chain in chains {
            for (rank, via) in chain.late {
                all.late.entry(rank).or_insert(via);
            }
            all.stopped.extend(chain.stopped);
        }
        all
    }

    fn forget(&mut self, is_stale: impl Fn(usize, &BTreeSet<usize>) -> bool) {
        self.late.retain(|rank, via| !is_stale(*rank, via));
        self.stopped.retain(|rank| self.late.contains_key(rank));
    }

    /// That of a rank which is already on the chain, and so adds nothing.
    pub(crate) fn back_to(rank: usize) -> Self {
        Self { returns_to: Some(rank), ..Self::default() }
    }

    /// As the rank that waits in this call passes it on.
    pub(crate) fn through(mut self, rank: usize, title: String) -> Self {
        self.path.insert(0, (rank, title));
        for via in self.late.values_mut() {
            via.insert(rank);
        }
        self
    }

    /// A peer's, as `rank` hears it. What lies beyond that rank is only its own word come back, and may be out of date.
    pub(crate) fn heard_by(&self, rank: usize) -> Self {
        let mut heard = self.clone();
        heard.forget(|late, via| late == rank || via.contains(&rank));
        if self.late.contains_key(&rank) {
            heard.returns_to = Some(rank);
        }
        if let Some(at) = self.path.iter().position(|(other, _)| *other == rank) {
            // Any ranks that are still late are on the peer's other chains.
            heard.path.truncate(if heard.late.is_empty() { at } else { 1 });
            heard.returns_to = Some(rank);
        }
        heard
    }

    /// The ranks of its one chain.
    pub(crate) fn chain(&self) -> impl Iterator<Item = usize> {
        self.path.iter().map(|(rank, _)| *rank)
    }

    /// Whether it leads only to ranks that wait in the call with this title.
    pub(crate) fn stays_within(&self, title: &str) -> bool {
        self.late.is_empty() && self.path.iter().all(|(_, theirs)| theirs == title)
    }

    /// The ranks at fault, and the words that complete "waited for ...", for a wait for `peers` in the call with this title.
    pub(crate) fn explain(&self, title: &str, peers: &[usize]) -> (Vec<usize>, String) {
        // Ranks in the same call only pass its data on.
        let others = self.path.iter().filter(|(_, theirs)| theirs != title);
        let story: String =
            others.map(|(rank, call)| format!("rank {rank}, which waits in {call} for ")).collect();
        if self.late.is_empty() {
            let last = self.returns_to.map_or(peers.to_vec(), |rank| vec![rank]);
            return (peers.to_vec(), format!("{story}{}, so they wait for each other", name_ranks(&last)));
        }
        let late = Vec::from_iter(self.late.keys().copied());
        let state = match self.stopped.len() {
            0 => "late".to_owned(),
            stopped if stopped == late.len() => "stopped".to_owned(),
            _ => format!("late, with {} stopped", name_ranks(&Vec::from_iter(self.stopped.iter().copied()))),
        };
        let story = format!("{story}{}, alive but {state}", name_ranks(&late));
        (late, story)
    }
}

/// A call in the middle of a sentence.
pub(crate) fn title(name: impl Display, call: Option<Call>) -> String {
    match call {
        Some(call) if !call.collective.is_transfer() => format!("{name}, {call},"),
        _ => name.to_string(),
    }
}

pub(crate) fn warning(title: &str, waited: Duration, story: &str) -> String {
    format!("{title} has waited {waited:?} so far for {story}")
}

pub(crate) fn timed_out(call: Option<Call>, status: &RankStatus, story: &str) -> Error {
    let call = call.map_or(String::new(), |call| format!("{call} "));
    let message = format!(
        "{call}timed out after {:?}, waiting for {story}; {}",
        status.timeout(),
        status.timeout_source()
    );
    Error::new(ErrorKind::Timeout, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Rank `r` waits in "call r" for the ranks at index `r`, and rank 5 is stopped. Answers spread as they do over a network.
    fn explained(waits: &[&[usize]]) -> (Vec<usize>, String) {
        struct Heard<'a>(usize, &'a [Option<Blame>]);
        impl PeerStatus for Heard<'_> {
            fn state(&mut self, peer: usize) -> PeerState {
                match self.1.get(peer) {
                    Some(Some(theirs)) => PeerState::Waiting(theirs.heard_by(self.0)),
                    _ if peer == 5 => PeerState::Stopped,
                    _ => PeerState::Running,
                }
            }
        }
        let blame =
            |rank: usize, answers: &[_]| Blame::of(waits[rank].iter().copied(), &mut Heard(rank, answers));
        let mut answers = vec![None; waits.len()];
        for rank in (0..waits.len()).cycle().take(10 * waits.len()) {
            answers[rank] = Some(blame(rank, &answers).through(rank, format!("call {rank}")));
        }
        blame(0, &answers).explain("call 0", waits[0])
    }

    #[test]
    fn blame_goes_to_the_ends_of_all_chains() {
        assert_eq!(
            explained(&[&[1], &[4]]),
            (vec![4], "rank 1, which waits in call 1 for rank 4, alive but late".into())
        );
        assert_eq!(
            explained(&[&[1, 4], &[5]]),
            (vec![4, 5], "ranks 4 and 5, alive but late, with rank 5 stopped".into())
        );
    }

    /// At first each rank takes the others for late, which must not go round for ever.
    #[test]
    fn a_rank_that_has_begun_to_wait_is_no_longer_blamed() {
        assert_eq!(explained(&[&[1, 4], &[0, 4]]).0, [4]);
        assert_eq!(explained(&[&[1, 4], &[0, 2], &[4]]).0, [4]);
        assert_eq!(explained(&[&[1, 2, 4], &[0, 2, 4], &[0, 1, 4]]).0, [4]);
    }

    #[test]
    fn a_peer_that_takes_this_rank_for_late_closes_a_cycle() {
        let theirs =
            Blame { late: [(0, BTreeSet::new())].into(), ..Blame::default() }.through(1, "call 1".into());
        let story = "rank 1, which waits in call 1 for rank 0, so they wait for each other";
        assert_eq!(theirs.heard_by(0).explain("call 0", &[1]), (vec![1], story.into()));
    }

    #[test]
    fn a_cycle_names_the_rank_that_closes_it() {
        let story = "rank 1, which waits in call 1 for rank 2, which waits in call 2 for rank 1, so they wait for each other";
        assert_eq!(explained(&[&[1], &[2], &[1]]), (vec![1], story.into()));
    }
}
