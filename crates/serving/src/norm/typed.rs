//! The safe form of the call.

use std::marker::PhantomData;

use tutti::float8::F8E4M3;
use tutti::{Communicator, Element, Input, Output, Queue, Result};

use super::{AllReduceNorm, NAME, Norm, Scaling};
use crate::buffer::Buffer;
use crate::loans::Loans;

/// A call about to be made, from [`AllReduceNorm::on`]. Name its parts, and then [`run`](Self::run) it. Rows lie end to end.
#[must_use = "nothing happens until this is run"]
pub struct OnNorm<'a, T, Q> {
    norm: &'a AllReduceNorm,
    loans: Loans<'a, Q>,
    call: Norm,
    element: PhantomData<T>,
}

impl AllReduceNorm {
    /// Begins a call on [`Host`](tutti::Host), which blocks, or on a stream. `comm` is the communicator that this was made on.
    pub fn on<'a, T: Element, Q: Queue>(&'a self, comm: &'a Communicator, queue: &'a Q) -> OnNorm<'a, T, Q> {
        OnNorm { norm: self, loans: Loans::new(comm, queue), call: Norm::default(), element: PhantomData }
    }
}

impl<'a, T: Element, Q: Queue> OnNorm<'a, T, Q> {
    /// Adds one row to every sum.
    pub fn bias(mut self, bias: &'a (impl Input<T, Q> + ?Sized)) -> Self {
        self.call.bias = self.loans.input(bias);
        self
    }

    /// Adds rows to the sums.
    pub fn residual(mut self, residual: &'a (impl Input<T, Q> + ?Sized)) -> Self {
        self.call.residual = self.loans.input(residual);
        self
    }

    /// Stores the sums, with the bias and the residual, before they are normalised.
    pub fn new_residual(mut self, new_residual: &'a mut (impl Output<T, Q> + ?Sized)) -> Self {
        self.call.new_residual = self.loans.output(new_residual);
        self
    }

    /// Both of those, in one buffer.
    pub fn residual_in_place(mut self, residual: &'a mut (impl Output<T, Q> + ?Sized)) -> Self {
        self.call.residual = self.loans.output(residual);
        self.call.new_residual = self.call.residual;
        self
    }

    /// Normalises each row, and multiplies it by this one. `epsilon` is added to the mean of the squares.
    pub fn weight(mut self, weight: &'a (impl Input<T, Q> + ?Sized), epsilon: f32) -> Self {
        (self.call.weight, self.call.epsilon) = (self.loans.input(weight), epsilon);
        self
    }

    /// Adds a number to the weight. Gemma's norm has 1.
    pub fn weight_offset(mut self, offset: f32) -> Self {
        self.call.weight_offset = offset;
        self
    }

    /// Also stores the output as e4m3, over one scale.
    pub fn quantize_by(
        mut self,
        quantized: &'a mut (impl Output<F8E4M3, Q> + ?Sized),
        scale: &'a (impl Input<f32, Q> + ?Sized),
    ) -> Self {
        let scale = self.loans.input(scale);
        self.quantize(quantized, scale, Scaling::Static)
    }

    /// The same with a scale for each row, which it stores.
    pub fn quantize_rows(
        mut self,
        quantized: &'a mut (impl Output<F8E4M3, Q> + ?Sized),
        scales: &'a mut (impl Output<f32, Q> + ?Sized),
    ) -> Self {
        let scales = self.loans.output(scales);
        self.quantize(quantized, scales, Scaling::Row)
    }

    /// The same with a scale for each [`GROUP`](crate::GROUP) of a row.
    pub fn quantize_groups(
        mut self,
        quantized: &'a mut (impl Output<F8E4M3, Q> + ?Sized),
        scales: &'a mut (impl Output<f32, Q> + ?Sized),
    ) -> Self {
        let scales = self.loans.output(scales);
        self.quantize(quantized, scales, Scaling::Group)
    }

    fn quantize(
        mut self,
        quantized: &'a mut (impl Output<F8E4M3, Q> + ?Sized),
        scales: Buffer,
        scaling: Scaling,
    ) -> Self {
        self.call = Norm { quantized: self.loans.output(quantized), scales, scaling, ..self.call };
        self
    }

    /// Lets the call be captured in a CUDA graph.
    ///
    /// # Safety
    /// As for [`tutti::On::capturable`].
    pub unsafe fn capturable(mut self) -> Self {
        self.loans.may_capture = true;
        self
    }

    /// Sums the ranks' inputs, does the rest, and stores the result.
    pub fn run(
        mut self,
        input: &'a (impl Input<T, Q> + ?Sized),
        output: &'a mut (impl Output<T, Q> + ?Sized),
    ) -> Result<()> {
        let buffers = [self.loans.input(input), self.loans.output(output)];
        self.submit(buffers)
    }

    /// [`Self::run`] in one buffer.
    pub fn run_in_place(mut self, rows: &'a mut (impl Output<T, Q> + ?Sized)) -> Result<()> {
        let rows = self.loans.output(rows);
        self.submit([rows; 2])
    }

    fn submit(self, [input, output]: [Buffer; 2]) -> Result<()> {
        let Self { norm, loans, call, .. } = &self;
        loans.check_type::<T>(NAME, norm.dtype)?;
        let call = Norm { tokens: input.pieces(norm.width * norm.dtype.size()), input, output, ..*call };
        // SAFETY: the buffers are lent until `loans` is dropped, and for the work that is enqueued by then.
        unsafe { norm.submit_as(loans.comm, &call, loans.queue()?, loans.may_capture) }
    }
}
