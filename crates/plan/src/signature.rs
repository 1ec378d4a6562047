//! How ranks check that they asked for the same, and say so when they did not.

use crate::{Call, Collective, DType, Fingerprint, Op, Reducer, name_ranks};

/// Below the number, a signature's second word has a byte each for the collective, the type and the root, and two
/// for the operator.
const NUMBER_SHIFT: u32 = 40;
/// In the collective's byte. The high bits of the fingerprint are then added to those of the count, and the rest to the number.
const HAS_FINGERPRINT: u8 = 1 << 7;
const NUMBER_BITS: u32 = 64 - NUMBER_SHIFT;
/// The bits of a count that can be read back beside a fingerprint.
const COUNT_BITS: u32 = 64 - (Fingerprint::BITS - NUMBER_BITS);
const SCALES: u16 = 1 << 8;
const WIDENS: u16 = 1 << 9;
const NO_OPERATOR: u16 = 0xff;
const CUSTOM: u16 = 1 << 15;

impl Call {
    /// The signature of this call, made as a rank's call number `number`.
    #[inline]
    pub fn signature(&self, number: u64) -> Signature {
        let (element, op) = match self.op {
            None => (self.dtype as u16, NO_OPERATOR),
            Some(Reducer::Builtin { op, scales, widens }) => {
                (self.dtype as u16, op as u16 | (SCALES * u16::from(scales)) | (WIDENS * u16::from(widens)))
            }
            Some(Reducer::Custom { size, tag }) => (size - 1, CUSTOM | tag),
        };
        let kind = self.collective as u64
            | u64::from(element) << 8
            | u64::from(self.root as u8) << 16
            | u64::from(op) << 24;
        let Fingerprint(print) = self.fingerprint;
        let flag = u64::from(HAS_FINGERPRINT) * u64::from(print != 0);
        Signature([
            self.count ^ print >> NUMBER_BITS << COUNT_BITS,
            kind | flag | (number ^ print) << NUMBER_SHIFT,
        ])
    }

    /// The signature of one transfer of this call. A send's equals that of its receive. Kernels fill in the first word,
    /// so a part of the fingerprint stands in place of the number.
    #[inline]
    pub fn transfer_signature(&self, bytes: u64) -> Signature {
        let collective = if self.collective.is_transfer() { Collective::Send } else { self.collective };
        let kind = Self { collective, root: 0, ..*self }.signature(0).0[1] << NUMBER_BITS >> NUMBER_BITS;
        Signature([bytes, kind | self.fingerprint.shown() << NUMBER_SHIFT])
    }
}

/// A call in two words, which ranks compare exactly.
///
/// It carries the low bits of the call's number, so that ranks which replay two like graphs in opposite orders
/// disagree, instead of mixing their data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Signature(pub [u64; 2]);

crate::mirrored!(struct Signature { 0 as word });

impl Signature {
    /// The call that it is of, unless it is damaged. Only a part of the fingerprint can be read back.
    pub fn call(self) -> Option<Call> {
        let [collective, element, root, low, high, ..] = self.0[1].to_le_bytes();
        let code = u16::from_le_bytes([low, high]);
        let (dtype, op) = if code & CUSTOM != 0 {
            (DType::U8, Some(Reducer::Custom { size: u16::from(element) + 1, tag: code & !CUSTOM }))
        } else {
            let builtin =
                |&op| Reducer::Builtin { op, scales: code & SCALES != 0, widens: code & WIDENS != 0 };
            (*DType::ALL.get(usize::from(element))?, Op::ALL.get(usize::from(low)).map(builtin))
        };
        let (count, fingerprint) = match self.has_fingerprint() {
            true => {
                (self.0[0] % (1 << COUNT_BITS), Fingerprint((self.0[0] >> COUNT_BITS << NUMBER_BITS).max(1)))
            }
            false => (self.0[0], Fingerprint::NONE),
        };
        let collective = *Collective::ALL.get(usize::from(collective & !HAS_FINGERPRINT))?;
        Some(Call { collective, count, dtype, op, root: root.into(), fingerprint })
    }

    /// The type of a transfer's elements.
    #[inline]
    pub fn dtype(self) -> Option<DType> {
        DType::ALL.get(usize::from((self.0[1] >> 8) as u8)).copied()
    }

    /// The call whose transfer it is of, with the count in bytes.
    fn transfer(self) -> Option<Call> {
        let fingerprint = if self.has_fingerprint() {
            Fingerprint::from_shown(self.0[1] >> NUMBER_SHIFT)
        } else {
            Fingerprint::NONE
        };
        Some(Call { count: self.0[0], fingerprint, ..self.call()? })
    }

    fn has_fingerprint(self) -> bool {
        self.0[1] as u8 & HAS_FINGERPRINT != 0
    }

    /// The call number nearest to `near` that ends in this signature's bits.
    fn number(self, near: u64) -> u64 {
        let ahead = (self.0[1] >> NUMBER_SHIFT).wrapping_sub(near) << NUMBER_SHIFT;
        near.wrapping_add_signed(ahead as i64 >> NUMBER_SHIFT)
    }
}

/// Says who called what in call `number`, given the signature of each rank that took part. Also returns the ranks at fault: all
/// but the largest party, where a tie goes to the party with the lowest rank.
pub fn describe_mismatch(
    signatures: impl IntoIterator<Item = (usize, Signature)>,
    number: u64,
) -> (Vec<usize>, String) {
    let signatures: Vec<_> = signatures.into_iter().collect();
    let is_renumbered =
        |signature: &Signature| !signature.has_fingerprint() && signature.number(number) != number;
    let shows_numbers = signatures.iter().any(|(_, signature)| is_renumbered(signature));
    // Beside a fingerprint, the number cannot be read back.
    let differs_in_number_only = |(_, one): &(usize, Signature)| {
        signatures.iter().any(|(_, other)| one != other && one.call() == other.call())
    };
    let reordered = shows_numbers || signatures.iter().any(differs_in_number_only);
    let (at_fault, text) = describe_parties(signatures, |signature| {
        let is_shown = shows_numbers && !signature.has_fingerprint();
        let issued = if is_shown { format!(" as call {}", signature.number(number)) } else { String::new() };
        format!("{}{issued}", name(signature.call()))
    });
    let advice =
        if reordered { "; every rank must capture and replay its graphs in the same order" } else { "" };
    (at_fault, text + advice)
}

/// [`describe_mismatch`] for calls whose roots a signature has no room for.
pub fn describe_calls(calls: impl IntoIterator<Item = (usize, Option<Call>)>) -> (Vec<usize>, String) {
    describe_parties(calls, |call| name(*call))
}

fn name(call: Option<Call>) -> String {
    call.map_or("an unknown collective".to_owned(), |call| call.to_string())
}

/// [`describe_mismatch`] for any description of what each rank called.
pub fn describe_parties<T: PartialEq>(
    calls: impl IntoIterator<Item = (usize, T)>,
    describe: impl Fn(&T) -> String,
) -> (Vec<usize>, String) {
    let mut parties: Vec<(T, Vec<usize>)> = Vec::new();
    for (rank, call) in calls {
        match parties.iter_mut().find(|(party, _)| *party == call) {
            Some((_, ranks)) => ranks.push(rank),
            None => parties.push((call, vec![rank])),
        }
    }
    parties.sort_by_key(|(_, ranks)| std::cmp::Reverse(ranks.len()));
    let clause = |(call, ranks): &(T, Vec<usize>)| format!("{} called {}", name_ranks(ranks), describe(call));
    let Some((largest, others)) = parties.split_first() else { return Default::default() };
    let mut at_fault: Vec<usize> = others.iter().flat_map(|(_, ranks)| ranks).copied().collect();
    at_fault.sort_unstable();
    let others: Vec<String> = others.iter().map(clause).collect();
    (at_fault, format!("{}, but {}", others.join(", "), clause(largest)))
}

/// Says how the two ends of a transfer differ, given each one's rank and signature.
pub fn describe_unequal_ends(
    (sender, sent): (usize, Signature),
    (receiver, expected): (usize, Signature),
) -> String {
    let alike = sent.call().map(|call| call.collective) == expected.call().map(|call| call.collective);
    let what = |signature: Signature| {
        let Some(call) = signature.transfer() else { return "something unknown".to_owned() };
        let elements = match call.op {
            Some(Reducer::Custom { .. }) => format!("{} elements", call.count / call.element_bytes()),
            _ => format!("{} x {}", call.describe_elements(), call.count / call.element_bytes()),
        };
        match call.collective {
            Collective::Send if alike => elements,
            Collective::Send => format!("{elements} outside any collective"),
            collective => format!("{elements} in {collective}"),
        }
    };
    format!(
        "rank {sender} sends {} to rank {receiver}, but rank {receiver} expects {}",
        what(sent),
        what(expected)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const SUM: Call = Call::all_reduce(1024, DType::F32, Op::Sum);

    #[test]
    fn a_mismatch_says_who_called_what() {
        let odd = Call { collective: Collective::AllGather, op: None, ..SUM };
        let (ranks, text) =
            describe_mismatch((0..).zip([SUM, SUM, odd, SUM].map(|call| call.signature(101))), 101);
        assert_eq!(ranks, [2]);
        assert_eq!(
            text,
            "rank 2 called all_gather(f32 x 1024), but ranks 0, 1 and 3 called all_reduce(sum, f32 x 1024)"
        );
    }

    #[test]
    fn every_call_can_be_read_back() {
        let builtin = Reducer::Builtin { op: Op::Xor, scales: true, widens: true };
        for op in [None, Some(builtin), Some(Reducer::custom("a", 1).0), Some(Reducer::custom("b", 256).0)] {
            let call = Call { op, root: 127, ..Call::untyped(Collective::Reduce, u64::MAX) };
            assert_eq!(call.signature(u64::MAX).call(), Some(call));
            let call =
                Call { count: (1 << COUNT_BITS) - 1, fingerprint: Fingerprint::NONE.with_name("c"), ..call };
            assert_eq!(name(call.signature(77).call()), call.to_string());
        }
    }

    #[test]
    fn all_64_bits_of_an_operators_hash_are_compared() {
        let signature = |hash: u64| {
            let op = Some(Reducer::Custom { size: 4, tag: hash as u16 & 0x7fff });
            Call { op, fingerprint: Fingerprint::of(hash), ..SUM }.signature(5)
        };
        let hash = 0x1234_5678_9abc_def0;
        assert!((0..64).all(|bit| signature(hash ^ 1 << bit) != signature(hash)));
    }

    #[test]
    fn a_type_is_named_in_collectives_and_transfers_alike() {
        let real = Call { op: None, ..SUM };
        let complex = Call { op: None, fingerprint: Fingerprint::COMPLEX, ..SUM };
        let (_, text) = describe_mismatch([(0, real.signature(9)), (1, complex.signature(9))], 9);
        assert_eq!(
            text,
            "rank 1 called all_reduce(f32 as type complex x 1024), but rank 0 called all_reduce(f32 x 1024)"
        );
        let [sent, expected] =
            [complex, real].map(|call| Call { collective: Collective::Send, ..call }.transfer_signature(8));
        let text = describe_unequal_ends((0, sent), (1, expected));
        assert_eq!(text, "rank 0 sends f32 as type complex x 2 to rank 1, but rank 1 expects f32 x 2");
    }

    #[test]
    fn a_label_is_shown_where_it_is_known() {
        let label = crate::Label::new("the first step");
        let barrier =
            |fingerprint| Call { fingerprint, ..Call::untyped(Collective::Barrier, 0) }.signature(3);
        let unknown = Fingerprint::NONE.with_name("the second step");
        let (_, text) = describe_mismatch([(0, barrier(label.fingerprint())), (1, barrier(unknown))], 3);
        assert_eq!(
            text,
            format!("rank 1 called barrier() in {unknown}, but rank 0 called barrier() in the first step")
        );
    }

    #[test]
    fn calls_out_of_order_keep_their_whole_numbers() {
        let number = 1 << 32;
        let (ranks, text) =
            describe_mismatch([(0, SUM.signature(number)), (1, SUM.signature(number - 1))], number);
        assert_eq!(ranks, [1]);
        assert!(
            text.contains("as call 4294967295, but rank 0") && text.contains("as call 4294967296;"),
            "{text}"
        );
    }
}
