//! A call on raw pointers, which every other form of call becomes.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use tutti_base::op::{Code, Matching};
use tutti_plan::p2p::Selector;
use tutti_plan::{Collective, DType, Fingerprint, Label, Op, Reducer};

use super::status::selector;
use super::{Operator, RawOperator, Source, Tag};

/// Where a call runs, which also says what kind of memory its buffers are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Queue {
    /// On the calling thread, with host memory.
    Host,
    /// On a `CUstream` or `cudaStream_t`, with memory that its GPU can address.
    Stream(*mut c_void),
}

/// A collective and its buffers, which need only the alignment of an element.
///
/// A buffer holds one *shard* of `count` elements, or a shard for each rank. A call is in place if its pointers are
/// equal, or if the one shard is this rank's shard of the other buffer. No other overlap is allowed. Where only the
/// root has some buffer, the other ranks may pass a null pointer. [`On`](crate::On) says what each collective does.
///
/// Only this value borrows its lists and its operator. The call does not.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    pub(super) call: tutti_plan::Call,
    pub(super) input: usize,
    pub(super) output: usize,
    pub(super) shards: Shards<'a>,
    pub(super) operand: Operand<'a>,
    pub(super) may_overlap: bool,
    pub(super) matching: Matching,
    /// The size of what a status counts, if that is not the `DType`.
    pub(super) element_bytes: Option<usize>,
}

/// Where the shards of a call lie. Lists are in elements of so many bytes.
#[derive(Clone, Copy, Debug)]
pub(super) enum Shards<'a> {
    Even,
    Counts(&'a [usize]),
    Gathered(&'a [Range<usize>], usize),
    /// This rank's own count, and the root's shards.
    Rooted(usize, &'a [Range<usize>], usize),
    Listed([&'a [Range<usize>]; 2], usize),
    Counted {
        counts: [usize; 2],
        rows: [usize; 2],
    },
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Operand<'a> {
    None,
    Scalar(u64),
    ScalarAt(usize),
    Code(&'a Arc<Code>),
}

/// How a raw call combines its elements. An [`Op`] converts to one.
///
/// So does a reference to an [`Operator`]. The call's count is then of that operator's elements, and its type is ignored.
#[derive(Clone, Copy, Debug)]
pub struct Reduction<'a> {
    pub(super) reducer: Reducer,
    pub(super) operand: Operand<'a>,
}

impl From<Op> for Reduction<'_> {
    #[inline]
    fn from(op: Op) -> Self {
        Self { reducer: Reducer::plain(op), operand: Operand::None }
    }
}

impl<'a, T> From<&'a Operator<T>> for Reduction<'a> {
    fn from(operator: &'a Operator<T>) -> Self {
        Self { reducer: operator.code.reducer, operand: Operand::Code(&operator.code) }
    }
}

impl<'a> From<&'a RawOperator> for Reduction<'a> {
    fn from(operator: &'a RawOperator) -> Self {
        Self { reducer: operator.code.reducer, operand: Operand::Code(&operator.code) }
    }
}

impl Reduction<'_> {
    const SCALED_SUM: Reducer = Reducer::Builtin { op: Op::Sum, scales: true, widens: false };

    /// [`Premultiplied`](crate::Premultiplied), by the element that has the low bits of `bits`.
    pub fn premultiplied(bits: u64) -> Self {
        Self { reducer: Self::SCALED_SUM, operand: Operand::Scalar(bits) }
    }

    /// [`PremultipliedBy`](crate::PremultipliedBy) the element at `scalar`, which is lent as an input is.
    pub fn premultiplied_by(scalar: *const c_void) -> Self {
        Self { reducer: Self::SCALED_SUM, operand: Operand::ScalarAt(scalar.expose_provenance()) }
    }

    /// [`ToF32`](crate::ToF32). It leaves a user's operator as it is.
    #[must_use]
    pub fn to_f32(mut self) -> Self {
        if let Reducer::Builtin { widens, .. } = &mut self.reducer {
            *widens = true;
        }
        self
    }
}

/// A collective, its operator and its root.
#[derive(Clone, Copy)]
pub(super) struct Kind<'a> {
    pub(super) collective: Collective,
    pub(super) how: Option<Reduction<'a>>,
    pub(super) root: usize,
}

impl<'a> Call<'a> {
    /// Both buffers hold one shard.
    #[inline]
    pub fn all_reduce(
        input: *const c_void,
        output: *mut c_void,
        count: usize,
        dtype: DType,
        op: impl Into<Reduction<'a>>,
    ) -> Self {
        Self::new(
            Kind { collective: Collective::AllReduce, how: Some(op.into()), root: 0 },
            input,
            output,
            count,
            dtype,
        )
    }

    /// Both buffers hold one shard, and only the root has an output.
    #[inline]
    pub fn reduce(
        input: *const c_void,
        output: *mut c_void,
        count: usize,
        dtype: DType,
        op: impl Into<Reduction<'a>>,
        root: usize,
    ) -> Self {
        Self::new(
            Kind { collective: Collective::Reduce, how: Some(op.into()), root },
            input,
            output,
            count,
            dtype,
        )
    }

    /// Both buffers hold one shard, and only the root has an input. A host call in place only reads the root's.
    #[inline]
    pub fn broadcast(
        input: *const c_void,
        output: *mut c_void,
        count: usize,
        dtype: DType,
        root: usize,
    ) -> Self {
        Self::new(Kind { collective: Collective::Broadcast, how: None, root }, input, output, count, dtype)
    }

    /// The input holds a shard for each rank.
    #[inline]
    pub fn reduce_scatter(
        input: *const c_void,
        output: *mut c_void,
        count: usize,
        dtype: DType,
        op: impl Into<Reduction<'a>>,
    ) -> Self {
        Self::new(
            Kind { collective: Collective::ReduceScatter, how: Some(op.into()), root: 0 },
            input,
            output,
            count,
            dtype,
        )
    }

    /// The output holds a shard for each rank.
    #[inline]
    pub fn all_gather(input: *const c_void, output: *mut c_void, count: usize, dtype: DType) -> Self {
        Self::new(Kind { collective: Collective::AllGather, how: None, root: 0 }, input, output, count, dtype)
    }

    /// Only the root has an output, which holds a shard for each rank.
    #[inline]
    pub fn gather(
        input: *const c_void,
        output: *mut c_void,
        count: usize,
        dtype: DType,
        root: usize,
    ) -> Self {
        Self::new(Kind { collective: Collective::Gather, how: None, root }, input, output, count, dtype)
    }

    /// Only the root has an input, which holds a shard for each rank.
    #[inline]
    pub fn scatter(
        input: *const c_void,
        output: *mut c_void,
        count: usize,
        dtype: DType,
        root: usize,
    ) -> Self {
        Self::new(Kind { collective: Collective::Scatter, how: None, root }, input, output, count, dtype)
    }

    /// Both buffers hold a shard for each rank. It cannot be in place.
    #[inline]
    pub fn all_to_all(input: *const c_void, output: *mut c_void, count: usize, dtype: DType) -> Self {
        Self::new(Kind { collective: Collective::AllToAll, how: None, root: 0 }, input, output, count, dtype)
    }

    /// Both buffers hold one shard.
    pub fn scan(
        input: *const c_void,
        output: *mut c_void,
        count: usize,
        dtype: DType,
        op: impl Into<Reduction<'a>>,
    ) -> Self {
        Self::new(
            Kind { collective: Collective::Scan, how: Some(op.into()), root: 0 },
            input,
            output,
            count,
            dtype,
        )
    }

    /// Both buffers hold one shard. The output of rank 0 is left as it is.
    pub fn exclusive_scan(
        input: *const c_void,
        output: *mut c_void,
        count: usize,
        dtype: DType,
        op: impl Into<Reduction<'a>>,
    ) -> Self {
        Self::new(
            Kind { collective: Collective::ExclusiveScan, how: Some(op.into()), root: 0 },
            input,
            output,
            count,
            dtype,
        )
    }

    /// The `count` elements of the input of rank `r` go to the elements `shards[r]` of the root's output. Only the root's `shards` are read.
    pub fn gather_v(
        (input, count): (*const c_void, usize),
        output: *mut c_void,
        shards: &'a [Range<usize>],
        dtype: DType,
        root: usize,
    ) -> Self {
        let call =
            Self::new(Kind { collective: Collective::GatherV, how: None, root }, input, output, 0, dtype);
        Self { shards: Shards::Rooted(count, shards, dtype.size()), ..call }
    }

    /// The elements `shards[r]` of the root's input go to the `count` elements of the output of rank `r`. Only the root's `shards` are read.
    pub fn scatter_v(
        input: *const c_void,
        shards: &'a [Range<usize>],
        (output, count): (*mut c_void, usize),
        dtype: DType,
        root: usize,
    ) -> Self {
        let call =
            Self::new(Kind { collective: Collective::ScatterV, how: None, root }, input, output, 0, dtype);
        Self { shards: Shards::Rooted(count, shards, dtype.size()), ..call }
    }

    /// The input holds `counts[r]` elements for each rank `r`, end to end.
    pub fn reduce_scatter_v(
        input: *const c_void,
        output: *mut c_void,
        counts: &'a [usize],
        dtype: DType,
        op: impl Into<Reduction<'a>>,
    ) -> Self {
        let longest = counts.iter().copied().max().unwrap_or(0);
        let kind = Kind { collective: Collective::ReduceScatterV, how: Some(op.into()), root: 0 };
        let mut call =
            Self { shards: Shards::Counts(counts), ..Self::new(kind, input, output, longest, dtype) };
        call.call.fingerprint = call.call.fingerprint.with_counts(counts);
        call
    }

    /// The input of rank `r` goes to the elements `shards[r]` of the output.
    pub fn all_gather_v(
        input: *const c_void,
        output: *mut c_void,
        shards: &'a [Range<usize>],
        dtype: DType,
    ) -> Self {
        let call = Self::new(
            Kind { collective: Collective::AllGatherV, how: None, root: 0 },
            input,
            output,
            0,
            dtype,
        );
        Self { shards: Shards::Gathered(shards, dtype.size()), ..call }
    }

    /// The elements `sends[r]` of the input go to rank `r`, and those from it to `receives[r]` of the output.
    pub fn all_to_all_v(
        input: *const c_void,
        sends: &'a [Range<usize>],
        output: *mut c_void,
        receives: &'a [Range<usize>],
        dtype: DType,
    ) -> Self {
        let call = Self::new(
            Kind { collective: Collective::AllToAllV, how: None, root: 0 },
            input,
            output,
            0,
            dtype,
        );
        Self { shards: Shards::Listed([sends, receives], dtype.size()), ..call }
    }

    /// Each buffer comes with the number of rows that it has room for, and with a `u64` for each rank.
    pub fn all_to_all_counted(
        (input, input_rows, send_counts): (*const c_void, usize, *const u64),
        (output, output_rows, receive_counts): (*mut c_void, usize, *mut u64),
        width: usize,
        dtype: DType,
    ) -> Self {
        let counts = [send_counts.expose_provenance(), receive_counts.expose_provenance()];
        let call = Self::new(
            Kind { collective: Collective::AllToAllCounted, how: None, root: 0 },
            input,
            output,
            width,
            dtype,
        );
        Self { shards: Shards::Counted { counts, rows: [input_rows, output_rows] }, ..call }
    }

    /// The input holds one shard, for rank `to`.
    #[inline]
    pub fn send(input: *const c_void, count: usize, dtype: DType, to: usize) -> Self {
        Self::new(
            Kind { collective: Collective::Send, how: None, root: to },
            input,
            std::ptr::null_mut(),
            count,
            dtype,
        )
    }

    /// The output holds one shard, from rank `from`.
    #[inline]
    pub fn receive(output: *mut c_void, count: usize, dtype: DType, from: usize) -> Self {
        Self::new(
            Kind { collective: Collective::Receive, how: None, root: from },
            std::ptr::null(),
            output,
            count,
            dtype,
        )
    }

    /// A [receive](Self::receive) of the oldest message with this source and this tag. Only the host has tags, and `Source::Any`.
    #[inline]
    pub fn receive_tagged(output: *mut c_void, count: usize, dtype: DType, from: Source, tag: Tag) -> Self {
        let Selector { source, tag } = selector(from, tag);
        let matching = Matching {
            tag: tag.unwrap_or(0),
            has_any_tag: tag.is_none(),
            is_from_any: source.is_none(),
            ..Matching::default()
        };
        Self { matching, ..Self::receive(output, count, dtype, source.unwrap_or(0)) }
    }

    /// Gives a send on the host a tag.
    #[must_use]
    #[inline]
    pub fn with_tag(mut self, tag: u32) -> Self {
        self.matching.tag = tag;
        self
    }

    /// Makes a send complete only once its receive has begun.
    #[must_use]
    #[inline]
    pub fn synchronous(mut self) -> Self {
        self.matching.is_synchronous = true;
        self
    }

    /// Lets a receive on the host take a message with fewer elements too.
    #[must_use]
    #[inline]
    pub fn or_shorter(mut self) -> Self {
        self.matching.unit = self.element_bytes.unwrap_or(self.call.dtype.size()) as u64;
        self
    }

    /// Says that a transfer's elements have so many bytes each, and are made of its `DType`.
    #[must_use]
    #[inline]
    #[doc(hidden)]
    pub fn with_element_bytes(self, bytes: usize) -> Self {
        Self { element_bytes: Some(bytes), ..self }
    }

    /// It completes on no rank before all have reached it.
    pub fn barrier() -> Self {
        Self::new(
            Kind { collective: Collective::Barrier, how: None, root: 0 },
            std::ptr::null(),
            std::ptr::null_mut(),
            0,
            DType::U8,
        )
    }

    /// Says that the elements are really of the type with this name, of which the `DType` is only a part, as with a structure
    /// that travels as bytes. Ranks then get a mismatch unless all give that name. That of pairs of floats is `complex`.
    #[must_use]
    pub fn of_type(mut self, name: &str) -> Self {
        self.call.fingerprint = self.call.fingerprint.with(Fingerprint::NONE.with_name(name));
        self
    }

    /// Says that the call is a step of something larger. Ranks then get a mismatch unless all say the same.
    #[must_use]
    #[inline]
    pub fn part_of(mut self, label: &Label) -> Self {
        self.call.fingerprint = self.call.fingerprint.with(label.fingerprint());
        self
    }

    /// On a stream, accepts an input and an output that overlap in any way. Unless that is in place, the result is
    /// unspecified. A host call must not have this.
    #[must_use]
    #[doc(hidden)]
    pub fn overlapping(self) -> Self {
        Self { may_overlap: true, ..self }
    }

    /// Refuses what [`Communicator::submit`](crate::Communicator::submit) would without asking CUDA or a peer.
    #[doc(hidden)]
    pub fn check(&self, comm: &crate::Communicator) -> tutti_base::Result<()> {
        self.request(comm.rank(), comm.size()).map(drop)
    }

    /// The addresses of its inputs and its outputs, by turns.
    #[doc(hidden)]
    pub fn buffers(&self, comm: &crate::Communicator) -> tutti_base::Result<Vec<Range<usize>>> {
        Ok(self.request(comm.rank(), comm.size())?.buffers().cloned().collect())
    }

    #[inline]
    pub(super) fn new(
        Kind { collective, how, root }: Kind<'a>,
        input: *const c_void,
        output: *mut c_void,
        count: usize,
        dtype: DType,
    ) -> Self {
        let operand = how.map_or(Operand::None, |how| how.operand);
        let (dtype, fingerprint) = if let Operand::Code(code) = operand {
            (DType::U8, code.fingerprint)
        } else {
            (dtype, Fingerprint::NONE)
        };
        let call = tutti_plan::Call {
            collective,
            count: count as u64,
            dtype,
            op: how.map(|how| how.reducer),
            root,
            fingerprint,
        };
        Self {
            call,
            input: input.expose_provenance(),
            output: output.expose_provenance(),
            shards: Shards::Even,
            operand,
            may_overlap: false,
            matching: Matching::default(),
            element_bytes: None,
        }
    }
}
