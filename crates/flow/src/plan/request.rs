//! A task, as the planner is given it.

use std::rc::Rc;

use tutti::Communicator;

use super::{Handle, Operator};
use crate::region::Region;
use crate::run::Name;
use crate::{Few, Place};

#[derive(Clone, Copy)]
pub(crate) enum Mode<'a> {
    Read,
    Write,
    ReadWrite,
    /// Unless it `keeps` the earlier value, that is dropped.
    Relaxed {
        operator: &'a Operator,
        keeps: bool,
    },
}

/// One of a task's accesses.
#[derive(Clone)]
pub struct Use<'a> {
    pub(crate) handle: &'a Rc<Handle>,
    pub(crate) mode: Mode<'a>,
    /// The Rust type of an element and its size, unless it is a token.
    pub(crate) element: Option<(&'static str, usize)>,
    /// That of its view.
    pub(crate) shape: [usize; 3],
    /// How far from its own index a loop reads, if it says.
    pub(crate) halo: Option<&'a [usize; 3]>,
    /// None if it uses all of the datum.
    pub(crate) window: Option<Rc<Window>>,
}

/// A part of a datum. All is in the indices of the whole.
#[derive(Clone, Copy)]
pub(crate) struct Window {
    /// The shape of the whole.
    pub(crate) frame: [usize; 3],
    /// Where the view has its index 0.
    pub(crate) origin: [usize; 3],
    pub(crate) region: Region,
    /// What a new instance should hold, so that it will serve the next tasks too. It contains the region.
    pub(crate) room: Region,
}

impl Use<'_> {
    #[inline]
    pub(crate) fn region(&self) -> Region {
        self.window.as_ref().map_or(Region::ALL, |window| window.region.in_shape(window.frame))
    }

    pub(crate) fn only_reads(&self) -> bool {
        matches!(self.mode, Mode::Read)
    }

    pub(crate) fn is_relaxed(&self) -> bool {
        matches!(self.mode, Mode::Relaxed { .. })
    }

    /// Confines it to a region, which is in the indices of its view.
    pub(crate) fn narrow(&mut self, region: Region, room: Region) {
        let all = Region::of(self.shape);
        if !region.contains(&all) {
            let (frame, origin) =
                self.window.as_ref().map_or((self.shape, [0; 3]), |tile| (tile.frame, tile.origin));
            let [region, room] = [region, room].map(|part| part.within(&all).shifted(origin));
            self.window = Some(Rc::new(Window { frame, origin, region, room }));
        }
    }
}

pub(crate) struct Request<'a> {
    pub(crate) name: Name,
    pub(crate) place: Place,
    pub(crate) uses: Few<Use<'a>>,
    /// The parts that it needs of each relaxed datum: a power of two.
    pub(crate) parts: usize,
    pub(crate) comm: Option<&'a Communicator>,
    /// Whether the context has chosen its GPU.
    pub(crate) is_placed_automatically: bool,
}

impl<'a> Request<'a> {
    #[inline]
    pub(crate) fn new(name: Name, place: Place, uses: Few<Use<'a>>) -> Self {
        Self { name, place, uses, parts: 1, comm: None, is_placed_automatically: false }
    }
}
