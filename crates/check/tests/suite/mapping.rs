//! Direct calls between processes on ordinary buffers, which peers map for as long as a graph or a registration lives.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use tutti::raw::{Shareable, deregister_segment, register_segment};
use tutti::{Config, DType, Protocol};
use tutti_check::cuda::{Graph, VIRTUAL_ALLOCATION};
use tutti_check::memory::{Buffers, Span};
use tutti_check::{Case, Collective, Kind, Rig, Trial};

use crate::setups::Setup;

const ROOM: usize = 256 << 10;

fn sum() -> Case {
    Case::sum(DType::F32, 5003)
}

/// A shorter send would be eager, and so never direct.
fn large(collective: Collective) -> Case {
    let case = Case { collective, ..sum() };
    if collective == Collective::SendReceive { Case { count: 20_003, ..case } } else { case }
}

/// Returns the protocol of calls on buffers whose lifetime is known.
fn connect(rig: &mut Rig, setup: &Setup) -> Result<Protocol> {
    rig.connect(&Config::new().protocol(Protocol::Direct))?;
    Ok(if setup.maps_buffers()? { Protocol::Direct } else { Protocol::Staged })
}

/// An input and an output. If they are virtual memory, each lies across two allocations.
fn allocate(rig: &Rig, kind: Kind) -> Result<[Span; 2]> {
    let allocate = || rig.places[0].allocate_as(kind, VIRTUAL_ALLOCATION + ROOM);
    let both = [allocate()?, allocate()?];
    rig.meet().map(|()| both)
}

fn load(rig: &mut Rig, case: Case, wholes: [Span; 2]) -> Result<Trial> {
    let start = VIRTUAL_ALLOCATION - 4096 * (1 + rig.ranks.start);
    let [input, output] = wholes.map(|whole| whole.part(start, ROOM));
    let buffers = Buffers { input, output: if case.in_place { input } else { output } };
    let seed = rig.next_seed();
    rig.load_into(case, |rank, shard| case.random_tile(seed << 8 | shard as u64, rank), vec![buffers])
}

fn capture(rig: &Rig, trial: &Trial) -> Result<Vec<Graph>> {
    rig.capture(|| Ok(rig.call_all(&[trial])?))
}

fn replay(rig: &mut Rig, graphs: &[Graph], trial: &Trial) -> Result<Protocol> {
    rig.replay(graphs).and_then(|()| rig.verify(trial)).and_then(|()| rig.meet())?;
    Ok(rig.comms[0].last_route().context("no route")?.protocol)
}

fn destroy(rig: &Rig, graphs: Vec<Graph>) -> Result<()> {
    graphs.into_iter().try_for_each(|graph| rig.places[0].stream()?.destroy(graph))
}

fn free(rig: &Rig, kind: Kind, wholes: [Span; 2]) -> Result<()> {
    // SAFETY: no call on them is in flight, and none follows.
    wholes
        .iter()
        .try_for_each(|whole| unsafe { rig.places[0].stream()?.free(kind, whole.address(), whole.len()) })
}

fn free_bytes(rig: &Rig) -> Result<usize> {
    rig.meet()?;
    let free = rig.places[0].stream()?.context.free_bytes()?;
    rig.meet().map(|()| free)
}

/// Repeats `holds` on all ranks until it does on all.
fn soon(rig: &mut Rig, what: &str, mut holds: impl FnMut(&mut Rig) -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while { rig.team }.any(!holds(rig)?)? {
        ensure!(start.elapsed() < Duration::from_secs(20), "{what}");
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

pub(crate) fn a_graphs_buffers_go_direct(rig: &mut Rig, setup: &Setup) -> Result<()> {
    let expected = connect(rig, setup)?;
    let kinds = [allocate(rig, Kind::Plain)?, allocate(rig, Kind::Virtual)?];
    for (turn, &collective) in Collective::two_sided().iter().enumerate() {
        let in_place = collective.can_be_in_place() && turn % 3 == 0;
        let case = Case { in_place, graph: true, ..large(collective) };
        // Ranks need not have the same kind.
        let trial = load(rig, case, kinds[(turn + rig.ranks.start) % 2])?;
        let taken = rig.run(&trial)?.protocol;
        let expected = if collective.is_scan() { Protocol::Staged } else { expected };
        ensure!(taken == expected || collective == Collective::Barrier, "{collective:?} went {taken}");
    }
    let eager = load(rig, sum(), kinds[0])?;
    ensure!(
        rig.run(&eager)?.protocol == Protocol::Staged,
        "nothing says how long an eager call's buffers live"
    );

    let pooled = allocate(rig, Kind::Pool)?;
    let unlike =
        load(rig, Case { graph: true, ..sum() }, if rig.ranks.start == 1 { pooled } else { kinds[1] })?;
    ensure!(rig.run(&unlike)?.protocol == Protocol::Staged);
    Ok(())
}

/// The memory is freed while its graph lives. That is never replayed again, and a new one is captured on new memory.
pub(crate) fn memory_is_freed_under_a_graph(rig: &mut Rig, setup: &Setup) -> Result<()> {
    let expected = connect(rig, setup)?;
    for kind in [Kind::Plain, Kind::Virtual] {
        let mut wholes = allocate(rig, kind)?;
        let mut all = Vec::new();
        for _ in 0..3 {
            let trial = load(rig, sum(), wholes)?;
            let graphs = capture(rig, &trial)?;
            ensure!(replay(rig, &graphs, &trial)? == expected);
            all.extend(graphs);
            if kind == Kind::Virtual {
                remap(rig, wholes[0]).and(remap(rig, wholes[1]))?;
            } else {
                wholes = free(rig, kind, wholes).and_then(|()| allocate(rig, kind))?;
            }
        }
        free(rig, kind, wholes)?;
        let held = free_bytes(rig)?;
        destroy(rig, all)?;
        if expected == Protocol::Direct && !setup.has_own_gpus {
            let freed = 3 * 2 * VIRTUAL_ALLOCATION;
            soon(rig, "the mappings outlive their graphs", |rig| Ok(free_bytes(rig)? >= held + freed))?;
        }
    }
    Ok(())
}

/// It replaces only the first allocation.
fn remap(rig: &Rig, whole: Span) -> Result<()> {
    // SAFETY: no call is in flight.
    unsafe { rig.places[0].stream()?.context.remap_virtual(whole.address().cast(), VIRTUAL_ALLOCATION) }
}

/// As a program does that gives its memory back while it sleeps, and keeps its graphs. Here only the last rank does.
pub(crate) fn a_graph_is_replayed_on_new_memory(rig: &mut Rig, setup: &Setup) -> Result<()> {
    let wholes = allocate(rig, Kind::Virtual)?;
    let cases = [
        (Collective::AllReduce, false, 0),
        (Collective::AllReduce, false, 1),
        (Collective::ReduceScatter, true, 0),
        (Collective::SendReceive, false, 1),
        (Collective::AllToAllV, false, 1),
    ];
    for (collective, in_place, replaced) in cases {
        let expected = connect(rig, setup)?;
        let case = Case { in_place, ..large(collective) };
        let trial = load(rig, case, wholes)?;
        let graphs = capture(rig, &trial)?;
        ensure!(replay(rig, &graphs, &trial)? == expected);
        if rig.ranks.end == rig.size {
            remap(rig, wholes[replaced])?;
        }
        let trial = load(rig, case, wholes)?;
        replay(rig, &graphs, &trial).and_then(|_| destroy(rig, graphs))?;
    }
    free(rig, Kind::Virtual, wholes)
}

pub(crate) fn registered_and_own_memory_goes_direct(rig: &mut Rig, setup: &Setup) -> Result<()> {
    let expected = connect(rig, setup)?;
    let route =
        |rig: &mut Rig, wholes| load(rig, sum(), wholes).and_then(|trial| Ok(rig.run(&trial)?.protocol));
    for kind in [Kind::Plain, Kind::Virtual] {
        let wholes = allocate(rig, kind)?;
        // SAFETY: the memory is freed after they are dropped.
        let register = |whole: &Span| unsafe { rig.comms[0].register_local(whole.address(), whole.len()) };
        let registrations = wholes.iter().map(register).collect::<tutti::Result<Vec<_>>>()?;
        soon(rig, "registered memory stays staged", |rig| Ok(route(rig, wholes)? == expected))?;

        // One rank's registrations end while its call is in flight.
        let trial = load(rig, sum(), wholes)?;
        rig.call_all(&[&trial])?;
        let kept = (rig.ranks.start != 0).then_some(registrations);
        rig.verify(&trial)?;
        ensure!(route(rig, wholes)? == Protocol::Staged);
        drop(kept);

        // SAFETY: as above.
        let register = |whole: &Span| unsafe { rig.comms[0].register(whole.address(), whole.len()) };
        let registrations = wholes.iter().map(register).collect::<tutti::Result<Vec<_>>>()?;
        ensure!(route(rig, wholes)? == expected, "a registration of all ranks is not mapped at once");
        drop(registrations);
        rig.meet().and_then(|()| free(rig, kind, wholes))?;
    }
    for _ in 0..2 {
        const BYTES: usize = VIRTUAL_ALLOCATION + ROOM;
        let device = rig.comms[0].device().unwrap_or(0);
        let own = [Shareable::new(device, BYTES)?, Shareable::new(device, BYTES)?];
        // SAFETY: the memory outlives the calls.
        let wholes = own.each_ref().map(|own| unsafe { Span::new(own.as_ptr(), BYTES) });
        soon(rig, "our own memory stays staged", |rig| Ok(route(rig, wholes)? == expected))?;
        rig.meet()?;
    }
    Ok(())
}

/// As under PyTorch's expandable segments, a buffer lies across two that were registered apart, and one of those is replaced.
pub(crate) fn an_allocators_segments_come_and_go(rig: &mut Rig, setup: &Setup) -> Result<()> {
    let (expected, wholes) = (connect(rig, setup)?, allocate(rig, Kind::Virtual)?);
    let (device, is_last) = (rig.comms[0].device().unwrap_or(0), rig.ranks.end == rig.size);
    let route = |rig: &mut Rig| load(rig, sum(), wholes).and_then(|trial| Ok(rig.run(&trial)?.protocol));
    let segment = |whole: Span, at: usize| whole.address().wrapping_byte_add(at * VIRTUAL_ALLOCATION);
    // SAFETY: each is deregistered before its memory goes.
    let register = |whole, at| unsafe { register_segment(device, segment(whole, at), VIRTUAL_ALLOCATION) };
    for at in [0, 1] {
        for _ in 0..3 {
            ensure!(route(rig)? == Protocol::Staged, "a buffer that lies partly in no segment was mapped");
        }
        wholes.iter().try_for_each(|whole| register(*whole, at))?;
    }
    for whole in wholes {
        soon(rig, "a segment stays staged", |rig| Ok(route(rig)? == expected))?;
        if is_last {
            deregister_segment(device, segment(whole, 0), VIRTUAL_ALLOCATION)?;
            remap(rig, whole)?;
        }
        ensure!(route(rig)? == Protocol::Staged);
        register(whole, 0)?;
    }
    soon(rig, "a new segment stays staged", |rig| Ok(route(rig)? == expected))?;
    wholes
        .iter()
        .try_for_each(|whole| deregister_segment(device, whole.address(), 2 * VIRTUAL_ALLOCATION))?;
    free(rig, Kind::Virtual, wholes)
}
