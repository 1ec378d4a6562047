//! Tutti's engine for calls on CUDA streams. It is internal to Tutti, and its API may change in any release.
//!
//! - `compile` builds and loads the device code, which is in the crate's `device/`. `builtins` picks a call's kernel.
//! - `attach` gives ranks their GPUs, using `topology`, `interconnect`, `scratch`, `window` and `process_registry`.
//!   AMD's GPUs also need `amd` and `address_table`.
//! - `memory` has the buffers that peers can reach, and `heap` a symmetric heap and its teams. `suspend` gives scratch back.
//! - `ipc` maps ordinary buffers for other processes, and `multicast` binds windows to a switch.
//! - `validate` checks a call, `expose` tells how peers reach its buffers, and `launch` places it on its stream. `captures` has what graphs need,
//!   and `mark` what requests do.
//! - `p2p` launches transfers, and `group` does all this for a group. `custom` launches other crates' kernels.
//! - `abi` has the types that kernels share with the host, and `shared_gpu` all that only ranks on one GPU need.
//! - `proxy` makes the calls of a communicator that spans hosts.

#![expect(missing_docs, reason = "an internal item has a comment only where its name does not say enough")]

mod abi;
mod address_table;
mod amd;
mod attach;
mod builtins;
mod captures;
mod compile;
mod custom;
pub mod diagnose;
mod expose;
mod group;
mod heap;
mod interconnect;
mod ipc;
mod launch;
mod mark;
mod memory;
mod multicast;
mod p2p;
mod process_registry;
mod proxy;
mod scratch;
mod shared_gpu;
mod suspend;
mod topology;
mod validate;
mod window;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, TryLockError};
use std::time::Duration;

use tutti_base::Result;
use tutti_base::op::{PerDirection, Registry};
use tutti_base::settings::{Settings, USUAL_TIMEOUT};
use tutti_base::sync::lock;
use tutti_base::wait::Backoff;
use tutti_control::node::{Control, WaitSite};
use tutti_hal::{Device, Event, PrivateStream};

use attach::SharedResources;
use builtins::Builtins;
use compile::{Fit, Kernel, Variant};
use launch::LastEvent;
use proxy::Proxy;
use window::Window;

pub use abi::{HeapHandle, TeamHandle};
pub use builtins::Kernels;
pub use compile::{
    check_kernels, compile_custom, compile_kernels, compile_program, compile_with_lines, device_header,
    load_kernel, ship_kernels,
};
pub use custom::{CustomLaunch, KernelLimits};
pub use diagnose::{describe_link, diagnose};
pub use group::launch_group;
pub use heap::{HeapMemory, IncomingRma, RemoteQueue, TeamMemory};
pub use ipc::{Registration, deregister_segment, register_segment};
pub use mark::StreamMark;
pub use memory::{Part, Shareable};
pub use proxy::{LoopBack, ProxyOp, ProxyQueue};
pub use validate::ValidatedOp;

/// How long aborted kernels get to end.
const GRACE: Duration = Duration::from_secs(5);

/// One rank's state for calls on streams.
pub struct GpuRank {
    rank: usize,
    device: &'static Device,
    kernels: Builtins,
    shared: Arc<SharedResources>,
    /// The index of its colocated ranks in the resources.
    colocated: usize,
    timeout: Duration,
    orders_replays: bool,
    /// Each graph that has a call of this rank holds this too.
    graphs: Arc<()>,
    state: Mutex<State>,
    rma_events: heap::RmaEvents,
    /// Across hosts, this makes the collectives, and the transfers with other hosts.
    proxy: OnceLock<Proxy>,
}

struct State {
    /// The number of the latest call.
    calls: u64,
    /// How many there have been with each rank.
    transfers: Vec<PerDirection<u64>>,
    /// The name of the latest call or transfer.
    latest: u64,
    /// Where the latest call outside a capture went.
    last_event: LastEvent,
    captures: captures::Captures,
    windows: Registry<Window>,
    /// There are none unless each rank is a process.
    exports: Option<ipc::Exports>,
    /// Windows and exports that have been dropped while calls were in flight.
    retired: Vec<Arc<dyn Send + Sync>>,
    is_suspended: bool,
}

impl GpuRank {
    fn new(
        rank: usize,
        device: &'static Device,
        kernels: Builtins,
        shared: Arc<SharedResources>,
        settings: &Settings,
    ) -> Result<Self> {
        let state = Mutex::new(State {
            calls: 0,
            transfers: vec![PerDirection::default(); shared.node_group.size()],
            latest: 0,
            last_event: LastEvent::new(device)?,
            captures: captures::Captures::default(),
            windows: Registry::default(),
            exports: shared
                .importer
                .as_ref()
                .map(|_| ipc::Exports::new(device, shared.node_group.control.clone(), rank, settings)),
            retired: Vec::new(),
            is_suspended: false,
        });
        let colocated =
            shared.colocated_sets.iter().position(|colocated| colocated.ranks.contains(&rank)).unwrap_or(0);
        Ok(Self {
            rank,
            device,
            kernels,
            shared,
            colocated,
            timeout: settings.timeout,
            orders_replays: settings.orders_replays,
            graphs: Arc::new(()),
            state,
            rma_events: heap::RmaEvents::default(),
            proxy: OnceLock::new(),
        })
    }

    fn control(&self) -> &Control {
        &self.shared.node_group.control
    }

    /// The number by which users know it.
    fn name(&self) -> usize {
        self.control().name(self.rank)
    }

    fn colocated(&self) -> &shared_gpu::colocated::Colocated {
        &self.shared.colocated_sets[self.colocated]
    }

    fn fit(&self) -> (usize, usize, Option<Kernel>) {
        (
            self.device.ordinal,
            self.capacity(),
            self.proxy.get().map_or(self.colocated().kind, |_| Some(Kernel::Proxy)),
        )
    }

    /// Compiles and loads a user's operator.
    pub fn compile(&self, text: &str, size: usize, alignment: usize) -> Result<Kernels> {
        if text.contains('\0') {
            return Err(tutti_base::Error::argument("its source has a zero byte"));
        }
        let is_local = self.proxy.get().is_none();
        let is_wide = is_local && attach::uses_wide_blocks(self.device, self.shared.placement);
        let kinds = is_local.then_some(Kernel::Rank).into_iter().chain(self.fit().2);
        let kinds = kinds.chain(is_wide.then_some(Kernel::Wide));
        let kernels: Vec<_> =
            kinds.map(|kernel| (kernel, Variant::Custom { text, size, alignment })).collect();
        let mut loaded = compile::load(self.device, &kernels, Fit::general(self.capacity()))?;
        let wide = loaded.pop_if(|_| is_wide);
        Ok(Kernels { fit: self.fit(), rank: loaded[0], wide, joint: loaded.get(1).copied() })
    }

    pub fn device(&self) -> usize {
        self.device.ordinal
    }

    /// What sizes of GPU memory are multiples of.
    pub fn page(&self) -> usize {
        self.shared.topology.granularity()
    }

    pub fn capacity(&self) -> usize {
        self.shared.capacity
    }

    pub fn is_in_graphs(&self) -> bool {
        Arc::strong_count(&self.graphs) > 1
    }

    pub fn shares_gpu(&self) -> bool {
        self.shared.topology.shares_gpu()
    }

    pub fn scratch_bytes(&self) -> usize {
        self.shared.scratch.stride
    }

    /// Whether the latest call's kernel found that not all ranks could go direct.
    pub fn fell_back(&self) -> bool {
        self.control().statuses()[self.rank].gpu.fell_back.load(Relaxed) == lock(&self.state).latest
    }

    /// Waits up to `time` for the calls made outside captures, and returns whether they are done.
    fn wait(&self, time: Duration) -> Result<bool> {
        let event = lock(&self.state).last_event.event();
        self.wait_until(time, || self.is_done(event.as_ref()))
    }

    /// Waits for the GPU, which may be waiting for a peer. So an interrupt aborts, and that ends the kernels.
    fn wait_until(&self, time: Duration, mut is_done: impl FnMut() -> Result<bool>) -> Result<bool> {
        Backoff::default().try_until(time, || {
            let is_done = is_done()?;
            if !is_done {
                self.control().heed_interrupt(self.rank);
            }
            Ok(is_done)
        })
    }

    /// Whether the event of this rank's latest call has passed, and its one-sided calls are over.
    fn is_done(&self, event: Option<&Event>) -> Result<bool> {
        let _current = self.device.enter_beside_captures()?;
        Ok(event.map_or(Ok(true), |event| event.is_done())? && self.rma_events.are_done(self.device)?)
    }

    /// Whether a kernel or a stream of this rank has waited long for a peer, in a graph too.
    fn is_waiting(&self) -> bool {
        [WaitSite::Kernel, WaitSite::Stream]
            .into_iter()
            .any(|site| self.control().statuses()[self.rank].wait(site).read().is_some())
            || self.proxy.get().is_some_and(Proxy::is_busy)
    }

    /// Like [`Self::wait`], but a replay that waits counts too, and so does a call that another thread is making.
    pub fn falls_idle(&self, time: Duration) -> Result<bool> {
        Backoff::default().try_until(time, || match self.state.try_lock() {
            Ok(state) => Ok(!self.is_waiting() && self.is_done(state.last_event.event().as_ref())?),
            Err(why) => Ok(!matches!(why, TryLockError::WouldBlock)),
        })
    }

    /// The monitor bounds this wait, as far as our own kernels hold it up.
    pub fn synchronize(&self) -> Result<()> {
        self.wait(Duration::MAX)?;
        self.retire(None);
        process_registry::tidy();
        Ok(())
    }

    /// Waits for this rank's calls, aborting them if need be. Returns false if some may still run.
    fn drain(&self) -> bool {
        // A context that reports an error runs nothing more.
        let done_within = |time| self.wait(time).unwrap_or(true);
        done_within(self.timeout.min(USUAL_TIMEOUT) + GRACE) || {
            self.control().abort(self.rank);
            done_within(GRACE)
        }
    }

    /// Sets the word that each of this rank's kernels reads first.
    fn set_condition(&self, condition: abi::Condition) -> Result<()> {
        let stream = PrivateStream::new(self.device)?;
        // SAFETY: the word opens this rank's scratch.
        unsafe { stream.set_words(self.shared.scratch.part(self.rank), 4, 1, condition as u32) }?;
        stream.finish(GRACE)
    }

    /// Finishes this rank's calls, and makes any later replay of its graphs fail.
    pub fn close(&self) {
        let was_captured = !lock(&self.state).captures.is_empty();
        let may_run = !self.drain() || was_captured && self.set_condition(abi::Condition::Closed).is_err();
        let proxy_kernel = self.proxy.get().inspect(|proxy| proxy.close()).map(|proxy| &proxy.proxy_kernel);
        if may_run {
            // Leaking is better than a kernel that writes to unmapped memory.
            let state = lock(&self.state);
            std::mem::forget((
                self.shared.clone(),
                state.windows.all(),
                state.retired.clone(),
                state.exports.as_ref().map(ipc::Exports::all_registered),
                proxy_kernel.cloned(),
            ));
        }
    }
}
