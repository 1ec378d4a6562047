//! What the ranks do together before the first call: compare their settings, and get kernels and scratch.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tutti::raw::{Allocation, CustomKernel};
use tutti::{Communicator, DType, Error, ErrorKind, Memory, Op, Result};
use tutti_plan::{describe_parties, name_ranks};

use crate::MAX_WIDTH;

/// What all ranks have agreed on.
pub(crate) struct Setup {
    /// The hash of the communicator, and this rank.
    owner: (u64, usize),
    pub(crate) memory: Memory,
    /// Tells it from others with the same settings.
    pub(crate) number: u64,
    /// Whether a rank can write to every other's scratch.
    pub(crate) reaches_peers: bool,
    /// The most blocks of a kernel that waits for its peers.
    pub(crate) collective_blocks: usize,
    pub(crate) multiprocessors: usize,
}

pub(crate) fn check_rows(width: usize, dtype: DType) -> Result<()> {
    if !matches!(dtype, DType::F16 | DType::BF16 | DType::F32) {
        return Err(Error::argument(format!("rows must be of f16, bf16 or f32, and not of {dtype}")));
    }
    check_range("width", width, MAX_WIDTH)
}

pub(crate) fn check_range(name: &str, value: usize, most: usize) -> Result<()> {
    if !(1..=most).contains(&value) {
        return Err(Error::argument(format!("`{name}` is {value}, but must be from 1 to {most}")));
    }
    Ok(())
}

/// Room for the description of any settings.
const TEXT_BYTES: usize = 256;

impl Setup {
    /// All ranks call this together, and get a mismatch unless they describe the same.
    pub(crate) fn new(comm: &Communicator, memory: Memory, settings: &str) -> Result<Self> {
        static MADE: AtomicU64 = AtomicU64::new(1);
        let limits = (memory == Memory::Gpu).then(|| comm.kernel_limits()).transpose()?;
        // Loading a kernel waits for those that run, so none may be waiting for a peer by then.
        comm.synchronize()?;
        let settings = format!("{settings} in {} memory", if limits.is_some() { "GPU" } else { "host" });
        let mut own = [b' '; TEXT_BYTES];
        own.iter_mut().zip(settings.bytes()).for_each(|(place, letter)| *place = letter);
        let mut all = vec![own; comm.size()];
        comm.all_gather(&[own], &mut all)?;
        if all.iter().any(|theirs| *theirs != own) {
            let describe = |text: &[u8; TEXT_BYTES]| String::from_utf8_lossy(text).trim_end().to_owned();
            let (ranks, message) = describe_parties(all.into_iter().enumerate(), describe);
            return Err(Error::new(ErrorKind::Mismatch, message).blaming(ranks));
        }

        let reaches_peers = limits.map_or(comm.network().is_none(), |limits| limits.reaches_peers);
        let number = if comm.rank() == 0 { MADE.fetch_add(1, Relaxed) } else { u64::MAX };
        let mut least =
            [number, reaches_peers.into(), limits.map_or(0, |limits| limits.collective_blocks.into())];
        comm.all_reduce_in_place(&mut least[..], Op::Min)?;
        Ok(Self {
            owner: (comm.hash(), comm.rank()),
            memory,
            number: least[0],
            reaches_peers: least[1] == 1,
            collective_blocks: least[2] as usize,
            multiprocessors: limits.map_or(0, |limits| limits.multiprocessors as usize),
        })
    }

    #[inline]
    pub(crate) fn check_owner(&self, comm: &Communicator, call: &str) -> Result<()> {
        if self.owner != (comm.hash(), comm.rank()) {
            return Err(Error::refusal(
                call,
                comm.rank(),
                "it was set up on another communicator, or by another rank",
            ));
        }
        Ok(())
    }
}

/// All ranks call this together. It fails on all, or on none.
pub(crate) fn load_kernel(comm: &Communicator, source: &str) -> Result<CustomKernel> {
    let kernel = comm.load_custom_kernel(source);
    let mut failed = vec![false; comm.size()];
    comm.all_gather(&[kernel.is_err()][..], &mut failed)?;
    let (kernel, ranks) = (kernel?, Vec::from_iter((0..comm.size()).filter(|rank| failed[*rank])));
    if !ranks.is_empty() {
        return Err(
            Error::unavailable(format!("{} could not load a kernel", name_ranks(&ranks))).blaming(ranks)
        );
    }
    Ok(kernel)
}

/// Memory of one size on every rank.
pub(crate) struct Scratch(Allocation);

impl Scratch {
    pub(crate) fn new(comm: &Communicator, bytes: usize, memory: Memory) -> Result<Self> {
        comm.allocate(bytes, memory).map(Self)
    }

    /// This rank's.
    pub(crate) fn addresses(&self) -> Range<usize> {
        let start = self.0.as_ptr().expose_provenance();
        start..start + self.0.len()
    }

    /// How far each rank's lies after the one before, if they are on one host.
    pub(crate) fn stride(&self) -> usize {
        self.0.peer(0).zip(self.0.peer(1)).map_or(0, |(first, second)| second.addr() - first.addr())
    }
}
