//! A checkpoint's own chat template, rendered as transformers renders it.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use compute::read_text;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use plane::Fault;
use serde_json::{Map, Value, json};

use super::calls::{CallForm, OPEN};
use super::tojson::tojson;
use crate::files::read_json;

/// Where transformers keeps the template that some checkpoints have for conversations with tools.
pub const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";

pub struct Template {
    environment: Environment<'static>,
    /// `bos_token` and its like.
    special_tokens: Map<String, Value>,
    pub(super) call_form: Option<CallForm>,
}

impl Template {
    pub fn load(folder: &Path) -> Result<Self> {
        let (config_path, own_path) = (folder.join("tokenizer_config.json"), folder.join("chat_template.jinja"));
        let config: Map<String, Value> = read_json(&config_path)?;
        let (source, for_tools, path) = if own_path.exists() {
            let for_tools = Some(folder.join(TOOL_TEMPLATE)).filter(|path| path.exists());
            (read_text(&own_path)?, for_tools.as_deref().map(read_text).transpose()?, own_path)
        } else {
            // A model with a processor keeps the template in a file of the processor's.
            let processors = folder.join("chat_template.json");
            let (config_path, config) = match processors.exists() {
                true => (processors.clone(), read_json(&processors)?),
                false => (config_path, config.clone()),
            };
            let named = |name: &str| {
                let source = match config.get("chat_template")? {
                    Value::Array(named) => &named.iter().find(|one| one["name"] == name)?["template"],
                    only => Some(only).filter(|_| name == "default")?,
                };
                source.as_str().map(String::from)
            };
            let source = named("default").with_context(|| format!("{} has no `chat_template`", config_path.display()));
            (source?, named("tool_use"), config_path)
        };
        ensure!(!source.trim().is_empty(), "the chat template in {} is empty", path.display());
        // A token is a string, or an object that has it as its content.
        let tokens = config.iter().filter(|(key, _)| key.ends_with("_token"));
        let tokens = tokens
            .filter_map(|(key, token)| Some((key.clone(), token.get("content").unwrap_or(token).as_str()?.into())));
        Self::new(&source, tokens.collect())
            .map(|template| template.with_tools(for_tools))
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
        environment.add_filter("tojson", tojson);
        // Jinja reads every line ending of a template as a line feed.
        environment.add_template_owned("chat", source.replace("\r\n", "\n"))?;
        Ok(Self { environment, special_tokens, call_form: None }.with_tools(None))
    }

    /// Finds how the model calls tools by rendering a call. A fault in `own_source` only leaves it without tools.
    fn with_tools(mut self, own_source: Option<String>) -> Self {
        own_source.map(|source| self.environment.add_template_owned("tools", source.replace("\r\n", "\n")));
        let parameters = json!({"type": "object", "properties": {"a": {"type": "string", "description": "A"}}});
        let tool = json!({"name": "probe", "description": "Is it shown?", "parameters": parameters});
        let call = json!({"id": "1", "type": "function", "function": {"name": "probe", "arguments": {"a": "b"}}});
        let messages = [
            json!({"role": "user", "content": "Hi"}),
            json!({"role": "assistant", "content": "", "tool_calls": [call]}),
            json!({"role": "tool", "content": "1", "tool_call_id": "1"}),
        ];
        let shown = self.render(&messages, Some(&[json!({"type": "function", "function": tool})])).unwrap_or_default();
        let signs = [(CallForm::Tagged, OPEN), (CallForm::Bare, r#"{"name": "probe", "parameters": {"a""#)];
        let form = signs.into_iter().find(|(_, sign)| shown.contains(sign) && shown.contains("Is it shown?"));
        Self { call_form: form.map(|(form, _)| form), ..self }
    }

    pub fn eos_token(&self) -> Option<&str> {
        self.special_tokens.get("eos_token")?.as_str()
    }

    /// `tools` is an empty list for a conversation that has called some and may call no more.
    pub fn render(&self, messages: &[Value], tools: Option<&[Value]>) -> Result<String, Fault> {
        let for_tools = tools.and_then(|_| self.environment.get_template("tools").ok());
        let tools = tools.filter(|tools| for_tools.is_some() || !tools.is_empty());
        let mut variables =
            json!({"messages": messages, "add_generation_prompt": true, "tools": tools, "documents": null});
        self.special_tokens.iter().for_each(|(name, token)| variables[name] = token.clone());
        let template = for_tools.map_or_else(|| self.environment.get_template("chat"), Ok);
        let rendered = template.and_then(|template| template.render(Serde(&variables)));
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
        Template::new(source, tokens).unwrap().render(&[json!({"role": "user", "content": content})], None)
    }

    #[test]
    fn templates_have_pythons_methods_and_transformers_whitespace_rules() {
        let source =
            "{{ bos_token }}\r\n  {% for m in messages[::-1] %}\r\n{{ m.content.strip().split('|')[-1] }}{% endfor %}";
        assert_eq!(render(source, " a|<b> {{ 1 }} ").unwrap(), "<s>\n<b> {{ 1 }}");
    }

    #[test]
    fn json_is_written_as_python_writes_it() {
        let value = "{'<é>': [1, 0.5, 2.0, 0.00001, 1e16, none], 'b': {}, 'a': messages[0].content}";
        let flat = r#"{"<é>": [1, 0.5, 2.0, 1e-05, 1e+16, null], "b": {}, "a": "'&\n"}"#;
        assert_eq!(render(&format!("{{{{ {value} | tojson }}}}"), "'&\n").unwrap(), flat);
        let indented = render("{{ {'a': [1, []], 'b': true} | tojson(indent=2) }}", "").unwrap();
        assert_eq!(indented, "{\n  \"a\": [\n    1,\n    []\n  ],\n  \"b\": true\n}");
    }

    #[test]
    fn a_templates_own_refusal_reaches_the_client() {
        let fault = render("{{ raise_exception('Roles must alternate') }}", "").unwrap_err();
        assert!(fault.message.starts_with("`messages`") && fault.message.contains("Roles must alternate"));
    }
}
