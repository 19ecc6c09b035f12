//! Version 1 of the reproducer file. `docs/reproducers.md` describes it.

use super::{Reproducer, SavedBackend, SavedFinding, VERSION};
use crate::case::{
    COLUMN, Case, Dims, Dtype, Earlier, MAX_ELEMENTS, Recipe, Shape, Storage, Tensor, check_elements, check_size,
    count_elements, is_default,
};
use crate::options::{Holds, Input};
use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use std::collections::{BTreeMap, BTreeSet};

/// A tensor with no more elements than this is always written out.
const SMALL: usize = 512;
/// Past this many, one sequence stands for a whole batch of the same.
const MOST_LISTED: usize = 16;
const MOST_EARLIER: usize = 256;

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
    /// The calls to make first, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    earlier: Vec<StoredCase>,
}

/// One object holds the shape, the fields of [`Case`] and its tensors.
#[derive(Serialize)]
struct StoredCase {
    shape: Shape,
    #[serde(flatten)]
    options: Case,
    #[serde(flatten)]
    tensors: BTreeMap<Input, StoredTensor>,
}

/// By hand, since serde's `flatten` would hold every number of every tensor as a value, and let unknown fields through.
struct Fields;

impl<'de> Visitor<'de> for Fields {
    type Value = StoredCase;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a case")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<StoredCase, A::Error> {
        let (mut shape, mut tensors, mut options, mut names) = (None, BTreeMap::new(), Map::new(), BTreeSet::new());
        while let Some(name) = map.next_key::<String>()? {
            match Input::all().find(|input| input.to_string() == name) {
                _ if !names.insert(name.clone()) => return Err(Error::custom(format!("duplicate field `{name}`"))),
                Some(input) => tensors.extend(map.next_value::<Option<_>>()?.map(|tensor| (input, tensor))),
                None if name == "shape" => shape = Some(map.next_value()?),
                None => drop(options.insert(name, map.next_value()?)),
            }
        }
        if let Some(input) = Input::all().find(|input| !input.is_optional() && !tensors.contains_key(input)) {
            return Err(Error::custom(format!("missing field `{input}`")));
        }
        let also = format!("expected one of `shape`, `{}`,", Input::all().format("`, `"));
        let options = serde_path_to_error::deserialize(Value::Object(options)).map_err(|error| {
            Error::custom(error.to_string().replace("expected one of `scale`,", &(also + " `scale`,")))
        })?;
        Ok(StoredCase { shape: shape.ok_or(Error::missing_field("shape"))?, tensors, options })
    }
}

impl<'de> Deserialize<'de> for StoredCase {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<StoredCase, D::Error> {
        deserializer.deserialize_map(Fields)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredTensor {
    dtype: Dtype,
    /// Of a bias, which may be broadcast, and of any tensor whose sizes are not the usual ones.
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

fn row_as_json(values: &[f32]) -> serde_json::Result<Box<RawValue>> {
    let numbers = values.iter().map(|x| if x.is_finite() { format!("{x:?}") } else { "null".to_string() });
    RawValue::from_string(format!("[{}]", numbers.format(", ")))
}

fn values_of(rows: &[Box<RawValue>], dims: Dims) -> Result<Vec<f32>> {
    let (count, width, mut values) = (dims[..COLUMN].iter().product::<usize>(), dims[COLUMN], Vec::new());
    ensure!(rows.len() == count, "it has {} rows, but its shape {dims:?} needs {count}", rows.len());
    for (i, row) in rows.iter().map(|row| serde_json::from_str::<Vec<Option<f32>>>(row.get())).enumerate() {
        let row = row.with_context(|| format!("row {i} is not a list of numbers"))?;
        ensure!(row.len() == width, "row {i} has {} values, but its shape {dims:?} needs {width}", row.len());
        values.extend(row.into_iter().map(|x| x.unwrap_or(f32::NEG_INFINITY)));
    }
    Ok(values)
}

impl StoredTensor {
    fn new(input: Input, tensor: &Tensor, shape: Shape) -> Result<StoredTensor> {
        let (values, dims) = (tensor.values(), tensor.dims());
        let constant = || values.iter().map(|x| x.to_bits()).all_equal().then_some(values[0]).filter(|x| x.is_finite());
        let recipe =
            tensor.recipe().cloned().or_else(|| constant().map(Recipe::constant)).filter(|_| values.len() > SMALL);
        let rows = recipe.is_none().then(|| values.chunks(dims[COLUMN]).map(row_as_json).try_collect()).transpose()?;
        let checksum = recipe.as_ref().map(|_| format!("{:016x}", tensor.checksum()));
        let dims = (dims != input.usual_dims(shape) || input.definition().holds == Holds::Scores).then_some(dims);
        Ok(StoredTensor { dtype: tensor.dtype(), dims, storage: tensor.storage, rows, recipe, checksum })
    }

    fn tensor(self, input: Input, shape: Shape) -> Result<Tensor> {
        let dims = self.dims.unwrap_or(input.usual_dims(shape));
        let fits = std::iter::zip(dims, input.full_dims(shape)).all(|(size, full)| size <= full);
        ensure!(fits, "its `dims` disagree with the case's shape");
        check_elements("it", dims)?;
        let mut tensor = match (self.rows, self.recipe) {
            (None, Some(recipe)) if recipe.columns.len() > 16 => bail!("a recipe may have at most 16 `columns`"),
            (None, Some(recipe)) => Tensor::from_recipe(dims, self.dtype, recipe),
            (Some(rows), None) => Tensor::new(dims, self.dtype, values_of(&rows, dims)?),
            _ => bail!("it needs either `rows` or a `recipe`"),
        };
        ensure!(
            self.checksum.is_none_or(|checksum| checksum == format!("{:016x}", tensor.checksum())),
            "its values do not match its checksum; if you changed the shape, dtype or recipe, delete the checksum"
        );
        tensor.storage = self.storage;
        Ok(tensor)
    }
}

impl StoredCase {
    fn new(case: &Case) -> Result<StoredCase> {
        let (shape, mut options) = (case.shape(), Case { earlier: Earlier::None, ..case.clone() });
        if options.sequences.len() > MOST_LISTED && options.sequences.iter().all_equal() {
            options.sequences.truncate(1);
        }
        let stored = |(input, tensor): (Input, _)| Ok((input, StoredTensor::new(input, tensor, shape)?));
        Ok(StoredCase { shape, options, tensors: case.tensors().map(stored).collect::<Result<_>>()? })
    }

    fn case(self) -> Result<Case> {
        let StoredCase { shape, options: mut case, tensors } = self;
        check_size(shape, tensors.contains_key(&Input::Mask))?;
        let others = tensors.iter().filter(|(input, _)| input.is_optional());
        let others = others.map(|(input, stored)| count_elements(stored.dims.unwrap_or(input.usual_dims(shape))));
        shape.check_memory(others.sum(), tensors.contains_key(&Input::DOut))?;
        for (input, stored) in tensors {
            case.set_tensor(input, stored.tensor(input, shape).with_context(|| format!("tensor {input}"))?);
        }
        if let [one] = case.sequences[..] {
            case.sequences = vec![one; shape.batch];
        }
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
            bail!("it has format version {newer}, and this attnfuzz reads up to {VERSION}; upgrade attnfuzz")
        }
    }
    let file: File = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(text))?;
    ensure!(file.earlier.len() <= MOST_EARLIER, "it has over {MOST_EARLIER} `earlier` calls");
    let mut earlier = Vec::new();
    let mut elements = 0.0;
    for stored in file.earlier {
        earlier.push(stored.case().context("one of the `earlier` calls")?);
        elements +=
            earlier.last().into_iter().flat_map(Case::tensors).map(|(_, it)| it.values().len() as f64).sum::<f64>();
        ensure!(elements <= MAX_ELEMENTS, "its `earlier` calls are too large: the limit is 2^28 elements in all");
    }
    let earlier = if earlier.is_empty() { Earlier::None } else { Earlier::These(earlier) };
    Ok(Reproducer {
        note: file.note,
        backend: file.backend,
        finding: file.finding,
        case: Case { earlier, ..file.case.case()? },
    })
}

pub(super) fn print(reproducer: &Reproducer) -> Result<String> {
    let Reproducer { note, backend, finding, case } = reproducer.clone();
    let earlier = if let Earlier::These(cases) = &case.earlier {
        cases.iter().map(StoredCase::new).try_collect()?
    } else {
        Vec::new()
    };
    let file = File { version: VERSION, note, backend, finding, case: StoredCase::new(&case)?, earlier };
    Ok(serde_json::to_string_pretty(&file)? + "\n")
}

pub(super) fn print_case(case: &Case) -> Result<String> {
    Ok(serde_json::to_string(&StoredCase::new(case)?)?)
}
