//! Sets of allowed sizes, such as "64 or 128" or "any multiple of 8 up to 256".

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

/// Past any length or head size that a case can have.
const UNLIMITED: usize = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Run {
    first: usize,
    last: usize,
    step: usize,
}

impl Run {
    fn new(first: usize, last: usize, step: usize) -> Option<Run> {
        let last = last.min(UNLIMITED);
        (first >= 1 && first <= last && step >= 1).then(|| Run { first, last: last - (last - first) % step, step })
    }

    fn contains(self, size: usize) -> bool {
        (self.first..=self.last).contains(&size) && (size - self.first).is_multiple_of(self.step)
    }

    fn at_least(self, size: usize) -> Option<usize> {
        (size <= self.last).then(|| self.first + size.saturating_sub(self.first).next_multiple_of(self.step))
    }

    fn at_most(self, size: usize) -> Option<usize> {
        Run::new(self.first, size.min(self.last), self.step).map(|run| run.last)
    }

    fn intersect(self, other: Run) -> Option<Run> {
        let last = self.last.min(other.last);
        // Two progressions that meet at all do so twice within two periods.
        let members = (self.at_least(other.first)?..=last).step_by(self.step).take(2 * other.step.min(UNLIMITED));
        let mut common = members.filter(|&size| other.contains(size));
        let first = common.next()?;
        match common.next() {
            Some(second) => Run::new(first, last, second - first),
            None => Run::new(first, first, 1),
        }
    }
}

/// Written as `64`, `[64, 128]` or `"1-128,256-/128"`: runs of `FIRST-LAST/STEP`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Written", into = "String")]
pub struct Sizes(Vec<Run>);

impl Sizes {
    pub fn any() -> Sizes {
        Sizes::multiples_of(1)
    }

    pub fn multiples_of(step: usize) -> Sizes {
        Sizes(Run::new(step, UNLIMITED, step).into_iter().collect())
    }

    pub fn starting_at(first: usize) -> Sizes {
        Sizes(Run::new(first, UNLIMITED, 1).into_iter().collect())
    }

    pub fn up_to(last: usize) -> Sizes {
        Sizes(Run::new(1, last, 1).into_iter().collect())
    }

    pub fn of(sizes: impl IntoIterator<Item = usize>) -> Sizes {
        Sizes(sizes.into_iter().filter_map(|size| Run::new(size, size, 1)).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, size: usize) -> bool {
        self.0.iter().any(|run| run.contains(size))
    }

    pub fn at_least(&self, size: usize) -> Option<usize> {
        self.0.iter().filter_map(|run| run.at_least(size)).min()
    }

    pub fn at_most(&self, size: usize) -> Option<usize> {
        self.0.iter().filter_map(|run| run.at_most(size)).max()
    }

    pub fn smallest(&self) -> usize {
        self.at_least(1).unwrap_or(1)
    }

    pub fn largest(&self) -> usize {
        self.at_most(UNLIMITED).unwrap_or(1)
    }

    /// The closest member; the smaller of two that are equally close.
    pub fn nearest(&self, size: usize) -> usize {
        let neighbours = self.at_most(size).into_iter().chain(self.at_least(size));
        neighbours.min_by_key(|near| near.abs_diff(size)).unwrap_or(size)
    }

    /// The members, if there are no more than `limit`.
    pub fn list(&self, limit: usize) -> Option<Vec<usize>> {
        let members: Vec<_> = self.ascending().take(limit + 1).collect();
        (members.len() <= limit).then_some(members)
    }

    pub fn ascending(&self) -> impl Iterator<Item = usize> {
        std::iter::successors(self.at_least(1), |&size| self.at_least(size + 1))
    }

    /// Ascending: small ones, tile edges, the same remainder in fewer tiles, and steps that halve the gap.
    pub fn worth_trying_below(&self, size: usize) -> Vec<usize> {
        let powers = (0..30).map(|exponent| 1usize << exponent).take_while(|&power| power < size);
        // Just past a power of two, where an index has wrapped, the steps down would each cost a long case in vain.
        let is_at_an_edge = size > 1 << 12 && (size - 1).is_power_of_two();
        let steps = |power: usize| [power, power + 1, size - power, size % power + power, size % (2 * power)];
        let wishes = powers.flat_map(|power| steps(power).into_iter().take(if is_at_an_edge { 2 } else { 5 }));
        wishes.filter_map(|wish| self.at_least(wish)).filter(|&other| other < size).sorted().dedup().collect()
    }

    pub fn intersect(&self, other: &Sizes) -> Sizes {
        Sizes(self.0.iter().cartesian_product(&other.0).filter_map(|(a, b)| a.intersect(*b)).collect())
    }
}

impl FromStr for Sizes {
    type Err = String;

    fn from_str(text: &str) -> Result<Sizes, String> {
        let run = |part: &str| {
            let number = |digits: &str| digits.trim().parse::<usize>().ok();
            let (range, step) = part.split_once('/').unwrap_or((part, "1"));
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let last = if last.trim().is_empty() { UNLIMITED } else { number(last)? };
            Run::new(number(first)?, last, number(step)?)
        };
        let complain =
            |part: &str| format!("`{part}` is not a size from 1 up, a range (1-128) or a stepped range (8-256/8)");
        text.split(',').map(|part| run(part).ok_or_else(|| complain(part))).collect::<Result<_, _>>().map(Sizes)
    }
}

impl fmt::Display for Sizes {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let run = |run: &Run| {
            let last = if run.last + run.step > UNLIMITED { String::new() } else { run.last.to_string() };
            match run.step {
                _ if run.first == run.last => run.first.to_string(),
                1 => format!("{}-{last}", run.first),
                step => format!("{}-{last}/{step}", run.first),
            }
        };
        write!(f, "{}", self.0.iter().map(run).join(","))
    }
}

impl From<Sizes> for String {
    fn from(sizes: Sizes) -> String {
        sizes.to_string()
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a size, a list of sizes, or ranges such as \"8-256/8\"")]
enum Written {
    One(usize),
    List(Vec<usize>),
    Runs(String),
}

impl TryFrom<Written> for Sizes {
    type Error = String;

    fn try_from(written: Written) -> Result<Sizes, String> {
        match written {
            Written::One(size) => size.to_string().parse(),
            Written::List(sizes) => sizes.iter().join(",").parse(),
            Written::Runs(text) => text.parse(),
        }
    }
}
