//! Floats narrower than `f32`, converted by their definition.

/// A sign bit, an exponent field and a fraction field.
#[derive(Clone, Copy)]
pub(crate) struct Minifloat {
    exponent_bits: i32,
    pub(crate) fraction_bits: i32,
    /// The code of the greatest finite value.
    pub(crate) greatest: u64,
    has_infinity: bool,
    saturates: bool,
    /// As in AMD's FNUZ encodings: the bias is one more, and the code of -0 is the only NaN.
    has_unsigned_zero: bool,
}

impl Minifloat {
    pub(crate) const F16: Self = Self {
        exponent_bits: 5,
        fraction_bits: 10,
        greatest: 0x7bff,
        has_infinity: true,
        saturates: false,
        has_unsigned_zero: false,
    };
    pub(crate) const BF16: Self = Self {
        exponent_bits: 8,
        fraction_bits: 7,
        greatest: 0x7f7f,
        has_infinity: true,
        saturates: false,
        has_unsigned_zero: false,
    };
    pub(crate) const E4M3: Self = Self {
        exponent_bits: 4,
        fraction_bits: 3,
        greatest: 0x7e,
        has_infinity: false,
        saturates: true,
        has_unsigned_zero: false,
    };
    pub(crate) const E5M2: Self = Self {
        exponent_bits: 5,
        fraction_bits: 2,
        greatest: 0x7b,
        has_infinity: true,
        saturates: true,
        has_unsigned_zero: false,
    };

    pub(crate) const E4M3_FNUZ: Self = Self { greatest: 0x7f, has_unsigned_zero: true, ..Self::E4M3 };
    pub(crate) const E5M2_FNUZ: Self = Self { exponent_bits: 5, fraction_bits: 2, ..Self::E4M3_FNUZ };

    fn sign_bit(self) -> u64 {
        1 << (self.exponent_bits + self.fraction_bits)
    }

    /// The exponent of the least normal value, which subnormals share.
    fn least_exponent(self) -> i32 {
        2 - (1 << (self.exponent_bits - 1)) - i32::from(self.has_unsigned_zero)
    }

    pub(crate) fn value(self, code: u64) -> f64 {
        let unsigned = code & !self.sign_bit();
        let magnitude = if self.has_unsigned_zero && code == self.sign_bit() {
            f64::NAN
        } else if unsigned <= self.greatest {
            let binade = (unsigned >> self.fraction_bits).saturating_sub(1);
            let steps = unsigned - (binade << self.fraction_bits);
            steps as f64 * power_of_two(self.least_exponent() + binade as i32 - self.fraction_bits)
        } else if self.has_infinity && unsigned == self.greatest + 1 {
            f64::INFINITY
        } else {
            f64::NAN
        };
        if code == unsigned { magnitude } else { -magnitude }
    }

    /// Rounds once, to nearest even.
    pub(crate) fn code(self, value: f64) -> u64 {
        if value.is_nan() {
            return self.sign_bit() - u64::from(!self.has_unsigned_zero);
        }
        // Every format has overflowed by 2^128.
        let magnitude = value.abs().min(power_of_two(128));
        let exponent = ((magnitude.to_bits() >> 52) as i32 - 1023).max(self.least_exponent());
        let steps = (magnitude * power_of_two(self.fraction_bits - exponent)).round_ties_even() as u64;
        let binade = (exponent - self.least_exponent()) as u64;
        let overflow = if self.saturates { self.greatest } else { self.greatest + 1 };
        let unsigned = ((binade << self.fraction_bits) + steps).min(overflow);
        let is_negative = value.is_sign_negative() && !(self.has_unsigned_zero && unsigned == 0);
        if is_negative { self.sign_bit() | unsigned } else { unsigned }
    }
}

pub(crate) fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}
