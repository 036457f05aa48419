//! What the talker is told of the prompt: the user's turns, and the header of the reply.

use tch::Tensor;

use super::config::Config;
use super::prompt::{Positions, Row, key_of};
use crate::Output;

/// The tensors come in this order, before the first token. i64 `[rows, 2]`: a row's token, or -1 for media, and its key.
pub const ROWS: &str = "rows";
/// f32 `[rows, 3]`.
pub const POSITIONS: &str = "positions";
/// The thinker's hidden state at each media row, if there are any.
pub const HIDDEN: &str = "hidden";
/// It says that the reply may have tool calls or stop strings. A token is then spoken once it or a later one has text,
/// and never if a mark or the end comes first.
pub const MAY_WITHHOLD: &str = "may_withhold";
/// It comes just before the reply's last token, which is never spoken. Without it the talker could not use a token
/// until it had seen the next.
pub const CLOSING: &str = "closing";

/// `<|im_start|>`, `assistant` and a line feed.
const HEADER_ROWS: usize = 3;

pub struct Briefing {
    rows: Vec<[i64; 2]>,
    positions: Positions,
    /// Where the media rows lie in the thinker's sequence.
    pub media_rows: Vec<usize>,
    may_withhold: bool,
}

pub fn conditioning(name: &str, tensor: Tensor) -> Output {
    Output::Conditioning { name: name.into(), tensor }
}

pub fn signal(name: &str) -> Output {
    conditioning(name, Tensor::from_slice(&[1u8]))
}

impl Briefing {
    pub fn new(config: &Config, prompt: &[Row], may_withhold: bool) -> Self {
        let (mut kept, mut rows, mut media_rows) = (Vec::new(), Vec::new(), Vec::new());
        let (mut in_user_turn, mut past) = (false, 0);
        for (index, row) in prompt.iter().enumerate() {
            if row.id == config.im_start_token_id {
                in_user_turn = prompt.get(index + 1).is_some_and(|role| role.id == config.user_token_id);
            }
            // A hidden state depends on all that came before it, in turns that are dropped too.
            past = key_of((past, row.key));
            if in_user_turn || index + HEADER_ROWS >= prompt.len() {
                // The reference does not tell its talker that a video has sound, so those rows count up like text.
                kept.push(Row { media: row.media.filter(|media| !media.woven), ..*row });
                rows.push(if row.media.is_some() { [-1, past as i64] } else { [row.id.into(); 2] });
                media_rows.extend(row.media.map(|_| index));
            }
        }
        Self { rows, positions: Positions::of(&kept), media_rows, may_withhold }
    }

    pub fn into_outputs(self, hidden: Option<Tensor>) -> Vec<Output> {
        let rows = conditioning(ROWS, Tensor::from_slice(self.rows.as_flattened()).view([-1, 2]));
        let positions = conditioning(POSITIONS, Tensor::from_slice(self.positions.prompt.as_flattened()).view([-1, 3]));
        let optional =
            [hidden.map(|hidden| conditioning(HIDDEN, hidden)), self.may_withhold.then(|| signal(MAY_WITHHOLD))];
        [rows, positions].into_iter().chain(optional.into_iter().flatten()).collect()
    }
}
