//! The ways to combine elements that go beyond an [`Op`].

use std::marker::PhantomData;
use std::sync::Arc;
use tutti_base::op::Code;
use tutti_base::{Error, Result};
use tutti_plan::{MAX_ELEMENT, Op, Reducer};

use super::{Element, Input, Queue, call as raw};
use crate::Communicator;

/// What a call on `Q` can combine elements of `T` by: an [`Op`], a [`Premultiplied`] sum, either of them
/// [`ToF32`], or a reference to an [`Operator`].
///
/// # Safety
/// The result must read elements of `T` and write elements of `Out`, and lend any scalar as an [`Input`] does.
pub unsafe trait Reduction<'a, T: Element, Q: Queue> {
    /// The type of the output's elements.
    type Out: Element;

    /// The same, untyped, and a guard that is dropped once the call has been enqueued.
    fn lend(self, queue: &'a Q) -> Result<(raw::Reduction<'a>, impl Sized + 'a)>;
}

fn check_is_builtin<T: Element>() -> Result<()> {
    let name = std::any::type_name::<T>;
    if !T::IS_NUMBERS {
        return Err(Error::argument(format!(
            "Tutti's own operators do not know `{}`; pass an `Operator`",
            name()
        )));
    }
    Ok(())
}

fn check_is_scalar<T: Element>() -> Result<()> {
    check_is_builtin::<T>()?;
    if size_of::<T>() != T::DTYPE.size() {
        return Err(Error::argument("a scalar is one number; flatten the arrays, as `as_flattened` does"));
    }
    Ok(())
}

// SAFETY: these keep the type.
unsafe impl<'a, T: Element, Q: Queue> Reduction<'a, T, Q> for Op {
    type Out = T;

    #[inline]
    fn lend(self, _: &'a Q) -> Result<(raw::Reduction<'a>, impl Sized + 'a)> {
        check_is_builtin::<T>().map(|()| (self.into(), ()))
    }
}

/// The sum of each rank's input times that rank's own scalar. Floats narrower than `f32` are multiplied and added
/// as `f32`, and rounded once.
#[derive(Clone, Copy, Debug)]
pub struct Premultiplied<T>(pub T);

// SAFETY: it keeps the type.
unsafe impl<'a, T: Element, Q: Queue> Reduction<'a, T, Q> for Premultiplied<T> {
    type Out = T;

    fn lend(self, _: &'a Q) -> Result<(raw::Reduction<'a>, impl Sized + 'a)> {
        check_is_scalar::<T>()?;
        let mut bits = 0u64;
        // SAFETY: a built-in element has at most eight bytes.
        unsafe { (&raw mut bits).cast::<T>().write_unaligned(self.0) };
        Ok((raw::Reduction::premultiplied(bits), ()))
    }
}

/// [`Premultiplied`] by the one element of a buffer, which is read when the call runs: anew in each replay.
#[derive(Debug)]
pub struct PremultipliedBy<'a, B: ?Sized>(pub &'a B);

// SAFETY: it keeps the type, and passes on the buffer's guard.
unsafe impl<'a, T: Element, Q: Queue, B: Input<T, Q> + ?Sized> Reduction<'a, T, Q>
    for PremultipliedBy<'a, B>
{
    type Out = T;

    fn lend(self, queue: &'a Q) -> Result<(raw::Reduction<'a>, impl Sized + 'a)> {
        check_is_scalar::<T>()?;
        match self.0.lend(queue) {
            (scalar, guard) if scalar.len() == 1 => {
                Ok((raw::Reduction::premultiplied_by(scalar.cast()), guard))
            }
            (scalar, _) => {
                Err(Error::argument(format!("the scalar's buffer has {} elements; give it 1", scalar.len())))
            }
        }
    }
}

/// A built-in reduction of `f16` or `bf16` whose output is the `f32` that they are combined in, not rounded again.
#[derive(Clone, Copy, Debug)]
pub struct ToF32<R>(pub R);

// SAFETY: a call that widens is refused unless it is of 16-bit floats, and then writes `f32`.
unsafe impl<'a, T: Element, Q: Queue, R: Reduction<'a, T, Q>> Reduction<'a, T, Q> for ToF32<R> {
    type Out = f32;

    fn lend(self, queue: &'a Q) -> Result<(raw::Reduction<'a>, impl Sized + 'a)> {
        match self.0.lend(queue)? {
            (how, guard) if matches!(how.reducer, Reducer::Builtin { .. }) => {
                check_is_scalar::<T>().map(|()| (how.to_f32(), guard))
            }
            _ => Err(Error::argument("only Tutti's own operators can reduce into f32")),
        }
    }
}

/// An operator of your own, on an [`Element`] of up to 256 bytes.
///
/// It is applied in the same tree as any other, with the lower ranks on the left, so it need only be associative.
/// All ranks must give it the same name, by which they tell it from others.
///
/// ```
/// #[derive(Clone, Copy, Debug, PartialEq)]
/// #[repr(C)]
/// struct Best { score: f32, rank: u32 }
/// // SAFETY: it has no padding, and any bits are one.
/// unsafe impl tutti::Element for Best {}
///
/// let arg_max = tutti::Operator::new("arg_max", |a: Best, b: Best| if b.score > a.score { b } else { a });
/// tutti::spawn(3, |comm| {
///     let mut best = [Best { score: [1.0, 7.0, 7.0][comm.rank()], rank: comm.rank() as u32 }];
///     comm.all_reduce_in_place(&mut best, &arg_max)?;
///     assert_eq!(best, [Best { score: 7.0, rank: 1 }]);
///     Ok(())
/// })?;
/// # Ok::<(), tutti::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Operator<T> {
    pub(super) code: Arc<Code>,
    element: PhantomData<T>,
}

impl<T: Element> Operator<T> {
    /// An operator for host calls. If `combine` panics, the communicator fails.
    pub fn new(name: &str, combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        Self::of(RawOperator::new(name, Self::LAYOUT, Some(tutti_simd::Custom::new(combine)), None))
    }

    /// An operator for a rank's GPU calls, from CUDA C++ that includes nothing and defines these two:
    ///
    /// ```cpp
    /// struct Element { float score; unsigned rank; };   // laid out as T
    /// __device__ Element combine(Element a, Element b) { return b.score > a.score ? b : a; }
    /// ```
    ///
    /// It is compiled into kernels of its own, which are cached on disk and loaded now. It also serves the
    /// communicator's duplicates, and this process's other ranks on that GPU.
    ///
    /// # Safety
    /// `combine` must return a valid `T`, and touch no memory but its own.
    pub unsafe fn from_cuda(comm: &Communicator, name: &str, source: &str) -> Result<Self> {
        // SAFETY: passed on.
        unsafe { RawOperator::on_gpu(comm, name, Self::LAYOUT, source) }.map(Self::of)
    }

    const LAYOUT: (usize, usize) = {
        assert!(size_of::<T>() > 0 && size_of::<T>() <= MAX_ELEMENT, "an element has 1 to 256 bytes");
        // Ranks know an operator only by its name and size, so a peer's could make bytes that are no `bool`.
        assert!(!matches!(T::DTYPE, tutti_plan::DType::Bool), "`bool` has only Tutti's own operators");
        (size_of::<T>(), align_of::<T>())
    };

    fn of(RawOperator { code }: RawOperator) -> Self {
        Self { code, element: PhantomData }
    }
}

/// An [`Operator`](crate::Operator) for raw calls, whose elements are known only by their size.
#[derive(Clone, Debug)]
pub struct RawOperator {
    pub(super) code: Arc<Code>,
}

impl RawOperator {
    /// One for host calls. `pairs(left, right, result, count)` combines so many pairs of elements, and `result` may be either operand.
    pub fn on_host(
        name: &str,
        bytes: usize,
        pairs: impl Fn(*const u8, *const u8, *mut u8, usize) + Send + Sync + 'static,
    ) -> Result<Self> {
        check_layout((bytes, 1))?;
        Ok(Self::new(name, (bytes, 1), Some(tutti_simd::Custom::from_pairs(bytes, pairs)), None))
    }

    /// [`Operator::from_cuda`](crate::Operator::from_cuda), for elements of this size and alignment.
    ///
    /// # Safety
    /// `combine` must touch no memory but its own.
    pub unsafe fn on_gpu(
        comm: &Communicator,
        name: &str,
        layout: (usize, usize),
        source: &str,
    ) -> Result<Self> {
        check_layout(layout)?;
        let kernels = comm.gpu()?.compile(source, layout.0, layout.1);
        let kernels = kernels
            .map_err(|error| error.about(format_args!("operator `{name}` on rank {}", comm.rank())))?;
        Ok(Self::new(name, layout, None, Some(kernels)))
    }

    fn new(
        name: &str,
        (size, alignment): (usize, usize),
        on_host: Option<tutti_simd::Custom>,
        on_gpu: Option<tutti_gpu::Kernels>,
    ) -> Self {
        let (reducer, fingerprint) = Reducer::custom(name, size);
        let (on_host, on_gpu) =
            (on_host.map(|code| Box::new(code) as _), on_gpu.map(|code| Box::new(code) as _));
        Self {
            code: Arc::new(Code {
                name: name.to_owned(),
                reducer,
                fingerprint,
                alignment: alignment.min(16),
                on_host,
                on_gpu,
            }),
        }
    }
}

fn check_layout((size, alignment): (usize, usize)) -> Result<()> {
    if (1..=MAX_ELEMENT).contains(&size) && alignment.is_power_of_two() && size.is_multiple_of(alignment) {
        return Ok(());
    }
    Err(Error::argument(format!(
        "an operator's element has {size} bytes and the alignment {alignment}; it needs 1 to 256, and a power of two that divides them"
    )))
}

// SAFETY: it was made for `T`.
unsafe impl<'a, T: Element, Q: Queue> Reduction<'a, T, Q> for &'a Operator<T> {
    type Out = T;

    fn lend(self, _: &'a Q) -> Result<(raw::Reduction<'a>, impl Sized + 'a)> {
        Ok((self.into(), ()))
    }
}
