//! The halves of the calls, as launches on a stream. None of these kernels waits for a peer.

use tutti::raw::CustomKernel;
use tutti::{DType, Result};
use tutti_plan::abi::Mirrored;
use tutti_plan::mirrored;

use super::config::{MAX_LOCAL_EXPERTS, MAX_RANKS, MAX_TOP_K};
use super::exchange::{
    BAD_ID, BAD_ORIGIN, Exchange, FIELDS, Field, Half, Layout, NO_RESULT, NOT_SENT, SENT_TWICE, TOO_MANY_ROWS,
};
use crate::kernel::{Launcher, THREADS, VECTOR, source};

/// The functions of `dispatch.cuh` and `combine.cuh`.
#[derive(Clone, Copy)]
#[repr(u32)]
enum Step {
    SendTokens,
    SortRows,
    GatherRows,
    SendResults,
    PlaceResults,
    SumResults,
}

mirrored!(
    enum Step {
        SendTokens,
        SortRows,
        GatherRows,
        SendResults,
        PlaceResults,
        SumResults,
    }
);

#[repr(C)]
struct Arguments {
    exchange: Exchange,
    step: Step,
}

mirrored!(struct Arguments { exchange, step });

pub(super) fn kernel_source(dtype: DType) -> String {
    let limits = [
        ("MOST_RANKS", MAX_RANKS),
        ("MAX_LOCAL_EXPERTS", MAX_LOCAL_EXPERTS),
        ("MAX_TOP_K", MAX_TOP_K),
        ("FIELDS", FIELDS),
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
        include_str!("../../device/dispatch.cuh"),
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

/// # Safety
/// The exchange must have been checked, and its buffers be lent.
pub(super) unsafe fn run(
    launcher: &Launcher<'_>,
    kernel: CustomKernel,
    multiprocessors: usize,
    exchange: &Exchange,
    half: Half,
) -> Result<()> {
    // SAFETY: passed on.
    let launch = |step, blocks| unsafe {
        launcher.launch(kernel, blocks, &Arguments { exchange: *exchange, step }, None)
    };
    let layout = &exchange.layout;
    // Only the GPU knows how many rows there are, so blocks share out whatever it finds. On average a rank has at most as many as its slots.
    let for_rows = (2 * multiprocessors).min(layout.max_rows.min(2 * layout.slots()) as usize);
    match half {
        Half::SendTokens => launch(Step::SendTokens, exchange.tokens.min(2 * multiprocessors)),
        Half::ReceiveTokens => {
            launch(Step::SortRows, layout.local_experts as usize)?;
            launch(Step::GatherRows, for_rows)
        }
        Half::SendResults => launch(Step::SendResults, for_rows),
        Half::ReceiveResults => {
            if !layout.is_direct() {
                launch(Step::PlaceResults, (layout.slots() as usize).div_ceil(THREADS).min(multiprocessors))?;
            }
            launch(Step::SumResults, exchange.tokens * (layout.row_bytes as usize).div_ceil(THREADS * VECTOR))
        }
    }
}

#[cfg(test)]
#[test]
fn the_kernel_compiles_and_spills_nothing() {
    for (arch, dtype) in [(90, DType::BF16), (80, DType::F32)] {
        assert!(tutti::raw::compile_custom(tutti::Arch::Sm(arch), 8, &kernel_source(dtype)).unwrap() > 1000);
    }
}
