//! The types of arrays' elements, by the names that NumPy and PyTorch share.

use std::ffi::CStr;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use pyo3::prelude::*;
use tutti::DType;
use tutti::raw::Call;

use crate::Any;
use crate::error::bad_type;

/// DLPack's codes.
const INT: u8 = 0;
const UINT: u8 = 1;
const FLOAT: u8 = 2;
const COMPLEX: u8 = 5;
const BOOL: u8 = 6;
/// Their letters in an array interface.
const KINDS: [(u8, &str); 5] = [(INT, "i"), (UINT, "u"), (FLOAT, "f"), (COMPLEX, "c"), (BOOL, "b")];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Element {
    pub(crate) name: &'static str,
    /// It is one or more of these.
    pub(crate) dtype: DType,
    pub(crate) bytes: usize,
    pub(crate) code: u8,
    /// A hash of what its library calls a type that Tutti does not know.
    foreign: u64,
}

const fn of(name: &'static str, dtype: DType, code: u8) -> Element {
    Element { name, dtype, bytes: dtype.size() * if code == COMPLEX { 2 } else { 1 }, code, foreign: 0 }
}

pub(crate) const KNOWN: [Element; 20] = [
    of("float32", DType::F32, FLOAT),
    of("bfloat16", DType::BF16, 4),
    of("float16", DType::F16, FLOAT),
    of("float64", DType::F64, FLOAT),
    of("int64", DType::I64, INT),
    of("int32", DType::I32, INT),
    of("int16", DType::I16, INT),
    of("int8", DType::I8, INT),
    of("uint64", DType::U64, UINT),
    of("uint32", DType::U32, UINT),
    of("uint16", DType::U16, UINT),
    of("uint8", DType::U8, UINT),
    of("bool", DType::Bool, BOOL),
    of("complex32", DType::F16, COMPLEX),
    of("complex64", DType::F32, COMPLEX),
    of("complex128", DType::F64, COMPLEX),
    of("float8_e4m3fn", DType::F8E4M3, 10),
    of("float8_e5m2", DType::F8E5M2, 12),
    of("float8_e4m3fnuz", DType::F8E4M3Fnuz, 11),
    of("float8_e5m2fnuz", DType::F8E5M2Fnuz, 13),
];

impl Element {
    /// Any other plain type, which can be copied and not reduced.
    pub(crate) fn opaque(description: impl Hash, bytes: usize) -> Self {
        // All ranks have the same build, and so the same hash.
        let foreign = BuildHasherDefault::<DefaultHasher>::default().hash_one((description, bytes));
        Self { name: "a type that Tutti can only copy", dtype: DType::U8, bytes, code: u8::MAX, foreign }
    }

    /// The one that a `dtype` argument names.
    pub(crate) fn named(dtype: &Any<'_>) -> PyResult<Self> {
        // NumPy's scalar types are classes, and every other way to say it prints as the name, or ends with that.
        let name = dtype.getattr("__name__").unwrap_or_else(|_| dtype.clone()).str()?.to_string();
        let element = KNOWN.into_iter().find(|known| name.rsplit('.').next() == Some(known.name));
        element.ok_or_else(|| bad_type("dtype", format_args!("is {name}; name one such as float32 or int64")))
    }

    /// Has ranks compare this type, where its `DType` does not tell it from others.
    pub(crate) fn name_in(self, call: Call<'_>) -> Call<'_> {
        match self.code {
            COMPLEX => call.of_type("complex"),
            u8::MAX => call.of_type(&self.foreign.to_string()),
            _ => call,
        }
    }

    pub(crate) fn is_opaque(self) -> bool {
        self.code == u8::MAX
    }

    pub(crate) fn is_complex(self) -> bool {
        self.code == COMPLEX
    }

    pub(crate) fn of_code(code: u8, bytes: usize) -> Self {
        KNOWN
            .into_iter()
            .find(|known| (known.code, known.bytes) == (code, bytes))
            .unwrap_or_else(|| Self::opaque(code, bytes))
    }

    /// From an array interface's type and its list of fields. There is none for references to objects.
    pub(crate) fn of_typestr(typestr: &str, fields: &str) -> Option<Self> {
        let (order, kind, size) = (typestr.get(..1)?, typestr.get(1..2)?, typestr.get(2..)?);
        let bytes = size.split('[').next()?.parse::<usize>().ok()? * if kind == "U" { 4 } else { 1 };
        let code = KINDS.iter().find(|(_, letter)| *letter == kind && order != ">").map(|(code, _)| *code);
        let element =
            code.map_or_else(|| Self::opaque((typestr, fields), bytes), |code| Self::of_code(code, bytes));
        (kind != "O" && !fields.contains("'|O'")).then_some(element)
    }

    /// NumPy knows some floats only as bytes.
    pub(crate) fn typestr(self) -> String {
        let kind = KINDS.iter().find(|(code, _)| *code == self.code && self.name != "complex32");
        format!("<{}{}", kind.map_or("V", |(_, letter)| letter), self.bytes)
    }

    /// From the buffer protocol. There is none for references to objects.
    pub(crate) fn of_format(format: &CStr, bytes: usize) -> Option<Self> {
        let native = match format.to_bytes() {
            [b'@' | b'=' | b'<', rest @ ..] | rest => rest,
        };
        let code = match native {
            b"b" | b"h" | b"i" | b"l" | b"q" | b"n" => INT,
            b"B" | b"H" | b"I" | b"L" | b"Q" | b"N" => UINT,
            b"e" | b"f" | b"d" => FLOAT,
            b"Zf" | b"Zd" => COMPLEX,
            b"?" => BOOL,
            // A structure has its fields' names between colons.
            other if other.split(|letter| *letter == b':').step_by(2).any(|types| types.contains(&b'O')) => {
                return None;
            }
            other => return Some(Self::opaque(other, bytes)),
        };
        Some(Self::of_code(code, bytes))
    }
}
