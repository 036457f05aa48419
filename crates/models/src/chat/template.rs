//! A checkpoint's own chat template, rendered as transformers renders it.

use std::path::Path;

use anyhow::{Context, Result};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use plane::Fault;
use serde_json::{Map, Value, json};

use crate::files::read_json;

pub struct Template {
    environment: Environment<'static>,
    /// `bos_token` and its like.
    special_tokens: Map<String, Value>,
}

impl Template {
    pub fn load(folder: &Path) -> Result<Self> {
        let (config_path, own_path) = (folder.join("tokenizer_config.json"), folder.join("chat_template.jinja"));
        let config: Map<String, Value> = read_json(&config_path)?;
        let (path, source) = if own_path.exists() {
            let source =
                std::fs::read_to_string(&own_path).with_context(|| format!("cannot read {}", own_path.display()))?;
            (own_path, source.trim_start_matches('\u{feff}').into())
        } else {
            // A model with a processor keeps the template in a file of the processor's.
            let processors = folder.join("chat_template.json");
            let (config_path, config) = match processors.exists() {
                true => (processors.clone(), read_json(&processors)?),
                false => (config_path, config.clone()),
            };
            let source = match config.get("chat_template") {
                Some(Value::Array(named)) => {
                    named.iter().find(|one| one["name"] == "default").map(|one| &one["template"])
                }
                other => other,
            };
            let source = source
                .and_then(Value::as_str)
                .with_context(|| format!("{} has no `chat_template`", config_path.display()))?;
            (config_path, source.to_owned())
        };
        // A token is a string, or an object that has it as its content.
        let tokens = config.iter().filter(|(key, _)| key.ends_with("_token"));
        let tokens = tokens
            .filter_map(|(key, token)| Some((key.clone(), token.get("content").unwrap_or(token).as_str()?.into())));
        Self::new(&source, tokens.collect())
            .with_context(|| format!("the chat template in {} is wrong", path.display()))
    }

    /// For random weights.
    pub fn plain() -> Result<Self> {
        Self::new("{% for message in messages %}{{ message.content }}{% endfor %}", Map::new())
    }

    pub fn new(source: &str, special_tokens: Map<String, Value>) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        let refusal = |message| Error::new(ErrorKind::InvalidOperation, message);
        environment.add_function("raise_exception", move |message: String| Err::<(), _>(refusal(message)));
        environment.add_function("strftime_now", move |format: String| {
            jiff::fmt::strtime::format(&format, &jiff::ZonedDateTime::now()).map_err(|error| refusal(error.to_string()))
        });
        // Jinja reads every line ending of a template as a line feed.
        environment.add_template_owned("chat", source.replace("\r\n", "\n"))?;
        Ok(Self { environment, special_tokens })
    }

    pub fn eos_token(&self) -> Option<&str> {
        self.special_tokens.get("eos_token")?.as_str()
    }

    pub fn render(&self, messages: &[Value]) -> Result<String, Fault> {
        let mut variables =
            json!({"messages": messages, "add_generation_prompt": true, "tools": null, "documents": null});
        self.special_tokens.iter().for_each(|(name, token)| variables[name] = token.clone());
        let rendered = self.environment.get_template("chat").and_then(|template| template.render(Serde(&variables)));
        rendered.map_err(|error| {
            Fault::invalid("messages", format_args!("does not fit the model's chat template: {error}"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str, content: &str) -> Result<String, Fault> {
        let tokens = Map::from_iter([("bos_token".into(), "<s>".into())]);
        Template::new(source, tokens).unwrap().render(&[json!({"role": "user", "content": content})])
    }

    #[test]
    fn templates_have_pythons_methods_and_transformers_whitespace_rules() {
        let source =
            "{{ bos_token }}\r\n  {% for m in messages[::-1] %}\r\n{{ m.content.strip().split('|')[-1] }}{% endfor %}";
        assert_eq!(render(source, " a|<b> {{ 1 }} ").unwrap(), "<s>\n<b> {{ 1 }}");
    }

    #[test]
    fn a_templates_own_refusal_reaches_the_client() {
        let fault = render("{{ raise_exception('Roles must alternate') }}", "").unwrap_err();
        assert!(fault.message.starts_with("`messages`") && fault.message.contains("Roles must alternate"));
    }
}
