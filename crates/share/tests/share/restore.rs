//! Swapping a share for a restored one under a running kernel.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};

use pinfold_share::Share;

use crate::PRIVATE;
use crate::mount::{Mount, isolated, point_at, sh};

const COPY: &str = "mkdir copy; tar -cC tree . | tar -xC copy";

#[test]
fn open_files_carry_over_to_a_copy() {
    if !isolated() {
        return;
    }
    sh(
        "mkdir -p tree/d; cd tree; echo one >a; ln a b; echo late >late; cd d; seq 900 | xargs touch",
    );
    let mount = Mount::new("tree", "vm", PRIVATE);
    let open =
        |path| File::options().read(true).write(true).create(true).truncate(false).open(path);
    let [kept, deleted, late] = ["vm/a", "vm/deleted", "vm/late"].map(|path| open(path).unwrap());
    deleted.write_all_at(b"carried", 1 << 40).unwrap();
    fs::remove_file("vm/deleted").unwrap();
    let _listener = UnixListener::bind("vm/socket").unwrap();
    let mut listing = fs::read_dir("vm/d").unwrap();
    listing.next().unwrap().unwrap();
    let number = kept.metadata().unwrap().ino();

    sh(COPY);
    mount.move_to("copy");
    kept.write_all_at(b"two", 0).unwrap();
    assert_eq!(sh("cat tree/a copy/a vm/b; stat -c %F copy/socket"), "one\ntwo\ntwo\nsocket");
    assert_eq!(fs::metadata("vm/b").unwrap().ino(), number);
    assert_eq!(listing.count(), 899);
    UnixStream::connect("vm/socket").unwrap();
    fs::remove_file("vm/late").unwrap();
    assert_eq!(std::io::read_to_string(late).unwrap(), "late\n");
    assert_eq!(sh("find vm ! -name b -printf '%i\n' | sort | uniq -d"), "");

    mount.move_to("copy");
    let mut content = [0; 7];
    rustix::fs::fadvise(&deleted, 0, None, rustix::fs::Advice::DontNeed).unwrap();
    deleted.read_exact_at(&mut content, 1 << 40).unwrap();
    assert_eq!(&content, b"carried");
}

#[test]
fn differences_in_the_copy_show() {
    if !isolated() {
        return;
    }
    sh("mkdir tree; cd tree; echo old >same-size; echo old >longer; echo old >gone; ln -s a link");
    let mount = Mount::new("tree", "vm", PRIVATE);
    let gone = File::options().write(true).open("vm/gone").unwrap();
    sh("cd vm; ls -l; cat same-size longer gone");
    let edit =
        "cd copy; echo new >same-size; echo newer >longer; rm gone; ln -sf bb link; touch add";
    sh(&format!("{COPY}; {edit}"));
    mount.move_to("copy");
    let said = sh("cd vm; cat same-size longer; test -h link; readlink link; test ! -e gone; ls");
    assert_eq!(said, "new\nnewer\nbb\nadd\nlink\nlonger\nsame-size");
    assert!(gone.write_all_at(b"x", 0).is_err());
}

#[test]
fn a_template_keeps_its_mounts_on_another_image() {
    if !isolated() {
        return;
    }
    sh("mkdir -p tree/dev; mkdir -p image/etc; mkdir -m 700 image/dev; echo hi >image/etc/motd");
    let mount = Mount::new("tree", "vm", PRIVATE);
    sh("mount -t tmpfs dev vm/dev; touch vm/dev/null");
    mount.move_to("image");
    assert_eq!(sh("ls -l vm >/dev/null; cat vm/etc/motd; ls vm/dev"), "hi\nnull");
}

#[test]
fn other_formats_and_damage_are_refused() {
    let dir = tempfile::tempdir().unwrap();
    let restore = |saved: &[u8]| Share::restore(point_at(&dir), PRIVATE, &mut &*saved).err();
    let mut saved = Vec::new();
    Share::new(point_at(&dir), PRIVATE).unwrap().save(&mut saved).unwrap();
    assert!(restore(&saved).is_none());
    assert!((0..saved.len()).all(|length| restore(&saved[..length]).is_some()));
    saved[0] = 2;
    assert!(restore(&saved).unwrap().to_string().contains("format 2"));
}
