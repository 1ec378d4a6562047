//! The common sums and averages, as loops in assembly for AVX2.
//!
//! A crate cannot choose its own optimisation, and without any the generic body works lane by lane. These loops are as fast in any
//! build, so an unoptimised one takes them.

use std::arch::asm;
use std::mem::MaybeUninit;
use std::ops::Range;

use tutti_plan::{DType, Op};

/// The vectors that go through the whole tree at a time.
pub(crate) const BLOCK: usize = 256;
type Room = MaybeUninit<[[u8; 32]; BLOCK]>;

/// Takes the result's place, two operands, and a number of vectors from 1 on.
type Loop = unsafe fn(*mut u8, *const u8, *const u8, usize);

/// A vector of narrow floats lies at `{at}` of its buffer, and any other at `2 * {at}`.
macro_rules! loops {
    ($($name:ident: $($instruction:literal),*;)*) => {$(
        unsafe fn $name(to: *mut u8, left: *const u8, right: *const u8, vectors: usize) {
            // SAFETY: the caller vouches for the CPU, and for so many vectors at each place that the instructions step through.
            unsafe {
                asm!(
                    "2: /* {right} */", $($instruction,)* "add {at}, 16", "cmp {at}, {end}", "jb 2b", "vzeroupper",
                    to = in(reg) to, left = in(reg) left, right = in(reg) right, at = inout(reg) 0usize => _, end = in(reg) 16 * vectors,
                    out("xmm0") _, out("xmm1") _, options(nostack),
                );
            }
        }
    )*};
}

loops! {
    add_f32: "vmovups ymm0, [{left} + 2 * {at}]", "vaddps ymm0, ymm0, [{right} + 2 * {at}]", "vmovups [{to} + 2 * {at}], ymm0";
    add_f64: "vmovups ymm0, [{left} + 2 * {at}]", "vaddpd ymm0, ymm0, [{right} + 2 * {at}]", "vmovups [{to} + 2 * {at}], ymm0";
    add_i32: "vmovups ymm0, [{left} + 2 * {at}]", "vpaddd ymm0, ymm0, [{right} + 2 * {at}]", "vmovups [{to} + 2 * {at}], ymm0";
    add_i64: "vmovups ymm0, [{left} + 2 * {at}]", "vpaddq ymm0, ymm0, [{right} + 2 * {at}]", "vmovups [{to} + 2 * {at}], ymm0";
    divide_f32: "vmovups ymm0, [{left} + 2 * {at}]", "vdivps ymm0, ymm0, [{right}]", "vmovups [{to} + 2 * {at}], ymm0";
    widen_f16: "vcvtph2ps ymm0, [{left} + {at}]", "vmovups [{to} + 2 * {at}], ymm0";
    widen_bf16: "vpmovzxwd ymm0, [{left} + {at}]", "vpslld ymm0, ymm0, 16", "vmovups [{to} + 2 * {at}], ymm0";
    narrow_f16: "vmovups ymm0, [{left} + 2 * {at}]", "vcvtps2ph [{to} + {at}], ymm0, 0";
    // As `BF16::narrow` does: it adds 0x7fff and the result's last bit.
    narrow_bf16: "vmovups ymm0, [{left} + 2 * {at}]",
        "vpslld ymm1, ymm0, 15", "vpsrld ymm1, ymm1, 31", "vpaddd ymm0, ymm0, ymm1",
        "vpcmpeqd ymm1, ymm1, ymm1", "vpsrld ymm1, ymm1, 17", "vpaddd ymm0, ymm0, ymm1",
        "vpsrld ymm0, ymm0, 16", "vextracti128 xmm1, ymm0, 1", "vpackusdw xmm0, xmm0, xmm1", "vmovups [{to} + {at}], xmm0";
}

#[derive(Clone, Copy)]
pub(crate) struct Sum {
    add: Loop,
    /// What widens narrow floats, and what rounds them again.
    conversions: Option<(Loop, Loop)>,
    averages: bool,
}

impl Sum {
    pub(crate) const fn of(dtype: DType, op: Op) -> Option<Self> {
        let (add, conversions): (Loop, Option<(Loop, Loop)>) = match (dtype, op) {
            (DType::F32, Op::Sum | Op::Average) => (add_f32, None),
            (DType::F16, Op::Sum | Op::Average) => (add_f32, Some((widen_f16, narrow_f16))),
            (DType::BF16, Op::Sum | Op::Average) => (add_f32, Some((widen_bf16, narrow_bf16))),
            (DType::F64, Op::Sum) => (add_f64, None),
            (DType::I32 | DType::U32, Op::Sum) => (add_i32, None),
            (DType::I64 | DType::U64, Op::Sum) => (add_i64, None),
            _ => return None,
        };
        Some(Self { add, conversions, averages: matches!(op, Op::Average) })
    }

    /// # Safety
    /// The CPU has AVX2 and F16C. Otherwise as for [`crate::reduce::ReduceArgs::lines`].
    pub(crate) unsafe fn lines(self, sources: &[*const u8], destinations: &[*mut u8], range: &Range<usize>) {
        let vector = if self.conversions.is_some() { 16 } else { 32 };
        let divisors = [sources.len() as f32; 8];
        let mut room = Room::uninit();
        let room = room.as_mut_ptr().cast::<u8>();
        for offset in range.clone().step_by(BLOCK * vector) {
            let vectors = BLOCK.min((range.end - offset) / vector);
            // SAFETY: the block lies within the range, fits in the room, and is read whole before any of it is written.
            unsafe {
                let mut result = self.tree(sources, offset, vectors, room);
                if self.averages {
                    divide_f32(room, result, divisors.as_ptr().cast(), vectors);
                    result = room;
                }
                if let Some((_, narrow)) = self.conversions {
                    narrow(room, result, result, vectors);
                    result = room;
                }
                destinations.iter().for_each(|to| to.add(offset).copy_from(result, vectors * vector));
            }
        }
    }

    /// Returns where the sum is: in `room`, or in the only source.
    ///
    /// # Safety
    /// As for [`Self::lines`], for up to a block of vectors.
    unsafe fn tree(self, sources: &[*const u8], offset: usize, vectors: usize, room: *mut u8) -> *const u8 {
        // SAFETY: the caller vouches for the sources, and each room holds a block.
        unsafe {
            if let [only] = sources {
                let Some((widen, _)) = self.conversions else { return only.add(offset) };
                widen(room, only.add(offset), *only, vectors);
                return room;
            }
            let ((lower, upper), mut second) =
                (sources.split_at(sources.len().next_power_of_two() / 2), Room::uninit());
            let left = self.tree(lower, offset, vectors, room);
            (self.add)(room, left, self.tree(upper, offset, vectors, second.as_mut_ptr().cast()), vectors);
            room
        }
    }
}
