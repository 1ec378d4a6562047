//! What the host passes to the kernels of collectives and transfers.

use tutti_base::op::DevicePtr;
use tutti_base::op::Request;
use tutti_plan::mirrored;
use tutti_plan::{EagerRings, MAX_RANKS, P2pTuning, Plan, Schedule, Signature, Tuning};

use super::{DeviceOp, Scalar};

/// The states of the word that opens each rank's scratch.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(crate) enum Condition {
    Working,
    Failed,
    Closed,
}

mirrored!(
    enum Condition {
        Working,
        Failed,
        Closed,
    }
);

/// Rounds count in 32 bits. They start just short of wrapping, so that the wrap is in every test, and not first met after days.
pub(crate) const FIRST_ROUND: u32 = u32::MAX - 99;
pub(crate) const CHANNEL_WORD_STRIDE: usize = 32;
/// Where in a channel's word its round is.
pub(crate) const CHANNEL_ROUND_AT: usize = 4;
const HEADER_BYTES: u64 = 128;
const PACKET_BYTES: u64 = 16;
/// The same for a channel of a connection's end.
pub(crate) const P2P_END_STRIDE: usize = 2 * HEADER_BYTES as usize;
pub(crate) const P2P_ROUND_AT: usize = 100;

/// Where the shards of an uneven plan end.
pub(crate) struct Ends([u64; MAX_RANKS]);

impl Ends {
    /// Lends `launch` those of a request.
    #[inline]
    pub(crate) fn with<T>(request: &Request, launch: impl FnOnce(&Self) -> T) -> T {
        match request.ends() {
            [] => launch(const { &Self([0; MAX_RANKS]) }),
            ends => launch(&Self(std::array::from_fn(|rank| ends.get(rank).copied().unwrap_or(0)))),
        }
    }

    pub(crate) fn as_ptr(&self) -> *const std::ffi::c_void {
        self.0.as_ptr().cast()
    }
}

/// A communicator, as all of one process's kernels see it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Comm {
    /// With `scratch_stride`, where each rank's scratch is: see `part_of` in `access.cuh`.
    pub(crate) scratch: DevicePtr,
    pub(crate) abort_flag: DevicePtr,
    /// Rank 0's status block. The others follow, `status_stride` apart.
    pub(crate) statuses: DevicePtr,
    pub(crate) scratch_stride: usize,
    /// The size of each half of a channel's staging area.
    half: u64,
    /// The offset of the slots of the connections to a rank, which follow the staging area.
    p2p_slots_at: u64,
    pub(crate) status_stride: u32,
    /// The offsets of the parts of a rank's scratch: a word for each channel, then for each channel and half the
    /// headers from all ranks, their inline packets, and the staging area.
    pub(crate) channels_at: u32,
    pub(crate) headers_at: u32,
    inline_at: u32,
    pub(crate) staging_at: u32,
    /// The size of one rank's packets, and the number of channels that have room for any.
    inline_bytes: u32,
    inline_channels: u32,
    /// Before the staging area lie the ends of a rank's connections, and the inline packets of those to it.
    pub(crate) p2p_ends_at: u32,
    p2p_inboxes_at: u32,
    p2p_inline_channels: u32,
    p2p: P2pTuning,
    /// The eager rings from each peer lie there too, with so many packets.
    rings_at: u32,
    ring_packets: u32,
    eager: EagerRings,
    ranks: u8,
    /// Whether some peer is on another GPU, so that fences must reach the whole system.
    pub(crate) spans_gpus: bool,
    pub(crate) is_time_sliced: bool,
}

mirrored!(struct Comm {
    scratch, abort_flag, statuses, scratch_stride, half, p2p_slots_at, status_stride, channels_at,
    headers_at, inline_at, staging_at, inline_bytes, inline_channels, p2p_ends_at, p2p_inboxes_at,
    p2p_inline_channels, p2p, rings_at, ring_packets, eager, ranks, spans_gpus as reach, is_time_sliced,
});

impl Comm {
    pub(crate) fn doorbell(&self, rank: usize) -> DevicePtr {
        self.statuses
            + rank * self.status_stride as usize
            + std::mem::offset_of!(tutti_control::node::GpuStatus, doorbell)
    }

    /// Lays out a rank's scratch, and returns its size too.
    pub(crate) fn lay_out(ranks: usize, tuning: &Tuning) -> (Self, usize) {
        let mailboxes = 2 * ranks as u64;
        let inline_bytes = 2 * tuning.inline_room();
        let channels_at = 128;
        let headers_at = (channels_at + tuning.channels * CHANNEL_WORD_STRIDE as u64).next_multiple_of(128);
        let inline_at = headers_at + tuning.channels * mailboxes * HEADER_BYTES;
        let p2p = tuning.p2p;
        let n = ranks as u64;
        let p2p_channels = u64::from(tuning.p2p.channels);
        let p2p_inline_channels = p2p.channels_for(p2p.inline_up_to.into());
        let p2p_ends_at = inline_at + tuning.inline_channels() * mailboxes * inline_bytes;
        let p2p_inboxes_at = p2p_ends_at + 2 * n * p2p_channels * P2P_END_STRIDE as u64;
        let rings_at = p2p_inboxes_at + mailboxes * p2p_inline_channels * 2 * u64::from(p2p.inline_room);
        let staging_at = (rings_at + (n - 1) * tuning.eager.packets() * PACKET_BYTES).next_multiple_of(4096);
        let p2p_slots_at = staging_at + 2 * tuning.channels * tuning.half;
        let comm = Self {
            half: tuning.half,
            channels_at: channels_at as u32,
            headers_at: headers_at as u32,
            inline_at: inline_at as u32,
            staging_at: staging_at as u32,
            inline_bytes: inline_bytes as u32,
            inline_channels: tuning.inline_channels() as u32,
            p2p_ends_at: p2p_ends_at as u32,
            p2p_inboxes_at: p2p_inboxes_at as u32,
            p2p_inline_channels: p2p_inline_channels as u32,
            p2p_slots_at,
            p2p,
            rings_at: rings_at as u32,
            ring_packets: tuning.eager.packets() as u32,
            eager: tuning.eager,
            ranks: ranks as u8,
            ..Self::default()
        };
        (comm, (p2p_slots_at + (n - 1) * p2p_channels * 2 * u64::from(p2p.slot)) as usize)
    }
}

/// Which part of a call a launch makes: see `shared_gpu::split_launch`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Split {
    pub(crate) has_previous: bool,
    pub(crate) has_next: bool,
}

mirrored!(struct Split { has_previous, has_next });

/// One rank's call.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Launch {
    pub(crate) schedule: Schedule,
    pub(crate) signature: Signature,
    pub(crate) device_op: DeviceOp,
    pub(crate) input: DevicePtr,
    pub(crate) output: DevicePtr,
    /// The parts of this rank's [`RegistrationKey`](tutti_base::op::RegistrationKey).
    pub(crate) input_base: usize,
    pub(crate) output_base: usize,
    pub(crate) key: u64,
    pub(crate) number: u64,
    /// Whether the buffers are too large to stay in L2.
    pub(crate) passes_through: bool,
    /// Whether staged data is dropped from L2 once it has been read.
    pub(crate) discards: bool,
    pub(crate) split: Split,
    /// Earlier launches have done the channels below this.
    pub(crate) first_channel: u32,
}

mirrored!(struct Launch {
    schedule, signature, device_op, input, output, input_base, output_base, key, number,
    passes_through as policy, discards, split, first_channel,
});

/// The blocks of a custom kernel.
#[repr(C)]
pub(crate) struct CustomGrid {
    /// Earlier launches have had the blocks below this.
    pub(crate) first: u32,
    /// Those that run its own code. In a collective they follow one that compares the ranks' calls.
    pub(crate) blocks: u32,
    pub(crate) is_collective: bool,
}

mirrored!(struct CustomGrid { first, blocks, is_collective });

/// What to add to the addresses of a rank's buffers, to have those in a peer's process.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Shifts {
    pub(crate) input: usize,
    pub(crate) output: usize,
}

mirrored!(struct Shifts { input, output });

/// A window as a switch shows it.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct MulticastView {
    /// What to add to an address in rank 0's part, to have that of all parts at once.
    pub(crate) shift: usize,
    pub(crate) stride: usize,
}

mirrored!(struct MulticastView { shift, stride });

/// The other addresses of a call's buffers. A kernel reads as many `peers` as it has room for ranks.
#[repr(C)]
pub(crate) struct Aliases {
    /// Those of the input and the output.
    pub(crate) multicast: [MulticastView; 2],
    pub(crate) peers: [Shifts; MAX_RANKS],
}

impl Aliases {
    pub(crate) const NONE: Self = Self {
        multicast: [MulticastView { shift: 0, stride: 0 }; 2],
        peers: [Shifts { input: 0, output: 0 }; MAX_RANKS],
    };
}

/// `kernels/alias_check.cuh` says what is done with these bytes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct AliasCheck {
    pub(crate) start: DevicePtr,
    pub(crate) bytes: usize,
    /// What to add, to have the same bytes as peers have mapped.
    pub(crate) shift: usize,
    pub(crate) is_output: bool,
}

mirrored!(struct AliasCheck { start, bytes, shift, is_output });

/// One rank's part in a fused launch.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct FusedRank {
    pub(crate) plan: Plan,
    pub(crate) input: DevicePtr,
    pub(crate) output: DevicePtr,
    /// Those of the rank's own [`DeviceOp`].
    scalar: u64,
    scalar_kind: Scalar,
}

mirrored!(struct FusedRank { plan, input, output, scalar, scalar_kind });

impl FusedRank {
    pub(crate) fn new(plan: Plan, Launch { input, output, device_op, .. }: Launch) -> Self {
        Self { plan, input, output, scalar: device_op.flip, scalar_kind: device_op.scalar }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Role {
    #[default]
    Receive,
    Send,
    /// The sending end of a copy within the GPU. The next transfer is its receiving end.
    Local,
}

mirrored!(
    enum Role {
        Receive,
        Send,
        Local,
    }
);

/// One end of a transfer.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Transfer {
    pub(crate) buffer: DevicePtr,
    /// If not 0, the list that counts rows of `row` bytes for each rank. The buffer then holds them all.
    pub(crate) counts: DevicePtr,
    /// The base of this rank's registration key for the receiver's buffer.
    pub(crate) base: usize,
    pub(crate) bytes: u64,
    pub(crate) row: u64,
    /// The second word of its signature.
    pub(crate) kind: u64,
    pub(crate) key: u64,
    pub(crate) number: u64,
    /// The transfers of one end of a connection stand in a row. The first has a work item for each of their `channels`, and the
    /// length of the row. The others have the number of the next item.
    pub(crate) first_item: u32,
    pub(crate) channels: u16,
    pub(crate) queued: u16,
    /// Its index among the launch's communicators.
    pub(crate) comm: u8,
    pub(crate) me: u8,
    pub(crate) peer: u8,
    pub(crate) role: Role,
    /// As in a [`Launch`].
    pub(crate) passes_through: bool,
    pub(crate) discards: bool,
    /// Whether it is a send or a receive, and so uses the eager rings.
    pub(crate) is_message: bool,
    pub(crate) is_synchronous: bool,
}

mirrored!(struct Transfer {
    buffer, counts, base, bytes, row, kind, key, number, first_item, channels, queued, comm, me, peer, role,
    passes_through as policy, discards, is_message, is_synchronous,
});

/// A launch of transfers.
#[repr(C)]
pub(crate) struct P2pLaunch {
    /// Each `first_item` of a launch of up to 16 transfers, in one line of the constant cache, whose misses would delay a small launch.
    pub(crate) first_items: [u16; 16],
    pub(crate) transfers: u32,
    pub(crate) items: u32,
    pub(crate) exchanges_headers: bool,
    pub(crate) split: Split,
    /// The collective that they belong to, if the launch `exchanges_headers` for it.
    pub(crate) header_exchange: std::mem::MaybeUninit<Launch>,
}

mirrored!(struct P2pLaunch { first_items, transfers, items, exchanges_headers, split, header_exchange });
