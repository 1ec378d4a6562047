//! A CUDA graph, which is captured from steps that take streams just as eager ones do.

use std::ptr::null_mut;
use std::sync::Arc;

use tutti_hal::Condition;

use super::{Argument, Gpu, Kernel, Launch, Mark, RawStream, Role, Stream, StreamPool, retired};
use crate::{Few, Result};

/// An executable graph.
pub(crate) struct Graph(Option<tutti_hal::Graph>);

impl Graph {
    /// Captures what `issue` puts in the streams. Each step must follow the mark that it is given, or another step.
    pub(crate) fn capture(
        gpu: &'static Gpu,
        issue: impl FnOnce(&mut StreamPool, &Arc<Mark>) -> Result<()>,
    ) -> Result<Self> {
        let mut branches = Branches::new(gpu)?;
        let graph = tutti_hal::Graph::capture(gpu.device, branches.origin, || branches.fill(issue));
        graph.map(|graph| Self(Some(graph)))
    }

    /// # Safety
    /// The stream is of the graph's GPU, and follows all other uses of the memory that the graph uses.
    pub(crate) unsafe fn launch(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the stream is live, and its order makes the memory the graph's.
        Ok(self
            .0
            .iter()
            .try_for_each(|graph| unsafe { graph.launch(tutti_hal::Stream::from_raw(stream)) })?)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(retired::add);
    }
}

/// The streams of one capture.
pub(crate) struct Branches {
    streams: StreamPool,
    start: Arc<Mark>,
    origin: tutti_hal::Stream,
}

impl Branches {
    fn new(gpu: &'static Gpu) -> Result<Self> {
        let (mut streams, mut origin) = (StreamPool::for_a_capture(), null_mut());
        let start = streams.issue(gpu, Role::Work, Few::new(), |stream| origin = stream)?;
        // SAFETY: the pool keeps its stream.
        Ok(Self { streams, start, origin: unsafe { tutti_hal::Stream::from_raw(origin) } })
    }

    /// Joins all streams to the origin afterwards, even if `issue` fails.
    fn fill(&mut self, issue: impl FnOnce(&mut StreamPool, &Arc<Mark>) -> Result<()>) -> Result<()> {
        let issued = issue(&mut self.streams, &self.start);
        issued
            .and(self.streams.issue_in(self.start.stream, Role::Work, self.streams.ends(), |_| ()))
            .map(drop)
    }
}

/// How often a body runs, by some value. `decide.cuh` has the same numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum Control {
    /// Once, unless the value is 0.
    If,
    /// Until it is 0.
    While,
    /// As often as it says at the start.
    Repeat,
}

/// What a conditional node tests. Both addresses are of a `u32` on its GPU.
#[derive(Clone, Copy)]
pub(crate) struct Decision {
    pub(crate) gpu: &'static Gpu,
    pub(crate) control: Control,
    pub(crate) value: usize,
    /// It counts the repeats that are left.
    pub(crate) counter: usize,
}

impl Decision {
    /// Adds the node to a capturing stream, with what `issue` captures as its body. The result must outlast that stream's capture.
    ///
    /// # Safety
    /// The step must have both addresses.
    pub(crate) unsafe fn add_node(
        self,
        stream: RawStream,
        issue: impl FnOnce(&mut StreamPool, &Arc<Mark>) -> Result<()>,
    ) -> Result<Branches> {
        let Self { gpu, control, value, counter } = self;
        let kernel = Kernel::load(gpu.ordinal, include_str!("decide.cuh"), "tutti_decide")?;
        // SAFETY: the step's stream is live.
        let outer = unsafe { tutti_hal::Stream::from_raw(stream) };
        let condition = Condition::new(gpu.device, outer)?;
        let handle = condition.handle;
        let decide = |stream, is_first: bool| {
            let arguments = [
                Argument::of(&handle),
                Argument::of(&control),
                Argument::of(&is_first),
                Argument::of(&value),
                Argument::of(&counter),
            ];
            // SAFETY: these are the kernel's arguments.
            unsafe { Stream::new(stream, gpu.ordinal).launch_listed(kernel, Launch::new(1, 1), &arguments) }
        };
        decide(stream, true)?;
        let (mut body, repeats) = (Branches::new(gpu)?, control != Control::If);
        condition.add_node(outer, repeats, body.origin, || {
            body.fill(issue).and_then(|()| if repeats { decide(body.origin.raw(), false) } else { Ok(()) })
        })?;
        Ok(body)
    }
}

#[cfg(test)]
#[test]
fn the_deciding_kernel_compiles() {
    assert!(tutti_gpu::compile_program(90, &Kernel::program(include_str!("decide.cuh"))).unwrap() > 1000);
}
