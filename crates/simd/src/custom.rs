//! The fixed tree for a user's closure, a block of elements at a time.

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tutti_plan::MAX_ELEMENT;

use crate::float_mode::DefaultFloatMode;
use crate::reduce::MAX_SOURCES;

/// Long enough to repay a call through a pointer, and short enough for the tree's blocks to stay in L1.
const BLOCK: usize = 2048;

#[repr(align(64))]
struct Block(#[expect(dead_code, reason = "used through pointers")] [u8; BLOCK]);

/// Combines so many elements of a left and a right operand into a third place.
type Pairs = dyn Fn(*const u8, *const u8, *mut u8, usize) + Send + Sync;

static COPIES_SOURCES: AtomicBool = AtomicBool::new(false);

/// A user's operator.
pub struct Custom {
    size: usize,
    pairs: Box<Pairs>,
}

/// # Safety
/// The operands hold `count` of `T`, and `to` has room for them elsewhere.
#[inline(always)]
unsafe fn pairs<T>(combine: &impl Fn(T, T) -> T, left: *const T, right: *const T, to: *mut T, count: usize) {
    for at in 0..count {
        // SAFETY: the contract is the same.
        unsafe {
            to.add(at).write_unaligned(combine(left.add(at).read_unaligned(), right.add(at).read_unaligned()))
        };
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn pairs_avx2<T>(
    combine: &impl Fn(T, T) -> T,
    left: *const T,
    right: *const T,
    to: *mut T,
    count: usize,
) {
    // SAFETY: the contract is the same.
    unsafe { pairs(combine, left, right, to, count) }
}

impl Custom {
    /// One whose elements have `size` bytes. `pairs(left, right, to, count)` combines so many, and `to` may be either operand.
    pub fn from_pairs(
        size: usize,
        pairs: impl Fn(*const u8, *const u8, *mut u8, usize) + Send + Sync + 'static,
    ) -> Self {
        assert!((1..=MAX_ELEMENT).contains(&size));
        Self { size, pairs: Box::new(pairs) }
    }

    /// Compiles the closure into a loop of its own, which can use vector instructions.
    pub fn new<T: Copy>(combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        const { assert!(size_of::<T>() > 0 && size_of::<T>() <= MAX_ELEMENT, "an element has 1 to 256 bytes") };
        let pairs = move |left: *const u8, right: *const u8, to: *mut u8, count| {
            let left = left.cast();
            let right = right.cast();
            let to = to.cast();
            // SAFETY: only `reduce` calls this, for whose buffers its caller vouches.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                if std::arch::is_x86_feature_detected!("avx2") {
                    return pairs_avx2(&combine, left, right, to, count);
                }
                pairs(&combine, left, right, to, count);
            }
        };
        Self::from_pairs(size_of::<T>(), pairs)
    }

    /// From now on, others may write a reduction's sources meanwhile. A closure is compiled as if its operands could not change
    /// between two loads, so all then work on copies.
    pub fn expect_changing_sources() {
        COPIES_SOURCES.store(true, Relaxed);
    }

    /// Like [`crate::Simd::reduce`]. It panics if the closure does.
    ///
    /// # Safety
    /// As for that, and the sources hold elements of the closure's type.
    pub unsafe fn reduce(&self, sources: &[*const u8], destinations: &[*mut u8], bytes: usize) {
        let Some((&first, others)) = destinations.split_first() else { return };
        let _mode = DefaultFloatMode::enter();
        let mut blocks = [const { MaybeUninit::<Block>::uninit() }; 2 * MAX_SOURCES.ilog2() as usize];
        let spare = blocks.as_mut_ptr().cast::<Block>();
        let stride = BLOCK / self.size * self.size;
        let in_place = sources.contains(&first.cast_const());
        for offset in (0..bytes).step_by(stride) {
            let len = stride.min(bytes - offset);
            // SAFETY: the range is within every buffer, and all its sources are read before any is written.
            unsafe {
                let to = if in_place { spare.cast() } else { first.add(offset) };
                let root = self.subtree(sources, offset, len / self.size, to, spare.add(1));
                for to in [first].iter().chain(others).map(|to| to.add(offset)) {
                    if to.cast_const() != root {
                        to.copy_from_nonoverlapping(root, len);
                    }
                }
            }
        }
    }

    /// Returns where the sources' result is: at `to`, or at the only one.
    ///
    /// # Safety
    /// As for [`Self::reduce`], and `spare` has two blocks for each level of the tree below its root.
    unsafe fn subtree(
        &self,
        sources: &[*const u8],
        offset: usize,
        count: usize,
        to: *mut u8,
        spare: *mut Block,
    ) -> *const u8 {
        if let [only] = sources {
            if !COPIES_SOURCES.load(Relaxed) {
                return only.wrapping_add(offset);
            }
            // SAFETY: `to` has room for a block, and is no source.
            unsafe { to.copy_from_nonoverlapping(only.add(offset), count * self.size) };
            return to;
        }
        let (left, right) = sources.split_at(sources.len().next_power_of_two() / 2);
        // SAFETY: the contract is the same, a level further down.
        let [left, right] = unsafe {
            [(left, spare), (right, spare.wrapping_add(1))]
                .map(|(half, to)| self.subtree(half, offset, count, to.cast(), spare.wrapping_add(2)))
        };
        (self.pairs)(left, right, to, count);
        to
    }
}
