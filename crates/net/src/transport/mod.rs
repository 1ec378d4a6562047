//! What carries a connection's bytes.

pub(super) mod bounce;
pub(super) mod tcp;
pub(super) mod ucx;

use std::io;
use std::ops::Range;
use std::time::Duration;

use tutti_base::op::Direction;
use tutti_base::os::poll::PollSet;

/// Addresses of bytes that somebody has lent.
pub(super) type Bytes = Range<usize>;

/// A connection to one peer. No call blocks, and an error means that it has ended.
///
/// It has a *stream* for headers and short bodies. Long bodies travel apart from that, in *bulk*, several at a time and in order.
///
/// On the stream, a call that moves nothing may have begun on its buffer. The next must then pass the same, which stays lent until
/// a call has moved something or the transport is dropped. A transport may also move each part that is written as a whole, so a
/// read that is not in the middle of a part has room for all of the next.
pub(super) trait Transport: Send {
    /// Sends from two parts in turn, not both empty, and returns how many bytes it has.
    ///
    /// # Safety
    /// They must be lent.
    unsafe fn write(&mut self, parts: [&Bytes; 2]) -> io::Result<usize>;

    /// Fills the start of a buffer that is not empty, and returns how many bytes it has.
    ///
    /// # Safety
    /// It must be lent.
    unsafe fn read(&mut self, into: &Bytes) -> io::Result<usize>;

    /// [`Self::read`] for a body, which unlike a header may be in GPU memory.
    ///
    /// # Safety
    /// It must be lent.
    unsafe fn read_body(&mut self, into: &Bytes) -> io::Result<usize> {
        // SAFETY: the body is lent, and for this transport it is in host memory.
        unsafe { self.read(into) }
    }

    /// Whether a body of so many bytes travels in bulk. Both ends answer alike.
    fn is_bulk(&self, len: usize) -> bool;

    /// Begins one end of a body that is not empty.
    ///
    /// # Safety
    /// It must be lent while it is open, or until the transport is dropped.
    unsafe fn start_bulk(&mut self, direction: Direction, body: Bytes);

    /// Returns whether any has moved. After an error, what the peer has sent can still come.
    fn progress_bulk(&mut self) -> io::Result<bool>;

    /// How many of the latest have not finished.
    fn open_bulk(&self, direction: Direction) -> usize;

    /// Follows calls that moved nothing, and makes a poll end when the stream or an open body may move more.
    fn watch(&mut self, reads: bool, writes: bool, poll_set: &mut PollSet);

    /// For how long the network has lost all that it sent, if it can tell.
    fn unacknowledged_for(&self) -> Duration {
        Duration::ZERO
    }

    /// Goes on delivering what it has taken and would lose if it were dropped, and returns whether that is done.
    fn drain(&mut self) -> bool {
        true
    }
}
