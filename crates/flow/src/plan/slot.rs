//! Where a task finds its data.

use crate::region::{Region, elements};

/// A copy of some data, untyped. Kernels know its first three fields as `View` of `view.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Slot {
    /// That of the index 0, even if only other indices are `present`.
    pub(crate) address: usize,
    pub(crate) shape: [usize; 3],
    /// In elements, for the first two dimensions.
    pub(crate) strides: [usize; 2],
    /// The indices that the task may use: all, or those of one part of a loop.
    pub(crate) present: Region,
    /// Whether all are present, and lie end to end.
    pub(crate) is_slice: bool,
}

pub(crate) fn strides_of(extent: [usize; 3]) -> [usize; 2] {
    [extent[1].wrapping_mul(extent[2]), extent[2]]
}

/// Whether the elements of a box lie end to end.
pub(crate) fn is_contiguous(extent: [usize; 3], strides: [usize; 2]) -> bool {
    elements(extent) == 0 || (0..2).all(|at| extent[at] == 1 || strides[at] == strides_of(extent)[at])
}

impl Slot {
    #[inline]
    pub(crate) fn dense(address: usize, shape: [usize; 3]) -> Self {
        Self { address, shape, strides: strides_of(shape), present: Region::of(shape), is_slice: true }
    }

    /// Elements of `T` in one dimension.
    pub(crate) fn flat<T>(address: usize, bytes: usize) -> Self {
        Self::dense(address, [bytes / size_of::<T>(), 1, 1])
    }

    #[inline]
    pub(crate) fn address_of(&self, index: [usize; 3], element: usize) -> usize {
        self.address
            .wrapping_add((index[0] * self.strides[0] + index[1] * self.strides[1] + index[2]) * element)
    }
}
