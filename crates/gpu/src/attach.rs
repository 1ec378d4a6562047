//! Giving a communicator's ranks their GPUs: kernels, scratch and the choice of how to wait.

use std::sync::Arc;

pub(crate) use crate::scratch::{PeerAccess, make_scratch};
use tutti_base::Result;
use tutti_base::env::Link;
use tutti_base::log::log;
use tutti_base::settings::Settings;
use tutti_base::settings::table::Tuned;
use tutti_control::bootstrap::Bootstrap;
use tutti_control::node::{Control, NodeGroup, RankStatus};
use tutti_hal::{Device, Vendor};
use tutti_plan::LinkClass;
use tutti_plan::{Placement, Tuning};

use crate::abi::{CHANNEL_ROUND_AT, CHANNEL_WORD_STRIDE, Comm, FIRST_ROUND, P2P_END_STRIDE, P2P_ROUND_AT};
use crate::compile::Fit;
use crate::ipc::Importer;
use crate::process_registry::{self, HostRegistration};
use crate::shared_gpu::colocated::Colocated;
use crate::shared_gpu::sm_budget::SmBudget;
use crate::topology::{PeerInfo, Topology};
use crate::window::{Places, Sizes, Window};
use crate::{Builtins, GpuRank, amd, compile, multicast};

/// What the GPU ranks of one process share. Graphs hold it too, so it may outlive the communicator.
pub(crate) struct SharedResources {
    pub(crate) comm: Comm,
    /// The most ranks that its kernels serve.
    pub(crate) capacity: usize,
    pub(crate) tuning: Tuning,
    pub(crate) placement: Placement,
    /// See [`Topology::waiting_blocks`]. A wider call waits behind an arrival barrier.
    pub(crate) waiting_blocks: u64,
    /// Those of the smallest GPU.
    resident_blocks: u64,
    sm_budget: SmBudget,
    /// The lowest of the ranks' limits.
    pub(crate) max_blocks: u64,
    pub(crate) topology: Topology,
    pub(crate) is_one_process: bool,
    pub(crate) access: PeerAccess,
    /// The GPUs that must be able to use a plain buffer for it to go direct. It is empty if there is only one.
    pub(crate) audience: Vec<usize>,
    pub(crate) colocated_sets: Vec<Colocated>,
    /// Whether its windows are bound to a switch.
    pub(crate) has_multicast: bool,
    /// There is one if ranks can go direct on each other's ordinary buffers by mapping them.
    pub(crate) importer: Option<Importer>,
    pub(crate) scratch: Window,
    _control: HostRegistration,
    pub(crate) node_group: Arc<NodeGroup>,
}

impl SharedResources {
    /// The most blocks with which one of its ranks may wait for a late peer, beside the process's other communicators.
    #[inline]
    pub(crate) fn room_to_wait(&self) -> u64 {
        self.sm_budget.share_of(self.waiting_blocks)
    }

    /// The most blocks that one of its ranks may launch at once.
    #[inline]
    pub(crate) fn blocks_at_once(&self) -> u64 {
        self.sm_budget.blocks_at_once(self.resident_blocks)
    }

    /// Whether a rank may have a block more than it has channels.
    pub(crate) fn has_spare_block(&self) -> bool {
        self.max_blocks > self.tuning.channels
    }

    /// Whether the GPU's own memory is the limit, and scratch small enough to stay in its L2.
    pub(crate) fn shares_l2(&self) -> bool {
        self.placement == Placement::SideBySide && !self.comm.spans_gpus
    }
}

impl GpuRank {
    /// The ranks of one host call this together. The kernels are those for at least `least_ranks`. Across hosts, the proxy makes all
    /// collectives, and `proxy_scratch` bytes for it take the place of their scratch.
    pub fn attach(
        bootstrap: &mut Bootstrap,
        ordinal: usize,
        least_ranks: usize,
        proxy_scratch: Option<usize>,
        settings: &Settings,
    ) -> Result<Arc<Self>> {
        let node_group = bootstrap.node_group.clone();
        let rank = bootstrap.rank;
        let least = compile::capacity_for(node_group.size().max(least_ranks));
        let device = bootstrap.agree(Device::get(ordinal))?;
        let is_amd = device.vendor() == Vendor::Amd;
        if is_amd {
            bootstrap.agree(amd::check_settings(settings))?;
        }
        let fit = choose_fit(bootstrap, device, least, settings)?;
        let capacity = fit.ranks;
        let kernels = bootstrap.agree(Builtins::load(device, fit))?;
        let (topology, tuner) = discover(bootstrap, device, &kernels, settings)?;
        let (placement, kernels) = (tuner.placement, kernels.for_sharers(&topology));
        let choose = |link| {
            let link = if is_amd && link == LinkClass::NvLink { LinkClass::Xgmi } else { link };
            let tuning = tuner.choose(&node_group, &topology, link)?;
            let half_for = |bytes: usize| (bytes as u64).div_ceil(2 * tuning.channels).next_multiple_of(128);
            Ok::<_, tutti_base::Error>(Tuning { half: proxy_scratch.map_or(tuning.half, half_for), ..tuning })
        };
        let sizes_for = |link| {
            let (comm, bytes) = Comm::lay_out(node_group.size(), &choose(link)?);
            let bytes = if is_amd { bytes.max(amd::test_bytes(node_group.size())) } else { bytes };
            Ok(Sizes { bytes, kept: comm.staging_at as usize })
        };
        let (scratch, access) = make_scratch(bootstrap, &topology, sizes_for, settings)?;
        if is_amd {
            amd::test_ordering(bootstrap, &topology, scratch.as_ref())?;
        }
        let tuning = choose(access.link_class())?;
        let (comm, _) = Comm::lay_out(node_group.size(), &tuning);
        let has_multicast = settings.multicast
            && proxy_scratch.is_none()
            && node_group.size() > 1
            && multicast::is_usable(bootstrap, &topology, settings.timeout)?;
        let kernels = if has_multicast {
            bootstrap.agree(kernels.with_multicast(device, node_group.size()))?
        } else {
            kernels
        };
        // AMD's GPUs may cache a peer's ordinary buffers.
        let direct = tuning.direct && access.reaches_buffers() && !is_amd;
        // Time-sliced processes gain nothing by going direct, and could not keep a lease.
        let imports = direct
            && placement != Placement::Turns
            && node_group.size() > 1
            && node_group.member_list.leaders().count() == node_group.size();

        let complete = |scratch: Window| {
            let control = HostRegistration::new(
                device,
                node_group.control.mapping.clone(),
                Control::bytes(node_group.size()),
            )?;
            let spans_gpus = topology.spans_gpus() || topology.link(settings) != Link::Auto;
            let mut comm = comm;
            Places { start: comm.scratch, stride: comm.scratch_stride, .. } = scratch.places(0);
            (comm.abort_flag, comm.statuses) = (control.start, control.start + Control::STATUSES_AT);
            comm.status_stride = size_of::<RankStatus>() as u32;
            (comm.spans_gpus, comm.is_time_sliced) = (spans_gpus, placement == Placement::Turns);
            let leads_colocated = |rank: &usize| topology.colocated(*rank)[0] == *rank;
            let colocated_sets = node_group.member_list.ranks_of_process(rank).filter(leads_colocated);
            let colocated_sets = colocated_sets.map(|first| {
                Colocated::new(
                    topology.device_of(first)?,
                    topology.colocated(first),
                    node_group.size(),
                    capacity,
                    &comm,
                )
            });
            Ok(SharedResources {
                colocated_sets: colocated_sets.collect::<Result<_>>()?,
                tuning: Tuning { direct, ..tuning },
                audience: if spans_gpus { topology.local_gpus() } else { Vec::new() },
                has_multicast,
                importer: imports
                    .then(|| Importer::listen(device, node_group.control.clone(), rank))
                    .transpose()?,
                _control: control,
                waiting_blocks: topology.waiting_blocks(placement),
                resident_blocks: topology.resident_blocks(),
                sm_budget: SmBudget::new(topology.side_by_side(placement), node_group.is_one_process()),
                max_blocks: topology.max_blocks(),
                is_one_process: node_group.is_one_process(),
                node_group: node_group.clone(),
                capacity,
                comm,
                placement,
                topology,
                access,
                scratch,
            })
        };
        let shared = bootstrap.share(scratch.map(complete).transpose())?;

        let channels = shared.scratch.part(rank) + comm.channels_at as usize + CHANNEL_ROUND_AT;
        let prepared =
            shared.scratch.prepare((rank, device), comm.staging_at as usize, settings.timeout, |stream| {
                let ends = 2 * node_group.size() * tuning.p2p.channels as usize;
                let p2p_ends = shared.scratch.part(rank) + comm.p2p_ends_at as usize + P2P_ROUND_AT;
                // SAFETY: the words lie in this rank's scratch.
                unsafe {
                    stream.set_words(channels, CHANNEL_WORD_STRIDE, tuning.channels as usize, FIRST_ROUND)?;
                    stream.set_words(p2p_ends, P2P_END_STRIDE, ends, FIRST_ROUND)
                }
            });
        // No rank may write to a peer's scratch before that peer has cleared it.
        let gpu = Arc::new(
            bootstrap.agree(prepared.and_then(|()| Self::new(rank, device, kernels, shared, settings)))?,
        );
        process_registry::enrol(&gpu);
        process_registry::tidy();
        log!(
            INFO,
            "rank {} has GPU {ordinal}, placement {placement} and {} bytes of scratch there",
            gpu.name(),
            gpu.scratch_bytes()
        );
        Ok(gpu)
    }
}

/// The least kernels that serve these ranks. If a call may be waiting, they are some that need no loading, if there are any.
///
/// All ranks of a host take the same capacity, from `least` on, since kernels of different ones lay out scratch differently.
fn choose_fit(bootstrap: &mut Bootstrap, device: &Device, least: usize, settings: &Settings) -> Result<Fit> {
    let topology = gather_topology(bootstrap, PeerInfo::new(device, 0, false, settings))?;
    let placement = topology.placement(settings.link);
    let is_time_sliced = placement == Placement::Turns;
    let wide = uses_wide_blocks(device, placement);
    let mut loaded = process_registry::loaded_fits(device);
    loaded.iter_mut().for_each(|fits| fits.retain(|fit| fit.time_slicing || !is_time_sliced));
    // Capacities are powers of two, so a set of them is their sum.
    let own = loaded.as_ref().map_or(usize::MAX, |fits| fits.iter().fold(0, |set, fit| set | fit.ranks));
    let all = bootstrap.all_gather(Ok(own))?;
    let is_common = |capacity: &usize| *capacity >= least && all.iter().all(|set| set & capacity != 0);
    let ranks = compile::CAPACITIES.into_iter().find(is_common).unwrap_or(least);
    let reused = loaded.into_iter().flatten().filter(|fit| fit.ranks == ranks).max_by_key(|fit| fit.wide);
    Ok(reused.unwrap_or(Fit { ranks, time_slicing: is_time_sliced, wide }))
}

/// AMD's GPUs get many narrow blocks, as in RCCL.
pub(crate) fn uses_wide_blocks(device: &Device, placement: Placement) -> bool {
    placement == Placement::OwnGpu && device.vendor() == Vendor::Nvidia
}

fn gather_topology(bootstrap: &mut Bootstrap, own: Result<PeerInfo>) -> Result<Topology> {
    let info = bootstrap.all_gather(own)?;
    Ok(Topology { info, member_list: bootstrap.node_group.member_list.clone(), here: bootstrap.rank })
}

/// Learns of the peers' GPUs, and from that how the ranks wait, and what their tuning follows from.
fn discover(
    bootstrap: &mut Bootstrap,
    device: &Device,
    kernels: &Builtins,
    settings: &Settings,
) -> Result<(Topology, Tuner)> {
    let info = device
        .resident_blocks(kernels.rank[0])
        .and_then(|blocks| PeerInfo::new(device, blocks, process_registry::hold_large_scratch(), settings));
    let mut topology = gather_topology(bootstrap, info)?;
    let placement = topology.placement(settings.link);
    if uses_wide_blocks(device, placement) {
        topology.count_wide_blocks();
    }
    // The table of the host's first rank counts for all.
    let subject = || Some(topology.member_list.subject(topology.only_model()?, placement));
    let tuned = bootstrap.all_gather(Ok(settings.table.find(subject)))?[0];
    Ok((topology, Tuner { placement, tuned, settings: *settings }))
}

/// All that a communicator's tuning depends on, but for its links.
struct Tuner {
    placement: Placement,
    tuned: Tuned,
    settings: Settings,
}

impl Tuner {
    /// On a shared GPU, only one of a process's communicators at a time gets a large scratch, unless the user has set a limit.
    fn choose(&self, node_group: &NodeGroup, topology: &Topology, link: LinkClass) -> Result<Tuning> {
        let &Self { placement, tuned, ref settings } = self;
        let lay_out = |overrides| {
            let tuning = Tuning::new(placement, link, node_group.size(), topology.channels(), &overrides);
            let waiting_blocks = topology.waiting_blocks(placement);
            tuning.with_narrow_inline(node_group.size(), 1 << waiting_blocks.ilog2(), &overrides)
        };
        let cost = |tuning: &Tuning| {
            node_group.layout.bytes_per_rank()
                + Comm::lay_out(node_group.size(), tuning).1.next_multiple_of(topology.granularity())
        };
        let is_modest = placement != Placement::OwnGpu
            && settings.max_scratch.is_none()
            && settings.overrides.scratch.is_none()
            && topology.holds_large_scratch();
        let modest = Settings { max_scratch: Some(process_registry::LARGE_SCRATCH), ..*settings };
        if is_modest && let Ok(tuning) = modest.within_scratch(tuned, lay_out, cost) {
            return Ok(tuning);
        }
        settings.within_scratch(tuned, lay_out, cost)
    }
}
