//! A submitted step, and its links to the steps before and after it.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use super::{Kind, Step};
use crate::gpu::Mark;
use crate::{Few, lock};

/// A step, as later ones know it.
pub(crate) struct Node {
    pub(super) is_on_gpu: bool,
    /// The steps that it waits for, and one while it is being submitted.
    waits: AtomicUsize,
    job: Mutex<Option<Box<Job>>>,
    /// None once it is over.
    followers: Mutex<Option<Vec<Arc<Node>>>>,
    pub(super) mark: OnceLock<Arc<Mark>>,
}

pub(super) struct Job {
    pub(super) node: Arc<Node>,
    pub(super) number: u64,
    pub(super) step: Step,
    /// The GPU steps that it follows.
    pub(super) after: Few<Arc<Node>>,
}

impl Job {
    /// Returns the job if it is ready. Otherwise the last step that it waits for hands it on.
    #[inline]
    pub(super) fn after_earlier_ones(step: Step, number: u64) -> Option<Self> {
        let node = Arc::new(Node {
            is_on_gpu: step.gpu.is_some(),
            waits: AtomicUsize::new(1),
            job: Mutex::new(None),
            followers: Mutex::new(Some(Vec::new())),
            mark: OnceLock::new(),
        });
        let mut after = Few::<Arc<Node>>::new();
        for hold in &step.uses {
            lock(&hold.block.history).enter(
                hold.region(),
                &node,
                hold.touch.is_exclusive(),
                &mut after,
                forget_old,
            );
        }
        for earlier in &after {
            if let Some(followers) = &mut *lock(&earlier.followers) {
                node.waits.fetch_add(1, Relaxed);
                followers.push(node.clone());
            }
        }
        after.retain(|earlier| earlier.is_on_gpu);
        let job = Self { node: node.clone(), number, step, after };
        if node.waits.load(Acquire) == 1 {
            Some(job)
        } else {
            *lock(&node.job) = Some(Box::new(job));
            node.release().map(|job| *job)
        }
    }

    pub(super) fn is_for_pool(&self) -> bool {
        !self.node.is_on_gpu
            && self.after.is_empty()
            && self.step.comms.is_empty()
            && self.step.kind != Kind::Control
    }
}

impl Node {
    /// Marks the step as over, and returns the jobs that have waited only for it.
    #[inline]
    pub(super) fn end(&self) -> impl Iterator<Item = Box<Job>> + use<> {
        let followers = lock(&self.followers).take();
        followers.into_iter().flatten().filter_map(|follower| follower.release())
    }

    /// Counts one thing less to wait for, and returns the job if that was the last.
    fn release(&self) -> Option<Box<Job>> {
        (self.waits.fetch_sub(1, AcqRel) == 1).then(|| lock(&self.job).take()).flatten()
    }
}

/// Before a list of readers grows, drops those that a writer need not wait for: all that are over, except each stream's last.
fn forget_old(readers: &mut Vec<Arc<Node>>) {
    if readers.len() < readers.capacity().max(32) {
        return;
    }
    let mut last: Vec<(usize, u64)> = Vec::new();
    for mark in readers.iter().filter_map(|reader| reader.mark.get()) {
        match last.iter_mut().find(|(stream, _)| *stream == mark.stream) {
            Some((_, number)) => *number = mark.number.max(*number),
            None => last.push((mark.stream, mark.number)),
        }
    }
    let is_outrun = |mark: &Arc<Mark>| {
        last.iter().any(|(stream, number)| *stream == mark.stream && *number > mark.number)
    };
    readers.retain(|reader| {
        lock(&reader.followers).is_some() || reader.mark.get().is_some_and(|mark| !is_outrun(mark))
    });
    // So the next look is at least as many readers away.
    readers.reserve(readers.len());
}
