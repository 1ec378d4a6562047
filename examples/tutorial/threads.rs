//! Four threads add up their numbers.

use tutti::Op;

fn main() -> tutti::Result<()> {
    let sums = tutti::spawn(4, |comm| {
        let mut data = [comm.rank() as f32, 1.0];
        comm.all_reduce_in_place(&mut data, Op::Sum)?;
        Ok(data)
    })?;
    println!("{sums:?}");
    Ok(())
}
