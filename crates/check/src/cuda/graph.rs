//! Capturing and replaying a stream's work.

use std::ptr::null_mut;

use anyhow::{Context as _, Result};
use cudarc::driver::sys;

use super::Stream;
use crate::hip::{KernelNode, hip, is_amd};

pub struct Graph {
    raw: sys::CUgraphExec,
    pub kernels: usize,
    /// The thread blocks of its largest kernel.
    pub blocks: u32,
}

impl Stream {
    /// The capture is relaxed, as other threads use the driver meanwhile.
    pub fn begin_capture(&self) -> Result<()> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is never destroyed.
        unsafe { driver!(cuStreamBeginCapture_v2 | hipStreamBeginCapture(self.entered()?, mode)) }
    }

    /// This allocates and uploads, so no collective may be in flight.
    pub fn end_capture(&self) -> Result<Graph> {
        let stream = self.entered()?;
        let mut captured = null_mut();
        let mut graph = null_mut();
        let mut nodes = 0;
        let (mut kernels, mut blocks) = (0, 0);
        // SAFETY: each call gets the handle that the one before made; an instance outlives its template.
        unsafe {
            driver!(cuStreamEndCapture | hipStreamEndCapture(stream, &mut captured))?;
            driver!(cuGraphInstantiateWithFlags | hipGraphInstantiateWithFlags(&mut graph, captured, 0u64))?;
            driver!(
                cuGraphGetNodes | hipGraphGetNodes(captured, null_mut::<sys::CUgraphNode>(), &mut nodes)
            )?;
            let mut all = vec![null_mut(); nodes];
            (nodes > 0)
                .then(|| driver!(cuGraphGetNodes | hipGraphGetNodes(captured, all.as_mut_ptr(), &mut nodes)))
                .transpose()?;
            for node in all {
                // Other kinds of node leave the zeros.
                let (mut of_cuda, mut of_hip) =
                    (std::mem::zeroed::<sys::CUDA_KERNEL_NODE_PARAMS>(), KernelNode::default());
                let is_kernel = if is_amd() {
                    hip!(hipGraphKernelNodeGetParams(node, &mut of_hip)).is_ok()
                } else {
                    // compute-sanitizer would count a refusal as an error.
                    let mut kind = sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY;
                    driver!(cuGraphNodeGetType(node, &mut kind))?;
                    kind == sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL
                        && driver!(cuGraphKernelNodeGetParams_v2(node, &mut of_cuda)).is_ok()
                };
                kernels += usize::from(is_kernel);
                blocks = blocks.max(of_cuda.gridDimX * of_cuda.gridDimY + of_hip.grid[0] * of_hip.grid[1]);
            }
            driver!(cuGraphDestroy | hipGraphDestroy(captured))?;
            driver!(cuGraphUpload | hipGraphUpload(graph, stream))?;
        }
        Ok(Graph { raw: graph, kernels, blocks })
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: the graph lives until `destroy` takes it, and the buffers that it names outlive all calls.
        unsafe { driver!(cuGraphLaunch | hipGraphLaunch(graph.raw, self.entered()?)) }
    }

    /// This frees memory, so no collective may be in flight.
    pub fn destroy(&self, graph: Graph) -> Result<()> {
        self.context.enter()?;
        // SAFETY: the only handle to the graph is given up.
        unsafe { driver!(cuGraphExecDestroy | hipGraphExecDestroy(graph.raw)) }
    }
}
