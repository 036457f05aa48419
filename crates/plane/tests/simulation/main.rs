//! Runs the real protocol through thousands of seeded schedules: stalls, cancels, hand-overs, deaths, freezes, lost
//! packets and full queues. A failure names its seed.

mod damage;
#[path = "../../../../fuzz/src/fuzzing.rs"]
mod fuzzing;
mod stages;
mod world;

use plane::{Fault, FaultKind, PEER_TIMEOUT, Payload, TICK, Ticket, Trace};
use rand::prelude::*;

use stages::{MAX_TOKENS, Prompt, window};
use world::World;

const SCHEDULES: u64 = 4000;

struct Client {
    ticket: Ticket,
    gateway: String,
    prompt: Prompt,
    text: Vec<u32>,
    audio: Vec<u8>,
    ends: usize,
    stalled: bool,
}

#[derive(Debug, Default)]
struct Tally {
    complete: u32,
    refused: u32,
    failed: u32,
    cancelled: u32,
    /// Complete, although a replica that held it died.
    survived: u32,
    handed_over: u32,
}

struct Run<'a> {
    world: World,
    clients: Vec<Client>,
    faulty: bool,
    retiring: bool,
    /// Requests that were in mid-stream when every replica of their route died.
    orphans: Vec<Ticket>,
    tally: &'a mut Tally,
}

impl Run<'_> {
    fn arrive(&mut self) {
        let random = &mut self.world.random;
        let (tokens, cut) = (random.random_range(0..=MAX_TOKENS), random.random_range(1..=2 * MAX_TOKENS));
        let prompt = Prompt { seed: random.random(), tokens, spoken: random.random_bool(0.8), cut };
        let (ticket, stalled) = (random.random(), random.random_bool(0.2));
        let (gateway, dispatcher) = self.world.gateways.iter_mut().choose(random).unwrap();
        dispatcher.open(ticket, Trace::default(), self.world.now, prompt.itinerary());
        let gateway = gateway.clone();
        self.world.flush(&gateway);
        self.clients.push(Client { ticket, gateway, prompt, text: Vec::new(), audio: Vec::new(), ends: 0, stalled });
    }

    fn leave(&mut self, index: usize) {
        let client = self.clients.remove(index);
        self.world.gateways.get_mut(&client.gateway).unwrap().close(client.ticket);
        self.world.flush(&client.gateway);
    }

    /// Returns whether the client got anything.
    fn read(&mut self, index: usize) -> bool {
        let client = &mut self.clients[index];
        if client.stalled {
            return false;
        }
        let taken = self.world.gateways.get_mut(&client.gateway).unwrap().take(client.ticket);
        self.world.flush(&client.gateway);
        let outputs = match taken {
            Ok(outputs) => outputs,
            Err(fault) => {
                self.count(&fault);
                self.leave(index);
                return true;
            }
        };
        let got_something = !outputs.is_empty();
        for (_, payload) in outputs {
            match payload {
                Payload::Token { id, .. } => client.text.push(id),
                Payload::Bytes(bytes) => client.audio.extend(bytes.data),
                _ => client.ends += 1,
            }
        }
        let (text, audio) = (client.prompt.text(), client.prompt.audio());
        assert!(
            text.starts_with(&client.text) && audio.starts_with(&client.audio),
            "output was lost, repeated or reordered"
        );
        if client.ends == 1 + usize::from(client.prompt.spoken) {
            assert!(text == client.text && audio == client.audio, "a cut reply ended cleanly");
            let trace = self.world.gateways[&client.gateway].traces.get(client.ticket).unwrap();
            let to_client =
                trace.attempts.last().unwrap().spans.iter().filter(|(to, span)| to.is_none() && span.from == 0);
            assert!(trace.attempts.len() > 1 || to_client.map(|(_, span)| span.seq).eq(0..=text.len() as u64));
            self.tally.handed_over += u32::from(!self.faulty && trace.attempts.len() > 1);
            self.tally.complete += 1;
            self.tally.survived += u32::from(self.orphans.contains(&client.ticket));
            self.leave(index);
        }
        got_something
    }

    fn count(&mut self, fault: &Fault) {
        match fault.kind {
            FaultKind::Busy { .. } => self.tally.refused += 1,
            // It reached a replica that had just begun to leave, and the others were full.
            FaultKind::Unavailable { .. } if fault.message.ends_with("is shutting down") => self.tally.refused += 1,
            FaultKind::Unavailable { .. } if self.faulty => self.tally.failed += 1,
            // Gaps and overdrawn credit end up here.
            _ => panic!("unexpected fault: {fault}"),
        }
    }

    /// Starts a new replica of the stage, and kills one or all of the old ones.
    fn replace_workers(&mut self) {
        let victim = self.world.any_worker();
        let (stage, all) = (self.world.workers[&victim].stage, self.world.random.random_bool(0.5));
        self.world.workers.retain(|address, worker| *address != victim && !(all && worker.stage == stage));
        self.world.spawn(stage);
        if all && stage == "materializer" {
            let unfinished =
                |client: &&Client| (1..client.prompt.audio().len().saturating_sub(400)).contains(&client.audio.len());
            self.orphans.extend(self.clients.iter().filter(unfinished).map(|client| client.ticket));
        }
    }

    /// Starts a new replica of a stage, and has an old one leave. No request may fail for that.
    fn retire_worker(&mut self) {
        let leaver = self.world.any_worker();
        self.world.spawn(self.world.workers[&leaver].stage);
        self.world.tick();
        if let Some(worker) = self.world.workers.get_mut(&leaver) {
            worker.station.drain();
            self.world.flush(&leaver);
        }
    }

    fn act(&mut self) {
        let worker = self.world.any_worker();
        let client = (0..self.clients.len()).choose(&mut self.world.random);
        match (self.world.random.random_range(0..1000), client) {
            (0..20, _) => self.arrive(),
            (20..24, Some(index)) => {
                self.tally.cancelled += 1;
                self.leave(index);
            }
            (24..30, Some(index)) => self.clients[index].stalled ^= true,
            (30..32, _) if self.faulty => self.replace_workers(),
            (32..34, _) if self.faulty => self.world.lose_packets(),
            (34, _) if self.faulty => {
                self.world.workers.get_mut(&worker).unwrap().frozen_ticks = self.world.random.random_range(1..20);
            }
            (35, _) if self.retiring => self.retire_worker(),
            (36..50, _) => self.world.tick(),
            (50..150, Some(index)) => drop(self.read(index)),
            (150..400, _) => drop(self.world.compute(&worker)),
            (400..600, _) => drop(self.world.publish(&worker)),
            _ => self.world.deliver_one(),
        }
    }

    fn check_bounds(&self) {
        // Resumed requests may take as many places again.
        let capacity = 2 * u64::from(self.world.capacity);
        for worker in self.world.workers.values() {
            let load = worker.station.load();
            assert!(u64::from(load.running + load.waiting) <= capacity);
            assert!(worker.station.inbox_bytes() <= 2 * capacity * window("thinker"));
        }
        let unread: u64 = self.world.gateways.values().map(|gateway| gateway.inbox_bytes()).sum();
        assert!(unread <= self.clients.len() as u64 * (window("thinker") + 2 * window("materializer")));
    }

    fn run_until_quiet(&mut self) {
        let mut busy = true;
        while busy {
            busy = self.world.deliver_all();
            for address in self.world.workers.keys().cloned().collect::<Vec<_>>() {
                busy |= self.world.compute(&address) | self.world.publish(&address);
            }
            for index in (0..self.clients.len()).rev() {
                busy |= self.read(index);
            }
        }
    }

    /// While the replicas stay, nothing may depend on a timer. Otherwise everything ends within a few timeouts.
    fn settle(&mut self) {
        self.run_until_quiet();
        for _ in 0..if self.faulty || self.retiring { 3 * PEER_TIMEOUT.as_millis() / TICK.as_millis() } else { 0 } {
            self.world.tick();
            self.run_until_quiet();
        }
    }
}

fn simulate(seed: u64, tally: &mut Tally) {
    let mut run = Run {
        world: World::new(seed),
        clients: Vec::new(),
        faulty: seed % 2 == 1,
        retiring: seed % 3 == 1,
        orphans: Vec::new(),
        tally,
    };
    for _ in 0..1000 {
        run.act();
        run.check_bounds();
    }
    run.settle();
    run.check_bounds();
    assert!(run.clients.iter().all(|client| client.stalled), "a client that reads is stuck");
    run.clients.iter_mut().for_each(|client| client.stalled = false);
    run.settle();
    assert!(run.clients.is_empty(), "a client that read late is stuck");

    (0..if run.retiring { 20 } else { 2 }).for_each(|_| run.world.tick());
    for worker in run.world.workers.values() {
        assert!(
            worker.station.is_idle() && worker.station.orders.is_empty() && worker.desk.is_empty(),
            "a worker kept state"
        );
    }
    for gateway in run.world.gateways.values() {
        assert_eq!((gateway.open_requests(), gateway.replicas().count()), (0, run.world.workers.len()));
        assert!(gateway.replicas().all(|replica| replica.held + replica.load.running + replica.load.waiting == 0));
    }
}

#[test]
fn no_schedule_deadlocks_loses_reorders_overdraws_or_leaves_state() {
    let mut tally = Tally::default();
    for seed in 0..SCHEDULES {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| simulate(seed, &mut tally)));
        assert!(outcome.is_ok(), "seed {seed} failed");
    }
    println!("{tally:?}");
    let Tally { complete, refused, failed, cancelled, survived, handed_over } = tally;
    assert!(
        [complete, refused, failed, cancelled, survived, handed_over].iter().all(|&count| count > 50),
        "an outcome is too rare"
    );
}
