use std::hash::{DefaultHasher, Hash, Hasher};

use pinfold_core::{Command, CommandId};

const SUMMARY_CHARS: usize = 120;

/// What is remembered of a command.
pub(crate) struct Label {
    pub(crate) id: CommandId,
    fingerprint: u64,
    pub(super) summary: String,
    pub(super) terminal: bool,
}

fn fingerprint(command: &Command) -> u64 {
    let mut hasher = DefaultHasher::new();
    command.hash(&mut hasher);
    hasher.finish()
}

impl Label {
    pub(crate) fn new(id: CommandId, command: &Command) -> Self {
        let words = command.argv.iter().map(|word| word.to_string_lossy());
        let line = words.take(SUMMARY_CHARS).collect::<Vec<_>>().join(" ");
        let summary = line.chars().take(SUMMARY_CHARS).collect();
        Self {
            id,
            fingerprint: fingerprint(command),
            summary,
            terminal: command.terminal.is_some(),
        }
    }

    pub(super) fn describes(&self, command: &Command) -> bool {
        self.fingerprint == fingerprint(command)
    }
}
