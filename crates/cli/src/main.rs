//! The `tutti` command: launch ranks, and time, tune and check collectives.

mod bench;
mod check;
mod doctor;
mod kernels;
mod launch;
mod placing;
mod process;
mod report;
mod status;
mod tune;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

macro_rules! examples {
    ($($line:literal),*) => { concat!("Examples:", $("\n  ", $line),*) };
}

/// Launch ranks, and time, tune and check collectives.
#[derive(Parser)]
#[command(name = "tutti", version)]
#[command(after_help = examples!("tutti doctor", "tutti report", "tutti bench all-reduce", "tutti run -n 4 -- python train.py"))]
enum Command {
    /// Start N ranks of a command on this host
    #[command(after_help = examples!("tutti run -n 4 -- python train.py", "tutti run --nccl -n 2 -- ./program_for_nccl"))]
    Run(launch::Flags),
    /// Time a collective and check its results
    #[command(after_help = examples!(
        "tutti bench all-reduce --graph --floor --against libnccl.so.2 --plot all-reduce.svg",
        "tutti bench all-gather --device cpu --layout processes -b 1K -e 16M --format csv",
        "tutti bench all --sizes 1K,1M",
        "tutti bench all-reduce-norm --graph --width 8192"
    ))]
    Bench(Box<bench::Command>),
    /// Find this machine's fastest settings, and save them for the library
    #[command(after_help = examples!("tutti tune", "tutti tune --device cpu --ranks 2,4 --layout processes --output table.toml"))]
    Tune(tune::Flags),
    /// Check every collective against a serial reference
    #[command(after_help = examples!("tutti check", "tutti check --device cpu --ranks 2,5 --collective all-to-all"))]
    Check(Box<check::Flags>),
    /// Say what this machine offers, try each path, and name the cure for what is missing
    Doctor(doctor::Flags),
    /// Judge this machine or cluster: run the doctor, the checks and the main benchmarks, and write a web page
    #[command(after_help = examples!("tutti report", "tutti report --against libnccl.so.2 --output h100.html", "srun -N 2 --ntasks-per-node 8 tutti report"))]
    Report(report::Flags),
    /// List your running jobs on this host, with each rank's last calls and whom it waits for
    Status,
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

fn main() -> ExitCode {
    let status = match Command::parse() {
        Command::Run(flags) => launch::run(&flags),
        Command::Bench(command) => command.run(),
        Command::Check(flags) => check::run(&flags),
        Command::Doctor(flags) => doctor::run(&flags),
        Command::Report(flags) => report::run(&flags),
        Command::Status => status::run(),
        Command::Tune(flags) => tune::run(&flags),
        Command::Header => process::print(tutti::device_header().as_bytes()).map(|()| 0),
        Command::Kernels(flags) => kernels::run(&flags),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "tutti", &mut script);
            process::print(&script).map(|()| 0)
        }
        Command::Keeper => launch::keeper::serve().map(|()| 0).map_err(Into::into),
    };
    ExitCode::from(status.unwrap_or_else(|error| {
        process::say(process::explain(&error));
        1
    }))
}
