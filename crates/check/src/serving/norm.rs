//! Cases of the fused all-reduce and norm.

use tutti::DType;
use tutti_reference::serving::{new_residual, quantize, quantize_by, rms_norm};
use tutti_serving::raw::{Buffer, Norm};
use tutti_serving::{GROUP, Scaling};

use super::{Arena, RowSource, ServingCase};

/// Which of a call's buffers are one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Aliasing {
    /// None.
    Apart,
    /// The output is the input, and the new residual is the residual.
    InPlace,
    /// The new residual is the input.
    ResidualOverInput,
    /// None, and there is no new residual.
    NoNewResidual,
}

/// The parts that a call has.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "they are those of a raw call")]
pub struct NormCase {
    pub has_residual: bool,
    pub has_bias: bool,
    pub has_weight: bool,
    pub weight_offset: f32,
    pub scaling: Option<Scaling>,
    pub aliasing: Aliasing,
}

const EPSILON: f32 = 1e-6;
/// Large values saturate under it.
const STATIC_SCALE: f32 = 0.013;

impl NormCase {
    /// That of a Llama.
    pub const USUAL: Self = Self {
        has_residual: true,
        has_bias: false,
        has_weight: true,
        weight_offset: 0.0,
        scaling: None,
        aliasing: Aliasing::Apart,
    };

    pub(super) fn drawn(roll: impl Fn(&str, usize) -> usize) -> Self {
        use {Aliasing::*, Scaling::*};
        Self {
            has_residual: roll("residual", 4) > 0,
            has_bias: roll("bias", 2) > 0,
            has_weight: roll("weight", 6) > 0,
            weight_offset: roll("offset", 2) as f32,
            scaling: [None, Some(Static), Some(Row), Some(Group)][roll("scaling", 4)],
            aliasing: [Apart, InPlace, ResidualOverInput, NoNewResidual][roll("aliasing", 4)],
        }
    }

    pub(super) fn load(&self, case: &ServingCase, rank: usize, ranks: usize, arena: &mut Arena) -> Norm {
        let &ServingCase { dtype, width, tokens, .. } = case;
        let inputs = Vec::from_iter((0..ranks).map(|rank| RowSource::new(case, "input", rank)));
        // These differ by rank too, though a model's would not.
        let [residuals, biases, weights] =
            ["residual", "bias", "weight"].map(|what| RowSource::new(case, what, rank));
        let (bias, weight) = (self.has_bias.then(|| biases.row(0)), self.has_weight.then(|| weights.row(0)));

        let [mut sums, mut output, mut quantized, mut scales] = [const { Vec::new() }; 4];
        for key in (0..tokens).map(|token| case.key(token)) {
            let terms = Vec::from_iter(bias.into_iter().chain(self.has_residual.then(|| residuals.row(key))));
            let sum = new_residual(dtype, &Vec::from_iter(inputs.iter().map(|input| input.row(key))), &terms);
            let row = weight
                .map_or(sum.clone(), |weight| rms_norm(dtype, &sum, weight, EPSILON, self.weight_offset));
            let [narrow, its_scales] = match self.scaling {
                None => Default::default(),
                Some(Scaling::Static) => [quantize_by(dtype, &row, STATIC_SCALE), Vec::new()],
                Some(scaling) => quantize(dtype, &row, if scaling == Scaling::Row { width } else { GROUP }),
            };
            for (all, own) in
                [(&mut sums, sum), (&mut output, row), (&mut quantized, narrow), (&mut scales, its_scales)]
            {
                all.extend(own);
            }
        }

        let len = output.len();
        let mut add = |source: Option<&RowSource>| {
            let rows =
                source.into_iter().flat_map(|source| (0..tokens).map(|token| source.row(case.key(token))));
            arena.add(dtype, &Vec::from_iter(rows).concat(), len)
        };
        let [input, residual, first, second] =
            [Some(&inputs[rank]), Some(&residuals), None, None].map(&mut add);
        let (output_at, sums_at) = match self.aliasing {
            Aliasing::Apart => (first, Some(second)),
            Aliasing::InPlace => (input, Some(residual)),
            Aliasing::ResidualOverInput => (first, Some(input)),
            Aliasing::NoNewResidual => (first, None),
        };
        let none = Buffer::default();
        Norm {
            tokens,
            input: arena.buffer(input),
            residual: if self.has_residual { arena.buffer(residual) } else { none },
            output: arena.expect("output", dtype, output_at, output),
            new_residual: sums_at.map_or(none, |place| arena.expect("new residual", dtype, place, sums)),
            bias: bias.map_or(none, |bias| arena.input(dtype, bias)),
            weight: weight.map_or(none, |weight| arena.input(dtype, weight)),
            epsilon: EPSILON,
            weight_offset: self.weight_offset,
            quantized: self
                .scaling
                .map_or(none, |_| arena.output("quantized", DType::F8E4M3, quantized.len(), quantized)),
            scales: match self.scaling {
                None => none,
                Some(Scaling::Static) => arena.input(DType::F32, &STATIC_SCALE.to_le_bytes()),
                Some(_) => arena.output("scales", DType::F32, scales.len(), scales),
            },
            scaling: self.scaling.unwrap_or_default(),
        }
    }
}
