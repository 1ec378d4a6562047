//! What a rank has for each capture that holds its calls, and the order of its graphs.
//!
//! CUDA does not lock a capture, so nothing that one uses may be touched by another thread until it ends. Nothing tells when
//! that is, so each capture has events of its own, which its graph keeps.
//!
//! Graphs run in the order that the host launches them, among the eager calls and whatever their streams. A graph waits for one
//! event before the rank's first call in it, and records that event after the last. From the first capture on, eager calls do too.

use std::sync::Arc;

use tutti_base::Result;
use tutti_hal::{Capture, Device, Event, PrivateStream, RecordNode, Stream};

use crate::GpuRank;
use crate::launch::LastEvent;

/// The captures that a rank's calls may take turns in.
const OPEN_CAPTURES: usize = 16;

#[derive(Default)]
pub(crate) struct Captures {
    /// The one that the rank is in, or was in last, comes last.
    recent: Vec<InCapture>,
    /// The event that orders graphs, unless that is left to the user.
    order: Option<Event>,
}

struct InCapture {
    capture_id: u64,
    last_event: LastEvent,
    /// The addresses of the windows and exports that its graph keeps.
    kept: Vec<usize>,
    /// Records the event that orders graphs, after the rank's last call so far.
    end: Option<RecordNode>,
}

impl Captures {
    pub(crate) fn is_empty(&self) -> bool {
        self.recent.is_empty()
    }

    /// What follows the rank's calls so far, replayed ones too, if anything does.
    pub(crate) fn order(&self) -> Option<Event> {
        self.order.clone()
    }

    /// That of the capture that was entered last.
    pub(crate) fn last_event(&mut self) -> Option<&mut LastEvent> {
        self.recent.last_mut().map(|current| &mut current.last_event)
    }

    /// Makes a capture the present one. Its graph keeps all of the rank that its kernels use, so that no replay can outlive that.
    /// `eager` follows the rank's eager calls so far.
    pub(crate) fn enter(&mut self, rank: &GpuRank, capture: Capture, eager: Option<Event>) -> Result<()> {
        if let Some(at) = self.recent.iter().position(|known| known.capture_id == capture.id) {
            self.recent[at..].rotate_left(1);
            return Ok(());
        }
        if rank.orders_replays && self.order.is_none() {
            self.order = Some(event_behind(rank.device, eager)?);
        }
        let last_event = LastEvent::new(rank.device)?;
        let kept = (rank.shared.clone(), rank.graphs.clone(), last_event.events.clone());
        capture.keep(rank.device, Arc::new(kept))?;
        // CUDA may run graphs that keep something one after the other, if two threads launch them at once on unused streams.
        if rank.colocated().ranks.len() > 1 {
            rank.control().statuses()[rank.rank].require_timeout();
        }
        if self.recent.len() == OPEN_CAPTURES {
            self.recent.remove(0);
        }
        self.recent.push(InCapture { capture_id: capture.id, last_event, kept: Vec::new(), end: None });
        Ok(())
    }

    /// Has the graph of the present capture keep a window or an export.
    pub(crate) fn keep<T: Send + Sync + 'static>(
        &mut self,
        device: &Device,
        capture: Capture,
        memory: Arc<T>,
    ) -> Result<()> {
        let address = Arc::as_ptr(&memory).addr();
        match self.recent.last_mut() {
            Some(current) if !current.kept.contains(&address) => {
                current.kept.push(address);
                capture.keep(device, memory)
            }
            _ => Ok(()),
        }
    }

    /// If the stream is capturing, that capture must be the present one.
    #[inline]
    pub(crate) fn begin_call(&mut self, stream: Stream, capture: Option<Capture>) -> Result<()> {
        let Some(order) = &self.order else { return Ok(()) };
        match capture.zip(self.recent.last_mut()) {
            None => stream.wait(order)?,
            Some((capture, current)) if current.end.is_none() => {
                current.end = Some(capture.wait_and_record(stream, order)?);
            }
            Some(_) => {}
        }
        Ok(())
    }

    /// The stream must follow the call.
    #[inline]
    pub(crate) fn end_call(&mut self, device: &Device, stream: Stream, is_captured: bool) -> Result<()> {
        if !is_captured {
            return self.order.as_ref().map_or(Ok(()), |order| order.record(stream));
        }
        let end = self.recent.last_mut().and_then(|current| current.end.as_mut());
        end.map_or(Ok(()), |end| end.move_behind(device, stream))
    }
}

/// A new event that passes no earlier than another.
fn event_behind(device: &'static Device, earlier: Option<Event>) -> Result<Event> {
    let _current = device.enter_beside_captures()?;
    let event = Event::new(device)?;
    if let Some(earlier) = earlier.filter(|earlier| earlier.is_done() != Ok(true)) {
        let stream = PrivateStream::new(device)?;
        stream.handle().wait(&earlier)?;
        event.record(stream.handle())?;
    }
    Ok(event)
}
