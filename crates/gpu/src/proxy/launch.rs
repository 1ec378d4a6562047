//! Placing a proxy kernel on a stream, and telling the proxy what it stands for.

use std::sync::Arc;

use tutti_base::Result;
use tutti_base::op::{DeviceRequest, RegistrationKey};
use tutti_base::sync::lock;
use tutti_hal::Stream;
use tutti_plan::{Call, Collective, Placement, Protocol};

use super::queue::ProxyEntry;
use super::{Proxy, ProxyOp};
use crate::GpuRank;
use crate::abi::DeviceOp;
use crate::launch::{EnqueuedOp, custom_kernels};
use crate::validate::ValidatedOp;

/// A kernel gets a block for so many bytes. With only one, the proxy need not wait between commands.
const BLOCK_BYTES: usize = 64 << 10;

impl ProxyOp {
    fn bytes(&self) -> usize {
        let of_request =
            |request: &DeviceRequest| request.buffers().map(ExactSizeIterator::len).max().unwrap_or(0);
        match self {
            // A rank may have no buffer, and still pass data on.
            Self::Collective(request, _) => of_request(request).max(request.call.shard_bytes() as usize),
            Self::Transfers(requests) => requests.iter().map(of_request).sum(),
            Self::RmaOp { remote, .. } => remote.rma_op.count * remote.rma_op.element_bytes,
        }
    }
}

impl Proxy {
    pub(crate) fn launch_collective(&self, op: &ValidatedOp<'_>) -> Result<(Protocol, Placement)> {
        let mut key = RegistrationKey::default();
        self.launch_alone(op, |pending| {
            let windows = pending.state.windows.key(&op.request.input, &op.request.output);
            key = windows.filter(|_| op.rank.shared.tuning.direct).unwrap_or_default();
            ProxyOp::Collective(op.request.clone(), key)
        })?;
        Ok((if key.id == 0 { Protocol::Staged } else { Protocol::Direct }, Placement::OwnGpu))
    }

    /// They have been counted, and `stream` follows their streams.
    pub(crate) fn launch_transfers(
        &self,
        pending: &EnqueuedOp<'_>,
        requests: Vec<DeviceRequest>,
        stream: Stream,
    ) -> Result<()> {
        self.launch(pending, ProxyOp::Transfers(requests), stream)
    }

    /// # Safety
    /// The RMA operation's own memory must be within the GPU's reach, and outlast the call.
    pub(crate) unsafe fn launch_rma_op(
        &self,
        rank: &GpuRank,
        proxy_op: ProxyOp,
        stream: Stream,
        may_capture: bool,
    ) -> Result<()> {
        let request = DeviceRequest::without_buffers(Call::untyped(Collective::Barrier, 0));
        self.launch_alone(&ValidatedOp { rank, request, stream, may_capture }, |_| proxy_op)
    }

    fn launch_alone(
        &self,
        op: &ValidatedOp<'_>,
        describe: impl FnOnce(&EnqueuedOp<'_>) -> ProxyOp,
    ) -> Result<()> {
        let _current = op.rank.device.enter()?;
        let mut pending = op.open()?;
        let proxy_op = describe(&pending);
        let followed = pending.follow_across_hosts(matches!(proxy_op, ProxyOp::Collective(..)));
        let launched = followed.and_then(|()| self.launch(&pending, proxy_op, op.stream));
        launched
            .and_then(|()| pending.mark())
            .and_then(|event| pending.ends_at(event))
            .map_err(|error| pending.fail(error))
    }

    fn launch(&self, pending: &EnqueuedOp<'_>, proxy_op: ProxyOp, stream: Stream) -> Result<()> {
        let ValidatedOp { rank, request, .. } = pending.op;
        let blocks = proxy_op.bytes().div_ceil(BLOCK_BYTES).clamp(1, self.most_blocks);
        let proxy_entry = Arc::new(ProxyEntry {
            proxy_op,
            blocks,
            number: pending.name().number,
            _proxy_kernel: self.proxy_kernel.clone(),
        });
        pending.capture.map(|capture| capture.keep(rank.device, proxy_entry.clone())).transpose()?;
        let proxy_argument = {
            let mut pending_ops = lock(&self.proxy_state.pending_ops);
            pending_ops.booked += 1;
            let number = pending_ops.booked;
            if pending.capture.is_none() {
                pending_ops.once.insert(number, proxy_entry);
            } else {
                if pending_ops.in_graphs.len() == pending_ops.in_graphs.capacity() {
                    pending_ops.in_graphs.retain(|_, proxy_entry| proxy_entry.strong_count() > 0);
                }
                pending_ops.in_graphs.insert(number, Arc::downgrade(&proxy_entry));
            }
            self.proxy_kernel.proxy_argument(number, pending.name().number)
        };
        self.proxy.unpark();
        let kernel = custom_kernels(request).map_or(self.kernel, |kernels| kernels.rank);
        let how = DeviceOp::new(request, 0);
        let arguments = [
            (&raw const rank.shared.comm).cast(),
            (&raw const proxy_argument).cast(),
            (&raw const how).cast(),
        ];
        // SAFETY: the proxy hands the kernel only what the call has lent, and the rank or the graph holds the proxy kernel's memory.
        unsafe { tutti_hal::launch(rank.device, kernel, [blocks as u32, 1], stream, arguments) }
    }
}
