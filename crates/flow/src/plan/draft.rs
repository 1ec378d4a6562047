//! Recording. Steps are planned as ever, but kept, and for whatever values the data will have when they are replayed.
//!
//! The body of a loop or a branch is recorded too, so drafts nest.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::{Rc, Weak};

use super::coherence::IfBlank;
use super::datum::{Instance, Kept, State, Valid};
use super::{Handle, Origin, Planner, Pool};
use crate::region::{Region, RegionMap};
use crate::run::{Program, Step};
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Draft {
    pub(super) steps: Vec<Step>,
    /// Every replay uses these blocks, so nothing else may.
    pub(super) pool: Pool,
    pub(super) kept: HashMap<*const Instance, Kept>,
    pub(super) entries: Vec<Entry>,
    /// The entry of each datum that it has adopted.
    adopted: HashMap<usize, usize>,
    pub(super) locals: Vec<Weak<Handle>>,
    pub(super) postponed: Vec<usize>,
}

/// What a replay does with a datum that outlasts it.
pub(super) struct Entry {
    pub(super) handle: Rc<Handle>,
    /// What must be valid at the start.
    pub(super) needs: Vec<Need>,
    /// Where the values that it changes are at the end.
    pub(super) leaves: Vec<(Region, Valid)>,
}

#[derive(Clone)]
pub(super) struct Need {
    pub(super) instance: Rc<Instance>,
    pub(super) region: Region,
    pub(super) if_blank: IfBlank,
}

impl Entry {
    fn new(handle: Rc<Handle>) -> Self {
        Self { handle, needs: Vec::new(), leaves: Vec::new() }
    }
}

impl Draft {
    pub(super) fn need(&mut self, index: usize, instance: &Rc<Instance>, region: Region, if_blank: &IfBlank) {
        let Some(Entry { needs, .. }) = self.adopted.get(&index).map(|entry| &mut self.entries[*entry])
        else {
            return;
        };
        let covers = |need: &Need| {
            Rc::ptr_eq(&need.instance, instance)
                && need.region.contains(&region)
                && !matches!(need.if_blank, IfBlank::Leave)
        };
        if !needs.iter().any(covers) {
            needs.push(Need { instance: instance.clone(), region, if_blank: if_blank.clone() });
        }
    }
}

pub(crate) struct Recorded {
    program: Program,
    /// Its steps are the program's by now.
    draft: Draft,
}

impl Planner {
    pub(crate) fn is_recording(&self) -> bool {
        !self.drafts.is_empty()
    }

    pub(crate) fn begin_draft(&mut self) {
        self.collect();
        self.drafts.push(Draft::default());
    }

    /// Sets aside the state of a datum from outside, when a recording first uses it.
    #[inline]
    pub(super) fn adopt(&mut self, handle: &Rc<Handle>) {
        let (depth, Some(draft)) = (self.drafts.len(), self.drafts.last_mut()) else { return };
        let datum = &mut self.data[handle.index];
        if datum.depth == depth || datum.origin == Origin::Token || draft.adopted.contains_key(&handle.index)
        {
            return;
        }
        let mut valid = RegionMap::new(Valid { is_as_at_entry: true, ..Valid::default() });
        datum.frame.inspect(|frame| valid.restrict(*frame));
        datum.suspended.push(std::mem::replace(&mut datum.state, State { valid, batch: None }));
        draft.adopted.insert(handle.index, draft.entries.len());
        draft.entries.push(Entry::new(handle.clone()));
    }

    /// Gives the innermost draft an entry for each of its locals that outlasts it, and merges all open batches.
    pub(super) fn complete_draft(&mut self) {
        self.collect();
        let Some(Draft { entries, locals, .. }) = self.drafts.last_mut() else { return };
        entries.extend(std::mem::take(locals).iter().filter_map(Weak::upgrade).map(Entry::new));
        Vec::from_iter(entries.iter().map(|entry| entry.handle.index))
            .into_iter()
            .for_each(|index| self.merge(index));
    }

    /// Takes the innermost draft, which is complete, and leaves all data as they were before it.
    pub(super) fn pop_draft(&mut self) -> Draft {
        let mut draft = self.drafts.pop().unwrap_or_default();
        let depth = self.drafts.len();
        for Entry { handle, leaves, .. } in &mut draft.entries {
            let datum = &mut self.data[handle.index];
            let mut earlier = State::default();
            datum.frame.inspect(|frame| earlier.valid.restrict(*frame));
            if draft.adopted.contains_key(&handle.index) {
                earlier = datum.suspended.pop().unwrap_or(earlier);
            } else {
                datum.depth = depth;
                self.drafts.last_mut().into_iter().for_each(|outer| outer.locals.push(Rc::downgrade(handle)));
            }
            let last = std::mem::replace(&mut datum.state, earlier);
            let changed =
                last.valid.overlapping(&Region::ALL).filter(|(_, valid)| !valid.instances.is_empty());
            leaves.extend(changed.map(|(cell, valid)| (datum.normal(cell), valid.clone())));
        }
        self.dropped.borrow_mut().append(&mut draft.postponed);
        draft
    }

    /// If `outcome` is an error, the steps are dropped.
    pub(crate) fn end_recording(&mut self, outcome: Result<()>) -> Result<Recorded> {
        self.complete_draft();
        let mut draft = self.pop_draft();
        let steps = std::mem::take(&mut draft.steps);
        // Dropping a user's closure may panic, and the pool knows which of its blocks are still in use.
        let failure = match catch_unwind(AssertUnwindSafe(|| outcome.and_then(|()| Program::new(steps)))) {
            Ok(Ok(program)) => return Ok(Recorded { program, draft }),
            Ok(Err(error)) => Ok(error),
            Err(panic) => Err(panic),
        };
        self.pool.absorb(draft.pool);
        Err(failure.unwrap_or_else(|panic| resume_unwind(panic)))
    }

    /// Gives recorded steps what they need, which must be emitted next. If that is refused, no value has changed.
    pub(super) fn prepare_for(&mut self, entries: &[Entry]) -> Result<()> {
        for Entry { handle, needs, leaves } in entries {
            self.adopt(handle);
            let lack = |Need { region, if_blank, .. }: &Need| match if_blank {
                IfBlank::Leave => None,
                _ => self.data[handle.index].lack(region, !matches!(if_blank, IfBlank::Refuse)),
            };
            let mut regions = needs
                .iter()
                .map(|need| (&need.region, true))
                .chain(leaves.iter().map(|(region, _)| (region, false)));
            let is_frozen = || {
                regions.find_map(|(region, only_reads)| self.frozen_against(handle.index, region, only_reads))
            };
            if let Some(why) = needs.iter().find_map(lack).or_else(is_frozen) {
                return Err(Error::refusal(format!("`{}` {why}", handle.name)));
            }
        }
        for Entry { handle, needs, .. } in entries {
            self.merge(handle.index);
            for Need { instance, region, if_blank } in needs {
                self.make_valid(handle.index, instance, region, if_blank);
            }
        }
        Ok(())
    }

    pub(super) fn note_leaves(&mut self, entries: &[Entry]) {
        for Entry { handle, leaves, .. } in entries {
            leaves
                .iter()
                .for_each(|(region, valid)| self.data[handle.index].state.valid.set(region, valid.clone()));
        }
    }

    pub(crate) fn replay(&mut self, recorded: &Recorded) -> Result<()> {
        self.refuse_while_recording("replay")?;
        self.collect();
        self.prepare_for(&recorded.draft.entries).map_err(|error| error.about("replay"))?;
        self.note_leaves(&recorded.draft.entries);
        recorded.program.submit(&mut self.scheduler);
        Ok(())
    }

    /// Takes the blocks of a recording that is being dropped, since a replay may still use them.
    pub(crate) fn discard(&mut self, recorded: &mut Recorded) {
        self.pool.absorb(std::mem::take(&mut recorded.draft.pool));
        std::mem::take(&mut recorded.program).retire(&mut self.scheduler);
    }
}
