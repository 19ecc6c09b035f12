//! How many rows each sequence has, and which run of keys.

use super::mask::MOST_CELLS;
use super::offset;
use super::terms::*;
use PaddingRule::*;
use itertools::Itertools;

const PERCENT_LEFT: usize = 22;
const PERCENT_RIGHT: usize = 36;
/// Lengths that differ are the whole point of a packed or paged layout.
const PERCENT_RIGHT_IF_RAGGED: usize = 85;
const PERCENT_TRAILING: usize = 20;
const PERCENT_KEPT_WHEN_REGROWN: usize = 30;
pub const MOST_SEQUENCES_TRIED: usize = 8;

pub const OPTION: Definition = Definition {
    keywords: &[(Keyword::KvStart, Form::Int64, &[]), (Keyword::KvEnd, Form::Int64, &["cache_seqlens"])],
    draw: &[(Stage::Lengths, draw)],
    regrow: Some(regrow),
    validate: Some(validate),
    refusal: None,
    restore: None,
    lower: Some(lower),
    complexity: Some(|case| Complexity::of_numbers(case.sequences.iter().map(|s| unused(case, s) as u64))),
    simpler: &[(Pass::Numbers, less_padded)],
    shown,
    script: &[
        (Feature::LeftPadding, |case| hiding(case, ">=", |s| s.kv_start)),
        (Feature::RightPadding, |case| hiding(case, "<", |s| s.kv_end)),
    ],
    rules,
};

pub const LEFT: FeatureDefinition = FeatureDefinition {
    phrase: "left padding",
    is_in: |case| case.sequences.iter().any(|s| s.kv_start > 0),
    intake: Intake::Foldable(|limits| limits.kv_start, |limits, _| limits.kv_start),
    remove: Some(|case| case.sequences.iter_mut().for_each(|s| s.kv_start = 0)),
    roles: &[Counted, Essential, Arranges, EMPTIES, Brings(Feature::NanPadding), Blames(Cause::Padding)],
};
pub const RIGHT: FeatureDefinition = FeatureDefinition {
    phrase: "right padding",
    is_in: |case| case.sequences.iter().any(|s| s.kv_end < case.shape().kv_len),
    intake: Intake::Foldable(|limits| limits.kv_end, |limits, _| limits.kv_end),
    remove: Some(|case| *case = case.with_sequences(|s| s.kv_end = case.shape().kv_len)),
    roles: &[
        Counted,
        Essential,
        Arranges,
        Mentioned,
        EMPTIES,
        Brings(Feature::NanPadding),
        TestedBy("kv_end or mask"),
        Blames(Cause::Padding),
    ],
};
pub const RAGGED_QUERIES: FeatureDefinition = FeatureDefinition {
    phrase: "query lengths that differ",
    is_in: |case| case.sequences.iter().any(|s| s.q_len < case.shape().q_len),
    intake: Intake::Follows(|limits| limits.packed_q && limits.batches.largest() > 1),
    remove: Some(|case| *case = case.with_sequences(|s| s.q_len = case.shape().q_len)),
    roles: &[Counted],
};
pub const NO_QUERIES: FeatureDefinition = FeatureDefinition {
    phrase: "a sequence with no query",
    is_in: |case| case.sequences.iter().any(|s| s.q_len == 0),
    intake: Intake::Follows(|limits| limits.empty_sequences && Feature::RaggedQueries.is_offered_by(limits)),
    remove: Some(|case| case.sequences.iter_mut().for_each(|s| s.q_len = s.q_len.max(1))),
    roles: &[Refines(Feature::RaggedQueries), Blames(Cause::Padding)],
};

pub const FITTED_START: ParameterDefinition = ParameterDefinition {
    cause: Cause::Padding,
    is_set_in: LEFT.is_in,
    may_be_unstated: true,
    fitting: Fitting::OfEachSequence(
        |shape, s| [s.kv_start as i64, 0, shape.kv_len as i64],
        |s, n| s.kv_start = n as _,
    ),
    sentence: |told| behaves("The padding is misread", quoted(told)),
};
pub const FITTED_END: ParameterDefinition = ParameterDefinition {
    is_set_in: RIGHT.is_in,
    fitting: Fitting::OfEachSequence(|shape, s| [s.kv_end as i64, 0, shape.kv_len as i64], |s, n| s.kv_end = n as _),
    ..FITTED_START
};

fn unused(case: &Case, sequence: &Sequence) -> usize {
    sequence.kv_start + case.shape().kv_len - sequence.kv_end
}

fn draw(draw: &mut Draw, case: &mut Case) {
    let (shape, limits) = (case.shape(), draw.limits);
    let is_square = draw.is_native && case.is_positional() && limits.align == Align::Square;
    let is_ragged = limits.packed_q || case.layout.kv != KvLayout::Dense;
    let pads_left = draw.wants(Feature::LeftPadding, PERCENT_LEFT);
    let pads_right = draw.wants(Feature::RightPadding, if is_ragged { PERCENT_RIGHT_IF_RAGGED } else { PERCENT_RIGHT });
    // Packed lengths are part of the tensors' shapes, so one sequence is always full.
    let (longest, fewest) = (draw.dice.between(0, shape.batch - 1), usize::from(!limits.empty_sequences));
    for (b, sequence) in case.sequences.iter_mut().enumerate() {
        if limits.packed_q && b != longest {
            sequence.q_len = part(draw.dice, shape.q_len).max(fewest);
        }
        if pads_right && !(limits.packed_kv && b == longest) {
            sequence.kv_end = part(draw.dice, shape.kv_len).max(fewest);
        }
        sequence.kv_end = match limits.lengths {
            _ if !limits.kv_end => sequence.kv_end,
            _ if is_square && !limits.packed_q => shape.kv_len,
            _ if limits.packed_q && (is_square || limits.lengths == Lengths::Equal) => sequence.q_len,
            Lengths::QAtMostKv => sequence.kv_end.max(sequence.q_len),
            _ => sequence.kv_end,
        };
        if pads_left {
            sequence.kv_start = sequence.kv_end - part(draw.dice, sequence.kv_end).max(fewest);
        }
    }
    if is_ragged && limits.empty_sequences && longest + 1 < shape.batch && draw.dice.chance(PERCENT_TRAILING) {
        empty_the_last(draw, &mut case.sequences[longest + 1..], is_square);
    }
}

/// As an engine fills a batch up to the size of a captured graph: with sequences that have no query, no key or neither.
fn empty_the_last(draw: &mut Draw, sequences: &mut [Sequence], is_square: bool) {
    let (limits, first) = (draw.limits, draw.dice.between(0, sequences.len() - 1));
    let may_differ = !is_square && limits.lengths != Lengths::Equal;
    let (no_query, no_key) = match draw.dice.between(0, 2) {
        0 if may_differ && limits.may_end_early() => (false, true),
        1 if may_differ => (limits.packed_q, false),
        _ => (limits.packed_q, limits.kv_end && (limits.packed_q || (may_differ && limits.may_end_early()))),
    };
    for sequence in &mut sequences[first..] {
        sequence.q_len *= usize::from(!no_query);
        if no_key {
            (sequence.kv_start, sequence.kv_end) = (0, 0);
        }
    }
}

/// How much of a `whole` is in use.
fn part(dice: &mut Dice, whole: usize) -> usize {
    let near_a_tiles_edge = |dice: &mut Dice| {
        let tile = dice.pick(&TILES);
        let edge = tile * dice.between(1, whole / tile);
        dice.beside(edge)
    };
    whole.min(one_of!(dice,
        18 => whole,
        16 => whole.saturating_sub(dice.between(1, 2)).max(1),
        16 => near_a_tiles_edge(dice),
        if whole > LONG { 200 } else { 0 } => whole - dice.between(0, whole / 32),
        36 => dice.between(1, whole),
        8 => 1,
        6 => 0,
    ))
}

/// Each kind of padding that `like` has is as long as it was, or drawn anew. The first sequence always has some.
fn regrow(dice: &mut Dice, like: &Case, case: &mut Case) {
    let (shape, old_kv_len) = (case.shape(), like.shape().kv_len);
    let [is_ragged, pads_left, pads_right] = [RAGGED_QUERIES, LEFT, RIGHT].map(|feature| (feature.is_in)(like));
    case.sequences.clear();
    for (b, &old) in like.sequences.iter().cycle().take(shape.batch).enumerate() {
        let mut new = Sequence::whole(shape.q_len, shape.kv_len);
        if old.q_len == 0 {
            new.q_len = 0;
        } else if is_ragged && b > 0 {
            new.q_len = dice.between(1, shape.q_len);
        }
        let mut padding = |old: usize, room: usize| match dice.chance(PERCENT_KEPT_WHEN_REGROWN) {
            true => old.min(room),
            false => dice.between(usize::from(b == 0), room / 2).min(room),
        };
        new.kv_end -= if pads_right { padding(old_kv_len - old.kv_end, shape.kv_len) } else { 0 };
        new.kv_start = if pads_left { padding(old.kv_start, new.kv_end) } else { 0 };
        case.sequences.push(Sequence {
            q_offset: offset::regrown(dice, old, new, shape),
            bidirectional: super::causal::regrown(dice, like),
            ..new
        });
    }
    super::spans::regrow(dice, like, case);
}

fn validate(case: &Case) -> Result<()> {
    let Shape { batch, q_len: rows, kv_len, .. } = case.shape();
    ensure!(case.sequences.len() == batch, "there are {} sequences for a batch of {batch}", case.sequences.len());
    for (b, &Sequence { q_len, kv_start: start, kv_end: end, .. }) in case.sequences.iter().enumerate() {
        let is_ordered = start <= end && end <= kv_len;
        ensure!(is_ordered, "sequence {b} needs kv_start <= kv_end <= kv_len, not {start}, {end} and {kv_len}");
        ensure!(q_len <= rows, "sequence {b} has q_len {q_len}, but q has {rows} rows");
    }
    ensure!(case.rows().next().is_some(), "every sequence has q_len 0, so there is nothing to judge");
    Ok(())
}

fn lower(case: &Case, limits: &Limits, options: &mut Options) {
    let (sequences, kv_len) = (case.sequences.iter(), case.shape().kv_len);
    options.kv_start = sequences.clone().map(|s| if limits.kv_start { s.kv_start as i32 } else { 0 }).collect();
    options.kv_end = sequences.map(|s| if limits.kv_end { s.kv_end } else { kv_len } as i32).collect();
}

fn less_padded(case: &Case, _: &Limits) -> Vec<Case> {
    let (kv_len, mut candidates) = (case.shape().kv_len, Vec::new());
    for (b, sequence) in case.sequences.iter().enumerate().take(MOST_SEQUENCES_TRIED) {
        candidates.extend(below(sequence.kv_start).map(|n| case.with(|case| case.sequences[b].kv_start = n)));
        candidates.extend(below(kv_len - sequence.kv_end).map(|n| case.with(|c| c.sequences[b].kv_end = kv_len - n)));
    }
    candidates
}

/// One number of each sequence, if the case has the feature.
pub fn listed(case: &Case, feature: Feature, name: &str, number: fn(&Sequence) -> i64) -> Option<String> {
    const MOST: usize = 20;
    let more = if case.sequences.len() > MOST { "..." } else { "" };
    let numbers = case.sequences.iter().take(MOST).map(number).collect_vec();
    feature.is_in(case).then(|| format!("{name} {numbers:?}{more}"))
}

fn shown(case: &Case) -> Vec<String> {
    let rows = listed(case, Feature::RaggedQueries, "q_len", |s| s.q_len as i64);
    let starts = listed(case, Feature::LeftPadding, "kv_start", |s| s.kv_start as i64);
    itertools::chain!(rows, starts, listed(case, Feature::RightPadding, "kv_end", |s| s.kv_end as i64)).collect()
}

fn hiding(case: &Case, side: &str, edge: fn(&Sequence) -> usize) -> String {
    format!("visible &= key {side} np.array({:?})[:, None, None, None]", case.sequences.iter().map(edge).collect_vec())
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PaddingRule {
    PaddingIgnored { start: bool, end: bool },
    UnusedSlotsSeen,
    PaddingMoved { start: i64, end: i64 },
    PaddingOfFirst,
    PaddedToTile(usize),
}

/// Stands for the page size in [`PaddedToTile`].
const PAGE: usize = 0;

fn rules() -> Vec<(Rank, Rule)> {
    let ignored = [(true, true), (true, false), (false, true)].map(|(start, end)| PaddingIgnored { start, end });
    let moved = [(0, 1), (0, -1), (1, 0), (-1, 0)].map(|(start, end)| PaddingMoved { start, end });
    let rare = itertools::chain!([PaddingOfFirst], moved, [PAGE, 8, 16, 32, 64, 128, 256, 512].map(PaddedToTile));
    [Rank::OfAnEdge.of(ignored.into_iter().chain([UnusedSlotsSeen])), Rank::Rare.of(rare)].concat()
}

impl PaddingRule {
    pub fn entry(self) -> Entry {
        match self {
            PaddingIgnored { start, end } => replaced("", move |case, s| {
                [if start { 0 } else { s.kv_start }, if end { case.shape().kv_len } else { s.kv_end }]
            })
            .saying(move |told| match told.given.sequences[told.batch].kv_start {
                _ if !end => behaves("Left padding gets weight", quoted(told)),
                first if first == 0 || !start => behaves("Unused slots past the last key get weight", quoted(told)),
                _ => behaves("Padding gets weight", quoted(told)),
            }),
            UnusedSlotsSeen => Entry::changing(
                Cause::Padding,
                "Unused cache slots get weight: a row sees every slot past the last key in use. \
                 Mask them with a causal offset or a length for each sequence.",
                with_unused_slots_seen,
            ),
            PaddingMoved { start, end } => replaced("The edge of the padding is off by one", move |case, s| {
                let moved = |edge: usize, by| edge.saturating_add_signed(by as isize).min(case.shape().kv_len);
                [moved(s.kv_start, start), moved(s.kv_end, end)]
            }),
            PaddingOfFirst => replaced("Every sequence uses the first one's padding", |case, _| {
                [case.sequences[0].kv_start, case.sequences[0].kv_end]
            }),
            PaddedToTile(tile) => {
                let what = match tile {
                    PAGE => "The unused slots of the last page get weight".to_string(),
                    _ => format!("The padding that fills the last tile of {tile} gets weight"),
                };
                Entry::changing(Cause::Padding, what, move |case| padded_to_tile(case, tile)).quoting(quoted)
            }
        }
    }
}

fn replaced(what: &str, used: impl Fn(&Case, &Sequence) -> [usize; 2] + 'static) -> Entry {
    let change = move |case: &Case| Some(case.with_sequences(|s| [s.kv_start, s.kv_end] = used(case, s)));
    Entry::changing(Cause::Padding, what, change).quoting(quoted)
}

fn quoted(told: &Told) -> [String; 2] {
    let [given, changed] = [told.given, told.changed].map(|case| case.sequences[told.batch].keys());
    [format!("the key range {given:?}"), format!("{changed:?}")]
}

/// Every slot past `kv_end` is seen, whatever causality says.
fn with_unused_slots_seen(case: &Case) -> Option<Case> {
    let shape = case.shape();
    (Feature::RightPadding.is_in(case) && count_elements(shape.mask_dims()) < MOST_CELLS).then(|| {
        let shown = |[b, _, row, key]: Dims| key >= case.sequences[b].kv_end || case.sees(b, 0, row, key);
        let mask = Some(Tensor::from_fn(shape.mask_dims(), Dtype::F32, |index| f32::from(shown(index))));
        let unpadded = case.with_sequences(|s| (s.kv_start, s.kv_end) = (0, shape.kv_len));
        Case { causal: false, window: Window::OPEN, mask, ..unpadded }
    })
}

/// `kv_end` is rounded up to a multiple. Past the buffer lie zeros or, in a last page, more of its garbage.
fn padded_to_tile(case: &Case, tile: usize) -> Option<Case> {
    let (tile, past_the_cache) = match (tile, case.layout.kv) {
        (PAGE, KvLayout::Paged(paging)) => (paging.page_size, None),
        (PAGE, _) => return None,
        _ => (tile, Some(0.0)),
    };
    let (kv_len, length) = (case.shape().kv_len, case.shape().kv_len.next_multiple_of(tile));
    let longer = case.with_tensors(|input, tensor| {
        let axis = input.definition().axes.iter().position(|&along| along == Along::Keys)?;
        let beyond =
            if axis == ROW { past_the_cache } else { Some(f32::from(input.definition().holds == Holds::Truths)) };
        (length > kv_len && tensor.dims()[axis] == kv_len).then(|| tensor.extended(axis, length, beyond))
    });
    Some(longer.with_sequences(|s| s.kv_end = s.kv_end.next_multiple_of(tile)))
}
