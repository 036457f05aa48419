//! `omnistage run`: one request, through the same workers that a server has.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail};
use media::AudioFormat;
use models::Actor;
use plane::Finish;
use serde_json::json;

use crate::gateway::api::{Fields, chat, speech};
use crate::gateway::{Gateway, Origin};
use crate::pipeline::Pipeline;
use crate::signals::StopSignals;
use crate::{cli, deployment};

pub fn run(cli::Run { prompt, output, model, pipeline }: cli::Run) -> Result<()> {
    let extension = output.as_ref().map(|path| path.extension().unwrap_or_default().to_string_lossy().to_lowercase());
    let format = extension.filter(|extension| extension != "txt");
    let audio = format
        .as_deref()
        .map(str::parse::<AudioFormat>)
        .transpose()
        .ok()
        .context("the output must be a .wav, .mp3, .pcm or .txt file")?;
    // Written beside its place and moved there whole, so that a cut reply never looks like a finished one.
    let draft = output
        .as_deref()
        .map(|path| draft_for(path).with_context(|| format!("cannot write {}", path.display())))
        .transpose()?;

    deployment::with_workers(Pipeline::load(model.as_deref(), &pipeline)?, async |gateway| {
        let mut signals = StopSignals::listen()?;
        let (text, mut file) = tokio::select! {
            answer = answer(&gateway, &prompt, format.as_deref()) => answer?,
            () = signals.next() => bail!("interrupted"),
        };
        match audio {
            Some(format) => format.seal(&mut file),
            None => file = format!("{text}\n").into(),
        }
        if let Some((mut draft, path)) = draft.zip(output) {
            draft.write_all(&file)?;
            draft.persist(&path).with_context(|| format!("cannot write {}", path.display()))?;
            tracing::info!("wrote {}", path.display());
        }
        Ok(())
    })
}

fn draft_for(path: &Path) -> Result<tempfile::NamedTempFile> {
    let folder = std::path::absolute(path)?.with_file_name("");
    Ok(tempfile::Builder::new().permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666)).tempfile_in(folder)?)
}

/// Prints the text as it comes. A pipeline with no thinker speaks the prompt itself.
async fn answer(gateway: &Gateway, prompt: &str, format: Option<&str>) -> Result<(String, Vec<u8>)> {
    deployment::ready(gateway).await;
    let messages = json!([{"role": "user", "content": prompt}]);
    let itinerary = if gateway.pipeline.stages.iter().any(|stage| stage.actor == Actor::Thinker) {
        let modalities = if format.is_some() { json!(["text", "audio"]) } else { json!(["text"]) };
        let body = json!({"messages": messages, "modalities": modalities, "audio": format.map(|format| json!({"format": format}))});
        chat::Request::read(gateway, Fields::new(body)?).await?.itinerary
    } else {
        let format = format.context("this pipeline only speaks: name an audio file with -o")?;
        speech::Request::read(gateway, Fields::new(json!({"input": prompt, "response_format": format}))?)
            .await?
            .itinerary
    };
    let (mut reply, mut stdout) = (gateway.open(Origin::new(None), itinerary).await?, std::io::stdout());
    let (text, audio, ending) = reply.collect(|piece| write!(stdout, "{piece}").and_then(|()| stdout.flush())).await?;
    if !text.is_empty() {
        writeln!(stdout)?;
    }
    if ending.finish == Finish::Length {
        tracing::warn!("the reply was cut at its limit of {} tokens", ending.output_tokens);
    }
    Ok((text, audio))
}
