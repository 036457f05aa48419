//! Word tables are strings with entries separated by spaces, which keeps them compact enough to read.

pub fn listed(list: &str, word: &str) -> bool {
    list.split(' ').any(|entry| entry == word)
}

/// The pairs of a table of `key=value` entries.
pub fn entries(table: &'static str) -> impl Iterator<Item = (&'static str, &'static str)> {
    table.split(' ').filter_map(|entry| entry.split_once('='))
}

pub fn look_up(table: &'static str, key: &str) -> Option<&'static str> {
    entries(table).find(|entry| entry.0 == key).map(|entry| entry.1)
}
