//! The encoder: a prompt, given or written by a thinker, becomes embeddings.

use anyhow::{Result, bail};
use plane::{CHUNK_OVERHEAD, Ending, Fault, Input, Intake, Need, Notice, Payload, Profile, Work};

use crate::wan::{Config, Prompter, TEXT_ROWS, TextEncoder};
use crate::{Model, Output, Spec, Streaming};

pub struct EncoderStage {
    config: Config,
    prompter: Prompter,
    encoder: TextEncoder,
}

pub struct Prompts {
    prompt: String,
    /// Only a guided request has one.
    negative: Option<String>,
    need: Need,
    cost: u64,
}

impl Work for Prompts {
    fn need(&self) -> Need {
        self.need
    }

    fn feed(&mut self, payload: Payload) -> Result<()> {
        match payload {
            Payload::Token { text, .. } => self.prompt.push_str(&text),
            // A thinker's hidden states are for its talker.
            Payload::Conditioning { .. } => {}
            Payload::End(_) => self.need = Need::Credit(self.cost),
            _ => bail!("the text encoder takes only text"),
        }
        Ok(())
    }
}

impl EncoderStage {
    pub fn load(spec: &Spec) -> Result<Self> {
        let config = Config::read(&spec.path)?;
        Ok(Self { prompter: Prompter::load(spec, &config)?, encoder: TextEncoder::load(spec, &config)?, config })
    }

    /// Two embeddings in f32, each with a notice.
    fn cost(&self) -> u64 {
        2 * ((4 * TEXT_ROWS * self.config.text_width()) as u64 + 2 * CHUNK_OVERHEAD)
    }

    fn encode(&self, prompts: &Prompts) -> Result<Vec<Output>> {
        let (mut outputs, mut ending) = (Vec::new(), Ending::default());
        for text in [&prompts.prompt].into_iter().chain(&prompts.negative) {
            let prompt = self.prompter.tokenize(text)?;
            ending.input_tokens += prompt.tokens.len() as u64;
            outputs.extend(prompt.truncated.then_some(Payload::Notice(Notice::PromptCut)));
            outputs.push(Payload::Conditioning { name: "text".into(), tensor: self.encoder.encode(&prompt.tokens)? });
        }
        outputs.push(Payload::End(ending));
        Ok(outputs)
    }
}

impl Model for EncoderStage {
    type State = Prompts;

    fn profile(&self) -> Profile {
        Profile { window: 2 * self.cost(), ..Profile::default() }
    }

    fn intake(&self) -> Intake<Prompts> {
        let (config, cost) = (self.config.clone(), self.cost());
        Box::new(move |job| {
            let is_guided = config.plan_job("encoder", &job)?.is_guided();
            let negative = job.clip.filter(|_| is_guided).map(|clip| clip.negative_prompt);
            match job.input {
                Input::Text(prompt) => Ok(Prompts { prompt, negative, need: Need::Credit(cost), cost }),
                Input::Upstream => Ok(Prompts { prompt: String::new(), negative, need: Need::Input, cost }),
                _ => Err(Fault::internal("the text encoder takes only text")),
            }
        })
    }

    fn warm_up(&mut self) -> Result<()> {
        self.encoder.encode(&self.prompter.tokenize("warm")?.tokens).map(drop)
    }
}

impl Streaming for EncoderStage {
    fn step(&mut self, states: &mut [&mut Prompts]) -> Vec<Result<Vec<Output>>> {
        states.iter().map(|prompts| self.encode(prompts)).collect()
    }
}
