//! How a back end is written. Nothing else takes such a text apart.

use serde::{Deserialize, Serialize};
use std::fmt;
use std::path::{Path, PathBuf};

/// `NAME`, `FILE.py:FUNCTION` or `FILE.cu`, with an optional `@INTERPRETER`. What it names need not exist.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Name {
    pub target: Target,
    pub python: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// One of the catalogue's, or a glob for some of them.
    Listed(String),
    /// A file and a function in it.
    Python(PathBuf, String),
    Cuda(PathBuf),
    /// A function of the Python process that started the command.
    Caller(String),
    /// One that the calling Rust program has made.
    InProcess(String),
}

impl<T: AsRef<str>> From<T> for Name {
    fn from(text: T) -> Name {
        // An `@` in the path of a file does not start an interpreter.
        let text = text.as_ref();
        let after_file = text.rfind(".py:").or(text.ends_with(".cu").then_some(text.len())).unwrap_or(0);
        let at = text[after_file..].find('@').map(|at| after_file + at);
        let target = &text[..at.unwrap_or(text.len())];
        let target = match (target.strip_prefix("caller:"), target.rsplit_once(':')) {
            (Some(function), _) => Target::Caller(function.to_string()),
            (_, Some((file, function))) if file.ends_with(".py") => Target::Python(file.into(), function.to_string()),
            _ if target.ends_with(".cu") => Target::Cuda(target.into()),
            _ => Target::Listed(target.to_string()),
        };
        Name { target, python: at.map(|at| text[at + 1..].into()) }
    }
}

impl Default for Target {
    fn default() -> Target {
        Target::InProcess(String::new())
    }
}

impl From<Name> for String {
    fn from(name: Name) -> String {
        name.to_string()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.target)?;
        self.python.iter().try_for_each(|python| write!(f, "@{}", python.display()))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Target::Listed(name) | Target::InProcess(name) => write!(f, "{name}"),
            Target::Python(file, function) => write!(f, "{}:{function}", file.display()),
            Target::Cuda(file) => write!(f, "{}", file.display()),
            Target::Caller(function) => write!(f, "caller:{function}"),
        }
    }
}

impl Target {
    /// The user's file, and the function in it, if any.
    pub fn file(&self) -> Option<(&Path, &str)> {
        match self {
            Target::Python(file, function) => Some((file, function)),
            Target::Cuda(file) => Some((file, "")),
            _ => None,
        }
    }

    /// With its file's path taken from `folder`.
    pub fn within(&self, folder: &Path) -> Target {
        match self {
            Target::Python(file, function) => Target::Python(folder.join(file), function.clone()),
            Target::Cuda(file) => Target::Cuda(folder.join(file)),
            other => other.clone(),
        }
    }

    /// However their paths are spelled.
    pub fn is_same_as(&self, other: &Target) -> bool {
        let resolved =
            |it: &Target| it.file().and_then(|(file, name)| Some((file.canonicalize().ok()?, name.to_owned())));
        self.to_string() == other.to_string() || resolved(self).is_some_and(|file| Some(file) == resolved(other))
    }
}

#[test]
fn a_name_is_written_as_it_was_read() {
    for text in ["flash", "torch-*@old/python", "a@b/f.py:g", "a@b/f.py:g@c@d/python", "a@b/k.cu", "caller:f"] {
        assert_eq!(Name::from(text).to_string(), text);
    }
    let Name { target, python } = Name::from("a@b/f.py:g@c@d/python");
    assert_eq!((target.file(), python), (Some((Path::new("a@b/f.py"), "g")), Some("c@d/python".into())));
}
