//! Running one of `tutti`'s own commands as a job.

use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::process::{explain, program};

/// Tutti's own waits end before this, and NCCL's may never.
pub(super) const TIME_LIMIT: Duration = Duration::from_secs(300);
const TIMEOUT: &str = "2min";

/// Whose processes a job has.
#[derive(Clone, Copy)]
pub(super) enum Ranks {
    /// So many, on this host.
    Own(usize),
    /// One for each rank of the launcher, which all take this step.
    Launchers,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Step {
    /// What repeats it.
    pub(super) command: String,
    pub(super) failure: Option<String>,
    #[serde(skip)]
    output: Vec<u8>,
}

impl Step {
    pub(super) fn failed(command: &str, why: String) -> Self {
        Self { command: command.to_owned(), failure: Some(why), output: Vec::new() }
    }

    /// The JSON that it printed. A step that printed none has failed.
    pub(super) fn parse<T: DeserializeOwned + Default>(&mut self) -> T {
        // NCCL prints its log there too.
        let output = String::from_utf8_lossy(&self.output);
        let json = output.split_inclusive('\n').skip_while(|line| *line != "{\n").collect::<String>();
        T::deserialize(&mut serde_json::Deserializer::from_str(&json)).unwrap_or_else(|why| {
            self.failure.get_or_insert(format!("its results cannot be read: {why}"));
            T::default()
        })
    }
}

/// `arguments` are separated by blanks, and `more` follow as they are.
pub(super) fn run(ranks: Ranks, arguments: &str, more: &[OsString]) -> Step {
    let launcher =
        if let Ranks::Own(size) = ranks { format!("tutti run -n {size} -- ") } else { String::new() };
    let mut output = Vec::new();
    let failure =
        execute(ranks, arguments, more, &mut output).err().map(|why| without_secrets(explain(&why)));
    let more = String::from_iter(more.iter().map(|argument| format!(" {}", argument.display())));
    Step { command: format!("{launcher}tutti {arguments}{more}"), failure, output }
}

fn execute(ranks: Ranks, arguments: &str, more: &[OsString], output: &mut Vec<u8>) -> Result<()> {
    let mut command = Command::new(program()?);
    if let Ranks::Own(size) = ranks {
        command.args(["run", "-n", &size.to_string(), "--"]).arg(program()?);
    }
    command.args(arguments.split(' ')).args(more);
    if std::env::var_os("TUTTI_TIMEOUT").is_none() {
        command.env("TUTTI_TIMEOUT", TIMEOUT);
    }
    // Unlike a pipe, a file never fills, and needs no end.
    let capture = || memfd_create("output", MemfdFlags::CLOEXEC).map(File::from);
    let (mut stdout, mut stderr) = (capture()?, capture()?);
    let mut child =
        command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?).spawn()?;
    let start = Instant::now();
    let status = loop {
        match child.try_wait()? {
            Some(status) => break status,
            None if start.elapsed() < TIME_LIMIT => std::thread::sleep(Duration::from_millis(10)),
            None => {
                // One that is stuck in the driver may never end, so it is not waited for.
                child.kill()?;
                bail!("it had not ended after {TIME_LIMIT:?}");
            }
        }
    };
    let mut said = Vec::new();
    for (file, bytes) in [(&mut stdout, output), (&mut stderr, &mut said)] {
        file.rewind().and_then(|()| file.read_to_end(bytes))?;
    }
    let said = String::from_utf8_lossy(&said);
    let last_lines = Vec::from_iter(said.lines().skip(said.lines().count().saturating_sub(12)));
    ensure!(status.success(), "{}\n{status}", last_lines.join("\n"));
    Ok(())
}

/// Tutti never prints a secret, but another library in its process might print the environment.
fn without_secrets(text: String) -> String {
    // The last is in the name of Open MPI's key.
    const WORDS: [&str; 5] = ["TOKEN", "SECRET", "KEY", "PASSWORD", "PRECONDITION"];
    std::env::vars_os().fold(text, |text, (name, value)| {
        let name = name.to_string_lossy().to_uppercase();
        let is_secret = value.len() >= 6 && WORDS.iter().any(|word| name.contains(word));
        if is_secret { text.replace(&*value.to_string_lossy(), "[secret]") } else { text }
    })
}
