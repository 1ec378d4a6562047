//! The method: how one case is timed and checked. Times are in seconds, and are the slowest rank's.

use std::time::{Duration, Instant};

use anyhow::Result;
use tutti::Route;
use tutti_check::cuda::Event;
use tutti_check::{Case, Part, Scope};

use super::caller::{Batch, Caller, Work};
use super::flags::Fault;
use super::{data, nccl};

const BATCHES: usize = 7;
pub(super) const BATCH_SECONDS: f64 = 0.01;
const MOST_CPU_CALLS: u32 = 1 << 20;
pub(super) const MOST_GPU_CALLS: u32 = 100;
const MOST_CPU_SAMPLES: usize = 10_000;
const MOST_GPU_SAMPLES: usize = 200;
/// So few launches cannot fill a stream's queue, which would make the host wait for the GPU.
const MOST_BURST_CALLS: u32 = 32;

/// A library's calls, timed in batches and checked.
pub(super) struct Timing {
    pub(super) first_call: f64,
    pub(super) per_call: f64,
    pub(super) calls: u32,
    /// `None` if the results cannot be checked.
    pub(super) wrong: Option<u64>,
}

pub(super) struct Measurement {
    pub(super) tutti: Timing,
    pub(super) route: Option<Route>,
    /// The times of single calls, ascending.
    pub(super) singles: Vec<f64>,
    /// The host's time to enqueue a call, and to enqueue an empty kernel.
    pub(super) host_and_launch: Option<(f64, f64)>,
    pub(super) floor: Option<f64>,
    pub(super) nccl: Option<Timing>,
    /// Why NCCL was not timed or not checked.
    pub(super) note: Option<String>,
}

pub(super) struct Meter<'a> {
    pub(super) caller: Caller<'a>,
    /// Each rank's marks between single calls; none on the CPU.
    events: Vec<Vec<Event>>,
    /// Seeds the data, so that an earlier result never passes for a new one.
    round: u64,
}

impl<'a> Meter<'a> {
    pub(super) fn new(caller: Caller<'a>) -> Result<Self> {
        let streams = caller.ranks.iter().filter_map(|rank| rank.place.stream().ok());
        let events = streams.map(|stream| (0..=MOST_GPU_SAMPLES).map(|_| stream.new_event()).collect());
        Ok(Self { events: events.collect::<Result<_>>()?, caller, round: 0 })
    }

    pub(super) fn measure(&mut self, case: &Case) -> Result<Measurement> {
        let settings = self.caller.settings;
        self.caller.prepare_for(case)?;
        let tutti = self.time_and_check(Work::Tutti, case)?;
        let route = self.caller.ranks[0].comm.last_route();
        let singles = self.time_singles(case, tutti.calls)?;

        let mut host_and_launch = None;
        if settings.on_gpu() && !settings.flags.graph && case.scope == Scope::Stream {
            let cost = |work| self.time_enqueueing(work, case, tutti.calls.min(MOST_BURST_CALLS));
            host_and_launch = Some((cost(Work::Tutti)?, cost(Work::EmptyKernel)?));
        }
        let mut floor = None;
        if settings.flags.floor {
            let batch = self.calibrate(Work::Copy, case)?;
            floor = Some(self.time_batches(batch)?);
        }
        let (nccl, note) = self.time_nccl(case)?;
        Ok(Measurement { tutti, route, singles, host_and_launch, floor, nccl, note })
    }

    fn time_nccl(&mut self, case: &Case) -> Result<(Option<Timing>, Option<String>)> {
        let Some((nccl, members)) = &self.caller.nccl else { return Ok((None, None)) };
        let lacks = members.iter().find_map(|member| nccl.lacks(case, member).transpose()).transpose()?;
        if self.caller.team.any(lacks.is_some())? {
            let why = lacks.unwrap_or_else(|| format!("NCCL lacks {} on some rank's GPU", case.dtype));
            return Ok((None, Some(format!("not compared: {why}"))));
        }
        let timing = self.time_and_check(Work::Nccl, case)?;
        if nccl::is_exact(case, self.caller.settings.ranks) {
            return Ok((Some(timing), None));
        }
        let note = "NCCL's float averages are timed but not checked: it scales by a rounded 1/N";
        Ok((Some(Timing { wrong: None, ..timing }), Some(note.to_owned())))
    }

    fn time_and_check(&mut self, work: Work, case: &Case) -> Result<Timing> {
        let parts = self.load(work, case)?;
        let first_call = self.time(&self.eager(work, case, 1))?;
        let mut wrong = self.caller.count_wrong(&parts)?;

        let batch = self.calibrate(work, case)?;
        let calls = batch.calls;
        let mut parts = self.load(work, case)?;
        let per_call = self.time_batches(batch)?;
        if self.caller.settings.flags.in_place {
            // Each call has fed on the last one's result, so check one more, made the same way on fresh data.
            parts = self.load(work, case)?;
            let single = self.prepare(work, case, 1)?;
            self.time(&single)?;
            self.caller.discard(single)?;
        }
        if work == Work::Tutti
            && self.suffers(Fault::Flip, case)
            && let Some((part, rank)) = parts.last().zip(self.caller.ranks.last_mut())
            && !part.arguments.buffers.output.is_empty()
        {
            let byte = part.arguments.buffers.output.part(0, 1);
            let flipped = rank.place.read(byte)?[0] ^ 1;
            rank.place.write(&[flipped], byte)?;
        }
        wrong += self.caller.count_wrong(&parts)?;
        Ok(Timing { first_call, per_call, calls, wrong: Some(wrong) })
    }

    /// Whether this thread is to have a fault in this case.
    fn suffers(&self, fault: Fault, case: &Case) -> bool {
        let Caller { settings, ranks, .. } = &self.caller;
        settings.flags.inject.contains(&fault)
            && settings.cases.first() == Some(case)
            && ranks.iter().any(|rank| rank.comm.rank() + 1 == settings.ranks)
    }

    /// Makes the call before the mark with that number.
    fn enqueue_single(&self, single: &Batch, mark: usize) -> Result<()> {
        if mark == 1 && self.suffers(Fault::Stall, &single.case) {
            // Until the last mark is reached, a GPU's clock would miss part of the stall.
            self.caller.wait()?;
            std::thread::sleep(Duration::from_millis(50));
        }
        self.caller.enqueue(single)
    }

    fn load(&mut self, work: Work, case: &Case) -> Result<Vec<Part>> {
        self.round += 1;
        let make = if work == Work::Nccl && case.collective.reduces() { data::exact } else { data::random };
        let (ranks, round) = (self.caller.settings.ranks, self.round);
        self.caller.load(work, case, |rank, shard| make(case, ranks, round << 8 | shard as u64, rank))
    }

    fn eager(&self, work: Work, case: &Case, calls: u32) -> Batch {
        self.caller.batch(work, case, calls, self.caller.settings.flags.busy)
    }

    /// A batch in the mode that the user asked for.
    fn prepare(&self, work: Work, case: &Case, calls: u32) -> Result<Batch> {
        let mut batch = self.eager(work, case, calls);
        if self.caller.settings.flags.graph {
            self.caller.capture(&mut batch)?;
        }
        Ok(batch)
    }

    /// Warms up, and prepares a batch that is long enough to time.
    fn calibrate(&self, work: Work, case: &Case) -> Result<Batch> {
        let settings = self.caller.settings;
        if settings.flags.warmup_iters > 0 {
            self.time(&self.eager(work, case, settings.flags.warmup_iters))?;
        }
        if let Some(calls) = settings.flags.iters {
            return self.prepare(work, case, calls);
        }
        let most = if settings.on_gpu() { MOST_GPU_CALLS } else { MOST_CPU_CALLS };
        let mut calls = 2;
        loop {
            // Every rank gets the same time, and so the same count.
            let enough = ((BATCH_SECONDS / self.time(&self.eager(work, case, calls))?) as u32).clamp(2, most);
            if enough <= 2 * calls || enough == most {
                return self.prepare(work, case, enough);
            }
            calls = enough.min(16 * calls);
        }
    }

    /// The mean time per call. No call is in flight on any rank when this returns.
    fn time(&self, batch: &Batch) -> Result<f64> {
        self.caller.meet()?;
        let start = Instant::now();
        self.caller.enqueue(batch)?;
        self.caller.wait()?;
        self.caller.team.max(start.elapsed().as_secs_f64() / f64::from(batch.calls))
    }

    fn time_batches(&self, batch: Batch) -> Result<f64> {
        let median = median_of_batches(|| self.time(&batch))?;
        self.caller.discard(batch).map(|()| median)
    }

    fn time_enqueueing(&self, work: Work, case: &Case, calls: u32) -> Result<f64> {
        let burst = self.caller.batch(work, case, calls, false);
        median_of_batches(|| {
            self.caller.meet()?;
            let start = Instant::now();
            self.caller.enqueue(&burst)?;
            let seconds = start.elapsed().as_secs_f64();
            self.caller.wait()?;
            self.caller.team.max(seconds / f64::from(calls))
        })
    }

    /// Times calls one by one, for about as long as three batches take.
    fn time_singles(&self, case: &Case, calls_per_batch: u32) -> Result<Vec<f64>> {
        let single = self.prepare(Work::Tutti, case, 1)?;
        let wanted = 3 * calls_per_batch as usize;
        let mut samples = if self.caller.settings.on_gpu() {
            self.sample_with_events(&single, wanted.min(MOST_GPU_SAMPLES))?
        } else {
            self.sample_with_clock(&single, wanted.min(MOST_CPU_SAMPLES))?
        };
        self.caller.team.max_each(&mut samples)?;
        self.caller.discard(single)?;
        samples.sort_by(f64::total_cmp);
        Ok(samples)
    }

    fn sample_with_clock(&self, single: &Batch, samples: usize) -> Result<Vec<f64>> {
        let mut marks = vec![Instant::now(); samples + 1];
        self.caller.meet()?;
        // A mark follows each call, so the first call only absorbs the skew of leaving the barrier.
        for (number, mark) in marks.iter_mut().enumerate() {
            self.enqueue_single(single, number)?;
            *mark = Instant::now();
        }
        Ok(marks.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64()).collect())
    }

    fn sample_with_events(&self, single: &Batch, samples: usize) -> Result<Vec<f64>> {
        self.caller.meet()?;
        for mark in 0..=samples {
            self.enqueue_single(single, mark)?;
            for (rank, events) in self.caller.ranks.iter().zip(&self.events) {
                rank.place.stream()?.record(events[mark])?;
            }
        }
        self.caller.meet()?;
        let mut slowest = vec![0.0_f64; samples];
        for (rank, events) in self.caller.ranks.iter().zip(&self.events) {
            for (slowest, pair) in slowest.iter_mut().zip(events.windows(2)) {
                *slowest = slowest.max(rank.place.stream()?.seconds_between(pair[0], pair[1])?);
            }
        }
        Ok(slowest)
    }
}

pub(super) fn median_of_batches(mut time: impl FnMut() -> Result<f64>) -> Result<f64> {
    let mut times = (0..BATCHES).map(|_| time()).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(percentile(&times, 50))
}

/// The least of the `ascending` values that `percent` of them do not exceed.
pub(super) fn percentile(ascending: &[f64], percent: usize) -> f64 {
    ascending[(ascending.len() * percent).div_ceil(100) - 1]
}

#[cfg(test)]
mod tests {
    use super::percentile;

    #[test]
    fn one_stall_shows_in_the_maximum_only() {
        let times: Vec<f64> = (1..200).map(f64::from).chain([50_000.0]).collect();
        assert_eq!([50, 99, 100].map(|percent| percentile(&times, percent)), [100.0, 198.0, 50_000.0]);
        assert_eq!([50, 99].map(|percent| percentile(&times[..7], percent)), [4.0, 7.0]);
    }
}
