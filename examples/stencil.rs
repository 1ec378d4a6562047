//! Heat diffusion on a ring, with every step and its halo exchange inside one kernel:
//!
//! ```sh
//! cargo build --release --bins --example stencil
//! scripts/with-mps target/release/tutti run -n 2 -- target/release/examples/stencil
//! ```
//!
//! MPS is needed only where PEs share a GPU. The result is compared, bit for bit, with a serial run.

use cudarc::driver::{CudaContext, DevicePtrMut};
use tutti::raw::{KernelLaunch, load_kernel};
use tutti::{Communicator, GpuSymmetric, Heap, Memory};

const CELLS: usize = 4096;
const STEPS: u32 = 200;

const KERNEL: &str = r#"
#include "tutti.cuh"
using namespace tutti;

// `rows` has two rows of `cells` and a halo at each end, which steps use in turn. `come` counts the halos from each side.
extern "C" __global__ void diffuse(const Team world, float* rows, u64* come, u64 cells, u32 steps) {
  const Heap& heap = world.heap;
  int left = (heap.pe() + heap.pes() - 1) % heap.pes(), right = (heap.pe() + 1) % heap.pes();
  for (u32 step = 0; step < steps; ++step) {
    float *now = rows + step % 2 * (cells + 2), *next = rows + (step + 1) % 2 * (cells + 2);
    // A neighbour that has sent its last halo has finished reading this row's old one.
    heap.put_signal<Block>(now + cells + 1, now + 1, 1, come + 1, Atomic::Add, 1, left);
    heap.put_signal<Block>(now, now + cells, 1, come, Atomic::Add, 1, right);
    bool has_come = threadIdx.x >= 2 || heap.wait_until(come + threadIdx.x, Compare::Greater, step);
    if (!Block::all(has_come)) return;
    for (u64 at = 1 + threadIdx.x; at <= cells; at += blockDim.x) next[at] = (now[at - 1] + now[at + 1] + now[at]) / 3;
  }
}
"#;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let comm = Communicator::from_env()?;
    let device = comm.rank() % tutti::gpus()?.len();
    comm.attach(device)?;
    let (heap, stream) = (Heap::new(&comm, Memory::Gpu)?, CudaContext::new(device)?.new_stream()?);
    let function = load_kernel(device, KERNEL, "diffuse")?;

    let mut ring: Vec<f32> = (0..CELLS * heap.pes()).map(|cell| (cell * cell % 1009) as f32).collect();
    let own = heap.pe() * CELLS..(heap.pe() + 1) * CELLS;
    let mut rows = GpuSymmetric::<f32>::in_heap(&heap, &stream, 2 * (CELLS + 2))?;
    let mut come = GpuSymmetric::<u64>::in_heap(&heap, &stream, 2)?;
    stream.memcpy_htod(&ring[own.clone()], &mut rows.view_mut().slice_mut(1..=CELLS))?;
    {
        let (world, mut rows, mut come) = (heap.world().handle()?, rows.view_mut(), come.view_mut());
        let (rows, come) = (rows.device_ptr_mut(&stream), come.device_ptr_mut(&stream));
        let arguments = [
            &world as *const _ as _,
            &rows.0 as *const _ as _,
            &come.0 as *const _ as _,
            &CELLS as *const _ as _,
            &STEPS as *const _ as _,
        ];
        let launch = KernelLaunch::new(function, [1; 3], [256, 1, 1], arguments.as_ptr());
        // SAFETY: these are the kernel's arguments, and the stream is waited for before the heap is dropped.
        unsafe { heap.launch(&launch, stream.cu_stream().cast()) }?;
    }
    let result = stream.clone_dtoh(&rows.view().slice(1..=CELLS))?;
    stream.synchronize()?;
    comm.check()?;

    for _ in 0..STEPS {
        let at = |cell: usize| ring[cell % ring.len()];
        ring =
            (0..ring.len()).map(|cell| (at(cell + ring.len() - 1) + at(cell + 1) + at(cell)) / 3.0).collect();
    }
    assert!(result == ring[own], "PE {} differs from the serial run", heap.pe());
    println!("PE {}: {STEPS} steps match the serial run", heap.pe());
    Ok(comm.barrier()?)
}
