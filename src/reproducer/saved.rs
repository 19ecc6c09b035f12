//! A reproducer where it lies, and the back end that it names there.

use super::{Reproducer, SavedFinding};
use crate::backend::{Device, GpuChoice, Name, Setup, Spec, Target};
use crate::judge::FailedCase;
use crate::options::Cause;
use crate::text::{gist, shell_word};
use anyhow::{Context, Result, bail};
use std::path::{Path, PathBuf};

pub struct Saved {
    pub path: PathBuf,
    pub reproducer: Reproducer,
}

impl Saved {
    pub fn load(path: &Path) -> Result<Saved> {
        Ok(Saved { path: path.to_path_buf(), reproducer: Reproducer::load(path)? })
    }

    pub fn target(&self) -> &Target {
        &self.reproducer.backend.name.target
    }

    pub fn finding(&self) -> Option<&SavedFinding> {
        self.reproducer.finding.as_ref()
    }

    /// A file that is not where it was is looked for beside and above the reproducer.
    fn target_nearby(&self) -> Target {
        let missing = self.target().file().map(|(file, _)| file).filter(|file| !file.exists());
        let moved = missing.and_then(|file| self.path.ancestors().find(|folder| folder.join(file).is_file()));
        self.target().within(moved.unwrap_or(Path::new("")))
    }

    /// The back end that the file names. An interpreter that the user has chosen wins over the file's.
    /// It is refused if it would run anything that this user has not named; `command` is what they have asked for.
    pub fn spec(&self, setup: &Setup, command: &str) -> Result<Spec> {
        let (path, python) = (self.path.display(), self.reproducer.backend.name.python.clone());
        let spec = Spec::new(Name { target: self.target_nearby(), python: python.filter(|_| !setup.names_python()) });
        let spec =
            spec.with_context(|| format!("{path} names a back end that is not here; choose one with --backend"))?;
        if let Some(program) = spec.unnamed_program(setup).map(shell_word) {
            let name = shell_word(format!("{}{}", if spec.name.starts_with('-') { "./" } else { "" }, spec.name));
            let line = format!("attnfuzz {command} {} --backend {name}{}", shell_word(&self.path), setup.python_flag());
            bail!(
                "{path} would run {program}, which you have never named, so nothing was run. If you trust it:\n  {line}"
            );
        }
        Ok(self.as_recorded(&spec))
    }

    /// The file that it names, wherever that is now.
    fn named_file(&self) -> Option<PathBuf> {
        self.target_nearby().file()?.0.canonicalize().ok()
    }

    pub fn names_a_missing_file(&self) -> bool {
        self.target().file().is_some() && self.named_file().is_none()
    }

    /// The back end that it was saved for, in a checkout that has since been moved or copied to `home`.
    pub fn moved_to<'a>(&self, specs: &[&'a Spec], home: &Path) -> Option<&'a Spec> {
        let is_at_home = self.named_file().is_some_and(|file| file.starts_with(home));
        let (old, function) =
            self.target().file().filter(|_| !is_at_home && !specs.iter().any(|spec| self.is_for(spec)))?;
        let shared_ending = |spec: &&Spec| {
            let (new, _) = spec.target.file().filter(|(_, own)| *own == function)?;
            Some(old.iter().rev().zip(new.iter().rev()).take_while(|(old, new)| old == new).count())
        };
        specs.iter().copied().filter(|spec| shared_ending(spec) > Some(0)).max_by_key(shared_ending)
    }

    pub fn could_not_be_replayed(&self, why: &str) -> String {
        format!("{} could not be replayed ({why}); delete it if it is no longer wanted", self.path.display())
    }

    /// What the virtual GPU saw is replayed there, unless the user says otherwise: a real one checks far less.
    pub fn as_recorded(&self, spec: &Spec) -> Spec {
        let arch = if let Some(Device::Virtual(arch)) = self.reproducer.backend.device { Some(arch) } else { None };
        let gpu = if arch.is_some() && self.is_for(spec) { GpuChoice { arch, ..GpuChoice::VIRTUAL } } else { spec.gpu };
        Spec { gpu, ..spec.clone() }
    }

    pub fn is_for(&self, spec: &Spec) -> bool {
        spec.target.is_same_as(self.target()) || spec.target.is_same_as(&self.target_nearby())
    }

    /// Whether a failure without an output still gives the message that the file records.
    pub fn has_message_like(&self, message: &str) -> bool {
        self.finding().is_none_or(|saved| saved.worst.is_some() || gist(&saved.message) == gist(message))
    }

    /// Whether a wrong number that no rule describes is still the one that the file records.
    pub fn has_values_like(&self, seen: &FailedCase) -> bool {
        // A race or a misread stride may give whatever lies in memory.
        let may_vary =
            |it: &SavedFinding| it.intermittent || matches!(it.diagnosis.cause, Some(Cause::Race | Cause::Layout));
        let steady = self.finding().filter(|saved| saved.diagnosis.rule.is_none() && !may_vary(saved));
        let recorded = steady.and_then(|saved| saved.worst).filter(|old| old.got.is_some() && old.lies_in(&seen.case));
        let output = |part| seen.output.as_ref().filter(|_| seen.failure.symptom.part == part);
        let bias = self.finding().map(|saved| &saved.diagnosis.bias).filter(|bias| !bias.is_empty());
        bias.is_none_or(|bias| seen.has_bias(bias))
            && recorded
                .is_none_or(|old| output(old.part).is_some_and(|output| old.is_as_wrong_as(output.at(old.index))))
    }
}
