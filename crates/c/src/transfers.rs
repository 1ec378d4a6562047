//! Sends, receives and probes.

use std::ffi::{c_int, c_void};

use tutti::raw::Call;
use tutti::{Source, Tag};
use tutti_ffi::{Outcome, natural, needed};

use crate::request::{StatusSlot, tell};
use crate::submit::{Comm, HOST, RequestSlot, Stream, dtype, list, submit};

/// `TUTTI_ANY_SOURCE` and `TUTTI_ANY_TAG`.
const ANY: c_int = -1;

/// `tutti_transfer`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Transfer {
    buffer: *mut c_void,
    count: usize,
    code: c_int,
    peer: c_int,
    tag: c_int,
}

impl Transfer {
    #[inline]
    fn send(self) -> Outcome<Call<'static>> {
        let call = Call::send(self.buffer, self.count, dtype(self.code)?, natural(self.peer, "to")?);
        Ok(call.with_tag(natural(self.tag, "tag")? as u32))
    }

    #[inline]
    fn receive(self) -> Outcome<Call<'static>> {
        let (source, tag) = selector(self.peer, self.tag)?;
        Ok(Call::receive_tagged(self.buffer, self.count, dtype(self.code)?, source, tag))
    }
}

#[inline]
fn selector(source: c_int, tag: c_int) -> Outcome<(Source, Tag)> {
    Ok((
        if source == ANY { Source::Any } else { natural(source, "source")?.into() },
        if tag == ANY { Tag::Any } else { Tag::Is(natural(tag, "tag")? as u32) },
    ))
}

/// # Safety
/// As for [`submit`].
#[inline]
unsafe fn receive(
    comm: Comm<'_>,
    call: Call<'_>,
    status: StatusSlot<'_>,
    stream: Stream,
    request: RequestSlot<'_>,
) -> Outcome {
    // SAFETY: passed on.
    unsafe {
        if stream != HOST || request.is_some() {
            return submit(comm, &[call], stream, request);
        }
        tell(status, needed(comm, "comm")?.submit_with_status(&call)?);
    }
    Ok(())
}

c_functions! {
    fn tutti_send(
        comm: Comm<'_>, buffer: *mut c_void, count: usize, code: c_int, peer: c_int, tag: c_int,
        stream: Stream, request: RequestSlot<'_>,
    ) {
        submit(comm, &[Transfer { buffer, count, code, peer, tag }.send()?], stream, request)
    }

    fn tutti_send_synchronous(
        comm: Comm<'_>, buffer: *mut c_void, count: usize, code: c_int, peer: c_int, tag: c_int,
        stream: Stream, request: RequestSlot<'_>,
    ) {
        submit(comm, &[Transfer { buffer, count, code, peer, tag }.send()?.synchronous()], stream, request)
    }

    fn tutti_receive(
        comm: Comm<'_>, buffer: *mut c_void, count: usize, code: c_int, peer: c_int, tag: c_int,
        status: StatusSlot<'_>, stream: Stream, request: RequestSlot<'_>,
    ) {
        receive(comm, Transfer { buffer, count, code, peer, tag }.receive()?, status, stream, request)
    }

    fn tutti_receive_up_to(
        comm: Comm<'_>, buffer: *mut c_void, count: usize, code: c_int, peer: c_int, tag: c_int,
        status: StatusSlot<'_>, request: RequestSlot<'_>,
    ) {
        receive(comm, Transfer { buffer, count, code, peer, tag }.receive()?.or_shorter(), status, HOST, request)
    }

    fn tutti_send_receive(
        comm: Comm<'_>, input: *mut c_void, send_count: usize, to: c_int, output: *mut c_void, count: usize,
        source: c_int, code: c_int, stream: Stream, request: RequestSlot<'_>,
    ) {
        let send = Transfer { buffer: input, count: send_count, code, peer: to, tag: 0 };
        let receive = Transfer { buffer: output, count, peer: source, ..send };
        submit(comm, &[send.send()?, receive.receive()?], stream, request)
    }

    fn tutti_exchange(
        comm: Comm<'_>, sends: *const Transfer, send_count: c_int, receives: *const Transfer,
        receive_count: c_int, stream: Stream, request: RequestSlot<'_>,
    ) {
        let sends = list(sends, natural(send_count, "send_count")?, "sends")?;
        let receives = list(receives, natural(receive_count, "receive_count")?, "receives")?;
        let calls = sends.iter().map(|one| one.send()).chain(receives.iter().map(|one| one.receive()));
        submit(comm, &calls.collect::<Outcome<Vec<_>>>()?, stream, request)
    }

    fn tutti_probe(comm: Comm<'_>, source: c_int, tag: c_int, status: StatusSlot<'_>) {
        let (source, tag) = selector(source, tag)?;
        tell(status, needed(comm, "comm")?.probe(source, tag)?);
        Ok(())
    }

    fn tutti_try_probe(
        comm: Comm<'_>, source: c_int, tag: c_int, found: Option<&mut c_int>, status: StatusSlot<'_>,
    ) {
        let ((source, tag), found) = (selector(source, tag)?, needed(found, "found")?);
        *found = needed(comm, "comm")?.try_probe(source, tag)?.map(|message| tell(status, message)).is_some().into();
        Ok(())
    }
}
