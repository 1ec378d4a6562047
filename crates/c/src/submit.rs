//! What all calls have in common: their lists and types, and their last two arguments.

use std::ffi::{c_int, c_void};

use tutti::raw::{Call, Queue};
use tutti::{Communicator, DType, Request};
use tutti_ffi::{Failure, Outcome, needed};

pub(crate) type Comm<'a> = Option<&'a Communicator>;
pub(crate) type Stream = *mut c_void;
/// A `tutti_request **`. What it points to may be uninitialised before a call, so it is a plain pointer.
pub(crate) type RequestSlot<'a> = Option<&'a mut *mut Request<'static>>;

/// `TUTTI_HOST`.
pub(crate) const HOST: Stream = std::ptr::without_provenance_mut(usize::MAX);

pub(crate) fn queue(stream: Stream) -> Queue {
    if stream == HOST { Queue::Host } else { Queue::Stream(stream) }
}

pub(crate) fn dtype(code: c_int) -> Outcome<DType> {
    let dtype = usize::try_from(code).ok().and_then(|code| DType::ALL.get(code).copied());
    dtype.ok_or_else(|| Failure::argument(format_args!("`type` is {code}, which is no tutti_type")))
}

/// # Safety
/// Unless it is null, it must have so many entries.
pub(crate) unsafe fn list<'a, T>(start: *const T, len: usize, name: &str) -> Outcome<&'a [T]> {
    if len == 0 {
        Ok(&[])
    } else {
        // SAFETY: passed on.
        needed((!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start, len) }), name)
    }
}

/// # Safety
/// As for [`list`].
pub(crate) unsafe fn list_mut<'a, T>(start: *mut T, len: usize, name: &str) -> Outcome<&'a mut [T]> {
    if len == 0 {
        Ok(&mut [])
    } else {
        // SAFETY: passed on.
        needed((!start.is_null()).then(|| unsafe { std::slice::from_raw_parts_mut(start, len) }), name)
    }
}

/// # Safety
/// As for [`Communicator::submit`].
#[inline]
pub(crate) unsafe fn submit(
    comm: Comm<'_>,
    calls: &[Call<'_>],
    stream: Stream,
    request: RequestSlot<'_>,
) -> Outcome {
    let (comm, queue) = (needed(comm, "comm")?, queue(stream));
    // SAFETY: passed on.
    unsafe {
        let Some(request) = request else { return Ok(comm.submit_together(calls, queue, true)?) };
        *request = std::ptr::null_mut();
        calls.iter().try_for_each(|call| call.check(comm))?;
        *request = Box::into_raw(Box::new(comm.submit_nonblocking(calls, queue)));
    }
    Ok(())
}
