//! How nccl-tests names and rates each collective.

use tutti_check::{Collective, spelling};

/// Its name in results.
pub(super) fn name(collective: Collective) -> String {
    spelling(collective).replace('-', "_")
}

/// Bus bandwidth over algorithm bandwidth.
pub(super) fn bus_factor(collective: Collective, ranks: usize) -> f64 {
    let from_peers = (ranks - 1) as f64 / ranks as f64;
    match collective {
        Collective::AllReduce => 2.0 * from_peers,
        Collective::Reduce | Collective::Broadcast | Collective::SendReceive => 1.0,
        Collective::Scan | Collective::ExclusiveScan | Collective::Put | Collective::Get => 1.0,
        _ => from_peers,
    }
}
