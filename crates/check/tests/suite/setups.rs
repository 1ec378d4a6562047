//! The ways to place ranks.

use anyhow::Result;
use tutti::Placement;
use tutti_check::Rig;
use tutti_check::cuda::is_under_mps;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Layout {
    Threads,
    Processes,
    Group,
}

#[derive(Clone)]
pub(crate) struct Setup {
    pub(crate) name: &'static str,
    pub(crate) gpu: bool,
    pub(crate) layout: Layout,
    pub(crate) ranks: usize,
    pub(crate) variables: Vec<(&'static str, &'static str)>,
    /// That of an eager call, without MPS.
    pub(crate) placement: Placement,
    pub(crate) arena: usize,
    /// The rank that ends its own process.
    pub(crate) victim: Option<usize>,
    /// What a shell does before it becomes a rank's process, in a mount namespace of its own if it mounts.
    pub(crate) prelude: &'static str,
    /// Whether the rig is on the CPU, though the test needs a GPU.
    pub(crate) starts_on_cpu: bool,
    /// Whether the rig takes a GPU for each rank.
    pub(crate) has_own_gpus: bool,
    /// Whether it counts on a certain machine, which only the stand-in can be.
    pub(crate) needs_stand_in: bool,
    /// Whether that machine, or a variable, leaves the ranks no peer access.
    pub(crate) lacks_peer_access: bool,
}

pub(crate) type Scenario = fn(&mut Rig, &Setup) -> Result<()>;

pub(crate) struct Test {
    pub(crate) name: String,
    pub(crate) setup: Setup,
    pub(crate) scenario: Scenario,
}

impl Setup {
    pub(crate) fn placement(&self) -> Result<Placement> {
        if self.gpu && self.ranks == 1 {
            return Ok(Placement::Fused);
        }
        if self.placement != Placement::Turns || !is_under_mps()? {
            return Ok(self.placement);
        }
        Ok(if self.has_peer_access() { Placement::SideBySide } else { Placement::OwnGpu })
    }

    /// The GPUs that the rig takes.
    pub(crate) fn gpus(&self) -> usize {
        if self.has_own_gpus { self.ranks } else { (self.gpu && !self.starts_on_cpu).into() }
    }

    /// Whether its ranks pose as several hosts.
    pub(crate) fn spans_hosts(&self) -> bool {
        self.prelude.contains("TUTTI_HOST_ID")
    }

    pub(crate) fn has_queues(&self) -> bool {
        self.variables.contains(&QUEUES)
    }

    pub(crate) fn has_peer_access(&self) -> bool {
        !self.variables.contains(&HOST_LINK) && !self.lacks_peer_access
    }

    /// Whether its ranks are processes that map each other's ordinary buffers.
    pub(crate) fn maps_buffers(&self) -> Result<bool> {
        let is_local = self.gpu && self.layout == Layout::Processes && !self.spans_hosts();
        Ok(is_local && self.has_peer_access() && self.placement()? != Placement::Turns)
    }

    /// Scales a number of calls down where each costs a switch between processes.
    pub(crate) fn calls(&self, calls: usize) -> Result<usize> {
        Ok(if self.placement()? == Placement::Turns { calls.min(1000) } else { calls })
    }
}

pub(crate) const QUEUES: (&str, &str) = ("CUDA_DEVICE_MAX_CONNECTIONS", "32");
pub(crate) const AMD: (&str, &str) = ("TUTTI_GPU_VENDOR", "amd");
pub(crate) const MACHINE: &str = "STAND_IN_MACHINE";
pub(crate) const PEER_LINK: (&str, &str) = ("TUTTI_GPU_LINK", "peer");
pub(crate) const UCX: (&str, &str) = ("TUTTI_NET", "ucx");
pub(crate) const HOST_LINK: (&str, &str) = ("TUTTI_GPU_LINK", "host");

pub(crate) fn setup(
    name: &'static str,
    layout: Layout,
    placement: Placement,
    variables: &[(&'static str, &'static str)],
) -> Setup {
    let (gpu, variables) = (name.starts_with("gpu"), variables.to_vec());
    Setup {
        name,
        gpu,
        layout,
        ranks: 2,
        variables,
        placement,
        arena: 48 << 20,
        victim: None,
        prelude: "",
        starts_on_cpu: false,
        has_own_gpus: false,
        needs_stand_in: false,
        lacks_peer_access: false,
    }
}
