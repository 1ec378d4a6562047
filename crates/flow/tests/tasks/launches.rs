//! Kernels with real grids, and hierarchies of threads.

use tutti::half::bf16;
use tutti_flow::{Context, Kernel, Launch, Op, Place, Result, Value};

#[derive(Clone, Copy)]
#[repr(C)]
struct Line {
    slope: u32,
    offset: u32,
}

// SAFETY: it has no padding, and any bytes are one.
unsafe impl tutti::Element for Line {}

pub(crate) fn a_kernel_takes_a_grid_shared_memory_and_structs(_: Place) -> Result<()> {
    const SOURCE: &str = r#"struct Line { unsigned slope, offset; };
    extern "C" __global__ void mirror(View<unsigned> cells, Line line, unsigned short half) {
      extern __shared__ unsigned room[];
      unsigned* far = room + 15000;
      far[threadIdx.y] = line.slope * threadIdx.y + line.offset + half;
      __syncthreads();
      cells(blockIdx.z, blockIdx.y, threadIdx.y) = far[2 - threadIdx.y] + 1000 * blockIdx.z + 100 * blockIdx.y;
    }"#;
    let (kernel, mut cells) = (Kernel::load(0, SOURCE, "mirror")?, [0u32; 12]);
    Context::run(|flow| {
        let launch = Launch::grid([1, 2, 2], [1, 3, 1]).shared(64 << 10);
        let task = flow.task("mirror", flow.data("cells", &mut cells).reshaped([2, 2, 3])?.write());
        // SAFETY: these are the kernel's arguments.
        task.on_gpu(0, move |stream, cells| unsafe {
            stream.launch_with(
                kernel,
                launch,
                (&cells, Value(Line { slope: 10, offset: 1 }), bf16::from_bits(4)),
            )
        })
    })?;
    assert_eq!(cells, [25, 15, 5, 125, 115, 105, 1025, 1015, 1005, 1125, 1115, 1105]);
    Ok(())
}

/// Runs a launch on some numbers, and returns its output, which starts as zeros.
fn launched(launch: Launch, source: &str, numbers: &[u32], outputs: usize) -> Result<Vec<u32>> {
    Context::run(|flow| {
        let output = flow.empty::<u32>("output", outputs);
        // SAFETY: each source keeps to its views.
        unsafe {
            flow.task("launch", (flow.constant("numbers", numbers).read(), output.reduce(Op::Sum)))
                .launch_cuda(0, launch, source, ())
        }?;
        flow.fetch(&output)
    })
}

fn numbers() -> Vec<u32> {
    (0..1000).map(|at| at * at % 251).collect()
}

pub(crate) fn a_sum_by_levels(_: Place) -> Result<()> {
    const SOURCE: &str =
        "__device__ void body(threads::Grid all, View<const unsigned> x, View<unsigned> sum) {
      __shared__ unsigned of_thread[72];
      auto block = all.inner();
      auto warp = block.inner();
      unsigned& own = of_thread[block.rank()] = 0;
      for (size_t at = all.rank(); at < x.size(); at += all.size()) own += x[at];
      warp.sync();
      for (unsigned lane = 1; warp.rank() == 0 && lane < warp.size(); ++lane) own += (&own)[lane];
      block.sync();
      if (block.rank() == 0) atomicAdd(&sum[0], own + of_thread[32] + of_thread[64]);
    }";
    assert_eq!(
        launched(Launch::grid([2, 1, 3], [4, 9, 2]), SOURCE, &numbers(), 1)?,
        [numbers().iter().sum::<u32>()]
    );
    Ok(())
}

pub(crate) fn a_histogram_in_shared_memory(_: Place) -> Result<()> {
    const SOURCE: &str =
        "__device__ void body(threads::Grid all, View<const unsigned> x, View<unsigned> bins) {
      extern __shared__ unsigned counts[];
      const unsigned own = all.inner().rank();
      counts[own] = 0;
      all.inner().sync();
      for (size_t at = all.rank(); at < x.size(); at += all.size()) atomicAdd(&counts[x[at] % 16], 1u);
      all.inner().sync();
      atomicAdd(&bins[own], counts[own]);
    }";
    let expected = (0..16).map(|bin| numbers().iter().filter(|number| *number % 16 == bin).count() as u32);
    assert!(launched(Launch::new(5, 16).shared(64), SOURCE, &numbers(), 16)?.into_iter().eq(expected));
    Ok(())
}

pub(crate) fn a_scan_with_barriers_for_all(_: Place) -> Result<()> {
    const SOURCE: &str =
        "__device__ void body(threads::CooperativeGrid all, View<const unsigned> x, View<unsigned> sums) {
      const size_t at = all.rank();
      sums[at] = x[at];
      for (size_t gap = 1; gap < all.size(); gap *= 2) {
        all.sync();
        const unsigned earlier = at >= gap ? sums[at - gap] : 0;
        all.sync();
        sums[at] += earlier;
      }
    }";
    for _ in 0..2 {
        let sums = launched(Launch::new(3, 40).cooperative(), SOURCE, &numbers(), 120)?;
        assert!(sums.into_iter().eq((1..=120).map(|count| numbers()[..count].iter().sum::<u32>())));
    }
    Ok(())
}

pub(crate) fn a_task_calls_its_team(_: Place) -> Result<()> {
    const SOURCE: &str = "__device__ void body(threads::Grid, View<float> cells, const TeamHandle& team) {
      team.all_reduce<tutti::Op::Sum, tutti::Block>(&cells[2], &cells[0], 2);
    }";
    let results = tutti::try_spawn(2, |comm| -> Result<_> {
        comm.attach(0)?;
        let stream = cudarc::driver::CudaContext::new(0).and_then(|context| context.new_stream()).unwrap();
        let heap = tutti::Heap::new(comm, tutti::Memory::Gpu)?;
        let mut cells = tutti::GpuSymmetric::<f32>::in_heap(&heap, &stream, 4)?;
        let (mut cells, team) = (cells.view_mut(), heap.world().handle()?);
        Context::run(|flow| {
            let data = flow.gpu_data("cells", &stream, &mut cells)?;
            flow.task("fill", data.write())
                .parallel_for(4, |at, cell| *cell = (at + 10 * comm.rank()) as f32)?;
            // SAFETY: the source keeps to its view, which lies in the heap.
            let sum = flow.record(|| unsafe {
                flow.task("sum", data.read_write()).launch_cuda(0, Launch::new(1, 32), SOURCE, team)
            })?;
            // Loading a kernel waits for those that run.
            comm.barrier()?;
            sum.replay().and_then(|()| flow.fetch(&data.tile(2..4)?))
        })
    })?;
    assert_eq!(results, [[10.0, 12.0]; 2]);
    Ok(())
}
