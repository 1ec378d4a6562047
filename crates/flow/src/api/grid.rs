//! Several places for one loop.

use super::Extent;
use crate::region::Region;
use crate::{Error, Place, Result};

/// Each part of a loop is a task.
const MOST_PARTS: usize = 4096;

/// Places that share a loop, and how its indices are cut into *parts*. The places take those in turn.
///
/// At first the partition is *blocked*: each place has one part, an equal run of the first dimension. A place may be listed more than once,
/// for a larger share.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grid {
    places: Vec<Place>,
    /// The shape of a part, unless it is blocked.
    tile: Option<[usize; 3]>,
}

impl Grid {
    /// A blocked partition over these places.
    pub fn new(places: impl IntoIterator<Item = Place>) -> Self {
        Self { places: places.into_iter().collect(), tile: None }
    }

    /// One over all GPUs, or the host if none is usable.
    pub fn all_gpus() -> Self {
        let gpus = tutti::gpus().map_or(0, |gpus| gpus.len());
        Self::new((0..gpus).map(Place::Gpu).chain((gpus == 0).then_some(Place::Host)))
    }

    /// Makes it *cyclic*: a part has so many indices of the first dimension, and all of the others.
    #[must_use]
    pub fn cyclic(self, rows: usize) -> Self {
        self.tiled(rows)
    }

    /// Makes it *tiled*: a part has this shape, and all of the dimensions that it leaves out. Parts are in row-major order.
    #[must_use]
    pub fn tiled(self, shape: impl Extent) -> Self {
        Self { tile: Some(shape.padded_with(usize::MAX)), ..self }
    }

    /// Its places.
    pub fn places(&self) -> &[Place] {
        &self.places
    }

    /// There is at least one, so that even an empty loop gives its reductions their identity.
    pub(super) fn parts(&self, all: Region) -> Result<Vec<(Place, Region)>> {
        let (rows, places) = (all.extent()[0], self.places.len());
        if places == 0 || self.tile.is_some_and(|tile| tile.contains(&0)) {
            return Err(Error::refusal("a grid needs a place, and parts that are not empty"));
        }
        let block = |at: usize| {
            let [start, end] =
                [at, at + 1].map(|at| all.start[0] + (at as u128 * rows as u128 / places as u128) as usize);
            Region { start: [start, all.start[1], all.start[2]], end: [end, all.end[1], all.end[2]] }
        };
        let regions: Box<dyn ExactSizeIterator<Item = Region>> = match self.tile {
            Some(tile) => Box::new(all.tiles(tile)),
            None => Box::new((0..places).map(block)),
        };
        if regions.len() > MOST_PARTS {
            return Err(Error::refusal(format!(
                "it would have {} parts, and the most is {MOST_PARTS}; make them larger",
                regions.len()
            )));
        }
        let mut parts = Vec::from_iter(
            self.places.iter().copied().cycle().zip(regions).filter(|(_, region)| region.len() > 0),
        );
        parts.extend(parts.is_empty().then_some((self.places[0], all)));
        Ok(parts)
    }
}
