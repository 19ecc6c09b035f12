//! Runs the Python package that is embedded in the binary, in any interpreter.

use crate::files;
use anyhow::{Context, Result, ensure};
use include_dir::{Dir, include_dir};
use std::collections::BTreeMap;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::LazyLock;

static EMBEDDED: Dir = include_dir!("$CARGO_MANIFEST_DIR/python/attnfuzz");

/// A binary that lies in its checkout reads the package from there, so that an edit to it needs no build.
static PACKAGE: LazyLock<BTreeMap<PathBuf, Vec<u8>>> = LazyLock::new(|| {
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR"));
    let folder = checkout.join("python/attnfuzz");
    if std::env::current_exe().is_ok_and(|binary| binary.starts_with(checkout.join("target"))) && folder.is_dir() {
        let read = |path: PathBuf| Some((path.strip_prefix(&folder).ok()?.to_path_buf(), std::fs::read(&path).ok()?));
        return walkdir::WalkDir::new(&folder).into_iter().filter_map(|entry| read(entry.ok()?.into_path())).collect();
    }
    let files = EMBEDDED.files().chain(EMBEDDED.dirs().flat_map(Dir::files));
    files.map(|file| (file.path().to_path_buf(), file.contents().to_vec())).collect()
});

pub(super) fn package_files(extension: &str) -> impl Iterator<Item = (&'static PathBuf, &'static Vec<u8>)> {
    PACKAGE.iter().filter(move |(path, _)| path.extension().is_some_and(|found| found == extension))
}

/// A folder that holds the package, so that it can be imported with nothing installed.
fn unpacked() -> Result<PathBuf> {
    let contents = package_files("py").flat_map(|(path, contents)| [path.as_os_str().as_encoded_bytes(), contents]);
    let root = files::cache()?.join(format!("python-{}", files::digest(contents)));
    let placed = package_files("py").map(|(path, contents)| (root.join("attnfuzz").join(path), contents));
    placed.filter(|(path, _)| !path.exists()).try_for_each(|(path, contents)| files::write(&path, contents))?;
    Ok(root)
}

/// A command that calls `main()` of one of the package's modules.
pub fn python_command(interpreter: &Path, module: &str) -> Result<Command> {
    let found = which::which(interpreter).with_context(|| {
        format!("there is no Python interpreter `{}`; name one with --python", interpreter.display())
    })?;
    let mut command = Command::new(found);
    // The package replaces the current folder on the path, where a stray file could shadow a library.
    let program = format!(
        "import sys; sys.path[:] = [sys.argv.pop(1), *filter(None, sys.path)]; from attnfuzz.{module} import main; main()"
    );
    command.arg("-c").arg(program).arg(unpacked()?);
    Ok(command)
}

/// What such a command prints, given `input`.
pub fn answer(mut command: Command, input: &[u8]) -> Result<String> {
    let mut file = tempfile::tempfile()?;
    file.write_all(input)?;
    file.rewind()?;
    let output = command.stdin(file).output()?;
    ensure!(output.status.success(), last_words(&output.stderr, output.status));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Why such a command has failed: the last line of its errors.
pub fn last_words(errors: &[u8], status: ExitStatus) -> String {
    String::from_utf8_lossy(errors).trim().lines().last().map_or(format!("Python ended with {status}"), String::from)
}
