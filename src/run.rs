//! `omnistage run`: one request, through the same workers that a server has.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use media::AudioFormat;
use models::Actor;
use plane::{ClipFile, Finish, Itinerary};
use serde_json::{Value, json};

use crate::gateway::api::{Fields, chat, images, speech, videos};
use crate::gateway::{Event, Gateway, Origin, Progress};
use crate::pipeline::Pipeline;
use crate::signals::StopSignals;
use crate::{cli, deployment};

enum Wanted {
    Text,
    /// With the format's name.
    Speech(AudioFormat, String),
    /// With the request's fields.
    Pictures(ClipFile, Value),
}

impl Wanted {
    fn parse(extension: &str, assignments: &[String]) -> Result<Self> {
        let mut fields = json!({});
        for given in assignments {
            let (key, value) =
                given.split_once('=').with_context(|| format!("--field takes KEY=VALUE, got {given:?}"))?;
            fields[key] = serde_json::from_str(value).unwrap_or(value.into());
        }
        let wanted = match (extension, extension.parse()) {
            ("txt", _) => Self::Text,
            (_, Ok(format)) => Self::Speech(format, extension.into()),
            ("mp4", _) => return Ok(Self::Pictures(ClipFile::Mp4, fields)),
            _ => {
                let image = images::read_format(&mut Fields::new(json!({"output_format": extension}))?).ok();
                let image = image.context(
                    "the output must be a .wav, .mp3, .opus, .flac, .aac, .pcm, .mp4, .png, .jpg, .webp or .txt file",
                )?;
                return Ok(Self::Pictures(image.0, fields));
            }
        };
        ensure!(assignments.is_empty(), "--field is for a clip or an image");
        Ok(wanted)
    }
}

pub fn run(cli::Run { prompt, output, fields, model, pipeline }: cli::Run) -> Result<()> {
    let extension = output.as_ref().map(|path| path.extension().unwrap_or_default().to_string_lossy().to_lowercase());
    let wanted = Wanted::parse(extension.as_deref().unwrap_or("txt"), &fields)?;
    // A file that cannot be written is refused before the work.
    output.as_deref().map(draft_for).transpose()?;

    deployment::with_workers(Pipeline::load(model.as_deref(), &pipeline)?.without_listeners(), async |gateway| {
        let mut signals = StopSignals::listen()?;
        let (text, mut file) = tokio::select! {
            answer = answer(&gateway, &prompt, &wanted) => answer?,
            () = signals.next() => bail!("interrupted"),
        };
        match wanted {
            Wanted::Text => file = format!("{text}\n").into(),
            Wanted::Speech(format, _) => format.seal(&mut file),
            Wanted::Pictures(..) => {}
        }
        if let Some(path) = output {
            let mut draft = draft_for(&path)?;
            draft.write_all(&file)?;
            draft.persist(&path).with_context(|| format!("cannot write {}", path.display()))?;
            tracing::info!("wrote {}", path.display());
        }
        Ok(())
    })
}

/// A reply is written beside its place and moved there whole, so that a cut one never looks finished.
fn draft_for(path: &Path) -> Result<tempfile::NamedTempFile> {
    let (folder, anyone) = (std::path::absolute(path)?.with_file_name(""), PermissionsExt::from_mode(0o666));
    let draft = tempfile::Builder::new().permissions(anyone).tempfile_in(folder);
    draft.with_context(|| format!("cannot write {}", path.display()))
}

/// A pipeline with no thinker speaks or films the prompt itself, and an image always shows the prompt.
async fn plan(gateway: &Gateway, prompt: &str, wanted: &Wanted) -> Result<Itinerary> {
    let has = |actor| gateway.pipeline.stages.iter().any(|stage| stage.actor == actor);
    let mut chat = json!({"messages": [{"role": "user", "content": prompt}]});
    let (itinerary, description) = match (wanted, has(Actor::Thinker)) {
        (Wanted::Text, false) => bail!("this pipeline writes no text: name an audio or video file with -o"),
        (Wanted::Speech(_, format), false) => {
            let fields = Fields::new(json!({"input": prompt, "response_format": format}))?;
            (speech::Request::read(gateway, fields).await?.itinerary, None)
        }
        (Wanted::Pictures(file, fields), thinks) if !thinks || *file != ClipFile::Mp4 => {
            let mut fields = fields.clone();
            fields["prompt"] = prompt.into();
            let request = videos::Request::read(gateway, Fields::new(fields)?, *file).await?;
            (request.itinerary, Some(request.description))
        }
        _ => {
            if let Wanted::Speech(_, format) = wanted {
                (chat["modalities"], chat["audio"]) = (json!(["audio"]), json!({"format": format}));
            } else if let Wanted::Pictures(_, fields) = wanted {
                chat["modalities"] = if has(Actor::Talker) { json!(["audio", "video"]) } else { json!(["video"]) };
                chat["video"] = fields.clone();
            }
            let request = chat::Request::read(gateway, Fields::new(chat)?).await?;
            (request.itinerary, request.video)
        }
    };
    for change in description.iter().flat_map(|description| &description.adjustments) {
        tracing::warn!("`{}` is {} in place of {}", change.param, change.used, change.requested);
    }
    Ok(itinerary)
}

/// Prints the text as it comes, and shows a clip's progress from its first step.
async fn answer(gateway: &Gateway, prompt: &str, wanted: &Wanted) -> Result<(String, Vec<u8>)> {
    deployment::ready(gateway).await;
    let mut reply = gateway.open(Origin::new(None), plan(gateway, prompt, wanted).await?).await?;
    let style = ProgressStyle::with_template("{wide_bar} {percent:>3}% {elapsed}, {eta} left")?;
    let (mut stdout, mut bar, mut in_line) = (std::io::stdout(), None, false);
    let show = |event: &Event| {
        match event {
            Event::Text(piece) => {
                in_line = true;
                write!(stdout, "{piece}")?;
            }
            Event::Progress(Progress { has_begun: true, .. }) | Event::Done(_) if std::mem::take(&mut in_line) => {
                writeln!(stdout)?
            }
            _ => {}
        }
        if let Event::Progress(progress @ Progress { has_begun: true, .. }) = event {
            let new = || ProgressBar::new(100).with_style(style.clone()).with_finish(ProgressFinish::AndClear);
            bar.get_or_insert_with(new).set_position(progress.percent.into());
        }
        stdout.flush()
    };
    let (text, file, ending) = reply.collect(show).await?;
    drop(bar);
    if ending.finish == Finish::Length {
        tracing::warn!("the reply was cut at its limit of {} tokens", ending.output_tokens);
    }
    if reply.progress.prompt_cut {
        tracing::warn!("the picture's prompt was cut at the model's limit");
    }
    Ok((text, file))
}
