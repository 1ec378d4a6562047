//! One-sided calls on a heap, as the engines take them.

use std::cmp::Ordering;
use std::ptr::with_exposed_provenance_mut;

use bytemuck::Contiguous;
use tutti_plan::mirrored;

use crate::Result;
use crate::os::memory::copy_shared;

/// The most bytes that one request packs, unless one element has more.
pub const PACKED: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    Copy,
    Atomic,
    Wait,
}

mirrored!(enum Kind as "RmaOp::Kind" { Copy as COPY, Atomic as ATOMIC, Wait as WAIT });

/// What an atomic does to a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Contiguous)]
#[repr(i32)]
pub enum AtomicKind {
    Fetch,
    Set,
    Add,
    And,
    Or,
    Xor,
    CompareSwap,
}

mirrored!(enum AtomicKind as "Atomic" { Fetch, Set, Add, And, Or, Xor, CompareSwap });

/// How a word must compare with a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum Compare {
    Equal,
    NotEqual,
    Greater,
    LessOrEqual,
    Less,
    GreaterOrEqual,
}

mirrored!(
    enum Compare {
        Equal,
        NotEqual,
        Greater,
        LessOrEqual,
        Less,
        GreaterOrEqual,
    }
);

impl Compare {
    /// All of them, by their numbers.
    #[doc(hidden)]
    pub const ALL: [Self; 6] =
        [Self::Equal, Self::NotEqual, Self::Greater, Self::LessOrEqual, Self::Less, Self::GreaterOrEqual];

    #[inline]
    #[doc(hidden)]
    pub fn admits(self, word_to_value: Ordering) -> bool {
        match self {
            Self::Equal => word_to_value.is_eq(),
            Self::NotEqual => word_to_value.is_ne(),
            Self::Greater => word_to_value.is_gt(),
            Self::LessOrEqual => word_to_value.is_le(),
            Self::Less => word_to_value.is_lt(),
            Self::GreaterOrEqual => word_to_value.is_ge(),
        }
    }
}

/// Elements that lie a fixed number of elements apart.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Strided {
    pub first: usize,
    pub stride: isize,
}

mirrored!(struct Strided { first, stride });

impl Strided {
    #[inline]
    pub const fn contiguous(first: usize) -> Self {
        Self { first, stride: 1 }
    }

    /// The elements that follow the first `count`.
    pub fn after(self, count: usize, element_bytes: usize) -> Self {
        let offset = self.stride.wrapping_mul((count * element_bytes) as isize);
        Self { first: self.first.wrapping_add_signed(offset), ..self }
    }
}

/// A one-sided call, as the CPU and kernels take it.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RmaOp {
    /// Unless it is a copy, `to` is the word, and a kernel leaves its old value at `from`, unless that is 0.
    pub to: Strided,
    pub from: Strided,
    pub count: usize,
    pub operand: u64,
    pub expected: u64,
    pub element_bytes: usize,
    pub atomic: AtomicKind,
    pub compare: Compare,
    pub kind: Kind,
    pub is_signed: bool,
}

mirrored!(struct RmaOp {
    to, from, count, operand, expected, element_bytes, atomic, compare, kind, is_signed,
});

impl RmaOp {
    #[inline]
    pub const fn copy(to: Strided, from: Strided, count: usize, element_bytes: usize) -> Self {
        let (atomic, compare) = (AtomicKind::Fetch, Compare::Equal);
        Self {
            to,
            from,
            count,
            element_bytes,
            operand: 0,
            expected: 0,
            atomic,
            compare,
            kind: Kind::Copy,
            is_signed: false,
        }
    }

    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.to.stride == 1 && self.from.stride == 1 || self.count < 2
    }

    /// The same call on at most `count` of its elements, from the `first` on.
    pub fn part(self, first: usize, count: usize) -> Self {
        let [to, from] = [self.to, self.from].map(|end| end.after(first, self.element_bytes));
        Self { to, from, count: count.min(self.count - first), ..self }
    }

    /// The same copy, or the one that goes back.
    pub fn turned(self, is_back: bool) -> Self {
        if is_back { Self { to: self.from, from: self.to, ..self } } else { self }
    }

    /// The lowest address that it touches at one of its ends, and the bytes from there on.
    #[inline]
    pub fn extent(&self, Strided { first, stride }: Strided) -> (usize, usize) {
        let reach = self
            .count
            .saturating_sub(1)
            .saturating_mul(stride.unsigned_abs())
            .saturating_mul(self.element_bytes);
        let bytes = reach.saturating_add(self.count.min(1) * self.element_bytes);
        (first.wrapping_sub(if stride < 0 { reach } else { 0 }), bytes)
    }

    /// Makes a copy on the CPU.
    ///
    /// # Safety
    /// Its addresses must be valid host memory.
    #[inline]
    pub unsafe fn copy_on_host(&self) {
        let [to, from] = [self.to.first, self.from.first].map(with_exposed_provenance_mut::<u8>);
        // SAFETY: the caller vouches for both ends. A PE's copy to itself may overlap.
        unsafe {
            let size = self.element_bytes;
            let is_aligned = (self.to.first | self.from.first).is_multiple_of(self.element_bytes);
            let pairs = (0..self.count as isize).map(|index| {
                let [to_offset, from_offset] =
                    [self.to.stride, self.from.stride].map(|stride| index * stride * size as isize);
                (to.offset(to_offset), from.offset(from_offset))
            });
            match size {
                _ if self.is_contiguous() => copy_shared(from, to, self.count * size),
                // These are plain moves, with no call for each element.
                4 if is_aligned => pairs.for_each(|(to, from)| {
                    to.cast::<u32>().write_volatile(from.cast::<u32>().read_volatile())
                }),
                8 if is_aligned => pairs.for_each(|(to, from)| {
                    to.cast::<u64>().write_volatile(from.cast::<u64>().read_volatile())
                }),
                _ => pairs.for_each(|(to, from)| copy_shared(from, to, size)),
            }
        }
    }
}

/// A copy or an atomic on a PE of another host, whose side of it is given as an offset.
#[derive(Clone, Copy)]
pub struct RemoteRma {
    /// The heap's name.
    pub heap: u64,
    pub pe: usize,
    pub rma_op: RmaOp,
    /// Whether it changes the PE's memory.
    pub writes: bool,
}

/// Moves elements that the CPU cannot reach.
pub trait Packer {
    /// Copies the source's elements of `packing` into `room`, which they fill, or back.
    ///
    /// # Safety
    /// They must be valid, and at most [`PACKED`] bytes.
    unsafe fn pack(&self, packing: &RmaOp, room: &mut [u8], is_back: bool) -> Result<()>;
}
