//! A sandbox's spec, from flags, then `PINFOLD_*` variables, then the user's `config.toml`.

use std::collections::BTreeMap;
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::path::PathBuf;
use std::str::FromStr;
use std::{env, fs};

use pinfold::units::parse_size;
use pinfold::{Context, Error, Result, Spec, text};

use crate::args::{Environment, SpecArgs};

const KEYS: [&str; 6] = ["provider", "image", "cpus", "memory", "pids", "disk"];

/// The defaults that the user has chosen.
struct Settings {
    path: PathBuf,
    file: BTreeMap<String, String>,
}

/// Never under the working directory, whose files may be an untrusted project's.
fn config_path() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let xdg = || {
        variable("XDG_CONFIG_HOME")
            .into_iter()
            .chain(env::home_dir().map(|home| home.join(".config")))
            .find(|dir| dir.is_absolute())
    };
    Some(variable("PINFOLD_HOME").or_else(|| Some(xdg()?.join("pinfold")))?.join("config.toml"))
}

impl Settings {
    fn load() -> Result<Self> {
        let path = config_path().unwrap_or_default();
        let failure = || format!("cannot read `{}`", path.display());
        let content = match fs::read_to_string(&path) {
            Err(error) if matches!(error.kind(), NotFound | NotADirectory) => {
                return Ok(Self { path, file: BTreeMap::new() });
            }
            read => read.with_context(failure)?,
        };
        let table: toml::Table = toml::from_str(&content).map_err(|error| {
            let line = error.span().map_or(0, |span| {
                content.bytes().take(span.start).filter(|byte| *byte == b'\n').count()
            });
            Error::invalid(failure()).with_cause(format!("line {}: {}", line + 1, error.message()))
        })?;
        let mut file = BTreeMap::new();
        for (key, value) in table {
            let key = key.to_lowercase();
            if !KEYS.contains(&key.as_str()) {
                return Err(text::unknown("setting", &key, KEYS)
                    .with_cause(format!("in `{}`", path.display())));
            }
            let value = match value {
                toml::Value::String(text) => text,
                toml::Value::Integer(number) => number.to_string(),
                toml::Value::Float(number) => number.to_string(),
                _ => {
                    return Err(Error::invalid(failure())
                        .with_cause(format!("`{key}` must be text or a number")));
                }
            };
            if file.insert(key.clone(), value).is_some() {
                return Err(Error::invalid(failure()).with_cause(format!("`{key}` is set twice")));
            }
        }
        Ok(Self { path, file })
    }

    fn choose<T>(
        &self,
        flag: Option<T>,
        key: &str,
        parse: fn(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        if flag.is_some() {
            return Ok(flag);
        }
        let variable = format!("PINFOLD_{}", key.to_uppercase());
        let (text, source) =
            match (env::var_os(&variable).filter(|value| !value.is_empty()), self.file.get(key)) {
                (Some(value), _) => (value.to_string_lossy().into_owned(), variable),
                (None, Some(text)) => {
                    (text.clone(), format!("`{key}` in `{}`", self.path.display()))
                }
                (None, None) => return Ok(None),
            };
        parse(text.trim())
            .map(Some)
            .map_err(|error| error.with_cause(format!("it comes from {source}")))
    }
}

fn number<T: FromStr>(text: &str) -> Result<T> {
    text.parse().map_err(|_| Error::invalid(format!("`{text}` is not a usable number")))
}

/// Checks a limit by itself, so that the error can say where it came from.
fn usable<T: Copy>(limit: T, set: fn(Spec, T) -> Spec) -> Result<T> {
    set(Spec::new(), limit).validate().map(|()| limit)
}

pub(crate) fn spec(args: SpecArgs, environment: Environment) -> Result<Spec> {
    let settings = Settings::load()?;
    let word = |text: &str| Ok(text.to_owned());
    let mut spec = match (args.rootfs, settings.choose(args.image, "image", word)?) {
        (Some(rootfs), _) => Spec::new().rootfs(rootfs),
        (None, Some(image)) => Spec::new().image(image),
        (None, None) => Spec::new(),
    };
    if let Some(snapshot) = args.from {
        spec = spec.from_snapshot(snapshot);
    }
    spec.volumes = args.volume;
    spec.provider = settings.choose(args.provider, "provider", word)?;
    spec.limits.cpus =
        settings.choose(args.cpus, "cpus", |text| usable(number(text)?, Spec::cpus))?;
    spec.limits.memory =
        settings.choose(args.memory, "memory", |text| usable(parse_size(text)?, Spec::memory))?;
    spec.limits.pids =
        settings.choose(args.pids, "pids", |text| usable(number(text)?, Spec::pids))?;
    spec.limits.disk =
        settings.choose(args.disk, "disk", |text| usable(parse_size(text)?, Spec::disk))?;
    spec.name = args.name;
    spec.needs = args.need;
    spec.mounts = args.mount;
    spec.network = args.net.unwrap_or_default();
    spec.gpu = args.gpu;
    spec.region = args.region;
    spec.labels.extend(args.label);
    spec.options.extend(args.option);
    spec.env.extend(environment.env);
    spec.workdir = environment.workdir;
    spec.user = environment.user;
    Ok(spec)
}
