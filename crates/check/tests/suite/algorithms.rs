//! The loops and the plans that only some sizes, types and links take.

use anyhow::{Result, ensure};
use tutti::{Config, DType, Op, Protocol};
use tutti_check::cuda::link_counts;
use tutti_check::tile::PERIOD;
use tutti_check::{Case, Collective, Kind, Rig};
use tutti_reference::{awkward, random};

use crate::setups::Setup;

/// Wide blocks have loops of their own for these, which leave what is less than a vector to the general one.
pub(crate) fn common_reductions_end_anywhere_in_a_tile(rig: &mut Rig, _: &Setup) -> Result<()> {
    for protocol in [Protocol::Staged, Protocol::Direct] {
        rig.connect(&Config::new().protocol(protocol))?;
        let reductions =
            [DType::F32, DType::BF16, DType::F16].map(|dtype| [Op::Sum, Op::Average].map(|op| (dtype, op)));
        for (turn, (dtype, op)) in reductions.into_iter().flatten().enumerate() {
            let count = [70_003, 4096, 33_000, 3, 140_001, 515][(turn + protocol as usize) % 6];
            let case = Case { op, kind: Kind::Symmetric, in_place: turn % 3 == 0, ..Case::sum(dtype, count) };
            let seed = rig.next_seed();
            let tile = |rank, _| {
                [random(dtype, op, seed, rank, PERIOD / 2), awkward(dtype, seed, rank, PERIOD - PERIOD / 2)]
                    .concat()
            };
            let trial = rig.load_with(case, tile)?;
            ensure!(rig.run(&trial)?.protocol == protocol, "{case:?}");
        }
        for collective in
            [Collective::AllGather, Collective::Broadcast, Collective::Reduce, Collective::Gather]
        {
            rig.check(Case { collective, root: 1, kind: Kind::Symmetric, ..Case::sum(DType::F32, 20_004) })?;
        }
    }
    Ok(())
}

/// These sizes are too large for one shot, and their slices are of whole packets. The calls take the rounds past their wrap, in both parities.
pub(crate) fn an_inline_all_reduce_takes_two_shots(rig: &mut Rig, _: &Setup) -> Result<()> {
    rig.connect(&Config::new())?;
    let reductions =
        [(DType::F32, Op::Sum), (DType::BF16, Op::Average), (DType::I64, Op::Max), (DType::F8E4M3, Op::Sum)];
    let mut trials = Vec::new();
    for (turn, (dtype, op)) in reductions.into_iter().enumerate() {
        let bytes = (((400 + 30 * turn) << 10) / rig.size + 200).next_multiple_of(8 * rig.size);
        let skew = (turn == 1).then_some(3);
        let case = Case { op, skew, in_place: turn == 3, ..Case::sum(dtype, bytes / dtype.size()) };
        ensure!(rig.check(Case { graph: turn == 2, ..case })?.protocol == Protocol::Inline, "{case:?}");
        if turn < 2 {
            trials.push(rig.load(case)?);
        }
    }
    let one_shot = rig.load(Case::sum(DType::F32, 10))?;
    for _ in 0..25 {
        rig.call_all(&[&trials[0], &one_shot, &trials[1]])?;
    }
    trials.iter().chain([&one_shot]).try_for_each(|trial| rig.verify(trial))
}

/// The bytes that a call stores from GPU 0 to GPU 1, and that GPU 1 loads from GPU 0.
fn traffic(rig: &mut Rig, case: Case) -> Result<(Protocol, u64, u64)> {
    let trial = rig.load(case)?;
    let (stored, loaded) = (link_counts(0, 1).stored, link_counts(1, 0).loaded);
    let protocol = rig.run(&trial)?.protocol;
    Ok((protocol, link_counts(0, 1).stored - stored, link_counts(1, 0).loaded - loaded))
}

/// An all-reduce needs a quarter of the message to cross each link twice, and an inline one as much again in flags.
pub(crate) fn four_gpus_send_no_more_than_they_must(rig: &mut Rig, _: &Setup) -> Result<()> {
    for (protocol, bytes, needed) in
        [(Protocol::Inline, 128 << 10, 128 << 10), (Protocol::Staged, 1 << 20, 512 << 10)]
    {
        rig.connect(&Config::new().protocol(protocol))?;
        let (taken, stored, loaded) = traffic(rig, Case::sum(DType::F32, bytes / 4))?;
        ensure!(
            taken == protocol && loaded == 0 && (needed..needed + 1024).contains(&stored),
            "{taken} stored {stored} and loaded {loaded} for {bytes}"
        );
    }
    Ok(())
}

/// No GPU sends a broadcast's message more than once, the root included.
pub(crate) fn a_broadcast_leaves_its_root_once(rig: &mut Rig, _: &Setup) -> Result<()> {
    const BYTES: u64 = 768 << 10;
    let crossed = |from, to| link_counts(from, to).stored + link_counts(to, from).loaded;
    let peers = |gpu| (0..4).filter(move |peer| *peer != gpu);
    let sent = || [0, 1, 2, 3].map(|gpu| peers(gpu).map(|peer| crossed(gpu, peer)).sum::<u64>());
    for (protocol, root) in [(Protocol::Staged, 1), (Protocol::Direct, 3)] {
        rig.connect(&Config::new().protocol(protocol))?;
        let case =
            Case { collective: Collective::Broadcast, root, ..Case::sum(DType::F32, BYTES as usize / 4) };
        let (trial, before) = (rig.load(case)?, sent());
        ensure!(rig.run(&trial)?.protocol == protocol);
        for (gpu, (after, before)) in sent().into_iter().zip(before).enumerate() {
            let bytes = after - before;
            ensure!(
                (BYTES..BYTES + 4096).contains(&bytes),
                "GPU {gpu} sent {bytes} of {BYTES} bytes in {protocol}"
            );
        }
    }
    Ok(())
}

/// Only a call that just writes its peers' buffers goes direct there.
pub(crate) fn nothing_is_loaded_over_pcie(rig: &mut Rig, _: &Setup) -> Result<()> {
    rig.connect(&Config::new())?;
    for &collective in Collective::two_sided() {
        let case = Case { collective, kind: Kind::Symmetric, ..Case::sum(DType::F32, 20_001) };
        let (protocol, _, loaded) = traffic(rig, case)?;
        ensure!(loaded == 0, "{collective:?} loaded {loaded} bytes");
        ensure!(
            collective != Collective::AllGather || protocol == Protocol::Direct,
            "an all-gather went {protocol}"
        );
    }
    Ok(())
}

/// More than two ranks would send all to all across it.
pub(crate) fn calls_avoid_a_host_bridge(rig: &mut Rig, _: &Setup) -> Result<()> {
    let trial = rig.load(Case { kind: Kind::Symmetric, ..Case::sum(DType::F32, 20_001) })?;
    let crossed = || [link_counts(0, 2), link_counts(3, 1)].map(|counts| counts.loaded + counts.stored);
    let before = crossed();
    ensure!(rig.run(&trial)?.protocol == Protocol::Staged && crossed() == before);
    Ok(())
}

/// The stand-in's switch adds in another order than the tree, so the bits tell which has reduced.
pub(crate) fn calls_on_windows_use_the_switch(rig: &mut Rig, setup: &Setup) -> Result<()> {
    let has_switch = !setup.variables.iter().any(|(_, machine)| machine.contains("bad_switch"));
    let symmetric = |dtype, count| Case { kind: Kind::Symmetric, ..Case::sum(dtype, count) };
    for is_asked in [false, true] {
        rig.connect(&Config::new().protocol(Protocol::Direct).multicast(is_asked))?;
        let tile = |rank: usize, _| [1e8f32, -1e8, 1.0, 0.0][rank].to_ne_bytes().repeat(PERIOD);
        let trial = rig.load_with(symmetric(DType::F32, 4096), tile)?;
        rig.make(&trial)?;
        let wrong = rig.count_wrong(&trial, true)?;
        ensure!((wrong > 0) == (is_asked && has_switch), "{wrong} sums are not the tree's");
    }
    for (turn, &collective) in Collective::even().iter().enumerate() {
        let dtype = [DType::F32, DType::BF16, DType::F16][turn % 3];
        let exact = |rank: usize, shard: usize| {
            (0..PERIOD)
                .flat_map(|at| tutti_reference::encode(dtype, ((at + 3 * rank + shard) % 13) as f64))
                .collect()
        };
        let case = Case { collective, root: 1, ..symmetric(dtype, 9000) };
        let in_place = collective.can_be_in_place();
        for case in
            [case, Case { in_place, count: 9003, graph: true, ..case }, Case { skew: Some(1), ..case }]
        {
            let trial = rig.load_with(case, exact)?;
            let stored = link_counts(0, 1).stored;
            ensure!(rig.run(&trial)?.protocol == Protocol::Direct);
            let spreads =
                matches!(collective, Collective::AllReduce | Collective::AllGather | Collective::Broadcast);
            let is_spared = link_counts(0, 1).stored - stored < 1024;
            ensure!(
                is_spared || !(spreads && has_switch && case.count == 9000 && case.skew.is_none()),
                "{case:?}"
            );
        }
    }
    Ok(())
}

/// They end within a tile, and take several rounds where they are staged.
pub(crate) fn long_transfers_take_wide_blocks(rig: &mut Rig, _: &Setup) -> Result<()> {
    for protocol in [Protocol::Staged, Protocol::Direct] {
        rig.connect(&Config::new().protocol(protocol))?;
        for collective in [Collective::SendReceive, Collective::AllToAllV] {
            let route = rig.check(Case { collective, ..Case::sum(DType::U8, (5 << 20) + 4099) })?;
            ensure!(route.protocol == protocol, "{collective:?} went {}", route.protocol);
        }
    }
    Ok(())
}
