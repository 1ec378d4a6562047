//! Which engine makes a rank's collectives on host memory.

use tutti_base::Result;
use tutti_base::op::{HostPtr, HostRequest};
use tutti_control::bootstrap::{HostCalls, HostEngine};
use tutti_plan::Protocol;

pub(crate) type HostRank = HostCalls<Engine>;

pub(crate) struct Engine {
    pub(crate) node: tutti_cpu::Collectives,
    /// There is one across hosts.
    pub(crate) net: Option<tutti_net::Collectives<HostPtr>>,
}

impl HostEngine for Engine {
    fn run(&mut self, request: &HostRequest, number: u64) -> Result<Protocol> {
        match &mut self.net {
            Some(net) => net.run(request, number, self.node.window_key(request)),
            None => self.node.run(request, number),
        }
    }

    #[inline]
    fn run_within_host(&mut self, request: &HostRequest, number: u64) -> Result<Protocol> {
        self.node.run(request, number)
    }
}
