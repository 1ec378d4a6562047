//! The classes `tutti.AllReduceNorm` and `tutti.Experts`, whose calls take arrays of any library.

use pyo3::prelude::*;
use tutti::raw::Queue;
use tutti::{DType, Memory};
use tutti_serving::raw::{Buffer, Combine, Dispatch, MAX_PAYLOADS, Norm, Payload, Phase};
use tutti_serving::{ExpertsConfig, Scaling};

use crate::Any;
use crate::array::{Array, Held, Loan, queue};
use crate::communicator::Communicator;
use crate::element::Element;
use crate::error::{bad_type, bad_value, natural};
use crate::waiting::wait;

type Given<'a, 'py> = Option<&'a Any<'py>>;

/// The arrays of one call. Their sizes are the library's to check.
struct Arrays {
    comm: std::sync::Arc<tutti::Communicator>,
    loan: Loan,
}

fn buffer(array: &Array) -> Buffer {
    Buffer::new(array.pointer::<u8>(), array.bytes().len())
}

impl Arrays {
    fn new(comm: &Py<Communicator>, stream: Given<'_, '_>) -> PyResult<Self> {
        let comm = comm.get().open()?;
        Ok(Self { loan: Loan::on(stream, comm.device())?, comm })
    }

    fn borrow(
        &mut self,
        name: &'static str,
        given: Given<'_, '_>,
        dtype: DType,
        is_written: bool,
    ) -> PyResult<Option<Array>> {
        let Some(given) = given else { return Ok(None) };
        let array = if is_written { self.loan.output(name, given) } else { self.loan.input(name, given) }?;
        // NumPy has no e4m3.
        let is_bytes = dtype == DType::F8E4M3 && array.element.bytes == 1;
        if !is_bytes && (array.element.dtype != dtype || array.element.bytes != dtype.size()) {
            return Err(bad_type(name, format_args!("has {}, and must have {dtype}", array.element.name)));
        }
        Ok(Some(array))
    }

    fn input(&mut self, name: &'static str, given: Given<'_, '_>, dtype: DType) -> PyResult<Buffer> {
        Ok(self.borrow(name, given, dtype, false)?.as_ref().map(buffer).unwrap_or_default())
    }

    fn output(&mut self, name: &'static str, given: Given<'_, '_>, dtype: DType) -> PyResult<Buffer> {
        Ok(self.borrow(name, given, dtype, true)?.as_ref().map(buffer).unwrap_or_default())
    }

    /// The same for the array whose rows are the call's tokens, with their number.
    fn tokens(
        &mut self,
        name: &'static str,
        given: Given<'_, '_>,
        (width, dtype): (usize, DType),
        is_written: bool,
    ) -> PyResult<(Buffer, usize)> {
        match self.borrow(name, given, dtype, is_written)? {
            Some(array) if array.shape.last() == Some(&width) => Ok((buffer(&array), array.len() / width)),
            Some(array) => Err(bad_value(
                name,
                format_args!("has the shape {:?}, which does not end in {width}", array.shape),
            )),
            None => Ok(Default::default()),
        }
    }

    fn make(
        self,
        py: Python<'_>,
        call: impl FnOnce(&tutti::Communicator, Queue) -> tutti::Result<()> + Send,
    ) -> PyResult<()> {
        let (comm, stream) = (&self.comm, self.loan.stream()?);
        wait(py, || call(comm, queue(stream)))?;
        Held::copy_back(py, &self.loan.held.copied)
    }
}

fn set_up<T: Send>(
    comm: &Bound<'_, Communicator>,
    on_gpu: bool,
    make: impl FnOnce(&tutti::Communicator, Memory) -> tutti::Result<T> + Send,
) -> PyResult<T> {
    let open = comm.get().open()?;
    wait(comm.py(), || make(&open, if on_gpu { Memory::Gpu } else { Memory::Host }))
}

fn dtype_of(dtype: &Any<'_>) -> PyResult<DType> {
    let element = Element::named(dtype)?;
    if element.is_complex() {
        return Err(bad_type("dtype", "is complex, and rows must be real"));
    }
    Ok(element.dtype)
}

fn phase_of(half: Option<&str>) -> PyResult<Phase> {
    match half {
        None => Ok(Phase::Both),
        Some("send") => Ok(Phase::Send),
        Some("receive") => Ok(Phase::Receive),
        Some(other) => Err(bad_value("half", format_args!("is {other:?}, and not \"send\" or \"receive\""))),
    }
}

/// An all-reduce of rows, with the residual and the RMSNorm that follow it. All ranks make one together.
#[pyclass(frozen, module = "tutti")]
pub(crate) struct AllReduceNorm {
    comm: Py<Communicator>,
    norm: tutti_serving::AllReduceNorm,
}

#[pymethods]
#[expect(clippy::too_many_arguments, reason = "most are Python's keywords")]
impl AllReduceNorm {
    #[new]
    #[pyo3(signature = (comm, width, dtype, *, gpu=false))]
    fn new(comm: Bound<'_, Communicator>, width: i64, dtype: &Any<'_>, gpu: bool) -> PyResult<Self> {
        let (width, dtype) = (natural("width", width)?, dtype_of(dtype)?);
        let norm =
            set_up(&comm, gpu, |comm, memory| tutti_serving::AllReduceNorm::new(comm, width, dtype, memory))?;
        Ok(Self { comm: comm.unbind(), norm })
    }

    /// Sums the ranks' inputs, adds the bias and the residual, and with a weight normalises. Without an output it is in place.
    #[pyo3(signature = (
        input, output=None, *, residual=None, new_residual=None, bias=None, weight=None, epsilon=1e-6, weight_offset=0.0,
        quantized=None, scales=None, scaling="static", stream=None
    ))]
    fn run<'py>(
        &self,
        input: &Any<'py>,
        output: Given<'_, 'py>,
        residual: Given<'_, 'py>,
        new_residual: Given<'_, 'py>,
        bias: Given<'_, 'py>,
        weight: Given<'_, 'py>,
        epsilon: f32,
        weight_offset: f32,
        quantized: Given<'_, 'py>,
        scales: Given<'_, 'py>,
        scaling: &str,
        stream: Given<'_, 'py>,
    ) -> PyResult<()> {
        let scaling = match scaling {
            "static" => Scaling::Static,
            "row" => Scaling::Row,
            "group" => Scaling::Group,
            other => {
                return Err(bad_value(
                    "scaling",
                    format_args!("is {other:?}, and not \"static\", \"row\" or \"group\""),
                ));
            }
        };
        let (py, mut arrays, dtype) = (input.py(), Arrays::new(&self.comm, stream)?, self.norm.dtype());
        let output = output.unwrap_or(input);
        let (input, tokens) = arrays.tokens("input", Some(input), (self.norm.width(), dtype), false)?;
        let call = Norm {
            tokens,
            input,
            output: arrays.output("output", Some(output), dtype)?,
            residual: arrays.input("residual", residual, dtype)?,
            new_residual: arrays.output("new_residual", new_residual, dtype)?,
            bias: arrays.input("bias", bias, dtype)?,
            weight: arrays.input("weight", weight, dtype)?,
            epsilon,
            weight_offset,
            quantized: arrays.output("quantized", quantized, DType::F8E4M3)?,
            scales: arrays
                .borrow("scales", scales, DType::F32, scaling != Scaling::Static)?
                .as_ref()
                .map(buffer)
                .unwrap_or_default(),
            scaling,
        };
        // SAFETY: the loan holds the arrays. On a stream, their owner keeps them as for any other library's work there.
        arrays.make(py, |comm, queue| unsafe { self.norm.submit(comm, &call, queue) })
    }
}

/// Dispatch and combine for a mixture of experts. All ranks make one together.
#[pyclass(frozen, module = "tutti")]
pub(crate) struct Experts {
    comm: Py<Communicator>,
    experts: tutti_serving::Experts,
}

#[pymethods]
#[expect(clippy::too_many_arguments, reason = "most are Python's keywords")]
impl Experts {
    #[new]
    #[pyo3(signature = (comm, experts, top_k, width, dtype, max_tokens, *, max_rows=None, alignment=1, max_payload_bytes=256, gpu=false))]
    fn new(
        comm: Bound<'_, Communicator>,
        experts: i64,
        top_k: i64,
        width: i64,
        dtype: &Any<'_>,
        max_tokens: i64,
        max_rows: Option<i64>,
        alignment: i64,
        max_payload_bytes: i64,
        gpu: bool,
    ) -> PyResult<Self> {
        let (experts, top_k, width) =
            (natural("experts", experts)?, natural("top_k", top_k)?, natural("width", width)?);
        let mut config =
            ExpertsConfig::new(experts, top_k, width, dtype_of(dtype)?, natural("max_tokens", max_tokens)?);
        config.max_rows = natural("max_rows", max_rows.unwrap_or(0))?;
        config.alignment = natural("alignment", alignment)?;
        config.max_payload_bytes = natural("max_payload_bytes", max_payload_bytes)?;
        let experts = set_up(&comm, gpu, |comm, memory| tutti_serving::Experts::new(comm, &config, memory))?;
        Ok(Self { comm: comm.unbind(), experts })
    }

    /// The experts of one rank. Rank `r` has those from `r` times this on.
    #[getter]
    fn local_experts(&self) -> usize {
        self.experts.local_experts()
    }

    /// The rows that a dispatch's outputs must have.
    #[getter]
    fn max_rows(&self) -> usize {
        self.experts.max_rows()
    }

    /// Sends each token's row to its experts, and fills the outputs with those for this rank's. A `half` needs only its own arrays.
    #[pyo3(signature = (
        input=None, ids=None, *, payloads=Vec::new(), quantize=false, rows=None, scales=None, payload_outputs=Vec::new(), counts=None,
        offsets=None, origins=None, half=None, stream=None
    ))]
    fn dispatch<'py>(
        &self,
        py: Python<'py>,
        input: Given<'_, 'py>,
        ids: Given<'_, 'py>,
        payloads: Vec<Any<'py>>,
        quantize: bool,
        rows: Given<'_, 'py>,
        scales: Given<'_, 'py>,
        payload_outputs: Vec<Any<'py>>,
        counts: Given<'_, 'py>,
        offsets: Given<'_, 'py>,
        origins: Given<'_, 'py>,
        half: Option<&str>,
        stream: Given<'_, 'py>,
    ) -> PyResult<()> {
        if payloads.len().max(payload_outputs.len()) > MAX_PAYLOADS {
            return Err(bad_value("payloads", format_args!("may be at most {MAX_PAYLOADS}")));
        }
        let (&ExpertsConfig { width, dtype, .. }, phase) = (self.experts.config(), phase_of(half)?);
        let mut arrays = Arrays::new(&self.comm, stream)?;
        let (input, tokens) = arrays.tokens("input", input, (width, dtype), false)?;
        let mut call = Dispatch {
            tokens,
            input,
            ids: arrays.input("ids", ids, DType::I32)?,
            quantizes: quantize,
            payloads: Default::default(),
            rows: arrays.output("rows", rows, if quantize { DType::F8E4M3 } else { dtype })?,
            scales: arrays.output("scales", scales, DType::F32)?,
            counts: arrays.output("counts", counts, DType::I32)?,
            offsets: arrays.output("offsets", offsets, DType::I32)?,
            origins: arrays.output("origins", origins, DType::I32)?,
        };
        for (payload, given) in call.payloads.iter_mut().zip(&payload_outputs) {
            let array = arrays.loan.output("payload_outputs", given)?;
            *payload =
                Payload { bytes: array.row() * array.element.bytes, output: buffer(&array), ..*payload };
        }
        for (payload, given) in call.payloads.iter_mut().zip(&payloads) {
            let array = arrays.loan.input("payloads", given)?;
            *payload =
                Payload { bytes: array.row() * array.element.bytes, input: buffer(&array), ..*payload };
        }
        // SAFETY: as for the norm.
        arrays.make(py, |comm, queue| unsafe { self.experts.dispatch(comm, &call, phase, queue) })
    }

    /// Sends each result back to its token, and fills the output with the weighted sums of this rank's tokens.
    #[pyo3(signature = (rows=None, offsets=None, origins=None, *, ids=None, weights=None, output=None, half=None, stream=None))]
    fn combine<'py>(
        &self,
        py: Python<'py>,
        rows: Given<'_, 'py>,
        offsets: Given<'_, 'py>,
        origins: Given<'_, 'py>,
        ids: Given<'_, 'py>,
        weights: Given<'_, 'py>,
        output: Given<'_, 'py>,
        half: Option<&str>,
        stream: Given<'_, 'py>,
    ) -> PyResult<()> {
        let (&ExpertsConfig { width, dtype, .. }, phase) = (self.experts.config(), phase_of(half)?);
        let mut arrays = Arrays::new(&self.comm, stream)?;
        let (output, tokens) = arrays.tokens("output", output, (width, dtype), true)?;
        let call = Combine {
            rows: arrays.input("rows", rows, dtype)?,
            offsets: arrays.input("offsets", offsets, DType::I32)?,
            origins: arrays.input("origins", origins, DType::I32)?,
            tokens,
            ids: arrays.input("ids", ids, DType::I32)?,
            weights: arrays.input("weights", weights, DType::F32)?,
            output,
        };
        // SAFETY: as for the norm.
        arrays.make(py, |comm, queue| unsafe { self.experts.combine(comm, &call, phase, queue) })
    }
}
