//! Choosing a GPU for a task: the one on which a model says that it would start first.
//!
//! The model knows the tasks that the context has submitted, and not the clock. So one program is placed in one way.

use super::datum::Valid;
use super::{Mode, Planner, Use};
use crate::{Error, Place, Result};

/// In seconds: what a task costs for itself and for each byte that it uses, and what each byte costs that must be brought to it.
const LAUNCH: f64 = 5e-6;
const BYTE_USED: f64 = 1e-12;
const BYTE_MOVED: f64 = 1e-11;

#[derive(Default)]
pub(super) struct Placement {
    /// The GPUs to choose from, once they are known.
    pub(super) gpus: Option<Vec<usize>>,
    is_checked: bool,
    /// When each GPU will have done its tasks so far, by its ordinal.
    busy_until: Vec<f64>,
}

impl Placement {
    pub(super) fn among(gpus: Option<Vec<usize>>) -> Self {
        Self { gpus, ..Self::default() }
    }

    /// Other models may round differently, so a result would depend on the choice.
    fn check(&mut self) -> Result<()> {
        let all = tutti::gpus()?;
        let gpus = self
            .gpus
            .get_or_insert_with(|| (0..all.len()).filter(|gpu| all[*gpu].name == all[0].name).collect());
        let model = |gpu: &usize| all.get(*gpu).map(|gpu| &gpu.name);
        if gpus.first().and_then(model).is_none_or(|first| gpus.iter().any(|gpu| model(gpu) != Some(first))) {
            let why = format!(
                "the GPUs to choose from are {gpus:?}; they must be of one model, and among the {} here",
                all.len()
            );
            return Err(Error::refusal(why));
        }
        self.is_checked = true;
        Ok(())
    }

    /// Notes a task, and returns when it ends.
    #[inline]
    pub(super) fn add(&mut self, gpu: usize, ready: f64, bytes: usize) -> f64 {
        self.busy_until.resize(self.busy_until.len().max(gpu + 1), 0.0);
        self.busy_until[gpu] = self.busy_until[gpu].max(ready) + LAUNCH + bytes as f64 * BYTE_USED;
        self.busy_until[gpu]
    }
}

impl Planner {
    pub(crate) fn choose_gpu(&mut self, uses: &[Use<'_>]) -> Result<usize> {
        if !self.placement.is_checked {
            self.placement.check()?;
        }
        let start = |gpu: usize| {
            let busy_until = self.placement.busy_until.get(gpu).copied().unwrap_or(0.0);
            let own = uses.iter().filter(|used| self.owns(used.handle) && !matches!(used.mode, Mode::Write));
            let (ready, missing) = own
                .map(|used| self.distance(used, gpu))
                .fold((0.0, 0), |all, one| (one.0.max(all.0), all.1 + one.1));
            busy_until.max(ready) + missing as f64 * BYTE_MOVED
        };
        let starts = self.placement.gpus.iter().flatten().map(|gpu| (start(*gpu), *gpu));
        Ok(starts.min_by(|one, other| one.0.total_cmp(&other.0)).map_or(0, |(_, gpu)| gpu))
    }

    /// When a use's value is ready, and how many of its bytes are not on a GPU.
    fn distance(&self, used: &Use<'_>, gpu: usize) -> (f64, usize) {
        let (datum, region) = (&self.data[used.handle.index], used.region());
        if let Mode::Relaxed { .. } = used.mode {
            return (
                0.0,
                datum
                    .state
                    .batch
                    .as_ref()
                    .filter(|batch| batch.block.place() != Place::Gpu(gpu))
                    .map_or(0, |_| datum.bytes),
            );
        }
        let (mut ready, mut missing) = (0.0, 0);
        for (cell, Valid { instances, .. }) in datum.state.valid.overlapping(&region) {
            ready = instances.first().map_or(0.0, |written| written.ready.get()).max(ready);
            if instances.iter().all(|instance| instance.block.place() != Place::Gpu(gpu)) {
                missing += datum.bytes_in(&cell).min(usize::MAX >> 16);
            }
        }
        (ready, missing)
    }
}
