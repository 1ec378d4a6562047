//! A CUDA graph, which is captured from steps that take lanes just as eager ones do.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys;

use super::{Gpu, Lanes, Mark, RawStream, Role};
use crate::{Few, Result};

/// An executable graph.
pub(crate) struct Graph(&'static Gpu, usize);

impl Graph {
    /// Captures what `issue` puts in the lanes. Each step must follow the mark that it is given, or another step.
    pub(crate) fn capture(
        gpu: &'static Gpu,
        issue: impl FnOnce(&mut Lanes, &Arc<Mark>) -> Result<()>,
    ) -> Result<Self> {
        let (_current, mut lanes, mut origin) = (gpu.enter()?, Lanes::for_a_capture(), null_mut());
        let start = lanes.issue(gpu, Role::Work, Few::new(), |stream| origin = stream.cast())?;
        // In this mode, no thread's other calls spoil the capture.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is ours.
        unsafe { driver!(cuStreamBeginCapture_v2(origin, mode)) }?;
        let issued = issue(&mut lanes, &start);
        let joined = lanes.issue_in(start.lane, Role::Work, lanes.ends(), |_| ());

        let (mut graph, mut executable) = (null_mut(), null_mut());
        // SAFETY: each call writes one handle, and the executable graph does not need its model.
        unsafe {
            let ended = driver!(cuStreamEndCapture(origin, &raw mut graph));
            let made = issued.and(joined).and(ended);
            let made =
                made.and_then(|()| driver!(cuGraphInstantiateWithFlags(&raw mut executable, graph, 0)));
            if !graph.is_null() {
                sys::cuGraphDestroy(graph);
            }
            made.map(|()| Self(gpu, executable as usize))
        }
    }

    /// # Safety
    /// The stream is of the graph's GPU, and follows all other uses of the memory that the graph uses.
    pub(crate) unsafe fn launch(&self, stream: RawStream) -> Result<()> {
        // SAFETY: promised by the caller.
        unsafe { driver!(cuGraphLaunch(self.1 as _, stream.cast())) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let _current = self.0.enter();
        // SAFETY: the graph is ours, and the driver keeps it until its launches are done.
        unsafe { sys::cuGraphExecDestroy(self.1 as _) };
    }
}
