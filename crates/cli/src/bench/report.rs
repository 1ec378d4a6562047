//! Printing results as a table, CSV or JSON.

use std::io::{self, Write};

use serde_json::Value;

use super::fields::{Fields, Header};
use super::flags::Format;
use crate::process::say;

/// Rows of a table or of CSV appear as they are measured; JSON is one document at the end.
pub(super) struct Report {
    format: Format,
    pub(super) header: Header,
    notes: Vec<String>,
    pub(super) rows: Vec<Fields>,
}

impl Report {
    pub(super) fn new(format: Format, header: Header) -> Self {
        Self { format, header, notes: Vec::new(), rows: Vec::new() }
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
                let cells = row.iter().map(|(name, value)| format!("{:>1$}", cell(name, value), width(name)));
                print(&cells.collect::<Vec<_>>().join(" "))
            }
            Format::Csv => {
                let cells = self.header.setup.iter().chain(&row).map(|(name, value)| cell(name, value));
                print(&cells.map(csv_quoted).collect::<Vec<_>>().join(","))
            }
            Format::Json => Ok(()),
        };
        if self.rows.is_empty() {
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

    pub(super) fn end(self) -> io::Result<()> {
        if self.format != Format::Json {
            return Ok(());
        }
        let mut document = self.header.setup;
        document.extend(self.header.system);
        document.insert("notes".to_owned(), self.notes.into());
        document.insert("results".to_owned(), self.rows.into());
        print(&format!("{:#}", Value::Object(document)))
    }
}

fn print(line: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{line}")
}

fn width(column: &str) -> usize {
    match column {
        "bytes" | "count" => 10,
        _ if column.ends_with("_us") => 9,
        _ => column.len().max(7),
    }
}

fn csv_quoted(cell: String) -> String {
    if cell.contains([',', '"']) { format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell }
}
