//! The key column at which each sequence's first row stands.

use super::padding::{MOST_SEQUENCES_TRIED, listed};
use super::terms::*;
use OffsetRule::*;

/// Of the cases for a back end that has a mask too, those that go through its own alignment.
const PERCENT_NATIVE: usize = 65;

pub const OPTION: Definition = Definition {
    keywords: &[(Keyword::QOffset, Form::Int64, &[])],
    draw: &[(Stage::Alignment, choose_alignment), (Stage::Offsets, draw)],
    // It depends on the sequence's new lengths, so the padding calls `regrown`.
    regrow: None,
    validate: Some(validate),
    refusal: None,
    restore: None,
    lower: Some(|case, limits, options| {
        let is_told = limits.native(case).positions;
        options.q_offset = case.sequences.iter().map(|s| if is_told { s.q_offset as i32 } else { 0 }).collect();
    }),
    complexity: Some(|case| Complexity::of_numbers(case.sequences.iter().map(|s| s.q_offset.unsigned_abs()))),
    simpler: &[(Pass::Numbers, nearer_to_zero)],
    shown: |case| Vec::from_iter(listed(case, Feature::Offset, "q_offset", |s| s.q_offset)),
    script: &[],
    rules,
};

pub const OFFSET: FeatureDefinition = FeatureDefinition {
    phrase: "a query offset",
    is_in: |case| case.is_positional() && case.sequences.iter().any(|s| s.q_offset != 0),
    intake: Intake::Follows(|limits| {
        let lengths_differ = !limits.is_square() || limits.may_end_early();
        can_stand(limits, &[Align::Shared, Align::Any]) || (can_stand(limits, &[Align::BottomRight]) && lengths_differ)
    }),
    remove: Some(|case| case.sequences.iter_mut().for_each(|s| s.q_offset = 0)),
    // A row may stand far from the first key by its own number, too.
    roles: &[Counted, Arranges, EMPTIES, Brings(Feature::LeftWindow), Brings(Feature::Alibi), Blames(Cause::Offset)],
};
pub const NEGATIVE: FeatureDefinition = FeatureDefinition {
    phrase: "a negative query offset",
    is_in: |case| case.is_positional() && case.sequences.iter().any(|s| s.q_offset < 0),
    intake: Intake::Follows(|limits| {
        let may_be_taller = limits.takes_more_queries_than_keys() || limits.may_end_early();
        can_stand(limits, &[Align::Any]) || (can_stand(limits, &[Align::BottomRight]) && may_be_taller)
    }),
    remove: Some(|case| case.sequences.iter_mut().for_each(|s| s.q_offset = s.q_offset.abs())),
    roles: &[Arranges, Refines(Feature::Offset), EMPTIES, Blames(Cause::Offset)],
};

pub const FITTED: ParameterDefinition = ParameterDefinition {
    cause: Cause::Offset,
    is_set_in: Case::is_positional,
    may_be_unstated: false,
    fitting: Fitting::OfEachSequence(
        |shape, s| [s.q_offset, -((shape.q_len + shape.kv_len) as i64), (shape.q_len + shape.kv_len) as i64],
        |s, offset| s.q_offset = offset,
    ),
    sentence: |told| behaves("The offset is misread", quoted(told)),
};

/// Whether rows can be placed as under one of these alignments. A mask can place them anywhere.
fn can_stand(limits: &Limits, aligns: &[Align]) -> bool {
    (limits.mask && limits.causal != Causal::Always) || (limits.has_positions() && aligns.contains(&limits.align))
}

/// The refusal of a feature that works only where the back end places the rows by itself.
pub fn refusal_if_misplaced(feature: Feature, case: &Case, limits: &Limits) -> Option<String> {
    (feature.is_in(case) && !limits.native(case).positions).then(|| "aligns rows another way".to_string())
}

fn choose_alignment(draw: &mut Draw, case: &mut Case) {
    let limits = draw.limits;
    let could_be = limits.has_positions() && limits.can_align(case.shape());
    draw.is_native = !limits.mask || limits.causal == Causal::Always || (could_be && draw.dice.chance(PERCENT_NATIVE));
}

fn draw(draw: &mut Draw, case: &mut Case) {
    // Rows at the start of a long cache would leave most of it unread.
    let (dice, at_the_end) = (&mut *draw.dice, if case.shape().kv_len > LONG { 250 } else { 35 });
    let style = one_of!(dice, 25 => Align::TopLeft, at_the_end => Align::BottomRight, 40 => Align::Any);
    for sequence in &mut case.sequences {
        let (rows, end) = (sequence.q_len as i64, sequence.kv_end as i64);
        sequence.q_offset = match style {
            Align::TopLeft => 0,
            Align::BottomRight => end - rows,
            _ => one_of!(dice,
                40 => dice.signed(0, end - 1),
                20 => end - rows + dice.signed(-2, 2),
                25 => dice.signed(-rows, end + 1),
                15 => dice.signed(-2, 2),
            ),
        };
    }
}

/// An offset for a `new` sequence that is made after an `old` one, and negative if that one's is.
pub fn regrown(dice: &mut Dice, old: Sequence, new: Sequence, shape: Shape) -> i64 {
    let [old_corner, corner] = [old, new].map(|s| s.kv_end as i64 - s.q_len as i64);
    match dice.between(0, 5) {
        0 => old.q_offset,
        1 => corner + old.q_offset - old_corner,
        _ if old.q_offset < 0 => dice.signed(-(shape.q_len as i64 / 2).max(1), -1),
        2 => corner,
        3 => dice.signed(-1, shape.kv_len as i64 + 1),
        _ => dice.signed(0, shape.kv_len as i64 - 1),
    }
}

fn validate(case: &Case) -> Result<()> {
    for (b, Sequence { q_offset, .. }) in case.sequences.iter().enumerate() {
        ensure!((-MAX_POSITION..=MAX_POSITION).contains(q_offset), "sequence {b} has q_offset {q_offset}, past 2^29");
    }
    Ok(())
}

fn nearer_to_zero(case: &Case, _: &Limits) -> Vec<Case> {
    let mut candidates = Vec::new();
    for (b, Sequence { q_offset, .. }) in case.sequences.iter().enumerate().take(MOST_SEQUENCES_TRIED) {
        let nearer = below(q_offset.unsigned_abs() as usize).map(|n| q_offset.signum() * n as i64);
        candidates.extend(nearer.map(|offset| case.with(|case| case.sequences[b].q_offset = offset)));
    }
    candidates
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OffsetRule {
    OffsetTopLeft,
    OffsetBottomRight,
    OffsetFromBufferEnd,
    OffsetMoved(i64),
    OffsetOfFirst,
    OffsetClamped,
    OffsetNegated,
}

fn rules() -> Vec<(Rank, Rule)> {
    let aligned = Rank::OfAlignment.of([OffsetTopLeft, OffsetBottomRight, OffsetFromBufferEnd]);
    let unusual = Rank::Unusual.of([OffsetOfFirst, OffsetClamped, OffsetNegated]);
    [aligned, Rank::OffByOne.of([1, -1].map(OffsetMoved)), unusual].concat()
}

impl OffsetRule {
    pub fn entry(self) -> Entry {
        const TO_THE_BUFFER: &str = "Rows are aligned to the end of the buffer, padding included";
        let corner = |case: &Case, _: &Sequence| case.shape().kv_len as i64 - case.shape().q_len as i64;
        match self {
            OffsetTopLeft => replaced("Rows are aligned top-left", |_, _| 0).or_declare("align", "top-left"),
            OffsetBottomRight => replaced("Rows are aligned bottom-right", |_, s| s.kv_end as i64 - s.q_len as i64)
                .or_declare("align", "bottom-right"),
            OffsetFromBufferEnd => replaced(TO_THE_BUFFER, corner).or_declare("align", "bottom-right"),
            OffsetMoved(by) => replaced("The rows' positions are off by one", move |_, s| s.q_offset + by),
            OffsetOfFirst => replaced("Every sequence uses the first one's offset", |c, _| c.sequences[0].q_offset),
            OffsetClamped => replaced("A negative offset is clamped", |_, s| s.q_offset.max(0)),
            OffsetNegated => replaced("The offset has the wrong sign", |_, s| -s.q_offset),
        }
    }
}

fn replaced(what: &str, used: impl Fn(&Case, &Sequence) -> i64 + 'static) -> Entry {
    let change = move |case: &Case| case.is_positional().then(|| case.with_sequences(|s| s.q_offset = used(case, s)));
    Entry::changing(Cause::Offset, what, change).quoting(quoted)
}

fn quoted(told: &Told) -> [String; 2] {
    let [given, changed] = [told.given, told.changed].map(|case| case.sequences[told.batch].q_offset);
    [format!("an offset of {given}"), changed.to_string()]
}
