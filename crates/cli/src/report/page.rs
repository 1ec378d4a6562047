//! A report as one web page, which needs no other file and has no script. `maud` escapes all text.

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::findings::{Benchmark, Findings, Host, figure, size};
use crate::bench::plot;

pub(super) fn render(findings: &Findings) -> Result<String> {
    let Findings { version, passed, verdict, notes, seconds, ranks, hosts, benchmarks, .. } = findings;
    let measured = benchmarks.iter().filter(|benchmark| !benchmark.run.results.is_empty());
    let benchmarks: Vec<_> = measured.map(benchmark).collect::<Result<_>>()?;
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "Tutti report" }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "Tutti report" }
                p.remark { "Tutti " (version) ", with a process for each of " (ranks) " ranks. It took " (seconds) " s." }
                section.verdict.failed[!passed] { @for sentence in verdict { p { (sentence) } } }
                @for note in notes { p.note { (note) } }
                @if !passed {
                    h2 { "Failures" }
                    @for (command, why) in findings.failures() { p { code { (command) } } pre { (why) } }
                }
                h2 { "Links between GPUs" }
                @for host in hosts {
                    @if hosts.len() > 1 { h3 { (host.name) } }
                    (links(host))
                }
                h2 { "Benchmarks" }
                p.remark { "The calls are on f32, and every result was compared with a serial reference. A size is that of a rank's larger buffer." }
                @for section in benchmarks { (section) }
                h2 { "Machines" }
                @for host in hosts { (machine(host)) }
            }
        }
    };
    Ok(page.into_string())
}

fn links(host: &Host) -> Markup {
    let gpus = 0..host.diagnosis.gpus.len();
    let cell = |from: usize, to: usize| {
        let Some(pair) = host.pairs.iter().find(|pair| pair.gpus == [from.min(to), from.max(to)]) else {
            return html! { td {} };
        };
        let has_failed = pair.check.failure.is_some() || pair.benchmark.step.failure.is_some();
        let rows = &pair.benchmark.run.results;
        html! {
            td.bad[has_failed] {
                @if has_failed { strong { "failed" } br; }
                @if let (Some(small), Some(large)) = (rows.first(), rows.last()) {
                    strong { (number(figure(large, "busbw_gbs"))) " GB/s" } br;
                    (number(figure(small, "time_us"))) " µs" br;
                }
                span.remark { (host.diagnosis.links[from][to].as_deref().unwrap_or("unknown")) }
            }
        }
    };
    html! {
        @if let Some(large) = host.pairs.iter().find_map(|pair| pair.benchmark.run.results.last()) {
            p.remark { "Each pair was checked, and timed alone. A cell has the bandwidth of its all-reduce of " (size(large)) ", and the time of one of 8 bytes." }
        }
        @if gpus.len() < 2 {
            p { "The report saw " @if gpus.is_empty() { "no GPU" } @else { "one GPU" } ", and so no links." }
        } @else {
            div.scrolls { table.matrix {
                tr { th {} @for to in gpus.clone() { th { "GPU " (to) } } }
                @for from in gpus.clone() { tr { th { "GPU " (from) } @for to in gpus.clone() { (cell(from, to)) } } }
            } }
        }
    }
}

fn benchmark(Benchmark { step, run }: &Benchmark) -> Result<Markup> {
    let rows = &run.results;
    let lines = [
        ("Tutti, µs", "time_us"),
        ("NCCL, µs", "nccl_us"),
        ("times as fast", "ratio"),
        ("bus GB/s", "busbw_gbs"),
    ];
    let lines = lines.into_iter().filter(|(_, column)| rows.iter().any(|row| figure(row, column).is_some()));
    Ok(html! {
        h3 { (run.title()) }
        // The plot has no caption, and so no text but our own.
        (PreEscaped(plot::draw(&[], rows)?))
        div.scrolls { table.figures {
            tr { th { "bytes" } @for row in rows { th { (size(row)) } } }
            @for (name, column) in lines {
                tr {
                    th { (name) }
                    @for value in rows.iter().map(|row| figure(row, column)) {
                        td.bad[column == "ratio" && value.is_some_and(|ratio| ratio < 1.0)] { (number(value)) }
                    }
                }
            }
        } }
        p.remark { code { (step.command) } @for note in &run.notes { br; (note) } }
    })
}

fn machine(host: &Host) -> Markup {
    html! {
        h3 { (host.name) }
        p { (host.diagnosis.verdict) }
        div.scrolls { table {
            @for line in &host.diagnosis.lines {
                tr { td class=(line.mark.name()) { (line.mark.name()) } th { (line.subject) } td { (line.text) } }
            }
        } }
        @if !host.variables.is_empty() { p.remark { "These variables were set: " (host.variables.join(", ")) "." } }
    }
}

/// With three digits, or all that it has before the point.
fn number(value: Option<f64>) -> String {
    value.map_or(String::new(), |value| {
        format!("{value:.*}", usize::from(value < 10.0) + usize::from(value < 100.0))
    })
}
