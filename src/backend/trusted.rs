//! The local files and interpreters that this user has named as back ends.
//!
//! A reproducer is made to be sent to strangers, so what it names may run only if it is on this list. The list is in
//! the user's cache and not beside the corpus, where an archive could bring one of its own.

use super::{Setup, Spec, Target};
use crate::files;
use std::path::{Path, PathBuf};

/// An interpreter's own link is not followed: every virtual environment's leads to the same program,
/// and each runs start-up files of its own.
fn interpreter(written: &Path) -> Option<PathBuf> {
    let found = std::path::absolute(which::which(written).ok()?).ok()?;
    Some(found.parent()?.canonicalize().ok()?.join(found.file_name()?))
}

/// Where the list has its entry for a program, or for one function of a file. `None` if there is no such program.
fn entry(program: Option<PathBuf>, function: &str) -> Option<PathBuf> {
    let name = files::digest([program?.as_os_str().as_encoded_bytes(), function.as_bytes()]);
    Some(files::cache().ok()?.join("named").join(name))
}

impl Spec {
    /// What starting it would run beyond our own code and the installed libraries, each with its entry.
    fn local_programs<'a>(&'a self, python: Option<&'a Path>) -> Vec<(&'a Path, Option<PathBuf>)> {
        let file = self.target.file().map(|(path, function)| (path, entry(path.canonicalize().ok(), function)));
        file.into_iter().chain(python.map(|python| (python, entry(interpreter(python), "")))).collect()
    }

    pub(super) fn remember_as_named(&self, setup: &Setup) {
        let entries = self.local_programs(Some(self.interpreter(setup))).into_iter().filter_map(|(_, entry)| entry);
        for entry in entries.filter(|entry| !entry.exists()) {
            // Without the entry, the user is only asked to name it again.
            let _ = files::write(&entry, b"");
        }
    }

    /// The user has named the function that this file stands for. Python may be yet to write the file.
    pub fn remember_caller_file(setup: &Setup) {
        let file = setup.caller_file.as_ref().and_then(Target::file);
        if let Some(entry) = file.and_then(|(path, function)| entry(Some(path.to_path_buf()), function)) {
            let _ = files::write(&entry, b"");
        }
    }

    /// For a back end that a file has named: the first thing that it would run which this user has never named.
    pub fn unnamed_program(&self, setup: &Setup) -> Option<&Path> {
        let is_other = |python: &&Path| interpreter(python).is_none_or(|own| Some(own) != interpreter(&setup.python));
        let programs = self.local_programs(self.python.as_deref().filter(is_other)).into_iter();
        programs.filter(|(_, entry)| !entry.as_deref().is_some_and(Path::exists)).map(|(program, _)| program).next()
    }
}
