//! Tensors that a user has captured from a real model, as a case and its outputs.

mod extras;
mod mask;
mod read;

pub use read::{Raw, Tensors, read};

use crate::case::{AxisOrder, COLUMN, Case, Dtype, LseBase, Part, ROW, Sequence, Tensor, Window, indices};
use crate::text::{list, suggestion};
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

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
    /// Scores become X * tanh(score / X)
    #[arg(long, value_name = "X")]
    pub softcap: Option<f64>,
    /// The axes of q, k and v: batch, head, sequence, dimension
    #[arg(long, default_value = "bhsd")]
    pub layout: AxisOrder,
    /// The axes of the output [default: as --layout]
    #[arg(long, value_name = "LAYOUT")]
    pub out_layout: Option<AxisOrder>,
    /// The dtype that was computed in [default: the narrower of the inputs' and the output's]
    #[arg(long)]
    pub dtype: Option<Dtype>,
    /// The name of the queries
    #[arg(long, value_name = "NAME", default_value = "q")]
    pub q: String,
    /// The name of the keys
    #[arg(long, value_name = "NAME", default_value = "k")]
    pub k: String,
    /// The name of the values
    #[arg(long, value_name = "NAME", default_value = "v")]
    pub v: String,
    /// The name of an output; may be repeated [default: `out` and every `out_*`]
    #[arg(long, value_name = "NAME")]
    pub out: Vec<String>,
    /// The name of a bool or additive mask [default: `mask`, if there is one]
    #[arg(long, value_name = "NAME")]
    pub mask: Option<String>,
    /// The base of the tensor `lse`, if there is one
    #[arg(long, value_name = "BASE", default_value = "natural")]
    pub lse: LseBase,
}

fn window(text: &str) -> Result<Window, String> {
    let side = |side: &str| match side.trim().to_lowercase().as_str() {
        "" | "none" | "-1" => Some(None),
        number => number.parse::<u32>().ok().map(|n| Some(n.into())),
    };
    let sides = text
        .trim_matches(['(', ')'])
        .split_once(',')
        .and_then(|(left, right)| Some(Window { left: side(left)?, right: side(right)? }));
    sides.ok_or("write it as LEFT,RIGHT, such as 1024,0 or 128,none".to_string())
}

pub struct Capture {
    pub case: Case,
    /// The same problem with its mask as it was given, where `case` has that as padding, causality and a window.
    pub masked: Option<Case>,
    pub outputs: Vec<(String, Tensor)>,
    /// The log-sum-exp and the gradients that the file has.
    pub parts: std::collections::BTreeMap<Part, Tensor>,
    /// Keys that no row sees held NaN or infinity, which the case has as zeros.
    pub has_non_finite_padding: bool,
}

impl Reading {
    /// One reading for each dtype among the outputs, so that a narrow one does not loosen the others' bound.
    pub fn by_dtype(&self, tensors: &Tensors) -> Vec<Reading> {
        let names = self.output_names(&tensors.keys().map(String::as_str).collect_vec());
        let dtype = |name: &String| tensors.get(name).and_then(Raw::float_dtype);
        let of = |wanted| Reading {
            out: names.iter().filter(|name| dtype(name) == wanted).cloned().collect(),
            ..self.clone()
        };
        names.iter().map(dtype).unique().map(of).collect()
    }

    /// Builds the case. If the shapes do not fit, says whether another axis order would.
    pub fn capture(&self, tensors: &Tensors) -> Result<Capture> {
        self.build(tensors).map_err(|error| match self.other_layouts().find(|other| other.build(tensors).is_ok()) {
            Some(other) => {
                anyhow::anyhow!("{error:#}\nThe shapes would fit another axis order: try {}", other.layout_flags())
            }
            None => error,
        })
    }

    /// The same reading with the axes in each other order that libraries use.
    pub fn other_layouts(&self) -> impl Iterator<Item = Reading> {
        let orders = [AxisOrder::Bhsd, AxisOrder::Bshd, AxisOrder::Sbhd];
        let own = (self.layout, self.out_layout.unwrap_or(self.layout));
        let pairs = orders.into_iter().cartesian_product(orders).filter(move |&pair| pair != own);
        let pairs = pairs.sorted_by_key(move |&(inputs, out)| (inputs != own.0, inputs != out));
        pairs.map(|(layout, out)| Reading { layout, out_layout: Some(out), ..self.clone() })
    }

    pub fn layout_flags(&self) -> String {
        let out = self
            .out_layout
            .filter(|&out| out != self.layout)
            .map_or(String::new(), |out| format!(" --out-layout {out}"));
        format!("--layout {}{out}", self.layout)
    }

    pub fn output_names(&self, names: &[&str]) -> Vec<String> {
        let found = names
            .iter()
            .filter(|name| **name == "out" || name.starts_with("out_"))
            .map(|name| name.to_string())
            .collect_vec();
        match (self.out.is_empty(), found.is_empty()) {
            (false, _) => self.out.clone(),
            (true, false) => found,
            (true, true) => vec!["out".to_string()],
        }
    }

    /// Of the names in a file, those that this reading uses.
    pub fn wanted(&self, names: &[&str]) -> Result<Vec<String>> {
        let outputs = self.output_names(names).into_iter().map(|name| ("out", name));
        let inputs = [("q", &self.q), ("k", &self.k), ("v", &self.v)]
            .into_iter()
            .chain(self.mask.iter().map(|name| ("mask", name)));
        let mut wanted = Vec::new();
        for (flag, name) in inputs.map(|(flag, name)| (flag, name.clone())).chain(outputs) {
            let held = if names.is_empty() {
                "none".to_string()
            } else {
                list(names.iter().take(12).map(|name| format!("`{name}`")))
            };
            let hint = suggestion(&name, names.iter().copied());
            ensure!(
                names.contains(&name.as_str()),
                "the tensor `{name}` is missing{hint}\nThe file holds {held}; name another with --{flag}"
            );
            wanted.push(name);
        }
        wanted.extend(
            [
                "q_offset",
                "kv_start",
                "kv_end",
                "mask",
                "bias",
                "alibi_slopes",
                "sinks",
                "lse",
                "d_out",
                "dq",
                "dk",
                "dv",
            ]
            .into_iter()
            .filter(|name| names.contains(name))
            .map(String::from),
        );
        Ok(wanted.into_iter().unique().collect())
    }

    pub fn build(&self, tensors: &Tensors) -> Result<Capture> {
        let names = self.output_names(&tensors.keys().map(String::as_str).collect_vec());
        let get = |name: &str| tensors.get(name).with_context(|| format!("the tensor `{name}` is missing"));
        let mut stored = Vec::new();
        for name in [&self.q, &self.k, &self.v].into_iter().chain(&names) {
            stored
                .push(get(name)?.float_dtype().with_context(|| format!("`{name}` must hold floating-point numbers"))?);
        }
        let narrowest = stored.into_iter().max_by(|a, b| a.unit_roundoff().total_cmp(&b.unit_roundoff()));
        let dtype = self.dtype.or(narrowest).unwrap_or(Dtype::F32);
        let input = |name: &str| get(name)?.tensor(self.layout, dtype).with_context(|| format!("`{name}`"));
        let mut case = Case::plain(input(&self.q)?, input(&self.k)?, input(&self.v)?);
        case.validate_shapes()?;
        (case.scale, case.softcap, case.causal) = (self.scale, self.softcap.filter(|&cap| cap != 0.0), self.causal);
        case.window = self.window.unwrap_or(Window::OPEN);

        let output = |name: &String| {
            let output = get(name)?.output(self.out_layout.unwrap_or(self.layout), case.shape().out_dims());
            Ok((name.clone(), output.with_context(|| format!("`{name}`"))?))
        };
        let outputs = names.iter().map(output).collect::<Result<_>>()?;
        let parts = self.add_extras(&mut case, tensors)?;
        case.sequences = self.sequences(&case, tensors)?;
        case.validate_positions()?;
        let mut masked = None;
        if let Some(raw) = tensors.get(self.mask.as_deref().unwrap_or("mask")) {
            (case, masked) = mask::applied(case, raw).context("the mask")?;
        }
        let has_non_finite_padding = self.clear_padding(&mut case)?;
        case.validate()?;
        let masked = masked.filter(|_| !has_non_finite_padding);
        Ok(Capture { case, masked, outputs, parts, has_non_finite_padding })
    }

    fn sequences(&self, case: &Case, tensors: &Tensors) -> Result<Vec<Sequence>> {
        let shape = case.shape();
        let per_sequence = |name: &str| {
            tensors.get(name).map(|raw| raw.integers(shape.batch).with_context(|| format!("`{name}`"))).transpose()
        };
        let (offsets, starts, ends) = (per_sequence("q_offset")?, per_sequence("kv_start")?, per_sequence("kv_end")?);
        let sequence = |b: usize| {
            let edge = |edges: &Option<Vec<i64>>, default| {
                edges.as_ref().map_or(Ok(default), |edges| usize::try_from(edges[b]))
            };
            let (kv_start, kv_end) = (
                edge(&starts, 0).context("`kv_start` is negative")?,
                edge(&ends, shape.kv_len).context("`kv_end` is negative")?,
            );
            let q_offset = match (&offsets, self.align) {
                (Some(offsets), _) => offsets[b],
                (None, Some(Alignment::BottomRight)) => kv_end as i64 - shape.q_len as i64,
                (None, None) if case.is_positional() && shape.q_len != shape.kv_len => bail!(
                    "there are {} queries and {} keys, so the rows' positions are ambiguous: pass --align top-left \
                     (PyTorch's is_causal) or --align bottom-right (FlashAttention, a KV cache), or store `q_offset`",
                    shape.q_len,
                    shape.kv_len
                ),
                (None, _) => 0,
            };
            Ok(Sequence { q_len: shape.q_len, q_offset, kv_start, kv_end })
        };
        (0..shape.batch).map(sequence).collect()
    }

    /// An unused cache slot may hold anything. Anywhere else, a value that is not finite leaves no right answer.
    fn clear_padding(&self, case: &mut Case) -> Result<bool> {
        let mut cleared = false;
        for (input, name) in [&self.q, &self.k, &self.v].into_iter().enumerate() {
            let tensor = case.inputs()[input].clone();
            if tensor.largest().is_finite() {
                continue;
            }
            let (dims, shape) = (tensor.dims(), case.shape());
            for [b, head, key, _] in indices([dims[0], dims[1], dims[ROW], 1]) {
                let Some(column) = tensor.row(b, head, key).iter().position(|x| !x.is_finite()) else { continue };
                let heads = head * shape.group()..(head + 1) * shape.group();
                let used =
                    input == 0 || heads.cartesian_product(0..shape.q_len).any(|(h, row)| case.sees(b, h, row, key));
                let mut index = [b, head, key, 0];
                index[COLUMN] = column;
                let value = tensor.at(index);
                ensure!(
                    !used,
                    "`{name}` holds a non-finite value ({value} in {}) at {index:?}, so the fault lies before attention",
                    tensor.dtype()
                );
            }
            *case.inputs_mut()[input] = tensor.map(|x| if x.is_finite() { x } else { 0.0 });
            cleared = true;
        }
        Ok(cleared)
    }
}
