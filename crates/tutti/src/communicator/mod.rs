//! A rank's handle on its job: how a call reaches the CPU or the GPU, and how it ends.

mod background;
mod engine;
mod health;
mod making;
mod membership;
mod proxy;
mod shrink;
mod turn;

use std::any::Any;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

pub(crate) use engine::{Engine, HostRank};
pub use health::Health;
pub(crate) use making::on_threads;
pub use making::{spawn, try_spawn};
use tutti_base::monitor::Task;
use tutti_base::op::{DeviceRequest, HostPtr, HostRequest};
use tutti_base::settings::{Network, Settings};
use tutti_base::sync::lock;
use tutti_base::{Error, Result, log};
use tutti_control::bootstrap::Window;
use tutti_control::cluster::Net;
use tutti_control::node::NodeGroup;
use tutti_control::p2p::{P2p, P2pOwner};
use tutti_gpu::GpuRank;
use tutti_hal::Stream;
use tutti_net::RmaClient;
use tutti_plan::p2p::Envelope;
use tutti_plan::{Placement, Protocol, SetupStep};

use crate::Config;
use background::Background;
pub(crate) use background::{Outcome, Worker};
use turn::InCollective;

pub(crate) use turn::Turn;

/// What must live for as long as calls may be in flight on some queue.
pub(crate) type Kept = Mutex<Vec<Box<dyn Any + Send>>>;

/// One rank of a job.
///
/// All ranks must make the same calls in the same order, so only one thread at a time may be in its collectives.
/// If they disagree, or one dies, leaves, aborts or is too
/// late, the communicator fails: every rank gets the same [`Error`], from then on, and those that are left can
/// [`shrink`](Self::shrink) it. Dropping it waits for this rank's GPU calls and non-blocking calls, which then
/// have a timeout of at most ten minutes, and otherwise for no peer. Receives that no message has matched are dropped.
pub struct Communicator {
    rank: usize,
    /// Its place among the ranks of its host.
    local_rank: usize,
    size: usize,
    pub(crate) settings: Settings,
    /// The ranks that the first of its own had in the communicator that it was made from.
    pub(crate) parents: Vec<usize>,
    /// Leaked in a forked child, where the locks may be held and CUDA is unusable.
    parts: ManuallyDrop<Parts>,
    /// The latest [`Route`], packed.
    route: AtomicU32,
}

struct Parts {
    node_group: Arc<NodeGroup>,
    host: Arc<Mutex<HostRank>>,
    in_collective: InCollective,
    p2p: P2pOwner<HostPtr>,
    net: Option<Arc<Net>>,
    rma_client: Option<Arc<RmaClient>>,
    background: Background,
    gpu: OnceLock<Arc<GpuRank>>,
    /// Held by a shrink. It keeps the error of one after which the others have gone on without this rank.
    shrinking: Mutex<Option<Error>>,
    /// The control services of communicators that it is descended from, which must answer the ranks that their shrinks left out.
    predecessors: Vec<Arc<Task>>,
    /// For the queues that its calls were on.
    kept: Kept,
    hash: OnceLock<u64>,
}

/// How a call was carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// How its data travelled. Across hosts, that is how it did within this one.
    pub protocol: Protocol,
    /// How its ranks waited for each other.
    pub placement: Placement,
}

impl Communicator {
    /// This rank, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The host that a rank is on. Hosts count from 0, in the order of their lowest ranks.
    pub fn host_of(&self, rank: usize) -> Option<usize> {
        (rank < self.size).then(|| self.net().map_or(0, |net| net.topology.host_of(rank)))
    }

    /// What carries data between the hosts, if there are several.
    pub fn network(&self) -> Option<Network> {
        self.net().map(|net| net.network)
    }

    pub(crate) fn local_rank(&self) -> usize {
        self.local_rank
    }

    pub(crate) fn net(&self) -> Option<&Net> {
        self.parts.net.as_deref()
    }

    pub(crate) fn rma_client(&self) -> Option<&Arc<RmaClient>> {
        self.parts.rma_client.as_ref()
    }

    /// This rank's GPU, once it has one.
    pub fn device(&self) -> Option<usize> {
        self.parts.gpu.get().map(|gpu| gpu.device())
    }

    /// Gives this rank a GPU, by its CUDA ordinal, and uses that GPU's primary context.
    ///
    /// All ranks call this together, and it waits for them. Otherwise the first call on a stream does it, which
    /// cannot be in a group or a capture. If it fails on any rank it fails on all, and host calls still work.
    pub fn attach(&self, device: usize) -> Result<()> {
        self.attach_like(device, 0)
    }

    /// [`Self::attach`], with the kernels for at least so many `ranks`.
    pub(crate) fn attach_like(&self, device: usize, ranks: usize) -> Result<()> {
        let mut host = self.host()?;
        match self.device() {
            Some(own) if own == device => return Ok(()),
            Some(own) => return Err(Error::usage(format!("this rank already has GPU {own}, and keeps it"))),
            None => {}
        }
        host.begin(SetupStep::Attach)?;
        let net = self.parts.net.as_ref().map(|net| (net, tutti_net::buffer_sizes(net)));
        let proxy_scratch = net.map(|(_, buffer_sizes)| buffer_sizes.scratch);
        let gpu =
            host.within_host(|host| GpuRank::attach(host, device, ranks, proxy_scratch, &self.settings))?;
        if let Some((net, buffer_sizes)) = net {
            host.agree(proxy::start(self, net, &gpu, buffer_sizes))?;
        }
        self.parts.gpu.get_or_init(|| gpu);
        Ok(())
    }

    /// Waits until every rank has called it. It does not wait for any stream.
    pub fn barrier(&self) -> Result<()> {
        self.host()?.barrier()
    }

    /// Returns the communicator's error, if it has failed. A GPU call's error is set before the call completes,
    /// so check after synchronising its stream. A peer that dies between calls fails the next call that needs it.
    pub fn check(&self) -> Result<()> {
        self.parts.node_group.control.check()
    }

    /// How long this rank waits for a peer before the communicator fails.
    pub fn timeout(&self) -> Duration {
        self.node_group().control.statuses()[self.local_rank].timeout()
    }

    /// Changes how long this rank waits for a peer, in calls that are under way too. `None` restores what the communicator was made
    /// with, which those that are made from it take in any case.
    pub fn set_timeout(&self, timeout: Option<Duration>) -> Result<()> {
        let config = timeout.map_or(Config::new(), |timeout| Config::new().timeout(timeout));
        self.node_group().control.statuses()[self.local_rank].set_timeout(&config.0.over(self.settings)?);
        Ok(())
    }

    /// A forked child cannot use CUDA.
    fn usable_gpu(&self) -> Option<&Arc<GpuRank>> {
        if self.parts.node_group.control.is_inherited() { None } else { self.parts.gpu.get() }
    }

    /// Waits for the GPU calls that this rank has made outside graphs, failed ones too, then [checks](Self::check).
    pub fn synchronize(&self) -> Result<()> {
        let gpu = self.usable_gpu();
        let waited = gpu.map_or(Ok(()), |gpu| gpu.synchronize());
        self.check().and(waited)
    }

    /// Waits at most `time` for this rank to have no unfinished GPU call, and returns whether it has none. Of a graph's
    /// calls it sees only one that is waiting for a peer.
    #[doc(hidden)]
    pub fn is_idle_within(&self, time: Duration) -> bool {
        let gpu = self.usable_gpu();
        // A context that reports an error runs nothing more.
        gpu.is_none_or(|gpu| gpu.falls_idle(time).unwrap_or(true))
    }

    /// Fails the communicator on all ranks, which ends their waiting calls and kernels. It needs no peer, returns
    /// at once, and may be called from any thread, any number of times.
    ///
    /// ```
    /// tutti::spawn(2, |comm| {
    ///     if comm.rank() == 1 {
    ///         comm.abort();
    ///     }
    ///     assert_eq!(comm.barrier().unwrap_err().ranks(), [1]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    pub fn abort(&self) {
        self.parts.node_group.control.abort(self.local_rank());
        self.net().into_iter().for_each(Net::spread_failure);
    }

    /// [`Self::abort`], which lets a shrink that is under way go on.
    #[doc(hidden)]
    pub fn abort_calls(&self) {
        self.parts.node_group.control.abort_calls(self.local_rank());
        self.net().into_iter().for_each(Net::spread_failure);
    }

    /// A handle through which others can check and abort this communicator.
    pub fn health(&self) -> Health {
        Health { control: self.parts.node_group.control.clone(), local_rank: self.local_rank() }
    }

    /// How this rank's latest call through [`On`](crate::On) or [`Self::submit`] was carried out. For a GPU call, ask once
    /// it has completed. Calls made by [`Self::start`] do not count.
    pub fn last_route(&self) -> Option<Route> {
        let [protocol, placement, on_gpu, _] = self.route.load(Relaxed).to_le_bytes().map(usize::from);
        let protocol = *Protocol::ALL.get(protocol)?;
        let placement = *Placement::ALL.get(placement)?;
        let fell_back = on_gpu == 1 && self.parts.gpu.get().is_some_and(|gpu| gpu.fell_back());
        Some(Route { protocol: if fell_back { Protocol::Staged } else { protocol }, placement })
    }

    /// Whether a CUDA graph with a call of this rank still exists, or still runs.
    #[doc(hidden)]
    pub fn is_in_graphs(&self) -> bool {
        self.parts.gpu.get().is_some_and(|gpu| gpu.is_in_graphs())
    }

    /// Whether some two ranks are attached to the same GPU.
    pub fn shares_gpu(&self) -> bool {
        self.parts.gpu.get().is_some_and(|gpu| gpu.shares_gpu())
    }

    /// The memory that the communicator holds for this rank, on the host and the GPU. No call makes it grow.
    pub fn scratch_bytes(&self) -> usize {
        self.parts.node_group.layout.bytes_per_rank()
            + self.parts.gpu.get().map_or(0, |gpu| gpu.scratch_bytes())
    }

    /// A number that all its ranks have alike, and that tells it from other communicators. It is no secret.
    pub fn hash(&self) -> u64 {
        *self.parts.hash.get_or_init(|| bytemuck::cast::<_, [u64; 2]>(self.secret().prove("hash", &[]))[0])
    }

    #[inline]
    pub(crate) fn collective_on_host(&self, request: &HostRequest) -> Result<()> {
        tutti_cpu::check_operator(request, self.rank)?;
        let protocol = self.host()?.call(request)?;
        self.took(protocol, Placement::Host, false);
        Ok(())
    }

    #[inline]
    pub(crate) fn transfer_on_host(&self, request: HostRequest) -> Result<Envelope> {
        let _range = log::range(&request.call);
        let finished = self.p2p().call(request)?;
        self.took(finished.protocol, Placement::Host, false);
        Ok(finished.envelope)
    }

    #[inline]
    pub(crate) fn call_on_stream(
        &self,
        request: DeviceRequest,
        stream: Stream,
        may_capture: bool,
    ) -> Result<()> {
        let _turn = if request.call.collective.is_transfer() { None } else { Some(self.take_turn(true)?) };
        let (protocol, placement) = self.gpu_for(stream)?.call(request, stream, may_capture)?;
        self.took(protocol, placement, true);
        Ok(())
    }

    #[inline]
    pub(crate) fn took(&self, protocol: Protocol, placement: Placement, on_gpu: bool) {
        self.route.store(u32::from_le_bytes([protocol as u8, placement as u8, on_gpu.into(), 0]), Relaxed);
    }

    pub(crate) fn shared_host(&self) -> &Arc<Mutex<HostRank>> {
        &self.parts.host
    }

    /// Lets host calls on a window go direct. All ranks adopt the same windows in the same order.
    pub(crate) fn adopt(&self, host: &mut HostRank, window: &Arc<Window>) {
        host.engine.node.adopt(window);
        self.p2p().adopt(window);
    }

    pub(crate) fn kept(&self) -> &Kept {
        &self.parts.kept
    }

    pub(crate) fn p2p(&self) -> &Arc<P2p<HostPtr>> {
        &self.parts.p2p
    }

    pub(crate) fn background(&self) -> &Background {
        &self.parts.background
    }

    pub(crate) fn attached_gpu(&self) -> Option<&Arc<GpuRank>> {
        self.parts.gpu.get()
    }

    pub(crate) fn gpu(&self) -> Result<&Arc<GpuRank>> {
        self.check()?;
        self.parts
            .gpu
            .get()
            .ok_or_else(|| Error::usage("this rank has no GPU yet; call `attach` on all ranks first"))
    }

    /// This rank's GPU, which is the stream's if it had none.
    #[inline]
    pub(crate) fn gpu_for(&self, stream: Stream) -> Result<&Arc<GpuRank>> {
        if self.parts.gpu.get().is_none() {
            self.check()?;
            self.attach(stream.device()?)?;
        }
        self.gpu()
    }

    /// This rank's GPU, and the most ranks that its kernels serve.
    pub(crate) fn gpu_and_capacity(&self) -> Option<(usize, usize)> {
        self.parts.gpu.get().map(|gpu| (gpu.device(), gpu.capacity()))
    }

    pub(crate) fn shrinking(&self) -> std::sync::MutexGuard<'_, Option<Error>> {
        lock(&self.parts.shrinking)
    }

    /// Notes that its first ranks are these `members` of `parent`.
    pub(crate) fn made_from(mut self, parent: &Self, members: Vec<usize>) -> Self {
        self.parents = members;
        self.parts.predecessors.extend(parent.parts.predecessors.iter().cloned());
        self
    }

    /// Keeps the control service of a parent that has shrunk.
    pub(crate) fn keeping(mut self, service: Option<Arc<Task>>) -> Self {
        self.parts.predecessors.extend(service);
        self
    }

    pub(crate) fn node_group(&self) -> &Arc<NodeGroup> {
        &self.parts.node_group
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.parts.node_group.control.is_inherited() {
            return;
        }
        let health = self.health();
        health.while_dropping(|| {
            self.parts.background.finish();
            self.parts.p2p.close();
        });
        if let Some(gpu) = self.parts.gpu.get() {
            gpu.close();
        }
        self.parts.node_group.control.leave(self.local_rank());
        if let Some(net) = self.net() {
            if let Some(engine) = &mut lock(&self.parts.host).engine.net {
                engine.close();
            }
            self.rma_client().into_iter().for_each(|rma_client| rma_client.close());
            net.leave();
        }
        // SAFETY: nothing uses the parts after this.
        unsafe { ManuallyDrop::drop(&mut self.parts) };
    }
}

impl std::fmt::Debug for Communicator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank)
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}
