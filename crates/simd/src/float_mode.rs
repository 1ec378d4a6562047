//! Shields results from a caller who flushes subnormals, rounds otherwise or traps.

/// While this lives, the thread's floating-point mode is IEEE's default.
///
/// The compiler assumes that mode everywhere, so arithmetic under the guard must go from memory to memory:
/// only then is it ordered between the two switches.
pub(crate) struct DefaultFloatMode {
    callers: Option<register::Bits>,
}

impl DefaultFloatMode {
    #[inline]
    pub(crate) fn enter() -> Self {
        let current = register::read();
        // Writing the register is slow, and seldom needed.
        let callers = (current & register::MODE != register::DEFAULT).then_some(current);
        if callers.is_some() {
            register::write(current & !register::MODE | register::DEFAULT);
        }
        Self { callers }
    }
}

impl Drop for DefaultFloatMode {
    #[inline]
    fn drop(&mut self) {
        if let Some(callers) = self.callers {
            register::write(callers);
        }
    }
}

/// MXCSR.
#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub(super) type Bits = u32;
    /// All but the sticky exception flags.
    pub(super) const MODE: Bits = 0xffc0;
    pub(super) const DEFAULT: Bits = 0x1f80;

    #[inline]
    pub(super) fn read() -> Bits {
        let mut bits = 0;
        // SAFETY: it writes four bytes, to a local.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack, preserves_flags)) };
        bits
    }

    #[inline]
    pub(super) fn write(bits: Bits) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the thread came with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const bits, options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub(super) type Bits = u64;
    pub(super) const MODE: Bits = !0;
    pub(super) const DEFAULT: Bits = 0;

    #[inline]
    pub(super) fn read() -> Bits {
        let bits;
        // SAFETY: reading the register has no effect.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nomem, nostack, preserves_flags)) };
        bits
    }

    #[inline]
    pub(super) fn write(bits: Bits) {
        // SAFETY: the mode is the one that Rust assumes, or the one that the thread came with.
        unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack, preserves_flags)) };
    }
}
