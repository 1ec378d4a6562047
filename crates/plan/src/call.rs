//! What a rank asked for.

use std::fmt;

use crate::text::named_enum;
use crate::{DType, Fingerprint, Label, Op, Reducer, SetupStep};

named_enum! {
    /// The things that ranks do together: all of them, but for a send and its receive.
    Collective, "a collective" {
        /// Every rank gets the reduction of all inputs.
        AllReduce = "all_reduce",
        /// Every rank gets all inputs, in rank order.
        AllGather = "all_gather",
        /// Every rank gets the root's input.
        Broadcast = "broadcast",
        /// The root gets the reduction of all inputs.
        Reduce = "reduce",
        /// Every rank gets the reduction of its own shard of all inputs.
        ReduceScatter = "reduce_scatter",
        /// The root gets all inputs, in rank order.
        Gather = "gather",
        /// Every rank gets its own shard of the root's input.
        Scatter = "scatter",
        /// Every rank gets its own shard of all inputs, in rank order.
        AllToAll = "all_to_all",
        /// A reduce-scatter whose shards have at most `count` elements, and lie end to end.
        ReduceScatterV = "reduce_scatter_v",
        /// A barrier, beside which each rank's input is transferred to all.
        AllGatherV = "all_gather_v",
        /// A barrier, beside which each rank transfers a shard to each.
        AllToAllV = "all_to_all_v",
        /// An all-to-all of one `u64`, after which each rank transfers so many rows of `count` elements to each.
        AllToAllCounted = "all_to_all_counted",
        /// A transfer to the root.
        Send = "send",
        /// A transfer from the root.
        Receive = "receive",
        /// No rank returns before all have called.
        Barrier = "barrier",
        /// A barrier that opens the [`SetupStep`] with the number `count`.
        Setup = "set_up",
        /// Each rank gets the reduction of its own input and those of the lower ranks.
        Scan = "scan",
        /// Each rank but the first gets the reduction of the lower ranks' inputs.
        ExclusiveScan = "exclusive_scan",
        /// A barrier, beside which each rank's input is transferred to the root.
        GatherV = "gather_v",
        /// A barrier, beside which the root transfers a shard to each rank.
        ScatterV = "scatter_v",
    }
}

crate::mirrored!(partial enum Collective as "Team::Collective" {
    AllReduce as ALL_REDUCE, AllGather as ALL_GATHER, Broadcast as BROADCAST, ReduceScatter as REDUCE_SCATTER,
    AllToAll as ALL_TO_ALL, Barrier as BARRIER,
});

/// What a rank's input or output holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// Whether it has a shard of `count` elements for each rank, or only one.
    pub shard_for_each: bool,
    /// Whether only the root has it.
    pub root_only: bool,
}

impl Collective {
    /// The shapes of the input and the output of its plan, if that has any.
    #[inline]
    pub const fn shapes(self) -> Option<[Shape; 2]> {
        const ONE: Shape = Shape { shard_for_each: false, root_only: false };
        const EACH: Shape = Shape { shard_for_each: true, ..ONE };
        Some(match self {
            Self::AllReduce | Self::Scan | Self::ExclusiveScan => [ONE, ONE],
            Self::AllGather => [ONE, EACH],
            Self::Broadcast => [Shape { root_only: true, ..ONE }, ONE],
            Self::Reduce => [ONE, Shape { root_only: true, ..ONE }],
            Self::ReduceScatter | Self::ReduceScatterV => [EACH, ONE],
            Self::Gather => [ONE, Shape { root_only: true, ..EACH }],
            Self::Scatter => [Shape { root_only: true, ..EACH }, ONE],
            Self::AllToAll | Self::AllToAllCounted => [EACH, EACH],
            _ => return None,
        })
    }

    /// Whether it concerns only two ranks.
    #[inline]
    pub fn is_transfer(self) -> bool {
        matches!(self, Self::Send | Self::Receive)
    }

    /// Whether one rank has a part of its own in it.
    pub fn has_root(self) -> bool {
        matches!(self, Self::GatherV | Self::ScatterV)
            || self.shapes().is_some_and(|[input, output]| input.root_only || output.root_only)
    }

    /// Whether each rank's result is of other inputs.
    #[inline]
    pub fn is_scan(self) -> bool {
        matches!(self, Self::Scan | Self::ExclusiveScan)
    }
}

/// One rank's call, without its buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    /// What to do.
    pub collective: Collective,
    /// The elements in each shard of its buffers.
    pub count: u64,
    /// Their type.
    pub dtype: DType,
    /// How to combine them, in a collective that reduces.
    pub op: Option<Reducer>,
    /// The root, or 0 in a collective that has none.
    pub root: usize,
    /// What else ranks must agree on.
    pub fingerprint: Fingerprint,
}

impl Call {
    /// An all-reduce of `count` elements.
    pub const fn all_reduce(count: u64, dtype: DType, op: Op) -> Self {
        Self { dtype, op: Some(Reducer::plain(op)), ..Self::untyped(Collective::AllReduce, count) }
    }

    /// A call that combines nothing, and counts in bytes.
    pub const fn untyped(collective: Collective, count: u64) -> Self {
        Self { collective, count, dtype: DType::U8, op: None, root: 0, fingerprint: Fingerprint::NONE }
    }

    /// Its elements, for messages.
    pub(crate) fn describe_elements(&self) -> String {
        match self.op {
            Some(Reducer::Custom { size, .. }) => format!("{size} bytes"),
            _ if self.fingerprint == Fingerprint::NONE || self.collective == Collective::ReduceScatterV => {
                self.dtype.to_string()
            }
            _ => format!("{} as type {}", self.dtype, self.fingerprint),
        }
    }

    /// The size of an element of the input.
    #[inline]
    pub fn element_bytes(&self) -> u64 {
        match self.op {
            Some(Reducer::Custom { size, .. }) => size.into(),
            _ => self.dtype.size() as u64,
        }
    }

    /// Whether a part of its result must be kept in the wide type. A minimum or a maximum loses nothing in the narrow one.
    #[inline]
    pub fn has_wide_partials(&self) -> bool {
        !matches!(self.op, Some(Reducer::Builtin { op: Op::Min | Op::Max, .. })) || self.converts()
    }

    /// The size of a shard of the plan's input, or `u64::MAX` if that overflows.
    #[inline]
    pub fn shard_bytes(&self) -> u64 {
        match self.collective {
            Collective::AllToAllCounted => size_of::<u64>() as u64,
            _ => self.count.saturating_mul(self.element_bytes()),
        }
    }

    /// Whether each rank has a scalar to multiply its input by.
    #[inline]
    pub fn scales(&self) -> bool {
        matches!(self.op, Some(Reducer::Builtin { scales: true, .. }))
    }

    /// Whether the output's elements are twice the size of the input's.
    #[inline]
    pub fn widens(&self) -> bool {
        matches!(self.op, Some(Reducer::Builtin { widens: true, .. }))
    }

    /// Whether it scales or widens.
    #[inline]
    pub fn converts(&self) -> bool {
        self.scales() || self.widens()
    }

    /// Whether a GPU makes it in the kernels for rarer reductions: it converts, or reduces floats in an FNUZ encoding.
    #[inline]
    pub fn needs_converting_kernel(&self) -> bool {
        matches!(self.op, Some(Reducer::Builtin { scales, widens, .. })
            if scales || widens || matches!(self.dtype, DType::F8E4M3Fnuz | DType::F8E5M2Fnuz))
    }

    /// Whether it can travel inline, where a GPU combines eight bytes at a time before it has seen the headers.
    /// A `bool` may not, since a mismatch would then leave bytes that are none. Where transfers carry all the data,
    /// the call's own round is always inline.
    #[inline]
    pub fn can_inline(&self) -> bool {
        let is_simple = match self.op {
            Some(Reducer::Builtin { .. }) => !self.needs_converting_kernel(),
            Some(Reducer::Custom { size, .. }) => matches!(size, 1 | 2 | 4 | 8),
            None => true,
        };
        match self.collective {
            Collective::AllGatherV | Collective::AllToAllV | Collective::GatherV | Collective::ScatterV => {
                true
            }
            Collective::ReduceScatterV => false,
            _ => is_simple && self.dtype != DType::Bool,
        }
    }

    /// Whether its exchange has a transfer from one rank to another. Each rank has one to itself, if only an empty one.
    #[inline]
    pub fn transfers_between(&self, from: usize, to: usize) -> bool {
        match self.collective {
            Collective::GatherV => to == self.root || from == to,
            Collective::ScatterV => from == self.root || from == to,
            _ => true,
        }
    }

    /// The bytes of a rank's input and output that an even plan uses, or `None` if no buffer could be so large.
    #[inline]
    pub fn buffer_bytes(&self, rank: usize, ranks: usize) -> Option<[u64; 2]> {
        let Some(shapes) = self.collective.shapes() else { return Some([0; 2]) };
        let shards = |shape: Shape| if shape.shard_for_each { ranks as u64 } else { 1 };
        let input = self.shard_bytes().saturating_mul(shards(shapes[0]));
        let output = self.shard_bytes().saturating_mul(shards(shapes[1]) << u8::from(self.widens()));
        let used = |shape: Shape, bytes| if shape.root_only && rank != self.root { 0 } else { bytes };
        (input.max(output) <= i64::MAX as u64).then(|| [used(shapes[0], input), used(shapes[1], output)])
    }

    /// Where a rank's input and output start within one buffer, if the call can be made in place. `own_shard` is
    /// where the rank's shard starts in a buffer of shards.
    #[inline]
    pub fn in_place_offsets(&self, own_shard: u64) -> Option<[u64; 2]> {
        if self.widens() {
            return None;
        }
        match self.collective.shapes()?.map(|shape| shape.shard_for_each) {
            [false, false] => Some([0, 0]),
            [false, true] => Some([own_shard, 0]),
            [true, false] => Some([0, own_shard]),
            [true, true] => None,
        }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Collective::*;
        let Self { collective, count, op, root, fingerprint, .. } = *self;
        if let Some(label) = Label::of(fingerprint) {
            return write!(f, "{} in {label}", Self { fingerprint: Fingerprint::NONE, ..*self });
        }
        let how = match op {
            Some(Reducer::Custom { .. }) if collective != ReduceScatterV => {
                format!("operator {fingerprint}, ")
            }
            op => op.map_or(String::new(), |op| format!("{op}, ")),
        };
        let what = self.describe_elements();
        match collective {
            Barrier if fingerprint != Fingerprint::NONE => write!(f, "{collective}() in {fingerprint}"),
            Barrier => write!(f, "{collective}()"),
            Setup => match SetupStep::ALL.get(count as usize) {
                Some(step) => write!(f, "{step}()"),
                None => write!(f, "{collective}()"),
            },
            AllGatherV | AllToAllV => write!(f, "{collective}({what})"),
            GatherV | ScatterV => write!(f, "{collective}({what}, root {root})"),
            AllToAllCounted => write!(f, "{collective}(rows of {what} x {count})"),
            ReduceScatterV => {
                write!(f, "{collective}({how}longest shard {what} x {count}, counts {fingerprint})")
            }
            Send => write!(f, "{collective}({what} x {count}, to rank {root})"),
            Receive => write!(f, "{collective}({what} x {count}, from rank {root})"),
            _ if collective.has_root() => write!(f, "{collective}({how}{what} x {count}, root {root})"),
            _ => write!(f, "{collective}({how}{what} x {count})"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_count_that_overflows_has_no_buffer() {
        const SUM: Call = Call::all_reduce(1024, DType::F32, Op::Sum);
        assert_eq!(SUM.buffer_bytes(0, 4), Some([4096, 4096]));
        assert_eq!(Call { count: 1 << 62, ..SUM }.buffer_bytes(0, 4), None);
        assert_eq!(Call { count: 1 << 61, ..SUM }.buffer_bytes(0, 4), None);
        assert_eq!(Call::untyped(Collective::AllGather, 1 << 60).buffer_bytes(0, 128), None);
    }
}
