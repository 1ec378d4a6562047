//! Every instruction set that this CPU has, against the serial reference.

use std::arch::asm;
use std::ops::Range;
use std::{ptr, slice};

use tutti_plan::hosts::Branch;
use tutti_plan::{Call, DType, Op, Reducer};
use tutti_reference::{awkward, decode, differences, encode, random, reduce, reduce_converting};
use tutti_simd::{Conversion, Custom, Simd, Store, Tree};

const STORES: [Store; 3] = [Store::Cached, Store::Streaming, Store::StreamingAll];
const SOURCE_COUNTS: [usize; 14] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 16, 17, 100, 128];
const POISON: u8 = 0xa5;

/// Poisoned memory between two pages that fault when touched.
struct Fenced {
    start: *mut u8,
    capacity: usize,
}

/// Where a buffer lies in its [`Fenced`].
#[derive(Clone, Copy, Debug)]
enum Place {
    Offset(usize),
    End,
}

impl Fenced {
    /// A multiple of every page size.
    const FENCE: usize = 64 << 10;

    fn new(bytes: usize) -> Self {
        // SAFETY: a fresh mapping, opened only between its fences.
        unsafe {
            let capacity = (bytes + 256).next_multiple_of(libc::sysconf(libc::_SC_PAGESIZE) as usize);
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            let mapping =
                libc::mmap(ptr::null_mut(), capacity + 2 * Self::FENCE, libc::PROT_NONE, flags, -1, 0);
            assert_ne!(mapping, libc::MAP_FAILED);
            let start = mapping.add(Self::FENCE);
            assert_eq!(libc::mprotect(start, capacity, libc::PROT_READ | libc::PROT_WRITE), 0);
            Self { start: start.cast(), capacity }
        }
    }

    fn memory(&mut self) -> &mut [u8] {
        // SAFETY: it is mapped, and ours alone.
        unsafe { slice::from_raw_parts_mut(self.start, self.capacity) }
    }

    fn offset(&self, place: Place, bytes: usize) -> usize {
        match place {
            Place::Offset(offset) => offset,
            Place::End => self.capacity - bytes,
        }
    }

    fn put(&mut self, place: Place, contents: &[u8]) -> *mut u8 {
        let offset = self.offset(place, contents.len());
        self.memory().fill(POISON);
        self.memory()[offset..][..contents.len()].copy_from_slice(contents);
        self.start.wrapping_add(offset)
    }

    /// The buffer's contents, once the bytes around it are seen to be untouched.
    fn get(&mut self, place: Place, bytes: usize) -> &[u8] {
        let offset = self.offset(place, bytes);
        let memory = self.memory();
        for guard in [&memory[..offset], &memory[offset + bytes..]] {
            assert!(guard == vec![POISON; guard.len()], "a write outside {bytes} bytes at {place:?}");
        }
        &memory[offset..][..bytes]
    }
}

impl Drop for Fenced {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made.
        unsafe { libc::munmap(self.start.sub(Self::FENCE).cast(), self.capacity + 2 * Self::FENCE) };
    }
}

/// Buffers are numbered with the sources first, so a low destination is in place.
struct Layout<'a> {
    destinations: &'a [usize],
    place: &'a dyn Fn(usize) -> Place,
    store: Store,
}

/// Buffers that are kept between checks, since mapping them is slow.
struct Rig(Vec<Fenced>);

impl Rig {
    fn new(buffers: usize, bytes: usize) -> Self {
        Self((0..buffers).map(|_| Fenced::new(bytes)).collect())
    }

    fn check(&mut self, dtype: DType, op: Op, inputs: &[Vec<u8>], layout: &Layout) {
        self.check_within(dtype, op, inputs, layout, |reduce| reduce());
    }

    /// Checks each reduction, which `surround` must call.
    fn check_within(
        &mut self,
        dtype: DType,
        op: Op,
        inputs: &[Vec<u8>],
        &Layout { destinations, place, store }: &Layout,
        surround: impl Fn(&dyn Fn()),
    ) {
        let (count, bytes) = (inputs.len(), inputs[0].len());
        let expected = reduce(dtype, op, &inputs.iter().map(Vec::as_slice).collect::<Vec<_>>());
        let poison: Vec<u8> = expected.iter().map(|byte| byte ^ 0x55).collect();
        let buffers = &mut self.0[..destinations.iter().fold(count, |used, &index| used.max(index + 1))];
        let before = |index: usize| inputs.get(index).unwrap_or(&poison);
        for simd in Simd::available() {
            let pointers: Vec<_> =
                buffers.iter_mut().enumerate().map(|(i, buffer)| buffer.put(place(i), before(i))).collect();
            let from: Vec<_> = pointers[..count].iter().map(|pointer| pointer.cast_const()).collect();
            let to: Vec<_> = destinations.iter().map(|&index| pointers[index]).collect();
            // SAFETY: the buffers are separate, aligned to their elements, and hold `bytes`.
            surround(&|| unsafe { simd.reduce(dtype, op, &from, &to, bytes, store) });

            for (index, buffer) in buffers.iter_mut().enumerate() {
                let after = buffer.get(place(index), bytes);
                if !destinations.contains(&index) {
                    assert!(after == before(index), "{simd} changed buffer {index}");
                } else if let Some(wrong) = differences(dtype, after, &expected).next() {
                    let at = |buffer: &[u8]| decode(dtype, &buffer[wrong * dtype.size()..]);
                    panic!(
                        "{simd} {op} of {dtype}, {bytes} bytes, {store:?}, buffer {index} at {:?}: \
                         element {wrong} is {:?}, not {:?}, from {:?}",
                        place(index),
                        at(after),
                        at(&expected),
                        inputs.iter().map(|input| at(input)).collect::<Vec<_>>(),
                    );
                }
            }
        }
    }
}

/// Checks the arithmetic alone, in the plainest layout.
fn check_values(dtype: DType, ops: &[Op], inputs: &[Vec<u8>]) {
    let mut rig = Rig::new(inputs.len() + 1, inputs[0].len());
    let layout = Layout { destinations: &[inputs.len()], place: &|_| Place::End, store: Store::Cached };
    for &op in ops {
        rig.check(dtype, op, inputs, &layout);
    }
}

/// Every offset from a cache line in turn, and a different one for each buffer.
fn scattered(dtype: DType, seed: usize) -> impl Fn(usize) -> Place {
    move |buffer| Place::Offset((seed + 5 * buffer) * dtype.size() % 64)
}

fn random_inputs(dtype: DType, op: Op, seed: usize, sources: usize, count: usize) -> Vec<Vec<u8>> {
    (0..sources).map(|rank| random(dtype, op, seed as u64, rank, count)).collect()
}

fn awkward_inputs(dtype: DType, seed: usize, sources: usize, count: usize) -> Vec<Vec<u8>> {
    (0..sources).map(|rank| awkward(dtype, seed as u64, rank, count)).collect()
}

fn types_and_operators() -> impl Iterator<Item = (DType, Op)> {
    DType::ALL.iter().flat_map(|&dtype| dtype.ops().iter().map(move |&op| (dtype, op)))
}

#[test]
fn every_type_operator_and_source_count() {
    let mut rig = Rig::new(130, 3000);
    let mut seed = 0;
    for (dtype, op) in types_and_operators() {
        for sources in SOURCE_COUNTS {
            seed += 1;
            let place = scattered(dtype, seed);
            let layout = Layout { destinations: &[sources], place: &place, store: STORES[seed % 3] };
            rig.check(dtype, op, &random_inputs(dtype, op, seed, sources, 301), &layout);
            let layout = Layout { destinations: &[seed % sources, sources], ..layout };
            rig.check(dtype, op, &awkward_inputs(dtype, seed, sources, 203), &layout);
        }
    }
}

#[test]
fn every_short_length_stays_between_unmapped_pages() {
    let mut rig = Rig::new(5, 200);
    for (dtype, op) in types_and_operators() {
        for count in 0..=130 / dtype.size() {
            let sources = 1 + count % 3;
            let inputs = awkward_inputs(dtype, count, sources, count);
            for (place, store) in [(Place::Offset(0), STORES[count % 2]), (Place::End, STORES[count / 3 % 3])]
            {
                rig.check(
                    dtype,
                    op,
                    &inputs,
                    &Layout { destinations: &[sources, 0], place: &|_| place, store },
                );
            }
        }
    }
}

#[test]
fn every_alignment_store_and_overlap() {
    let mut rig = Rig::new(6, 3000);
    for dtype in [DType::U8, DType::BF16, DType::F32, DType::F64] {
        for seed in 0..64 / dtype.size() {
            for (sources, bytes) in [(2, 72), (2, 2600), (3, 328)] {
                let inputs = random_inputs(dtype, Op::Sum, seed, sources, bytes / dtype.size());
                let streamable = |buffer| Place::Offset(seed * dtype.size() + 16 * buffer);
                for place in [&scattered(dtype, seed) as &dyn Fn(usize) -> Place, &streamable] {
                    for destinations in [&[3][..], &[0], &[1, 0], &[3, 4], &[3, 1, 4, 5]] {
                        for store in STORES {
                            rig.check(dtype, Op::Sum, &inputs, &Layout { destinations, place, store });
                        }
                    }
                }
            }
        }
    }
}

#[test]
fn the_most_destinations_and_long_buffers() {
    for (sources, destinations, count) in
        [(128, 0..128, 777), (2, 2..130, 777), (2, 2..3, 131_073), (8, 7..9, 20_001)]
    {
        let (dtype, destinations) = (DType::BF16, &destinations.collect::<Vec<_>>());
        let mut rig = Rig::new(130, 2 * count);
        let inputs = random_inputs(dtype, Op::Sum, 1, sources, count);
        for store in STORES {
            rig.check(dtype, Op::Sum, &inputs, &Layout { destinations, place: &scattered(dtype, 3), store });
        }
    }
}

#[test]
fn every_pair_of_8_bit_values() {
    let left: Vec<u8> = (0..=u16::MAX).map(|pair| pair as u8).collect();
    let right: Vec<u8> = (0..=u16::MAX).map(|pair| (pair >> 8) as u8).collect();
    for dtype in [DType::I8, DType::U8, DType::F8E4M3, DType::F8E5M2] {
        check_values(dtype, dtype.ops(), slice::from_ref(&left));
        check_values(dtype, dtype.ops(), &[left.clone(), right.clone()]);
        // A third operand gives results that are a hair from a tie, which rounding twice would get wrong.
        check_values(dtype, dtype.ops(), &[left.clone(), right.clone(), vec![1; left.len()]]);
    }
}

#[test]
fn every_16_bit_value() {
    let all: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    for dtype in [DType::F16, DType::BF16] {
        check_values(dtype, dtype.ops(), slice::from_ref(&all));
        // The mean of two neighbours is a tie, so this visits every tie, and then either side of each.
        let next = [&all[2..], &all[..2]].concat();
        check_values(dtype, dtype.ops(), &[all.clone(), next.clone()]);
        for nudge in [1.0 / 262_144.0, -1.0 / 262_144.0] {
            let nudges =
                all.chunks(2).flat_map(|value| encode(dtype, decode(dtype, value) * nudge)).collect();
            check_values(dtype, &[Op::Sum], &[all.clone(), next.clone(), nudges]);
        }
        check_values(dtype, dtype.ops(), &[all.clone(), awkward(dtype, 1, 0, 1 << 16)]);
    }
    for dtype in [DType::I16, DType::U16] {
        check_values(dtype, &[Op::Average], &[all.clone(), vec![0; all.len()], vec![0; all.len()]]);
    }
}

#[test]
fn averages_divide_by_every_source_count() {
    let mut rig = Rig::new(128, 600);
    for &dtype in DType::ALL {
        for sources in 1..=128 {
            let mut inputs = vec![vec![0; 65 * dtype.size()]; sources];
            inputs[sources - 1] = awkward(dtype, sources as u64, 0, 65);
            let layout = Layout { destinations: &[0], place: &|_| Place::End, store: Store::Cached };
            rig.check(dtype, Op::Average, &inputs, &layout);
        }
    }
}

/// Flushing, rounding upward, and on x86 trapping on every exception.
const ODD_MODES: &[u64] =
    if cfg!(target_arch = "x86_64") { &[0x9fc0, 0x5f80, 0] } else { &[1 << 24, 1 << 22] };

/// Sets the floating-point mode, and returns the former one.
fn swap_float_mode(mode: u64) -> u64 {
    let mut former = 0u64;
    // SAFETY: only the code under test does arithmetic before the mode is swapped back.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut former, in(reg) &raw const mode);
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, fpcr", "msr fpcr, {}", inout(reg) former, in(reg) mode);
    }
    former
}

#[test]
fn the_callers_float_mode_neither_matters_nor_changes() {
    let mut rig = Rig::new(4, 4100);
    let layout = Layout { destinations: &[3], place: &|_| Place::End, store: Store::Cached };
    for &mode in ODD_MODES {
        for (dtype, op) in types_and_operators() {
            rig.check_within(dtype, op, &awkward_inputs(dtype, 7, 3, 511), &layout, |reduce| {
                let default = swap_float_mode(mode);
                reduce();
                assert_eq!(swap_float_mode(default), mode);
            });
        }
    }
}

#[test]
fn copies_are_exact_and_stay_in_bounds() {
    let (mut from, mut to) = (Fenced::new(5000), Fenced::new(5000));
    let places = [Place::End, Place::Offset(0), Place::Offset(1), Place::Offset(16), Place::Offset(63)];
    for bytes in (0..200).chain([4096, 4999]) {
        let data = random(DType::U8, Op::Sum, bytes as u64, 0, bytes);
        let poison: Vec<u8> = data.iter().map(|byte| !byte).collect();
        for simd in Simd::available() {
            for store in STORES {
                for (index, &place) in places.iter().enumerate() {
                    let source = from.put(places[(index + bytes) % places.len()], &data);
                    // SAFETY: the buffers are separate, and hold `bytes`.
                    unsafe { simd.copy(source, to.put(place, &poison), bytes, store) };
                    assert_eq!(to.get(place, bytes), data, "{simd}, {store:?}, {place:?}");
                }
            }
        }
    }
}

#[test]
fn names_follow_the_cpu() {
    let mut expected = vec!["portable"];
    #[cfg(target_arch = "x86_64")]
    {
        expected.extend(is_x86_feature_detected!("avx2").then_some("avx2"));
        expected.extend(is_x86_feature_detected!("avx512bw").then_some("avx512"));
    }
    expected.reverse();
    assert_eq!(Simd::best().to_string(), expected[0]);
    assert_eq!(Simd::available().count(), expected.len());
    for name in ["portable", "avx2", "avx512", "mmx", ""] {
        let found = Simd::named(name).map(|simd| simd.to_string());
        assert_eq!(found.as_deref(), expected.contains(&name).then_some(name));
    }
}

/// Runs `reduce` from fenced sources into two fenced destinations, of which the first is source 0 if `in_place`.
fn fenced_reduce(
    inputs: &[Vec<u8>],
    len: usize,
    in_place: bool,
    reduce: impl Fn(&[*const u8], &[*mut u8]),
) -> Vec<u8> {
    let mut buffers: Vec<_> = (0..inputs.len() + 2).map(|_| Fenced::new(len)).collect();
    let poison = vec![POISON; len];
    let contents = inputs.iter().chain([&poison, &poison]);
    let starts: Vec<_> =
        buffers.iter_mut().zip(contents).map(|(buffer, bytes)| buffer.put(Place::End, bytes)).collect();
    let sources: Vec<_> = starts[..inputs.len()].iter().map(|start| start.cast_const()).collect();
    let destinations = [if in_place { 0 } else { inputs.len() }, inputs.len() + 1];
    reduce(&sources, &destinations.map(|index| starts[index]));
    let [first, second] = destinations.map(|index| buffers[index].get(Place::End, len).to_vec());
    assert!(first == second);
    first
}

#[test]
fn scalars_and_wide_results() {
    let scaled =
        DType::ALL.iter().filter(|dtype| **dtype != DType::Bool).map(|&dtype| (dtype, Op::Sum, true, false));
    let halves = [DType::F16, DType::BF16];
    let widened =
        halves.into_iter().flat_map(|dtype| dtype.ops().iter().map(move |&op| (dtype, op, false, true)));
    for (dtype, op, scales, widens) in
        scaled.chain(widened).chain(halves.map(|dtype| (dtype, Op::Sum, true, true)))
    {
        for (ranks, count) in [(1, 5), (2, 64), (3, 333), (8, 1), (11, 130), (128, 70)] {
            let input = |rank| {
                [random(dtype, op, 1, rank, count - count / 3), awkward(dtype, 1, rank, count / 3)].concat()
            };
            let (inputs, output): (Vec<_>, _) =
                ((0..ranks).map(input).collect(), if widens { DType::F32 } else { dtype });
            let scalars = random(dtype, Op::Product, 2, 0, if scales { ranks } else { 0 });
            let slices: Vec<_> = inputs.iter().map(Vec::as_slice).collect();
            let expected = reduce_converting(dtype, op, &slices, &scalars, output);
            let bits = |scalar: &[u8]| scalar.iter().rfold(0, |bits, byte| bits << 8 | u64::from(*byte));
            let conversion =
                Conversion { scalars: &scalars.chunks(dtype.size()).map(bits).collect::<Vec<_>>(), widens };
            for simd in Simd::available() {
                let actual = fenced_reduce(&inputs, expected.len(), !widens && ranks % 2 == 1, |from, to| {
                    // SAFETY: the buffers have the sizes that the call needs.
                    unsafe { simd.convert((dtype, op), conversion, from, to, inputs[0].len()) }
                });
                assert_eq!(
                    differences(output, &actual, &expected).next(),
                    None,
                    "{simd} {dtype} {op} {ranks}"
                );
            }
        }
    }
}

/// A sum of floats shows the shape of the tree, and a difference of integers the order of its operands.
#[test]
fn a_closure_is_applied_in_the_fixed_tree() {
    let (sum, difference) =
        (Custom::new(|a: [f32; 3], b| [0, 1, 2].map(|at| a[at] + b[at])), Custom::new(u8::wrapping_sub));
    for (ranks, count) in SOURCE_COUNTS.into_iter().zip([3, 3000].into_iter().cycle()) {
        let inputs: Vec<_> = (0..ranks).map(|rank| random(DType::F32, Op::Sum, 3, rank, count)).collect();
        let run = |custom: &Custom| {
            // SAFETY: the buffers hold whole elements of either operator.
            let reduce = |from: &[_], to: &[_]| unsafe { custom.reduce(from, to, 4 * count) };
            fenced_reduce(&inputs, 4 * count, ranks % 3 == 0, reduce)
        };
        assert!(
            run(&sum) == reduce(DType::F32, Op::Sum, &inputs.iter().map(Vec::as_slice).collect::<Vec<_>>())
        );
        // A leaf is negated once for each right turn on the way down to it.
        let signed = |at: usize, rank: usize| {
            if rank.count_ones() % 2 == 1 { inputs[rank][at].wrapping_neg() } else { inputs[rank][at] }
        };
        let expected =
            (0..4 * count).map(|at| (0..ranks).fold(0u8, |all, rank| all.wrapping_add(signed(at, rank))));
        assert!(run(&difference).into_iter().eq(expected), "{ranks} ranks");
    }
}

/// Folds the subtree of `ranks` as ranks in several places would: each half that is `apart` comes as one branch.
fn reduce_apart(
    tree: &Tree<'_>,
    inputs: &[Vec<u8>],
    scalars: &[u64],
    ranks: Range<usize>,
    apart: u64,
) -> Vec<u8> {
    fn split(ranks: Range<usize>, apart: u64, all: &mut Vec<Range<usize>>) {
        let middle = ranks.start + ranks.len().next_power_of_two() / 2;
        for (half, apart) in [(ranks.start..middle, apart), (middle..ranks.end, apart.rotate_right(7))] {
            if half.len() == 1 || apart & 1 == 1 {
                all.push(half)
            } else {
                split(half, apart.rotate_right(1), all)
            }
        }
    }
    let (call, mut halves) = (tree.call, Vec::new());
    if ranks.len() == 1 {
        halves.push(ranks.clone())
    } else {
        split(ranks.clone(), apart, &mut halves)
    }
    let branch = |half: Range<usize>| match half.len() > 1 || call.scales() && half != ranks {
        true => (reduce_apart(tree, inputs, scalars, half.clone(), apart.rotate_right(3)), half, true),
        false => (inputs[half.start].clone(), half, false),
    };
    let parts: Vec<_> = halves.into_iter().map(branch).collect();
    let branches: Vec<_> = parts
        .iter()
        .map(|(data, ranks, is_wide)| Branch { ranks: ranks.clone(), is_wide: *is_wide, at: data.as_ptr() })
        .collect();
    let dtype = if ranks.len() < inputs.len() || call.widens() { call.dtype.wide() } else { call.dtype };
    let (bytes, mut output) = (call.count as usize * dtype.size(), Fenced::new(8 * call.count as usize));
    let to = output.put(Place::End, &vec![POISON; bytes]);
    // SAFETY: each buffer has `count` elements.
    unsafe {
        Tree { scalar: scalars[ranks.start], is_root: ranks.len() == inputs.len(), ..*tree }.reduce(
            &branches,
            to,
            call.count as usize,
        )
    };
    output.get(Place::End, bytes).to_vec()
}

#[test]
fn a_tree_that_is_folded_in_parts_has_the_same_bits() {
    for (&dtype, (ranks, count, apart)) in DType::ALL.iter().flat_map(|dtype| {
        [
            (2, 1, 0),
            (4, 1100, 0),
            (4, 77, !0),
            (7, 4200, 0x5a5a_1234_9876_abcd),
            (300, 70, 0x1357_9bdf_0246_8ace),
        ]
        .map(|case| (dtype, case))
    }) {
        let plain = dtype.ops().iter().map(|op| (*op, false, false));
        let widening = [(Op::Average, false, true), (Op::Sum, true, true)]
            .into_iter()
            .filter(|_| dtype.wide().size() == 2 * dtype.size());
        for (op, scales, widens) in
            plain.chain(widening).chain((dtype != DType::Bool).then_some((Op::Sum, true, false)))
        {
            let data = |rank| {
                if count == 77 { awkward(dtype, 5, rank, count) } else { random(dtype, op, 5, rank, count) }
            };
            let (inputs, factors): (Vec<_>, _) =
                ((0..ranks).map(data).collect(), random(dtype, Op::Product, 6, 0, ranks));
            let bits = |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, byte| bits << 8 | u64::from(*byte));
            let scalars: Vec<_> = factors.chunks(dtype.size()).map(bits).collect();
            let (lent, output) = (
                inputs.iter().map(Vec::as_slice).collect::<Vec<_>>(),
                if widens { DType::F32 } else { dtype },
            );
            let expected = reduce_converting(dtype, op, &lent, if scales { &factors } else { &[] }, output);
            let call = Call {
                op: Some(Reducer::Builtin { op, scales, widens }),
                ..Call::all_reduce(count as u64, dtype, op)
            };
            for simd in Simd::available() {
                let actual = reduce_apart(
                    &Tree { simd, call, is_root: true, scalar: 0, custom: None },
                    &inputs,
                    &scalars,
                    0..ranks,
                    apart,
                );
                assert_eq!(
                    differences(output, &actual, &expected).next(),
                    None,
                    "{call} of {ranks} ranks with {simd}"
                );
            }
        }
    }
}
