//! Sends that do not wait for their receives, sends that do, and ranks that wait for each other.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tutti::raw::Call;
use tutti::{Config, DType, ErrorKind};
use tutti_check::{Case, Collective, Rig, Trial};

use crate::failures::{error_of, recover};
use crate::setups::Setup;

const LIMIT: usize = 64 << 10;

fn ring(bytes: usize) -> Case {
    Case { collective: Collective::SendReceive, skew: Some(bytes % 3), ..Case::sum(DType::U8, bytes) }
}

/// The send and the receive of a ring's trial, cut into parts of so many bytes.
fn parts(rig: &Rig, trial: &Trial, bytes: usize) -> Vec<[Call<'static>; 2]> {
    let ([to, from], buffers) =
        (trial.case.neighbours(rig.ranks.start, rig.size), trial.parts[0].arguments.buffers);
    let part = |start: usize| {
        let len = bytes.min(trial.case.count - start);
        let [input, output] = [buffers.input, buffers.output].map(|buffer| buffer.part(start, len).address());
        [Call::send(input, len, DType::U8, to), Call::receive(output, len, DType::U8, from)]
    };
    (0..trial.case.count).step_by(bytes).map(part).collect()
}

/// Makes the sends of such parts, or their receives, one at a time.
fn make(rig: &Rig, parts: &[[Call<'_>; 2]], side: usize) -> Result<()> {
    // SAFETY: the parts lie in a trial's buffers, which are read only after waiting.
    Ok(parts.iter().try_for_each(|part| unsafe { rig.submit(|_| part[side]) })?)
}

/// All sends are complete before any receive begins. The rings are lapped, and entered at odd places.
pub(crate) fn small_sends_complete_alone(rig: &mut Rig, _: &Setup) -> Result<()> {
    let smallest = if rig.on_gpu() { (400, 9) } else { (LIMIT, 8) };
    for (total, bytes) in
        [(8, 8), (LIMIT, LIMIT), smallest, (LIMIT, 1025), (LIMIT - 1, LIMIT), (LIMIT, 20_001), (LIMIT, 1024)]
    {
        let trial = rig.load(ring(total))?;
        let parts = parts(rig, &trial, bytes);
        make(rig, &parts, 0)?;
        rig.meet()?;
        make(rig, &parts, 1)?;
        rig.verify(&trial)?;
    }
    Ok(())
}

pub(crate) fn small_sends_may_cross_in_graphs(rig: &mut Rig, _: &Setup) -> Result<()> {
    let trial = rig.load(ring(LIMIT))?;
    let parts = parts(rig, &trial, 30_001);
    let graphs = rig.capture(|| make(rig, &parts, 0).and_then(|()| make(rig, &parts, 1)))?;
    for _ in 0..12 {
        trial.parts[0].write(&rig.places[0])?;
        rig.replay(&graphs)?;
        rig.verify(&trial)?;
    }
    Ok(())
}

/// Far more than fits is sent to a late rank, in small and large messages by turns.
pub(crate) fn a_sender_is_held_back_by_a_late_receiver(rig: &mut Rig, _: &Setup) -> Result<()> {
    let sizes = [(600_000, 1000), (200_000, 100_000), (2_000_000, 50_000)];
    let trials = sizes.map(|(total, _)| rig.load(ring(total))).into_iter().collect::<Result<Vec<_>>>()?;
    let parts =
        Vec::from_iter(trials.iter().zip(sizes).flat_map(|(trial, (_, bytes))| parts(rig, trial, bytes)));
    for sender in 0..2 {
        if rig.ranks.start != sender {
            std::thread::sleep(Duration::from_millis(200));
        }
        make(rig, &parts, usize::from(rig.ranks.start != sender))?;
    }
    trials.iter().try_for_each(|trial| rig.verify(trial))
}

pub(crate) fn a_message_outlives_its_sender(rig: &mut Rig, _: &Setup) -> Result<()> {
    let trial = rig.load(ring(LIMIT))?;
    let parts = parts(rig, &trial, 10_000);
    make(rig, &parts, 0)?;
    rig.finish()?;
    rig.meet()?;
    if rig.ranks.start == 0 {
        rig.comms.clear();
    }
    rig.meet()?;
    if rig.ranks.start == 1 {
        make(rig, &parts, 1)?;
        rig.verify(&trial)?;
    }
    recover(rig, &Config::new())
}

pub(crate) fn a_synchronous_send_waits_for_its_receive(rig: &mut Rig, _: &Setup) -> Result<()> {
    for bytes in [1, 5000] {
        let trial = rig.load(ring(bytes))?;
        let parts = [parts(rig, &trial, bytes)[0]].map(|[send, receive]| [send.synchronous(), receive]);
        let mut times = [0.0; 2];
        for sender in 0..2 {
            let side = usize::from(rig.ranks.start != sender);
            if side == 1 {
                std::thread::sleep(Duration::from_millis(100));
                times[1] = tutti_check::host_seconds();
            }
            make(rig, &parts, side)?;
            rig.finish()?;
            if side == 0 {
                times[0] = tutti_check::host_seconds();
            }
        }
        let [sent, asked] = times.map(|seconds| (seconds * 1e6) as u64);
        let other_asked = rig.team.sum(asked)? - asked;
        ensure!(sent > other_asked, "the send was over before its receive began");
        rig.verify(&trial)?;
    }
    Ok(())
}

/// The send is over before its receive finds it too long or too short.
pub(crate) fn a_sender_hears_of_a_mismatch_later(rig: &mut Rig, _: &Setup) -> Result<()> {
    for expected in [7, 5000, 900_000] {
        rig.connect(&Config::new())?;
        let trial = rig.load(ring(900_000))?;
        let (sent, received) = (parts(rig, &trial, 8), parts(rig, &trial, expected));
        if rig.ranks.start == 0 {
            make(rig, &sent[..1], 0)?;
            rig.finish()?;
        }
        rig.meet()?;
        let error = match rig.ranks.start {
            0 => rig.meet().map(|()| rig.comms[0].barrier())?.err(),
            _ => {
                // SAFETY: the part lies in the trial's buffers.
                Some(error_of(rig, unsafe { rig.submit(|_| received[0][1]) })?).filter(|_| rig.meet().is_ok())
            }
        };
        let words = format!("rank 0 sends u8 x 8 to rank 1, but rank 1 expects u8 x {expected}");
        ensure!(error.as_ref().is_some_and(|error| error.to_string().contains(&words)), "it was {error:?}");
        rig.verify_untouched(&trial)?;
    }
    recover(rig, &Config::new())
}

/// Each rank of a ring sends too much to go ahead, before it receives. The timeout is far off.
pub(crate) fn a_deadlock_is_named(rig: &mut Rig, _: &Setup) -> Result<()> {
    rig.connect(&Config::new().timeout(Duration::from_secs(100)))?;
    let trial = rig.load(ring(LIMIT + 1))?;
    let (send, start) = (parts(rig, &trial, LIMIT + 1)[0][0], Instant::now());
    // SAFETY: the buffer is the trial's.
    let error = error_of(rig, unsafe { rig.submit(|_| send) })?;
    let says = |words: &str| error.to_string().contains(words);
    ensure!(
        (error.kind(), error.ranks()) == (ErrorKind::InvalidUsage, &[0, 1, 2][..])
            && ["deadlock", "which waits in", "wait for each other", "`send_receive`"].into_iter().all(says),
        "after {:?} it was {error:?}",
        start.elapsed()
    );
    recover(rig, &Config::new())
}
