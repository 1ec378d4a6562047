//! Requests. A `tutti_request` is a boxed [`Request`].

use std::ffi::c_int;

use tutti::{Request, wait_all, wait_any};
use tutti_ffi::{Outcome, natural, needed};

use crate::submit::list_mut;

type Handle = Option<Box<Request<'static>>>;

/// `tutti_status`.
#[repr(C)]
pub(crate) struct Status {
    source: c_int,
    tag: c_int,
    count: usize,
    code: c_int,
}

pub(crate) type StatusSlot<'a> = Option<&'a mut Status>;

#[inline]
pub(crate) fn tell(slot: StatusSlot<'_>, status: tutti::Status) {
    let (source, tag, code) = (status.source as c_int, status.tag as c_int, status.dtype as c_int);
    slot.into_iter().for_each(|slot| *slot = Status { source, tag, count: status.count, code });
}

fn finish(request: &mut Handle, status: StatusSlot<'_>) -> Outcome {
    Ok(request.take().map_or(Ok(()), |request| request.wait().map(|found| tell(status, found)))?)
}

c_functions! {
    fn tutti_test(request: Option<&mut Handle>, is_over: Option<&mut c_int>, status: StatusSlot<'_>) {
        let (request, is_over) = (needed(request, "request")?, needed(is_over, "is_over")?);
        *is_over = request.as_ref().is_none_or(|request| request.is_done()).into();
        if *is_over == 1 { finish(request, status) } else { Ok(()) }
    }

    fn tutti_wait(request: Option<&mut Handle>, status: StatusSlot<'_>) {
        finish(needed(request, "request")?, status)
    }

    fn tutti_wait_any(requests: *mut Handle, count: c_int, index: Option<&mut c_int>, status: StatusSlot<'_>) {
        let (requests, index) = (list_mut(requests, natural(count, "count")?, "requests")?, needed(index, "index")?);
        let (places, open): (Vec<_>, Vec<_>) =
            requests.iter().enumerate().filter_map(|(place, request)| Some((place, request.as_deref()?))).unzip();
        let first = wait_any(&open).map(|first| places[first]);
        *index = first.map_or(-1, |first| first as c_int);
        first.map_or(Ok(()), |first| finish(&mut requests[first], status))
    }

    fn tutti_wait_all(requests: *mut Handle, count: c_int, statuses: *mut Status) {
        let requests = list_mut(requests, natural(count, "count")?, "requests")?;
        let mut statuses = list_mut(statuses, requests.len(), "statuses").unwrap_or_default().iter_mut();
        let outcome = wait_all(&Vec::from_iter(requests.iter().filter_map(Option::as_deref))).map_err(Into::into);
        requests.iter_mut().map(|request| finish(request, statuses.next())).fold(outcome, Result::and)
    }

    fn tutti_cancel(request: Option<&mut Handle>, is_cancelled: Option<&mut c_int>) {
        let (request, is_cancelled) = (needed(request, "request")?, needed(is_cancelled, "is_cancelled")?);
        *is_cancelled = request.take_if(|request| request.cancel()).is_some().into();
        Ok(())
    }
}
