//! Gateways, workers and the wires between them, on a virtual clock.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use plane::{Desk, Dispatcher, Effect, Hello, LinkId, Links, Node, Packet, Policy, Profile, Report, Station, TICK};
use rand::prelude::*;

use crate::stages::{STAGES, Toy, window};

const OUTPUT_QUEUE: usize = 2;

pub struct Worker {
    pub stage: &'static str,
    pub station: Station<Toy>,
    pub desk: Desk<Toy>,
    outputs: VecDeque<Vec<Report>>,
    pub frozen_ticks: u32,
}

/// The two directions of a connection. Nodes are known by address, and a dead worker's is never used again.
struct Wire {
    ends: [String; 2],
    toward: [VecDeque<Packet>; 2],
}

pub struct World {
    pub random: StdRng,
    pub now: Instant,
    pub capacity: u32,
    pub gateways: BTreeMap<String, Dispatcher>,
    pub workers: BTreeMap<String, Worker>,
    wires: BTreeMap<LinkId, Wire>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let (mut random, now) = (StdRng::seed_from_u64(seed), Instant::now());
        let policy = Policy { stall_timeout: None, failover_timeout: Duration::from_secs(4), traces: 1000 };
        let gateway = |index: u64| (format!("gateway-{index}"), Dispatcher::new(Links::new(index << 32, now), policy));
        let gateways = (0..random.random_range(1..=2)).map(gateway).collect();
        let capacity = random.random_range(1..=5);
        let mut world = Self { random, now, capacity, gateways, workers: BTreeMap::new(), wires: BTreeMap::new() };
        for stage in STAGES {
            for _ in 0..world.random.random_range(1..=2) {
                world.spawn(stage);
            }
        }
        world.tick();
        world
    }

    pub fn spawn(&mut self, stage: &'static str) {
        let incarnation = self.random.random();
        let address = format!("{stage}-{incarnation}");
        let profile = Profile { window: window(stage), ..Default::default() };
        let hello = Hello {
            stage: stage.into(),
            replica: address.clone(),
            address: address.clone(),
            capacity: self.capacity,
            profile,
            ..Default::default()
        };
        let station = Station::new(Links::new(incarnation, self.now), hello, Box::new(Toy::new));
        self.workers.insert(
            address,
            Worker { stage, station, desk: Desk::new(None), outputs: VecDeque::new(), frozen_ticks: 0 },
        );
    }

    pub fn any_worker(&mut self) -> String {
        self.workers.keys().choose(&mut self.random).unwrap().clone()
    }

    fn node(&mut self, address: &str) -> Option<&mut dyn Node> {
        match self.gateways.get_mut(address) {
            Some(gateway) => Some(gateway),
            None => self
                .workers
                .get_mut(address)
                .filter(|worker| worker.frozen_ticks == 0)
                .map(|worker| &mut worker.station as _),
        }
    }

    /// Puts a node's packets on their wires.
    pub fn flush(&mut self, address: &str) {
        while let Some(effect) = self.node(address).and_then(|node| node.poll()) {
            match effect {
                Effect::Dial { link, address: to } => {
                    self.wires.insert(link, Wire { ends: [address.into(), to], toward: Default::default() });
                }
                Effect::Transmit { link, packet } => {
                    if let Some(wire) = self.wires.get_mut(&link) {
                        wire.toward[usize::from(wire.ends[0] == address)].push_back(packet);
                    }
                }
                Effect::Close { link } if self.wires.get(&link).is_some_and(|wire| wire.ends[0] == address) => {
                    self.wires.remove(&link);
                }
                Effect::Close { .. } => {}
            }
        }
    }

    fn busy_wires(&self) -> Vec<(LinkId, usize)> {
        let listens = |end| {
            self.gateways.contains_key(end) || self.workers.get(end).is_some_and(|worker| worker.frozen_ticks == 0)
        };
        let directions = self.wires.iter().flat_map(|(&link, wire)| [0, 1].map(|side| (link, side, wire)));
        let busy = directions.filter(|(_, side, wire)| !wire.toward[*side].is_empty() && listens(&wire.ends[*side]));
        busy.map(|(link, side, _)| (link, side)).collect()
    }

    fn deliver(&mut self, (link, side): (LinkId, usize)) {
        let Some(wire) = self.wires.get_mut(&link) else { return };
        let (packet, address, now) = (wire.toward[side].pop_front().unwrap(), wire.ends[side].clone(), self.now);
        self.node(&address).unwrap().links().receive(now, link, packet);
        self.flush(&address);
    }

    pub fn deliver_one(&mut self) {
        if let Some(&direction) = self.busy_wires().choose(&mut self.random) {
            self.deliver(direction);
        }
    }

    pub fn first_packet(&mut self) -> Option<&mut Packet> {
        let &(link, side) = self.busy_wires().first()?;
        self.wires.get_mut(&link)?.toward[side].front_mut()
    }

    pub fn deliver_first(&mut self) {
        self.deliver(self.busy_wires()[0]);
    }

    /// Returns whether there was anything to deliver.
    pub fn deliver_all(&mut self) -> bool {
        let mut delivered = false;
        while let busy = self.busy_wires()
            && !busy.is_empty()
        {
            busy.into_iter().for_each(|direction| self.deliver(direction));
            delivered = true;
        }
        delivered
    }

    /// What a TCP reconnect does.
    pub fn lose_packets(&mut self) {
        if let Some(&(link, side)) = self.busy_wires().choose(&mut self.random) {
            self.wires.get_mut(&link).unwrap().toward[side].clear();
        }
    }

    /// One turn of a device thread, unless its output queue is full. Returns whether it did anything.
    pub fn compute(&mut self, address: &str) -> bool {
        let worker = self.workers.get_mut(address).unwrap();
        if worker.frozen_ticks > 0 || worker.outputs.len() == OUTPUT_QUEUE {
            return false;
        }
        worker.desk.obey(self.now, std::mem::take(&mut worker.station.orders));
        let mut batch = worker.desk.ready(self.now);
        batch.truncate(self.random.random_range(1..=3));
        let outputs: Vec<_> =
            worker.desk.works(&batch).into_iter().map(|toy| toy.step(self.random.random::<u8>().into())).collect();
        batch.into_iter().zip(outputs).for_each(|(id, output)| worker.desk.emit(self.now, id, output));
        let reports = worker.desk.take_reports();
        let worked = !reports.is_empty();
        worker.outputs.extend(worked.then_some(reports));
        worked
    }

    /// One turn of an output thread. Returns whether it did anything.
    pub fn publish(&mut self, address: &str) -> bool {
        let worker = self.workers.get_mut(address).unwrap();
        let Some(reports) = worker.outputs.pop_front_if(|_| worker.frozen_ticks == 0) else { return false };
        reports.into_iter().for_each(|report| worker.station.report(report));
        self.flush(address);
        true
    }

    /// Time passes only when the wires are empty, so silence always means a fault that the test made.
    pub fn tick(&mut self) {
        self.deliver_all();
        self.now += TICK;
        let gateways: Vec<_> = self.gateways.keys().cloned().collect();
        for worker in self.workers.values_mut() {
            worker.frozen_ticks = worker.frozen_ticks.saturating_sub(1);
        }
        self.workers.retain(|_, worker| !(worker.station.load().draining && worker.station.is_idle()));
        let (now, addresses) = (self.now, [gateways.clone(), self.workers.keys().cloned().collect()].concat());
        for address in &addresses {
            if let Some(node) = self.node(address) {
                node.links().tick(now);
                node.tick(now);
            }
            self.flush(address);
            if let Some(worker) = self.workers.get_mut(address) {
                worker.station.join(&gateways);
            }
            self.flush(address);
        }
        self.deliver_all();
    }
}
