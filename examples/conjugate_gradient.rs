//! Solves Poisson's equation on a square grid by conjugate gradients, as an MPI program would.
//!
//! Each rank holds some rows. It trades its outer rows with its neighbours while it works on the inner ones. For a given number of
//! ranks, the solution has the same bits on threads, on processes and across hosts.
//!
//! ```sh
//! cargo run --example conjugate_gradient -- 4        # four threads
//! tutti run -n 4 -- target/debug/examples/conjugate_gradient
//! ```

use std::hash::{DefaultHasher, Hasher};

use tutti::{Communicator, Op, Result};

const SIDE: usize = 96;
const TOLERANCE: f64 = 1e-10;

type Row = [f64; SIDE];

/// One row of the five-point Laplacian, which is zero beyond the grid.
fn laplacian(above: &Row, row: &Row, below: &Row) -> Row {
    let beside = |at: usize| row.get(at).copied().unwrap_or(0.0);
    std::array::from_fn(|at| {
        4.0 * row[at] - above[at] - below[at] - beside(at.wrapping_sub(1)) - beside(at + 1)
    })
}

/// Multiplies this rank's rows by the matrix.
fn multiply(comm: &Communicator, rows: &[Row], product: &mut [Row]) -> Result<()> {
    let (rank, last) = (comm.rank(), rows.len() - 1);
    let (mut above, mut below) = ([0.0; SIDE], [0.0; SIDE]);
    comm.scope(|scope| {
        if rank > 0 {
            scope.start(|on| on.send_receive(&rows[0], rank - 1, &mut above, rank - 1));
        }
        if rank + 1 < comm.size() {
            scope.start(|on| on.send_receive(&rows[last], rank + 1, &mut below, rank + 1));
        }
        for at in 1..last {
            product[at] = laplacian(&rows[at - 1], &rows[at], &rows[at + 1]);
        }
        Ok(())
    })?;
    product[0] = laplacian(&above, &rows[0], &rows[1]);
    product[last] = laplacian(&rows[last - 1], &rows[last], &below);
    Ok(())
}

fn dot(comm: &Communicator, left: &[Row], right: &[Row]) -> Result<f64> {
    let mut sum: f64 = left.as_flattened().iter().zip(right.as_flattened()).map(|(a, b)| a * b).sum();
    comm.all_reduce_in_place(&mut sum, Op::Sum)?;
    Ok(sum)
}

/// Sets each value of `rows` to `update(value, other value)`.
fn update(rows: &mut [Row], others: &[Row], update: impl Fn(f64, f64) -> f64) {
    rows.as_flattened_mut()
        .iter_mut()
        .zip(others.as_flattened())
        .for_each(|(value, other)| *value = update(*value, *other));
}

fn solve(comm: &Communicator) -> Result<()> {
    let count = (SIDE + comm.rank()) / comm.size();
    assert!(SIDE / comm.size() >= 2, "each rank needs two rows");
    let mut first = 0;
    comm.exclusive_scan(&count, &mut first, Op::Sum)?;

    // The right-hand side is made from a known solution.
    let known = |row: usize| std::array::from_fn(|at| ((row * SIDE + at) % 17) as f64);
    let mut residual = vec![[0.0; SIDE]; count];
    multiply(comm, &Vec::from_iter((first..first + count).map(known)), &mut residual)?;

    let (mut solution, mut product) = (vec![[0.0; SIDE]; count], vec![[0.0; SIDE]; count]);
    let mut direction = residual.clone();
    let mut square = dot(comm, &residual, &residual)?;
    let mut steps = 0;
    while square.sqrt() > TOLERANCE {
        multiply(comm, &direction, &mut product)?;
        let alpha = square / dot(comm, &direction, &product)?;
        update(&mut solution, &direction, |x, p| x + alpha * p);
        update(&mut residual, &product, |r, q| r - alpha * q);
        let before = std::mem::replace(&mut square, dot(comm, &residual, &residual)?);
        update(&mut direction, &residual, |p, r| r + square / before * p);
        steps += 1;
    }

    let (mut counts, mut whole) = (vec![0; comm.size()], vec![[0.0; SIDE]; SIDE]);
    comm.gather(&count, &mut counts, 0)?;
    comm.gather_v(&solution, &mut whole, &tutti::packed(counts), 0)?;
    if comm.rank() == 0 {
        let mut bits = DefaultHasher::new();
        whole.as_flattened().iter().for_each(|value| bits.write_u64(value.to_bits()));
        update(&mut whole, &Vec::from_iter((0..SIDE).map(known)), |found, right| (found - right).abs());
        let error = whole.as_flattened().iter().copied().fold(0.0, f64::max);
        assert!(error < 1e-8, "the solution is off by {error}");
        println!("{steps} steps, error {error:.1e}, bits {:016x}", bits.finish());
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    match std::env::args().nth(1) {
        Some(threads) => drop(tutti::spawn(threads.parse()?, solve)?),
        None => solve(&Communicator::from_env()?)?,
    }
    Ok(())
}
