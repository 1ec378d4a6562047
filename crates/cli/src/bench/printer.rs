//! Printing results as a table, CSV or JSON.

use std::io::{self, Write};

use serde_json::Value;

use super::fields::{Fields, Header};
use super::flags::Format;
use crate::process::say;

/// Without these, a table fits in 100 columns.
const WIDE_COLUMNS: [&str; 12] = [
    "count",
    "first_us",
    "min_us",
    "mean_us",
    "p50_us",
    "p99_us",
    "max_us",
    "host_us",
    "launch_us",
    "nccl_wrong",
    "calls",
    "placement",
];

/// Rows of a table or of CSV appear as they are measured; JSON is one document at the end.
pub(super) struct Printer {
    format: Format,
    /// Whether a table has all columns.
    pub(super) is_wide: bool,
    /// Whether its CSV goes on from that of another collective.
    pub(super) continues: bool,
    pub(super) header: Header,
    notes: Vec<String>,
    pub(super) rows: Vec<Fields>,
}

impl Printer {
    pub(super) fn new(format: Format, header: Header) -> Self {
        Self { format, is_wide: false, continues: false, header, notes: Vec::new(), rows: Vec::new() }
    }

    pub(super) fn begin(&mut self, notes: &[String]) -> io::Result<()> {
        self.header.prose.iter().try_for_each(|line| self.comment(line))?;
        notes.iter().try_for_each(|note| self.note(note))
    }

    /// Says each thing once.
    pub(super) fn note(&mut self, note: &str) -> io::Result<()> {
        if self.notes.iter().any(|said| said == note) {
            return Ok(());
        }
        self.notes.push(note.to_owned());
        note.lines().try_for_each(|line| self.comment(line))
    }

    fn comment(&self, line: &str) -> io::Result<()> {
        match self.format {
            Format::Table => print(&format!("# {line}"))?,
            Format::Csv => say(line),
            Format::Json => {}
        }
        Ok(())
    }

    pub(super) fn row(&mut self, row: Fields) -> io::Result<()> {
        let line = |cell: &dyn Fn(&str, &Value) -> String| match self.format {
            Format::Table => {
                let shown =
                    row.iter().filter(|(name, _)| self.is_wide || !WIDE_COLUMNS.contains(&name.as_str()));
                let cells = shown.map(|(name, value)| format!("{:>1$}", cell(name, value), width(name)));
                print(&cells.collect::<Vec<_>>().join(" "))
            }
            Format::Csv => {
                let cells = self.header.setup.iter().chain(&row).map(|(name, value)| cell(name, value));
                print(&cells.map(csv_quoted).collect::<Vec<_>>().join(","))
            }
            Format::Json => Ok(()),
        };
        if self.rows.is_empty() && !(self.continues && self.format == Format::Csv) {
            line(&|name, _| name.to_owned())?;
        }
        line(&|_, value| self.text(value))?;
        self.rows.push(row);
        Ok(())
    }

    fn text(&self, value: &Value) -> String {
        match (value, self.format) {
            (Value::String(text), _) => text.clone(),
            (Value::Null, Format::Table) => "-".to_owned(),
            (Value::Null, _) => String::new(),
            (_, Format::Table) if value.is_f64() => format!("{:.2}", value.as_f64().unwrap_or_default()),
            _ => value.to_string(),
        }
    }

    /// All that it has been given, if that is to be printed as JSON.
    pub(super) fn into_document(self) -> Option<Value> {
        let mut document = self.header.setup;
        document.extend(self.header.system);
        document.insert("notes".to_owned(), self.notes.into());
        document.insert("results".to_owned(), self.rows.into());
        (self.format == Format::Json).then_some(Value::Object(document))
    }
}

pub(super) fn print_json(document: Value) -> io::Result<()> {
    print(&format!("{document:#}"))
}

fn print(line: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{line}")
}

fn width(column: &str) -> usize {
    match column {
        "bytes" | "count" | "type" => 10,
        _ if column.ends_with("_us") => 9,
        "ratio" | "wrong" => 5,
        _ => column.len().max(7),
    }
}

fn csv_quoted(cell: String) -> String {
    if cell.contains([',', '"']) { format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell }
}
