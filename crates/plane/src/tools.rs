//! The functions that a thinker may call.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tools {
    /// Each as JSON, in the form that chat templates take.
    pub definitions: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ToolCall {
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

impl ToolCall {
    pub(crate) fn bytes(&self) -> u64 {
        (self.name.len() + self.arguments.len()) as u64
    }
}
