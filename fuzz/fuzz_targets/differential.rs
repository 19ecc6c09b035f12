#![no_main]

use attnfuzz::fuzz_target::{Differential, EDGES};
use std::cell::RefCell;
use std::sync::atomic::{AtomicU8, Ordering};

thread_local! {
    static SESSION: RefCell<Option<Differential>> = const { RefCell::new(None) };
}

/// The virtual GPU's edges, which libFuzzer reads as it would those of instrumented code.
static COUNTERS: [AtomicU8; EDGES] = [const { AtomicU8::new(0) }; EDGES];
/// libFuzzer wants an address and flags for each counter. It would use them only to print function names.
static PLACES: [[usize; 2]; EDGES] = [[0; 2]; EDGES];

unsafe extern "C" {
    fn __sanitizer_cov_8bit_counters_init(start: *const AtomicU8, end: *const AtomicU8);
    fn __sanitizer_cov_pcs_init(start: *const [usize; 2], end: *const [usize; 2]);
}

fn register_counters() {
    let (counters, places) = (COUNTERS.as_ptr_range(), PLACES.as_ptr_range());
    // SAFETY: both tables last for ever, and libFuzzer writes only to the counters, which are atomic.
    unsafe {
        __sanitizer_cov_8bit_counters_init(counters.start, counters.end);
        __sanitizer_cov_pcs_init(places.start, places.end);
    }
}

libfuzzer_sys::fuzz_target!(init: register_counters(), |bytes: &[u8]| SESSION.with_borrow_mut(|session| {
    for &(edge, count) in Differential::fuzz(session, bytes) {
        COUNTERS[usize::from(edge)].fetch_max(count, Ordering::Relaxed);
    }
}));
