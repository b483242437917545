//! Module names and alias patterns, in both of which `-` and `_` are one character.

fn fold(byte: u8) -> u8 {
    if byte == b'-' { b'_' } else { byte }
}

pub(crate) fn same(one: &str, other: &str) -> bool {
    one.len() == other.len() && one.bytes().map(fold).eq(other.bytes().map(fold))
}

/// The name of the module in the file at `path`.
pub(crate) fn module_name(path: &str) -> &str {
    let file = path.rsplit_once('/').map_or(path, |(_, file)| file);
    file.split_once('.').map_or(file, |(name, _)| name)
}

/// Whether the inside of a `[...]` admits `byte`.
fn in_class(class: &[u8], byte: u8) -> bool {
    match class {
        [] => false,
        [low, b'-', high, rest @ ..] => (*low..=*high).contains(&byte) || in_class(rest, byte),
        [one, rest @ ..] => fold(*one) == fold(byte) || in_class(rest, byte),
    }
}

/// What is left of `pattern` if its first element admits `byte`.
fn step(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    let (&first, rest) = pattern.split_first()?;
    if first == b'['
        && let Some(end) = rest.iter().position(|&next| next == b']')
    {
        let admitted = match &rest[..end] {
            [b'!' | b'^', class @ ..] => !in_class(class, byte),
            class => in_class(class, byte),
        };
        return admitted.then_some(&rest[end + 1..]);
    }
    (first == b'?' || fold(first) == fold(byte)).then_some(rest)
}

/// Matches as a shell does, with `*`, `?` and `[...]`.
pub(crate) fn matches(pattern: &str, name: &str) -> bool {
    let (mut pattern, mut name) = (pattern.as_bytes(), name.as_bytes());
    // Only the latest star ever has to take more, which keeps the time quadratic at worst.
    let mut star = None;
    while let [byte, tail @ ..] = name {
        if let [b'*', rest @ ..] = pattern {
            (pattern, star) = (rest, Some((rest, name)));
        } else if let Some(rest) = step(pattern, *byte) {
            (pattern, name) = (rest, tail);
        } else if let Some((rest, [_, later @ ..])) = star {
            (pattern, name, star) = (rest, later, Some((rest, later)));
        } else {
            return false;
        }
    }
    pattern.iter().all(|&byte| byte == b'*')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_as_in_a_shell() {
        for (pattern, yes, no) in [
            ("fs-fuse", "fs_fuse", "fs-fuseblk"),
            ("virtio:d00000003v*", "virtio:d00000003v", "virtio:d00000002v1"),
            ("a*b*c", "abbcbc", "abbcb"),
            ("a?c", "abc", "ac"),
            ("d0[0-2a]x", "d01x", "d0-x"),
            ("d[!0-2]", "d3", "d1"),
            ("open[", "open[", "open"),
        ] {
            assert!(matches(pattern, yes) && !matches(pattern, no), "{pattern}");
        }
    }
}
