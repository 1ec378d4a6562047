//! The reference against worked examples, and against the `half` and `float8` crates.

use std::collections::HashSet;

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use tutti_plan::{DType, Op};
use tutti_reference::{awkward, decode, differences, encode, random, reduce};

const FLOATS: [DType; 6] = [DType::F16, DType::BF16, DType::F32, DType::F64, DType::F8E4M3, DType::F8E5M2];

fn same(a: f64, b: f64) -> bool {
    a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan()
}

fn reduce_all(dtype: DType, op: Op, inputs: &[Vec<u8>]) -> Vec<u8> {
    reduce(dtype, op, &inputs.iter().map(Vec::as_slice).collect::<Vec<_>>())
}

#[test]
fn narrow_floats_decode_as_in_other_libraries() {
    for code in 0..=u16::MAX {
        assert!(same(decode(DType::F16, &code.to_le_bytes()), f16::from_bits(code).to_f64()), "{code:#x}");
        assert!(same(decode(DType::BF16, &code.to_le_bytes()), bf16::from_bits(code).to_f64()), "{code:#x}");
    }
    for code in 0..=u8::MAX {
        assert!(same(decode(DType::F8E4M3, &[code]), F8E4M3::from_bits(code).to_f64()), "{code:#x}");
        assert!(same(decode(DType::F8E5M2, &[code]), F8E5M2::from_bits(code).to_f64()), "{code:#x}");
    }
}

/// A code has half the value that it has in the usual encoding, wherever that is finite.
#[test]
fn fnuz_floats_have_one_nan_and_a_bias_of_one_more() {
    for (fnuz, usual, greatest) in
        [(DType::F8E4M3Fnuz, DType::F8E4M3, 240.0), (DType::F8E5M2Fnuz, DType::F8E5M2, 57344.0)]
    {
        for code in 0..=u8::MAX {
            let (value, twice) = (decode(fnuz, &[code]), decode(usual, &[code]));
            assert_eq!(value.is_nan(), code == 0x80);
            assert!(code == 0x80 || !twice.is_finite() || 2.0 * value == twice, "{code:#x}");
            assert_eq!(encode(fnuz, value), [code]);
        }
        assert_eq!((decode(fnuz, &[0x7f]), encode(fnuz, -0.0)), (greatest, vec![0]));
    }
}

#[test]
fn narrow_floats_round_once_to_nearest_even() {
    let formats = [(DType::F16, 0x7bff), (DType::BF16, 0x7f7f), (DType::F8E4M3, 0x7e), (DType::F8E5M2, 0x7b)];
    for (dtype, greatest) in formats {
        let value = |code: u16| decode(dtype, &code.to_le_bytes());
        for code in 0..greatest {
            let (low, high) = (value(code), value(code + 1));
            let tie = (low + high) / 2.0;
            let even = if code % 2 == 0 { low } else { high };
            for (exact, rounded) in [(low, low), (tie.next_down(), low), (tie, even), (tie.next_up(), high)] {
                assert!(same(decode(dtype, &encode(dtype, exact)), rounded), "{exact} as {dtype}");
                assert!(same(decode(dtype, &encode(dtype, -exact)), -rounded), "-{exact} as {dtype}");
            }
        }
    }
}

#[test]
fn worked_examples() {
    use DType::*;
    use Op::*;
    let (big, infinity, nan) = (16_777_216.0, f64::INFINITY, f64::NAN);
    let examples: &[(DType, Op, &[f64], f64)] = &[
        (F32, Sum, &[big, 1.0, 1.0, 1.0], big + 2.0),
        (F32, Sum, &[big, 1.0, -big], 0.0),
        (F32, Sum, &[big, 0.0, 0.0, 0.0, 1.0, 1.0, -big], 2.0),
        (F32, Sum, &[big, 0.0, 1.0, 0.0, -big], 0.0),
        (F32, Average, &[5.0, 0.0, 0.0], (5f32 / 3.0).into()),
        (BF16, Sum, &[256.0, 1.0, 1.0], 258.0),
        (F16, Sum, &[65504.0, 15.0], 65504.0),
        (F16, Sum, &[65504.0, 16.0], infinity),
        (F16, Average, &[65504.0, 65504.0], 65504.0),
        (F8E4M3, Product, &[-448.0, 2.0], -448.0),
        (F8E4M3, Sum, &[nan, 1.0], nan),
        (F8E5M2, Max, &[infinity], 57344.0),
        (F8E4M3Fnuz, Sum, &[240.0, 240.0], 240.0),
        (F8E4M3Fnuz, Product, &[-0.25, 1.0 / 1024.0], 0.0),
        (F8E4M3Fnuz, Max, &[nan, 1.0], nan),
        (F8E5M2Fnuz, Min, &[-infinity, 0.0], -57344.0),
        (F64, Min, &[0.0, -0.0], -0.0),
        (F64, Max, &[-0.0, 0.0], 0.0),
        (F32, Min, &[1.0, nan, 0.0], nan),
        (F32, Max, &[-nan, 1.0], nan),
        (I8, Sum, &[127.0, 1.0], -128.0),
        (I8, Average, &[100.0, 100.0, 1.0], -18.0),
        (I8, Average, &[1.0; 128], -1.0),
        (U8, Average, &[200.0, 101.0], 22.0),
        (U16, Product, &[256.0, 257.0], 256.0),
        (I64, Min, &[-1.0, 1.0], -1.0),
        (U64, Min, &[-1.0, 1.0], 1.0),
    ];
    for &(dtype, op, values, expected) in examples {
        let inputs: Vec<_> = values.iter().map(|&value| encode(dtype, value)).collect();
        let actual = decode(dtype, &reduce_all(dtype, op, &inputs));
        assert!(same(actual, expected), "{op} of {values:?} as {dtype} is {actual}, not {expected}");
    }
    assert_eq!(reduce(F8E5M2, Min, &[&[0x7c, 0xfc]]), [0x7b, 0xfb]);
}

#[test]
fn differences_forgive_only_nan_payloads() {
    let found = |dtype, a: &[u8], b: &[u8]| differences(dtype, a, b).collect::<Vec<_>>();
    assert_eq!(found(DType::F8E5M2, &[0x7d, 0x00, 0x7f, 1], &[0xff, 0x80, 0x7c, 1]), [1, 2]);
    assert_eq!(found(DType::U8, &[0x7d], &[0xff]), [0]);
    assert_eq!(found(DType::U16, &[1, 2], &[1, 2, 3, 4, 5]), [1, 2]);
    assert_eq!(found(DType::U16, &[1, 2], &[]), [0]);
}

#[test]
fn random_results_stay_informative() {
    for &dtype in DType::ALL {
        for &op in dtype.ops() {
            assert_ne!(random(dtype, op, 1, 0, 16), random(dtype, op, 0, 1, 16));
            for ranks in [2, 128] {
                let inputs: Vec<_> = (0..ranks).map(|rank| random(dtype, op, 1, rank, 200)).collect();
                let result = reduce_all(dtype, op, &inputs);
                let values = || result.chunks(dtype.size()).map(|element| decode(dtype, element));
                let telling = values().filter(|value| value.is_normal()).count();
                let distinct = values().map(f64::to_bits).collect::<HashSet<_>>().len();
                // The least of 128 bytes, and their wrapped mean, cannot be varied.
                let is_cramped = ranks == 128 && matches!(dtype, DType::I8 | DType::U8);
                assert!(
                    if dtype == DType::Bool {
                        distinct == 2
                    } else {
                        is_cramped || telling > 150 && distinct > 5
                    },
                    "{op} of {ranks} {dtype}: {telling}, {distinct}"
                );
            }
        }
    }
}

#[test]
fn random_sums_show_their_order() {
    // Sums of e4m3 are exact in `f32`, so they have no order to show.
    for dtype in FLOATS.into_iter().filter(|&dtype| dtype != DType::F8E4M3) {
        let mut inputs: Vec<_> = (0..4).map(|rank| random(dtype, Op::Sum, 1, rank, 1000)).collect();
        let in_order = reduce_all(dtype, Op::Sum, &inputs);
        inputs.swap(1, 2);
        assert!(differences(dtype, &reduce_all(dtype, Op::Sum, &inputs), &in_order).count() > 5, "{dtype}");
    }
}

#[test]
fn awkward_data_has_the_special_values() {
    for dtype in FLOATS {
        let data = awkward(dtype, 1, 0, 2000);
        let least_subnormal = decode(dtype, &1u64.to_le_bytes());
        for special in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, -0.0, least_subnormal] {
            let special = decode(dtype, &encode(dtype, special));
            assert!(
                data.chunks(dtype.size()).any(|element| same(decode(dtype, element), special)),
                "{dtype}"
            );
        }
    }
}
