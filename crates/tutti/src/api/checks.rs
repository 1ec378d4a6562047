//! The checks that turn a raw call into a request: all that can be made without asking CUDA or a peer.

use std::ops::Range;

use tutti_base::op::PerDirection;
use tutti_base::op::{AllToAllLayout, Extras, Matching, Operand, Request, overlap};
use tutti_base::{Error, Result};
use tutti_plan::{Collective, DType, Op, Reducer, Span};

use super::call::{self as raw, Shards};

pub(super) const NAMES: [&str; 2] = ["input", "output"];

/// Why a call is refused.
type Checked<T> = Result<T, String>;

/// The addresses of `bytes` at `start`.
#[inline]
fn buffer(name: &str, start: usize, bytes: Option<u64>, alignment: usize) -> Checked<Range<usize>> {
    let end =
        bytes.filter(|bytes| *bytes <= i64::MAX as u64).and_then(|bytes| start.checked_add(bytes as usize));
    match end {
        None => Err("the size in bytes overflows; the count is in elements".to_owned()),
        Some(end) if end > start && start == 0 => Err(format!("the {name} is a null pointer")),
        Some(end) if end > start && start & (alignment - 1) != 0 => {
            Err(format!("the {name} is not aligned to the size of an element"))
        }
        Some(end) => Ok(start..end),
    }
}

fn one_for_each<T>(name: &str, list: &[T], ranks: usize) -> Checked<()> {
    if list.len() != ranks {
        return Err(format!("there are {} {name}; give one for each of {ranks} ranks", list.len()));
    }
    Ok(())
}

impl raw::Call<'_> {
    #[inline]
    pub(crate) fn request(&self, rank: usize, ranks: usize) -> Result<Request> {
        self.checked(rank, ranks).map_err(|why| Error::refusal(self.call, rank, why))
    }

    #[inline]
    fn checked(&self, rank: usize, ranks: usize) -> Checked<Request> {
        let call = self.call;
        if call.root >= ranks {
            let who = if call.collective.is_transfer() { "peer" } else { "root" };
            return Err(format!("the {who} is not one of the {ranks} ranks; they count from 0"));
        }
        if let Some(Reducer::Builtin { op, scales, widens }) = call.op {
            if !call.dtype.ops().contains(&op) || scales && call.dtype == DType::Bool {
                let kinds = if call.dtype == DType::Bool { "numbers" } else { "integers" };
                return Err(format!("that operator is for {kinds} only"));
            }
            if op == Op::Average && call.collective.is_scan() {
                return Err("a scan has no average; take the sum, and divide".to_owned());
            }
            if widens && !matches!(call.dtype, DType::F16 | DType::BF16) {
                return Err("only f16 and bf16 can be reduced into f32".to_owned());
            }
        }
        match (self.shards, self.operand) {
            _ if call.collective.is_transfer() => self.transfer(),
            _ if self.matching != Matching::default() => {
                Err("only a send or a receive can have a tag, or be synchronous or shorter".to_owned())
            }
            (Shards::Even, raw::Operand::None) => self.even(rank, ranks),
            _ => self.check_rarer(rank, ranks),
        }
    }

    #[inline]
    fn transfer(&self) -> Checked<Request> {
        let bytes = Some(self.call.shard_bytes());
        let sizes =
            if self.call.collective == Collective::Send { [bytes, Some(0)] } else { [Some(0), bytes] };
        Ok(Request { matching: self.matching, ..self.planned(sizes, 0)? })
    }

    #[inline]
    fn even(&self, rank: usize, ranks: usize) -> Checked<Request> {
        let sizes = self.call.buffer_bytes(rank, ranks);
        self.planned([0, 1].map(|side| Some(sizes?[side])), self.call.shard_bytes().wrapping_mul(rank as u64))
    }

    /// The request of a plan whose buffers have these sizes.
    #[inline]
    fn planned(&self, [input, output]: [Option<u64>; 2], own_shard: u64) -> Checked<Request> {
        let alignment =
            if let raw::Operand::Code(code) = self.operand { code.alignment } else { self.call.dtype.size() };
        let input = buffer(NAMES[0], self.input, input, alignment)?;
        let output = buffer(NAMES[1], self.output, output, alignment << u8::from(self.call.widens()))?;
        if overlap(&input, &output) && !self.may_overlap {
            let [input_at, output_at] = self
                .call
                .in_place_offsets(own_shard)
                .ok_or("the input and output overlap, and it cannot be in place; pass separate buffers")?;
            if input.start + output_at as usize != output.start + input_at as usize {
                Err("the input and output partly overlap; pass separate buffers, or make the call in place")?;
            }
        }
        Ok(Request::new(self.call, input, output))
    }

    #[inline(never)]
    fn check_rarer(&self, rank: usize, ranks: usize) -> Checked<Request> {
        let call = self.call;
        let mut extras = Extras::default();
        let request = match self.shards {
            Shards::Even => self.even(rank, ranks)?,
            Shards::Counts(counts) => {
                one_for_each("counts", counts, ranks)?;
                let size = call.element_bytes();
                let fits = call.buffer_bytes(rank, ranks).is_some();
                let end = |end: &mut u64, count: &usize| {
                    *end = end.wrapping_add(size.wrapping_mul(*count as u64));
                    Some(*end)
                };
                extras.ends = counts.iter().scan(0, end).collect();
                let own = size.wrapping_mul(counts[rank] as u64);
                let sizes = [extras.ends[ranks - 1], own << u8::from(call.widens())];
                self.planned(sizes.map(|bytes| fits.then_some(bytes)), extras.ends[rank].wrapping_sub(own))?
            }
            Shards::Gathered(shards, size) => {
                one_for_each("shards", shards, ranks)?;
                extras.all_to_all =
                    Some(self.listed([&vec![0..shards[rank].len(); ranks], shards], size, rank)?);
                Request::new(call, 0..0, 0..0)
            }
            Shards::Rooted(count, shards, size) => {
                let none = vec![0..0; ranks];
                let mut own = none.clone();
                own[call.root] = 0..count;
                let shards = if rank == call.root { shards } else { &none };
                one_for_each("shards", shards, ranks)?;
                let lists = if call.collective == Collective::GatherV {
                    [&own[..], shards]
                } else {
                    [shards, &own[..]]
                };
                extras.all_to_all = Some(self.listed(lists, size, rank)?);
                Request::new(call, 0..0, 0..0)
            }
            Shards::Listed(lists, size) => {
                one_for_each("ranges to send", lists[0], ranks)?;
                one_for_each("ranges to receive", lists[1], ranks)?;
                extras.all_to_all = Some(self.listed(lists, size, rank)?);
                Request::new(call, 0..0, 0..0)
            }
            Shards::Counted { counts, rows } => {
                let row = call.count.checked_mul(call.element_bytes()).filter(|row| *row > 0);
                let row = row.ok_or("a row needs at least one element, and a size that fits in 64 bits")?;
                let data = |side: usize, start| {
                    buffer(NAMES[side], start, row.checked_mul(rows[side] as u64), call.dtype.size())
                };
                let list = |name, start| buffer(name, start, Some(8 * ranks as u64), 8);
                let [input, output] = [data(0, self.input)?, data(1, self.output)?];
                let [sent, received] =
                    [list("list of counts to send", counts[0])?, list("list of counts received", counts[1])?];
                if [&input, &sent].iter().any(|read| overlap(read, &output) || overlap(read, &received))
                    || overlap(&output, &received)
                {
                    Err("its buffers overlap, and it cannot be in place; pass separate ones")?;
                }
                extras.all_to_all = Some(AllToAllLayout {
                    buffers: PerDirection { send: input, receive: output },
                    shards: None,
                });
                Request::new(call, sent, received)
            }
        };
        extras.operand = match self.operand {
            raw::Operand::None => None,
            raw::Operand::Scalar(bits) => Some(Operand::Scalar(bits)),
            raw::Operand::ScalarAt(at) => {
                if overlap(
                    &buffer("scalar", at, Some(call.element_bytes()), call.dtype.size())?,
                    &request.output,
                ) {
                    Err("the scalar lies in the output")?;
                }
                Some(Operand::ScalarAt(at))
            }
            raw::Operand::Code(code) => Some(Operand::Code(code.clone())),
        };
        Ok(Request { extras: Some(Box::new(extras)), ..request })
    }

    /// The exchange of ranges of elements of `size` bytes. Its buffers are the least that hold them.
    fn listed(&self, lists: [&[Range<usize>]; 2], size: usize, rank: usize) -> Checked<AllToAllLayout> {
        let side = |side: usize, start: usize| {
            if let Some((peer, range)) =
                lists[side].iter().enumerate().find(|(_, range)| range.start > range.end)
            {
                return Err(format!(
                    "the range {range:?} of the {} for rank {peer} ends before it starts",
                    NAMES[side]
                ));
            }
            let used = lists[side].iter().filter(|range| !range.is_empty());
            let first = used.clone().map(|range| range.start).min();
            let end = used.map(|range| range.end).max();
            let whole = buffer(
                NAMES[side],
                start,
                (end.unwrap_or(0) as u64).checked_mul(size as u64),
                self.call.dtype.size(),
            )?;
            let first = first.unwrap_or(0);
            let span = |range: &Range<usize>| {
                let start = if range.is_empty() { 0 } else { range.start - first };
                Span { start: (start * size) as u64, len: (range.len() * size) as u64 }
            };
            Ok((whole.start + first * size..whole.end, lists[side].iter().map(span).collect::<Vec<_>>()))
        };
        let ((input, sends), (output, receives)) = (side(0, self.input)?, side(1, self.output)?);
        let [sent, received] = lists.map(|list| list[rank].len());
        if sent != received {
            return Err(format!("it sends {sent} elements to itself, but expects {received}"));
        }
        let is_ascending = lists[1].is_sorted_by(|before, after| before.end <= after.start);
        if !is_ascending {
            for (peer, range) in lists[1].iter().enumerate() {
                if let Some(other) = lists[1][..peer].iter().position(|other| overlap(other, range)) {
                    let ranges =
                        format!("{:?} for rank {other} and {range:?} for rank {peer}", lists[1][other]);
                    return Err(format!("the output's ranges {ranges} overlap"));
                }
            }
        }
        let addresses = |buffer: &Range<usize>, span: &Span| {
            buffer.start + span.start as usize..buffer.start + (span.start + span.len) as usize
        };
        if overlap(&input, &output) && !self.may_overlap {
            for (peer, span) in receives.iter().enumerate() {
                // A shard that stays where it is, is not written.
                let written = addresses(&output, span);
                let stays = peer == rank && written == addresses(&input, &sends[rank]);
                if !stays && sends.iter().any(|span| overlap(&addresses(&input, span), &written)) {
                    return Err(format!(
                        "the range for what rank {peer} sends overlaps the input; pass separate buffers"
                    ));
                }
            }
        }
        Ok(AllToAllLayout {
            buffers: PerDirection { send: input, receive: output },
            shards: Some(PerDirection { send: sends, receive: receives }),
        })
    }
}
