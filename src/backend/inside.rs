//! What can be seen inside a back end's kernels, beyond their results.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use vgpu::Lines;

/// The place in a kernel that a finding points to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Site {
    /// `FILE:LINE` of a stray access or a hang, or of where a NaN or infinity was made.
    pub source: Option<String>,
    /// The autotune configurations that the call ran with.
    pub configuration: Option<String>,
}

/// How much of its kernels a back end has run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Explored {
    /// By source file.
    pub lines: BTreeMap<String, Lines>,
    /// Each autotune configuration, and whether a case has run with it.
    pub configurations: BTreeMap<String, bool>,
    /// How many warp instructions the virtual GPU has executed, and the time that they took.
    pub instructions: u64,
    pub seconds: f64,
    /// The calls that gave a result without launching a kernel on it.
    pub calls_without_kernel: u64,
    /// About how long its calls have waited for a compiler, on any device.
    #[serde(skip_serializing_if = "crate::case::is_default")]
    pub compile_seconds: f64,
}

impl Explored {
    pub fn merge(&mut self, other: Explored) {
        self.instructions += other.instructions;
        self.seconds += other.seconds;
        self.compile_seconds += other.compile_seconds;
        self.calls_without_kernel += other.calls_without_kernel;
        for (file, lines) in other.lines {
            self.lines.entry(file).or_default().merge(&lines);
        }
        for (configuration, has_run) in other.configurations {
            *self.configurations.entry(configuration).or_default() |= has_run;
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Inside {
    /// Since it was last taken. The other fields are of the latest call.
    pub explored: Explored,
    /// The branches that were taken, with their counts.
    pub edges: Vec<(u16, u8)>,
    pub site: Site,
    /// The traced NaN or infinity was not computed but read from memory.
    pub was_loaded: bool,
}

impl Inside {
    pub(super) fn update(&mut self, latest: Inside) {
        self.explored.merge(latest.explored);
        (self.edges, self.site, self.was_loaded) = (latest.edges, latest.site, latest.was_loaded);
    }
}
