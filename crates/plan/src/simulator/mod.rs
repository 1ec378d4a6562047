//! Runs schedules on symbols instead of numbers, to show that each output gets the right inputs in the right
//! order, and that nothing races, stalls or strays.
//!
//! Rounds cut each channel's time into *phases*. Two ranks' accesses are ordered only if they are in the same channel
//! and in different phases, so replaying phase by phase sees every race that any timing could produce.

mod hosts;
mod memory;
mod messages;
mod recorder;
mod scene;
mod slices;

pub use hosts::{Simulation, Traffic, traffic};
pub use messages::{Action, SIMULATED_LIMIT, simulate_messages, simulate_rings};
pub use scene::Scene;
pub use slices::{Sent, simulate_p2p};

use self::memory::Memory;
use self::recorder::Recorder;
use crate::{Call, Exposed, Protocol, Schedule, Tuning};

/// Runs the scenes back to back, and returns the protocol of each or the first flaw.
pub fn simulate(ranks: usize, tuning: &Tuning, scenes: &[Scene]) -> Result<Vec<Protocol>, String> {
    simulate_with(ranks, tuning, scenes, |call, rank| Schedule::new(call, rank, ranks, tuning))
}

/// Like [`simulate`], with schedules from the caller.
pub fn simulate_with(
    ranks: usize,
    tuning: &Tuning,
    scenes: &[Scene],
    schedule: impl Fn(&Call, usize) -> Schedule,
) -> Result<Vec<Protocol>, String> {
    let schedules: Vec<Vec<Schedule>> =
        scenes.iter().map(|scene| (0..ranks).map(|rank| schedule(&scene.call, rank)).collect()).collect();
    let mut memory = Memory::new(scenes, ranks, tuning);
    let mut protocols = vec![Protocol::Inline; scenes.len()];
    for channel in 0..tuning.channels {
        let (mut moves, mut phase) = (Vec::new(), 0);
        for (index, (scene, schedules)) in scenes.iter().zip(&schedules).enumerate() {
            let expose = |rank: usize| scene.reachable[rank] && schedules[rank].protocol == Protocol::Direct;
            let exposes = match (0..ranks).filter(|rank| expose(*rank)).count() {
                0 => Exposed::None,
                count if count == ranks => Exposed::All,
                _ => Exposed::Some,
            };
            let (first_move, mut ends) = (moves.len(), Vec::new());
            for (rank, own) in schedules.iter().enumerate() {
                let actor = Actor { rank, channel, phase };
                let mut recorder = Recorder { scene, index, schedules, exposes, actor, moves: &mut moves };
                if channel < own.channels.into() {
                    let Ok(protocol) = own.run(channel, expose(rank), &scene.ends, &mut recorder);
                    protocols[index] = protocol;
                }
                ends.push(recorder.actor.phase);
            }
            let silent = channel == 0 && ends[0] == phase;
            if silent || ends.iter().any(|end| *end != ends[0]) {
                return Err(format!(
                    "call {index} stalls: in channel {channel} the ranks end in phases {ends:?}"
                ));
            }
            for one in &moves[first_move..] {
                one.check_lease(phase + 1..ends[0])?;
            }
            phase = ends[0];
        }
        moves.sort_by_key(|one| one.actor.phase);
        moves.iter().try_for_each(|one| memory.replay(one))?;
    }
    memory.check_outputs().map(|()| protocols)
}

/// Who made an access, and when.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Actor {
    rank: usize,
    channel: u64,
    phase: u64,
}

impl Actor {
    fn races_with(self, other: Self) -> bool {
        self.channel != other.channel || self.phase == other.phase && self.rank != other.rank
    }
}
