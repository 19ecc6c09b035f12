//! Measures how much of the heap one thread's work takes.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    /// The bytes that are held, and the most that have been.
    static HELD: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn count(bytes: isize) {
    let (held, most) = HELD.get();
    HELD.set((held + bytes, most.max(held + bytes)));
}

// SAFETY: each call goes on to the system's allocator unchanged, and counting does not allocate.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promises are the ones that this needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: `start` came from the system's allocator, with this layout.
        unsafe { System.dealloc(start, layout) }
    }
}

#[track_caller]
pub fn within_mebibytes<T>(limit: isize, work: impl FnOnce() -> T) -> T {
    HELD.set((0, 0));
    let (result, (_, most)) = (work(), HELD.get());
    assert!(most <= limit << 20, "it takes {most} bytes, which is over {limit} MiB");
    result
}

#[test]
#[should_panic(expected = "over 1 MiB")]
fn memory_counts_even_once_it_is_freed() {
    within_mebibytes(1, || drop(std::hint::black_box(vec![1u8; 2 << 20])));
}
