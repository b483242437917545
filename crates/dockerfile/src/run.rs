//! `RUN` and its mounts.

use std::collections::BTreeMap;

use pinfold_core::{Error, Result, text};

use crate::expand::Expander;
use crate::{CommandLine, Statement, over_limit, unsupported, words};

const MAX_MOUNTS: usize = 128;

/// A `RUN`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    /// What it runs.
    pub command: CommandLine,
    /// Whether the command is the text of a program with a `#!` line.
    pub is_script: bool,
    /// Whether it asks for no network.
    pub is_offline: bool,
    /// What is mounted meanwhile.
    pub mounts: Vec<Mount>,
    /// The optional `secret` and `ssh` mounts, which it goes without.
    pub omitted: Vec<String>,
}

/// A `--mount`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    /// Where it appears, as written. The default is the working directory.
    pub target: String,
    /// Whether the command may only read it.
    pub read_only: bool,
    /// What appears.
    pub kind: MountKind,
}

/// What a [`Mount`] shows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MountKind {
    /// Files whose changes are discarded.
    Bind {
        /// The stage or image that has them, if not the context.
        from: Option<String>,
        /// Their path there.
        source: String,
    },
    /// A directory that is kept between builds.
    Cache(Cache),
    /// An empty directory that is discarded.
    Tmpfs,
}

/// The options of a cache mount.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cache {
    /// What identifies it. The default is its target.
    pub id: String,
    /// What happens when builds want it at once.
    pub sharing: Sharing,
    /// Its directory's owner.
    pub uid: u32,
    /// Its directory's group.
    pub gid: u32,
    /// Its directory's mode.
    pub mode: u32,
}

/// What happens when builds want one cache at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// They all get it.
    Shared,
    /// Each gets one of its own.
    Private,
    /// They take turns.
    Locked,
}

impl Run {
    pub(crate) fn new(statement: &Statement, expander: &Expander<'_>) -> Result<Self> {
        for (flag, honoured) in
            [("network", &["default", "none"][..]), ("security", &["sandbox"]), ("device", &[])]
        {
            if let Some(value) =
                statement.value(flag, expander)?.filter(|it| !honoured.contains(&&**it))
            {
                return Err(unsupported(format_args!("`--{flag}={value}`")).with_cause(
                    "every step runs in a sandbox, with the network that the build is given",
                ));
            }
        }
        if statement.values("mount").count() > MAX_MOUNTS {
            return Err(over_limit(format!("over {MAX_MOUNTS} mounts")));
        }
        let (mut mounts, mut omitted) = (Vec::new(), Vec::new());
        for text in statement.values("mount") {
            let text = expander.word(text)?;
            match Mount::parse(&text)? {
                Some(mount) => mounts.push(mount),
                None => omitted.push(text),
            }
        }
        let (command, is_script) = match &statement.heredocs[..] {
            [] => (CommandLine::parse(&statement.arguments)?, false),
            [only] if words::split(&statement.arguments, '\\').len() == 1 => {
                (CommandLine::Shell(only.content()), only.content().starts_with("#!"))
            }
            _ => (CommandLine::Shell(statement.with_heredocs()), false),
        };
        let is_offline = statement.value("network", expander)?.is_some_and(|it| it == "none");
        match command == CommandLine::Exec(Vec::new()) {
            true => Err(Error::invalid("RUN needs a command")),
            false => Ok(Self { command, is_script, is_offline, mounts, omitted }),
        }
    }
}

impl Mount {
    /// Gives none for a mount that Docker, too, leaves out when it has no secret for it.
    fn parse(text: &str) -> Result<Option<Self>> {
        let (mut options, mut read_only) = (BTreeMap::new(), None);
        for field in text.split(',') {
            let (key, value) = field.split_once('=').map_or((field, None), |(k, v)| (k, Some(v)));
            let key = key.to_ascii_lowercase();
            let key = match key.as_str() {
                "ro" | "readonly" | "rw" | "readwrite" => {
                    read_only = Some(words::boolean(&key, value)? != key.contains('w'));
                    continue;
                }
                "required" if !words::boolean(&key, value)? => continue,
                "dst" | "destination" => "target".into(),
                "src" => "source".into(),
                _ => key,
            };
            options.insert(key, value.unwrap_or_default());
        }
        let mut take = |key: &str| options.remove(key).filter(|value| !value.is_empty());
        let name = take("type").unwrap_or("bind").to_ascii_lowercase();
        let target = take("target").unwrap_or(".");
        let kind = match name.as_str() {
            "bind" => MountKind::Bind {
                from: take("from").map(Into::into),
                source: take("source").unwrap_or("/").into(),
            },
            "cache" => MountKind::Cache(Cache {
                id: take("id").map_or_else(|| crate::clean(target), Into::into),
                sharing: sharing(take("sharing").unwrap_or("shared"))?,
                uid: number("uid", take("uid").unwrap_or("0"), 10)?,
                gid: number("gid", take("gid").unwrap_or("0"), 10)?,
                mode: number("mode", take("mode").unwrap_or("755"), 8)? & 0o7777,
            }),
            "tmpfs" => MountKind::Tmpfs,
            "secret" | "ssh" if options.contains_key("required") => {
                return Err(unsupported(format_args!("a required `--mount=type={name}`"))
                    .with_cause("pinfold never puts a secret in a sandbox"));
            }
            "secret" | "ssh" => {
                let known = ["id", "source", "env", "uid", "gid", "mode"];
                options.retain(|key, _| !known.contains(&key.as_str()));
                return refuse_any(&options, &name).map(|()| None);
            }
            _ => return Err(text::unknown("mount type", &name, ["bind", "cache", "tmpfs"])),
        };
        refuse_any(&options, &name)?;
        let read_only = read_only.unwrap_or(name == "bind");
        Ok(Some(Self { target: target.into(), read_only, kind }))
    }
}

fn refuse_any(options: &BTreeMap<String, &str>, name: &str) -> Result<()> {
    match options.keys().next() {
        Some(key) => Err(unsupported(format_args!("`{key}` on a {name} mount"))),
        None => Ok(()),
    }
}

fn sharing(word: &str) -> Result<Sharing> {
    match word.to_ascii_lowercase().as_str() {
        "shared" => Ok(Sharing::Shared),
        "private" => Ok(Sharing::Private),
        "locked" => Ok(Sharing::Locked),
        _ => Err(text::unknown("sharing mode", word, ["shared", "private", "locked"])),
    }
}

fn number(key: &str, text: &str, radix: u32) -> Result<u32> {
    u32::from_str_radix(text, radix)
        .map_err(|_| Error::invalid(format!("the mount's {key} must be a number, not `{text}`")))
}
