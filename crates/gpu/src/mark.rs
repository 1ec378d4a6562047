//! A point on a stream, by which the host learns that a call has completed.

use std::sync::Arc;
use std::time::Duration;

use tutti_base::wait::Backoff;
use tutti_base::{Error, Result};
use tutti_control::node::Control;
use tutti_hal::{Capture, Device, Event, Stream};

use crate::GpuRank;

#[derive(Clone)]
pub struct StreamMark {
    event: Event,
    device: &'static Device,
    control: Arc<Control>,
    rank: usize,
}

impl GpuRank {
    /// Marks the present end of a stream.
    pub fn mark(&self, stream: Stream) -> Result<StreamMark> {
        let _current = self.device.enter()?;
        if Capture::of(self.device, stream)?.is_some() {
            return Err(Error::usage("a call that is captured in a graph has no request"));
        }
        let event = Event::new(self.device)?;
        event.record(stream)?;
        Ok(StreamMark {
            event,
            device: self.device,
            control: self.shared.node_group.control.clone(),
            rank: self.rank,
        })
    }
}

impl StreamMark {
    /// How the calls before it have gone, if they are over.
    pub fn test(&self) -> Option<Result<()>> {
        let is_done = self.device.enter_beside_captures().and_then(|_current| self.event.is_done());
        is_done
            .map(|is_done| is_done.then_some(()))
            .transpose()
            .map(|outcome| self.control.check().and(outcome))
    }

    /// The monitor bounds this wait, as far as our own kernels hold it up.
    pub fn wait(&self) -> Result<()> {
        let mut outcome = None;
        Backoff::default().until(Duration::MAX, || {
            self.control.heed_interrupt(self.rank);
            outcome = self.test();
            outcome.is_some()
        });
        outcome.unwrap_or(Ok(()))
    }
}
