//! The words that atomics change and waits watch.

use std::cmp::Ordering;

use crate::Element;

mod sealed {
    pub trait Sealed {
        const IS_SIGNED: bool;
        fn to_bits(self) -> u64;
        fn from_bits(bits: u64) -> Self;
    }
}

/// An integer of 32 or 64 bits.
pub trait Word: Element + Ord + sealed::Sealed {}

macro_rules! words {
    ($($word:ty),*) => {$(
        impl Word for $word {}

        impl sealed::Sealed for $word {
            const IS_SIGNED: bool = Self::MIN != 0;

            #[inline]
            fn to_bits(self) -> u64 {
                self as u64
            }

            #[inline]
            fn from_bits(bits: u64) -> Self {
                bits as Self
            }
        }
    )*};
}

words!(i32, u32, i64, u64);

/// What an atomic does to a word. Sums wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic<W> {
    /// Nothing.
    Fetch,
    /// Replaces it.
    Set(W),
    /// Adds to it.
    Add(W),
    /// Keeps only these bits.
    And(W),
    /// Sets these bits.
    Or(W),
    /// Flips these bits.
    Xor(W),
    /// Replaces it by the second value, if it equals the first.
    CompareSwap(W, W),
}

impl<W: Word> Atomic<W> {
    /// Its number in `heap.cuh`, its operand, and the value that it expects.
    #[inline]
    pub(super) fn encode(self) -> (i32, u64, u64) {
        match self {
            Self::Fetch => (0, 0, 0),
            Self::Set(operand) => (1, operand.to_bits(), 0),
            Self::Add(operand) => (2, operand.to_bits(), 0),
            Self::And(operand) => (3, operand.to_bits(), 0),
            Self::Or(operand) => (4, operand.to_bits(), 0),
            Self::Xor(operand) => (5, operand.to_bits(), 0),
            Self::CompareSwap(expected, operand) => (6, operand.to_bits(), expected.to_bits()),
        }
    }
}

/// How a word must compare with a value. These have the numbers of `heap.cuh`'s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Compare {
    Equal,
    NotEqual,
    Greater,
    LessOrEqual,
    Less,
    GreaterOrEqual,
}

impl Compare {
    /// All of them, by their numbers.
    #[doc(hidden)]
    pub const ALL: [Self; 6] =
        [Self::Equal, Self::NotEqual, Self::Greater, Self::LessOrEqual, Self::Less, Self::GreaterOrEqual];

    #[inline]
    pub(super) fn admits(self, word_to_value: Ordering) -> bool {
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
