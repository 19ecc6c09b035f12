//! Draws the options that hold for a whole batch: scale, softcap, causality and window.

use super::Dice;
use super::extras::{self, Extras};
use super::frame::{Frame, TILES};
use crate::case::{Align, Causal, Favoured, Limits, Shape, Window, Windows};

pub(super) struct Options {
    pub scale: Option<f64>,
    pub softcap: Option<f64>,
    pub causal: bool,
    pub window: Window,
    /// Rows must stand where the back end assumes, since no mask will say otherwise.
    pub native: bool,
    pub extras: Extras,
}

pub(super) fn draw(dice: &mut Dice, limits: &Limits, frame: &Frame) -> Options {
    let shape = frame.shape;
    let scale = scale(dice).filter(|&scale| limits.scales.allow(scale));
    let softcap = (limits.softcap && dice.chance(25)).then(|| dice.pick(&[1.0, 2.0, 5.0, 10.0, 20.0, 30.0, 50.0, 1.5]));
    let has_own = limits.has_positions();
    let can_align = can_align(limits, frame);
    let native = !limits.mask || limits.causal == Causal::Always || (has_own && can_align && dice.chance(65));
    let positional = can_align || !native;
    let causal = match limits.causal {
        Causal::Always => true,
        Causal::Never if !limits.mask => false,
        _ => positional && dice.chance(50),
    };
    let windows =
        if limits.mask && (limits.windows == Windows::None || !native) { Windows::Any } else { limits.windows };
    let window = if positional && dice.chance(38) { window(dice, windows, shape) } else { Window::OPEN };
    let extras = extras::choose(dice, limits, frame, native && can_align);
    let mut options = Options { scale, softcap, causal, window, native, extras };
    if limits.favoured != Favoured::default() && dice.chance(70) {
        let number = |bits: Option<u32>| bits.map(|bits| f64::from(f32::from_bits(bits)));
        options.scale = number(limits.favoured.scale).filter(|&scale| limits.scales.allow(scale));
        options.softcap = number(limits.favoured.softcap).filter(|_| limits.softcap);
        // A window shows nothing unless the keys outnumber it.
        let left = limits.favoured.left_window.filter(|&left| left < shape.kv_len && positional);
        let sliding =
            left.map(|left| Window { left: Some(left as i64), right: (windows == Windows::Closed).then_some(0) });
        options.window = sliding.filter(|&window| windows.allow(window)).unwrap_or(window);
    }
    options
}

/// Whether the back end's own causal flag and window have a meaning for these lengths.
pub(super) fn can_align(limits: &Limits, frame: &Frame) -> bool {
    limits.align != Align::Square || frame.shape.q_len == frame.shape.kv_len
}

/// Every value is exact in f32.
fn scale(dice: &mut Dice) -> Option<f64> {
    let arbitrary =
        |dice: &mut Dice| f64::from((16 + dice.between(0, 15)) as f32 / dice.pick(&[30.0, 15.0, 70.0, 200.0, 700.0]));
    match dice.weighted(&[(46, 0), (16, 1), (26, 2), (4, 3), (8, 4)]) {
        0 => None,
        1 => Some(1.0),
        2 => Some(arbitrary(dice)),
        3 => Some(0.0),
        _ => Some(-arbitrary(dice)),
    }
}

fn window(dice: &mut Dice, windows: Windows, shape: Shape) -> Window {
    let sides = match windows {
        Windows::None => (false, false),
        Windows::Left => (true, false),
        Windows::Closed | Windows::Symmetric => (true, true),
        Windows::Any => dice.weighted(&[(40, (true, false)), (48, (true, true)), (12, (false, true))]),
    };
    let left = sides.0.then(|| side(dice, shape));
    let right = sides.1.then(|| if dice.chance(35) { 0 } else { side(dice, shape) });
    Window { left, right: if windows == Windows::Symmetric { left } else { right } }
}

fn side(dice: &mut Dice, shape: Shape) -> i64 {
    let side = match dice.weighted(&[(26, 0), (32, 1), (20, 2), (8, 3), (6, 4), (5, 5), (3, 6)]) {
        0 => dice.between(0, 3),
        1 => dice.between(0, shape.kv_len),
        2 => {
            let fitting = TILES.iter().filter(|&&tile| tile < shape.kv_len).count().max(1);
            let tile = dice.pick(&TILES[..fitting]);
            dice.beside(tile)
        }
        3 => dice.beside(shape.kv_len - 1),
        4 => dice.beside(shape.q_len - 1),
        5 => dice.beside(shape.kv_len.next_power_of_two() / 4),
        _ => shape.kv_len + dice.pick(&[2, 64, 4096, 100_000]),
    };
    side as i64
}
