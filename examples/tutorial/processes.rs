//! The processes of a launcher share out the sum of the numbers from 1 to 1,000.

use tutti::{Communicator, Op};

fn main() -> tutti::Result<()> {
    let comm = Communicator::from_env()?;
    let mut sum: u64 = (1..=1000).skip(comm.rank()).step_by(comm.size()).sum();
    comm.all_reduce_in_place(&mut sum, Op::Sum)?;
    if comm.rank() == 0 {
        println!("{} ranks found the sum {sum}", comm.size());
    }
    Ok(())
}
