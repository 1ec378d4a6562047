//! The kernels that are written around a user's `body`, for loops and launches.

use std::fmt::Write;

use tutti_base::op::{DevicePtr, Ptr};

use super::{Accesses, Task};
use crate::gpu::{Argument, Gpu, half_and_heap_types, source_name};
use crate::plan::{Request, Slot, Use};
use crate::region::elements;
use crate::{Arguments, Kernel, Launch, Place, Result, Stream};

/// What a kernel needs to pass a task's views and values on.
#[derive(Default)]
struct Wrapper {
    includes: &'static str,
    parameters: String,
    preamble: String,
    arguments: String,
}

impl Wrapper {
    /// With `has_parts`, each thread has its own part of what is relaxed.
    fn new(uses: &[Use<'_>], values: &dyn Arguments, has_parts: bool) -> Self {
        let (mut wrapper, mut listed) = (Self::default(), Vec::new());
        values.list(&mut listed);
        let types = uses
            .iter()
            .filter_map(|used| Some(used.element?.0))
            .chain(listed.iter().map(|value| value.rust_type));
        wrapper.includes = half_and_heap_types(types.map(source_name));
        let Self { parameters, preamble, arguments, .. } = &mut wrapper;
        let check_size = |name, size| {
            format!("  static_assert(sizeof({name}) == {size}, \"{name} has {size} bytes in Rust\");\n")
        };
        for (at, (used, (rust_type, size))) in
            uses.iter().filter_map(|used| Some((used, used.element?))).enumerate()
        {
            let (name, constness) = (source_name(rust_type), if used.only_reads() { "const " } else { "" });
            let _ = write!(parameters, ", View<{constness}{name}> view{at}");
            *preamble += &check_size(name, size);
            if has_parts && used.is_relaxed() {
                let _ =
                    writeln!(preamble, "  Part<{name}, {}> part{at}(view{at});", elements(used.shape) == 1);
                let _ = write!(arguments, ", View<{name}>(part{at})");
            } else {
                let _ = write!(arguments, ", view{at}");
            }
        }
        for (at, value) in listed.iter().enumerate() {
            let _ = write!(parameters, ", const {} value{at}", source_name(value.rust_type));
            *preamble += &check_size(source_name(value.rust_type), value.bytes);
            let _ = write!(arguments, ", value{at}");
        }
        wrapper
    }

    /// The kernel's `first` parameter comes before the views.
    fn program(&self, source: &str, first: &str, call: &str) -> String {
        let Self { includes, parameters, preamble, .. } = self;
        format!(
            "{includes}{source}\nnamespace flow {{\nextern \"C\" __global__ void {NAME}({first}{parameters}) {{\n{preamble}  {call};\n}}\n}}\n"
        )
    }
}

pub(super) const NAME: &str = "tutti_task";

/// Its first argument is the box's extent and start.
pub(super) fn loop_program(
    source: &str,
    dimensions: usize,
    uses: &[Use<'_>],
    values: &dyn Arguments,
) -> String {
    let wrapper = Wrapper::new(uses, values, true);
    let call = format!(
        "for_each<{dimensions}>(shape, [&](auto... index) {{ ::body(index...{}); }})",
        wrapper.arguments
    );
    wrapper.program(source, "Shape shape", &call)
}

/// Its first argument is the address of the counter for its barriers.
fn launch_program(source: &str, is_cooperative: bool, uses: &[Use<'_>], values: &dyn Arguments) -> String {
    let wrapper = Wrapper::new(uses, values, false);
    let grid = if is_cooperative { "CooperativeGrid{{}, arrivals}" } else { "Grid{}" };
    let source = [include_str!("../gpu/threads.cuh"), "#line 1\n", source].concat();
    wrapper.program(&source, "u64* arrivals", &format!("::body(::threads::{grid}{})", wrapper.arguments))
}

/// The slots of the uses that have views.
pub(super) fn views(uses: &[Use<'_>], slots: &mut dyn Iterator<Item = Slot>) -> Vec<Slot> {
    uses.iter().zip(slots).filter(|(used, _)| used.element.is_some()).map(|(_, slot)| slot).collect()
}

/// # Safety
/// The kernel must have been written for these arguments, and keep to its views.
pub(super) unsafe fn launch<T>(
    stream: &Stream,
    kernel: Kernel,
    launch: Launch,
    first: &T,
    views: &[Slot],
    values: &dyn Arguments,
) -> Result<()> {
    let mut all = Vec::from_iter([Argument::of(first)].into_iter().chain(views.iter().map(Argument::of)));
    values.list(&mut all);
    // SAFETY: passed on.
    unsafe { stream.launch_listed(kernel, launch, &all) }
}

impl<'env, A: Accesses> Task<'_, 'env, A> {
    /// Calls a CUDA C++ function on each thread of a grid, as CUDASTF's `launch` does. The source is compiled once, and defines:
    ///
    /// ```cpp
    /// __device__ void body(threads::Grid all, View<const float> x, View<float> y, float a) {
    ///   for (size_t i = all.rank(); i < y.size(); i += all.size()) y[i] += a * x[i];
    /// }
    /// ```
    ///
    /// That takes the threads, a view for each access to data, and then the `values`. `all.inner()` is the thread's `threads::Block`, and
    /// `inner()` of that is its `threads::Warp`. Each has `rank()`, `size()` and the barrier `sync()`. The whole grid has a barrier only in a
    /// cooperative launch, whose body takes a `threads::CooperativeGrid`. What is relaxed or reduced is one part for all threads.
    ///
    /// # Safety
    /// The body must stay within its views, and its threads must not race.
    pub unsafe fn launch_cuda(
        self,
        gpu: usize,
        grid: Launch,
        source: &str,
        values: impl Arguments + Send + 'env,
    ) -> Result<()> {
        let program = launch_program(source, grid.is_cooperative, &self.uses(), &values);
        let kernel = Kernel::load(gpu, &program, NAME).map_err(|error| error.in_task(&self.name))?;
        let (arrivals, device) = (
            grid.is_cooperative.then(|| self.context.empty::<u64>("barrier", 1).write()),
            Gpu::get(gpu)?.device,
        );
        let mut request = Request::new(self.name.clone(), Place::Gpu(gpu), self.uses());
        arrivals.iter().for_each(|arrivals| arrivals.declare(&mut request.uses));
        self.context.submit(&request, |slots| {
            let mut views = views(&request.uses, slots);
            let arrivals = views.pop_if(|_| grid.is_cooperative).map(|slot| slot.address);
            Box::new(move |stream| {
                // SAFETY: the task has the counter, the kernel was written for these arguments, and the caller vouches for the body.
                unsafe {
                    let clear = |at| {
                        tutti_hal::Stream::from_raw(stream).zero(device, DevicePtr::new(at), size_of::<u64>())
                    };
                    arrivals.map(clear).transpose()?;
                    Ok(launch(
                        &Stream::new(stream, gpu),
                        kernel,
                        grid,
                        &arrivals.unwrap_or(0),
                        &views,
                        &values,
                    )?)
                }
            })
        })
    }
}

#[cfg(test)]
#[test]
fn a_loop_compiles_only_if_it_keeps_to_its_modes_and_types() {
    #[derive(Clone, Copy)]
    struct Pair(#[expect(dead_code, reason = "only its size is used")] [u32; 2]);
    // SAFETY: it is plain data.
    unsafe impl crate::Element for Pair {}

    let source = "struct Pair { int at[2]; };
        __device__ void body(size_t i, size_t j, View<const Pair> x, View<float> y, View<double> sum, View<int> bins, float a) {
          y(i, j) = a * x[i].at[0], sum[0] += y(i, j), ++bins[j % 4];
        }";
    let compiled = crate::Context::run(|flow| {
        let x = flow.empty::<Pair>("x", 3);
        let y = flow.empty::<f32>("y", [3, 3]);
        let sum = flow.empty::<f64>("sum", 1);
        let bins = flow.empty::<i32>("bins", 4);
        let task = flow.task(
            "",
            (
                x.read(),
                flow.token("").write(),
                y.write(),
                sum.reduce(crate::Op::Sum),
                bins.relaxed(crate::Op::Sum),
            ),
        );
        let compile = |source: &str| {
            tutti_gpu::compile_program(90, &Kernel::program(&loop_program(source, 2, &task.uses(), &1f32)))
        };
        Ok([source, &source.replace("const Pair", "Pair"), &source.replace("at[2]", "at[3]")].map(compile))
    });
    let [right, writes, wider] = compiled.unwrap().map(|outcome| outcome.map_err(|error| error.to_string()));
    assert!(right.unwrap() > 1000);
    assert!(
        writes.unwrap_err().contains("View<const Pair>")
            && wider.unwrap_err().contains("Pair has 8 bytes in Rust")
    );
}

#[cfg(test)]
#[test]
fn only_a_cooperative_launch_has_a_barrier_for_all() {
    let source = "__device__ void body(threads::CooperativeGrid all, bf16 value, TeamHandle team) { all.inner().inner().sync(), all.sync(); }";
    struct Values;
    impl Arguments for Values {
        fn list(&self, all: &mut Vec<Argument>) {
            let team = Argument {
                rust_type: "TeamHandle",
                bytes: size_of::<tutti::raw::TeamHandle>(),
                at: std::ptr::null(),
            };
            all.extend([Argument::of(&tutti::half::bf16::ONE), team]);
        }
    }
    let compile = |is_cooperative| {
        tutti_gpu::compile_program(
            90,
            &Kernel::program(&launch_program(source, is_cooperative, &[], &Values)),
        )
    };
    assert!(
        compile(true).unwrap() > 1000 && compile(false).unwrap_err().to_string().contains("threads::Grid")
    );
}
