//! The client and a sandbox's spec, from flags, then `PINFOLD_*` variables, then the user's `config.toml`.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, fs};

use pinfold::units::{MIB, parse_duration, parse_size};
use pinfold::{Client, ClientBuilder, Context, Error, Limits, Result, Spec, text};

use crate::args::{Environment, SpecArgs};
use crate::image::RegistryArgs;
use crate::lifetime::parse_idle;
use crate::{print, progress};

const KEYS: [&str; 13] = [
    "provider",
    "image",
    "cpus",
    "memory",
    "pids",
    "disk",
    "idle",
    "max-sandboxes",
    "queue-timeout",
    "store-size",
    "mirrors",
    "insecure-registries",
    "ca-file",
];
const LISTS: [&str; 2] = ["mirrors", "insecure-registries"];

/// The commands that use the client's settings, besides `image`. A bad setting stops no other.
const CONFIGURED: [&str; 8] =
    ["run", "create", "build", "snapshot", "fork", "start", "resume", "net"];

static SETTINGS: LazyLock<Result<Settings>> = LazyLock::new(Settings::load);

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
    fn get() -> Result<&'static Self> {
        SETTINGS.as_ref().map_err(Clone::clone)
    }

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
            let key = key.to_lowercase().replace('_', "-");
            if !KEYS.contains(&key.as_str()) {
                return Err(text::unknown("setting", &key, KEYS)
                    .with_cause(format!("in `{}`", path.display())));
            }
            let is_list = LISTS.contains(&key.as_str());
            let value = match value {
                toml::Value::String(text) => text,
                toml::Value::Array(items) if is_list && items.iter().all(toml::Value::is_str) => {
                    items.iter().filter_map(toml::Value::as_str).collect::<Vec<_>>().join(",")
                }
                _ if is_list => {
                    return Err(Error::invalid(failure())
                        .with_cause(format!("write it as a list: {key} = [\"...\", \"...\"]")));
                }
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
        let variable = format!("PINFOLD_{}", key.to_uppercase().replace('-', "_"));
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

    fn list<T: FromStr<Err = Error>>(&self, flags: &[String], key: &str) -> Result<Vec<T>> {
        let flags = (!flags.is_empty()).then(|| items(&flags.join(","))).transpose()?;
        Ok(self.choose(flags, key, items)?.unwrap_or_default())
    }

    fn ca_file(&self) -> Option<PathBuf> {
        let variable = env::var_os("PINFOLD_CA_FILE").filter(|value| !value.is_empty());
        variable.map(PathBuf::from).or_else(|| {
            let text = self.file.get("ca-file").map(|it| it.trim()).filter(|it| !it.is_empty())?;
            // Not from the working directory, whose files may be an untrusted project's.
            let from_home = text.strip_prefix("~/").and_then(|it| Some(env::home_dir()?.join(it)));
            from_home.or_else(|| Some(self.path.parent()?.join(text)))
        })
    }

    fn runner(&self, provider: Option<String>, flags: Limits) -> Result<(Option<String>, Limits)> {
        let limits = Limits {
            cpus: self.choose(flags.cpus, "cpus", |text| usable(number(text)?, Spec::cpus))?,
            memory: self
                .choose(flags.memory, "memory", |text| usable(parse_size(text)?, Spec::memory))?,
            pids: self.choose(flags.pids, "pids", |text| usable(number(text)?, Spec::pids))?,
            disk: self.choose(flags.disk, "disk", |text| usable(parse_size(text)?, Spec::disk))?,
        };
        Ok((self.choose(provider, "provider", |text| Ok(text.to_owned()))?, limits))
    }
}

/// The provider and the limits, with the user's defaults for those that no flag gave.
pub(crate) fn runner(provider: Option<String>, limits: Limits) -> Result<(Option<String>, Limits)> {
    SETTINGS.as_ref().map_err(Clone::clone)?.runner(provider, limits)
}

fn number<T: FromStr>(text: &str) -> Result<T> {
    text.parse().map_err(|_| Error::invalid(format!("`{text}` is not a usable number")))
}

/// Checks a limit by itself, so that the error can say where it came from.
fn usable<T: Copy>(limit: T, set: fn(Spec, T) -> Spec) -> Result<T> {
    set(Spec::new(), limit).validate().map(|()| limit)
}

fn items<T: FromStr<Err = Error>>(text: &str) -> Result<Vec<T>> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(str::parse).collect()
}

fn store_size(text: &str) -> Result<u64> {
    Some(parse_size(text)?).filter(|size| *size >= MIB).ok_or_else(|| {
        Error::invalid(format!("a store size of `{text}` is too small"))
            .with_hint("write a number and a unit, such as `20G`")
    })
}

/// The client for the command with this name.
pub(crate) fn client_for(action: &OsStr) -> Result<Client> {
    match CONFIGURED.iter().any(|name| action == *name) {
        true => client(&RegistryArgs::default(), &[]),
        false => builder().build(),
    }
}

fn builder() -> ClientBuilder {
    Client::builder().on_notice(|notice| print::note(&notice.to_string()))
}

/// How long a detached sandbox may be idle, if the user has chosen.
pub(crate) fn idle(flag: Option<Duration>) -> Result<Option<Duration>> {
    Settings::get()?.choose(flag, "idle", parse_idle)
}

pub(crate) fn client(flags: &RegistryArgs, mirrors: &[String]) -> Result<Client> {
    let settings = Settings::get()?;
    let client = builder().on_progress(progress::show);
    let ceiling = settings.choose(None, "max-sandboxes", number)?;
    let client = ceiling.into_iter().fold(client, ClientBuilder::max_sandboxes);
    let patience = settings.choose(None, "queue-timeout", parse_duration)?;
    let client = patience.into_iter().fold(client, ClientBuilder::queue_timeout);
    let size = settings.choose(None, "store-size", store_size)?;
    let client = size.into_iter().fold(client, ClientBuilder::store_size);
    let client = settings.list(mirrors, "mirrors")?.into_iter().fold(client, ClientBuilder::mirror);
    let insecure = settings.list(&flags.insecure_registry, "insecure-registries")?;
    let client = insecure.into_iter().fold(client, ClientBuilder::insecure_registry);
    let ca_file = flags.ca_file.clone().or_else(|| settings.ca_file());
    ca_file.into_iter().fold(client, ClientBuilder::ca_file).build()
}

pub(crate) fn spec(args: SpecArgs, environment: Environment) -> Result<Spec> {
    let settings = Settings::get()?;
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
    let limits = Limits { cpus: args.cpus, memory: args.memory, pids: args.pids, disk: args.disk };
    (spec.provider, spec.limits) = settings.runner(args.provider, limits)?;
    spec.name = args.name;
    spec.needs = args.need;
    spec.mounts = args.mount;
    let (egress, secrets) = args.network.read()?;
    spec = args.lifetime.apply(spec.with_egress(egress));
    spec.secrets = secrets;
    spec.emulate = args.emulate;
    spec.gpu = args.gpu;
    spec.region = args.region;
    spec.labels.extend(args.label);
    spec.options.extend(args.option);
    spec.env.extend(environment.env);
    spec.workdir = environment.workdir;
    spec.user = environment.user;
    Ok(spec)
}
