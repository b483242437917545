//! Finding out what works here by trying it, and why the rest does not.

use std::path::Path;
use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use pinfold_core::units::{MIB, format_size};
use pinfold_core::{
    Check, Command, CommandId, Connection, Error, ErrorKind, Event, Feature, MountMode, Outcome,
    Outpost, Provider, Result, SandboxId, Shortfall, Spec, Verdict,
};

use crate::Native;
use crate::cgroups::Hierarchy;

const OLDEST_KERNEL: (u32, u32) = (5, 15);

/// Whether a probe ended as it should.
type Passes = fn(&Outcome) -> bool;

/// Names the setting behind a start that the kernel refused.
pub(crate) fn explain(error: Error) -> Error {
    if error.hint().is_some()
        || !error.to_string().contains("namespace") && error.kind() != ErrorKind::Unavailable
    {
        return error;
    }
    let program = std::env::current_exe().unwrap_or_else(|_| "pinfold".into());
    match culprit(Path::new("/proc/sys"), &program, rustix::process::geteuid().is_root()) {
        Some(hint) => error.with_kind(ErrorKind::Unavailable).with_hint(hint),
        None => error,
    }
}

fn culprit(settings: &Path, program: &Path, is_root: bool) -> Option<String> {
    let setting =
        |name| std::fs::read_to_string(settings.join(name)).unwrap_or_default().trim().to_owned();
    let release = setting("kernel/osrelease");
    let mut version =
        release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    Some(if version.next().zip(version.next()).is_some_and(|version| version < OLDEST_KERNEL) {
        format!(
            "the native provider needs Linux {}.{} or later, and this is {release}",
            OLDEST_KERNEL.0, OLDEST_KERNEL.1
        )
    } else if setting("user/max_user_namespaces") == "0" {
        "user namespaces are switched off: sudo sysctl -w user.max_user_namespaces=15000".into()
    } else if !is_root && setting("kernel/unprivileged_userns_clone") == "0" {
        "only root may make user namespaces: sudo sysctl -w kernel.unprivileged_userns_clone=1"
            .into()
    } else if !is_root && setting("kernel/apparmor_restrict_unprivileged_userns") == "1" {
        format!(
            "AppArmor restricts user namespaces on this machine. Save this as /etc/apparmor.d/pinfold, \
             then run `sudo apparmor_parser -r /etc/apparmor.d/pinfold`:\n\
             abi <abi/4.0>,\nprofile pinfold \"{}\" flags=(unconfined) {{\n  userns,\n}}",
            program.display()
        )
    } else if Path::new("/.dockerenv").exists() || Path::new("/run/.containerenv").exists() {
        "the container that pinfold runs in must allow namespaces: start it with `--privileged`, or run as an \
         ordinary user with `--security-opt seccomp=unconfined --security-opt apparmor=unconfined \
         --security-opt systempaths=unconfined`"
            .into()
    } else {
        return None;
    })
}

pub(crate) async fn check(native: &Native) -> Vec<Check> {
    let isolated = r#"grep -q '^Seccomp:.2' /proc/self/status && [ "$(grep -c : /proc/net/dev)" -ge 1 ] && [ ! -e /proc/1/root/ ]"#;
    let mut checks = vec![native.probe("sandbox", Spec::new(), isolated, Verdict::Failed).await];
    if checks[0].verdict != Verdict::Failed {
        checks.extend(native.probe_features(&Spec::new()).await);
    }
    checks
}

impl Native {
    /// Runs a script that must succeed in a new sandbox, and says how long all of that took.
    pub async fn probe(&self, name: &str, spec: Spec, script: &str, on_failure: Verdict) -> Check {
        let began = Instant::now();
        let ran = expect(self, spec, script, Outcome::success).await;
        let took =
            |()| format!("started, ran and removed one in {} ms", began.elapsed().as_millis());
        Check::of(name, ran.map(took), on_failure)
    }

    /// Tries the limits, the mounts and the network, on sandboxes like `base`.
    pub async fn probe_features(&self, base: &Spec) -> Vec<Check> {
        features(self, base).await
    }
}

async fn features(native: &Native, base: &Spec) -> Vec<Check> {
    let mut checks = Vec::new();
    let defaults = native
        .record(&SandboxId::random(), base.clone())
        .map(|record| record.limits)
        .unwrap_or_default();
    let soft = |what: String| format!("the default of {what} is soft, and a named one is refused");
    let memory = soft(format_size(defaults.memory.map_or(0, |limit| limit.value)));
    let pids = soft(defaults.pids.map_or(0, |limit| limit.value).to_string());
    let reserve = format_size(defaults.disk_reserve.map_or(0, |limit| limit.value));
    let disk =
        format!("a soft watchdog keeps the host's last {reserve} free, and `--disk` is refused");
    let out_of_memory = |outcome: &Outcome| matches!(outcome, Outcome::OutOfMemory { .. });
    let probes: [(_, _, _, Passes, _, &str); 5] = [
        (
            Feature::MemoryLimit,
            base.clone().memory(16 * MIB),
            "head -c 64M /dev/zero | tail",
            out_of_memory,
            "hard: a process that passed 16 MiB was killed",
            &memory,
        ),
        (
            Feature::PidsLimit,
            base.clone().pids(3),
            "! (sleep 1 & sleep 1 & sleep 1 & sleep 1 &)",
            Outcome::success,
            "hard: a fork past the limit failed",
            &pids,
        ),
        (
            Feature::CpuLimit,
            base.clone().cpus(0.5),
            // gVisor does not show the host's.
            "cat /sys/fs/cgroup/cpu.max /sys/fs/cgroup/cpu/cpu.cfs_quota_us | grep -q ^50000 || dmesg | grep -q gVisor",
            Outcome::success,
            "hard: the kernel took a quota",
            "sandboxes run at low priority, and `--cpus` is refused",
        ),
        (
            Feature::DiskLimit,
            base.clone().disk(16 * MIB),
            "! head -c 32M /dev/zero >/tmp/f",
            Outcome::success,
            "hard: a write past 16 MiB failed",
            &disk,
        ),
        (
            Feature::ManyUsers,
            base.clone(),
            "touch /tmp/f && chown 1234:1234 /tmp/f",
            Outcome::success,
            "a file was given to a second user",
            "a sandbox has one user, so apt, sudo and chown fail",
        ),
    ];
    for (feature, spec, script, passes, seen, without) in probes {
        let tried = match native.capabilities.shortfalls.get(&feature) {
            Some(Shortfall { reason, fix }) => {
                Err(Error::new(ErrorKind::Unsupported, without).with_cause(reason).with_hint(fix))
            }
            None => expect(native, spec, script, passes).await.map(|()| seen.into()),
        };
        checks.push(Check::of(feature.name(), tried, Verdict::Degraded));
    }
    checks.push(Check::of("mounts", mounts(native, base).await, Verdict::Degraded));
    checks.push(Check::of("network", network(native, base).await, Verdict::Degraded));
    let logout = native.host.cgroups.as_ref().ok().and_then(Hierarchy::logout_shortfall);
    checks.extend(logout.map(|Shortfall { reason, fix }| Check {
        name: Feature::Detach.name().into(),
        verdict: Verdict::Degraded,
        detail: format!("{reason}, so a detached sandbox is then lost, with its files kept"),
        fix: Some(fix),
    }));
    checks
}

async fn mounts(native: &Native, base: &Spec) -> Result<String> {
    use pinfold_core::Context;
    let scratch = tempfile::tempdir().context("cannot make a directory to mount")?;
    let spec = MountMode::ALL
        .iter()
        .fold(base.clone(), |spec, mode| spec.mount(scratch.path(), format!("/{mode}"), *mode));
    expect(
        native,
        spec,
        "! touch /ro/a && touch /cow/b /rw/c && [ \"$(ls /ro)\" = c ]",
        Outcome::success,
    )
    .await?;
    Ok("ro refused a write, cow kept one private, rw passed one on".into())
}

/// Nothing is sent, and nothing listens behind these rules.
async fn network(native: &Native, base: &Spec) -> Result<String> {
    let id = SandboxId::random();
    let _sandbox = native.create(&id, base).await?;
    let captured = native.capture(&id).await.map(drop);
    native.destroy(&id).await?;
    captured.map(|()| "the kernel took the rules that lead to the gateway".into())
}

async fn expect(native: &Native, spec: Spec, script: &str, passes: Passes) -> Result<()> {
    let id = SandboxId::random();
    let sandbox = native.create(&id, &spec).await?;
    let outcome = run(&*sandbox.connection, script).await;
    native.destroy(&id).await?;
    match outcome? {
        outcome if passes(&outcome) => Ok(()),
        Outcome::FailedToStart(error) => Err(error),
        outcome => {
            Err(Error::new(ErrorKind::Unavailable, format!("`{script}` ended as {outcome:?}")))
        }
    }
}

async fn run(connection: &dyn Connection, script: &str) -> Result<Outcome> {
    let command = Command::shell(script).timeout(Duration::from_secs(30));
    let mut events = connection.spawn(&CommandId::random(), &command).await?.events;
    while let Some(event) = events.try_next().await? {
        if let Event::Ended(exit) = event {
            return Ok(exit.outcome);
        }
    }
    Ok(Outcome::Lost)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The settings here are made up: no test machine runs AppArmor.
    fn hint(settings: &[(&str, &str)], is_root: bool) -> String {
        let fake = tempfile::tempdir().unwrap();
        std::fs::create_dir(fake.path().join("kernel")).unwrap();
        for (name, value) in settings {
            std::fs::write(fake.path().join("kernel").join(name), format!("{value}\n")).unwrap();
        }
        culprit(fake.path(), Path::new("/opt/my tools/pinfold"), is_root).unwrap_or_default()
    }

    #[test]
    fn apparmor_is_named_with_a_profile_for_this_binary() {
        let ubuntu =
            [("osrelease", "6.8.0-31-generic"), ("apparmor_restrict_unprivileged_userns", "1")];
        let profile =
            "profile pinfold \"/opt/my tools/pinfold\" flags=(unconfined) {\n  userns,\n}";
        assert!(
            hint(&ubuntu, false).starts_with("AppArmor") && hint(&ubuntu, false).ends_with(profile)
        );
        assert!(!hint(&ubuntu, true).contains("AppArmor restricts"));
    }

    #[test]
    fn an_old_kernel_is_named() {
        assert!(
            hint(&[("osrelease", "5.4.0-9")], true).contains("5.15 or later, and this is 5.4.0-9")
        );
    }
}
