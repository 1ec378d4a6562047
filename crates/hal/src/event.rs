//! Events.

use std::ptr::null_mut;
use std::sync::Arc;

use tutti_base::Result;

use crate::cuda::{Handle, cuda};
use crate::{Device, Stream};

/// Clones are the same event, which lasts as long as any does.
#[derive(Clone)]
pub struct Event(Arc<Owned>);

struct Owned {
    device: &'static Device,
    handle: usize,
}

impl Event {
    pub fn new(device: &'static Device) -> Result<Self> {
        const DISABLE_TIMING: u32 = 2;
        Self::with_flags(device, DISABLE_TIMING)
    }

    /// One for [`Self::since`], which costs a stream more.
    pub fn timed(device: &'static Device) -> Result<Self> {
        Self::with_flags(device, 0)
    }

    fn with_flags(device: &'static Device, flags: u32) -> Result<Self> {
        let _current = device.enter_beside_captures()?;
        let mut handle = null_mut();
        // SAFETY: it writes one handle.
        unsafe { cuda!(device.driver, cuEventCreate(&raw mut handle, flags)) }?;
        Ok(Self(Arc::new(Owned { device, handle: handle.expose_provenance() })))
    }

    #[inline]
    pub(crate) fn device(&self) -> &'static Device {
        self.0.device
    }

    #[inline]
    pub(crate) fn raw(&self) -> Handle {
        self.0.handle as Handle
    }

    #[inline]
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    #[inline]
    pub fn record(&self, stream: Stream) -> Result<()> {
        // SAFETY: the event and the stream are live.
        unsafe { cuda!(self.device().driver, cuEventRecord(self.raw(), stream.raw())) }
    }

    /// The milliseconds between two timed events of one GPU, which are both done.
    pub fn since(&self, earlier: &Self) -> Result<f32> {
        let (_current, mut time) = (self.device().enter_beside_captures()?, 0.0);
        // SAFETY: the events are live, and it writes one number.
        unsafe {
            cuda!(self.device().driver, cuEventElapsedTime_v2(&raw mut time, earlier.raw(), self.raw()))
        }
        .map(|()| time)
    }

    pub fn is_done(&self) -> Result<bool> {
        let driver = self.device().driver;
        // SAFETY: the event is live.
        driver.is_ready("cuEventQuery", unsafe { (driver.cuEventQuery)(self.raw()) })
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the event is ours. The driver keeps it until pending work is done with it.
        unsafe { (self.device.driver.cuEventDestroy_v2)(self.handle as Handle) };
    }
}
