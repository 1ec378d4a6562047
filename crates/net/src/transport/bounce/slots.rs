//! Where the bounce buffers of each peer lie.

use tutti_base::op::{BufferSizes, DevicePtr, Direction, MemoryOps, PACKED};
use tutti_base::{Error, Result};
use tutti_control::cluster::Net;
use tutti_plan::hosts::{HostTopology, InterNodeSchedule};

/// For bodies in bulk, in each direction. One more serves the stream.
pub(super) const BULK_SLOTS: usize = 8;
const SLOTS: usize = 2 * (BULK_SLOTS + 1);
const LARGEST: usize = 256 << 10;

/// Those of one peer.
#[derive(Clone, Copy)]
pub(crate) struct Slots {
    pub(super) start: usize,
    /// Of each. The peer has the same for this rank.
    pub(super) size: usize,
}

impl Slots {
    /// Most data goes between ranks with the same local rank, so each host has large slots for that one. Each rank has smaller ones.
    fn sizes(topology: &HostTopology) -> [usize; 2] {
        let share = |all: usize, among: usize, least| (all / among.next_power_of_two()).clamp(least, LARGEST);
        [share(2 << 20, topology.hosts(), 8 << 10), share(512 << 10, topology.ranks(), 1 << 10)]
    }

    pub(crate) fn of(topology: &HostTopology, me: usize, peer: usize) -> Self {
        let [large, small] = Self::sizes(topology);
        if topology.local_rank(peer) == topology.local_rank(me) {
            Self { start: SLOTS * topology.host_of(peer) * large, size: large }
        } else {
            Self { start: SLOTS * (topology.hosts() * large + peer * small), size: small }
        }
    }

    pub(super) fn offset(&self, direction: Direction, slot: usize) -> usize {
        self.start + (2 * slot + usize::from(direction.is_send())) * self.size
    }
}

/// How much memory a rank's GPU calls need.
pub fn buffer_sizes(net: &Net) -> BufferSizes {
    let (topology, ranks) = (&net.topology, net.size());
    let [large, small] = Slots::sizes(topology);
    let others = if topology.hosts() == ranks { 0 } else { ranks };
    BufferSizes {
        scratch: InterNodeSchedule::most_scratch(topology, net.me, &net.settings.chunk_sizes(true)) as usize,
        leaves: ranks.max(1024),
        list_buffer: PACKED.max(2 * ranks * size_of::<u64>()),
        bounces: SLOTS * (topology.hosts() * large + others * small),
    }
}

/// A rank's slots for itself, which no transport uses: their addresses on the host and in kernels, and their size.
fn own_buffers(device: &dyn MemoryOps<DevicePtr>, net: &Net) -> Result<(*mut u8, DevicePtr, usize)> {
    let buffers = device.device_buffers().ok_or_else(|| Error::usage("this memory has no bounce buffers"))?;
    let Slots { start, size } = Slots::of(&net.topology, net.me, net.me);
    Ok(((buffers.on_host + start).as_ptr(), buffers.on_device + start, SLOTS * size))
}

/// Copies GPU memory to the host.
///
/// # Safety
/// `from` must be lent for the length of `to`.
pub(crate) unsafe fn download(
    device: &dyn MemoryOps<DevicePtr>,
    net: &Net,
    from: DevicePtr,
    to: &mut [u8],
) -> Result<()> {
    let (on_host, in_kernels, size) = own_buffers(device, net)?;
    for (index, part) in to.chunks_mut(size).enumerate() {
        device.order()?;
        // SAFETY: the buffers are this thread's while no command is open, and the part fits.
        unsafe {
            device.copy(from + index * size, in_kernels, part.len()).and_then(|_| device.wait())?;
            on_host.copy_to_nonoverlapping(part.as_mut_ptr(), part.len());
        }
    }
    Ok(())
}

/// Copies host memory to the GPU, where it is in place for the proxy kernel's end.
///
/// # Safety
/// `to` must be lent for the length of `from`, until that kernel has ended.
pub(crate) unsafe fn upload(
    device: &dyn MemoryOps<DevicePtr>,
    net: &Net,
    from: &[u8],
    to: DevicePtr,
) -> Result<()> {
    let (on_host, in_kernels, size) = own_buffers(device, net)?;
    for (index, part) in from.chunks(size).enumerate() {
        device.wait()?;
        // SAFETY: as in `download`.
        unsafe {
            part.as_ptr().copy_to_nonoverlapping(on_host, part.len());
            device.copy(in_kernels, to + index * size, part.len())?;
        }
    }
    Ok(())
}
