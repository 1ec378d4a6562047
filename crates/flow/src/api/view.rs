//! What a task's body sees of its data.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use super::Extent;
use super::data::elements;
use crate::{Element, Host};

/// A copy of some data, untyped. Kernels know it as `View` of `view.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Slot {
    pub(super) address: usize,
    pub(super) shape: [usize; 3],
}

/// Data that a task may read. On the [`Host`] it is a slice. On a [`Stream`](crate::Stream) it is a kernel's argument, and is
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

            /// Its first element, at the task's place.
            #[inline]
            pub fn as_ptr(&self) -> *const T {
                self.0.address as _
            }
        }

        impl<T: Element> $view<'_, T> {
            /// The element at an index. It panics outside the shape, as a slice does.
            #[inline]
            pub fn at(&self, index: impl Extent) -> &T {
                &self[self.0.offset(index)]
            }
        }

        impl<T: Element> Deref for $view<'_, T> {
            type Target = [T];

            #[inline]
            fn deref(&self) -> &[T] {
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
    pub fn at_mut(&mut self, index: impl Extent) -> &mut T {
        let offset = self.0.offset(index);
        &mut self[offset]
    }
}

impl<T: Element> DerefMut for ViewMut<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: it is host memory, and lent to this view alone.
        unsafe { std::slice::from_raw_parts_mut(self.as_mut_ptr(), self.size()) }
    }
}

impl Slot {
    /// Elements of `T` in one dimension.
    pub(super) fn flat<T>(address: usize, bytes: usize) -> Self {
        Self { address, shape: [bytes / size_of::<T>(), 1, 1] }
    }

    pub(super) fn len(self) -> usize {
        elements(self.shape)
    }

    #[inline]
    #[track_caller]
    fn offset(self, index: impl Extent) -> usize {
        let (index, shape) = (index.padded_with(0), self.shape);
        assert!((0..3).all(|at| index[at] < shape[at]), "the index {index:?} is outside the shape {shape:?}");
        (index[0] * shape[1] + index[1]) * shape[2] + index[2]
    }
}
