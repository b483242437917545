//! Changing the policy of a sandbox that exists.

use crate::site::Site;

#[test]
#[ignore = "needs tests/internet/run"]
fn a_sandbox_with_no_network_gets_one_and_loses_it() {
    let site = Site::with_box("");
    site.denied("get https://$WEB", "its sandbox has none");
    site.ok("net box --allow $WEB");
    assert_eq!(site.inside("get https://$WEB").ok(), site.hello("web"));
    site.ok("net box --net public");
    assert_eq!(site.inside("get https://$FAR").ok(), site.hello("far"));
    site.ok("net box --net none");
    site.denied("get https://$WEB/$MARK-late", "no rule allows it");
    site.denied("get http://198.51.100.10/$MARK-late", "no rule allows this address");
    site.assert_unseen(&format!("{}-late", site.mark));
}

#[test]
#[ignore = "needs tests/internet/run"]
fn a_change_cuts_the_connections_that_it_forbids_and_no_others() {
    for (flags, change) in [
        ("--allow $FAR", "--remove $FAR"),
        ("--allow $FAR", "--deny 198.51.100.0/24"),
        ("--net public", "--deny $FAR"),
        ("--secret TOKEN@$FAR", "--deny $FAR"),
    ] {
        let site = Site::with_box(&format!("--allow $WEB {flags}"));
        let download = |host| {
            site.start_in("box", &format!("get -N https://{host}/endless/16")).until("0123456")
        };
        let (doomed, mut spared) = (download("$FAR"), download("$WEB"));
        site.ok(&format!("net box {change}"));
        doomed.wait().exits(56);
        site.inside("get https://$WEB").ok();
        assert!(!spared.has_ended(), "{change}");
    }
}

#[test]
#[ignore = "needs tests/internet/run"]
fn a_change_lasts_through_a_stop_and_into_a_fork() {
    let site = Site::with_box("--allow $OTHER");
    site.ok("net box --allow $WEB --remove $OTHER");
    site.host("pinfold stop box; pinfold net box --allow $FAR; pinfold start box").ok();
    let fork = site.ok("fork box");
    let check = "get https://$WEB; get https://$FAR; ! get https://$OTHER";
    let expected = format!("{}\n{}", site.hello("web"), site.hello("far"));
    for sandbox in ["box", &fork] {
        assert_eq!(site.start_in(sandbox, check).wait().ok(), expected);
    }
    site.ok("net box --net none");
    assert_eq!(site.start_in(&fork, check).wait().ok(), expected);
    site.assert_unseen(&site.name("other"));
}
