//! A request that carries its caller's promise, so that the engines which take it need none of their own.

use std::marker::PhantomData;
use std::ops::Deref;

use super::{DevicePtr, Direction, HostPtr, Operand, Ptr, Request};
use crate::os::memory::copy_shared;

/// A request whose buffers are lent, and are memory of the kind that `P` points to.
#[derive(Clone)]
pub struct Lent<P>(Request, PhantomData<P>);

pub type HostRequest = Lent<HostPtr>;
pub type DeviceRequest = Lent<DevicePtr>;

impl<P: Ptr> Lent<P> {
    /// # Safety
    /// Its buffers and its scalar must be such memory. Until every call that is made with it is over, nothing else may free or
    /// write them, or read its output. A transfer is over when its handle is complete, and a call in a graph after its last replay.
    #[inline]
    pub unsafe fn new(request: Request) -> Self {
        Self(request, PhantomData)
    }

    pub fn without_buffers(call: tutti_plan::Call) -> Self {
        Self(Request::new(call, 0..0, 0..0), PhantomData)
    }

    /// Gives up the promise.
    #[inline]
    pub fn into_request(self) -> Request {
        self.0
    }

    /// The start of its input, or of its output.
    #[inline(always)]
    pub fn start(&self, direction: Direction) -> P {
        P::new(self.buffer(direction).start)
    }
}

impl<P> Deref for Lent<P> {
    type Target = Request;

    #[inline(always)]
    fn deref(&self) -> &Request {
        &self.0
    }
}

impl HostRequest {
    /// A copy of a buffer that is a list of counts, so that what is checked is what is used, even if a peer writes the list.
    pub fn counts(&self, direction: Direction) -> Vec<u64> {
        let mut counts = vec![0; self.buffer(direction).len() / size_of::<u64>()];
        // SAFETY: the buffer is lent, and is no shorter than the copy.
        unsafe {
            copy_shared(self.start(direction).as_ptr(), counts.as_mut_ptr().cast(), size_of_val(&counts[..]))
        };
        counts
    }

    /// Writes the start of its output.
    pub fn fill(&self, bytes: &[u8]) {
        assert!(bytes.len() <= self.output.len());
        if !bytes.is_empty() {
            // SAFETY: the output is lent, and is no shorter.
            unsafe {
                bytes.as_ptr().copy_to_nonoverlapping(self.start(Direction::Receive).as_ptr(), bytes.len())
            };
        }
    }

    /// The bits of its scalar, or 0.
    pub fn scalar(&self) -> u64 {
        let mut bits = [0; 8];
        match self.operand() {
            Some(Operand::Scalar(bits)) => return *bits,
            // SAFETY: the scalar is lent, and is an element of at most eight bytes.
            Some(Operand::ScalarAt(at)) => unsafe {
                copy_shared(HostPtr::new(*at).as_ptr(), bits.as_mut_ptr(), self.call.dtype.size())
            },
            _ => {}
        }
        u64::from_ne_bytes(bits)
    }
}
