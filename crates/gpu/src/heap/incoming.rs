//! The calls of other hosts on a PE's memory, which must go on while CUDA holds up the program's context.
//!
//! Freeing memory and loading a kernel wait for the context's running kernels, and all later work waits for them. One of those
//! kernels may be waiting for this very call. So a call is a launch that can be *revoked*, made by a thread that does nothing
//! else. If it has not run in time, it is revoked, and made in a second context, which CUDA does not hold up.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use tutti_base::error::Doing;
use tutti_base::log::log;
use tutti_base::op::{Kind, Packer, Ptr, RmaOp, Strided};
use tutti_base::os::memory::Mapping;
use tutti_base::sync::lock;
use tutti_base::wait::Backoff;
use tutti_base::{Error, ErrorKind, Result};
use tutti_hal::OwnStream;

use super::bounce_buffer::BounceBuffer;
use super::rma_kernel::RmaKernel;
use crate::GpuRank;
use crate::abi::{BlockState, Revocable};
use crate::process_registry::HostRegistration;

/// How long a launch may take before the second context is made, which costs much memory, and how long after that.
const FIRST_PATIENCE: Duration = Duration::from_millis(250);
const LATER_PATIENCE: Duration = Duration::from_millis(10);

const NO_SECOND_CONTEXT: &str = "other hosts cannot reach this PE while it frees memory or loads a kernel behind a running one, \
                                 since it has no second CUDA context";

/// A launch has blocks of one warp, which fit beside a grid that waits for them. Each takes a share of at least so many bytes.
const MOST_BLOCKS: usize = 32;
const LEAST_SHARE: usize = 2 << 10;

/// Offsets in the pinned words: whether the launch is revoked, an atomic's old value, and each block's state.
const REVOKED_AT: usize = 0;
const FETCHED_AT: usize = 64;
const STATES_AT: usize = 128;

type Launch = (RmaOp, Revocable);

pub struct IncomingRma {
    kernel: RmaKernel,
    rank: Arc<GpuRank>,
    /// No other work is on it, since a revoked launch would hold that up.
    stream: Arc<OwnStream>,
    bounce_buffer: BounceBuffer,
    pin: HostRegistration,
    words: Arc<Mapping>,
    /// Why the launching thread has ended.
    failure: Arc<OnceLock<Error>>,
    state: Mutex<State>,
}

struct State {
    /// The launching thread, until it is closed.
    launcher: Option<(mpsc::Sender<Launch>, JoinHandle<()>)>,
    /// Those of the latest launch.
    blocks: usize,
    /// It is made when it is first needed.
    second_context: Option<(RmaKernel, OwnStream)>,
}

impl IncomingRma {
    pub(super) fn new(rank: &Arc<GpuRank>, kernel: RmaKernel) -> Result<Self> {
        let (pin, words) = HostRegistration::fresh(kernel.device, STATES_AT + 4 * MOST_BLOCKS)?;
        let (bounce_buffer, stream) =
            (BounceBuffer::new(kernel.device)?, Arc::new(OwnStream::urgent(kernel.device)?));
        let ((launches, queue), failure) = (mpsc::channel(), Arc::new(OnceLock::new()));
        let (own_stream, reported) = (stream.clone(), failure.clone());
        let thread = std::thread::Builder::new()
            .name("tutti-launcher".to_owned())
            .spawn(move || _ = launch_all(&queue, kernel, &own_stream).map_err(|error| reported.set(error)))
            .doing("start the heap's thread")?;
        let state = Mutex::new(State { launcher: Some((launches, thread)), blocks: 0, second_context: None });
        Ok(Self { kernel, rank: rank.clone(), stream, bounce_buffer, pin, words, failure, state })
    }

    fn word(&self, at: usize) -> &AtomicU32 {
        // SAFETY: the words are aligned, and lie in the mapping.
        unsafe { AtomicU32::from_ptr(self.words.start().add(at).cast()) }
    }

    fn block_is(&self, block: usize, state: BlockState) -> bool {
        self.word(STATES_AT + 4 * block).load(SeqCst) == state as u32
    }

    fn have_ended(&self, blocks: usize) -> bool {
        (0..blocks)
            .all(|block| self.block_is(block, BlockState::Done) || self.block_is(block, BlockState::Skipped))
    }

    /// Returns whether it `holds` in time.
    fn poll(&self, time: Duration, holds: impl Fn() -> bool) -> Result<bool> {
        Backoff::default().try_until(time, || self.failure.get().cloned().map_or_else(|| Ok(holds()), Err))
    }

    /// Ends a wait that has gone on `since` then, if the communicator has failed or its timeout has passed.
    fn check_wait(&self, since: Instant) -> Result<()> {
        self.rank.control().check()?;
        if since.elapsed() > self.rank.timeout {
            return Err(Error::new(
                ErrorKind::Timeout,
                "the GPU did not get to a call from another host in time",
            ));
        }
        Ok(())
    }

    /// Makes an atomic, and returns the old value.
    ///
    /// # Safety
    /// Its word must be valid, and aligned.
    pub unsafe fn fetch(&self, atomic: &RmaOp) -> Result<u64> {
        let mut state = lock(&self.state);
        let from = Strided::contiguous(self.pin.start.addr() + FETCHED_AT);
        // SAFETY: passed on. The lock keeps the place of the old value ours, and the kernel has written it.
        unsafe {
            self.run(&mut state, &RmaOp { from, ..*atomic })?;
            Ok(self.words.start().add(FETCHED_AT).cast::<u64>().read_volatile())
        }
    }

    /// Completes a call, exactly once.
    ///
    /// # Safety
    /// Its addresses must be valid in kernels, for as long as the heap is.
    unsafe fn run(&self, state: &mut State, rma_op: &RmaOp) -> Result<()> {
        // While the latest launch is held up, so would this one be.
        let left = if self.have_ended(state.blocks) { self.launch(state, rma_op)? } else { vec![*rma_op] };
        if left.is_empty() {
            return Ok(());
        }
        let Some((kernel, stream)) = &state.second_context else {
            return Err(Error::usage("an earlier call from another host has failed"));
        };
        let _current = kernel.device.enter_beside_captures()?;
        // SAFETY: passed on.
        left.iter().try_for_each(|share| unsafe { kernel.start(share, stream.handle()) })?;
        stream.finish(self.rank.timeout)
    }

    /// Tries a call in the program's context, and returns the shares that it will never make there.
    fn launch(&self, state: &mut State, rma_op: &RmaOp) -> Result<Vec<RmaOp>> {
        let share =
            rma_op.count.div_ceil(MOST_BLOCKS).next_multiple_of(LEAST_SHARE.div_ceil(rma_op.element_bytes));
        let blocks = rma_op.count.div_ceil(share);
        self.word(REVOKED_AT).store(0, SeqCst);
        (0..blocks)
            .for_each(|block| self.word(STATES_AT + 4 * block).store(BlockState::Queued as u32, SeqCst));
        state.blocks = blocks;
        let revocable =
            Revocable { revoked: self.pin.start + REVOKED_AT, states: self.pin.start + STATES_AT, share };
        // If the thread has ended, it has said why.
        let _ = state.launcher.as_ref().map(|(launches, _)| launches.send((*rma_op, revocable)));

        let (since, mut has_warned) = (Instant::now(), false);
        let patience = if state.second_context.is_some() { LATER_PATIENCE } else { FIRST_PATIENCE };
        loop {
            if self.poll(patience, || self.have_ended(blocks))? {
                return Ok(Vec::new());
            }
            self.check_wait(since)?;
            match self.open_second_context(state) {
                Ok(()) => break,
                Err(error) if !has_warned => log!(WARN, "{NO_SECOND_CONTEXT}: {error}"),
                Err(_) => {}
            }
            has_warned = true;
        }
        // A block says that it has started before it reads this. So one that is still queued afterwards will skip its share.
        self.word(REVOKED_AT).store(1, SeqCst);
        while !self.poll(patience, || (0..blocks).all(|block| !self.block_is(block, BlockState::Started)))? {
            self.check_wait(since)?;
        }
        let skipped = (0..blocks).filter(|block| !self.block_is(*block, BlockState::Done));
        Ok(skipped.map(|block| rma_op.part(block * share, share)).collect())
    }

    fn open_second_context(&self, state: &mut State) -> Result<()> {
        if state.second_context.is_none() {
            let device = self.kernel.device.second_context()?;
            state.second_context =
                Some((RmaKernel::load(device, self.kernel.handle)?, OwnStream::new(device)?));
            log!(INFO, "the GPU is held up, so a second CUDA context takes the calls of other hosts");
        }
        Ok(())
    }

    /// Ends the launching thread, and returns whether the GPU is done with all calls.
    pub(super) fn close(&self) -> bool {
        let mut state = lock(&self.state);
        if let Some((launches, thread)) = state.launcher.take() {
            drop(launches);
            let _ = thread.join();
        }
        let second = state.second_context.as_ref().map(|(_, stream)| stream);
        second.into_iter().chain([&*self.stream]).all(super::falls_idle)
    }
}

impl Packer for IncomingRma {
    unsafe fn pack(&self, packing: &RmaOp, room: &mut [u8], is_back: bool) -> Result<()> {
        let mut state = lock(&self.state);
        // SAFETY: the lock keeps the bounce buffer ours, and the caller vouches for the elements.
        unsafe {
            self.bounce_buffer.pack(packing, room, is_back, |copy| self.run(&mut state, &as_one_word(copy)))
        }
    }
}

/// A kernel may be polling a word that is put, and must not see a part of it.
fn as_one_word(copy: &RmaOp) -> RmaOp {
    debug_assert_eq!(copy.kind, Kind::Copy);
    let bytes = copy.count * copy.element_bytes;
    let is_word = matches!(bytes, 2 | 4 | 8) && (copy.to.first | copy.from.first).is_multiple_of(bytes);
    if is_word && copy.is_contiguous() { RmaOp { count: 1, element_bytes: bytes, ..*copy } } else { *copy }
}

fn launch_all(queue: &mpsc::Receiver<Launch>, kernel: RmaKernel, stream: &OwnStream) -> Result<()> {
    let _current = kernel.device.enter_beside_captures()?;
    while let Some((rma_op, revocable)) = next_launch(queue, || stream.handle().is_idle(kernel.device))? {
        // SAFETY: the caller of `run` vouches for the addresses, and the heap waits for the stream before it goes.
        unsafe { kernel.start_revocably(&rma_op, &revocable, stream.handle()) }?;
    }
    Ok(())
}

/// Waits for one, unless the queue is closed. Meanwhile it asks whether the stream `is_idle`, since only that tells of a fault.
fn next_launch(queue: &mpsc::Receiver<Launch>, is_idle: impl Fn() -> Result<bool>) -> Result<Option<Launch>> {
    let mut backoff = Backoff::default();
    loop {
        match queue.try_recv() {
            Err(mpsc::TryRecvError::Empty) if backoff.keeps_polling() => {}
            Err(mpsc::TryRecvError::Empty) if is_idle()? => return Ok(queue.recv().ok()),
            Err(mpsc::TryRecvError::Empty) => backoff.pause(),
            next => return Ok(next.ok()),
        }
    }
}
