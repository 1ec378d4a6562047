//! Checks arrays against each other, in the words of Python's arguments, and makes raw calls of them.

use std::ops::Range;

use pyo3::intern;
use pyo3::prelude::*;
use tutti::raw::{Call, Queue, Reduction};
use tutti::{Communicator, Op};

use crate::Any;
use crate::array::{Array, Held, Loan, queue};
use crate::element::Element;
use crate::error::{bad_type, bad_value, natural};
use crate::request::{Answer, Request};
use crate::waiting::wait;

/// A call in the making.
pub(crate) struct Making<'a, 'py> {
    pub(crate) comm: &'a Communicator,
    pub(crate) py: Python<'py>,
    pub(crate) loan: Loan,
    pub(crate) is_blocking: bool,
    pub(crate) answer: Answer,
}

/// An operator's name, and the array of the scalar that a sum's input is multiplied by.
pub(crate) type How<'a, 'py> = (&'a str, Option<&'a Any<'py>>);

/// The reductions whose output has the shape of their input.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reducing {
    ToAll,
    To(usize),
    Scan,
    ExclusiveScan,
}

fn check_types(input: &Array, output: &Array) -> PyResult<()> {
    if input.element != output.element {
        return Err(bad_type(
            output.name,
            format_args!("has {}, but `{}` has {}", output.element.name, input.name, input.element.name),
        ));
    }
    Ok(())
}

impl<'py> Making<'_, 'py> {
    pub(crate) fn rank(&self, name: &str, rank: i64) -> PyResult<usize> {
        let why =
            || bad_value(name, format_args!("is {rank}, but the ranks are 0 to {}", self.comm.size() - 1));
        usize::try_from(rank).ok().filter(|rank| *rank < self.comm.size()).ok_or_else(why)
    }

    /// Borrows the array that the call writes and returns.
    fn result(&mut self, name: &'static str, output: &Any<'py>) -> PyResult<Array> {
        self.answer = match self.answer {
            Answer::Numbers(_, take) => Answer::Numbers(output.clone().unbind(), take),
            _ => Answer::Array(output.clone().unbind()),
        };
        self.loan.output(name, output)
    }

    /// If `input` is a number, an array of it. The call then returns what `take` gets from its output.
    fn boxed(&mut self, input: &Any<'py>, take: &'static str) -> PyResult<Any<'py>> {
        if input.hasattr(intern!(self.py, "__len__"))? {
            return Ok(input.clone());
        }
        let array = crate::objects(self.py)?.call_method1(intern!(self.py, "boxed"), (input,))?;
        if array.is_none() {
            return Ok(input.clone());
        }
        self.answer = Answer::Numbers(array.clone().unbind(), take);
        Ok(array)
    }

    fn pair(&mut self, input: &Any<'py>, output: &Any<'py>) -> PyResult<(Array, Array)> {
        self.pair_or_new(input, Some(output), |_, _| Ok(0))
    }

    /// Without an output, it makes one like the input, with as many rows as `rows` says.
    fn pair_or_new(
        &mut self,
        given: &Any<'py>,
        output: Option<&Any<'py>>,
        rows: impl FnOnce(&Self, &Array) -> PyResult<usize>,
    ) -> PyResult<(Array, Array)> {
        let input = self.loan.input("input", given)?;
        let output = match output {
            Some(output) => output.clone(),
            None if self.loan.stream.is_given => return Err(bad_value("output", "is needed with `stream`")),
            None => {
                let shape = Vec::from_iter(
                    [rows(self, &input)?].into_iter().chain(input.shape.iter().skip(1).copied()),
                );
                crate::objects(self.py)?.call_method1(intern!(self.py, "empty_like"), (given, shape))?
            }
        };
        let output = self.result("output", &output)?;
        check_types(&input, &output).map(|()| (input, output))
    }

    /// The rows of all ranks' inputs.
    fn all_rows(&self, input: &Array, counts: Option<&[i64]>) -> PyResult<usize> {
        let total = |counts: &[i64]| {
            counts
                .iter()
                .try_fold(0usize, |total, count| Ok(total.saturating_add(natural("counts", *count)?)))
        };
        counts.map_or(Ok(input.rows() * self.comm.size()), total)
    }

    fn check_shards(&self, shard: &Array, whole: &Array) -> PyResult<()> {
        let ranks = self.comm.size();
        let one = shard.len();
        let all = whole.len();
        if one.checked_mul(ranks) != Some(all) {
            return Err(bad_value(
                whole.name,
                format_args!(
                    "has {all} elements, but needs the {one} of `{}` for each of {ranks} ranks",
                    shard.name
                ),
            ));
        }
        Ok(())
    }

    /// Each rank's shard, from its number of rows. Without those, the rows are divided evenly.
    fn shards(&self, array: &Array, name: &str, counts: Option<Vec<i64>>) -> PyResult<Vec<Range<usize>>> {
        let (ranks, rows) = (self.comm.size(), array.rows());
        let counts = match counts {
            Some(counts) => {
                counts.into_iter().map(|count| natural(name, count)).collect::<PyResult<Vec<_>>>()?
            }
            None if rows % ranks == 0 => vec![rows / ranks; ranks],
            None => {
                return Err(bad_value(
                    array.name,
                    format_args!("has {rows} rows, which {ranks} ranks cannot share evenly; pass `{name}`"),
                ));
            }
        };
        if counts.len() != ranks
            || counts.iter().try_fold(0usize, |sum, count| sum.checked_add(*count)) != Some(rows)
        {
            return Err(bad_value(
                name,
                format_args!(
                    "is {counts:?}, but must divide the {rows} rows of `{}` among {ranks} ranks",
                    array.name
                ),
            ));
        }
        Ok(tutti::packed(counts.into_iter().map(|count| array.units(count * array.row()))))
    }

    fn check_own_shard(&self, own: &Array, shards: &[Range<usize>]) -> PyResult<()> {
        if own.units(own.len()) != shards[self.comm.rank()].len() {
            return Err(bad_value(
                own.name,
                format_args!("has the shape {:?}, which is not this rank's entry of `counts`", own.shape),
            ));
        }
        Ok(())
    }

    fn reduction(&mut self, input: &Array, (name, scale): How<'_, 'py>) -> PyResult<Reduction<'static>> {
        let op = name.parse::<Op>().map_err(|why| bad_value("op", format_args!("is wrong: {why}")))?;
        let element = input.element;
        if element.is_opaque()
            || !element.dtype.ops().contains(&op)
            || element.is_complex() && !matches!(op, Op::Sum | Op::Average)
        {
            return Err(bad_type(
                input.name,
                format_args!("has {}, for which there is no {op}", element.name),
            ));
        }
        let Some(scale) = scale.map(|scale| self.loan.input("scale", scale)).transpose()? else {
            return Ok(op.into());
        };
        if op != Op::Sum
            || scale.element.dtype != element.dtype
            || scale.element.is_opaque()
            || scale.units(scale.len()) != 1
        {
            return Err(bad_value(
                "scale",
                format_args!("is for sums, and must be one real element of the type of `{}`", input.name),
            ));
        }
        Ok(Reduction::premultiplied_by(scale.pointer()))
    }

    /// Makes a collective on elements of this type.
    fn make(self, element: Element, call: Call<'_>) -> PyResult<Py<PyAny>> {
        self.make_together(&[element.name_in(call)])
    }

    /// Makes the calls together, where their arrays are.
    pub(crate) fn make_together(mut self, calls: &[Call<'_>]) -> PyResult<Py<PyAny>> {
        let (comm, (_, gpu), stream) = (self.comm, self.loan.first.unwrap_or_default(), self.loan.stream()?);
        // Another stream tells its GPU by itself, unless it is capturing.
        let newcomer = if comm.device().is_none() && stream <= Some(2) { gpu } else { None };
        let is_blocking = self.is_blocking;
        let (request, status) = wait(self.py, || {
            newcomer.map_or(Ok(()), |gpu| comm.attach(gpu))?;
            let queue = queue(stream);
            // SAFETY: the loan or the request holds the arrays, whose sizes have been checked. On a stream, their owner keeps them as for
            // any other library's work there.
            unsafe {
                match (calls, queue) {
                    _ if !is_blocking => {
                        calls.iter().try_for_each(|call| call.check(comm))?;
                        Ok((Some(comm.submit_nonblocking(calls, queue)), None))
                    }
                    ([only], Queue::Host) => comm.submit_with_status(only).map(|status| (None, Some(status))),
                    _ => comm.submit_together(calls, queue, true).map(|()| (None, None)),
                }
            }
        })?;
        // On a stream, copying back is ordered after the call.
        if is_blocking || stream.is_some() {
            Held::copy_back(self.py, &self.loan.held.copied)?;
            self.loan.held.copied.clear();
        }
        match request {
            Some(request) => {
                Ok(Py::new(self.py, Request::new(request, self.loan.held, self.answer))?.into_any())
            }
            None => self.answer.give(self.py, status),
        }
    }

    pub(crate) fn reduce(
        mut self,
        input: &Any<'py>,
        output: Option<&Any<'py>>,
        how: How<'_, 'py>,
        kind: Reducing,
    ) -> PyResult<Py<PyAny>> {
        let input = &self.boxed(input, "first")?;
        let (input, to) = match output {
            _ if matches!(kind, Reducing::To(root) if root != self.comm.rank()) => {
                self.answer = Answer::None;
                (self.loan.input("input", input)?, std::ptr::null_mut())
            }
            None => self
                .result("input", input)
                .map(|both| (both.pointer(), both))
                .map(|(to, input)| (input, to))?,
            Some(output) => {
                let (input, output) = self.pair(input, output)?;
                if input.shape != output.shape {
                    return Err(bad_value(
                        "output",
                        format_args!("has the shape {:?}, but `input` has {:?}", output.shape, input.shape),
                    ));
                }
                (input, output.pointer())
            }
        };
        let from = input.pointer();
        let count = input.units(input.len());
        let dtype = input.element.dtype;
        let op = self.reduction(&input, how)?;
        if kind == Reducing::ExclusiveScan
            && self.comm.rank() == 0
            && matches!(self.answer, Answer::Numbers(..))
        {
            self.answer = Answer::None;
        }
        let call = match kind {
            Reducing::ToAll => Call::all_reduce(from, to, count, dtype, op),
            Reducing::To(root) => Call::reduce(from, to, count, dtype, op, root),
            Reducing::Scan => Call::scan(from, to, count, dtype, op),
            Reducing::ExclusiveScan => Call::exclusive_scan(from, to, count, dtype, op),
        };
        self.make(input.element, call)
    }

    pub(crate) fn broadcast(mut self, data: &Any<'py>, root: usize) -> PyResult<Py<PyAny>> {
        let data = &self.boxed(data, "first")?;
        // On the host, the root's array is only read.
        let is_only_read = root == self.comm.rank() && self.loan.is_read_only("data", data)?;
        if is_only_read {
            self.answer = Answer::Array(data.clone().unbind());
        }
        let data = if is_only_read { self.loan.input("data", data) } else { self.result("data", data) }?;
        self.make(
            data.element,
            Call::broadcast(data.pointer(), data.pointer(), data.units(data.len()), data.element.dtype, root),
        )
    }

    pub(crate) fn all_gather(
        mut self,
        input: &Any<'py>,
        output: Option<&Any<'py>>,
        counts: Option<Vec<i64>>,
    ) -> PyResult<Py<PyAny>> {
        let input = &self.boxed(input, "listed")?;
        let (input, output) =
            self.pair_or_new(input, output, |this, input| this.all_rows(input, counts.as_deref()))?;
        let from = input.pointer();
        let to = output.pointer();
        let dtype = input.element.dtype;
        if counts.is_none() {
            self.check_shards(&input, &output)?;
            return self.make(input.element, Call::all_gather(from, to, input.units(input.len()), dtype));
        }
        let shards = self.shards(&output, "counts", counts)?;
        self.check_own_shard(&input, &shards)?;
        self.make(input.element, Call::all_gather_v(from, to, &shards, dtype))
    }

    pub(crate) fn reduce_scatter(
        mut self,
        input: &Any<'py>,
        output: Option<&Any<'py>>,
        how: How<'_, 'py>,
        counts: Option<Vec<i64>>,
    ) -> PyResult<Py<PyAny>> {
        let own_rows = |this: &Self, input: &Array| {
            let own = this.shards(input, "counts", counts.clone())?[this.comm.rank()].len();
            Ok(own.checked_div(input.units(input.row())).unwrap_or(0))
        };
        let (input, output) = self.pair_or_new(input, output, own_rows)?;
        let from = input.pointer();
        let to = output.pointer();
        let dtype = input.element.dtype;
        let op = self.reduction(&input, how)?;
        if counts.is_none() {
            self.check_shards(&output, &input)?;
            return self
                .make(input.element, Call::reduce_scatter(from, to, output.units(output.len()), dtype, op));
        }
        let shards = self.shards(&input, "counts", counts)?;
        self.check_own_shard(&output, &shards)?;
        self.make(
            input.element,
            Call::reduce_scatter_v(from, to, &shards.iter().map(Range::len).collect::<Vec<_>>(), dtype, op),
        )
    }

    pub(crate) fn gather(
        mut self,
        input: &Any<'py>,
        output: Option<&Any<'py>>,
        root: usize,
        counts: Option<Vec<i64>>,
    ) -> PyResult<Py<PyAny>> {
        let input = &self.boxed(input, "listed")?;
        let (input, output) = if root == self.comm.rank() {
            let (input, output) =
                self.pair_or_new(input, output, |this, input| this.all_rows(input, counts.as_deref()))?;
            (input, Some(output))
        } else {
            self.answer = Answer::None;
            (self.loan.input("input", input)?, None)
        };
        let (from, count, dtype) = (input.pointer(), input.units(input.len()), input.element.dtype);
        let to = output.as_ref().map_or(std::ptr::null_mut(), Array::pointer);
        match self.roots_shards(&input, output.as_ref(), counts)? {
            None => self.make(input.element, Call::gather(from, to, count, dtype, root)),
            Some(shards) => self.make(input.element, Call::gather_v((from, count), to, &shards, dtype, root)),
        }
    }

    /// Checks the root's `whole` array against its own shard. Only a call with `counts` has a list of shards, which is empty elsewhere.
    fn roots_shards(
        &self,
        own: &Array,
        whole: Option<&Array>,
        counts: Option<Vec<i64>>,
    ) -> PyResult<Option<Vec<Range<usize>>>> {
        match (whole, counts) {
            (None, counts) => Ok(counts.map(|_| Vec::new())),
            (Some(whole), None) => self.check_shards(own, whole).map(|()| None),
            (Some(whole), counts) => {
                let shards = self.shards(whole, "counts", counts)?;
                self.check_own_shard(own, &shards).map(|()| Some(shards))
            }
        }
    }

    pub(crate) fn scatter(
        mut self,
        input: Option<&Any<'py>>,
        output: &Any<'py>,
        root: usize,
        counts: Option<Vec<i64>>,
    ) -> PyResult<Py<PyAny>> {
        let (input, output) = if root == self.comm.rank() {
            let (input, output) =
                self.pair(input.ok_or_else(|| bad_value("input", "is needed at the root"))?, output)?;
            (Some(input), output)
        } else {
            (None, self.result("output", output)?)
        };
        let (to, count, dtype) = (output.pointer(), output.units(output.len()), output.element.dtype);
        let from = input.as_ref().map_or(std::ptr::null_mut(), Array::pointer);
        match self.roots_shards(&output, input.as_ref(), counts)? {
            None => self.make(output.element, Call::scatter(from, to, count, dtype, root)),
            Some(shards) => {
                self.make(output.element, Call::scatter_v(from, &shards, (to, count), dtype, root))
            }
        }
    }

    pub(crate) fn all_to_all(
        mut self,
        input: &Any<'py>,
        output: Option<&Any<'py>>,
        [sent, received]: [Option<Vec<i64>>; 2],
    ) -> PyResult<Py<PyAny>> {
        let rows = |this: &Self, input: &Array| {
            if received.is_some() { this.all_rows(input, received.as_deref()) } else { Ok(input.rows()) }
        };
        let ((input, output), is_even) =
            (self.pair_or_new(input, output, rows)?, sent.is_none() && received.is_none());
        let from = input.pointer();
        let to = output.pointer();
        let dtype = input.element.dtype;
        let sent = self.shards(&input, "send_counts", sent)?;
        let received = self.shards(&output, "receive_counts", received)?;
        if !is_even {
            return self.make(input.element, Call::all_to_all_v(from, &sent, to, &received, dtype));
        }
        if input.len() != output.len() {
            return Err(bad_value(
                "output",
                format_args!("has {} elements, but `input` has {}", output.len(), input.len()),
            ));
        }
        self.make(input.element, Call::all_to_all(from, to, sent[0].len(), dtype))
    }

    pub(crate) fn all_to_all_counted(
        mut self,
        input: &Any<'py>,
        output: &Any<'py>,
        [sent, received]: [&Any<'py>; 2],
    ) -> PyResult<Py<PyAny>> {
        let (input, output) = self.pair(input, output)?;
        if input.row() != output.row() {
            return Err(bad_value(
                "output",
                format_args!("has rows of {} elements, but `input` has {}", output.row(), input.row()),
            ));
        }
        let lists = [self.loan.input("send_counts", sent)?, self.loan.output("receive_counts", received)?];
        if let Some(odd) =
            lists.iter().find(|list| list.len() != self.comm.size() || !list.element.name.ends_with("int64"))
        {
            return Err(bad_value(
                odd.name,
                format_args!("must have an int64 for each of {} ranks", self.comm.size()),
            ));
        }
        let from = (
            input.pointer::<std::ffi::c_void>().cast_const(),
            input.rows(),
            lists[0].pointer::<u64>().cast_const(),
        );
        let to = (output.pointer(), output.rows(), lists[1].pointer());
        self.make(
            input.element,
            Call::all_to_all_counted(from, to, input.units(input.row()), input.element.dtype),
        )
    }
}
