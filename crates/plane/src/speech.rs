//! How a reply is to be spoken.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Speech {
    pub voice: Option<String>,
    pub speed: Option<f32>,
    pub format: String,
}
