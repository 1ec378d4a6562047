//! Boxes of indices, and maps that keep a value for each.

use std::collections::HashMap;

use smallvec::{SmallVec, smallvec};

use crate::Few;

/// A box of indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Region {
    pub(crate) start: [usize; 3],
    pub(crate) end: [usize; 3],
}

fn zip(left: [usize; 3], right: [usize; 3], each: impl Fn(usize, usize) -> usize) -> [usize; 3] {
    std::array::from_fn(|at| each(left[at], right[at]))
}

pub(crate) fn elements(shape: [usize; 3]) -> usize {
    shape.into_iter().fold(1, usize::saturating_mul)
}

impl Region {
    /// All of some data, in whatever shape it is seen.
    pub(crate) const ALL: Self = Self::of([usize::MAX; 3]);

    pub(crate) const fn of(shape: [usize; 3]) -> Self {
        Self { start: [0; 3], end: shape }
    }

    /// Returns [`Self::ALL`] in place of all of this shape.
    pub(crate) fn in_shape(self, shape: [usize; 3]) -> Self {
        if self.contains(&Self::of(shape)) { Self::ALL } else { self }
    }

    pub(crate) fn extent(&self) -> [usize; 3] {
        zip(self.end, self.start, usize::saturating_sub)
    }

    pub(crate) fn len(&self) -> usize {
        elements(self.extent())
    }

    #[inline]
    pub(crate) fn contains(&self, other: &Self) -> bool {
        (0..3).all(|at| self.start[at] <= other.start[at] && other.end[at] <= self.end[at])
    }

    #[inline]
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        (0..3).all(|at| self.start[at].max(other.start[at]) < self.end[at].min(other.end[at]))
    }

    #[inline]
    pub(crate) fn within(&self, other: &Self) -> Self {
        Self { start: zip(self.start, other.start, usize::max), end: zip(self.end, other.end, usize::min) }
    }

    pub(crate) fn shifted(&self, by: [usize; 3]) -> Self {
        Self {
            start: zip(self.start, by, usize::saturating_add),
            end: zip(self.end, by, usize::saturating_add),
        }
    }

    pub(crate) fn widened(&self, by: [usize; 3]) -> Self {
        Self {
            start: zip(self.start, by, usize::saturating_sub),
            end: zip(self.end, by, usize::saturating_add),
        }
    }

    /// The boxes that are left of it around one that it contains.
    fn around(mut self, inner: &Self) -> Few<Self> {
        let mut rest = Few::new();
        for at in 0..3 {
            let [mut before, mut after] = [self; 2];
            (before.end[at], after.start[at]) = (inner.start[at], inner.end[at]);
            rest.extend([before, after].into_iter().filter(|part| part.start[at] < part.end[at]));
            (self.start[at], self.end[at]) = (inner.start[at], inner.end[at]);
        }
        rest
    }

    /// Cuts it into tiles of at most this extent, in row-major order.
    pub(crate) fn tiles(self, most: [usize; 3]) -> impl ExactSizeIterator<Item = Self> {
        let counts = zip(self.extent(), most, usize::div_ceil);
        (0..elements(counts)).map(move |number| {
            let place = [number / counts[2] / counts[1], number / counts[2] % counts[1], number % counts[2]];
            Self::of(most).shifted(zip(place, most, usize::saturating_mul)).shifted(self.start).within(&self)
        })
    }
}

impl std::fmt::Display for Region {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}", [0, 1, 2].map(|at| self.start[at]..self.end[at]))
    }
}

/// A value for each index. Its *cells* are boxes that do not overlap, and are cut as finely as its uses need.
pub(crate) struct RegionMap<V> {
    bounds: Region,
    cells: SmallVec<[(Region, V); 1]>,
    /// Where each cell is in the list, once there are several. So using a tile again takes no search.
    places: HashMap<Region, usize>,
}

impl<V: Clone + Default> Default for RegionMap<V> {
    fn default() -> Self {
        Self::new(V::default())
    }
}

impl<V: Clone> RegionMap<V> {
    pub(crate) fn new(value: V) -> Self {
        Self { bounds: Region::ALL, cells: smallvec![(Region::ALL, value)], places: HashMap::new() }
    }

    /// Leaves out the indices beyond a shape. It must not have been cut yet.
    pub(crate) fn restrict(&mut self, shape: [usize; 3]) {
        self.bounds = Region::of(shape);
        self.cells[0].0 = self.bounds;
    }

    /// The parts of cells that lie in a region.
    #[inline]
    pub(crate) fn overlapping<'a>(&'a self, region: &'a Region) -> impl Iterator<Item = (Region, &'a V)> {
        let cells = self.places.get(region).map_or(&self.cells[..], |at| &self.cells[*at..=*at]);
        cells
            .iter()
            .filter(|(cell, _)| cell.overlaps(region))
            .map(|(cell, value)| (cell.within(region), value))
    }

    /// Cuts the cells at a region's edges, and calls `change` for those within it.
    #[inline]
    pub(crate) fn change(&mut self, region: &Region, mut change: impl FnMut(&mut V)) {
        if region.contains(&self.bounds) {
            return self.cells.iter_mut().for_each(|(_, value)| change(value));
        }
        self.cut(region).into_iter().for_each(|at| change(&mut self.cells[at].1));
    }

    /// Makes one cell of a region.
    #[inline]
    pub(crate) fn set(&mut self, region: &Region, value: V) {
        if region.contains(&self.bounds) {
            self.cells.truncate(1);
            self.cells[0] = (self.bounds, value);
            return self.places.clear();
        }
        let within = self.cut(region);
        let Some((&first, others)) = within.split_first() else { return };
        for &at in others.iter().rev() {
            self.places.remove(&self.cells.swap_remove(at).0);
            self.places.extend(self.cells.get(at).map(|(moved, _)| (*moved, at)));
        }
        self.cells[first].1 = value;
        self.resize(first, region.within(&self.bounds));
    }

    /// Returns the places of the cells within the region, in order.
    fn cut(&mut self, region: &Region) -> Few<usize> {
        if let Some(at) = self.places.get(region) {
            return smallvec![*at];
        }
        let within = Few::from_iter((0..self.cells.len()).filter(|at| self.cells[*at].0.overlaps(region)));
        for &at in &within {
            let inner = self.cells[at].0.within(region);
            for rest in self.cells[at].0.around(&inner) {
                self.places.insert(rest, self.cells.len());
                self.cells.push((rest, self.cells[at].1.clone()));
            }
            self.resize(at, inner);
        }
        within
    }

    fn resize(&mut self, at: usize, cell: Region) {
        if self.cells[at].0 != cell {
            self.places.remove(&std::mem::replace(&mut self.cells[at].0, cell));
            self.places.insert(cell, at);
        }
    }
}

#[cfg(test)]
#[test]
fn a_map_equals_an_array() {
    const SHAPE: [usize; 3] = [5, 4, 3];
    let mut dice = fastrand::Rng::with_seed(1);
    let (mut map, mut array) = (RegionMap::new(0), HashMap::<_, u32>::new());
    map.restrict(SHAPE);
    for value in 0..2000 {
        let start = SHAPE.map(|end| dice.usize(..end));
        let region = Region { start, end: std::array::from_fn(|at| dice.usize(start[at]..=SHAPE[at])) };
        let sets = dice.bool();
        if sets {
            map.set(&region, value)
        } else {
            map.change(&region, |old| *old += value)
        }
        for index in region.tiles([1; 3]) {
            let old = array.entry(index).or_default();
            *old = if sets { value } else { *old + value };
        }
        assert_eq!(map.overlapping(&Region::ALL).map(|(cell, _)| cell.len()).sum::<usize>(), elements(SHAPE));
        for asked in [Region::ALL, region] {
            for (cell, value) in map.overlapping(&asked) {
                assert!(cell.tiles([1; 3]).all(|index| array.get(&index).unwrap_or(&0) == value));
            }
        }
    }
}
