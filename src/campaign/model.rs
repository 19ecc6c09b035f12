//! The attention of a real model, read from its Hugging Face `config.json`.

use crate::case::{Favoured, Limits, Sizes};
use crate::files;
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::path::Path;

#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    pub q_heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub value_dim: usize,
    pub favoured: Favoured,
}

impl Model {
    /// `path` is the file, or the model's folder.
    pub fn load(path: &Path) -> Result<Model> {
        let path = if path.is_dir() { &path.join("config.json") } else { path };
        let parse = || Model::from_config(&serde_json::from_str(&files::read_text(path, 16 << 20)?)?);
        parse().with_context(|| format!("the model {}", path.display()))
    }

    fn from_config(config: &Value) -> Result<Model> {
        // A multimodal model keeps its language model's settings one level down.
        let config = config.get("text_config").unwrap_or(config);
        let size = |names: &[&str]| names.iter().find_map(|name| config[name].as_u64()).map(|size| size as usize);
        let q_heads = size(&["num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads"])
            .context("it has no `num_attention_heads`")?;
        let multi_query = config["multi_query"] == true && config["new_decoder_architecture"] != true;
        let kv_heads = if multi_query { 1 } else { size(&["num_key_value_heads", "num_kv_heads"]).unwrap_or(q_heads) };
        let latent = size(&["qk_nope_head_dim"])
            .zip(size(&["qk_rope_head_dim"]))
            .map(|(plain, rotary)| plain.saturating_add(rotary));
        let from_width = || size(&["hidden_size", "n_embd", "d_model", "dim"])?.checked_div(q_heads);
        let head_dim = latent
            .or(size(&["head_dim", "d_kv"]))
            .or_else(from_width)
            .context("it has neither `head_dim` nor `hidden_size`")?;
        let value_dim = size(&["v_head_dim"]).unwrap_or(head_dim);
        ensure!(
            [q_heads, kv_heads, head_dim, value_dim].iter().all(|size| (1..=4096).contains(size)),
            "its heads and head sizes must be from 1 to 4096"
        );
        ensure!(
            q_heads.is_multiple_of(kv_heads),
            "its {q_heads} query heads are not a multiple of its {kv_heads} KV heads"
        );
        let number = |name: &str| config[name].as_f64().filter(|x| (1e-3..1e5).contains(x));
        let favoured = Favoured {
            // `sliding_window` counts the row's own position.
            left_window: size(&["sliding_window"])
                .filter(|&keys| (1..1 << 24).contains(&keys) && config["use_sliding_window"] != false)
                .map(|keys| keys - 1),
            softcap: number("attn_logit_softcapping").filter(|&cap| cap >= 1.0).map(|cap| (cap as f32).to_bits()),
            scale: number("query_pre_attn_scalar").map(|divisor| (divisor.powf(-0.5) as f32).to_bits()),
        };
        Ok(Model { q_heads, kv_heads, head_dim, value_dim, favoured })
    }

    /// The model's head sizes and grouping within `limits`, with its own number of heads or a few groups of them.
    pub fn within(&self, limits: &Limits) -> Option<Limits> {
        let group = self.q_heads / self.kv_heads;
        let near = Limits {
            q_heads: limits.q_heads.intersect(&Sizes::of([group, self.q_heads.min(2 * group), self.q_heads])),
            groups: limits.groups.intersect(&Sizes::of([group])),
            head_dims: limits.head_dims.intersect(&Sizes::of([self.head_dim])),
            value_dims: limits.value_dims.as_ref().map(|dims| dims.intersect(&Sizes::of([self.value_dim]))),
            favoured: self.favoured,
            ..limits.clone()
        };
        (near.emptied().is_none() && (near.value_dims.is_some() || self.value_dim == self.head_dim)).then_some(near)
    }
}
