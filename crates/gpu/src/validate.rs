//! The checks that can refuse a GPU call, and its choice of a way to be launched.

use std::ops::Range;

use tutti_base::op::DeviceRequest;
use tutti_base::op::{Matching, Operand};
use tutti_base::{Error, Result};
use tutti_hal::pointer;
use tutti_hal::{Capture, Stream};
use tutti_plan::{Placement, Protocol};

use crate::shared_gpu::colocated;
use crate::{GpuRank, group};

/// A call whose buffers have been checked.
pub struct ValidatedOp<'a> {
    pub(crate) rank: &'a GpuRank,
    pub(crate) request: DeviceRequest,
    pub(crate) stream: Stream,
    pub(crate) may_capture: bool,
}

impl GpuRank {
    /// Checks that a buffer is memory that this rank's kernels can use, and returns its addresses in them.
    #[inline]
    pub(crate) fn locate(
        &self,
        call: &dyn std::fmt::Display,
        name: &str,
        buffer: &Range<usize>,
    ) -> Result<Range<usize>> {
        if buffer.is_empty() {
            return Ok(buffer.clone());
        }
        let pointer = pointer::inspect(self.device, buffer.start)?;
        let flaw = if !pointer.is_known {
            "is not GPU memory; pass a device pointer, or make a host call"
        } else if pointer.on_device == 0 {
            "is not memory that this rank's GPU can reach; allocate it on that GPU"
        } else if buffer.end > pointer.end && !pointer::inspect(self.device, buffer.end - 1)?.is_known {
            "runs past the end of its allocation; the count is in elements"
        } else {
            return Ok(pointer.on_device..pointer.on_device + buffer.len());
        };
        Err(Error::refusal(call, self.name(), format!("the {name} at {:#x} {flaw}", buffer.start)))
    }

    /// Makes the checks that need the driver.
    #[inline]
    pub fn validate(
        &self,
        request: DeviceRequest,
        stream: Stream,
        may_capture: bool,
    ) -> Result<ValidatedOp<'_>> {
        let _current = self.device.enter()?;
        let mut request = request.into_request();
        if (Matching { is_synchronous: false, ..request.matching }) != Matching::default() {
            let why = "on a stream, transfers are matched in order; only the host has tags, any source and shorter messages";
            return Err(Error::refusal(request.call, self.name(), why));
        }
        let (call, is_in_place) = (&request.call, request.output == request.input);
        let names = if request.all_to_all().is_some() { ["list of counts"; 2] } else { ["input", "output"] };
        request.input = self.locate(call, names[0], &request.input)?;
        request.output =
            if is_in_place { request.input.clone() } else { self.locate(call, names[1], &request.output)? };
        if let Some(extras) = &mut request.extras {
            for (name, buffer) in ["input", "output"].into_iter().zip(
                extras
                    .all_to_all
                    .iter_mut()
                    .flat_map(|all_to_all| [&mut all_to_all.buffers.send, &mut all_to_all.buffers.receive]),
            ) {
                *buffer = self.locate(call, name, buffer)?;
            }
            match &mut extras.operand {
                Some(Operand::ScalarAt(at)) => {
                    *at = self.locate(call, "scalar", &(*at..*at + call.dtype.size()))?.start
                }
                Some(Operand::Code(code))
                    if code
                        .on_gpu
                        .as_ref()
                        .and_then(|kernels| kernels.downcast_ref())
                        .is_none_or(|kernels: &crate::Kernels| kernels.fit != self.fit()) =>
                {
                    let why = format!(
                        "`{}` was not made for this GPU and communicator; see `Operator::from_cuda`",
                        code.name
                    );
                    return Err(Error::refusal(call, self.name(), why));
                }
                _ => {}
            }
        }
        // SAFETY: these are the bytes that were lent, at the addresses that kernels use.
        let request = unsafe { DeviceRequest::new(request) };
        Ok(ValidatedOp { rank: self, request, stream, may_capture })
    }

    /// Makes a call outside any group, and returns the route that it takes if all goes as this rank hopes.
    #[inline]
    pub fn call(
        &self,
        request: DeviceRequest,
        stream: Stream,
        may_capture: bool,
    ) -> Result<(Protocol, Placement)> {
        let _range = tutti_base::log::range(&request.call);
        let _current = self.device.enter()?;
        let op = self.validate(request, stream, may_capture)?;
        if op.is_transfer() {
            let mut route = (Protocol::Direct, self.shared.placement);
            return group::launch_group(&[&op], &mut |_, taken| route = taken).map(|()| route);
        }
        if let Some(proxy) = self.proxy.get() {
            return proxy.launch_collective(&op);
        }
        let mut pending = op.open()?;
        if colocated::is_joint(&pending, &[])? {
            return colocated::launch_jointly(pending);
        }
        if !op.may_capture {
            let inputs = std::slice::from_ref(&op.request.input);
            self.colocated().check_inputs_are_own(self, &op.request.call, pending.next_number(), inputs)?;
        }
        pending.number().and_then(|launch| pending.launch_alone(launch))
    }
}

impl ValidatedOp<'_> {
    pub fn is_transfer(&self) -> bool {
        self.request.call.collective.is_transfer()
    }

    /// The local rank of a transfer's other end, unless that is on another host.
    #[inline]
    pub(crate) fn local_peer(&self) -> Option<usize> {
        self.rank.control().local_rank(self.request.call.root)
    }

    /// The capture that it would be in, unless it may not be.
    #[inline]
    pub(crate) fn capture(&self) -> Result<Option<Capture>> {
        match Capture::of(self.rank.device, self.stream)? {
            Some(_) if !self.may_capture => Err(Error::usage(
                "the stream is capturing, and a graph could outlive the buffers; see `On::capturable`",
            )),
            capture => Ok(capture),
        }
    }

    /// A name for its stream. Unless that is `known` or capturing, it is checked to be of the rank's GPU.
    #[inline]
    pub(crate) fn stream_id(&self, capture: Option<Capture>, known: Option<u64>) -> Result<u64> {
        capture
            .map_or_else(|| self.stream.id(self.rank.device, known), |_| Ok(self.stream.raw().addr() as u64))
    }
}
