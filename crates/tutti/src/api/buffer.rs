//! The traits through which slices, streams and other crates' buffers enter a safe call.

use tutti_base::Result;
use tutti_plan::DType;

use super::call as raw;
use crate::communicator::Kept;

/// A type that calls can carry: the integers of 8 to 64 bits, `usize`, `isize`, `bool`, `f32`, `f64`, the floats of the
/// re-exported [`half`] and [`float8`] crates, and arrays of any element. Tutti's own operators combine an array number by number.
///
/// [`element!`](crate::element) implements it for a plain type of your own, as does an `unsafe impl` with an empty body. That travels as bytes, and
/// an [`Operator`](crate::Operator) combines it.
///
/// # Safety
/// The type must be laid out as one or more of `DTYPE`, with no padding, and with every value of those valid.
pub unsafe trait Element: Copy + Send + Sync + 'static {
    /// The type, as a value.
    const DTYPE: DType = DType::U8;

    /// Whether Tutti's own operators know it.
    #[doc(hidden)]
    const IS_NUMBERS: bool = size_of::<Self>() == Self::DTYPE.size();
}

/// How many of its `DTYPE` an element is.
pub(super) const fn units<T: Element>() -> usize {
    size_of::<T>() / T::DTYPE.size()
}

/// Lets a lone element be a buffer on the host. For an array, that would be ambiguous.
#[doc(hidden)]
#[macro_export]
macro_rules! one_element_buffer {
    ($name:ty) => {
        // SAFETY: the borrow lasts for the call.
        unsafe impl $crate::Input<$name, $crate::Host> for $name {
            #[inline]
            fn lend<'a>(&'a self, _: &'a $crate::Host) -> (*const [$name], impl Sized + 'a) {
                (::std::ptr::slice_from_raw_parts(self, 1), ())
            }
        }

        // SAFETY: the borrow is exclusive, and lasts for the call.
        unsafe impl $crate::Output<$name, $crate::Host> for $name {
            #[inline]
            fn lend_mut<'a>(&'a mut self, _: &'a $crate::Host) -> (*mut [$name], impl Sized + 'a) {
                (::std::ptr::slice_from_raw_parts_mut(self, 1), ())
            }
        }
    };
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        // SAFETY: these are plain numbers of those very formats.
        unsafe impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
        crate::one_element_buffer!($rust);
    )*};
}

elements!(i8 => I8, u8 => U8, i16 => I16, u16 => U16, i32 => I32, u32 => U32, i64 => I64, u64 => U64);
elements!(isize => I64, usize => U64);
elements!(half::f16 => F16, half::bf16 => BF16, f32 => F32, f64 => F64);
elements!(float8::F8E4M3 => F8E4M3, float8::F8E5M2 => F8E5M2, bool => Bool);

// SAFETY: an array has no padding.
unsafe impl<T: Element, const N: usize> Element for [T; N] {
    const DTYPE: DType = {
        assert!(N > 0, "an element cannot be empty");
        T::DTYPE
    };
    const IS_NUMBERS: bool = T::IS_NUMBERS;
}

/// Makes types of your own [`Element`]s, with no `unsafe`. Each must be [`bytemuck::Pod`].
///
/// ```
/// #[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
/// #[repr(C)]
/// struct Particle { position: [f32; 3], id: u32 }
/// tutti::element!(Particle);
///
/// tutti::spawn(2, |comm| {
///     let mut particle = Particle { position: [1.0; 3], id: comm.rank() as u32 };
///     comm.broadcast_in_place(&mut particle, 1)?;
///     assert_eq!(particle.id, 1);
///     Ok(())
/// })?;
/// # Ok::<(), tutti::Error>(())
/// ```
///
/// ```compile_fail,E0277
/// #[derive(Clone, Copy)]
/// struct Padded(u8, u32);
/// tutti::element!(Padded);
/// ```
#[macro_export]
macro_rules! element {
    ($($name:ty),+ $(,)?) => {$(
        const _: fn($name) -> $name = |value| $crate::bytemuck::cast::<$name, $name>(value);
        // SAFETY: a `Pod` has no padding, and any bytes are one.
        unsafe impl $crate::Element for $name {}
        $crate::one_element_buffer!($name);
    )+};
}

/// Where calls run: [`Host`], or a CUDA stream.
///
/// # Safety
/// A stream must stay live for as long as `self` does.
pub unsafe trait Queue {
    /// The queue, untyped.
    fn raw(&self) -> raw::Queue;

    /// The GPU of a stream. A default stream must say, since its handle is the same on every GPU.
    #[inline]
    fn device(&self) -> Option<usize> {
        None
    }

    /// Adds what must live for as long as a call on it may be in flight. The communicator keeps that.
    #[doc(hidden)]
    #[inline]
    fn keep_alive(&self, _kept: &Kept) -> Result<()> {
        Ok(())
    }
}

/// The calling thread, with buffers in host memory.
#[derive(Clone, Copy, Debug)]
pub struct Host;

// SAFETY: there is no stream.
unsafe impl Queue for Host {
    #[inline]
    fn raw(&self) -> raw::Queue {
        raw::Queue::Host
    }
}

/// A buffer of `T` that a call on `Q` can read. On the host, that is a slice, an array, a vector or a lone number.
///
/// # Safety
/// The elements must be memory of the queue's kind. From `lend` until the guard is dropped, and on a stream until
/// the work enqueued by then is done, safe code must be unable to free them, or to write them unless they are symmetric
/// memory. One-sided calls may change that at any time, which spoils only the values that a call reads.
pub unsafe trait Input<T: Element, Q: Queue> {
    /// The elements, and a guard that is dropped once the call has been enqueued.
    fn lend<'a>(&'a self, queue: &'a Q) -> (*const [T], impl Sized + 'a);

    /// The same for an object in a heap. Other queues must be able to use it meanwhile, as to signal a call that waits on it.
    #[doc(hidden)]
    #[inline]
    fn lend_symmetric<'a>(&'a self, queue: &'a Q) -> (*const [T], impl Sized + 'a) {
        self.lend(queue)
    }
}

/// A buffer of `T` that a call on `Q` can read and write.
///
/// # Safety
/// As for [`Input`], and safe code must be unable to read the elements either.
pub unsafe trait Output<T: Element, Q: Queue> {
    /// The elements, and a guard that is dropped once the call has been enqueued.
    fn lend_mut<'a>(&'a mut self, queue: &'a Q) -> (*mut [T], impl Sized + 'a);
}

macro_rules! host_buffers {
    ($([$($generics:tt)*] $buffer:ty),*) => {$(
        // SAFETY: the borrow lasts for the call, which is over when it returns.
        unsafe impl<T: Element, $($generics)*> Input<T, Host> for $buffer {
            #[inline]
            fn lend<'a>(&'a self, _: &'a Host) -> (*const [T], impl Sized + 'a) {
                (&raw const self[..], ())
            }
        }

        // SAFETY: the borrow is exclusive, and lasts for the call, which is over when it returns.
        unsafe impl<T: Element, $($generics)*> Output<T, Host> for $buffer {
            #[inline]
            fn lend_mut<'a>(&'a mut self, _: &'a Host) -> (*mut [T], impl Sized + 'a) {
                (&raw mut self[..], ())
            }
        }
    )*};
}

host_buffers!([] [T], [] Vec<T>, [] Box<[T]>, [const N: usize] [T; N]);
