//! Shapes, indices, and boxes of indices.

use std::ops::Range;

use crate::region::Region;

mod sealed {
    pub trait Sealed {}
    impl Sealed for usize {}
    impl<const N: usize> Sealed for [usize; N] {}
    impl Sealed for super::Range<usize> {}
    impl<const N: usize> Sealed for [super::Range<usize>; N] {}
}

/// A shape, or an index into one: a `usize`, or an array of one to three. The last dimension is contiguous.
pub trait Extent: sealed::Sealed + Copy + Send + Sync + 'static {
    #[doc(hidden)]
    const DIMENSIONS: usize;
    #[doc(hidden)]
    fn padded_with(self, filler: usize) -> [usize; 3];
    #[doc(hidden)]
    fn trimmed(all: [usize; 3]) -> Self;

    #[doc(hidden)]
    fn padded(self) -> [usize; 3] {
        self.padded_with(1)
    }
}

impl Extent for usize {
    const DIMENSIONS: usize = 1;

    #[inline]
    fn padded_with(self, filler: usize) -> [usize; 3] {
        [self, filler, filler]
    }

    #[inline]
    fn trimmed(all: [usize; 3]) -> Self {
        all[0]
    }
}

impl<const N: usize> Extent for [usize; N] {
    const DIMENSIONS: usize = {
        assert!(1 <= N && N <= 3, "a shape has one to three dimensions");
        N
    };

    #[inline]
    fn padded_with(self, filler: usize) -> [usize; 3] {
        std::array::from_fn(|at| if at < Self::DIMENSIONS { self[at] } else { filler })
    }

    #[inline]
    fn trimmed(all: [usize; 3]) -> Self {
        std::array::from_fn(|at| all[at])
    }
}

/// A box of indices: all those of an [`Extent`], or a range, or an array of a range for each dimension.
pub trait Indices: sealed::Sealed {
    /// One of them.
    type Index: Extent;

    /// Whether it is given by ranges.
    #[doc(hidden)]
    const IS_RANGE: bool = true;
    #[doc(hidden)]
    fn region(self) -> Region;
}

impl<S: Extent> Indices for S {
    type Index = S;
    const IS_RANGE: bool = false;

    fn region(self) -> Region {
        Region::of(self.padded())
    }
}

impl Indices for Range<usize> {
    type Index = usize;

    fn region(self) -> Region {
        [self].region()
    }
}

impl<const N: usize> Indices for [Range<usize>; N] {
    type Index = [usize; N];

    /// A range that ends before it starts is empty, as in a `for`.
    fn region(self) -> Region {
        Region {
            start: self.each_ref().map(|range| range.start.min(range.end)).padded_with(0),
            end: self.map(|range| range.end).padded(),
        }
    }
}
