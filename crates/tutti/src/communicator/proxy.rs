//! The thread that makes a rank's GPU calls across hosts: the network's engine, on the memory of the GPU's.

use std::sync::Arc;

use tutti_base::error::CallName;
use tutti_base::op::{BufferSizes, DevicePtr};
use tutti_base::{Error, Result};
use tutti_control::cluster::Net;
use tutti_control::node::NodeGroup;
use tutti_control::p2p::P2pOwner;
use tutti_gpu::{GpuRank, LoopBack, ProxyOp, ProxyQueue};
use tutti_net::{Collectives, NetLink, RmaClient};
use tutti_plan::Protocol;

use super::Communicator;

/// It serves until the communicator fails or is dropped.
pub(super) fn start(
    comm: &Communicator,
    net: &Arc<Net>,
    gpu: &GpuRank,
    buffer_sizes: BufferSizes,
) -> Result<()> {
    // SAFETY: the GPU's engine passes places in memory of its own, which it keeps until this returns.
    let loop_back: LoopBack<'_> =
        &|gpu, places, bytes| unsafe { tutti_net::loop_back(net, gpu, places, bytes) };
    let loop_back = tutti_net::wants_gpu_direct(net).then_some(loop_back);
    let (net, node_group, rma_client) = (net.clone(), comm.node_group().clone(), comm.rma_client().cloned());
    let local_rank = comm.local_rank();
    gpu.start_proxy(buffer_sizes, loop_back, move |queue| {
        match ProxyThread::new(&net, node_group, local_rank, &queue, rma_client) {
            Ok(mut proxy) => queue.serve(|proxy_op| proxy.run(proxy_op)),
            Err(error) => drop(net.fail(error)),
        }
    })
}

struct ProxyThread<'a> {
    net: &'a Net,
    local_rank: usize,
    queue: &'a ProxyQueue,
    collectives: Collectives<DevicePtr>,
    transfers: P2pOwner<DevicePtr>,
    rma_client: Option<Arc<RmaClient>>,
    /// The number of the latest collective. Each replay counts.
    calls: u64,
}

impl<'a> ProxyThread<'a> {
    fn new(
        net: &'a Arc<Net>,
        node_group: Arc<NodeGroup>,
        local_rank: usize,
        queue: &'a ProxyQueue,
        rma_client: Option<Arc<RmaClient>>,
    ) -> Result<Self> {
        let link = NetLink::on_device(net.clone(), queue.proxy_kernel.clone());
        let transfers =
            P2pOwner::new(link, (node_group.control.clone(), local_rank), Some(net.clone()), true)?;
        let collectives = Collectives::on_device(net.clone(), node_group, queue.proxy_kernel.clone())?;
        Ok(Self { net, local_rank, queue, collectives, transfers, rma_client, calls: 0 })
    }

    /// An error has failed the communicator.
    fn run(&mut self, proxy_op: &ProxyOp) -> Result<Protocol> {
        match proxy_op {
            ProxyOp::Collective(request, key) => {
                self.calls += 1;
                self.net.control().note(
                    self.local_rank,
                    CallName { on_gpu: true, number: self.calls },
                    &request.call,
                );
                return self.collectives.run(request, self.calls, *key);
            }
            ProxyOp::Transfers(requests) => {
                let posted =
                    Vec::from_iter(requests.iter().map(|request| self.transfers.post(request.clone())));
                self.transfers.wait_all(&Vec::from_iter(posted.iter().flatten().copied()));
                posted
                    .into_iter()
                    .map(|id| self.transfers.finish(id?).map(drop))
                    .fold(Ok(()), Result::and)?;
            }
            ProxyOp::RmaOp { remote, is_pageable } => {
                let rma_client = self
                    .rma_client
                    .as_ref()
                    .ok_or_else(|| Error::usage("this rank has no heap across hosts"))?;
                // SAFETY: whoever launched its kernel has lent its memory until that ends.
                unsafe { rma_client.send(remote, (!is_pageable).then_some(&*self.queue.proxy_kernel)) }?;
            }
        }
        Ok(Protocol::Staged)
    }
}

impl Drop for ProxyThread<'_> {
    /// Peers must hear why before they find their connections closed, and UCX must let go of the buffers before the queue ends the call.
    fn drop(&mut self) {
        self.transfers.close();
        self.collectives.close();
    }
}
