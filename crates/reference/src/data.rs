//! Seeded inputs. An element depends on its seed, rank and index, and not on the buffer's length.

use tutti_plan::{DType, Op};

use crate::element::{Kind, buffer, kind, nearest};
use crate::minifloat::power_of_two;

/// Ordinary data, for which rounding and the order of combination show in the result.
///
/// Results of `op` mostly stay finite and varied, even over 128 ranks.
pub fn random(dtype: DType, op: Op, seed: u64, rank: usize, count: usize) -> Vec<u8> {
    let dice = Dice::new(seed, rank);
    buffer(dtype, count, |index| {
        let (own, shared) = dice.roll(index);
        let op = match (dtype, op) {
            (DType::Bool, Op::Sum | Op::Max) => Op::Or,
            (DType::Bool, Op::Product | Op::Min) => Op::And,
            _ => op,
        };
        match (kind(dtype), op) {
            // Even factors would soon make every product zero.
            (Kind::Signed | Kind::Unsigned, Op::Product) => own | u64::from(mix(own) & 127 != 0),
            // Among many ranks, even odds would leave no bit set, or none clear.
            (Kind::Signed | Kind::Unsigned, Op::And) => shared | own | mix(own),
            (Kind::Signed | Kind::Unsigned, Op::Or) => shared & own & mix(own),
            (Kind::Signed | Kind::Unsigned, _) => own,
            (_, Op::Product) => nearest(dtype, factor(own)),
            (_, Op::Sum | Op::Average) if shared >> 61 == 0 => {
                nearest(dtype, cancelling(dtype, rank, own, shared))
            }
            _ => nearest(dtype, term(own) * power_of_two((shared & 3) as i32)),
        }
    })
}

/// Arbitrary bit patterns, heavily mixed with NaNs, infinities, zeros, subnormals, extremes and rounding ties.
pub fn awkward(dtype: DType, seed: u64, rank: usize, count: usize) -> Vec<u8> {
    let dice = Dice::new(seed, rank);
    let specials = specials(dtype);
    let sign_bit = 1 << (8 * dtype.size() - 1);
    buffer(dtype, count, |index| {
        let (own, shared) = dice.roll(index);
        let (choice, sign) = (mix(own), own & sign_bit);
        let special = |roll: u64| specials[(roll >> 8) as usize % specials.len()];
        // Ranks agree on the flavour of an index, or among many of them a NaN would always win.
        match shared & 7 {
            0 => own,
            1 if choice & 1 == 0 => own,
            1..=3 => sign ^ special(choice),
            4 => sign ^ special(shared),
            5 => sign | own & 7,
            // Close neighbours cancel, and their sums are often ties.
            _ => sign ^ (shared >> 3) ^ (own & 3),
        }
    })
}

/// Remarkable codes. A flip of the top bit gives as many again.
fn specials(dtype: DType) -> Vec<u64> {
    let all_ones = u64::MAX >> (64 - 8 * dtype.size());
    let (fraction_bits, greatest) = match kind(dtype) {
        Kind::Signed | Kind::Unsigned => return vec![0, 1, 2, 3, all_ones - 1, all_ones],
        Kind::Narrow(format) => (format.fraction_bits, format.greatest),
        Kind::F32 => (23, f32::MAX.to_bits().into()),
        Kind::F64 => (52, f64::MAX.to_bits()),
    };
    let least_normal = 1 << fraction_bits;
    let one = nearest(dtype, 1.0);
    let half_step = nearest(dtype, power_of_two(-fraction_bits - 1));
    let small = [0, 1, least_normal - 1, least_normal];
    let ties = [half_step, nearest(dtype, 0.5), one - 1, one, one + 1];
    // Past the greatest value come infinity and a signalling NaN, in formats that have them.
    let large = [greatest - 1, greatest, greatest + 1, greatest + 2, all_ones];
    [&small[..], &ties, &large].concat()
}

/// A value of either sign between 1/8 and 2.
fn term(roll: u64) -> f64 {
    sign(roll) * one_to_two(roll) * power_of_two(-((roll >> 1 & 3) as i32))
}

/// A value of either sign whose logarithm is near zero, and zero on average.
fn factor(roll: u64) -> f64 {
    let magnitude = (2.0 + one_to_two(roll)) / 3.0;
    sign(roll) * if roll & 2 == 0 { magnitude } else { magnitude.recip() }
}

/// Two ranks hold huge opposites, which absorb the others' terms until they meet.
///
/// Without this, rounding to a narrow type would hide the order in which its `f32` sum was made.
fn cancelling(dtype: DType, rank: usize, own: u64, shared: u64) -> f64 {
    let (huge, tiny) = match dtype {
        DType::F8E4M3 => (256.0, 1.0),
        DType::F8E4M3Fnuz => (128.0, 1.0),
        _ => (32768.0, power_of_two(-10)),
    };
    let among = 4 << ((shared >> 32) % 6);
    let first = (shared & 0xffff) % among;
    let second = (first + 1 + (shared >> 16 & 0xffff) % (among - 1)) % among;
    match rank as u64 {
        rank if rank == first => huge,
        rank if rank == second => -huge,
        _ => term(own) * tiny,
    }
}

fn sign(roll: u64) -> f64 {
    1.0 - 2.0 * (roll & 1) as f64
}

fn one_to_two(roll: u64) -> f64 {
    f64::from_bits(1f64.to_bits() | roll >> 12)
}

/// Two streams of random words: one a rank's own, one the same on every rank.
struct Dice {
    own: u64,
    shared: u64,
}

impl Dice {
    fn new(seed: u64, rank: usize) -> Self {
        let shared = mix(seed);
        Self { own: mix(shared ^ rank as u64), shared }
    }

    fn roll(&self, index: usize) -> (u64, u64) {
        let step = (index as u64).wrapping_mul(GOLDEN_RATIO);
        (mix(self.own.wrapping_add(step)), mix(self.shared.wrapping_add(step)))
    }
}

const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// One step of SplitMix64.
fn mix(word: u64) -> u64 {
    let word = word.wrapping_add(GOLDEN_RATIO);
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}
