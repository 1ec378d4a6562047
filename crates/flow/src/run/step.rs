//! A task, a copy or a merge, and how a failure passes from one to the next.

use std::any::Any;
use std::borrow::Cow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use tutti::Health;

use super::Block;
use crate::error::Cause;
use crate::gpu::{Gpu, RawStream, Role};
use crate::region::Region;
use crate::{Error, ErrorKind, Few, Result};

pub(crate) type Name = Cow<'static, str>;

/// Does a step's work on the host, or enqueues it. A recorded host step runs once for each replay.
pub(crate) type Work<'env> = Box<dyn FnMut(RawStream) -> Result<(), Cause> + Send + 'env>;

/// How a step uses a block.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Touch {
    Read,
    Overwrite,
    Update,
    /// It writes a part that is its own, beside other steps that do.
    Share,
    /// It takes a turn, and no value or failure passes.
    Order,
}

impl Touch {
    pub(super) fn is_exclusive(self) -> bool {
        !matches!(self, Self::Read | Self::Share)
    }

    /// The touch of two steps as one.
    pub(super) fn then(self, next: Self) -> Self {
        if self == next || self == Self::Overwrite { self } else { Self::Update }
    }
}

/// A step's use of a block.
#[derive(Clone)]
pub(crate) struct Hold {
    pub(crate) block: Arc<Block>,
    pub(crate) touch: Touch,
    /// None for all of it.
    part: Option<Box<Region>>,
}

impl Hold {
    #[inline]
    pub(crate) fn new(block: &Arc<Block>, touch: Touch, region: &Region) -> Self {
        Self { block: block.clone(), touch, part: (*region != Region::ALL).then(|| Box::new(*region)) }
    }

    pub(crate) fn all(block: &Arc<Block>, touch: Touch) -> Self {
        Self { block: block.clone(), touch, part: None }
    }

    #[inline]
    pub(crate) fn region(&self) -> &Region {
        self.part.as_deref().unwrap_or(&Region::ALL)
    }
}

/// What a step is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Task,
    Copy,
    Merge,
    /// A loop, a branch or a pause. On the host it waits for other steps.
    Control,
    /// It does no work that a trace would show.
    Order,
}

pub(crate) struct Step {
    pub(crate) kind: Kind,
    pub(crate) name: Name,
    /// None for the host.
    pub(crate) gpu: Option<&'static Gpu>,
    /// They overlap only where they read.
    pub(crate) uses: Few<Hold>,
    /// The communicators that it calls.
    pub(crate) comms: Vec<Health>,
    pub(crate) work: Work<'static>,
}

impl Step {
    pub(crate) fn new(
        kind: Kind,
        name: impl Into<Name>,
        gpu: Option<&'static Gpu>,
        uses: impl IntoIterator<Item = Hold>,
        work: impl FnMut(RawStream) -> Result<(), Cause> + Send + 'static,
    ) -> Self {
        Self {
            kind,
            name: name.into(),
            gpu,
            uses: uses.into_iter().collect(),
            comms: Vec::new(),
            work: Box::new(work),
        }
    }

    pub(super) fn role(&self) -> Role {
        let touches = || self.uses.iter().map(|hold| hold.touch);
        if !self.comms.is_empty() {
            Role::Collective
        } else if touches().any(|touch| touch == Touch::Share) && !touches().any(Touch::is_exclusive) {
            Role::Relaxed
        } else {
            Role::Work
        }
    }

    pub(super) fn lacks_input(&self) -> bool {
        self.uses.iter().any(|hold| {
            matches!(hold.touch, Touch::Read | Touch::Update) && hold.block.is_spoiled(hold.region())
        })
    }

    pub(super) fn run(&mut self, stream: RawStream) -> Result<()> {
        let outcome =
            guarded(|| (self.work)(stream).map_err(|cause| Error::caused(ErrorKind::Failed, cause)));
        outcome.map_err(|error| error.in_task(&self.name))
    }

    /// Tells later steps whether its outputs are there, and its peers if they would wait in vain.
    pub(super) fn conclude(self, has_succeeded: bool) -> Result<()> {
        for hold in &self.uses {
            if hold.touch == Touch::Overwrite
                || !has_succeeded && matches!(hold.touch, Touch::Update | Touch::Share)
            {
                hold.block.set_spoiled(hold.region(), !has_succeeded);
            }
        }
        if !has_succeeded {
            self.comms.iter().for_each(Health::abort);
        }
        // What the body captured may panic as it is dropped.
        let Self { name, work, uses, .. } = self;
        drop(uses);
        guarded(|| {
            drop(work);
            Ok(())
        })
        .map_err(|error| error.in_task(&name))
    }
}

fn guarded(work: impl FnOnce() -> Result<()>) -> Result<()> {
    let describe = |panic: Box<dyn Any + Send>| {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref().copied());
        let error =
            Error::new(ErrorKind::Panicked, format!("it panicked: {}", text.unwrap_or("(no message)")));
        // Its drop is the user's code too.
        std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(panic))));
        Err(error)
    };
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(describe)
}
