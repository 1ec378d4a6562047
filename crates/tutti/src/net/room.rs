//! The memory that GPU calls across hosts need. It is all set aside at attach, as allocating could wait for their kernels.

use tutti_plan::hosts::Journey;

use super::Net;
use super::door::Purpose;
use super::errands::PACKED;
use super::pipe::ring::Ring;

/// Sizes are in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    /// On the GPU: how many banks a journey may have, and the size of each.
    pub(crate) banks: usize,
    pub(crate) bank: usize,
    /// Within the reach of all GPUs of the host: the rings that one rank reads.
    pub(crate) rings: usize,
    ring: usize,
    /// Pinned: how many branches a fold may have, the size of the tray, and that of all ranks' buffers.
    pub(crate) leaves: usize,
    pub(crate) tray: usize,
    pub(crate) bounces: usize,
    /// Each rank has one for sending, and then one for receiving.
    pub(super) bounce: usize,
    /// Whether UCX is given large bodies where they lie.
    pub(crate) is_direct: bool,
}

impl Net {
    /// All ranks must then agree on `is_direct`.
    pub(crate) fn room(&self) -> Room {
        let (ranks, residents) = (self.size(), self.atlas.beside(self.me).count());
        let (banks, bank) = Journey::most_scratch(&self.atlas, self.me, &self.settings.pace());
        let (ring, bounce) =
            (Ring::capacity(residents), ((16 << 20) / ranks.next_power_of_two()).clamp(8 << 10, 1 << 20));
        Room {
            banks,
            bank: (bank as usize).next_multiple_of(256),
            rings: 2 * residents * ring,
            ring,
            leaves: ranks.max(1024),
            tray: PACKED.max(2 * ranks * size_of::<u64>()),
            bounces: 2 * ranks * bounce,
            bounce,
            is_direct: self.takes_gpu_memory(),
        }
    }
}

impl Room {
    /// The offset, among a reader's rings, of the one that the rank in this seat writes.
    pub(super) fn ring_at(&self, writer: usize, purpose: Purpose) -> usize {
        (2 * writer + usize::from(purpose == Purpose::GpuTransfers)) * self.ring
    }
}
