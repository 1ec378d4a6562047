//! Graphs that have been dropped, and wait for a moment when they can be destroyed.
//!
//! Destroying a graph can wait for every kernel of its GPU, and meanwhile no thread can launch one. If a collective's kernel is
//! waiting for such a launch, neither ends. So graphs are destroyed under a lock, and only while no collective is under way.

use std::sync::{Condvar, Mutex};
use std::time::Duration;

use tutti_hal::Graph;

use crate::lock;

/// With so many, contexts pause between their collectives.
const MANY: usize = 32;
/// A pause must end, since another context's collective may be waiting for this one's next.
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

static RETIRED: Mutex<Retired> = Mutex::new(Retired { graphs: Vec::new(), collectives: 0 });
static DESTROYED: Condvar = Condvar::new();

struct Retired {
    graphs: Vec<Graph>,
    /// The number of [`CollectivesUnderWay`] in this process.
    collectives: usize,
}

impl Retired {
    fn destroy_if_safe(&mut self) {
        if self.collectives == 0 && !self.graphs.is_empty() {
            self.graphs.clear();
            DESTROYED.notify_all();
        }
    }
}

pub(super) fn add(graph: Graph) {
    let mut retired = lock(&RETIRED);
    retired.graphs.push(graph);
    retired.destroy_if_safe();
}

pub(crate) fn are_many() -> bool {
    lock(&RETIRED).graphs.len() >= MANY
}

/// Gives the process's other contexts time to end their collectives too.
pub(crate) fn pause_while_many() {
    drop(DESTROYED.wait_timeout_while(lock(&RETIRED), LONGEST_PAUSE, |retired| retired.graphs.len() >= MANY));
}

/// A scheduler holds one from before it launches a collective on a GPU until it has seen all those end.
pub(crate) struct CollectivesUnderWay(());

impl CollectivesUnderWay {
    pub(crate) fn new() -> Self {
        lock(&RETIRED).collectives += 1;
        Self(())
    }
}

impl Drop for CollectivesUnderWay {
    fn drop(&mut self) {
        let mut retired = lock(&RETIRED);
        retired.collectives -= 1;
        retired.destroy_if_safe();
    }
}
