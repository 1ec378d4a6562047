//! The GPU calls of a group: first its collectives, in the order that they were added, and then its transfers.

mod blocking;
mod collectives;
mod streams;
mod transfers;

use tutti_base::Result;
use tutti_hal::Stream;
use tutti_plan::{Placement, Protocol};

use crate::launch::EnqueuedOp;
use crate::validate::ValidatedOp;
use collectives::{launch_collectives, steps};
use streams::Streams;
use transfers::{bundles, launch_bundle};

/// Hears the route of the call with this index.
type Took<'a> = &'a mut dyn FnMut(usize, (Protocol, Placement));

/// A checked call, and its index in the group.
type Entry<'a> = (usize, &'a ValidatedOp<'a>);

/// Launches calls of any ranks. A rank waits for its colocated ranks only when its own next call needs that, or at the end.
pub fn launch_group<'a>(ops: &[&'a ValidatedOp<'a>], took: Took<'_>) -> Result<()> {
    ops.iter().try_for_each(|op| op.rank.control().check())?;
    let entries = Vec::from_iter(ops.iter().copied().enumerate());
    if tutti_hal::launches_block() {
        blocking::launch(&entries, took)
    } else {
        launch_entries(&entries, took)
    }
}

fn launch_entries<'a>(entries: &[Entry<'a>], took: Took<'_>) -> Result<()> {
    let (transfers, collectives): (Vec<Entry<'a>>, Vec<_>) =
        entries.iter().partition(|(_, op)| op.is_transfer());
    let bundles = bundles(transfers)?;
    let streams = Streams::of(&collectives, entries)?;
    streams.iter().try_for_each(Streams::join)?;
    launch_collectives(&steps(&collectives), took)?;
    bundles.iter().try_for_each(|bundle| launch_bundle(bundle, took))?;
    streams.iter().try_for_each(Streams::fork)
}

fn is_same_rank(one: &ValidatedOp<'_>, other: &ValidatedOp<'_>) -> bool {
    std::ptr::eq(one.rank, other.rank)
}

/// Runs `launch` on the first rank's stream, after the earlier work of all ranks' streams and `others`, and before
/// their later work. All are of one GPU and one capture.
fn launch_as_one<'a>(
    pendings: &mut [EnqueuedOp<'a>],
    others: &[Stream],
    launch: impl FnOnce(&mut [EnqueuedOp<'a>], Stream) -> Result<()>,
) -> Result<()> {
    let stream = pendings[0].op.stream;
    let spare = pendings[0].spare();
    let all = pendings.iter().map(|pending| pending.op.stream).chain(others.iter().copied());
    let mut joined: Vec<_> = all.filter(|other| *other != stream).collect();
    joined.sort_unstable();
    joined.dedup();
    joined.iter().try_for_each(|other| spare.record(*other).and_then(|()| stream.wait(&spare)))?;
    // Part of a launch that fails may still run, so the streams follow it regardless.
    let launched = launch(pendings, stream);
    let done = pendings[0].mark()?;
    joined.iter().try_for_each(|other| other.wait(&done))?;
    pendings[0].ends_at(done)?;
    pendings[1..]
        .iter_mut()
        .try_for_each(|pending| pending.mark().and_then(|event| pending.ends_at(event)))
        .and(launched)
}
