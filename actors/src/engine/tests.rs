//! The engine, on a model whose every token is a hash of what its blocks of the cache really hold.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Result, ensure};
use compute::BLOCK;
use models::{Model, Output};
use plane::{Ending, Intake, Need, Order, Orders, Payload, Profile, Report, Work};
use rand::prelude::*;

use super::*;

/// A key on which the model fails, and with it any batch.
const POISON: u64 = u64::MAX;

struct Hasher {
    cache: Vec<u64>,
    /// The spans of each step.
    steps: Vec<Vec<Span>>,
}

struct Counting {
    keys: Vec<u64>,
    left: usize,
}

fn next_key(keys: impl Iterator<Item = u64>) -> u64 {
    keys.fold(7, |hash: u64, key| (hash ^ key).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23)) % 50_000
}

fn expected(prompt: &[u64], count: usize) -> Vec<u64> {
    let mut keys = prompt.to_vec();
    (0..count).for_each(|_| keys.push(next_key(keys.iter().copied())));
    keys.split_off(prompt.len())
}

impl Work for Counting {
    fn need(&self) -> Need {
        Need::Credit(100)
    }

    fn feed(&mut self, _: Payload) -> Result<()> {
        Ok(())
    }
}

impl Sequence for Counting {
    fn keys(&self) -> &[u64] {
        &self.keys
    }
}

impl Model for Hasher {
    type State = Counting;

    fn profile(&self) -> Profile {
        Profile::default()
    }

    fn intake(&self) -> Intake<Counting> {
        Box::new(|_| Ok(Counting { keys: vec![0], left: 1 }))
    }

    fn warm_up(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Autoregressive for Hasher {
    type Drawn = u64;

    fn cache_blocks(&self) -> usize {
        self.cache.len() / BLOCK
    }

    fn run(&mut self, states: &[&Counting], spans: Vec<Span>) -> Result<Vec<u64>> {
        ensure!(states.iter().all(|state| !state.keys.contains(&POISON)), "poisoned");
        let slot = |span: &Span, position: usize| span.blocks[position / BLOCK] as usize * BLOCK + position % BLOCK;
        for (state, span) in states.iter().zip(&spans) {
            span.positions.clone().for_each(|position| self.cache[slot(span, position)] = state.keys[position]);
        }
        let draw = |span: &Span| next_key((0..span.positions.end).map(|position| self.cache[slot(span, position)]));
        let drawn = spans.iter().filter(|span| span.completes).map(draw).collect();
        self.steps.push(spans);
        Ok(drawn)
    }

    fn commit(&self, state: &mut Counting, drawn: u64) -> Result<Vec<Output>> {
        state.keys.push(drawn);
        state.left -= 1;
        let end = (state.left == 0).then_some(Payload::End(Ending::default()));
        Ok([Payload::Token { id: drawn as u32, text: String::new(), marks: Vec::new() }]
            .into_iter()
            .chain(end)
            .collect())
    }

    fn to_codes(&drawn: &u64) -> Option<plane::Codes> {
        Some(vec![drawn as i64])
    }

    fn from_codes(codes: plane::Codes) -> Option<u64> {
        Some(codes[0] as u64)
    }
}

struct Bench {
    engine: Engine<Hasher>,
    desk: Desk<Counting>,
    replies: BTreeMap<u64, Vec<u64>>,
    journal: Vec<u64>,
    failed: Vec<u64>,
}

impl Bench {
    fn new(blocks: usize, prefill_chunk: usize) -> Self {
        let engine =
            Engine::new(Hasher { cache: vec![0; blocks * BLOCK], steps: Vec::new() }, "thinker", prefill_chunk);
        Self { engine, desk: Desk::new(None), replies: BTreeMap::new(), journal: Vec::new(), failed: Vec::new() }
    }

    fn order(&mut self, number: u64, order: Order<Counting>) {
        let mut orders = Orders::default();
        orders.push(RequestId { number, attempt: 0 }, order);
        self.desk.obey(Instant::now(), orders);
    }

    fn open(&mut self, number: u64, prompt: &[u64], count: usize) {
        self.order(number, Order::Open(Counting { keys: prompt.to_vec(), left: count }));
        self.order(number, Order::Limit(u64::MAX));
    }

    /// Returns whether anything ran.
    fn step(&mut self) -> bool {
        let stepped = crate::runtime::turn(&mut self.engine, &mut self.desk) > 0;
        for report in self.desk.take_reports() {
            match report {
                Report::Output(id, plane::Chunk { payload: Payload::Token { id: token, .. }, .. }) => {
                    self.replies.entry(id.number).or_default().push(token.into());
                }
                Report::Drew(_, codes) => self.journal.push(codes[0] as u64),
                Report::Failed(id, _) => self.failed.push(id.number),
                _ => {}
            }
        }
        stepped
    }

    fn finish(&mut self) {
        while self.step() {}
    }

    fn rows(&self) -> Vec<Vec<usize>> {
        self.engine.model.steps.iter().map(|spans| spans.iter().map(|span| span.positions.len()).collect()).collect()
    }
}

#[test]
fn replies_are_right_under_any_mix_of_shared_prefixes_pauses_cancels_and_preemption() {
    for seed in 0..300 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut bench = Bench::new(random.random_range(7..20), random.random_range(1..80));
        let mut wanted = BTreeMap::new();
        for number in 0..12 {
            let (shared, own) = (random.random_range(0..50), random.random_range(1..20));
            let prompt: Vec<u64> = (0..shared).chain((0..own).map(|_| random.random_range(0..2))).collect();
            let count = random.random_range(1..40);
            bench.open(number, &prompt, count);
            wanted.insert(number, expected(&prompt, count));
            let other = random.random_range(0..=number);
            match random.random_range(0..6) {
                0 => bench.order(other, Order::Limit(0)),
                1 if wanted.remove(&other).is_some() => bench.order(other, Order::Close),
                _ => {}
            }
            (0..random.random_range(0..8)).for_each(|_| _ = bench.step());
        }
        bench.finish();
        assert!(bench.desk.ready(Instant::now()).is_empty(), "seed {seed}: paused requests hold up others");
        (0..12).for_each(|number| bench.order(number, Order::Limit(u64::MAX)));
        bench.finish();
        assert!(wanted.iter().all(|(number, reply)| bench.replies.get(number) == Some(reply)), "seed {seed}");
        assert!(
            bench.desk.is_empty() && bench.failed.is_empty() && bench.engine.scheduler.blocks_used() == 0,
            "seed {seed}"
        );
    }
}

#[test]
fn a_long_prompt_is_prefilled_in_chunks_beside_decoding() {
    let mut bench = Bench::new(20, 32);
    bench.open(0, &[1, 2], 4);
    bench.step();
    bench.open(1, &[5; 70], 1);
    bench.finish();
    assert_eq!(bench.rows(), [vec![2], vec![1, 32], vec![1, 32], vec![1, 6]]);
}

#[test]
fn journalled_draws_are_given_again_and_prefilled_whatever_the_model_would_now_draw() {
    let mut bench = Bench::new(20, 100);
    bench.open(0, &[1, 2], 5);
    bench.order(0, Order::Recall(vec![vec![7], vec![8], vec![9]]));
    bench.finish();
    assert_eq!(bench.journal, expected(&[1, 2, 7, 8, 9], 2));
    assert_eq!(bench.replies[&0], [vec![7, 8, 9], bench.journal.clone()].concat());
    assert_eq!(bench.rows(), [[5], [1]]);
}

#[test]
fn a_known_prefix_is_not_computed_again() {
    let mut bench = Bench::new(20, 100);
    for (number, prompt) in
        [vec![5; 48], vec![5; 48], [vec![5; 20], vec![6; 28]].concat(), vec![6; 48]].iter().enumerate()
    {
        bench.open(number as u64, prompt, 1);
        bench.finish();
    }
    assert_eq!(bench.rows(), [[48], [16], [32], [48]]);
}

#[test]
fn a_full_cache_preempts_the_newest_which_later_resumes() {
    let mut bench = Bench::new(4, 100);
    (0..2).for_each(|number| bench.open(number, &[number; 30], 30));
    bench.finish();
    assert_eq!(bench.rows()[..4], [vec![30, 30], vec![1, 1], vec![1, 1], vec![1]]);
    assert_eq!(bench.replies[&1], expected(&[1; 30], 30));
}

#[test]
fn a_request_that_fails_its_batch_fails_alone() {
    let mut bench = Bench::new(20, 100);
    (0..8).for_each(|number| bench.open(number, &[if number == 3 { POISON } else { number }], 5));
    bench.open(8, &[0; 400], 5);
    bench.finish();
    assert_eq!(bench.failed, [8, 3]);
    assert!([0, 1, 2, 4, 5, 6, 7].iter().all(|number| bench.replies[number] == expected(&[*number], 5)));
}
