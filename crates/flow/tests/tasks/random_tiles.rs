//! Seeded random programs of tiles, loops over grids, branches and eviction, against a serial interpreter.

use std::ops::Range;

use fastrand::Rng;
use tutti_flow::{Config, Context, Data, Grid, Host, Op, Place, Recording, Result};

use crate::kit::{self, Target};

/// Recordings use only the first few data, which are small, since what they use cannot be evicted. The last datum takes the loops' sums.
const SMALL: usize = 3;
const DATA: usize = 19;
const MEMORY_LIMIT: usize = 48 << 10;

fn shape_of(datum: usize) -> [usize; 3] {
    match datum {
        ..SMALL => [4, 5, 3],
        DATA => [1; 3],
        _ if datum.is_multiple_of(2) => [6, 10, 16],
        _ => [40, 30, 1],
    }
}

type Indices = [Range<usize>; 3];

#[derive(Clone, Debug)]
struct Tile(usize, Indices);

#[derive(Clone, Copy, Debug)]
enum Control {
    If,
    While,
    Repeat,
}

#[derive(Clone, Debug)]
enum Line {
    /// With no place it runs on any GPU.
    Mix {
        place: Option<Place>,
        target: Tile,
        keeps: bool,
        salt: u32,
        sources: Vec<Tile>,
    },
    Stencil {
        grid: Grid,
        target: Tile,
        source: usize,
        resets_sum: bool,
    },
    /// Copies a datum to a temporary one in two halves, and mixes that into a tile.
    Detour {
        places: [Place; 3],
        source: usize,
        target: Tile,
    },
    Control {
        control: Control,
        count: u32,
        place: Place,
        body: Vec<Line>,
    },
    Fetch(Tile),
    Freeze(Tile),
    Record(Vec<Line>),
    Replay,
}

fn offsets(Tile(datum, [planes, rows, columns]): &Tile) -> Vec<usize> {
    let [_, height, width] = shape_of(*datum);
    let in_plane =
        |i| rows.clone().flat_map(move |j| columns.clone().map(move |k| (i * height + j) * width + k));
    planes.clone().flat_map(in_plane).collect()
}

fn whole(datum: usize) -> Tile {
    Tile(datum, shape_of(datum).map(|extent| 0..extent))
}

/// It reads the two furthest corners of its halo.
fn stencil(index: [usize; 3], shape: [usize; 3], read: impl Fn([usize; 3]) -> u32) -> u32 {
    let after = [0, 1, 2].map(|at| (index[at] + 1).min(shape[at] - 1));
    read(index.map(|at| at.saturating_sub(1))).wrapping_mul(3).wrapping_add(read(after))
}

const STENCIL: &str = "__device__ void body(size_t i, size_t j, size_t k, View<const unsigned> x, View<unsigned> y, View<unsigned> sum) {
    auto after = [&](size_t at, int dimension) { return at + (at + 1 < x.shape[dimension]); };
    sum[0] += y(i, j, k) = 3 * x(i - !!i, j - !!j, k - !!k) + x(after(i, 0), after(j, 1), after(k, 2));
}";

#[derive(Default)]
struct Serial {
    values: Vec<Vec<u32>>,
    recording: Vec<Line>,
    seen: Vec<Vec<u32>>,
}

impl Serial {
    fn read(&self, tile: &Tile) -> Vec<u32> {
        offsets(tile).iter().map(|at| self.values[tile.0][*at]).collect()
    }

    fn mix(&mut self, target: &Tile, keeps: bool, salt: u32, sources: &[Vec<u32>]) {
        let mut values = self.read(target);
        kit::mixed(&mut values, keeps, salt, sources.iter().map(Vec::as_slice));
        offsets(target).into_iter().zip(values).for_each(|(at, value)| self.values[target.0][at] = value);
    }

    fn run(&mut self, line: &Line) {
        match line {
            Line::Mix { target, keeps, salt, sources, .. } => self.mix(
                target,
                *keeps,
                *salt,
                &Vec::from_iter(sources.iter().map(|source| self.read(source))),
            ),
            Line::Stencil { target, source, resets_sum, .. } => {
                let shape @ [_, height, width] = shape_of(*source);
                self.values[DATA][0] *= u32::from(!resets_sum);
                for at in offsets(target) {
                    let read = |[i, j, k]: [usize; 3]| self.values[*source][(i * height + j) * width + k];
                    let value = stencil([at / width / height, at / width % height, at % width], shape, read);
                    (self.values[target.0][at], self.values[DATA][0]) =
                        (value, self.values[DATA][0].wrapping_add(value));
                }
            }
            Line::Detour { source, target, .. } => self.mix(target, true, 1, &[self.values[*source].clone()]),
            Line::Control { control, count, body, .. } => {
                let turns = if let Control::If = control { 1.min(*count) } else { *count };
                (0..turns).flat_map(|_| body).for_each(|line| self.run(line));
            }
            Line::Fetch(tile) => self.seen.push(self.read(tile)),
            Line::Freeze(tile) => {
                self.seen.push(self.read(tile));
                self.values[tile.0][offsets(tile)[0]] ^= 1;
            }
            Line::Record(lines) => self.recording.clone_from(lines),
            Line::Replay => self.recording.clone().iter().for_each(|line| self.run(line)),
        }
    }
}

struct Author {
    dice: Rng,
    places: Vec<Place>,
    may_record: bool,
}

impl Author {
    fn tile(&mut self, datum: usize) -> Tile {
        let is_whole = self.dice.u8(..5) == 0;
        Tile(
            datum,
            shape_of(datum).map(|extent| {
                let start = self.dice.usize(..extent);
                if is_whole || self.dice.bool() {
                    0..extent
                } else {
                    start..self.dice.usize(start + 1..=extent)
                }
            }),
        )
    }

    fn place(&mut self) -> Place {
        *self.dice.choice(&self.places).unwrap()
    }

    fn lines(&mut self, count: usize, depth: usize) -> Vec<Line> {
        (0..count).map(|_| self.line(depth)).collect()
    }

    fn line(&mut self, depth: usize) -> Line {
        let data = if depth > 0 || self.dice.u8(..4) == 0 { SMALL } else { DATA };
        let datum = self.dice.usize(..data);
        let (target, place, length) = (self.tile(datum), self.place(), self.dice.usize(1..4));
        match self.dice.u8(..24) {
            0..6 => {
                let source = self.dice.choice(Vec::from_iter(
                    (0..data).filter(|other| *other != datum && shape_of(*other) == shape_of(datum)),
                ));
                let (grid, half) = (
                    Grid::new((0..length).map(|_| self.place())),
                    shape_of(datum).map(|extent| extent.div_ceil(2)),
                );
                let grid =
                    [grid.clone().cyclic(half[0].div_ceil(2)), grid.clone().tiled([half[0], half[1]]), grid];
                Line::Stencil {
                    grid: self.dice.choice(grid).unwrap(),
                    target,
                    source: source.unwrap(),
                    resets_sum: self.dice.u8(..4) == 0,
                }
            }
            6..8 => Line::Detour {
                places: [place, self.place(), self.place()],
                source: self.dice.usize(..data),
                target,
            },
            8..11 if depth < 3 => {
                // Half of the bodies keep to one place, and so become conditional nodes on a GPU.
                let all = self.places.clone();
                self.places.retain(|other| length > 2 || *other == place);
                let (control, body) = (
                    self.dice.choice([Control::If, Control::While, Control::Repeat]).unwrap(),
                    self.lines(length.min(2), depth + 1),
                );
                self.places = all;
                Line::Control { control, count: self.dice.u32(..3), place, body }
            }
            11 if depth == 0 => Line::Fetch(target),
            12 if depth == 0 => Line::Freeze(target),
            13 if depth == 0 && self.may_record => Line::Record(self.lines(2 * length, 1)),
            14..17 if depth == 0 && self.may_record => Line::Replay,
            _ => {
                let apart = |Tile(other, indices): &Tile| {
                    *other != datum
                        || (0..3).any(|at| {
                            indices[at].end <= target.1[at].start || target.1[at].end <= indices[at].start
                        })
                };
                let sources = (1..length)
                    .map(|_| self.dice.usize(..data))
                    .collect::<Vec<_>>()
                    .into_iter()
                    .map(|other| self.tile(other))
                    .filter(apart)
                    .collect();
                let place =
                    Some(place).filter(|place| *place == Place::Host || depth > 0 || self.dice.u8(..3) > 0);
                Line::Mix { place, target, keeps: self.dice.bool(), salt: self.dice.u32(..), sources }
            }
        }
    }
}

struct Player<'c, 'env> {
    flow: &'c Context<'env>,
    data: Vec<Data<u32>>,
    recording: Option<Recording<'c, 'env>>,
    seen: Vec<Vec<u32>>,
}

impl Player<'_, '_> {
    fn tile(&self, Tile(datum, indices): &Tile) -> Result<Data<u32>> {
        self.data[*datum].tile(indices.clone())
    }

    fn run_all(&mut self, lines: &[Line]) -> Result<()> {
        lines.iter().try_for_each(|line| self.run(line))
    }

    fn run(&mut self, line: &Line) -> Result<()> {
        let flow = self.flow;
        match line {
            Line::Mix { place, target, keeps, salt, sources } => {
                let (target, sources) =
                    (self.tile(target)?, sources.iter().map(|source| Ok(self.tile(source)?.read())));
                let target = Target::Whole(if *keeps { target.read_write() } else { target.write() });
                kit::mix(flow, *place, target, *keeps, *salt, sources.collect::<Result<_>>()?)?;
            }
            Line::Stencil { grid, target: Tile(target, indices), source, resets_sum } => {
                let sum = if *resets_sum {
                    self.data[DATA].reduce(Op::Sum)
                } else {
                    self.data[DATA].relaxed(Op::Sum)
                };
                let task = flow
                    .task("stencil", (self.data[*source].read().halo(1), self.data[*target].write(), sum));
                // SAFETY: the source keeps to its halo.
                unsafe {
                    task.parallel_for_on(
                        grid,
                        indices.clone(),
                        |index, (x, y, mut sum)| {
                            *y = stencil(index, x.shape(), |index| *x.at(index));
                            sum[0] = sum[0].wrapping_add(*y);
                        },
                        STENCIL,
                        (),
                    )
                }?;
            }
            Line::Detour { places, source, target } => {
                let [planes, rows, columns] = shape_of(*source);
                let (temporary, half) =
                    (flow.empty::<u32>("temporary", shape_of(*source)), [planes, rows.div_ceil(2), columns]);
                for (place, (to, from)) in
                    places.iter().zip(temporary.tiles(half)?.iter().zip(self.data[*source].tiles(half)?))
                {
                    kit::copy(flow, *place, to, &from)?;
                }
                kit::mix(
                    flow,
                    places[2],
                    Target::Whole(self.tile(target)?.read_write()),
                    true,
                    1,
                    vec![temporary.read()],
                )?;
            }
            Line::Control { control, count, place, body } => {
                let value = flow.empty::<u32>("count", 1);
                kit::write(flow, *place, &value, *count)?;
                // Each body changes the value, which only a `while` must heed.
                let body = || self.run_all(body).and_then(|()| kit::decrement(flow, *place, &value));
                match control {
                    Control::If => flow.if_nonzero(&value, body),
                    Control::While => flow.while_nonzero(&value, body),
                    Control::Repeat => flow.repeat(&value, body),
                }?;
            }
            Line::Fetch(tile) => self.seen.push(flow.fetch(&self.tile(tile)?)?),
            Line::Freeze(tile) => {
                flow.task("freeze", self.tile(tile)?.read_write()).freeze(&Host, |mut view| {
                    self.seen.push(view.to_vec());
                    *view.at_mut([0; 3]) ^= 1;
                })?
            }
            Line::Record(lines) => {
                self.recording = None;
                self.recording = Some(flow.record(|| self.run_all(lines))?);
            }
            Line::Replay => self.recording.iter().try_for_each(Recording::replay)?,
        }
        Ok(())
    }
}

/// PROGRAMS sets how many.
fn programs(place: Place, may_record: bool) -> Result<()> {
    let usual = if place != Place::Host && kit::is_stand_in() { 6 } else { 100 };
    for seed in 0..std::env::var("PROGRAMS").map_or(usual, |count| count.parse().unwrap()) {
        let places = if seed % 3 == 0 { vec![place] } else { kit::places_beside(place) };
        let mut author =
            Author { dice: Rng::with_seed(seed << 1 | u64::from(may_record)), places, may_record };
        let random = |datum| Vec::from_iter(offsets(&whole(datum)).iter().map(|_| author.dice.u32(..)));
        let mut memory = Vec::from_iter((0..=DATA).map(random));
        let (mut serial, lines) =
            (Serial { values: memory.clone(), ..Serial::default() }, author.lines(100, 0));
        lines.iter().for_each(|line| serial.run(line));

        let config = Config::new().threads(1 + seed as usize % 4).gpu_memory_limit(if seed % 4 < 3 {
            MEMORY_LIMIT
        } else {
            usize::MAX
        });
        let seen = config.run(|flow| {
            let data = memory
                .iter_mut()
                .enumerate()
                .map(|(datum, memory)| flow.data(datum.to_string(), memory).reshaped(shape_of(datum)));
            let mut player =
                Player { flow, data: data.collect::<Result<_>>()?, recording: None, seen: Vec::new() };
            player.run_all(&lines).map(|()| std::mem::take(&mut player.seen))
        });
        assert!(
            seen.inspect_err(|_| eprintln!("seed {seed}"))? == serial.seen,
            "seed {seed}: a fetched value differs"
        );
        assert!(memory == serial.values, "seed {seed}: what was written back differs");
    }
    Ok(())
}

pub(crate) fn eager_programs_equal_their_serial_runs(place: Place) -> Result<()> {
    programs(place, false)
}

pub(crate) fn recorded_programs_equal_their_serial_runs(place: Place) -> Result<()> {
    programs(place, true)
}
