//! A case for a kernel file, as one `.cu` file with a `main`.

use super::Export;
use super::script::expected;
use crate::backend::cuda::{KernelFile, Staged, StagedBuffer};
use crate::call::{Call, Encoding};
use crate::case::{Case, Earlier, Part};
use anyhow::{Result, ensure};
use itertools::Itertools;
use minijinja::{Environment, context};

fn listed(items: impl Iterator<Item = String>) -> String {
    // A line may end only between items.
    let words = items.map(|item| item.replace(' ', "\u{a0}")).join(", ");
    let lines = textwrap::Options::new(110).word_separator(textwrap::WordSeparator::AsciiSpace);
    let lines = lines.word_splitter(textwrap::WordSplitter::NoHyphenation).subsequent_indent("      ");
    textwrap::fill(&words, lines).replace('\u{a0}', " ")
}

fn buffer(StagedBuffer { name, bytes, slabs }: &StagedBuffer, call: &Call) -> minijinja::Value {
    let input = call.inputs.iter().find(|(input, _)| input.to_string() == *name).map(|(_, array)| array);
    let result = call.results.iter().find(|(part, _)| part.to_string() == *name).map(|(_, array)| array);
    let element = input.or(result).map(|array| array.element);
    let size = element.map_or(size_of::<i32>(), Encoding::size);
    let run = |(count, bytes): (usize, &[u8])| {
        let bits = bytes.iter().rev().fold(0u32, |bits, &byte| bits << 8 | u32::from(byte));
        if element.is_some() { format!("{{{count}, {bits:#x}}}") } else { format!("{{{count}, {bits}}}") }
    };
    let runs = listed(bytes.chunks(size).dedup_with_count().map(run));
    let element = element.map_or("int32".to_string(), |element| element.to_string());
    context! { name, size, element, runs, slabs => slabs.map(Vec::from), is_input => result.is_none() }
}

fn number(x: f64) -> String {
    format!("{x:?}").replace("inf", "HUGE_VAL")
}

impl Export<'_> {
    pub(super) fn cuda_program(&self, case: &Case, call: &Call, file: &KernelFile) -> Result<String> {
        ensure!(
            !case.pooled && !self.is_about_bits() && case.earlier == Earlier::None,
            "this fault shows only in statistics or across calls, which an exported CUDA program does not test; \
             pass the reproducer on, for `attnfuzz replay --device gpu`"
        );
        let judged = |part: Part| {
            let expected = expected(case, part, self.promises(case));
            let elements = expected.indexed_iter().filter(|(_, (_, bound))| bound.is_finite());
            let element = |(index, &(value, bound)): ((usize, usize, usize, usize), &(f64, f32))| {
                Some(format!("{{{}, {}, {bound:e}}}", call.position(part, index.into())?, number(value)))
            };
            let (name, element_type) = (part.to_string(), call.results[&part].element.to_string());
            context! { name, element => element_type, elements => listed(elements.filter_map(element)) }
        };
        let staged = Staged::new(call)?;
        let values = context! {
            // A backslash at the end of a comment's line would take the next line with it.
            heading => self.heading(case, "// ").replace('\\', "/"),
            source => file.standalone(case.out_dtype()),
            kernels => file.kernels.clone(),
            buffers => staged.buffers.iter().map(|it| buffer(it, call)).collect_vec(),
            fields => staged.fields.into_iter().map(|(name, value)| vec![name, value]).collect_vec(),
            results => case.parts().map(judged).collect_vec(),
            runs => self.runs(case),
        };
        Ok(Environment::new().render_str(include_str!("program.cu.j2"), values)? + "\n")
    }
}
