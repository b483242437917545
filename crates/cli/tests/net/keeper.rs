//! The keeper is killed.

use rustix::process::Signal;

use crate::bed::wait_until;
use crate::secrets::AUTH;
use crate::site::Site;

const KEEPER: &str = "pinfold-keeper";

pub(crate) fn kill_keeper(site: &Site) {
    assert!(site.bed.traces.signal(KEEPER, Signal::KILL));
    wait_until("the keeper is dead", || !site.bed.traces.has_process(KEEPER));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn the_network_closes_and_the_next_call_restores_it() {
    let site = Site::with_box("--allow $OTHER");
    site.ok("net box --allow $WEB --remove $OTHER");
    // It waits for a file, since any call of ours would bring the keeper back.
    let script = "address=$(getent ahostsv4 $WEB | awk '{ print $1; exit }'); echo ready
        until [ -e /work/dead ]; do sleep 0.05; done
        for host in $WEB $address 203.0.113.10; do
            if get -H \"Host: $WEB\" http://$host/$MARK-closed; then exit 1; fi
        done; echo closed
        until [ -e /work/back ]; do sleep 0.05; done
        get --resolve $WEB:443:$address https://$WEB";
    let waiting = site.start_in("box", script).until("ready");
    kill_keeper(&site);
    site.bed.write("dead", "");
    let waiting = waiting.until("closed");
    site.ok("ls");
    site.bed.write("back", "");
    assert!(waiting.wait().ok().ends_with(&site.hello("web")));
    site.denied("get https://$OTHER", "no rule allows it");
    site.assert_unseen(&format!("{}-closed", site.mark));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn a_download_in_flight_fails() {
    let site = Site::with_box("--allow $OTHER --secret TOKEN@$WEB");
    let downloads = ["http://$OTHER", "https://$OTHER", "https://$WEB"].map(|origin| {
        site.start_in("box", &format!("get -N {origin}/endless/16")).until("0123456")
    });
    kill_keeper(&site);
    for download in downloads {
        download.wait().exits(56);
    }
}

#[test]
#[ignore = "needs tests/internet/run"]
fn a_lost_secret_is_named_and_given_again() {
    let site = Site::with_box("--secret TOKEN@$WEB");
    let get = format!("get {AUTH} https://$WEB/private");
    kill_keeper(&site);
    let notice = site.host("pinfold ls").exits(0).stderr;
    let command = notice.split('`').find(|it| it.starts_with("pinfold secret")).expect(&notice);
    assert!(command.ends_with(" TOKEN"), "{notice}");
    site.denied(&get, "the secret TOKEN is no longer in memory");
    site.assert_unseen(&format!("http {}", site.mark));
    assert_eq!(site.inside("get https://$WEB").ok(), site.hello("web"));
    site.host(command).ok();
    assert_eq!(site.inside(&get).ok(), site.hello("web"));
}
