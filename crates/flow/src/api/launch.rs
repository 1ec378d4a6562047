//! Launching a user's kernel from a task.

use tutti::float8::{F8E4M3, F8E5M2};
use tutti::half::{bf16, f16};
use tutti::raw::{HeapHandle, TeamHandle};

use super::{View, ViewMut};
use crate::gpu::{Argument, Kernel, Launch, Stream};
use crate::{Element, Result};

/// A kernel's arguments: a number, a [`Value`], the handle of a heap or a team, a reference to a view on a stream, or a tuple of up to eight
/// of these. Tuples nest.
pub trait Arguments {
    #[doc(hidden)]
    fn list(&self, all: &mut Vec<Argument>);
}

macro_rules! scalars {
    ($($scalar:ty),*) => {$(
        impl Arguments for $scalar {
            fn list(&self, all: &mut Vec<Argument>) {
                all.push(Argument::of(self));
            }
        }
    )*};
}
scalars!(bool, i8, u8, i16, u16, i32, u32, i64, u64, isize, usize, f32, f64);
scalars!(f16, bf16, F8E4M3, F8E5M2, HeapHandle, TeamHandle);

/// Any element as a kernel's argument, such as a plain struct of your own.
#[derive(Clone, Copy, Debug)]
pub struct Value<T>(pub T);

impl<T: Element> Arguments for Value<T> {
    fn list(&self, all: &mut Vec<Argument>) {
        all.push(Argument::of(&self.0));
    }
}

impl<T: Element> Arguments for &View<'_, T, Stream> {
    fn list(&self, all: &mut Vec<Argument>) {
        all.push(Argument::of(*self));
    }
}

impl<T: Element> Arguments for &ViewMut<'_, T, Stream> {
    fn list(&self, all: &mut Vec<Argument>) {
        all.push(Argument::of(*self));
    }
}

macro_rules! tuple {
    ($($part:ident $at:tt),*) => {
        impl<$($part: Arguments),*> Arguments for ($($part,)*) {
            fn list(&self, _all: &mut Vec<Argument>) {
                $(self.$at.list(_all);)*
            }
        }
    };
}
super::for_tuples!(tuple);

impl Stream {
    /// Launches a grid of `blocks` blocks of `threads` threads. With no blocks it does nothing.
    ///
    /// # Safety
    /// These must be the kernel's arguments. It must stay within its views, and write only those that are mutable.
    pub unsafe fn launch(
        &self,
        kernel: Kernel,
        blocks: u32,
        threads: u32,
        arguments: impl Arguments,
    ) -> Result<()> {
        // SAFETY: passed on.
        unsafe { self.launch_with(kernel, Launch::new(blocks, threads), arguments) }
    }

    /// Launches a grid of up to three dimensions, which may have dynamic shared memory, and be cooperative.
    ///
    /// # Safety
    /// As for [`Self::launch`].
    pub unsafe fn launch_with(
        &self,
        kernel: Kernel,
        launch: Launch,
        arguments: impl Arguments,
    ) -> Result<()> {
        let mut all = Vec::new();
        arguments.list(&mut all);
        // SAFETY: the list points at the caller's arguments, which outlive the call.
        unsafe { self.launch_listed(kernel, launch, &all) }
    }
}
