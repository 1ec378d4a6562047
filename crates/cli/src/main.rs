//! The `tutti` command: launch ranks, and time, tune and check collectives.

mod bench;
mod check;
mod doctor;
mod kernels;
mod launch;
mod placing;
mod process;
mod tune;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

macro_rules! examples {
    ($($line:literal),*) => { concat!("Examples:", $("\n  ", $line),*) };
}

/// Launch ranks, and time, tune and check collectives.
#[derive(Parser)]
#[command(name = "tutti", version)]
#[command(after_help = examples!("tutti doctor", "tutti bench all-reduce", "tutti run -n 4 -- python train.py"))]
enum Command {
    /// Start N ranks of a command on this host
    #[command(after_help = examples!("tutti run -n 4 -- python train.py", "tutti run --nccl -n 2 -- ./program_for_nccl"))]
    Run(launch::Flags),
    /// Time a collective and check its results
    #[command(after_help = examples!(
        "tutti bench all-reduce --graph --floor --against libnccl.so.2 --plot all-reduce.svg",
        "tutti bench all-gather --device cpu --layout processes -b 1K -e 16M --format csv",
        "tutti bench all-reduce-norm --graph --width 8192"
    ))]
    Bench(Box<bench::Command>),
    /// Find this machine's fastest settings, and save them for the library
    #[command(after_help = examples!("tutti tune", "tutti tune --device cpu --ranks 2,4 --layout processes -o table.toml"))]
    Tune(tune::Flags),
    /// Check every collective against a serial reference
    #[command(after_help = examples!("tutti check", "tutti check --device cpu --ranks 2,5 --collective all-to-all"))]
    Check(Box<check::Flags>),
    /// Say what this machine offers, try each path, and name the cure for what is missing
    Doctor,
    /// Print tutti.cuh, the header for calls inside kernels
    Header,
    /// Compile the built-in kernels ahead, for machines that have no NVRTC
    #[command(after_help = examples!("tutti kernels --arch 90 /usr/local/share/tutti/kernels"))]
    Kernels(kernels::Flags),
    /// Print a shell's completion script
    #[command(after_help = examples!("tutti completions bash > ~/.local/share/bash-completion/completions/tutti"))]
    Completions { shell: clap_complete::Shell },
    #[command(name = launch::keeper::COMMAND, hide = true)]
    Keeper,
}

fn print(text: &[u8]) -> anyhow::Result<u8> {
    Ok(std::io::stdout().write_all(text).map(|()| 0)?)
}

fn main() -> ExitCode {
    let status = match Command::parse() {
        Command::Run(flags) => launch::run(&flags),
        Command::Bench(command) => command.run(),
        Command::Check(flags) => check::run(&flags),
        Command::Doctor => doctor::run(),
        Command::Tune(flags) => tune::run(&flags),
        Command::Header => print(tutti::device_header().as_bytes()),
        Command::Kernels(flags) => kernels::run(&flags),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "tutti", &mut script);
            print(&script)
        }
        Command::Keeper => launch::keeper::serve().map(|()| 0).map_err(Into::into),
    };
    ExitCode::from(status.unwrap_or_else(|error| {
        process::say(process::explain(&error));
        1
    }))
}
