//! The call on a stream: one kernel for a few tokens, and otherwise an all-reduce and a kernel.
//!
//! Packets take twice the bytes of their data, and a kernel that waits for its peers may have only a few blocks. So for many
//! tokens it is faster to leave the links to the ordinary all-reduce, and then to normalise on the whole GPU.

use std::ops::Range;

use tutti::raw::{Call, CustomKernel, Queue};
use tutti::{Communicator, DType, Memory, Result};
use tutti_plan::abi::Mirrored;
use tutti_plan::mirrored;

use super::{CheckedNorm, Scaling};
use crate::kernel::{Launcher, THREADS, VECTOR, WaitsFor, source};
use crate::setup::{Scratch, Setup, load_kernel};

/// A thread of the fused kernel holds a vector of each.
const MOST_RANKS: usize = 8;
/// The most that the fused kernel sums, in all of its rows.
const MOST_BYTES: usize = 1 << 20;
/// If a block would send more than this in one shot, a second hop takes less time.
const ONE_SHOT_BYTES: usize = 32 << 10;
/// Slices are whole warps, of any width.
const SLICE_GRAIN: usize = 64;
/// As in `all_reduce_norm.cuh`.
const HALVES_AT: usize = 128;

pub(super) struct Kernels {
    after_sum: CustomKernel,
    fused: Option<Fused>,
}

struct Fused {
    kernel: CustomKernel,
    /// It has room for so many tokens.
    scratch: Scratch,
    tokens: usize,
    shots: Shots,
}

/// How a block's row travels.
#[derive(Clone, Copy)]
struct Shots {
    /// The vectors that one rank sends another to sum.
    slice: usize,
    are_two: bool,
    /// The size of the block's scratch.
    bytes: usize,
}

impl Shots {
    fn new(row_bytes: usize, ranks: usize) -> Self {
        let are_two = ranks > 2 && (ranks - 1) * row_bytes > ONE_SHOT_BYTES;
        let slice =
            row_bytes.div_ceil(VECTOR * if are_two { ranks } else { 1 }).next_multiple_of(SLICE_GRAIN);
        let slots = ranks * slice * if are_two { 2 } else { 1 };
        // There are two halves, and a slot has two packets.
        Self { slice, are_two, bytes: HALVES_AT + 2 * slots * 2 * VECTOR }
    }
}

/// The fused kernel's argument.
#[repr(C)]
struct Arguments {
    norm: CheckedNorm,
    /// This rank's. The next rank's lies `rank_stride` further on, and each block has `block_stride` bytes of it.
    scratch: usize,
    rank_stride: usize,
    block_stride: u32,
    ranks: u32,
    slice: u32,
    has_two_shots: u32,
}

mirrored!(struct Arguments { norm, scratch, rank_stride, block_stride, ranks, slice, has_two_shots });

/// The kernel that follows an all-reduce, and the fused one. Each serves all widths that take as many vectors for each thread.
pub(super) fn sources(width: usize, dtype: DType) -> [String; 2] {
    let vectors = ("VECTORS", (width * dtype.size()).div_ceil(THREADS * VECTOR).next_power_of_two());
    let (norm, assertions) =
        (include_str!("../../device/norm.cuh"), Scaling::assertions() + &CheckedNorm::assertions());
    [
        source(dtype, &[vectors], &[norm, include_str!("../../device/norm_after_sum.cuh")], &assertions),
        source(
            dtype,
            &[vectors, ("MOST_RANKS", MOST_RANKS)],
            &[norm, include_str!("../../device/all_reduce_norm.cuh")],
            &Arguments::assertions(),
        ),
    ]
}

impl Kernels {
    pub(super) fn new(comm: &Communicator, setup: &Setup, width: usize, dtype: DType) -> Result<Self> {
        let [after_sum, fused] = sources(width, dtype);
        let (row_bytes, ranks) = (width * dtype.size(), comm.size());
        let tokens = if (2..=MOST_RANKS).contains(&ranks) {
            setup.collective_blocks.min(MOST_BYTES / row_bytes)
        } else {
            0
        };
        let shots = Shots::new(row_bytes, ranks);
        let fuse = || {
            let kernel = load_kernel(comm, &fused)?;
            Scratch::new(comm, tokens * shots.bytes, Memory::Gpu).map(|scratch| Fused {
                kernel,
                scratch,
                tokens,
                shots,
            })
        };
        Ok(Self { after_sum: load_kernel(comm, &after_sum)?, fused: (tokens > 0).then(fuse).transpose()? })
    }

    pub(super) fn fused_tokens(&self) -> usize {
        self.fused.as_ref().map_or(0, |fused| fused.tokens)
    }

    pub(super) fn scratch(&self) -> Range<usize> {
        self.fused.as_ref().map_or(0..0, |fused| fused.scratch.addresses())
    }

    /// # Safety
    /// The call's buffers must be lent, and hold so many tokens. `sum` must be its all-reduce.
    pub(super) unsafe fn launch(
        &self,
        launcher: &Launcher<'_>,
        norm: &CheckedNorm,
        tokens: usize,
        sum: Call<'_>,
    ) -> Result<()> {
        let &Launcher { comm, stream, may_capture, .. } = launcher;
        // SAFETY: passed on, and each kernel gets its own arguments.
        unsafe {
            let Some(Fused { kernel, scratch, shots, .. }) =
                self.fused.as_ref().filter(|fused| (1..=fused.tokens).contains(&tokens))
            else {
                comm.submit_together(&[sum], Queue::Stream(stream), may_capture)?;
                return if tokens > 0 {
                    launcher.launch(self.after_sum, tokens, norm, WaitsFor::Nobody)
                } else {
                    Ok(())
                };
            };
            let arguments = Arguments {
                norm: *norm,
                scratch: scratch.addresses().start,
                rank_stride: scratch.stride(),
                block_stride: shots.bytes as u32,
                ranks: comm.size() as u32,
                slice: shots.slice as u32,
                has_two_shots: shots.are_two.into(),
            };
            launcher.launch(*kernel, tokens, &arguments, WaitsFor::SameBlock(sum))
        }
    }
}

#[cfg(test)]
#[test]
fn the_kernels_compile_and_spill_nothing() {
    for (arch, ranks, width, dtype) in
        [(90, 2, 4096, DType::F16), (90, 8, 8192, DType::BF16), (80, 4, 8192, DType::F32)]
    {
        for source in sources(width, dtype) {
            assert!(tutti::raw::compile_custom(tutti::Arch::Sm(arch), ranks, &source).unwrap() > 1000);
        }
    }
}
