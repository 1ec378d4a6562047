//! Tutti's engine for calls across hosts. It is internal to Tutti, and its API may change in any release.
//!
//! Data goes over connections, each of which runs on a transport: UCX or TCP. None joins two ranks of one host.
//! [`Collectives`] runs the planning crate's schedules over one set of connections, [`NetLink`] carries sends and receives over others, and
//! [`RmaClient`] reaches the heaps of other hosts. Another engine makes every copy and reduction, as a [`MemoryOps`](tutti_base::op::MemoryOps).

#![expect(missing_docs, reason = "an internal item has a comment only where its name does not say enough")]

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

use std::path::Path;
use transport::ucx;
use tutti_base::op::{DevicePtr, PciAddress, Ptr};

pub use link::NetLink;
pub use transport::bounce::buffer_sizes;

/// What this host would use to reach others.
pub fn diagnose() -> Result<String> {
    let Interface { name, ip } = Interface::choose(None)?;
    let network = ucx::Context::get(&name, None, None)
        .map_or_else(|why| format!("tcp, as {why}"), |_| "ucx".to_owned());
    Ok(format!("{name} ({ip}), unless another reaches the rendezvous, over {network}"))
}

/// Whether this rank can use UCX beside the named interface. If it must and cannot, that is an error.
pub fn offers_ucx(interface: &str, settings: &Settings) -> Result<bool> {
    match settings.network {
        Some(Network::Ucx) => ucx::Context::get(interface, settings.network, None).map(|_| true),
        Some(_) => Ok(false),
        None => Ok(ucx::Context::get(interface, None, None).is_ok()),
    }
}

/// That for host memory, or for a GPU's.
fn ucx_context(net: &Net, gpu: Option<PciAddress>) -> Result<ucx::Context> {
    let card = gpu.and_then(|gpu| ucx::nearest_card(Path::new("/sys"), gpu, net.topology.local_rank(net.me)));
    ucx::Context::get(&net.bind_address.interface.name, net.settings.network, card.as_deref())
}

/// Whether to try GPUDirect RDMA. Without a card UCX would only copy GPU memory, by CUDA calls that can be held up.
pub fn wants_gpu_direct(net: &Net) -> bool {
    let wants_it = |context: ucx::Context| net.settings.gpu_direct.unwrap_or(context.has_rdma);
    net.network == Network::Ucx && ucx_context(net, None).is_ok_and(wants_it)
}

/// Sends GPU memory from this rank to itself, through the card that is nearest to it.
///
/// # Safety
/// Both places must be lent for so many bytes.
pub unsafe fn loop_back(
    net: &Net,
    gpu: Option<PciAddress>,
    [from, to]: [DevicePtr; 2],
    bytes: usize,
) -> Result<()> {
    let context = ucx_context(net, gpu)?;
    context.check_takes_gpu_memory()?;
    // SAFETY: passed on.
    unsafe { ucx::loop_back(context, &(from.addr()..from.addr() + bytes), &(to.addr()..to.addr() + bytes)) }
}
