//! A row sees only so far to each side of its own position.

use super::causal::with_causal;
use super::mask::masked;
use super::terms::*;
use WindowRule::*;

const PERCENT_WINDOWED: usize = 38;
const PERCENT_ENDING_AT_THE_ROW: usize = 35;
const PERCENT_OF_SIDES_REGROWN: usize = 60;

pub const OPTION: Definition = Definition {
    keywords: &[(Keyword::Window, Form::Sides, &["window_size", "sliding_window"])],
    draw: &[(Stage::Edges, draw), (Stage::Favoured, favour)],
    regrow: Some(regrow),
    validate: Some(validate),
    refusal: None,
    restore: None,
    lower: Some(|case, limits, it| it.window = if limits.native(case).window { case.window } else { Window::OPEN }),
    complexity: Some(|case| Complexity::of_numbers(sides(case).map(i64::unsigned_abs))),
    simpler: &[(Pass::Numbers, narrower)],
    shown: |case| Vec::from_iter(Feature::Window.is_in(case).then(|| format!("window {}", case.window))),
    script: &[
        (Feature::LeftWindow, |case| format!("visible &= key >= position - {}", case.window.left.unwrap_or(0))),
        (Feature::RightWindow, |case| format!("visible &= key <= position + {}", case.window.right.unwrap_or(0))),
    ],
    rules,
};

pub const WINDOW: FeatureDefinition = FeatureDefinition {
    phrase: "a window",
    is_in: |case| case.window != Window::OPEN,
    intake: Intake::Follows(|limits| Feature::LeftWindow.is_offered_by(limits)),
    remove: Some(|case| case.window = Window::OPEN),
    roles: &[Arranges, EMPTIES, TestedBy("window"), Blames(Cause::Window)],
};
pub const LEFT: FeatureDefinition = FeatureDefinition {
    phrase: "a left window",
    is_in: |case| case.window.left.is_some(),
    intake: Intake::Foldable(|limits| limits.windows != Windows::None, |_, native| native.window),
    remove: Some(|case| case.window.left = None),
    roles: &[
        Counted,
        Essential,
        Arranges,
        Mentioned,
        Refines(Feature::Window),
        EMPTIES,
        Turn(1),
        Blames(Cause::Window),
    ],
};
pub const RIGHT: FeatureDefinition = FeatureDefinition {
    phrase: "a right window",
    is_in: |case| case.window.right.is_some(),
    intake: Intake::Foldable(|it| !matches!(it.windows, Windows::None | Windows::Left), |_, native| native.window),
    remove: Some(|case| case.window.right = None),
    roles: &[Counted, Essential, Arranges, Refines(Feature::Window), EMPTIES, Turn(9), Blames(Cause::Window)],
};
pub const ZERO: FeatureDefinition = FeatureDefinition {
    phrase: "a window side of 0",
    is_in: |case| sides(case).any(|side| side == 0),
    intake: WINDOW.intake,
    remove: Some(|case| sides_mut(case).for_each(|side| *side = 1.max(*side))),
    roles: &[Arranges, Refines(Feature::Window), EMPTIES, Turn(7), Blames(Cause::Window)],
};

pub const FITTED_LEFT: ParameterDefinition = ParameterDefinition {
    cause: Cause::Window,
    is_set_in: LEFT.is_in,
    may_be_unstated: true,
    fitting: Fitting::Integer(
        |case, position| [case.window.left.unwrap_or(0), position.max(0) + case.shape().q_len as i64],
        |case, side| case.window.left = Some(side),
    ),
    sentence: |told| behaves("The window is misread", quoted(told)),
};
pub const FITTED_RIGHT: ParameterDefinition = ParameterDefinition {
    is_set_in: RIGHT.is_in,
    fitting: Fitting::Integer(
        |case, _| [case.window.right.unwrap_or(0), 2 * (case.shape().q_len + case.shape().kv_len) as i64],
        |case, side| case.window.right = Some(side),
    ),
    ..FITTED_LEFT
};

fn sides(case: &Case) -> impl Iterator<Item = i64> {
    case.window.left.into_iter().chain(case.window.right)
}

fn sides_mut(case: &mut Case) -> impl Iterator<Item = &mut i64> {
    case.window.left.iter_mut().chain(&mut case.window.right)
}

/// A mask can hold any window.
fn drawable(draw: &Draw) -> Windows {
    let Limits { mask, windows, .. } = *draw.limits;
    if mask && (windows == Windows::None || !draw.is_native) { Windows::Any } else { windows }
}

fn draw(draw: &mut Draw, case: &mut Case) {
    if !(draw.can_place_rows(case) && draw.dice.chance(PERCENT_WINDOWED)) {
        return;
    }
    let (windows, dice, shape) = (drawable(draw), &mut *draw.dice, case.shape());
    let (has_left, has_right) = match windows {
        Windows::None => (false, false),
        Windows::Left => (true, false),
        Windows::Closed | Windows::Symmetric => (true, true),
        Windows::Any => one_of!(dice, 40 => (true, false), 48 => (true, true), 12 => (false, true)),
    };
    let left = has_left.then(|| side(dice, shape));
    let right = has_right.then(|| if dice.chance(PERCENT_ENDING_AT_THE_ROW) { 0 } else { side(dice, shape) });
    case.window = Window { left, right: if windows == Windows::Symmetric { left } else { right } };
}

fn side(dice: &mut Dice, shape: Shape) -> i64 {
    let fitting_tiles = &TILES[..TILES.iter().filter(|&&tile| tile < shape.kv_len).count().max(1)];
    one_of!(dice,
        26 => dice.between(0, 3),
        32 => dice.between(0, shape.kv_len),
        20 => dice.beside_one_of(fitting_tiles),
        8 => dice.beside(shape.kv_len - 1),
        6 => dice.beside(shape.q_len - 1),
        5 => dice.beside(shape.kv_len.next_power_of_two() / 4),
        3 => shape.kv_len + dice.pick(&[2, 64, 4096, 100_000]),
    ) as i64
}

fn favour(draw: &mut Draw, case: &mut Case) {
    // A window shows nothing unless the keys outnumber it.
    let left = draw.search.favoured.left_window.filter(|&left| left < case.shape().kv_len && draw.can_place_rows(case));
    let right = (drawable(draw) == Windows::Closed).then_some(0);
    let sliding = left.map(|left| Window { left: Some(left as i64), right });
    case.window = sliding.filter(|&window| drawable(draw).allow(window)).unwrap_or(case.window);
}

fn regrow(dice: &mut Dice, _: &Case, case: &mut Case) {
    let widest = 2.max(case.shape().kv_len / 2);
    for side in sides_mut(case) {
        if dice.chance(PERCENT_OF_SIDES_REGROWN) {
            *side = dice.between(0, widest) as i64;
        }
    }
}

fn validate(case: &Case) -> Result<()> {
    for side in sides(case) {
        ensure!((0..=MAX_POSITION).contains(&side), "a window side must be from 0 to 2^29 or left open, not {side}");
    }
    Ok(())
}

/// Each side alone, and then in step with the offsets, which leaves that edge on the same key.
fn narrower(case: &Case, _: &Limits) -> Vec<Case> {
    let (left, right) = (case.window.left.unwrap_or(0), case.window.right.unwrap_or(0));
    let mut candidates = Vec::new();
    for in_step in [0, 1] {
        let shifted = |by: i64| case.with_sequences(|sequence| sequence.q_offset += in_step * by);
        let lower = |side: i64| below(side as usize).map(|n| n as i64);
        candidates.extend(lower(left).map(|n| shifted(n - left).with(|case| case.window.left = Some(n))));
        candidates.extend(lower(right).map(|n| shifted(right - n).with(|case| case.window.right = Some(n))));
    }
    candidates
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WindowRule {
    WindowMoved { left: i64, right: i64 },
    WindowDropped { left: bool, right: bool },
    WindowSwapped,
    WindowWithoutOffset,
    UnmaskedTile(Edge, usize),
    OpenSideIs(Edge, Length),
    SideClampedTo(Edge, Length),
}

/// A length of a case, less a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Length {
    Keys(i64),
    Queries(i64),
}

impl Length {
    fn of(self, case: &Case) -> i64 {
        match self {
            Length::Keys(less) => case.shape().kv_len as i64 - less,
            Length::Queries(less) => case.shape().q_len as i64 - less,
        }
    }

    fn phrase(self) -> String {
        let (Length::Keys(less) | Length::Queries(less)) = self;
        let what = if let Length::Keys(_) = self { "keys" } else { "queries" };
        format!("the number of {what}{}", if less > 0 { " less one" } else { "" })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Edge {
    WindowLeft,
    WindowRight,
    Diagonal,
}

fn rules() -> Vec<(Rank, Rule)> {
    let moved = [(-1, 0), (0, -1), (-1, -1), (1, 0), (0, 1), (1, 1)].map(|(left, right)| WindowMoved { left, right });
    let dropped = [(true, true), (true, false), (false, true)].map(|(left, right)| WindowDropped { left, right });
    let (usual, rare) = (moved.into_iter().chain(dropped), [WindowSwapped, WindowWithoutOffset]);
    let tiles = [Edge::WindowLeft, Edge::WindowRight].map(unmasked_tiles).concat();
    let lengths = [Length::Keys(0), Length::Queries(0), Length::Keys(1), Length::Queries(1)];
    let of_lengths = itertools::iproduct!([OpenSideIs, SideClampedTo], lengths, [Edge::WindowLeft, Edge::WindowRight]);
    let of_lengths = Rank::Rare.of(of_lengths.map(|(rule, length, edge)| rule(edge, length)));
    [Rank::OfAnEdge.of(usual), Rank::Rare.of(rare), of_lengths, tiles].concat()
}

pub fn unmasked_tiles(edge: Edge) -> Vec<(Rank, Rule)> {
    Rank::Last.of([16, 32, 64, 128].map(|tile| UnmaskedTile(edge, tile)))
}

impl WindowRule {
    pub fn entry(self) -> Entry {
        match self {
            WindowMoved { left, right } => {
                let what = match (left, right) {
                    (-1, 0) => "The window leaves out its leftmost key",
                    (0, -1) => "The window leaves out its rightmost key",
                    (-1, -1) => "The window leaves out the key at each edge",
                    (1, 0) => "The window takes one key too many on the left",
                    (0, 1) => "The window takes one key too many on the right",
                    _ => "The window takes one key too many on each side",
                };
                replaced(what, move |old| (old.left.map(|n| n + left), old.right.map(|n| n + right)))
            }
            WindowDropped { left: true, right: true } => replaced("The window is ignored", |_| (None, None)),
            WindowDropped { left: true, .. } => replaced("The window's left side is ignored", |old| (None, old.right)),
            WindowDropped { .. } => replaced("The window's right side is ignored", |old| (old.left, None)),
            WindowSwapped => replaced("The window's sides are swapped", |old| (old.right, old.left)),
            WindowWithoutOffset => Entry::changing(Cause::Window, "", centred_on_the_index).saying(|told| {
                let offset = told.given.sequences[told.batch].q_offset;
                format!("The window ignores the query offset of {offset}, and is centred on the row's own index.")
            }),
            OpenSideIs(edge, length) | SideClampedTo(edge, length) => {
                let (is_open, side) =
                    (matches!(self, OpenSideIs(..)), if edge == Edge::WindowLeft { "left" } else { "right" });
                let what = match is_open {
                    true => format!("An open {side} side of the window is read as {}", length.phrase()),
                    false => format!("The window's {side} side is clamped to {}", length.phrase()),
                };
                let change = move |case: &Case| {
                    let (mut window, length) = (case.window, length.of(case));
                    let own = if edge == Edge::WindowLeft { &mut window.left } else { &mut window.right };
                    *own = if is_open { own.or(Some(length)) } else { own.map(|own| own.min(length)) };
                    Some(Case { window, ..case.clone() })
                };
                Entry::changing(Cause::Window, what, change).quoting(quoted)
            }
            UnmaskedTile(edge, tile) => {
                let cause = if edge == Edge::Diagonal { Cause::Causal } else { Cause::Window };
                let name = ["window's left edge", "window's right edge", "causal diagonal"][edge as usize];
                let sentence = format!(
                    "The tile of {tile} keys that holds the {name} is not masked: a row sees all of that tile."
                );
                Entry::changing(cause, sentence, move |case| with_edge_of_whole_tiles(case, edge, tile))
            }
        }
    }
}

fn replaced(what: &str, used: impl Fn(Window) -> (Option<i64>, Option<i64>) + 'static) -> Entry {
    Entry::changing(Cause::Window, what, move |case| Some(with_sides(case, used(case.window)))).quoting(quoted)
}

fn quoted(told: &Told) -> [String; 2] {
    [told.given, told.changed].map(|case| case.window.to_string())
}

fn with_sides(case: &Case, (left, right): (Option<i64>, Option<i64>)) -> Case {
    Case { window: Window { left, right }, ..case.clone() }
}

fn centred_on_the_index(case: &Case) -> Option<Case> {
    let top_left = Sequence::whole(case.shape().q_len, case.shape().kv_len);
    let opened =
        (Feature::Window.is_in(case) && Feature::Offset.is_in(case)).then(|| with_sides(case, (None, None)))?;
    masked(&opened, |_, row, key| top_left.span(row, false, case.window).contains(&key))
}

/// Whole tiles are skipped, but the one that holds the edge is not masked.
fn with_edge_of_whole_tiles(case: &Case, edge: Edge, tile: usize) -> Option<Case> {
    let (Window { left, right }, tile) = (case.window, i64::try_from(tile).ok().filter(|&tile| tile > 0)?);
    let (reach, opened) = match edge {
        Edge::WindowLeft => (-left?, with_sides(case, (None, right))),
        Edge::WindowRight => (right?, with_sides(case, (left, None))),
        Edge::Diagonal => (case.causal.then_some(0)?, with_causal(case, false)),
    };
    masked(&opened, |b, row, key| {
        let (of_edge, of_key) = ((row as i64 + case.sequences[b].q_offset + reach).div_euclid(tile), key as i64 / tile);
        if edge == Edge::WindowLeft { of_key >= of_edge } else { of_key <= of_edge }
    })
}
