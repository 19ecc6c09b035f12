//! Takes a case through the stages in which its options are drawn.

use super::values;
use crate::case::{Case, Sequence};
use crate::dice::Dice;
use crate::limits::{Favoured, Limits, Route};
use crate::options::{Draw, Stage};

/// How often a case for a real model gets that model's own numbers.
const PERCENT_FAVOURED: usize = 70;

/// A case whose options are chosen, and whose tensors have no values yet.
pub(super) struct Outline {
    pub case: Case,
    is_native: bool,
}

impl Outline {
    pub fn new(dice: &mut Dice, route: &Route, frame: Case) -> Outline {
        let mut outline = Outline { case: frame, is_native: true };
        outline.choose(dice, route, &[Stage::Numbers, Stage::Alignment, Stage::Edges, Stage::Modifiers]);
        if route.search.favoured != Favoured::default() && dice.chance(PERCENT_FAVOURED) {
            outline.choose(dice, route, &[Stage::Favoured]);
        }
        outline
    }

    pub fn choose(&mut self, dice: &mut Dice, Route { limits, search, .. }: &Route, stages: &[Stage]) {
        let mut draw = Draw { dice, limits, search, outline: &self.case.clone(), is_native: self.is_native };
        draw.stages(stages, &mut self.case);
        self.is_native = draw.is_native;
    }

    pub fn filled(&self, dice: &mut Dice, Route { limits, search, .. }: &Route) -> Case {
        let mut case = self.case.clone().without_tensors(|_| true);
        values::draw(dice, limits, &mut case);
        let mut draw = Draw { dice, limits, search, outline: &self.case, is_native: self.is_native };
        draw.stages(&[Stage::Positions, Stage::Lengths, Stage::Offsets, Stage::Masks], &mut case);
        case = self.with_something_to_see(case, limits);
        draw.stages(&[Stage::Garbage, Stage::Addends], &mut case);
        if case.tensors().any(|(input, _)| input.definition().is_addend) && limits.overflow(&case).is_some() {
            case = case.without_tensors(|input| input.definition().is_addend);
        }
        // A mask leaves a fused back end less room than its values were drawn for.
        while limits.overflow(&case).is_some() && case.q.largest() > 0.0 {
            case = limits.restored(&Case { q: case.q.map(|x| x / 2.0), ..case });
        }
        draw.stages(&[Stage::Gradients, Stage::Views], &mut case);
        case.tidied()
    }

    /// Aligns the rows and, if none of them sees a key, eases the case until one does.
    fn with_something_to_see(&self, mut case: Case, limits: &Limits) -> Case {
        let easings: [fn(&mut Case); 4] = [|_| {}, |case| case.mask = None, start_at_the_first_key, unpad_the_longest];
        for ease in easings {
            ease(&mut case);
            if self.is_native {
                case = limits.realign(&case);
            }
            if case.emptiness().any(|empty| !empty) {
                break;
            }
        }
        case
    }
}

fn start_at_the_first_key(case: &mut Case) {
    case.sequences.iter_mut().for_each(|s| s.q_offset = s.kv_start as i64);
}

fn unpad_the_longest(case: &mut Case) {
    let kv_len = case.shape().kv_len;
    case.sequences.iter_mut().max_by_key(|s| s.q_len).into_iter().for_each(|s| *s = Sequence::whole(s.q_len, kv_len));
    case.sequences.iter_mut().for_each(|s| s.q_offset = 0);
}
