//! What a task's body sees of its data.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use super::Extent;
use crate::plan::Slot;
use crate::{Element, Host};

/// Data that a task may read. On the [`Host`] it has [`at`](Self::at) and [`row`](Self::row), and is a slice if [it can be](Self::is_slice). On a [`Stream`](crate::Stream) it is a kernel's argument, and is
/// valid for the work that the body enqueues. Only the host's can go to another thread.
///
/// ```compile_fail,E0594
/// # fn f(flow: &tutti_flow::Context, x: &tutti_flow::Data<f32>) {
/// flow.task("cheat", x.read()).on_host(|mut x| x[0] = 1.0);
/// # }
/// ```
#[repr(transparent)]
pub struct View<'a, T, Q = Host>(Slot, PhantomData<&'a [T]>, PhantomData<Q>);

/// Data that a task may write. See [`View`].
#[repr(transparent)]
pub struct ViewMut<'a, T, Q = Host>(Slot, PhantomData<&'a mut [T]>, PhantomData<Q>);

macro_rules! views {
    ($($view:ident),*) => {$(
        impl<T: Element, Q> $view<'_, T, Q> {
            /// # Safety
            /// The slot must be memory of `Q`'s kind, which is lent in this way for the view's lifetime.
            #[inline]
            pub(super) unsafe fn new(slot: Slot) -> Self {
                Self(slot, PhantomData, PhantomData)
            }

            /// Its extents, with 1 for the dimensions that it lacks.
            pub fn shape(&self) -> [usize; 3] {
                self.0.shape
            }

            /// The number of its elements.
            #[inline]
            pub fn size(&self) -> usize {
                self.0.shape.iter().product()
            }

            /// How many elements lie between one index and the next, in each dimension. For a matrix, the first is BLAS's leading dimension.
            pub fn strides(&self) -> [usize; 3] {
                [self.0.strides[0], self.0.strides[1], 1]
            }

            /// Whether it has all its elements, end to end. A tile's rows may lie apart, and a loop's [halo](crate::Read::halo) has only some.
            pub fn is_slice(&self) -> bool {
                self.0.is_slice
            }

            /// Its first element, at the task's place.
            #[inline]
            pub fn as_ptr(&self) -> *const T {
                self.0.address as _
            }
        }

        impl<T: Element> $view<'_, T> {
                        /// The element at an index. As a slice does, it panics if there is none. An index needs all the data's dimensions.
            #[inline]
            #[track_caller]
            pub fn at(&self, index: impl Extent) -> &T {
                // SAFETY: it is host memory, and lent to the view.
                unsafe { &*(checked_address::<T, _>(&self.0, index) as *const T) }
            }

            /// The elements that have this first index. It panics unless they lie end to end, as those of a matrix's row do.
            #[track_caller]
            pub fn row(&self, row: usize) -> &[T] {
                // SAFETY: as above.
                unsafe { &*checked_row(&self.0, row) }
            }

            /// All its elements, in row-major order.
            pub fn to_vec(&self) -> Vec<T> {
                if self.is_slice() {
                    return self[..].to_vec();
                }
                self.0.present.tiles([1; 3]).map(|index| *self.at(index.start)).collect()
            }
}

        impl<T: Element> Deref for $view<'_, T> {
            type Target = [T];

            #[inline]
            #[track_caller]
            fn deref(&self) -> &[T] {
                assert!(self.0.is_slice, "{NO_SLICE}");
                // SAFETY: it is host memory, and lent to the view.
                unsafe { std::slice::from_raw_parts(self.as_ptr(), self.size()) }
            }
        }

        impl<T, Q> fmt::Debug for $view<'_, T, Q> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({:#x}, {:?})", stringify!($view), self.0.address, self.0.shape)
            }
        }
    )*};
}
views!(View, ViewMut);

impl<T: Element, Q> ViewMut<'_, T, Q> {
    /// Its first element, at the task's place.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.0.address as _
    }
}

impl<T: Element> ViewMut<'_, T> {
    /// [`Self::at`], to write.
    ///
    /// ```
    /// let mut grid = [0; 6];
    /// tutti_flow::Context::run(|flow| {
    ///     let grid = flow.data("grid", &mut grid).reshaped([2, 3])?;
    ///     flow.task("mark", grid.read_write()).on_host(|mut grid| *grid.at_mut([1, 0]) = 7)
    /// })?;
    /// assert_eq!(grid, [0, 0, 0, 7, 0, 0]);
    /// # Ok::<(), tutti_flow::Error>(())
    /// ```
    #[inline]
    #[track_caller]
    pub fn at_mut(&mut self, index: impl Extent) -> &mut T {
        // SAFETY: it is host memory, and lent to this view alone.
        unsafe { &mut *(checked_address::<T, _>(&self.0, index) as *mut T) }
    }

    /// [`Self::row`], to write.
    #[track_caller]
    pub fn row_mut(&mut self, row: usize) -> &mut [T] {
        // SAFETY: as above.
        unsafe { &mut *checked_row(&self.0, row) }
    }
}

impl<T: Element> DerefMut for ViewMut<'_, T> {
    #[inline]
    #[track_caller]
    fn deref_mut(&mut self) -> &mut [T] {
        assert!(self.0.is_slice, "{NO_SLICE}");
        // SAFETY: it is host memory, and lent to this view alone.
        unsafe { std::slice::from_raw_parts_mut(self.as_mut_ptr(), self.size()) }
    }
}

const NO_SLICE: &str =
    "this view is of a tile or a halo, whose elements do not all lie end to end; use `at` or `row`";

#[inline]
#[track_caller]
fn checked_address<T, S: Extent>(slot: &Slot, index: S) -> usize {
    let (index, Slot { shape, present, .. }) = (index.padded_with(0), slot);
    let is_within = |at: usize| {
        (present.start[at]..present.end[at]).contains(&index[at]) && (at < S::DIMENSIONS || shape[at] == 1)
    };
    if !(0..3).all(is_within) {
        refuse_index(slot, &index[..S::DIMENSIONS]);
    }
    slot.address_of(index, size_of::<T>())
}

#[cold]
#[track_caller]
fn refuse_index(Slot { shape, present, .. }: &Slot, index: &[usize]) -> ! {
    assert!(
        shape[index.len()..].iter().all(|extent| *extent == 1),
        "the index {index:?} has too few dimensions for the shape {shape:?}"
    );
    assert!(
        present.extent() == *shape,
        "the index {index:?} is outside {present}, which is all that the loop's halo has"
    );
    panic!("the index {index:?} is outside the shape {shape:?}")
}

#[track_caller]
fn checked_row<T>(slot: &Slot, row: usize) -> *mut [T] {
    let ([_, columns, depth], extent) = (slot.shape, slot.present.extent());
    assert!(extent[1..] == [columns, depth] && (columns <= 1 || slot.strides[1] == depth), "{NO_SLICE}");
    let first =
        if columns * depth == 0 { align_of::<T>() } else { checked_address::<T, _>(slot, [row, 0, 0]) };
    std::ptr::slice_from_raw_parts_mut(first as *mut T, columns * depth)
}
