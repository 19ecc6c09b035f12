//! Assigns a case's keys to the pages of a cache.

use crate::case::{Case, Descales, Paging, mix};

pub(super) struct PageTable {
    /// For each sequence, the physical page of each of its logical pages.
    pub entries: Vec<Vec<usize>>,
    pub pages: usize,
}

impl PageTable {
    /// Every entry is a valid page. Those past a sequence's end name one that
    /// holds only garbage, as a stale entry would.
    pub fn new(case: &Case, paging: Paging) -> PageTable {
        let (shape, size) = (case.shape(), paging.page_size);
        let of_tokens = case.descales().filter(|_| case.quantised.is_some_and(|it| it.descales == Descales::Token));
        let paged: Vec<_> = [&case.k, &case.v].into_iter().chain(of_tokens.into_iter().flatten()).collect();
        let same_as_first = |batch: usize, page: usize| {
            let keys = page * size..(page + 1) * size;
            let holds = |b: usize| case.sequences[b].kv_start <= keys.start && keys.end <= case.sequences[b].kv_end;
            let equal = |h| paged.iter().all(|t| t.rows(0, h, keys.clone()) == t.rows(batch, h, keys.clone()));
            holds(0) && holds(batch) && (0..shape.kv_heads).all(equal)
        };
        let mut used = 0;
        let mut entries: Vec<Vec<Option<usize>>> = Vec::new();
        for (batch, sequence) in case.sequences.iter().enumerate() {
            let assign = |page: usize| {
                if page * size >= sequence.kv_end {
                    None
                } else if batch > 0 && paging.share && same_as_first(batch, page) {
                    entries[0][page]
                } else {
                    used += 1;
                    Some(used - 1)
                }
            };
            let row = (0..shape.kv_len.div_ceil(size)).map(assign).collect();
            entries.push(row);
        }
        let mut physical: Vec<usize> = (0..=used).collect();
        if let Some(seed) = paging.shuffle {
            physical.sort_by_key(|&page| mix(mix(seed.into()) ^ page as u64));
        }
        let place = |row: Vec<Option<usize>>| row.into_iter().map(|page| physical[page.unwrap_or(used)]).collect();
        PageTable { entries: entries.into_iter().map(place).collect(), pages: used + 1 }
    }

    /// The pages that hold no key of any sequence.
    pub fn unused(&self, case: &Case, page_size: usize) -> impl Iterator<Item = usize> {
        let mut is_used = vec![false; self.pages];
        for (pages, sequence) in self.entries.iter().zip(&case.sequences).filter(|(_, it)| !it.keys().is_empty()) {
            let own = &pages[sequence.kv_start / page_size..sequence.kv_end.div_ceil(page_size)];
            own.iter().for_each(|&page| is_used[page] = true);
        }
        (0..self.pages).filter(move |&page| !is_used[page])
    }
}
