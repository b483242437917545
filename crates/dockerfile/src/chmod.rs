use std::str::FromStr;

use pinfold_core::{Error, Result};

/// The value of `--chmod`: an octal mode, or clauses such as `u=rwX,go-w`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chmod(String);

impl FromStr for Chmod {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let chmod = Self(text.into());
        match chmod.absolute().or_else(|| symbolic(text, 0, false)) {
            Some(_) => Ok(chmod),
            None => Err(Error::invalid(format!("`{text}` is not a mode"))
                .with_hint("write it as for chmod, such as `755` or `u+x`")),
        }
    }
}

impl Chmod {
    /// The mode, if it does not depend on the old one.
    pub fn absolute(&self) -> Option<u32> {
        u32::from_str_radix(&self.0, 8).ok().filter(|mode| *mode <= 0o7777)
    }

    /// What it makes of `mode`.
    pub fn apply(&self, mode: u32, is_directory: bool) -> u32 {
        self.absolute().or_else(|| symbolic(&self.0, mode, is_directory)).unwrap_or(mode)
    }
}

fn symbolic(clauses: &str, mut mode: u32, is_directory: bool) -> Option<u32> {
    const OPERATORS: [char; 3] = ['+', '-', '='];
    for clause in clauses.split(',') {
        let (classes, actions) = clause.split_at(clause.find(OPERATORS)?);
        let mut scope = if classes.is_empty() { 0o7777 } else { 0 };
        for class in classes.chars() {
            scope |= [0o4700, 0o2070, 0o1007, 0o7777]["ugoa".find(class)?];
        }
        for (operator, letters) in actions.matches(OPERATORS).zip(actions.split(OPERATORS).skip(1))
        {
            let mut bits = 0;
            for letter in letters.chars() {
                bits |= match letter {
                    'X' if is_directory || mode & 0o111 != 0 => 0o111,
                    'X' => 0,
                    'u' | 'g' | 'o' => (mode >> (3 * "ogu".find(letter)?) & 7) * 0o111,
                    _ => [0o444, 0o222, 0o111, 0o6000, 0o1000]["rwxst".find(letter)?],
                };
            }
            mode = match operator {
                "+" => mode | (bits & scope),
                "-" => mode & !(bits & scope),
                _ => (mode & !scope) | (bits & scope),
            };
        }
    }
    Some(mode)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modes_change_as_with_chmod() {
        for (text, before, is_directory, after) in [
            ("0750", 0o644, false, 0o750),
            ("+x", 0o644, false, 0o755),
            ("u=rwX,go=rX", 0o600, false, 0o644),
            ("u=rwX,go=rX", 0o600, true, 0o755),
            ("g=u,o=", 0o604, false, 0o660),
            ("u+s-w", 0o755, false, 0o4555),
        ] {
            assert_eq!(text.parse::<Chmod>().unwrap().apply(before, is_directory), after, "{text}");
        }
        for bad in ["", "888", "17777", "u", "z+x", "u+q", "u+x,"] {
            assert!(bad.parse::<Chmod>().is_err(), "{bad}");
        }
    }
}
