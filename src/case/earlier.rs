//! The calls that are made just before a case's own, to show a plan or cache that has gone stale.

use super::Case;
use serde::Serialize;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub enum Earlier {
    #[default]
    None,
    /// One call, of the case itself with this change. So whatever shrinks the case shrinks both.
    Like(Change),
    /// A reproducer holds them in this form, which needs no generator.
    These(Vec<Case>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::VariantArray)]
pub enum Change {
    /// Its values and all options that can be changed.
    Everything,
    Values,
    Scale,
    Softcap,
    Causal,
    Window,
    Lengths,
    Offsets,
    Mask,
    Addends,
    Pages,
    Strides,
    Dtype,
    Longer,
    Shorter,
}

impl Change {
    /// Completes "an earlier call with ...".
    pub fn phrase(self) -> String {
        let other = match self {
            Change::Everything => "other values and options",
            Change::Values => "other values",
            Change::Scale => "another scale",
            Change::Softcap => "another softcap",
            Change::Causal => "another causal flag",
            Change::Window => "another window",
            Change::Lengths => "other lengths of its sequences",
            Change::Offsets => "other query offsets",
            Change::Mask => "another mask",
            Change::Addends => "another bias, other slopes or other sinks",
            Change::Pages => "another page table",
            Change::Strides => "other strides",
            Change::Dtype => "another dtype",
            Change::Longer => return "longer sequences".to_string(),
            Change::Shorter => return "shorter sequences".to_string(),
        };
        format!("the same shapes and {other}")
    }
}
