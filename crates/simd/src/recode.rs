//! Narrow floats to `f32` and back, in their order, for results that leave the registers before they are final.

use tutti_plan::DType;

use crate::Simd;
use crate::format::{BF16, E4M3, E4M3Fnuz, E5M2, E5M2Fnuz, F16, Format};
use crate::line::{LINE, Line};

const LANES: usize = LINE / 4;

/// Whole lines of narrow elements, and as many wide ones.
pub(crate) struct Recoding {
    pub(crate) dtype: DType,
    pub(crate) widens: bool,
    pub(crate) from: *const u8,
    pub(crate) to: *mut u8,
    pub(crate) lines: usize,
}

impl Simd {
    /// Widens `count` floats of a type to `f32`, or narrows them to it. The thread must be in the default floating-point mode.
    ///
    /// # Safety
    /// The type is a float of at most 32 bits. The buffers hold that much, and lie apart.
    pub unsafe fn recode(self, dtype: DType, widens: bool, from: *const u8, to: *mut u8, count: usize) {
        let per_line = LINE / dtype.size();
        let [read, written] = if widens { [dtype.size(), 4] } else { [4, dtype.size()] };
        let lines = count / per_line;
        let rest = count % per_line;
        let mut padded = [[0u8; 4 * LINE]; 2];
        // SAFETY: a `Simd` exists only for a supported level. The last elements go through room for a whole line.
        unsafe {
            if dtype == DType::F32 {
                return to.copy_from_nonoverlapping(from, 4 * count);
            }
            (self.0.recode)(&Recoding { dtype, widens, from, to, lines });
            if rest > 0 {
                let [given, taken] = padded.each_mut().map(|room| room.as_mut_ptr());
                given.copy_from_nonoverlapping(from.add((count - rest) * read), rest * read);
                (self.0.recode)(&Recoding { dtype, widens, from: given, to: taken, lines: 1 });
                taken.copy_to_nonoverlapping(to.add((count - rest) * written), rest * written);
            }
        }
    }
}

impl Recoding {
    /// # Safety
    /// The CPU supports `L`, and the buffers hold that much and lie apart.
    #[inline(always)]
    pub(crate) unsafe fn run<L: Line>(&self) {
        let interleaved = |at: usize| at % LANES * 2 + at / LANES;
        let of_f16 = |at| if L::WIDENS_IN_ORDER { at } else { interleaved(at) };
        let of_f8 = |at: usize| 2 * of_f16(at % (2 * LANES)) + at / (2 * LANES);
        let of_fnuz = |at: usize| at % LANES * 4 + at / LANES;
        // SAFETY: the contract is the same.
        unsafe {
            match self.dtype {
                DType::F16 => self.lines::<L, F16, { 2 * LANES }>(of_f16),
                DType::BF16 => self.lines::<L, BF16, { 2 * LANES }>(interleaved),
                DType::F8E4M3 => self.lines::<L, E4M3, { 4 * LANES }>(of_f8),
                DType::F8E4M3Fnuz => self.lines::<L, E4M3Fnuz, { 4 * LANES }>(of_fnuz),
                DType::F8E5M2Fnuz => self.lines::<L, E5M2Fnuz, { 4 * LANES }>(of_fnuz),
                _ => self.lines::<L, E5M2, { 4 * LANES }>(of_f8),
            }
        }
    }

    /// A line has `N` elements, and `element` says which is in each lane of its widened form.
    #[inline(always)]
    unsafe fn lines<L: Line, F: Format, const N: usize>(&self, element: impl Fn(usize) -> usize) {
        for line in 0..self.lines {
            // SAFETY: as for `run`, and a widened line is `N` words.
            unsafe {
                if self.widens {
                    let wide = F::widen(self.from.cast::<L>().add(line).read_unaligned());
                    let (lanes, mut words): ([u32; N], _) = (std::mem::transmute_copy(&wide), [0; N]);
                    (0..N).for_each(|lane| words[element(lane)] = lanes[lane]);
                    self.to.cast::<[u32; N]>().add(line).write_unaligned(words);
                } else {
                    let words = self.from.cast::<[u32; N]>().add(line).read_unaligned();
                    let lanes: [u32; N] = std::array::from_fn(|lane| words[element(lane)]);
                    self.to
                        .cast::<L>()
                        .add(line)
                        .write_unaligned(F::narrow::<L>(std::mem::transmute_copy(&lanes)));
                }
            }
        }
    }
}
