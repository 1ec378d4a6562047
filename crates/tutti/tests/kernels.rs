//! Every kernel compiles, which also checks that its arguments have the sizes of their Rust twins. No GPU is needed.

fn compiles(arch: u32) {
    let sizes = tutti::compile_all_kernels(arch).unwrap();
    assert!(sizes.len() == 12 && sizes.iter().all(|bytes| *bytes > 1000), "{sizes:?}");
}

#[test]
fn for_sm_80() {
    compiles(80);
}

#[test]
fn for_sm_90() {
    compiles(90);
}

#[test]
fn for_sm_100() {
    compiles(100);
}
