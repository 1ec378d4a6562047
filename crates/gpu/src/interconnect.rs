//! What lies between two GPUs, and a proof that their peer access works.

use std::fmt;
use std::time::Duration;

use crate::scratch::PeerAccess;
use tutti_base::env::Distance;
use tutti_base::os::process::random;
use tutti_base::{Error, Result};
use tutti_control::bootstrap::Bootstrap;
use tutti_hal::nvml::{Capability, Pair};
use tutti_hal::{Device, PrivateStream, Vendor, gpus};

use crate::abi::Probe;
use crate::compile::{self, Kernel, Variant};
use crate::topology::Topology;
use crate::window::Window;

/// How one GPU reaches another's memory.
#[derive(Clone, Copy)]
pub(crate) struct Interconnect {
    /// None without peer access. Of a GPU that nothing describes, only an attempt will tell.
    pub(crate) distance: Option<Distance>,
    /// Whether an atomic on that memory is atomic for all GPUs.
    pub(crate) has_atomics: bool,
    vendor: Vendor,
}

impl Interconnect {
    pub(crate) fn between(device: &Device, peer: &[u8; 16]) -> Result<Self> {
        let vendor = device.vendor();
        if device.uuid == *peer {
            return Ok(Self { distance: Some(Distance::SameGpu), has_atomics: true, vendor });
        }
        let ordinal = gpus()?.iter().position(|gpu| gpu.uuid == *peer);
        let pair = Pair::find([&device.uuid, peer]);
        let has = |capability| pair.as_ref()?.has(capability);
        let (has_access, has_atomics) = match ordinal {
            Some(peer) => (device.can_reach(peer), device.has_atomics_on(peer)),
            None => (
                has(Capability::Read) != Some(false) && has(Capability::Write) != Some(false),
                has(Capability::Atomics) == Some(true),
            ),
        };
        let distance = match pair.as_ref().and_then(Pair::common_ancestor) {
            _ if has(Capability::NvLink) == Some(true) || vendor == Vendor::Amd && has_atomics => {
                Distance::NvLink
            }
            Some(..=10) => Distance::OneSwitch,
            Some(..=20) => Distance::Switches,
            Some(..=40) => Distance::HostBridge,
            _ => Distance::AcrossHost,
        };
        Ok(Self { distance: has_access.then_some(distance), has_atomics: has_access && has_atomics, vendor })
    }
}

impl fmt::Display for Interconnect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.distance {
            Some(Distance::NvLink) if self.vendor == Vendor::Amd => f.write_str("xGMI"),
            Some(distance) if self.has_atomics => write!(f, "{distance}"),
            Some(distance) => write!(f, "{distance}, without atomics"),
            None => f.write_str("no peer access"),
        }
    }
}

/// Fails on all ranks if any pair has no peer access, or is further apart than `limit`. Returns the least that any pair has.
///
/// With no limit, more than two ranks avoid a host bridge, as NCCL's do.
pub(crate) fn check_all(
    bootstrap: &mut Bootstrap,
    topology: &Topology,
    limit: Option<Distance>,
) -> Result<PeerAccess> {
    let node_group = bootstrap.node_group.clone();
    let device = topology.device_of(bootstrap.rank);
    let check = |(peer, uuid)| {
        let link = Interconnect::between(device.clone()?, uuid)?;
        let peer = node_group.control.name(peer);
        let why = match link.distance {
            None => format!("its GPU has no peer access to that of rank {peer}"),
            Some(distance) if limit.is_some_and(|limit| distance > limit) => {
                format!("its GPU reaches that of rank {peer} by {distance}, which NCCL_P2P_LEVEL rules out")
            }
            Some(_) if link.has_atomics => return Ok(PeerAccess::Atomics),
            Some(Distance::HostBridge | Distance::AcrossHost) if limit.is_none() && node_group.size() > 2 => {
                return Ok(PeerAccess::Distant);
            }
            Some(_) => return Ok(PeerAccess::LoadsAndStores),
        };
        Err(Error::unavailable(why))
    };
    let own =
        topology.uuids().enumerate().try_fold(PeerAccess::Atomics, |least, peer| Ok(least.min(check(peer)?)));
    let all = bootstrap.all_gather(own.map(|access| access as u8))?;
    let least = [PeerAccess::Distant, PeerAccess::LoadsAndStores]
        .into_iter()
        .find(|access| all.contains(&(*access as u8)));
    Ok(least.unwrap_or(PeerAccess::Atomics))
}

/// Has every GPU write to every rank's part of a new window, and read from it. On many PCIe machines the driver grants peer
/// access, and an IOMMU or ACS then loses the stores.
///
/// All ranks call this together, and leaders pass the window. It fails on all or on none, and leaves the parts' starts dirty.
pub(crate) fn prove(
    bootstrap: &mut Bootstrap,
    topology: &Topology,
    window: Option<&Window>,
    timeout: Duration,
) -> Result<()> {
    let node_group = bootstrap.node_group.clone();
    let me = bootstrap.rank;
    let places = bootstrap.share(Ok(window.map(|window| window.places(node_group.size()))))?;
    let nonce = bootstrap.all_gather(random().map(u64::from_ne_bytes))?[0];
    let run = |reads: bool| {
        let device = topology.device_of(me)?;
        let kernel = compile::load(device, &[(Kernel::Probe, Variant::Plain)], compile::Fit::ANY)?[0];
        let stream = PrivateStream::new(device)?;
        let probe = Probe {
            start: places.start,
            stride: places.stride,
            nonce,
            me: me as u16,
            ranks: node_group.size() as u16,
            reads: reads.into(),
        };
        // SAFETY: the leader holds the window until all ranks have agreed, and the kernel waits for nothing.
        unsafe {
            tutti_hal::launch(
                device,
                kernel.in_one_warp(device),
                [1, 1],
                stream.handle(),
                [(&raw const probe).cast()],
            )?;
        }
        stream.read::<u64>(places.parts[me], timeout).map(|lost| lost.checked_sub(1))
    };
    bootstrap.agree(run(false))?;
    let verdict = run(true).and_then(|lost| {
        let Some(peer) = lost.map(|peer| node_group.control.name(peer as usize % node_group.size())) else { return Ok(()) };
        let why = format!(
            "the driver grants peer access between its GPU and that of rank {peer}, but data does not get through; an IOMMU or ACS may be in the way"
        );
        Err(Error::unavailable(why))
    });
    bootstrap.agree(verdict)
}
