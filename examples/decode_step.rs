//! The communication of tensor-parallel decoding, with a process for each rank:
//!
//! ```sh
//! cargo build --release --bins --example decode_step
//! target/release/tutti run -n 2 -- target/release/examples/decode_step
//! ```
//!
//! Each step broadcasts its tokens on the host, and replays a graph with an all-reduce for each half-layer and an
//! all-gather of the logits. Made-up shards stand in for the model's kernels.

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use half::bf16;
use tutti::{Communicator, Op};

const BATCH: usize = 4;
const WIDTH: usize = 4096;
const HALF_LAYERS: usize = 64;
const VOCABULARY: usize = 128_256;

/// What one rank computes for these tokens: `width` values for each.
fn shard(tokens: &[u32], rank: usize, width: usize) -> Vec<bf16> {
    let value = |token: u32, at: usize| bf16::from_f32(((token as usize + 31 * rank + 7 * at) as f32).sin());
    tokens.iter().flat_map(|&token| (0..width).map(move |at| value(token, at))).collect()
}

/// The serial reference: neighbours are added level by level, in f32.
fn tree_sum(mut terms: Vec<f32>) -> bf16 {
    while terms.len() > 1 {
        terms = terms.chunks(2).map(|pair| pair.iter().sum()).collect();
    }
    bf16::from_f32(terms[0])
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let comm = Communicator::from_env()?;
    let (rank, ranks, device) = (comm.rank(), comm.size(), comm.rank() % tutti::gpus()?.len());
    comm.attach(device)?;
    let context = CudaContext::new(device)?;
    // SAFETY: one stream uses all buffers. cudarc's events cannot be captured.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream()?;

    let (hidden_len, own_words) = (HALF_LAYERS * WIDTH, VOCABULARY / ranks);
    let mut hidden = stream.alloc_zeros::<bf16>(BATCH * hidden_len)?;
    let mut own_logits = stream.alloc_zeros::<bf16>(BATCH * own_words)?;
    let mut logits = stream.alloc_zeros::<bf16>(BATCH * own_words * ranks)?;

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    for start in (0..hidden.len()).step_by(BATCH * WIDTH) {
        // SAFETY: the buffers outlive the graph, and only its stream uses them.
        let call = unsafe { comm.on(&stream).capturable() };
        call.all_reduce_in_place(&mut hidden.slice_mut(start..start + BATCH * WIDTH), Op::Sum)?;
    }
    // SAFETY: as above.
    unsafe { comm.on(&stream).capturable() }.all_gather(&own_logits, &mut logits)?;
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags)?.ok_or("nothing was captured")?;

    for step in 0..3 {
        let mut tokens = if rank == 0 { [11, 22, 33, 44].map(|token| token + step) } else { [0; BATCH] };
        comm.broadcast_in_place(&mut tokens, 0)?;
        stream.memcpy_htod(&shard(&tokens, rank, hidden_len), &mut hidden)?;
        stream.memcpy_htod(&shard(&tokens, rank, own_words), &mut own_logits)?;
        graph.launch()?;
        stream.synchronize()?;
        comm.check()?;

        let shards: Vec<_> = (0..ranks).map(|rank| shard(&tokens, rank, hidden_len)).collect();
        let sums =
            (0..hidden.len()).map(|at| tree_sum(shards.iter().map(|shard| shard[at].to_f32()).collect()));
        assert!(stream.clone_dtoh(&hidden)?.into_iter().eq(sums));
        assert!(
            stream
                .clone_dtoh(&logits)?
                .into_iter()
                .eq((0..ranks).flat_map(|rank| shard(&tokens, rank, own_words)))
        );
        println!("rank {rank}: step {step} for tokens {tokens:?} matches the serial reference");
    }
    Ok(())
}
