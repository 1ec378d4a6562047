//! Parts of the fixed tree, for ranks that combine it in several places.

use std::mem::MaybeUninit;

use tutti_plan::hosts::Branch;
use tutti_plan::{Call, DType, Op, Reducer};

use crate::float_mode::DefaultFloatMode;
use crate::reduce::MAX_SOURCES;
use crate::{Conversion, Custom, Simd, Store};

/// Short enough for the blocks of all levels to stay in L1.
const BLOCK: usize = 4096;

#[repr(align(64))]
struct Block(#[expect(dead_code, reason = "used through pointers")] MaybeUninit<[u8; BLOCK]>);

impl Block {
    const fn new() -> Self {
        Self(MaybeUninit::uninit())
    }

    fn start(&mut self) -> *mut u8 {
        std::ptr::from_mut(self).cast()
    }
}

/// One call's reduction, as one rank makes parts of it.
#[derive(Clone, Copy)]
pub struct Tree<'a> {
    /// The instructions to use.
    pub simd: Simd,
    /// A call that reduces.
    pub call: Call,
    /// Whether the part is the call's result.
    pub is_root: bool,
    /// This rank's, in a premultiplied sum.
    pub scalar: u64,
    /// The user's operator, if the call has one.
    pub custom: Option<&'a Custom>,
}

impl Tree<'_> {
    /// Does a [`Work::Reduce`](tutti_plan::hosts::Work::Reduce). It panics if a user's closure does.
    ///
    /// # Safety
    /// Each branch is readable for `count` elements, and `to` is writable for what they become. It may be where a
    /// branch of that size is, but overlaps nothing otherwise. A single branch is the result, or is to be scaled.
    pub unsafe fn reduce(&self, branches: &[Branch<*const u8>], to: *mut u8, count: usize) {
        let dtype = self.call.dtype;
        let size = self.call.element_bytes() as usize;
        let (is_root, leaves) = (self.is_root, branches.iter().map(|branch| branch.ranks.len()).sum());
        let wide = size.max(dtype.wide().size());
        let divides = is_root && self.op() == Op::Average;
        let is_level = branches.split_last().is_some_and(|(last, rest)| {
            !rest.is_empty()
                && rest.iter().all(|branch| branch.ranks.len() == rest[0].ranks.len())
                && last.ranks.len() <= rest[0].ranks.len()
        });
        let are_narrow = branches.iter().all(|branch| !branch.is_wide);
        let is_as_on_one_host = is_root && are_narrow && !self.call.converts();
        if is_level && branches.len() <= MAX_SOURCES && (is_as_on_one_host || wide == size && !divides) {
            let sources: Vec<_> = branches.iter().map(|branch| branch.at).collect();
            let op = if is_as_on_one_host { self.op() } else { self.undivided() };
            // SAFETY: the contract is the same.
            return unsafe { self.combine((dtype, op), &sources, to, count * size) };
        }
        let _mode = DefaultFloatMode::enter();
        let mut block = Block::new();
        let stride = BLOCK / wide;
        for first in (0..count).step_by(stride) {
            let count = stride.min(count - first);
            let root = block.start();
            // SAFETY: the elements lie within every buffer, and are read before any is written.
            unsafe {
                let found = self.subtree(branches, first, count, root);
                if !is_root && branches.len() == 1 {
                    self.scale(found, to.add(first * wide), count * wide);
                    continue;
                }
                if divides {
                    divide(dtype.wide(), root, count, leaves);
                }
                if is_root && wide != size && !self.call.widens() {
                    self.simd.recode(self.call.dtype, false, found, to.add(first * size), count);
                } else {
                    to.add(first * wide).copy_from(found, count * wide);
                }
            }
        }
    }

    fn op(&self) -> Op {
        if let Some(Reducer::Builtin { op, .. }) = self.call.op { op } else { Op::Sum }
    }

    fn undivided(&self) -> Op {
        if self.op() == Op::Average { Op::Sum } else { self.op() }
    }

    unsafe fn combine(&self, (dtype, op): (DType, Op), sources: &[*const u8], to: *mut u8, bytes: usize) {
        // SAFETY: as for `reduce`.
        unsafe {
            match self.custom {
                Some(custom) => custom.reduce(sources, &[to], bytes),
                None => self.simd.reduce(dtype, op, sources, &[to], bytes, Store::Cached),
            }
        }
    }

    /// Returns where a block of the subtree is, wide: at `to`, unless it is one branch and needs no widening.
    unsafe fn subtree(
        &self,
        branches: &[Branch<*const u8>],
        first: usize,
        count: usize,
        to: *mut u8,
    ) -> *const u8 {
        let size = self.call.element_bytes() as usize;
        let wide = self.call.dtype.wide();
        let wide_size = size.max(wide.size());
        // SAFETY: as for `reduce`, and `to` is a block.
        unsafe {
            match branches {
                [only] if only.is_wide || wide_size == size => return only.at.add(first * wide_size),
                [only] => self.simd.recode(self.call.dtype, true, only.at.add(first * size), to, count),
                _ => {
                    let (left, right) = Branch::halves(branches);
                    let mut spare = Block::new();
                    let halves = [
                        self.subtree(left, first, count, to),
                        self.subtree(right, first, count, spare.start()),
                    ];
                    self.combine((wide, self.undivided()), &halves, to, count * wide_size);
                }
            }
        }
        to
    }

    unsafe fn scale(&self, from: *const u8, to: *mut u8, bytes: usize) {
        let wide = self.call.dtype.wide();
        let mut scalar = self.scalar;
        // SAFETY: as for `reduce`, and a scalar has room for any element.
        unsafe {
            if wide != self.call.dtype {
                self.simd.recode(
                    self.call.dtype,
                    true,
                    (&raw const self.scalar).cast(),
                    (&raw mut scalar).cast(),
                    1,
                );
            }
            self.simd.convert(
                (wide, Op::Sum),
                Conversion { scalars: &[scalar], widens: false },
                &[from],
                &[to],
                bytes,
            );
        }
    }
}

/// Divides by a number of ranks that may not fit the type.
///
/// # Safety
/// `sums` is aligned, and holds `count` elements that nothing else uses.
unsafe fn divide(dtype: DType, sums: *mut u8, count: usize, ranks: usize) {
    macro_rules! by_type {
        ($($name:ident: $element:ty, in $quotient:ty;)*) => {
            match dtype {
                $(DType::$name => {
                    // SAFETY: the `count` elements are aligned, and nothing else uses them.
                    let sums = unsafe { std::slice::from_raw_parts_mut(sums.cast::<$element>(), count) };
                    sums.iter_mut().for_each(|sum| *sum = (<$quotient>::from(*sum) / ranks as $quotient) as $element);
                })*
                _ => {}
            }
        };
    }
    // An `f64` never rounds the quotient of two 32-bit numbers up to the next integer.
    by_type! {
        I8: i8, in f64; U8: u8, in f64; I16: i16, in f64; U16: u16, in f64; I32: i32, in f64; U32: u32, in f64;
        I64: i64, in i64; U64: u64, in u64; F32: f32, in f32; F64: f64, in f64;
    }
}
