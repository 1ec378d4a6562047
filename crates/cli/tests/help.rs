//! What the command says about itself.

#[expect(dead_code, reason = "other tests use the rest")]
mod common;

use common::{finish, tutti};

#[test]
fn it_has_a_version_examples_and_completions() {
    assert_eq!(finish(&mut tutti("--version")).stdout, format!("tutti {}\n", env!("CARGO_PKG_VERSION")));
    for command in ["", "run", "bench", "check", "report", "tune", "kernels", "completions"] {
        let help = finish(&mut tutti(&format!("{command} --help"))).stdout;
        assert!(help.contains(&format!("Examples:\n  tutti {command}")), "{help}");
    }
    let script = finish(&mut tutti("completions bash")).stdout;
    let complete = format!(
        "{script}\nCOMP_WORDS=(tutti bench --pl) COMP_CWORD=2; _tutti tutti --pl bench; echo $COMPREPLY"
    );
    assert_eq!(finish(std::process::Command::new("bash").args(["-c", &complete])).stdout, "--plot\n");
}
