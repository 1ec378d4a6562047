//! The rule that infers dependencies: a step follows the last writer, and a writer also follows the readers since.

use crate::region::{Region, RegionMap};

/// The steps that have used something.
#[derive(Clone)]
pub(crate) struct History<S> {
    writer: Option<S>,
    readers: Vec<S>,
}

impl<S> Default for History<S> {
    fn default() -> Self {
        Self { writer: None, readers: Vec::new() }
    }
}

impl<S: Clone> History<S> {
    fn enter(&mut self, step: S, writes: bool, after: &mut impl Extend<S>) {
        if writes {
            let last_writer = self.writer.replace(step);
            // Readers follow the writer already.
            if self.readers.is_empty() {
                after.extend(last_writer);
            }
            after.extend(self.readers.drain(..));
        } else {
            after.extend(self.writer.clone());
            self.readers.push(step);
        }
    }
}

impl<S: Clone> RegionMap<History<S>> {
    /// Notes a step, and adds those that it must follow to `after`. First `tidy` may drop readers that no writer need wait for.
    #[inline]
    pub(crate) fn enter(
        &mut self,
        region: &Region,
        step: &S,
        writes: bool,
        after: &mut impl Extend<S>,
        tidy: impl Fn(&mut Vec<S>),
    ) {
        let mut cells = 0;
        self.change(region, |history| {
            cells += 1;
            tidy(&mut history.readers);
            history.enter(step.clone(), writes, after);
        });
        if writes && cells > 1 {
            self.set(region, History { writer: Some(step.clone()), readers: Vec::new() });
        }
    }
}
