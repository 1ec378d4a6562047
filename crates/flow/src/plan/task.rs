//! Submitting one task: its uses are checked, then acquired, and after its step committed.

use std::rc::Rc;

use tutti::Communicator;

use super::coherence::IfBlank;
use super::datum::Instance;
use super::slot::is_contiguous;
use super::{Mode, Origin, Planner, Request, Slot, Use, gpu_of};
use crate::region::Region;
use crate::run::{Hold, Kind, Step, Touch, Work};
use crate::{Error, Few, Result};

/// A use that is ready.
pub(crate) struct Acquired {
    pub(crate) slot: Slot,
    pub(super) hold: Hold,
    /// A token or a relaxed use has none.
    pub(super) instance: Option<Rc<Instance>>,
}

impl Planner {
    /// `bind` is given each use's slot, and makes the task's work.
    #[inline]
    pub(crate) fn submit(
        &mut self,
        request: &Request<'_>,
        bind: impl FnOnce(&mut dyn Iterator<Item = Slot>) -> Work<'static>,
    ) -> Result<()> {
        self.submit_with(request, |acquired| bind(&mut acquired.iter().map(|one| one.slot)))
    }

    pub(super) fn submit_with(
        &mut self,
        request: &Request<'_>,
        bind: impl FnOnce(&[Acquired]) -> Work<'static>,
    ) -> Result<()> {
        self.collect();
        self.tasks += 1;
        let Request { name, place, uses, parts, comm, .. } = request;
        let mut acquired = Few::new();
        let mut prepare = || {
            let (token, gpu) = (comm.map(|comm| self.collectives_token(comm)).transpose()?, gpu_of(*place)?);
            self.check(uses)?;
            uses.iter()
                .try_for_each(|used| self.acquire(used, request).map(|one| acquired.push(one)))
                .map(|()| (token, gpu))
        };
        let (token, gpu) = prepare().map_err(|error: Error| {
            for (used, one) in uses.iter().zip(&acquired).filter(|(_, one)| one.hold.touch == Touch::Share) {
                self.return_part(used.handle.index, &one.hold.block);
            }
            error.in_task(name)
        })?;

        if let Some(drawing) = &mut self.drawing {
            drawing.add(name, *place, comm.is_some(), uses);
        }
        if let (Some(_), Some(comm)) = (gpu, comm) {
            self.scheduler.watch(comm);
        }
        let holds = acquired
            .iter()
            .map(|one| one.hold.clone())
            .chain(token.map(|token| Hold::all(&token, Touch::Order)))
            .collect();
        let comms = comm.map(Communicator::health).into_iter().collect();
        self.emit(Step {
            kind: Kind::Task,
            name: name.clone(),
            gpu,
            uses: holds,
            comms,
            work: bind(&acquired),
        });

        let end = gpu.map_or(0.0, |gpu| {
            let ready = acquired
                .iter()
                .filter_map(|one| one.instance.as_ref())
                .fold(0.0, |ready, instance| instance.ready.get().max(ready));
            let bytes = uses
                .iter()
                .zip(&acquired)
                .map(|(used, one)| one.slot.present.len() * used.element.map_or(0, |(_, size)| size));
            self.placement.add(gpu.ordinal, ready, bytes.sum())
        });
        for (used, Acquired { hold, instance, .. }) in uses.iter().zip(&acquired) {
            match (used.mode, instance) {
                (Mode::Relaxed { keeps, .. }, _) => {
                    self.count_parts(used.handle.index, keeps, *parts, &hold.block)
                }
                (Mode::Write | Mode::ReadWrite, Some(instance)) => {
                    instance.ready.set(end);
                    self.note_write(used.handle.index, instance.clone(), &used.region());
                }
                _ => {}
            }
        }
        for (used, Acquired { instance, .. }) in uses.iter().zip(&acquired) {
            let datum = &self.data[used.handle.index];
            let is_newest = |instance: &&Rc<Instance>| {
                datum.instances.last().is_some_and(|last| Rc::ptr_eq(last, instance))
            };
            if let Some(instance) =
                instance.as_ref().filter(|_| datum.frame.is_some() && !self.is_recording()).filter(is_newest)
            {
                self.absorb_smaller(used.handle.index, instance);
            }
        }
        Ok(())
    }

    /// Makes the checks that submitting a task with these uses would.
    pub(crate) fn check_ahead(&mut self, uses: &[Use<'_>]) -> Result<()> {
        self.collect();
        self.tasks += 1;
        self.check(uses)
    }

    pub(super) fn check(&mut self, uses: &[Use<'_>]) -> Result<()> {
        for (at, used) in uses.iter().enumerate() {
            if let Some(why) = self.fault(used, &uses[..at]) {
                return Err(Error::refusal(format!("`{}` {why}", used.handle.name)));
            }
        }
        Ok(())
    }

    #[inline]
    fn fault(&mut self, used: &Use<'_>, earlier: &[Use<'_>]) -> Option<&'static str> {
        let (handle, region, only_reads) = (used.handle, used.region(), used.only_reads());
        if !self.owns(handle) {
            return Some("is data of another context");
        }
        let datum = &mut self.data[handle.index];
        let is_again = datum.named.0 == self.tasks;
        datum.named = (self.tasks, only_reads && (datum.named.1 || !is_again));
        let clashes = |other: &Use<'_>| {
            Rc::ptr_eq(other.handle, handle)
                && !(only_reads && other.only_reads())
                && (other.region().overlaps(&region) || [other, used].iter().any(|one| one.is_relaxed()))
        };
        if is_again && !datum.named.1 && earlier.iter().any(clashes) {
            return Some("is named twice, and not only to be read; name it once, as read_write if need be");
        }
        if datum.bytes > isize::MAX as usize / 2 {
            return Some("has a shape that no memory can hold");
        }
        if !only_reads && matches!(datum.origin, Origin::Constant(_)) {
            return Some("is a constant, and can only be read");
        }
        if let Some(window) = used.window.as_ref().filter(|_| region != Region::ALL) {
            match datum.frame {
                _ if used.is_relaxed() => {
                    return Some("is relaxed, so it must be whole, and not a tile");
                }
                Some(frame) if frame != window.frame => {
                    return Some("has been used in parts in another shape; its parts must all be of one");
                }
                Some(_) => {}
                None => datum.set_frame(window.frame),
            }
        }
        self.adopt(handle);
        self.frozen_against(handle.index, &region, only_reads).or_else(|| match used.mode {
            Mode::Read | Mode::ReadWrite => self.data[handle.index].lack(&region, false),
            Mode::Relaxed { keeps: true, .. } => self.data[handle.index].lack(&region, true),
            _ => None,
        })
    }

    /// If the task is then refused, no value has changed.
    #[inline]
    fn acquire(&mut self, used: &Use<'_>, request: &Request<'_>) -> Result<Acquired> {
        let (index, region) = (used.handle.index, used.region());
        let touch = match used.mode {
            Mode::Relaxed { operator, keeps } => {
                let (address, block) = self.next_part(index, request, operator, keeps)?;
                return Ok(Acquired {
                    slot: Slot::dense(address, used.shape),
                    hold: Hold::all(&block, Touch::Share),
                    instance: None,
                });
            }
            Mode::Read => Touch::Read,
            Mode::Write => Touch::Overwrite,
            Mode::ReadWrite => Touch::Update,
        };
        if self.data[index].origin == Origin::Token {
            let hold = Hold::all(&self.data[index].instances[0].block, touch);
            return Ok(Acquired { slot: Slot::dense(0, used.shape), hold, instance: None });
        }
        let window = used.window.as_deref().filter(|_| region != Region::ALL);
        let instance = self.instance_for(index, request.place, window, request.comm.is_some())?;
        self.merge(index);
        if touch != Touch::Overwrite {
            self.make_valid(index, &instance, &region, &IfBlank::Refuse);
        }
        let slot = window.map_or(Slot::dense(instance.block.address, used.shape), |window| {
            let Slot { address, strides, .. } =
                instance.slot(window.frame, window.origin, self.data[index].element);
            let [start, end] = [window.region.start, window.region.end]
                .map(|index| [0, 1, 2].map(|at| index[at] - window.origin[at]));
            let present = Region { start, end };
            Slot {
                address,
                shape: used.shape,
                strides,
                present,
                is_slice: present == Region::of(used.shape) && is_contiguous(used.shape, strides),
            }
        });
        Ok(Acquired {
            slot,
            hold: self.data[index].hold(&instance, touch, &region),
            instance: Some(instance),
        })
    }
}
