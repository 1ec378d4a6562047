//! The dispatch and the combine of a mixture-of-experts layer, with a process for each rank:
//!
//! ```sh
//! cargo build --release --bins --example moe_step
//! target/release/tutti run -n 4 -- target/release/examples/moe_step
//! ```
//!
//! One graph serves every routing, since the counts stay on the GPU. The host stands in for the model's kernels: it
//! sorts the rows by expert beforehand, and weighs them afterwards. The experts change nothing.

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use half::bf16;
use tutti::Communicator;

const WIDTH: usize = 7168;
const EXPERTS: usize = 256;
const TOP: usize = 8;
const MOST_TOKENS: usize = 32;

/// In step 1 rank 0 has no tokens.
fn tokens(step: usize, rank: usize) -> usize {
    if (step, rank) == (1, 0) { 0 } else { MOST_TOKENS - (rank + step) % 5 }
}

fn row(step: usize, rank: usize, token: usize) -> impl Iterator<Item = bf16> {
    (0..WIDTH).map(move |at| bf16::from_f32(((1000 * step + 100 * rank + token + 3 * at) as f32).sin()))
}

/// A rank's choices, as (expert, token), in the order of the experts. In step 2 all choose the first few.
fn choices(step: usize, rank: usize) -> Vec<(usize, usize)> {
    let expert = |token: usize, choice: usize| {
        if step == 2 { choice % 2 } else { (37 * token + 11 * rank + 29 * choice + step) % EXPERTS }
    };
    let mut all: Vec<_> =
        (0..tokens(step, rank) * TOP).map(|at| (expert(at / TOP, at % TOP), at / TOP)).collect();
    all.sort_unstable();
    all
}

/// Adds up each token's weighted rows, which come in the order of the choices.
fn combine(choices: &[(usize, usize)], rows: impl Iterator<Item = bf16>) -> Vec<f32> {
    let mut sums = vec![0.0; MOST_TOKENS * WIDTH];
    for (at, value) in rows.take(choices.len() * WIDTH).enumerate() {
        let (expert, token) = choices[at / WIDTH];
        sums[token * WIDTH + at % WIDTH] += value.to_f32() / (1 + expert) as f32;
    }
    sums
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let comm = Communicator::from_env()?;
    let (rank, ranks, device) = (comm.rank(), comm.size(), comm.rank() % tutti::gpus()?.len());
    comm.attach(device)?;
    let context = CudaContext::new(device)?;
    // SAFETY: one stream uses all buffers. cudarc's events cannot be captured.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream()?;

    let own_room = MOST_TOKENS * TOP * WIDTH;
    let (mut sorted, mut returned) =
        (stream.alloc_zeros::<bf16>(own_room)?, stream.alloc_zeros::<bf16>(own_room)?);
    let mut at_experts = stream.alloc_zeros::<bf16>(ranks * own_room)?;
    let (mut sent, mut received, mut sent_back) =
        (stream.alloc_zeros::<u64>(ranks)?, stream.alloc_zeros(ranks)?, stream.alloc_zeros(ranks)?);

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    // SAFETY: the buffers outlive the graph, and only its stream uses them.
    unsafe {
        comm.on(&stream).capturable().all_to_all_counted(
            &sorted,
            &sent,
            &mut at_experts,
            &mut received,
            WIDTH,
        )?;
        comm.on(&stream).capturable().all_to_all_counted(
            &at_experts,
            &received,
            &mut returned,
            &mut sent_back,
            WIDTH,
        )?;
    }
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags)?.ok_or("nothing was captured")?;

    let home = |expert: usize| expert * ranks / EXPERTS;
    for step in 0..3 {
        let own = choices(step, rank);
        let rows: Vec<_> = own.iter().flat_map(|&(_, token)| row(step, rank, token)).collect();
        let counts: Vec<_> = (0..ranks)
            .map(|to| own.iter().filter(|(expert, _)| home(*expert) == to).count() as u64)
            .collect();
        stream.memcpy_htod(&rows, &mut sorted)?;
        stream.memcpy_htod(&counts, &mut sent)?;
        graph.launch()?;
        stream.synchronize()?;
        comm.check()?;

        // The serial reference: what this rank's experts must get, and its tokens' sums with no exchange at all.
        let from = |peer| {
            let ours = choices(step, peer).into_iter().filter(|(expert, _)| home(*expert) == rank);
            ours.flat_map(move |(_, token)| row(step, peer, token))
        };
        let arrived = stream.clone_dtoh(&received)?.iter().sum::<u64>() as usize;
        assert!(
            stream.clone_dtoh(&at_experts)?.into_iter().take(arrived * WIDTH).eq((0..ranks).flat_map(from))
        );
        assert!(combine(&own, stream.clone_dtoh(&returned)?.into_iter()) == combine(&own, rows.into_iter()));
        assert_eq!(stream.clone_dtoh(&sent_back)?, counts);
        println!(
            "rank {rank}: step {step}, with {arrived} rows for its experts, matches the serial reference"
        );
    }
    Ok(())
}
