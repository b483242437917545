//! A patch, given to `git apply`, makes the sandbox's tree. So does an apply.

use fastrand::Rng;
use futures_util::TryStreamExt;

use super::git::needs_git;
use super::{Project, SURVEY};
use crate::{Bed, Case, Checked, Probe, cases, ensure, same};

pub(in crate::cases) const CASES: &[Case] = cases![
    git_takes_a_patch_of_odd_files[Diff, MountCow],
    binary_and_large_files_are_only_named[Diff, MountCow],
    random_work_comes_back_whole[Diff, MountCow],
];

/// Like [`SURVEY`], for what git keeps.
const GIT_SURVEY: &str = "find . -type l -printf '%p %l\\n' -o -type f -exec cksum {} + -perm -100 -print | LC_ALL=C sort";

impl Project<'_> {
    async fn patch(&self, path: &str) -> Checked<Vec<u8>> {
        Ok(self.sandbox.patch(path).await?.try_collect::<Vec<_>>().await?.concat())
    }

    /// Fails unless the patch turns a copy of the host's tree into the sandbox's.
    async fn patch_agrees(&self) -> Checked {
        self.bed.file("patch", self.patch("/w").await?, 0o644)?;
        // Git knows no empty directory, and one can be in its way.
        let script = "rm -rf ../copy; cp -a . ../copy; cd ../copy
            find . -mindepth 1 -type d -empty -delete; [ ! -s ../patch ] || git apply ../patch";
        same(self.host(&format!("{script}; {GIT_SURVEY}"))?, self.sandbox.sh(GIT_SURVEY).await?)
    }
}

async fn git_takes_a_patch_of_odd_files(bed: &Bed) -> Checked {
    needs_git(bed)?;
    let files = r#"mkdir to-file; touch 'was empty' 'gone empty' to-file/f; ln -s a link; ln -s a from-link
        printf 'a\r\nb\r\n' >crlf; printf a >unended; printf '\0' >binary-mode
        seq 100 | tee long emptied 'a mode' to-link to-dir >/dev/null"#;
    let project = Project::new(bed, files).await?;
    let script = r#"echo x >'was empty'; rm -r 'gone empty' to-* from-link; touch 'new empty' to-file
        ln -sf b link; echo a >from-link; ln -s long to-link; mkdir to-dir; echo x >to-dir/f
        printf 'a\r\nc\rd\r\n' >crlf; printf 'a\n\377\376' >unended; : >emptied
        chmod +x 'a mode' binary-mode; sed -i '1d; 50s/^/-- /; 57d; $a\\\\' long
        echo x | tee "$(printf 'tab\t"\\\n\377\033')" 'end ' é"#;
    project.sandbox.sh(script).await?;
    project.patch_agrees().await?;

    let patch = project.patch("/w").await?;
    project.sandbox.sh("mkdir -p .git a/.Git; touch .git/f a/.Git/f").await?;
    ensure!(project.patch("/w").await? == patch, "`.git` is in the patch");
    let narrow =
        "diff --git a/f b/f\nnew file mode 100644\n--- /dev/null\n+++ b/f\n@@ -0,0 +1 @@\n+x\n";
    same(project.patch("/w/to-dir/f").await?, narrow.as_bytes())
}

async fn binary_and_large_files_are_only_named(bed: &Bed) -> Checked {
    let project = Project::new(bed, "echo text >binary").await?;
    project.sandbox.sh("printf '\\0' >binary; yes 0123456789 | head -c 9000000 >large").await?;
    let expected = "diff --git a/binary b/binary\nBinary files a/binary and b/binary differ\n\
        diff --git a/large b/large\nnew file mode 100644\nBinary files /dev/null and b/large differ\n";
    same(String::from_utf8(project.patch("/w").await?)?, expected)
}

/// Shell commands on so few paths that they keep meeting. Any may fail.
fn random_work(rng: &mut Rng, count: usize) -> String {
    let path = |rng: &mut Rng| {
        let names: Vec<_> =
            (0..rng.usize(1..4)).map(|_| ["a", "b", "c d"][rng.usize(..3)]).collect();
        format!("'{}'", names.join("/"))
    };
    let command = |_| {
        let (to, from) = (path(rng), path(rng));
        let line = |_| ["1\\n", "2\\n", "3\\n", "\\n", "4\\r\\n", "\\377"][rng.usize(..6)];
        let text: String = (0..count).map(line).collect();
        let text = &text[..if rng.u8(..8) == 0 { 0 } else { text.len() }];
        match rng.u8(..11) {
            0 | 1 => format!("mkdir -p {to}; rm -r {to}; printf '{text}' >{to}"),
            2 => format!("printf '{text}' >>{to}"),
            3 => format!("sed -i '{}d; {}s/^/x/' {to}", rng.u8(1..30), rng.u8(1..30)),
            4 => format!("rm -r {to}"),
            5 => format!("rm {to}; mkdir -p {to}"),
            6 => format!("mv -T {from} {to}"),
            7 => format!("rm -r {to}; ln -s /nowhere/{} {to}", rng.u8(..3)),
            8 => format!("chmod {} {to}", ["700", "755", "775"][rng.usize(..3)]),
            9 => format!("cp -rT {from} {to}"),
            _ => format!("touch {to}"),
        }
    };
    let commands: Vec<_> = (0..count).map(command).collect();
    format!("set +e; {{ {}; }} 2>/dev/null; true", commands.join("; "))
}

async fn random_work_comes_back_whole(bed: &Bed) -> Checked {
    needs_git(bed)?;
    for seed in 0..4 {
        let mut rng = Rng::with_seed(seed);
        let project =
            Project::new(bed, &format!("rm -rf *; {}", random_work(&mut rng, 40))).await?;
        for round in 0..4 {
            project.sandbox.sh(&random_work(&mut rng, 20)).await?;
            let wanted = project.sandbox.sh(SURVEY).await?;
            project.patch_agrees().await?;
            project.apply().await?;
            same((seed, round, project.host(SURVEY)?), (seed, round, wanted))?;
            project.agrees().await?;
        }
        project.sandbox.destroy().await?;
    }
    Ok(())
}
