//! A real distribution's tools, in an image.

use std::env;

use crate::bed::{Bed, skip};

const PACKAGE: &str = r"mkdir -p /tmp/p/DEBIAN; cd /tmp/p/DEBIAN
printf 'Package: service\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n' >control
printf '#!/bin/sh -e\nadduser --system --group --home /var/lib/service service\n' >postinst
chmod 755 postinst; dpkg-deb -b /tmp/p /tmp/service.deb";

/// With a sandbox named `box` that has a package to install, unless there is no Debian to start from.
fn bed() -> Option<Bed> {
    let Ok(debian) = env::var("PINFOLD_TEST_DEBIAN") else {
        assert!(!env::var("CI").is_ok_and(|ci| ci == "true"), "PINFOLD_TEST_DEBIAN is not set");
        skip(
            "PINFOLD_TEST_DEBIAN names no root filesystem archive; `scripts/test cargo` makes one",
        );
        return None;
    };
    let bed = Bed::new();
    bed.write("context/Dockerfile", "FROM scratch\nADD debian.tar /\n");
    bed.write("package.sh", PACKAGE);
    let script =
        "pinfold build -t debian:local context; pinfold create --name box --image debian:local
        pinfold exec box -i -- sh -e <package.sh";
    bed.script(&format!("cp '{debian}' context/debian.tar; {script}")).ok();
    Some(bed)
}

#[test]
fn apt_chown_and_sudo_work_or_the_error_names_the_fix() {
    let Some(bed) = bed() else { return };
    let steps =
        ["apt-get install -y /tmp/service.deb", "chown daemon:daemon /srv", "sudo -u daemon true"];
    if bed.call("run --need many-users -- true").status != 0 {
        for step in steps {
            let ended = bed.call(&format!("exec box -- {step}"));
            assert!(
                ended.status != 0 && ended.stderr.contains("usermod --add-subuids"),
                "{ended:?}"
            );
        }
        return assert!(!bed.call("exec box -- ls /missing").stderr.contains("usermod"));
    }
    steps.iter().for_each(|step| drop(bed.ok(&format!("exec box -- {step}"))));
    bed.ok("exec box -- sh -c 'echo service ALL=NOPASSWD: ALL >/etc/sudoers.d/service'");
    bed.ok("snapshot box --name ready");
    let check = "sh -c 'stat -c %U /var/lib/service /srv; id -un; sudo id -un'";
    for mount in ["", "--mount .:/work:cow --rm"] {
        assert_eq!(
            bed.ok(&format!("run --from ready -u service {mount} -- {check}")),
            "service\ndaemon\nservice\nroot"
        );
    }
}
