//! Single calls give the reference's bits.

use anyhow::{Result, ensure};
use clap::ValueEnum;
use tutti::{Config, DType, Op, Placement, Protocol};
use tutti_check::matrix::{self, Matrix};
use tutti_check::memory::Buffers;
use tutti_check::tile::{GUARD, PERIOD};
use tutti_check::{Case, Collective, Kind, Pattern, Rig, Scope, Variant};
use tutti_reference::{awkward, decode, encode, random};

use crate::sequences::dawdle;
use crate::setups::{Layout, Setup};
use tutti_check::hip::is_amd;

/// Runs `body` once for each protocol, or just once where calls are fused and have none. It gets the one to expect.
pub(crate) fn in_each_protocol(
    rig: &mut Rig,
    setup: &Setup,
    body: impl Fn(&mut Rig, Protocol) -> Result<()>,
) -> Result<()> {
    let protocols = if setup.placement()? == Placement::Fused { &[Protocol::Direct] } else { Protocol::ALL };
    let is_offered = |protocol: &&Protocol| **protocol != Protocol::Direct || !setup.gpu || !is_amd();
    protocols.iter().filter(is_offered).try_for_each(|&protocol| {
        rig.connect(&Config::new().protocol(protocol))?;
        body(
            rig,
            if setup.spans_hosts() && protocol == Protocol::Inline { Protocol::Staged } else { protocol },
        )
    })
}

/// A sum on buffers that can go direct.
fn reachable(dtype: DType, count: usize) -> Case {
    Case { kind: Kind::Symmetric, ..Case::sum(dtype, count) }
}

/// What `tutti check` runs by default.
pub(crate) fn the_matrix(rig: &mut Rig, setup: &Setup) -> Result<()> {
    let graph = (setup.layout == Layout::Threads && !setup.has_queues()).then_some(false);
    // Users' kernels wait for each other only with a queue for each, and a heap needs peer access.
    let has_heap = !rig.on_gpu() || setup.has_peer_access() && graph.is_none() && !is_amd();
    let callers = if setup.layout != Layout::Group && has_heap { Scope::value_variants() } else { &[] };
    let cases = Matrix { graph, ..Matrix::default() }.cases(rig.size, rig.on_gpu(), callers, setup.name);
    ensure!(
        cases.iter().all(|(_, cases)| cases.len() >= Collective::two_sided().len()),
        "too few cases were drawn"
    );
    matrix::run(rig, &cases, |flags, wrong| assert_eq!(wrong, 0, "{flags}"))
}

/// The matrix's buffers are too small to be streamed, or to take many steps on a GPU.
pub(crate) fn every_collective_at_length(rig: &mut Rig, setup: &Setup) -> Result<()> {
    in_each_protocol(rig, setup, |rig, protocol| {
        for (turn, &collective) in Collective::two_sided().iter().enumerate() {
            let shards = collective.most_shards(rig.size);
            let is_even = Collective::even().contains(&collective);
            let count = if protocol == Protocol::Inline {
                if is_even { 20_000 } else { 50 }
            } else {
                5_000_004 / shards
            };
            let (in_place, root) = (collective.can_be_in_place() && (turn + rig.size) % 2 == 0, rig.size - 2);
            let case =
                Case { collective, in_place, root, pattern: Pattern::Skewed, ..reachable(DType::F32, count) };
            let route = rig.check(case)?;
            // These cannot be inline, or are not known to be, or always are, or are wherever a rank's shard is empty.
            let is_free = protocol == Protocol::Inline
                && matches!(collective, Collective::ReduceScatterV | Collective::AllToAllCounted)
                || matches!(collective, Collective::Barrier | Collective::GatherV | Collective::ScatterV);
            let cannot_be_direct = collective.is_scan() && route.placement != Placement::Fused
                || setup.spans_hosts() && !is_even;
            let is_free = is_free || setup.spans_hosts() && collective == Collective::SendReceive;
            let protocol =
                if cannot_be_direct && protocol == Protocol::Direct { Protocol::Staged } else { protocol };
            assert!(is_free || route.protocol == protocol, "{route:?} for {case:?}");
        }
        Ok(())
    })
}

/// These take many steps, and change what a step holds.
pub(crate) fn every_variant_at_length(rig: &mut Rig, _: &Setup) -> Result<()> {
    for (turn, &variant) in Variant::value_variants().iter().enumerate() {
        let dtype = if variant == Variant::Custom { DType::F32 } else { DType::BF16 };
        for (collective, kind) in [
            (Collective::AllReduce, Kind::Plain),
            (Collective::ReduceScatterV, Kind::Mixed),
            (Collective::Reduce, Kind::Symmetric),
        ] {
            let count = (5_000_000 + turn) / collective.most_shards(rig.size);
            rig.check(Case {
                collective,
                kind,
                variant,
                pattern: Pattern::Skewed,
                ..Case::sum(dtype, count)
            })?;
        }
    }
    Ok(())
}

pub(crate) fn every_type_and_operator(rig: &mut Rig, setup: &Setup) -> Result<()> {
    in_each_protocol(rig, setup, |rig, protocol| {
        for (&dtype, &op) in DType::ALL.iter().flat_map(|dtype| dtype.ops().iter().map(move |op| (dtype, op)))
        {
            let (case, seed) = (Case { op, ..reachable(dtype, PERIOD) }, rig.next_seed());
            let half = PERIOD / 2;
            let tile = |rank, _| {
                [random(dtype, op, seed, rank, half), awkward(dtype, seed, rank, PERIOD - half)].concat()
            };
            for &variant in Variant::value_variants().iter().filter(|variant| variant.takes(dtype, op)) {
                let can_inline = matches!(variant, Variant::Plain | Variant::Custom)
                    && !matches!(dtype, DType::Bool | DType::F8E4M3Fnuz | DType::F8E5M2Fnuz);
                let is_staged = protocol == Protocol::Inline && !can_inline
                    || setup.spans_hosts()
                        && matches!(variant, Variant::Premultiplied | Variant::PremultipliedBy);
                let expected = if is_staged { Protocol::Staged } else { protocol };
                let trial = rig.load_with(Case { variant, ..case }, tile)?;
                assert_eq!(rig.run(&trial)?.protocol, expected, "{:?}", trial.case);
            }
        }
        Ok(())
    })
}

/// Sizes on both sides of the table's limits, with each kind of buffer, in place or not, in a graph or not.
pub(crate) fn every_route(rig: &mut Rig, setup: &Setup) -> Result<()> {
    let placement = setup.placement()?;
    let sweep = |rig: &mut Rig, forced: Option<Protocol>| {
        let counts = [0, 1, 9, 257, 1025, 8191, 40_000, 262_144, 700_001, 2_400_011];
        let kinds = [Kind::Plain, Kind::Symmetric, Kind::Mixed];
        for (turn, (count, kind)) in
            counts.into_iter().flat_map(|count| kinds.map(|kind| (count, kind))).enumerate()
        {
            let graph =
                rig.on_gpu() && turn % 4 < 2 && (setup.layout != Layout::Threads || setup.has_queues());
            let case = Case { kind, graph, in_place: turn % 2 == 1, ..Case::sum(DType::F32, count) };
            let route = rig.check(case)?;
            ensure!(graph || route.placement == placement, "{route:?} for {case:?}");
            let can_go_direct = setup.has_peer_access()
                && (setup.layout != Layout::Processes || kind == Kind::Symmetric || rig.size == 1);
            let is_mapped = graph && setup.maps_buffers()?;
            let expected = match forced {
                _ if route.placement == Placement::Fused => Protocol::Direct,
                Some(Protocol::Inline) if case.shard_bytes() <= 160_000 => Protocol::Inline,
                Some(Protocol::Direct)
                    if count > 0 && (can_go_direct || is_mapped && kind == Kind::Plain) =>
                {
                    Protocol::Direct
                }
                Some(Protocol::Direct | Protocol::Staged) if count > 0 => Protocol::Staged,
                _ => continue,
            };
            ensure!(route.protocol == expected, "{route:?} for {case:?}");
        }
        Ok(())
    };
    sweep(rig, None)?;
    let limit = match placement {
        Placement::Turns => 160 << 20,
        Placement::OwnGpu => 64 << 20,
        _ => 32 << 20,
    };
    ensure!(rig.comms[0].scratch_bytes() <= limit, "{} bytes of scratch", rig.comms[0].scratch_bytes());
    in_each_protocol(rig, setup, |rig, protocol| sweep(rig, Some(protocol)))
}

pub(crate) fn many_ranks(rig: &mut Rig, setup: &Setup) -> Result<()> {
    for (count, kind) in
        [(3, Kind::Plain), (1000, Kind::Plain), (100_003, Kind::Plain), (100_003, Kind::Symmetric)]
    {
        rig.check(Case { kind, ..Case::sum(DType::F32, count) })?;
        rig.check(Case { kind, op: Op::Average, in_place: true, ..Case::sum(DType::BF16, count) })?;
        for variant in [Variant::Premultiplied, Variant::ToF32] {
            rig.check(Case { kind, variant, ..Case::sum(DType::BF16, count) })?;
        }
    }
    for &collective in Collective::two_sided() {
        // So many threads' own kernels cannot all have a hardware queue.
        if collective == Collective::SendReceive && setup.name == "gpu::colocated" {
            continue;
        }
        for (count, kind) in [(3, Kind::Plain), (1001, Kind::Plain), (1001, Kind::Symmetric)] {
            rig.check(Case {
                collective,
                kind,
                root: 33,
                pattern: Pattern::Skewed,
                ..Case::sum(DType::F32, count)
            })?;
        }
    }
    Ok(())
}

pub(crate) fn any_alignment(rig: &mut Rig, setup: &Setup) -> Result<()> {
    const COUNTS: [usize; 3] = [1, 7, 4097];
    let fenced =
        rig.places.iter().map(|place| Ok([place.allocate_fenced(1 << 14)?, place.allocate_fenced(1 << 14)?]));
    let fenced = fenced.collect::<Result<Vec<_>>>()?;
    in_each_protocol(rig, setup, |rig, protocol| {
        for count in COUNTS {
            for skew in 0..8 {
                let dtype = if skew < 6 { DType::BF16 } else { [DType::U8, DType::F64][skew % 2] };
                let case = Case { skew: Some(skew), in_place: skew == 3, ..reachable(dtype, count) };
                assert_eq!(rig.check(case)?.protocol, protocol, "{case:?}");
            }
            let (case, seed) = (Case::sum(DType::BF16, count), rig.next_seed());
            let at_the_fence = fenced.iter().map(|spans| {
                let len = GUARD.len() + case.shard_bytes();
                let [input, output] = spans.map(|span| span.part(span.len() - len, len));
                Buffers { input, output }
            });
            let tile = |rank, _| random(case.dtype, case.op, seed, rank, count);
            let trial = rig.load_into(case, tile, at_the_fence.collect())?;
            rig.run(&trial)?;
        }
        rig.check(Case { skew: Some(1), ..reachable(DType::BF16, 1_000_001) }).map(drop)
    })
}

/// Runs a call in which element `i` of rank `r` is `columns[i][r]`, and returns the values that it gave.
fn reduce_columns(rig: &mut Rig, dtype: DType, op: Op, columns: &[Vec<f64>]) -> Result<Vec<f64>> {
    let tile = |rank: usize, _| columns.iter().flat_map(|column| encode(dtype, column[rank])).collect();
    let trial = rig.load_with(Case { op, ..reachable(dtype, columns.len()) }, tile)?;
    rig.run(&trial)?;
    Ok(trial.parts[0]
        .expected()
        .unwrap()
        .chunks(dtype.size())
        .map(|element| decode(dtype, element))
        .collect())
}

fn orders(values: &[f64]) -> Vec<Vec<f64>> {
    let starting_with = |first: usize| {
        let rest = [&values[..first], &values[first + 1..]].concat();
        orders(&rest).into_iter().map(move |order| [&[values[first]], &order[..]].concat())
    };
    if values.is_empty() { vec![Vec::new()] } else { (0..values.len()).flat_map(starting_with).collect() }
}

pub(crate) fn nan_wins_and_zeros_are_ordered(rig: &mut Rig, setup: &Setup) -> Result<()> {
    in_each_protocol(rig, setup, |rig, _| {
        for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
            for (op, zero) in [(Op::Min, -0f64), (Op::Max, 0.0)] {
                let with_nan = reduce_columns(rig, dtype, op, &orders(&[1.0, f64::NAN, 3.0, 4.0]))?;
                assert_eq!(with_nan.iter().filter(|value| value.is_nan()).count(), 24);
                let zeros = reduce_columns(rig, dtype, op, &orders(&[zero, -zero, -zero, -zero]))?;
                assert!(zeros.iter().all(|value| value.to_bits() == zero.to_bits()));
            }
        }
        Ok(())
    })
}

pub(crate) fn narrow_floats_round_once(rig: &mut Rig, setup: &Setup) -> Result<()> {
    let column = |holder| (0..8).map(|rank| if rank == holder { 256.0 } else { 1.0 }).collect();
    let columns: Vec<_> = (0..8).map(column).collect();
    in_each_protocol(rig, setup, |rig, _| {
        assert_eq!(reduce_columns(rig, DType::BF16, Op::Sum, &columns)?, [264.0; 8]);
        Ok(())
    })
}

pub(crate) fn bits_combine_and_integers_wrap(rig: &mut Rig, setup: &Setup) -> Result<()> {
    in_each_protocol(rig, setup, |rig, _| {
        for &dtype in
            DType::ALL.iter().filter(|dtype| dtype.ops().contains(&Op::Xor) && **dtype != DType::Bool)
        {
            for (op, result) in [(Op::And, 1.0), (Op::Or, 7.0), (Op::Xor, 1.0)] {
                assert_eq!(reduce_columns(rig, dtype, op, &[vec![3.0, 5.0, 7.0]])?, [result]);
            }
        }
        for count in [1, 8, 65] {
            let sums = reduce_columns(rig, DType::I16, Op::Sum, &vec![vec![16_384.0, 16_384.0, 0.0]; count])?;
            assert_eq!(sums, vec![-32_768.0; count]);
        }
        Ok(())
    })
}

/// Every row of every call holds the same inputs, in every set-up, and must give the same reference's bits.
pub(crate) fn a_row_has_the_same_bits_anywhere(rig: &mut Rig, _: &Setup) -> Result<()> {
    const WIDTH: usize = 5120;
    for run in 0..100 {
        let rows = if run % 25 == 0 { [1664, 2048][run % 2] } else { [1, 7][run % 2] };
        let kind = if run < 50 { Kind::Plain } else { Kind::Symmetric };
        let case = Case { kind, ..Case::sum(DType::BF16, rows * WIDTH) };
        let trial = rig.load_with(case, |rank, _| random(DType::BF16, Op::Sum, 12, rank, WIDTH))?;
        dawdle(rig, run);
        rig.run(&trial)?;
    }
    Ok(())
}

pub(crate) fn counts_have_64_bits(rig: &mut Rig, setup: &Setup) -> Result<()> {
    let case = Case { in_place: true, ..Case::sum(DType::U8, (1 << 32) + 100_003) };
    rig.check(case)?;
    if setup.layout == Layout::Threads {
        rig.connect(&Config::new().protocol(Protocol::Staged))?;
        rig.check(case)?;
    }
    Ok(())
}
