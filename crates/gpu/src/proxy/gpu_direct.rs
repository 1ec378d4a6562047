//! Bounce buffers in GPU memory, which are used only once real bytes have passed through the network card in them.

use tutti_base::log::log;
use tutti_base::op::{DevicePtr, PciAddress, Ptr};
use tutti_base::{Error, Result};
use tutti_hal::PrivateStream;

use crate::{GpuRank, Shareable};

/// Sends so many bytes from the first place to the second, through the card that is nearest to a GPU.
pub type LoopBack<'a> = &'a dyn Fn(Option<PciAddress>, [DevicePtr; 2], usize) -> Result<()>;

const MESSAGE: usize = 256 << 10;

/// Returns so many bytes of such buffers, or logs why there are none.
pub(super) fn prove(rank: &GpuRank, bytes: usize, loop_back: LoopBack<'_>) -> Option<Shareable> {
    let tried = try_out(rank, bytes, loop_back);
    match &tried {
        Ok(_) => log!(INFO, "rank {} uses GPUDirect RDMA", rank.name()),
        Err(why) => log!(WARN, "rank {} reaches the network through host memory, because {why}", rank.name()),
    }
    tried.ok()
}

fn try_out(rank: &GpuRank, bytes: usize, loop_back: LoopBack<'_>) -> Result<Shareable> {
    const PATTERN: u32 = 0x5a17_c3e9;
    let _current = rank.device.enter_beside_captures()?;
    let buffers = Shareable::new(rank.device.ordinal, bytes.max(2 * MESSAGE))?;
    let from = DevicePtr::new(buffers.start());
    let (to, stream) = (from + MESSAGE, PrivateStream::new(rank.device)?);
    // SAFETY: both places lie in the buffers, and are waited for.
    unsafe { stream.set_words(from, 4, MESSAGE / 4, PATTERN).and(stream.zero(to, MESSAGE)) }?;
    stream.finish(rank.timeout)?;
    loop_back(rank.device.pci_address, [from, to], MESSAGE)?;
    let mut found = vec![0u32; MESSAGE / 4];
    // SAFETY: the vector has room, and the copy is waited for.
    unsafe { stream.handle().copy(rank.device, found.as_mut_ptr().expose_provenance(), to.addr(), MESSAGE) }?;
    stream.finish(rank.timeout)?;
    if found.iter().any(|word| *word != PATTERN) {
        return Err(Error::unavailable("the network card's writes did not reach the GPU"));
    }
    Ok(buffers)
}
