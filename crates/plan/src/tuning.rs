//! The selection table: which protocol carries a call of which size, and in what chunks. No choice here changes
//! a result's bits.

use crate::Overrides;
use crate::p2p::EAGER_LIMIT;
use crate::text::named_enum;
use crate::{Call, Collective, EagerRings, P2pTuning};

named_enum! {
    /// How data travels between the ranks of one host.
    #[non_exhaustive]
    Protocol, "a protocol" {
        /// Data travels beside its flag, in one hop with no barrier. For small messages.
        Inline = "inline",
        /// A pipeline through scratch memory. It works with any buffer.
        Staged = "staged",
        /// Ranks read and write each other's buffers: those of threads, or symmetric memory.
        Direct = "direct",
    }
}

crate::mirrored!(
    enum Protocol {
        Inline,
        Staged,
        Direct,
    }
);

named_enum! {
    /// Where the ranks of a call run, which decides how they wait for each other.
    #[non_exhaustive]
    Placement, "a placement" {
        /// On the CPU: ranks spin briefly, then sleep.
        Host = "host",
        /// A GPU each: kernels poll flags.
        OwnGpu = "own-gpu",
        /// Kernels that run side by side on a shared GPU, from threads or under MPS: they poll flags too.
        SideBySide = "side-by-side",
        /// Processes that take turns on a shared GPU: their streams wait, and no kernel spins.
        Turns = "turns",
        /// One thread or one launch makes every rank's reduce-copies, and nothing waits.
        Fused = "fused",
    }
}

const KIB: u64 = 1 << 10;
pub(crate) const MIB: u64 = 1 << 20;

/// The slowest way between two of a communicator's GPUs. Only the rows for a GPU each depend on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkClass {
    /// NVLink, or one GPU's own memory.
    NvLink,
    /// xGMI, between AMD's GPUs.
    Xgmi,
    /// Peer access over PCIe, where stores are posted and loads are slow.
    Pcie,
    /// No peer access: scratch lies in pinned host memory.
    HostMemory,
}

/// The data of one packet of the inline protocol on a GPU.
pub(crate) const PACKET_DATA: u64 = 8;
/// What a block moves at a time.
const TILE: u64 = 4 * KIB;

/// The figures from which a row of the table follows. Sizes are in bytes, and those of scratch are for all of a rank's.
struct Row {
    inline_up_to: u64,
    /// Two shots also serve what is too large for one.
    two_shot_inline_from: u64,
    two_shot_inline_up_to: u64,
    one_shot_up_to: u64,
    channels: u64,
    scratch: u64,
    p2p_inline_up_to: u64,
    p2p_scratch: u64,
}

impl Row {
    fn new(placement: Placement, link: LinkClass, n: u64, channels: u64) -> Self {
        let is_pair = n <= 2;
        match placement {
            Placement::Host => Self {
                inline_up_to: if is_pair { 16 * KIB } else { 2 * KIB / n },
                two_shot_inline_from: u64::MAX,
                two_shot_inline_up_to: 0,
                one_shot_up_to: if is_pair { 256 * KIB } else { 128 * KIB / n },
                channels: 1,
                scratch: if is_pair { 512 * KIB } else { (128 * KIB * n).min(2 * MIB) },
                p2p_inline_up_to: 64 * KIB / n.max(4),
                p2p_scratch: (256 * KIB * (n - 1)).min(MIB),
            },
            Placement::OwnGpu if link == LinkClass::NvLink => Self {
                inline_up_to: 256 * KIB / n.max(2),
                two_shot_inline_from: 1280 * KIB / (n * n),
                two_shot_inline_up_to: if is_pair { 0 } else { 256 * KIB },
                // A second shot spares each block a third of its loads, which must be worth a round.
                one_shot_up_to: if is_pair { 128 * KIB * channels.min(32) } else { 0 },
                channels: 32,
                scratch: if is_pair { 8 * MIB } else { 28 * MIB },
                p2p_inline_up_to: 256 * KIB / n.max(4),
                // A send must move 2 MiB in each round to fill the link.
                p2p_scratch: (4 * MIB * (n - 1)).clamp(8 * MIB, 28 * MIB),
            },
            // RCCL's way: many blocks of 256 threads. Nothing here has been measured.
            Placement::OwnGpu if link == LinkClass::Xgmi => Self {
                inline_up_to: 128 * KIB / n.max(2),
                two_shot_inline_from: u64::MAX,
                two_shot_inline_up_to: if is_pair { 0 } else { 256 * KIB },
                one_shot_up_to: if is_pair { MIB } else { 0 },
                channels: 64,
                scratch: if is_pair { 16 * MIB } else { 56 * MIB },
                p2p_inline_up_to: 64 * KIB / n.max(4),
                p2p_scratch: (4 * MIB * (n - 1)).clamp(8 * MIB, 28 * MIB),
            },
            // A few blocks fill PCIe, and packets would waste half of it.
            Placement::OwnGpu => Self {
                inline_up_to: 64 * KIB / n.max(2),
                two_shot_inline_from: u64::MAX,
                two_shot_inline_up_to: if is_pair { 0 } else { 64 * KIB },
                one_shot_up_to: if is_pair { u64::MAX } else { 0 },
                channels: 8,
                scratch: 8 * MIB,
                p2p_inline_up_to: 32 * KIB / n.max(4),
                p2p_scratch: 8 * MIB,
            },
            Placement::SideBySide | Placement::Fused => Self {
                inline_up_to: if is_pair { MIB } else { 384 * KIB / n },
                two_shot_inline_from: 256 * KIB / n + 1,
                two_shot_inline_up_to: if is_pair { 0 } else { 512 * KIB / n },
                one_shot_up_to: if is_pair { 3 * MIB } else { 768 * KIB / n },
                channels: 256 / n.next_power_of_two().max(2),
                scratch: if is_pair { 8 * MIB } else { (24 * MIB / n).max(2 * MIB) },
                p2p_inline_up_to: 256 * KIB / n.max(4),
                p2p_scratch: 4 * MIB,
            },
            Placement::Turns => Self {
                inline_up_to: 64 * KIB / n.max(2),
                two_shot_inline_from: u64::MAX,
                two_shot_inline_up_to: 0,
                one_shot_up_to: if is_pair { u64::MAX } else { 480 * MIB / n },
                channels: 256,
                scratch: 120 * MIB,
                p2p_inline_up_to: 64 * KIB / n.max(4),
                p2p_scratch: 32 * MIB,
            },
        }
    }
}

/// One row of the table, which all ranks of a communicator share. Sizes are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// The largest message that travels inline.
    pub inline_up_to: u64,
    /// The most that one rank sends another inline, in either number of shots.
    pub inline_shard: u64,
    /// The least all-reduce that travels inline in two shots, which has a hop more and far fewer packets.
    pub two_shot_inline_from: u64,
    /// The largest of those, or 0.
    pub two_shot_inline_up_to: u64,
    /// The largest staged message that takes one shot.
    pub one_shot_up_to: u64,
    /// Whether each rank has its own blocks and links, so that those of a broadcast's root decide its time.
    pub spares_root: bool,
    /// Whether larger messages go direct when they can.
    pub direct: bool,
    /// Whether a direct call may read its peers' buffers. Otherwise only those that just write them go direct.
    pub loads_from_peers: bool,
    /// Whether staged plans [push](crate::Plan::pushes).
    pub pushes: bool,
    /// The most channels that a call uses.
    pub channels: u64,
    /// The most that an inline call uses.
    pub most_inline_channels: u64,
    /// The size of each half of a channel's scratch.
    pub half: u64,
    /// The least that is worth another channel in the inline protocol.
    pub least_inline_chunk: u64,
    /// The least that is worth another channel in the other protocols.
    pub least_chunk: u64,
    /// What slices and chunks are multiples of: a power of two.
    pub grain: u64,
    /// The part of the row that is for transfers.
    pub p2p: P2pTuning,
    /// Where a kernel's eager messages lie.
    pub eager: EagerRings,
    /// On the host, the memory for the frames from one rank to another.
    pub frames: u64,
}

impl Tuning {
    /// The row for a placement. `channels` is the most that can run at once for each rank.
    pub fn new(
        placement: Placement,
        link: LinkClass,
        ranks: usize,
        channels: u64,
        overrides: &Overrides,
    ) -> Self {
        let n = ranks as u64;
        let row = Row::new(placement, link, n, overrides.channels.unwrap_or(channels).min(channels));
        let on_host = placement == Placement::Host;
        let grain = if on_host { 64 } else { 128 };
        let has_links = placement == Placement::OwnGpu && link != LinkClass::HostMemory;
        // To a single peer, pushing is no more work.
        let pushes = has_links || !on_host && ranks <= 2;
        let slots = if pushes { (2 * (n - 1)).max(1) } else { n };
        // Many ranks get fewer channels, so that a slot holds a grain of the largest element.
        let usual_channels = row.channels.min(row.scratch / (2 * slots * 4 * KIB));
        let channels = (overrides.channels.unwrap_or(usual_channels).min(channels).min(4096 / n)
            >> overrides.scratch_level.saturating_sub(2))
        .max(1);
        // Common sizes then divide evenly.
        let channels = if channels > 8 { channels / 8 * 8 } else { channels };
        let slot = ((overrides.scratch.unwrap_or(row.scratch) >> overrides.scratch_level)
            / (2 * channels * slots))
            .max(grain);
        let half = slots * (slot & !(if on_host || slot < TILE { grain } else { TILE } - 1));
        let least_chunk = if ranks <= 2 { 16 * KIB } else { 4 * KIB };
        let inline_up_to = match overrides.protocol {
            None => overrides.inline_up_to.unwrap_or(row.inline_up_to),
            Some(Protocol::Inline) => overrides.inline_up_to.unwrap_or(u64::MAX),
            Some(_) => 0,
        };
        let one_shot_up_to = overrides.one_shot_up_to.unwrap_or(row.one_shot_up_to);
        let most_inline = (2 * MIB / n) >> overrides.scratch_level;
        let two_shot_inline_up_to = match (overrides.protocol, overrides.inline_up_to) {
            (None | Some(Protocol::Inline), limit) if row.two_shot_inline_up_to > 0 => {
                limit.unwrap_or(row.two_shot_inline_up_to)
            }
            _ => 0,
        };
        let p2p = Self::for_p2p(&row, placement, n, channels, overrides);
        Self {
            p2p,
            // Further rings would take four times the memory.
            eager: EagerRings::new(
                if ranks <= 16 { p2p.channels.into() } else { 1 },
                overrides.scratch_level,
            ),
            frames: (2 * EAGER_LIMIT) >> overrides.scratch_level,
            inline_up_to: inline_up_to.min(most_inline),
            inline_shard: inline_up_to.max(two_shot_inline_up_to / n).min(most_inline),
            two_shot_inline_from: row.two_shot_inline_from.min(inline_up_to.min(most_inline) + 1),
            two_shot_inline_up_to: two_shot_inline_up_to.min(most_inline * n),
            one_shot_up_to,
            spares_root: placement == Placement::OwnGpu,
            direct: matches!(overrides.protocol, None | Some(Protocol::Direct)),
            loads_from_peers: placement != Placement::OwnGpu
                || link == LinkClass::NvLink
                || overrides.protocol.is_some(),
            pushes,
            channels,
            most_inline_channels: channels,
            half,
            // On a GPU, 8 bytes for each thread that carries data.
            least_inline_chunk: if on_host { u64::MAX } else { 1792 },
            least_chunk: if on_host { u64::MAX } else { overrides.chunk.unwrap_or(least_chunk) },
            grain,
        }
    }

    /// Keeps inline calls within so many channels. On a shared GPU a wider call costs a second launch, which is more than the
    /// inline protocol saves.
    pub fn with_narrow_inline(self, ranks: usize, channels: u64, overrides: &Overrides) -> Self {
        if channels >= self.channels {
            return self;
        }
        let narrow = Self { most_inline_channels: channels, ..self };
        if ranks > 2 || overrides.inline_up_to.is_some() || overrides.protocol.is_some() {
            return narrow;
        }
        let inline_up_to = self.inline_up_to.min(channels * 8 * KIB);
        Self { inline_up_to, inline_shard: inline_up_to, ..narrow }
    }

    fn for_p2p(row: &Row, placement: Placement, n: u64, channels: u64, overrides: &Overrides) -> P2pTuning {
        let inline_up_to = row.p2p_inline_up_to;
        let channels = channels.min(1024 / n).min(128);
        let slot = (overrides.scratch.unwrap_or(row.p2p_scratch) >> overrides.scratch_level)
            / (2 * channels * (n - 1).max(1));
        let is_staged = overrides.protocol.is_some_and(|protocol| protocol != Protocol::Inline);
        let inline_up_to =
            if is_staged { 0 } else { overrides.inline_up_to.unwrap_or(inline_up_to).min(inline_up_to) };
        let inline_room = if placement == Placement::Host { inline_up_to } else { inline_up_to.min(KIB) };
        P2pTuning {
            channels: channels as u32,
            slot: (1 << slot.max(128).ilog2()) as u32,
            least_share: overrides.chunk.unwrap_or(16 * KIB).min(MIB) as u32,
            inline_up_to: inline_up_to.min(channels * inline_room) as u32,
            inline_room: inline_room.max(1).next_multiple_of(128) as u32,
        }
    }

    /// What a call's slices and chunks are multiples of: whole elements, and whole vectors of 16 bytes.
    #[inline]
    pub fn grain_for(&self, call: &Call) -> u64 {
        let size = call.element_bytes();
        if size.is_power_of_two() && size <= self.grain {
            self.grain
        } else {
            size << 4u32.saturating_sub(size.trailing_zeros())
        }
    }

    /// The largest staged shard of a collective that takes one shot.
    #[inline]
    pub(crate) fn one_shot_limit(&self, collective: Collective) -> u64 {
        if collective == Collective::Broadcast && !self.spares_root { u64::MAX } else { self.one_shot_up_to }
    }

    /// The best chunk for a broadcast whose peers each pass on a `slice`. More chunks fill and drain its pipeline sooner, but each
    /// costs a round. The sum of the two is least at a square root.
    #[inline]
    pub(crate) fn broadcast_chunk(&self, bytes: u64, slice: u64) -> u64 {
        const BYTES_PER_ROUND: u64 = 128 * KIB;
        let chunks = (bytes / (self.channels * BYTES_PER_ROUND)).isqrt().max(1);
        slice.div_ceil(self.channels * chunks).next_multiple_of(TILE).max(self.least_chunk)
    }

    /// Whether a call of so many bytes travels inline in two shots. Its slices must be equal, and of whole packets.
    #[inline]
    pub(crate) fn inlines_in_two_shots(&self, call: &Call, bytes: u64, ranks: usize) -> bool {
        (self.two_shot_inline_from..=self.two_shot_inline_up_to).contains(&bytes)
            && call.collective == Collective::AllReduce
            && call.can_inline()
            && bytes.is_multiple_of(PACKET_DATA * ranks as u64)
    }

    /// The most channels that an inline call uses.
    pub fn inline_channels(&self) -> u64 {
        self.inline_shard
            .div_ceil(self.least_inline_chunk.min(self.inline_room()))
            .clamp(1, self.most_inline_channels)
    }

    /// The data that fits beside one channel's header.
    #[inline]
    pub fn inline_room(&self) -> u64 {
        let channels = self.most_inline_channels;
        let share = if channels == 1 { self.inline_shard } else { self.inline_shard.div_ceil(channels) };
        (share.max(self.least_inline_chunk.min(self.inline_shard)).max(1) + self.grain - 1)
            & !(self.grain - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pairs_inline_calls_keep_within_their_channels_in_one_round() {
        for (text, limit) in [("", 512 * KIB), ("inline=1M", MIB)] {
            let overrides = text.parse().unwrap();
            let tuning = Tuning::new(Placement::SideBySide, LinkClass::NvLink, 2, 132, &overrides)
                .with_narrow_inline(2, 64, &overrides);
            let call = Call::all_reduce(limit, crate::DType::U8, crate::Op::Sum);
            let schedule = crate::Schedule::new(&call, 0, 2, &tuning);
            assert_eq!((schedule.protocol, schedule.channels, schedule.rounds), (Protocol::Inline, 64, 1));
            assert_eq!((tuning.inline_up_to, tuning.inline_channels()), (limit, 64));
        }
    }

    #[test]
    fn a_pairs_root_makes_a_staged_broadcast_alone_only_with_a_gpu_each() {
        let call = Call::untyped(Collective::Broadcast, 16 * MIB);
        for (placement, peers_part) in [(Placement::OwnGpu, 0), (Placement::SideBySide, 16 * MIB)] {
            let tuning = Tuning::new(placement, LinkClass::NvLink, 2, 132, &Overrides::default());
            assert_eq!(crate::Schedule::new(&call, 1, 2, &tuning).plan.own_span(1, &[]).len, peers_part);
        }
    }

    #[test]
    fn a_broadcast_has_more_chunks_than_its_scratch_needs() {
        let tuning = Tuning::new(Placement::OwnGpu, LinkClass::NvLink, 4, 8, &Overrides::default());
        for (bytes, chunks) in [(MIB, 1), (4 * MIB, 2), (16 * MIB, 4), (256 * MIB, 37)] {
            let schedule = crate::Schedule::new(&Call::untyped(Collective::Broadcast, bytes), 0, 4, &tuning);
            assert_eq!((schedule.channels, schedule.rounds), (8, chunks + 1), "{bytes} bytes");
        }
    }

    #[test]
    fn overrides_parse_and_name_their_faults() {
        let parsed: Overrides = " Inline = 64K, one_shot=1 MiB,lanes=16,".parse().unwrap();
        let expected = (Some(64 * KIB), Some(MIB), Some(16), None);
        assert_eq!((parsed.inline_up_to, parsed.one_shot_up_to, parsed.channels, parsed.scratch), expected);
        for (text, fault) in [("lane=4", "not a key"), ("lanes=0", "outside 1 to"), ("inline", "not a size")]
        {
            assert!(text.parse::<Overrides>().unwrap_err().to_string().contains(fault), "{text}");
        }
    }
}
