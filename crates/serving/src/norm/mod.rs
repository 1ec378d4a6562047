//! An all-reduce of rows, with the residual and the RMSNorm that follow it.

mod bias;
mod gpu;
mod host;
mod typed;

use tutti::raw::{Call, Label, Queue};
use tutti::{Communicator, DType, Memory, Op, Result};
use tutti_plan::mirrored;

pub use bias::AddBias;
pub use typed::OnNorm;

use crate::GROUP;
use crate::buffer::{Buffer, Checks};
use crate::kernel::Launcher;
use crate::setup::{Setup, check_rows};

const NAME: &str = "all_reduce_norm";

/// One rank's handle for the fused call, on rows of one width and type. [`Self::on`] makes a call.
pub struct AllReduceNorm {
    width: usize,
    dtype: DType,
    setup: Setup,
    label: Label,
    kernels: Option<gpu::Kernels>,
}

/// Which values share a scale, when rows are also written as e4m3. A stored value times its scale is about the value itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum Scaling {
    /// All, and the call reads that scale.
    #[default]
    Static,
    /// Those of a row. The call writes a scale for each.
    Row,
    /// Each [`GROUP`] of a row. The call writes their scales, row by row.
    Group,
}

mirrored!(
    enum Scaling {
        Static,
        Row,
        Group,
    }
);

/// The arguments of [`AllReduceNorm::submit`]. Only `input` and `output` are needed. Rows lie end to end.
///
/// `output` may be `input`, and `new_residual` may be `input` or `residual`. No other output may overlap anything.
#[derive(Clone, Copy, Debug, Default)]
pub struct Norm {
    /// The number of rows.
    pub tokens: usize,
    /// This rank's rows, which are summed with the others'.
    pub input: Buffer,
    /// Gets the normalised rows, or without a `weight` the new residual.
    pub output: Buffer,
    /// Rows to add to the sum.
    pub residual: Buffer,
    /// Gets the sum, with the bias and the residual.
    pub new_residual: Buffer,
    /// One row to add to every sum.
    pub bias: Buffer,
    /// One row that every normalised row is multiplied by.
    pub weight: Buffer,
    /// Is added to the mean of the squares. With a `weight`, it must be above zero.
    pub epsilon: f32,
    /// Is added to the weight. Gemma's norm has 1.
    pub weight_offset: f32,
    /// Gets the output again, as e4m3.
    pub quantized: Buffer,
    /// Its scales, as `f32`.
    pub scales: Buffer,
    /// Which values share one.
    pub scaling: Scaling,
}

/// A call that has passed its checks. The address of a buffer that was left out is 0.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct CheckedNorm {
    input: usize,
    output: usize,
    residual: usize,
    new_residual: usize,
    bias: usize,
    weight: usize,
    quantized: usize,
    scales: usize,
    width: u32,
    scaling: Scaling,
    epsilon: f32,
    weight_offset: f32,
}

mirrored!(struct CheckedNorm as "Norm" {
    input, output, residual, new_residual, bias, weight, quantized, scales, width, scaling, epsilon, weight_offset,
});

impl AllReduceNorm {
    /// Sets up calls on rows of `width` elements of f16, bf16 or f32. For GPU memory, the rank must be attached.
    ///
    /// All ranks call this together, between their other calls, and it waits for them.
    pub fn new(comm: &Communicator, width: usize, dtype: DType, memory: Memory) -> Result<Self> {
        check_rows(width, dtype)?;
        let setup = Setup::new(comm, memory, &format!("for an {NAME} of {dtype} x {width}"))?;
        let kernels =
            (memory == Memory::Gpu).then(|| gpu::Kernels::new(comm, &setup, width, dtype)).transpose()?;
        let label = Label::new(format!("{NAME} {} of width {width}", setup.number));
        Ok(Self { width, dtype, setup, label, kernels })
    }

    /// The elements of a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Their type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The most tokens for which a call is one kernel. With more it is an ordinary all-reduce and then a kernel, with the same bits.
    pub fn fused_tokens(&self) -> usize {
        self.kernels.as_ref().map_or(0, gpu::Kernels::fused_tokens)
    }

    /// Makes a call on raw pointers. On a stream it may be captured in a graph.
    ///
    /// # Safety
    /// As for [`Communicator::submit`].
    pub unsafe fn submit(&self, comm: &Communicator, call: &Norm, queue: Queue) -> Result<()> {
        // SAFETY: passed on.
        unsafe { self.submit_as(comm, call, queue, true) }
    }

    /// # Safety
    /// As for [`Self::submit`].
    unsafe fn submit_as(
        &self,
        comm: &Communicator,
        call: &Norm,
        queue: Queue,
        may_capture: bool,
    ) -> Result<()> {
        self.setup.check_owner(comm, NAME)?;
        let mut checks = Checks::new(comm, NAME);
        let norm = self.check(call, &mut checks)?;
        let in_place = [["input", "output"], ["input", "new_residual"], ["residual", "new_residual"]];
        checks.finish(self.setup.memory, queue, &in_place)?;
        let [input, output] = [norm.input, norm.output].map(std::ptr::with_exposed_provenance_mut);
        let sum = Call::all_reduce(input, output, call.tokens * self.width, self.dtype, Op::Sum)
            .part_of(&self.label);
        // SAFETY: the caller lends the buffers, whose sizes have been checked.
        unsafe {
            let (Some(kernels), Queue::Stream(stream)) = (&self.kernels, queue) else {
                comm.submit(&sum, queue)?;
                return host::normalize(&norm, call.tokens, self.dtype);
            };
            if !may_capture {
                checks.check_inputs_are_own()?;
            }
            let buffers = &checks.addresses(kernels.scratch());
            kernels.launch(&Launcher { comm, stream, may_capture, buffers }, &norm, call.tokens, sum)
        }
    }

    fn check(&self, call: &Norm, checks: &mut Checks<'_>) -> Result<CheckedNorm> {
        let &Norm { tokens, scaling, epsilon, weight_offset, .. } = call;
        if tokens > i32::MAX as usize {
            return checks.refuse(format_args!("{tokens} tokens are too many"));
        }
        if call.weight.is_given() && !(epsilon > 0.0 && epsilon.is_finite() && weight_offset.is_finite()) {
            return checks.refuse(format_args!(
                "`epsilon` is {epsilon} and `weight_offset` {weight_offset}; both must be finite, and `epsilon` above zero"
            ));
        }
        let (row, rows) = ((self.width, self.dtype.size()), (tokens * self.width, self.dtype.size()));
        Ok(CheckedNorm {
            input: checks.input("input", call.input, rows)?,
            residual: checks.any_input("residual", call.residual, rows)?,
            bias: checks.any_input("bias", call.bias, row)?,
            weight: checks.any_input("weight", call.weight, row)?,
            output: checks.output("output", call.output, rows)?,
            new_residual: checks.any_output("new_residual", call.new_residual, rows)?,
            quantized: checks.any_output("quantized", call.quantized, (tokens * self.width, 1))?,
            scales: match scaling {
                _ if !call.quantized.is_given() && tokens > 0 && call.scales.is_given() => {
                    return checks.refuse("`scales` is given without `quantized`");
                }
                _ if !call.quantized.is_given() => 0,
                Scaling::Static => checks.input("scales", call.scales, (1, 4))?,
                Scaling::Row => checks.output("scales", call.scales, (tokens, 4))?,
                Scaling::Group => {
                    checks.output("scales", call.scales, (tokens * self.width.div_ceil(GROUP), 4))?
                }
            },
            width: self.width as u32,
            scaling,
            epsilon,
            weight_offset,
        })
    }
}

impl std::fmt::Debug for AllReduceNorm {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("AllReduceNorm")
            .field("width", &self.width)
            .field("dtype", &self.dtype)
            .finish_non_exhaustive()
    }
}
