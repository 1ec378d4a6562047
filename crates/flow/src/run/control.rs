//! A loop or a branch is one step, which holds all that its body uses. It is a conditional node on a GPU, or else a loop on the host.

use super::graphs::{issue, joined, stage};
use super::{Hold, Kind, Program, Scheduler, Step};
use crate::Result;
use crate::gpu::{Control, Decision};

impl Step {
    /// One for a recording. The body is all on the decision's GPU. `first` has what the step uses before its body does.
    pub(crate) fn conditional_node(
        name: String,
        decision: Decision,
        first: &[Hold],
        body: Vec<Self>,
    ) -> Self {
        let uses = joined(first.iter().chain(body.iter().flat_map(|step| &step.uses)));
        let (mut members, mut streams) = (stage(body), Vec::new());
        Self::new(Kind::Control, name, Some(decision.gpu), uses, move |stream| {
            // SAFETY: `first` has the decision's addresses.
            streams.push(unsafe {
                decision.add_node(stream, |streams, start| issue(decision.gpu, &mut members, streams, start))
            }?);
            Ok(())
        })
    }

    /// The host reads the `u32` at `value` before each turn, and waits for all of the body in each.
    pub(crate) fn host_loop(
        name: String,
        control: Control,
        value: usize,
        first: &[Hold],
        body: Vec<Self>,
        outer: &Scheduler,
    ) -> Result<Self> {
        let uses = joined(first.iter().chain(body.iter().flat_map(|step| &step.uses)));
        let comms = body.iter().flat_map(|step| step.comms.clone()).collect();
        let (mut program, environment) = (Program::new(body)?, outer.environment().clone());
        let step = Self::new(Kind::Control, name, None, uses, move |_| {
            program.isolate();
            let mut scheduler = Scheduler::within(environment.clone());
            // SAFETY: `first` has the address, and none of the body's steps is running.
            let read = || unsafe { (value as *const u32).read() };
            let mut left = if control == Control::If { read().min(1) } else { read() };
            while left > 0 {
                program.submit(&mut scheduler);
                scheduler.wait()?;
                left = if control == Control::While { read() } else { left - 1 };
            }
            Ok(())
        });
        Ok(Self { comms, ..step })
    }
}
