//! The first rounds of a rank's latest calls. Programs repeat their calls, and planning a small one costs a good part of its time.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Round;
use crate::Call;

const CAPACITY: usize = 8;

/// It serves the schedules of one rank, on one topology and with the same chunk sizes.
#[derive(Debug, Default)]
pub struct RoundCache(VecDeque<(Call, bool, Arc<Round>)>);

impl RoundCache {
    pub(super) fn get(&mut self, call: &Call, is_direct: bool, plan: impl FnOnce() -> Round) -> Arc<Round> {
        if let Some((.., round)) = self.0.iter().find(|entry| (&entry.0, entry.1) == (call, is_direct)) {
            return round.clone();
        }
        let round = Arc::new(plan());
        self.0.truncate(CAPACITY - 1);
        self.0.push_front((*call, is_direct, round.clone()));
        round
    }
}
