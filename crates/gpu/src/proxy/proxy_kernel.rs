//! The host's side of the proxy kernel, the kernel that does a call's copies and reductions: see `proxy.cuh`.
//!
//! The proxy thread writes *commands* into a ring in pinned memory. The blocks take them in turn, and each writes back its *progress*:
//! the number of its next command. No two blocks poll one cache line, since a GPU makes such reads of host memory one at a time.
//! Nothing here calls CUDA, whose locks the program's own threads may hold until the call has ended.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize, fence};

use tutti_base::op::{BufferSizes, DeviceBuffers, MemoryOps, Packer, PerDirection, RmaOp, Sequence, Strided};
use tutti_base::op::{DevicePtr, DeviceRequest, Direction, HostPtr, Ptr};
use tutti_base::os::memory::Mapping;
use tutti_base::wait::Backoff;
use tutti_base::{Error, ErrorKind, Result};
use tutti_control::node::{Control, RankStatus};
use tutti_hal::Device;
use tutti_plan::hosts::Branch;
use tutti_plan::{Op, Reducer};

use crate::abi::{COMMAND_LEAVES, COMMANDS, Command, CommandKind, ProxyArgument};
use crate::attach::SharedResources;
use crate::process_registry::HostRegistration;
use crate::{GpuRank, Shareable};

pub(super) const MOST_BLOCKS: usize = 32;
/// Work is cut into commands of at least so many bytes, which is a whole number of tiles.
const COMMAND_BYTES: usize = 32 << 10;

// The words that open the pinned memory. Each has a cache line of its own.
const LINE: usize = 128;
const ARRIVAL_AT: usize = 0;
const BLOCK_WORDS_AT: usize = LINE;
const COMMANDS_AT: usize = BLOCK_WORDS_AT + MOST_BLOCKS * 2 * LINE;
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
        let proxy_kernel = Self {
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
        };
        (0..MOST_BLOCKS).for_each(|block| proxy_kernel.progress(block).store(block as u64, Relaxed));
        Ok(proxy_kernel)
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
        let [arrival, block_words, commands] =
            [ARRIVAL_AT, BLOCK_WORDS_AT, COMMANDS_AT].map(|at| self.pin.start + at);
        ProxyArgument {
            arrival,
            block_words,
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

    fn progress(&self, block: usize) -> &AtomicU64 {
        self.word(BLOCK_WORDS_AT + block * 2 * LINE)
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
        let blocks = self.blocks.load(Relaxed);
        let next = self.issued.load(Relaxed) + blocks as u64;
        (blocks..MOST_BLOCKS).for_each(|block| self.progress(block).store(next + block as u64, Relaxed));
        let end = Command { count: next as usize, ..Command::default() };
        (0..blocks).try_for_each(|_| self.issue(CommandKind::End, end).map(drop))
    }

    /// Ends every kernel, now and later.
    pub(super) fn stop(&self) {
        (0..MOST_BLOCKS)
            .for_each(|block| self.word(BLOCK_WORDS_AT + (2 * block + 1) * LINE).store(1, Release));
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
            bytemuck::cast::<_, [u32; 32]>(Command { kind: kind as u32, ..command }).into_iter().enumerate()
        {
            self.word(slot + index * size_of::<u64>()).store((number + 1) << 32 | u64::from(word), Relaxed);
        }
        self.issued.store(number + 1, Relaxed);
        Ok(Sequence(number + 1))
    }

    /// Shares out so many elements among the blocks. `part` makes the command for some of them.
    fn issue_parts(
        &self,
        kind: CommandKind,
        (count, element_bytes): (usize, usize),
        part: impl Fn(Range<usize>) -> Command,
    ) -> Result<Sequence> {
        let grain = COMMAND_BYTES.div_ceil(element_bytes);
        let each = count.div_ceil(self.blocks.load(Relaxed)).next_multiple_of(grain).max(grain);
        for start in (0..count).step_by(each) {
            self.issue(kind, part(start..count.min(start + each)))?;
        }
        Ok(Sequence(self.issued.load(Relaxed)))
    }

    /// Writes a list of leaves that is too long for a command, and returns its address in kernels.
    fn list_leaves(&self, leaves: &[u64]) -> Result<DevicePtr> {
        if self.leaves_used.load(Relaxed) + leaves.len() > self.buffer_sizes.leaves {
            self.wait()?;
            self.leaves_used.store(0, Relaxed);
        }
        let first = LEAVES_AT + self.leaves_used.fetch_add(leaves.len(), Relaxed) * size_of::<u64>();
        for (index, leaf) in leaves.iter().enumerate() {
            self.word(first + index * size_of::<u64>()).store(*leaf, Relaxed);
        }
        Ok(self.pin.start + first)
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
        self.issue_parts(CommandKind::Copy, (bytes, 1), |part| Command {
            to: to + part.start,
            from: from + part.start,
            count: part.len(),
            ..Command::default()
        })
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
        let leaves = Vec::from_iter(branches.iter().zip(Branch::joins(branches)).map(|(branch, joins)| {
            u64::from(branch.is_wide) << 63 | u64::from(joins) << 57 | branch.at.addr() as u64
        }));
        let ranks: usize = branches.iter().map(|branch| branch.ranks.len()).sum();
        let kind = match ranks {
            _ if is_result => CommandKind::ReduceRoot,
            1 => CommandKind::Scale,
            _ => CommandKind::Reduce,
        };
        let averages =
            matches!(call.op, Some(Reducer::Builtin { op, .. }) if op.on(call.dtype) == Op::Average);
        let from = if leaves.len() > COMMAND_LEAVES { self.list_leaves(&leaves)? } else { DevicePtr::NULL };
        let part = |part: Range<usize>| Command {
            to,
            from,
            skipped: part.start,
            count: part.len(),
            element_bytes: call.element_bytes() as u32,
            leaves: branches.len() as u32,
            divisor: if averages { ranks as u32 } else { 0 },
            first_leaves: std::array::from_fn(|index| leaves.get(index).copied().unwrap_or(0)),
            ..Command::default()
        };
        self.issue_parts(kind, (count, call.element_bytes() as usize), part).map(drop)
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
            let progress = |block| self.progress(block).load(Acquire);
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

    fn scratch(&self, local_rank: usize) -> DevicePtr {
        self.shared.scratch.part(local_rank) + self.shared.comm.staging_at as usize
    }

    fn scratch_bytes(&self) -> usize {
        self.buffer_sizes.scratch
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
        let receive = send.filter(|_| self.device.arch.is_from_sm_90() && cfg!(target_arch = "x86_64"));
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
        if packing.is_contiguous() {
            // SAFETY: the caller has lent one end, and the other is the list buffer.
            unsafe { self.copy(DevicePtr::new(from.first), DevicePtr::new(to.first), packed.len()) }?;
        } else {
            let element = |side: Strided, index: usize| {
                DevicePtr::new(side.first.wrapping_add_signed((index * element_bytes) as isize * side.stride))
            };
            self.issue_parts(CommandKind::StridedCopy, (count, element_bytes), |part| Command {
                to: element(to, part.start),
                from: element(from, part.start),
                count: part.len(),
                to_stride: to.stride,
                from_stride: from.stride,
                element_bytes: element_bytes as u32,
                ..Command::default()
            })?;
        }
        let take = |list_buffer: &mut [u8]| {
            if !is_back {
                packed.copy_from_slice(&list_buffer[..packed.len()]);
            }
        };
        self.use_list_buffer(take).map(drop)
    }
}
