//! The safe forms of the calls.

use tutti::float8::F8E4M3;
use tutti::{Communicator, DType, Element, Error, Input, Output, Queue, Result};

use super::calls::Checked;
use super::{Combine, Dispatch, Experts, MAX_PAYLOADS, Payload, Phase};
use crate::loans::Loans;

/// Where a dispatch has put the rows. Its buffers hold `i32`, in the memory of the call. [`Experts::routing`] makes one.
#[derive(Clone, Debug)]
pub struct Routing<B> {
    /// How many rows each of this rank's experts has.
    pub counts: B,
    /// The first row of each, and then the end of all. Between an expert's last row and the next one's first, rows have zeros.
    pub offsets: B,
    /// For each row, `(rank * max_tokens + token) * top_k + choice`, or -1 if it has no token. Within an expert's rows, they ascend.
    pub origins: B,
}

/// A call about to be made, from [`Experts::on`]. Rows lie end to end.
///
/// ```
/// use tutti::{DType, Host, Memory};
/// use tutti_serving::{Experts, ExpertsConfig};
///
/// tutti::spawn(2, |comm| {
///     let experts = Experts::new(comm, &ExpertsConfig::new(2, 2, 3, DType::F32, 1), Memory::Host)?;
///     let (token, ids, weights) = ([1.0f32, 2.0, 3.0], [0, 1], [0.5, 0.25]);
///     let mut rows = vec![0.0f32; experts.max_rows() * 3];
///     let mut routing = experts.routing(|len| Ok::<_, tutti::Error>(vec![0; len]))?;
///     experts.on(comm, &Host).dispatch(&token, &ids, &mut rows, &mut routing)?;
///
///     // Expert 0 multiplies by 2, and expert 1 by 4.
///     rows.iter_mut().for_each(|value| *value *= [2.0, 4.0][comm.rank()]);
///     let mut output = [0.0f32; 3];
///     experts.on(comm, &Host).weights(&weights).combine(&rows, &routing, &ids, &mut output)?;
///     assert_eq!(output, [2.0, 4.0, 6.0]);
///     Ok(())
/// })?;
/// # Ok::<(), tutti::Error>(())
/// ```
#[must_use = "nothing happens until a dispatch or a combine is called on this"]
pub struct OnExperts<'a, Q> {
    experts: &'a Experts,
    loans: Loans<'a, Q>,
    dispatch: Dispatch,
    combine: Combine,
    /// How many payloads have been named: to send, and to receive.
    payloads: [usize; 2],
}

impl Experts {
    /// Begins a call on [`Host`](tutti::Host), which blocks, or on a stream. `comm` is the communicator that this was made on.
    pub fn on<'a, Q: Queue>(&'a self, comm: &'a Communicator, queue: &'a Q) -> OnExperts<'a, Q> {
        let loans = Loans::new(comm, queue);
        OnExperts {
            experts: self,
            loans,
            dispatch: Dispatch::default(),
            combine: Combine::default(),
            payloads: [0; 2],
        }
    }

    /// Makes room for a dispatch's routing, with a function that makes a buffer of so many `i32`.
    pub fn routing<B, E>(&self, mut buffer: impl FnMut(usize) -> Result<B, E>) -> Result<Routing<B>, E> {
        let experts = self.local_experts();
        Ok(Routing {
            counts: buffer(experts)?,
            offsets: buffer(experts + 1)?,
            origins: buffer(self.max_rows())?,
        })
    }
}

impl<'a, Q: Queue> OnExperts<'a, Q> {
    /// Sends `each` elements beside every token of a dispatch. There may be four such payloads.
    pub fn payload<P: Element>(mut self, input: &'a (impl Input<P, Q> + ?Sized), each: usize) -> Self {
        let input = self.loans.input(input);
        if let Some(payload) = self.next_payload(0) {
            (payload.input, payload.bytes) = (input, each.saturating_mul(size_of::<P>()));
        }
        self
    }

    /// Gets a payload's elements for each row. Name these in the order of the payloads. A peer may send any bytes, so they cannot be `bool`:
    ///
    /// ```compile_fail,E0080
    /// # use tutti::{DType, Host, Memory};
    /// # use tutti_serving::{Experts, ExpertsConfig};
    /// # let comm = &tutti::Communicator::local(1)?[0];
    /// # let experts = Experts::new(comm, &ExpertsConfig::new(1, 1, 1, DType::F32, 1), Memory::Host)?;
    /// let _ = experts.on(comm, &Host).payload_output(&mut [false]);
    /// # Ok::<(), tutti::Error>(())
    /// ```
    pub fn payload_output<P: Element>(mut self, output: &'a mut (impl Output<P, Q> + ?Sized)) -> Self {
        const { assert!(!matches!(P::DTYPE, DType::Bool), "a payload cannot arrive as `bool`; use `u8`") };
        let (output, rows) = (self.loans.output(output), self.experts.max_rows());
        if let Some(payload) = self.next_payload(1) {
            payload.output = output;
            payload.bytes = if payload.input.is_given() { payload.bytes } else { output.pieces(rows) };
        }
        self
    }

    fn next_payload(&mut self, half: usize) -> Option<&mut Payload> {
        self.payloads[half] += 1;
        self.dispatch.payloads.get_mut(self.payloads[half] - 1)
    }

    /// Has a dispatch send its rows as e4m3. [`Self::scales`] implies this.
    pub fn quantized(mut self) -> Self {
        self.dispatch.quantizes = true;
        self
    }

    /// Gets the scales of a dispatch whose rows arrive as [`F8E4M3`]: one for each [`GROUP`](crate::GROUP) of each row.
    pub fn scales(mut self, scales: &'a mut (impl Output<f32, Q> + ?Sized)) -> Self {
        self.dispatch.scales = self.loans.output(scales);
        self.quantized()
    }

    /// Gives a combine a weight for each id. Otherwise each is 1.
    pub fn weights(mut self, weights: &'a (impl Input<f32, Q> + ?Sized)) -> Self {
        self.combine.weights = self.loans.input(weights);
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

    /// Sends each token's row to its `top_k` experts, and gets those for this rank's. An id of -1 is no expert.
    ///
    /// `rows` has room for [`Experts::max_rows`]. Those past the end of the last expert's are left as they are.
    pub fn dispatch<T: Element, R: Element>(
        mut self,
        input: &'a (impl Input<T, Q> + ?Sized),
        ids: &'a (impl Input<i32, Q> + ?Sized),
        rows: &'a mut (impl Output<R, Q> + ?Sized),
        routing: &'a mut Routing<impl Output<i32, Q>>,
    ) -> Result<()> {
        self.lend_tokens(input, ids)?;
        self.lend_rows(rows, routing)?;
        self.submit(&self.dispatch, Phase::Both)
    }

    /// The first half of [`Self::dispatch`], which waits for nobody.
    pub fn dispatch_send<T: Element>(
        mut self,
        input: &'a (impl Input<T, Q> + ?Sized),
        ids: &'a (impl Input<i32, Q> + ?Sized),
    ) -> Result<()> {
        self.lend_tokens(input, ids)?;
        self.submit(&self.dispatch, Phase::Send)
    }

    /// Its second half.
    pub fn dispatch_receive<R: Element>(
        mut self,
        rows: &'a mut (impl Output<R, Q> + ?Sized),
        routing: &'a mut Routing<impl Output<i32, Q>>,
    ) -> Result<()> {
        self.lend_rows(rows, routing)?;
        self.submit(&self.dispatch, Phase::Receive)
    }

    /// Sends each result back to its token, and sums those of this rank's tokens. `routing` and `ids` are those of one dispatch.
    pub fn combine<T: Element>(
        mut self,
        rows: &'a (impl Input<T, Q> + ?Sized),
        routing: &'a Routing<impl Input<i32, Q>>,
        ids: &'a (impl Input<i32, Q> + ?Sized),
        output: &'a mut (impl Output<T, Q> + ?Sized),
    ) -> Result<()> {
        self.lend_results(rows, routing)?;
        self.lend_sums(ids, output)?;
        self.submit(&self.combine, Phase::Both)
    }

    /// The first half of [`Self::combine`], which waits for nobody.
    pub fn combine_send<T: Element>(
        mut self,
        rows: &'a (impl Input<T, Q> + ?Sized),
        routing: &'a Routing<impl Input<i32, Q>>,
    ) -> Result<()> {
        self.lend_results(rows, routing)?;
        self.submit(&self.combine, Phase::Send)
    }

    /// Its second half, which takes the weights.
    pub fn combine_receive<T: Element>(
        mut self,
        ids: &'a (impl Input<i32, Q> + ?Sized),
        output: &'a mut (impl Output<T, Q> + ?Sized),
    ) -> Result<()> {
        self.lend_sums(ids, output)?;
        self.submit(&self.combine, Phase::Receive)
    }

    fn lend_tokens<T: Element>(
        &mut self,
        input: &'a (impl Input<T, Q> + ?Sized),
        ids: &'a (impl Input<i32, Q> + ?Sized),
    ) -> Result<()> {
        let (input, ids) = (self.loans.input(input), self.loans.input(ids));
        self.dispatch = Dispatch {
            tokens: input.pieces(self.experts.layout.row_bytes as usize),
            input,
            ids,
            ..self.dispatch
        };
        self.loans.check_type::<T>(Dispatch::NAME, self.experts.config.dtype)
    }

    fn lend_rows<R: Element>(
        &mut self,
        rows: &'a mut (impl Output<R, Q> + ?Sized),
        routing: &'a mut Routing<impl Output<i32, Q>>,
    ) -> Result<()> {
        let Routing { counts, offsets, origins } = routing;
        let [counts, offsets, origins] = [counts, offsets, origins].map(|list| self.loans.output(list));
        self.dispatch = Dispatch { rows: self.loans.output(rows), counts, offsets, origins, ..self.dispatch };
        let dtype: DType = if self.dispatch.quantizes { F8E4M3::DTYPE } else { self.experts.config.dtype };
        self.loans.check_type::<R>(Dispatch::NAME, dtype)
    }

    fn lend_results<T: Element>(
        &mut self,
        rows: &'a (impl Input<T, Q> + ?Sized),
        routing: &'a Routing<impl Input<i32, Q>>,
    ) -> Result<()> {
        let [offsets, origins] = [&routing.offsets, &routing.origins].map(|list| self.loans.input(list));
        self.combine = Combine { rows: self.loans.input(rows), offsets, origins, ..self.combine };
        self.loans.check_type::<T>(Combine::NAME, self.experts.config.dtype)
    }

    fn lend_sums<T: Element>(
        &mut self,
        ids: &'a (impl Input<i32, Q> + ?Sized),
        output: &'a mut (impl Output<T, Q> + ?Sized),
    ) -> Result<()> {
        let (ids, output) = (self.loans.input(ids), self.loans.output(output));
        self.combine = Combine {
            tokens: output.pieces(self.experts.layout.row_bytes as usize),
            ids,
            output,
            ..self.combine
        };
        self.loans.check_type::<T>(Combine::NAME, self.experts.config.dtype)
    }

    fn submit<C: Checked>(&self, call: &C, phase: Phase) -> Result<()> {
        let Self { experts, loans, payloads, .. } = self;
        if payloads.iter().any(|count| *count > MAX_PAYLOADS) {
            return Err(Error::refusal(
                C::NAME,
                loans.comm.rank(),
                format_args!("there may be only {MAX_PAYLOADS} payloads"),
            ));
        }
        // SAFETY: the buffers are lent until `loans` is dropped, and for the work that is enqueued by then.
        unsafe { experts.submit(loans.comm, call, phase, loans.queue()?, loans.may_capture) }
    }
}
