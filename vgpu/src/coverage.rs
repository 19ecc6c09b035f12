//! Which branches a kernel has taken, and so which lines of its source it has executed.

use crate::Kernel;
use crate::compile::Control;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// Edges are numbered below this. Those of different kernels may collide, as in any coverage map.
pub const EDGES: usize = 1 << 16;

/// The lines of one source file that gave rise to instructions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lines {
    pub executed: BTreeSet<u64>,
    pub never_executed: BTreeSet<u64>,
}

impl Lines {
    fn add(&mut self, line: u64, was_executed: bool) {
        if was_executed {
            self.never_executed.remove(&line);
            self.executed.insert(line);
        } else if !self.executed.contains(&line) {
            self.never_executed.insert(line);
        }
    }

    pub fn merge(&mut self, other: &Lines) {
        other.executed.iter().for_each(|&line| self.add(line, true));
        other.never_executed.iter().for_each(|&line| self.add(line, false));
    }
}

/// What has been executed since it was last collected.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Coverage {
    /// Each edge that was taken, and how often, up to 255.
    pub edges: Vec<(u16, u8)>,
    /// By file, for the kernels that have taken an edge for the first time.
    pub lines: BTreeMap<String, Lines>,
}

/// A count for each way out of each branch. The first is for the kernel's entry.
pub(crate) struct Edges {
    pub counts: Vec<u8>,
    ever_taken: Vec<bool>,
}

impl Edges {
    pub fn new(count: usize) -> Edges {
        Edges { counts: vec![0; count], ever_taken: vec![false; count] }
    }
}

impl Kernel {
    /// Adds what this kernel has executed since the last call.
    pub fn collect_coverage(&mut self, coverage: &mut Coverage) {
        if self.edges.counts[0] == 0 {
            return;
        }
        let mut has_news = false;
        for (edge, count) in self.edges.counts.iter_mut().enumerate().filter(|(_, count)| **count > 0) {
            coverage.edges.push(((self.id as u16).wrapping_add(edge as u16), std::mem::take(count)));
            has_news |= !std::mem::replace(&mut self.edges.ever_taken[edge], true);
        }
        if has_news {
            self.collect_lines(&mut coverage.lines);
        }
    }

    fn collect_lines(&self, files: &mut BTreeMap<String, Lines>) {
        let mut places = BTreeMap::new();
        for (note, executed) in self.program.notes.iter().zip(self.executed_steps()) {
            *places.entry(note.place).or_insert(false) |= executed;
        }
        for (place, executed) in places {
            for (file, line) in self.program.sources.frames(place) {
                files.entry(file.to_string()).or_default().add(line, executed);
            }
        }
    }

    /// A step has run if a taken edge leads to it, with no branch between.
    fn executed_steps(&self) -> Vec<bool> {
        let (steps, taken) = (&self.program.steps, &self.edges.ever_taken);
        let (mut executed, mut starts) = (vec![false; steps.len()], vec![0]);
        while let Some(start) = starts.pop() {
            for at in start..steps.len() {
                if std::mem::replace(&mut executed[at], true) {
                    break;
                }
                if let Some(&Control::Branch { target, edge }) = steps[at].control() {
                    starts.extend(taken[edge as usize].then_some(target as usize));
                    starts.extend(taken[edge as usize + 1].then_some(at + 1));
                    break;
                }
            }
        }
        executed
    }
}
