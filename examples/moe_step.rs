//! The dispatch and the combine of a mixture-of-experts layer, with a process for each rank:
//!
//! ```sh
//! cargo build --release --bins --example moe_step
//! target/release/tutti run -n 4 -- target/release/examples/moe_step
//! ```
//!
//! One graph serves every routing, since the counts stay on the GPU. The experts change nothing: a model would run its grouped
//! matrix products on `rows`, between the two calls.

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use tutti::half::bf16;
use tutti::{Communicator, DType, Memory};
use tutti_serving::{Experts, ExpertsConfig};

const WIDTH: usize = 7168;
const EXPERTS: usize = 240;
const TOP_K: usize = 8;
const TOKENS: usize = 16;

/// A rank's choices. In step 1 rank 0 has none, and in step 2 all choose the first expert.
fn choices(step: usize, rank: usize) -> Vec<i32> {
    let choose = |at: usize| match (step, rank) {
        (1, 0) => -1,
        (2, _) => 0,
        _ => ((37 * (at / TOP_K) + 11 * rank + 29 * (at % TOP_K) + step) % EXPERTS) as i32,
    };
    (0..TOKENS * TOP_K).map(choose).collect()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let comm = Communicator::from_env()?;
    let (rank, device) = (comm.rank(), comm.rank() % tutti::gpus()?.len());
    comm.attach(device)?;
    let experts =
        Experts::new(&comm, &ExpertsConfig::new(EXPERTS, TOP_K, WIDTH, DType::BF16, TOKENS), Memory::Gpu)?;
    let context = CudaContext::new(device)?;
    // SAFETY: one stream uses all buffers. cudarc's events cannot be captured.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream()?;

    let on_host =
        Vec::from_iter((0..TOKENS * WIDTH).map(|at| bf16::from_f32(((100 * rank + 3 * at) as f32).sin())));
    let (tokens, weights) = (stream.clone_htod(&on_host)?, stream.clone_htod(&[0.125; TOKENS * TOP_K])?);
    let mut ids = stream.alloc_zeros::<i32>(TOKENS * TOP_K)?;
    let mut rows = stream.alloc_zeros::<bf16>(experts.max_rows() * WIDTH)?;
    let mut routing = experts.routing(|len| stream.alloc_zeros::<i32>(len))?;
    let mut output = stream.alloc_zeros::<bf16>(TOKENS * WIDTH)?;

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    // SAFETY: the buffers outlive the graph, and only its stream uses them.
    unsafe {
        experts.on(&comm, &stream).capturable().dispatch(&tokens, &ids, &mut rows, &mut routing)?;
        experts.on(&comm, &stream).capturable().weights(&weights).combine(
            &rows,
            &routing,
            &ids,
            &mut output,
        )?;
    }
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags)?.ok_or("nothing was captured")?;

    for step in 0..3 {
        stream.memcpy_htod(&choices(step, rank), &mut ids)?;
        graph.launch()?;
        stream.synchronize()?;
        comm.check()?;

        let all = Vec::from_iter((0..comm.size()).flat_map(|peer| choices(step, peer)));
        let own = (rank * experts.local_experts()..).take(experts.local_experts());
        let counts =
            Vec::from_iter(own.map(|expert| all.iter().filter(|id| **id == expert as i32).count() as i32));
        assert_eq!(stream.clone_dtoh(&routing.counts)?, counts);
        // Eight eighths of a token are that token.
        let expected = if (step, rank) == (1, 0) { &vec![bf16::ZERO; TOKENS * WIDTH] } else { &on_host };
        assert!(stream.clone_dtoh(&output)? == *expected);
        println!(
            "rank {rank}: step {step} is right, with {} rows for its experts",
            counts.iter().sum::<i32>()
        );
    }
    Ok(())
}
