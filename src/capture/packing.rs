//! Packed and paged tensors, as an engine dumps them, laid out as a dense batch.

use super::names::Role;
use super::raw::{BYTES_PER_ELEMENT, Raw, Stored, element_count};
use super::{Reading, Tensors};
use crate::case::{AxisOrder, check_room, indices};
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

const OF_QUERIES: [Role; 3] = [Role::Q, Role::DOut, Role::Dq];
const OF_KEYS: [Role; 4] = [Role::K, Role::V, Role::Dk, Role::Dv];

/// For each sequence, where each of its rows lies among a tensor's tokens.
struct Places {
    tokens: Vec<Vec<usize>>,
    /// How many leading axes count tokens: one if they are packed, and two if they lie in pages.
    axes: usize,
}

fn whole_numbers(raw: &Raw) -> Result<Vec<usize>> {
    let number = |x: i64| usize::try_from(x).ok().context("it holds a negative number");
    raw.read(|raw| raw.integers(raw.values.len())?.into_iter().map(number).collect())
}

fn lengths_between(starts: &Raw) -> Result<Vec<usize>> {
    let offsets = whole_numbers(starts)?;
    let rises = offsets.len() > 1 && offsets[0] == 0 && offsets.is_sorted();
    ensure!(rises, "`{}` must start at 0 and never fall, with one more entry than there are sequences", starts.name);
    Ok(offsets.iter().tuple_windows().map(|(start, end)| end - start).collect())
}

impl Places {
    fn packed(lengths: &[usize]) -> Places {
        let mut next = 0..;
        Places { tokens: lengths.iter().map(|&length| next.by_ref().take(length).collect()).collect(), axes: 1 }
    }

    /// Entries past a sequence's end may hold anything.
    fn paged(table: &Raw, page_size: usize, lengths: &[usize]) -> Result<Places> {
        let [batch, width] = table.shape[..] else { bail!("it must be [batch, pages of a sequence]") };
        ensure!(batch == lengths.len(), "it has {batch} sequences, but there are {} lengths", lengths.len());
        let of_sequence = |(b, &length): (usize, &usize)| {
            ensure!(
                length <= width * page_size,
                "sequence {b} has {length} keys, but only {width} pages of {page_size}"
            );
            let pages = &table.values[b * width..][..length.div_ceil(page_size.max(1))];
            ensure!(pages.iter().all(|page| *page >= 0.0 && page.fract() == 0.0), "sequence {b} lacks a page");
            Ok((0..length)
                .map(|key| (pages[key / page_size] as usize).saturating_mul(page_size).saturating_add(key % page_size))
                .collect())
        };
        check_room("it", 8.0 * lengths.iter().map(|&length| length as f64).sum::<f64>())?;
        Ok(Places { tokens: lengths.iter().enumerate().map(of_sequence).try_collect()?, axes: 2 })
    }

    fn lengths(&self) -> Vec<usize> {
        self.tokens.iter().map(Vec::len).collect()
    }

    /// From `[tokens.., heads, width]` to four axes in `order`, with zeros where a sequence has no row.
    fn gathered(&self, raw: &Raw, order: AxisOrder) -> Result<Raw> {
        let wanted = ["[tokens, heads, head size]", "[pages, page size, heads, head size]"][self.axes - 1];
        let Some(&[heads, width]) = raw.shape.get(self.axes..) else {
            bail!("its shape is {:?}, but beside these lengths it must be {wanted}", raw.shape)
        };
        let (held, last) = (raw.shape[..self.axes].iter().product::<usize>(), self.tokens.iter().flatten().max());
        ensure!(last.is_none_or(|&last| last < held), "it holds {held} tokens, and the sequences reach past them");
        let dims = [self.tokens.len(), heads, self.lengths().into_iter().max().unwrap_or(0).max(1), width];
        let shape = order.axes().map(|axis| dims[axis]);
        check_room("it", BYTES_PER_ELEMENT * element_count(&shape)? as f64)?;
        let places = order.places();
        let value = |index: [usize; 4]| {
            let [b, head, row, column] = places.map(|place| index[place]);
            self.tokens[b].get(row).map_or(0.0, |token| raw.values[(token * heads + head) * width + column])
        };
        Ok(Raw { name: raw.name.clone(), shape: shape.into(), values: indices(shape).map(value).collect(), ..*raw })
    }

    fn gather(&self, raw: &mut Raw, order: AxisOrder) -> Result<()> {
        *raw = raw.read(|raw| self.gathered(raw, order))?;
        Ok(())
    }

    /// A descale of `[batch, heads]` has as many axes as one for each of `held` packed tokens.
    fn is_for_each_token(&self, Raw { name, shape, .. }: &Raw, held: usize) -> Result<bool> {
        let could_be_by_head = self.axes == 1 && shape.len() == 2 && shape[0] == self.tokens.len();
        let is_unclear = could_be_by_head && shape[0] == held && self.tokens.iter().any(|own| own.len() != 1);
        ensure!(!is_unclear, "`{name}` could have a row for each sequence or for each token; unpack the tensors");
        Ok(shape.len() == self.axes + 1 && !could_be_by_head)
    }

    /// Like [`Places::gather`], for one value for each head of each token.
    fn gather_numbers(&self, raw: &mut Raw, order: AxisOrder) -> Result<()> {
        *raw = raw.with_last_axis();
        self.gather(raw, order)?;
        raw.shape.pop();
        Ok(())
    }
}

impl Tensors {
    fn places_of_keys(&self) -> Result<Option<Places>> {
        let (starts, ends) = (self.roles.get(&Role::CuSeqlensK), self.roles.get(&Role::KvEnd));
        let Some(table) = self.roles.get(&Role::BlockTable) else {
            return starts.map(|starts| self.packed(Role::K, starts, ends)).transpose();
        };
        let lengths = ends.map(whole_numbers).or(starts.map(lengths_between));
        let lengths =
            lengths.context("a `block_table` needs `kv_end` or `cu_seqlens_k`, to say where each sequence ends")??;
        let page_size = self.roles[&Role::K].shape.get(1).copied().unwrap_or(0);
        table.read(|table| Places::paged(table, page_size, &lengths)).map(Some)
    }

    /// Where `used` gives lengths apart from the offsets, there may be a gap after each sequence.
    fn packed(&self, role: Role, starts: &Raw, used: Option<&Raw>) -> Result<Places> {
        let lengths = lengths_between(starts)?;
        let (Raw { name, shape, .. }, total) = (&self.roles[&role], lengths.iter().sum::<usize>());
        ensure!(
            shape.first() >= Some(&total),
            "`{name}` has the shape {shape:?}, but its sequences have {total} tokens"
        );
        let mut places = Places::packed(&lengths);
        if let Some(raw) = used {
            let used = whole_numbers(raw)?;
            let fits = used.len() == lengths.len() && used.iter().zip(&lengths).all(|(used, room)| used <= room);
            ensure!(fits, "`{}` must give each sequence a length that `{}` has room for", raw.name, starts.name);
            places.tokens.iter_mut().zip(used).for_each(|(tokens, used)| tokens.truncate(used));
        }
        Ok(places)
    }

    /// Leaves every tensor dense, in the order that `reading` expects, and keeps each sequence's lengths.
    pub(super) fn unpack(&mut self, reading: &Reading) -> Result<()> {
        let (order, out_order) = (reading.layout, reading.out_layout.unwrap_or(reading.layout));
        if let Some(places) = self.places_of_keys()? {
            let held = self.roles[&Role::K].shape.first().copied().unwrap_or(0);
            for (role, raw) in &mut self.roles {
                let is_of_tokens =
                    matches!(role, Role::KDescale | Role::VDescale) && places.is_for_each_token(raw, held)?;
                if OF_KEYS.contains(role) {
                    places.gather(raw, order)?;
                } else if is_of_tokens {
                    places.gather_numbers(raw, order)?;
                }
            }
            let values = places.lengths().into_iter().map(|length| length as f32).collect_vec();
            let name = self.roles.get(&Role::KvEnd).map_or(Role::KvEnd.to_string(), |raw| raw.name.clone());
            self.roles.insert(Role::KvEnd, Raw { name, stored: Stored::Integer(8), shape: vec![values.len()], values });
        }
        let Some(starts) = self.roles.get(&Role::CuSeqlensQ) else {
            ensure!(!self.roles.contains_key(&Role::QEnd), "`q_end` needs `cu_seqlens_q`");
            return Ok(());
        };
        let places = self.packed(Role::Q, starts, self.roles.get(&Role::QEnd))?;
        let held = self.roles[&Role::Q].shape.first().copied().unwrap_or(0);
        if let Some(descale) = self.roles.get_mut(&Role::QDescale)
            && places.is_for_each_token(descale, held)?
        {
            places.gather_numbers(descale, order)?;
        }
        let is_by_token = |lists: &&mut Raw| matches!(lists.shape[..], [tokens, _] | [tokens, 1, _] if tokens == held);
        if let Some(lists) = self.roles.get_mut(&Role::KvIndices).filter(is_by_token) {
            lists.shape = vec![held, 1, lists.width()];
            places.gather(lists, AxisOrder::Bhsd)?;
        }
        for (role, raw) in self.roles.iter_mut().filter(|(role, _)| OF_QUERIES.contains(role)) {
            places.gather(raw, if *role == Role::DOut { out_order } else { order })?;
        }
        self.outputs.iter_mut().try_for_each(|raw| places.gather(raw, out_order))?;
        if let Some(lse) = self.roles.get_mut(&Role::Lse) {
            let [heads, total] = lse.shape[..] else {
                bail!("`{}` must be [heads, tokens] beside packed queries", lse.name)
            };
            let by_token = (0..total).cartesian_product(0..heads).map(|(token, head)| lse.values[head * total + token]);
            (lse.values, lse.shape) = (by_token.collect(), vec![total, heads]);
            places.gather_numbers(lse, AxisOrder::Bhsd)?;
        }
        self.q_lens = Some(places.lengths());
        Ok(())
    }
}
