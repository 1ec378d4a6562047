//! Where a communicator's scratch lies: on its GPUs, or in host memory if they have no peer access that works.

use tutti_base::env::{Distance, Link};
use tutti_base::log::log;
use tutti_base::settings::Settings;
use tutti_base::{Error, ErrorKind, Result};
use tutti_control::bootstrap::Bootstrap;
use tutti_hal::pointer;
use tutti_hal::{Device, Vendor};
use tutti_plan::LinkClass;

use crate::interconnect;
use crate::topology::Topology;
use crate::window::{Sizes, Window};

/// How far the ranks' GPUs can use each other's memory.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PeerAccess {
    None,
    /// It works, but all-pairs traffic would cross a host bridge, or the user has ruled it out. So it serves only heaps, and calls go through host memory.
    Distant,
    LoadsAndStores,
    Atomics,
}

impl PeerAccess {
    /// Whether calls may go direct.
    pub(crate) fn reaches_buffers(self) -> bool {
        self.link_class() != LinkClass::HostMemory
    }

    /// Of the links between GPUs only NVLink has atomics, which tells it even where NVML is missing.
    pub(crate) fn link_class(self) -> LinkClass {
        match self {
            Self::None | Self::Distant => LinkClass::HostMemory,
            Self::LoadsAndStores => LinkClass::Pcie,
            Self::Atomics => LinkClass::NvLink,
        }
    }
}

/// All ranks call this together. `sizes_for` must give them all the same.
pub(crate) fn make_scratch(
    bootstrap: &mut Bootstrap,
    topology: &Topology,
    sizes_for: impl Fn(LinkClass) -> Result<Sizes>,
    settings: &Settings,
) -> Result<(Option<Window>, PeerAccess)> {
    if topology.link(settings) != Link::Host {
        match make_scratch_on_gpus(bootstrap, topology, &sizes_for, settings) {
            Err(error) if denies_peer_access(&error) => {
                if bootstrap.rank == 0 {
                    log!(WARN, "GPU calls will go through host memory, because {error}");
                }
            }
            outcome => return outcome,
        }
    } else if bootstrap.rank == 0 {
        let variable =
            if settings.link == Link::Host { "TUTTI_GPU_LINK" } else { "NCCL_P2P_DISABLE or NCCL_P2P_LEVEL" };
        log!(INFO, "GPU calls will go through host memory, because {variable} asks for that");
    }
    let device = topology.device_of(bootstrap.rank)?;
    // NCCL's variables do not take a heap from ranks that share a GPU.
    let has_heaps =
        settings.link == Link::Auto && topology.link(settings) == Link::Host && !topology.spans_gpus();
    let access = if has_heaps { PeerAccess::Distant } else { PeerAccess::None };
    Ok((Window::on_host(bootstrap, device, sizes_for(LinkClass::HostMemory)?.bytes)?, access))
}

/// Whether an error of mapping memory for peers says only that they cannot have it. Lack of memory does not.
pub(crate) fn denies_peer_access(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Cuda | ErrorKind::Unavailable) && !error.is_fatal()
}

fn make_scratch_on_gpus(
    bootstrap: &mut Bootstrap,
    topology: &Topology,
    sizes_for: impl Fn(LinkClass) -> Result<Sizes>,
    settings: &Settings,
) -> Result<(Option<Window>, PeerAccess)> {
    let device = topology.device_of(bootstrap.rank)?;
    let is_asked_for = settings.link == Link::Peer;
    let limit = if is_asked_for { Some(Distance::AcrossHost) } else { settings.p2p_level };
    let access = interconnect::check_all(bootstrap, topology, limit)?;
    // Plain buffers go direct only within one process. AMD's scratch is plain memory too.
    let is_amd = device.vendor() == Vendor::Amd;
    let mut peers = topology.local_gpus();
    peers.retain(|peer| *peer != device.ordinal && (is_amd || bootstrap.node_group.is_one_process()));
    bootstrap.agree(peers.iter().try_for_each(|peer| device.enable_peer_access(Device::get(*peer)?)))?;
    let sizes = sizes_for(access.link_class())?;
    let first = if access.reaches_buffers() { sizes } else { Sizes::kept_whole(1) };
    let window = if is_amd {
        Window::uncached(bootstrap, topology, first.bytes)
    } else {
        Window::on_devices(bootstrap, topology, first, true)
    }?;
    if topology.spans_gpus() || is_asked_for {
        interconnect::prove(bootstrap, topology, window.as_ref(), settings.timeout)?;
    }
    if !access.reaches_buffers() {
        if bootstrap.rank == 0 {
            log!(
                INFO,
                "GPU calls will go through host memory, because a host bridge lies between some GPUs; NCCL_P2P_LEVEL=SYS crosses it"
            );
        }
        return Ok((Window::on_host(bootstrap, device, sizes.bytes)?, access));
    }
    if !peers.is_empty()
        && !is_amd
        && let Err(why) = pointer::open_pool_to(device, &peers)
    {
        log!(INFO, "calls on memory from GPU {}'s pool will be staged, because {why}", device.ordinal);
    }
    Ok((window, access))
}
