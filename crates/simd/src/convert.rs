//! The reductions that multiply each source by a scalar of its own, or keep the wide result, or both.

use std::mem::MaybeUninit;
use std::num::NonZeroU8;

use tutti_plan::{DType, Op};

use crate::format::{BF16, E4M3, E4M3Fnuz, E5M2, E5M2Fnuz, F16, Format, Wide};
use crate::line::{LINE, Line};
use crate::operator::{Average, Max, Min, Number, Operator, Product, Sum};
use crate::reduce::{MAX_SOURCES, ReduceArgs, Source};

/// What sets such a reduction apart.
#[derive(Clone, Copy, Debug)]
pub struct Conversion<'a> {
    /// The bits of an element for each source to be multiplied by, or none. Only a sum may have them.
    pub scalars: &'a [u64],
    /// Whether `f16` or `bf16` gives `f32`.
    pub widens: bool,
}

/// A source, and the bits of the wide number that it is multiplied by.
#[derive(Clone, Copy)]
struct Scaled(*const u8, Option<u64>);

impl Source for Scaled {
    #[inline(always)]
    unsafe fn load<L: Line, F: Format>(self, offset: usize, part: Option<usize>) -> F::Wide<L> {
        // SAFETY: the contract is the same.
        let wide = F::widen(unsafe { padded::<L>(self.0.add(offset), part.unwrap_or(LINE)) });
        let Some(bits) = self.1 else { return wide };
        // SAFETY: a number has at most 8 bytes, and any bits are one.
        let factor = unsafe { std::mem::transmute_copy::<u64, F::Number>(&bits) };
        wide.zip_lanes(wide, |element: F::Number, _| element.product(factor))
    }
}

/// # Safety
/// The CPU supports `L`, and `from` is readable for `bytes`, which is at most a line.
#[inline(always)]
unsafe fn padded<L: Line>(from: *const u8, bytes: usize) -> L {
    // SAFETY: any bits are a line.
    unsafe {
        let mut line: L = std::mem::zeroed();
        (&raw mut line).cast::<u8>().copy_from_nonoverlapping(from, bytes);
        line
    }
}

/// A reduction's arguments.
pub(crate) struct Task<'a> {
    pub(crate) conversion: Conversion<'a>,
    pub(crate) sources: &'a [*const u8],
    pub(crate) destinations: &'a [*mut u8],
    pub(crate) bytes: usize,
}

impl Task<'_> {
    /// # Safety
    /// The CPU supports `L`. Otherwise as for [`crate::Simd::convert`].
    #[inline(always)]
    pub(crate) unsafe fn run<L: Line>(&self, dtype: DType, op: Op) {
        // SAFETY: the contract is the same.
        unsafe {
            match (dtype, dtype.size()) {
                (DType::F16, _) if self.conversion.widens => {
                    self.widen::<L, F16>(op, |wide| if L::WIDENS_IN_ORDER { wide } else { interleave(wide) })
                }
                (DType::BF16, _) if self.conversion.widens => self.widen::<L, BF16>(op, interleave),
                (DType::F16, _) => self.scale::<L, F16>(),
                (DType::BF16, _) => self.scale::<L, BF16>(),
                (DType::F32, _) => self.scale::<L, f32>(),
                (DType::F64, _) => self.scale::<L, f64>(),
                (DType::F8E4M3, _) => self.scale::<L, E4M3>(),
                (DType::F8E5M2, _) => self.scale::<L, E5M2>(),
                (DType::F8E4M3Fnuz, _) => self.scale::<L, E4M3Fnuz>(),
                (DType::F8E5M2Fnuz, _) => self.scale::<L, E5M2Fnuz>(),
                (_, 1) => self.scale::<L, u8>(),
                (_, 2) => self.scale::<L, u16>(),
                (_, 4) => self.scale::<L, u32>(),
                _ => self.scale::<L, u64>(),
            }
        }
    }

    #[inline(always)]
    unsafe fn scale<L: Line, F: Format>(&self) {
        // SAFETY: as for `run`.
        unsafe {
            self.lines::<L, F, Sum, 1>(
                #[inline(always)]
                |wide| [F::narrow(wide)],
            )
        }
    }

    #[inline(always)]
    unsafe fn widen<L: Line, F: Format>(&self, op: Op, in_order: impl Fn(F::Wide<L>) -> [L; 2]) {
        // SAFETY: as for `run`.
        unsafe {
            match op {
                Op::Product => self.lines::<L, F, Product, 2>(in_order),
                Op::Min => self.lines::<L, F, Min, 2>(in_order),
                Op::Max => self.lines::<L, F, Max, 2>(in_order),
                Op::Average => self.lines::<L, F, Average, 2>(in_order),
                _ => self.lines::<L, F, Sum, 2>(in_order),
            }
        }
    }

    /// Writes `GROWTH` lines for each line of the sources.
    #[inline(always)]
    unsafe fn lines<L: Line, F: Format, O: Operator, const GROWTH: usize>(
        &self,
        finish: impl Fn(F::Wide<L>) -> [L; GROWTH],
    ) {
        let Some(count) = NonZeroU8::new(self.sources.len() as u8) else { return };
        let mut sources = [MaybeUninit::<Scaled>::uninit(); MAX_SOURCES];
        // SAFETY: the first lane of a widened line is its first element. The sources are written before they are
        // read. Each line or part lies within `bytes`, and is read before it is written.
        unsafe {
            for (index, source) in self.sources.iter().enumerate() {
                let mut factor = None;
                if let Some(scalar) = self.conversion.scalars.get(index) {
                    let wide = F::widen(padded::<L>(std::ptr::from_ref(scalar).cast(), 8));
                    factor = Some(std::mem::transmute_copy(&wide));
                }
                sources[index].write(Scaled(*source, factor));
            }
            let sources = std::slice::from_raw_parts(sources.as_ptr().cast::<Scaled>(), self.sources.len());
            let whole = self.bytes - self.bytes % LINE;
            for offset in (0..whole).step_by(LINE) {
                let root = ReduceArgs::<L, F, O>::tree::<4>(sources, offset, None);
                self.write(finish(ReduceArgs::<L, F, O>::divided(root, count)), offset, LINE);
            }
            if whole < self.bytes {
                let root = ReduceArgs::<L, F, O>::tree::<2>(sources, whole, Some(self.bytes - whole));
                self.write(finish(ReduceArgs::<L, F, O>::divided(root, count)), whole, self.bytes - whole);
            }
        }
    }

    /// Writes what became of `bytes` at `offset`.
    #[inline(always)]
    unsafe fn write<L: Line, const GROWTH: usize>(&self, result: [L; GROWTH], offset: usize, bytes: usize) {
        for to in self.destinations {
            // SAFETY: as for `run`.
            unsafe {
                to.add(GROWTH * offset).copy_from_nonoverlapping(result.as_ptr().cast(), GROWTH * bytes)
            };
        }
    }
}

/// Puts the even and the odd elements of a line of 16-bit floats in their order.
#[inline(always)]
fn interleave<L: Line>(wide: [L; 2]) -> [L; 2] {
    // SAFETY: a line is 16 words, and any bits are either.
    unsafe {
        let [even, odd]: [[u32; 16]; 2] = std::mem::transmute_copy(&wide);
        let pairs: [u64; 16] = std::array::from_fn(|at| u64::from(even[at]) | u64::from(odd[at]) << 32);
        std::mem::transmute_copy(&pairs)
    }
}
