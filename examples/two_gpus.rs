//! One thread sums two ranks' buffers, on GPUs 0 and 1, or on GPU 0 twice.

use cudarc::driver::CudaContext;
use tutti::{Communicator, Group, Op};

const LEN: usize = 1 << 20;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let devices = [0, tutti::gpus()?.len().min(2) - 1];
    let comms = Communicator::on_devices(&devices)?;

    let mut ranks = Vec::new();
    for (device, value) in devices.into_iter().zip([1.0_f32, 2.0]) {
        let stream = CudaContext::new(device)?.new_stream()?;
        let (send, receive) = (stream.clone_htod(&vec![value; LEN])?, stream.alloc_zeros::<f32>(LEN)?);
        ranks.push((stream, send, receive));
    }

    let mut group = Group::new();
    for (comm, (stream, send, receive)) in comms.iter().zip(&mut ranks) {
        group.on(comm, stream).all_reduce(send, receive, Op::Sum)?;
    }
    group.launch()?;

    for (comm, (stream, _, receive)) in comms.iter().zip(&ranks) {
        comm.synchronize()?;
        assert!(stream.clone_dtoh(receive)?.iter().all(|sum| *sum == 3.0));
        println!("rank {} on GPU {} holds {LEN} times 3.0", comm.rank(), devices[comm.rank()]);
    }
    Ok(())
}
