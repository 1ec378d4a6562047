//! How a task declares its use of data, and the views that its body gets in return.

use super::{Data, Extent, Reducer, Token, View, ViewMut};
use crate::plan::{Mode, Slot, Use};
use crate::region::elements;
use crate::{Element, Few};

/// From [`Data::read`]. The body gets a [`View`], in a loop too.
#[derive(Debug)]
pub struct Read<T> {
    pub(super) data: Data<T>,
    pub(super) halo: Option<[usize; 3]>,
}

impl<T> Read<T> {
    /// Says that each index of a loop reads at most so far from itself, in every dimension, or in each. Only those elements then move to
    /// the loop's places, and only their writers are waited for. Other tasks ignore this.
    #[must_use]
    pub fn halo<S: Extent>(self, reach: S) -> Self {
        let each = reach.padded_with(0);
        Self { halo: Some(if S::DIMENSIONS == 1 { [each[0]; 3] } else { each }), ..self }
    }
}

/// From [`Data::write`] or [`Data::read_write`]. The body gets a [`ViewMut`], and that of a loop on the host its own element.
#[derive(Debug)]
pub struct Write<T> {
    pub(super) data: Data<T>,
    pub(super) reads: bool,
}

/// From [`Data::relaxed`] or [`Data::reduce`]. The body gets a [`ViewMut`] of its part, in a loop too.
#[derive(Debug)]
pub struct Relaxed<T> {
    pub(super) data: Data<T>,
    pub(super) reducer: Reducer<T>,
    pub(super) keeps: bool,
}

/// From [`Token::read`] or [`Token::write`].
#[derive(Debug)]
pub struct Turn {
    pub(super) token: Token,
    pub(super) writes: bool,
}

/// A task's accesses: a [`Read`], [`Write`], [`Relaxed`] or [`Turn`], a tuple of up to eight, or a `Vec`. They nest.
///
/// # Safety
/// Only this crate implements it. Each view must keep to the mode that is declared for it.
pub unsafe trait Accesses: 'static {
    /// What a task's body gets, when it runs on `Q`.
    type Views<'a, Q>;
    /// What the body of a loop on the host gets, for each index.
    type Items<'a>;

    /// Where the data lie for one task.
    #[doc(hidden)]
    type Slots: Send + Sync + 'static;
    /// What one thread of a loop holds.
    #[doc(hidden)]
    type Held;

    #[doc(hidden)]
    fn declare<'a>(&'a self, uses: &mut Few<Use<'a>>);
    /// Takes a slot for each use that it declared.
    #[doc(hidden)]
    fn bind(&self, slots: &mut dyn Iterator<Item = Slot>) -> Self::Slots;
    /// The task must be running on `Q` for `'a`, and have no other views.
    #[doc(hidden)]
    unsafe fn views<'a, Q>(slots: &Self::Slots) -> Self::Views<'a, Q>;
    /// The loop must be running while the result lasts, and no other thread may hold that part.
    #[doc(hidden)]
    unsafe fn hold(slots: &Self::Slots, part: usize) -> Self::Held;
    /// The index is so many steps on from `first`, in a dimension that is contiguous. All that is written must have it, and no other thread take it.
    #[doc(hidden)]
    unsafe fn items(held: &mut Self::Held, first: [usize; 3], step: usize) -> Self::Items<'_>;
}

/// A thread's copy of its part, since neighbouring parts may share a cache line.
pub struct HeldPart<T: Copy> {
    values: Vec<T>,
    home: Slot,
}

impl<T: Copy> Drop for HeldPart<T> {
    fn drop(&mut self) {
        // SAFETY: the part is still this thread's, and has as many elements.
        unsafe {
            self.values.as_ptr().copy_to_nonoverlapping(self.home.address as *mut T, self.values.len())
        };
    }
}

/// The members that all accesses to data have alike.
macro_rules! of_data {
    ($view:ident, |$this:ident| $data:expr, $mode:expr, $halo:expr) => {
        type Views<'a, Q> = $view<'a, T, Q>;
        type Slots = Slot;

        fn declare<'a>(&'a self, uses: &mut Few<Use<'a>>) {
            let ($this, element) = (self, Some((std::any::type_name::<T>(), size_of::<T>())));
            uses.push(Use {
                handle: &$data.handle,
                mode: $mode,
                element,
                shape: $data.shape,
                halo: $halo,
                window: $data.tile.clone(),
            });
        }

        fn bind(&self, slots: &mut dyn Iterator<Item = Slot>) -> Slot {
            slots.next().unwrap_or(Slot::dense(0, [0; 3]))
        }

        #[inline]
        unsafe fn views<'a, Q>(slot: &Slot) -> $view<'a, T, Q> {
            // SAFETY: the task holds the slot's memory for `'a`, in this mode.
            unsafe { $view::new(*slot) }
        }
    };
}

// SAFETY: neither view can write.
unsafe impl<T: Element> Accesses for Read<T> {
    of_data!(View, |this| this.data, Mode::Read, this.halo.as_ref());
    type Items<'a> = View<'a, T>;
    type Held = Slot;

    unsafe fn hold(slot: &Slot, _: usize) -> Slot {
        *slot
    }

    #[inline]
    unsafe fn items(slot: &mut Slot, _: [usize; 3], _: usize) -> View<'_, T> {
        // SAFETY: the loop holds the slot's memory for reading.
        unsafe { View::new(*slot) }
    }
}

// SAFETY: both modes write.
unsafe impl<T: Element> Accesses for Write<T> {
    of_data!(ViewMut, |this| this.data, if this.reads { Mode::ReadWrite } else { Mode::Write }, None);
    type Items<'a> = &'a mut T;
    type Held = Slot;

    unsafe fn hold(slot: &Slot, _: usize) -> Slot {
        *slot
    }

    #[inline]
    unsafe fn items(slot: &mut Slot, first: [usize; 3], step: usize) -> &mut T {
        // SAFETY: the index is within the data, and no other iteration has it.
        unsafe { &mut *(slot.address_of(first, size_of::<T>()) as *mut T).add(step) }
    }
}

// SAFETY: a part is one task's, or one thread's.
unsafe impl<T: Element> Accesses for Relaxed<T> {
    of_data!(
        ViewMut,
        |this| this.data,
        Mode::Relaxed { operator: &this.reducer.operator, keeps: this.keeps },
        None
    );
    type Items<'a> = ViewMut<'a, T>;
    type Held = HeldPart<T>;

    unsafe fn hold(first: &Slot, part: usize) -> HeldPart<T> {
        let home = Slot { address: first.address + part * elements(first.shape) * size_of::<T>(), ..*first };
        // SAFETY: the part's home is this thread's for as long as it is held.
        HeldPart { values: unsafe { View::<T>::new(home) }.to_vec(), home }
    }

    #[inline]
    unsafe fn items(held: &mut HeldPart<T>, _: [usize; 3], _: usize) -> ViewMut<'_, T> {
        // SAFETY: the copy is borrowed, and has the part's shape.
        unsafe { ViewMut::new(Slot { address: held.values.as_mut_ptr() as usize, ..held.home }) }
    }
}

// SAFETY: it has no view.
unsafe impl Accesses for Turn {
    type Views<'a, Q> = ();
    type Items<'a> = ();
    type Slots = ();
    type Held = ();

    fn declare<'a>(&'a self, uses: &mut Few<Use<'a>>) {
        let mode = if self.writes { Mode::ReadWrite } else { Mode::Read };
        uses.push(Use {
            handle: &self.token.0,
            mode,
            element: None,
            shape: [0; 3],
            halo: None,
            window: None,
        });
    }

    fn bind(&self, slots: &mut dyn Iterator<Item = Slot>) {
        slots.next();
    }

    unsafe fn views<'a, Q>(_: &()) -> Self::Views<'a, Q> {}
    unsafe fn hold(_: &(), _: usize) {}
    unsafe fn items(_: &mut (), _: [usize; 3], _: usize) {}
}

// SAFETY: it passes everything on, in order.
unsafe impl<A: Accesses> Accesses for Vec<A> {
    type Views<'a, Q> = Vec<A::Views<'a, Q>>;
    type Items<'a> = Vec<A::Items<'a>>;
    type Slots = Vec<A::Slots>;
    type Held = Vec<A::Held>;

    fn declare<'a>(&'a self, uses: &mut Few<Use<'a>>) {
        self.iter().for_each(|access| access.declare(uses));
    }

    fn bind(&self, slots: &mut dyn Iterator<Item = Slot>) -> Self::Slots {
        self.iter().map(|access| access.bind(slots)).collect()
    }

    unsafe fn views<'a, Q>(slots: &Self::Slots) -> Self::Views<'a, Q> {
        // SAFETY: each part has slots of its own, which this task holds.
        slots.iter().map(|slots| unsafe { A::views(slots) }).collect()
    }

    unsafe fn hold(slots: &Self::Slots, part: usize) -> Self::Held {
        // SAFETY: each part has slots of its own, which this task holds.
        slots.iter().map(|slots| unsafe { A::hold(slots, part) }).collect()
    }

    unsafe fn items(held: &mut Self::Held, first: [usize; 3], step: usize) -> Self::Items<'_> {
        // SAFETY: each part has slots of its own, which this task holds.
        held.iter_mut().map(|held| unsafe { A::items(held, first, step) }).collect()
    }
}

macro_rules! tuple {
    ($($part:ident $at:tt),*) => {
        #[allow(unused_variables, unused_unsafe, clippy::unused_unit, reason = "one tuple is empty")]
        // SAFETY: it passes everything on, in order.
        unsafe impl<$($part: Accesses),*> Accesses for ($($part,)*) {
            type Views<'a, Q> = ($($part::Views<'a, Q>,)*);
            type Items<'a> = ($($part::Items<'a>,)*);
            type Slots = ($($part::Slots,)*);
            type Held = ($($part::Held,)*);

            fn declare<'a>(&'a self, uses: &mut Few<Use<'a>>) {
                $(self.$at.declare(uses);)*
            }

            fn bind(&self, slots: &mut dyn Iterator<Item = Slot>) -> Self::Slots {
                ($(self.$at.bind(slots),)*)
            }

            #[inline]
            unsafe fn views<'a, Q>(slots: &Self::Slots) -> Self::Views<'a, Q> {
                // SAFETY: each part has slots of its own, which this task holds.
                unsafe { ($($part::views(&slots.$at),)*) }
            }

            unsafe fn hold(slots: &Self::Slots, part: usize) -> Self::Held {
                // SAFETY: each part has slots of its own, which this task holds.
                unsafe { ($($part::hold(&slots.$at, part),)*) }
            }

            #[inline]
            unsafe fn items(held: &mut Self::Held, first: [usize; 3], step: usize) -> Self::Items<'_> {
                // SAFETY: each part has slots of its own, which this task holds.
                unsafe { ($($part::items(&mut held.$at, first, step),)*) }
            }
        }
    };
}
for_tuples!(tuple);
