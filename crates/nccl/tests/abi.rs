//! The library as a linker and a C program see it. The calls that need a GPU are in the suite's `drop_in.rs`.

use std::path::{Path, PathBuf};
use std::process::Command;

const HERE: &str = env!("CARGO_MANIFEST_DIR");

fn library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libnccl.so")
}

#[track_caller]
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn it_exports_nccls_names_and_the_headers_and_no_other() {
    let listing = run(Command::new("nm").args(["-D", "--defined-only", "-j"]).arg(library()));
    let mut exported: Vec<_> = listing.lines().map(str::to_owned).collect();
    // Those of NCCL 2.32.7, and RCCL's seven.
    let names: Vec<_> = include_str!("symbols.txt")
        .lines()
        .chain([
            "ncclAllToAll",
            "ncclAllToAllv",
            "ncclAlltoAllv",
            "ncclAllReduceWithBias",
            "mscclLoadAlgo",
            "mscclRunAlgo",
            "mscclUnloadAlgo",
        ])
        .collect();
    let mut expected: Vec<_> = names.iter().flat_map(|name| [name.to_string(), format!("p{name}")]).collect();
    exported.sort();
    expected.sort();
    assert_eq!((names.len(), exported), (104, expected));

    let header = include_str!("../../../include/nccl.h");
    let declared: Vec<_> = header
        .split(' ')
        .filter_map(|word| Some(word.split_once('(')?.0))
        .filter(|name| name.starts_with("nccl"))
        .collect();
    assert!(declared.len() > 50 && declared.iter().all(|name| names.contains(name)), "{declared:?}");
}

#[test]
fn it_has_nccls_soname_and_needs_no_cuda() {
    let dynamic = run(Command::new("readelf").arg("-d").arg(library()));
    assert!(dynamic.contains("soname: [libnccl.so.2]") && !dynamic.contains("libcu"), "{dynamic}");
}

#[test]
fn a_c_program_has_nccls_layouts_and_is_told_of_its_mistakes() {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("nccl");
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::copy(library(), folder.join("libnccl.so.2")).unwrap();
    for language in ["c", "c++"] {
        let mut compile = Command::new("cc");
        compile.args(["-Wall", "-Wextra", "-Werror", &format!("-I{HERE}/../../include"), "-x", language]);
        compile.arg(format!("{HERE}/tests/clients/no_gpu.c")).args(["-x", "none"]).arg(library());
        run(compile.arg("-o").arg(folder.join("client")));
        let client = |debug| {
            let variables = [
                ("NCCL_DEBUG", debug),
                ("CUDA_VISIBLE_DEVICES", ""),
                ("NCCL_ALGO", "Ring"),
                ("NCCL_MAX_CTAS", "many"),
            ];
            run(Command::new(folder.join("client"))
                .env_clear()
                .env("LD_LIBRARY_PATH", &folder)
                .envs(variables))
        };
        assert_eq!(client(""), "all is as expected\n");
        assert_eq!(
            client("version").lines().collect::<Vec<_>>(),
            [
                "NCCL version 2.32.7+tutti0.1.0 (this is Tutti, not NVIDIA's library)"
                    .replace("0.1.0", env!("CARGO_PKG_VERSION")),
                "all is as expected".to_owned()
            ]
        );
        let (warnings, all) = (client("WARN"), client("INFO"));
        assert!(
            warnings.contains("in ncclGroupEnd: this thread has no open group")
                && !warnings.contains("is ready"),
            "{warnings}"
        );
        assert!(all.contains("rank 1 of 2 is ready"), "{all}");
    }
}
