//! One rank's call on its way to the GPU: checked, ordered after the rank's last call, numbered, and launched.

use std::ops::Range;
use std::sync::{Arc, MutexGuard};

use tutti_plan::{Placement, Protocol, Schedule};

use super::arguments::{Arithmetic, Comm, Launch};
use super::cuda::{self, Capture, Device, Event, Function, RawEvent, Stream, memory};
use super::{GpuRank, State, crew};
use crate::api::Request;
use crate::error::{CallName, lock};
use crate::job::{GpuDesk, Offer};
use crate::{Error, Result};

/// Buffers from this size on do not stay in L2 anyway, so they make way for scratch there.
const PASS_THROUGH_FROM: usize = 8 << 20;

/// Where a rank's latest call went, so that a call on another stream can follow it.
pub(super) struct Trail {
    own: Event,
    /// The capture or 0, the stream, and the event that follows the call.
    last: Option<(u64, u64, RawEvent)>,
}

impl Trail {
    pub(super) fn new(device: &'static Device) -> Result<Self> {
        Ok(Self { own: Event::new(device)?, last: None })
    }

    pub(super) fn event(&self) -> Option<RawEvent> {
        self.last.map(|(.., event)| event)
    }
}

/// A call whose buffers have been checked.
pub(crate) struct Order<'a> {
    pub(super) rank: &'a GpuRank,
    pub(super) request: Request,
    pub(super) stream: Stream,
    may_capture: bool,
}

impl GpuRank {
    /// Checks that a buffer is memory that this rank's kernels can use, and returns its addresses in them.
    #[inline]
    fn locate(&self, request: &Request, name: &str, buffer: &Range<usize>) -> Result<Range<usize>> {
        if buffer.is_empty() {
            return Ok(buffer.clone());
        }
        let pointer = memory::inspect(self.device, buffer.start)?;
        let flaw = if !pointer.is_known {
            "is not GPU memory; pass a device pointer, or make a host call"
        } else if pointer.on_device == 0 {
            "is not memory that this rank's GPU can reach; allocate it on that GPU"
        } else if buffer.end > pointer.end && !memory::inspect(self.device, buffer.end - 1)?.is_known {
            "runs past the end of its allocation; the count is in elements"
        } else {
            return Ok(pointer.on_device..pointer.on_device + buffer.len());
        };
        Err(Error::argument(format!("{}: the {name} at {:#x} {flaw}", request.call, buffer.start)))
    }

    /// # Safety
    /// The stream must be live, and the buffers lent, until the order has been launched and has completed.
    #[inline]
    pub(crate) unsafe fn order(
        &self,
        request: Request,
        stream: Stream,
        may_capture: bool,
    ) -> Result<Order<'_>> {
        let _current = self.device.enter()?;
        let input = self.locate(&request, "input", &request.input)?;
        let output = if request.output == request.input {
            input.clone()
        } else {
            self.locate(&request, "output", &request.output)?
        };
        Ok(Order { rank: self, request: Request { input, output, ..request }, stream, may_capture })
    }

    /// Makes a call outside any group, and returns the route that it takes if all goes as this rank hopes.
    ///
    /// # Safety
    /// As for [`Self::order`].
    #[inline]
    pub(crate) unsafe fn call(
        &self,
        request: &Request,
        stream: Stream,
        may_capture: bool,
    ) -> Result<(Protocol, Placement)> {
        let _current = self.device.enter()?;
        // SAFETY: passed on.
        let order = unsafe { self.order(request.clone(), stream, may_capture) }?;
        let mut pending = order.open()?;
        if crew::is_joint(&pending, &[])? {
            return crew::launch_with_crew(pending);
        }
        pending.number().and_then(|launch| pending.launch_alone(launch))
    }
}

impl<'a> Order<'a> {
    /// Takes the rank's lock, and makes the last checks that can refuse the call.
    #[inline]
    pub(super) fn open(&'a self) -> Result<Pending<'a>> {
        let (device, state) = (self.rank.device, lock(&self.rank.state));
        // SAFETY: the stream is live.
        let capture = unsafe { Capture::of(device, self.stream) }?;
        let stream_id = match capture {
            None => {
                // SAFETY: as above, and it is not capturing.
                unsafe { cuda::stream_id(device, self.stream, state.trails[0].last.map(|(_, id, _)| id)) }?
            }
            Some(_) if self.may_capture => self.stream.addr() as u64,
            Some(_) => {
                return Err(Error::usage(
                    "the stream is capturing, and a graph could outlive the buffers; see `On::capturable`",
                ));
            }
        };
        Ok(Pending { order: self, state, capture, stream_id })
    }
}

/// A call that nothing can refuse any more. An error now fails the communicator, since peers count on the call.
pub(super) struct Pending<'a> {
    pub(super) order: &'a Order<'a>,
    state: MutexGuard<'a, State>,
    pub(super) capture: Option<Capture>,
    stream_id: u64,
}

impl Pending<'_> {
    pub(super) fn name(&self) -> CallName {
        CallName { on_gpu: true, number: self.state.calls }
    }

    #[cold]
    pub(super) fn fail(&self, error: Error) -> Error {
        self.order.rank.control().fail(error.on_rank(self.order.rank.rank).in_call(self.name()), 0)
    }

    fn trail(&mut self) -> &mut Trail {
        &mut self.state.trails[usize::from(self.capture.is_some())]
    }

    /// Counts the call, orders it after the last one, and returns its kernel's argument.
    #[inline]
    pub(super) fn number(&mut self) -> Result<Launch> {
        self.state.calls += 1;
        self.prepare().map_err(|error| self.fail(error))
    }

    #[inline]
    fn prepare(&mut self) -> Result<Launch> {
        let (Order { rank, request, stream, .. }, capture_id) =
            (self.order, self.capture.map_or(0, |capture| capture.id));
        if let Some((capture, stream_id, event)) = self.trail().last
            && capture == capture_id
            && stream_id != self.stream_id
        {
            // SAFETY: the stream is live, and the rank holds the event.
            unsafe { event.precede(*stream) }?;
        }
        if let Some(capture) = self.capture {
            self.keep_for_graph(capture)?;
        }
        let (ranks, number) = (rank.attachment.job.size(), self.state.calls);
        let schedule = Schedule::new(&request.call, rank.rank, ranks, &rank.attachment.tuning);
        if schedule.is_endless() {
            return Err(Error::argument(
                "the scratch memory that TUTTI_TUNING sets is too small for so large a call",
            ));
        }
        let offer = if schedule.protocol == Protocol::Direct { self.offer()? } else { Offer::default() };
        let passes_through = request.input.len().max(request.output.len()) >= PASS_THROUGH_FROM;
        // Only there is the GPU's own memory the limit, and scratch small enough to stay in L2.
        let shares_l2 =
            rank.attachment.placement == Placement::SideBySide && !rank.attachment.comm.spans_gpus;
        Ok(Launch {
            schedule,
            signature: request.call.signature(number),
            arithmetic: Arithmetic::new(&request.call, ranks),
            input: request.input.start,
            output: request.output.start,
            input_base: offer.input_base,
            output_base: offer.output_base,
            offer: offer.key,
            number,
            passes_through,
            discards: passes_through && shares_l2 && schedule.plan.has_slots(),
            resumes: false,
            parks: false,
        })
    }

    fn offer(&self) -> Result<Offer> {
        let Order { rank, request: Request { input, output, .. }, .. } = self.order;
        if !rank.attachment.is_one_process {
            return Ok(self.state.windows.offer(input, output).unwrap_or_default());
        }
        let audience = &rank.attachment.audience;
        let is_open = |address| {
            if audience.is_empty() { Ok(true) } else { memory::is_open_to(rank.device, address, audience) }
        };
        let all_open = [input, output]
            .into_iter()
            .filter(|buffer| !buffer.is_empty())
            .flat_map(|buffer| [buffer.start, buffer.end - 1])
            .try_fold(true, |all, address| Ok(all && is_open(address)?));
        all_open.map(|open| if open { Offer::POINTERS } else { Offer::default() })
    }

    /// Makes the graph keep our memory that its kernels use, so that no replay can outlive it.
    fn keep_for_graph(&mut self, capture: Capture) -> Result<()> {
        let (Order { rank, request, .. }, state) = (self.order, &mut *self.state);
        if state.kept.as_ref().is_none_or(|(id, _)| *id != capture.id) {
            capture.keep(rank.device, rank.attachment.clone())?;
            state.kept = Some((capture.id, Vec::new()));
        }
        for window in
            [&request.input, &request.output].into_iter().filter_map(|buffer| state.windows.window(buffer))
        {
            let address = Arc::as_ptr(&window).addr();
            if let Some((_, kept)) = state.kept.as_mut().filter(|(_, kept)| !kept.contains(&address)) {
                kept.push(address);
                capture.keep(rank.device, window)?;
            }
        }
        Ok(())
    }

    /// Records this rank's own event at the present end of its stream.
    #[inline]
    pub(super) fn mark(&mut self) -> Result<RawEvent> {
        let event = self.trail().own.0;
        // SAFETY: the stream is live, and the rank holds the event.
        unsafe { event.record(self.order.stream) }.map(|()| event)
    }

    /// Notes that the call is over at `event`.
    #[inline]
    pub(super) fn ends_at(&mut self, event: RawEvent) {
        let last = (self.capture.map_or(0, |capture| capture.id), self.stream_id, event);
        self.trail().last = Some(last);
    }

    #[inline]
    pub(super) fn launch_alone(&mut self, launch: Launch) -> Result<(Protocol, Placement)> {
        let Order { rank, stream, .. } = *self.order;
        // SAFETY: the order's promise covers the stream and the buffers, and the rank holds the rest.
        let launched = unsafe {
            launch_rounds(rank.device, rank.kernel, &rank.attachment.comm, &mut [launch], 1, stream)
        };
        let event = launched.and_then(|()| self.mark()).map_err(|error| self.fail(error))?;
        self.ends_at(event);
        Ok((launch.hoped_protocol(), rank.attachment.placement))
    }
}

impl Launch {
    pub(super) fn hoped_protocol(&self) -> Protocol {
        if self.schedule.protocol == Protocol::Direct && self.offer == 0 {
            Protocol::Staged
        } else {
            self.schedule.protocol
        }
    }
}

/// Launches the first `count` calls side by side. Where processes take turns, there is a launch before each round
/// and one after the last, and between them the stream waits for the doorbells.
///
/// # Safety
/// `calls` must be as long as the kernel's argument, and all that they name must outlast the launches.
#[inline]
pub(super) unsafe fn launch_rounds(
    device: &Device,
    kernel: Function,
    comm: &Comm,
    calls: &mut [Launch],
    count: usize,
    stream: Stream,
) -> Result<()> {
    let most = |of: fn(&Launch) -> u32| calls[..count].iter().map(of).max().unwrap_or(0);
    let lanes = most(|call| call.schedule.lanes.into());
    // The direct protocol has two rounds. If a call starts again, its last launch polls for the extra one.
    let parks = if comm.takes_turns {
        most(|call| call.schedule.rounds.max(if call.offer == 0 { 0 } else { 2 }))
    } else {
        0
    };
    for round in 0..=parks {
        calls.iter_mut().for_each(|call| (call.resumes, call.parks) = (round > 0, round < parks));
        let arguments = [std::ptr::from_ref(comm).cast(), calls.as_ptr().cast()];
        // SAFETY: promised by the caller.
        unsafe { cuda::launch(device, kernel, [lanes, count as u32], stream, arguments) }?;
        for call in calls[..count].iter().filter(|call| call.parks) {
            let desk = comm.desks + usize::from(call.schedule.me) * comm.desk_stride as usize;
            // SAFETY: the desks are pinned for as long as the scratch is mapped.
            unsafe { cuda::wait_for_word(device, stream, desk + std::mem::offset_of!(GpuDesk, doorbell)) }?;
        }
    }
    Ok(())
}
