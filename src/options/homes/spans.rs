//! Runs of keys that all see each other whatever causality and the window say, as the tokens of an image do.

use super::terms::*;
use SpanRule::*;
use itertools::Itertools;

const PERCENT_WITH_SPANS: usize = 60;
const MOST_SPANS: usize = 3;
/// It shows a row only its own key, which changes nothing. So it fills a sequence's list up.
const NO_SPAN: [i32; 2] = [0, 0];

pub const OPTION: Definition = Definition {
    keywords: &[(Keyword::Spans, Form::Int32, &["mm_prefix_range"])],
    // By then the rows stand where they will stay.
    draw: &[(Stage::Garbage, draw)],
    regrow: None,
    validate: Some(validate),
    refusal: Some(refusal),
    restore: None,
    lower: Some(lower),
    complexity: Some(|case| Complexity::of_numbers(case.spans.iter().flatten().flatten().map(|&end| end as u64 + 1))),
    simpler: &[(Pass::Numbers, smaller)],
    shown: |case| Vec::from_iter(Feature::Spans.is_in(case).then(|| format!("spans {:?}", case.spans))),
    script: &[(Feature::Spans, script)],
    rules: || Rank::OfAnEdge.of([SpansIgnored, SpanEndExcluded, SpansOfFirstSequence, SpansFromFirstQuery]),
};

pub const SPANS: FeatureDefinition = FeatureDefinition {
    phrase: "a span",
    is_in: |case| case.spans.iter().any(|own| !own.is_empty()),
    intake: Intake::Keyword(Keyword::Spans),
    remove: Some(|case| case.spans.clear()),
    roles: &[Counted, Essential, Blames(Cause::Span)],
};

fn draw(draw: &mut Draw, case: &mut Case) {
    let hides_keys = case.causal || case.window != Window::OPEN || case.chunk.is_some();
    if hides_keys && is_told_directly(case, draw.limits) && draw.wants(Feature::Spans, PERCENT_WITH_SPANS) {
        fill(draw.dice, case);
    }
}

/// Each span holds the position of some row, since no other has any effect.
fn fill(dice: &mut Dice, case: &mut Case) {
    let mut of_sequence = |s: &Sequence| {
        let (last, count) = (s.kv_end as i64 - 1, dice.between(usize::from(s == &case.sequences[0]), MOST_SPANS));
        let mut span = || {
            let (position, reach) = (s.q_offset + dice.signed(0, s.q_len as i64 - 1), dice.pick(&[2, 8, 40, 300]));
            [position - dice.signed(0, reach), position + dice.signed(0, reach)].map(|end| end.min(last).max(0) as i32)
        };
        (0..if s.q_len == 0 { 0 } else { count }).map(|_| span()).filter(|[first, last]| first < last).collect()
    };
    case.spans = case.sequences.iter().map(&mut of_sequence).collect();
}

/// It depends on the sequences' new lengths, so the padding calls this.
pub fn regrow(dice: &mut Dice, like: &Case, case: &mut Case) {
    case.spans.clear();
    if Feature::Spans.is_in(like) {
        fill(dice, case);
    }
}

/// Causality or a window that went into the mask would hide the span again.
fn is_told_directly(case: &Case, limits: &Limits) -> bool {
    let native = limits.native(case);
    native.positions && (native.causal || !case.causal) && (native.window || case.window == Window::OPEN)
}

fn refusal(case: &Case, limits: &Limits) -> Option<String> {
    let is_lost = Feature::Spans.is_in(case) && !is_told_directly(case, limits);
    is_lost.then(|| "takes spans only beside its own causal flag and window".to_string())
}

fn validate(case: &Case) -> Result<()> {
    let (lists, batch) = (case.spans.len(), case.sequences.len());
    ensure!(lists == 0 || lists == batch, "there are {lists} lists of spans for a batch of {batch}");
    for &[first, last] in case.spans.iter().flatten() {
        let is_span = 0 <= first && first <= last && i64::from(last) <= MAX_POSITION;
        ensure!(is_span, "a span needs 0 <= first <= last <= 2^29, not [{first}, {last}]");
    }
    Ok(())
}

fn lower(case: &Case, limits: &Limits, options: &mut Options) {
    let most = case.spans.iter().map(Vec::len).max().unwrap_or(0).max(1);
    let filled = |b| case.spans_of(b).iter().copied().pad_using(most, |_| NO_SPAN).collect();
    options.spans = (0..case.sequences.len()).filter(|_| limits.takes(Keyword::Spans)).map(filled).collect();
}

fn smaller(case: &Case, _: &Limits) -> Vec<Case> {
    let mut candidates = Vec::new();
    for (b, own) in case.spans.iter().enumerate().take(super::padding::MOST_SEQUENCES_TRIED) {
        for (index, &[first, last]) in own.iter().enumerate() {
            candidates.push(case.with(|case| _ = case.spans[b].remove(index)));
            let earlier = below(first as usize).map(|first| [first as i32, last]);
            let shorter = below((last - first) as usize).map(|length| [first, first + length as i32]);
            candidates.extend(earlier.chain(shorter).map(|span| case.with(|case| case.spans[b][index] = span)));
        }
    }
    candidates
}

fn script(case: &Case) -> String {
    let inside = "(first <= at) & (at <= last)";
    format!(
        "for b, spans in enumerate({:?}):\n    for first, last in spans:\n        rows, keys = ({inside} for at in \
         (np.broadcast_to(position, scores.shape)[b], key))\n        visible[b] |= rows & keys",
        case.spans
    )
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SpanRule {
    SpansIgnored,
    SpanEndExcluded,
    SpansOfFirstSequence,
    SpansFromFirstQuery,
}

/// The spans that a back end uses for one sequence.
type Used = fn(&Case, usize) -> Vec<[i32; 2]>;

impl SpanRule {
    pub fn entry(self) -> Entry {
        let (sentence, used): (_, Used) = match self {
            SpansIgnored => ("The spans are ignored.", |_, _| Vec::new()),
            SpanEndExcluded => ("A span leaves out its last key, though both ends belong to it.", |case, b| {
                case.spans_of(b).iter().map(|&[first, last]| [first, last - 1]).collect()
            }),
            SpansOfFirstSequence => ("Every sequence uses the first one's spans.", |case, _| case.spans_of(0).to_vec()),
            SpansFromFirstQuery => ("Spans are counted from the first query, and not from key 0.", |case, b| {
                case.spans_of(b).iter().map(|span| span.map(|end| end + case.sequences[b].q_offset as i32)).collect()
            }),
        };
        Entry::changing(Cause::Span, sentence, move |case| {
            let spans = (0..case.sequences.len()).map(|b| used(case, b)).collect();
            Feature::Spans.is_in(case).then(|| Case { spans, ..case.clone() })
        })
    }
}
