//! Cases of a dispatch and its combine. An expert's result is made up, and follows from the token and the choice alone.

use tutti::{DType, bytemuck};
use tutti_reference::serving::{combine, quantize};
use tutti_serving::raw::{Buffer, Combine, Dispatch, MAX_PAYLOADS, Payload};
use tutti_serving::{ExpertsConfig, GROUP};

use super::{Arena, Calls, RowSource, ServingCase};
use crate::hash;

/// How tokens choose their experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Choices {
    /// All ranks have all their tokens, and each of those has different experts.
    Even,
    /// Some choose none, or one twice. Every third rank has no tokens, and every third has half.
    Ragged,
    /// Every choice is of the last expert.
    OneExpert,
    /// As `Even`, but the last choice of this rank has this id.
    Spoilt(usize, i32),
}

/// The mixture, and what its calls carry.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "they are those of the configuration, and of a raw call")]
pub struct ExpertsCase {
    pub experts: usize,
    pub top_k: usize,
    pub alignment: usize,
    pub choices: Choices,
    /// Without it, there is room for every choice of every rank.
    pub max_rows: Option<usize>,
    /// How much more `max_tokens` is than the case's tokens.
    pub spare_tokens: isize,
    pub quantizes: bool,
    pub payloads: [usize; MAX_PAYLOADS],
    pub has_weights: bool,
    pub is_split: bool,
}

impl ExpertsCase {
    /// One with even choices, and nothing beside the rows.
    pub fn usual(experts: usize, top_k: usize) -> Self {
        Self {
            experts,
            top_k,
            alignment: 1,
            choices: Choices::Even,
            max_rows: None,
            spare_tokens: 0,
            quantizes: false,
            payloads: [0; MAX_PAYLOADS],
            has_weights: true,
            is_split: false,
        }
    }

    pub(super) fn drawn(roll: impl Fn(&str, usize) -> usize, ranks: usize) -> Self {
        Self {
            alignment: [1, 1, 8][roll("alignment", 3)],
            choices: [Choices::Even, Choices::Ragged, Choices::Ragged, Choices::OneExpert]
                [roll("choices", 4)],
            spare_tokens: [0, 3][roll("spare", 2)],
            quantizes: roll("quantizes", 3) == 0,
            payloads: [[0; 4], [32, 0, 0, 0], [1, 7, 0, 248]][roll("payloads", 3)],
            has_weights: roll("weights", 4) > 0,
            is_split: roll("split", 2) == 0,
            ..Self::usual(ranks * [1, 3][roll("experts", 2)], [1, 2, 9][roll("top k", 3)])
        }
    }

    pub(super) fn config(&self, case: &ServingCase, ranks: usize) -> ExpertsConfig {
        let max_tokens = case.tokens.saturating_add_signed(self.spare_tokens).max(1);
        let mut config = ExpertsConfig::new(self.experts, self.top_k, case.width, case.dtype, max_tokens);
        config.alignment = self.alignment;
        config.max_rows =
            self.max_rows.unwrap_or(ranks * max_tokens * self.top_k + self.experts / ranks * self.alignment);
        config
    }

    /// The ids of all of a rank's tokens.
    fn ids(&self, case: &ServingCase, rank: usize) -> Vec<i32> {
        let tokens = if self.choices == Choices::Ragged {
            [case.tokens, 0, case.tokens / 2][rank % 3]
        } else {
            case.tokens
        };
        let id = |slot: usize| {
            let (key, choice) = (case.key(slot / self.top_k), slot % self.top_k);
            let (own, first) = (hash((key, rank, choice)) as usize, hash((key, rank)) as usize);
            // Each choice has a run of the experts to itself.
            let run = (self.experts / self.top_k).max(1);
            match self.choices {
                Choices::Spoilt(spoilt, id) if (spoilt, slot + 1) == (rank, tokens * self.top_k) => id,
                Choices::Ragged if own.is_multiple_of(5) => -1,
                Choices::Ragged => (own / 5 % self.experts) as i32,
                Choices::OneExpert => self.experts as i32 - 1,
                _ => ((first % self.experts + choice * run + own % run) % self.experts) as i32,
            }
        };
        (0..tokens * self.top_k).map(id).collect()
    }

    /// Each of a rank's experts' rows, as the rank and the slot that they are from. Padding is `None`.
    fn groups(&self, case: &ServingCase, rank: usize, ranks: usize) -> Vec<Vec<Option<(usize, usize)>>> {
        let all = Vec::from_iter((0..ranks).map(|source| self.ids(case, source)));
        let group = |expert: usize| {
            let choices = all
                .iter()
                .enumerate()
                .flat_map(|(source, ids)| ids.iter().enumerate().map(move |(slot, id)| (source, slot, *id)));
            let mut rows = Vec::from_iter(
                choices
                    .filter(|choice| choice.2 == expert as i32)
                    .map(|(source, slot, _)| Some((source, slot))),
            );
            rows.resize(rows.len().next_multiple_of(self.alignment), None);
            rows
        };
        let local = self.experts / ranks;
        (rank * local..(rank + 1) * local).map(group).collect()
    }

    /// The most rows that a rank gets.
    pub fn most_rows(&self, case: &ServingCase, ranks: usize) -> usize {
        (0..ranks).map(|rank| self.groups(case, rank, ranks).concat().len()).max().unwrap_or(0)
    }

    pub(super) fn load(&self, case: &ServingCase, rank: usize, ranks: usize, arena: &mut Arena) -> Calls {
        let (&ServingCase { dtype, width, .. }, top_k) = (case, self.top_k);
        let ExpertsConfig { max_rows, max_tokens, .. } = self.config(case, ranks);
        let (ids, groups) = (self.ids(case, rank), self.groups(case, rank, ranks));
        let (tokens, mut rows) = (ids.len() / top_k, groups.concat());
        rows.truncate(max_rows);
        let sources = |what| Vec::from_iter((0..ranks).map(|rank| RowSource::new(case, what, rank)));
        let (inputs, results) = (sources("input"), sources("result"));
        let input = |source: usize, token| inputs[source].row(case.key(token));
        let result =
            |source: usize, slot: usize| results[source].row(hash((case.key(slot / top_k), slot % top_k)));
        let weight = |slot: usize| match self.has_weights {
            true => (hash((case.key(slot / top_k), slot % top_k, rank)) % 2001) as f32 / 1000.0 - 0.5,
            false => 1.0,
        };
        // What all rows get of a field that has so many bytes.
        let for_rows = |bytes: usize, field: &dyn Fn(usize, usize) -> Vec<u8>| {
            Vec::from_iter(
                rows.iter().map(|row| row.map_or(vec![0; bytes], |(source, slot)| field(source, slot))),
            )
            .concat()
        };
        let received =
            |arena: &mut Arena, name, dtype, bytes: usize, field: &dyn Fn(usize, usize) -> Vec<u8>| {
                arena.output(
                    name,
                    dtype,
                    max_rows * bytes,
                    for_rows(bytes, &|source, slot| field(source, slot / top_k)),
                )
            };
        let list = |arena: &mut Arena, name, words: Vec<i32>| {
            arena.output(name, DType::I32, 4 * words.len(), bytemuck::cast_slice(&words).to_vec())
        };

        let mut origins = Vec::from_iter(
            rows.iter()
                .map(|row| row.map_or(-1, |(source, slot)| (source * max_tokens * top_k + slot) as i32)),
        );
        origins.resize(max_rows, -1);
        let offsets =
            (0..=groups.len()).map(|expert| groups[..expert].iter().map(Vec::len).sum::<usize>() as i32);
        let row_bytes = width * dtype.size();
        let quantized =
            |part: usize| move |source, token| quantize(dtype, input(source, token), GROUP)[part].clone();
        let mut payloads = [Payload::default(); MAX_PAYLOADS];
        for (index, bytes) in self.payloads.into_iter().enumerate().filter(|(_, bytes)| *bytes > 0) {
            let of = |source: usize, token| {
                Vec::from_iter((0..bytes).map(|at| hash((case.key(token), source, index, at)) as u8))
            };
            let input =
                arena.input(DType::U8, &Vec::from_iter((0..tokens).flat_map(|token| of(rank, token))));
            payloads[index] =
                Payload { bytes, input, output: received(arena, "payload", DType::U8, bytes, &of) };
        }
        let dispatch = Dispatch {
            tokens,
            input: arena.input(dtype, &Vec::from_iter((0..tokens).map(|token| input(rank, token))).concat()),
            ids: arena.input(DType::I32, bytemuck::cast_slice(&ids)),
            quantizes: self.quantizes,
            payloads,
            rows: match self.quantizes {
                true => received(arena, "rows", DType::F8E4M3, width, &quantized(0)),
                false => {
                    received(arena, "rows", dtype, row_bytes, &|source, token| input(source, token).to_vec())
                }
            },
            scales: match self.quantizes {
                true => received(arena, "scales", DType::F32, 4 * width.div_ceil(GROUP), &quantized(1)),
                false => Buffer::default(),
            },
            counts: list(
                arena,
                "counts",
                groups.iter().map(|group| group.iter().flatten().count() as i32).collect(),
            ),
            offsets: list(arena, "offsets", offsets.collect()),
            origins: list(arena, "origins", origins),
        };

        let sum = |token: usize| {
            let slots = (token * top_k..(token + 1) * top_k).filter(|slot| ids[*slot] != -1);
            combine(dtype, width, &Vec::from_iter(slots.map(|slot| (weight(slot), result(rank, slot)))))
        };
        let results_at = arena.add(
            dtype,
            &for_rows(row_bytes, &|source, slot| result(source, slot).to_vec()),
            max_rows * row_bytes,
        );
        let weights = Vec::from_iter((0..ids.len()).map(weight));
        let combine = Combine {
            rows: arena.buffer(results_at),
            offsets: dispatch.offsets,
            origins: dispatch.origins,
            tokens,
            ids: dispatch.ids,
            weights: if self.has_weights {
                arena.input(DType::F32, bytemuck::cast_slice(&weights))
            } else {
                Buffer::default()
            },
            output: arena.output("output", dtype, tokens * row_bytes, (0..tokens).flat_map(sum).collect()),
        };
        Calls::Experts { dispatch, combine, is_split: self.is_split }
    }
}
