//! What attaching does only on AMD's GPUs: it refuses what they do not get, and tests the ordering that the protocols rest on.

use std::sync::Once;
use std::time::Duration;

use tutti_base::log::log;
use tutti_base::settings::Settings;
use tutti_base::{Error, ErrorKind, Result};
use tutti_control::bootstrap::Bootstrap;
use tutti_hal::{PrivateStream, Vendor};
use tutti_plan::Protocol;

use crate::abi::OrderingProbe;
use crate::compile::{self, Kernel, THREADS, Variant};
use crate::topology::Topology;
use crate::window::Window;

/// How long the test waits for a flag. The peers' kernels may have to queue first.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) fn check_settings(settings: &Settings) -> Result<()> {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        log!(WARN, "the back end for AMD GPUs is experimental, and has never run on hardware; `tutti check` verifies it on this machine")
    });
    if settings.overrides.protocol == Some(Protocol::Direct) {
        Vendor::Amd.must_be_nvidia("the direct protocol")?;
    }
    if settings.multicast { Vendor::Amd.must_be_nvidia("multicast") } else { Ok(()) }
}

/// What [`test_ordering`] uses of each part.
pub(crate) fn test_bytes(ranks: usize) -> usize {
    128 + 2 * ranks * THREADS as usize * 16
}

/// Has every pair of GPUs pass data and flags through a new window, while their kernels run.
///
/// All ranks call this together, and leaders pass the window. It fails on all or on none, and leaves the parts' starts dirty.
pub(crate) fn test_ordering(
    bootstrap: &mut Bootstrap,
    topology: &Topology,
    window: Option<&Window>,
) -> Result<()> {
    let (me, control) = (bootstrap.rank, bootstrap.node_group.control.clone());
    let players =
        Vec::from_iter((0..topology.info.len()).filter(|rank| topology.sharers(*rank).next() == Some(*rank)));
    if players.len() < 2 {
        return Ok(());
    }
    let places = bootstrap.share(Ok(window.map(|window| window.places(topology.info.len()))))?;
    let device = topology.device_of(me)?;
    let kernel = compile::load(device, &[(Kernel::OrderingProbe, Variant::Plain)], compile::Fit::ANY);
    let (kernel, stream) =
        bootstrap.agree(kernel.and_then(|kernels| Ok((kernels[0], PrivateStream::new(device)?))))?;
    let play = |place: usize| {
        let probe = OrderingProbe {
            start: places.start,
            stride: places.stride,
            nanoseconds: PATIENCE.as_nanos() as u64,
            me: place as u32,
            players: players.len() as u32,
            ranks: std::array::from_fn(|at| players.get(at).map_or(0, |rank| *rank as u8)),
        };
        // SAFETY: the leader holds the window until all ranks have agreed, and the kernel ends by itself.
        unsafe { tutti_hal::launch(device, kernel, [1, 1], stream.handle(), [(&raw const probe).cast()]) }?;
        let [peer, fault, ..] = stream.read::<u64>(places.parts[me], 4 * PATIENCE)?.to_le_bytes();
        let what = match fault {
            0 => return Ok(()),
            1 => "saw a flag before the data that was written ahead of it",
            _ => "did not see, while its kernel ran, a flag that was written",
        };
        let peer = control.name(usize::from(peer) % topology.info.len());
        let message = format!(
            "the self-test of memory ordering failed: its GPU {what} by that of rank {peer}, so results could be wrong; \
             NCCL_P2P_DISABLE=1 sends calls through host memory"
        );
        Err(Error::new(ErrorKind::System, message))
    };
    let verdict = players.iter().position(|rank| *rank == me).map_or(Ok(()), play);
    bootstrap.agree(verdict)
}
