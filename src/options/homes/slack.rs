//! Graph padding: tokens of a packed tensor that belong to no sequence. No right answer depends on them.

use super::terms::*;

const PERCENT_AFTER: usize = 55;
const PERCENT_BETWEEN: usize = 50;
const MOST_TOKENS: usize = 1 << 12;

pub const OPTION: Definition = Definition {
    keywords: &[(Keyword::QEnd, Form::Int64, &["seqused_q"])],
    draw: &[(Stage::Lengths, draw)],
    regrow: None,
    validate: Some(validate),
    refusal: None,
    restore: Some(restore),
    lower: Some(lower),
    complexity: Some(|case| {
        Complexity::of_numbers([case.layout.slack.between, case.layout.slack.after].map(|n| n as u64))
    }),
    simpler: &[(Pass::Numbers, less)],
    shown,
    script: &[],
    rules: Vec::new,
};

pub const AFTER: FeatureDefinition = FeatureDefinition {
    phrase: "tokens past the last offset",
    is_in: |case| case.layout.slack.after > 0,
    intake: Intake::Follows(|limits| limits.graph_padding),
    remove: Some(|case| case.layout.slack.after = 0),
    roles: &[Counted, Essential, Blames(Cause::Padding), RuledOutBy("graph_padding=False")],
};
pub const BETWEEN: FeatureDefinition = FeatureDefinition {
    phrase: "gaps between packed sequences",
    is_in: |case| case.layout.slack.between > 0,
    intake: Intake::Follows(|limits| has_gaps(limits).contains(&true)),
    remove: Some(|case| case.layout.slack.between = 0),
    ..AFTER
};

/// Among the queries, and among the keys. A gap needs a length apart from the offsets.
fn has_gaps(limits: &Limits) -> [bool; 2] {
    let is_told = [limits.takes(Keyword::QEnd), limits.packed_kv && limits.takes(Keyword::KvEnd)];
    is_told.map(|is_told| is_told && limits.graph_padding)
}

fn draw(draw: &mut Draw, case: &mut Case) {
    let mut tokens =
        |feature, percent| if draw.wants(feature, percent) { draw.dice.pick(&[1, 3, 8, 17, 64]) } else { 0 };
    case.layout.slack =
        Slack { after: tokens(Feature::GraphPadding, PERCENT_AFTER), between: tokens(Feature::Gaps, PERCENT_BETWEEN) };
}

fn validate(case: &Case) -> Result<()> {
    let (Slack { between, after }, shape) = (case.layout.slack, case.shape());
    ensure!(between.max(after) <= MOST_TOKENS, "`slack` may have at most {MOST_TOKENS} tokens in one place");
    let tokens = (between * shape.batch + after).max(1);
    check_elements("the slack", [1, shape.q_heads, tokens, shape.head_dim.max(shape.value_dim)])
}

fn restore(case: &mut Case, limits: &Limits) {
    let Slack { between, after } = &mut case.layout.slack;
    *after *= usize::from(Feature::GraphPadding.is_offered_by(limits));
    *between *= usize::from(Feature::Gaps.is_offered_by(limits));
}

/// Moves the offsets that the layout has lowered.
fn lower(case: &Case, limits: &Limits, options: &mut Options) {
    for (starts, has_gaps) in [&mut options.cu_seqlens_q, &mut options.cu_seqlens_k].into_iter().zip(has_gaps(limits)) {
        let gap = if has_gaps { case.layout.slack.between } else { 0 };
        starts.iter_mut().enumerate().for_each(|(b, start)| *start += (b * gap) as i32);
    }
    if limits.takes(Keyword::QEnd) {
        options.q_end = case.sequences.iter().map(|sequence| sequence.q_len as i32).collect();
    }
}

fn less(case: &Case, _: &Limits) -> Vec<Case> {
    let own = case.layout.slack;
    let slacks = itertools::chain!(
        below(own.between).map(|between| Slack { between, ..own }),
        below(own.after).map(|after| Slack { after, ..own })
    );
    slacks.map(|slack| case.with(|case| case.layout.slack = slack)).collect()
}

fn shown(case: &Case) -> Vec<String> {
    let Slack { between, after } = case.layout.slack;
    let gaps = (between > 0).then(|| format!("gaps of {between}"));
    gaps.into_iter().chain((after > 0).then(|| format!("{after} past the last offset"))).collect()
}
