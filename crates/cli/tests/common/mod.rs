//! Running the real `tutti` program.

use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdout, Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::Pid;

pub(crate) const TUTTI: &str = env!("CARGO_BIN_EXE_tutti");

/// The program with these blank-separated arguments, out of sight of any GPU or launcher.
pub(crate) fn tutti(arguments: &str) -> Command {
    let mut command = Command::new(TUTTI);
    command.args(arguments.split_whitespace());
    command.env_clear().env("PATH", "/usr/bin:/bin").env("CUDA_VISIBLE_DEVICES", "");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[derive(Debug)]
pub(crate) struct Outcome {
    pub(crate) status: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { status: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

pub(crate) fn finish(command: &mut Command) -> Outcome {
    command.output().unwrap().into()
}

#[track_caller]
pub(crate) fn assert_refused(arguments: &str, reason: &str) {
    let outcome = finish(&mut tutti(arguments));
    assert!(matches!(outcome.status, Some(1 | 2)), "{arguments}: {outcome:?}");
    assert!(outcome.stdout.is_empty() && outcome.stderr.contains(reason), "{arguments}: {outcome:?}");
}

/// A program that is still running. It is killed if its test fails.
pub(crate) struct Running {
    pub(crate) child: Child,
    stdout: Option<BufReader<ChildStdout>>,
}

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        Self { stdout: child.stdout.take().map(BufReader::new), child }
    }

    pub(crate) fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub(crate) fn line(&mut self) -> String {
        self.stdout.as_mut().unwrap().lines().next().expect("the output ended").unwrap()
    }

    /// The outcome, with whatever output is still unread.
    pub(crate) fn finish(mut self) -> Outcome {
        eventually("the program ends", || self.child.try_wait().unwrap().is_some());
        let stdout = self.stdout.take().map(|pipe| std::io::read_to_string(pipe).unwrap());
        let stderr = std::io::read_to_string(self.child.stderr.take().unwrap()).unwrap();
        Outcome { status: self.child.wait().unwrap().code(), stdout: stdout.unwrap_or_default(), stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[track_caller]
pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(60), "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// A process's state letter and its parent, unless it is gone.
pub(crate) fn state_and_parent(pid: &str) -> Option<(String, String)> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace().map(str::to_owned);
    fields.next().zip(fields.next())
}
