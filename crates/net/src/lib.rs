//! Tutti's engine for calls across hosts. It is internal to Tutti, and its API may change in any release.
//!
//! Data goes over connections, each of which runs on a transport: shared memory within a host, and UCX or TCP between hosts.
//! [`Collectives`] runs the planning crate's schedules over one set of connections, [`NetLink`] carries sends and receives over others, and
//! [`RmaClient`] reaches the heaps of other hosts. Another engine makes every copy and reduction, as a [`MemoryOps`](tutti_base::op::MemoryOps).

#![expect(missing_docs, reason = "an internal item has a comment only where its name does not say enough")]

mod buffer_sizes;
mod collectives;
mod connection;
mod connections;
mod link;
mod rma;
mod transport;

pub use collectives::Collectives;
pub use rma::{Part, RmaClient};
use tutti_base::Result;
use tutti_base::settings::{Network, Settings};
use tutti_control::cluster::{Interface, Net};

use transport::ucx;

pub use buffer_sizes::buffer_sizes;
pub use link::NetLink;

/// What this host would use to reach others.
pub fn diagnose() -> Result<String> {
    let Interface { name, ip } = Interface::choose(None)?;
    let network =
        ucx::Context::get(&name, None).map_or_else(|why| format!("tcp, as {why}"), |_| "ucx".to_owned());
    Ok(format!("{name} ({ip}), unless another reaches the rendezvous, over {network}"))
}

/// Whether this rank can use UCX beside the named interface. If it must and cannot, that is an error.
pub fn offers_ucx(interface: &str, settings: &Settings) -> Result<bool> {
    match settings.network {
        Some(Network::Ucx) => ucx::Context::get(interface, settings.network).map(|_| true),
        Some(_) => Ok(false),
        None => Ok(ucx::Context::get(interface, None).is_ok()),
    }
}

fn ucx_context(net: &Net) -> Result<ucx::Context> {
    ucx::Context::get(&net.bind_address.interface.name, net.settings.network)
}

/// Whether UCX is to be given GPU memory. Without RDMA it would only copy that, by CUDA calls that can be held up.
fn takes_gpu_memory(net: &Net) -> bool {
    let takes_it =
        |context: ucx::Context| net.settings.gpu_direct.unwrap_or(context.has_rdma) && context.accepts_cuda();
    net.network == Network::Ucx && ucx_context(net).is_ok_and(takes_it)
}
