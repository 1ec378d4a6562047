//! The twin of `stf_solvers.cu`: Jacobi's method, and a tiled Cholesky factorisation on cuBLAS and cuSOLVER, on GPU 0.
//!
//! It prints CSV. A time runs from the first submission to the end of finalizing, and is the median of 3 runs. The check is a value that the
//! whole computation leads to.

use std::ffi::{c_int, c_void};
use std::time::Instant;

use libloading::Library;
use tutti_flow::{Context, Data, Op, Stream};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const SWEEPS: u32 = 400;
const TILE: usize = 1024;
const TILES: usize = 24;

const EDGE: &str = "__device__ void body(size_t i, size_t j, View<double> a, View<double> b) { a(i, j) = b(i, j) = i == 0; }";
const SWEEP: &str = "__device__ void body(size_t i, size_t j, View<const double> old, View<double> next, View<double> change) {
  next(i, j) = (old(i - 1, j) + old(i + 1, j) + old(i, j - 1) + old(i, j + 1)) / 4;
  change[0] = fmax(change[0], fabs(next(i, j) - old(i, j)));
}";
const TEST: &str = "__device__ void body(size_t, View<const double> change, View<unsigned> left) { left[0] = change[0] > 0 ? left[0] - 2 : 0; }";
const FILL: &str = "__device__ void body(size_t column, size_t row, View<double> tile, size_t below) {
  const double distance = fabs(double(below + row) - double(column));
  tile(column, row) = 1 / (1 + distance) + 2 * (distance == 0);
}";

fn jacobi(side: usize) -> Result<f64> {
    let mut left = [SWEEPS];
    Context::try_run(|flow| {
        let ([a, b], change) =
            (["a", "b"].map(|name| flow.empty::<f64>(name, [side, side])), flow.empty::<f64>("change", 1));
        let left = flow.data("left", &mut left);
        // SAFETY: each source keeps to its views.
        unsafe {
            flow.task("edge", (a.write(), b.write())).parallel_for_cuda(0, [side, side], EDGE, ())?;
            flow.while_nonzero(&left, || {
                for (old, next) in [(&a, &b), (&b, &a)] {
                    let task = flow.task("sweep", (old.read(), next.read_write(), change.reduce(Op::Max)));
                    task.parallel_for_cuda(0, [1..side - 1, 1..side - 1], SWEEP, ())?;
                }
                flow.task("test", (change.read(), left.read_write())).parallel_for_cuda(0, 1, TEST, ())
            })?;
        }
        Ok(flow.fetch(&change)?[0])
    })
}

/// A library with its handle.
struct Blas(Library, usize, &'static str);

/// Calls one of its functions on a stream.
macro_rules! call {
    ($blas:expr, $stream:expr, $name:literal($($argument:expr => $type:ty),*)) => {
        (|| -> Result<()> {
            let (Blas(library, handle, prefix), stream): (&Blas, &Stream) = ($blas, $stream);
            // SAFETY: these are the functions' signatures, and the matrices are the task's views.
            let codes = unsafe {[
                library.get::<extern "C" fn(usize, *mut c_void) -> c_int>(prefix.replace('*', "SetStream"))?(*handle, stream.raw()),
                library.get::<extern "C" fn(usize, $($type),*) -> c_int>(prefix.replace('*', $name))?(*handle, $($argument),*),
            ]};
            if codes == [0; 2] { Ok(()) } else { Err(format!("{} returned {codes:?}", $name).into()) }
        })()
    };
}

impl Blas {
    /// Its functions' names are the pattern, with their own in place of the star.
    fn load(file: &str, pattern: &'static str) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: it is NVIDIA's library, and that function writes one handle.
        unsafe {
            let library = Library::new(file)?;
            let code = library.get::<extern "C" fn(&mut usize) -> c_int>(pattern.replace('*', "Create"))?(
                &mut handle,
            );
            if code == 0 {
                Ok(Self(library, handle, pattern))
            } else {
                Err(format!("{file} has no handle to give").into())
            }
        }
    }
}

fn cholesky(blas: &Blas, solver: &Blas) -> Result<f64> {
    const N: c_int = TILE as c_int;
    const LOWER: c_int = 0;
    const RIGHT: c_int = 1;
    Context::try_run(|flow| {
        let row = |i: usize| Vec::from_iter((0..=i).map(|_| flow.empty::<f64>("tile", [TILE, TILE])));
        let a: Vec<Vec<Data<f64>>> = (0..TILES).map(row).collect();
        for (i, j) in (0..TILES).flat_map(|i| (0..=i).map(move |j| (i, j))) {
            // SAFETY: each index writes its own element.
            unsafe {
                flow.task("fill", a[i][j].write()).parallel_for_cuda(0, [TILE, TILE], FILL, (i - j) * TILE)
            }?;
        }
        let (work, info) = (flow.empty::<f64>("work", [TILE, TILE]), flow.empty::<c_int>("info", 1));
        for k in 0..TILES {
            flow.task("potrf", (a[k][k].read_write(), work.write(), info.write())).on_any_gpu(move |stream, (a, work, info)| {
                call!(solver, stream, "Dpotrf"(LOWER => c_int, N => c_int, a.as_ptr() => *const f64, N => c_int, work.as_ptr() => *const f64,
                    N * N => c_int, info.as_ptr() => *const c_int))
            })?;
            for i in k + 1..TILES {
                flow.task("trsm", (a[k][k].read(), a[i][k].read_write())).on_any_gpu(move |stream, (a, b)| {
                    call!(blas, stream, "Dtrsm"(RIGHT => c_int, LOWER => c_int, 1 => c_int, 0 => c_int, N => c_int, N => c_int, &1.0 => &f64,
                        a.as_ptr() => *const f64, N => c_int, b.as_ptr() => *const f64, N => c_int))
                })?;
                for j in k + 1..=i {
                    flow.task("gemm", (a[i][k].read(), a[j][k].read(), a[i][j].read_write())).on_any_gpu(move |stream, (a, b, c)| {
                        call!(blas, stream, "Dgemm"(0 => c_int, 1 => c_int, N => c_int, N => c_int, N => c_int, &-1.0 => &f64,
                            a.as_ptr() => *const f64, N => c_int, b.as_ptr() => *const f64, N => c_int, &1.0 => &f64,
                            c.as_ptr() => *const f64, N => c_int))
                    })?;
                }
            }
        }
        Ok(flow.fetch(&a[TILES - 1][TILES - 1].tile([TILE - 1..TILE, TILE - 1..TILE])?)?[0])
    })
}

fn report(name: &str, run: impl Fn() -> Result<f64>) -> Result<()> {
    let check = run()?;
    let time = |_| {
        let start = Instant::now();
        run().map(|_| start.elapsed())
    };
    let mut times = (0..3).map(time).collect::<Result<Vec<_>>>()?;
    times.sort();
    println!("{name},{:.2},{check:.9e}", times[1].as_secs_f64() * 1e3);
    Ok(())
}

fn main() -> Result<()> {
    println!("# program,ms,check");
    report("jacobi_256", || jacobi(256))?;
    report("jacobi_8192", || jacobi(8192))?;
    let stream = cudarc::driver::CudaContext::new(0)?.new_stream()?;
    let (blas, solver) =
        (Blas::load("libcublas.so", "cublas*_v2")?, Blas::load("libcusolver.so", "cusolverDn*")?);
    report("cholesky", || cholesky(&blas, &solver))?;

    // CUDASTF has no limit to set, so both fill the GPU.
    tutti_flow::release_memory()?;
    let half = TILES * (TILES + 1) / 2 * TILE * TILE * size_of::<f64>() / 2;
    // SAFETY: it is never read.
    let _filler =
        unsafe { stream.alloc::<u8>(cudarc::driver::result::mem_get_info()?.0.saturating_sub(half)) }?;
    report("cholesky_in_half", || cholesky(&blas, &solver))
}
