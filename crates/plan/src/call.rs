//! What a rank asked for, and the signature by which ranks check that they asked for the same.

use std::fmt;

use crate::text::named_enum;
use crate::{DType, Op, name_ranks};

named_enum! {
    /// The things that all ranks of a communicator do together.
    Collective, "a collective" {
        /// Every rank gets the reduction of all inputs.
        AllReduce = "all_reduce",
        /// Every rank gets all inputs, in rank order.
        AllGather = "all_gather",
        /// Every rank gets the root's input.
        Broadcast = "broadcast",
        /// The root gets the reduction of all inputs.
        Reduce = "reduce",
        /// Every rank gets the reduction of its own piece of all inputs.
        ReduceScatter = "reduce_scatter",
        /// The root gets all inputs, in rank order.
        Gather = "gather",
        /// Every rank gets its own piece of the root's input.
        Scatter = "scatter",
        /// Every rank gets its own piece of all inputs, in rank order.
        AllToAll = "all_to_all",
        /// No rank returns before all have called.
        Barrier = "barrier",
        /// A barrier that opens a split into further communicators.
        Split = "split",
        /// A barrier that opens the attachment of GPUs.
        Attach = "attach",
        /// A barrier that opens a symmetric allocation of `count` bytes of host memory.
        AllocateHost = "allocate_host",
        /// A barrier that opens a symmetric allocation of `count` bytes of GPU memory.
        AllocateGpu = "allocate_gpu",
    }
}

/// What a rank's input or output holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// Whether it has a piece of `count` elements for each rank, or only one.
    pub piece_for_each: bool,
    /// Whether only the root has it.
    pub root_only: bool,
}

impl Collective {
    /// The shapes of the input and the output, if it has any.
    #[inline]
    pub const fn shapes(self) -> Option<[Shape; 2]> {
        const ONE: Shape = Shape { piece_for_each: false, root_only: false };
        const EACH: Shape = Shape { piece_for_each: true, ..ONE };
        Some(match self {
            Self::AllReduce => [ONE, ONE],
            Self::AllGather => [ONE, EACH],
            Self::Broadcast => [Shape { root_only: true, ..ONE }, ONE],
            Self::Reduce => [ONE, Shape { root_only: true, ..ONE }],
            Self::ReduceScatter => [EACH, ONE],
            Self::Gather => [ONE, Shape { root_only: true, ..EACH }],
            Self::Scatter => [Shape { root_only: true, ..EACH }, ONE],
            Self::AllToAll => [EACH, EACH],
            Self::Barrier | Self::Split | Self::Attach | Self::AllocateHost | Self::AllocateGpu => {
                return None;
            }
        })
    }

    /// Whether one rank has a part of its own in it.
    pub fn has_root(self) -> bool {
        self.shapes().is_some_and(|[input, output]| input.root_only || output.root_only)
    }
}

/// One rank's call, without its buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    /// What to do.
    pub collective: Collective,
    /// The elements in each piece of its buffers.
    pub count: u64,
    /// Their type.
    pub dtype: DType,
    /// How to combine them, in a collective that reduces.
    pub op: Option<Op>,
    /// The root, or 0 in a collective that has none.
    pub root: usize,
}

impl Call {
    /// An all-reduce of `count` elements.
    pub const fn all_reduce(count: u64, dtype: DType, op: Op) -> Self {
        Self { collective: Collective::AllReduce, count, dtype, op: Some(op), root: 0 }
    }

    /// A call that combines nothing, and counts in bytes.
    pub const fn untyped(collective: Collective, count: u64) -> Self {
        Self { collective, count, dtype: DType::U8, op: None, root: 0 }
    }

    /// The bytes of a rank's input and output that the call uses, or `None` if no buffer could be so large.
    #[inline]
    pub fn buffer_bytes(&self, rank: usize, ranks: usize) -> Option<[u64; 2]> {
        let Some([input, output]) = self.collective.shapes() else { return Some([0; 2]) };
        let piece = self.count.checked_mul(self.dtype.size() as u64)?;
        let whole = piece.checked_mul(if input.piece_for_each || output.piece_for_each {
            ranks as u64
        } else {
            1
        })?;
        let bytes = |shape: Shape| match shape {
            Shape { root_only: true, .. } if rank != self.root => 0,
            Shape { piece_for_each, .. } => {
                if piece_for_each {
                    whole
                } else {
                    piece
                }
            }
        };
        (whole <= i64::MAX as u64).then(|| [bytes(input), bytes(output)])
    }

    /// Where a rank's input and output start within one buffer, if the call can be made in place.
    #[inline]
    pub fn in_place_offsets(&self, rank: usize) -> Option<[u64; 2]> {
        let own_piece = self.count.wrapping_mul((rank * self.dtype.size()) as u64);
        match self.collective.shapes()?.map(|shape| shape.piece_for_each) {
            [false, false] => Some([0, 0]),
            [false, true] => Some([own_piece, 0]),
            [true, false] => Some([0, own_piece]),
            [true, true] => None,
        }
    }

    /// The signature of this call, made as a rank's call number `number`.
    #[inline]
    pub fn signature(&self, number: u64) -> Signature {
        let op = self.op.map_or(0xff, |op| op as u64);
        let kind = self.collective as u64 | (self.dtype as u64) << 8 | op << 16 | (self.root as u64) << 24;
        Signature([self.count, kind | number << NUMBER_SHIFT])
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { collective, count, dtype, op, root } = self;
        let root = if collective.has_root() { format!(", root {root}") } else { String::new() };
        match (collective, op) {
            (Collective::Barrier | Collective::Split | Collective::Attach, _) => write!(f, "{collective}()"),
            (Collective::AllocateHost | Collective::AllocateGpu, _) => {
                write!(f, "{collective}({count} bytes)")
            }
            (_, Some(op)) => write!(f, "{collective}({op}, {dtype} x {count}{root})"),
            (_, None) => write!(f, "{collective}({dtype} x {count}{root})"),
        }
    }
}

/// Bits 24 to 39 of a signature's second word hold the root.
const NUMBER_SHIFT: u32 = 40;

/// A call in two words, which ranks compare exactly.
///
/// It carries the low bits of the call's number, so that ranks which replay two like graphs in opposite orders
/// disagree, instead of mixing their data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Signature(pub [u64; 2]);

impl Signature {
    fn call(self) -> Option<Call> {
        let [collective, dtype, op, low, high, ..] = self.0[1].to_le_bytes().map(usize::from);
        let (collective, dtype) = (*Collective::ALL.get(collective)?, *DType::ALL.get(dtype)?);
        Some(Call {
            collective,
            count: self.0[0],
            dtype,
            op: Op::ALL.get(op).copied(),
            root: high << 8 | low,
        })
    }

    /// The call number nearest to `near` that ends in this signature's bits.
    fn number(self, near: u64) -> u64 {
        let ahead = (self.0[1] >> NUMBER_SHIFT).wrapping_sub(near) << NUMBER_SHIFT;
        near.wrapping_add_signed(ahead as i64 >> NUMBER_SHIFT)
    }
}

/// Says who called what in call `number`, given every rank's signature. Also returns the ranks at fault: all
/// but the largest party, where a tie goes to the party with the lowest rank.
pub fn describe_mismatch(signatures: &[Signature], number: u64) -> (Vec<usize>, String) {
    let mut parties: Vec<(Signature, Vec<usize>)> = Vec::new();
    for (rank, signature) in signatures.iter().enumerate() {
        match parties.iter_mut().find(|(party, _)| party == signature) {
            Some((_, ranks)) => ranks.push(rank),
            None => parties.push((*signature, vec![rank])),
        }
    }
    parties.sort_by_key(|(_, ranks)| std::cmp::Reverse(ranks.len()));
    let reordered = signatures.iter().any(|signature| signature.number(number) != number);
    let clause = |(signature, ranks): &(Signature, Vec<usize>)| {
        let call = signature.call().map_or("an unknown collective".to_owned(), |call| call.to_string());
        let issued = if reordered { format!(" as call {}", signature.number(number)) } else { String::new() };
        format!("{} called {call}{issued}", name_ranks(ranks))
    };
    let Some((largest, others)) = parties.split_first() else { return Default::default() };
    let mut at_fault: Vec<usize> = others.iter().flat_map(|(_, ranks)| ranks).copied().collect();
    at_fault.sort_unstable();
    let others: Vec<String> = others.iter().map(clause).collect();
    let advice =
        if reordered { "; every rank must capture and replay its graphs in the same order" } else { "" };
    (at_fault, format!("{}, but {}{advice}", others.join(", "), clause(largest)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SUM: Call = Call::all_reduce(1024, DType::F32, Op::Sum);

    #[test]
    fn a_mismatch_says_who_called_what() {
        let odd = Call { collective: Collective::AllGather, op: None, ..SUM };
        let (ranks, text) = describe_mismatch(&[SUM, SUM, odd, SUM].map(|call| call.signature(101)), 101);
        assert_eq!(ranks, [2]);
        assert_eq!(
            text,
            "rank 2 called all_gather(f32 x 1024), but ranks 0, 1 and 3 called all_reduce(sum, f32 x 1024)"
        );
    }

    #[test]
    fn calls_out_of_order_keep_their_whole_numbers() {
        let number = 1 << 32;
        let (ranks, text) = describe_mismatch(&[SUM.signature(number), SUM.signature(number - 1)], number);
        assert_eq!(ranks, [1]);
        assert!(
            text.contains("as call 4294967295, but rank 0") && text.contains("as call 4294967296;"),
            "{text}"
        );
    }

    #[test]
    fn a_byte_count_that_overflows_has_no_buffer() {
        assert_eq!(SUM.buffer_bytes(0, 4), Some([4096, 4096]));
        assert_eq!(Call { count: 1 << 62, ..SUM }.buffer_bytes(0, 4), None);
        assert_eq!(Call { count: 1 << 61, ..SUM }.buffer_bytes(0, 4), None);
        assert_eq!(Call::untyped(Collective::AllGather, 1 << 60).buffer_bytes(0, 128), None);
    }
}
