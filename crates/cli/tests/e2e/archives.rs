//! Loading, saving, naming and removing images.

use std::fs;

use pinfold_image::{digest_of, oci};
use serde_json::json;

use crate::bed::{Bed, lacks};
use crate::fixture::{
    Fixture, Members, docker_layout, file, gzip, index, noise, oci_layout, symlink, tar, zstd,
};

#[test]
fn a_docker_archive_gives_all_its_images_and_names() {
    if lacks(&["busybox"]) {
        return;
    }
    let bed = Bed::new();
    let [one, two, three] = ["one", "two", "three"].map(Fixture::saying);
    let images: [(&[&str], _); 3] = [(&["a:1", "r.test/b:2"], &one), (&["c"], &two), (&[], &three)];
    bed.write("all.tar", tar(&docker_layout(&images)));
    bed.call("image load all.tar --tag x").fails_with("holds 3 images");
    assert!(bed.stored("blobs").is_empty());

    let names = bed.ok("image load all.tar");
    assert!(names.starts_with("a:1\nr.test/b:2\nc:latest\nsha256:"), "{names}");
    let words: Vec<_> = names.lines().map(|it| bed.ok(&format!("run --image {it}"))).collect();
    assert_eq!(words, ["one", "one", "two", "three"]);
    assert_eq!(bed.json("image ls --json")[0]["name"], json!(null));
}

#[test]
fn an_archive_of_docker_25_is_read_by_its_index_unless_that_is_empty() {
    let (bed, image) = (Bed::new(), Fixture::noisy(1));
    let named = |name: &str| {
        let mut listed = image.listed();
        listed["annotations"] = json!({
            "io.containerd.image.name": format!("docker.io/library/{name}:1"),
            "org.opencontainers.image.ref.name": "1",
        });
        listed
    };
    let mut members =
        [oci_layout(&[("", &image)]), docker_layout(&[(&["old:1"], &image)])].concat();
    for (list, names) in [
        (index(["a", "b"].map(named)), "a:1\nb:1"),
        (br#"{"schemaVersion":2,"manifests":null}"#.into(), "old:1"),
    ] {
        members.push(file("index.json", list));
        bed.write("a.tar", tar(&members));
        assert_eq!(bed.ok("image load a.tar"), names);
    }
}

#[test]
fn an_oci_archive_loads_plain_compressed_piped_or_as_a_directory() {
    let (bed, image) = (Bed::new(), Fixture::noisy(100_000));
    let archive = tar(&oci_layout(&[("r.test/app:1", &image)]));
    bed.write("a.tar.gz", gzip(&archive));
    bed.write("a.tar.zst", zstd(&archive));
    bed.write("a.tar", archive);
    bed.script("mkdir dir; tar -xf a.tar -C dir; tar -cf dotted.tar -C dir .").ok();
    for source in ["a.tar", "a.tar.gz", "a.tar.zst", "dotted.tar", "dir", "- < a.tar"] {
        let info = bed.json(&format!("image load --json {source}"))[0].take();
        assert_eq!([&info["name"], &info["id"]], ["r.test/app:1", &image.id()], "{source}");
        bed.ok("image rm r.test/app:1");
        assert!(bed.stored("blobs").is_empty());
    }
    assert_eq!(bed.script("cat a.tar.gz | pinfold image load - --tag mine").ok(), "mine:latest");
    assert_eq!(bed.ok("image ls -q"), "mine:latest");

    // A tag alone is no name, and a digest in one would be a claim that nobody checked.
    for name in ["latest", &format!("debian@{}", digest_of("other"))] {
        bed.write("a.tar", tar(&oci_layout(&[(name, &image)])));
        assert_eq!(bed.ok("image load a.tar"), image.id());
    }
}

#[test]
fn a_damaged_or_hostile_archive_is_refused_and_leaves_nothing() {
    let (bed, image) = (Bed::new(), Fixture::noisy(100_000));
    let (modern, legacy) = (oci_layout(&[("a:1", &image)]), docker_layout(&[(&["a:1"], &image)]));
    let top = format!("blobs/sha256/{}", digest_of(image.top()).hex());
    // Of two members with one name, the later counts.
    let with = |members: &Members, more: &[_]| tar(&[&members[..], more].concat());
    let mut foreign = image.clone();
    foreign.architecture = "s390x";
    bed.write("secret", &legacy[0].1);
    let secret = bed.path("secret").display().to_string();
    for (archive, complaint) in [
        (Vec::new(), "holds no image"),
        (noise(2000), "damaged"),
        (tar(&[file("etc/passwd", "")]), "--rootfs"),
        (tar(&modern)[..50_000].into(), "ended early"),
        (gzip(&tar(&modern))[..50_000].into(), "a.tar"),
        (tar(&legacy[1..]), "lacks `0-0/layer.tar`"),
        (with(&modern, &[file(&top, noise(100_000))]), "does not match"),
        (with(&modern, &[symlink(&top, "../../oci-layout")]), "does not match"),
        (with(&legacy, &[file("0-0/layer.tar", tar(&[]))]), "does not match"),
        (with(&legacy, &[file(legacy[1].0.path.to_str().unwrap(), "{}")]), "does not match"),
        (tar(&oci_layout(&[("a:1", &Fixture::noisy(1).forged())])), "does not match"),
        (with(&legacy, &[symlink("0-0/layer.tar", &secret)]), "lacks"),
        (with(&legacy, &[symlink("0-0/layer.tar", "layer.tar")]), "lacks"),
        (with(&legacy, &[symlink("0-0/layer.tar", "../../secret")]), "outside"),
        (with(&legacy, &[file("../escaped", "")]), "outside"),
        (with(&legacy, &[file("manifest.json", vec![b' '; 9 << 20])]), "limit of 8 MiB"),
        (tar(&docker_layout(&[(&["\x1b[2J"], &image)])), "\\u{1b}[2J"),
        (tar(&docker_layout(&[(&["a:1"], &foreign)])), "linux/s390x"),
    ] {
        bed.write("a.tar", archive);
        bed.call("image load a.tar").fails_with(complaint);
        assert!(bed.stored("blobs").is_empty() && bed.stored("drafts").is_empty(), "{complaint}");
    }
    bed.write("a.tar", with(&legacy, &[symlink("0-0/layer.tar", &secret)]));
    bed.script("mkdir dir; tar -xf a.tar -C dir; pinfold image load dir").fails_with("outside");
    bed.call("image load missing.tar").fails_with("missing.tar");
}

#[test]
fn a_saved_image_comes_back_and_skopeo_reads_it_as_both_kinds() {
    if lacks(&["busybox", "skopeo"]) {
        return;
    }
    let (bed, image) = (Bed::new(), Fixture::saying("twice").with("word", "twice"));
    let packed = Fixture::saying("").layer(oci::LAYER_ZSTD, tar(&[file("word", "zstd")]));
    bed.write("in.tar", tar(&oci_layout(&[("app:1", &image), ("packed:1", &packed)])));
    bed.ok("image load in.tar");
    bed.ok("image save app:1 app.tar");
    bed.ok("image save packed:1 - > packed.tar");
    bed.script("pinfold image save app:1 /dev/stdout | cmp - app.tar").ok();
    bed.ok(&format!("image save {} bare.tar", &image.id()[7..19]));
    bed.skopeo("copy -q docker-archive:app.tar:app:1 oci-archive:from-docker.tar");
    bed.skopeo("copy -q oci-archive:packed.tar:1 docker-archive:from-oci.tar");
    bed.ok("image rm app:1 packed:1");

    let info = bed.json("image load app.tar --json")[0].take();
    assert_eq!([&info["name"], &info["id"]], ["app:1", &image.id()]);
    assert_eq!(bed.ok("image load bare.tar"), image.id());
    for (archive, word) in [("packed", "zstd"), ("from-docker", "twice"), ("from-oci", "zstd")] {
        bed.ok(&format!("image load {archive}.tar --tag again"));
        assert_eq!(bed.ok("run --image again"), word);
    }
}

#[test]
fn an_interrupted_save_leaves_the_old_file() {
    let bed = Bed::new();
    bed.write("in.tar", tar(&oci_layout(&[("app:1", &Fixture::noisy(1 << 20))])));
    bed.ok("image load in.tar");
    bed.write("out/app.tar", "old");
    // The limit kills it midway.
    let killed =
        bed.script("ulimit -c 0; ulimit -f 100; exec pinfold image save app:1 out/app.tar");
    assert_ne!(killed.status, 0);
    bed.call("image save ghost out/app.tar").fails_with("no image or snapshot `ghost`");
    assert_eq!(bed.read("out/app.tar"), "old");
    assert_eq!(fs::read_dir(bed.path("out")).unwrap().count(), 1);
    bed.call("image save app:1 out").fails_with("`out`");
    bed.call("image save app:1 - > /dev/ptmx").fails_with("terminal");
    bed.call("image load - < /dev/ptmx").fails_with("terminal");
}

#[test]
fn a_snapshot_of_the_host_image_says_that_it_is_tied() {
    let bed = Bed::with_box();
    bed.ok("exec box -- sh -c 'echo kept > /note'");
    bed.ok("snapshot box --name mine");
    assert!(bed.ok("image ls").contains("snapshot (tied to host)"));
    for line in ["image save mine mine.tar", "image load mine.tar --tag back"] {
        assert!(bed.call(line).exits(0).stderr.contains("only changes to the `host` image"));
    }
    assert_eq!(bed.ok("run --from back -- cat /note"), "kept");
}

#[test]
fn an_image_stays_until_its_last_name_is_removed() {
    let (bed, image) = (Bed::new(), Fixture::noisy(1));
    bed.write("in.tar", tar(&oci_layout(&[("a:1", &image)])));
    bed.ok("image load in.tar");
    bed.ok("image tag a:1 b");
    bed.ok("image tag b c");
    bed.call("image tag b host").fails_with("built in");
    assert!(
        bed.call("image rm ghost a:1").exits(0).stderr.contains("no image or snapshot `ghost`")
    );
    assert_eq!(bed.ok("image ls -q"), "b:latest\nc:latest");
    bed.ok(&format!("image rm {}", &image.id()[7..19]));
    assert_eq!(bed.json("image ls --json"), json!([]));
    assert!(bed.stored("blobs").is_empty());
}

#[test]
fn one_unsound_image_keeps_all_of_its_archive_out() {
    let (bed, good) = (Bed::new(), Fixture::noisy(1));
    // The second forgery promises a layer that the first image has just had unpacked.
    for forged in [Fixture::noisy(1).forged(), good.clone().forged()] {
        bed.write("a.tar", tar(&oci_layout(&[("a:1", &good), ("b:1", &forged)])));
        bed.call("image load a.tar").fails_with("does not match");
        assert_eq!(bed.ok("image ls -q"), "");
        assert!(bed.stored("blobs").is_empty() && bed.stored("facts").is_empty());
    }
}

#[test]
fn a_load_that_runs_out_of_descriptors_names_the_limit() {
    let bed = Bed::new();
    let large = (0..64).map(|number| file(&format!("{number}.tar"), noise(70_000)));
    bed.write("a.tar", tar(&Vec::from_iter(large)));
    let ended = bed.script("ulimit -n 48; exec pinfold image load a.tar");
    ended.fails_with("more than 48 open files").complains("ulimit -n");
    assert!(bed.stored("blobs").is_empty());
}
