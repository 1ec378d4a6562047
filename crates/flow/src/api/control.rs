//! Loops and branches on a value that a task has written.

use super::{Accesses, Context, Data};
use crate::gpu::Control;
use crate::{Few, Result};

impl Context<'_> {
    /// Runs the tasks that `body` submits for as long as a value of one element is not 0. That is tested before each turn.
    ///
    /// `body` is called once, and its tasks are [recorded](Self::record). If all are on one GPU, and none is a collective, the loop is a
    /// conditional node of a CUDA graph, and the host takes no part in it. Otherwise a thread of the context tests the value. Either way,
    /// this returns without waiting. Loops and branches nest, and can be part of a recording.
    ///
    /// ```
    /// let (mut number, mut steps) = ([27u32], [0u32]);
    /// tutti_flow::Context::run(|flow| {
    ///     let (number, steps) = (flow.data("number", &mut number), flow.data("steps", &mut steps));
    ///     flow.while_nonzero(&number, || {
    ///         flow.task("halve", (number.read_write(), steps.read_write())).on_host(|(mut number, mut steps)| {
    ///             (number[0], steps[0]) = (number[0] / 2, steps[0] + 1);
    ///         })
    ///     })
    /// })?;
    /// assert_eq!(steps, [5]);
    /// # Ok::<(), tutti_flow::Error>(())
    /// ```
    pub fn while_nonzero(&self, value: &Data<u32>, body: impl FnOnce() -> Result<()>) -> Result<()> {
        self.control(Control::While, value, body)
    }

    /// Runs them once, unless the value is 0. If they do not run, data that only they write has unspecified contents.
    pub fn if_nonzero(&self, value: &Data<u32>, body: impl FnOnce() -> Result<()>) -> Result<()> {
        self.control(Control::If, value, body)
    }

    /// Runs them as many times as the value says at the start.
    pub fn repeat(&self, count: &Data<u32>, body: impl FnOnce() -> Result<()>) -> Result<()> {
        self.control(Control::Repeat, count, body)
    }

    fn control(&self, control: Control, value: &Data<u32>, body: impl FnOnce() -> Result<()>) -> Result<()> {
        let (value, mut uses) = (value.read(), Few::new());
        value.declare(&mut uses);
        let submit = || self.draft(body, |planner, outcome| planner.end_control(control, &uses[0], outcome));
        if self.planner.borrow().is_recording() { submit() } else { self.record(submit)?.replay() }
    }
}
