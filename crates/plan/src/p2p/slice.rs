//! The steps of a transfer whose two ends both know that it has begun: a large message, or a part of an uneven collective.
//!
//! Each ordered pair of ranks has a *connection*, which carries its transfers in order. A connection has channels, rounds and two
//! halves of scratch, just as a communicator has (see `schedule.rs`), but only its two ends take part. So each
//! connection goes at its own pace, and a rank polls all of its connections in turn. A transfer's first round carries both
//! ends' headers. `p2p.cuh` follows the same steps.

use crate::{Protocol, Span};

/// What a channel's share of a transfer is a multiple of.
const GRAIN: u64 = 128;

/// How transfers are cut up. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct P2pTuning {
    /// The channels of each connection.
    pub channels: u32,
    /// The size of each half of a channel's scratch.
    pub slot: u32,
    /// The least that is worth another channel.
    pub least_share: u32,
    /// The largest transfer that travels inline.
    pub inline_up_to: u32,
    /// The data that fits beside one channel's header.
    pub inline_room: u32,
}

crate::mirrored!(struct P2pTuning { channels, slot, least_share, inline_up_to, inline_room });

impl P2pTuning {
    /// Whether a transfer of this size travels inline.
    #[inline]
    pub fn is_inline(&self, bytes: u64) -> bool {
        bytes <= self.inline_up_to.into()
    }

    /// The channels that a transfer uses.
    #[inline]
    pub fn channels_for(&self, bytes: u64) -> u64 {
        let least = if self.is_inline(bytes) { self.inline_room } else { self.least_share };
        bytes.div_ceil(least.into()).clamp(1, self.channels.into())
    }

    /// The most channels that a transfer of up to `bytes` uses.
    pub fn most_channels_for(&self, bytes: u64) -> u64 {
        self.channels_for(bytes).max(self.channels_for(bytes.min(self.inline_up_to.into())))
    }

    /// One channel's share of a transfer.
    #[inline]
    pub fn slice(&self, bytes: u64, channel: u64) -> Slice {
        let span = if self.channels == 1 {
            Span { start: 0, len: bytes }
        } else {
            share_of(bytes, channel, self.channels_for(bytes))
        };
        Slice { span, is_inline: self.is_inline(bytes), slot: self.slot.into() }
    }
}

/// One of so many shares of a transfer.
#[inline]
pub(super) fn share_of(bytes: u64, channel: u64, channels: u64) -> Span {
    let share = bytes.div_ceil(channels).next_multiple_of(GRAIN);
    Span { start: 0, len: bytes }.part(channel * share, share)
}

/// One channel's share of a transfer. It is the same at both ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slice {
    span: Span,
    is_inline: bool,
    slot: u64,
}

/// How a slice travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum P2pProtocol {
    /// Beside the sender's header.
    Inline,
    /// Through scratch, from the first round on.
    Staged,
    /// Through scratch, a round late: the sender had hoped to go direct, and sent no data with its header.
    Late,
    /// The sender writes the receiver's buffer between two rounds.
    Direct,
}

impl P2pProtocol {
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
pub enum P2pPlace {
    /// The room beside the sender's header.
    Inline,
    /// The channel's slot.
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
    pub place: P2pPlace,
    /// Whether the slice is then over. Otherwise the end signals, and waits for the other.
    pub is_last: bool,
}

impl Slice {
    /// The way that follows from the two ends' registration keys. Before it has heard the other's header, an end
    /// takes both to be its own.
    #[inline]
    pub fn protocol(&self, senders_expose: u64, receivers_expose: u64) -> P2pProtocol {
        match senders_expose {
            _ if self.is_inline => P2pProtocol::Inline,
            0 => P2pProtocol::Staged,
            expose if expose == receivers_expose => P2pProtocol::Direct,
            _ => P2pProtocol::Late,
        }
    }

    /// The rounds that it takes.
    #[inline]
    pub fn rounds(&self, protocol: P2pProtocol) -> u64 {
        match protocol {
            P2pProtocol::Inline => 1,
            P2pProtocol::Direct => 2,
            P2pProtocol::Staged | P2pProtocol::Late => {
                self.span.len.div_ceil(self.slot).max(1) + u64::from(protocol == P2pProtocol::Late)
            }
        }
    }

    /// What an end does once it has `heard` so many of the other's signals.
    #[inline]
    pub fn step(&self, sends: bool, protocol: P2pProtocol, heard: u64) -> Step {
        let (place, shard, delay) = match protocol {
            P2pProtocol::Inline => (P2pPlace::Inline, self.span.len, 0),
            P2pProtocol::Staged => (P2pPlace::Slot, self.slot, 0),
            P2pProtocol::Late => (P2pPlace::Slot, self.slot, 1),
            P2pProtocol::Direct => (P2pPlace::Peer, if sends { self.span.len } else { 0 }, 1),
        };
        let turn = heard.checked_sub(delay + u64::from(!sends));
        let span = turn.map_or(self.span.part(0, 0), |turn| self.span.part(turn * shard, shard));
        Step { span, place, is_last: heard == self.rounds(protocol) }
    }
}
