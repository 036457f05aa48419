//! What every thinker shares: the prompt format of its checkpoint, and the making of a reply from tokens.

mod calls;
#[cfg(test)]
mod calls_properties;
#[cfg(test)]
mod calls_tests;
mod conversation;
mod listening;
mod reply;
pub mod schema;
mod stop;
mod template;
mod tojson;
mod vocabulary;

use std::path::Path;

use anyhow::Result;
use compute::Strategy;
use plane::{CHUNK_OVERHEAD, Fault, Input, Job, Sampling, ToolCall, Turn};
use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::{DecodeOptions, EncodeOptions, Tokenizer};

pub use conversation::Conversation;
pub use listening::Dialogue;
pub use reply::Reply;
pub(crate) use template::{TOOL_TEMPLATE, Template};
pub(crate) use vocabulary::{byte_level_tokenizer, made_up_tokenizer, over_bytes};

use crate::files::{read_optional_json, read_tokenizer};
use calls::{Calls, parse};

const DEFAULT_MAX_TOKENS: usize = 2048;
/// Above the longest token of any vocabulary in use.
const MAX_TOKEN_BYTES: usize = 512;

/// A token id, or a list of them.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged)]
pub enum TokenIds {
    One(u32),
    Many(Vec<u32>),
}

#[derive(Default, Deserialize)]
struct GenerationConfig {
    eos_token_id: Option<TokenIds>,
    do_sample: Option<bool>,
    temperature: Option<f32>,
    top_k: Option<i32>,
    top_p: Option<f32>,
    repetition_penalty: Option<f32>,
}

pub struct ChatFormat {
    tokenizer: Tokenizer,
    template: Template,
    stop_tokens: Vec<u32>,
    /// The tags of a call that are special tokens, which decode to nothing.
    hidden_tags: Vec<(u32, &'static str)>,
    defaults: Sampling,
    vocabulary: usize,
    context: usize,
}

impl ChatFormat {
    /// `eos` is the model config's, which the generation config overrides.
    pub fn load(
        folder: &Path,
        eos: Option<TokenIds>,
        vocabulary: usize,
        context: usize,
        made_up: bool,
    ) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let (tokenizer, template) = match made_up && !path.exists() {
            true => (made_up_tokenizer(vocabulary, &[])?, Template::plain()?),
            false => (read_tokenizer(&path)?, Template::load(folder)?),
        };
        Self::new(folder, (tokenizer, template), eos, vocabulary, context)
    }

    pub(crate) fn new(
        folder: &Path,
        (tokenizer, template): (Tokenizer, Template),
        eos: Option<TokenIds>,
        vocabulary: usize,
        context: usize,
    ) -> Result<Self> {
        let generation: GenerationConfig = read_optional_json(&folder.join("generation_config.json"))?;
        let stop_tokens = match generation.eos_token_id.or(eos) {
            Some(TokenIds::One(id)) => vec![id],
            Some(TokenIds::Many(ids)) => ids,
            None => template.eos_token().and_then(|token| tokenizer.token_to_id(token)).into_iter().collect(),
        };
        let mut defaults = Sampling { repetition_penalty: generation.repetition_penalty, ..Sampling::default() };
        if generation.do_sample == Some(true) {
            (defaults.temperature, defaults.top_k, defaults.top_p) =
                (generation.temperature.or(Some(1.0)), generation.top_k, generation.top_p);
        }
        let hidden = |tag| {
            let id = tokenizer.token_to_id(tag)?;
            tokenizer.decode(&[id], &DecodeOptions::default()).ok()?.is_empty().then_some((id, tag))
        };
        let hidden_tags = [calls::OPEN, calls::CLOSE].into_iter().filter_map(hidden).collect();
        Ok(Self { tokenizer, template, stop_tokens, hidden_tags, defaults, vocabulary, context })
    }

    /// Credit for a whole reply, so that a thinker never waits for the stages that wait for it.
    pub fn window(&self) -> u64 {
        self.context as u64 * (CHUNK_OVERHEAD + MAX_TOKEN_BYTES as u64)
    }

    /// The prompt's tokens. `content` gives a turn's content as the template takes it.
    pub(crate) fn encode<'a>(
        &self,
        job: &'a Job,
        mut content: impl FnMut(&'a Turn) -> Value,
    ) -> Result<Vec<u32>, Fault> {
        let (turns, offered) = (turns(job)?, job.tools.offered());
        let uses_tools = !offered.is_empty() || turns.iter().any(Turn::uses_tools);
        if uses_tools && self.template.call_form.is_none() {
            let param = if offered.is_empty() { "messages" } else { "tools" };
            let problem = "needs a model that calls tools, and this one's chat template has none in a supported form";
            return Err(Fault::invalid(param, problem));
        }
        let messages: Vec<_> = turns.iter().map(|turn| message(turn, content(turn))).collect();
        let tools: Vec<_> = offered.iter().map(|tool| parse(tool)).collect();
        let text = self.template.render(&messages, uses_tools.then_some(&tools))?;
        // Every other request waits meanwhile, so a text that is far too long is refused by its start.
        let (mut start, context) = (8 * self.context, self.context);
        while start < text.len() / 2 {
            if self.tokenize(&text[..text.floor_char_boundary(start)])?.len() > context + context / 8 {
                let problem =
                    format!("must leave room in a context of {context} tokens; its first {start} bytes fill it");
                return Err(Fault::invalid("messages", problem));
            }
            start *= 2;
        }
        self.tokenize(&text)
    }

    pub(crate) fn tokenize(&self, text: &str) -> Result<Vec<u32>, Fault> {
        token_ids(&self.tokenizer, text)
    }

    pub(crate) fn check_length(&self, length: usize) -> Result<(), Fault> {
        let context = self.context;
        if !(1..context).contains(&length) {
            let problem =
                format!("must make 1 to {} tokens, to leave room in a context of {context}; got {length}", context - 1);
            return Err(Fault::invalid("messages", problem));
        }
        Ok(())
    }

    /// Checks that the prompt and the reply to come fit the model.
    pub(crate) fn converse(&self, job: Job, prompt: &[u32]) -> Result<Conversation, Fault> {
        let form = self.template.call_form.filter(|_| !job.tools.definitions.is_empty());
        let opening = form.map(|form| form.opening(&job.tools.choice)).filter(|opening| !opening.is_empty());
        let opening = opening.map_or(Ok(Vec::new()), |opening| self.tokenize(&opening))?;
        let mut given = std::cmp::max_by_key(opening, job.journal, Vec::len);
        if let Some(id) = prompt.iter().chain(&given).find(|&&id| id as usize >= self.vocabulary) {
            return Err(Fault::invalid(
                "messages",
                format_args!("has the token {id}, which the model has no embedding for"),
            ));
        }
        let (length, context) = (prompt.len(), self.context);
        self.check_length(length)?;
        let (sampling, room) = (job.sampling.or(&self.defaults), context - length);
        let max_tokens = sampling.max_tokens.map_or(room.min(DEFAULT_MAX_TOKENS), |limit| limit as usize);
        if max_tokens > room {
            let problem = format!(
                "must be at most {room}, as the prompt takes {length} of a context of {context}; got {max_tokens}"
            );
            return Err(Fault::invalid("max_tokens", problem));
        }
        given.truncate(max_tokens);
        let calls = form.map(|form| Calls::new(form, &job.tools));
        Ok(Conversation::new(prompt, Reply::new(self, prompt, sampling, max_tokens, calls), given))
    }
}

/// With no special token added, and whatever the tokenizer's file says of padding and length.
pub(crate) fn token_ids(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>, Fault> {
    let options = EncodeOptions::no_specials().without_padding().without_truncation();
    let encoded = tokenizer.encode(text, &options).wait().map_err(Fault::internal)?;
    Ok(encoded.iter().flat_map(|encoding| encoding.ids()).copied().collect())
}

/// Templates ask whether a key is there, so none is null.
fn message(turn: &Turn, content: Value) -> Value {
    let call = |(id, ToolCall { name, arguments }): &(String, ToolCall)| json!({"id": id, "type": "function", "function": {"name": name, "arguments": parse(arguments)}});
    let calls = (!turn.calls.is_empty()).then(|| turn.calls.iter().map(call).collect::<Vec<_>>());
    let others = [("name", json!(turn.name)), ("tool_calls", json!(calls)), ("tool_call_id", json!(turn.answers))];
    let fields = [("role", json!(turn.role)), ("content", content)].into_iter().chain(others);
    fields.filter(|(_, value)| !value.is_null()).collect()
}

pub(crate) fn turns(job: &Job) -> Result<&[Turn], Fault> {
    let Input::Chat(turns) = &job.input else { return Err(Fault::invalid("messages", "is required")) };
    Ok(turns)
}

/// With no temperature given, a model is greedy unless an option only makes sense when it samples.
pub fn strategy(sampling: &Sampling) -> Strategy {
    let (top_k, top_p) = (sampling.top_k.unwrap_or(0).max(0) as u32, sampling.top_p.unwrap_or(1.0));
    Strategy {
        temperature: sampling.temperature.unwrap_or(if top_k > 0 || top_p < 1.0 { 1.0 } else { 0.0 }),
        top_k,
        top_p,
        repetition_penalty: sampling.repetition_penalty.unwrap_or(1.0),
        presence_penalty: sampling.presence_penalty.unwrap_or(0.0),
        frequency_penalty: sampling.frequency_penalty.unwrap_or(0.0),
    }
}
