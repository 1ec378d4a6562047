//! Waiting for an uneven collective's transfers or for a word of a heap. Any number of a rank's threads may, and all sleep on one futex word.

use std::time::Duration;

use tutti_base::Result;
use tutti_base::os::futex;
use tutti_control::node::{HostWait, NodeGroup, WaitSite};

use crate::p2p::Stall;
use crate::rounds::{P2pFutex, SyncBackend};
use crate::shared::Shared;

/// What came of one look.
pub(crate) enum Progress {
    Done,
    Moved,
    /// What is awaited has not moved, whether or not other transfers have.
    Stalled(Stall, bool),
}

#[derive(Clone, Copy)]
pub struct Waiter<'a> {
    pub node_group: &'a NodeGroup,
    pub me: usize,
    pub longest_sleep: Duration,
}

impl Waiter<'_> {
    /// Calls `advance(is_last_look)` until it is done or has failed, and posts each stall for the monitor to time.
    #[inline]
    pub(crate) fn wait_posted(
        self,
        site: WaitSite,
        mut advance: impl FnMut(bool) -> Result<Progress>,
    ) -> Result<()> {
        let Self { node_group, me, longest_sleep } = self;
        let word = &node_group.control.statuses()[me].p2p_futex.0;
        loop {
            let mut progress = Ok(Progress::Moved);
            Shared { node_group, me, call: 0 }.spin(|| {
                progress = advance(false);
                !matches!(progress, Ok(Progress::Stalled(..)))
            });
            let mut posted = None;
            while let Ok(Progress::Stalled(..)) = progress {
                let value = P2pFutex(word).set();
                progress = advance(true);
                let Ok(Progress::Stalled(stall, others_moved)) = progress else { break };
                posted
                    .get_or_insert_with(|| HostWait::new(&node_group.control, me, site))
                    .keep(stall.name, stall.peer, false);
                if !others_moved {
                    futex::sleep_for(word, value, longest_sleep);
                }
            }
            if let Progress::Done = progress? {
                return Ok(());
            }
        }
    }
}
