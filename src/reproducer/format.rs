//! Version 1 of the reproducer file. `docs/reproducers.md` describes it.

use super::{Reproducer, SavedBackend, SavedFinding, VERSION};
use crate::case::{
    COLUMN, Case, Dims, Dtype, Execution, Garbage, Layout, Recipe, Sequence, Shape, Storage, Tensor, Window,
    check_elements, check_size,
};
use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// A tensor with no more elements than this is always written out.
const SMALL: usize = 512;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    version: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    note: Option<String>,
    backend: SavedBackend,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    finding: Option<SavedFinding>,
    case: StoredCase,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredCase {
    shape: Shape,
    #[serde(default)]
    scale: Option<f64>,
    #[serde(default)]
    softcap: Option<f64>,
    #[serde(default)]
    causal: bool,
    #[serde(default)]
    window: Window,
    sequences: Vec<Sequence>,
    #[serde(default)]
    garbage: Option<Garbage>,
    #[serde(default, skip_serializing_if = "is_default")]
    layout: Layout,
    #[serde(default, skip_serializing_if = "is_default")]
    execution: Execution,
    q: StoredTensor,
    k: StoredTensor,
    v: StoredTensor,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    mask: Option<StoredTensor>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    bias: Option<StoredTensor>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    alibi_slopes: Option<StoredTensor>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    sinks: Option<StoredTensor>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    d_out: Option<StoredTensor>,
    #[serde(default, skip_serializing_if = "is_default")]
    lse: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredTensor {
    dtype: Dtype,
    /// Of a bias, which may be broadcast.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    dims: Option<Dims>,
    #[serde(default, skip_serializing_if = "is_default")]
    storage: Storage,
    /// Each is a list of numbers, with `null` for -inf. Kept raw so that it is printed on one line.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    rows: Option<Vec<Box<RawValue>>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    recipe: Option<Recipe>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    checksum: Option<String>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl StoredTensor {
    fn new(tensor: &Tensor) -> Result<StoredTensor> {
        let constant = || {
            tensor
                .values()
                .iter()
                .map(|x| x.to_bits())
                .all_equal_value()
                .ok()
                .map(f32::from_bits)
                .filter(|x| x.is_finite())
        };
        let recipe = tensor
            .recipe()
            .cloned()
            .or_else(|| constant().map(Recipe::constant))
            .filter(|_| tensor.values().len() > SMALL);
        let row = |values: &[f32]| {
            RawValue::from_string(format!(
                "[{}]",
                values.iter().map(|x| if x.is_finite() { format!("{x:?}") } else { "null".to_string() }).join(", ")
            ))
        };
        let rows = recipe
            .is_none()
            .then(|| tensor.values().chunks(tensor.dims()[COLUMN]).map(row).try_collect())
            .transpose()?;
        let checksum = recipe.as_ref().map(|_| format!("{:016x}", tensor.checksum()));
        Ok(StoredTensor { dtype: tensor.dtype(), dims: None, storage: tensor.storage, rows, recipe, checksum })
    }

    fn tensor(self, usual: Dims) -> Result<Tensor> {
        let dims = self.dims.unwrap_or(usual);
        ensure!(dims.iter().zip(usual).all(|(&size, full)| size <= full), "its `dims` disagree with the case's shape");
        check_elements("it", dims)?;
        let mut tensor = match (self.rows, self.recipe) {
            (None, Some(recipe)) => {
                ensure!(recipe.columns.len() <= 16, "a recipe may have at most 16 `columns`");
                Tensor::from_recipe(dims, self.dtype, recipe)
            }
            (Some(rows), None) => {
                let expected: usize = dims[..COLUMN].iter().product();
                ensure!(rows.len() == expected, "it has {} rows, but its shape {dims:?} needs {expected}", rows.len());
                let mut values = Vec::new();
                for (index, row) in rows.iter().enumerate() {
                    let row: Vec<Option<f32>> = serde_json::from_str(row.get())
                        .with_context(|| format!("row {index} is not a list of numbers"))?;
                    ensure!(
                        row.len() == dims[COLUMN],
                        "row {index} has {} values, but its shape {dims:?} needs {}",
                        row.len(),
                        dims[COLUMN]
                    );
                    values.extend(row.into_iter().map(|x| x.unwrap_or(f32::NEG_INFINITY)));
                }
                Tensor::new(dims, self.dtype, values)
            }
            _ => bail!("it needs either `rows` or a `recipe`"),
        };
        if let Some(checksum) = self.checksum {
            let matches = checksum == format!("{:016x}", tensor.checksum());
            ensure!(
                matches,
                "its values do not match its checksum; if you changed the shape, dtype or recipe, delete the checksum"
            );
        }
        tensor.storage = self.storage;
        Ok(tensor)
    }
}

impl StoredCase {
    fn new(case: &Case) -> Result<StoredCase> {
        let optional = |tensor: &Option<Tensor>| tensor.as_ref().map(StoredTensor::new).transpose();
        Ok(StoredCase {
            shape: case.shape(),
            scale: case.scale,
            softcap: case.softcap,
            causal: case.causal,
            window: case.window,
            // One stands for a whole batch of the same.
            sequences: if case.sequences.len() > 16 && case.sequences.iter().all_equal() {
                case.sequences[..1].to_vec()
            } else {
                case.sequences.clone()
            },
            garbage: case.garbage,
            layout: case.layout,
            execution: case.execution,
            q: StoredTensor::new(&case.q)?,
            k: StoredTensor::new(&case.k)?,
            v: StoredTensor::new(&case.v)?,
            mask: optional(&case.mask)?,
            bias: optional(&case.bias)?
                .map(|stored| StoredTensor { dims: case.bias.as_ref().map(Tensor::dims), ..stored }),
            alibi_slopes: optional(&case.alibi_slopes)?,
            sinks: optional(&case.sinks)?,
            d_out: optional(&case.d_out)?,
            lse: case.lse,
        })
    }

    fn case(self) -> Result<Case> {
        let shape = self.shape;
        check_size(shape, self.mask.is_some())?;
        let per_score = [(&self.mask, shape.mask_dims()), (&self.bias, shape.score_dims())];
        let per_score =
            per_score.into_iter().filter_map(|(stored, usual)| Some(stored.as_ref()?.dims.unwrap_or(usual)));
        let other_inputs = per_score.map(|dims| dims.map(|size| size as f64).into_iter().product::<f64>()).sum();
        shape.check_memory(other_inputs, self.d_out.is_some())?;
        let optional = |name: &str, stored: Option<StoredTensor>, dims| {
            stored.map(|stored| stored.tensor(dims).with_context(|| format!("tensor {name}"))).transpose()
        };
        let is_per_head = self.mask.as_ref().is_some_and(|mask| mask.dims == Some(shape.score_dims()));
        let mask_dims = if is_per_head { shape.score_dims() } else { shape.mask_dims() };
        let case = Case {
            q: self.q.tensor(shape.q_dims()).context("tensor q")?,
            k: self.k.tensor(shape.k_dims()).context("tensor k")?,
            v: self.v.tensor(shape.v_dims()).context("tensor v")?,
            mask: optional("mask", self.mask, mask_dims)?,
            bias: optional("bias", self.bias, shape.score_dims())?,
            alibi_slopes: optional("alibi_slopes", self.alibi_slopes, [1, shape.q_heads, 1, 1])?,
            sinks: optional("sinks", self.sinks, [1, shape.q_heads, 1, 1])?,
            d_out: optional("d_out", self.d_out, shape.out_dims())?,
            lse: self.lse,
            scale: self.scale,
            softcap: self.softcap,
            causal: self.causal,
            window: self.window,
            sequences: if self.sequences.len() == 1 { self.sequences.repeat(shape.batch) } else { self.sequences },
            garbage: self.garbage,
            layout: self.layout,
            execution: self.execution,
        };
        ensure!(case.shape() == shape, "a tensor's `dims` disagree with the case's shape");
        case.validate()?;
        Ok(case)
    }
}

pub(super) fn parse(text: &str) -> Result<Reproducer> {
    #[derive(Deserialize)]
    #[serde(expecting = "a JSON object")]
    struct Versioned {
        version: Option<u64>,
    }
    // The version comes first, since a newer file may differ in any other way.
    let versioned: Versioned = serde_json::from_str(text).map_err(|error| match error.classify() {
        serde_json::error::Category::Eof => anyhow!("it is empty or truncated ({error})"),
        serde_json::error::Category::Data => anyhow!(error),
        _ => anyhow!("it is not valid JSON ({error}); `attnfuzz artifact` converts a raw libFuzzer artifact"),
    })?;
    match versioned.version {
        None => bail!("it has no `version`"),
        Some(VERSION) => {}
        Some(0) => bail!("there is no format version 0"),
        Some(newer) => {
            bail!("it has format version {newer}, and this attnfuzz reads up to version {VERSION}; upgrade attnfuzz")
        }
    }
    let file: File = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(text))?;
    Ok(Reproducer { note: file.note, backend: file.backend, finding: file.finding, case: file.case.case()? })
}

pub(super) fn print(reproducer: &Reproducer) -> Result<String> {
    let Reproducer { note, backend, finding, case } = reproducer.clone();
    Ok(serde_json::to_string_pretty(&File { version: VERSION, note, backend, finding, case: StoredCase::new(&case)? })?
        + "\n")
}

pub(super) fn print_case(case: &Case) -> Result<String> {
    Ok(serde_json::to_string(&StoredCase::new(case)?)?)
}
