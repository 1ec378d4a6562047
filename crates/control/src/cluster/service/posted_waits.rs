//! The waits that a rank's kernels, streams and threads post in shared memory. Across hosts, its control service times them, since
//! their blame may lead anywhere.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tutti_base::error::AnyName;

use super::{Awaited, WaitState};
use crate::cluster::Net;
use crate::node::{Wait, WaitSite};

/// What tells a wait from the others at its site: when the last one ended, and its call.
type Mark = (u32, u64);

/// There is at most one for each site.
#[derive(Default)]
pub(super) struct PostedWaits([Option<(Mark, WaitState<AnyName>)>; WaitSite::ALL.len()]);

impl PostedWaits {
    /// Fails the communicator if one is in vain.
    pub(super) fn keep(&mut self, net: &Arc<Net>) {
        let (control, rank) = net.place();
        for (site, kept) in WaitSite::ALL.into_iter().zip(&mut self.0) {
            let record = control.statuses()[rank].wait(site);
            let Some((number, peer)) = record.read().filter(|(_, peer)| *peer < net.size()) else {
                *kept = None;
                continue;
            };
            let (wait, mark) = (Wait { rank, site, number, peer }, (record.ended.load(Relaxed), number));
            kept.take_if(|(before, _)| *before != mark);
            let begin =
                || (mark, WaitState::new(net, control.call_name(wait.call()), control.recorded(wait)));
            let (_, wait_state) = kept.get_or_insert_with(begin);
            let is_of_heap = wait.call().is_of_heap();
            // A heap's kernels know PEs, and all else local ranks.
            let _ = match if is_of_heap && site == WaitSite::Kernel { peer } else { control.name(peer) } {
                peer if is_of_heap && peer == net.me => wait_state.keep_for_anybody(),
                peer if is_of_heap => wait_state.keep(&[Awaited::without_connection(peer)]),
                peer => wait_state.keep(&[Awaited::on_this_host(peer)]),
            };
        }
    }
}
