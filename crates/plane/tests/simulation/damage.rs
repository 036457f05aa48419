//! What holds whatever bytes come down a link.

use std::time::Instant;

use bincode::config::standard;
use plane::{Effect, LinkEvent, LinkId, Links, Message, Node, PEER_TIMEOUT, Packet, Payload, TICK, Trace, VERSION};

use crate::fuzzing::{Target, within_memory};
use crate::stages::Prompt;
use crate::world::World;

const PROMPT: Prompt = Prompt { seed: 7, tokens: 3, spoken: true, cut: 9 };
/// A text's claimed length is taken at its word, up to the decoder's limit.
const CLAIM_BYTES: usize = 34 << 20;

/// The input is the length of a data frame in one byte, then a header from the end of its stamp.
pub const FRAMES: Target = Target { seeds: parts, check: what_is_read_is_read_the_same_when_sent_again };
/// The input is a series of edits, each to one of the next packets of a running pipeline: see [`edit`].
pub const PROTOCOL: Target = Target { seeds: edits, check: a_pipeline_outlives_damaged_packets };

struct Listener(Links, Option<Message>);

impl Node for Listener {
    fn links(&mut self) -> &mut Links {
        &mut self.0
    }

    fn handle(&mut self, event: LinkEvent) {
        if let LinkEvent::Message(_, message) = event {
            self.1 = Some(message);
        }
    }
}

impl Listener {
    fn new() -> Self {
        Self(Links::new(0, Instant::now()), None)
    }

    fn hear(packet: Packet) -> Option<Message> {
        let mut listener = Self::new();
        listener.0.receive(Instant::now(), LinkId(1), packet);
        while listener.poll().is_some() {}
        listener.1
    }
}

fn what_is_read_is_read_the_same_when_sent_again(input: &[u8]) {
    let Some((&length, part)) = input.split_first() else { return };
    let header = [&VERSION.to_le_bytes()[..], &[0; 5], part].concat().into();
    let packet = Packet { header, data: Some((0..length).collect()) };
    let Some(message) = within_memory(CLAIM_BYTES + 256 * input.len(), || Listener::hear(packet)) else { return };
    let mut sender = Listener::new();
    let link = sender.0.dial("");
    sender.0.send(link, message.clone()).unwrap();
    let [_, Some(Effect::Transmit { packet, .. })] = [sender.poll(), sender.poll()] else { panic!("nothing was sent") };
    // As text, so that NaN equals itself.
    assert_eq!(format!("{:?}", Listener::hear(packet)), format!("{:?}", Some(message)));
}

/// Of every packet of a request.
fn parts() -> Vec<Vec<u8>> {
    let (mut world, mut parts) = (begin(), Vec::new());
    while let Some(Packet { header, data }) = next_packet(&mut world) {
        type Stamp = (u64, u64, u64, i64, Option<i64>);
        let (_, stamp) = bincode::decode_from_slice::<Stamp, _>(&header[2..], standard()).unwrap();
        parts.push([&[data.as_ref().map_or(0, |data| data.len() as u8)], &header[2 + stamp..]].concat());
        world.deliver_first();
    }
    parts
}

fn edits() -> Vec<Vec<u8>> {
    let edits: [&[u8]; 4] = [
        b"\x00\x00\x01\x01\x04",
        b"\x03\x01\x01\x01\x02",
        b"\x01\x03\x01\x09\xfd\xff\xff\xff\xff\xff\xff\xff\xff",
        b"",
    ];
    let later = |skip| edits.map(|edit| [&[skip, 0, 0, 0], edit, edit].concat());
    (0..60).step_by(4).flat_map(later).collect()
}

/// Takes the packets to let pass, a place counted from the header's end, the bytes to remove there, and those to add.
fn edit(world: &mut World, script: &mut &[u8]) -> Option<()> {
    let &[skip, back, removed, added] = script.split_off(..4)? else { return None };
    for _ in 0..skip % 64 {
        next_packet(world)?;
        world.deliver_first();
    }
    let packet = next_packet(world)?;
    let (mut header, end) = (packet.header.to_vec(), packet.header.len().saturating_sub(usize::from(back % 128)));
    header.splice(
        end.saturating_sub(usize::from(removed % 16))..end,
        script.split_off(..usize::from(added % 16))?.to_vec(),
    );
    packet.header = header.into();
    Some(())
}

fn a_pipeline_outlives_damaged_packets(mut script: &[u8]) {
    let mut world = begin();
    within_memory(CLAIM_BYTES + 4096 * script.len(), || {
        while edit(&mut world, &mut script).is_some() {}
        run(&mut world);
    });
    // A replica may have been given a wrong name or load, which lasts as long as its link.
    world.now += PEER_TIMEOUT + TICK;
    world.gateways.values_mut().for_each(|gateway| gateway.close(0));
    (0..3).for_each(|_| world.tick());

    open(&mut world, 1);
    let outputs = run(&mut world);
    let audio = outputs.iter().filter_map(Payload::tensor).flat_map(|bytes| bytes.data.to_vec());
    assert_eq!(audio.collect::<Vec<_>>(), PROMPT.audio(), "the next request was not served");
    assert!(world.workers.values().all(|worker| worker.desk.is_empty() && worker.station.inbox_bytes() == 0));
    assert!(world.gateways.values().flat_map(|gateway| gateway.replicas()).all(|replica| replica.held == 0));
}

/// A request is on its way, and so is a new replica's greeting.
fn begin() -> World {
    let mut world = World::new(0);
    world.spawn("talker");
    for address in Vec::from_iter(world.workers.keys().cloned()) {
        world.workers.get_mut(&address).unwrap().station.join(&Vec::from_iter(world.gateways.keys().cloned()));
        world.flush(&address);
    }
    open(&mut world, 0);
    world
}

fn open(world: &mut World, ticket: u64) {
    let (address, gateway) = world.gateways.iter_mut().next().unwrap();
    gateway.open(ticket, Trace::default(), world.now, PROMPT.itinerary());
    let address = address.clone();
    world.flush(&address);
}

/// The packet that is delivered next, once the workers have made one.
fn next_packet(world: &mut World) -> Option<&mut Packet> {
    let mut busy = true;
    while busy && world.first_packet().is_none() {
        let addresses: Vec<_> = world.workers.keys().cloned().collect();
        busy = addresses.iter().any(|address| world.compute(address) | world.publish(address));
    }
    world.first_packet()
}

/// Until all is quiet. Returns what the client gets of the second request.
fn run(world: &mut World) -> Vec<Payload> {
    let (address, mut outputs) = (world.gateways.keys().next().unwrap().clone(), Vec::new());
    while next_packet(world).is_some() {
        world.deliver_first();
        let gateway = world.gateways.get_mut(&address).unwrap();
        let [_, second] = [0, 1].map(|ticket| gateway.take(ticket).unwrap_or_default());
        outputs.extend(second.into_iter().map(|(_, payload)| payload));
        world.flush(&address);
    }
    outputs
}

#[test]
fn any_frame_is_refused_or_read_as_it_is_written() {
    FRAMES.test(30_000);
}

#[test]
fn no_damage_to_packets_crashes_a_node_or_outlasts_its_link() {
    PROTOCOL.test(1000);
}
