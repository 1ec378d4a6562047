//! The collectives.

use std::ffi::{c_int, c_void};
use std::ops::Range;

use tutti::raw::Call;
use tutti_ffi::{Outcome, natural, needed};

use crate::operator::{OpHandle, reduction};
use crate::submit::{Comm, RequestSlot, Stream, dtype, list, submit};

type In = *const c_void;
type Out = *mut c_void;
/// It has an entry for each rank.
type List = *const usize;

/// # Safety
/// Each list must be null, or have an entry for each rank.
unsafe fn shards(comm: Comm<'_>, counts: List, offsets: List) -> Outcome<Vec<Range<usize>>> {
    let ranks = needed(comm, "comm")?.size();
    // SAFETY: passed on.
    let (counts, offsets) = unsafe { (list(counts, ranks, "counts")?, list(offsets, ranks, "offsets").ok()) };
    Ok(match offsets {
        None => tutti::packed(counts.iter().copied()),
        Some(offsets) => {
            offsets.iter().zip(counts).map(|(start, count)| *start..start.saturating_add(*count)).collect()
        }
    })
}

/// # Safety
/// At the root, as for [`shards`].
unsafe fn roots_shards(
    comm: Comm<'_>,
    root: usize,
    counts: List,
    offsets: List,
) -> Outcome<Vec<Range<usize>>> {
    if needed(comm, "comm")?.rank() == root {
        // SAFETY: passed on.
        unsafe { shards(comm, counts, offsets) }
    } else {
        Ok(Vec::new())
    }
}

c_functions! {
    fn tutti_barrier(comm: Comm<'_>, stream: Stream, request: RequestSlot<'_>) {
        submit(comm, &[Call::barrier()], stream, request)
    }

    fn tutti_all_reduce(
        comm: Comm<'_>, input: In, output: Out, count: usize, code: c_int, op: OpHandle, stream: Stream,
        request: RequestSlot<'_>,
    ) {
        submit(comm, &[Call::all_reduce(input, output, count, dtype(code)?, reduction(op)?)], stream, request)
    }

    fn tutti_reduce_scatter(
        comm: Comm<'_>, input: In, output: Out, count: usize, code: c_int, op: OpHandle, stream: Stream,
        request: RequestSlot<'_>,
    ) {
        submit(comm, &[Call::reduce_scatter(input, output, count, dtype(code)?, reduction(op)?)], stream, request)
    }

    fn tutti_scan(
        comm: Comm<'_>, input: In, output: Out, count: usize, code: c_int, op: OpHandle, stream: Stream,
        request: RequestSlot<'_>,
    ) {
        submit(comm, &[Call::scan(input, output, count, dtype(code)?, reduction(op)?)], stream, request)
    }

    fn tutti_exclusive_scan(
        comm: Comm<'_>, input: In, output: Out, count: usize, code: c_int, op: OpHandle, stream: Stream,
        request: RequestSlot<'_>,
    ) {
        submit(comm, &[Call::exclusive_scan(input, output, count, dtype(code)?, reduction(op)?)], stream, request)
    }

    fn tutti_reduce(
        comm: Comm<'_>, input: In, output: Out, count: usize, code: c_int, op: OpHandle, root: c_int,
        stream: Stream, request: RequestSlot<'_>,
    ) {
        let call = Call::reduce(input, output, count, dtype(code)?, reduction(op)?, natural(root, "root")?);
        submit(comm, &[call], stream, request)
    }

    fn tutti_broadcast(
        comm: Comm<'_>, input: In, output: Out, count: usize, code: c_int, root: c_int, stream: Stream,
        request: RequestSlot<'_>,
    ) {
        submit(comm, &[Call::broadcast(input, output, count, dtype(code)?, natural(root, "root")?)], stream, request)
    }

    fn tutti_gather(
        comm: Comm<'_>, input: In, output: Out, count: usize, code: c_int, root: c_int, stream: Stream,
        request: RequestSlot<'_>,
    ) {
        submit(comm, &[Call::gather(input, output, count, dtype(code)?, natural(root, "root")?)], stream, request)
    }

    fn tutti_scatter(
        comm: Comm<'_>, input: In, output: Out, count: usize, code: c_int, root: c_int, stream: Stream,
        request: RequestSlot<'_>,
    ) {
        submit(comm, &[Call::scatter(input, output, count, dtype(code)?, natural(root, "root")?)], stream, request)
    }

    fn tutti_all_gather(
        comm: Comm<'_>, input: In, output: Out, count: usize, code: c_int, stream: Stream,
        request: RequestSlot<'_>,
    ) {
        submit(comm, &[Call::all_gather(input, output, count, dtype(code)?)], stream, request)
    }

    fn tutti_all_to_all(
        comm: Comm<'_>, input: In, output: Out, count: usize, code: c_int, stream: Stream,
        request: RequestSlot<'_>,
    ) {
        submit(comm, &[Call::all_to_all(input, output, count, dtype(code)?)], stream, request)
    }

    fn tutti_all_gather_v(
        comm: Comm<'_>, input: In, output: Out, counts: List, offsets: List, code: c_int, stream: Stream,
        request: RequestSlot<'_>,
    ) {
        submit(comm, &[Call::all_gather_v(input, output, &shards(comm, counts, offsets)?, dtype(code)?)], stream, request)
    }

    fn tutti_gather_v(
        comm: Comm<'_>, input: In, count: usize, output: Out, counts: List, offsets: List, code: c_int,
        root: c_int, stream: Stream, request: RequestSlot<'_>,
    ) {
        let root = natural(root, "root")?;
        let shards = roots_shards(comm, root, counts, offsets)?;
        submit(comm, &[Call::gather_v((input, count), output, &shards, dtype(code)?, root)], stream, request)
    }

    fn tutti_scatter_v(
        comm: Comm<'_>, input: In, counts: List, offsets: List, output: Out, count: usize, code: c_int,
        root: c_int, stream: Stream, request: RequestSlot<'_>,
    ) {
        let root = natural(root, "root")?;
        let shards = roots_shards(comm, root, counts, offsets)?;
        submit(comm, &[Call::scatter_v(input, &shards, (output, count), dtype(code)?, root)], stream, request)
    }

    fn tutti_all_to_all_v(
        comm: Comm<'_>, input: In, send_counts: List, send_offsets: List, output: Out, counts: List,
        offsets: List, code: c_int, stream: Stream, request: RequestSlot<'_>,
    ) {
        let (sent, received) = (shards(comm, send_counts, send_offsets)?, shards(comm, counts, offsets)?);
        submit(comm, &[Call::all_to_all_v(input, &sent, output, &received, dtype(code)?)], stream, request)
    }

    fn tutti_reduce_scatter_v(
        comm: Comm<'_>, input: In, output: Out, counts: List, code: c_int, op: OpHandle, stream: Stream,
        request: RequestSlot<'_>,
    ) {
        let counts = list(counts, needed(comm, "comm")?.size(), "counts")?;
        submit(comm, &[Call::reduce_scatter_v(input, output, counts, dtype(code)?, reduction(op)?)], stream, request)
    }
}
