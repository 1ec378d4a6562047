//! Filling a rank's buffers before calls, and counting what is wrong in them afterwards.

use anyhow::Result;
use tutti::DType;
use tutti_check::memory::{Buffers, Place, Span};
use tutti_check::tile::{GUARD, count_different, poison, repeat};

use super::collective::Case;
use super::data::Tiles;

/// Writes the rank's input, poisons its output and sets the guard. A GPU may finish this later.
pub(super) fn load(place: &Place, buffers: Buffers, case: &Case, tiles: &Tiles, rank: usize) -> Result<()> {
    place.write(&GUARD, buffers.output.part(case.bytes(), GUARD.len()))?;
    if !buffers.in_place() {
        repeat(place, &poison(&tiles.expected), buffers.output.part(0, case.bytes()))?;
    }
    repeat(place, &tiles.inputs[rank], buffers.input.part(0, case.bytes()))
}

/// How many of the output's elements, and of the guard's bytes, are not what they should be.
pub(super) fn count_wrong(place: &mut Place, output: Span, case: &Case, tiles: &Tiles) -> Result<u64> {
    let damaged = count_different(place, output.part(case.bytes(), GUARD.len()), DType::U8, &GUARD)?;
    Ok(damaged + count_different(place, output.part(0, case.bytes()), case.dtype, &tiles.expected)?)
}

#[cfg(test)]
mod tests {
    use tutti::Op;
    use tutti_check::memory::READ_LIMIT;

    use super::*;
    use crate::bench::collective::Collective;

    /// More than one read's worth, and not a whole number of tiles.
    const CASE: Case = Case {
        collective: Collective::AllReduce,
        dtype: DType::F32,
        op: Op::Sum,
        count: READ_LIMIT / 4 + 5000,
    };

    fn loaded(tiles: &Tiles) -> Span {
        let [input, output] = [(); 2].map(|()| Place::Host.allocate(CASE.bytes() + GUARD.len()).unwrap());
        load(&Place::Host, Buffers { input, output }, &CASE, tiles, 0).unwrap();
        output
    }

    /// An output as a correct call leaves it.
    fn finished(tiles: &Tiles) -> Span {
        let output = loaded(tiles);
        let result: Vec<u8> = tiles.expected.iter().copied().cycle().take(CASE.bytes()).collect();
        Place::Host.write(&result, output).unwrap();
        output
    }

    fn wrong(output: Span, tiles: &Tiles) -> u64 {
        count_wrong(&mut Place::Host, output, &CASE, tiles).unwrap()
    }

    fn flip_bit(output: Span, offset: usize) {
        let byte = output.part(offset, 1);
        let flipped = Place::Host.read(byte).unwrap()[0] ^ 1;
        Place::Host.write(&[flipped], byte).unwrap();
    }

    #[test]
    fn one_flipped_bit_is_caught_anywhere_in_the_output_or_its_guard() {
        let tiles = Tiles::exact(&CASE, 3, 1);
        let (output, end) = (finished(&tiles), CASE.bytes());
        for offset in [0, 12_345, READ_LIMIT - 1, READ_LIMIT, end - 1, end, end + GUARD.len() - 1] {
            assert_eq!(wrong(output, &tiles), 0);
            flip_bit(output, offset);
            assert_eq!(wrong(output, &tiles), 1, "at byte {offset}");
            flip_bit(output, offset);
        }
    }

    #[test]
    fn an_untouched_output_is_wrong_in_every_element() {
        let tiles = Tiles::random(&CASE, 3, 1);
        assert_eq!(wrong(loaded(&tiles), &tiles), CASE.count as u64);
    }

    #[test]
    fn the_previous_rounds_result_is_wrong() {
        let stale = finished(&Tiles::random(&CASE, 3, 1));
        assert!(wrong(stale, &Tiles::random(&CASE, 3, 2)) > CASE.count as u64 / 2);
    }

    #[test]
    fn a_nan_may_have_any_payload() {
        let mut tiles = Tiles::exact(&CASE, 3, 1);
        tiles.expected[..4].copy_from_slice(&f32::NAN.to_le_bytes());
        let output = finished(&tiles);
        flip_bit(output, 0);
        assert_eq!(wrong(output, &tiles), 0);
    }
}
