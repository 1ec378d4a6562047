//! The arithmetic of one lane.

use std::num::NonZeroU8;

use crate::line::Lane;

/// A type that elements are combined in.
pub(crate) trait Number: Lane {
    const IS_FLOAT: bool;

    fn sum(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    fn divided(self, by: NonZeroU8) -> Self;
    fn bitwise(self, other: Self, how: impl Fn(u64, u64) -> u64) -> Self;

    #[inline(always)]
    fn and(self, other: Self) -> Self {
        self.bitwise(other, |a, b| a & b)
    }
    #[inline(always)]
    fn or(self, other: Self) -> Self {
        self.bitwise(other, |a, b| a | b)
    }
    #[inline(always)]
    fn xor(self, other: Self) -> Self {
        self.bitwise(other, |a, b| a ^ b)
    }
}

macro_rules! integers {
    ($($integer:ty: |$sum:ident, $by:ident| $quotient:expr;)*) => {$(
        impl Number for $integer {
            const IS_FLOAT: bool = false;

            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self.wrapping_add(other)
            }
            #[inline(always)]
            fn product(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                self.min(other)
            }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                self.max(other)
            }
            #[inline(always)]
            fn divided(self, $by: NonZeroU8) -> Self {
                let $sum = self;
                $quotient
            }
            #[inline(always)]
            fn bitwise(self, other: Self, how: impl Fn(u64, u64) -> u64) -> Self {
                how(self as u64, other as u64) as Self
            }
        }
    )*};
}

/// Vectors cannot divide integers. A float with eight bits to spare never rounds a quotient up to the next one.
macro_rules! divide_as {
    ($float:ty, $sum:ident, $by:ident) => {
        // SAFETY: the quotient is finite, and lies between zero and the sum.
        unsafe { (<$float>::from($sum) / <$float>::from($by.get())).to_int_unchecked() }
    };
}

integers! {
    i8: |sum, by| divide_as!(f32, sum, by);
    u8: |sum, by| divide_as!(f32, sum, by);
    i16: |sum, by| divide_as!(f32, sum, by);
    u16: |sum, by| divide_as!(f32, sum, by);
    i32: |sum, by| divide_as!(f64, sum, by);
    u32: |sum, by| divide_as!(f64, sum, by);
    i64: |sum, by| sum / i64::from(by.get());
    u64: |sum, by| sum / u64::from(by.get());
}

macro_rules! floats {
    ($($float:ty),*) => {$(
        impl Number for $float {
            const IS_FLOAT: bool = true;

            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self + other
            }
            #[inline(always)]
            fn product(self, other: Self) -> Self {
                self * other
            }
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                // The two differ only for zeros and NaNs, where the union of their bits is -0 or a NaN.
                let one = if self < other { self } else { other };
                let another = if other < self { other } else { self };
                Self::from_bits(one.to_bits() | another.to_bits())
            }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                -(-self).least(-other)
            }
            #[inline(always)]
            fn divided(self, by: NonZeroU8) -> Self {
                self / Self::from(by.get())
            }
            #[inline(always)]
            fn bitwise(self, other: Self, how: impl Fn(u64, u64) -> u64) -> Self {
                Self::from_bits(how(self.to_bits().into(), other.to_bits().into()) as _)
            }
        }
    )*};
}
floats!(f32, f64);

pub(crate) trait Operator {
    /// Whether the root of the tree is divided by the number of sources.
    const DIVIDES: bool;
    /// Whether it combines by adding.
    const IS_SUM: bool;

    fn combine<T: Number>(left: T, right: T) -> T;
}

macro_rules! operators {
    ($($operator:ident: $combine:ident, divides: $divides:literal, adds: $adds:literal;)*) => {$(
        pub(crate) struct $operator;

        impl Operator for $operator {
            const DIVIDES: bool = $divides;
            const IS_SUM: bool = $adds;

            #[inline(always)]
            fn combine<T: Number>(left: T, right: T) -> T {
                left.$combine(right)
            }
        }
    )*};
}

operators! {
    Sum: sum, divides: false, adds: true;
    Product: product, divides: false, adds: false;
    Min: least, divides: false, adds: false;
    Max: greatest, divides: false, adds: false;
    Average: sum, divides: true, adds: true;
    And: and, divides: false, adds: false;
    Or: or, divides: false, adds: false;
    Xor: xor, divides: false, adds: false;
}
