//! The two steps of a reduction, setting the identity and combining, for built-in operators and users'.

use std::sync::Arc;

use tutti::{DType, Op};
use tutti_simd::{Simd, Store};

use super::gpu_of;
use crate::error::Cause;
use crate::gpu::{Gpu, RawStream};
use crate::run::{Block, Hold, Kind, Step, Touch};
use crate::{Error, Kernel, Place, Result, Stream};

/// The most levels that `tutti_halve` takes at once.
const LEVELS_IN_A_LAUNCH: u32 = 4;

/// One of a user's steps, on addresses and a number of bytes. The host's ignore the stream.
type UsersStep<Addresses> = Arc<dyn Fn(&Stream, Addresses, usize) -> Result<(), Cause> + Send + Sync>;

/// A user's steps for one kind of place.
#[derive(Clone)]
pub(crate) struct Custom {
    pub(crate) identity: UsersStep<usize>,
    pub(crate) combine: UsersStep<[usize; 2]>,
}

#[derive(Clone)]
pub(crate) enum Operator {
    /// The type is none if the element is not one of Tutti's own.
    Builtin(Op, Option<DType>),
    /// A name, and the steps for the host and for streams.
    Custom(Arc<(String, [Option<Custom>; 2])>),
}

#[derive(Clone)]
enum Code {
    Host { op: Op, dtype: DType, identity: u64 },
    Kernels { fill: Kernel, combine: Kernel, halve: Kernel, size: usize, identity: u64 },
    Custom(Custom),
}

/// An operator that is ready to run at one place.
#[derive(Clone)]
pub(super) struct Placed {
    operator: Operator,
    gpu: Option<&'static Gpu>,
    code: Code,
}

impl Operator {
    pub(crate) fn name(&self) -> String {
        match self {
            Self::Builtin(op, _) => op.to_string(),
            Self::Custom(custom) => custom.0.clone(),
        }
    }

    pub(super) fn at(&self, place: Place) -> Result<Placed> {
        let refusal = |why: &str| Error::refusal(format!("the operator `{}` {why}", self.name()));
        let code = match self {
            Self::Custom(custom) => {
                let steps = custom.1[usize::from(place != Place::Host)].clone();
                Code::Custom(steps.ok_or_else(|| refusal(&format!("has no steps for {place}")))?)
            }
            &Self::Builtin(op, dtype) => {
                let known = dtype.and_then(|dtype| Some((dtype, identity(op, dtype)?)));
                let (dtype, identity) =
                    known.ok_or_else(|| refusal("is not built in for this type; pass a `Reducer`"))?;
                match place {
                    Place::Host => Code::Host { op, dtype, identity },
                    Place::Gpu(gpu) => {
                        let source = builtin_source(op, dtype);
                        let [fill, combine, halve] = ["tutti_fill", "tutti_combine", "tutti_halve"]
                            .map(|name| Kernel::load(gpu, &source, name));
                        Code::Kernels {
                            fill: fill?,
                            combine: combine?,
                            halve: halve?,
                            size: dtype.size(),
                            identity,
                        }
                    }
                }
            }
        };
        Ok(Placed { operator: self.clone(), gpu: gpu_of(place)?, code })
    }
}

fn builtin_source(op: Op, dtype: DType) -> String {
    let names =
        format!("using tutti::f16, tutti::bf16; using T = {dtype}; constexpr auto OP = tutti::Op::{op:?};");
    format!("#include \"tutti.cuh\"\nnamespace flow {{ {names} }}\n{}", include_str!("operator.cuh"))
}

/// The bits of an operator's identity, if it is built in for the type.
fn identity(op: Op, dtype: DType) -> Option<u64> {
    use DType::*;
    let all = u64::MAX >> (64 - 8 * dtype.size());
    let sign = 1 << (8 * dtype.size() - 1);
    let float = |one, infinity| (one, infinity, sign | infinity);
    let (one, greatest, least) = match dtype {
        U8 | U16 | U32 | U64 => (1, all, 0),
        I8 | I16 | I32 | I64 => (1, sign - 1, sign),
        F16 => float(0x3c00, 0x7c00),
        BF16 => float(0x3f80, 0x7f80),
        F32 => float(1f32.to_bits().into(), f32::INFINITY.to_bits().into()),
        F64 => float(1f64.to_bits(), f64::INFINITY.to_bits()),
        _ => return None,
    };
    match op {
        _ if !dtype.ops().contains(&op) => None,
        Op::Sum | Op::Or | Op::Xor => Some(0),
        Op::Product => Some(one),
        Op::Min => Some(greatest),
        Op::Max => Some(least),
        Op::And => Some(all),
        _ => None,
    }
}

impl Placed {
    pub(super) fn is(&self, other: &Operator) -> bool {
        match (&self.operator, other) {
            (Operator::Builtin(own, _), Operator::Builtin(other, _)) => own == other,
            (Operator::Custom(own), Operator::Custom(other)) => Arc::ptr_eq(own, other),
            _ => false,
        }
    }

    fn step(
        &self,
        name: String,
        uses: impl IntoIterator<Item = Hold>,
        work: impl Fn(&Code, &Stream) -> Result<(), Cause> + Send + 'static,
    ) -> Step {
        let code = self.code.clone();
        let gpu = self.gpu.map_or(0, |gpu| gpu.ordinal);
        Step::new(Kind::Merge, name, self.gpu, uses, move |stream: RawStream| {
            work(&code, &Stream::new(stream, gpu))
        })
    }

    pub(super) fn identity(&self, name: &str, block: &Arc<Block>, bytes: usize) -> Step {
        let name = format!("set the identity of `{name}`");
        let at = block.address;
        // SAFETY: the step has the block.
        self.step(name, [Hold::all(block, Touch::Overwrite)], move |code, stream| unsafe {
            code.fill(stream, at, bytes)
        })
    }

    /// Combines the first `used` of a batch's parts, of `bytes` each, and then that into the target.
    pub(super) fn merge(
        &self,
        name: &str,
        target: &Arc<Block>,
        batch: &Arc<Block>,
        bytes: usize,
        capacity: usize,
        used: usize,
    ) -> Step {
        let uses = [Hold::all(target, Touch::Update), Hold::all(batch, Touch::Update)];
        let (target, parts) = (target.address, batch.address);
        self.step(format!("merge `{name}`"), uses, move |code, stream| {
            let mut left = capacity * bytes;
            let mut levels = used.next_power_of_two().ilog2();
            // SAFETY: the step has both blocks.
            unsafe {
                while levels > 0 {
                    let done = code.halve(stream, parts, left, levels)?;
                    (left, levels) = (left >> done, levels - done);
                }
                code.combine(stream, [target, parts], bytes)
            }
        })
    }
}

/// Each of these needs its bytes to be the caller's, at the code's place.
impl Code {
    unsafe fn fill(&self, stream: &Stream, at: usize, bytes: usize) -> Result<(), Cause> {
        match *self {
            _ if bytes == 0 => {}
            Self::Custom(ref custom) => (custom.identity)(stream, at, bytes)?,
            Self::Kernels { fill, size, identity, .. } => {
                // SAFETY: `fill` writes only the caller's bytes, which are on the stream's GPU.
                unsafe { launch(stream, fill, at, bytes / size, identity) }?
            }
            Self::Host { dtype, identity, .. } => {
                // SAFETY: the bytes are the caller's, and a block is aligned for any of these types.
                unsafe {
                    match dtype.size() {
                        1 => fill_with(at, bytes, identity as u8),
                        2 => fill_with(at, bytes, identity as u16),
                        4 => fill_with(at, bytes, identity as u32),
                        _ => fill_with(at, bytes, identity),
                    }
                }
            }
        }
        Ok(())
    }

    unsafe fn combine(&self, stream: &Stream, [left, right]: [usize; 2], bytes: usize) -> Result<(), Cause> {
        match *self {
            _ if bytes == 0 => {}
            Self::Custom(ref custom) => (custom.combine)(stream, [left, right], bytes)?,
            Self::Kernels { combine, size, .. } => {
                // SAFETY: `combine` touches only the caller's two ranges, which are on the stream's GPU.
                unsafe { launch(stream, combine, left, bytes / size, right as u64) }?
            }
            // SAFETY: both ranges are the caller's, in host memory, and lie apart.
            Self::Host { op, dtype, .. } => unsafe {
                Simd::best().reduce(dtype, op, &[left as _, right as _], &[left as _], bytes, Store::Cached)
            },
        }
        Ok(())
    }

    /// Combines the upper half of the bytes into the lower, up to `levels` times, and returns how often it did.
    unsafe fn halve(&self, stream: &Stream, at: usize, bytes: usize, levels: u32) -> Result<u32, Cause> {
        // SAFETY: both halves lie within the caller's bytes.
        unsafe {
            let Self::Kernels { halve, size, .. } = *self else {
                return self.combine(stream, [at, at + bytes / 2], bytes / 2).map(|()| 1);
            };
            let levels = levels.min(LEVELS_IN_A_LAUNCH);
            launch(stream, halve, at, (bytes / size) >> levels, levels.into())?;
            Ok(levels)
        }
    }
}

unsafe fn fill_with<T: Copy>(at: usize, bytes: usize, value: T) {
    // SAFETY: the bytes are the caller's alone, and aligned for `T`.
    unsafe { std::slice::from_raw_parts_mut(at as *mut T, bytes / size_of::<T>()) }.fill(value);
}

/// Launches a kernel of `operator.cuh`, all of which take these three.
unsafe fn launch(stream: &Stream, kernel: Kernel, data: usize, len: usize, last: u64) -> Result<()> {
    // SAFETY: these are the kernel's three arguments, and it touches only the caller's memory.
    unsafe { stream.launch(kernel, len.div_ceil(256).min(1 << 16) as u32, 256, (data, len, last)) }
}

#[cfg(test)]
#[test]
fn the_kernels_compile_for_each_format_and_each_operator() {
    use {DType::*, Op::*};
    for (op, dtype) in [(Sum, F16), (Max, BF16), (Min, F32), (Product, F64), (And, U8), (Or, I16), (Xor, I64)]
    {
        assert!(tutti_gpu::compile_program(90, &Kernel::program(&builtin_source(op, dtype))).unwrap() > 1000);
    }
}
