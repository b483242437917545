//! Previews in a real browser.

use serde_json::{Value, json};

use crate::bed::{Bed, lacks};
use crate::ports_bed::SERVER;

/// Its arguments go to `pinfold port`. It prints what the page reported.
const VISIT: &str = r#"
for box in own other; do
    pinfold create --name $box >&2
    pinfold cp page.html $box:/tmp/page.html
    pinfold exec $box --detach -- python3 -c "$(cat server.py)" 127.0.0.1 3000 >&2
    pinfold exec $box -- sh -c 'until [ -e /tmp/ready-3000 ]; do sleep 0.1; done'
done
own=$(pinfold port own 3000 "$@") other=$(pinfold port other 3000 "$@")
browse() {
    HOME=$PWD TMPDIR=$PWD chromium --headless --disable-gpu --disable-quic --no-first-run \
        --disable-background-networking --disable-component-update --disable-sync --no-proxy-server \
        --host-resolver-rules='MAP * ~NOTFOUND, EXCLUDE 127.*' --user-data-dir=profile \
        --remote-debugging-pipe "$@" "$other#$own#${other%/*}" 3<>commands 4>/dev/null >browser.log 2>&1
}
mkfifo commands
if [ "$(id -u)" = 0 ]; then
    browse --no-sandbox &
else
    { browse || { grep -q 'No usable sandbox' browser.log && browse --no-sandbox; }; } &
fi
pinfold exec own -- sh -c 'until [ -s /tmp/report ]; do sleep 0.1; done; cat /tmp/report'
"#;

/// Sets the flag IFF_UP with SIOCSIFFLAGS, since `ip` may not be installed.
const LOOPBACK_UP: &str = "import fcntl, socket, struct
fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1))";

fn visit(port_flags: &str) {
    if lacks(&["chromium"]) {
        return;
    }
    let bed = Bed::new();
    bed.write("server.py", SERVER);
    bed.write("page.html", include_str!("ports_page.html"));
    bed.write("visit.sh", VISIT);
    bed.write("up.py", LOOPBACK_UP);
    let visit = format!("sh -e visit.sh {port_flags}");
    // The browser can look nothing up. Where we can arrange it, it has no route out either.
    let report = bed.script(&match rustix::process::geteuid().is_root() {
        true => format!("unshare -n sh -ec 'python3 up.py; {visit}'"),
        false => visit,
    });
    let expected = json!({
        "address": "/",
        "cookie": "own=1",
        "subresource": "hello",
        "socket": "PING",
        "events": ["one", "two"],
        "otherFetch": "refused",
        "otherSocket": "refused",
    });
    assert_eq!(serde_json::from_str::<Value>(&report.ok()).unwrap(), expected);
    let (own, other) = (bed.seen("own"), bed.seen("other"));
    assert!(other.contains("GET /visited"), "{other}");
    assert!(!other.contains("/intruder") && !other.contains("/socket"), "{other}");
    assert!(!own.contains("pinfold_") && !other.contains("pinfold_"), "{own}{other}");
}

#[test]
fn a_page_works_in_chromium_and_cannot_reach_another_preview() {
    visit("");
}

#[test]
fn previews_on_one_address_stay_apart_in_chromium() {
    visit("--listen 127.0.0.1");
}
