//! The functions that a thinker may call.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tools {
    /// Each as JSON, in the form that chat templates take.
    pub definitions: Vec<String>,
    pub names: Vec<String>,
    pub choice: ToolChoice,
    /// The reply ends with its first call.
    pub single: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ToolCall {
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

impl Tools {
    /// The definitions that the model is shown.
    pub fn offered(&self) -> &[String] {
        if self.choice == ToolChoice::None { &[] } else { &self.definitions }
    }
}

impl ToolCall {
    pub(crate) fn bytes(&self) -> u64 {
        (self.name.len() + self.arguments.len()) as u64
    }
}
