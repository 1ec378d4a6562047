//! Groups under `CUDA_LAUNCH_BLOCKING`, where a launch returns only once its kernel has ended.

use std::time::Duration;

use tutti_base::Result;
use tutti_base::error::Doing;
use tutti_hal::Stream;
use tutti_plan::{Placement, Protocol};

use super::{Entry, Took, is_same_rank, launch_entries};
use crate::validate::ValidatedOp;

/// The entries of one GPU.
pub(crate) struct Part<'a>(Vec<Entry<'a>>);

impl Part<'_> {
    fn launch(self) -> Result<Vec<(usize, (Protocol, Placement))>> {
        let mut routes = Vec::new();
        launch_entries(&self.0, &mut |index, route| routes.push((index, route))).map(|()| routes)
    }
}

/// Gives each GPU's calls a thread, since the first launch would wait for the others. Captured launches do not block.
pub(super) fn launch(entries: &[Entry<'_>], took: Took<'_>) -> Result<()> {
    let (mut captured, mut eager) = (Vec::new(), Vec::new());
    for &(index, op) in entries {
        let _current = op.rank.device.enter_beside_captures()?;
        if op.capture()?.is_some() {
            captured.push((index, op));
            continue;
        }
        if op.stream == Stream::PER_THREAD {
            // To another thread this names another stream.
            op.rank.wait_until(Duration::MAX, || op.stream.is_idle(op.rank.device))?;
        }
        eager.push((index, op));
    }
    eager.sort_by_key(|(_, op)| op.rank.device());
    let parts = Vec::from_iter(eager.chunk_by(|a, b| a.1.rank.device() == b.1.rank.device()));
    parts.iter().try_for_each(|part| check_transfers(part))?;
    launch_entries(&captured, took)?;
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for entries in parts {
            let part = Part(entries.to_vec());
            let thread = std::thread::Builder::new().spawn_scoped(scope, || part.launch());
            // The others would wait for these ranks.
            threads.push(
                thread.doing("start a thread").map_err(|error| entries[0].1.rank.control().fail(error, 0)),
            );
        }
        threads
            .into_iter()
            .map(|thread| thread?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    });
    for routes in outcomes {
        routes?.into_iter().for_each(|(index, route)| took(index, route));
    }
    Ok(())
}

/// Refuses one GPU's transfers if they need two kernels of this process to run there at once.
fn check_transfers(entries: &[Entry<'_>]) -> Result<()> {
    let transfers = || entries.iter().map(|(_, op)| *op).filter(|op| op.is_transfer());
    let needs_second_kernel = |op: &ValidatedOp<'_>| {
        let rank = op.rank;
        let Some(peer) = op.local_peer() else {
            return transfers().any(|other| !is_same_rank(op, other) || other.local_peer().is_some());
        };
        let is_peers = |other: &ValidatedOp<'_>| {
            std::ptr::eq(other.rank.colocated(), rank.colocated()) && other.rank.rank == peer
        };
        rank.colocated().match_queue().is_none()
            && rank.colocated().ranks.contains(&peer)
            && !transfers().any(is_peers)
    };
    if transfers().any(needs_second_kernel) {
        return Err(tutti_hal::launches_would_block("these sends and receives"));
    }
    Ok(())
}
