//! Finds the code for a reduction, and splits its bytes into a head, whole lines and a tail.

use std::ops::Range;

use tutti_plan::{DType, Op};

use crate::float_mode::DefaultFloatMode;
use crate::format::{BF16, E4M3, E4M3Fnuz, E5M2, E5M2Fnuz, F16, Format};
use crate::line::{LINE, Line};
use crate::operator::{And, Average, Max, Min, Number, Operator, Or, Product, Sum, Xor};
use crate::reduce::MAX_SOURCES;
use crate::store::{self, Store};

/// From this size, stores that never straddle cache lines repay the cost of a separate head.
const ALIGN_FROM: usize = 2048;

/// The code for one instruction set, element type and operator.
#[derive(Clone, Copy)]
pub(crate) struct Kernel {
    lines: Lines,
    part: Part,
    uses_float_mode: bool,
}

type Lines = unsafe fn(&[*const u8], &[*mut u8], &Range<usize>, Store);
type Part = unsafe fn(&[*const u8], &[*mut u8], usize, usize);

/// The kernels of one instruction set. It is built at compile time, so a missing one fails the build.
pub(crate) struct Kernels([[Kernel; Op::ALL.len()]; DType::ALL.len()]);

impl Kernels {
    pub(crate) const fn of<L: Line>() -> Self {
        let mut table = [[Kernel::of::<L, u8, Sum>(); Op::ALL.len()]; DType::ALL.len()];
        let mut index = 0;
        while index < DType::ALL.len() * Op::ALL.len() {
            let dtype = DType::ALL[index / Op::ALL.len()];
            let op = Op::ALL[index % Op::ALL.len()];
            table[dtype as usize][op as usize] = Kernel::for_type::<L>(dtype, op);
            index += 1;
        }
        Self(table)
    }

    #[inline]
    pub(crate) fn get(&self, dtype: DType, op: Op) -> &Kernel {
        &self.0[dtype as usize][op as usize]
    }
}

impl Kernel {
    const fn for_type<L: Line>(dtype: DType, op: Op) -> Self {
        match dtype {
            DType::I8 => Self::for_op::<L, i8, u8>(op),
            DType::U8 => Self::for_op::<L, u8, u8>(op),
            DType::Bool => Self::for_op::<L, u8, u8>(op.on(dtype)),
            DType::I16 => Self::for_op::<L, i16, u16>(op),
            DType::U16 => Self::for_op::<L, u16, u16>(op),
            DType::I32 => Self::for_op::<L, i32, u32>(op),
            DType::U32 => Self::for_op::<L, u32, u32>(op),
            DType::I64 => Self::for_op::<L, i64, u64>(op),
            DType::U64 => Self::for_op::<L, u64, u64>(op),
            DType::F16 => Self::for_op::<L, F16, F16>(op),
            DType::BF16 => Self::for_op::<L, BF16, BF16>(op),
            DType::F32 => Self::for_op::<L, f32, f32>(op),
            DType::F64 => Self::for_op::<L, f64, f64>(op),
            DType::F8E4M3 => Self::for_op::<L, E4M3, E4M3>(op),
            DType::F8E5M2 => Self::for_op::<L, E5M2, E5M2>(op),
            DType::F8E4M3Fnuz => Self::for_op::<L, E4M3Fnuz, E4M3Fnuz>(op),
            DType::F8E5M2Fnuz => Self::for_op::<L, E5M2Fnuz, E5M2Fnuz>(op),
            _ => panic!("an element type has no kernel"),
        }
    }

    /// Wrapping sums and products do not depend on signedness, so they share the code of `Wrapping`.
    const fn for_op<L: Line, F: Format, Wrapping: Format>(op: Op) -> Self {
        match op {
            Op::Sum => Self::of::<L, Wrapping, Sum>(),
            Op::Product => Self::of::<L, Wrapping, Product>(),
            Op::Min => Self::of::<L, F, Min>(),
            Op::Max => Self::of::<L, F, Max>(),
            Op::Average => Self::of::<L, F, Average>(),
            // Bits do not care which element they are in.
            Op::And => Self::of::<L, u8, And>(),
            Op::Or => Self::of::<L, u8, Or>(),
            Op::Xor => Self::of::<L, u8, Xor>(),
            _ => panic!("an operator has no kernel"),
        }
    }

    const fn of<L: Line, F: Format, O: Operator>() -> Self {
        Self {
            lines: L::reduce_lines::<F, O>,
            part: L::reduce_part::<F, O>,
            // Integers are divided as floats.
            uses_float_mode: F::Number::IS_FLOAT || O::DIVIDES,
        }
    }

    /// # Safety
    /// The CPU supports the kernel's instruction set. Otherwise as for [`crate::Simd::reduce`].
    #[inline]
    pub(crate) unsafe fn run(
        &self,
        sources: &[*const u8],
        destinations: &[*mut u8],
        bytes: usize,
        store: Store,
    ) {
        // SAFETY: the contract is the same.
        unsafe {
            self.run_with(sources, destinations, bytes, store, |lines| {
                (self.lines)(sources, destinations, lines, store)
            })
        }
    }

    /// [`Self::run`], with other code for a range of whole `lines`.
    #[inline]
    pub(crate) unsafe fn run_with(
        &self,
        sources: &[*const u8],
        destinations: &[*mut u8],
        bytes: usize,
        store: Store,
        lines: impl FnOnce(&Range<usize>),
    ) {
        debug_assert!((1..=MAX_SOURCES).contains(&sources.len()));
        let Some(&first) = destinations.first() else { return };
        let _mode = self.uses_float_mode.then(DefaultFloatMode::enter);
        if (1..LINE).contains(&bytes) {
            // SAFETY: the contract is the same.
            return unsafe { (self.part)(sources, destinations, 0, bytes) };
        }
        let align = bytes >= if store == Store::Cached { ALIGN_FROM } else { LINE };
        let start = if align { store::distance_to_line(first) } else { 0 };
        let end = bytes - (bytes - start) % LINE;
        // SAFETY: the head, the lines and the tail tile `bytes`, and each begins at an element.
        unsafe {
            if start > 0 {
                (self.part)(sources, destinations, 0, start);
            }
            if start < end {
                lines(&(start..end));
            }
            if end < bytes {
                (self.part)(sources, destinations, end, bytes - end);
            }
        }
    }
}
