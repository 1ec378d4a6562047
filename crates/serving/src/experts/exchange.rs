//! Where records lie, and what is in them. `device/exchange.cuh` mirrors these types, and has the same methods.
//!
//! A record has *fields*, and then a *trailer* of 32-bit words. That of a token has its number and its ids. That of a result has its
//! *slot*, which is its token's number times `top_k`, plus which of the choices it was; and then the exchange's *turn*.
//!
//! Turns count the exchanges. An inbox that peers write has two halves, which they use by turns: a rank sends in turn t + 2 after the meeting
//! of t + 1, and each peer came to that after it had read all of t.

use tutti::Communicator;
use tutti_plan::mirrored;

use super::{ExpertsConfig, MAX_PAYLOADS};
use crate::GROUP;

/// Each is about a rank, and has a number for each `{}`.
pub(super) const BAD_ID: &str = "chose expert {} for its token {}, and there is no such expert";
pub(super) const TOO_MANY_ROWS: &str = "is to get {} rows for its experts, but `max_rows` is {}";
pub(super) const BAD_ORIGIN: &str = "combines its row {} with the origin {}, which no dispatch has given it";
pub(super) const NO_RESULT: &str =
    "got no result from expert {} for its token {}; a combine needs the ids and the routing of one dispatch";
/// Only graphs can do these two, since the host refuses them.
pub(super) const SENT_TWICE: &str =
    "sends to its experts before it has received what it sent last; a graph has come between two halves";
pub(super) const NOT_SENT: &str =
    "receives from its experts, but has sent nothing; a graph has only the second half of a call";

/// What ranks must agree on in a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    Dispatch { quantizes: bool, payloads: [usize; MAX_PAYLOADS] },
    Combine,
}

impl Format {
    /// A hash, which is the same in every process.
    pub(super) fn number(self) -> u64 {
        let Self::Dispatch { quantizes, payloads } = self else { return 0 };
        let with = |hash: u64, bytes: usize| hash.wrapping_mul(0x100_0000_01b3).wrapping_add(bytes as u64);
        payloads.into_iter().fold(1 + u64::from(quantizes), with)
    }
}

impl std::fmt::Display for Format {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self::Dispatch { quantizes, payloads } = self else { return f.write_str("combine") };
        f.write_str(if *quantizes { "quantized dispatch" } else { "dispatch" })?;
        let used = payloads.iter().rposition(|bytes| *bytes > 0);
        used.map_or(Ok(()), |last| write!(f, " with payloads of {:?} bytes", &payloads[..=last]))
    }
}

/// The halves of a dispatch, and those of a combine.
#[derive(Clone, Copy)]
pub(super) enum Half {
    SendTokens,
    ReceiveTokens,
    SendResults,
    ReceiveResults,
}

/// What holds for all calls. The scratch opens with the latest turn that has been received, and the latest that has been sent.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Layout {
    /// This rank's scratch. The next rank's lies `rank_stride` further on.
    pub(super) scratch: usize,
    pub(super) rank_stride: usize,
    /// The offset of a `u64` for each rank: the records for it in the outbox.
    pub(super) send_counts_at: usize,
    /// That of a `u32` for each row, or each slot of a combine: which record of the inbox or the outbox is its.
    pub(super) places_at: usize,
    pub(super) outbox_at: usize,
    /// That of a `u64` for each rank, which counts its records in the inbox; that of each rank's [`FLAGS`]; and that of the inbox. Their
    /// second halves lie `half_stride` further on. That is 0 if peers do not write them.
    pub(super) counts_at: usize,
    pub(super) flags_at: usize,
    pub(super) inbox_at: usize,
    pub(super) half_stride: usize,
    pub(super) rank: u32,
    pub(super) ranks: u32,
    pub(super) local_experts: u32,
    pub(super) top_k: u32,
    /// Those of a choice's place among its token's.
    pub(super) choice_bits: u32,
    pub(super) max_tokens: u32,
    pub(super) max_rows: u32,
    pub(super) alignment: u32,
    pub(super) width: u32,
    pub(super) row_bytes: u32,
}

mirrored!(struct Layout {
    scratch, rank_stride, send_counts_at, places_at, outbox_at, counts_at, flags_at, inbox_at, half_stride, rank, ranks, local_experts,
    top_k, choice_bits, max_tokens, max_rows, alignment, width, row_bytes,
});

/// The packets by which a rank's kernel says that it has sent, and so the most blocks of that kernel: see `device/meeting.cuh`.
pub(super) const FLAGS: usize = 32;
const PACKET: usize = 16;

/// Fields start with a vector, and records with a cache line.
const FIELD_ALIGNMENT: usize = 16;
const LINE: usize = 128;

/// Moves an end past so many bytes, and then to a multiple of `alignment`. Returns where the bytes start.
fn append(end: &mut usize, bytes: usize, alignment: usize) -> usize {
    let start = *end;
    *end = (start + bytes).next_multiple_of(alignment);
    start
}

impl Layout {
    /// Returns the size of the scratch too, whose address is left to be filled in.
    pub(super) fn new(config: &ExpertsConfig, comm: &Communicator, is_direct: bool) -> (Self, usize) {
        let ranks = comm.size();
        let mut layout = Self {
            rank: comm.rank() as u32,
            ranks: ranks as u32,
            local_experts: (config.experts / ranks) as u32,
            top_k: config.top_k as u32,
            choice_bits: config.top_k.next_power_of_two().ilog2(),
            max_tokens: config.max_tokens as u32,
            max_rows: config.max_rows as u32,
            alignment: config.alignment as u32,
            width: config.width as u32,
            row_bytes: (config.width * config.dtype.size()) as u32,
            ..Self::default()
        };
        // However the payloads are cut, each wastes less than its alignment.
        let mut payloads = [FIELD_ALIGNMENT; MAX_PAYLOADS];
        payloads[0] += config.max_payload_bytes;
        let formats = [false, true].map(|quantizes| Format::Dispatch { quantizes, payloads });
        let [mut outbox, mut inbox] = [0; 2];
        for format in formats.into_iter().chain([Format::Combine]) {
            let bytes = Exchange::new(layout, config, format).record_bytes as usize;
            let [sent, received] = layout.most_records(format == Format::Combine);
            (outbox, inbox) = (outbox.max(sent * bytes), inbox.max(received * bytes));
        }

        let mut end = LINE;
        let mut take = |bytes| append(&mut end, bytes, LINE);
        layout.send_counts_at = take(8 * ranks);
        layout.places_at = take(4 * config.max_rows.max(config.max_tokens * config.top_k));
        layout.outbox_at = take(if is_direct { 0 } else { outbox });
        layout.counts_at = take(8 * ranks);
        layout.flags_at = take(if is_direct { ranks * FLAGS * PACKET } else { 0 });
        layout.inbox_at = take(inbox);
        layout.half_stride = if is_direct { end - layout.counts_at } else { 0 };
        (layout, end + layout.half_stride)
    }

    pub(super) fn is_direct(&self) -> bool {
        self.half_stride != 0
    }

    pub(super) fn element(&self) -> usize {
        (self.row_bytes / self.width) as usize
    }

    /// The slots of one rank.
    pub(super) fn slots(&self) -> u32 {
        self.max_tokens * self.top_k
    }

    /// The most records that a rank sends, and the most that it receives.
    pub(super) fn most_records(&self, are_results: bool) -> [usize; 2] {
        let tokens = [self.ranks.min(self.top_k), self.ranks].map(|each| each * self.max_tokens);
        if are_results { [self.max_rows, self.slots()] } else { tokens }.map(|records| records as usize)
    }

    /// The address of an offset in the first half of a rank's scratch, or in the second in an odd turn.
    pub(super) fn in_half(&self, rank: u32, offset: usize, turn: u32) -> usize {
        let first_rank = self.scratch.wrapping_sub(self.rank as usize * self.rank_stride);
        first_rank.wrapping_add(rank as usize * self.rank_stride)
            + offset
            + turn as usize % 2 * self.half_stride
    }
}

/// A part of a record, and the caller's buffer that has one such for each token or row.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Field {
    pub(super) buffer: usize,
    pub(super) bytes: u32,
    pub(super) offset: u32,
}

mirrored!(struct Field { buffer, bytes, offset });

/// The row, its scales, and the payloads.
pub(super) const FIELDS: usize = 2 + MAX_PAYLOADS;

/// Half of a call that has passed its checks. The address of a buffer that it does not use is 0.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Exchange {
    pub(super) layout: Layout,
    pub(super) fields: [Field; FIELDS],
    pub(super) ids: usize,
    pub(super) weights: usize,
    pub(super) counts: usize,
    pub(super) offsets: usize,
    pub(super) origins: usize,
    pub(super) tokens: usize,
    /// All later fields are empty.
    pub(super) used_fields: u32,
    pub(super) trailer_at: u32,
    pub(super) record_bytes: u32,
    /// The greatest number of a record that it sends. Ids that change during a call must not lead past it.
    pub(super) last_outgoing: u32,
}

mirrored!(struct Exchange {
    layout, fields, ids, weights, counts, offsets, origins, tokens, used_fields, trailer_at, record_bytes, last_outgoing,
});

impl Exchange {
    /// One with no buffers yet.
    pub(super) fn new(layout: Layout, config: &ExpertsConfig, format: Format) -> Self {
        let mut sizes = [0; FIELDS];
        let mut trailer_words = 2;
        sizes[0] = layout.row_bytes as usize;
        if let Format::Dispatch { quantizes, payloads } = format {
            if quantizes {
                (sizes[0], sizes[1]) = (config.width, 4 * config.width.div_ceil(GROUP));
            }
            sizes[2..].copy_from_slice(&payloads);
            trailer_words = 1 + config.top_k;
        }
        let mut end = 0;
        let fields = sizes.map(|bytes| {
            let offset = append(&mut end, bytes, FIELD_ALIGNMENT);
            Field { buffer: 0, bytes: bytes as u32, offset: offset as u32 }
        });
        let record_bytes = (end + 4 * trailer_words).next_multiple_of(LINE) as u32;
        let last_outgoing =
            layout.most_records(format == Format::Combine)[usize::from(layout.is_direct())] as u32 - 1;
        let used_fields = sizes.iter().rposition(|bytes| *bytes > 0).map_or(0, |last| last as u32 + 1);
        Self {
            layout,
            fields,
            used_fields,
            trailer_at: end as u32,
            record_bytes,
            last_outgoing,
            ..Self::default()
        }
    }

    pub(super) fn quantizes(&self) -> bool {
        self.fields[1].bytes != 0
    }

    /// Where this rank writes the record with this number, for a rank.
    pub(super) fn outgoing(&self, to: u32, number: u32, turn: u32) -> usize {
        let layout = &self.layout;
        let start = if layout.is_direct() {
            layout.in_half(to, layout.inbox_at, turn)
        } else {
            layout.scratch + layout.outbox_at
        };
        start + number.min(self.last_outgoing) as usize * self.record_bytes as usize
    }

    /// Where it tells a rank how many records it has for it.
    pub(super) fn outgoing_count(&self, to: u32, turn: u32) -> usize {
        let layout = &self.layout;
        match layout.is_direct() {
            true => layout.in_half(to, layout.counts_at, turn) + 8 * layout.rank as usize,
            false => layout.scratch + layout.send_counts_at + 8 * to as usize,
        }
    }

    pub(super) fn incoming(&self, number: u32, turn: u32) -> usize {
        self.layout.in_half(self.layout.rank, self.layout.inbox_at, turn)
            + number as usize * self.record_bytes as usize
    }
}
