//! The `tutti` command: launch ranks and benchmark collectives.

mod bench;
mod launch;
mod process;

use std::process::ExitCode;

use clap::Parser;

/// Launch ranks and benchmark collectives.
#[derive(Parser)]
#[command(name = "tutti", version)]
enum Command {
    /// Start N ranks of a command on this host
    Run(launch::Flags),
    /// Time a collective and check its results
    Bench(Box<bench::Flags>),
    #[command(name = launch::keeper::COMMAND, hide = true)]
    Keeper,
}

fn main() -> ExitCode {
    let status = match Command::parse() {
        Command::Run(flags) => launch::run(&flags),
        Command::Bench(flags) => bench::run(&flags),
        Command::Keeper => launch::keeper::serve().map(|()| 0).map_err(Into::into),
    };
    ExitCode::from(status.unwrap_or_else(|error| {
        process::say(format_args!("{error:#}"));
        1
    }))
}
