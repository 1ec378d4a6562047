//! The calls, as launches on a stream: one for few tokens, and otherwise one for each step, which may then use the whole GPU.

use tutti::raw::{Call, CustomKernel};
use tutti::{DType, Result};
use tutti_plan::abi::Mirrored;
use tutti_plan::mirrored;

use super::config::{MAX_LOCAL_EXPERTS, MAX_RANKS, MAX_TOP_K};
use super::exchange::{
    BAD_ID, BAD_ORIGIN, Exchange, FIELDS, FLAGS, Field, Format, Half, Layout, NO_RESULT, NOT_SENT,
    SENT_TWICE, TOO_MANY_ROWS,
};
use crate::kernel::{Launcher, THREADS, VECTOR, WaitsFor, source};
use crate::setup::Setup;

/// A call is one launch if each block can expect no more rows than this.
const MOST_FUSED_ROWS: usize = 8;
/// The rows that are worth another block, in a launch that waits for nobody. It has all of them in flight at once.
const ROWS_OF_A_BLOCK: usize = 4;

/// The functions of `send_tokens.cuh`, `receive_tokens.cuh` and `combine.cuh`.
#[derive(Clone, Copy)]
#[repr(u32)]
enum Step {
    None,
    SendTokens,
    SortRows,
    GatherRows,
    SortAndGatherRows,
    SendResults,
    PlaceResults,
    SumResults,
}

mirrored!(
    enum Step {
        None,
        SendTokens,
        SortRows,
        GatherRows,
        SortAndGatherRows,
        SendResults,
        PlaceResults,
        SumResults,
    }
);

/// A launch makes the step `send` on `outgoing`, then `meets` the peers, and then makes the step `receive` on `incoming`.
#[repr(C)]
struct Arguments {
    outgoing: Exchange,
    incoming: Exchange,
    /// The number of the call's [`Format`].
    format: u64,
    send: Step,
    receive: Step,
    meets: bool,
}

mirrored!(struct Arguments { outgoing, incoming, format, send, receive, meets });

impl Arguments {
    /// For a launch that does nothing yet.
    fn on(exchange: &Exchange) -> Self {
        Self {
            outgoing: *exchange,
            incoming: *exchange,
            format: 0,
            send: Step::None,
            receive: Step::None,
            meets: false,
        }
    }
}

pub(super) fn kernel_source(dtype: DType) -> String {
    let limits = [
        ("MOST_RANKS", MAX_RANKS),
        ("MAX_LOCAL_EXPERTS", MAX_LOCAL_EXPERTS),
        ("MAX_TOP_K", MAX_TOP_K),
        ("FIELDS", FIELDS),
        ("FLAGS", FLAGS),
    ];
    let texts = [
        ("BAD_ID", BAD_ID),
        ("TOO_MANY_ROWS", TOO_MANY_ROWS),
        ("BAD_ORIGIN", BAD_ORIGIN),
        ("NO_RESULT", NO_RESULT),
        ("SENT_TWICE", SENT_TWICE),
        ("NOT_SENT", NOT_SENT),
    ];
    let files = [
        &texts.map(|(name, text)| format!("#define {name} {text:?}\n")).concat(),
        include_str!("../../device/exchange.cuh"),
        include_str!("../../device/send_tokens.cuh"),
        include_str!("../../device/meeting.cuh"),
        include_str!("../../device/receive_tokens.cuh"),
        include_str!("../../device/combine.cuh"),
        include_str!("../../device/experts.cuh"),
    ];
    let assertions = [
        Layout::assertions,
        Field::assertions,
        Exchange::assertions,
        Step::assertions,
        Arguments::assertions,
    ];
    source(dtype, &limits, &files, &assertions.map(|assertions| assertions()).concat())
}

/// The launches of one call.
pub(super) struct Launches<'a> {
    pub(super) launcher: Launcher<'a>,
    pub(super) kernel: CustomKernel,
    pub(super) setup: &'a Setup,
    pub(super) layout: &'a Layout,
}

impl Launches<'_> {
    /// Whether the ranks meet in this kernel, and not in an ordinary collective. That is the same on all.
    pub(super) fn can_meet(&self) -> bool {
        self.meeting_blocks() > 0
    }

    /// Whether a rank with so many tokens makes its halves within the meeting's launch. Its peers need not do the same.
    pub(super) fn fuses(&self, tokens: usize) -> bool {
        self.can_meet() && tokens * self.layout.top_k as usize <= MOST_FUSED_ROWS * self.meeting_blocks()
    }

    fn meeting_blocks(&self) -> usize {
        self.setup.collective_blocks.min(FLAGS)
    }

    /// Only the GPU knows how many rows there are, so blocks share out whatever it finds. On average a rank has at most as many as its slots.
    fn likely_rows(&self) -> usize {
        self.layout.max_rows.min(2 * self.layout.slots()) as usize
    }

    fn blocks_for_rows(&self) -> usize {
        self.likely_rows().div_ceil(ROWS_OF_A_BLOCK).min(2 * self.setup.multiprocessors)
    }

    /// Makes what the meeting's launch leaves of a half.
    ///
    /// # Safety
    /// The exchange must have been checked, and its buffers be lent. That holds for the next two as well.
    pub(super) unsafe fn run(&self, exchange: &Exchange, half: Half) -> Result<()> {
        // SAFETY: passed on.
        let launch = |send, receive, blocks| unsafe {
            self.launcher.launch(
                self.kernel,
                blocks,
                &Arguments { send, receive, ..Arguments::on(exchange) },
                WaitsFor::Nobody,
            )
        };
        let (layout, multiprocessors) = (self.layout, self.setup.multiprocessors);
        match half {
            Half::SendTokens => {
                launch(Step::SendTokens, Step::None, exchange.tokens.min(2 * multiprocessors))
            }
            Half::ReceiveTokens => {
                if !self.can_meet() {
                    launch(Step::None, Step::SortRows, 1)?;
                }
                launch(Step::None, Step::GatherRows, self.blocks_for_rows())
            }
            Half::SendResults => launch(Step::SendResults, Step::None, self.blocks_for_rows()),
            Half::ReceiveResults => {
                if !layout.is_direct() {
                    let blocks = (layout.slots() as usize).div_ceil(THREADS).min(multiprocessors);
                    launch(Step::None, Step::PlaceResults, blocks)?;
                }
                let pieces = (layout.row_bytes as usize).div_ceil(THREADS * VECTOR);
                launch(Step::None, Step::SumResults, exchange.tokens * pieces)
            }
        }
    }

    /// Meets the peers in one block, which then sorts a dispatch's rows.
    pub(super) unsafe fn meet(&self, meeting: Call<'_>, format: Format, incoming: &Exchange) -> Result<()> {
        let receive = if format == Format::Combine { Step::None } else { Step::SortRows };
        let arguments =
            Arguments { format: format.number(), receive, meets: true, ..Arguments::on(incoming) };
        // SAFETY: passed on.
        unsafe { self.launcher.launch(self.kernel, 1, &arguments, WaitsFor::AllBlocks(meeting)) }
    }

    /// Sends unless that has been done, meets the peers, and receives.
    pub(super) unsafe fn run_fused(
        &self,
        meeting: Call<'_>,
        format: Format,
        outgoing: Option<&Exchange>,
        incoming: &Exchange,
    ) -> Result<()> {
        let (send, receive) = match format {
            Format::Dispatch { .. } => (Step::SendTokens, Step::SortAndGatherRows),
            Format::Combine => (Step::SendResults, Step::SumResults),
        };
        let arguments = Arguments {
            outgoing: *outgoing.unwrap_or(incoming),
            incoming: *incoming,
            format: format.number(),
            send: if outgoing.is_some() { send } else { Step::None },
            receive,
            meets: true,
        };
        let blocks = self.meeting_blocks().min(self.likely_rows());
        // SAFETY: passed on.
        unsafe { self.launcher.launch(self.kernel, blocks, &arguments, WaitsFor::AllBlocks(meeting)) }
    }
}

#[cfg(test)]
#[test]
fn the_kernel_compiles_and_spills_nothing() {
    for (arch, dtype) in [(90, DType::BF16), (80, DType::F32)] {
        assert!(tutti::raw::compile_custom(tutti::Arch::Sm(arch), 8, &kernel_source(dtype)).unwrap() > 1000);
    }
}
