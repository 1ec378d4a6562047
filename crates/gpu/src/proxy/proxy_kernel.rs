//! The host's side of the proxy kernel, the kernel that does a call's copies and reductions: see `proxy.cuh`.
//!
//! The proxy thread writes *commands* into a ring in pinned memory, and each block writes back how many it has done. Nothing
//! here calls CUDA, whose locks the program's own threads may hold until the call has ended.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize, fence};

use tutti_base::op::{
    BufferSizes, DeviceBuffers, MemoryOps, Packer, PerDirection, RmaOp, Scratch, Sequence, Strided,
};
use tutti_base::op::{DevicePtr, DeviceRequest, Direction, HostPtr, Ptr};
use tutti_base::os::memory::Mapping;
use tutti_base::wait::Backoff;
use tutti_base::{Error, ErrorKind, Result};
use tutti_control::node::{Control, RankStatus};
use tutti_hal::Device;
use tutti_plan::hosts::Branch;
use tutti_plan::{Op, Reducer};

use crate::abi::{COMMANDS, Command, CommandKind, ProxyArgument};
use crate::attach::SharedResources;
use crate::process_registry::HostRegistration;
use crate::{GpuRank, Shareable};

pub(super) const MOST_BLOCKS: usize = 32;

// The words that open the pinned memory. Each has a cache line of its own.
const LINE: usize = 128;
const ARRIVAL_AT: usize = 0;
const STOP_AT: usize = LINE;
const PROGRESS_AT: usize = 2 * LINE;
const COMMANDS_AT: usize = PROGRESS_AT + MOST_BLOCKS * LINE;
const LEAVES_AT: usize = COMMANDS_AT + COMMANDS * 2 * size_of::<Command>();

/// Only the proxy thread gives it commands. Graphs hold it too, for its memory.
pub struct ProxyKernel {
    pub(crate) buffer_sizes: BufferSizes,
    shared: Arc<SharedResources>,
    device: &'static Device,
    pub(super) rank: usize,
    issued: AtomicU64,
    /// The least progress that was last seen.
    done: AtomicU64,
    /// Those of the kernel that runs.
    blocks: AtomicUsize,
    leaves_used: AtomicUsize,
    /// Offsets in the pinned memory.
    list_buffer: usize,
    bounces: usize,
    pin: HostRegistration,
    mapping: Arc<Mapping>,
    /// The twins of the bounce buffers in GPU memory, if the network card can use that.
    direct: Option<Shareable>,
}

impl ProxyKernel {
    pub(super) fn new(rank: &GpuRank, buffer_sizes: BufferSizes, direct: Option<Shareable>) -> Result<Self> {
        let device = rank.device;
        let list_buffer = (LEAVES_AT + buffer_sizes.leaves * size_of::<u64>()).next_multiple_of(LINE);
        let bounces = (list_buffer + buffer_sizes.list_buffer).next_multiple_of(LINE);
        let bytes = (bounces + buffer_sizes.bounces).next_multiple_of(1 << 16);
        let ((pin, mapping), (issued, done, blocks, leaves_used)) =
            (HostRegistration::fresh(device, bytes)?, Default::default());
        Ok(Self {
            buffer_sizes,
            shared: rank.shared.clone(),
            device,
            rank: rank.rank,
            issued,
            done,
            blocks,
            leaves_used,
            list_buffer,
            bounces,
            pin,
            mapping,
            direct,
        })
    }

    pub(super) fn control(&self) -> &Control {
        &self.shared.node_group.control
    }

    pub(super) fn status(&self) -> &RankStatus {
        &self.control().statuses()[self.rank]
    }

    pub(crate) fn bytes_on_gpu(&self) -> usize {
        self.direct.as_ref().map_or(0, |_| self.buffer_sizes.bounces)
    }

    pub(super) fn proxy_argument(&self, entry: u64, number: u64) -> ProxyArgument {
        let [arrival, stop, progress, commands] =
            [ARRIVAL_AT, STOP_AT, PROGRESS_AT, COMMANDS_AT].map(|at| self.pin.start + at);
        ProxyArgument {
            arrival,
            stop,
            progress,
            commands,
            // Collectives send no headers across hosts, so each block has a word there, which a running kernel holds.
            claims: self.shared.scratch.part(self.rank) + self.shared.comm.headers_at as usize,
            me: self.rank as u64,
            entry,
            number,
        }
    }

    fn word(&self, at: usize) -> &AtomicU64 {
        // SAFETY: the words before the list buffer are aligned, and only ever used whole.
        unsafe { AtomicU64::from_ptr(self.mapping.start().add(at).cast()) }
    }

    /// The addresses of some pinned memory, on the host and in kernels.
    fn both(&self, at: usize) -> (HostPtr, DevicePtr) {
        (HostPtr::new(self.mapping.start().expose_provenance()) + at, self.pin.start + at)
    }

    /// The entry of a kernel that has started, if one has since the last time.
    pub(super) fn take_arrival(&self) -> Option<u64> {
        let arrival = self.word(ARRIVAL_AT);
        (arrival.load(Relaxed) != 0).then(|| arrival.swap(0, Acquire))
    }

    pub(super) fn begin(&self, blocks: usize) {
        self.blocks.store(blocks, Relaxed);
    }

    /// Lets the kernel end, once it has done its commands.
    pub(super) fn end(&self) -> Result<()> {
        // A block finds its first command by its progress, so those that this kernel lacks keep up here.
        let next = self.issued.load(Relaxed) + 1;
        (self.blocks.load(Relaxed)..MOST_BLOCKS)
            .for_each(|block| self.word(PROGRESS_AT + block * LINE).store(next, Relaxed));
        self.issue(CommandKind::End, Command::default()).map(drop)
    }

    /// Ends every kernel, now and later.
    pub(super) fn stop(&self) {
        self.word(STOP_AT).store(1, Release);
    }

    fn wait_for(&self, sequence: Sequence) -> Result<()> {
        let timeout = self.status().timeout();
        if self.is_done(sequence)
            || Backoff::default()
                .try_until(timeout, || self.control().check().map(|()| self.is_done(sequence)))?
        {
            return Ok(());
        }
        let error = Error::new(
            ErrorKind::Timeout,
            "other kernels kept part of this call's from running until the timeout",
        );
        Err(self.control().fail(error.on_rank(self.control().name(self.rank)), 0))
    }

    fn issue(&self, kind: CommandKind, command: Command) -> Result<Sequence> {
        let number = self.issued.load(Relaxed);
        self.wait_for(Sequence((number + 1).saturating_sub(COMMANDS as u64)))?;
        let slot = COMMANDS_AT + number as usize % COMMANDS * 2 * size_of::<Command>();
        // The kernel acquires what the command names, once it has seen every word.
        fence(Release);
        for (index, word) in
            bytemuck::cast::<_, [u32; 16]>(Command { kind: kind as u32, ..command }).into_iter().enumerate()
        {
            self.word(slot + index * size_of::<u64>()).store((number + 1) << 32 | u64::from(word), Relaxed);
        }
        self.issued.store(number + 1, Relaxed);
        Ok(Sequence(number + 1))
    }

    /// The pinned memory for small things that both sides use, once the kernel has left it. Returns its address in kernels.
    pub(crate) fn use_list_buffer(&self, with: impl FnOnce(&mut [u8])) -> Result<DevicePtr> {
        let (on_host, in_kernels) = self.both(self.list_buffer);
        self.wait()?;
        // SAFETY: the list buffer is this thread's while no command is open.
        with(unsafe { std::slice::from_raw_parts_mut(on_host.as_ptr(), self.buffer_sizes.list_buffer) });
        Ok(in_kernels)
    }
}

/// Each of its calls needs a running kernel.
impl MemoryOps<DevicePtr> for ProxyKernel {
    unsafe fn copy(&self, from: DevicePtr, to: DevicePtr, bytes: usize) -> Result<Sequence> {
        self.issue(CommandKind::Copy, Command { to, from, count: bytes, ..Command::default() })
    }

    unsafe fn reduce(
        &self,
        request: &DeviceRequest,
        is_result: bool,
        branches: &[Branch<DevicePtr>],
        to: DevicePtr,
        count: usize,
    ) -> Result<()> {
        let call = &request.call;
        if self.leaves_used.load(Relaxed) + branches.len() > self.buffer_sizes.leaves {
            self.wait()?;
            self.leaves_used.store(0, Relaxed);
        }
        let first = LEAVES_AT + self.leaves_used.fetch_add(branches.len(), Relaxed) * size_of::<u64>();
        for (index, (branch, joins)) in branches.iter().zip(Branch::joins(branches)).enumerate() {
            let leaf = u64::from(branch.is_wide) << 63 | u64::from(joins) << 57 | branch.at.addr() as u64;
            self.word(first + index * size_of::<u64>()).store(leaf, Relaxed);
        }
        let leaves: usize = branches.iter().map(|branch| branch.ranks.len()).sum();
        let kind = match leaves {
            _ if is_result => CommandKind::ReduceRoot,
            1 => CommandKind::Scale,
            _ => CommandKind::Reduce,
        };
        let averages =
            matches!(call.op, Some(Reducer::Builtin { op, .. }) if op.on(call.dtype) == Op::Average);
        let command = Command {
            to,
            from: self.pin.start + first,
            count,
            element_bytes: call.element_bytes() as u32,
            leaves: branches.len() as u32,
            divisor: if averages { leaves as u32 } else { 0 },
            ..Command::default()
        };
        self.issue(kind, command).map(drop)
    }

    fn counts(&self, request: &DeviceRequest, direction: Direction) -> Result<Vec<u64>> {
        let list = request.buffer(direction);
        if list.is_empty() {
            return Ok(Vec::new());
        }
        let mut words = vec![0u64; list.len() / size_of::<u64>()];
        let packing = RmaOp::copy(Strided::contiguous(0), Strided::contiguous(list.start), list.len(), 1);
        // SAFETY: the request has lent the list, which has a word for each rank and so fits the list buffer.
        unsafe { self.pack(&packing, bytemuck::cast_slice_mut(&mut words), false) }.map(|()| words)
    }

    fn is_done(&self, Sequence(commands): Sequence) -> bool {
        if self.done.load(Relaxed) < commands {
            let progress = |block| self.word(PROGRESS_AT + block * LINE).load(Acquire);
            self.done.store((0..self.blocks.load(Relaxed)).map(progress).min().unwrap_or(commands), Relaxed);
        }
        self.done.load(Relaxed) >= commands
    }

    fn wait(&self) -> Result<()> {
        self.wait_for(Sequence(self.issued.load(Relaxed)))
    }

    /// One block takes them in order anyway.
    fn order(&self) -> Result<()> {
        if self.blocks.load(Relaxed) == 1 { Ok(()) } else { self.wait() }
    }

    fn scratch(&self) -> Scratch<DevicePtr> {
        let SharedResources { scratch, comm, .. } = &*self.shared;
        Scratch {
            first: scratch.part(0) + comm.staging_at as usize,
            stride: scratch.stride,
            bytes: self.buffer_sizes.scratch,
        }
    }

    fn lend(&self, list: &mut [u64]) -> Result<DevicePtr> {
        self.use_list_buffer(|list_buffer| {
            list_buffer[..size_of_val(list)].copy_from_slice(bytemuck::cast_slice(list))
        })
    }

    fn take_back(&self, list: &mut [u64]) -> Result<()> {
        let list = bytemuck::cast_slice_mut(list);
        self.use_list_buffer(|list_buffer| list.copy_from_slice(&list_buffer[..list.len()])).map(drop)
    }

    fn in_context(&self, work: &mut dyn FnMut()) {
        let _current = self.device.enter_beside_captures();
        work();
    }

    fn device_buffers(&self) -> Option<DeviceBuffers> {
        let (on_host, on_device) = self.both(self.bounces);
        let send = self.direct.as_ref().map(|direct| DevicePtr::new(direct.start()));
        // Before Hopper, a running kernel may miss a card's writes unless they are flushed, and the driver's flush can be held up.
        let receive = send.filter(|_| self.device.arch >= 90 && cfg!(target_arch = "x86_64"));
        Some(DeviceBuffers {
            on_host,
            on_device,
            direct: PerDirection { send, receive },
            gpu: self.device.pci_address,
        })
    }
}

impl Packer for ProxyKernel {
    unsafe fn pack(&self, packing: &RmaOp, packed: &mut [u8], is_back: bool) -> Result<()> {
        let list_buffer = self.use_list_buffer(|list_buffer| {
            if is_back {
                list_buffer[..packed.len()].copy_from_slice(packed);
            }
        })?;
        let RmaOp { to, from, count, element_bytes, .. } =
            RmaOp { to: Strided::contiguous(list_buffer.addr()), ..*packing }.turned(is_back);
        let ends =
            Command { to: DevicePtr::new(to.first), from: DevicePtr::new(from.first), ..Command::default() };
        if packing.is_contiguous() {
            self.issue(CommandKind::Copy, Command { count: packed.len(), ..ends })?;
        } else {
            let (to_stride, from_stride) = (to.stride, from.stride);
            self.issue(
                CommandKind::StridedCopy,
                Command { count, to_stride, from_stride, element_bytes: element_bytes as u32, ..ends },
            )?;
        }
        let take = |list_buffer: &mut [u8]| {
            if !is_back {
                packed.copy_from_slice(&list_buffer[..packed.len()]);
            }
        };
        self.use_list_buffer(take).map(drop)
    }
}
