//! The tiles that the ranks' inputs repeat.

use tutti::{DType, Op};
use tutti_check::Case;
use tutti_check::tile::PERIOD;

/// Data whose result depends on the order of reduction.
pub(super) fn random(case: &Case, _ranks: usize, seed: u64, rank: usize) -> Vec<u8> {
    case.random_tile(seed, rank)
}

/// Data whose result is exact in any order, even if every step rounds to the element type.
///
/// Four ranks hold 1 or 2 at each index, and the rest a value that changes nothing. Every partial sum is then a
/// whole number up to 8, which even `f8e5m2` holds.
pub(super) fn exact(case: &Case, ranks: usize, seed: u64, rank: usize) -> Vec<u8> {
    let elements = [0.0, 1.0, 2.0].map(|value| tutti_reference::encode(case.dtype, value));
    let neutral = match case.op {
        Op::Product => 1,
        Op::Min => 2,
        _ => 0,
    };
    let coins = tutti_reference::random(DType::U8, Op::Sum, seed, rank, case.count.min(PERIOD));
    let value = |(index, coin): (usize, u8)| match (rank + index) % ranks {
        0..4 => &elements[1 + usize::from(coin % 2)],
        _ => &elements[neutral],
    };
    coins.into_iter().enumerate().flat_map(value).copied().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn case(dtype: DType, op: Op) -> Case {
        Case { op, ..Case::sum(dtype, 100) }
    }

    #[test]
    fn exact_data_gives_the_same_result_around_a_ring() {
        for &dtype in DType::ALL.iter().filter(|dtype| **dtype != DType::Bool) {
            for op in [Op::Sum, Op::Product, Op::Min, Op::Max] {
                for ranks in [2, 3, 8, 37] {
                    let case = case(dtype, op);
                    let inputs: Vec<_> = (0..ranks).map(|rank| exact(&case, ranks, 1, rank)).collect();
                    let expected = case.expected(0, ranks, 0, |rank, _| inputs[rank].clone()).unwrap();
                    let step = |a: Vec<u8>, b: Vec<u8>| tutti_reference::reduce(dtype, op, &[&a, &b]);
                    assert_eq!(
                        inputs.into_iter().rev().reduce(step).unwrap(),
                        expected,
                        "{dtype} {op} {ranks}"
                    );
                    assert!(expected.chunks(dtype.size()).any(|element| !expected.starts_with(element)));
                }
            }
        }
    }

    #[test]
    fn data_differs_by_rank_and_round() {
        for make in [random, exact] {
            let tile = |seed, rank| make(&case(DType::F32, Op::Sum), 2, seed, rank);
            assert!(tile(1, 0) != tile(1, 1) && tile(1, 0) != tile(2, 0));
            let result = |seed| case(DType::F32, Op::Sum).expected(0, 2, 0, |rank, _| tile(seed, rank));
            assert_ne!(result(1), result(2));
        }
    }
}
