//! The processes of a launcher average their gradients, each on a GPU.

use tutti::cudarc::driver::CudaContext;
use tutti::{Communicator, Op};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let comm = Communicator::from_env()?;
    let local_rank = tutti::launched()?.map_or(0, |place| place.local_rank);
    let device = local_rank % tutti::gpus()?.len();
    comm.attach(device)?;

    let stream = CudaContext::new(device)?.new_stream()?;
    let mut gradients = stream.clone_htod(&vec![comm.rank() as f32; 4096])?;
    comm.on(&stream).all_reduce_in_place(&mut gradients, Op::Average)?;
    comm.synchronize()?;

    let average = stream.clone_dtoh(&gradients)?[0];
    println!("rank {} on GPU {device} has the average {average}", comm.rank());
    Ok(())
}
