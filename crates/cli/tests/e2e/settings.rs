//! Flags, then `PINFOLD_*`, then `config.toml`.

use crate::bed::Bed;

const CONFIG: &str = "../home/config.toml";

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let bed = Bed::new();
    bed.write(CONFIG, "provider = 'from-file'");
    bed.call("run -- true").fails_with("from-file");
    bed.script("PINFOLD_PROVIDER= pinfold run -- true").fails_with("from-file");
    bed.script("PINFOLD_PROVIDER=from-env pinfold run -- true").fails_with("from-env");
    bed.script("PINFOLD_PROVIDER=from-env pinfold run --provider native -- true").ok();
}

#[test]
fn the_file_is_read_as_people_save_it() {
    let bed = Bed::new();
    let has_cgroups = bed.has_cgroups();
    for config in [
        "memory = '64m'\npids = 50\n",
        "\u{feff}# limits\r\nmemory = \"64 MiB\"\r\n\r\npids = \"50\"",
        "MEMORY = ' 64M '\nPids = 50\nProvider = 'Native'\nimage = 'host'\n",
    ] {
        bed.write(CONFIG, config);
        if has_cgroups {
            let limits = bed.json("create --json")["limits"].take();
            assert!(limits["memory"]["value"] == 64 << 20 && limits["pids"]["value"] == 50);
        } else {
            bed.call("create").fails_with("-limit`");
        }
    }
}

#[test]
fn a_bad_setting_is_traced_to_its_source() {
    let bed = Bed::new();
    bed.script("PINFOLD_MEMORY=lots pinfold run -- true").fails_with("PINFOLD_MEMORY");
    bed.script("PINFOLD_MEMORY=512 pinfold run -- true").fails_with("PINFOLD_MEMORY");
    for (config, complaint) in [
        ("memroy = '1g'", "`memory`"),
        ("\nmemory = 1g", "line 2"),
        ("memory = 'lots'", "lots"),
        ("memory = 512", "too small"),
        ("pids = 1.5", "1.5"),
        ("pids = 0", "process limit"),
        ("pids = [1]", "pids"),
        ("pids = 5\nPIDS = 6", "twice"),
    ] {
        bed.write(CONFIG, config);
        bed.call("run -- true").fails_with(complaint).complains("config.toml");
    }
    bed.traces.assert_none();
}

#[test]
fn only_the_users_own_file_is_read() {
    let bed = Bed::new();
    for planted in ["config.toml", "pinfold.toml", "pinfold/config.toml"] {
        bed.write(planted, "provider = 'planted'");
    }
    bed.ok("run -- true");
    bed.write("../home/.config/pinfold/config.toml", "provider = 'own'");
    for xdg in ["", "."] {
        let line = format!("unset PINFOLD_HOME; XDG_CONFIG_HOME={xdg} pinfold run -- true");
        bed.script(&line).fails_with("`own`");
    }
}
