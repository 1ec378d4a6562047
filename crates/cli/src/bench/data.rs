//! The ranks' inputs and their expected result, as short tiles that the buffers repeat.

use tutti::{DType, Op};
use tutti_check::tile::PERIOD;

use super::collective::Case;

pub(super) struct Tiles {
    /// One for each rank.
    pub(super) inputs: Vec<Vec<u8>>,
    pub(super) expected: Vec<u8>,
}

impl Tiles {
    /// Data whose result depends on the order of reduction.
    pub(super) fn random(case: &Case, ranks: usize, round: u64) -> Self {
        let count = case.count.min(PERIOD);
        Self::new(
            case,
            (0..ranks).map(|rank| tutti_reference::random(case.dtype, case.op, round, rank, count)),
        )
    }

    /// Data whose result is exact in any order, even if every step rounds to the element type.
    ///
    /// Four ranks hold 1 or 2 at each index, and the rest a value that changes nothing. Every partial sum is
    /// then a whole number up to 8, which even `f8e5m2` holds.
    pub(super) fn exact(case: &Case, ranks: usize, round: u64) -> Self {
        let elements = [0.0, 1.0, 2.0].map(|value| tutti_reference::encode(case.dtype, value));
        let neutral = match case.op {
            Op::Product => 1,
            Op::Min => 2,
            _ => 0,
        };
        let tile = |rank: usize| {
            let coins = tutti_reference::random(DType::U8, Op::Sum, round, rank, case.count.min(PERIOD));
            let value = |(index, coin): (usize, u8)| match (rank + index) % ranks {
                0..4 => &elements[1 + usize::from(coin % 2)],
                _ => &elements[neutral],
            };
            coins.into_iter().enumerate().flat_map(value).copied().collect()
        };
        Self::new(case, (0..ranks).map(tile))
    }

    fn new(case: &Case, inputs: impl Iterator<Item = Vec<u8>>) -> Self {
        let inputs: Vec<_> = inputs.collect();
        let expected = case.expected(&inputs.iter().map(Vec::as_slice).collect::<Vec<_>>());
        Self { inputs, expected }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::collective::Collective;

    fn case(dtype: DType, op: Op) -> Case {
        Case { collective: Collective::AllReduce, dtype, op, count: 100 }
    }

    #[test]
    fn exact_data_gives_the_same_result_around_a_ring() {
        for &dtype in DType::ALL {
            for op in [Op::Sum, Op::Product, Op::Min, Op::Max] {
                for ranks in [2, 3, 8, 37] {
                    let Tiles { inputs, expected } = Tiles::exact(&case(dtype, op), ranks, 1);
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
        for make in [Tiles::random, Tiles::exact] {
            let [first, second] = [1, 2].map(|round| make(&case(DType::F32, Op::Sum), 2, round));
            assert_ne!(first.inputs[0], first.inputs[1]);
            assert_ne!(first.expected, second.expected);
        }
    }
}
