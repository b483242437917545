//! Ordinary programs and protocols work through the gateway, with no proxy variable.

use crate::bed::{lacks, wait_until};
use crate::site::Site;

#[test]
#[ignore = "needs tests/internet/run"]
fn curl_node_a_lookup_and_a_server_that_speaks_first() {
    if lacks(&["node"]) {
        return;
    }
    let site = Site::with_box("--allow $WEB --allow $SIX");
    let script = r#"env | grep -i proxy || true
        get https://$WEB
        node -e 'fetch("http://" + process.env.WEB).then(r => r.text()).then(t => console.log(t.trim()))'
        getent hosts $WEB | wc -l
        probe talk $WEB 25 '' 'HELO me\r\n' QUIT
        probe talk $WEB 7 ping '\x00pong'
        get https://$SIX"#;
    let (web, six) = (site.hello("web"), site.hello("six"));
    let expected = format!("{web}\n{web}\n1\n220 ready\nHELO me\nQUIT\nping\n\0pong\n{six}");
    assert_eq!(site.inside(script).ok(), expected);
    // 6 is a name that does not exist, where a dropped query would have timed out.
    site.denied("get https://$OTHER", "no rule allows it").exits(6);
}

#[test]
#[ignore = "needs tests/internet/run"]
fn events_and_websockets_pass() {
    let site = Site::with_box("--allow $WEB -e TOKEN=not-a-secret");
    site.start_in("box", "probe fetch http://$WEB/events").until("data: not-a-secret\n\n");
    for port in [80, 443] {
        let messages = site.inside(&format!("probe websocket $WEB {port}")).ok();
        assert_eq!(messages, "not-a-secret\nnot-a-secret\necho");
    }
}

#[test]
#[ignore = "needs tests/internet/run"]
fn a_hundred_downloads_that_end_in_a_close_are_whole() {
    let site = Site::with_box("--allow $WEB");
    let script = "get \"http://$WEB/closing/300001?[1-100]\" -o 'got-#1'
        yes 0123456 | head -c 300001 >want
        sha256sum want got-* | cut -c-64 | uniq -c | awk '{ print $1 }'";
    assert_eq!(site.inside(script).ok(), "101");
}

#[test]
#[ignore = "needs tests/internet/run"]
fn a_reset_is_passed_on() {
    let site = Site::with_box("--allow $WEB");
    site.denied("probe fetch http://$WEB/cut/1000", "ConnectionResetError");
}

#[test]
#[ignore = "needs tests/internet/run"]
fn each_direction_closes_on_its_own() {
    let site = Site::with_box("--allow $WEB");
    let hash = site.inside("probe half_close $WEB").ok();
    wait_until("the server has it all", || !site.seen(&format!("heard {hash}")).is_empty());
}

#[test]
#[ignore = "needs tests/internet/run"]
fn only_a_secrets_host_is_intercepted() {
    let site = Site::with_box("--allow $OTHER --secret TOKEN@$WEB");
    site.host("cp $INTERNET/public.pem .").ok();
    let get = "get --capath /none --cacert /work/public.pem";
    assert_eq!(site.inside(&format!("{get} https://$OTHER")).ok(), site.hello("other"));
    site.inside(&format!("{get} https://$WEB")).exits(60);
    wait_until("it is logged", || site.ok("audit box").contains("refused pinfold's TLS"));
    site.inside("get https://$OTHER; get https://$WEB").ok();
}

#[test]
#[ignore = "needs tests/internet/run"]
fn pip_npm_and_git_fetch_from_an_allowed_host() {
    if lacks(&["pip3", "npm", "git"]) {
        return;
    }
    // Node has its own list of authorities, which lacks the test's.
    let trust = "-e NODE_EXTRA_CA_CERTS=/etc/ssl/certs/ca-certificates.crt";
    let site = Site::with_box(&format!("--allow $WEB {trust}"));
    let script = "pip3 install -q -i https://$WEB/pypi greet; python3 -m greet
        npm install -s --registry https://$WEB/npm greet; node -r greet -e 0
        git clone -q https://$WEB/git/greet; cat greet/greeting";
    assert_eq!(site.inside(script).ok(), "from pip\nfrom npm\nfrom git");
}

#[test]
#[ignore = "needs tests/internet/run"]
fn apt_installs_a_package_that_adds_a_user_or_the_error_names_the_fix() {
    let Some(site) = Site::with_debian() else { return };
    site.create("box", "--image debian --allow $WEB");
    let source = "echo deb [trusted=yes] http://$WEB/apt ./ >/etc/apt/sources.list";
    let install = format!("{source}; apt-get update --error-on=any; apt-get install -y greet");
    if site.host("pinfold run --need many-users -- true").status != 0 {
        site.denied(&install, "usermod --add-subuids");
        return;
    }
    site.inside(&install).ok();
    let script = "chown greet /srv; stat -c %U /var/lib/greet /srv; sudo -u greet greet";
    assert_eq!(site.inside(script).ok(), "greet\ngreet\nfrom apt");
}

#[test]
#[ignore = "needs tests/internet/run"]
fn uploads_pass_whole_and_the_next_request_is_still_read() {
    let site = Site::with_box("--allow $WEB");
    let script = "head -c 5000001 /dev/urandom >file; sha256sum <file; get -T file http://$WEB/sum
        cat file | get -T - http://$WEB/sum --next -H \"Host: $OTHER\" http://$WEB";
    let sums = site.denied(script, "no rule allows it").stdout;
    assert_eq!(sums, sums.split_inclusive('\n').next().unwrap().repeat(3));
    site.assert_unseen(&site.name("other"));
}
