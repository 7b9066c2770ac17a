//! Text from cards and agents, made fit for a terminal, a page or a commit's message.

fn steers(c: char) -> bool {
    (c.is_control() && !matches!(c, '\n' | '\t'))
        || matches!(c, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}')
}

/// `text` without whatever would steer a terminal, or reorder what it shows.
pub fn clean(text: &str) -> String {
    // Line by line, or a sequence that is never closed would swallow all that follows.
    let lines = text.split('\n').map(|line| anstream::adapter::strip_str(line).to_string());
    Vec::from_iter(lines).join("\n").replace(steers, "")
}

/// A line of code or a command, with those characters spelt out. To [`clean`] it would hide the text inside a
/// sequence from the user who approves it, and not from the shell.
pub fn exposed(code: &str) -> String {
    let mut shown = String::new();
    for c in code.chars() {
        if steers(c) || c == '\n' { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown
}

/// An id as it must be typed in a shell.
pub fn typed(id: &str) -> String {
    let quoted = shlex::try_quote(id).map_or_else(|_| id.to_owned(), Into::into);
    if id.starts_with('-') { format!("-- {quoted}") } else { quoted }
}

/// The last thing that a program said.
pub fn last_line(output: &str) -> Option<String> {
    output.lines().map(str::trim).rfind(|line| !line.is_empty()).map(|line| shorten(line, 400))
}

/// Up to five items in a row, and how many more there are.
pub fn some_of<T: std::fmt::Display>(items: &[T]) -> String {
    let shown = items.iter().take(5).map(T::to_string).collect::<Vec<_>>().join(", ");
    match items.len().saturating_sub(5) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// The start of `text`, cut at a word to at most `limit` characters.
pub fn shorten(text: &str, limit: usize) -> String {
    match text.char_indices().nth(limit) {
        None => text.to_owned(),
        Some(_) => {
            let start: String = text.chars().take(limit - 1).collect();
            let words =
                start.rsplit_once(' ').map(|(words, _)| words).filter(|words| words.len() > start.len() / 2);
            format!("{}…", words.unwrap_or(&start).trim_end())
        }
    }
}
