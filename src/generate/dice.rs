//! Choices read from bytes.
//!
//! Each takes as few bytes as it can, so that one mutation by libFuzzer changes
//! one thing. Zeros, and bytes that have run out, give the plainest choice.

use arbitrary::Unstructured;

pub struct Dice<'a>(Unstructured<'a>);

impl<'a> Dice<'a> {
    pub fn new(bytes: &'a [u8]) -> Dice<'a> {
        Dice(Unstructured::new(bytes))
    }

    /// From `low` to `high`, inclusive; `low` if that range is empty.
    pub fn between(&mut self, low: usize, high: usize) -> usize {
        // Through u32, so that every platform reads the same number of bytes.
        self.0.int_in_range(low as u32..=high.max(low) as u32).map_or(low, |n| n as usize)
    }

    pub fn signed(&mut self, low: i64, high: i64) -> i64 {
        low + self.between(0, (high - low).max(0) as usize) as i64
    }

    /// Each of 256 outcomes is equally likely, which `between` only nears.
    fn byte(&mut self) -> usize {
        self.between(0, 255)
    }

    pub fn chance(&mut self, percent: usize) -> bool {
        (255 - self.byte()) * 100 < percent * 256
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.between(0, choices.len() - 1)]
    }

    pub fn weighted<T: Copy>(&mut self, choices: &[(usize, T)]) -> T {
        let total: usize = choices.iter().map(|(weight, _)| weight).sum();
        let mut roll = self.byte() * total / 256;
        for &(weight, choice) in choices {
            if roll < weight {
                return choice;
            }
            roll -= weight;
        }
        choices[0].1
    }

    /// `centre`, or one to either side.
    pub fn beside(&mut self, centre: usize) -> usize {
        (centre + self.pick(&[1, 2, 0])).saturating_sub(1)
    }

    pub fn sign(&mut self) -> f32 {
        self.pick(&[1.0, -1.0])
    }

    pub fn seed(&mut self) -> u32 {
        self.between(0, 0xffff) as u32
    }
}
