//! What is stored survives kills, restarts of the machine and full disks.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::Instant;

use pinfold_image::digest_of;
use rustix::process::Signal;

use crate::bed::{Bed, Running, is_slow, lacks, skip, wait_until};
use crate::fixture::{Fixture, noise, oci_layout, tar};
use crate::registry::{Registry, lacks_registry};

/// Every image here has this word in `/word`.
struct Ledger<'a> {
    bed: &'a Bed,
    acknowledged: BTreeMap<String, String>,
}

fn files(dir: PathBuf) -> Vec<PathBuf> {
    fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}

impl Ledger<'_> {
    fn stored(&self, dir: &str) -> Vec<PathBuf> {
        files(self.bed.path("../home").join(dir))
    }

    /// Whatever has a name works, and whatever was acknowledged has its name.
    fn audit(&self, latest: &str, word: &str) {
        let listed = self.bed.json("image ls --json");
        let has = |name: &str| listed.as_array().unwrap().iter().any(|it| it["name"] == name);
        assert!(self.acknowledged.keys().all(|name| has(name)), "one is lost: {listed}");
        if has(latest) {
            self.assert_says(latest, word);
        }
    }

    fn assert_says(&self, name: &str, word: &str) {
        let check = "/bin/busybox sh -c 'cat /word; busybox ls /part-* | busybox wc -l'";
        assert_eq!(
            self.bed.ok(&format!("run --from {name} -- {check}")),
            format!("{word}40"),
            "{name}"
        );
    }
}

#[test]
fn two_hundred_kills_lose_no_snapshot_and_corrupt_nothing() {
    if lacks_registry() {
        return;
    }
    let bed = Bed::new();
    let registry = Registry::start(&bed);
    let parts: Vec<_> =
        (0..40).map(|it| crate::fixture::file(&format!("part-{it}"), noise(20_000))).collect();
    let base = Fixture::saying("remote").layer(pinfold_image::oci::LAYER_GZIP, tar(&parts));
    let remote = registry.publish("remote:1", &base.clone().with("noise", noise(1 << 20)));
    bed.write("base.tar", tar(&oci_layout(&[("", &base)])));
    bed.write("context/Dockerfile", "FROM base\nCOPY noise /\nARG WORD\nRUN [\"/bin/busybox\", \"sh\", \"-c\", \"printf $WORD >/word\"]\n");
    bed.script("pinfold image load base.tar --tag base; pinfold create --name box --image base")
        .ok();

    let mut ledger = Ledger { bed: &bed, acknowledged: BTreeMap::new() };
    let seed = std::env::var("PINFOLD_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (mut random, mut spans, mut kills) = (fastrand::Rng::with_seed(seed), BTreeMap::new(), 0);
    for round in 0.. {
        let (word, fresh) = (format!("w{round}"), format!("made:{round}"));
        bed.write("context/noise", noise(1 << 20));
        let (line, name, word) = match round % 4 {
            0 => {
                bed.script(&format!(
                    "pinfold cp context/noise box:/; printf {word} | pinfold cp - box:/word"
                ))
                .ok();
                (format!("snapshot box --name {fresh}"), fresh, word)
            }
            1 => (format!("image pull {remote}"), remote.clone(), "remote".into()),
            2 => (format!("build -t {fresh} --build-arg WORD={word} context"), fresh, word),
            _ => ("prune --pulled".into(), remote.clone(), "remote".into()),
        };
        let (began, mut running) =
            (Instant::now(), Running::start(bed.command("pinfold").args(line.split(' '))));
        if let Some(span) = spans.get(&(round % 4)) {
            sleep(std::time::Duration::mul_f64(*span, random.f64() * 1.1));
            if random.bool() {
                bed.traces.signal("pinfold-clerk", Signal::KILL);
            }
            if !running.has_ended() {
                running.signal(Signal::KILL);
            }
        }
        let ended = running.wait();
        match ended.status {
            0 if name != remote => drop(ledger.acknowledged.insert(name.clone(), word.clone())),
            0 => {}
            -9 => kills += 1,
            _ => assert!(ended.stderr.contains("died"), "{ended:?}"),
        }
        // One that ran to its end shows how long the next may take.
        if ended.status == 0 {
            spans.insert(round % 4, began.elapsed());
        }
        ledger.audit(&name, &word);
        if kills == if is_slow() { 20 } else { 200 } {
            break;
        }
    }

    for blob in ledger.stored("store/blobs") {
        assert!(blob.ends_with(digest_of(fs::read(&blob).unwrap()).hex()), "{blob:?} is corrupt");
    }
    ledger.acknowledged.iter().for_each(|(name, word)| ledger.assert_says(name, word));
    bed.ok("exec box -- /bin/busybox true");
    bed.ok("rm box");
    bed.traces.assert_none();
    bed.ok("prune --all");
    for dir in ["store/blobs", "store/drafts", "store/entries", "native/layers", "native/scratch"] {
        assert_eq!(ledger.stored(dir), [] as [PathBuf; 0]);
    }
}

#[test]
fn an_unpacked_layer_is_trusted_after_a_restart_only_if_it_was_synced() {
    let bed = Bed::with_box();
    let script = "pinfold exec box -- sh -c 'echo whole >/file'; pinfold snapshot box --name saved >/dev/null
        pinfold run --from saved -- true; pinfold rm box";
    bed.script(script).ok();
    bed.traces.assert_none();
    // As a power cut may leave it.
    bed.script("cd ../home/native/layers/*; : >files/file; mv whole-in-* whole-in-another-boot")
        .ok();
    assert_eq!(bed.ok("run --from saved -- cat /file"), "whole");

    bed.script("touch -d '1 minute ago' ../home/native/layers/*/whole-in-*; pinfold run --from saved -- true").ok();
    wait_until("it is synced", || bed.script("test -e ../home/native/layers/*/whole").status == 0);
    bed.traces.assert_none();
}

#[test]
fn nothing_in_use_is_pruned() {
    let bed = Bed::with_box();
    let script = "for name in running stopped tied parent idle; do
            pinfold exec box -- sh -c \"echo $name >/word\"; pinfold snapshot box --name $name
        done
        pinfold create --name running --from running --volume data:/data
        pinfold create --name stopped --from stopped; pinfold stop stopped
        pinfold create --name parent --from parent; pinfold exec parent -- sh -c 'echo fork >/word'
        pinfold fork parent >fork; pinfold rm parent box; pinfold volume create spare";
    bed.script(script).ok();
    let _tied =
        bed.start("run --name tied --from tied -- sh -c 'echo ready; sleep 1000'").until("ready");
    let dry = bed.json("prune --all --dry-run --json");
    assert!(dry["freed"].as_u64().unwrap() > 0 && bed.ok("image ls").contains("idle"));
    assert_eq!(bed.json("prune --all --json"), dry);
    assert_eq!(dry["images"], serde_json::json!(["idle:latest", "parent:latest"]));
    bed.ok("start stopped");
    let words = bed
        .script(
            "for box in running stopped tied $(cat fork); do pinfold exec $box -- cat /word; done",
        )
        .ok();
    assert_eq!(words, "running\nstopped\ntied\nfork");
    assert_eq!(bed.ok("volume ls -q"), "data\nspare");
}

#[test]
fn a_full_disk_gives_a_clear_error_and_loses_nothing() {
    if !rustix::process::geteuid().is_root() {
        return skip("only root can make a small disk");
    }
    if lacks(&["busybox"]) {
        return;
    }
    let bed = Bed::new();
    bed.write("image.tar", tar(&oci_layout(&[("loaded", &Fixture::noisy(12 << 20))])));
    bed.write("context/noise", noise(12 << 20));
    bed.write("context/Dockerfile", "FROM scratch\nCOPY noise /\n");
    // In a mount namespace of its own, so that the disk goes however the test ends.
    let script = r#"truncate -s 96M disk; /usr/sbin/mkfs.ext4 -qm0 disk; mkdir small; mount -o loop disk small
        export PINFOLD_HOME=$PWD/small/home; trap 'pinfold rm box' EXIT
        pinfold create --name box >/dev/null; pinfold exec box -- sh -c 'echo kept >/word'
        pinfold snapshot box --name before >/dev/null 2>&1; pinfold run --from before -- true
        pinfold cp context/noise box:/
        for spare in 14 0; do
            cat /dev/zero >>small/filler 2>/dev/null || truncate -s -${spare}M small/filler; sync -f small
            for line in 'snapshot box --name after' 'fork box' 'image load image.tar' 'build -t built context'; do
                pinfold $line 2>error && exit 1
                grep -qE 'disk is (nearly )?full|No space left' error || { cat error; exit 1; }
            done
            pinfold prune >/dev/null; pinfold image ls -q | wc -l
        done
        rm small/filler; pinfold run --from before -- cat /word
        pinfold snapshot box --name after >/dev/null 2>&1; pinfold run --from after -- wc -c /noise"#;
    let ended =
        Running::start(bed.command("unshare").args(["--mount", "sh", "-ec", script])).wait();
    assert_eq!(ended.ok(), "1\n1\nkept\n12582912 /noise");
}

#[test]
fn an_image_of_empty_files_leaves_the_host_its_inodes() {
    if !rustix::process::geteuid().is_root() {
        return skip("only root can make a small disk");
    }
    let bed = Bed::new();
    let empty: Vec<_> = (0..2500).map(|it| crate::fixture::file(&it.to_string(), "")).collect();
    let image = Fixture::empty().layer(pinfold_image::oci::LAYER_GZIP, tar(&empty));
    bed.write("image.tar", tar(&oci_layout(&[("", &image)])));
    let script = "truncate -s 256M disk; /usr/sbin/mkfs.ext4 -qN 2700 disk; mkdir small; mount -o loop disk small
        PINFOLD_HOME=$PWD/small/home pinfold image load image.tar";
    let ended =
        Running::start(bed.command("unshare").args(["--mount", "sh", "-ec", script])).wait();
    ended.fails_with("inodes are free");
}

#[test]
fn a_fork_that_was_cut_short_cannot_be_applied() {
    let bed = Bed::new();
    let script = "mkdir project; pinfold create --name box --mount project:/w:cow >/dev/null
        pinfold exec box -- touch /w/new; pinfold fork box";
    let fork = bed.script(script).ok();
    assert!(bed.ok(&format!("diff {fork}")).contains("/w/new"));
    // The last thing that a fork writes.
    fs::remove_file(bed.path("../home/store/forks").join(&fork)).unwrap();
    for action in ["apply", "diff", "fork"] {
        bed.call(&format!("{action} {fork}")).fails_with("did not finish");
    }
}

#[test]
fn a_large_fork_fits_a_small_allowance_of_descriptors() {
    let bed = Bed::with_box();
    assert_eq!(
        bed.script("ulimit -Sn 64; pinfold fork box --count 40 | sort -u | wc -l").ok(),
        "40"
    );
}
