//! The same Dockerfile must give the same image. These keep to what Docker 20.10 knows.

use crate::pair::Pair;

const BASE: &str = r#"ARG GLOBAL=global
FROM scratch AS base
COPY busybox /bin/
RUN ["/bin/busybox", "sh", "-c", "busybox ln -s busybox /bin/sh; mkdir -p /etc /tmp; chmod 1777 /tmp"]
RUN echo root:x:0:0::/root: >/etc/passwd; echo app:x:70:80::/home/app: >>/etc/passwd; \
    echo ops:x:90:app >/etc/group
"#;

const CONTEXT: &str = "umask 022; mkdir -p src/sub/deep src/empty src/skip; cd src
    echo a >a.txt; echo b >b.md; echo c >sub/c.txt; echo d >sub/deep/d.txt; echo e >'é f'; echo g >.hidden
    echo h >skip/h; echo i >skip/keep; chmod 750 sub; chmod 4755 b.md; chmod 555 sub/deep
    ln -s a.txt link; ln -s sub dirlink; ln -s /nowhere dangling; ln sub/c.txt sub/twin; cd ..
    tar -czf packed.tgz --owner 7 --group 8 -C src ./sub ./link; gzip -n <src/a.txt >plain.gz
    chmod 755 src/sub/deep; printf 'src/skip\\n!src/skip/keep\\n**/d.*\\n' >.dockerignore";

#[track_caller]
fn compare(steps: &str, flags: &str) {
    let pair = Pair::new();
    pair.bed.script(CONTEXT).ok();
    pair.bed.write("Dockerfile", format!("{BASE}{steps}\n"));
    pair.docker(&format!("build --network none {flags} -t {} .", pair.name));
    let id = pair.bed.ok(&format!("build {flags} -t {} .", pair.name));
    pair.assert_same_tree();
    pair.assert_same_settings(&id);
}

#[test]
#[ignore = "needs Docker: scripts/test docker"]
fn copy_and_add_give_the_same_files() {
    let steps = r#"RUN mkdir -p /o/real /tree/sub; ln -s real /o/alias; ln -s real/through /o/pointer; chown 3 /tree /tree/sub
        COPY src /tree
        COPY src/sub /fresh/deep
        WORKDIR /o
        COPY src/a.txt renamed
        COPY src/link real
        COPY src/a.txt pointer
        COPY src/dirlink followed
        COPY src/*.md src/s?b alias/
        COPY src/[a-b].* .
        COPY ["src/é f", "../with space/"]
        COPY --chown=app:ops src/sub /owned/by/name
        COPY --chown=app src/a.txt /owned/user/
        COPY --chown=5 src/link /owned/number
        COPY --chmod=750 src/sub /tree/empty/
        ADD packed.tgz plain.gz /added/
        ADD src/sub /added/plain
        COPY packed.tgz /added/"#;
    compare(steps, "");
}

#[test]
#[ignore = "needs Docker: scripts/test docker"]
fn run_and_stages_give_the_same_files() {
    let steps = r#"FROM base AS maker
        COPY src /src
        RUN cd /src; chown -R app:ops sub; chmod u+s a.txt; ln a.txt hard; rm b.md
        RUN rm -r /src/skip; mkdir /src/skip; mkfifo /pipe; touch /src/skip/new; mv /src/empty /src/moved
        FROM maker AS unneeded
        RUN false
        FROM maker AS wanted
        COPY --from=maker /src /copied
        COPY --from=1 /src/*.txt /src/link /some/
        COPY --from=maker --chown=1:2 /src/dirlink /owned
        USER app
        WORKDIR /home/app/work
        RUN echo $(id) $HOME $PWD $(umask) >who
        FROM base"#;
    compare(steps, "--target wanted");
}

#[test]
#[ignore = "needs Docker: scripts/test docker"]
fn variables_and_settings_are_the_same() {
    let steps = r#"ARG A=default B=kept
        ENV C=$A D="two  words" E='$A' F=a\ b G=${NONE:-"x y"}${A:+set} H=$GLOBAL
        ENV C=new I=$C
        ENV J  old   form "$B"
        CMD ["inherited"]
        ONBUILD ENV TRIGGERED=yes
        FROM base
        ARG GLOBAL
        ARG TARGETARCH
        ARG C=argument
        RUN env | grep -vE '^(HOSTNAME|SHLVL)=' | sort >/env
        LABEL "a.b"="c d" e=$GLOBAL \
        # a comment
            f=
        MAINTAINER Some One <one@example.com>
        EXPOSE 80 53/UDP 7000-7002
        VOLUME ["/v1", "/v2"]
        RUN mkdir /v1 /v2
        STOPSIGNAL 9
        HEALTHCHECK --interval=1m30s --start-period=500ms --retries=2 CMD test -e /env
        SHELL ["/bin/sh", "-eu", "-c"]
        ENTRYPOINT echo "$C"
        WORKDIR /a/../b
        WORKDIR ${GLOBAL}/
        ONBUILD COPY --chown=1 . /app
        USER 70:90"#;
    compare(steps, "--build-arg A=given --build-arg http_proxy=http://127.0.0.1:1 --label g=h");
}

#[test]
#[ignore = "needs Docker: scripts/test docker"]
fn mounts_show_the_same_files_and_leave_none() {
    // Docker 20.10 leaves behind the mount points that it makes.
    let steps = r#"FROM base
        RUN mkdir /in /other /cache
        RUN --mount=source=src,target=/in --mount=source=src/a.txt,target=/file \
            --mount=from=base,source=/etc,target=/other,rw --mount=type=tmpfs,target=/tmp \
            cp -a /in /copy && cp -a /file /copy/file && touch /other/new /tmp/gone && cp -a /other /copy
        RUN --mount=type=cache,target=/cache,uid=70,gid=90,mode=0750 stat -c '%a %u:%g' /cache >/owner
        RUN --mount=type=cache,target=/cache echo kept >/cache/file
        RUN --mount=type=cache,id=/cache,target=/tmp,ro cp /tmp/file /kept && ! touch /tmp/new"#;
    compare(steps, "");
}
