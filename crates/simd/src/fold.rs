//! The reduction: widen each source's line, combine them in the fixed tree, finish, and write.

use std::mem::MaybeUninit;
use std::num::NonZeroU8;
use std::ops::Range;

use tutti_plan::{DType, Op};

use crate::format::{BF16, E4M3, E5M2, F16, Format};
use crate::line::{LINE, Line, load_part, store_part};
use crate::operator::{Average, Max, Min, Operator, Product, Sum};
use crate::store::{self, Store};

const MAX_SOURCES: usize = 128;

/// From this size, stores that never straddle cache lines repay the cost of a separate head.
const ALIGN_FROM: usize = 2048;

/// The code for one instruction set, element type and operator.
pub(crate) struct Kernel {
    lines: Lines,
    part: Part,
}

type Lines = unsafe fn(&[*const u8], &[*mut u8], &Range<usize>, Store);
type Part = unsafe fn(&[*const u8], &[*mut u8], usize, usize);

pub(crate) fn kernel<L: Line>(dtype: DType, op: Op) -> Kernel {
    match dtype {
        DType::I8 => Kernel::choose::<L, i8, u8>(op),
        DType::U8 => Kernel::choose::<L, u8, u8>(op),
        DType::I16 => Kernel::choose::<L, i16, u16>(op),
        DType::U16 => Kernel::choose::<L, u16, u16>(op),
        DType::I32 => Kernel::choose::<L, i32, u32>(op),
        DType::U32 => Kernel::choose::<L, u32, u32>(op),
        DType::I64 => Kernel::choose::<L, i64, u64>(op),
        DType::U64 => Kernel::choose::<L, u64, u64>(op),
        DType::F16 => Kernel::choose::<L, F16, F16>(op),
        DType::BF16 => Kernel::choose::<L, BF16, BF16>(op),
        DType::F32 => Kernel::choose::<L, f32, f32>(op),
        DType::F64 => Kernel::choose::<L, f64, f64>(op),
        DType::F8E4M3 => Kernel::choose::<L, E4M3, E4M3>(op),
        DType::F8E5M2 => Kernel::choose::<L, E5M2, E5M2>(op),
        _ => unreachable!("every element type has a kernel"),
    }
}

impl Kernel {
    /// Wrapping sums and products do not depend on signedness, so they share the code of `Wrapping`.
    #[inline(always)]
    fn choose<L: Line, F: Format, Wrapping: Format>(op: Op) -> Self {
        match op {
            Op::Sum => Self::of::<L, Wrapping, Sum>(),
            Op::Product => Self::of::<L, Wrapping, Product>(),
            Op::Min => Self::of::<L, F, Min>(),
            Op::Max => Self::of::<L, F, Max>(),
            Op::Average => Self::of::<L, F, Average>(),
            _ => unreachable!("every operator has a kernel"),
        }
    }

    #[inline(always)]
    fn of<L: Line, F: Format, O: Operator>() -> Self {
        Self { lines: L::fold_lines::<F, O>, part: L::fold_part::<F, O> }
    }

    /// # Safety
    /// The CPU supports the kernel's instruction set. Otherwise as for [`crate::Simd::fold`].
    #[inline]
    pub(crate) unsafe fn run(
        self,
        sources: &[*const u8],
        destinations: &[*mut u8],
        bytes: usize,
        store: Store,
    ) {
        debug_assert!((1..=MAX_SOURCES).contains(&sources.len()));
        let Some(&first) = destinations.first() else { return };
        let align = bytes >= if store == Store::Cached { ALIGN_FROM } else { LINE };
        let start = if align { store::distance_to_line(first) } else { 0 };
        let end = bytes - (bytes - start) % LINE;
        // SAFETY: the head, the lines and the tail tile `bytes`, and each begins at an element.
        unsafe {
            if start > 0 {
                (self.part)(sources, destinations, 0, start);
            }
            if start < end {
                (self.lines)(sources, destinations, &(start..end), store);
            }
            if end < bytes {
                (self.part)(sources, destinations, end, bytes - end);
            }
        }
    }
}

/// Folds a range of whole lines.
///
/// # Safety
/// The CPU supports `L`. Otherwise as for [`crate::Simd::fold`], within `range`.
#[inline(always)]
pub(crate) unsafe fn lines<L: Line, F: Format, O: Operator>(
    sources: &[*const u8],
    destinations: &[*mut u8],
    range: &Range<usize>,
    store: Store,
) {
    let Some((&first, others)) = destinations.split_first() else { return };
    let Some(count) = NonZeroU8::new(sources.len() as u8) else { return };
    macro_rules! each_line {
        ($sources:expr) => {
            let mut offset = range.start;
            while offset < range.end {
                let root = tree::<L, F, O, 4>($sources, #[inline(always)] |source| {
                    // SAFETY: the line is within the range.
                    unsafe { source.add(offset).cast::<L>().read_unaligned() }
                });
                let result = finish::<L, F, O>(root, count);
                // SAFETY: the line is within the range, every source of it has been read, and the fence follows.
                unsafe {
                    store::write(result, first.add(offset), store != Store::Cached);
                    for other in others {
                        store::write(result, other.add(offset), store == Store::StreamingAll);
                    }
                }
                offset += LINE;
            }
        };
    }
    // Two sources are the commonest case, and have the least work to hide the tree's branches behind.
    if let [left, right] = *sources {
        each_line!(&[left, right]);
    } else {
        each_line!(sources);
    }
    if store != Store::Cached {
        store::fence();
    }
}

/// Folds less than a line.
///
/// # Safety
/// The CPU supports `L`. Otherwise as for [`crate::Simd::fold`], for `bytes` from `offset`.
#[inline(always)]
pub(crate) unsafe fn part<L: Line, F: Format, O: Operator>(
    sources: &[*const u8],
    destinations: &[*mut u8],
    offset: usize,
    bytes: usize,
) {
    let Some(count) = NonZeroU8::new(sources.len() as u8) else { return };
    let root = tree::<L, F, O, 1>(
        sources,
        #[inline(always)]
        |source| {
            // SAFETY: the caller vouches for these bytes.
            unsafe { load_part(source.add(offset), bytes) }
        },
    );
    let result = finish::<L, F, O>(root, count);
    for destination in destinations {
        // SAFETY: the caller vouches for these bytes, and every source of them has been read.
        unsafe { store_part(result, destination.add(offset), bytes) };
    }
}

/// Combines one line of each source, taking `GROUP` (1 or 4) of them at a time.
///
/// Finished subtrees wait on a stack, and merge as the bits of a counter carry. That is the tree of
/// neighbours level by level, built depth first.
#[inline(always)]
fn tree<L: Line, F: Format, O: Operator, const GROUP: usize>(
    mut sources: &[*const u8],
    load: impl Fn(*const u8) -> L,
) -> F::Wide<L> {
    let mut waiting = [MaybeUninit::<F::Wide<L>>::uninit(); MAX_SOURCES.ilog2() as usize + 1];
    let (mut depth, mut groups) = (0, 0u8);
    loop {
        let mut subtree = F::widen(load(sources[0]));
        if GROUP == 4 && sources.len() > 1 {
            subtree = combine::<L, F, O>(subtree, F::widen(load(sources[1])));
            if sources.len() > 2 {
                let mut right = F::widen(load(sources[2]));
                if sources.len() > 3 {
                    right = combine::<L, F, O>(right, F::widen(load(sources[3])));
                }
                subtree = combine::<L, F, O>(subtree, right);
            }
        }
        let is_last = sources.len() <= GROUP;
        groups += 1;
        let keep = if is_last { 0 } else { groups.count_ones() as usize - 1 };
        while depth > keep {
            depth -= 1;
            // SAFETY: the entries below the former depth have been written.
            subtree = combine::<L, F, O>(unsafe { waiting.get_unchecked(depth).assume_init() }, subtree);
        }
        if is_last {
            return subtree;
        }
        waiting[depth].write(subtree);
        depth += 1;
        sources = &sources[GROUP..];
    }
}

#[inline(always)]
fn combine<L: Line, F: Format, O: Operator>(mut left: F::Wide<L>, mut right: F::Wide<L>) -> F::Wide<L> {
    for (index, left) in left.as_mut().iter_mut().enumerate() {
        *left = left.zip(right.as_mut()[index], O::combine::<F::Number>);
    }
    left
}

#[inline(always)]
fn finish<L: Line, F: Format, O: Operator>(mut root: F::Wide<L>, sources: NonZeroU8) -> L {
    for line in root.as_mut() {
        *line = line.map(|lane: F::Number| O::finish(lane, sources));
    }
    F::narrow(root)
}
