//! The shape of a mixture of experts.

use tutti::{DType, Error, Result};

use crate::setup::{check_range, check_rows};

/// The kernels count these in shared memory.
pub(super) const MAX_RANKS: usize = 1024;
pub(super) const MAX_LOCAL_EXPERTS: usize = 1024;
pub(super) const MAX_TOP_K: usize = 32;
/// Rows are numbered by an `i32`.
const MAX_ROWS: usize = 1 << 30;

/// What all ranks give [`Experts::new`](crate::Experts::new) alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExpertsConfig {
    /// The experts of all ranks, which each have an equal run of them.
    pub experts: usize,
    /// How many a token chooses.
    pub top_k: usize,
    /// The elements of a row.
    pub width: usize,
    /// Their type: f16, bf16 or f32.
    pub dtype: DType,
    /// The most tokens that a rank has in one call.
    pub max_tokens: usize,
    /// The most rows that a rank gets in one call, padding included. The default, 0, stands for room for every choice of every rank.
    pub max_rows: usize,
    /// Each expert's rows start at a multiple of this. The default is 1.
    pub alignment: usize,
    /// The most bytes that a token's payloads have together. The default is 256.
    pub max_payload_bytes: usize,
}

impl ExpertsConfig {
    /// The other fields have their defaults.
    pub fn new(experts: usize, top_k: usize, width: usize, dtype: DType, max_tokens: usize) -> Self {
        Self { experts, top_k, width, dtype, max_tokens, max_rows: 0, alignment: 1, max_payload_bytes: 256 }
    }

    /// Checks it, and fills in what is left to the number of ranks.
    pub(super) fn completed(&self, ranks: usize) -> Result<Self> {
        let &Self { experts, top_k, max_tokens, alignment, .. } = self;
        check_rows(self.width, self.dtype)?;
        check_range("the number of ranks", ranks, MAX_RANKS)?;
        check_range("experts", experts, ranks * MAX_LOCAL_EXPERTS)?;
        if !experts.is_multiple_of(ranks) {
            return Err(Error::argument(format!("{ranks} ranks cannot share {experts} experts evenly")));
        }
        check_range("top_k", top_k, MAX_TOP_K)?;
        check_range("max_tokens", max_tokens, MAX_ROWS / 2 / (ranks * top_k))?;
        check_range("alignment", alignment, 1024)?;
        check_range("max_payload_bytes", self.max_payload_bytes.max(1), 1 << 20)?;
        let all = ranks * max_tokens * top_k + experts / ranks * (alignment - 1);
        let max_rows = if self.max_rows == 0 { all } else { self.max_rows };
        check_range("max_rows", max_rows, MAX_ROWS).map(|()| Self { max_rows, ..*self })
    }
}

impl std::fmt::Display for ExpertsConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { experts, top_k, width, dtype, max_tokens, max_rows, alignment, max_payload_bytes } = self;
        write!(
            f,
            "{experts} experts (top_k {top_k}, rows of {dtype} x {width}, max_tokens {max_tokens}, max_rows {max_rows}, \
             alignment {alignment}, max_payload_bytes {max_payload_bytes})"
        )
    }
}
