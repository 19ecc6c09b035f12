//! Where each step came from in the source, through the calls that were inlined.

use crate::ptx::Location;
use std::collections::{BTreeMap, HashMap};

/// An index into [`Sources`]. 0 is nowhere.
pub(crate) type Place = u32;

/// A line in one of these is seldom what a kernel's author wants to be shown, so its caller stands for it.
const TOOLKITS: [&str; 2] = ["/include/", "/triton/language/"];
/// How far up a chain of inlined calls is followed.
const DEEPEST: usize = 64;

struct Frame {
    file: u64,
    line: u64,
    caller: Place,
}

pub(crate) struct Sources {
    files: BTreeMap<u64, String>,
    frames: Vec<Frame>,
    /// An `inlined_at` refers to the latest `.loc` with its location.
    latest: HashMap<Location, Place>,
}

impl Sources {
    pub fn new(files: &BTreeMap<u64, String>) -> Sources {
        let is_own = |path: &String| !TOOLKITS.iter().any(|toolkit| path.contains(toolkit));
        let files = files.iter().filter(|(_, path)| is_own(path)).map(|(file, path)| (*file, path.clone())).collect();
        Sources { files, frames: vec![Frame { file: 0, line: 0, caller: 0 }], latest: HashMap::new() }
    }

    pub fn add(&mut self, location: Location, inlined_at: Option<Location>) -> Place {
        let caller = inlined_at.map_or(0, |at| self.latest.get(&at).copied().unwrap_or_else(|| self.add(at, None)));
        self.frames.push(Frame { file: location[0], line: location[1], caller });
        let place = self.frames.len() as Place - 1;
        self.latest.insert(location, place);
        place
    }

    /// The files and lines of a place and its callers, innermost first.
    pub fn frames(&self, place: Place) -> impl Iterator<Item = (&str, u64)> {
        let caller = |frame: &&Frame| (frame.caller != 0).then(|| &self.frames[frame.caller as usize]);
        let chain = std::iter::successors(self.frames.get(place as usize), caller).take(DEEPEST);
        // Line 0 marks code that the compiler made up.
        chain
            .filter(|frame| frame.line > 0)
            .filter_map(|frame| Some((self.files.get(&frame.file)?.as_str(), frame.line)))
    }

    /// `FILE:LINE`
    pub fn describe(&self, place: Place) -> Option<String> {
        self.frames(place).next().map(|(file, line)| format!("{file}:{line}"))
    }
}
