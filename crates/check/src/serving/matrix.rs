//! The serving calls' part of the matrix.

use std::hash::Hash;

use anyhow::Result;
use clap::ValueEnum;
use tutti::{Config, DType, Op};

use super::{Aliasing, ServingCall, ServingCase, Shape};
use crate::case::hash;
use crate::matrix::{Checked, Matrix, SAMPLES, or_all};
use crate::{Rig, spelling};

impl Matrix {
    /// The cases of the serving calls, for a job with a thread for each rank. A filter on an axis that they lack leaves none.
    pub fn serving_cases(&self, ranks: usize, on_gpu: bool, seed: impl Hash + Copy) -> Vec<ServingCase> {
        let others = [
            self.variant.len(),
            self.pattern.len(),
            self.root.len(),
            self.count.len(),
            self.buffers.len(),
            self.scope.len(),
            self.team.len(),
            self.protocol.len(),
        ];
        let mut dtypes = or_all(&self.dtypes, DType::ALL);
        dtypes.retain(|dtype| matches!(dtype, DType::F16 | DType::BF16 | DType::F32));
        if others != [0; 8] || dtypes.is_empty() || !or_all(&self.ops, Op::ALL).contains(&Op::Sum) {
            return Vec::new();
        }
        let passes = |case: &ServingCase| {
            let is_in_place = matches!(case.call, Shape::Norm(norm) if norm.aliasing == Aliasing::InPlace);
            let flags = [
                (self.in_place, is_in_place),
                (self.misaligned, case.is_misaligned),
                (self.graph, case.graph),
            ];
            flags.into_iter().all(|(wanted, own)| wanted.is_none_or(|wanted| wanted == own))
        };
        let (dtypes, samples) = (&dtypes, if self.full { 50 * SAMPLES } else { SAMPLES });
        let sample = |call| {
            let draw = move |at: usize| {
                ServingCase::drawn(call, dtypes[at % dtypes.len()], hash((seed, ranks, at)), ranks, on_gpu)
            };
            (0..20 * samples).map(draw).filter(passes).take(samples)
        };
        let calls = or_all(&self.collective, Checked::value_variants()).into_iter();
        calls
            .filter_map(|call| if let Checked::Serving(call) = call { Some(call) } else { None })
            .flat_map(sample)
            .collect()
    }
}

/// As [`crate::matrix::run`].
pub fn run(rig: &mut Rig, cases: &[ServingCase], mut done: impl FnMut(&str, u64)) -> Result<()> {
    if !cases.is_empty() {
        rig.connect(&Config::new())?;
    }
    for case in cases {
        let call = if matches!(case.call, Shape::Norm(_)) {
            ServingCall::AllReduceNorm
        } else {
            ServingCall::DispatchCombine
        };
        let flags = format!("--collective {} # {case:?}", spelling(call));
        let wrong = case.count_wrong(rig).and_then(|wrong| rig.team.sum(wrong));
        wrong.map(|wrong| done(&flags, wrong)).map_err(|error| error.context(flags))?;
    }
    Ok(())
}
