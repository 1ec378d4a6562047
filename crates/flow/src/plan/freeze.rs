//! Lending data to code outside the graph, and taking memory from there. Each is a step that follows, or leads to, the outside's event.

use std::sync::mpsc::{self, Receiver};

use tutti_hal::Event;

use super::datum::Kept;
use super::{Handle, Planner, Request, Slot, gpu_of};
use crate::gpu::Gpu;
use crate::region::Region;
use crate::run::{Hold, Kind, Step, Touch};
use crate::{Error, Few, Result};

/// A task's data, for as long as it is frozen.
pub(crate) struct Frozen {
    gpu: Option<&'static Gpu>,
    holds: Few<Hold>,
    _kept: Vec<Kept>,
    /// The length of the planner's list before it.
    earlier: usize,
}

/// A step that follows an event, if there is one.
fn after(
    event: Option<Event>,
    name: &'static str,
    gpu: Option<&'static Gpu>,
    holds: impl IntoIterator<Item = Hold>,
) -> Step {
    Step::new(Kind::Order, name, gpu, holds, move |stream| {
        // SAFETY: the step's stream is live.
        let stream = unsafe { tutti_hal::Stream::from_raw(stream) };
        Ok(event.iter().try_for_each(|event| stream.wait(event))?)
    })
}

impl Planner {
    /// Has all tasks on some borrowed GPU memory follow an event.
    pub(crate) fn start_after(&mut self, handle: &Handle, gpu: &'static Gpu, event: Event) {
        let hold = Hold::all(&self.data[handle.index].instances[0].block, Touch::Overwrite);
        self.scheduler.submit(after(Some(event), "borrow", Some(gpu), [hold]));
    }

    /// The data is ready once the receiver has a message, and the GPU has passed the event. If a task has failed, no message comes.
    pub(crate) fn freeze(
        &mut self,
        request: &Request<'_>,
        event: Option<Event>,
    ) -> Result<(Frozen, Few<Slot>, Receiver<()>)> {
        self.refuse_while_recording("freeze")?;
        if let Some(used) = request.uses.iter().find(|used| used.is_relaxed()) {
            return Err(Error::refusal(format!(
                "`{}` is relaxed, and cannot be frozen so",
                used.handle.name
            ))
            .in_task(&request.name));
        }
        let (ready, is_ready) = mpsc::channel();
        let (mut slots, mut holds, mut kept) = (Few::new(), Few::new(), Vec::new());
        self.submit_with(request, |acquired| {
            for one in acquired {
                slots.push(one.slot);
                let touch = if one.hold.touch == Touch::Read { Touch::Read } else { Touch::Update };
                holds.push(Hold::new(&one.hold.block, touch, one.hold.region()));
                kept.extend(one.instance.as_ref().map(Kept::new));
            }
            Box::new(move |stream| {
                // SAFETY: the step's stream is live.
                let stream = unsafe { tutti_hal::Stream::from_raw(stream) };
                event.iter().try_for_each(|event| event.record(stream))?;
                Ok(ready.send(())?)
            })
        })?;
        let earlier = self.frozen.len();
        self.frozen
            .extend(request.uses.iter().map(|used| (used.handle.index, used.region(), used.only_reads())));
        Ok((Frozen { gpu: gpu_of(request.place)?, holds, _kept: kept, earlier }, slots, is_ready))
    }

    /// Later tasks follow the event.
    pub(crate) fn unfreeze(&mut self, frozen: Frozen, event: Option<Event>) {
        self.frozen.truncate(frozen.earlier);
        self.scheduler.submit(after(event, "unfreeze", frozen.gpu, frozen.holds));
    }

    /// Why a use must be refused, if it must.
    #[inline]
    pub(super) fn frozen_against(
        &self,
        index: usize,
        region: &Region,
        only_reads: bool,
    ) -> Option<&'static str> {
        let clashes = |(frozen, part, is_only_read): &(usize, Region, bool)| {
            *frozen == index && part.overlaps(region) && !(only_reads && *is_only_read)
        };
        self.frozen.iter().any(clashes).then_some("is frozen")
    }
}
