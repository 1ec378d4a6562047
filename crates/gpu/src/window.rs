//! Memory with a part for every rank, in one range of addresses, so that a kernel finds any peer's part by
//! arithmetic. Scratch and symmetric allocations are both windows. On AMD's GPUs the parts lie apart, in an [`AddressTable`].

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Mutex;
use std::time::Duration;

use crate::abi::MulticastView;
use crate::multicast::Multicast;
use tutti_base::op::{DevicePtr, Ptr};
use tutti_base::sync::lock;
use tutti_base::{Error, Result};
use tutti_control::bootstrap::{self, Bootstrap};
use tutti_hal::memory::{Physical, Plain, Reservation};
use tutti_hal::{Device, PrivateStream};

use crate::address_table::AddressTable;
use crate::process_registry::{DroppedWhenIdle, HostRegistration};
use crate::topology::Topology;

pub(crate) struct Window {
    pub(crate) addresses: Range<usize>,
    pub(crate) stride: usize,
    /// The offsets in each part whose memory can be [released](Self::release) by itself.
    pub(crate) releasable: Range<usize>,
    /// Whether every rank's GPU can use all parts.
    is_open: bool,
    /// It is unbound before the memory goes.
    pub(crate) multicast: Option<Multicast>,
    backing: Backing,
}

/// The size of each rank's part, and of its start that is never released.
#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    pub(crate) bytes: usize,
    pub(crate) kept: usize,
}

impl Sizes {
    pub(crate) fn kept_whole(bytes: usize) -> Self {
        Self { bytes, kept: bytes }
    }
}

enum Backing {
    Device(Mutex<Reservation>),
    Host(#[expect(dead_code, reason = "held only to keep the memory")] HostRegistration),
    Apart(AddressTable),
    /// One rank's part alone, with a stride of 0.
    Own(#[expect(dead_code, reason = "held only to keep the memory")] DroppedWhenIdle<Plain>),
}

/// Where a window's parts are.
pub(crate) struct Places {
    /// These two are for `part_of` in `access.cuh`.
    pub(crate) start: DevicePtr,
    pub(crate) stride: usize,
    pub(crate) parts: Vec<DevicePtr>,
}

impl Window {
    fn new(addresses: Range<usize>, stride: usize, backing: Backing) -> Self {
        Self { addresses, stride, releasable: 0..0, is_open: true, multicast: None, backing }
    }

    /// Like [`Self::on_devices`], for scratch on AMD's GPUs.
    pub(crate) fn uncached(
        bootstrap: &mut Bootstrap,
        topology: &Topology,
        bytes: usize,
    ) -> Result<Option<Self>> {
        let stride = bytes.next_multiple_of(topology.granularity());
        Ok(AddressTable::new(bootstrap, topology, stride)?
            .map(|table| Self::new(0..0, stride, Backing::Apart(table))))
    }

    /// One that has only this rank's part, which no peer can reach.
    pub(crate) fn own(device: &'static Device, bytes: usize) -> Result<Self> {
        let memory = DroppedWhenIdle::new(Plain::new(device, bytes.max(1))?);
        Ok(Self::new(memory.start.addr()..memory.start.addr() + bytes.max(1), 0, Backing::Own(memory)))
    }

    /// Puts each rank's part on its own GPU. With `open`, every rank's GPU can use all parts.
    ///
    /// All ranks call this together, and the leader of each process gets the window.
    pub(crate) fn on_devices(
        bootstrap: &mut Bootstrap,
        topology: &Topology,
        Sizes { bytes, kept }: Sizes,
        open: bool,
    ) -> Result<Option<Self>> {
        let stride = bytes.max(1).checked_next_multiple_of(topology.granularity());
        let stride = stride.filter(|stride| stride.checked_mul(bootstrap.node_group.size()).is_some());
        let stride =
            stride.ok_or_else(|| Error::argument(format!("{bytes} bytes for each rank is too much")))?;
        let releasable = kept.max(1).next_multiple_of(topology.granularity())..stride;
        let window = Self::reserve(bootstrap, topology, stride)?;
        let window = window.map(|window| Self { releasable: releasable.clone(), is_open: open, ..window });
        for offsets in [0..releasable.start, releasable] {
            let sizes = &vec![offsets.len(); bootstrap.node_group.size()];
            let part_of = |_, device, shareable| Physical::new(device, offsets.len(), shareable);
            Parts { offset: offsets.start, sizes, part_of: &part_of, open }.map(
                window.as_ref(),
                bootstrap,
                topology,
            )?;
        }
        Ok(window)
    }

    /// Like [`Self::on_devices`], of memory that each rank has already: the whole of the allocation that its `buffer` lies in.
    /// Returns where that starts too, and whether every part is whole.
    pub(crate) fn of_buffers(
        bootstrap: &mut Bootstrap,
        topology: &Topology,
        buffer: Range<usize>,
    ) -> Result<(Option<Self>, usize, bool)> {
        let all = Allocations::all_to_all(bootstrap, topology, buffer)?;
        let stride = all.sizes.iter().max().map_or(0, |most| most.next_multiple_of(topology.granularity()));
        let window = Self::reserve(bootstrap, topology, stride)?;
        all.map(window.as_ref(), 0, bootstrap, topology)?;
        Ok((window, all.starts[bootstrap.rank], all.sizes.iter().all(|bytes| *bytes == stride)))
    }

    /// A window with `stride` addresses for every rank, and no memory yet. The leader of each process gets it.
    pub(crate) fn reserve(
        bootstrap: &mut Bootstrap,
        topology: &Topology,
        stride: usize,
    ) -> Result<Option<Self>> {
        let reserve = || {
            let all =
                Reservation::new(topology.device_of(bootstrap.rank)?, stride * bootstrap.node_group.size())?;
            Ok(Self::new(all.addresses.clone(), stride, Backing::Device(Mutex::new(all))))
        };
        bootstrap.agree(bootstrap.is_leader().then(reserve).transpose())
    }

    /// Puts memory behind these offsets of each rank's part, or leaves all as it was. All ranks call this together.
    pub(crate) fn extend(
        &self,
        bootstrap: &mut Bootstrap,
        topology: &Topology,
        offsets: Range<usize>,
    ) -> Result<()> {
        let sizes = vec![offsets.len(); bootstrap.node_group.size()];
        let window = bootstrap.is_leader().then_some(self);
        let part_of = |_, device, shareable| Physical::new(device, offsets.len(), shareable);
        Parts { offset: offsets.start, sizes: &sizes, part_of: &part_of, open: self.is_open }
            .map(window, bootstrap, topology)
    }

    /// Like [`Self::extend`], with a `buffer` of each rank's that is one whole allocation.
    pub(crate) fn extend_with(
        &self,
        bootstrap: &mut Bootstrap,
        topology: &Topology,
        offset: usize,
        buffer: Range<usize>,
    ) -> Result<()> {
        let all = Allocations::all_to_all(bootstrap, topology, buffer.clone())?;
        let is_whole =
            (all.starts[bootstrap.rank], all.sizes[bootstrap.rank]) == (buffer.start, buffer.len());
        bootstrap.agree(if is_whole {
            Ok(())
        } else {
            Err(Error::argument("the buffer is only a part of its allocation"))
        })?;
        all.map(bootstrap.is_leader().then_some(self), offset, bootstrap, topology)
    }

    /// Takes the memory from behind these offsets of all parts, for this process. It must have been mapped by itself, and not be in use.
    pub(crate) fn release(&self, offsets: Range<usize>) {
        if let Backing::Device(reservation) = &self.backing {
            lock(reservation).unmap(|at| offsets.contains(&(at % self.stride)));
        }
    }

    /// Those of one part.
    pub(crate) fn bytes_on_gpu(&self) -> usize {
        if let Backing::Host(_) = self.backing { 0 } else { self.stride }
    }

    /// Like [`Self::on_devices`], in pinned host memory, which any GPU can use.
    pub(crate) fn on_host(
        bootstrap: &mut Bootstrap,
        device: &'static Device,
        bytes: usize,
    ) -> Result<Option<Self>> {
        let pin = |window: bootstrap::Window| {
            let bytes = window.addresses().len();
            let stride = window.stride;
            let pin = HostRegistration::new(device, window.mapping.into(), bytes)?;
            Ok(Self::new(pin.start.addr()..pin.start.addr() + bytes, stride, Backing::Host(pin)))
        };
        let pinned = bootstrap.map_window(bytes)?.map(pin).transpose();
        bootstrap.agree(pinned)
    }

    /// It is all zeros if the window is not bound to a switch.
    pub(crate) fn multicast_view(&self) -> MulticastView {
        let view = |multicast: &Multicast| MulticastView {
            shift: multicast.start().addr().wrapping_sub(self.addresses.start),
            stride: self.stride,
        };
        self.multicast.as_ref().map_or_else(MulticastView::default, view)
    }

    pub(crate) fn part(&self, rank: usize) -> DevicePtr {
        match &self.backing {
            Backing::Apart(table) => table.parts[rank],
            _ => DevicePtr::new(self.addresses.start) + rank * self.stride,
        }
    }

    pub(crate) fn places(&self, ranks: usize) -> Places {
        let (start, stride) = match &self.backing {
            Backing::Apart(table) => (table.on_gpu.start, 0),
            _ => (self.part(0), self.stride),
        };
        Places { start, stride, parts: (0..ranks).map(|rank| self.part(rank)).collect() }
    }

    /// Zeroes the first `bytes` of a rank's part, which nobody uses yet, lets `more` fill in the rest, and waits.
    pub(crate) fn prepare(
        &self,
        (rank, device): (usize, &'static Device),
        bytes: usize,
        time: Duration,
        more: impl FnOnce(&PrivateStream) -> Result<()>,
    ) -> Result<()> {
        let stream = PrivateStream::new(device)?;
        // SAFETY: the bytes lie in the rank's own part.
        unsafe { stream.zero(self.part(rank), bytes.max(1)) }?;
        more(&stream)?;
        stream.finish(time)
    }
}

/// An allocation of virtual memory of each rank's, at the addresses of that rank's process.
struct Allocations {
    starts: Vec<usize>,
    sizes: Vec<usize>,
}

impl Allocations {
    /// Those that the ranks' buffers lie in.
    fn all_to_all(bootstrap: &mut Bootstrap, topology: &Topology, buffer: Range<usize>) -> Result<Self> {
        let own = topology
            .device_of(bootstrap.rank)
            .and_then(|device| {
                Physical::at(device, buffer.start)
                    .map_err(|error| error.about("the buffer is not from cuMemCreate"))
            })
            .and_then(|(_, whole)| {
                if buffer.end > whole.end {
                    return Err(Error::unavailable("the buffer spans several allocations"));
                }
                Ok([whole.start, whole.len()])
            });
        let (starts, sizes) = bootstrap.all_gather(own)?.into_iter().map(<(_, _)>::from).unzip();
        Ok(Self { starts, sizes })
    }

    fn map(
        &self,
        window: Option<&Window>,
        offset: usize,
        bootstrap: &mut Bootstrap,
        topology: &Topology,
    ) -> Result<()> {
        let part_of =
            |rank: usize, device, _| Physical::at(device, self.starts[rank]).map(|(memory, _)| memory);
        Parts { offset, sizes: &self.sizes, part_of: &part_of, open: true }.map(window, bootstrap, topology)
    }
}

/// Memory to be mapped at one offset of every rank's part.
struct Parts<'a> {
    offset: usize,
    sizes: &'a [usize],
    /// Gives a leader each of its process's. It takes the rank, its GPU, and whether other processes will map it.
    part_of: &'a dyn Fn(usize, &'static Device, bool) -> Result<Physical>,
    open: bool,
}

impl Parts<'_> {
    /// Only leaders pass a window.
    fn map(&self, window: Option<&Window>, bootstrap: &mut Bootstrap, topology: &Topology) -> Result<()> {
        let mut reservation = window.and_then(|window| match &window.backing {
            Backing::Device(reservation) => Some(lock(reservation)),
            _ => None,
        });
        let mapped = self.map_into(reservation.as_deref_mut(), bootstrap, topology);
        drop(reservation);
        mapped.inspect_err(|_| window.iter().for_each(|window| window.release(self.offset..self.offset + 1)))
    }

    fn map_into(
        &self,
        mut reservation: Option<&mut Reservation>,
        bootstrap: &mut Bootstrap,
        topology: &Topology,
    ) -> Result<()> {
        let member_list = bootstrap.node_group.member_list.clone();
        let own = topology.device_of(bootstrap.rank)?;
        let users = topology.local_gpus();
        let has_memory = |rank: &usize| self.sizes[*rank] > 0;
        let shareable = self.open && !bootstrap.node_group.is_one_process();
        let map = |all: &mut Reservation, rank: usize, part: &Physical, users: &[usize]| {
            all.map(
                rank * (all.addresses.len() / member_list.size()) + self.offset,
                self.sizes[rank],
                part,
                users,
            )
        };

        let create = |all: &mut Reservation| {
            let parts = member_list.ranks_of_process(bootstrap.rank).filter(has_memory).map(|rank| {
                let device = topology.device_of(rank)?;
                let part = (self.part_of)(rank, device, shareable)?;
                map(
                    all,
                    rank,
                    &part,
                    if self.open { &users } else { std::slice::from_ref(&device.ordinal) },
                )?;
                Ok((rank, shareable.then(|| part.export()).transpose()?))
            });
            parts.collect::<Result<Vec<_>>>()
        };
        let created = reservation.as_deref_mut().map(create).transpose();
        let parts = bootstrap.agree(created)?;

        let mut received = Vec::new();
        for owner in (0..member_list.size()).filter(|rank| shareable && has_memory(rank)) {
            let part =
                parts.iter().flatten().find(|(rank, _)| *rank == owner).and_then(|(_, part)| part.as_ref());
            received.extend(bootstrap.pass(owner, part.map(AsFd::as_fd))?.map(|part| (owner, part)));
        }
        let import = |all: &mut Reservation| {
            received
                .iter()
                .try_for_each(|(owner, part)| map(all, *owner, &Physical::import(own, part.as_fd())?, &users))
        };
        let imported = reservation.map_or(Ok(()), import);
        bootstrap.agree(imported)
    }
}
