//! Which ranks share which GPU, and what follows from that. Every rank draws the same conclusions from the same
//! facts.

use bytemuck::{Pod, Zeroable};
use tutti_base::Result;
use tutti_base::env::{Distance, Link};
use tutti_base::settings::Settings;
use tutti_control::node::MemberList;
use tutti_hal::{Device, memory};
use tutti_plan::Placement;

/// What a rank tells the others about its GPU.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct PeerInfo {
    uuid: [u8; 16],
    /// Its product name, and then zeros.
    model: [u8; 64],
    /// It has meaning only in the rank's own process.
    ordinal: u64,
    /// How many of our blocks the GPU runs at once.
    resident_blocks: u64,
    multiprocessors: u64,
    max_blocks: u64,
    granularity: u64,
    under_mps: u64,
    /// Whether its process has a large scratch already.
    holds_large_scratch: u64,
    /// Whether NCCL's variables allow no peer access.
    shuns_peer_access: u64,
}

impl PeerInfo {
    pub(crate) fn new(
        device: &Device,
        resident_blocks: u64,
        holds_large_scratch: bool,
        settings: &Settings,
    ) -> Result<Self> {
        Ok(Self {
            uuid: device.uuid,
            model: std::array::from_fn(|at| device.name.as_bytes().get(at).copied().unwrap_or(0)),
            ordinal: device.ordinal as u64,
            resident_blocks,
            multiprocessors: device.multiprocessors,
            max_blocks: settings.max_blocks as u64,
            granularity: memory::granularity(device)? as u64,
            under_mps: device.under_mps.into(),
            holds_large_scratch: holds_large_scratch.into(),
            shuns_peer_access: (settings.p2p_level == Some(Distance::SameGpu)).into(),
        })
    }
}

/// All ranks' facts, as one process sees them.
pub(crate) struct Topology {
    pub(crate) info: Vec<PeerInfo>,
    pub(crate) member_list: MemberList,
    /// A rank of this process.
    pub(crate) here: usize,
}

impl Topology {
    /// The ranks on the GPU of `rank`.
    pub(crate) fn sharers(&self, rank: usize) -> impl Iterator<Item = usize> {
        (0..self.info.len()).filter(move |other| self.info[*other].uuid == self.info[rank].uuid)
    }

    /// The ranks on the GPU of `rank` and in its process.
    pub(crate) fn colocated(&self, rank: usize) -> Vec<usize> {
        self.member_list
            .ranks_of_process(rank)
            .filter(|other| self.info[*other].uuid == self.info[rank].uuid)
            .collect()
    }

    /// The product name of the GPUs, if all have the same.
    pub(crate) fn only_model(&self) -> Option<String> {
        let model = self.info[0].model;
        let name = String::from_utf8_lossy(&model).trim_end_matches('\0').to_owned();
        self.info.iter().all(|info| info.model == model).then_some(name)
    }

    pub(crate) fn shares_gpu(&self) -> bool {
        (0..self.info.len()).any(|rank| self.sharers(rank).count() > 1)
    }

    pub(crate) fn spans_gpus(&self) -> bool {
        self.sharers(0).count() < self.info.len()
    }

    pub(crate) fn uuids(&self) -> impl Iterator<Item = &[u8; 16]> {
        self.info.iter().map(|info| &info.uuid)
    }

    /// What `TUTTI_GPU_LINK` asks for, or else any rank's NCCL variables.
    pub(crate) fn link(&self, settings: &Settings) -> Link {
        let is_shunned = self.info.len() > 1 && self.info.iter().any(|info| info.shuns_peer_access != 0);
        if is_shunned && settings.link == Link::Auto { Link::Host } else { settings.link }
    }

    pub(crate) fn placement(&self, link: Link) -> Placement {
        let takes_turns = |rank: usize| {
            self.info[rank].under_mps == 0 && self.sharers(rank).count() > self.colocated(rank).len()
        };
        match (0..self.info.len()).any(takes_turns) {
            true => Placement::Turns,
            false if self.shares_gpu() && link == Link::Auto => Placement::SideBySide,
            false => Placement::OwnGpu,
        }
    }

    /// From now on a block stands for a whole multiprocessor, as that of a wide kernel takes.
    pub(crate) fn count_wide_blocks(&mut self) {
        for info in &mut self.info {
            info.resident_blocks = info.multiprocessors;
        }
    }

    /// The most blocks that each rank may have. Blocks that wait for each other must all be resident, so a
    /// communicator takes at most half of a GPU, which leaves room for a second one to overlap it.
    pub(crate) fn channels(&self) -> u64 {
        let channels = |(rank, info): (usize, &PeerInfo)| {
            let colocated = self.colocated(rank).len() as u64;
            let sharers = self.sharers(rank).count() as u64;
            let half = info.resident_blocks / 2;
            let channels = match info.under_mps {
                0 => half / colocated,
                // The blocks of many clients slow each other down where they share a multiprocessor.
                _ if sharers > colocated.max(2) && info.resident_blocks > info.multiprocessors => {
                    (half / 2 / sharers).max(1)
                }
                _ => half / sharers,
            };
            channels.min(info.max_blocks)
        };
        self.info.iter().enumerate().map(channels).min().unwrap_or(1)
    }

    /// The most blocks with which a rank may wait for a late peer on its own GPU. Each may take a multiprocessor from
    /// kernels that need all of one, so the ranks that wait leave half of them to the last.
    pub(crate) fn waiting_blocks(&self, placement: Placement) -> u64 {
        if placement != Placement::SideBySide {
            return u64::MAX;
        }
        let blocks = |(rank, info): (usize, &PeerInfo)| {
            (info.multiprocessors / 2).checked_div(self.sharers(rank).count() as u64 - 1)
        };
        self.info.iter().enumerate().filter_map(blocks).min().map_or(u64::MAX, |blocks| blocks.max(1))
    }

    /// The most ranks whose kernels run on one GPU at once.
    pub(crate) fn side_by_side(&self, placement: Placement) -> u64 {
        let most = (0..self.info.len()).map(|rank| self.sharers(rank).count() as u64).max();
        if placement == Placement::Turns { 1 } else { most.unwrap_or(1) }
    }

    /// Whether no GPU has more ranks than multiprocessors.
    pub(crate) fn has_multiprocessor_for_each(&self) -> bool {
        self.info
            .iter()
            .enumerate()
            .all(|(rank, info)| self.sharers(rank).count() as u64 <= info.multiprocessors)
    }

    pub(crate) fn resident_blocks(&self) -> u64 {
        self.info.iter().map(|info| info.resident_blocks).min().unwrap_or(1)
    }

    /// The lowest of the ranks' own limits.
    pub(crate) fn max_blocks(&self) -> u64 {
        self.info.iter().map(|info| info.max_blocks).min().unwrap_or(1)
    }

    pub(crate) fn holds_large_scratch(&self) -> bool {
        self.info.iter().any(|info| info.holds_large_scratch != 0)
    }

    pub(crate) fn granularity(&self) -> usize {
        self.info.iter().map(|info| info.granularity as usize).max().unwrap_or(1)
    }

    /// The device of a rank of this process.
    pub(crate) fn device_of(&self, rank: usize) -> Result<&'static Device> {
        Device::get(self.info[rank].ordinal as usize)
    }

    /// The ordinals of the GPUs that this process's ranks have.
    pub(crate) fn local_gpus(&self) -> Vec<usize> {
        let mut gpus: Vec<_> = self
            .member_list
            .ranks_of_process(self.here)
            .map(|rank| self.info[rank].ordinal as usize)
            .collect();
        gpus.sort_unstable();
        gpus.dedup();
        gpus
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes each rank's process and GPU.
    fn topology(ranks: &[(u64, u8)], under_mps: bool) -> Topology {
        let info = |(_, gpu): &(u64, u8)| PeerInfo {
            uuid: [*gpu; 16],
            resident_blocks: 528,
            max_blocks: u64::MAX,
            under_mps: under_mps.into(),
            ..PeerInfo::zeroed()
        };
        let member_list = MemberList::new(ranks.iter().map(|(process, _)| (*process, [1; 16]))).unwrap();
        Topology { info: ranks.iter().map(info).collect(), member_list, here: 0 }
    }

    #[test]
    fn the_placement_and_the_budget_follow_from_who_shares_what() {
        let cases: [(&[_], _, _, _); 7] = [
            (&[(1, 0), (2, 1)], false, Placement::OwnGpu, 264),
            (&[(1, 0), (1, 1)], false, Placement::OwnGpu, 264),
            (&[(1, 0), (1, 0), (1, 0), (1, 1)], false, Placement::SideBySide, 88),
            (&[(1, 0), (2, 0)], true, Placement::SideBySide, 132),
            (&[(1, 0), (2, 0), (3, 0), (4, 0)], true, Placement::SideBySide, 33),
            (&[(1, 0), (2, 0)], false, Placement::Turns, 264),
            (&[(1, 0), (2, 1), (3, 1), (3, 1)], false, Placement::Turns, 132),
        ];
        for (ranks, under_mps, placement, channels) in cases {
            let topology = topology(ranks, under_mps);
            assert_eq!(
                (topology.placement(Link::Auto), topology.channels()),
                (placement, channels),
                "{ranks:?}"
            );
        }
    }
}
