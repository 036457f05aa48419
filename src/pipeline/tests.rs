use super::config::Dtype;
use super::*;

fn load(text: &str, set: &[&str]) -> Result<Pipeline> {
    let folder = tempfile::tempdir()?;
    let config = folder.path().join("pipeline.toml");
    std::fs::write(&config, text)?;
    Pipeline::load(
        None,
        &PipelineOptions {
            config: Some(config),
            set: set.iter().map(|&given| given.into()).collect(),
            ..Default::default()
        },
    )
}

fn names(route: &[&Stage]) -> Vec<String> {
    route.iter().map(|stage| stage.name.clone()).collect()
}

#[test]
fn every_shipped_pipeline_loads_and_survives_being_written_for_its_workers() {
    for entry in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/configs")).unwrap() {
        let pipeline = load(&std::fs::read_to_string(entry.unwrap().path()).unwrap(), &[]).unwrap();
        let written = toml::to_string(&pipeline.config).unwrap();
        assert_eq!(toml::to_string(&load(&written, &[]).unwrap().config).unwrap(), written);
    }
}

#[test]
fn a_request_visits_only_the_stages_that_it_needs() {
    let pipeline = load(DEFAULT, &[]).unwrap();
    let route = |first, last| names(&pipeline.routes(first, last).concat());
    assert_eq!(route(Actor::Thinker, Actor::Thinker), ["thinker"]);
    assert_eq!(route(Actor::Talker, Actor::Materializer), ["talker", "decoder", "materializer"]);
    assert_eq!(route(Actor::Thinker, Actor::Materializer), ["thinker", "talker", "decoder", "materializer"]);
}

#[test]
fn overrides_apply_to_a_file_as_windows_saves_it() {
    let text = format!("\u{feff}device = \"CUDA:1\"\n{DEFAULT}").replace('\n', "\r\n");
    let pipeline =
        load(&text, &["talker.model=a/b/c.onnx", "stages.thinker.sampling.temperature=1", "dtype=BF16"]).unwrap();
    assert_eq!(pipeline.stage("decoder").unwrap().model.as_deref(), Some("a/b/c.onnx"));
    assert_eq!(pipeline.stage("thinker").unwrap().settings.sampling.temperature, Some(1.0));
    assert_eq!((pipeline.config.device.0, pipeline.config.dtype), (tch::Device::Cuda(1), Some(Dtype::Bf16)));
}

#[test]
fn a_stage_with_its_own_count_of_replicas_leaves_a_shared_worker() {
    let pipeline =
        load(DEFAULT, &["thinker.worker=all", "talker.worker=all", "decoder.worker=all", "talker.replicas=2"]).unwrap();
    let workers: Vec<_> = pipeline.workers().into_iter().map(|(name, _)| name).collect();
    assert_eq!(workers, ["thinker+decoder", "talker", "encoder", "materializer"]);
}

#[test]
fn mistakes_are_named_with_their_place() {
    let with_edge = |edge| DEFAULT.replace("]]", &format!("], {edge}]"));
    let cases: [(String, &[&str], &str); 12] = [
        ("[stages.thinker]\nmodle = 'x'".into(), &[], "line 2"),
        (with_edge("['decoder', 'thinker']"), &[], "a cycle: decoder -> thinker -> talker -> decoder"),
        (with_edge("['thinker', 'decoder']"), &[], "`edges[4]` (thinker -> decoder) is mismatched"),
        (with_edge("['thinker', 'singer']"), &[], "`edges[4]` names `singer`"),
        (DEFAULT.into(), &["decoder.model=other/voice"], "`edges[2]` (talker -> decoder) is mismatched"),
        (DEFAULT.into(), &["talker.colour=red"], "unknown field `colour`"),
        (DEFAULT.into(), &["singer.replicas=2"], "no stage `singer`"),
        (DEFAULT.into(), &["talker.replicas=0"], "`stages.talker.replicas`"),
        (DEFAULT.into(), &["talker.sampling.top_p=3"], "`stages.talker.sampling.top_p` must be between 0 and 1"),
        ("[stages.talker]\nmodel = 'x'".into(), &[], "no edge leaves `stages.talker`"),
        ("[stages.brain]\nmodel = 'x'".into(), &[], "`stages.brain` needs an `actor`"),
        (String::new(), &[], "no `stages`"),
    ];
    for (text, set, expected) in cases {
        let error = format!("{:#}", load(&text, set).err().unwrap());
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_model_takes_only_its_own_encoder_and_decoder() {
    let config = toml::from_str(include_str!("../../configs/omni.toml")).unwrap();
    assert_eq!(takers(&config, models::Family::Wan.actors()), ["diffusion", "encoder", "video-decoder"]);
    assert_eq!(takers(&config, models::Family::Qwen3Omni.actors()), ["speech-decoder", "talker", "thinker"]);
    assert!(takers(&config, models::Family::Whisper.actors()).is_empty());
    assert_eq!(takers(&toml::from_str(DEFAULT).unwrap(), models::Family::Whisper.actors()), ["encoder"]);
}
