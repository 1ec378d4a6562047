//! When ranks that wait for each other may be told so at once, and not at the timeout.
//!
//! A rank is *stuck* if it has had one wait for a while, and nothing else can make a call for it. On a GPU that always holds, as a
//! rank's calls run in order. On the host another thread could. A transfer is in a deadlock if all chains of waits from it pass
//! only through stuck ranks, all on the host or all on GPUs.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::Duration;

use tutti_base::Error;
use tutti_base::os::threads::{self, ThreadId};
use tutti_base::sync::lock;
use tutti_plan::Call;

use crate::blame::Blame;

/// How long a wait must have stood still for its rank to be stuck.
pub(crate) const STUCK_AFTER: Duration = Duration::from_secs(2);
/// How long a deadlock must then be seen without a break.
pub(crate) const SURE_AFTER: Duration = Duration::from_secs(1);

/// Which threads of this process might call for each of its ranks in a communicator.
pub struct Callers {
    /// The threads that there were when it was made, such as those of libraries.
    older: Vec<ThreadId>,
    /// The threads that have made it or called on it, each with that rank.
    known: Mutex<BTreeSet<(ThreadId, usize)>>,
}

impl Callers {
    pub(crate) fn new() -> Self {
        Self { older: threads::all().unwrap_or_default(), known: Mutex::default() }
    }

    /// Notes that this thread acts for a rank, and returns it.
    pub fn note(&self, rank: usize) -> ThreadId {
        let (thread, mut known) = (threads::current(), lock(&self.known));
        if known.insert((thread, rank)) && known.len().is_multiple_of(1024) {
            let alive = threads::all().unwrap_or_default();
            known.retain(|(thread, _)| alive.contains(thread));
        }
        thread
    }

    /// Whether a thread that waits for a rank is the user's, and the only one that might call for it.
    pub(crate) fn is_alone(&self, waiter: ThreadId, rank: usize) -> bool {
        let known = lock(&self.known).clone();
        let is_bystander = |thread: ThreadId| {
            let has_other_work =
                self.older.contains(&thread) || known.iter().any(|(other, _)| *other == thread);
            has_other_work && !known.contains(&(thread, rank))
                || threads::is_service(thread)
                || threads::waits_for_a_thread(thread)
        };
        !threads::is_service(waiter)
            && threads::all()
                .is_some_and(|all| all.into_iter().all(|thread| thread == waiter || is_bystander(thread)))
    }
}

/// The error of a transfer of `rank` that waits for `peers`, given a blame that leads to no late rank.
pub(crate) fn error(
    rank: usize,
    (title, call): (&str, Option<Call>),
    peers: &[usize],
    blame: &Blame,
) -> Error {
    let call = call.map_or(String::new(), |call| format!("{call} "));
    let message = format!(
        "deadlock: {call}waits for {}; put each rank's sends and receives in one group, as `send_receive` does, or start \
         them without blocking",
        blame.explain(title, peers).1
    );
    Error::usage(message).blaming(BTreeSet::from_iter(blame.chain().chain([rank])))
}
