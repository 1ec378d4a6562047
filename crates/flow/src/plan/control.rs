//! Loops and branches. The body is a draft within a recording, and becomes one step of that.
//!
//! The body may run any number of times. So it ends with all valid that it needs at its start, and starts with all valid that it leaves.

use std::rc::Rc;

use super::coherence::IfBlank;
use super::datum::{Instance, Valid};
use super::draft::{Draft, Entry, Need};
use super::{Planner, Use};
use crate::gpu::{Control, Decision, Gpu};
use crate::region::Region;
use crate::run::{Hold, Space, Step, Touch};
use crate::{Error, Place, Result};

/// Where the value is read.
struct Test {
    value: Rc<Instance>,
    /// For a conditional node, its GPU and its counter's block.
    on_gpu: Option<(&'static Gpu, Hold)>,
}

impl Planner {
    /// Ends the innermost draft. If `outcome` is an error, its steps are dropped.
    pub(crate) fn end_control(
        &mut self,
        control: Control,
        value: &Use<'_>,
        outcome: Result<()>,
    ) -> Result<()> {
        self.complete_draft();
        let test = outcome.and_then(|()| self.close_body(control, value));
        let Draft { steps, pool, kept, mut entries, .. } = self.pop_draft();
        if let Some(outer) = self.drafts.last_mut() {
            outer.pool.absorb(pool);
            outer.kept.extend(kept);
        }
        let Test { value: instance, on_gpu } = test?;
        let mut first = vec![Hold::all(&instance.block, Touch::Read)];
        entries.iter_mut().for_each(Entry::need_its_leaves);
        self.prepare_for(&entries)?;
        // If the body never runs, a value that it would overwrite stays as it is, and so as spoiled as it is.
        for Entry { handle, needs, .. } in &entries {
            let datum = &self.data[handle.index];
            first.extend(needs.iter().map(|need| datum.hold(&need.instance, Touch::Read, &need.region)));
        }

        let name = format!("{} `{}`", ["if", "while", "repeat"][control as usize], value.handle.name);
        let value = instance.block.address;
        let step = match on_gpu {
            Some((gpu, counter)) => {
                let decision = Decision { gpu, control, value, counter: counter.block.address };
                first.push(counter);
                Step::conditional_node(name, decision, &first, steps)
            }
            None => Step::host_loop(name, control, value, &first, steps, &self.scheduler)?,
        };
        self.note_leaves(&entries);
        self.emit(step);
        Ok(())
    }

    fn close_body(&mut self, control: Control, value: &Use<'_>) -> Result<Test> {
        let (index, refuse) =
            (value.handle.index, |why| Err(Error::refusal(format!("`{}` {why}", value.handle.name))));
        self.tasks += 1;
        self.check(std::slice::from_ref(value))?;
        if value.window.is_some() || value.shape != [1; 3] {
            return refuse("decides a loop or a branch, so it must be data of one element");
        }
        let is_unchanged = |(_, valid): (_, &Valid)| valid.is_as_at_entry;
        if control == Control::While
            && self.data[index].state.valid.overlapping(&Region::ALL).all(is_unchanged)
        {
            return refuse("is not written in its loop, which would never end");
        }

        // A collective adds event nodes to its graph, which the body of a conditional node cannot have.
        let steps = self.drafts.last().map_or(&[][..], |draft| &draft.steps);
        let is_for = |gpu: &&Gpu| {
            steps
                .iter()
                .all(|step| step.comms.is_empty() && step.gpu.is_some_and(|own| own.ordinal == gpu.ordinal))
        };
        let gpu = steps.first().and_then(|step| step.gpu).filter(is_for);
        let value =
            self.instance_for(index, gpu.map_or(Place::Host, |gpu| Place::Gpu(gpu.ordinal)), None, false)?;
        // It is in use throughout the body, so it cannot be some of the body's scratch.
        let counter = gpu
            .map(|gpu| self.allocate(index, Space::Gpu(gpu.ordinal), size_of::<u32>(), false))
            .transpose()?;
        counter.iter().for_each(|counter| self.give_back(counter.clone()));

        let mut needs = Vec::new();
        if let Some(draft) = self.drafts.last_mut() {
            draft.need(index, &value, Region::ALL, &IfBlank::Refuse);
            needs.extend(
                draft
                    .entries
                    .iter()
                    .flat_map(|entry| entry.needs.iter().map(|need| (entry.handle.index, need.clone()))),
            );
        }
        for (index, Need { instance, region, if_blank }) in needs {
            self.make_valid(index, &instance, &region, &if_blank);
        }
        Ok(Test { value, on_gpu: gpu.zip(counter.map(|counter| Hold::all(&counter, Touch::Overwrite))) })
    }
}

impl Entry {
    fn need_its_leaves(&mut self) {
        for (region, Valid { instances, .. }) in &self.leaves {
            self.needs.extend(instances.iter().map(|instance| Need {
                instance: instance.clone(),
                region: *region,
                if_blank: IfBlank::Leave,
            }));
        }
    }
}
