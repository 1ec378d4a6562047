//! A context's streams, here called lanes: which one takes a step, and the events that order it after its dependencies.
//!
//! Calls to the driver are what a step costs. So a step follows a dependency in its lane where it can, and a step gets an
//! event only if something may yet wait for it from elsewhere.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys;

use super::{Gpu, RawStream};
use crate::{Few, Result, lock};

/// As many as CUDA has hardware queues. Each GPU has one more, for collectives alone.
const WORK_LANES: usize = 8;

/// The end of a step in its lane. One without an event is its lane's latest, or is loose.
pub(crate) struct Mark {
    pub(crate) lane: usize,
    /// Steps are counted over all lanes, from 1.
    pub(crate) number: u64,
    /// Whether a later point of its lane may stand for it. Whoever waits for a relaxed step waits for its fellows too.
    is_loose: bool,
    event: OnceLock<Event>,
}

/// What a step is, as far as its lane cares.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Work,
    /// It writes only parts of relaxed data.
    Relaxed,
    Collective,
}

struct Event(&'static Gpu, usize);

impl Drop for Event {
    /// A wait that has been enqueued is not changed by the event's next use.
    fn drop(&mut self) {
        lock(&self.0.spare_events).push(self.1);
    }
}

struct Lane {
    gpu: &'static Gpu,
    /// Taken at the first step.
    stream: Option<usize>,
    latest: Option<Arc<Mark>>,
    /// For each lane, the latest of its steps that this one has waited for.
    waited: Vec<u64>,
    /// The latest step that is known to be done.
    done: u64,
}

#[derive(Default)]
pub(crate) struct Lanes {
    lanes: Vec<Lane>,
    steps: u64,
    /// In a capture, every mark. Another thread that took one's event would reach into the capture, which has no lock.
    captured: Option<Vec<Arc<Mark>>>,
}

impl Lanes {
    /// They must be kept until the capture has ended, and its `CUgraph` is destroyed.
    pub(super) fn for_a_capture() -> Self {
        Self { captured: Some(Vec::new()), ..Self::default() }
    }

    /// Runs `enqueue` with a stream that follows the marks, and returns the end of what it enqueued.
    pub(crate) fn issue(
        &mut self,
        gpu: &'static Gpu,
        role: Role,
        after: Few<Arc<Mark>>,
        enqueue: impl FnOnce(RawStream),
    ) -> Result<Arc<Mark>> {
        let work = self.work_lanes(gpu);
        let index = if role == Role::Collective { work.end } else { self.choose(work, &after) };
        self.issue_in(index, role, after, enqueue)
    }

    fn work_lanes(&mut self, gpu: &'static Gpu) -> Range<usize> {
        let first = self.lanes.iter().position(|lane| std::ptr::eq(lane.gpu, gpu)).unwrap_or_else(|| {
            let lane = |_| Lane { gpu, stream: None, latest: None, waited: Vec::new(), done: 0 };
            self.lanes.extend((0..=WORK_LANES).map(lane));
            self.lanes.len() - 1 - WORK_LANES
        });
        first..first + WORK_LANES
    }

    /// A lane that ends with a dependency, or else the one that has rested longest.
    fn choose(&self, lanes: Range<usize>, after: &[Arc<Mark>]) -> usize {
        let latest = |lane: &usize| self.lanes[*lane].latest.as_ref().map_or(0, |mark| mark.number);
        let continued =
            after.iter().find(|mark| lanes.contains(&mark.lane) && latest(&mark.lane) == mark.number);
        continued.map(|mark| mark.lane).or_else(|| lanes.clone().min_by_key(latest)).unwrap_or(lanes.start)
    }

    pub(super) fn issue_in(
        &mut self,
        index: usize,
        role: Role,
        mut after: Few<Arc<Mark>>,
        enqueue: impl FnOnce(RawStream),
    ) -> Result<Arc<Mark>> {
        let (gpu, lanes) = (self.lanes[index].gpu, self.lanes.len());
        let _current = gpu.enter()?;
        let stream = self.lanes[index].stream.map_or_else(|| gpu.take_stream(), Ok)?;
        self.lanes[index].stream = Some(stream);
        self.lanes[index].waited.resize(lanes, 0);

        after.retain(|mark| mark.lane != index);
        if let Some(latest) = self.lanes[index]
            .latest
            .as_ref()
            .filter(|latest| Arc::strong_count(latest) > 1 && !latest.is_loose)
        {
            self.event(latest)?;
        }
        after.sort_unstable_by_key(|mark| std::cmp::Reverse(mark.number));
        for mark in after {
            if mark.number > self.lanes[index].waited[mark.lane].max(self.lanes[mark.lane].done) {
                // SAFETY: the stream and the event are ours.
                unsafe { driver!(cuStreamWaitEvent(stream as _, self.event(&mark)?, 0)) }?;
                self.lanes[index].waited[mark.lane] = mark.number;
            }
        }
        enqueue(stream as _);
        self.steps += 1;
        let mark =
            Mark { lane: index, number: self.steps, is_loose: role == Role::Relaxed, event: OnceLock::new() };
        let mark = self.lanes[index].latest.insert(Arc::new(mark));
        self.captured.iter_mut().for_each(|captured| captured.push(mark.clone()));
        Ok(mark.clone())
    }

    fn event(&self, mark: &Mark) -> Result<sys::CUevent> {
        const DISABLE_TIMING: u32 = 2;
        if let Some(event) = mark.event.get() {
            return Ok(event.1 as _);
        }
        let Lane { gpu, stream, .. } = self.lanes[mark.lane];
        let (_current, mut event) =
            (gpu.enter()?, lock(&gpu.spare_events).pop().unwrap_or(0) as sys::CUevent);
        // SAFETY: the first writes one handle, and a lane with a mark has a stream.
        unsafe {
            if event.is_null() {
                driver!(cuEventCreate(&raw mut event, DISABLE_TIMING))?;
            }
            driver!(cuEventRecord(event, stream.unwrap_or(0) as _))?;
        }
        mark.event.get_or_init(|| Event(gpu, event as usize));
        Ok(event)
    }

    /// The end of each lane that has been used.
    pub(super) fn ends(&self) -> Few<Arc<Mark>> {
        self.lanes.iter().filter_map(|lane| lane.latest.clone()).collect()
    }

    /// Whether the GPU has passed a mark. `busy` gathers those that it has not, which spares asking about later ones.
    pub(crate) fn has_passed(&mut self, mark: &Mark, busy: &mut Vec<(usize, u64)>) -> Result<bool> {
        if mark.number <= self.lanes[mark.lane].done {
            return Ok(true);
        }
        if busy.iter().any(|(lane, number)| *lane == mark.lane && *number <= mark.number) {
            return Ok(false);
        }
        let _current = self.lanes[mark.lane].gpu.enter()?;
        // SAFETY: the event is ours.
        let code = unsafe { sys::cuEventQuery(self.event(mark)?) };
        if code == sys::CUresult::CUDA_ERROR_NOT_READY {
            busy.push((mark.lane, mark.number));
            return Ok(false);
        }
        super::checked("work on the GPU", code)?;
        self.lanes[mark.lane].done = mark.number;
        Ok(true)
    }

    /// Waits for all that has been issued.
    pub(crate) fn finish(&mut self) -> Result<()> {
        let finish = |lane: &mut Lane| {
            let latest = lane.latest.as_ref().map_or(0, |mark| mark.number);
            let Some(stream) = lane.stream.filter(|_| latest > lane.done) else { return Ok(()) };
            let _current = lane.gpu.enter()?;
            // SAFETY: the stream is ours.
            super::checked("work on the GPU", unsafe { sys::cuStreamSynchronize(stream as _) })?;
            lane.done = latest;
            Ok(())
        };
        // An error on one GPU must not keep us from waiting for another.
        self.lanes.iter_mut().map(finish).collect::<Vec<_>>().into_iter().collect()
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        lock(&self.gpu.idle_streams).extend(self.stream);
    }
}
