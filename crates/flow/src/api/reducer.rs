//! The operators of relaxed access.

use std::marker::PhantomData;
use std::sync::Arc;

use super::{Outcome, View, ViewMut};
use crate::plan::{Custom, Operator, Slot};
use crate::{Element, Host, Op, Stream};

/// How the parts of relaxed tasks are combined. An [`Op`] converts to one, except an average and for fp8.
///
/// Your own has two steps for each kind of place that its tasks run at: one sets the identity, and one combines the right
/// operand into the left. It need only be associative. The steps are given many parts at once, end to end in one dimension.
///
/// ```
/// let sum = tutti_flow::Reducer::<i32>::new("sum").on_host(
///     |parts| parts.fill(0),
///     |left, right| left.iter_mut().zip(right).for_each(|(left, right)| *left += right),
/// );
/// ```
pub struct Reducer<T> {
    pub(super) operator: Operator,
    element: PhantomData<T>,
}

impl<T: Element> Reducer<T> {
    /// An operator with no steps yet. The name is for errors and pictures.
    pub fn new(name: impl Into<String>) -> Self {
        Self { operator: Operator::Custom(Arc::new((name.into(), [None, None]))), element: PhantomData }
    }

    /// Gives it steps for the host. A built-in operator loses its own, at every place.
    #[must_use]
    pub fn on_host(
        self,
        identity: impl Fn(&mut [T]) + Send + Sync + 'static,
        combine: impl Fn(&mut [T], &[T]) + Send + Sync + 'static,
    ) -> Self {
        self.with::<Host, (), ()>(
            0,
            move |_, mut parts| identity(&mut parts),
            move |_, mut left, right| combine(&mut left, &right),
        )
    }

    /// Gives it steps that enqueue work on a GPU's stream. A built-in operator loses its own, at every place.
    #[must_use]
    pub fn on_stream<I: Outcome, C: Outcome>(
        self,
        identity: impl Fn(&Stream, ViewMut<'_, T, Stream>) -> I + Send + Sync + 'static,
        combine: impl Fn(&Stream, ViewMut<'_, T, Stream>, View<'_, T, Stream>) -> C + Send + Sync + 'static,
    ) -> Self {
        self.with(1, identity, combine)
    }

    fn with<Q, I: Outcome, C: Outcome>(
        self,
        side: usize,
        identity: impl Fn(&Stream, ViewMut<'_, T, Q>) -> I + Send + Sync + 'static,
        combine: impl Fn(&Stream, ViewMut<'_, T, Q>, View<'_, T, Q>) -> C + Send + Sync + 'static,
    ) -> Self {
        let mut custom = match &self.operator {
            Operator::Custom(custom) => (**custom).clone(),
            builtin => (builtin.name(), [None, None]),
        };
        // SAFETY: the planner calls these in steps that have the memory, at a place of this side.
        custom.1[side] = Some(unsafe {
            Custom {
                identity: Arc::new(move |stream, at, bytes| {
                    identity(stream, ViewMut::new(Slot::flat::<T>(at, bytes))).into_result()
                }),
                combine: Arc::new(move |stream, operands, bytes| {
                    let [left, right] = operands.map(|at| Slot::flat::<T>(at, bytes));
                    combine(stream, ViewMut::new(left), View::new(right)).into_result()
                }),
            }
        });
        Self { operator: Operator::Custom(Arc::new(custom)), ..self }
    }
}

impl<T: Element> From<Op> for Reducer<T> {
    fn from(op: Op) -> Self {
        let dtype = Some(T::DTYPE).filter(|dtype| dtype.size() == size_of::<T>());
        Self { operator: Operator::Builtin(op, dtype), element: PhantomData }
    }
}

impl<T> From<&Self> for Reducer<T> {
    fn from(reducer: &Self) -> Self {
        reducer.clone()
    }
}

impl<T> Clone for Reducer<T> {
    fn clone(&self) -> Self {
        Self { operator: self.operator.clone(), element: PhantomData }
    }
}

impl<T> std::fmt::Debug for Reducer<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Reducer({:?})", self.operator.name())
    }
}
