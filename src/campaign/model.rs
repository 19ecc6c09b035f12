//! The attention of a real model, read from its Hugging Face `config.json` by `python/attnfuzz/model_config.py`.

use crate::backend::{python_answer, python_command};
use crate::case::{Favoured, Limits, Sizes};
use crate::files;
use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use std::path::Path;

/// One shape of attention that a model's layers have.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Model {
    #[serde(skip)]
    pub name: String,
    pub q_heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub value_dim: usize,
    /// How many keys a row sees, counting its own position.
    pub window: Option<usize>,
    pub softcap: Option<f32>,
    pub scale: Option<f32>,
}

impl Model {
    /// `path` is the file, or the model's folder.
    pub fn load(path: &Path, python: &Path) -> Result<Vec<Model>> {
        let file = if path.is_dir() { &path.join("config.json") } else { path };
        let read = || {
            let config = files::read_text(file, 16 << 20)?;
            let answer = python_answer(python_command(python, "model_config")?, config.as_bytes())?;
            let models: Vec<Model> = serde_json::from_str(answer.lines().last().unwrap_or_default())?;
            ensure!(models.iter().all(|model| model.kv_heads > 0), "it has no KV heads");
            Ok(models.into_iter().map(|model| Model { name: path.display().to_string(), ..model }).collect())
        };
        read().with_context(|| format!("the model {}", file.display()))
    }

    fn favoured(&self) -> Favoured {
        Favoured {
            left_window: self.window.filter(|keys| (1..1 << 24).contains(keys)).map(|keys| keys - 1),
            softcap: self.softcap.filter(|cap| (1.0..1e5).contains(cap)).map(f32::to_bits),
            scale: self.scale.filter(|scale| (1e-4..100.0).contains(scale)).map(f32::to_bits),
        }
    }

    /// The model's head sizes and grouping within `limits`, with its own number of heads or a few groups of them.
    /// The error completes "it cannot take ...".
    pub fn within(&self, limits: &Limits) -> Result<Limits, String> {
        let group = self.q_heads / self.kv_heads;
        let near = Limits {
            q_heads: limits.q_heads.intersect(&Sizes::of([group, self.q_heads.min(2 * group), self.q_heads])),
            groups: limits.groups.intersect(&Sizes::of([group])),
            head_dims: limits.head_dims.intersect(&Sizes::of([self.head_dim])),
            value_dims: limits.value_dims.as_ref().map(|dims| dims.intersect(&Sizes::of([self.value_dim]))),
            favoured: self.favoured(),
            ..limits.clone()
        };
        if near.feasible_groups().is_empty() {
            Err(format!("{} query heads for {} KV heads", self.q_heads, self.kv_heads))
        } else if near.head_dims.is_empty() {
            Err(format!("a head size of {}", self.head_dim))
        } else if near.value_dims.as_ref().map_or(self.value_dim != self.head_dim, Sizes::is_empty) {
            Err(format!("a V head size of {} beside Q's {}", self.value_dim, self.head_dim))
        } else {
            Ok(near)
        }
    }
}
