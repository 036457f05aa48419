//! Made-up prompts. Each run draws its own, so that none finds another's in the prefix cache.

use rand::prelude::*;

use super::Workload;

const PEOPLE: [&str; 8] = ["baker", "sailor", "teacher", "farmer", "painter", "doctor", "student", "driver"];
const QUALITIES: [&str; 8] = ["quiet", "curious", "tired", "cheerful", "careful", "young", "patient", "famous"];
const THINGS: [&str; 8] = ["letter", "basket", "lantern", "map", "violin", "blanket", "parcel", "camera"];
const PLACES: [&str; 8] = ["harbour", "forest", "market", "valley", "station", "garden", "village", "museum"];

/// For speech, a sentence of twenty words with no comma to cut at.
pub fn made_up(workload: Workload) -> String {
    let pick = |words: [&'static str; 8]| words[rand::rng().random_range(0..words.len())];
    let (quality, person, thing, place) = (pick(QUALITIES), pick(PEOPLE), pick(THINGS), pick(PLACES));
    match workload {
        Workload::Speech => {
            format!(
                "The {quality} {person} carried a {thing} through the {place} and gave it to the {} before the sun went down.",
                pick(PEOPLE)
            )
        }
        _ => format!("The {quality} {person} found a {thing} in the {place}. Tell me what happened next."),
    }
}

/// Random words, cut at so many characters.
pub fn of_length(characters: usize) -> String {
    let (words, mut text) = ([PEOPLE, QUALITIES, THINGS, PLACES].concat(), String::new());
    while text.len() < characters {
        text.extend([words[rand::rng().random_range(0..words.len())], " "]);
    }
    text[..characters].into()
}
