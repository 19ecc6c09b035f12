//! The commands that work on a saved case: `replay`, `shrink`, `explain` and `artifact`.

use super::progress::Progress;
use super::{Choice, output};
use crate::backend::{Backend, Setup, Spec};
use crate::campaign::CORPUS;
use crate::fuzz_target::Differential;
use crate::judge::{FailedCase, Verdict};
use crate::report::{CLEAN, FINDINGS, Finding, terminal};
use crate::reproducer::Saved;
use crate::triage::{Findings, Investigated, investigate};
use crate::{files, replay, reproducer, text};
use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Run saved cases again, by default each on the back end that it names
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  attnfuzz replay corpus/\n  attnfuzz replay corpus/ --backend flash --backend torch-math"
)]
pub struct Replay {
    /// Reproducers, or folders of them
    #[arg(required = true, value_name = "FILE|DIR")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    choice: Choice,
    /// Print one JSON object in place of the summary
    #[arg(long)]
    json: bool,
}

impl Replay {
    pub fn run(self) -> Result<u8> {
        let paths = reproducer::find(&self.paths)?;
        let given = self.paths.iter().map(|path| path.display());
        ensure!(!paths.is_empty(), "there is no reproducer (*.json) in {}", text::list(given));
        let say = |line: &str| if self.json { output::remark(line) } else { output::say(&text::printable(line)) };
        let progress = Progress::without_an_end("replaying");
        let mut report = |line: String| progress.aside(|| say(&line));
        let record = replay::replay(&paths, &self.choice.named()?, &self.choice.setup()?, &mut report);
        drop(progress);
        say(" ");
        output::conclude(&record, self.json)
    }
}

/// One file on one back end.
#[derive(clap::Args)]
pub struct OneCase {
    /// A reproducer
    pub file: PathBuf,
    #[command(flatten)]
    pub choice: Choice,
}

pub struct Opened {
    pub saved: Saved,
    pub spec: Spec,
    pub backend: Box<dyn Backend>,
    setup: Setup,
}

impl OneCase {
    /// `command` is the one that the user has given.
    pub fn open(&self, command: &str) -> Result<Opened> {
        let (saved, setup) = (Saved::load(&self.file)?, self.choice.setup()?);
        let spec = match self.choice.named()?.as_slice() {
            [] => saved.spec(&setup, command)?,
            [one] => saved.as_recorded(one),
            _ => bail!("this command takes one back end"),
        };
        let _progress = Progress::without_an_end(&format!("starting {}", spec.name));
        let backend = spec.start(&setup).with_context(|| format!("back end `{}`", spec.name))?;
        Ok(Opened { saved, spec, backend, setup })
    }
}

impl Opened {
    fn findings(&self) -> Findings<'_> {
        Findings { spec: &self.spec, description: self.backend.description(), setup: &self.setup }
    }

    /// The file's failure and what came of investigating it; `None`, once that is said, if the case passes.
    fn investigate(&mut self, budget: Duration, json: bool) -> Result<Option<(FailedCase, Investigated)>> {
        let progress = Progress::without_an_end(&format!("running {}", self.saved.path.display()));
        let (attempt, failure) = self.saved.attempt(self.backend.as_mut())?;
        let (path, name) = (self.saved.path.display(), &self.spec.name);
        let Some((route, seen)) = failure else {
            drop(progress);
            let wide = "its bound is too wide to tell the right answer from zeros";
            let nearness = match attempt.verdict {
                Verdict::Pass { nearness } => nearness,
                Verdict::Skipped(reason) => bail!("back end `{name}` cannot run {path}: {reason}"),
                _ => bail!("{path} is inconclusive on `{name}`: {wide}"),
            };
            let line = format!("{path} passes on {name}: it is within rounding, at {nearness:.2} of the bound.");
            output::say(&if json {
                json!({ "findings": [], "detail": line }).to_string()
            } else {
                text::printable(&line)
            });
            return Ok(None);
        };
        let found = investigate(self.backend.as_mut(), route, &seen, budget);
        Ok(Some((seen, found)))
    }
}

fn show(finding: Finding, json: bool) -> u8 {
    output::say(&if json { format!("{:#}", json!({ "findings": [finding] })) } else { terminal::finding(&finding) });
    FINDINGS
}

/// Shrink a saved case further. The result is a new file; the old one stays
#[derive(clap::Args)]
pub struct Shrink {
    #[command(flatten)]
    case: OneCase,
    /// How long to spend
    #[arg(long, default_value = "5m", value_parser = text::duration)]
    time: Duration,
    /// Where to save the result [default: beside the file]
    #[arg(long, value_name = "DIR")]
    corpus: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Shrink {
    pub fn run(self) -> Result<u8> {
        let mut opened = self.case.open("shrink")?;
        let Some((before, found)) = opened.investigate(self.time, self.json)? else { return Ok(CLEAN) };
        let folder = self.corpus.as_deref().or(self.case.file.parent()).unwrap_or(Path::new(""));
        let finding = opened.findings().save(&found, folder)?;
        let cells = |seen: &FailedCase| text::count(seen.case.shape().cells(), "score cell");
        output::remark(&format!("from {} to {}: {}", cells(&before), cells(&found.seen), finding.reproducer.display()));
        Ok(show(finding, self.json))
    }
}

/// Say why a saved case fails: the cause, what it needs and what does not matter
#[derive(clap::Args)]
pub struct Explain {
    #[command(flatten)]
    case: OneCase,
    /// How long to spend on shrinking and experiments
    #[arg(long, default_value = "90s", value_parser = text::duration)]
    time: Duration,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Explain {
    pub fn run(self) -> Result<u8> {
        let mut opened = self.case.open("explain")?;
        let Some((seen, found)) = opened.investigate(self.time, self.json)? else { return Ok(CLEAN) };
        let (found, is_for_another) = (Investigated { seen, ..found }, !opened.saved.is_for(&opened.spec));
        Ok(show(opened.findings().finding(&found, self.case.file, is_for_another), self.json))
    }
}

/// Turn a raw libFuzzer artifact into a shrunk reproducer. Name the back ends that the fuzzer had
#[derive(clap::Args)]
#[command(after_help = "Example:\n  attnfuzz artifact fuzz/artifacts/differential/crash-5ba9 --backend my_kernel.cu")]
pub struct Artifact {
    /// A file from fuzz/artifacts/
    file: PathBuf,
    #[command(flatten)]
    choice: Choice,
    /// Where to save the reproducer
    #[arg(long, value_name = "DIR", default_value = CORPUS)]
    corpus: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Artifact {
    pub fn run(self) -> Result<u8> {
        let bytes = files::read(&self.file, 16 << 20)?;
        let named = &self.choice.backends;
        let patterns = if named.is_empty() { &Differential::backends_in_environment() } else { named };
        let progress = Progress::without_an_end("running the artifact");
        let finding = Differential::new(patterns, self.choice.setup()?, self.corpus)?.test(&bytes)?;
        drop(progress);
        let advice = "name the same back ends, in the same order, as ATTNFUZZ_BACKEND did";
        let passes = || format!("{} does not fail; {advice}", self.file.display());
        Ok(show(finding.with_context(passes)?, self.json))
    }
}
