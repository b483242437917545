//! A tenant lives on in stored memory, so what it understands is stored data.

use std::time::Duration;

use pinfold_tunnel::message::{Attachment, Inward, Outward, Setup, VERSION};
use pinfold_wire::encode;

fn hex(message: &impl serde::Serialize) -> String {
    encode(message).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// If this fails, raise `VERSION`, and go on speaking the old one to memory that was saved with it.
#[test]
fn the_encoding_matches_its_version() {
    let setup = Setup {
        env: vec![("K".into(), "v".into())],
        user: Some("u".into()),
        workdir: Some("/".into()),
        stay_paused: true,
        cpus: None,
        memory: 2,
        pids: 3,
        disk_reserve: 4,
        read_only: vec!["r".into()],
        mounts: vec![Attachment { place: "m".into(), is_dir: true, writable: false }],
        local_dirs: vec!["d".into()],
        systemd: false,
        nested: true,
    };
    let encoded = [
        hex(&Inward::Begin(Box::new(setup))),
        hex(&Inward::Dial(5, 6)),
        hex(&Inward::Renew(Duration::new(7, 8), [0; 32]))[..8].into(),
        hex(&Inward::Survey),
        hex(&Outward::Connect(9, ([1, 2, 3, 4], 80).into())),
        hex(&Outward::Ended(true)),
        hex(&Outward::Surveyed(None)),
    ];
    let version_1 = [
        "0001014b017601017501012f010002030401017201016d01000101640001",
        "020506",
        "07070800",
        "08",
        "0409000102030450",
        "0601",
        "0700",
    ];
    assert_eq!((VERSION, encoded), (1, version_1.map(String::from)));
}
