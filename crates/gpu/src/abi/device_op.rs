//! A type and an operator, in the few cases that kernels tell apart.

use tutti_base::op::{Operand, Request};
use tutti_plan::mirrored;
use tutti_plan::{Call, DType, Op, Reducer};

/// Signed and unsigned integers share one.
#[derive(Clone, Copy, Default)]
#[repr(u8)]
pub(crate) enum Format {
    #[default]
    Int8,
    Int16,
    Int32,
    Int64,
    F16,
    BF16,
    F32,
    F64,
    E4M3,
    E5M2,
    Bits,
    E4M3Fnuz,
    E5M2Fnuz,
}

mirrored!(
    enum Format {
        Int8,
        Int16,
        Int32,
        Int64,
        F16,
        BF16,
        F32,
        F64,
        E4M3,
        E5M2,
        Bits,
        E4M3Fnuz,
        E5M2Fnuz,
    }
);

/// The other operators are these, on bits that are flipped.
#[derive(Clone, Copy, Default)]
#[repr(u8)]
pub(crate) enum Combine {
    #[default]
    Sum,
    Product,
    Min,
    And,
    Xor,
    /// Only for FNUZ, whose zero would be flipped into its NaN.
    Max,
}

mirrored!(
    enum Combine {
        Sum,
        Product,
        Min,
        And,
        Xor,
        Max,
    }
);

/// Where a premultiplied sum's factor is.
#[derive(Clone, Copy, Default)]
#[repr(u8)]
pub(crate) enum Scalar {
    #[default]
    None,
    Bits,
    InMemory,
}

mirrored!(
    enum Scalar {
        None,
        Bits,
        InMemory,
    }
);

/// `device_op.cuh` documents the fields.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct DeviceOp {
    pub(super) flip: u64,
    format: Format,
    combine: Combine,
    is_signed: bool,
    divisor: u8,
    pub(super) scalar: Scalar,
    widens: bool,
    element_bytes: u8,
}

mirrored!(struct DeviceOp {
    flip, format, combine, is_signed, divisor, scalar, widens, element_bytes,
});

impl DeviceOp {
    #[inline]
    pub(crate) fn new(request: &Request, ranks: usize) -> Self {
        let plain = Self::of_builtin(&request.call, ranks);
        match request.operand() {
            Some(Operand::Scalar(bits)) => Self { flip: *bits, scalar: Scalar::Bits, ..plain },
            Some(Operand::ScalarAt(at)) => Self { flip: *at as u64, scalar: Scalar::InMemory, ..plain },
            _ => plain,
        }
    }

    #[inline]
    fn of_builtin(call: &Call, ranks: usize) -> Self {
        let bitwise = |combine, flip| Self { flip, format: Format::Bits, combine, ..Self::default() };
        // The exclusive or of one source is a copy, which keeps even a NaN's payload.
        let op = if let Some(Reducer::Builtin { op, .. }) = call.op { op.on(call.dtype) } else { Op::Xor };
        match op {
            Op::And => return bitwise(Combine::And, 0),
            Op::Or => return bitwise(Combine::And, u64::MAX),
            Op::Xor => return bitwise(Combine::Xor, 0),
            _ => {}
        }
        let all = u64::MAX >> (64 - 8 * call.dtype.size());
        let sign = all ^ all >> 1;
        let format = match call.dtype {
            DType::F16 => Format::F16,
            DType::BF16 => Format::BF16,
            DType::F32 => Format::F32,
            DType::F64 => Format::F64,
            DType::F8E4M3 => Format::E4M3,
            DType::F8E5M2 => Format::E5M2,
            DType::F8E4M3Fnuz => Format::E4M3Fnuz,
            DType::F8E5M2Fnuz => Format::E5M2Fnuz,
            integer => {
                [Format::Int8, Format::Int16, Format::Int32, Format::Int64][integer.size().ilog2() as usize]
            }
        };
        let is_integer = matches!(format, Format::Int8 | Format::Int16 | Format::Int32 | Format::Int64);
        let is_signed = matches!(call.dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
        let reverse = if is_integer { all } else { sign };
        let unsign = if is_signed { sign } else { 0 };
        let (combine, flip) = match op {
            Op::Product => (Combine::Product, 0),
            Op::Min => (Combine::Min, unsign),
            Op::Max if matches!(format, Format::E4M3Fnuz | Format::E5M2Fnuz) => (Combine::Max, 0),
            Op::Max => (Combine::Min, unsign ^ reverse),
            _ => (Combine::Sum, 0),
        };
        let every_element = |element: u64| element * (u64::MAX / all);
        let divisor = if op == Op::Average { ranks as u8 } else { 0 };
        Self {
            flip: every_element(flip),
            format,
            combine,
            is_signed,
            divisor,
            scalar: Scalar::None,
            widens: call.widens(),
            element_bytes: call.dtype.size() as u8,
        }
    }
}
