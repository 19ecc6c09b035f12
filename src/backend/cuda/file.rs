//! A kernel file: its source with the header in place, and what its `//!` lines declare.

use crate::case::Dtype;
use crate::files;
use crate::limits::Declaration;
use crate::options::Cause;
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

const HEADER: &str = include_str!("../../../kernels/attnfuzz.cuh");
const C_LIBRARY: &str = include_str!("../../../kernels/c_library.h");
const C_HEADERS: [&str; 7] = ["assert", "float", "limits", "math", "stddef", "stdint", "stdio"];
const HEADER_NAME: &str = "attnfuzz.cuh";
const MAX_BYTES: u64 = 16 << 20;
const MAX_HEADERS: usize = 1000;
/// The prefix of every mutant's name as a back end.
pub const MUTANT: &str = "mutant-";

pub struct BuiltIn {
    pub name: &'static str,
    pub about: &'static str,
    text: &'static str,
}

pub const BUILT_IN: [BuiltIn; 3] = [
    BuiltIn {
        name: "unfused",
        about: "built-in CUDA kernel: three plain steps",
        text: include_str!("../../../kernels/unfused.cu"),
    },
    BuiltIn {
        name: "flash",
        about: "built-in CUDA kernel: tiled online softmax on tensor cores, with a backward pass",
        text: concat!(
            include_str!("../../../kernels/flash.cu"),
            "#line 1 \"flash_backward.cu\"\n",
            include_str!("../../../kernels/flash_backward.cu")
        ),
    },
    BuiltIn {
        name: "decode",
        about: "built-in CUDA kernel: split-KV decoding over a paged cache",
        text: include_str!("../../../kernels/decode.cu"),
    },
];

/// An entry of `kernels/mutants.toml`, which explains the fields.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mutant {
    pub kernel: String,
    pub fault: String,
    pub cause: Option<Cause>,
    pub smallest: usize,
    pub report: Option<String>,
    #[serde(default)]
    pub virtual_only: bool,
    #[serde(default)]
    pub slow: bool,
    edits: Vec<(String, String)>,
}

pub fn mutants() -> &'static BTreeMap<String, Mutant> {
    static MUTANTS: LazyLock<BTreeMap<String, Mutant>> = LazyLock::new(|| {
        toml::from_str(include_str!("../../../kernels/mutants.toml")).expect("a test reads the embedded list")
    });
    &MUTANTS
}

pub struct KernelFile {
    pub(super) name: String,
    source: String,
    /// The files beside it that it includes, by the names that it gives them.
    pub(super) headers: BTreeMap<String, String>,
    /// The kernels to launch after `plan`, in order.
    pub kernels: Vec<String>,
    pub(super) declarations: Vec<(String, Declaration)>,
}

impl KernelFile {
    pub fn built_in(name: &str) -> Result<KernelFile> {
        let mutant = name.strip_prefix(MUTANT).and_then(|name| mutants().get(name));
        let kernel = mutant.map_or(name, |mutant| &mutant.kernel);
        let Some(built_in) = BUILT_IN.iter().find(|built_in| built_in.name == kernel) else {
            bail!("there is no built-in kernel `{name}`")
        };
        let mut file = KernelFile::new(&format!("{kernel}.cu"), built_in.text)?;
        for (text, replacement) in mutant.iter().flat_map(|mutant| &mutant.edits) {
            let is_unique = file.source.matches(text.as_str()).count() == 1;
            ensure!(is_unique, "`{text}` must occur exactly once in {}", file.name);
            file.source = file.source.replace(text, replacement);
        }
        Ok(file)
    }

    pub fn read(path: &Path) -> Result<KernelFile> {
        let text = files::read_text(path, MAX_BYTES)?;
        let mut file = KernelFile::new(&path.to_string_lossy(), &text)?;
        file.add_headers(path, &text)?;
        Ok(file)
    }

    fn add_headers(&mut self, includer: &Path, text: &str) -> Result<()> {
        for name in text.lines().filter_map(included).filter(|name| !name.ends_with(HEADER_NAME)) {
            let path = includer.with_file_name(name);
            if !path.is_file() {
                let stem = name.trim_end_matches(".h");
                if C_HEADERS.iter().any(|known| *known == stem || Some(*known) == stem.strip_prefix('c')) {
                    self.headers.insert(name.to_string(), C_LIBRARY.to_string());
                }
                continue;
            }
            let text = files::read_text(&path, MAX_BYTES)?;
            if let Some(known) = self.headers.get(name) {
                let is_same = known.lines().skip(1).eq(numbered(name, &text).lines().skip(1));
                ensure!(is_same, "{} includes two different files as `{name}`; rename one", self.name);
                continue;
            }
            ensure!(self.headers.len() < MAX_HEADERS, "{} includes over {MAX_HEADERS} files", self.name);
            self.headers.insert(name.to_string(), numbered(&path.to_string_lossy(), &text));
            self.add_headers(&path, &text)?;
        }
        Ok(())
    }

    fn new(name: &str, text: &str) -> Result<KernelFile> {
        // Other lines stay as blanks, so that an error's line number is the file's.
        let settings = text.lines().map(|line| line.trim_start().strip_prefix("//!").unwrap_or_default()).join("\n");
        let mut common: toml::Table =
            settings.parse().with_context(|| format!("the `//!` lines of {name} are not valid TOML"))?;
        let Some(kernels) = common.remove("kernels") else {
            bail!(
                "{name} does not list its kernels: add a line such as `//! kernels = [\"attention\"]` (see docs/kernels.md)"
            )
        };
        let kernels: Vec<String> = kernels.try_into().context("`kernels` must be a list of names")?;
        ensure!((1..=super::params::MAX_KERNELS).contains(&kernels.len()), "`kernels` must list from 1 to 8 names");
        let routes: BTreeMap<String, toml::Table> = match common.remove("routes") {
            Some(routes) => routes.try_into().context("`routes` must hold one table for each route")?,
            None => BTreeMap::from([("main".to_string(), toml::Table::new())]),
        };
        let declare = |(route, own): (String, toml::Table)| {
            let merged: toml::Table = common.clone().into_iter().chain(own).collect();
            Ok((route, merged.try_into().with_context(|| format!("bad option in the `//!` lines of {name}"))?))
        };
        let declarations = routes.into_iter().map(declare).collect::<Result<_>>()?;

        // The virtual GPU passes over lines in an `include` folder, and names their callers instead.
        let header = numbered(&format!("attnfuzz/include/{HEADER_NAME}"), &HEADER.replace("#pragma once", ""));
        let source = header + &numbered(name, text);
        Ok(KernelFile { name: name.to_string(), source, headers: BTreeMap::new(), kernels, declarations })
    }

    /// The same wherever the file and its headers lie.
    pub(super) fn digest(&self) -> String {
        let lines = self.headers.values().chain([&self.source]).flat_map(|text| text.lines());
        files::digest(lines.filter(|line| !line.starts_with("#line")).map(str::as_bytes))
    }

    /// Every kernel that it must define.
    pub(super) fn entries(&self) -> impl Iterator<Item = &str> {
        self.kernels.iter().map(String::as_str).chain(["plan"])
    }

    pub(super) fn lacks(&self, kernel: &str) -> String {
        format!("{} has no `extern \"C\" __global__ void {kernel}(Params)`", self.name)
    }

    /// The dtypes that some route takes.
    pub fn dtypes(&self) -> Vec<Dtype> {
        let taken = |dtype: &Dtype| self.declarations.iter().any(|(_, route)| route.takes_dtype(dtype));
        Dtype::ALL.into_iter().filter(taken).collect()
    }

    /// The whole translation unit for one dtype.
    pub(super) fn source(&self, dtype: Dtype) -> String {
        format!("#define ATTNFUZZ_{}\n{}", dtype.to_string().to_uppercase(), self.source)
    }

    /// The same as one text for nvcc, with the file's own headers in it and no path of this machine.
    pub fn standalone(&self, dtype: Dtype) -> String {
        let mut lines = Vec::new();
        self.inline(&self.source(dtype), &mut Vec::new(), &mut lines);
        lines.join("\n")
    }

    fn inline<'a>(&'a self, text: &str, done: &mut Vec<&'a String>, lines: &mut Vec<String>) {
        for line in text.lines().filter(|line| !line.starts_with("#line") && line.trim() != "#pragma once") {
            match included(line).and_then(|name| self.headers.get_key_value(name)) {
                Some((name, _)) if done.contains(&name) => {}
                Some((name, header)) if header != C_LIBRARY => {
                    done.push(name);
                    self.inline(header, done, lines);
                }
                _ => lines.push(line.to_string()),
            }
        }
    }
}

/// The file that an `#include` line names.
fn included(line: &str) -> Option<&str> {
    let rest = line.trim_start().strip_prefix('#')?.trim_start().strip_prefix("include")?;
    rest.split(['"', '<', '>']).nth(1)
}

/// A file's text under its own name and line numbers, less any line that includes our header, which comes first anyway.
fn numbered(name: &str, text: &str) -> String {
    let is_ours = |line: &str| included(line).is_some_and(|name| name.ends_with(HEADER_NAME));
    let body = text.lines().map(|line| if is_ours(line) { "" } else { line }).join("\n");
    format!("#line 1 \"{}\"\n{body}\n", name.replace(|c: char| c.is_control() || "\"\\".contains(c), "_"))
}
