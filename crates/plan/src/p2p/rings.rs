//! Where a kernel's eager messages lie: in a ring of packets for each channel, in their receiver's scratch.
//!
//! A message is shared out among channels as an inline transfer is. Each share follows two packets with the message's signature. A
//! larger message leaves only those, in the first ring, so that a receive of another size finds it. A receiver tells its sender how
//! far it has read each ring, which is the sender's credit. `eager.cuh` follows this.

use super::EAGER_LIMIT;
use super::slice::share_of;
use crate::Span;
use crate::tuning::PACKET_DATA;

/// The least that is worth another channel.
const SHARE: u64 = 1 << 10;

/// The rings from one rank to another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct EagerRings {
    /// The bytes of the largest eager message: a power of two.
    pub limit: u32,
    /// How many rings there are.
    pub channels: u32,
}

crate::mirrored!(struct EagerRings { limit, channels });

impl EagerRings {
    /// The packets that a signature takes.
    pub const HEADER: u64 = 2;

    /// Those of a connection with so many `channels`, with the limit halved `scratch_level` times.
    pub(crate) fn new(channels: u64, scratch_level: u32) -> Self {
        let limit = EAGER_LIMIT >> scratch_level;
        Self { limit: limit as u32, channels: channels.min(limit / SHARE).max(1) as u32 }
    }

    /// Whether a message of this size is eager.
    #[inline]
    pub fn holds(&self, bytes: u64) -> bool {
        bytes <= self.limit.into()
    }

    /// Whether messages of these sizes are sure to fit at once.
    pub fn holds_all(&self, sizes: impl IntoIterator<Item = u64>) -> bool {
        self.holds(
            sizes
                .into_iter()
                .fold(0, |total, bytes| bytes.max(2 * Self::HEADER * PACKET_DATA).saturating_add(total)),
        )
    }

    /// The channels that an eager message uses.
    #[inline]
    pub fn channels_for(&self, bytes: u64) -> u64 {
        bytes.div_ceil(SHARE).clamp(1, self.channels.into())
    }

    /// The packets that an eager message takes in the ring of a channel.
    pub fn packets_for(&self, bytes: u64, channel: u64) -> u64 {
        let channels = self.channels_for(bytes);
        if channel < channels {
            Self::HEADER + share_of(bytes, channel, channels).len.div_ceil(PACKET_DATA)
        } else {
            0
        }
    }

    /// A channel's ring, in packets. Only long messages reach the later channels, so those need ever less room.
    pub fn ring(&self, channel: u64) -> Span {
        let whole = u64::from(self.limit) / PACKET_DATA;
        match channel.checked_ilog2() {
            None => Span { start: 0, len: 2 * whole },
            Some(level) => {
                let len = whole >> level;
                Span { start: u64::from(level + 1) * whole + channel * len, len }
            }
        }
    }

    /// The packets of all rings.
    pub fn packets(&self) -> u64 {
        self.ring(self.channels.into()).start
    }
}
