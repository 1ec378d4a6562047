//! How the ranks of a launcher keep in step.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tutti::Communicator;

/// A barrier in which no rank counts as late before `patience` has passed.
pub(super) fn wait_for_all(comm: &Communicator, patience: Duration) -> Result<()> {
    let start = Instant::now();
    let receive = |from| {
        // A transfer's warnings and timeout run only while it is waited for.
        let mut pending = comm.start([0u8], |on, byte| on.receive(byte, from));
        while !pending.is_done() && start.elapsed() < patience {
            thread::sleep(Duration::from_millis(20));
        }
        pending.wait().map(drop)
    };
    if comm.rank() == 0 {
        (1..comm.size()).try_for_each(receive)?;
        (1..comm.size()).try_for_each(|to| comm.send(&[0u8], to))?;
    } else {
        comm.send(&[0u8], 0)?;
        receive(0)?;
    }
    Ok(())
}

/// An all-gather of values of any size.
pub(super) fn share<T: DeserializeOwned>(comm: &Communicator, own: impl Serialize) -> Result<Vec<T>> {
    let (own, mut lengths) = (serde_json::to_vec(&own)?, vec![0; comm.size()]);
    comm.all_gather(&own.len(), &mut lengths)?;
    let (ranges, mut all) = (tutti::packed(lengths.iter().copied()), vec![0u8; lengths.iter().sum()]);
    comm.all_gather_v(&own, &mut all, &ranges)?;
    ranges.into_iter().map(|range| Ok(serde_json::from_slice(&all[range])?)).collect()
}
