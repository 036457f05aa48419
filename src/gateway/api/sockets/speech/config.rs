//! A `session.config`: where the text is cut, and how each piece is spoken.

use actix_web::web::Data;
use media::{AudioFormat, PCM_RATE};
use models::sentences::take_sentence;
use plane::{Fault, Itinerary};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::gateway::Gateway;
use crate::gateway::api::sockets::Ask;
use crate::gateway::api::{ApiError, Fields, speech};

/// More than any piece takes.
const LOOKAHEAD: usize = 1024;

/// The body of a speech request.
pub struct Say(Value);

impl Ask for Say {
    async fn itinerary(self, gateway: &Data<Gateway>) -> Result<Itinerary, ApiError> {
        Ok(speech::Request::read(gateway, Fields::new(self.0)?).await?.itinerary)
    }
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Granularity {
    None,
    #[default]
    Sentence,
    Clause,
}

impl Granularity {
    /// Takes the first piece off a growing text, once nothing that follows can change it.
    pub fn take(self, text: &mut String) -> Option<String> {
        let start = &text[..text.floor_char_boundary(LOOKAHEAD)];
        let ends_clause = |(at, mark): (usize, &str)| {
            let end = at + mark.len();
            (!mark.is_ascii() || text[end..].starts_with(' ')).then_some(end)
        };
        let clause = match self {
            Self::None => return None,
            Self::Sentence => None,
            Self::Clause => start.match_indices([',', ';', '，', '；']).find_map(ends_clause),
        };
        let sentence = take_sentence(&mut start[..clause.unwrap_or(start.len())].to_owned());
        let length = sentence.map(|sentence| sentence.len()).or(clause)?;
        // Text with no punctuation is cut at a space, which must not be that of a tag.
        let open_tag = text[..length].rfind("<break").filter(|&at| at > 0 && !text[at..length].contains('>'));
        Some(text.drain(..open_tag.unwrap_or(length)).collect())
    }
}

pub struct Config {
    /// The fields of a speech request.
    pub body: Value,
    pub format: AudioFormat,
    pub streams: bool,
    pub granularity: Granularity,
}

impl Config {
    pub fn read(mut fields: Fields) -> Result<Self, Fault> {
        let streams = fields.take("stream_audio")?.unwrap_or(false);
        let granularity = fields.take("split_granularity")?.unwrap_or_default();
        fields.allow("input", &[json!("")])?;
        fields.allow("stream_format", &[json!("audio")])?;
        let name: String = fields.take("response_format")?.unwrap_or(if streams { "pcm" } else { "wav" }.into());
        let format = name.parse().map_err(|problem| fields.invalid("response_format", problem))?;
        let mut body = Map::from_iter([("response_format".into(), name.into())]);
        // `audio.start` gives the rate, and only a WAV's can be read from its first bytes.
        body.extend((format != AudioFormat::Wav).then(|| ("sample_rate".into(), PCM_RATE.into())));
        for name in fields.names() {
            body.insert(name.clone(), fields.require(&name)?);
        }
        Ok(Self { body: body.into(), format, streams, granularity })
    }

    pub fn say(&self, text: &str) -> Say {
        let mut body = self.body.clone();
        body["input"] = text.into();
        Say(body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clauses_do_not_depend_on_fragments_and_lose_nothing() {
        let pieces = ["Well,", " Dr. Lee paid 1,500;", " really? ", "Yes，", "好。", "It ends. 12,", " and on"];
        let text = pieces.concat();
        for size in [1, 2, 7, 500] {
            let (mut unsplit, mut split) = (String::new(), Vec::new());
            for fragment in text.chars().collect::<Vec<_>>().chunks(size) {
                unsplit.extend(fragment);
                split.extend(std::iter::from_fn(|| Granularity::Clause.take(&mut unsplit)));
            }
            assert_eq!([split, vec![unsplit]].concat(), pieces);
        }
    }
}
