//! Dispatch and combine, for a mixture of experts.
//!
//! Each is an *exchange* of *records*, in two halves. The first writes the records, and waits for nobody. The second opens with a
//! *meeting*. Where a rank can write to its peers' scratch, records go straight into their inboxes, and the meeting is a barrier.
//! Otherwise they go into its own outbox, and the meeting is an all-to-all. Either is compared as the communicator's other calls are.

mod calls;
mod config;
mod exchange;
mod gpu;
mod host;
mod typed;

use std::sync::Mutex;

use tutti::raw::{Call, CustomKernel, Label, Queue};
use tutti::{Communicator, DType, Memory, Result};
use tutti_base::sync::lock;

pub use calls::{Combine, Dispatch, MAX_PAYLOADS, Payload, Phase};
pub use config::ExpertsConfig;
pub use typed::{OnExperts, Routing};

use crate::buffer::Checks;
use crate::kernel::Launcher;
use crate::setup::{Scratch, Setup, load_kernel};
use exchange::{Exchange, Format, Layout};

/// One rank's handle for dispatch and combine. [`Self::on`] makes a call.
///
/// It has one call under way at a time, and any number of layers may share it.
pub struct Experts {
    config: ExpertsConfig,
    setup: Setup,
    layout: Layout,
    scratch: Scratch,
    kernel: Option<CustomKernel>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The call that has been sent, and not yet received.
    sent: Option<Format>,
    /// The tokens of the latest half that sent.
    sent_tokens: usize,
    /// One for each kind of call so far.
    labels: Vec<(Format, Label)>,
}

impl Experts {
    /// For GPU memory, the rank must be attached. All ranks call this together, between their other calls, and it waits for them.
    pub fn new(comm: &Communicator, config: &ExpertsConfig, memory: Memory) -> Result<Self> {
        let config = config.completed(comm.size())?;
        let setup = Setup::new(comm, memory, &format!("for {config}"))?;
        let kernel = (memory == Memory::Gpu)
            .then(|| load_kernel(comm, &gpu::kernel_source(config.dtype)))
            .transpose()?;
        let (layout, bytes) = Layout::new(&config, comm, setup.reaches_peers);
        let scratch = Scratch::new(comm, bytes, memory)?;
        let layout = Layout { scratch: scratch.addresses().start, rank_stride: scratch.stride(), ..layout };
        Ok(Self { config, setup, layout, scratch, kernel, state: Mutex::default() })
    }

    /// The experts of one rank. Rank `r` has those from `r` times this on.
    pub fn local_experts(&self) -> usize {
        self.layout.local_experts as usize
    }

    /// The rows that a dispatch's outputs must have room for.
    pub fn max_rows(&self) -> usize {
        self.layout.max_rows as usize
    }

    /// What it was made with.
    pub fn config(&self) -> &ExpertsConfig {
        &self.config
    }

    /// The memory that it holds on this rank.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch.addresses().len()
    }

    /// Makes a dispatch, or half of one, on raw pointers. On a stream it may be captured in a graph.
    ///
    /// # Safety
    /// As for [`Communicator::submit`].
    pub unsafe fn dispatch(
        &self,
        comm: &Communicator,
        call: &Dispatch,
        phase: Phase,
        queue: Queue,
    ) -> Result<()> {
        // SAFETY: passed on.
        unsafe { self.submit(comm, call, phase, queue, true) }
    }

    /// The same for a combine.
    ///
    /// # Safety
    /// As for [`Communicator::submit`].
    pub unsafe fn combine(
        &self,
        comm: &Communicator,
        call: &Combine,
        phase: Phase,
        queue: Queue,
    ) -> Result<()> {
        // SAFETY: passed on.
        unsafe { self.submit(comm, call, phase, queue, true) }
    }

    /// # Safety
    /// As for [`Communicator::submit`].
    unsafe fn submit<C: calls::Checked>(
        &self,
        comm: &Communicator,
        call: &C,
        phase: Phase,
        queue: Queue,
        may_capture: bool,
    ) -> Result<()> {
        self.setup.check_owner(comm, C::NAME)?;
        let (mut checks, mut state) = (Checks::new(comm, C::NAME), lock(&self.state));
        let format = call.format(&self.config, &checks)?;
        match (state.sent, phase) {
            (None, Phase::Receive) => return checks.refuse("nothing has been sent"),
            (Some(sent), _) if phase != Phase::Receive || sent != format => {
                return checks.refuse(format_args!("the {sent} that has been sent must be received first"));
            }
            _ => {}
        }
        let blank = Exchange::new(self.layout, &self.config, format);
        let send = (phase != Phase::Receive).then(|| call.check_send(blank, &mut checks)).transpose()?;
        let receive = (phase != Phase::Send).then(|| call.check_receive(blank, &mut checks)).transpose()?;
        checks.finish(self.setup.memory, queue, &[])?;
        if self.kernel.is_some() && !may_capture && receive.is_some() {
            checks.check_inputs_are_own()?;
        }
        if let Some(Exchange { tokens, .. }) =
            [send, receive].into_iter().flatten().find(|half| half.tokens > self.config.max_tokens)
        {
            return Err(comm.fail(format_args!(
                "has {tokens} tokens for a {}, but `max_tokens` is {}",
                C::NAME,
                self.config.max_tokens
            )));
        }

        let buffers = &checks.addresses(self.scratch.addresses());
        let on_gpu = match (self.kernel, queue) {
            (Some(kernel), Queue::Stream(stream)) => {
                let launcher = Launcher { comm, stream, may_capture, buffers };
                Some(gpu::Launches { launcher, kernel, setup: &self.setup, layout: &self.layout })
            }
            _ => None,
        };
        // SAFETY: the caller lends the buffers, whose sizes have been checked.
        let run = |exchange: &Exchange, half| unsafe {
            match &on_gpu {
                Some(launches) => launches.run(exchange, half),
                None => host::run(comm, self.config.dtype, exchange, half),
            }
        };
        state.sent_tokens = send.map_or(state.sent_tokens, |send| send.tokens);
        let fused = on_gpu.as_ref().filter(|launches| {
            receive.is_some_and(|receive| launches.fuses(receive.tokens.max(state.sent_tokens)))
        });
        if let (Some(send), None) = (send, fused) {
            run(&send, C::HALVES[0])?;
            state.sent = Some(format);
        }
        let Some(receive) = receive else { return Ok(()) };
        let meeting = self.meeting(&receive, format).part_of(state.label(format, self.setup.number));
        // SAFETY: as above. A meeting uses only the scratch, which the communicator keeps for its calls.
        unsafe {
            match (fused, &on_gpu) {
                (Some(launches), _) => launches.run_fused(meeting, format, send.as_ref(), &receive),
                (None, Some(launches)) if launches.can_meet() => launches.meet(meeting, format, &receive),
                _ => comm.submit_together(&[meeting], queue, may_capture),
            }
        }?;
        state.sent = None;
        if fused.is_none() { run(&receive, C::HALVES[1]) } else { Ok(()) }
    }

    /// The call after which this rank's inbox has its records.
    fn meeting(&self, exchange: &Exchange, format: Format) -> Call<'static> {
        let layout = &self.layout;
        if layout.is_direct() {
            return Call::barrier();
        }
        let at = |offset| std::ptr::with_exposed_provenance_mut::<std::ffi::c_void>(layout.scratch + offset);
        let [sent, received] = layout.most_records(format == Format::Combine);
        Call::all_to_all_counted(
            (at(layout.outbox_at), sent, at(layout.send_counts_at).cast()),
            (at(layout.inbox_at), received, at(layout.counts_at).cast()),
            exchange.record_bytes as usize,
            DType::U8,
        )
    }
}

impl State {
    fn label(&mut self, format: Format, number: u64) -> &Label {
        let at = self.labels.iter().position(|(known, _)| *known == format).unwrap_or_else(|| {
            self.labels.push((format, Label::new(format!("the {format} of experts {number}"))));
            self.labels.len() - 1
        });
        &self.labels[at].1
    }
}

impl std::fmt::Debug for Experts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Experts").field("config", &self.config).finish_non_exhaustive()
    }
}
