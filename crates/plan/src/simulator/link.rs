//! The same check for the transfers of one link.

use std::collections::HashMap;

use super::Actor;
use crate::{Hop, LinkTuning, Way};

/// One transfer, as both ends make it.
#[derive(Clone, Copy, Debug)]
pub struct Sent {
    /// Its size.
    pub bytes: u64,
    /// The keys of the sender's offer and the receiver's.
    pub offers: [u64; 2],
}

/// A byte of scratch: which byte of which transfer it holds, and who last touched it.
type Cell = ((usize, u64), Actor);

/// Runs the transfers back to back, and returns the way of each or the first flaw.
pub fn simulate_link(tuning: &LinkTuning, transfers: &[Sent]) -> Result<Vec<Way>, String> {
    let mut arrivals: Vec<_> = transfers.iter().map(|sent| vec![0; sent.bytes as usize]).collect();
    let mut ways = vec![Way::Inline; transfers.len()];
    for lane in 0..tuning.lanes.into() {
        let (mut scratch, mut phase) = (HashMap::<_, Cell>::new(), 0);
        for (index, sent) in
            transfers.iter().enumerate().filter(|(_, sent)| lane < tuning.lanes_for(sent.bytes))
        {
            let leg = tuning.leg(sent.bytes, lane);
            ways[index] = leg.way(sent.offers[0], sent.offers[1]);
            for heard in 0.. {
                let steps = [0, 1].map(|rank| {
                    let guess = leg.way(sent.offers[rank], sent.offers[rank]);
                    leg.step(rank == 0, if heard == 0 { guess } else { ways[index] }, heard)
                });
                for (rank, step) in steps.iter().enumerate() {
                    let actor = Actor { rank, lane, phase };
                    let room = if step.hop == Hop::Inline { tuning.inline_room } else { tuning.slot };
                    for at in 0..step.span.len {
                        let byte = (index, step.span.start + at);
                        let place = (step.hop == Hop::Inline, (phase + 1 - rank as u64) % 2, at);
                        let is_sound = match step.hop {
                            // The receiver is sure to be inside its call only between two of its rounds.
                            Hop::Peer => rank == 0 && heard > 0 && !step.is_last,
                            _ => {
                                let last = scratch.insert(place, (byte, actor));
                                let is_there = rank == 0 || last.is_some_and(|(held, _)| held == byte);
                                at < room.into()
                                    && is_there
                                    && last.is_none_or(|(_, other)| !other.races_with(actor))
                            }
                        };
                        match arrivals[index].get_mut(byte.1 as usize).filter(|_| is_sound) {
                            Some(arrived) => *arrived += u32::from(rank == 1 || step.hop == Hop::Peer),
                            None => return Err(format!("{actor:?} may not copy {byte:?} by {step:?}")),
                        }
                    }
                }
                match steps.map(|step| step.is_last) {
                    [false, false] => phase += 1,
                    [true, true] if heard > 0 => break,
                    _ => return Err(format!("transfer {index} stalls in lane {lane}")),
                }
            }
        }
    }
    match arrivals.iter().position(|bytes| bytes.iter().any(|times| *times != 1)) {
        Some(index) => Err(format!("a byte of transfer {index} does not arrive exactly once")),
        None => Ok(ways),
    }
}
