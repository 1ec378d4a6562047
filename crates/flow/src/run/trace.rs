//! When each step ran, in the JSON of Chrome's traces, which Perfetto opens.

use std::collections::HashMap;
use std::sync::Mutex;
use std::thread::ThreadId;
use std::time::Instant;

use serde_json::{Value, json};
use tutti_hal::Event;

use super::{Kind, Name, Step};
use crate::gpu::{Gpu, RawStream};
use crate::{Place, Result, lock};

pub(crate) struct Trace {
    start: Instant,
    spans: Mutex<Vec<Span>>,
    /// For each GPU, an event and its time on the host's clock.
    origins: Mutex<HashMap<usize, (Event, f64)>>,
}

struct Span {
    name: Name,
    category: &'static str,
    track: Track,
    ends: [Moment; 2],
}

#[derive(Clone, PartialEq)]
enum Track {
    Thread(ThreadId),
    Stream { gpu: usize, handle: usize },
}

enum Moment {
    Microseconds(f64),
    OnGpu(usize, Event),
}

impl Trace {
    pub(super) fn new() -> Self {
        Self { start: Instant::now(), spans: Mutex::default(), origins: Mutex::default() }
    }

    fn microseconds(&self) -> f64 {
        self.start.elapsed().as_secs_f64() * 1e6
    }

    fn now(&self, gpu: Option<&'static Gpu>, stream: RawStream) -> Result<Moment> {
        let Some(gpu) = gpu else { return Ok(Moment::Microseconds(self.microseconds())) };
        if !lock(&self.origins).contains_key(&gpu.ordinal) {
            let origin = Event::timed(gpu.device)?;
            gpu.run_now(|stream| origin.record(stream))?;
            lock(&self.origins).entry(gpu.ordinal).or_insert((origin, self.microseconds()));
        }
        let event = Event::timed(gpu.device)?;
        // SAFETY: the step's stream is live.
        event.record(unsafe { tutti_hal::Stream::from_raw(stream) })?;
        Ok(Moment::OnGpu(gpu.ordinal, event))
    }

    pub(super) fn run(&self, step: &mut Step, stream: RawStream) -> Result<()> {
        let start = self.now(step.gpu, stream)?;
        let outcome = step.run(stream);
        let ends = [start, self.now(step.gpu, stream)?];
        let track = match step.gpu {
            Some(gpu) => Track::Stream { gpu: gpu.ordinal, handle: stream.addr() },
            None => Track::Thread(std::thread::current().id()),
        };
        let category = match step.kind {
            Kind::Copy => "copy",
            Kind::Merge => "merge",
            Kind::Control => "loop",
            _ if !step.comms.is_empty() => "collective",
            _ => "task",
        };
        lock(&self.spans).push(Span { name: step.name.clone(), category, track, ends });
        outcome
    }

    /// All steps must be done. A place is a process there, and each of its threads or streams a thread.
    pub(crate) fn json(&self) -> Result<String> {
        let (origins, mut tracks, mut events) = (lock(&self.origins), Vec::new(), Vec::<Value>::new());
        let time = |moment: &Moment| match moment {
            Moment::Microseconds(time) => Ok(*time),
            Moment::OnGpu(gpu, event) => {
                event.since(&origins[gpu].0).map(|later| origins[gpu].1 + 1e3 * f64::from(later))
            }
        };
        for Span { name, category, track, ends: [start, end] } in &*lock(&self.spans) {
            let (place, pid, kind) = match track {
                Track::Thread(_) => (Place::Host, 1, "thread"),
                Track::Stream { gpu, .. } => (Place::Gpu(*gpu), 2 + gpu, "stream"),
            };
            let tid = 1 + tracks.iter().position(|known| known == track).unwrap_or(tracks.len());
            if tid > tracks.len() {
                tracks.push(track.clone());
                for (name, text) in [("process_name", place.to_string()), ("thread_name", kind.to_owned())] {
                    events.push(
                        json!({"ph": "M", "pid": pid, "tid": tid, "name": name, "args": {"name": text}}),
                    );
                }
            }
            let (start, end) = (time(start)?, time(end)?);
            events.push(json!({"ph": "X", "pid": pid, "tid": tid, "name": name, "cat": category, "ts": start, "dur": end - start}));
        }
        Ok(json!({"traceEvents": events}).to_string())
    }
}
