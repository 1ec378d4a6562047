//! The kernels compile for AMD's GPUs, and their machine code has what no simulator shows. `scripts/test-amd-kernels` runs this, with
//! hipRTC and LLVM's tools.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use tutti_hal::Arch;

const DEVICE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/device");

fn output_of(tool: &str, arguments: &[&str]) -> String {
    let output = Command::new(tool).args(arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Each kernel's file, once it is known to keep its registers and to read its arguments where they lie.
fn compiled(arch: Arch, ranks: usize, names: &[&str]) -> Vec<PathBuf> {
    let kernels = tutti_gpu::compile_with_lines(arch, ranks, names).unwrap();
    assert!(kernels.len() >= names.len());
    let save = |(name, image): (String, Vec<u8>)| {
        let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join(&name);
        std::fs::write(&file, image).unwrap();
        let notes = output_of("llvm-readelf", &["--notes", file.to_str().unwrap()]);
        let figure = |key| notes.split(key).nth(1).and_then(|rest| rest.split_whitespace().next()).unwrap();
        assert_eq!(figure(".vgpr_spill_count:"), "0", "{name}");
        // The proxy's tree has a stack.
        assert!(
            figure(".private_segment_fixed_size:") == "0" || name.starts_with("proxy"),
            "{name}: {notes}"
        );
        file
    };
    kernels.into_iter().map(save).collect()
}

/// The lines of source that lead to an instruction which has all these words, through any inlining.
fn lines_behind(kernels: &[PathBuf], words: &[&str]) -> BTreeSet<String> {
    let mut lines = BTreeSet::new();
    for kernel in kernels.iter().map(|kernel| kernel.to_str().unwrap()) {
        let code = output_of("llvm-objdump", &["-d", kernel]);
        let found = code.lines().filter(|line| words.iter().all(|word| line.contains(word)));
        let addresses =
            found.filter_map(|line| Some(format!("0x{}", line.split("// ").nth(1)?.split(':').next()?)));
        // The first keeps the tool from reading its input.
        let arguments = Vec::from_iter(
            ["--output-style=GNU", "-e", kernel, "0"].map(String::from).into_iter().chain(addresses),
        );
        let stacks = output_of("llvm-symbolizer", &Vec::from_iter(arguments.iter().map(String::as_str)));
        lines.extend(
            stacks.lines().filter_map(|line| Some(line.split(' ').next()?.rsplit('/').next()?.to_owned())),
        );
    }
    lines
}

/// Each line of these files that makes the call must have become such an instruction.
fn assert_each_call_has(kernels: &[PathBuf], files: &[&str], call: &str, instruction: &[&str]) {
    let (found, mut calls) = (lines_behind(kernels, instruction), 0);
    for file in files {
        let text = std::fs::read_to_string(Path::new(DEVICE).join(file)).unwrap();
        for (index, _) in text.lines().enumerate().filter(|(_, line)| line.contains(call)) {
            let place = format!("{}:{}", file.rsplit('/').next().unwrap(), index + 1);
            assert!(found.contains(&place), "the {call}) at {place} has no {instruction:?}");
            calls += 1;
        }
    }
    assert!(calls > 0);
}

#[test]
#[ignore = "needs hipRTC"]
fn on_an_mi300_each_publish_writes_back_and_each_wait_invalidates() {
    let kernels = compiled(
        Arch::Gfx(0x942),
        2,
        &["inline", "rank", "p2p", "proxy", "probe", "ordering_probe", "arrival_barrier"],
    );
    let files = [
        "comm/inline.cuh",
        "comm/rounds.cuh",
        "comm/p2p.cuh",
        "comm/transfers.cuh",
        "kernels/proxy.cuh",
        "kernels/ordering_probe.cuh",
    ];
    assert_each_call_has(&kernels, &files, "release(", &["buffer_wbl2 sc0 sc1"]);
    assert_each_call_has(&kernels, &files, "acquire(", &["buffer_inv sc0 sc1"]);
    assert_each_call_has(&kernels, &files, "finish_stores(", &["s_waitcnt vmcnt(0)"]);
    assert_each_call_has(
        &kernels,
        &["prims/packet.cuh"],
        "store_relaxed(",
        &["global_store_dwordx2", "sc0 sc1"],
    );
    assert_each_call_has(
        &kernels,
        &["prims/packet.cuh"],
        "load_relaxed(",
        &["global_load_dwordx2", "sc0 sc1"],
    );
}

/// Eight ranks need the most registers.
#[test]
#[ignore = "needs hipRTC"]
fn so_they_do_among_eight_mi200s() {
    let kernels = compiled(Arch::Gfx(0x90a), 8, &["inline", "rank", "ordering_probe"]);
    let files = ["comm/inline.cuh", "comm/rounds.cuh", "kernels/ordering_probe.cuh"];
    assert_each_call_has(&kernels, &files, "release(", &["buffer_wbl2"]);
    assert_each_call_has(&kernels, &files, "acquire(", &["buffer_invl2"]);
    assert_each_call_has(&kernels, &["prims/packet.cuh"], "load_relaxed(", &["global_load_dwordx2", "glc"]);
}
