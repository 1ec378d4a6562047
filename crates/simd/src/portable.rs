//! What every CPU of the architecture can run: SSE2 or NEON, with `f16` converted by arithmetic.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::uint32x4_t as Vector;
use std::arch::asm;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::__m128i as Vector;

use crate::line::{Line, entry_points};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Portable([Vector; 4]);

// SAFETY: it is four vectors of 16 bytes.
unsafe impl Line for Portable {
    const NAME: &str = "portable";
    const WIDENS_IN_ORDER: bool = false;

    fn is_supported() -> bool {
        true
    }

    #[inline(always)]
    fn opaque(self) -> Self {
        let [a, b, c, d] = self.0;
        Self([opaque(a), opaque(b), opaque(c), opaque(d)])
    }

    #[inline(always)]
    fn widen_f16(self) -> [Self; 2] {
        [self.map(|pair: u32| f16_to_f32(pair << 16)), self.map(f16_to_f32)]
    }

    #[inline(always)]
    fn narrow_f16([even, odd]: [Self; 2]) -> Self {
        even.map(f32_to_f16).zip(odd.map(f32_to_f16), |even: u32, odd| even | odd << 16)
    }

    #[inline(always)]
    unsafe fn stream(self, to: *mut u8) {
        #[cfg(target_arch = "x86_64")]
        if to.cast::<Vector>().is_aligned() {
            for (index, vector) in self.0.into_iter().enumerate() {
                // SAFETY: the caller vouches for the line, and it is aligned.
                unsafe { std::arch::x86_64::_mm_stream_si128(to.cast::<Vector>().add(index), vector) };
            }
            return;
        }
        // SAFETY: the caller vouches for the line.
        unsafe { to.cast::<Self>().write_unaligned(self) }
    }

    entry_points!();
}

#[inline(always)]
fn opaque(mut vector: Vector) -> Vector {
    // SAFETY: it is empty.
    unsafe {
        #[cfg(target_arch = "aarch64")]
        asm!("/* {:v} */", inout(vreg) vector, options(pure, nomem, nostack, preserves_flags));
        #[cfg(target_arch = "x86_64")]
        asm!("/* {} */", inout(xmm_reg) vector, options(pure, nomem, nostack, preserves_flags));
    }
    vector
}

const SIGN: u32 = 1 << 31;
const EXPONENT: u32 = 0xff << 23;
const F16_LEAST_NORMAL: f32 = 1.0 / 16384.0;
/// The fraction bits that only `f32` has.
const SPARE_BITS: u32 = 13;

/// From the upper half of `bits`. No operand is subnormal, which some CPUs take a hundred cycles over.
#[inline(always)]
fn f16_to_f32(bits: u32) -> u32 {
    let as_normal = f32::from_bits(((bits & 0x7fff_0000) >> 3) + ((127 - 15) << 23));
    let as_subnormal = as_normal + as_normal - F16_LEAST_NORMAL;
    let finite = if as_subnormal < as_normal { as_subnormal } else { as_normal };
    let not_finite = if as_normal >= 65536.0 { EXPONENT } else { 0 };
    bits & SIGN | finite.to_bits() | not_finite
}

#[inline(always)]
fn f32_to_f16(bits: u32) -> u32 {
    let magnitude = f32::from_bits(bits & !SIGN);
    let clamped = if magnitude < 65536.0 { magnitude } else { 65536.0 };
    let binade = if clamped > F16_LEAST_NORMAL { clamped } else { F16_LEAST_NORMAL }.to_bits() & EXPONENT;
    // The last bit of this is worth one step of the result, so adding it does the rounding.
    let rounder = binade + (SPARE_BITS << 23);
    let steps = (clamped + f32::from_bits(rounder)).to_bits() - rounder;
    let nan = if magnitude.is_nan() { 0x200 } else { 0 };
    (bits & SIGN) >> 16 | (((binade - F16_LEAST_NORMAL.to_bits()) >> SPARE_BITS) + steps) | nan
}
