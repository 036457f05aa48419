//! Stop strings in streamed text.

pub struct Stops {
    strings: Vec<String>,
    /// Text that may turn out to begin a stop string.
    held: String,
}

impl Stops {
    pub fn new(strings: Vec<String>) -> Self {
        Self { strings, held: String::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.strings.is_empty()
    }

    /// Returns the text that is now sure to be part of the reply, and whether a stop string follows it.
    pub fn push(&mut self, text: &str, is_last: bool) -> (String, bool) {
        self.held.push_str(text);
        if let Some(at) = self.strings.iter().filter_map(|stop| self.held.find(stop)).min() {
            self.held.truncate(at);
            return (std::mem::take(&mut self.held), true);
        }
        let begins_one = |at: &usize| !is_last && self.strings.iter().any(|stop| stop.starts_with(&self.held[*at..]));
        let sure = self.held.char_indices().map(|(at, _)| at).find(begins_one).unwrap_or(self.held.len());
        (self.held.drain(..sure).collect(), false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stream(stops: &[&str], pieces: &[&str]) -> Vec<(String, bool)> {
        let mut stops = Stops::new(stops.iter().map(|&stop| stop.into()).collect());
        pieces.iter().enumerate().map(|(index, piece)| stops.push(piece, index + 1 == pieces.len())).collect()
    }

    #[test]
    fn a_stop_string_across_tokens_never_shows() {
        assert_eq!(
            stream(&["énd", "x"], &["the é", "n", "d x"]),
            [("the ".into(), false), ("".into(), false), ("".into(), true)]
        );
    }

    #[test]
    fn a_false_start_is_given_back() {
        assert_eq!(
            stream(&["end"], &["en", "ter e", "n"]),
            [("".into(), false), ("enter ".into(), false), ("en".into(), false)]
        );
    }
}
