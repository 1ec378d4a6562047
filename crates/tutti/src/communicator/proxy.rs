//! The thread that makes a rank's GPU calls across hosts: the network's engine, on the memory of the GPU's.

use std::sync::Arc;

use tutti_base::error::CallName;
use tutti_base::op::DevicePtr;
use tutti_base::{Error, Result};
use tutti_control::cluster::{KernelWatch, Net};
use tutti_control::p2p::P2pOwner;
use tutti_gpu::{ProxyOp, ProxyQueue};
use tutti_net::{Collectives, NetLink, RmaClient};

struct ProxyThread<'a> {
    net: &'a Net,
    queue: &'a ProxyQueue,
    collectives: Collectives<DevicePtr>,
    transfers: P2pOwner<DevicePtr>,
    rma_client: Option<&'a RmaClient>,
    /// The number of the latest collective. Each replay counts.
    calls: u64,
}

/// Serves until the communicator fails or is dropped.
pub(super) fn serve(net: &Arc<Net>, rma_client: Option<&RmaClient>, queue: &ProxyQueue) {
    let link = NetLink::on_device(net.clone(), queue.proxy_kernel.clone());
    let transfers = P2pOwner::new(link, (net.control.clone(), 0), Some(net.clone()), true);
    let Ok(transfers) = transfers.map_err(|error| net.fail(error)) else { return };
    let mut proxy = ProxyThread {
        net,
        queue,
        collectives: Collectives::on_device(net.clone(), queue.proxy_kernel.clone()),
        transfers,
        rma_client,
        calls: 0,
    };
    let mut watch = KernelWatch::new(net);
    queue.serve(|| watch.keep(), |proxy_op| proxy.run(proxy_op));
}

impl ProxyThread<'_> {
    /// An error has failed the communicator.
    fn run(&mut self, proxy_op: &ProxyOp) -> Result<()> {
        match proxy_op {
            ProxyOp::Collective(request) => {
                self.calls += 1;
                self.net.control.note(0, CallName { on_gpu: true, number: self.calls }, &request.call);
                self.collectives.run(request, self.calls)
            }
            ProxyOp::Transfers(requests) => {
                let posted =
                    Vec::from_iter(requests.iter().map(|request| self.transfers.post(request.clone())));
                self.transfers.wait_all(&Vec::from_iter(posted.iter().flatten().copied()));
                posted.into_iter().map(|id| self.transfers.finish(id?).map(drop)).fold(Ok(()), Result::and)
            }
            ProxyOp::RmaOp(remote) => {
                let rma_client =
                    self.rma_client.ok_or_else(|| Error::usage("this rank has no heap across hosts"))?;
                // SAFETY: whoever launched its kernel has lent its memory until that ends.
                unsafe { rma_client.send(remote, Some(&*self.queue.proxy_kernel)) }.map(drop)
            }
        }
    }
}

impl Drop for ProxyThread<'_> {
    /// Peers must hear why before they find their connections closed, and UCX must let go of the buffers before the queue ends the call.
    fn drop(&mut self) {
        self.transfers.close();
        self.collectives.close();
    }
}
