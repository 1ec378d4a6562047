//! The device header, which is put together from the kernels' own sources.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use super::sources::{HEAP, LIBRARY};

const OPENING: &str = "\
// tutti.cuh: one-sided calls and collectives inside kernels. It includes nothing, and needs C++17 and sm_80.
// Start at `struct Heap` and `struct Team`. Use it only with the version of the library that made it.
#ifndef TUTTI_CUH
#define TUTTI_CUH
#ifdef __AMDGCN__
#error tutti.cuh is only for NVIDIA GPUs
#endif
";

/// The text of `tutti.cuh`, for nvcc or NVRTC. It has `tutti::Heap` and `tutti::Team`, which kernels take by value from
/// `Heap::handle` and `Team::handle`. See `docs/heap.md`.
pub fn device_header() -> &'static str {
    static HEADER: LazyLock<String> = LazyLock::new(|| {
        let lines = LIBRARY
            .iter()
            .chain(HEAP)
            .flat_map(|(_, text)| ["\n"].into_iter().chain(text.split_inclusive('\n')));
        let lines = lines.filter(|line| !line.starts_with("#include") && !line.starts_with("#pragma once"));
        let body: String = lines.collect();
        let pragmas = |verb, more: fn(&str) -> String| {
            capitals(&body)
                .into_iter()
                .map(move |name| format!("#pragma {verb}_macro(\"{name}\")\n{}", more(name)))
        };
        let (hide, restore): (String, String) = (
            pragmas("push", |name| format!("#undef {name}\n")).collect(),
            pragmas("pop", |_| String::new()).collect(),
        );
        // NVRTC lacks these pragmas.
        let for_nvcc = |lines| format!("#ifndef __CUDACC_RTC__\n{lines}#endif\n");
        [OPENING, &for_nvcc(hide), &body, &for_nvcc(restore), "#endif\n"].concat()
    });
    &HEADER
}

/// The names in some code that a user's macros could also have, and that the header therefore hides from it.
fn capitals(code: &str) -> BTreeSet<&str> {
    let lines = code.lines().filter_map(|line| line.split("//").next());
    let words = lines.flat_map(|line| line.split(|letter: char| !letter.is_alphanumeric() && letter != '_'));
    let words =
        words.filter(|word| word.starts_with(char::is_uppercase) && !word.contains(char::is_lowercase));
    words.filter(|word| !word.starts_with("TUTTI_")).collect()
}
