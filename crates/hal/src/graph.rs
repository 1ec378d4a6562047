//! Captures and graphs.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use tutti_base::{Error, Result};

use crate::cuda::{ConditionalParameters, Handle, cuda};
use crate::{Device, Event, Stream};

/// The mode of our own captures, which no thread's other calls spoil.
const RELAXED: i32 = 2;

/// A capture in progress.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Capture {
    pub id: u64,
    graph: Handle,
}

impl Capture {
    #[inline]
    pub fn of(device: &Device, stream: Stream) -> Result<Option<Self>> {
        let mut status = 0;
        let mut id = 0;
        let mut graph = null_mut();
        let nodes = null_mut();
        let edges = null_mut();
        let count = null_mut();
        // SAFETY: the stream is live, and each pointer is to one value or null.
        unsafe {
            cuda!(
                device.driver,
                cuStreamGetCaptureInfo_v3(
                    stream.raw(),
                    &raw mut status,
                    &raw mut id,
                    &raw mut graph,
                    nodes,
                    edges,
                    count
                )
            )?;
        }
        match status {
            0 | 1 => Ok((status == 1).then_some(Self { id, graph })),
            _ => Err(Error::usage("the stream's capture has been invalidated; end it and capture again")),
        }
    }

    /// The nodes that a capturing stream's next work would follow.
    fn last_nodes(device: &Device, stream: Stream) -> Result<Vec<usize>> {
        let mut status = 0;
        let mut nodes = null::<usize>();
        let mut edges = null::<c_void>();
        let mut count = 0;
        // SAFETY: the stream is live, each pointer is to one value or null, and the list has `count` handles.
        unsafe {
            let lists = ((&raw mut nodes).cast(), (&raw mut edges).cast());
            cuda!(
                device.driver,
                cuStreamGetCaptureInfo_v3(
                    stream.raw(),
                    &raw mut status,
                    null_mut(),
                    null_mut(),
                    lists.0,
                    lists.1,
                    &raw mut count
                )
            )?;
            Ok(if count == 0 { Vec::new() } else { std::slice::from_raw_parts(nodes, count).to_vec() })
        }
    }

    /// Has each replay wait for an event before the later work of a stream of this capture, and record it at the node that
    /// is returned. No stream follows that node.
    pub fn wait_and_record(self, stream: Stream, event: &Event) -> Result<RecordNode> {
        const EXTERNAL: u32 = 1;
        let device = event.device();
        self.keep(device, Arc::new(event.clone()))?;
        let mut node = null_mut();
        // SAFETY: the graph lives while it is being captured, and keeps the event. The second call writes one handle.
        unsafe {
            cuda!(device.driver, cuStreamWaitEvent(stream.raw(), event.raw(), EXTERNAL))?;
            cuda!(device.driver, cuGraphAddEventRecordNode(&raw mut node, self.graph, null(), 0, event.raw()))
        }?;
        Ok(RecordNode {
            graph: self.graph.expose_provenance(),
            node: node.expose_provenance(),
            behind: Vec::new(),
        })
    }

    /// Keeps `owner` for as long as the graph, or anything instantiated from it, lives.
    pub fn keep<T: Send + Sync + 'static>(self, device: &Device, owner: Arc<T>) -> Result<()> {
        /// The driver runs this on its own thread, where CUDA must not be called.
        unsafe extern "C" fn release<T: Send + Sync + 'static>(owner: *mut c_void) {
            // SAFETY: this is the reference that `keep` gave away, and the driver calls once.
            if let Some(last) = Arc::into_inner(unsafe { Arc::from_raw(owner.cast::<T>()) }) {
                let last = std::mem::ManuallyDrop::new(last);
                let _ =
                    std::thread::Builder::new().spawn(move || drop(std::mem::ManuallyDrop::into_inner(last)));
            }
        }
        const NO_DESTRUCTOR_SYNC: u32 = 1;
        const MOVE: u32 = 1;
        let mut object = null_mut();
        let owner = Arc::into_raw(owner).cast_mut().cast();
        // SAFETY: the graph lives while it is being captured, and takes over the object's one reference.
        unsafe {
            cuda!(
                device.driver,
                cuUserObjectCreate(&raw mut object, owner, release::<T>, 1, NO_DESTRUCTOR_SYNC)
            )?;
            cuda!(device.driver, cuGraphRetainUserObject(self.graph, object, 1, MOVE))
        }
    }
}

/// A graph's node that records an event.
pub struct RecordNode {
    graph: usize,
    node: usize,
    behind: Vec<usize>,
}

impl RecordNode {
    /// Makes it follow the work so far of a stream that is capturing its graph.
    pub fn move_behind(&mut self, device: &Device, stream: Stream) -> Result<()> {
        // SAFETY: the stream is live, so its graph and that graph's nodes are.
        unsafe {
            let last = Capture::last_nodes(device, stream)?;
            let graph = self.graph as Handle;
            // The old edges would only slow the graph. One that allocates or frees must keep them, and they are not tried again.
            let remove =
                |old: &usize| (device.driver.cuGraphRemoveDependencies_v2)(graph, old, &self.node, null(), 1);
            self.behind.extract_if(.., |old| !last.contains(old)).for_each(|old| _ = remove(&old));
            for new in last {
                if self.behind.contains(&new) {
                    continue;
                }
                cuda!(device.driver, cuGraphAddDependencies_v2(graph, &new, &self.node, null(), 1))?;
                self.behind.push(new);
            }
        }
        Ok(())
    }
}

/// The value that a conditional node tests. A kernel sets it by `cudaGraphSetConditional`.
pub struct Condition {
    device: &'static Device,
    capture: Capture,
    pub handle: u64,
}

impl Condition {
    /// One for a node that will be added to a capturing stream, whose context is current.
    pub fn new(device: &'static Device, stream: Stream) -> Result<Self> {
        let capture =
            Capture::of(device, stream)?.ok_or_else(|| Error::usage("a conditional node needs a capture"))?;
        let mut handle = 0;
        // SAFETY: the graph lives while it is being captured, and the call writes one handle.
        unsafe {
            cuda!(
                device.driver,
                cuGraphConditionalHandleCreate(&raw mut handle, capture.graph, device.context, 0, 0)
            )
        }?;
        Ok(Self { device, capture, handle })
    }

    /// Adds the node to that stream. Its body is what `issue` adds to `origin`. That runs if the value is not 0, or if it `repeats`, while it is not.
    pub fn add_node<E: From<Error>>(
        self,
        stream: Stream,
        repeats: bool,
        origin: Stream,
        issue: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        const CONDITIONAL: i32 = 13;
        const REPLACE: u32 = 1;
        let Self { device: Device { driver, context, .. }, capture, handle } = self;
        let last = Capture::last_nodes(self.device, stream)?;
        let mut parameters = ConditionalParameters {
            node_type: [CONDITIONAL, 0, 0, 0],
            handle,
            kind: repeats.into(),
            bodies: 1,
            graphs: null(),
            context: *context,
            reserved: [0; 26],
        };
        let (mut node, mut body) = (null_mut(), null_mut());
        // SAFETY: the streams and the graph are live. The first call writes a handle, and points `graphs` at the body, which the node owns.
        unsafe {
            cuda!(
                driver,
                cuGraphAddNode_v2(
                    &raw mut node,
                    capture.graph,
                    last.as_ptr(),
                    null(),
                    last.len(),
                    &raw mut parameters
                )
            )?;
            cuda!(
                driver,
                cuStreamUpdateCaptureDependencies_v2(stream.raw(), &raw const node, null(), 1, REPLACE)
            )?;
            cuda!(
                driver,
                cuStreamBeginCaptureToGraph(origin.raw(), *parameters.graphs, null(), null(), 0, RELAXED)
            )?;
        }
        let issued = issue();
        // SAFETY: it writes one handle.
        let ended = unsafe { cuda!(driver, cuStreamEndCapture(origin.raw(), &raw mut body)) };
        issued.and_then(|()| Ok(ended?))
    }
}

/// An executable graph.
pub struct Graph {
    device: &'static Device,
    handle: usize,
}

impl Graph {
    /// Captures what `issue` adds to a stream, and to those that it joins to that.
    pub fn capture<E: From<Error>>(
        device: &'static Device,
        origin: Stream,
        issue: impl FnOnce() -> Result<(), E>,
    ) -> Result<Self, E> {
        let _current = device.enter()?;
        // SAFETY: the stream is live.
        unsafe { cuda!(device.driver, cuStreamBeginCapture_v2(origin.raw(), RELAXED)) }?;
        let issued = issue();
        let mut graph = null_mut();
        let mut executable = null_mut();
        // SAFETY: each call writes one handle, and the executable graph does not need its model.
        unsafe {
            let ended = cuda!(device.driver, cuStreamEndCapture(origin.raw(), &raw mut graph));
            let made = issued.and_then(|()| {
                Ok(ended.and_then(|()| {
                    cuda!(device.driver, cuGraphInstantiateWithFlags(&raw mut executable, graph, 0))
                })?)
            });
            if !graph.is_null() {
                (device.driver.cuGraphDestroy)(graph);
            }
            made.map(|()| Self { device, handle: executable.expose_provenance() })
        }
    }

    /// # Safety
    /// The memory that its work uses must be that work's until the stream is done with it.
    pub unsafe fn launch(&self, stream: Stream) -> Result<()> {
        // SAFETY: the graph and the stream are live.
        unsafe { cuda!(self.device.driver, cuGraphLaunch(self.handle as Handle, stream.raw())) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let _current = self.device.enter();
        // SAFETY: the graph is ours, and the driver keeps it until its launches are done.
        unsafe { (self.device.driver.cuGraphExecDestroy)(self.handle as Handle) };
    }
}
