//! Operators. A `tutti_op` is the number of a built-in one, or a box.

use std::ffi::{CStr, c_char, c_void};

use tutti::Op;
use tutti::raw::{Operator, Reduction};
use tutti_ffi::{Failure, Outcome, needed};

use crate::submit::Comm;

/// By their numbers, from 1.
const BUILT_IN: [Op; 8] = [Op::Sum, Op::Product, Op::Min, Op::Max, Op::Average, Op::And, Op::Or, Op::Xor];
/// No box lies below this address.
const FIRST_BOX: usize = 4096;

pub(crate) enum Boxed {
    Own(Operator),
    Premultiplied(*const c_void),
}

pub(crate) type OpHandle = *mut Boxed;
type Combine = unsafe extern "C" fn(*const u8, *const u8, *mut u8, usize, *mut c_void);

/// # Safety
/// A box must not have been freed.
pub(crate) unsafe fn reduction<'a>(op: OpHandle) -> Outcome<Reduction<'a>> {
    if op.addr() < FIRST_BOX {
        let built_in = BUILT_IN.get(op.addr().wrapping_sub(1)).map(|op| Reduction::from(*op));
        return built_in.ok_or_else(|| Failure::argument("`op` is no operator"));
    }
    // SAFETY: it is one of our boxes.
    Ok(match unsafe { &*op } {
        Boxed::Own(operator) => operator.into(),
        Boxed::Premultiplied(scalar) => Reduction::premultiplied_by(*scalar),
    })
}

/// # Safety
/// It must be null, or end with a zero.
unsafe fn text<'a>(start: *const c_char, name: &str) -> Outcome<&'a str> {
    // SAFETY: passed on.
    let text = needed((!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }), name)?;
    text.to_str().map_err(|_| Failure::argument(format_args!("`{name}` is not UTF-8")))
}

fn hand_over(op: Option<&mut OpHandle>, boxed: Boxed) -> Outcome {
    needed(op, "op").map(|op| *op = Box::into_raw(Box::new(boxed)))
}

c_functions! {
    fn tutti_op_create(
        name: *const c_char, bytes: usize, combine: Option<Combine>, context: *mut c_void, op: Option<&mut
        OpHandle>,
    ) {
        let (combine, context) = (needed(combine, "combine")?, context.expose_provenance());
        let pairs = move |left, right, result, count| combine(left, right, result, count, std::ptr::with_exposed_provenance_mut(context));
        hand_over(op, Boxed::Own(Operator::on_host(text(name, "name")?, bytes, pairs)?))
    }

    fn tutti_op_create_cuda(
        comm: Comm<'_>, name: *const c_char, bytes: usize, alignment: usize, source: *const c_char,
        op: Option<&mut OpHandle>,
    ) {
        let (name, source) = (text(name, "name")?, text(source, "source")?);
        hand_over(op, Boxed::Own(Operator::on_gpu(needed(comm, "comm")?, name, (bytes, alignment), source)?))
    }

    fn tutti_op_create_premultiplied(scalar: *const c_void, op: Option<&mut OpHandle>) {
        hand_over(op, Boxed::Premultiplied(scalar))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tutti_op_destroy(op: OpHandle) {
    if op.addr() >= FIRST_BOX {
        // SAFETY: it is one of our boxes, which the caller frees once.
        drop(unsafe { Box::from_raw(op) });
    }
}
