//! Tasks and operators that run at any place.

use std::sync::{Condvar, Mutex};
use std::time::Duration;

use tutti_flow::{Accesses, Arguments, Grid, Indices, Stream, ViewMut};
use tutti_flow::{Context, Data, ErrorKind, Kernel, Place, Read, Reducer, Relaxed, Result, View, Write};

/// One source for all, since the stand-in is slow to compile each.
const KERNELS: &str = r#"
using Word = unsigned;
#define EACH(view) for (size_t at = threadIdx.x; at < view.size(); at += blockDim.x)
extern "C" __global__ void stir(View<Word> target, bool keeps, Word salt) { EACH(target) target[at] = (keeps ? target[at] * 31 : 0) + salt * (at + 1); }
extern "C" __global__ void blend(View<Word> target, View<const Word> source) { EACH(target) target[at] = target[at] * 17 + source[at % source.size()]; }
extern "C" __global__ void set(View<Word> target, Word bits) { EACH(target) target[at] = bits; }
extern "C" __global__ void decrement(View<Word> count) { --count[0]; }
extern "C" __global__ void copy(unsigned char* to, const unsigned char* from, size_t bytes) { for (size_t at = 0; at < bytes; ++at) to[at] = from[at]; }
extern "C" __global__ void compose(View<Word> left, View<const Word> right) {
  EACH(left) left[at] = (left[at] >> 16) * (right[at] >> 16) << 16 | (left[at] * (right[at] >> 16) + right[at]) & 0xffff;
}"#;

pub(crate) fn kernel(gpu: usize, name: &str) -> Result<Kernel> {
    Kernel::load(gpu, KERNELS, name)
}

pub(crate) fn is_stand_in() -> bool {
    tutti::gpus().is_ok_and(|gpus| gpus[0].name == "stand-in")
}

/// A word is the map x -> high * x + low on 16 bits. Composing those is associative, and does not commute.
pub(crate) fn compose(left: u32, right: u32) -> u32 {
    ((left >> 16) * (right >> 16)) << 16 | left.wrapping_mul(right >> 16).wrapping_add(right) & 0xffff
}

pub(crate) const NO_MAP: u32 = 1 << 16;

pub(crate) fn composing() -> Reducer<u32> {
    let on_host = Reducer::new("compose").on_host(
        |parts| parts.fill(NO_MAP),
        |left, right| left.iter_mut().zip(right).for_each(|(left, right)| *left = compose(*left, *right)),
    );
    // SAFETY: these are the kernels' arguments.
    unsafe {
        on_host.on_stream(
            |stream, parts| stream.launch(kernel(stream.gpu(), "set")?, 1, 4, (&parts, NO_MAP)),
            |stream, left, right| stream.launch(kernel(stream.gpu(), "compose")?, 1, 4, (&left, &right)),
        )
    }
}

/// What [`mix`] does.
pub(crate) fn mixed<'a>(
    target: &mut [u32],
    keeps: bool,
    salt: u32,
    sources: impl Iterator<Item = &'a [u32]>,
) {
    for (at, word) in target.iter_mut().enumerate() {
        *word = (u32::from(keeps) * 31).wrapping_mul(*word).wrapping_add(salt.wrapping_mul(at as u32 + 1));
    }
    for source in sources {
        target
            .iter_mut()
            .zip(source.iter().cycle())
            .for_each(|(word, other)| *word = word.wrapping_mul(17).wrapping_add(*other));
    }
}

pub(crate) enum Target {
    Whole(Write<u32>),
    Part(Relaxed<u32>),
}

/// Gives the target a value that depends on each element's position and on the sources, and if it `keeps` that, on its own.
/// With no place, it runs on any GPU.
pub(crate) fn mix(
    flow: &Context<'_>,
    place: impl Into<Option<Place>>,
    target: Target,
    keeps: bool,
    salt: u32,
    sources: Vec<Read<u32>>,
) -> Result<()> {
    let on_host = move |(mut target, sources): (ViewMut<'_, u32>, Vec<View<'_, u32>>)| {
        let (mut values, sources) = (target.to_vec(), Vec::from_iter(sources.iter().map(View::to_vec)));
        mixed(&mut values, keeps, salt, sources.iter().map(Vec::as_slice));
        let [_, rows, columns] = target.shape();
        for (at, value) in values.into_iter().enumerate() {
            *target.at_mut([at / columns / rows, at / columns % rows, at % columns]) = value;
        }
    };
    // SAFETY: these are the kernels' arguments.
    let on_gpu =
        move |stream: &Stream, (target, sources): (ViewMut<'_, u32, Stream>, Vec<View<'_, u32, Stream>>)| unsafe {
            stream.launch(kernel(stream.gpu(), "stir")?, 1, 4, (&target, keeps, salt))?;
            sources
                .iter()
                .try_for_each(|source| stream.launch(kernel(stream.gpu(), "blend")?, 1, 4, (&target, source)))
        };
    let place = place.into();
    if let Some(Place::Gpu(gpu)) = place {
        // Loading one waits for the GPU's kernels, so it should not be left to a task that follows a collective.
        kernel(gpu, "stir").and(kernel(gpu, "blend"))?;
    }
    macro_rules! submit {
        ($target:expr) => {{
            let task = flow.task("mix", ($target, sources));
            match place {
                Some(Place::Host) => task.on_host(on_host),
                Some(Place::Gpu(gpu)) => task.on_gpu(gpu, on_gpu),
                None => task.on_any_gpu(on_gpu),
            }
        }};
    }
    match target {
        Target::Whole(target) => submit!(target),
        Target::Part(target) => submit!(target),
    }
}

pub(crate) fn decrement(flow: &Context<'_>, place: Place, count: &Data<u32>) -> Result<()> {
    let task = flow.task("decrement", count.read_write());
    match place {
        Place::Host => task.on_host(|mut count| count[0] -= 1),
        // SAFETY: this is the kernel's argument.
        Place::Gpu(gpu) => task.on_gpu(gpu, move |stream, count| unsafe {
            stream.launch(kernel(gpu, "decrement")?, 1, 1, &count)
        }),
    }
}

/// The host alone, or it and all GPUs.
pub(crate) fn places_beside(place: Place) -> Vec<Place> {
    let gpus = if place == Place::Host { 0 } else { tutti::gpus().map_or(0, |gpus| gpus.len()) };
    [Place::Host].into_iter().chain((0..gpus).map(Place::Gpu)).collect()
}

/// A loop at one place. The source must keep to the rules of a grid.
pub(crate) fn each<'env, A: Accesses, I: Indices>(
    task: tutti_flow::Task<'_, 'env, A>,
    place: Place,
    indices: I,
    body: impl Fn(I::Index, A::Items<'_>) + Send + Sync + 'env,
    (source, values): (&str, impl Arguments + Send + 'env),
) -> Result<()> {
    // SAFETY: each caller's source does what its closure does.
    unsafe { task.parallel_for_on(&Grid::new([place]), indices, body, source, values) }
}

/// The spans of a context's trace.
pub(crate) fn spans(flow: &Context<'_>) -> Result<Vec<serde_json::Value>> {
    let trace: serde_json::Value = serde_json::from_str(&flow.trace()?).unwrap();
    Ok(trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X").cloned().collect())
}

/// The bytes that have been copied so far.
pub(crate) fn copied(flow: &Context<'_>) -> Result<usize> {
    let bytes = |span: &serde_json::Value| span["name"].as_str()?.split(' ').nth(1)?.parse::<usize>().ok();
    Ok(spans(flow)?.iter().filter(|span| span["cat"] == "copy").filter_map(bytes).sum())
}

/// Sets element `i` to `salt * (i + 1)`.
pub(crate) fn write(flow: &Context<'_>, place: Place, data: &Data<u32>, salt: u32) -> Result<()> {
    mix(flow, place, Target::Whole(data.write()), false, salt, Vec::new())
}

/// Sets the target to the source.
pub(crate) fn copy(flow: &Context<'_>, place: Place, target: &Data<u32>, source: &Data<u32>) -> Result<()> {
    mix(flow, place, Target::Whole(target.write()), false, 0, vec![source.read()])
}

/// A task that enqueues nothing.
pub(crate) fn call<'env, R: tutti_flow::Outcome>(
    task: tutti_flow::Task<'_, 'env, impl tutti_flow::Accesses>,
    place: Place,
    mut body: impl FnMut() -> R + Send + 'env,
) -> Result<()> {
    match place {
        Place::Host => task.on_host(move |_| body()),
        Place::Gpu(gpu) => task.on_gpu(gpu, move |_, _| body()),
    }
}

#[track_caller]
pub(crate) fn assert_error<T>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let error = outcome.err().expect("it should have failed");
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

/// Where tasks show that they run at the same time.
#[derive(Default)]
pub(crate) struct Meeting(Mutex<usize>, Condvar);

impl Meeting {
    /// Comes, and waits until so many have. Only a hang takes as long as its limit.
    pub(crate) fn attend(&self, all: usize) {
        let mut come = self.0.lock().unwrap();
        *come += 1;
        self.1.notify_all();
        let (come, _) = self.1.wait_timeout_while(come, Duration::from_secs(60), |come| *come < all).unwrap();
        assert!(*come >= all, "only {come} of {all} came");
    }
}
