//! A checked pipeline: its stages, and the routes through them.

mod config;
mod memory;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use compute::Placement;
use models::Actor;

use crate::cli::PipelineOptions;
use crate::hub;
use config::ActorName;
pub use config::{Config, Device};

const DEFAULT: &str = include_str!("../../configs/voice.toml");

pub struct Stage {
    pub name: String,
    pub actor: Actor,
    /// A decoder or a diffusion stage that names none has that of the stage before it.
    pub model: Option<String>,
    pub settings: config::Stage,
}

pub struct Pipeline {
    pub config: Config,
    /// Each comes after those that feed it.
    pub stages: Vec<Stage>,
}

impl Pipeline {
    pub fn load(model: Option<&str>, options: &PipelineOptions) -> Result<Self> {
        let family =
            model.map(|model| hub::gather(model, options.random_weights)).transpose()?.map(|(family, _)| family);
        let origin = options.config.as_ref().map_or("the pipeline".into(), |path| path.display().to_string());
        let mut config = match &options.config {
            Some(path) => read(path)?,
            None => toml::from_str(family.map_or(DEFAULT, |family| family.pipeline()))?,
        };
        if let Some((model, family)) = model.zip(family) {
            let names = takers(&config, family.actors());
            let mut takers = config.stages.iter_mut().filter(|(name, _)| names.contains(name)).peekable();
            ensure!(takers.peek().is_some(), "{origin} has no stage for the model {model}");
            takers.for_each(|(_, stage)| stage.model = Some(model.into()));
        }
        apply(options, &mut config)?;
        Self::new(config).with_context(|| format!("cannot use {origin}"))
    }

    fn new(config: Config) -> Result<Self> {
        ensure!(!config.stages.is_empty(), "it has no `stages`");
        for (index, (from, to)) in config.edges.iter().enumerate() {
            if let Some(name) = [from, to].into_iter().find(|name| !config.stages.contains_key(*name)) {
                bail!("`edges[{index}]` names `{name}`, which is no stage; there are {}", config.stage_names());
            }
        }
        let mut order = Vec::new();
        config.stages.keys().try_for_each(|name| sort(&config, name, &mut Vec::new(), &mut order))?;
        let mut stages: Vec<Stage> = Vec::new();
        for name in order {
            stages.push(check_stage(&config, name, &stages)?);
        }
        let pipeline = Self { config, stages };
        for stage in &pipeline.stages {
            let ends_here = pipeline.consumers(stage).next().is_none()
                && !matches!(stage.actor, Actor::Encoder | Actor::Thinker | Actor::Materializer);
            ensure!(!ends_here, "no edge leaves `stages.{}`, so nothing takes its output", stage.name);
        }
        Ok(pipeline)
    }

    pub fn stage(&self, name: &str) -> Option<&Stage> {
        self.stages.iter().find(|stage| stage.name == name)
    }

    fn consumers(&self, stage: &Stage) -> impl Iterator<Item = &Stage> {
        self.config.edges.iter().filter(|(from, _)| *from == stage.name).filter_map(|(_, to)| self.stage(to))
    }

    pub fn has_edge(&self, from: &Stage, to: &Stage) -> bool {
        self.consumers(from).any(|next| next.name == to.name)
    }

    /// The stage that encodes media for this one.
    pub fn encoder_of(&self, stage: &Stage) -> Option<&Stage> {
        self.stages.iter().find(|encoder| encoder.actor == Actor::Encoder && self.has_edge(encoder, stage))
    }

    /// The encoders that may take sound.
    pub fn listeners(&self) -> impl Iterator<Item = &Stage> {
        self.stages.iter().filter(|stage| stage.actor == Actor::Encoder && !feeds_diffusion(&self.config, &stage.name))
    }

    /// For a typed prompt, which needs none of their models.
    pub fn without_listeners(mut self) -> Self {
        let names: Vec<_> = self.listeners().map(|stage| stage.name.clone()).collect();
        self.stages.retain(|stage| !names.contains(&stage.name));
        self.config.stages.retain(|name, _| !names.contains(name));
        self.config.edges.retain(|(from, _)| !names.contains(from));
        self
    }

    /// Where a stage is to run. No device is looked for yet.
    pub fn placement(&self, Stage { settings, .. }: &Stage) -> Placement {
        let device = settings.device.unwrap_or(self.config.device).0;
        let dtype = settings.dtype.or(self.config.dtype);
        Placement { device, bf16: dtype.map_or(device.is_cuda(), |dtype| dtype == config::Dtype::Bf16) }
    }

    /// Every path from a stage of the actor `first` to one of the actor `last`.
    pub fn routes(&self, first: Actor, last: Actor) -> Vec<Vec<&Stage>> {
        self.stages
            .iter()
            .filter(|stage| stage.actor == first)
            .flat_map(|stage| self.routes_from(stage, last))
            .collect()
    }

    fn routes_from<'a>(&'a self, stage: &'a Stage, last: Actor) -> Vec<Vec<&'a Stage>> {
        let rests = match stage.actor == last {
            true => vec![Vec::new()],
            false => self.consumers(stage).flat_map(|next| self.routes_from(next, last)).collect(),
        };
        rests.into_iter().map(|rest| [vec![stage], rest].concat()).collect()
    }

    /// The stages of each process. Those with one `worker` key part company if their `replicas` differ.
    pub fn workers(&self) -> Vec<(String, Vec<&Stage>)> {
        let mut workers: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for stage in &self.stages {
            let key = stage.settings.worker.as_deref().unwrap_or(&stage.name);
            workers.entry((key, stage.settings.replicas)).or_default().push(stage);
        }
        let name = |stages: &[&Stage]| stages.iter().map(|stage| stage.name.as_str()).collect::<Vec<_>>().join("+");
        workers.into_values().map(|stages| (name(&stages), stages)).collect()
    }
}

/// A model's path may be relative to the file.
fn read(path: &Path) -> Result<Config> {
    let text = compute::read_text(path)?;
    let mut config: Config = toml::from_str(&text).with_context(|| format!("cannot read {}", path.display()))?;
    for model in config.stages.values_mut().filter_map(|stage| stage.model.as_mut()) {
        let beside = path.with_file_name("").join(model.trim());
        *model = if hub::is_local(&beside) { beside.to_string_lossy().into() } else { model.trim().into() };
    }
    Ok(config)
}

fn apply(options: &PipelineOptions, config: &mut Config) -> Result<()> {
    config.random_weights |= options.random_weights;
    if let Some(device) = &options.device {
        config.device = device.clone().try_into().map_err(|problem| anyhow::anyhow!("--device {problem}"))?;
        config.stages.values_mut().for_each(|stage| stage.device = None);
    }
    if let Some(dtype) = &options.dtype {
        config.dtype = Some(dtype.clone().try_into().map_err(|problem| anyhow::anyhow!("--dtype {problem}"))?);
        config.stages.values_mut().for_each(|stage| stage.dtype = None);
    }
    for given in &options.replicas {
        let (stage, count) =
            given.split_once('=').with_context(|| format!("--replicas takes STAGE=N, got {given:?}"))?;
        config.set(&format!("{stage}.replicas={count}")).with_context(|| format!("cannot apply --replicas {given}"))?;
    }
    options.set.iter().try_for_each(|given| config.set(given).with_context(|| format!("cannot apply --set {given}")))
}

/// The stages for a model that has these `actors`. An encoder or a decoder belongs to the stage that it works for.
fn takers(config: &Config, actors: &[Actor]) -> Vec<String> {
    let actor = |name: &String| actor_of(name, config.stages.get(name)?).ok().filter(|actor| actors.contains(actor));
    let takes_it = |name: &&String| match actor(name) {
        Some(Actor::Encoder) if actors == [Actor::Encoder] => !feeds_diffusion(config, name),
        Some(Actor::Encoder) => config.edges.iter().any(|(from, to)| from == *name && actor(to).is_some()),
        Some(Actor::Decoder) => config.edges.iter().any(|(from, to)| to == *name && actor(from).is_some()),
        other => other.is_some(),
    };
    config.stages.keys().filter(takes_it).cloned().collect()
}

fn feeds_diffusion(config: &Config, name: &str) -> bool {
    let actor = |name: &String| actor_of(name, config.stages.get(name)?).ok();
    config.edges.iter().any(|(from, to)| from == name && actor(to) == Some(Actor::Diffusion))
}

fn actor_of(name: &String, stage: &config::Stage) -> Result<Actor> {
    let actor = stage.actor.or_else(|| ActorName::try_from(name.clone()).ok());
    Ok(actor
        .with_context(|| {
            format!("`stages.{name}` needs an `actor`: encoder, thinker, talker, diffusion, decoder or materializer")
        })?
        .0)
}

/// Appends a stage to `order`, after all that feed it. `path` holds the stages that wait for it.
fn sort<'a>(config: &'a Config, name: &'a String, path: &mut Vec<&'a str>, order: &mut Vec<&'a String>) -> Result<()> {
    if let Some(start) = path.iter().position(|waiting| waiting == name) {
        let cycle: Vec<_> = path[start..].iter().rev().copied().collect();
        bail!("`edges` has a cycle: {name} -> {}", cycle.join(" -> "));
    }
    if !order.contains(&name) {
        path.push(name);
        config.edges.iter().filter(|(_, to)| to == name).try_for_each(|(from, _)| sort(config, from, path, order))?;
        path.pop();
        order.push(name);
    }
    Ok(())
}

fn check_stage(config: &Config, name: &String, earlier: &[Stage]) -> Result<Stage> {
    let plain = !name.is_empty() && name.chars().all(|symbol| symbol.is_ascii_alphanumeric() || "-_".contains(symbol));
    ensure!(plain, "the stage name {name:?} may have only letters, digits, - and _");
    let settings = config.stages[name].clone();
    let (actor, mut model, mut fed) = (actor_of(name, &settings)?, settings.model.clone(), false);
    for (index, (from, _)) in config.edges.iter().enumerate().filter(|(_, (_, to))| to == name) {
        let feeder = earlier.iter().find(|stage| stage.name == *from).context("stages are sorted")?;
        let edge = format!("`edges[{index}]` ({from} -> {name})");
        ensure!(
            feeder.actor.feeds(actor),
            "{edge} is mismatched: a {actor} does not take what a {} gives",
            feeder.actor
        );
        if matches!(actor, Actor::Decoder | Actor::Diffusion) {
            model = model.or(feeder.model.clone());
            ensure!(model == feeder.model, "{edge} is mismatched: a {actor} must have its {}'s `model`", feeder.actor);
        }
        fed = true;
    }
    ensure!(
        fed || matches!(actor, Actor::Encoder | Actor::Thinker | Actor::Talker),
        "no edge leads to `stages.{name}`, so it has no input"
    );
    match actor {
        Actor::Materializer => {
            ensure!(settings.options.is_empty(), "`stages.{name}.options` is set, but a materializer has none");
        }
        _ => ensure!(model.is_some(), "`stages.{name}` needs a `model`"),
    }
    settings.sampling.validate(&format!("stages.{name}.sampling."))?;
    Ok(Stage { name: name.clone(), actor, model, settings })
}

#[cfg(test)]
mod tests;
