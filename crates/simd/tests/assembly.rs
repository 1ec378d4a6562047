//! The loops that only an unoptimised build takes. As a unit test, this would compile all the crate's kernels a second time.
#![cfg(target_arch = "x86_64")]

#[path = "../src/assembly.rs"]
mod assembly;

use assembly::Sum;
use tutti_plan::{DType, Op};
use tutti_simd::{Simd, Store};

#[test]
fn it_gives_the_bits_of_the_generic_body() {
    const BYTES: usize = 2 * assembly::BLOCK * 32 + 64;
    let Some(simd) = Simd::named("avx2") else { return eprintln!("skipped: this CPU has no AVX2") };
    // With one bit clear in every second byte, no float is a NaN, whose payload could differ.
    let byte = |rank: usize, at: usize| ((at * 31 + rank * 7 + 1).pow(3) >> 9) as u8 & [0xff, 0xbf][at % 2];
    let inputs = Vec::from_iter((0..11).map(|rank| {
        Vec::from_iter(
            (0..BYTES / 8)
                .map(|word| u64::from_le_bytes(std::array::from_fn(|at| byte(rank, 8 * word + at)))),
        )
    }));
    let sources = Vec::from_iter(inputs.iter().map(|input| input.as_ptr().cast::<u8>()));
    let mut compared = 0;
    for (&dtype, &op) in DType::ALL.iter().flat_map(|dtype| Op::ALL.iter().map(move |op| (dtype, op))) {
        let Some(sum) = Sum::of(dtype, op) else { continue };
        for ranks in [1, 2, 3, 6, 11] {
            let [mut expected, mut first, mut second] = [(); 3].map(|()| vec![u64::MAX; BYTES / 8 + 1]);
            // SAFETY: the CPU has AVX2, and all buffers have so many bytes.
            unsafe {
                simd.reduce(
                    dtype,
                    op,
                    &sources[..ranks],
                    &[expected.as_mut_ptr().cast()],
                    BYTES,
                    Store::Cached,
                );
                sum.lines(
                    &sources[..ranks],
                    &[first.as_mut_ptr().cast(), second.as_mut_ptr().cast()],
                    &(0..BYTES),
                );
            }
            assert!(first == expected && second == expected, "{op} of {ranks} x {dtype}");
            compared += 1;
        }
    }
    assert_eq!(compared, 55);
}
