//! Reading and writing files, the same careful way everywhere.

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};
use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

const PARTIAL: &str = ".attnfuzz-partial-";

/// Reads at most `limit` bytes of UTF-8, or of UTF-16 with a byte order mark.
pub fn read_text(path: &Path, limit: u64) -> Result<String> {
    Ok(encoding_rs::UTF_8.decode(&read(path, limit)?).0.into_owned())
}

pub fn read(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let failed = || format!("cannot read {}", path.display());
    let file = fs::File::open(path).with_context(failed)?;
    let too_large = || format!("{} is too large: the limit is {} MiB", path.display(), limit >> 20);
    ensure!(file.metadata().with_context(failed)?.len() <= limit, too_large());
    let mut bytes = Vec::new();
    file.take(limit + 1).read_to_end(&mut bytes).with_context(failed)?;
    ensure!(bytes.len() as u64 <= limit, too_large());
    Ok(bytes)
}

fn staged(path: &Path, bytes: &[u8]) -> io::Result<NamedTempFile> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    fs::create_dir_all(folder)?;
    let mut file =
        tempfile::Builder::new().prefix(PARTIAL).permissions(fs::Permissions::from_mode(0o666)).tempfile_in(folder)?;
    file.write_all(bytes)?;
    file.as_file().sync_data()?;
    Ok(file)
}

/// Replaces a file in one step: a reader sees the old contents or the new, never a part.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let written = staged(path, bytes).and_then(|file| file.persist(path).map_err(|error| error.error));
    written.map(drop).with_context(|| format!("cannot write {}", path.display()))
}

/// Like [`write`], but leaves an existing file alone, and says whether it wrote.
pub fn write_new(path: &Path, bytes: &[u8]) -> Result<bool> {
    let failed = || format!("cannot write {}", path.display());
    match staged(path, bytes).with_context(failed)?.persist_noclobber(path) {
        Ok(_) => Ok(true),
        Err(error) if error.error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        Err(error) => Err(error.error).with_context(failed),
    }
}

/// Removes the temporary files that a killed run left in a folder, once they are too old to be a live run's.
pub fn sweep(folder: &Path, age: std::time::Duration) {
    for entry in walkdir::WalkDir::new(folder).max_depth(2).into_iter().flatten() {
        let is_old = || entry.metadata().ok()?.modified().ok()?.elapsed().ok().filter(|elapsed| *elapsed >= age);
        if entry.file_name().as_encoded_bytes().starts_with(PARTIAL.as_bytes()) && is_old().is_some() {
            // One that cannot be removed does no harm.
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// The folder for compiled kernels and the unpacked Python package. Deleting it loses nothing.
pub fn cache() -> Result<PathBuf> {
    let chosen = std::env::var_os("ATTNFUZZ_CACHE").map(PathBuf::from);
    let folder = chosen.or_else(|| Some(dirs::cache_dir()?.join("attnfuzz")));
    let folder = folder.context("there is no cache folder; name one in ATTNFUZZ_CACHE")?;
    let failed = || format!("cannot make the cache folder {}; name another in ATTNFUZZ_CACHE", folder.display());
    fs::create_dir_all(&folder).with_context(failed)?;
    Ok(std::path::absolute(folder)?)
}

/// A name for some contents: 16 hex digits.
pub fn digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    let add = |hasher: Sha256, part: &[u8]| hasher.chain_update((part.len() as u64).to_le_bytes()).chain_update(part);
    let hasher = parts.into_iter().fold(Sha256::new(), add);
    hex::encode(&hasher.finalize()[..8])
}

/// Reads TOML, with the line of any error and a suggestion for a mistyped key.
pub fn parse_toml<T: serde::de::DeserializeOwned>(path: &Path, contents: &str) -> Result<T> {
    let error = match toml::from_str(contents) {
        Ok(parsed) => return Ok(parsed),
        Err(error) => error,
    };
    let line = contents.bytes().take(error.span().map_or(0, |span| span.start)).filter(|&byte| byte == b'\n').count();
    let (place, message) = (format!("{}, line {}", path.display(), line + 1), error.message().trim());
    // serde words it as: unknown field `x`, expected one of `a`, `b`
    let names: Vec<_> = message.split('`').skip(1).step_by(2).collect();
    if let Some((typed, keys)) = names.split_first().filter(|_| message.starts_with("unknown field")) {
        let hint = crate::text::suggestion(typed, keys.iter().copied());
        bail!("{place}: unknown key `{typed}`{hint}\nThe keys here are {}", keys.join(", "));
    }
    bail!("{place}: {message}\n  {:.120}", contents.lines().nth(line).unwrap_or_default())
}

/// For a command that must work from any folder. Links stay, since a virtual environment's interpreter is one.
pub fn whole_path(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.to_path_buf())
}
