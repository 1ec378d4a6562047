//! How each element type widens for arithmetic, and narrows again.

use crate::line::{Lane, Line};
use crate::operator::Number;

pub(crate) trait Format {
    /// The type that elements are combined in.
    type Number: Number;
    /// A line of elements as `Number`s, in whichever order is cheapest.
    type Wide<L: Line>: Wide;

    fn widen<L: Line>(line: L) -> Self::Wide<L>;

    /// Rounds to nearest even, and restores the order.
    fn narrow<L: Line>(wide: Self::Wide<L>) -> L;
}

/// The lines that one line of elements widens to.
pub(crate) trait Wide: Copy {
    fn zip_lanes<T: Lane>(self, other: Self, f: impl Fn(T, T) -> T + Copy) -> Self;
}

// Written out, because the compiler would vectorise a loop across the lines and not along them.
macro_rules! wide {
    ($($lines:literal: $($index:literal)*;)*) => {$(
        impl<L: Line> Wide for [L; $lines] {
            #[inline(always)]
            fn zip_lanes<T: Lane>(self, other: Self, f: impl Fn(T, T) -> T + Copy) -> Self {
                [$(self[$index].zip(other[$index], f)),*]
            }
        }
    )*};
}
wide!(1: 0; 2: 0 1; 4: 0 1 2 3;);

impl<T: Number> Format for T {
    type Number = T;
    type Wide<L: Line> = [L; 1];

    #[inline(always)]
    fn widen<L: Line>(line: L) -> [L; 1] {
        [line]
    }

    #[inline(always)]
    fn narrow<L: Line>([line]: [L; 1]) -> L {
        line
    }
}

pub(crate) struct F16;

impl Format for F16 {
    type Number = f32;
    type Wide<L: Line> = [L; 2];

    #[inline(always)]
    fn widen<L: Line>(line: L) -> [L; 2] {
        let [a, b] = line.widen_f16();
        [a.opaque(), b.opaque()]
    }

    #[inline(always)]
    fn narrow<L: Line>(wide: [L; 2]) -> L {
        L::narrow_f16(wide)
    }
}

/// Widens to its even and its odd elements, which takes no shuffle.
pub(crate) struct BF16;

impl Format for BF16 {
    type Number = f32;
    type Wide<L: Line> = [L; 2];

    #[inline(always)]
    fn widen<L: Line>(line: L) -> [L; 2] {
        [line.map(|pair: u32| pair << 16), line.map(|pair: u32| pair & 0xffff_0000)]
    }

    /// A NaN needs no care, provided that it arose from bf16 operands: its low half is zero, so nothing carries.
    #[inline(always)]
    fn narrow<L: Line>([even, odd]: [L; 2]) -> L {
        let round = |bits: u32| bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        even.zip(odd, |even, odd| round(even) >> 16 | round(odd) & 0xffff_0000)
    }
}

/// An 8-bit float. It converts by way of `f16`, for which CPUs have instructions.
///
/// With its fields aligned to those of an `f16`, a code means its own value over `SCALE`, subnormals included.
pub(crate) struct F8<const FRACTION_BITS: u32>;
pub(crate) type E4M3 = F8<3>;
pub(crate) type E5M2 = F8<2>;

impl<const FRACTION_BITS: u32> F8<FRACTION_BITS> {
    const IS_E4M3: bool = FRACTION_BITS == 3;
    const SCALE: f32 = if Self::IS_E4M3 { 256.0 } else { 1.0 };
    const GREATEST: u16 = if Self::IS_E4M3 { 0x7e } else { 0x7b };
    const NAN: u16 = 0x7f;
    /// The fraction bits that only `f16` has.
    const SPARE_BITS: u32 = 10 - FRACTION_BITS;

    /// From a code in the upper byte.
    #[inline(always)]
    fn to_f16(code: u16) -> u16 {
        if !Self::IS_E4M3 {
            return code;
        }
        let magnitude = (code & 0x7f00) >> 1;
        // Only a NaN carries into the top bit of the exponent.
        code & 0x8000 | magnitude | (magnitude + 0x80) & 0x4000
    }

    /// To a code in the lower byte.
    #[inline(always)]
    fn from_f16(bits: u16) -> u16 {
        let magnitude = bits & 0x7fff;
        let almost_half = (1 << (Self::SPARE_BITS - 1)) - 1;
        let rounded = (magnitude + almost_half + (magnitude >> Self::SPARE_BITS & 1)) >> Self::SPARE_BITS;
        let nan = if magnitude > 0x7c00 { Self::NAN } else { 0 };
        bits >> 8 & 0x80 | rounded.min(Self::GREATEST) | nan
    }

    /// Rounds to five fraction bits, making the last odd if any was lost.
    ///
    /// An `f16` holds that exactly wherever it matters, so passing through one is not a second rounding.
    #[inline(always)]
    fn round_to_odd(value: f32) -> f32 {
        const LOST: u32 = (1 << 18) - 1;
        let bits = (value / Self::SCALE).to_bits();
        f32::from_bits((bits | ((bits & LOST) + LOST)) & !LOST)
    }
}

impl<const FRACTION_BITS: u32> Format for F8<FRACTION_BITS> {
    type Number = f32;
    type Wide<L: Line> = [L; 4];

    #[inline(always)]
    fn widen<L: Line>(line: L) -> [L; 4] {
        let [a, b] = line.map(|pair: u16| Self::to_f16(pair << 8)).widen_f16();
        let [c, d] = line.map(|pair: u16| Self::to_f16(pair & 0xff00)).widen_f16();
        let scale = |value: f32| value * Self::SCALE;
        [a.map(scale), b.map(scale), c.map(scale), d.map(scale)]
    }

    #[inline(always)]
    fn narrow<L: Line>([a, b, c, d]: [L; 4]) -> L {
        let even = L::narrow_f16([a.map(Self::round_to_odd), b.map(Self::round_to_odd)]);
        let odd = L::narrow_f16([c.map(Self::round_to_odd), d.map(Self::round_to_odd)]);
        even.zip(odd, |even, odd| Self::from_f16(even) | Self::from_f16(odd) << 8)
    }
}

/// An 8-bit float in AMD's FNUZ encodings, whose range no `f16` holds. It widens to the first byte of each word, then the second, and so on.
pub(crate) struct F8Fnuz<const FRACTION_BITS: u32>;
pub(crate) type E4M3Fnuz = F8Fnuz<3>;
pub(crate) type E5M2Fnuz = F8Fnuz<2>;

impl<const FRACTION_BITS: u32> F8Fnuz<FRACTION_BITS> {
    const BIAS: u32 = 1 << (6 - FRACTION_BITS);
    const LEAST_NORMAL: f32 = f32::from_bits((128 - Self::BIAS) << 23);
    const GREATEST: f32 = if FRACTION_BITS == 3 { 240.0 } else { 57344.0 };
    /// It has the place of -0.
    const NAN: u32 = 0x80;
    /// The fraction bits that only `f32` has.
    const SPARE_BITS: u32 = 23 - FRACTION_BITS;

    /// From the lowest byte.
    #[inline(always)]
    fn to_f32(code: u32) -> u32 {
        let as_normal = f32::from_bits(((code & 0x7f) << Self::SPARE_BITS) + ((127 - Self::BIAS) << 23));
        let as_subnormal = as_normal + as_normal - Self::LEAST_NORMAL;
        let magnitude = if as_subnormal < as_normal { as_subnormal } else { as_normal };
        let nan = if code & 0xff == Self::NAN { f32::NAN.to_bits() } else { 0 };
        (code & 0x80) << 24 | magnitude.to_bits() | nan
    }

    #[inline(always)]
    fn from_f32(bits: u32) -> u32 {
        let magnitude = f32::from_bits(bits).abs();
        let clamped = if magnitude < Self::GREATEST { magnitude } else { Self::GREATEST };
        let binade =
            if clamped > Self::LEAST_NORMAL { clamped } else { Self::LEAST_NORMAL }.to_bits() & 0xff << 23;
        // The last bit of this is worth one step of the result, so adding it does the rounding.
        let rounder = binade + (Self::SPARE_BITS << 23);
        let steps = (clamped + f32::from_bits(rounder)).to_bits() - rounder;
        let code = ((binade - Self::LEAST_NORMAL.to_bits()) >> Self::SPARE_BITS) + steps;
        let sign = if code == 0 { 0 } else { bits >> 24 & 0x80 };
        if magnitude.is_nan() { Self::NAN } else { sign | code }
    }
}

impl<const FRACTION_BITS: u32> Format for F8Fnuz<FRACTION_BITS> {
    type Number = f32;
    type Wide<L: Line> = [L; 4];

    #[inline(always)]
    fn widen<L: Line>(line: L) -> [L; 4] {
        [
            line.map(Self::to_f32),
            line.map(|word: u32| Self::to_f32(word >> 8)),
            line.map(|word: u32| Self::to_f32(word >> 16)),
            line.map(|word: u32| Self::to_f32(word >> 24)),
        ]
    }

    #[inline(always)]
    fn narrow<L: Line>([a, b, c, d]: [L; 4]) -> L {
        let low = a.map(Self::from_f32).zip(b.map(Self::from_f32), |a: u32, b| a | b << 8);
        let high = c.map(Self::from_f32).zip(d.map(Self::from_f32), |c: u32, d| c | d << 8);
        low.zip(high, |low: u32, high| low | high << 16)
    }
}
