//! The unit of work: a cache line's worth of lanes, held in vector registers.
//!
//! Whatever handles a line is `#[inline(always)]`, so that it is compiled with its entry point's features.

use tutti_plan::{DType, Op};

use crate::convert::Task;
use crate::format::Format;
use crate::operator::Operator;
use crate::recode::Recoding;
use crate::store::Store;

/// The bytes in a line.
pub(crate) const LINE: usize = 64;

/// A primitive number.
///
/// # Safety
/// Every bit pattern is a value, and the size divides [`LINE`].
pub(crate) unsafe trait Lane: Copy {}

macro_rules! lanes {
    ($($lane:ty),*) => {$(
        // SAFETY: it is a primitive number.
        unsafe impl Lane for $lane {}
    )*};
}
lanes!(i8, u8, i16, u16, i32, u32, i64, u64, f32, f64);

/// A line in the registers of one instruction set. Holding one proves that the CPU supports that set.
///
/// # Safety
/// The type is [`LINE`] bytes of vectors, and every bit pattern is a value.
pub(crate) unsafe trait Line: Copy {
    const NAME: &str;
    /// Whether [`Self::widen_f16`] keeps the order. Otherwise it gives the even elements and then the odd.
    const WIDENS_IN_ORDER: bool = true;

    fn is_supported() -> bool;

    /// The same line, which the compiler must put in whole registers and cannot see into.
    ///
    /// That makes each lanewise step a small problem of its own. Seen together, they vectorise erratically.
    fn opaque(self) -> Self;

    /// Converts 32 `f16` to `f32`.
    fn widen_f16(self) -> [Self; 2];

    /// Rounds 32 `f32` to `f16`.
    fn narrow_f16(wide: [Self; 2]) -> Self;

    /// Stores past the cache where `to` is aligned well enough, and as usual where not.
    ///
    /// # Safety
    /// `to` is writable for a line, and [`crate::store::fence`] comes before any other access to it.
    unsafe fn stream(self, to: *mut u8);

    /// [`crate::reduce::ReduceArgs::lines`], compiled for this instruction set.
    unsafe fn reduce_lines<F: Format, O: Operator>(
        sources: &[*const u8],
        destinations: &[*mut u8],
        range: &std::ops::Range<usize>,
        store: Store,
    );

    /// [`crate::reduce::ReduceArgs::part`], compiled for this instruction set.
    unsafe fn reduce_part<F: Format, O: Operator>(
        sources: &[*const u8],
        destinations: &[*mut u8],
        offset: usize,
        bytes: usize,
    );

    /// [`Task::run`], compiled for this instruction set.
    unsafe fn convert(task: &Task<'_>, dtype: DType, op: Op);

    /// [`Recoding::run`], compiled for this instruction set.
    unsafe fn recode(recoding: &Recoding);

    /// Calls `body` from a function that is compiled for this instruction set.
    unsafe fn vectorize<T>(body: impl FnOnce() -> T) -> T;

    /// [`crate::copy::stream`], compiled for this instruction set.
    unsafe fn stream_copy(source: *const u8, destination: *mut u8, bytes: usize);

    #[inline(always)]
    fn map<T: Lane>(self, f: impl Fn(T) -> T) -> Self {
        self.zip(
            self,
            #[inline(always)]
            |lane, _| f(lane),
        )
    }

    /// Applies `f` lane by lane, which the compiler turns into vector instructions.
    #[inline(always)]
    fn zip<T: Lane>(mut self, other: Self, f: impl Fn(T, T) -> T) -> Self {
        let left = (&raw mut self).cast::<T>();
        let right = (&raw const other).cast::<T>();
        let mut lane = 0;
        while lane < LINE / size_of::<T>() {
            // SAFETY: the lane lies within both locals, and any bits are a `T` and a line.
            unsafe { *left.add(lane) = f(*left.add(lane), *right.add(lane)) };
            lane += 1;
        }
        self.opaque()
    }
}

/// Implements the entry points of [`Line`] under the given attribute.
macro_rules! entry_points {
    ($(#[$features:meta])?) => {
        $(#[$features])?
        unsafe fn reduce_lines<F: $crate::format::Format, O: $crate::operator::Operator>(
            sources: &[*const u8],
            destinations: &[*mut u8],
            range: &std::ops::Range<usize>,
            store: $crate::Store,
        ) {
            // SAFETY: the contract is the same.
            unsafe { $crate::reduce::ReduceArgs::<Self, F, O>::lines(sources, destinations, range, store) }
        }

        $(#[$features])?
        unsafe fn reduce_part<F: $crate::format::Format, O: $crate::operator::Operator>(
            sources: &[*const u8],
            destinations: &[*mut u8],
            offset: usize,
            bytes: usize,
        ) {
            // SAFETY: the contract is the same.
            unsafe { $crate::reduce::ReduceArgs::<Self, F, O>::part(sources, destinations, offset, bytes) }
        }

        $(#[$features])?
        unsafe fn convert(task: &$crate::convert::Task<'_>, dtype: tutti_plan::DType, op: tutti_plan::Op) {
            // SAFETY: the contract is the same.
            unsafe { task.run::<Self>(dtype, op) }
        }

        $(#[$features])?
        #[inline(never)]
        unsafe fn vectorize<T>(body: impl FnOnce() -> T) -> T {
            body()
        }

        $(#[$features])?
        unsafe fn recode(recoding: &$crate::recode::Recoding) {
            // SAFETY: the contract is the same.
            unsafe { recoding.run::<Self>() }
        }

        $(#[$features])?
        unsafe fn stream_copy(source: *const u8, destination: *mut u8, bytes: usize) {
            // SAFETY: the contract is the same.
            unsafe { $crate::copy::stream::<Self>(source, destination, bytes) }
        }
    };
}
pub(crate) use entry_points;

/// Evaluates `$body` with `$end` as the largest power of two in `$bytes`, which is 1 to 63.
macro_rules! with_end {
    ($bytes:expr, |$end:ident| $body:expr) => {
        with_end!($bytes, $end, $body, 32 16 8 4 2)
    };
    ($bytes:expr, $end:ident, $body:expr, $($size:literal)*) => {
        $(if $bytes >= $size { let $end: usize = $size; $body } else)* { let $end: usize = 1; $body }
    };
}

/// Loads less than a line as its two ends, which may overlap.
///
/// Lanes are independent, so it does no harm that some elements appear twice, and no byte outside is touched.
///
/// # Safety
/// The CPU supports `L`, and `from` is readable for `bytes`, which is 1 to 63.
#[inline(always)]
pub(crate) unsafe fn load_part<L: Line>(from: *const u8, bytes: usize) -> L {
    // SAFETY: any bits are a line. Each end lies within `bytes`, and the two fit in a line.
    unsafe {
        with_end!(bytes, |end| {
            let mut line: L = std::mem::zeroed();
            let ends = (&raw mut line).cast::<u8>();
            ends.copy_from_nonoverlapping(from, end);
            ends.add(end).copy_from_nonoverlapping(from.add(bytes - end), end);
            line.opaque()
        })
    }
}

/// The inverse of [`load_part`].
///
/// # Safety
/// `to` is writable for `bytes`, which is 1 to 63.
#[inline(always)]
pub(crate) unsafe fn store_part<L: Line>(line: L, to: *mut u8, bytes: usize) {
    // SAFETY: each end lies within `bytes`, and the two fit in a line.
    unsafe {
        with_end!(bytes, |end| {
            let line = line.opaque();
            let ends = (&raw const line).cast::<u8>();
            ends.copy_to_nonoverlapping(to, end);
            ends.add(end).copy_to_nonoverlapping(to.add(bytes - end), end);
        });
    }
}
