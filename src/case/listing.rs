//! A mask as the lists of keys that sparse attention is given.

use super::{Case, mix};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

/// How each row's list is written. No right answer depends on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Listing {
    /// The keys are in no order, as a top-k selection leaves them.
    pub shuffled: bool,
    /// Entries that name no key lie among the others, and one more of them comes first.
    pub gaps: bool,
    /// Even the longest list has this many entries that name no key.
    pub spare: usize,
}

impl Listing {
    pub const NO_KEY: i32 = -1;
}

impl Case {
    /// `[batch][row][entry]`. Without a mask, a row lists all keys of its sequence. Padding is never listed.
    pub fn key_lists(&self) -> Vec<Vec<Vec<i32>>> {
        let (listing, shape) = (self.kv_indices.unwrap_or_default(), self.shape());
        let keys_of = |batch: usize, row: usize| {
            let (sequence, mask) = (self.sequences[batch], self.mask_row(batch, 0, row));
            let is_listed = |&key: &usize| row < sequence.q_len && mask.is_none_or(|mask| mask[key] != 0.0);
            sequence.keys().filter(is_listed).map(|key| key as i32).collect_vec()
        };
        let mut lists =
            (0..shape.batch).map(|b| (0..shape.q_len).map(|row| keys_of(b, row)).collect_vec()).collect_vec();
        let width =
            (lists.iter().flatten().map(Vec::len).max().unwrap_or(0) + listing.spare + usize::from(listing.gaps))
                .max(1);
        for (row, list) in lists.iter_mut().flatten().enumerate() {
            let rank = |place: usize| mix(mix(row as u64) ^ place as u64);
            if listing.shuffled {
                list.sort_by_cached_key(|&key| rank(key as usize));
            }
            let mut places = (0..width).collect_vec();
            if listing.gaps {
                places.sort_by_cached_key(|&place| (place == 0, mix(rank(place))));
            }
            let keys = std::mem::replace(list, vec![Listing::NO_KEY; width]);
            places[..keys.len()].iter().sorted().zip(keys).for_each(|(&place, key)| list[place] = key);
        }
        lists
    }
}
