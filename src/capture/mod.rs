//! Tensors that a user has captured from a real model, as a case and its outputs.

mod lists;
mod mask;
mod names;
mod options;
mod packing;
mod quantised;
mod raw;
mod read;

pub use read::{read, read_safetensors};

use crate::case::{AxisOrder, COLUMN, Case, Dtype, HEAD, Part, ROW, RowIndex, Tensor, Window, indices};
use crate::limits::LseBase;
use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use names::Role;
use raw::{Raw, Stored};
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Alignment {
    TopLeft,
    BottomRight,
}

/// What was asked of the attention, and where the tensors are in the file.
#[derive(Clone, Debug, clap::Args)]
pub struct Reading {
    /// The scale of the scores [default: 1/sqrt(D)]
    #[arg(long, value_name = "X", allow_hyphen_values = true)]
    pub scale: Option<f64>,
    /// Rows see no later key
    #[arg(long)]
    pub causal: bool,
    /// Where rows stand when there are more or fewer of them than keys, unless the file has `q_offset`
    #[arg(long)]
    pub align: Option<Alignment>,
    /// Keys seen to each side, inclusive; `none` or -1 leaves a side open
    #[arg(long, value_name = "LEFT,RIGHT", allow_hyphen_values = true, value_parser = window)]
    pub window: Option<Window>,
    /// Rows see only the keys of their own chunk of this many
    #[arg(long, value_name = "N")]
    pub chunk: Option<usize>,
    /// Scores become X * tanh(score / X)
    #[arg(long, value_name = "X")]
    pub softcap: Option<f64>,
    /// The axes of q, k and v: batch, head, sequence, dimension
    #[arg(long, default_value = "bhsd")]
    pub layout: AxisOrder,
    /// The axes of the output [default: as --layout]
    #[arg(long, value_name = "LAYOUT")]
    pub out_layout: Option<AxisOrder>,
    /// The number of query heads in the last axis, for tensors of the shape [batch, length, heads * size]
    #[arg(long, value_name = "N")]
    pub heads: Option<usize>,
    /// The dtype that was computed in [default: the inputs']
    #[arg(long)]
    pub dtype: Option<Dtype>,
    /// The name of the queries [default: `q`, `query`, `query_states` or the like]
    #[arg(long, value_name = "NAME")]
    pub q: Option<String>,
    /// The name of the keys
    #[arg(long, value_name = "NAME")]
    pub k: Option<String>,
    /// The name of the values
    #[arg(long, value_name = "NAME")]
    pub v: Option<String>,
    /// The name of an output; may be repeated [default: `out` and every `out_*`, or `attn_output` or the like]
    #[arg(long, value_name = "NAME")]
    pub out: Vec<String>,
    /// The name of a bool or additive mask [default: `mask`, `attention_mask` or `attn_mask`, if there is one]
    #[arg(long, value_name = "NAME")]
    pub mask: Option<String>,
    /// Read only the tensors whose names start with this, such as one layer's of a nested file
    #[arg(long, value_name = "TEXT")]
    pub prefix: Option<String>,
    /// The name or glob of a tensor that played no part; may be repeated
    #[arg(long, value_name = "NAME")]
    pub ignore: Vec<String>,
    /// The base of the tensor `lse`, if there is one
    #[arg(long, value_name = "BASE", default_value = "natural")]
    pub lse: LseBase,
}

fn window(text: &str) -> Result<Window, String> {
    let side = |side: &str| match side.trim().to_lowercase().as_str() {
        "" | "none" | "-1" => Some(None),
        number => number.parse::<u32>().ok().map(|n| Some(n.into())),
    };
    let sides = text.trim_matches(['(', ')']).split_once(',');
    let window = sides.and_then(|(left, right)| Some(Window { left: side(left)?, right: side(right)? }));
    window.ok_or("write it as LEFT,RIGHT, such as 1024,0 or 128,none".to_string())
}

/// What has been read from a file.
pub struct Tensors {
    roles: BTreeMap<Role, Raw>,
    outputs: Vec<Raw>,
    /// Of each sequence, if the queries were packed.
    q_lens: Option<Vec<usize>>,
    /// The names of the file's other tensors.
    pub unused: Vec<String>,
}

impl Tensors {
    fn read<T>(&self, role: Role, convert: impl FnOnce(&Raw) -> Result<T>) -> Result<Option<T>> {
        self.roles.get(&role).map(|raw| raw.read(convert)).transpose()
    }

    fn inputs(&self) -> [&Raw; 3] {
        [Role::Q, Role::K, Role::V].map(|role| &self.roles[&role])
    }

    pub fn has_four_axes(&self) -> bool {
        self.inputs()[0].shape.len() == 4
    }

    pub fn has_f64(&self) -> bool {
        self.inputs().iter().any(|raw| raw.stored == Stored::F64)
    }

    /// Such as "`attention_mask` as mask", for each that is not under its own name or is an option.
    pub fn readings(&self) -> Vec<String> {
        let notable = self.roles.iter().filter(|(role, raw)| role.is_option() || raw.name != role.to_string());
        notable.map(|(role, raw)| format!("`{}` as {role}", raw.name)).collect()
    }
}

#[derive(Default)]
pub struct Capture {
    pub case: Case,
    /// The same problem with its mask as it was given, where `case` has that as padding, causality and a window.
    pub masked: Option<Case>,
    pub outputs: Vec<(String, Tensor)>,
    /// The log-sum-exp and the gradients that the file has.
    pub parts: BTreeMap<Part, Tensor>,
    /// Keys that no row sees held NaN or infinity, which the case has as zeros.
    pub has_non_finite_padding: bool,
    /// The rows of the queries that a tokenizer's mask marks as padding.
    pub padded_queries: Vec<RowIndex>,
    /// Why it may not pass: inputs had to be rounded to the dtype of another tensor, and nobody has said so.
    pub narrowed: Option<String>,
}

impl Reading {
    /// One reading for each dtype among the outputs, so that a narrow one does not loosen the others' bound.
    pub fn by_dtype(&self, tensors: &Tensors) -> Vec<Reading> {
        let of = |dtype| {
            let outputs = tensors.outputs.iter().filter(|raw| raw.float_dtype() == dtype);
            Reading { out: outputs.map(|raw| raw.name.clone()).collect(), ..self.clone() }
        };
        tensors.outputs.iter().map(Raw::float_dtype).unique().map(of).collect()
    }

    /// Builds the case. If the shapes do not fit, says how else they might be read.
    pub fn capture(&self, tensors: &Tensors) -> Result<Capture> {
        self.build(tensors).map_err(|error| {
            let other = self.other_layouts().find(|other| other.build(tensors).is_ok());
            let fitting =
                other.map(|other| format!("The shapes would fit another axis order: try {}", other.layout_flags()));
            anyhow::anyhow!([format!("{error:#}")].into_iter().chain(fitting).chain(self.open_axes(tensors)).join("\n"))
        })
    }

    /// What to tell the user if the inputs have too few axes to say where their heads are.
    pub fn open_axes(&self, tensors: &Tensors) -> Option<String> {
        let [Raw { name, shape, .. }, ..] = tensors.inputs();
        let advice = "If its last axis holds several heads, pass --heads N; if it holds one, pass --heads 1 or give the \
                      tensors all four axes";
        let is_open = self.heads.is_none() && (2..4).contains(&shape.len());
        is_open.then(|| format!("`{name}` has the shape {shape:?}, which does not say where the heads are. {advice}"))
    }

    /// The same reading with the axes in each other order that libraries use.
    fn other_layouts(&self) -> impl Iterator<Item = Reading> {
        let orders = [AxisOrder::Bhsd, AxisOrder::Bshd, AxisOrder::Sbhd];
        let own = (self.layout, self.out_layout.unwrap_or(self.layout));
        let pairs = orders.into_iter().cartesian_product(orders).filter(move |&pair| pair != own);
        let pairs = pairs.sorted_by_key(move |&(inputs, out)| (inputs != own.0, inputs != out));
        pairs.map(|(layout, out)| Reading { layout, out_layout: Some(out), ..self.clone() })
    }

    /// Those, and the same reading with each other number of heads that the last axis may hold.
    pub fn other_readings(&self, tensors: &Tensors) -> impl Iterator<Item = Reading> {
        let [q, ..] = tensors.inputs();
        let counts = (1..=if q.shape.len() < 4 { q.width().min(256) } else { 0 })
            .filter(|&heads| q.width().is_multiple_of(heads));
        let counts = counts.map(Some).chain([None]).filter(|&heads| heads != self.heads).collect_vec();
        self.other_layouts().chain(counts.into_iter().map(|heads| Reading { heads, ..self.clone() }))
    }

    pub fn layout_flags(&self) -> String {
        let out = self.out_layout.filter(|&out| out != self.layout).map(|out| format!("--out-layout {out}"));
        let layout =
            (self.heads.is_none() || self.layout != AxisOrder::Bhsd).then(|| format!("--layout {}", self.layout));
        layout.into_iter().chain(out).chain(self.heads.map(|heads| format!("--heads {heads}"))).join(" ")
    }

    fn inputs(&self, tensors: &Tensors, dtype: Dtype) -> Result<Case> {
        let [q, k, v] = tensors.inputs();
        let Some(heads) = self.heads else {
            let [q, k, v] = [q, k, v].map(|raw| raw.read(|raw| raw.tensor(self.layout, dtype)));
            return Ok(Case::plain(q?, k?, v?));
        };
        let q = q.read(|raw| raw.split(heads, self.layout, dtype))?;
        let (found, order) = (q.dims()[HEAD], self.layout);
        ensure!(found == heads, "--heads is {heads}, but the queries have {found} in the order {order}");
        let k = k.read(|raw| raw.split(raw.width().div_ceil(q.dims()[COLUMN].max(1)), self.layout, dtype))?;
        let v = v.read(|raw| raw.split(k.dims()[HEAD], self.layout, dtype))?;
        Ok(Case::plain(q, k, v))
    }

    /// The dtype that was computed in and, if inputs have to be rounded to it though nobody has said so, why it may not pass.
    fn dtype(&self, tensors: &Tensors, outputs: &[&Raw]) -> Result<(Dtype, Option<String>)> {
        tensors.code()?;
        let floats = tensors.inputs().into_iter().filter(|raw| !matches!(raw.stored, Stored::Code(_))).collect_vec();
        let stored = floats.iter().chain(outputs).copied();
        let stored: Vec<_> = stored.map(|raw| raw.read(Raw::floats).map(|dtype| (dtype, raw))).try_collect()?;
        let narrowest = stored.iter().max_by_key(|(dtype, _)| dtype.unit_roundoff().to_bits());
        let (None, Some(&(dtype, Raw { name: narrow, .. }))) = (self.dtype, narrowest) else {
            return Ok((self.dtype.unwrap_or_default(), None));
        };
        let is_rounded = |raw: &Raw| raw.values.iter().any(|&x| x.is_finite() && dtype.round(x) != x);
        let why = |(wide, Raw { name, .. }): &(Dtype, &Raw)| {
            format!(
                "{dtype}, the dtype of `{narrow}`, is narrower than the {wide} of the input `{name}`. It would be within \
                 rounding for {dtype} inputs; if that loss is intended, pass --dtype {dtype}"
            )
        };
        Ok((dtype, stored[..floats.len()].iter().find(|&&(own, raw)| own != dtype && is_rounded(raw)).map(why)))
    }

    pub fn build(&self, tensors: &Tensors) -> Result<Capture> {
        let outputs = tensors.outputs.iter().filter(|raw| self.out.contains(&raw.name)).collect_vec();
        let (dtype, narrowed) = self.dtype(tensors, &outputs)?;
        let mut case = self.inputs(tensors, dtype)?;
        case.validate_shapes()?;
        self.dequantise(&mut case, tensors)?;
        self.set_options(&mut case, tensors)?;

        let (order, dims) = (self.out_layout.unwrap_or(self.layout), case.shape().out_dims());
        let output = |raw: &Raw| Ok((raw.name.clone(), raw.output(order, dims)?));
        let outputs: Vec<(String, Tensor)> = outputs.into_iter().map(|raw| raw.read(output)).try_collect()?;
        let parts = self.add_tensors(&mut case, tensors)?;
        case.sequences = self.sequences(&case, tensors)?;
        case.validate_options()?;
        let (mut masked, mut padded_queries) = (None, Vec::new());
        if let Some(raw) = tensors.roles.get(&Role::KvIndices) {
            ensure!(!tensors.roles.contains_key(&Role::Mask), "`{}` takes the place of a mask; --ignore one", raw.name);
            raw.read(|raw| lists::apply(&mut case, raw))?;
        }
        match tensors.roles.get(&Role::Mask) {
            Some(_) if tensors.q_lens.is_some() => {
                bail!("a mask beside packed queries has no one meaning; pass --ignore for it, or unpack them")
            }
            Some(raw) if raw.is_bias() && case.bias.is_none() => {
                let (bias, dims) = (raw.read(options::bias)?, raw.read(|raw| mask::dims(raw, &case))?);
                case.bias = Some(Tensor::exact(dims, bias.dtype(), bias.values().to_vec()));
            }
            Some(raw) => {
                if raw.is_tokenizers_mask(&case) && case.shape().q_len == case.shape().kv_len {
                    let padded = case.rows().zip(&raw.values).filter(|(_, token)| **token == 0.0);
                    padded_queries =
                        padded.cartesian_product(0..case.shape().q_heads).map(|(((b, i), _), h)| [b, h, i]).collect();
                }
                (case, masked) = raw.read(|raw| mask::applied(case, raw))?;
            }
            None => {}
        }
        if outputs.first().is_some_and(|(_, output)| is_zero_in(output, &padded_queries)) {
            // Those rows are constant, so they add nothing to the gradients.
            case.d_out = case.d_out.as_ref().map(|d_out| d_out.with_rows(padded_queries.iter().copied(), |_, _| 0.0));
        }
        let has_non_finite_padding = clear_padding(&mut case, tensors)?;
        case.validate()?;
        let masked = masked.filter(|_| !has_non_finite_padding);
        Ok(Capture { case, masked, outputs, parts, has_non_finite_padding, padded_queries, narrowed })
    }
}

/// Whether there are such rows, and they are all zeros.
pub fn is_zero_in(tensor: &Tensor, rows: &[RowIndex]) -> bool {
    !rows.is_empty() && rows.iter().all(|&[b, h, row]| tensor.row(b, h, row).iter().all(|&x| x == 0.0))
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NonFiniteInput(String);

/// An unused cache slot may hold anything. Anywhere else, a value that is not finite leaves no right answer.
fn clear_padding(case: &mut Case, tensors: &Tensors) -> Result<bool> {
    let mut cleared = false;
    for (input, Raw { name, .. }) in tensors.inputs().into_iter().enumerate() {
        let tensor = case.inputs()[input].clone();
        if tensor.largest().is_finite() {
            continue;
        }
        let (dims, shape) = (tensor.dims(), case.shape());
        for [b, head, key, _] in indices([dims[0], dims[1], dims[ROW], 1]) {
            let Some(column) = tensor.row(b, head, key).iter().position(|x| !x.is_finite()) else { continue };
            let heads = head * shape.group()..(head + 1) * shape.group();
            let used = input == 0 || heads.cartesian_product(0..shape.q_len).any(|(h, row)| case.sees(b, h, row, key));
            let index = [b, head, key, column];
            let value = format!("{} in {}", tensor.at(index), tensor.dtype());
            let earlier = "so the fault lies before attention";
            ensure!(
                !used,
                NonFiniteInput(format!("`{name}` holds a non-finite value ({value}) at {index:?}, {earlier}"))
            );
        }
        *case.inputs_mut()[input] = tensor.map(|x| if x.is_finite() { x } else { 0.0 });
        cleared = true;
    }
    Ok(cleared)
}
