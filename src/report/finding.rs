//! One fault of one back end, as a run records it.

use crate::backend::{Kind, Site};
use crate::case::{Case, Dtype, Part, Shape};
use crate::diagnose::Diagnosis;
use crate::judge::Symptom;
use crate::options::{Cause, Feature};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::path::PathBuf;

/// What a failing case must have to be taken for another sight of a finding.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trigger {
    pub symptom: Symptom,
    pub needs: Vec<Feature>,
    /// Ordinary values do not show it.
    pub extreme: bool,
    pub smallest: Shape,
    #[serde(default)]
    pub dtypes: Vec<Dtype>,
    #[serde(default)]
    pub largest_error: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    #[default]
    New,
    /// Accepted in the known-findings file, for this reason.
    Known(String),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Finding {
    pub backend: String,
    pub kind: Kind,
    pub cause: Option<Cause>,
    /// Which result was wrong, where there were values to judge.
    pub tensor: Option<Part>,
    #[serde(flatten)]
    pub site: Site,
    pub detail: String,
    pub reproducer: PathBuf,
    pub shape: Shape,
    /// The shrunk case in one line, and what went wrong in it.
    pub case: String,
    pub message: String,
    pub diagnosis: Diagnosis,
    /// How many of the run's cases were put down to it.
    pub hits: u64,
    /// How many looked like it, were checked in full, and were another finding's.
    #[serde(default)]
    pub lookalikes: u64,
    pub triggers: Vec<Trigger>,
    pub intermittent: bool,
    /// The run was stopped before it had been shrunk and diagnosed.
    pub unfinished: bool,
    /// The other back ends of the run that take its case.
    pub passes_on: Vec<String>,
    pub fails_on: Vec<String>,
    pub status: Status,
    /// If it is known: the condition on the cases that are accepted.
    pub condition: Option<String>,
    /// The previous run of the campaign had it too.
    pub seen_before: bool,
    /// Commands to paste.
    pub commands: Vec<String>,
}

impl Finding {
    pub fn new(backend: &str, kind: Kind, case: &Case, diagnosis: Diagnosis, reproducer: PathBuf) -> Finding {
        let (backend, cause, detail) = (backend.to_string(), diagnosis.cause, diagnosis.detail());
        let (shape, case) = (case.shape(), case.to_string());
        Finding { backend, kind, cause, detail, reproducer, shape, case, diagnosis, hits: 1, ..Finding::default() }
    }

    pub fn is_new(&self) -> bool {
        self.status == Status::New
    }
}

/// A saved finding whose case now passes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fixed {
    pub backend: String,
    pub reproducer: PathBuf,
    pub sentence: String,
    /// The known-findings file has an entry for it.
    pub was_known: bool,
}

impl fmt::Display for Fixed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let advice = if self.was_known { "; its entry in the known findings can go" } else { "" };
        write!(f, "{}: {} ({} passes now{advice})", self.backend, self.sentence, self.reproducer.display())
    }
}
