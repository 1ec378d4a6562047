//! A call that has passed its checks: ordered after the rank's last, numbered, and launched.

use std::ops::Range;
use std::sync::{Arc, MutexGuard, OnceLock};

use tutti_base::error::CallName;
use tutti_base::op::{DevicePtr, DeviceRequest, Direction};
use tutti_base::op::{Operand, RegistrationKey, Request};
use tutti_base::sync::lock;
use tutti_base::{Error, Result};
use tutti_hal::{Capture, Device, Event, Function, OwnStream, Stream};
use tutti_plan::{Call, Collective, MAX_RANKS, Placement, Protocol, Schedule};

use crate::abi::{AliasCheck, Aliases, DeviceOp, Ends, Launch, Split};
use crate::ipc::Exposed;
use crate::shared_gpu::split_launch;
use crate::{GpuRank, Kernels, State, ValidatedOp, p2p};

/// Buffers from this size on do not stay in L2 anyway, so they make way for scratch there.
pub(crate) const PASS_THROUGH_FROM: usize = 8 << 20;

/// Where a rank's latest call went, in one capture or in none, so that a call on another stream can follow it.
pub(crate) struct LastEvent {
    pub(crate) events: Arc<Events>,
    /// The stream, and the event that follows the call.
    last: Option<(u64, Event)>,
}

pub(crate) struct Events {
    own: Event,
    /// For joining streams.
    spare: Event,
    /// Follows a launch that this rank has made for all its colocated ranks.
    joint: Event,
    /// For a kernel that must run beside those of the caller's streams.
    side_stream: OnceLock<Result<OwnStream>>,
}

impl LastEvent {
    pub(crate) fn new(device: &'static Device) -> Result<Self> {
        let own = Event::new(device)?;
        let spare = Event::new(device)?;
        let joint = Event::new(device)?;
        Ok(Self { events: Arc::new(Events { own, spare, joint, side_stream: OnceLock::new() }), last: None })
    }

    pub(crate) fn event(&self) -> Option<Event> {
        self.last.as_ref().map(|(_, event)| event.clone())
    }
}

/// The kernels of a request's operator, if it is a user's.
#[inline]
pub(crate) fn custom_kernels(request: &Request) -> Option<&Kernels> {
    if let Some(Operand::Code(code)) = request.operand() {
        code.on_gpu.as_ref()?.downcast_ref()
    } else {
        None
    }
}

/// A call that nothing can refuse any more. An error now fails the communicator, since peers count on the call.
///
/// It holds its rank's lock, and may go on to the rank's further calls in the same capture.
pub(crate) struct EnqueuedOp<'a> {
    pub(crate) op: &'a ValidatedOp<'a>,
    pub(crate) state: MutexGuard<'a, State>,
    pub(crate) capture: Option<Capture>,
    stream_id: u64,
    /// Those of the present call.
    pub(crate) exposed: Exposed,
    /// What must be launched ahead of the calls so far.
    pub(crate) alias_checks: Vec<AliasCheck>,
}

impl<'a> ValidatedOp<'a> {
    /// Takes the rank's lock, and makes the last checks that can refuse the call.
    #[inline]
    pub(crate) fn open(&'a self) -> Result<EnqueuedOp<'a>> {
        let capture = self.capture()?;
        let mut state = lock(&self.rank.state);
        if state.is_suspended {
            return Err(Error::usage("the communicator is suspended; resume it first"));
        }
        let stream_id = self.stream_id(capture, state.last_event.last.as_ref().map(|(id, _)| *id))?;
        if let Some(capture) = capture {
            let eager = state.last_event.event();
            state.captures.enter(self.rank, capture, eager)?;
        }
        Ok(EnqueuedOp {
            op: self,
            state,
            capture,
            stream_id,
            exposed: Exposed::default(),
            alias_checks: Vec::new(),
        })
    }
}

impl EnqueuedOp<'_> {
    pub(crate) fn name(&self) -> CallName {
        CallName { on_gpu: true, number: self.state.latest }
    }

    pub(crate) fn next_number(&self) -> u64 {
        self.state.calls + 1
    }

    #[cold]
    pub(crate) fn fail(&self, error: Error) -> Error {
        self.op.rank.control().fail(error.on_rank(self.op.rank.name()).in_call(self.name()), 0)
    }

    fn last_event(&mut self) -> &mut LastEvent {
        let State { last_event, captures, .. } = &mut *self.state;
        match captures.last_event() {
            Some(in_capture) if self.capture.is_some() => in_capture,
            _ => last_event,
        }
    }

    #[inline]
    fn note(&mut self, name: u64) {
        self.state.latest = name;
        self.op.rank.control().note(self.op.rank.rank, self.name(), &self.op.request.call);
    }

    /// Counts the call, orders it after the last one, and returns its kernel's argument.
    #[inline]
    pub(crate) fn number(&mut self) -> Result<Launch> {
        self.state.calls += 1;
        self.note(self.state.calls);
        self.follow().and_then(|()| self.prepare()).map_err(|error| self.fail(error))
    }

    /// The same for a send or a receive with a rank of this host.
    pub(crate) fn number_transfer(&mut self, peer: usize) -> Result<()> {
        let me = self.op.rank.rank;
        let direction = self.op.request.direction();
        let ordinal = &mut self.state.transfers[peer][direction];
        *ordinal += 1;
        let name = CallName::of_transfer(me, direction, peer, *ordinal);
        self.note(name);
        self.follow().map_err(|error| self.fail(error))
    }

    /// The same across hosts, where the proxy numbers each call as it runs. This count only serves messages.
    pub(crate) fn follow_across_hosts(&mut self, is_collective: bool) -> Result<()> {
        self.state.calls += u64::from(is_collective);
        self.state.latest = self.state.calls;
        self.follow()
    }

    /// The same for a custom kernel, which counts as a call only if it is a collective. Its argument has the header alone.
    pub(crate) fn begin_custom(&mut self, is_collective: bool, buffers: &[Range<usize>]) -> Result<Launch> {
        let ValidatedOp { rank, request, .. } = self.op;
        let number = self.next_number();
        if is_collective {
            self.state.calls = number;
            self.note(number);
        }
        self.follow()?;
        self.capture.map(|capture| self.keep_windows_of(capture, buffers.iter())).transpose()?;
        let barrier = Call::untyped(Collective::Barrier, 0);
        let schedule = Schedule::new(&barrier, rank.rank, rank.shared.node_group.size(), &rank.shared.tuning);
        Ok(Launch::without_buffers(schedule, request, number, rank.shared.node_group.size()))
    }

    #[inline]
    fn follow(&mut self) -> Result<()> {
        let (stream, stream_id) = (self.op.stream, self.stream_id);
        if let Some((last_stream, event)) = &mut self.last_event().last
            && std::mem::replace(last_stream, stream_id) != stream_id
        {
            stream.wait(event)?;
        }
        self.capture.map_or(Ok(()), |capture| self.keep_windows(capture))?;
        self.state.captures.begin_call(stream, self.capture)
    }

    #[inline]
    fn prepare(&mut self) -> Result<Launch> {
        let ValidatedOp { rank, request, .. } = self.op;
        let ranks = rank.shared.node_group.size();
        let number = self.state.calls;
        let schedule = Schedule::new(&request.call, rank.rank, ranks, &rank.shared.tuning);
        if schedule.is_endless() {
            return Err(Error::argument(
                "the scratch memory that TUTTI_TUNING or the tuning table sets is too small for this call",
            ));
        }
        let key = if schedule.protocol == Protocol::Direct {
            self.key(&request.input, &request.output, schedule.direct.longest() * ranks as u64)?
        } else {
            RegistrationKey::default()
        };
        if key.id != 0 && self.capture.is_some() {
            self.alias_checks.extend(self.exposed.checks(&request.input, &request.output));
        }
        let passes_through = request.input.len().max(request.output.len()) >= PASS_THROUGH_FROM;
        // Only a slot that one block reads, and that ends with a cache line, can be dropped.
        let fills_lines = schedule.plan.reads_peers
            && !schedule.plan.sends_alike
            && !schedule.plan.widens
            && schedule.chunk.is_multiple_of(128);
        Ok(Launch {
            input: request.start(Direction::Send) + key.shifts.send,
            output: request.start(Direction::Receive) + key.shifts.receive,
            input_base: key.input_base,
            output_base: key.output_base,
            key: key.id,
            passes_through,
            discards: passes_through && rank.shared.shares_l2() && fills_lines,
            ..Launch::without_buffers(schedule, request, number, ranks)
        })
    }

    /// Makes the graph keep those of the call's buffers that are ours.
    fn keep_windows(&mut self, capture: Capture) -> Result<()> {
        let request = &self.op.request;
        let scalar = if let Some(Operand::ScalarAt(at)) = request.operand() { *at..*at + 1 } else { 0..0 };
        self.keep_windows_of(capture, request.buffers().chain([&scalar]))
    }

    fn keep_windows_of<'b>(
        &mut self,
        capture: Capture,
        buffers: impl Iterator<Item = &'b Range<usize>>,
    ) -> Result<()> {
        let State { windows, captures, .. } = &mut *self.state;
        let mut used = buffers.filter_map(|buffer| windows.window(buffer));
        used.try_for_each(|window| captures.keep(self.op.rank.device, capture, window))
    }

    /// Records this rank's own event at the present end of its stream.
    #[inline]
    pub(crate) fn mark(&mut self) -> Result<Event> {
        let event = self.last_event().events.own.clone();
        event.record(self.op.stream).map(|()| event)
    }

    /// An event that is this call's to use.
    pub(crate) fn spare(&mut self) -> Event {
        self.last_event().events.spare.clone()
    }

    /// One that is not recorded again before the colocated ranks' next joint launch.
    pub(crate) fn joint_event(&mut self) -> Event {
        self.last_event().events.joint.clone()
    }

    /// A stream of the rank's own, for this call's capture or for none, which follows the work of `stream` so far.
    pub(crate) fn fork(&mut self, stream: Stream) -> Result<Stream> {
        let (device, events) = (self.op.rank.device, self.last_event().events.clone());
        let side = events.side_stream.get_or_init(|| OwnStream::new(device));
        let side = side.as_ref().map(OwnStream::handle).map_err(Error::clone)?;
        events.spare.record(stream).and_then(|()| side.wait(&events.spare)).map(|()| side)
    }

    /// Notes that the call is over at `event`, which its stream follows.
    #[inline]
    pub(crate) fn ends_at(&mut self, event: Event) -> Result<()> {
        self.last_event().last = Some((self.stream_id, event));
        let ValidatedOp { rank, stream, .. } = *self.op;
        self.state.captures.end_call(rank.device, stream, self.capture.is_some())
    }

    /// The event that follows the rank's last call in this capture, or in none.
    pub(crate) fn end_of_last(&mut self) -> Option<Event> {
        self.last_event().event()
    }

    /// Whether a launch of so many blocks could starve a late peer: see `arrival_barrier.cuh`.
    #[inline]
    fn could_starve(&self, blocks: u64) -> bool {
        blocks > self.op.rank.shared.room_to_wait()
    }

    /// Launches an arrival barrier, if the launch of a call with so many blocks needs one.
    #[inline]
    pub(crate) fn arrival_barrier(&self, call: &Launch, blocks: u64) -> Result<()> {
        if !self.could_starve(blocks) {
            return Ok(());
        }
        let ValidatedOp { rank, stream, .. } = *self.op;
        let arguments = [(&raw const rank.shared.comm).cast(), std::ptr::from_ref(call).cast()];
        // SAFETY: the kernel uses only the rank's scratch.
        unsafe { tutti_hal::launch(rank.device, rank.kernels.arrival_barrier, [1, 1], stream, arguments) }
    }

    #[inline]
    pub(crate) fn launch_alone(&mut self, launch: Launch) -> Result<(Protocol, Placement)> {
        let ValidatedOp { rank, stream, ref request, .. } = *self.op;
        let placement = rank.shared.placement;
        let aliases = self.aliases(&launch);
        let kernel = match (custom_kernels(request), rank.kernels.multicast) {
            (Some(kernels), _) => kernels.of_call(&launch.schedule, placement),
            (None, Some(kernel))
                if aliases.as_ref().is_some_and(Aliases::multicasts)
                    && !request.call.needs_converting_kernel() =>
            {
                kernel
            }
            (None, _) => rank.kernels.of_call(&request.call, &launch.schedule, placement),
        };
        let comm = &rank.shared.comm;
        let aliases = aliases.as_ref().unwrap_or(&Aliases::NONE);
        let plan = || launch_rounds(rank, kernel, &mut [launch], 1, request, aliases, stream);
        let launched = match request.all_to_all() {
            None => self
                .check_aliases(stream)
                .and_then(|()| self.arrival_barrier(&launch, launch.schedule.channels.into()))
                .and_then(|()| plan())
                .map(|()| launch.hoped_protocol()),
            Some(all_to_all) => self.all_to_all(all_to_all).and_then(|transfers| {
                // Where no launch is split, a plan that has no data needs no launch of its own, except as an arrival barrier. Each rank
                // decides that alone, so both ways must send the same: the one round of an inline call.
                debug_assert!(all_to_all.shards.is_none() || launch.schedule.protocol == Protocol::Inline);
                let can_share =
                    all_to_all.shards.is_some() && !comm.is_time_sliced && rank.shared.has_spare_block();
                let header_exchange =
                    (can_share && !self.could_starve(transfers.blocks(&rank.shared))).then_some(launch);
                self.check_aliases(stream)?;
                if header_exchange.is_none() {
                    plan()?;
                }
                let protocol = p2p::hoped_protocol(&rank.shared, &transfers);
                p2p::launch(rank, &[&rank.shared], transfers, header_exchange, stream).map(|()| protocol)
            }),
        };
        let ended = launched
            .and_then(|protocol| self.mark().and_then(|event| self.ends_at(event)).map(|()| protocol));
        let protocol = ended.map_err(|error| self.fail(error))?;
        Ok((protocol, rank.shared.placement))
    }
}

impl Launch {
    #[inline]
    fn without_buffers(schedule: Schedule, request: &Request, number: u64, ranks: usize) -> Self {
        Self {
            schedule,
            signature: request.call.signature(number),
            device_op: DeviceOp::new(request, ranks),
            input: DevicePtr::NULL,
            output: DevicePtr::NULL,
            input_base: 0,
            output_base: 0,
            key: 0,
            number,
            passes_through: false,
            discards: false,
            split: Split::default(),
            first_channel: 0,
        }
    }

    pub(crate) fn hoped_protocol(&self) -> Protocol {
        if self.schedule.protocol == Protocol::Direct && self.key == 0 {
            Protocol::Staged
        } else {
            self.schedule.protocol
        }
    }
}

/// Launches the first `count` calls side by side, from a list as long as the kernel's. Where processes are time-sliced, the launch is split after each round.
///
/// Where a shared GPU has too little room, the channels are launched a part at a time. Peers may cut them otherwise, since a channel waits
/// only for its own kind, and all go from the lowest up.
#[inline]
pub(crate) fn launch_rounds(
    rank: &GpuRank,
    kernel: Function,
    calls: &mut [Launch],
    count: usize,
    request: &DeviceRequest,
    aliases: &Aliases,
    stream: Stream,
) -> Result<()> {
    let (device, comm) = (rank.device, &rank.shared.comm);
    let most = |of: fn(&Launch) -> u32| calls[..count].iter().map(of).max().unwrap_or(0);
    let channels = most(|call| call.schedule.channels.into());
    // The direct protocol has two rounds. If a call starts again, its last launch polls for the extra one.
    let pauses = if comm.is_time_sliced {
        most(|call| call.schedule.rounds.max(if call.key == 0 { 0 } else { 2 }))
    } else {
        0
    };
    let at_once = rank.shared.blocks_at_once().min(channels.max(1).into()) as u32;
    let ranks = calls[..count].iter().fold(0u128, |ranks, call| ranks | 1 << call.schedule.me);
    let doorbells = (0..MAX_RANKS).filter(|rank| ranks >> rank & 1 == 1).map(|rank| comm.doorbell(rank));
    let launch_part = |split| {
        for first_channel in (0..channels).step_by(at_once as usize) {
            for call in &mut *calls {
                call.split = split;
                call.first_channel = first_channel;
            }
            let grid = [channels.min(first_channel + at_once), count as u32];
            Ends::with(request, |ends| {
                let arguments = [
                    std::ptr::from_ref(comm).cast(),
                    calls.as_ptr().cast(),
                    ends.as_ptr(),
                    std::ptr::from_ref(aliases).cast(),
                ];
                // SAFETY: each call names only a request's lent buffers and the scratch, which outlives the launch.
                unsafe { tutti_hal::launch(device, kernel, grid, stream, arguments) }
            })?;
        }
        Ok(())
    };
    // SAFETY: the status blocks are pinned for as long as the scratch is mapped.
    unsafe { split_launch::launch(device, stream, pauses, doorbells, launch_part) }
}
