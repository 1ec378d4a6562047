//! Whole programs, of the kinds that CUDASTF has examples of. `launches` has three more kinds, and `examples/` Jacobi and Cholesky.

use tutti_flow::{Context, Data, Grid, Op, Place, Result};

use crate::kit::{self, each};

fn assert_close(found: &[f64], expected: impl IntoIterator<Item = f64>) {
    let expected = Vec::from_iter(expected);
    assert!(
        found.len() == expected.len()
            && found.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= 1e-9 * b.abs().max(1.0)),
        "{found:?} and {expected:?}"
    );
}

/// out = a x + b y
fn combine(
    flow: &Context<'_>,
    place: Place,
    out: &Data<f64>,
    (a, x): (f64, &Data<f64>),
    (b, y): (f64, &Data<f64>),
) -> Result<()> {
    const SOURCE: &str = "__device__ void body(size_t i, View<double> out, View<const double> x, View<const double> y, double a, double b) { out[i] = a * x[i] + b * y[i]; }";
    let task = flow.task("combine", (out.write(), x.read(), y.read()));
    each(task, place, out.shape()[0], move |i, (out, x, y)| *out = a * x[i] + b * y[i], (SOURCE, (a, b)))
}

fn dot(flow: &Context<'_>, place: Place, out: &Data<f64>, x: &Data<f64>, y: &Data<f64>) -> Result<()> {
    const SOURCE: &str = "__device__ void body(size_t i, View<double> sum, View<const double> x, View<const double> y) { sum[0] += x[i] * y[i]; }";
    let task = flow.task("dot", (out.reduce(Op::Sum), x.read(), y.read()));
    each(task, place, x.shape()[0], |i, (mut sum, x, y)| sum[0] += x[i] * y[i], (SOURCE, ()))
}

/// Sets a flag to whether a value is above a bound.
fn is_above(flow: &Context<'_>, place: Place, flag: &Data<u32>, value: &Data<f64>, bound: f64) -> Result<()> {
    const SOURCE: &str = "__device__ void body(size_t, View<unsigned> flag, View<const double> value, double bound) { flag[0] = value[0] > bound; }";
    each(
        flow.task("test", (flag.write(), value.read())),
        place,
        1,
        move |_, (flag, value)| *flag = (value[0] > bound).into(),
        (SOURCE, bound),
    )
}

pub(crate) fn axpy_with_temporary_data(place: Place) -> Result<()> {
    let (x, mut y) = ([1.0, 2.0, 3.0], [10.0, 20.0, 30.0]);
    Context::run(|flow| {
        let (x, y) = (flow.constant("x", &x), flow.data("y", &mut y));
        (0..5).try_for_each(|_| {
            let temporary = flow.empty("temporary", 3);
            combine(flow, place, &temporary, (2.0, &x), (1.0, &y))
                .and_then(|()| combine(flow, place, &y, (1.0, &temporary), (0.0, &x)))
        })
    })?;
    assert_eq!(y, [20.0, 40.0, 60.0]);
    Ok(())
}

pub(crate) fn fibonacci(place: Place) -> Result<()> {
    fn number(flow: &Context<'_>, place: Place, n: usize) -> Result<Data<f64>> {
        if n < 2 {
            return Ok(flow.constant("start", &[0.0, 1.0][n..=n]));
        }
        let sum = flow.empty("sum", 1);
        combine(flow, place, &sum, (1.0, &number(flow, place, n - 1)?), (1.0, &number(flow, place, n - 2)?))
            .map(|()| sum)
    }
    assert_eq!(Context::run(|flow| flow.fetch(&number(flow, place, 10)?))?, [55.0]);
    Ok(())
}

pub(crate) fn dot_product(place: Place) -> Result<()> {
    let (x, mut sum) = (Vec::from_iter((1..=300).map(f64::from)), [7.0]);
    Context::run(|flow| {
        dot(flow, place, &flow.data("sum", &mut sum), &flow.constant("x", &x), &flow.constant("y", &x))
    })?;
    assert_eq!(sum, [300.0 * 301.0 * 601.0 / 6.0]);
    Ok(())
}

/// Counts the indices at which a condition holds, over the host and all GPUs.
fn count(
    place: Place,
    shape: [usize; 2],
    numbers: &[u32],
    holds: fn(usize, usize, &[u32]) -> bool,
    condition: &str,
) -> Result<u32> {
    let source = format!(
        "__device__ void body(size_t i, size_t j, View<const unsigned> x, View<unsigned> count) {{ count[0] += {condition}; }}"
    );
    Context::run(|flow| {
        let (count, grid) = (
            flow.empty::<u32>("count", 1),
            Grid::new(kit::places_beside(place)).cyclic(shape[0].div_ceil(5)),
        );
        let task = flow.task("count", (flow.constant("numbers", numbers).read(), count.reduce(Op::Sum)));
        // SAFETY: each condition reads what its closure does.
        unsafe {
            task.parallel_for_on(
                &grid,
                shape,
                move |[i, j], (x, mut count)| count[0] += u32::from(holds(i, j, &x)),
                &source,
                (),
            )
        }?;
        Ok(flow.fetch(&count)?[0])
    })
}

pub(crate) fn monte_carlo(place: Place) -> Result<()> {
    let mut dice = fastrand::Rng::with_seed(3);
    let points = Vec::from_iter((0..4000).map(|_| dice.u32(..1000)));
    let inside = count(
        place,
        [2000, 1],
        &points,
        |i, _, x| x[2 * i].pow(2) + x[2 * i + 1].pow(2) < 1_000_000,
        "x[2 * i] * x[2 * i] + x[2 * i + 1] * x[2 * i + 1] < 1000000",
    )?;
    assert_eq!(
        inside as usize,
        points.chunks(2).filter(|point| f64::from(point[0]).hypot(point[1].into()) < 1000.0).count()
    );
    assert!((f64::from(inside) / 500.0 - std::f64::consts::PI).abs() < 0.15);
    Ok(())
}

pub(crate) fn word_count(place: Place) -> Result<()> {
    let text = "  the quick  brown fox jumps over the   lazy dog ".repeat(9);
    let letters = Vec::from_iter(text.bytes().map(u32::from));
    let words = count(
        place,
        [letters.len() - 1, 1],
        &letters,
        |i, _, x| x[i] == 32 && x[i + 1] != 32,
        "x[i] == 32 && x[i + 1] != 32",
    )?;
    assert_eq!(words as usize, text.split_whitespace().count());
    Ok(())
}

/// A wheel: a hub, and a ring of 11. Each number has a bit for each neighbour.
pub(crate) fn triangle_count(place: Place) -> Result<()> {
    let wheel = Vec::from_iter(
        (0..11).map(|at| 1 << 11 | 1 << ((at + 1) % 11) | 1 << ((at + 10) % 11)).chain([(1 << 11) - 1]),
    );
    let closes = |edge: usize, k: usize, x: &[u32]| {
        edge / 12 < edge % 12
            && edge % 12 < k
            && x[edge / 12] >> (edge % 12) & (x[edge / 12] & x[edge % 12]) >> k & 1 == 1
    };
    assert_eq!(
        count(
            place,
            [144, 12],
            &wheel,
            closes,
            "i / 12 < i % 12 && i % 12 < j && (x[i / 12] >> i % 12 & (x[i / 12] & x[i % 12]) >> j & 1)"
        )?,
        11
    );
    Ok(())
}

pub(crate) fn mandelbrot(place: Place) -> Result<()> {
    const SOURCE: &str = "__device__ void body(size_t i, size_t j, View<unsigned> image) {
      unsigned steps = 0;
      for (long long x = 0, y = 0, next; steps < 50 && x * x + y * y < 4 << 20; x = next, ++steps)
        next = (x * x - y * y) / 1024 + 100 * (long long)j - 2000, y = x * y / 512 + 100 * (long long)i - 1000;
      image(i, j) = steps;
    }";
    let escape = |[i, j]: [usize; 2]| {
        let next = |&(x, y): &(i64, i64)| {
            Some(((x * x - y * y) / 1024 + 100 * j as i64 - 2000, x * y / 512 + 100 * i as i64 - 1000))
        };
        std::iter::successors(Some((0, 0)), next)
            .take(50)
            .take_while(|(x, y)| x * x + y * y < 4 << 20)
            .count() as u32
    };
    let mut image = [0; 20 * 30];
    Context::run(|flow| {
        let task = flow.task("draw", flow.data("image", &mut image).reshaped([20, 30])?.write());
        // SAFETY: each index writes its own element.
        unsafe {
            task.parallel_for_on(
                &Grid::new(kit::places_beside(place)).tiled([8, 16]),
                [20, 30],
                move |at, pixel| *pixel = escape(at),
                SOURCE,
                (),
            )
        }
    })?;
    assert!(
        image.into_iter().eq((0..600).map(|at| escape([at / 30, at % 30])))
            && image.contains(&50)
            && image.contains(&1)
    );
    Ok(())
}

/// to = keep * to + weights · (the three around each cell of from), within the ends.
fn sweep(
    flow: &Context<'_>,
    grid: &Grid,
    to: &Data<f64>,
    keep: f64,
    weights: [f64; 3],
    from: &Data<f64>,
) -> Result<()> {
    const SOURCE: &str = "__device__ void body(size_t i, View<double> to, View<const double> x, double keep, double a, double b, double c) {
      to[i] = keep * to[i] + a * x[i - 1] + b * x[i] + c * x[i + 1];
    }";
    let ([a, b, c], task) = (weights, flow.task("sweep", (to.read_write(), from.read().halo(1))));
    // SAFETY: the source keeps to its halo.
    unsafe {
        task.parallel_for_on(
            grid,
            1..to.shape()[0] - 1,
            move |i, (to, x)| *to = keep * *to + a * x.at(i - 1) + b * x.at(i) + c * x.at(i + 1),
            SOURCE,
            (keep, a, b, c),
        )
    }
}

/// A sine keeps its shape, and decays at a known rate.
pub(crate) fn heat(place: Place) -> Result<()> {
    let angle = std::f64::consts::PI / 39.0;
    let start = Vec::from_iter((0..40).map(|at| (angle * f64::from(at)).sin()));
    let (mut a, mut b) = (start.clone(), vec![0.0; 40]);
    Context::run(|flow| {
        let (a, b, grid) =
            (flow.data("a", &mut a), flow.data("b", &mut b), Grid::new(kit::places_beside(place)));
        let step = flow.record(|| {
            [(&b, &a), (&a, &b)]
                .into_iter()
                .try_for_each(|(to, from)| sweep(flow, &grid, to, 0.0, [0.25, 0.5, 0.25], from))
        })?;
        (0..10).try_for_each(|_| step.replay())
    })?;
    assert_close(&a, start.iter().map(|value| value * (0.5 + 0.5 * angle.cos()).powi(20)));
    Ok(())
}

/// Finite differences in time, on staggered fields. At this step a pulse moves by one cell in each turn.
pub(crate) fn wave(place: Place) -> Result<()> {
    let (mut electric, mut magnetic) = ([0.0; 30], [0.0; 30]);
    (electric[5], magnetic[4]) = (1.0, -1.0);
    Context::run(|flow| {
        let (electric, magnetic, grid) =
            (flow.data("electric", &mut electric), flow.data("magnetic", &mut magnetic), Grid::new([place]));
        flow.repeat(&flow.constant("turns", &[12]), || {
            sweep(flow, &grid, &magnetic, 1.0, [0.0, -1.0, 1.0], &electric)?;
            sweep(flow, &grid, &electric, 1.0, [-1.0, 1.0, 0.0], &magnetic)
        })
    })?;
    assert_close(&electric, (0..30).map(|at| f64::from(at == 17)));
    Ok(())
}

pub(crate) fn square_root(place: Place) -> Result<()> {
    const SOURCE: &str = "__device__ void body(size_t i, View<double> x, View<double> error) {
      x[i] = (x[i] + (i + 1) / x[i]) / 2, error[0] += fabs(x[i] * x[i] - (i + 1));
    }";
    let (mut roots, mut goes_on) = ([1.0; 50], [1]);
    Context::run(|flow| {
        let (roots, goes_on) = (flow.data("roots", &mut roots), flow.data("goes on", &mut goes_on));
        flow.while_nonzero(&goes_on, || {
            let error = flow.empty::<f64>("error", 1);
            each(
                flow.task("Newton", (roots.read_write(), error.reduce(Op::Sum))),
                place,
                50,
                |i, (x, mut error)| {
                    *x = (*x + (i + 1) as f64 / *x) / 2.0;
                    error[0] += (*x * *x - (i + 1) as f64).abs();
                },
                (SOURCE, ()),
            )?;
            is_above(flow, place, &goes_on, &error, 1e-11)
        })
    })?;
    assert_close(&roots, (1..=50).map(|number| f64::from(number).sqrt()));
    Ok(())
}

/// A matrix with three entries in each row.
struct Sparse(Vec<u32>, Vec<f64>);

impl Sparse {
    fn new(rows: usize, entries: impl Fn(usize) -> [(usize, f64); 3]) -> Self {
        let (columns, values) =
            (0..rows).flat_map(entries).map(|(column, value)| (column as u32, value)).unzip();
        Self(columns, values)
    }

    fn multiply<'env>(
        &'env self,
        flow: &Context<'env>,
        place: Place,
        out: &Data<f64>,
        x: &Data<f64>,
    ) -> Result<()> {
        const SOURCE: &str = "__device__ void body(size_t i, View<double> out, View<const unsigned> columns, View<const double> values, View<const double> x) {
          out[i] = 0;
          for (size_t at = 3 * i; at < 3 * i + 3; ++at) out[i] += values[at] * x[columns[at]];
        }";
        let task = flow.task(
            "multiply",
            (
                out.write(),
                flow.constant("columns", &self.0).read(),
                flow.constant("values", &self.1).read(),
                x.read(),
            ),
        );
        each(
            task,
            place,
            out.shape()[0],
            |i, (out, columns, values, x)| {
                *out = (3 * i..3 * i + 3).map(|at| values[at] * x[columns[at] as usize]).sum()
            },
            (SOURCE, ()),
        )
    }

    fn times(&self, x: &[f64]) -> Vec<f64> {
        self.0
            .chunks(3)
            .zip(self.1.chunks(3))
            .map(|(columns, values)| {
                columns.iter().zip(values).map(|(column, value)| value * x[*column as usize]).sum()
            })
            .collect()
    }
}

pub(crate) fn page_rank(place: Place) -> Result<()> {
    let links =
        Sparse::new(11, |page| [((page + 1) % 11, 0.25), (page * 2 % 11, 0.25), (page * 3 % 11, 0.5)]);
    let (interest, mut ranks, mut goes_on) = (Vec::from_iter((0..11).map(f64::from)), [0.0; 11], [1]);
    Context::run(|flow| {
        let (interest, ranks, goes_on) = (
            flow.constant("interest", &interest),
            flow.data("ranks", &mut ranks),
            flow.data("goes on", &mut goes_on),
        );
        flow.while_nonzero(&goes_on, || {
            let ([linked, next, change], size) =
                (["linked", "next", "change"].map(|name| flow.empty(name, 11)), flow.empty("size", 1));
            links.multiply(flow, place, &linked, &ranks)?;
            combine(flow, place, &next, (0.5, &linked), (0.5, &interest))?;
            combine(flow, place, &change, (1.0, &next), (-1.0, &ranks))?;
            combine(flow, place, &ranks, (1.0, &next), (0.0, &next))?;
            dot(flow, place, &size, &change, &change)
                .and_then(|()| is_above(flow, place, &goes_on, &size, 1e-20))
        })
    })?;
    assert_close(
        &ranks,
        links.times(&ranks).iter().zip(&interest).map(|(linked, interest)| 0.5 * (linked + interest)),
    );
    Ok(())
}

/// The host computes each step's lengths.
pub(crate) fn conjugate_gradient(place: Place) -> Result<()> {
    let matrix =
        Sparse::new(16, |row| [((row + 15) % 16, -1.0), (row, 3.0 + row as f64), ((row + 1) % 16, -1.0)]);
    let b = Vec::from_iter((0..16).map(|at| f64::from(at).cos()));
    let x = Context::run(|flow| {
        let dot = |x: &Data<f64>, y: &Data<f64>| {
            let sum = flow.empty("dot", 1);
            dot(flow, place, &sum, x, y).and_then(|()| flow.fetch(&sum)).map(|sum| sum[0])
        };
        let sum = |x: &Data<f64>, scale, y: &Data<f64>| {
            let sum = flow.empty("sum", 16);
            combine(flow, place, &sum, (1.0, x), (scale, y)).map(|()| sum)
        };
        let (mut x, mut residual, mut direction) =
            (flow.constant("x", &[0.0; 16]), flow.constant("b", &b), flow.constant("b", &b));
        while let square @ 1e-22.. = dot(&residual, &residual)? {
            let image = flow.empty("image", 16);
            matrix.multiply(flow, place, &image, &direction)?;
            let length = square / dot(&direction, &image)?;
            (x, residual) = (sum(&x, length, &direction)?, sum(&residual, -length, &image)?);
            direction = sum(&residual, dot(&residual, &residual)? / square, &direction)?;
        }
        flow.fetch(&x)
    })?;
    assert_close(&matrix.times(&x), b);
    Ok(())
}

pub(crate) fn tiled_product(place: Place) -> Result<()> {
    const SOURCE: &str = "__device__ void body(size_t i, size_t j, View<double> c, View<const double> a, View<const double> b) {
      for (size_t k = 0; k < a.shape[1]; ++k) c(i, j) += a(i, k) * b(k, j);
    }";
    let ([a, b], mut c) =
        ([7, 11].map(|step| Vec::from_iter((0..100).map(|at| f64::from(at * step % 13)))), [1.0; 100]);
    Context::run(|flow| {
        let [a, b, c] = [flow.constant("a", &a), flow.constant("b", &b), flow.data("c", &mut c)]
            .map(|all| all.reshaped([10, 10])?.tiles([4, 4]));
        let (a, b, c, places) = (a?, b?, c?, kit::places_beside(place));
        (0..27).try_for_each(|at| {
            let (row, column, inner) = (at / 9, at / 3 % 3, at % 3);
            let (c, [rows, columns, _]) = (&c[3 * row + column], c[3 * row + column].shape());
            let task = flow
                .task("product", (c.read_write(), a[3 * row + inner].read(), b[3 * inner + column].read()));
            each(
                task,
                places[(row + column) % places.len()],
                [rows, columns],
                |[i, j], (c, a, b)| {
                    *c += a.row(i).iter().enumerate().map(|(k, a)| a * b.at([k, j])).sum::<f64>()
                },
                (SOURCE, ()),
            )
        })
    })?;
    assert_close(
        &c,
        (0..100).map(|at| 1.0 + (0..10).map(|k| a[at / 10 * 10 + k] * b[10 * k + at % 10]).sum::<f64>()),
    );
    Ok(())
}

/// Functions compose tasks: an adder of one bit, from NANDs.
pub(crate) fn logic_gates(place: Place) -> Result<()> {
    const SOURCE: &str = "__device__ void body(size_t, View<unsigned> out, View<const unsigned> a, View<const unsigned> b) { out[0] = ~(a[0] & b[0]); }";
    let (a, b, carry) = (0b1111_0000u32, 0b1100_1100u32, 0b1010_1010u32);
    let inputs = [[a], [b], [carry]];
    Context::run(|flow| {
        let nand = |a: &Data<u32>, b: &Data<u32>| {
            let out = flow.empty::<u32>("wire", 1);
            each(
                flow.task("nand", (out.write(), a.read(), b.read())),
                place,
                1,
                |_, (out, a, b)| *out = !(a[0] & b[0]),
                (SOURCE, ()),
            )
            .map(|()| out)
        };
        let half = |a: &Data<u32>, b: &Data<u32>| {
            nand(a, b).and_then(|both| Ok((nand(&nand(a, &both)?, &nand(b, &both)?)?, both)))
        };
        let wires = inputs.each_ref().map(|input| flow.constant("input", input));
        let (sum, first) = half(&wires[0], &wires[1])?;
        let (sum, second) = half(&sum, &wires[2])?;
        assert_eq!(
            (flow.fetch(&sum)?, flow.fetch(&nand(&first, &second)?)?),
            (vec![a ^ b ^ carry], vec![a & b | a & carry | b & carry])
        );
        Ok(())
    })
}
