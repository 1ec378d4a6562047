//! The fused all-reduce and norm, and dispatch and combine.

use anyhow::{Context as _, Result, ensure};
use tutti::{Config, DType, ErrorKind, Memory, Placement};
use tutti_check::Rig;
use tutti_check::matrix::Matrix;
use tutti_check::serving::{
    Aliasing, Arena, Calls, Choices, ExpertsCase, Handle, NormCase, ServingCase, Shape,
};
use tutti_serving::raw::{Buffer, Combine, Dispatch, Norm, Phase};
use tutti_serving::{AllReduceNorm, Experts, Scaling};

use crate::failures::{error_of, expect, recover};
use crate::setups::Setup;

fn check(rig: &mut Rig, case: ServingCase) -> Result<()> {
    let wrong = case.count_wrong(rig).with_context(|| format!("{case:?}"))?;
    ensure!(wrong == 0, "rank {} has {wrong} wrong values after {case:?}", rig.ranks.start);
    Ok(())
}

fn norm(norm: NormCase, width: usize, tokens: usize) -> ServingCase {
    ServingCase::new(Shape::Norm(norm), DType::BF16, width, tokens)
}

fn experts(experts: ExpertsCase, width: usize, tokens: usize) -> ServingCase {
    ServingCase::new(Shape::Experts(experts), DType::BF16, width, tokens)
}

fn set_up(rig: &Rig, case: &ServingCase) -> Result<Handle> {
    rig.meet()?;
    Ok(case.set_up(&rig.comms[0], rig.on_gpu())?)
}

/// Sets up and loads a case of experts, for a test that makes their calls one by one.
fn load_experts(rig: &mut Rig, case: &ServingCase) -> Result<(Experts, Dispatch, Combine, Arena)> {
    match (set_up(rig, case)?, case.load_in(rig)?) {
        (Handle::Experts(experts), (Calls::Experts { dispatch, combine, .. }, arena)) => {
            Ok((experts, dispatch, combine, arena))
        }
        _ => unreachable!(),
    }
}

fn call(rig: &Rig, handle: &Handle, calls: &Calls) -> tutti::Result<()> {
    handle.call(&rig.comms[0], calls, rig.places[0].queue())
}

fn sample(rig: &mut Rig, setup: &Setup, matrix: Matrix) -> Result<()> {
    // Threads that meet on the host cannot each replay a graph.
    let graph = (setup.placement == Placement::Fused).then_some(false);
    let cases = Matrix { graph, ..matrix }.serving_cases(rig.size, rig.on_gpu(), setup.name);
    let mut wrong = Vec::new();
    tutti_check::serving::matrix::run(rig, &cases, |flags, count| {
        wrong.extend((count > 0).then(|| format!("{count} wrong values in {flags}")))
    })?;
    ensure!(cases.len() >= 12 && wrong.is_empty(), "{}", wrong.join("\n"));
    Ok(())
}

/// On the CPU it is a large one.
pub(crate) fn a_sample_of_all_types(rig: &mut Rig, setup: &Setup) -> Result<()> {
    sample(rig, setup, Matrix { full: !rig.on_gpu(), ..Matrix::default() })
}

pub(crate) fn a_sample(rig: &mut Rig, setup: &Setup) -> Result<()> {
    sample(rig, setup, Matrix { dtypes: vec![DType::BF16], ..Matrix::default() })
}

/// Among three or more GPUs, such rows take two shots.
pub(crate) fn wide_rows(rig: &mut Rig, setup: &Setup) -> Result<()> {
    let all = NormCase {
        has_bias: true,
        weight_offset: 1.0,
        scaling: Some(Scaling::Group),
        aliasing: Aliasing::InPlace,
        ..NormCase::USUAL
    };
    check(rig, norm(NormCase::USUAL, 8192, 2))?;
    check(rig, ServingCase { is_misaligned: true, ..norm(all, 8191, 1) })?;
    check(
        rig,
        ServingCase { dtype: DType::F32, ..norm(NormCase { scaling: Some(Scaling::Row), ..all }, 32_768, 1) },
    )?;
    check(rig, experts(ExpertsCase { quantizes: true, ..ExpertsCase::usual(2 * rig.size, 2) }, 7168, 2))?;
    check(rig, experts(ExpertsCase::usual(rig.size, 1), 32_768, 1))?;
    let Handle::Norm(handle) = set_up(rig, &norm(all, 8192, 1))? else { unreachable!() };
    let can_fuse =
        matches!(setup.placement()?, Placement::OwnGpu | Placement::SideBySide) && setup.has_peer_access();
    // A stand-in is too small for a row's block and a header's, for each of eight ranks.
    let has_room = !tutti_check::cuda::is_stand_in() || rig.size < 8;
    ensure!(
        !has_room || (handle.fused_tokens() > 0) == (can_fuse && !setup.spans_hosts()),
        "{} tokens are fused",
        handle.fused_tokens()
    );
    Ok(())
}

/// It compares what the calls have written, and does not ask the reference.
pub(crate) fn a_token_has_the_same_bits_in_any_batch(rig: &mut Rig, _: &Setup) -> Result<()> {
    const KEY: u64 = 4096;
    const WIDTH: usize = 136;
    let many = if tutti_check::cuda::is_stand_in() { 70 } else { 2048 };
    let quantized = NormCase { scaling: Some(Scaling::Row), ..NormCase::USUAL };
    // Each call has its experts elsewhere.
    let shapes: [&dyn Fn(usize) -> Shape; 2] = [&|_| Shape::Norm(quantized), &|place| {
        Shape::Experts(ExpertsCase::usual(rig.size * (3 + place % 4), 3))
    }];
    let batches = [(1, 0), (7, 0), (7, 6), (many, 33), (many, many - 1)];
    for cases in shapes.map(|shape| {
        batches.map(|(tokens, place)| (place, ServingCase::new(shape(place), DType::BF16, WIDTH, tokens)))
    }) {
        let mut rows = Vec::new();
        for (place, case) in cases {
            let case = ServingCase { seed: KEY - place as u64, ..case };
            let (handle, (calls, arena)) = (set_up(rig, &case)?, case.load_in(rig)?);
            rig.make_with(false, || Ok(call(rig, &handle, &calls)?))?;
            ensure!(arena.count_wrong(&mut rig.places[0])? == 0, "{case:?} is wrong");
            rows.push(arena.found(&mut rig.places[0], "output")?[2 * WIDTH * place..][..2 * WIDTH].to_vec());
        }
        ensure!(
            rows[0].len() == 2 * WIDTH && rows.iter().all(|row| *row == rows[0]),
            "the token's bits differ"
        );
    }
    Ok(())
}

pub(crate) fn ranks_may_be_empty_or_have_all_rows(rig: &mut Rig, _: &Setup) -> Result<()> {
    for (choices, tokens) in [(Choices::Ragged, 70), (Choices::OneExpert, 9), (Choices::Even, 0)] {
        check(
            rig,
            experts(ExpertsCase { choices, alignment: 4, ..ExpertsCase::usual(2 * rig.size, 8) }, 24, tokens),
        )?;
    }
    Ok(())
}

/// The second rank has no tokens, so it makes its calls in one launch of few blocks, each of which gets more rows than it has threads.
pub(crate) fn a_rank_sorts_many_rows_for_many_experts(rig: &mut Rig, _: &Setup) -> Result<()> {
    let tokens = if tutti_check::cuda::is_stand_in() { 48 } else { 2048 };
    for local_experts in [129, 1024] {
        let usual = ExpertsCase::usual(local_experts * rig.size, 32);
        check(rig, experts(ExpertsCase { choices: Choices::Ragged, alignment: 2, ..usual }, 8, tokens))?;
    }
    Ok(())
}

/// A graph has an odd number of exchanges, so its replays use both halves of an inbox.
pub(crate) fn a_graph_is_replayed_on_new_data(rig: &mut Rig, _: &Setup) -> Result<()> {
    let ragged =
        ExpertsCase { choices: Choices::Ragged, is_split: true, ..ExpertsCase::usual(2 * rig.size, 3) };
    for case in [norm(NormCase::USUAL, 300, 1), experts(ragged, 300, 5)] {
        let (handle, (calls, _)) = (set_up(rig, &case)?, case.load_in(rig)?);
        let graphs = rig.capture(|| {
            if let (Handle::Experts(experts), Calls::Experts { dispatch, .. }) = (&handle, &calls) {
                // SAFETY: the buffers are spans.
                unsafe { experts.dispatch(&rig.comms[0], dispatch, Phase::Both, rig.places[0].queue()) }?;
            }
            Ok(call(rig, &handle, &calls)?)
        })?;
        for seed in [100, 200, 300] {
            let (_, arena) = ServingCase { seed, ..case }.load_in(rig)?;
            rig.replay(&graphs)?;
            if seed == 200 {
                call(rig, &handle, &calls)?;
            }
            rig.finish()?;
            ensure!(arena.count_wrong(&mut rig.places[0])? == 0, "the replay of {case:?} is wrong");
            rig.meet()?;
        }
    }
    Ok(())
}

/// No rank waits between its calls, so fast ones write while slow ones still read.
pub(crate) fn calls_follow_each_other(rig: &mut Rig, _: &Setup) -> Result<()> {
    let whole = rig.arenas(tutti_check::Kind::Plain)?[0];
    for case in [norm(NormCase::USUAL, 300, 1), experts(ExpertsCase::usual(rig.size, 2), 300, 2)] {
        let (handle, room) = (set_up(rig, &case)?, case.room(rig.size).next_multiple_of(256));
        let load = |at: usize| {
            ServingCase { seed: 8 * at as u64, ..case }.load(
                rig.ranks.start,
                rig.size,
                &rig.places[0],
                whole.part(at * room, room),
            )
        };
        let loaded = (0..if rig.on_gpu() { 8 } else { 200 }).map(load).collect::<Result<Vec<_>>>()?;
        rig.meet()?;
        loaded.iter().try_for_each(|(calls, _)| call(rig, &handle, calls))?;
        rig.finish()?;
        for (_, arena) in &loaded {
            ensure!(arena.count_wrong(&mut rig.places[0])? == 0, "{case:?} is wrong");
        }
    }
    Ok(())
}

/// Runs a case that must fail on a new communicator, after `spoil` has changed its calls.
fn failure(rig: &mut Rig, case: ServingCase, spoil: impl Fn(Calls) -> Calls) -> Result<tutti::Error> {
    rig.connect(&Config::new())?;
    let (handle, (calls, arena)) = (set_up(rig, &case)?, case.load_in(rig)?);
    // A rank whose own part went well hears of it in a later call.
    let made = call(rig, &handle, &spoil(calls)).and_then(|()| call(rig, &handle, &calls));
    let error = error_of(rig, made)?;
    ensure!(arena.count_harmed(&mut rig.places[0])? == 0, "it wrote out of bounds before: {error}");
    if rig.on_gpu() && error.to_string().contains("`max_rows`") && rig.ranks.end == rig.size {
        // A grouped matrix product may follow on the stream.
        for (name, byte) in [("counts", 0), ("offsets", 0), ("origins", 0xff)] {
            ensure!(
                arena.found(&mut rig.places[0], name)?.iter().all(|found| *found == byte),
                "`{name}` is not cleared"
            );
        }
    }
    Ok(error)
}

pub(crate) fn bad_routing_names_the_rank(rig: &mut Rig, _: &Setup) -> Result<()> {
    let (usual, last, is_last) = (ExpertsCase::usual(rig.size, 2), rig.size - 1, rig.ranks.end == rig.size);
    let bad = |error, words: &str| {
        expect(&error, ErrorKind::InvalidArgument, last, &[&format!("rank {last} {words}")])
    };
    for id in [rig.size as i32, -2] {
        let case = experts(ExpertsCase { choices: Choices::Spoilt(last, id), ..usual }, 24, 3);
        bad(failure(rig, case, |calls| calls)?, &format!("chose expert {id} for its token 2"))?;
    }
    let crowded = ExpertsCase { choices: Choices::OneExpert, max_rows: Some(5), ..usual };
    bad(
        failure(rig, experts(crowded, 24, 3), |calls| calls)?,
        &format!("is to get {} rows for its experts, but `max_rows` is 5", 6 * rig.size),
    )?;
    let one_more =
        experts(ExpertsCase { spare_tokens: -isize::from(is_last), ..usual }, 24, 3 + usize::from(is_last));
    bad(failure(rig, one_more, |calls| calls)?, "has 4 tokens for a dispatch, but `max_tokens` is 3")?;

    // The combine is told of a choice that the dispatch did not have.
    let none = experts(ExpertsCase { choices: Choices::Spoilt(last, -1), ..usual }, 24, 3);
    let forget = |calls| match calls {
        Calls::Experts { dispatch, combine, is_split } if is_last => {
            Calls::Experts { dispatch, combine: Combine { ids: combine.weights, ..combine }, is_split }
        }
        calls => calls,
    };
    bad(failure(rig, none, forget)?, "got no result from expert")?;
    recover(rig, &Config::new())
}

pub(crate) fn a_replay_between_two_halves_is_an_error(rig: &mut Rig, _: &Setup) -> Result<()> {
    let case = experts(ExpertsCase::usual(rig.size, 2), 24, 3);
    let (handle, (calls, _)) = (set_up(rig, &case)?, case.load_in(rig)?);
    let (Handle::Experts(experts), Calls::Experts { dispatch, .. }) = (&handle, &calls) else {
        unreachable!()
    };
    let graphs = rig.capture(|| Ok(call(rig, &handle, &calls)?))?;
    if rig.ranks.start == 1 {
        // SAFETY: the buffers are spans.
        unsafe { experts.dispatch(&rig.comms[0], dispatch, Phase::Send, rig.places[0].queue()) }?;
    }
    rig.replay(&graphs)?;
    expect(
        &error_of(rig, Ok(()))?,
        ErrorKind::InvalidArgument,
        1,
        &["rank 1 sends to its experts before it has received"],
    )?;
    recover(rig, &Config::new())
}

pub(crate) fn a_replay_of_a_second_half_alone_is_an_error(rig: &mut Rig, _: &Setup) -> Result<()> {
    // The first takes one launch, and the second several.
    for tokens in [1, 70] {
        rig.connect(&Config::new())?;
        let case = experts(ExpertsCase::usual(rig.size, 2), 24, tokens);
        let (experts, dispatch, combine, _) = load_experts(rig, &case)?;
        let (comm, queue) = (&rig.comms[0], rig.places[0].queue());
        // SAFETY: the buffers are spans.
        unsafe {
            experts.dispatch(comm, &dispatch, Phase::Send, queue)?;
            let graphs = rig.capture(|| Ok(experts.dispatch(comm, &dispatch, Phase::Receive, queue)?))?;
            rig.replay(&graphs)?;
            experts.combine(comm, &combine, Phase::Both, queue)?;
            rig.finish().and_then(|()| rig.meet())?;
            if rig.ranks.start == 0 {
                experts.dispatch(comm, &dispatch, Phase::Send, queue)?;
            }
            rig.meet().and_then(|()| rig.replay(&graphs))?;
        }
        let words = "rank 1 receives from its experts, but has sent nothing";
        expect(&error_of(rig, Ok(()))?, ErrorKind::InvalidArgument, 1, &[words])?;
    }
    recover(rig, &Config::new())
}

pub(crate) fn unlike_calls_are_a_mismatch(rig: &mut Rig, _: &Setup) -> Result<()> {
    let (last, is_last) = (rig.size - 1, rig.ranks.end == rig.size);
    // One of these counts may be fused, and the other not.
    for tokens in [2, 99] {
        let error = failure(rig, norm(NormCase::USUAL, 24, if is_last { tokens } else { 1 }), |calls| calls)?;
        expect(
            &error,
            ErrorKind::Mismatch,
            last,
            &[&format!("bf16 x {}) in all_reduce_norm", 24 * tokens), "of width 24"],
        )?;
    }
    let error = failure(
        rig,
        experts(ExpertsCase { quantizes: is_last, ..ExpertsCase::usual(rig.size, 2) }, 24, 3),
        |calls| calls,
    )?;
    expect(&error, ErrorKind::Mismatch, last, &["dispatch of experts"])?;

    rig.connect(&Config::new())?;
    let error =
        set_up(rig, &norm(NormCase::USUAL, 24 + usize::from(is_last), 1)).err().context("it was set up")?;
    expect(&error.downcast()?, ErrorKind::Mismatch, last, &["bf16 x 25", "bf16 x 24"])?;
    recover(rig, &Config::new())
}

pub(crate) fn bad_arguments_write_nothing(rig: &mut Rig, _: &Setup) -> Result<()> {
    let refused = |made: tutti::Result<()>, words: &str| {
        let error = made.err().with_context(|| format!("nothing was refused for: {words}"))?;
        ensure!(
            error.kind() == ErrorKind::InvalidArgument
                && !error.is_fatal()
                && error.to_string().contains(words),
            "{error}"
        );
        Ok(())
    };
    let comm = &rig.comms[0];
    refused(AllReduceNorm::new(comm, 32_769, DType::F32, Memory::Host).map(drop), "`width` is 32769")?;
    refused(AllReduceNorm::new(comm, 8, DType::F64, Memory::Host).map(drop), "not of f64")?;
    refused(
        experts(ExpertsCase::usual(3, 2), 8, 1).set_up(comm, false).map(drop),
        "2 ranks cannot share 3 experts",
    )?;

    let case = norm(NormCase::USUAL, 24, 2);
    let (handle, (Calls::Norm(good), arena)) = (set_up(rig, &case)?, case.load_in(rig)?) else {
        unreachable!()
    };
    let mut bad = vec![
        (Norm { output: good.residual, ..good }, "`residual` and `output` overlap"),
        (Norm { new_residual: good.output, ..good }, "`output` and `new_residual` overlap"),
        (Norm { weight: good.input, ..good }, "`weight` has 48 elements; give it 24"),
        (Norm { input: Buffer::default(), ..good }, "`input` is missing"),
        (
            Norm { bias: Buffer::unchecked(std::ptr::without_provenance::<u8>(4097)), ..good },
            "`bias` is not aligned",
        ),
        (Norm { epsilon: f32::NAN, ..good }, "`epsilon` is NaN"),
        (Norm { tokens: usize::MAX, ..good }, "too many"),
    ];
    let on_host = [0u16; 24];
    bad.extend(
        rig.on_gpu()
            .then(|| (Norm { bias: Buffer::unchecked(on_host.as_ptr()), ..good }, "is not GPU memory")),
    );
    bad.into_iter().try_for_each(|(bad, words)| refused(call(rig, &handle, &Calls::Norm(bad)), words))?;
    refused(
        handle.call(rig.team.0.context("no team")?, &Calls::Norm(good), rig.places[0].queue()),
        "another communicator",
    )?;
    rig.finish()?;
    ensure!(arena.count_touched(&mut rig.places[0])? == 0);

    let case = experts(ExpertsCase::usual(2, 2), 24, 2);
    let (handle, dispatch, combine, arena) = load_experts(rig, &case)?;
    let (comm, queue) = (&rig.comms[0], rig.places[0].queue());
    // SAFETY: the buffers are spans.
    unsafe {
        refused(handle.dispatch(comm, &dispatch, Phase::Receive, queue), "nothing has been sent")?;
        refused(
            handle.dispatch(comm, &Dispatch { origins: dispatch.counts, ..dispatch }, Phase::Both, queue),
            "`origins` has 1 elements",
        )?;
        handle.dispatch(comm, &dispatch, Phase::Send, queue)?;
        refused(
            handle.combine(comm, &combine, Phase::Both, queue),
            "the dispatch that has been sent must be received first",
        )?;
        handle.dispatch(comm, &dispatch, Phase::Receive, queue)?;
        handle.combine(comm, &combine, Phase::Both, queue)?;
    }
    rig.finish()?;
    ensure!(arena.count_wrong(&mut rig.places[0])? == 0);
    Ok(())
}
