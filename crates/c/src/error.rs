//! Results as codes, and each thread's latest error. Ranks may be threads, so one for the process would not do.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_longlong};

use tutti::ErrorKind;
use tutti_ffi::{Failure, Outcome, catch};

/// Those of `tutti_result`, from 1.
const KINDS: [ErrorKind; 13] = {
    use ErrorKind::*;
    [
        InvalidArgument,
        InvalidUsage,
        Unavailable,
        Mismatch,
        Died,
        Left,
        Timeout,
        Aborted,
        System,
        Cuda,
        LeftOut,
        NoQuorum,
        OutOfMemory,
    ]
};

#[derive(Default)]
struct Latest {
    message: CString,
    ranks: Vec<c_int>,
    call: Option<u64>,
    is_fatal: bool,
}

thread_local!(static LATEST: RefCell<Latest> = RefCell::default());

#[inline]
pub(crate) fn report(body: impl FnOnce() -> Outcome) -> c_int {
    catch(body).map_or_else(keep, |()| 0)
}

#[cold]
fn keep(failure: Failure) -> c_int {
    let error = if let Failure::Error(error) = &failure { Some(error) } else { None };
    let latest = Latest {
        message: CString::new(failure.to_string().replace('\0', " ")).unwrap_or_default(),
        ranks: error.iter().flat_map(|error| error.ranks()).map(|rank| *rank as c_int).collect(),
        call: error.and_then(|error| error.call()),
        is_fatal: error.is_some_and(|error| error.is_fatal()),
    };
    // A thread that is ending keeps none.
    let _ = LATEST.try_with(|kept| kept.replace(latest));
    1 + error.and_then(|error| KINDS.iter().position(|kind| *kind == error.kind())).unwrap_or(KINDS.len())
        as c_int
}

#[unsafe(no_mangle)]
extern "C" fn tutti_error_message() -> *const c_char {
    LATEST.try_with(|latest| latest.borrow().message.as_ptr()).unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn tutti_error_ranks(ranks: Option<&mut *const c_int>) -> c_int {
    let list = LATEST.try_with(|latest| (latest.borrow().ranks.as_ptr(), latest.borrow().ranks.len()));
    let (start, count) = list.unwrap_or((std::ptr::null(), 0));
    ranks.into_iter().for_each(|ranks| *ranks = start);
    count as c_int
}

#[unsafe(no_mangle)]
extern "C" fn tutti_error_call() -> c_longlong {
    LATEST.try_with(|latest| latest.borrow().call).ok().flatten().map_or(-1, |call| call as c_longlong)
}

#[unsafe(no_mangle)]
extern "C" fn tutti_error_is_fatal() -> c_int {
    LATEST.try_with(|latest| latest.borrow().is_fatal).unwrap_or(false).into()
}

#[unsafe(no_mangle)]
extern "C" fn tutti_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
