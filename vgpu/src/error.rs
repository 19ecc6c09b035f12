//! What can go wrong, sorted by whose fault it is.

use serde::Serialize;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The input is not PTX, or not a fat binary. The text names the place.
    #[error("{0}")]
    Malformed(String),
    /// A real GPU could do this, and the virtual one cannot. It says nothing about the kernel.
    #[error("the virtual GPU lacks {0}")]
    Unsupported(String),
    /// The kernel, or the code that launched it, did something wrong.
    #[error("{}", .0.message)]
    Fault(Fault),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Fault {
    pub kind: FaultKind,
    pub message: String,
    /// `FILE:LINE`, where the PTX has line numbers.
    pub source: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum FaultKind {
    /// An access that is outside every allocation, or misaligned.
    OutOfBounds,
    /// A deadlock, or the end of the instruction budget.
    Hang,
    /// A trap, a failed assertion, or a launch that CUDA would refuse.
    Error,
}

impl Error {
    pub(crate) fn fault(kind: FaultKind, message: impl Into<String>) -> Error {
        Error::Fault(Fault { kind, message: message.into(), source: None })
    }

    pub(crate) fn malformed(what: impl Into<String>) -> Error {
        Error::Malformed(what.into())
    }

    pub(crate) fn unsupported(what: impl Into<String>) -> Error {
        Error::Unsupported(what.into())
    }
}

/// Text from the input, cut to a length that suits a message.
pub(crate) fn quoted(text: &str) -> String {
    let shown: String = text.chars().take(80).collect();
    format!("`{}{}`", shown.escape_debug(), if shown.len() < text.len() { "..." } else { "" })
}
