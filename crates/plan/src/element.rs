//! Element types and the operators that combine them.

use std::fmt;

use crate::fingerprint::{Fingerprint, hash};
use crate::text::named_enum;

named_enum! {
    /// The type of a buffer's elements. It parses from nccl-tests' names too.
    #[non_exhaustive]
    DType, "an element type" {
        /// `i8`
        I8 = "i8" | "int8",
        /// `u8`
        U8 = "u8" | "uint8",
        /// `i16`
        I16 = "i16" | "int16",
        /// `u16`
        U16 = "u16" | "uint16",
        /// `i32`
        I32 = "i32" | "int32" | "int",
        /// `u32`
        U32 = "u32" | "uint32",
        /// `i64`
        I64 = "i64" | "int64",
        /// `u64`
        U64 = "u64" | "uint64",
        /// IEEE half precision.
        F16 = "f16" | "half" | "float16" | "fp16",
        /// The upper half of an `f32`.
        BF16 = "bf16" | "bfloat16",
        /// `f32`
        F32 = "f32" | "float" | "float32" | "fp32",
        /// `f64`
        F64 = "f64" | "double" | "float64" | "fp64",
        /// An 8-bit float with 4 exponent bits and no infinity.
        F8E4M3 = "f8e4m3" | "fp8e4m3" | "fp8_e4m3" | "e4m3",
        /// An 8-bit float with 5 exponent bits.
        F8E5M2 = "f8e5m2" | "fp8e5m2" | "fp8_e5m2" | "e5m2",
        /// A byte that is 0 or 1. Its sum and maximum are an or, and its product and minimum an and.
        Bool = "bool",
        /// The E4M3 of AMD's MI300. Its greatest value is 240, and it has one NaN and no -0.
        F8E4M3Fnuz = "f8e4m3fnuz" | "fp8e4m3fnuz" | "e4m3fnuz",
        /// The E5M2 of AMD's MI300. It has one NaN, and no infinity or -0.
        F8E5M2Fnuz = "f8e5m2fnuz" | "fp8e5m2fnuz" | "e5m2fnuz",
    }
}

crate::mirrored!(partial enum DType { I8, U8, I16, U16, I32, U32, I64, U64, F16, BF16, F32, F64 });

impl DType {
    /// The size of one element in bytes.
    pub const fn size(self) -> usize {
        match self {
            Self::I8
            | Self::U8
            | Self::F8E4M3
            | Self::F8E5M2
            | Self::F8E4M3Fnuz
            | Self::F8E5M2Fnuz
            | Self::Bool => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// The type that it is combined in.
    #[doc(hidden)]
    pub const fn wide(self) -> Self {
        match self {
            Self::F16 | Self::BF16 | Self::F8E4M3 | Self::F8E5M2 | Self::F8E4M3Fnuz | Self::F8E5M2Fnuz => {
                Self::F32
            }
            _ => self,
        }
    }

    /// The operators that can combine it.
    #[inline]
    pub const fn ops(self) -> &'static [Op] {
        match self {
            Self::F16
            | Self::BF16
            | Self::F32
            | Self::F64
            | Self::F8E4M3
            | Self::F8E5M2
            | Self::F8E4M3Fnuz
            | Self::F8E5M2Fnuz => &[Op::Sum, Op::Product, Op::Min, Op::Max, Op::Average],
            Self::Bool => &[Op::Sum, Op::Product, Op::Min, Op::Max, Op::And, Op::Or, Op::Xor],
            _ => Op::ALL,
        }
    }
}

named_enum! {
    /// How a reduction combines the ranks' elements.
    ///
    /// Ranks are combined in one fixed tree: (0, 1), (2, 3), ..., then neighbouring results, level by level.
    /// Floats narrower than `f32` are combined as `f32` and rounded once.
    #[non_exhaustive]
    Op, "an operator" {
        /// The sum. Integers wrap.
        Sum = "sum",
        /// The product. Integers wrap.
        Product = "product" | "prod",
        /// The least value. A NaN wins, and -0 is below +0.
        Min = "min",
        /// The greatest value. A NaN wins, and +0 is above -0.
        Max = "max",
        /// The sum, divided once by the number of ranks. Integers wrap, then truncate toward zero.
        Average = "average" | "avg" | "mean",
        /// The bitwise and, of integers and `bool` only.
        And = "and" | "band",
        /// The bitwise or, of integers and `bool` only.
        Or = "or" | "bor",
        /// The bitwise exclusive or, of integers and `bool` only.
        Xor = "xor" | "bxor",
    }
}

crate::mirrored!(partial enum Op { Sum, Product, Min, Max, And, Or, Xor });

impl Op {
    /// The operator that does this one's work on a type.
    #[inline]
    #[doc(hidden)]
    pub const fn on(self, dtype: DType) -> Self {
        match (dtype, self) {
            (DType::Bool, Self::Sum | Self::Max) => Self::Or,
            (DType::Bool, Self::Product | Self::Min) => Self::And,
            _ => self,
        }
    }
}

/// The largest element of a user's operator, in bytes.
pub const MAX_ELEMENT: usize = 256;

/// All that ranks must agree on about how a call combines its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reducer {
    /// One of Tutti's operators.
    Builtin {
        /// Which.
        op: Op,
        /// Whether each rank's input is first multiplied by that rank's scalar.
        scales: bool,
        /// Whether the output is the `f32` that 16-bit floats are combined in.
        widens: bool,
    },
    /// A user's operator.
    Custom {
        /// The size of its elements, from 1 to [`MAX_ELEMENT`].
        size: u16,
        /// Fifteen bits of its name's hash. The call's fingerprint has the rest.
        tag: u16,
    },
}

impl Reducer {
    /// An operator as it is.
    pub const fn plain(op: Op) -> Self {
        Self::Builtin { op, scales: false, widens: false }
    }

    /// The operator of that name, on elements of that size, and the rest of its name's 64 bits.
    pub fn custom(name: &str, size: usize) -> (Self, Fingerprint) {
        let hash = hash(0, name.as_bytes());
        (Self::Custom { size: size as u16, tag: hash as u16 & 0x7fff }, Fingerprint::of(hash))
    }
}

impl fmt::Display for Reducer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Builtin { op, scales, widens } => {
                write!(
                    f,
                    "{}{op}{}",
                    if scales { "premultiplied " } else { "" },
                    if widens { " to f32" } else { "" }
                )
            }
            Self::Custom { tag, .. } => write!(f, "operator #{tag:04x}"),
        }
    }
}
