//! Drawing results: time and bandwidth against size.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use plotters::coord::Shift;
use plotters::prelude::*;
use tutti_plan::name_bytes;

use super::fields::Fields;

/// Each column of times, with its name and its colour. People with any kind of colour vision can tell these apart.
const COLUMNS: [(&str, &str, RGBColor); 3] = [
    ("time_us", "Tutti", RGBColor(0, 114, 178)),
    ("nccl_us", "NCCL", RGBColor(213, 94, 0)),
    ("floor_us", "floor: a plain copy", RGBColor(120, 120, 120)),
];
const LINE_HEIGHT: u32 = 18;

struct Curve {
    name: String,
    colour: RGBAColor,
    /// Bytes and microseconds.
    points: Vec<(f64, f64)>,
}

/// A curve for each column, type and operator. Empty calls have no place on a logarithmic scale.
fn curves(rows: &[Fields]) -> Vec<Curve> {
    let call = |row: &Fields| ["type", "redop"].map(|name| row[name].as_str().unwrap_or_default()).join(" ");
    let calls: Vec<_> = rows.chunk_by(|one, other| call(one) == call(other)).collect();
    let mut curves = Vec::new();
    for (rows, (column, name, colour)) in calls.iter().flat_map(|rows| COLUMNS.map(|column| (rows, column))) {
        let point = |row: &Fields| Some((row["bytes"].as_f64()?, row.get(column)?.as_f64()?));
        let mut points: Vec<_> =
            rows.iter().filter_map(point).filter(|(bytes, time)| bytes * time > 0.0).collect();
        points.sort_by(|one, other| one.0.total_cmp(&other.0));
        let (name, colour) = match calls.len() {
            1 => (name.to_owned(), colour.into()),
            _ => (format!("{name}, {}", call(&rows[0])), Palette99::pick(curves.len()).to_rgba()),
        };
        curves.extend((!points.is_empty()).then_some(Curve { name, colour, points }));
    }
    curves
}

pub(super) fn save(path: &Path, caption: &[String], rows: &[Fields]) -> Result<()> {
    fs::write(path, draw(caption, rows)?).with_context(|| format!("cannot write {}", path.display()))
}

/// As SVG. The `caption` says what was run, and on what.
pub(crate) fn draw(caption: &[String], rows: &[Fields]) -> Result<String> {
    let curves = curves(rows);
    let top = LINE_HEIGHT * (caption.len() as u32 + 1);
    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, (900, 340 + top)).into_drawing_area();
        page.fill(&WHITE)?;
        for (line, text) in (0..).zip(caption) {
            page.draw_text(text, &("sans-serif", 16).into(), (16, 10 + line * LINE_HEIGHT as i32))?;
        }
        let (left, right) = page.margin(top, 0, 0, 0).split_horizontally(450);
        panel(&left, &curves, "microseconds for each call", |_, time| time)?;
        panel(&right, &curves, "algorithm bandwidth, GB/s", |bytes, time| bytes / time / 1e3)?;
        page.present()?;
    }
    Ok(svg)
}

fn panel(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    curves: &[Curve],
    title: &str,
    figure: fn(f64, f64) -> f64,
) -> Result<()> {
    let line = |curve: &Curve| {
        curve.points.iter().map(|&(bytes, time)| (bytes, figure(bytes, time))).collect::<Vec<_>>()
    };
    let (sizes, figures): (Vec<_>, Vec<_>) = curves.iter().flat_map(line).unzip();
    let range = |values: Vec<f64>| {
        let end = |pick| values.iter().copied().reduce(pick).unwrap_or(1.0);
        end(f64::min as fn(f64, f64) -> f64) / 1.5..end(f64::max) * 1.5
    };
    let mut chart = ChartBuilder::on(area)
        .margin(12)
        .x_label_area_size(40)
        .y_label_area_size(60)
        .build_cartesian_2d(range(sizes).log_scale().base(4.0), range(figures).log_scale())?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .label_style(("sans-serif", 14))
        .x_desc("bytes")
        .y_desc(title)
        .x_label_formatter(&|bytes| name_bytes(bytes.round() as u64))
        .y_label_formatter(&|figure| ((figure * 1e6).round() / 1e6).to_string())
        .draw()?;
    for curve in curves {
        let style = curve.colour.filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(line(curve), style).point_size(2))?
            .label(&curve.name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(("sans-serif", 15))
        .background_style(WHITE.mix(0.8));
    Ok(legend.draw()?)
}
