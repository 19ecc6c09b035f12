//! Small pieces of wording that several parts share.

use itertools::Itertools;
use serde_json::Value;
use std::fmt::Display;

/// "; did you mean `x`?" for the nearest of `known`, or nothing if none is near.
pub fn suggestion<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let scored = known.into_iter().map(|name| (strsim::jaro_winkler(typed, name), name));
    let nearest = scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0));
    nearest.map_or(String::new(), |(_, name)| format!("; did you mean `{name}`?"))
}

/// "a", "a and b", "a, b and c".
pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    match items.into_iter().map(|item| item.to_string()).collect_vec().split_last() {
        Some((last, [])) => last.clone(),
        Some((last, rest)) => format!("{} and {last}", rest.join(", ")),
        None => String::new(),
    }
}

/// "1 key", "2 keys".
pub fn count(n: impl Display, noun: &str) -> String {
    let n = n.to_string();
    match noun.strip_suffix("ry") {
        _ if n == "1" => format!("1 {noun}"),
        Some(stem) => format!("{n} {stem}ries"),
        None => format!("{n} {noun}s"),
    }
}

/// Four significant digits, with no trailing zeros.
pub fn number(x: f64) -> String {
    let rounded: f64 = format!("{x:.3e}").parse().unwrap_or(x);
    if rounded != 0.0 && !(1e-4..1e7).contains(&rounded.abs()) { format!("{rounded:e}") } else { rounded.to_string() }
}

/// A share, to two significant digits.
pub fn percent(share: f64) -> String {
    format!("{}%", number(format!("{:.1e}", 100.0 * share).parse().unwrap_or(share)))
}

/// Text from a back end or a file, made safe to show: it cannot move the cursor, recolour a terminal or reverse a line.
pub fn printable(text: &str) -> String {
    let is_hidden =
        |c: char| (c.is_control() && c != '\n') || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let plain = |line: &str| if line.contains('\x1b') { strip_ansi_escapes::strip_str(line) } else { line.to_string() };
    // Line by line, so that an escape sequence that never ends takes no more than its own line.
    text.split('\n').map(plain).join("\n").replace(is_hidden, " ")
}

/// One word of a shell command.
pub fn shell_word(word: impl AsRef<std::ffi::OsStr>) -> String {
    shlex::try_quote(&printable(&word.as_ref().to_string_lossy()))
        .map_or_else(|_| "''".to_string(), |quoted| quoted.into_owned())
}

/// How a printed command starts: with this program's whole path, unless the shell would find it by its name.
pub fn program() -> String {
    let own = std::env::current_exe().ok().filter(|own| own.ends_with("attnfuzz"));
    let found = which::which("attnfuzz").ok().and_then(|found| found.canonicalize().ok());
    own.filter(|own| Some(own) != found.as_ref()).map_or("attnfuzz".to_string(), shell_word)
}

/// The first line with each number replaced, so that one error reads the same at every shape.
pub fn gist(message: &str) -> String {
    let line = first_line(message);
    // An exception with no message is given its line of source, whose numbers never vary.
    if line.split_once(' ').is_some_and(|(_, rest)| rest.starts_with("at `")) {
        return line.to_string();
    }
    words(line).map(|word| if is_number(word) { "#" } else { word }).dedup().take(200).join(" ")
}

fn words(message: &str) -> impl Iterator<Item = &str> {
    let line = first_line(message);
    line.split(|c: char| !c.is_alphanumeric() && c != '_' && c != '-').filter(|word| !word.is_empty())
}

fn is_number(word: &str) -> bool {
    word.contains(|c: char| c.is_ascii_digit())
}

/// Which of the runs of numbers differ, in the first lines of two messages that have one [`gist`].
pub fn differing_numbers(a: &str, b: &str) -> std::collections::BTreeSet<usize> {
    let runs = |it| words(it).chunk_by(|word| is_number(word)).into_iter().map(|mut run| run.1.join(" ")).collect_vec();
    runs(a).into_iter().zip(runs(b)).positions(|(a, b)| a != b).collect()
}

/// A long line without its middle. An error's own words tend to come after a C++ signature.
pub fn abridged(line: &str) -> String {
    let chars = line.chars().collect_vec();
    if chars.len() <= 280 {
        return line.to_string();
    }
    format!("{} ... {}", String::from_iter(&chars[..100]), String::from_iter(&chars[chars.len() - 160..]))
}

/// A time such as `30s`, `1.5m` or `2h`. A bare number is seconds.
pub fn duration(text: &str) -> Result<std::time::Duration, String> {
    const YEAR: u64 = 365 * 24 * 3600;
    let with_unit = if text.parse::<f64>().is_ok() { format!("{text}s") } else { text.to_string() };
    let parsed = humantime::parse_duration(&with_unit).ok().filter(|time| !time.is_zero() && time.as_secs() <= YEAR);
    parsed.ok_or_else(|| format!("`{text}` is not a time above zero and within a year, such as 30s, 10m or 2h"))
}

/// One line that Markdown shows as it is, with no markup, link, mention or HTML taking effect.
pub fn markdown(text: &str) -> String {
    let escaped = |c: char| match c {
        '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '#' | '~' | '!' | '$' => format!("\\{c}"),
        '<' | '>' | '&' | '@' => format!("&#{};", c as u32),
        _ => c.to_string(),
    };
    printable(text).split_whitespace().join(" ").chars().map(escaped).collect()
}

pub fn first_line(text: &str) -> &str {
    text.lines().next().unwrap_or_default()
}

/// "numpy 2.3, torch 2.16".
pub fn versions<'a>(libraries: impl IntoIterator<Item = (&'a String, &'a String)>) -> String {
    libraries.into_iter().map(|(name, version)| format!("{name} {version}")).join(", ")
}

/// As a Python literal.
pub fn python(value: &Value) -> String {
    match value {
        Value::Null => "None".to_string(),
        Value::Bool(truth) => if *truth { "True" } else { "False" }.to_string(),
        Value::Number(_) | Value::String(_) => value.to_string(),
        Value::Array(list) => format!("[{}]", list.iter().map(python).join(", ")),
        Value::Object(map) => {
            format!("{{{}}}", map.iter().map(|(key, it)| format!("{}: {}", Value::from(&**key), python(it))).join(", "))
        }
    }
}
