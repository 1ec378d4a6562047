//! Transfers: what one rank sends to one other, with no part for the rest.
//!
//! Each ordered pair of ranks has a *link*, which carries its transfers in order. A link has lanes, rounds and two
//! halves of scratch, just as a communicator has (see `schedule.rs`), but only its two ends take part. So each
//! link goes at its own pace, and a rank tends all of its links by turns. A transfer's first round carries both
//! ends' headers. `link.cuh` follows the same steps.

use crate::{Protocol, Span};

/// What a lane's share of a transfer is a multiple of.
const GRAIN: u64 = 128;

/// How transfers are cut up. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct LinkTuning {
    /// The lanes of each link.
    pub lanes: u32,
    /// The size of each half of a lane's scratch.
    pub slot: u32,
    /// The least that is worth another lane.
    pub least_share: u32,
    /// The largest transfer that travels inline.
    pub inline_up_to: u32,
    /// The data that fits beside one lane's header.
    pub inline_room: u32,
}

impl LinkTuning {
    /// Whether a transfer of this size travels inline.
    #[inline]
    pub fn is_inline(&self, bytes: u64) -> bool {
        bytes <= self.inline_up_to.into()
    }

    /// The lanes that a transfer uses.
    #[inline]
    pub fn lanes_for(&self, bytes: u64) -> u64 {
        let least = if self.is_inline(bytes) { self.inline_room } else { self.least_share };
        bytes.div_ceil(least.into()).clamp(1, self.lanes.into())
    }

    /// The most lanes that a transfer of up to `bytes` uses.
    pub fn most_lanes_for(&self, bytes: u64) -> u64 {
        self.lanes_for(bytes).max(self.lanes_for(bytes.min(self.inline_up_to.into())))
    }

    /// One lane's share of a transfer.
    #[inline]
    pub fn leg(&self, bytes: u64, lane: u64) -> Leg {
        let share = if self.lanes == 1 {
            bytes
        } else {
            bytes.div_ceil(self.lanes_for(bytes)).next_multiple_of(GRAIN)
        };
        let span = Span { start: 0, len: bytes }.part(lane * share, share);
        Leg { span, is_inline: self.is_inline(bytes), slot: self.slot.into() }
    }
}

/// One lane's share of a transfer. It is the same at both ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Leg {
    span: Span,
    is_inline: bool,
    slot: u64,
}

/// How a leg travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// Beside the sender's header.
    Inline,
    /// Through scratch, from the first round on.
    Staged,
    /// Through scratch, a round late: the sender had hoped to go direct, and sent no data with its header.
    Late,
    /// The sender writes the receiver's buffer between two rounds.
    Direct,
}

impl Way {
    /// Its protocol.
    pub fn protocol(self) -> Protocol {
        match self {
            Self::Inline => Protocol::Inline,
            Self::Staged | Self::Late => Protocol::Staged,
            Self::Direct => Protocol::Direct,
        }
    }
}

/// What a sender copies its buffer to, or a receiver copies from. Scratch is written for the next round, and read
/// from the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hop {
    /// The room beside the sender's header.
    Inline,
    /// The lane's slot.
    Slot,
    /// The same span of the receiver's buffer.
    Peer,
}

/// What one end does between two rounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    /// The span of its buffer to copy, which may be empty.
    pub span: Span,
    /// The other end of that copy.
    pub hop: Hop,
    /// Whether the leg is then over. Otherwise the end signals, and waits for the other.
    pub is_last: bool,
}

impl Leg {
    /// The way that follows from the keys of the two ends' offers. Before it has heard the other's header, an end
    /// takes both to be its own.
    #[inline]
    pub fn way(&self, senders_offer: u64, receivers_offer: u64) -> Way {
        match senders_offer {
            _ if self.is_inline => Way::Inline,
            0 => Way::Staged,
            offer if offer == receivers_offer => Way::Direct,
            _ => Way::Late,
        }
    }

    /// The rounds that it takes.
    #[inline]
    pub fn rounds(&self, way: Way) -> u64 {
        match way {
            Way::Inline => 1,
            Way::Direct => 2,
            Way::Staged | Way::Late => self.span.len.div_ceil(self.slot).max(1) + u64::from(way == Way::Late),
        }
    }

    /// What an end does once it has `heard` so many of the other's signals.
    #[inline]
    pub fn step(&self, sends: bool, way: Way, heard: u64) -> Step {
        let (hop, piece, delay) = match way {
            Way::Inline => (Hop::Inline, self.span.len, 0),
            Way::Staged => (Hop::Slot, self.slot, 0),
            Way::Late => (Hop::Slot, self.slot, 1),
            Way::Direct => (Hop::Peer, if sends { self.span.len } else { 0 }, 1),
        };
        let turn = heard.checked_sub(delay + u64::from(!sends));
        let span = turn.map_or(self.span.part(0, 0), |turn| self.span.part(turn * piece, piece));
        Step { span, hop, is_last: heard == self.rounds(way) }
    }
}
