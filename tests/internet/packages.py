"""One package, `greet`, for each of pip, npm, apt and git, and a container image."""

import io
import json
import os
import subprocess
import tarfile
import zipfile
from base64 import b64encode
from hashlib import sha256, sha512

from common import DIR

OCI = "application/vnd.oci.image"
MANIFEST = f"{OCI}.manifest.v1+json"
GIT_ENV = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}


def tar(files: dict[str, str], compressed: bool = True) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz" if compressed else "w") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(text), 0o755
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def pypi() -> dict[str, bytes]:
    name, buffer = "greet-1-py3-none-any.whl", io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as wheel:
        wheel.writestr("greet.py", "print('from pip')\n")
        for file, text in {
            "METADATA": "Metadata-Version: 2.1\nName: greet\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }.items():
            wheel.writestr(f"greet-1.dist-info/{file}", text)
    link = f"../{name}#sha256={sha256(buffer.getvalue()).hexdigest()}"
    page = f'<!DOCTYPE html><a href="{link}">{name}</a>'
    return {"/pypi/greet/": page.encode(), f"/pypi/{name}": buffer.getvalue()}


NPM_PACKAGE = {"name": "greet", "version": "1.0.0"}
NPM_TARBALL = tar(
    {"package/package.json": json.dumps(NPM_PACKAGE), "package/index.js": "console.log('from npm')"}
)


def npm_document(registry: str) -> bytes:
    integrity = "sha512-" + b64encode(sha512(NPM_TARBALL).digest()).decode()
    version = {**NPM_PACKAGE, "dist": {"tarball": f"{registry}/greet.tgz", "integrity": integrity}}
    tags = {"latest": "1.0.0"}
    return json.dumps({"name": "greet", "dist-tags": tags, "versions": {"1.0.0": version}}).encode()


def apt() -> dict[str, bytes]:
    """`greet` adds a user, and `plain` is one file."""
    files, index = {}, ""
    scripts = {"postinst": "#!/bin/sh -e\nadduser --system --group --home /var/lib/greet greet\n"}
    for name, extra in ("greet", scripts), ("plain", {}):
        control = f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: none\n"
        control += "Description: none\n"
        deb = b"!<arch>\n"
        for member, data in {
            "debian-binary": b"2.0\n",
            "control.tar.gz": tar({"control": control, **extra}),
            "data.tar.gz": tar({f"./usr/bin/{name}": "#!/bin/sh\necho from apt\n"}),
        }.items():
            deb += f"{member:16}{0:<12}{0:<6}{0:<6}{644:<8}{len(data):<10}`\n".encode()
            deb += data + b"\n" * (len(data) % 2)
        files[f"/apt/{name}.deb"] = deb
        index += f"{control}Filename: {name}.deb\nSize: {len(deb)}\n"
        index += f"SHA256: {sha256(deb).hexdigest()}\n\n"
    return {**files, "/apt/Packages": index.encode()}


def registry() -> dict[str, bytes]:
    files = {"/v2/": b"{}"}

    def blob(kind: str, data: bytes) -> dict[str, object]:
        digest = f"sha256:{sha256(data).hexdigest()}"
        files[f"/v2/greet/blobs/{digest}"] = data
        return {"mediaType": f"{OCI}.{kind}", "digest": digest, "size": len(data)}

    layer = blob("layer.v1.tar", tar({"greeting": "from a registry"}, compressed=False))
    machine = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
    rootfs = {"type": "layers", "diff_ids": [layer["digest"]]}
    settings = json.dumps({"architecture": machine, "os": "linux", "rootfs": rootfs})
    config = blob("config.v1+json", settings.encode())
    manifest = {"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": [layer]}
    return {**files, "/v2/greet/manifests/latest": json.dumps(manifest).encode()}


def make_repository() -> None:
    script = """git init -q -b main greet; cd greet; echo from git >greeting; git add .
        git -c user.name=T -c user.email=t@web.test commit -qm Greet
        git config http.receivepack true"""
    subprocess.run(["sh", "-ec", script], cwd=DIR, env=GIT_ENV, check=True)


def git(request: dict[str, str], body: bytes) -> tuple[dict[str, str], bytes]:
    """The headers and the body of git's own answer to a CGI request."""
    env = {**GIT_ENV, **request, "GIT_PROJECT_ROOT": str(DIR), "GIT_HTTP_EXPORT_ALL": "1"}
    run = subprocess.run(
        ["git", "http-backend"], input=body, env=env, capture_output=True, check=False
    )
    head, _, reply = run.stdout.partition(b"\r\n\r\n")
    return dict(line.split(": ", 1) for line in head.decode().splitlines()), reply


FILES = {**pypi(), **apt(), **registry(), "/npm/greet.tgz": NPM_TARBALL}
