//! Runs the Python package that is embedded in the binary, in any interpreter.

use crate::files;
use anyhow::{Context, Result, ensure};
use include_dir::{Dir, File, include_dir};
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

static PACKAGE: Dir = include_dir!("$CARGO_MANIFEST_DIR/python/attnfuzz");

/// The package's files with one extension.
pub(super) fn embedded(extension: &str) -> impl Iterator<Item = &'static File<'static>> {
    let files = PACKAGE.files().chain(PACKAGE.dirs().flat_map(Dir::files));
    files.filter(move |file| file.path().extension().is_some_and(|found| found == extension))
}

/// A folder that holds the package, so that it can be imported with nothing installed.
fn unpacked() -> Result<PathBuf> {
    let contents = embedded("py").flat_map(|file| [file.path().as_os_str().as_encoded_bytes(), file.contents()]);
    let root = files::cache()?.join(format!("python-{}", files::digest(contents)));
    for file in embedded("py") {
        let path = root.join("attnfuzz").join(file.path());
        if !path.exists() {
            files::write(&path, file.contents())?;
        }
    }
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
