//! What the parsers' properties share. The crates' tests include this file too.
#![allow(dead_code, reason = "no crate uses all of it")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use rand::prelude::*;

/// A parser's properties, which `check` asserts for any input, and inputs that reach deep into it.
pub struct Target {
    pub seeds: fn() -> Vec<Vec<u8>>,
    pub check: fn(&[u8]),
}

impl Target {
    /// Checks the seeds, and `count` mixtures of them that are the same on every run.
    pub fn test(&self, count: usize) {
        let (seeds, mut random) = ((self.seeds)(), StdRng::seed_from_u64(0));
        for input in seeds.iter().cloned().chain((0..count).map(|_| mutate(&seeds, &mut random))) {
            let outcome = std::panic::catch_unwind(|| (self.check)(&input));
            assert!(outcome.is_ok(), "for the input b\"{}\"", input.escape_ascii());
        }
    }
}

fn mutate(seeds: &[Vec<u8>], random: &mut StdRng) -> Vec<u8> {
    let mut input = seeds.choose(random).unwrap().clone();
    for _ in 0..1 << random.random_range(0..4) {
        let (at, donor) = (random.random_range(0..=input.len()), seeds.choose(random).unwrap());
        let piece = donor[random.random_range(0..=donor.len())..].iter().take(random.random_range(1..16));
        let piece: Vec<_> = piece.copied().collect();
        let (removed, added) = match random.random_range(0..20) {
            0 => (usize::MAX, Vec::new()),
            1 => (0, piece.repeat(random.random_range(2..100))),
            2..4 => (piece.len(), vec![*[0, 0x7f, 0xff].choose(random).unwrap(); piece.len()]),
            4..7 => (piece.len(), Vec::new()),
            7..13 => (0, piece),
            _ => (1, vec![random.random::<u8>() >> random.random_range(0..8)]),
        };
        input.splice(at..at + removed.min(input.len() - at), added);
    }
    input
}

thread_local!(static HELD_AND_PEAK: Cell<(isize, isize)> = const { Cell::new((0, 0)) });

/// Fails if `work` ever holds more than `limit` bytes of Rust's heap.
pub fn within_memory<T>(limit: usize, work: impl FnOnce() -> T) -> T {
    HELD_AND_PEAK.set((0, 0));
    let (result, (_, peak)) = (work(), HELD_AND_PEAK.get());
    assert!(peak as usize <= limit, "it held {peak} bytes, over its limit of {limit}");
    result
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Counting;

fn count(bytes: isize) {
    HELD_AND_PEAK.with(|cell| cell.update(|(held, peak)| (held + bytes, peak.max(held + bytes))));
}

// SAFETY: every call goes on to the system's allocator as it came.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}
