//! Windows for AMD's GPUs. Their ordinary memory is not coherent between GPUs while a kernel runs, so each part is uncached. That can
//! only be shared by an IPC handle, which lands at any address, so kernels find the parts in a table.

use std::sync::Arc;

use tutti_base::op::{DevicePtr, Ptr};
use tutti_base::settings::USUAL_TIMEOUT;
use tutti_base::{Error, Result};
use tutti_control::bootstrap::Bootstrap;
use tutti_hal::PrivateStream;
use tutti_hal::ipc::{IpcHandle, Opened};
use tutti_hal::memory::Plain;

use crate::process_registry::DroppedWhenIdle;
use crate::topology::Topology;

pub(crate) struct AddressTable {
    pub(crate) parts: Vec<DevicePtr>,
    /// The same list, on the GPU of the process's first rank.
    pub(crate) on_gpu: DroppedWhenIdle<Plain>,
    _own: Arc<Vec<Option<DroppedWhenIdle<Plain>>>>,
    _opened: Vec<DroppedWhenIdle<Opened>>,
}

impl AddressTable {
    /// All ranks call this together, and the leader of each process gets the table.
    pub(crate) fn new(bootstrap: &mut Bootstrap, topology: &Topology, bytes: usize) -> Result<Option<Self>> {
        let (me, members) = (bootstrap.rank, bootstrap.node_group.member_list.clone());
        let device = topology.device_of(me)?;
        let allocate = |rank| {
            let is_here = members.ranks_of_process(me).any(|here| here == rank);
            is_here
                .then(|| Plain::uncached(topology.device_of(rank)?, bytes).map(DroppedWhenIdle::new))
                .transpose()
        };
        let own =
            bootstrap.is_leader().then(|| (0..members.size()).map(allocate).collect::<Result<Vec<_>>>());
        let own = bootstrap.share(own.transpose())?;
        let exported = own[me].as_ref().filter(|_| !bootstrap.node_group.is_one_process());
        let handles = bootstrap
            .all_gather(exported.map_or(Ok([0; 8]), |part| {
                IpcHandle::of(device, part.start.addr()).map(|handle| handle.0)
            }))?;

        let complete = || {
            let (mut parts, mut opened) = (Vec::new(), Vec::new());
            for (part, handle) in own.iter().zip(handles) {
                match part {
                    Some(part) => parts.push(part.start),
                    None => {
                        let part = DroppedWhenIdle::new(IpcHandle(handle).open(device)?);
                        parts.push(DevicePtr::new(part.start));
                        opened.push(part);
                    }
                }
            }
            let on_gpu = DroppedWhenIdle::new(Plain::new(device, size_of_val(&parts[..]))?);
            // SAFETY: the memory is new, and has room for the list.
            unsafe { PrivateStream::new(device)?.write(on_gpu.start, &parts, USUAL_TIMEOUT) }?;
            Ok::<_, Error>(Self { parts, on_gpu, _own: own.clone(), _opened: opened })
        };
        let table = bootstrap.is_leader().then(complete).transpose();
        bootstrap.agree(table)
    }
}
