//! Rank 2 passes one element too few, and every rank hears of it.

use tutti::Op;

fn main() -> tutti::Result<()> {
    let outcomes = tutti::spawn(3, |comm| {
        let mut data = vec![0f32; if comm.rank() == 2 { 7 } else { 8 }];
        Ok(comm.all_reduce_in_place(&mut data, Op::Sum))
    })?;
    if let Err(error) = &outcomes[0] {
        println!("{error}");
    }
    Ok(())
}
