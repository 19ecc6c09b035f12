#![no_main]

use attnfuzz::campaign::differential::Differential;
use std::cell::RefCell;

thread_local! {
    static SESSION: RefCell<Option<Differential>> = const { RefCell::new(None) };
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| SESSION.with_borrow_mut(|session| Differential::fuzz(session, bytes)));
