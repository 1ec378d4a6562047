//! How the ranks of one host come to share a node group, once they have their places in a communicator across hosts.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tutti_base::error::AnyName;
use tutti_base::settings::{FOR_EVER, Settings};
use tutti_base::wait::Backoff;
use tutti_base::{Error, ErrorKind, Result};

use super::{Met, Rendezvous, UniqueId, went_away};
use crate::cluster::{Awaited, Net, WaitState, node_settings};
use crate::node::NodeGroup;

/// A rank that is through with set-up may leave, or fail the communicator. The others have this long to get through too.
const GRACE: Duration = Duration::from_secs(1);
/// How long the cause may take to follow the end of the rendezvous.
const CAUSE: Duration = Duration::from_millis(300);

impl Net {
    /// Waits for the other ranks of this host. An error has failed the communicator.
    pub fn meet_host(self: &Arc<Self>, all: &Rendezvous<'_>) -> Result<Arc<NodeGroup>> {
        let residents = self.topology.beside(self.me);
        let peers = || residents.iter().copied().filter(|rank| *rank != self.me);
        // The control service times the wait, since only it can follow the blame, and knows the ranks' numbers.
        let wait_state = RefCell::new(WaitState::new(self, AnyName::SetUp, None));
        let (start, trouble) = (Instant::now(), Cell::new(None));
        let watch = || {
            if let Some(error) = (all.watch)().err().filter(|error| error.kind() == ErrorKind::Aborted) {
                return Err(self.fail_from(error, 0));
            }
            // Calling on the peers costs descriptors, and is seldom needed.
            if start.elapsed() < CAUSE {
                return Ok(());
            }
            let kept = wait_state.borrow_mut().keep(&Vec::from_iter(peers().map(Awaited::on_this_host)));
            let lost = peers().find(|peer| self.is_gone(*peer)).map(went_away);
            let Some(error) = kept.err().or(lost) else { return Ok(()) };
            trouble.set(trouble.get().or(Some(Instant::now())));
            if trouble.get().is_some_and(|since| since.elapsed() > GRACE) {
                Err(self.fail_from(error, 0))
            } else {
                Ok(())
            }
        };
        let met = Rendezvous {
            id: UniqueId::derive(self.secret(), &format!("host {}", self.topology.host_of(self.me))),
            rank: self.topology.local_rank(self.me),
            size: residents.len(),
            settings: Ok(Settings {
                timeout: FOR_EVER,
                ..node_settings(&self.topology, self.me, self.settings)
            }),
            watch: &watch,
            has_newcomers: false,
            is_launchers: false,
            ..*all
        }
        .attend();
        drop(wait_state);
        let error = match met {
            Ok(Met::NodeGroup(node_group)) => {
                self.move_to(&node_group);
                return Ok(node_group);
            }
            Ok(Met::Hosts(..)) => Error::usage("set-up: the ranks of one host cannot share memory"),
            Err(error) => match (error.kind(), error.ranks()) {
                (ErrorKind::Died, [rank]) if *rank < residents.len() => went_away(residents[*rank]),
                _ => error.in_parent(residents),
            },
        };
        Backoff::without_polling().until(CAUSE, || self.control().has_failed());
        Err(self.fail(error))
    }
}
