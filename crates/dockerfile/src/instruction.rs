//! What an instruction means, once its variables are known.

use std::time::Duration;

use pinfold_core::units::parse_duration;
use pinfold_core::{Error, Result};

use crate::expand::Expander;
use crate::{Run, Statement, Transfer, Variables, words};

/// Linux's signals, apart from the real-time ones.
const SIGNALS: &str = "ABRT ALRM BUS CHLD CLD CONT FPE HUP ILL INT IO IOT KILL PIPE POLL PROF PWR \
    QUIT SEGV STKFLT STOP SYS TERM TRAP TSTP TTIN TTOU URG USR1 USR2 VTALRM WINCH XCPU XFSZ";

/// Any instruction but `FROM`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "Docker's reference defines these")]
pub enum Instruction {
    /// Names and defaults. Each default may use the names before it, so it is left to
    /// [`Statement::expand`].
    Arg(Vec<(String, Option<String>)>),
    Cmd(CommandLine),
    /// `COPY` or `ADD`.
    Copy(Transfer),
    Entrypoint(CommandLine),
    Env(Vec<(String, String)>),
    /// Each as `PORT/PROTOCOL`.
    Expose(Vec<String>),
    Healthcheck(Healthcheck),
    Label(Vec<(String, String)>),
    Maintainer(String),
    /// The text for [`Statement::trigger`].
    Onbuild(String),
    Run(Run),
    Shell(Vec<String>),
    StopSignal(String),
    User(String),
    Volume(Vec<String>),
    Workdir(String),
}

/// A command in either form.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CommandLine {
    /// Text for the stage's shell.
    Shell(String),
    /// A program and its arguments.
    Exec(Vec<String>),
}

/// A `HEALTHCHECK`, as an image's configuration has it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Healthcheck {
    /// `NONE`, `CMD` and arguments, or `CMD-SHELL` and a script.
    pub test: Vec<String>,
    /// The numbers that were given, by their fields' names. Times are in nanoseconds.
    pub numbers: Vec<(&'static str, u64)>,
}

impl CommandLine {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        Ok(words::json(text)?.map_or_else(|| Self::Shell(text.into()), Self::Exec))
    }

    /// The program and arguments that run it, given the stage's shell.
    pub fn argv(self, shell: &[String]) -> Vec<String> {
        match self {
            Self::Shell(script) if script.is_empty() => shell.into(),
            Self::Shell(script) => [shell, &[script]].concat(),
            Self::Exec(argv) => argv,
        }
    }
}

impl Statement {
    /// What it means with these variables. What pinfold cannot honour is refused here.
    pub fn evaluate(&self, variables: &Variables) -> Result<Instruction> {
        self.meaning(&Expander::new(variables, self.escape)).map_err(|it| self.place.blame(it))
    }

    fn meaning(&self, expander: &Expander<'_>) -> Result<Instruction> {
        let text = self.arguments.as_str();
        Ok(match self.keyword {
            "add" | "copy" => Instruction::Copy(Transfer::new(self, expander)?),
            "arg" => {
                let declare = |word: &str| match word.split_once('=') {
                    Some((name, default)) => Ok((key(name, expander)?, Some(default.into()))),
                    None => Ok((key(word, expander)?, None)),
                };
                let words = words::split(text, self.escape);
                Instruction::Arg(words.into_iter().map(declare).collect::<Result<_>>()?)
            }
            "cmd" => Instruction::Cmd(CommandLine::parse(text)?),
            "entrypoint" => Instruction::Entrypoint(CommandLine::parse(text)?),
            "env" => Instruction::Env(self.pairs(expander)?),
            "expose" => Instruction::Expose(ports(&expander.word(text)?)?),
            "healthcheck" => Instruction::Healthcheck(self.healthcheck(expander)?),
            "label" => Instruction::Label(self.pairs(expander)?),
            "maintainer" => Instruction::Maintainer(text.into()),
            "onbuild" => Instruction::Onbuild(self.with_heredocs()),
            "run" => Instruction::Run(Run::new(self, expander)?),
            "shell" => {
                Instruction::Shell(words::json(text)?.filter(|it| !it.is_empty()).ok_or_else(
                    || Error::invalid(r#"SHELL takes a JSON array, such as ["/bin/bash", "-c"]"#),
                )?)
            }
            "stopsignal" => Instruction::StopSignal(signal(expander.word(text)?)?),
            "user" => Instruction::User(expander.word(text)?),
            "volume" => {
                let paths = self.list()?.into_iter().map(|path| match expander.word(&path)? {
                    empty if empty.is_empty() => Err(Error::invalid("a volume's path is empty")),
                    path => Ok(path),
                });
                Instruction::Volume(paths.collect::<Result<_>>()?)
            }
            "workdir" => Instruction::Workdir(expander.word(text)?),
            _ => return Err(Error::invalid("FROM starts a stage, and is no step of one")),
        })
    }

    /// Its arguments in either form, not expanded.
    pub(crate) fn list(&self) -> Result<Vec<String>> {
        let plain = || words::split(&self.arguments, self.escape).into_iter().map(Into::into);
        Ok(words::json(&self.arguments)?.unwrap_or_else(|| plain().collect()))
    }

    fn pairs(&self, expander: &Expander<'_>) -> Result<Vec<(String, String)>> {
        let words = words::split(&self.arguments, self.escape);
        let pair = |(name, value)| Ok((key(name, expander)?, expander.word(value)?));
        let old_form = words::head(&self.arguments);
        if !words[0].contains('=') && !old_form.1.is_empty() {
            return Ok(vec![pair(old_form)?]);
        }
        let wrong = |word| {
            Error::invalid(format!("`{word}` has no value"))
                .with_hint("write NAME=VALUE, with quotes around a value that has spaces")
        };
        words.iter().map(|word| pair(word.split_once('=').ok_or_else(|| wrong(word))?)).collect()
    }

    fn healthcheck(&self, expander: &Expander<'_>) -> Result<Healthcheck> {
        let (kind, command) = words::head(&self.arguments);
        let test = match (kind.to_ascii_uppercase().as_str(), CommandLine::parse(command)?) {
            ("NONE", _) if command.is_empty() => vec!["NONE".into()],
            ("CMD", CommandLine::Shell(it)) if !it.is_empty() => vec!["CMD-SHELL".into(), it],
            ("CMD", CommandLine::Exec(it)) if !it.is_empty() => [vec!["CMD".into()], it].concat(),
            _ => {
                return Err(Error::invalid(
                    "write `HEALTHCHECK CMD COMMAND` or `HEALTHCHECK NONE`",
                ));
            }
        };
        let mut numbers = Vec::new();
        for (flag, field) in [
            ("interval", "Interval"),
            ("timeout", "Timeout"),
            ("start-period", "StartPeriod"),
            ("start-interval", "StartInterval"),
        ] {
            let time = self.value(flag, expander)?.map(|it| parse_duration(&it)).transpose()?;
            let nanos = |time: Duration| time.as_nanos().min(i64::MAX as u128) as u64;
            numbers.extend(time.map(|time| (field, nanos(time))));
        }
        if let Some(retries) = self.value("retries", expander)? {
            let wrong = |_| Error::invalid(format!("`{retries}` is not a number of retries"));
            numbers.push(("Retries", retries.parse::<u32>().map_err(wrong)?.into()));
        }
        numbers.retain(|(_, number)| *number > 0);
        Ok(Healthcheck { test, numbers })
    }
}

fn key(written: &str, expander: &Expander<'_>) -> Result<String> {
    Some(expander.word(written)?)
        .filter(|name| !name.is_empty())
        .ok_or_else(|| Error::invalid("a name is missing before `=`"))
}

fn ports(text: &str) -> Result<Vec<String>> {
    let mut ports = Vec::new();
    for word in text.split_whitespace() {
        // Docker drops the host's half of a mapping.
        let own = word.rsplit(':').next().unwrap_or(word).to_ascii_lowercase();
        let (range, protocol) = own.split_once('/').unwrap_or((&own, "tcp"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        match (first.parse::<u16>(), last.parse(), protocol) {
            (Ok(first), Ok(last), "tcp" | "udp" | "sctp") if first <= last => {
                ports.extend((first..=last).map(|port| format!("{port}/{protocol}")));
            }
            _ => {
                return Err(Error::invalid(format!("`{word}` is not a port"))
                    .with_hint("write PORT, PORT/udp or FIRST-LAST"));
            }
        }
        if ports.len() > 1 << 17 {
            return Err(crate::over_limit("too many ports"));
        }
    }
    Ok(ports)
}

fn signal(text: String) -> Result<String> {
    let upper = text.to_ascii_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let is_number = |text: &str| text.parse::<u8>().is_ok_and(|number| (1..=64).contains(&number));
    let offset = name.strip_prefix("RTMIN+").or_else(|| name.strip_prefix("RTMAX-"));
    let is_named = SIGNALS.split(' ').chain(["RTMIN", "RTMAX"]).any(|known| known == name);
    match is_named || is_number(offset.unwrap_or(&text)) {
        true => Ok(text),
        false => Err(Error::invalid(format!("`{text}` is not a signal"))),
    }
}
