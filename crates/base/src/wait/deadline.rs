//! The clock of one long wait.

use std::time::{Duration, Instant};

const FIRST_WARNING: Duration = Duration::from_secs(30);
/// Waiters look at their clock more often than this. A longer gap means that this process was stopped, which is
/// no peer's fault.
const LONGEST_GAP: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct Deadline {
    last_look: Instant,
    waited: Duration,
    longest_gap: Duration,
    warnings: u32,
}

/// What a wait has come to.
#[derive(PartialEq, Eq)]
pub enum Due {
    Nothing,
    /// It has lasted this long. Each warning comes after twice the time of the last.
    Warning(Duration),
    Timeout,
}

impl Deadline {
    pub fn start() -> Self {
        Self { last_look: Instant::now(), waited: Duration::ZERO, longest_gap: Duration::ZERO, warnings: 0 }
    }

    pub fn waited(&mut self) -> Duration {
        let gap = std::mem::replace(&mut self.last_look, Instant::now()).elapsed();
        self.longest_gap = self.longest_gap.max(gap);
        self.waited += gap.min(LONGEST_GAP);
        self.waited
    }

    /// The longest that this process has been stopped during the wait, up to the last look at the clock.
    pub fn longest_stop(&self) -> Option<Duration> {
        Some(self.longest_gap).filter(|gap| *gap > LONGEST_GAP)
    }

    pub fn due(&mut self, timeout: Duration) -> Due {
        let next_warning = FIRST_WARNING.min(timeout / 2) * 2u32.saturating_pow(self.warnings);
        match self.waited() {
            waited if waited >= timeout => Due::Timeout,
            waited if waited >= next_warning => {
                self.warnings += 1;
                Due::Warning(next_warning)
            }
            _ => Due::Nothing,
        }
    }
}
