//! The results of relaxed access.

use tutti::DType;
use tutti_flow::{Config, Context, Data, Element, Op, Place, Result};

use crate::kit;

/// Submits a task for each part, which copies that into its own.
fn contribute<'env, T: Element>(
    flow: &Context<'env>,
    place: Place,
    total: &Data<T>,
    op: Op,
    parts: &'env [T],
) -> Result<()> {
    let (all, len) = (flow.constant("parts", parts), total.shape()[0]);
    (0..parts.len()).step_by(len).try_for_each(|at| {
        let task = flow.task("contribute", (total.relaxed(op), all.read()));
        let Place::Gpu(gpu) = place else {
            return task.on_host(move |(mut part, all)| part.copy_from_slice(&all[at..at + len]));
        };
        let copy = kit::kernel(gpu, "copy")?;
        // SAFETY: the kernel takes two addresses and a size, which lie within the views.
        task.on_gpu(gpu, move |stream, (mut part, all)| unsafe {
            stream.launch(
                copy,
                1,
                1,
                (part.as_mut_ptr().addr(), all.as_ptr().add(at).addr(), len * size_of::<T>()),
            )
        })
    })
}

fn tree(values: &[f32]) -> f32 {
    match values {
        [only] => *only,
        _ => tree(
            &values
                .chunks(2)
                .map(|pair| pair.iter().copied().reduce(|a, b| a + b).unwrap())
                .collect::<Vec<_>>(),
        ),
    }
}

pub(crate) fn floats_are_merged_in_the_documented_order(place: Place) -> Result<()> {
    let mut dice = fastrand::Rng::with_seed(1);
    let parts: Vec<f32> = (0..300).map(|_| (dice.f32() - 0.5) * 10f32.powi(dice.i32(0..6))).collect();
    assert_ne!(
        parts.chunks(64).map(tree).fold(0.1, |a, b| a + b),
        parts.iter().fold(0.1, |a, b| a + b),
        "the order must matter"
    );
    for (count, threads) in [(1, 1), (2, 2), (5, 3), (63, 4), (64, 1), (65, 2), (300, 3), (300, 7)] {
        let mut total = [0.1f32];
        Config::new()
            .threads(threads)
            .run(|flow| contribute(flow, place, &flow.data("total", &mut total), Op::Sum, &parts[..count]))?;
        assert_eq!(
            total[0].to_bits(),
            parts[..count].chunks(64).map(tree).fold(0.1, |a, b| a + b).to_bits(),
            "{count} parts"
        );
    }
    Ok(())
}

fn check_type<T: Element>(place: Place, ops: &[Op]) -> Result<()> {
    const LEN: usize = 67;
    for &op in ops.iter().filter(|op| T::DTYPE.ops().contains(op)) {
        // With three, the identity takes the place of a fourth.
        let inputs = [0, 1, 2].map(|part| match op {
            Op::Min | Op::Max => tutti_reference::awkward(T::DTYPE, 5, part, LEN),
            _ => tutti_reference::random(T::DTYPE, op, 5, part, LEN),
        });
        let pair = |left: &[u8], right: &[u8]| tutti_reference::reduce(T::DTYPE, op, &[left, right]);
        let (expected, bytes) = (pair(&pair(&inputs[0], &inputs[1]), &inputs[2]), inputs.concat());
        // SAFETY: any bytes are an element.
        let parts: Vec<T> = bytes
            .chunks(size_of::<T>())
            .map(|one| unsafe { one.as_ptr().cast::<T>().read_unaligned() })
            .collect();
        let result = Context::run(|flow| {
            let total = flow.empty::<T>("total", LEN);
            contribute(flow, place, &total, op, &parts).and_then(|()| flow.fetch(&total))
        })?;
        // SAFETY: an element has no padding.
        let result =
            unsafe { std::slice::from_raw_parts(result.as_ptr().cast::<u8>(), size_of_val(&result[..])) };
        assert_eq!(
            tutti_reference::differences(T::DTYPE, &expected, result).count(),
            0,
            "{op} of {}",
            T::DTYPE
        );
    }
    Ok(())
}

pub(crate) fn built_in_operators_have_the_references_bits(place: Place) -> Result<()> {
    use Op::*;
    // Each pair is a compilation, which takes seconds.
    let is_brief = place != Place::Host && kit::is_stand_in();
    macro_rules! check {
        ($($type:ty: $briefly:expr),*) => {$(
            check_type::<$type>(place, if is_brief { &$briefly } else { &[Sum, Product, Min, Max, And, Or, Xor] })?;
        )*};
    }
    check!(i8: [Max], u8: [], i16: [], u16: [], i32: [], u32: [Sum], i64: [And], u64: [], half::f16: [], half::bf16: [Min], f32: [Sum], f64: []);
    assert_eq!(DType::ALL.len(), 12 + 5, "all but fp8 and bool are above");
    Ok(())
}
