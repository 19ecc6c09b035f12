//! What long work is under way, for the progress line to show.

use std::sync::{Mutex, MutexGuard, PoisonError};

static UNDER_WAY: Mutex<Vec<String>> = Mutex::new(Vec::new());

fn under_way() -> MutexGuard<'static, Vec<String>> {
    UNDER_WAY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// It is listed until it is dropped.
pub struct Activity(String);

pub fn begin(what: String) -> Activity {
    under_way().push(what.clone());
    Activity(what)
}

pub fn current() -> Vec<String> {
    under_way().clone()
}

impl Drop for Activity {
    fn drop(&mut self) {
        let mut all = under_way();
        if let Some(index) = all.iter().position(|what| *what == self.0) {
            all.remove(index);
        }
    }
}
