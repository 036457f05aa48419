//! What the endpoints share: the choice of a route, and the options of each stage on it.

use actix_web::http::StatusCode;
use media::{AudioFormat, Shaper};
use models::Actor;
use plane::{Clip, ClipProfile, Fault, Framing, Input, Itinerary, Job, Leg, Sampling, Speech, Turn};
use serde_json::{Value, json};

use super::{ApiError, Fields};
use crate::gateway::Gateway;
use crate::pipeline::{Pipeline, Stage};

/// Clients that were written for OpenAI ask for these, and get the served pipeline and its default voice.
const STOCK_MODELS: [&str; 5] = ["gpt-", "tts-", "whisper-", "default", "omnistage"];
pub const STOCK_VOICES: [&str; 14] = [
    "default", "alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx", "sage", "shimmer",
    "verse",
];

/// What a request wants made.
#[derive(Clone, Copy)]
pub enum Branch {
    Text,
    Speech,
    Pictures,
}

impl Branch {
    /// The actor that makes it, and the one at which it ends.
    fn actors(self) -> (Actor, Actor) {
        match self {
            Self::Text => (Actor::Thinker, Actor::Thinker),
            Self::Speech => (Actor::Talker, Actor::Materializer),
            Self::Pictures => (Actor::Diffusion, Actor::Materializer),
        }
    }
}

pub struct Plan<'a> {
    gateway: &'a Gateway,
    pub model: String,
    /// Each stage comes after those that feed it.
    route: Vec<&'a Stage>,
    /// For each stage of the route, and last for a chat's encoder.
    options: Vec<Sampling>,
    speech: Option<Speech>,
    pub clip: Option<Clip>,
}

/// Whether `model` means the pipeline as a whole.
fn names_pipeline(pipeline: &Pipeline, model: &str) -> bool {
    model.is_empty() || model == pipeline.config.name || STOCK_MODELS.iter().any(|stock| model.starts_with(stock))
}

/// Whether `model` is a stage's name, its model, or the last part of that.
pub fn names_stage(stage: &Stage, model: &str) -> bool {
    let last_part = stage.model.as_deref().and_then(|own| own.trim_end_matches('/').rsplit('/').next());
    [Some(stage.name.as_str()), stage.model.as_deref(), last_part].contains(&Some(model))
}

pub fn check_model(pipeline: &Pipeline, model: &str) -> Result<(), ApiError> {
    if names_pipeline(pipeline, model) || pipeline.stages.iter().any(|stage| names_stage(stage, model)) {
        return Ok(());
    }
    let message =
        format!("`model` must be {:?}, another id of /v1/models, or left out; got {model:?}", pipeline.config.name);
    Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message).with_param("model"))
}

impl<'a> Plan<'a> {
    /// Takes for each branch the first route from the actor `first`, or the first through the stage that `model` names.
    /// The routes part at one stage and join at one. `param` is the field to blame if the pipeline has none.
    pub fn new(
        gateway: &'a Gateway,
        fields: &mut Fields,
        first: Actor,
        branches: &[Branch],
        param: &str,
    ) -> Result<Self, ApiError> {
        let pipeline = &gateway.pipeline;
        let model = fields.take::<String>("model")?.unwrap_or_else(|| pipeline.config.name.clone());
        check_model(pipeline, &model)?;
        let mut chosen: Vec<Vec<&Stage>> = Vec::new();
        for (maker, last) in branches.iter().map(|branch| branch.actors()) {
            let ends = |route: &[&'a Stage]| [route[0], route[route.len() - 1]].map(|stage| &stage.name);
            let fits = |route: &Vec<&'a Stage>| {
                route.iter().any(|stage| stage.actor == maker)
                    && route[1..].iter().all(|stage| stage.actor != Actor::Thinker)
                    && chosen.iter().all(|other| ends(other) == ends(route))
            };
            let routes = pipeline.routes(first, last).into_iter().filter(fits);
            let route = routes.min_by_key(|route| !route.iter().any(|stage| names_stage(stage, &model)));
            chosen.push(route.ok_or_else(|| {
                let stages = pipeline.config.stage_names();
                let problem = format!("needs a route from a {first} to a {last}, with a {maker} stage, and this pipeline has only {stages}");
                Fault::invalid(param, problem)
            })?);
        }
        let is_chosen = |stage: &&Stage| chosen.iter().flatten().any(|other| other.name == stage.name);
        let route: Vec<_> = pipeline.stages.iter().filter(is_chosen).collect();
        fields.skip(&["user", "metadata", "request_id", "safety_identifier", "prompt_cache_key"]);
        let mut options = vec![Sampling::default(); route.len() + 1];
        options[0] = sampling(fields)?;
        let mut plan = Self { gateway, model, route, options, speech: None, clip: None };
        plan.read_stage_options(fields)?;
        Ok(plan)
    }

    /// Our `stages`, and the peers' ways to say the same.
    fn read_stage_options(&mut self, fields: &mut Fields) -> Result<(), Fault> {
        let (seed, pipeline) = (self.options[0].seed, &self.gateway.pipeline);
        self.options.iter_mut().for_each(|options| options.seed = seed);
        let talker = self.route.iter().position(|stage| stage.actor == Actor::Talker);
        self.overlay(talker, fields.split_off("talker_"))?;
        let list: Vec<Value> = fields.take("sampling_params_list")?.unwrap_or_default();
        if list.len() > pipeline.stages.len() {
            let problem = format!("has {} entries, and the pipeline {} stages", list.len(), pipeline.stages.len());
            return Err(fields.invalid("sampling_params_list", problem));
        }
        for (index, entry) in list.into_iter().enumerate() {
            let mut entry = fields.nested(&format!("sampling_params_list[{index}]"), entry)?;
            entry.skip(&["detokenize"]);
            self.overlay((index < self.route.len()).then_some(index), entry)?;
        }
        for name in ["stage_params", "stage_sampling", "stages"] {
            let mut stages = fields.object(name)?.unwrap_or_default();
            for stage in stages.names() {
                if pipeline.stage(&stage).is_none() {
                    return Err(stages.invalid(
                        &stage,
                        format_args!("is no stage; the pipeline has {}", pipeline.config.stage_names()),
                    ));
                }
                self.overlay(
                    self.route.iter().copied().chain(self.encoder()).position(|leg| leg.name == stage),
                    stages.object(&stage)?.unwrap_or_default(),
                )?;
            }
        }
        Ok(())
    }

    /// Options for a stage that the request does not visit are checked, and change nothing.
    fn overlay(&mut self, leg: Option<usize>, mut fields: Fields) -> Result<(), Fault> {
        let given = sampling(&mut fields)?;
        if let Some(options) = leg.and_then(|leg| self.options.get_mut(leg)) {
            *options = given.or(options);
        }
        fields.finish()
    }

    /// Reads how the reply is to be spoken. `format` has the name of the format's field, and its default.
    pub async fn read_speech(&mut self, fields: &mut Fields, format: (&str, &str)) -> Result<AudioFormat, Fault> {
        let name = fields.take::<String>(format.0)?.unwrap_or_else(|| format.1.into());
        let parsed: AudioFormat = name.parse().map_err(|problem| fields.invalid(format.0, problem))?;
        let speed = fields.within("speed", Shaper::SPEEDS)?;
        let sample_rate = fields.take::<Value>("sample_rate")?.map(|given| {
            let known = parsed.rates().iter().copied().find(|&rate| given.as_f64() == Some(rate.into()));
            let problem = || format!("must be one of {:?} for {name}, got {given}", parsed.rates());
            known.ok_or_else(|| fields.invalid("sample_rate", problem()))
        });
        self.speech = Some(Speech {
            voice: None,
            stretch: speed.filter(|&speed| speed != 1.0),
            format: name.to_lowercase(),
            framing: match parsed {
                AudioFormat::Wav | AudioFormat::Pcm => Framing::Samples,
                AudioFormat::Mp3 => Framing::Even,
                AudioFormat::Opus | AudioFormat::Aac | AudioFormat::Flac => Framing::Uneven,
            },
            sample_rate: sample_rate.transpose()?.or(parsed.fixed_rate()),
            delivered: 0,
        });
        self.read_voice(fields).await.map(|()| parsed)
    }

    pub async fn read_voice(&mut self, fields: &mut Fields) -> Result<(), Fault> {
        fields.allow("instructions", &[json!("")])?;
        fields.allow("language", &[json!("auto"), json!("Auto"), json!("en"), json!("English")])?;
        for field in ["speaker", "voice"] {
            let Some(given) = fields.take::<Value>(field)? else { continue };
            let name =
                given.get("id").unwrap_or(&given).as_str().ok_or_else(|| fields.invalid(field, "must be a name"))?;
            let replicas = self.gateway.replicas().await;
            let on_route =
                replicas.iter().filter(|replica| self.route.iter().any(|stage| stage.name == replica.hello.stage));
            let voices = on_route.map(|replica| &replica.hello.profile.voices).find(|voices| !voices.is_empty());
            // With no talker there to ask, admission will refuse the request.
            let Some((voices, speech)) = voices.zip(self.speech.as_mut()) else { continue };
            speech.voice = voices.iter().find(|voice| voice.eq_ignore_ascii_case(name)).cloned();
            if speech.voice.is_none() && !STOCK_VOICES.iter().any(|stock| stock.eq_ignore_ascii_case(name)) {
                return Err(fields.invalid(
                    field,
                    format_args!("must be {}, or one of OpenAI's names; got {name:?}", voices.join(", ")),
                ));
            }
        }
        Ok(())
    }

    /// What the route's diffusion stage can make.
    pub async fn clip_profile(&self) -> Result<ClipProfile, Fault> {
        let stage = self.route.iter().find(|stage| stage.actor == Actor::Diffusion).map_or("", |stage| &stage.name);
        let mut hellos = self.gateway.replicas().await.into_iter().map(|replica| replica.hello);
        let profile = hellos.find(|hello| hello.stage == stage).and_then(|hello| hello.clips);
        profile.ok_or_else(|| Fault::unavailable(stage, "has no ready replica"))
    }

    pub fn encoder(&self) -> Option<&'a Stage> {
        self.gateway.pipeline.encoder_of(self.route[0])
    }

    /// A conversation visits the encoder only if it has media.
    pub fn chat_itinerary(self, turns: Vec<Turn>, media: Option<Input>) -> Itinerary {
        let (encoding, options) = (self.encoder().zip(media), self.options[self.route.len()].clone());
        let mut legs = self.itinerary(Input::Chat(turns));
        if let Some((encoder, input)) = encoding {
            legs.iter_mut().flat_map(|leg| &mut leg.feeds).for_each(|next| *next += 1);
            let job = Job { input, sampling: options.or(&encoder.settings.sampling), ..Job::default() };
            legs.insert(0, Leg { stage: encoder.name.clone(), job, feeds: vec![1], to_client: false });
        }
        legs
    }

    /// The client hears from the last stage, reads what a thinker writes, and has news of a clip.
    pub fn itinerary(self, input: Input) -> Itinerary {
        let (mut input, count, pipeline) = (Some(input), self.route.len(), &self.gateway.pipeline);
        let fresh = Sampling { seed: Some(rand::random()), ..Sampling::default() };
        let leg = |(index, (stage, options)): (usize, (&&Stage, Sampling))| Leg {
            stage: stage.name.clone(),
            job: Job {
                input: input.take().unwrap_or_default(),
                sampling: options.or(&stage.settings.sampling).or(&fresh),
                speech: self.speech.clone(),
                clip: self.clip.clone().filter(|_| stage.actor != Actor::Thinker),
                ..Job::default()
            },
            feeds: (index + 1..count).filter(|&next| pipeline.has_edge(stage, self.route[next])).collect(),
            to_client: index + 1 == count || matches!(stage.actor, Actor::Thinker | Actor::Encoder | Actor::Diffusion),
        };
        self.route.iter().zip(self.options).enumerate().map(leg).collect()
    }
}

fn sampling(fields: &mut Fields) -> Result<Sampling, Fault> {
    let mut max_tokens = None;
    for name in ["max_tokens", "max_new_tokens", "max_completion_tokens"] {
        match fields.take::<i64>(name)? {
            Some(limit @ ..=0) => return Err(fields.invalid(name, format_args!("must be at least 1, got {limit}"))),
            limit => max_tokens = limit.map(|limit| limit.try_into().unwrap_or(u32::MAX)).or(max_tokens),
        }
    }
    let stop = fields
        .take("stop")?
        .map(|stop: Value| serde_json::from_value::<Vec<String>>(if stop.is_array() { stop } else { json!([stop]) }));
    let sampling = Sampling {
        seed: fields.take::<i128>("seed")?.map(|seed| seed as i64),
        temperature: fields.take("temperature")?,
        top_k: fields.take("top_k")?,
        top_p: fields.take("top_p")?,
        repetition_penalty: fields.take("repetition_penalty")?,
        presence_penalty: fields.take("presence_penalty")?,
        frequency_penalty: fields.take("frequency_penalty")?,
        max_tokens,
        ignore_eos: fields.take("ignore_eos")?,
        stop_token_ids: fields.take("stop_token_ids")?,
        stop: stop.transpose().map_err(|_| fields.invalid("stop", "must be a string or a list of strings"))?,
    };
    sampling.validate(fields.prefix()).map(|()| sampling)
}
