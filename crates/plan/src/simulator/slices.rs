//! The same check for the transfers of one connection.

use std::collections::HashMap;

use super::Actor;
use crate::{P2pPlace, P2pProtocol, P2pTuning};

/// One transfer, as both ends make it.
#[derive(Clone, Copy, Debug)]
pub struct Sent {
    /// Its size.
    pub bytes: u64,
    /// The sender's registration key and the receiver's.
    pub exposes: [u64; 2],
}

/// A byte of scratch: which byte of which transfer it holds, and who last touched it.
type Cell = ((usize, u64), Actor);

/// Runs the transfers back to back, and returns the way of each or the first flaw.
pub fn simulate_p2p(tuning: &P2pTuning, transfers: &[Sent]) -> Result<Vec<P2pProtocol>, String> {
    let mut arrivals: Vec<_> = transfers.iter().map(|sent| vec![0; sent.bytes as usize]).collect();
    let mut ways = vec![P2pProtocol::Inline; transfers.len()];
    for channel in 0..tuning.channels.into() {
        let (mut scratch, mut phase) = (HashMap::<_, Cell>::new(), 0);
        for (index, sent) in
            transfers.iter().enumerate().filter(|(_, sent)| channel < tuning.channels_for(sent.bytes))
        {
            let slice = tuning.slice(sent.bytes, channel);
            ways[index] = slice.protocol(sent.exposes[0], sent.exposes[1]);
            for heard in 0.. {
                let steps = [0, 1].map(|rank| {
                    let guess = slice.protocol(sent.exposes[rank], sent.exposes[rank]);
                    slice.step(rank == 0, if heard == 0 { guess } else { ways[index] }, heard)
                });
                for (rank, step) in steps.iter().enumerate() {
                    let actor = Actor { rank, channel, phase };
                    let room = if step.place == P2pPlace::Inline { tuning.inline_room } else { tuning.slot };
                    for at in 0..step.span.len {
                        let byte = (index, step.span.start + at);
                        let place = (step.place == P2pPlace::Inline, (phase + 1 - rank as u64) % 2, at);
                        let is_sound = match step.place {
                            // The receiver is sure to be inside its call only between two of its rounds.
                            P2pPlace::Peer => rank == 0 && heard > 0 && !step.is_last,
                            _ => {
                                let last = scratch.insert(place, (byte, actor));
                                let is_there = rank == 0 || last.is_some_and(|(held, _)| held == byte);
                                at < room.into()
                                    && is_there
                                    && last.is_none_or(|(_, other)| !other.races_with(actor))
                            }
                        };
                        match arrivals[index].get_mut(byte.1 as usize) {
                            Some(arrived) if is_sound => {
                                *arrived += u32::from(rank == 1 || step.place == P2pPlace::Peer)
                            }
                            _ => return Err(format!("{actor:?} may not copy {byte:?} by {step:?}")),
                        }
                    }
                }
                match steps.map(|step| step.is_last) {
                    [false, false] => phase += 1,
                    [true, true] if heard > 0 => break,
                    _ => return Err(format!("transfer {index} stalls in channel {channel}")),
                }
            }
        }
    }
    match arrivals.iter().position(|bytes| bytes.iter().any(|times| *times != 1)) {
        Some(index) => Err(format!("a byte of transfer {index} does not arrive exactly once")),
        None => Ok(ways),
    }
}
