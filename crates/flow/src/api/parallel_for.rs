//! Tasks that call a body for each index of a box. Over a grid of places, each part of the box is a task of its own.
//!
//! Each *piece* of a part, a run of indices on the host or a thread on a GPU, has its own part of whatever is reduced. How
//! many there are depends only on the shapes, so the bits repeat.

use std::sync::{Arc, Mutex};

use rayon::prelude::*;

use super::data::check_box;
use super::generated::{self, loop_program};
use super::{Accesses, Extent, Grid, Indices, Task};
use crate::plan::{Mode, Request, Slot, Use, position};
use crate::region::{Region, elements};
use crate::run::Work;
use crate::{Arguments, Error, Few, Kernel, Launch, Place, Result, Stream, lock};

const MOST_RUNS: usize = 256;
const THREADS_IN_A_BLOCK: usize = 256;
/// About as many as a large GPU runs at once.
const MOST_REDUCING_THREADS: usize = 1 << 18;
const MOST_THREADS: usize = 1 << 30;
/// The memory for all pieces' parts of one datum.
const PARTS_BYTES: usize = 64 << 20;

/// A power of two.
fn pieces(indices: usize, most: usize, uses: &[Use<'_>]) -> usize {
    let parts = uses.iter().filter(|used| used.is_relaxed());
    let bytes =
        parts.map(|used| elements(used.shape).saturating_mul(used.element.map_or(0, |(_, size)| size))).max();
    let affordable = 1 << (PARTS_BYTES / bytes.unwrap_or(0).max(1)).max(1).ilog2();
    indices.min(most).next_power_of_two().min(affordable)
}

/// Runs a part of a loop in so many runs.
type HostBody<'env, A> = Arc<dyn Fn(Region, &<A as Accesses>::Slots, usize) + Send + Sync + 'env>;

/// All of a loop's parts share them.
type Values<'env> = Arc<Mutex<Box<dyn Arguments + Send + 'env>>>;

/// A loop's source and values.
struct CudaBody<'a, 'env>(&'a str, Values<'env>);

impl<'a, 'env> CudaBody<'a, 'env> {
    fn new(source: &'a str, values: impl Arguments + Send + 'env) -> Self {
        Self(source, Arc::new(Mutex::new(Box::new(values))))
    }
}

/// What a loop's writes cover.
#[derive(Clone, Copy, PartialEq)]
enum Writes {
    /// The data's elements at its indices.
    OwnElements,
    /// That for a `write`, and all of the data for a `read_write`.
    OwnUnlessRead,
    Anywhere,
}

impl Writes {
    fn confines(self, used: &Use<'_>) -> bool {
        used.element.is_some()
            && match used.mode {
                Mode::Read => used.halo.is_some(),
                Mode::Write => self != Self::Anywhere,
                Mode::ReadWrite => self == Self::OwnElements,
                Mode::Relaxed { .. } => false,
            }
    }
}

impl<'env, A: Accesses> Task<'_, 'env, A> {
    /// Calls `body` for each index of a shape, or of a box such as `[1..rows - 1, 1..columns - 1]`, on all threads of the pool.
    ///
    /// It gets all of what the task reads, the element at its index of what the task writes, and a part of what is relaxed or reduced.
    /// Parts are combined in the order of the indices. What is written must have the loop's shape, or contain its box; the elements outside a
    /// box keep their values.
    pub fn parallel_for<I: Indices>(
        self,
        indices: I,
        body: impl Fn(I::Index, A::Items<'_>) + Send + Sync + 'env,
    ) -> Result<()> {
        self.run_loop(
            &Grid::new([Place::Host]),
            indices,
            Writes::OwnElements,
            Some(host_body::<_, A>(body)),
            None,
        )
    }

    /// Calls a CUDA C++ function for each index of a shape or a box, on a GPU. The source is compiled once, and defines:
    ///
    /// ```cpp
    /// __device__ void body(size_t i, View<const float> x, View<float> y, float a) { y[i] += a * x[i]; }
    /// ```
    ///
    /// That takes an index for each dimension, a view for each access to data, and then the `values`. A type of your own has its
    /// Rust name. What is relaxed or reduced is the thread's part. Threads take indices in turn, so that operator must commute.
    /// In a loop over a box, a `write` covers only that box.
    ///
    /// # Safety
    /// The body must stay within its views and their halos, and no index may touch an element that another writes, unless atomically.
    pub unsafe fn parallel_for_cuda<I: Indices>(
        self,
        gpu: usize,
        indices: I,
        source: &str,
        values: impl Arguments + Send + 'env,
    ) -> Result<()> {
        let writes = if I::IS_RANGE { Writes::OwnUnlessRead } else { Writes::Anywhere };
        self.run_loop(
            &Grid::new([Place::Gpu(gpu)]),
            indices,
            writes,
            None,
            Some(CudaBody::new(source, values)),
        )
    }

    /// Shares a loop among the places of a grid. The host's parts call `body`, and a GPU's the function in `source`.
    ///
    /// Each index writes only its own elements, and has the same index in the views as on one place. Of what is read, a part gets its
    /// [halo](crate::Read::halo), or else all. Reductions combine the parts in their order, so their bits depend on the grid alone.
    ///
    /// # Safety
    /// As for [`Self::parallel_for_cuda`], and the source must write only the elements at its index.
    pub unsafe fn parallel_for_on<I: Indices>(
        self,
        grid: &Grid,
        indices: I,
        body: impl Fn(I::Index, A::Items<'_>) + Send + Sync + 'env,
        source: &str,
        values: impl Arguments + Send + 'env,
    ) -> Result<()> {
        self.run_loop(
            grid,
            indices,
            Writes::OwnElements,
            Some(host_body::<_, A>(body)),
            Some(CudaBody::new(source, values)),
        )
    }

    /// The same for a grid that has only GPUs.
    ///
    /// # Safety
    /// As for [`Self::parallel_for_on`].
    pub unsafe fn parallel_for_cuda_on<I: Indices>(
        self,
        grid: &Grid,
        indices: I,
        source: &str,
        values: impl Arguments + Send + 'env,
    ) -> Result<()> {
        self.run_loop(grid, indices, Writes::OwnElements, None, Some(CudaBody::new(source, values)))
    }

    fn run_loop<I: Indices>(
        self,
        grid: &Grid,
        indices: I,
        writes: Writes,
        on_host: Option<HostBody<'env, A>>,
        on_gpus: Option<CudaBody<'_, 'env>>,
    ) -> Result<()> {
        let (all, uses) = (indices.region(), self.uses());
        let program = on_gpus.as_ref().map(|CudaBody(source, values)| {
            loop_program(source, I::Index::DIMENSIONS, &uses, &**lock(values))
        });
        // Whatever can refuse the loop comes before its first part.
        let prepare = || {
            check_loop::<I>(&all, &uses, writes)?;
            let parts = grid.parts(all)?;
            let kernel = |(place, _): &(Place, Region)| match (*place, &program) {
                (Place::Gpu(gpu), Some(program)) => {
                    Kernel::load(gpu, program, generated::NAME).map(|kernel| Some((gpu, kernel)))
                }
                (Place::Host, _) if on_host.is_some() => Ok(None),
                _ => Err(Error::refusal(format!("it has no body for {place}"))),
            };
            let kernels = parts.iter().map(kernel).collect::<Result<Vec<_>>>()?;
            if parts.len() > 1 {
                self.context.planner.borrow_mut().check_ahead(&narrowed(&uses, writes, all, Region::ALL))?;
            }
            Ok((parts, kernels))
        };
        let (parts, kernels) = prepare().map_err(|error: Error| error.in_task(&self.name))?;

        // What a part writes is often read with a halo next, so it is given room for that.
        let halos = || uses.iter().filter_map(|used| used.halo);
        let reach = [0, 1, 2].map(|at| halos().map(|halo| halo[at]).max().unwrap_or(0));
        for (number, (&(place, part), kernel)) in parts.iter().zip(kernels).enumerate() {
            let mut uses = narrowed(
                &uses,
                writes,
                part,
                if parts.len() > 1 { part.widened(reach) } else { Region::ALL },
            );
            for used in &mut uses {
                if let Mode::Relaxed { keeps, .. } = &mut used.mode {
                    *keeps |= number > 0;
                }
            }
            let reduces = uses.iter().any(|used| used.is_relaxed());
            let most = if place == Place::Host {
                MOST_RUNS
            } else if reduces {
                MOST_REDUCING_THREADS
            } else {
                MOST_THREADS
            };
            let request = Request {
                parts: pieces(part.len(), most, &uses),
                ..Request::new(self.name.clone(), place, uses)
            };
            let submitted = self.context.submit(&request, |slots| {
                match (kernel.zip(on_gpus.as_ref()), on_host.clone()) {
                    (Some(((gpu, kernel), CudaBody(_, values))), _) => gpu_work(
                        gpu,
                        kernel,
                        part,
                        request.parts,
                        generated::views(&request.uses, slots),
                        values.clone(),
                    ),
                    (None, body) => {
                        let (slots, runs) = (self.accesses.bind(slots), request.parts);
                        Box::new(move |_| {
                            body.iter().for_each(|body| body(part, &slots, runs));
                            Ok(())
                        })
                    }
                }
            });
            // Its earlier parts cannot be taken back.
            submitted.inspect_err(|error| {
                _ = (number > 0).then(|| self.context.planner.borrow().fail(error.clone()))
            })?;
        }
        Ok(())
    }
}

fn check_loop<I: Indices>(all: &Region, uses: &[Use<'_>], writes: Writes) -> Result<()> {
    if all.len() > isize::MAX as usize {
        return Err(Error::refusal(format!("the shape {:?} has too many indices", all.extent())));
    }
    for used in uses.iter().filter(|used| writes.confines(used)) {
        let (name, shape) = (&used.handle.name, all.end);
        if !I::IS_RANGE && !used.only_reads() && used.shape != shape {
            return Err(Error::refusal(format!(
                "`{name}` is written, so its shape {:?} must be the loop's, {shape:?}",
                used.shape
            )));
        }
        check_box::<I::Index>(name, used.shape, all)?;
        // The loop's last dimension must be contiguous.
        check_box::<I::Index>(
            name,
            used.window.as_ref().map_or(used.shape, |tile| tile.frame),
            &Region::of([0; 3]),
        )?;
    }
    Ok(())
}

/// The uses of the part of a loop that has these indices.
fn narrowed<'a>(uses: &[Use<'a>], writes: Writes, part: Region, room: Region) -> Few<Use<'a>> {
    let mut uses = Few::from(uses);
    uses.iter_mut()
        .filter(|used| writes.confines(used))
        .for_each(|used| used.narrow(part.widened(used.halo.copied().unwrap_or_default()), room));
    uses
}

fn host_body<'env, S: Extent, A: Accesses>(
    body: impl Fn(S, A::Items<'_>) + Send + Sync + 'env,
) -> HostBody<'env, A> {
    Arc::new(move |part: Region, slots: &A::Slots, runs: usize| {
        let start = |run: usize| (run as u128 * part.len() as u128 / runs as u128) as usize;
        (0..runs).into_par_iter().for_each(|run| {
            // SAFETY: the loop is running, and runs have different parts.
            let mut held = unsafe { A::hold(slots, position(run, runs)) };
            for_each::<S>(part, start(run)..start(run + 1), |index, first, step| {
                // SAFETY: what is written has the loop's indices, and runs have different ones.
                body(index, unsafe { A::items(&mut held, first, step) })
            });
        });
    })
}

fn gpu_work<'env>(
    gpu: usize,
    kernel: Kernel,
    part: Region,
    threads: usize,
    views: Vec<Slot>,
    values: Values<'env>,
) -> Work<'env> {
    let in_a_block = threads.min(THREADS_IN_A_BLOCK);
    let launch = Launch::new(threads.min(part.len()).div_ceil(in_a_block) as u32, in_a_block as u32);
    Box::new(move |stream| {
        // SAFETY: the kernel was written for these arguments, each thread has a part, and the loop's caller vouches for the body.
        Ok(unsafe {
            generated::launch(
                &Stream::new(stream, gpu),
                kernel,
                launch,
                &[part.extent(), part.start],
                &views,
                &**lock(&values),
            )
        }?)
    })
}

/// Calls `body` with each index at these offsets, and with that as steps from an earlier one. The innermost loop is a plain one, which the
/// compiler can vectorise.
#[inline]
fn for_each<S: Extent>(
    part: Region,
    offsets: std::ops::Range<usize>,
    mut body: impl FnMut(S, [usize; 3], usize),
) {
    let (last, shape, mut offset) = (S::DIMENSIONS - 1, part.extent(), offsets.start);
    while offset < offsets.end {
        let within = [offset / shape[2] / shape[1], offset / shape[2] % shape[1], offset % shape[2]];
        let (first, steps) = (
            [0, 1, 2].map(|at| part.start[at] + within[at]),
            (shape[last] - within[last]).min(offsets.end - offset),
        );
        for step in 0..steps {
            let mut index = first;
            index[last] += step;
            body(S::trimmed(index), first, step);
        }
        offset += steps;
    }
}
