//! Which of a file's tensors is which. What is left over is listed, or refused if it may change the right answer.

use super::Reading;
use crate::options::keywords;
use crate::text::{list, shell_word, suggestion};
use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use std::collections::BTreeMap;
use strum::VariantArray;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Role {
    Q,
    K,
    V,
    Out,
    Mask,
    Bias,
    AlibiSlopes,
    Sinks,
    QDescale,
    KDescale,
    VDescale,
    KvIndices,
    QOffset,
    KvStart,
    Spans,
    CausalPerSequence,
    CuSeqlensQ,
    QEnd,
    CuSeqlensK,
    BlockTable,
    KvEnd,
    Lse,
    DOut,
    Dq,
    Dk,
    Dv,
    Scale,
    Softcap,
    Causal,
    Window,
    SlidingWindow,
    Chunk,
    Dropout,
}

/// Parts of names that say "this changes who sees whom, or the scores", where no role tells us how.
const TELLTALES: &str = "mask seqlen kvlen contextlen seqused segment blocktable pagetable descale window softcap causal \
    alibi attnbias posbias relativebias leftpad sink indices";
/// How the results of a second implementation tend to be named.
const RESULTS: [&str; 7] = ["output_", "attn_output_", "attn_out_", "lse_", "dq_", "dk_", "dv_"];

pub(super) fn is_telltale(name: &str) -> bool {
    // A keyword that has no role yet must not be passed over in silence.
    let name = plain(name);
    let is_unread = keywords().any(|(keyword, ..)| plain(&keyword.to_string()) == name && Role::of(&name).is_none());
    // The longest length only sizes a kernel's grid.
    (is_unread || TELLTALES.split(' ').any(|part| name.contains(part))) && !name.starts_with("maxseqlen")
}

/// Letter case and separators do not count, so `dQ`, `d_q` and `dq` are one name.
fn plain(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

impl Role {
    /// What libraries call it, besides its own name.
    fn other_names(self) -> &'static [&'static str] {
        match self {
            Role::Q => &["query", "queries", "query_states", "query_layer", "q_states", "xq"],
            Role::K => &["key", "keys", "key_states", "key_layer", "k_states", "xk", "k_cache", "key_cache"],
            Role::V => &["value", "values", "value_states", "value_layer", "v_states", "xv", "v_cache", "value_cache"],
            Role::Out => &["o", "output", "attn_output", "attn_out", "attention_output", "context", "context_layer"],
            Role::Mask => &["attention_mask", "attn_mask", "causal_mask"],
            Role::Bias => &["attn_bias", "attention_bias", "position_bias"],
            Role::AlibiSlopes => &["slopes"],
            Role::Sinks => &["sink", "s_aux", "attention_sinks"],
            Role::QDescale => &["q_scale"],
            Role::KvIndices => &["topk_indices", "gather_kv_indices"],
            Role::QEnd => &["seqused_q"],
            Role::KDescale => &["k_scale"],
            Role::VDescale => &["v_scale"],
            Role::KvEnd => &["cache_seqlens", "seqused_k", "kv_lens"],
            Role::Lse => &["softmax_lse", "logsumexp", "out_lse"],
            Role::DOut => &["do", "grad_out", "grad_output", "out_grad", "grad_o", "d_output"],
            Role::Dq => &["grad_q", "q_grad", "d_query", "grad_query", "query_grad"],
            Role::Dk => &["grad_k", "k_grad", "d_key", "grad_key", "key_grad"],
            Role::Dv => &["grad_v", "v_grad", "d_value", "grad_value", "value_grad"],
            Role::Scale => &["softmax_scale", "sm_scale", "scaling", "attn_scale"],
            Role::Softcap => &["logit_cap", "logits_soft_cap", "attn_logit_softcapping"],
            Role::Causal => &["is_causal"],
            Role::Window => &["window_size"],
            Role::Chunk => &["attention_chunk", "attention_chunk_size"],
            Role::Dropout => &["dropout_p", "attention_dropout"],
            Role::Spans => &["mm_prefix_range"],
            Role::CuSeqlensQ => &["query_start_loc"],
            Role::BlockTable => &["block_tables", "page_table"],
            Role::QOffset | Role::KvStart | Role::CausalPerSequence | Role::CuSeqlensK | Role::SlidingWindow => &[],
        }
    }

    pub(super) fn of(name: &str) -> Option<Role> {
        let name = plain(name);
        let is_called =
            |it: &Role| plain(&it.to_string()) == name || it.other_names().iter().any(|it| plain(it) == name);
        Role::VARIANTS.iter().copied().find(is_called)
    }

    /// Whether it is a number or two, which a file may hold beside its tensors.
    pub(super) fn is_option(self) -> bool {
        self >= Role::Scale
    }
}

#[derive(Default)]
pub(super) struct Names {
    /// Outputs are apart, since there may be several.
    pub roles: BTreeMap<Role, String>,
    pub outputs: Vec<String>,
    pub unused: Vec<String>,
}

impl Names {
    pub fn wanted(&self) -> impl Iterator<Item = &String> {
        self.roles.values().chain(&self.outputs).unique()
    }
}

fn quoted<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    const MOST: usize = 12;
    let mut names = names.into_iter().map(|name| format!("`{name}`")).collect_vec();
    if names.len() > MOST {
        let rest = format!("{} more", names.len() - MOST);
        names.splice(MOST.., [rest]);
    }
    if names.is_empty() { "none".to_string() } else { list(names) }
}

/// The error for a tensor that must be there.
fn missing(name: &str, flag: Role, held: &[&str]) -> anyhow::Error {
    let groups =
        held.iter().filter_map(|name| name.rsplit_once(['.', '/'])).filter(|(_, last)| Role::of(last) == Some(flag));
    let advice = match groups.map(|(group, _)| group).next() {
        Some(group) => format!("they are in groups, so choose one, as with --prefix {}", shell_word(group)),
        None => format!("name another with --{flag}"),
    };
    let hint = suggestion(name, held.iter().copied());
    anyhow::anyhow!("the tensor `{name}` is missing{hint}\nThe file holds {}; {advice}", quoted(held.iter().copied()))
}

impl Reading {
    fn named(&self, role: Role) -> Vec<&String> {
        match role {
            Role::Q => self.q.iter().collect(),
            Role::K => self.k.iter().collect(),
            Role::V => self.v.iter().collect(),
            Role::Mask => self.mask.iter().collect(),
            Role::Out => self.out.iter().collect(),
            _ => Vec::new(),
        }
    }

    /// Whether a flag says what the file might.
    fn overrides(&self, role: Role) -> bool {
        match role {
            Role::Scale => self.scale.is_some(),
            Role::Softcap => self.softcap.is_some(),
            Role::Causal => self.causal,
            Role::Chunk => self.chunk.is_some(),
            Role::Window | Role::SlidingWindow => self.window.is_some(),
            _ => !self.named(role).is_empty(),
        }
    }

    /// Whether a tensor that has been given no role may have been meant for one.
    fn may_matter(&self, local: &str) -> bool {
        let last = local.rsplit(['.', '/']).next().unwrap_or(local);
        let is_result = RESULTS.iter().any(|start| local.to_lowercase().starts_with(start));
        match (Role::of(local), Role::of(last)) {
            // A flag settles which tensor is meant, but a second mask may have been applied as well.
            (Some(role), _) => role == Role::Mask || !self.overrides(role),
            (None, Some(role)) if role.is_option() => !self.overrides(role),
            _ => is_telltale(local) || (is_result && self.out.is_empty()),
        }
    }

    /// A name without the prefix; `None` if it belongs to another group. Masks and options at the top hold for all groups.
    fn local<'a>(&self, name: &'a str) -> Option<&'a str> {
        let Some(prefix) = &self.prefix else { return Some(name) };
        let is_shared = |role: Role| (Role::Mask..=Role::KvEnd).contains(&role) || role.is_option();
        let Some(rest) = name.strip_prefix(prefix.as_str()) else {
            return (!name.contains(['.', '/']) && Role::of(name).map_or(is_telltale(name), is_shared)).then_some(name);
        };
        if prefix.ends_with(['.', '/', '_']) { Some(rest) } else { rest.strip_prefix(['.', '/', '_']) }
    }

    pub(super) fn choose(&self, held: &[&str]) -> Result<Names> {
        let mut names = Names::default();
        let mut free = held.iter().filter_map(|&name| Some((name, self.local(name)?))).collect_vec();
        let is_ignored = |name: &str| self.ignore.iter().any(|glob| wildmatch::WildMatch::new(glob).matches(name));
        free.retain(|&(name, local)| !is_ignored(name) && !is_ignored(local));
        for (&role, given) in
            Role::VARIANTS.iter().flat_map(|role| self.named(*role).into_iter().map(move |name| (role, name)))
        {
            let found = held.iter().find(|&&name| name == given || self.local(name) == Some(given));
            let found = found.ok_or_else(|| missing(given, role, held))?.to_string();
            free.retain(|&(name, _)| name != found);
            match role {
                Role::Out => names.outputs.push(found),
                _ => drop(names.roles.insert(role, found)),
            }
        }
        for &role in Role::VARIANTS.iter().filter(|&&role| !self.overrides(role)) {
            let found = candidates(role, &free)?;
            ensure!(!found.is_empty() || role > Role::Out, missing(&role.to_string(), role, held));
            match role {
                Role::Out => names.outputs = found,
                _ => names.roles.extend(found.into_iter().map(|name| (role, name))),
            }
        }
        names.unused = held.iter().map(|name| name.to_string()).filter(|name| !names.wanted().contains(name)).collect();
        let mut unclear =
            free.iter().filter(|&&(name, local)| !names.wanted().contains(&name.to_string()) && self.may_matter(local));
        if let Some(&(name, local)) = unclear.next() {
            let word = shell_word(name);
            let advice = match Role::of(local) {
                Some(role) if role <= Role::Out => format!("If it is meant as `{role}`, pass --{role} {word}"),
                _ if plain(local).contains("mask") && !names.roles.contains_key(&Role::Mask) => {
                    format!("If it is a mask that is true or 0 where a key is seen, pass --mask {word}")
                }
                _ => "If it is, store it under one of the names that --help gives".to_string(),
            };
            bail!(
                "`{name}` may be needed for the right answer, and was not read. {advice}; if not, pass --ignore {word}"
            );
        }
        Ok(names)
    }
}

/// The tensors that have a role: one at most, but for outputs. `free` has each one's whole and local name.
fn candidates(role: Role, free: &[(&str, &str)]) -> Result<Vec<String>> {
    let with = |test: &dyn Fn(&str) -> bool| free.iter().filter(|it| test(it.1)).map(|it| it.0.into()).collect_vec();
    let is_further_output = |local: &str| local.to_lowercase().starts_with("out_") && Role::of(local).is_none();
    let is_own = |local: &str| match role {
        Role::Out => local.eq_ignore_ascii_case("out") || is_further_output(local),
        // A second mask or bias would change the answer, so there its own name does not settle the matter.
        _ => role < Role::Out && local == role.to_string(),
    };
    let own = with(&is_own);
    if !own.is_empty() {
        return Ok(own);
    }
    let others = with(&|local| Role::of(local) == Some(role));
    let flag = if role <= Role::Mask { format!("name one with --{role}, or ") } else { String::new() };
    let names = quoted(others.iter().map(String::as_str));
    ensure!(others.len() <= 1, "{names} could each be `{role}`; {flag}leave the others out with --ignore");
    Ok(others)
}
