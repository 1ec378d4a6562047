//! Streams: the caller's, and our own. Work is added to one while its context is current.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::time::Duration;

use bytemuck::Pod;
use tutti_base::op::{DevicePtr, Ptr};
use tutti_base::wait::Backoff;
use tutti_base::{Error, ErrorKind, Result};

use crate::cuda::{Copy3d, CopyEnd, Handle, cuda};
use crate::{Device, Event, driver};

/// A `CUstream` that is live.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stream(usize);

impl Stream {
    /// `CU_STREAM_PER_THREAD`.
    pub const PER_THREAD: Self = Self(2);

    /// # Safety
    /// The stream must be live for as long as this, or a copy of it, is used.
    #[inline]
    pub unsafe fn from_raw(raw: *mut c_void) -> Self {
        Self(raw.expose_provenance())
    }

    #[inline]
    pub fn raw(self) -> *mut c_void {
        self.0 as Handle
    }

    /// The ordinal of its GPU, for a first call that must attach that.
    pub fn device(self) -> Result<usize> {
        let driver = driver()?;
        let (mut status, mut ordinal) = (0, 0);
        // SAFETY: the stream is live, and each call writes one integer.
        unsafe {
            cuda!(
                driver,
                cuStreamGetCaptureInfo_v3(
                    self.raw(),
                    &raw mut status,
                    null_mut(),
                    null_mut(),
                    null_mut(),
                    null_mut(),
                    null_mut()
                )
            )?;
            if status != 0 {
                return Err(Error::usage(
                    "this rank has no GPU yet; call `attach` on all ranks before capturing",
                ));
            }
            cuda!(driver, cuStreamGetDevice(self.raw(), &raw mut ordinal)).map(|()| ordinal as usize)
        }
    }

    /// A name for it that, unlike its handle, is never reused. It must not be capturing.
    /// If it is not `known`, it is checked to be of the device's context.
    #[inline]
    pub fn id(self, device: &Device, known: Option<u64>) -> Result<u64> {
        let (mut id, mut context) = (0, device.context);
        // SAFETY: the stream is live, and each call writes one value.
        unsafe {
            cuda!(device.driver, cuStreamGetId(self.raw(), &raw mut id))?;
            if known != Some(id) {
                cuda!(device.driver, cuStreamGetCtx(self.raw(), &raw mut context))?;
            }
        }
        if context != device.context {
            let gpu = device.ordinal;
            return Err(Error::argument(format!(
                "the stream is not of this rank's GPU; make it in GPU {gpu}'s primary context"
            )));
        }
        Ok(id)
    }

    /// Orders its later work after the event.
    #[inline]
    pub fn wait(self, event: &Event) -> Result<()> {
        // SAFETY: the event and the stream are live.
        unsafe { cuda!(event.device().driver, cuStreamWaitEvent(self.raw(), event.raw(), 0)) }
    }

    pub fn is_idle(self, device: &Device) -> Result<bool> {
        // SAFETY: the stream is live.
        device.driver.is_ready("cuStreamQuery", unsafe { (device.driver.cuStreamQuery)(self.raw()) })
    }

    /// Waits inside the driver, with no timeout.
    pub fn synchronize(self, device: &Device) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { cuda!(device.driver, cuStreamSynchronize(self.raw())) }
    }

    /// Copies between any two kinds of memory, which the driver tells apart by their addresses.
    ///
    /// # Safety
    /// Both ranges must be the caller's until the stream has made the copy.
    pub unsafe fn copy(self, device: &Device, to: usize, from: usize, bytes: usize) -> Result<()> {
        // SAFETY: the stream is live, and the copy touches only those ranges.
        unsafe { cuda!(device.driver, cuMemcpyAsync(to, from, bytes, self.raw())) }
    }

    /// Copies rows of `width` bytes. Each end is the address of its first row, and the distance to the next.
    ///
    /// # Safety
    /// As for [`Self::copy`].
    pub unsafe fn copy_rows(
        self,
        device: &Device,
        to: [usize; 2],
        from: [usize; 2],
        width: usize,
        rows: usize,
    ) -> Result<()> {
        const UNIFIED: c_int = 4;
        const MOST_PITCH: usize = i32::MAX as usize;
        if rows == 1 || to[1].max(from[1]) > MOST_PITCH {
            // SAFETY: passed on.
            return (0..rows).try_for_each(|row| unsafe {
                self.copy(device, to[0] + row * to[1], from[0] + row * from[1], width)
            });
        }
        let [to, from] = [to, from].map(|[address, pitch]| CopyEnd {
            kind: UNIFIED,
            address,
            pitch,
            rows,
            ..CopyEnd::default()
        });
        // Unlike the call for two dimensions, this one takes any pitch within a GPU.
        // SAFETY: the stream is live, and the copy touches only those rows.
        unsafe {
            cuda!(
                device.driver,
                cuMemcpy3DAsync_v2(&Copy3d { from, to, extent: [width, rows, 1] }, self.raw())
            )
        }
    }

    /// # Safety
    /// The bytes must be the caller's to write until the stream has.
    pub unsafe fn zero(self, device: &Device, start: DevicePtr, bytes: usize) -> Result<()> {
        // SAFETY: the stream is live, and the fill touches only those bytes.
        unsafe { cuda!(device.driver, cuMemsetD8Async(start.addr(), 0, bytes, self.raw())) }
    }

    /// Holds it up until a 32-bit word is 1. The GPU is free for other processes meanwhile.
    ///
    /// # Safety
    /// The word must stay mapped until then.
    pub unsafe fn wait_for_word(self, device: &Device, word: DevicePtr) -> Result<()> {
        const EQUAL: u32 = 1;
        // SAFETY: the stream is live, and reads only the word.
        unsafe { cuda!(device.driver, cuStreamWaitValue32_v2(self.raw(), word.addr(), 1, EQUAL)) }
    }

    /// # Safety
    /// The 32-bit word must be the caller's to write until the stream has.
    pub unsafe fn clear_word(self, device: &Device, word: DevicePtr) -> Result<()> {
        // SAFETY: the stream is live, and writes only the word.
        unsafe { cuda!(device.driver, cuStreamWriteValue32_v2(self.raw(), word.addr(), 0, 0)) }
    }
}

/// A stream of our own, which waits for none of the caller's.
pub struct OwnStream {
    device: &'static Device,
    stream: Stream,
}

impl OwnStream {
    pub fn new(device: &'static Device) -> Result<Self> {
        Self::with_priority(device, 0)
    }

    /// One for work that never waits, and that a stream of the caller's may be waiting for.
    pub fn urgent(device: &'static Device) -> Result<Self> {
        Self::with_priority(device, c_int::MIN)
    }

    fn with_priority(device: &'static Device, priority: c_int) -> Result<Self> {
        const NON_BLOCKING: u32 = 1;
        let _current = device.enter_beside_captures()?;
        let mut handle = null_mut();
        // SAFETY: it writes one handle.
        unsafe { cuda!(device.driver, cuStreamCreateWithPriority(&raw mut handle, NON_BLOCKING, priority)) }?;
        Ok(Self { device, stream: Stream(handle.expose_provenance()) })
    }

    /// It must not be used once this is dropped.
    pub fn handle(&self) -> Stream {
        self.stream
    }

    /// # Safety
    /// The bytes must be the caller's to write until [`Self::finish`] succeeds.
    pub unsafe fn zero(&self, start: DevicePtr, bytes: usize) -> Result<()> {
        // SAFETY: passed on.
        unsafe { self.stream.zero(self.device, start, bytes) }
    }

    /// Sets `count` words that lie `stride` bytes apart.
    ///
    /// # Safety
    /// The words must be the caller's to write until [`Self::finish`] succeeds.
    pub unsafe fn set_words(&self, start: DevicePtr, stride: usize, count: usize, value: u32) -> Result<()> {
        // SAFETY: the stream is ours, and the fill touches only those bytes.
        unsafe {
            cuda!(
                self.device.driver,
                cuMemsetD2D32Async(start.addr(), stride, value, 1, count, self.stream.raw())
            )
        }
    }

    /// Waits for its work, and then reads a value that this has left on the GPU.
    pub fn read<T: Pod>(&self, from: DevicePtr, time: Duration) -> Result<T> {
        // The copy would wait inside the driver, with no timeout.
        self.finish(time)?;
        let _current = self.device.enter_beside_captures()?;
        let mut value = T::zeroed();
        // SAFETY: any bytes are a value, a copy to pageable memory is over when it returns, and a bad source is only an error.
        unsafe {
            self.stream.copy(self.device, (&raw mut value).expose_provenance(), from.addr(), size_of::<T>())
        }?;
        self.finish(time).map(|()| value)
    }

    /// Copies values to the GPU, and waits.
    ///
    /// # Safety
    /// Their place there must be the caller's to write.
    pub unsafe fn write<T: Pod>(&self, to: DevicePtr, values: &[T], time: Duration) -> Result<()> {
        let _current = self.device.enter_beside_captures()?;
        // SAFETY: passed on, and a copy has read pageable memory when it returns.
        unsafe {
            self.stream.copy(self.device, to.addr(), values.as_ptr().expose_provenance(), size_of_val(values))
        }?;
        self.finish(time)
    }

    pub fn finish(&self, time: Duration) -> Result<()> {
        let _current = self.device.enter_beside_captures()?;
        let is_done = Backoff::default().try_until(time, || self.stream.is_idle(self.device))?;
        if !is_done {
            return Err(Error::new(
                ErrorKind::Timeout,
                "the GPU did not get to a fill or a copy before the timeout",
            ));
        }
        Ok(())
    }
}

impl Drop for OwnStream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours.
        unsafe { (self.device.driver.cuStreamDestroy_v2)(self.stream.raw()) };
    }
}

/// A short-lived stream, whose context is current for as long as it lives.
pub struct PrivateStream {
    stream: OwnStream,
    _current: crate::device::Current,
}

impl PrivateStream {
    pub fn new(device: &'static Device) -> Result<Self> {
        Ok(Self { _current: device.enter_beside_captures()?, stream: OwnStream::new(device)? })
    }
}

impl std::ops::Deref for PrivateStream {
    type Target = OwnStream;

    fn deref(&self) -> &OwnStream {
        &self.stream
    }
}
