//! The arguments of a dispatch and of a combine, and their checks.

use tutti::Result;

use super::ExpertsConfig;
use super::exchange::{Exchange, Format, Half};
use crate::buffer::{Buffer, Checks};

/// The most payloads of a dispatch.
pub const MAX_PAYLOADS: usize = 4;

/// How much of a call to make. Other work may come between its halves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// All of it.
    Both,
    /// The half that reads the inputs, and waits for nobody. It ignores the other half's buffers.
    Send,
    /// The half that waits for the peers, and writes the outputs.
    Receive,
}

/// Bytes that travel with each token.
#[derive(Clone, Copy, Debug, Default)]
pub struct Payload {
    /// How many a token has, or 0 for no payload. Both halves need this.
    pub bytes: usize,
    /// Has them for each token.
    pub input: Buffer,
    /// Gets them for each row.
    pub output: Buffer,
}

/// The arguments of [`Experts::dispatch`](crate::Experts::dispatch). Outputs for each row have room for
/// [`max_rows`](crate::Experts::max_rows), and no output may overlap anything.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dispatch {
    /// This rank's tokens. Ranks may have any numbers of them, or none.
    pub tokens: usize,
    /// A row for each.
    pub input: Buffer,
    /// The `top_k` experts of each, as `i32`. An id of -1 is none.
    pub ids: Buffer,
    /// Whether rows travel, and arrive, as e4m3. Both halves need this.
    pub quantizes: bool,
    /// What travels beside them.
    pub payloads: [Payload; MAX_PAYLOADS],
    /// Gets a row for each choice of one of this rank's experts.
    pub rows: Buffer,
    /// If it `quantizes`, gets an `f32` for each [`GROUP`](crate::GROUP) of each row.
    pub scales: Buffer,
    /// This and the next two get the fields of a [`Routing`](crate::Routing).
    pub counts: Buffer,
    #[expect(missing_docs)]
    pub offsets: Buffer,
    #[expect(missing_docs)]
    pub origins: Buffer,
}

/// The arguments of [`Experts::combine`](crate::Experts::combine).
#[derive(Clone, Copy, Debug, Default)]
pub struct Combine {
    /// The experts' results, each in the place of its row in the dispatch.
    pub rows: Buffer,
    /// Those of that dispatch.
    pub offsets: Buffer,
    /// Those of that dispatch.
    pub origins: Buffer,
    /// The tokens that this rank had there. This and the rest are for the half that receives.
    pub tokens: usize,
    /// The ids that they had.
    pub ids: Buffer,
    /// An `f32` for each id. Without these, each is 1.
    pub weights: Buffer,
    /// Gets a row for each token.
    pub output: Buffer,
}

/// A call whose halves can be checked. Each check fills in the addresses of its half.
pub(super) trait Checked {
    const NAME: &'static str;
    const HALVES: [Half; 2];

    fn format(&self, config: &ExpertsConfig, checks: &Checks<'_>) -> Result<Format>;
    fn check_send(&self, exchange: Exchange, checks: &mut Checks<'_>) -> Result<Exchange>;
    fn check_receive(&self, exchange: Exchange, checks: &mut Checks<'_>) -> Result<Exchange>;
}

const PAYLOAD_INPUTS: [&str; MAX_PAYLOADS] = ["payload 0", "payload 1", "payload 2", "payload 3"];
const PAYLOAD_OUTPUTS: [&str; MAX_PAYLOADS] =
    ["output of payload 0", "output of payload 1", "output of payload 2", "output of payload 3"];

impl Checked for Dispatch {
    const NAME: &'static str = "dispatch";
    const HALVES: [Half; 2] = [Half::SendTokens, Half::ReceiveTokens];

    fn format(&self, config: &ExpertsConfig, checks: &Checks<'_>) -> Result<Format> {
        let payloads = self.payloads.map(|payload| payload.bytes);
        let (all, most) = (payloads.into_iter().fold(0, usize::saturating_add), config.max_payload_bytes);
        if all > most {
            return checks.refuse(format_args!(
                "the payloads have {all} bytes for each token, but `max_payload_bytes` is {most}"
            ));
        }
        Ok(Format::Dispatch { quantizes: self.quantizes, payloads })
    }

    fn check_send(&self, mut exchange: Exchange, checks: &mut Checks<'_>) -> Result<Exchange> {
        let each = |count: u32| self.tokens.saturating_mul(count as usize);
        exchange.tokens = self.tokens;
        exchange.fields[0].buffer =
            checks.input("input", self.input, (each(exchange.layout.width), exchange.layout.element()))?;
        exchange.ids = checks.input("ids", self.ids, (each(exchange.layout.top_k), 4))?;
        for ((field, payload), name) in
            exchange.fields[2..].iter_mut().zip(&self.payloads).zip(PAYLOAD_INPUTS)
        {
            field.buffer = checks.input(name, payload.input, (each(field.bytes), 1))?;
        }
        Ok(exchange)
    }

    fn check_receive(&self, mut exchange: Exchange, checks: &mut Checks<'_>) -> Result<Exchange> {
        let layout = exchange.layout;
        let each = |count: u32| layout.max_rows as usize * count as usize;
        let element = if self.quantizes { 1 } else { layout.element() };
        exchange.fields[0].buffer = checks.output("rows", self.rows, (each(layout.width), element))?;
        exchange.fields[1].buffer =
            checks.output("scales", self.scales, (each(exchange.fields[1].bytes / 4), 4))?;
        for ((field, payload), name) in
            exchange.fields[2..].iter_mut().zip(&self.payloads).zip(PAYLOAD_OUTPUTS)
        {
            field.buffer = checks.output(name, payload.output, (each(field.bytes), 1))?;
        }
        exchange.counts = checks.output("counts", self.counts, (layout.local_experts as usize, 4))?;
        exchange.offsets = checks.output("offsets", self.offsets, (layout.local_experts as usize + 1, 4))?;
        exchange.origins = checks.output("origins", self.origins, (each(1), 4))?;
        Ok(exchange)
    }
}

impl Checked for Combine {
    const NAME: &'static str = "combine";
    const HALVES: [Half; 2] = [Half::SendResults, Half::ReceiveResults];

    fn format(&self, _: &ExpertsConfig, _: &Checks<'_>) -> Result<Format> {
        Ok(Format::Combine)
    }

    fn check_send(&self, mut exchange: Exchange, checks: &mut Checks<'_>) -> Result<Exchange> {
        let layout = exchange.layout;
        let rows = layout.max_rows as usize;
        exchange.fields[0].buffer =
            checks.input("rows", self.rows, (rows * layout.width as usize, layout.element()))?;
        exchange.offsets = checks.input("offsets", self.offsets, (layout.local_experts as usize + 1, 4))?;
        exchange.origins = checks.input("origins", self.origins, (rows, 4))?;
        Ok(exchange)
    }

    fn check_receive(&self, mut exchange: Exchange, checks: &mut Checks<'_>) -> Result<Exchange> {
        let (layout, each) = (exchange.layout, |count: u32| self.tokens.saturating_mul(count as usize));
        exchange.tokens = self.tokens;
        exchange.ids = checks.input("ids", self.ids, (each(layout.top_k), 4))?;
        exchange.weights = checks.any_input("weights", self.weights, (each(layout.top_k), 4))?;
        exchange.fields[0].buffer =
            checks.output("output", self.output, (each(layout.width), layout.element()))?;
        Ok(exchange)
    }
}
