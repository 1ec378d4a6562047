//! Jacobi's method for Laplace's equation, over all GPUs, or on the host if there is none:
//!
//! ```sh
//! cargo run --release --example jacobi -- 256        # the cells on each side
//! ```
//!
//! Each GPU has a band of the rows, and only the rows at the borders move. A task tests for convergence. With one GPU, the whole loop is one
//! CUDA graph.

use tutti_flow::{Context, Data, Grid, Op, Result};

const TOLERANCE: f64 = 1e-4;

const SWEEP: &str = "__device__ void body(size_t i, size_t j, View<const double> old, View<double> next, View<double> change) {
  next(i, j) = (old(i - 1, j) + old(i + 1, j) + old(i, j - 1) + old(i, j + 1)) / 4;
  change[0] = fmax(change[0], fabs(next(i, j) - old(i, j)));
}";

const TEST: &str = "__device__ void body(size_t, View<const double> change, View<unsigned> goes_on, View<unsigned> sweeps, double tolerance) {
  goes_on[0] = change[0] > tolerance;
  sweeps[0] += 2;
}";

fn mean_around(cell: impl Fn(usize, usize) -> f64, [i, j]: [usize; 2]) -> f64 {
    (cell(i - 1, j) + cell(i + 1, j) + cell(i, j - 1) + cell(i, j + 1)) / 4.0
}

fn sweep(flow: &Context<'_>, grid: &Grid, [old, next]: [&Data<f64>; 2], change: &Data<f64>) -> Result<()> {
    let task = flow.task("sweep", (old.read().halo(1), next.write(), change.reduce(Op::Max)));
    let inside = 1..old.shape()[0] - 1;
    // SAFETY: the source reads within its halo, and writes its own cell.
    unsafe {
        task.parallel_for_on(
            grid,
            [inside.clone(), inside],
            |index, (old, next, mut change)| {
                *next = mean_around(|i, j| *old.at([i, j]), index);
                change[0] = change[0].max((*next - old.at(index)).abs());
            },
            SWEEP,
            (),
        )
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let side: usize = std::env::args().nth(1).map_or(Ok(256), |side| side.parse())?;
    if !(3..=1 << 15).contains(&side) {
        return Err("the side must be from 3 to 32768".into());
    }
    // The top edge is hot, and the others are cold.
    let mut cells = Vec::from_iter((0..side * side).map(|at| f64::from(at < side)));
    let (mut spare, mut goes_on, mut sweeps) = (cells.clone(), [1], [0u32]);
    let (grid, start) = (Grid::all_gpus(), std::time::Instant::now());
    Context::run(|flow| {
        let (cells, spare) = (
            flow.data("cells", &mut cells).reshaped([side, side])?,
            flow.data("spare", &mut spare).reshaped([side, side])?,
        );
        let (goes_on, sweeps) = (flow.data("goes on", &mut goes_on), flow.data("sweeps", &mut sweeps));
        flow.while_nonzero(&goes_on, || {
            let change = flow.empty("change", 1);
            sweep(flow, &grid, [&cells, &spare], &change)?;
            sweep(flow, &grid, [&spare, &cells], &change)?;
            let task = flow.task("test", (change.read(), goes_on.write(), sweeps.read_write()));
            // SAFETY: the source uses one element of each view.
            unsafe {
                task.parallel_for_on(
                    &Grid::new([grid.places()[0]]),
                    1,
                    |_, (change, goes_on, sweeps)| {
                        (*goes_on, *sweeps) = ((change[0] > TOLERANCE).into(), *sweeps + 2);
                    },
                    TEST,
                    TOLERANCE,
                )
            }
        })
    })?;
    let seconds = start.elapsed().as_secs_f64();

    let inside = (1..side - 1).flat_map(|i| (1..side - 1).map(move |j| [i, j]));
    let error =
        |[i, j]: [usize; 2]| (mean_around(|i, j| cells[i * side + j], [i, j]) - cells[i * side + j]).abs();
    assert!(
        inside.map(error).all(|error| error <= TOLERANCE) && cells[..side].iter().all(|cell| *cell == 1.0)
    );
    println!("{} sweeps on {:?} took {seconds:.3} s, and the result is right", sweeps[0], grid.places());
    Ok(())
}
