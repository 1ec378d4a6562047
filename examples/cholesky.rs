//! A Cholesky factorisation in tiles, on GPUs that the context chooses, or on the host if there is none:
//!
//! ```sh
//! cargo run --release --example cholesky -- 1024 128        # the matrix's side, and a tile's
//! cargo run --release --example cholesky -- 1024 128 2      # with at most 2 MiB on each GPU
//! ```
//!
//! The kernels are simple ones. A real program would call cuBLAS and cuSOLVER on `stream.raw()`, with `strides()[0]` as the leading dimension.

use tutti_flow::{Config, Context, Data, Kernel, Result, View, ViewMut};

const KERNELS: &str = r#"
// A thread divides a row by the transpose of a lower triangle. The triangle itself needs each column before the next.
extern "C" __global__ void solve(View<double> a, View<const double> triangle, bool is_triangle) {
  for (size_t j = 0; j < a.shape[1]; ++j) {
    for (size_t i = threadIdx.x; i < a.shape[0]; i += blockDim.x)
      for (size_t k = 0; k < j && (!is_triangle || i >= j); ++k) a(i, j) -= a(i, k) * triangle(j, k);
    __syncthreads();
    const double divisor = is_triangle ? sqrt(a(j, j)) : triangle(j, j);
    __syncthreads();
    for (size_t i = threadIdx.x; i < a.shape[0]; i += blockDim.x)
      if (!is_triangle || i >= j) a(i, j) /= divisor;
    __syncthreads();
  }
}

extern "C" __global__ void subtract(View<double> c, View<const double> a, View<const double> b) {
  for (size_t i = blockIdx.x; i < c.shape[0]; i += gridDim.x)
    for (size_t j = threadIdx.x; j < c.shape[1]; j += blockDim.x)
      for (size_t k = 0; k < a.shape[1]; ++k) c(i, j) -= a(i, k) * b(j, k);
}
"#;

fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

/// As the kernel does. With no triangle, the tile is that.
fn solve_on_host(mut a: ViewMut<'_, f64>, triangle: Option<&View<'_, f64>>) {
    let [rows, columns, _] = a.shape();
    for (i, j) in
        (0..rows).flat_map(|i| (0..if triangle.is_some() { columns } else { i + 1 }).map(move |j| (i, j)))
    {
        let other = triangle.map_or_else(|| a.row(j), |triangle| triangle.row(j));
        let rest = a.row(i)[j] - dot(&a.row(i)[..j], other);
        a.row_mut(i)[j] = if triangle.is_none() && i == j { rest.sqrt() } else { rest / other[j] };
    }
}

struct Solver<'c, 'env> {
    flow: &'c Context<'env>,
    has_gpus: bool,
}

impl Solver<'_, '_> {
    /// LAPACK's `potrf`, or with a triangle, BLAS's `trsm`.
    fn solve(&self, tile: &Data<f64>, triangle: Option<&Data<f64>>) -> Result<()> {
        let task = self.flow.task("solve", (tile.read_write(), Vec::from_iter(triangle.map(Data::read))));
        if !self.has_gpus {
            return task.on_host(|(tile, triangle)| solve_on_host(tile, triangle.first()));
        }
        task.on_any_gpu(|stream, (tile, triangle)| {
            let kernel = Kernel::load(stream.gpu(), KERNELS, "solve")?;
            // SAFETY: these are the kernel's arguments.
            unsafe {
                match triangle.first() {
                    Some(triangle) => stream.launch(kernel, 1, 64, (&tile, triangle, false)),
                    None => stream.launch(kernel, 1, 64, (&tile, &tile, true)),
                }
            }
        })
    }

    /// BLAS's `gemm`: takes the product of `a` and the transpose of `b` from `c`.
    fn subtract(&self, c: &Data<f64>, a: &Data<f64>, b: &Data<f64>) -> Result<()> {
        let task = self.flow.task("subtract", (c.read_write(), a.read(), b.read()));
        if !self.has_gpus {
            return task.on_host(|(mut c, a, b)| {
                for i in 0..c.shape()[0] {
                    c.row_mut(i).iter_mut().enumerate().for_each(|(j, c)| *c -= dot(a.row(i), b.row(j)));
                }
            });
        }
        task.on_any_gpu(|stream, (c, a, b)| {
            let kernel = Kernel::load(stream.gpu(), KERNELS, "subtract")?;
            // SAFETY: these are the kernel's arguments.
            unsafe { stream.launch(kernel, c.shape()[0] as u32, 64, (&c, &a, &b)) }
        })
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let argument = |at, usual: usize| std::env::args().nth(at).map_or(Ok(usual), |text| text.parse());
    let (side, tile, limit) = (argument(1, 1024)?, argument(2, 128)?, argument(3, usize::MAX)?);
    if side > 1 << 15 {
        return Err("the side must be at most 32768".into());
    }
    let entry = |i: usize, j: usize| 1.0 / (1 + i.abs_diff(j)) as f64 + if i == j { 2.0 } else { 0.0 };
    let mut matrix = Vec::from_iter((0..side * side).map(|at| entry(at / side, at % side)));
    Config::new().gpu_memory_limit(limit.saturating_mul(1 << 20)).run(|flow| {
        let tiles = flow.data("matrix", &mut matrix).reshaped([side, side])?.tiles([tile, tile])?;
        let (count, solver) = (side.div_ceil(tile), Solver { flow, has_gpus: tutti::gpus().is_ok() });
        let at = |row: usize, column: usize| &tiles[row * count + column];
        for k in 0..count {
            solver.solve(at(k, k), None)?;
            for i in k + 1..count {
                solver.solve(at(i, k), Some(at(k, k)))?;
                (k + 1..=i).try_for_each(|j| solver.subtract(at(i, j), at(i, k), at(j, k)))?;
            }
        }
        Ok(())
    })?;

    let row = |i: usize| &matrix[i * side..][..=i];
    assert!((0..side).all(|i| (0..=i).all(|j| (dot(row(i), row(j)) - entry(i, j)).abs() < 1e-10)));
    println!("the factor of a matrix of {side} x {side} is right");
    Ok(())
}
