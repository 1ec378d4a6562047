//! Adapters for events, which in HIP go wrong around captures.
//!
//! HIP takes an event for captured if the stream that last recorded it is capturing *now*. Asking whether it has passed then spoils
//! that capture, and no stream may wait for it. Only a graph's node still may.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::ptr::{null, null_mut, with_exposed_provenance_mut};
use std::sync::Mutex;

use tutti_base::sync::lock;

use super::RUNTIME;
use super::adapters::forget_error;
use crate::cuda::{Handle, NOT_READY, NOT_SUPPORTED};

/// For each event, the stream that last recorded it, unless that was the default one or was capturing.
static RECORDED_ON: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// HIP refuses a stream that has been destroyed, and that is not capturing.
fn is_capturing(stream: Handle) -> bool {
    let mut status = 0;
    // SAFETY: it writes one integer.
    let code =
        RUNTIME.get().map(|runtime| unsafe { (runtime.hipStreamIsCapturing)(stream, &raw mut status) });
    if code != Some(0) {
        forget_error();
    }
    status != 0
}

fn seems_captured(event: Handle) -> bool {
    let stream = lock(&RECORDED_ON).get(&event.addr()).copied();
    stream.is_some_and(|stream| is_capturing(with_exposed_provenance_mut(stream)))
}

adapters! {
    fn record_event(event: Handle, stream: Handle) {
        hip!(hipEventRecord(event, stream));
        if stream.is_null() || is_capturing(stream) {
            lock(&RECORDED_ON).remove(&event.addr());
        } else {
            lock(&RECORDED_ON).insert(event.addr(), stream.expose_provenance());
        }
    }

    fn destroy_event(event: Handle) {
        lock(&RECORDED_ON).remove(&event.addr());
        hip!(hipEventDestroy(event));
    }

    /// One that seems captured counts as under way until that capture has ended.
    fn query_event(event: Handle) {
        if seems_captured(event) {
            return NOT_READY;
        }
        hip!(hipEventQuery(event));
    }

    fn wait_for_event(stream: Handle, event: Handle, is_external: c_uint) {
        if is_external != 0 {
            return wait_in_capture(stream, event);
        }
        if seems_captured(event) {
            return wait_by_graph(stream, event);
        }
        hip!(hipStreamWaitEvent(stream, event, 0));
    }

    /// Before ROCm 7, a capture cannot wait for an event outside it but by a node that is added by hand.
    fn wait_in_capture(stream: Handle, event: Handle) {
        const REPLACE: c_uint = 1;
        let (mut status, mut graph, mut last, mut count, mut node) = (0, null_mut(), null::<Handle>(), 0, null_mut());
        hip!(hipStreamGetCaptureInfo_v2(stream, &raw mut status, null_mut(), &raw mut graph, (&raw mut last).cast(), &raw mut count));
        hip!(hipGraphAddEventWaitNode(&raw mut node, graph, if count == 0 { null() } else { last }, count, event));
        hip!(hipStreamUpdateCaptureDependencies(stream, &raw const node, 1, REPLACE));
    }

    fn wait_by_graph(stream: Handle, event: Handle) {
        let (mut graph, mut node, mut executable) = (null_mut(), null_mut(), null_mut());
        hip!(hipGraphCreate(&raw mut graph, 0));
        hip!(hipGraphAddEventWaitNode(&raw mut node, graph, null(), 0, event));
        hip!(hipGraphInstantiateWithFlags(&raw mut executable, graph, 0));
        hip!(hipGraphLaunch(executable, stream));
        hip!(hipGraphExecDestroy(executable));
        hip!(hipGraphDestroy(graph));
    }
}
