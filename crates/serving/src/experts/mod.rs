//! Dispatch and combine, for a mixture of experts.
//!
//! Each is an *exchange* of *records*, in two halves. The first writes the records, and waits for nobody. Where a rank can
//! write to its peers' scratch, those go straight into their inboxes, and the second half opens with a barrier. Otherwise they go
//! into its own outbox, and the second half opens with an all-to-all. So all waiting, and all checking that the ranks agree, is done
//! by the communicator's ordinary calls.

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
        // SAFETY: the caller lends the buffers, whose sizes have been checked.
        let run = |exchange: &Exchange, half| unsafe {
            match (self.kernel, queue) {
                (Some(kernel), Queue::Stream(stream)) => gpu::run(
                    &Launcher { comm, stream, may_capture, buffers },
                    kernel,
                    self.setup.multiprocessors,
                    exchange,
                    half,
                ),
                _ => host::run(comm, self.config.dtype, exchange, half),
            }
        };
        if let Some(send) = send {
            run(&send, C::HALVES[0])?;
            state.sent = Some(format);
        }
        if let Some(receive) = receive {
            let meeting = self.meeting(&receive, format).part_of(state.label(format, self.setup.number));
            // SAFETY: it uses only the scratch, which the communicator keeps for its calls.
            unsafe { comm.submit_together(&[meeting], queue, may_capture) }?;
            state.sent = None;
            run(&receive, C::HALVES[1])?;
        }
        Ok(())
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
