//! The tasks and their dependencies in Graphviz's language. Copies and batches are left out.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;

use super::{Mode, Use};
use crate::Place;
use crate::region::RegionMap;
use crate::run::History;

#[derive(Default)]
pub(super) struct Drawing {
    text: String,
    nodes: usize,
    /// By datum.
    trails: HashMap<usize, Trail>,
}

#[derive(Default)]
struct Trail {
    history: RegionMap<History<usize>>,
    /// The merge that relaxed tasks lead to, while more can join it, and its operator.
    merge: Option<(usize, String)>,
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

impl Drawing {
    fn node(&mut self, label: &str, looks: &str) -> usize {
        self.nodes += 1;
        let _ = writeln!(self.text, "  n{} [label={}, {looks}];", self.nodes, quoted(label));
        self.nodes
    }

    fn edge(&mut self, from: usize, to: usize, data: &str, style: &str) {
        let _ = writeln!(self.text, "  n{from} -> n{to} [label={}, style={style}];", quoted(data));
    }

    fn follow(&mut self, node: usize, used: &Use<'_>, writes: bool, merge: Option<(usize, String)>) {
        let trail = self.trails.entry(used.handle.index).or_default();
        let mut after = Vec::new();
        trail.history.enter(&used.region(), &node, writes, &mut after, |_| ());
        trail.merge = merge;
        after.retain(|earlier| *earlier != node);
        after.sort_unstable();
        after.dedup();
        after.into_iter().for_each(|earlier| self.edge(earlier, node, &used.handle.name, "solid"));
    }

    pub(super) fn add(&mut self, name: &str, place: Place, is_collective: bool, uses: &[Use<'_>]) {
        let colour = if place == Place::Host { "lightyellow" } else { "palegreen" };
        let shape = if is_collective { "hexagon" } else { "box" };
        let task = self.node(&format!("{name}\non {place}"), &format!("shape={shape}, fillcolor={colour}"));
        let mut seen = HashSet::new();
        for used in uses.iter().filter(|used| seen.insert((used.handle.index, used.region()))) {
            match used.mode {
                Mode::Relaxed { operator, keeps } => {
                    let open = self.trails.get(&used.handle.index).and_then(|trail| trail.merge.clone());
                    let name = operator.name();
                    let merge = open
                        .filter(|(_, other)| keeps && *other == name)
                        .map(|(merge, _)| merge)
                        .unwrap_or_else(|| {
                            let merge = self.node(&name, "shape=diamond, fillcolor=white");
                            self.follow(merge, used, true, Some((merge, name)));
                            merge
                        });
                    self.edge(task, merge, &used.handle.name, "dashed");
                }
                _ => self.follow(task, used, !used.only_reads(), None),
            }
        }
    }

    pub(super) fn forget(&mut self, index: usize) {
        self.trails.remove(&index);
    }

    pub(super) fn dot(&self) -> String {
        format!("digraph tasks {{\n  node [style=filled];\n{}}}\n", self.text)
    }
}
