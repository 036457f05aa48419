//! The replicas that a gateway knows, and the choice among them.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::time::Instant;

use crate::{Fault, Hello, Input, Leg, LinkId, Load, Vitals, wire};

/// How many more requests than the least loaded replica the one that has a conversation's prefix may hold.
const AFFINITY_SLACK: u32 = 1;

#[derive(Clone, Debug)]
pub struct Replica {
    pub hello: Hello,
    pub load: Load,
    pub vitals: Vitals,
    /// This gateway's reservations, which are known sooner than the replica's own load.
    pub held: u32,
    pub(crate) heard: Instant,
    /// When it was first seen to drain.
    pub(crate) leaving: Option<Instant>,
}

/// Replicas by their control link.
pub type Replicas = BTreeMap<LinkId, Replica>;

/// What a request asks of the replica for one of its legs.
pub struct Wish<'a> {
    pub stage: &'a str,
    pub input: &'a Input,
    pub ticket: u64,
    pub resumed: bool,
    pub avoid: &'a [LinkId],
}

/// A replica that has room and is among the least loaded.
///
/// Of those, the highest hash wins. It is the same on every gateway and changes little as replicas come and go, so a
/// conversation returns to the replica that has its prefix. Other requests are spread evenly.
pub fn pick(replicas: &Replicas, Wish { stage, input, ticket, resumed, avoid }: Wish) -> Result<LinkId, Fault> {
    let mut ready = replicas
        .iter()
        .filter(|(link, replica)| replica.hello.stage == stage && !replica.load.draining && !avoid.contains(link))
        .peekable();
    ready.peek().ok_or_else(|| Fault::unavailable(stage, "has no ready replica"))?;
    let roomy: Vec<_> = ready.filter(|(_, replica)| replica.held < replica.hello.limit(resumed)).collect();
    let load = |replica: &Replica| replica.held.max(replica.load.running.saturating_add(replica.load.waiting));
    let least = roomy.iter().map(|(_, replica)| load(replica)).min().ok_or_else(|| Fault::busy(stage))?;
    let opening = (roomy.len() > 1).then(|| opening(input)).flatten();
    let (key, slack) = opening.map_or((ticket, 0), |opening| (opening, AFFINITY_SLACK));
    let near = roomy.into_iter().filter(|(_, replica)| load(replica) <= least.saturating_add(slack));
    near.max_by_key(|(_, replica)| hash((key, &replica.hello.address))).map(|(&link, _)| link).ok_or(Fault::busy(stage))
}

/// A leg of `route` whose steps can be split, and an idle replica to help it.
pub fn pick_helper(replicas: &Replicas, legs: &[Leg], route: &[LinkId]) -> Option<(usize, LinkId)> {
    legs.iter().zip(route).enumerate().find_map(|(index, (leg, leader))| {
        let (clip, hello) = (leg.job.clip.as_ref()?, &replicas[leader].hello);
        hello.clips.filter(|profile| profile.splits(clip))?;
        let is_idle = |other: &Replica| other.held == 0 && other.load == Load::default();
        let is_alike = |other: &Hello| other.stage == hello.stage && other.clips == hello.clips;
        let (&helper, _) =
            replicas.iter().find(|&(link, other)| link != leader && is_idle(other) && is_alike(&other.hello))?;
        Some((index, helper))
    })
}

/// What every turn of one conversation has in common.
fn opening(input: &Input) -> Option<u64> {
    match input {
        Input::Chat(turns) => {
            let first_question = turns.iter().position(|turn| turn.role == "user")?;
            Some(hash(wire::to_bytes(&turns[..=first_question])))
        }
        Input::Media { parts, .. } => parts.first().map(|media| media.digest),
        Input::Upstream | Input::Text(_) => None,
    }
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn replicas(held: [u32; 3]) -> Replicas {
        let replica = |(index, held)| {
            let hello = Hello { address: format!("host-{index}"), capacity: 4, ..Hello::default() };
            let (load, vitals, leaving) = Default::default();
            (LinkId(index as u64), Replica { hello, load, vitals, held, heard: Instant::now(), leaving })
        };
        held.into_iter().enumerate().map(replica).collect()
    }

    fn choose(held: [u32; 3], input: &Input, ticket: u64, resumed: bool) -> Option<usize> {
        pick(&replicas(held), Wish { stage: "", input, ticket, resumed, avoid: &[] }).ok().map(|link| link.0 as usize)
    }

    #[test]
    fn load_decides_and_ties_are_spread() {
        let chosen =
            |held| (0..50).map(|ticket| choose(held, &Input::Upstream, ticket, false)).collect::<BTreeSet<_>>();
        assert_eq!(chosen([2, 1, 3]), [Some(1)].into());
        assert_eq!(chosen([1, 2, 1]), [Some(0), Some(2)].into());
        assert_eq!(chosen([4, 4, 4]), [None].into());
        assert_eq!(choose([8, 7, 8], &Input::Upstream, 0, true), Some(1));
    }

    #[test]
    fn a_conversation_returns_to_its_replica_until_that_is_the_busier_by_two() {
        let turn = |&words: &&str| crate::Turn { role: "user".into(), content: words.into(), ..Default::default() };
        let chat = |words: &[&str]| Input::Chat(words.iter().map(turn).collect());
        let home = choose([0; 3], &chat(&["Hello"]), 0, false).unwrap();
        let later = |load, ticket| {
            let held = std::array::from_fn(|index| if index == home { load } else { 0 });
            choose(held, &chat(&["Hello", "And then?"]), ticket, false).unwrap()
        };
        assert!((0..50).all(|ticket| later(1, ticket) == home && later(2, ticket) != home));
    }
}
