//! The kernels compile, which also checks their types against the Rust, and that those for separate GPUs spill no register. No GPU is needed.

use tutti_base::ErrorKind;
use tutti_gpu::compile_kernels;
use tutti_hal::Arch::Sm;

fn compiles(arch: u32, ranks: &[usize], names: &[&str], count: usize) {
    let sizes = compile_kernels(Sm(arch), ranks, names, None).unwrap();
    assert!(sizes.len() == count && sizes.iter().all(|bytes| *bytes > 1000), "{sizes:?}");
}

#[test]
fn all_for_a_pair() {
    compiles(90, &[2], &[], 27);
}

/// Eight ranks need the most registers.
#[test]
fn those_for_eight_gpus_on_each_architecture() {
    compiles(90, &[8], &["inline", "wide_inline", "wide", "batch"], 6);
    compiles(80, &[8], &["inline", "wide", "rma"], 4);
    compiles(100, &[8], &["inline", "wide", "rma"], 5);
}

/// The tree has several batches, and the joint kernels have the largest arguments.
#[test]
fn those_for_the_most_ranks() {
    compiles(90, &[128], &["inline", "colocated", "fused"], 5);
}

fn product_of(words: usize) -> String {
    format!(
        "struct Element {{ int at[{words}]; }};
         __device__ Element combine(Element a, Element b) {{ for (int i = 0; i < {words}; ++i) a.at[i] *= b.at[i]; return a; }}"
    )
}

#[test]
fn an_operator_compiles_whether_or_not_it_tiles_a_vector() {
    for (words, ranks) in [(2, 128), (3, 128), (8, 2)] {
        assert_eq!(
            compile_kernels(Sm(90), &[ranks], &[], Some((&product_of(words), 4 * words))).unwrap().len(),
            4
        );
    }
}

#[test]
fn a_bad_operator_is_refused_with_the_compilers_words() {
    let typo = product_of(1).replace("return a", "return c");
    for (source, size, words) in
        [(typo, 4, "operator.cu(2): error: identifier \"c\""), (product_of(1), 8, "size of the operator's")]
    {
        let error = compile_kernels(Sm(90), &[2], &[], Some((&source, size))).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(words), "{error}");
    }
}

#[test]
fn nvshmems_headers_compile_too() {
    let inlined = |text: &str, parts: &[(&str, &str)]| {
        parts
            .iter()
            .fold(text.to_owned(), |text, (name, part)| text.replace(&format!("#include \"{name}\""), part))
    };
    let extensions = inlined(include_str!("../../../include/nvshmemx.h"), &[("nvshmem.h", "")]);
    let parts = [
        ("nvshmem.h", include_str!("../../../include/nvshmem.h")),
        ("nvshmemx.h", &extensions),
        ("tutti/shmem_host.h", include_str!("../../../include/tutti/shmem_host.h")),
        ("tutti/shmem_device.cuh", include_str!("../../../include/tutti/shmem_device.cuh")),
        ("tutti/shmem_typed.h", include_str!("../../../include/tutti/shmem_typed.h")),
        ("../tutti.cuh", "#include <tutti.cuh>"),
    ];
    let program = inlined(include_str!("../../shmem/tests/clients/kernels.cuh"), &parts);
    assert!(tutti_gpu::compile_program(90, &program).unwrap() > 1000);
}

#[test]
fn the_device_header_needs_no_other() {
    let program = r#"
        #include "tutti.cuh"
        #define TYPE long long
        #define OP tutti::Op::Min
        extern "C" __global__ void least(tutti::Team team, TYPE* data) { team.all_reduce<OP, tutti::Warp>(data, data, 9); }"#;
    assert!(tutti_gpu::compile_program(90, program).unwrap() > 1000);
    let error = tutti_gpu::compile_program(90, &program.replace("long long", "float").replace("Min", "Xor"))
        .unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidArgument && error.to_string().contains("for integers only"),
        "{error}"
    );
}
