//! Where text is cut. A cut depends on the text alone, never on the fragments in which it came.

use unicode_segmentation::UnicodeSegmentation;

/// Streamed text with no sentence end in so many bytes is cut all the same.
const MAX_SENTENCE: usize = 600;

/// Takes the first sentence off the front of a growing text, once nothing that follows can change it.
pub fn take_sentence(text: &mut String) -> Option<String> {
    let window = &text[..text.floor_char_boundary(MAX_SENTENCE)];
    // A lower-case letter can undo the boundary before it, so only the next letter settles one.
    let settled = sentence_ends(window).next().filter(|&end| window[end..].contains(char::is_alphabetic));
    let forced = || (text.len() > MAX_SENTENCE).then(|| word_ends(window).last().unwrap_or(window.len()));
    let end = settled.or_else(forced)?;
    Some(text.drain(..end).collect())
}

/// Cuts near the middle: between sentences if it can, else between words, else between characters.
pub fn halve(text: &str) -> Option<(&str, &str)> {
    let from_middle = |at: &usize| at.abs_diff(text.len() / 2);
    let cut = sentence_ends(text)
        .min_by_key(from_middle)
        .or_else(|| word_ends(text).min_by_key(from_middle))
        .or_else(|| text.char_indices().skip(1).map(|(at, _)| at).min_by_key(from_middle));
    cut.map(|at| text.split_at(at))
}

/// Unicode's boundaries, less those after no word at all, or after what may be a title, an initial or a list's number.
fn sentence_ends(text: &str) -> impl Iterator<Item = usize> {
    let abbreviates = |stem: &str| stem.len() <= 4 && !stem.starts_with(char::is_lowercase);
    text.split_sentence_bound_indices().skip(1).map(|(at, _)| at).filter(move |&at| {
        let stem = text[..at].split_whitespace().next_back().and_then(|word| word.strip_suffix('.'));
        text[..at].contains(char::is_alphanumeric) && !stem.is_some_and(abbreviates)
    })
}

fn word_ends(text: &str) -> impl Iterator<Item = usize> {
    text.match_indices(char::is_whitespace).map(|(at, _)| at).filter(|&at| at > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sentences(text: &str, fragment: usize) -> Vec<String> {
        let (mut pending, mut sentences) = (String::new(), Vec::new());
        for fragment in text.chars().collect::<Vec<_>>().chunks(fragment) {
            pending.extend(fragment);
            sentences.extend(std::iter::from_fn(|| take_sentence(&mut pending)));
        }
        sentences.into_iter().chain([pending]).collect()
    }

    #[test]
    fn sentences_do_not_depend_on_fragments_and_lose_nothing() {
        let prose = ["\nDr. Lee paid 3.50 for approx. 20 figs. ", "Why?\n", "1. Ripe!\n", "你好。", "Good"];
        assert_eq!(sentences(&prose.concat(), 1), prose);
        let text = prose.concat() + &" on and on".repeat(150) + &"é".repeat(700) + ". " + &"7 ".repeat(400) + "more.";
        let whole = sentences(&text, usize::MAX);
        assert!(whole.concat() == text && whole.iter().all(|sentence| sentence.len() <= MAX_SENTENCE));
        [1, 2, 7, 601].into_iter().for_each(|fragment| assert_eq!(sentences(&text, fragment), whole));
    }

    #[test]
    fn halves_end_at_a_sentence_then_a_word_then_a_character() {
        assert_eq!(halve("No way! It runs on and on."), Some(("No way! ", "It runs on and on.")));
        assert_eq!(halve("one two three four"), Some(("one two", " three four")));
        assert_eq!((halve("éé"), halve("é")), (Some(("é", "é")), None));
    }
}
