"""Packs the folder of `contents.py` as a tarball, a deb and an rpm."""

import gzip
import hashlib
import os
import shutil
import tarfile
from email.utils import formatdate
from pathlib import Path
from string import Template

from inputs import GLIBC
from tools import HERE, NAME, VERSION, Architecture, run, source_date, write

SUMMARY = "Prometheus exporter for every accelerator in a machine"
DESCRIPTION = """For each GPU or other accelerator, it says whether the device is well, why it
is slow, and who is wasting it. It has its own Python."""
# No address receives mail for the project.
MAINTAINER = f"The {NAME} project <{NAME}@example.invalid>"


def tarball(folder: Path, architecture: Architecture, scratch: Path) -> Path:
    def as_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid = member.gid = 0
        member.uname = member.gname = "root"
        member.mtime = source_date()
        return member

    name = f"{NAME}-{VERSION}.linux-{architecture.debian}"
    file = scratch / f"{name}.tar.gz"
    with gzip.GzipFile(file, "wb", 6, mtime=0) as packed, tarfile.open(fileobj=packed, mode="w") as archive:
        archive.add(folder, name, filter=as_root)
    return file


def deb(folder: Path, architecture: Architecture, scratch: Path) -> Path:
    root = _system_tree(folder, scratch / "deb")
    (root / "usr/share/zsh/site-functions").rename(root / "usr/share/zsh/vendor-completions")
    fields = {"architecture": architecture.debian, "date": formatdate(source_date())}
    write(root / "usr/share/lintian/overrides" / NAME, _filled("deb/lintian-overrides"))
    write(root / "usr/share/doc" / NAME / "copyright", _filled("deb/copyright"))
    changelog = gzip.compress(_filled("deb/changelog", **fields).encode(), mtime=0)
    (root / "usr/share/doc" / NAME / "changelog.Debian.gz").write_bytes(changelog)
    files = sorted(file for file in root.rglob("*") if file.is_file() and not file.is_symlink())
    sums = (f"{hashlib.md5(file.read_bytes()).hexdigest()}  {file.relative_to(root)}\n" for file in files)
    write(root / "DEBIAN/md5sums", "".join(sums))
    kibibytes = sum(-(-file.stat().st_size // 1024) for file in files)
    control = _filled("deb/control", size=kibibytes, description=DESCRIPTION.replace("\n", "\n "), **fields)
    write(root / "DEBIAN/control", control)
    for script in ("postinst", "prerm", "postrm"):
        write(root / "DEBIAN" / script, _filled(f"deb/{script}"), 0o755)
    _set_dates(root)
    file = scratch / f"{NAME}_{VERSION}-1_{architecture.debian}.deb"
    run("dpkg-deb", "--root-owner-group", "-Zxz", "-z3", "--build", root, file, env=_dated())
    return file


def rpm(folder: Path, architecture: Architecture, scratch: Path) -> Path:
    root = _system_tree(folder, scratch / "rpm")
    _set_dates(root)
    weekday, day, month, year = formatdate(source_date()).replace(",", "").split()[:4]
    spec = _filled("rpm/spec", root=root, description=DESCRIPTION, date=f"{weekday} {month} {day} {year}")
    write(scratch / f"{NAME}.spec", spec)
    flags = f"--target={architecture.machine}-linux", f"--define=_topdir {scratch}/rpmbuild"
    run("rpmbuild", "-bb", *flags, f"--define=_dbpath {scratch}/db", scratch / f"{NAME}.spec", env=_dated())
    (file,) = scratch.glob("rpmbuild/RPMS/*/*.rpm")
    return file


FORMATS = {"tar": tarball, "deb": deb, "rpm": rpm}
PROGRAMS = {"deb": "dpkg-deb", "rpm": "rpmbuild"}


def _system_tree(folder: Path, root: Path) -> Path:
    """The files at their places in /usr. There is none in /etc, so an upgrade has no configuration to merge."""
    usr = root / "usr"
    shutil.copytree(folder, usr / "lib" / NAME, symlinks=True)
    (usr / "lib" / NAME / "share").rename(usr / "share")
    (usr / "bin").mkdir()
    (usr / "bin" / NAME).symlink_to(f"../lib/{NAME}/bin/{NAME}")
    given = usr / "share" / NAME / "deploy/systemd"
    for unit in [*given.glob("*.service"), *given.glob("*.timer")]:
        write(
            usr / "lib/systemd/system" / unit.name, unit.read_text().replace(f"/opt/{NAME}/bin/", "/usr/bin/")
        )
        unit.unlink()
    write(usr / "lib/sysusers.d" / f"{NAME}.conf", (given / "groups.sysusers").read_text())
    return root


def _filled(name: str, **fields: object) -> str:
    """A template's fields are written `@@name`, since shell scripts and spec files use `$` and `%` themselves."""

    class Text(Template):
        delimiter = "@@"

    script = (HERE / "replace-earlier-unit.sh").read_text().strip()
    common = {
        "version": VERSION,
        "summary": SUMMARY,
        "maintainer": MAINTAINER,
        "glibc": ".".join(map(str, GLIBC)),
        "replace_earlier_unit": script.replace("%", "%%") if name.startswith("rpm/") else script,
    }
    return Text((HERE / name).read_text()).substitute(common | fields)


def _set_dates(root: Path) -> None:
    for path in (root, *root.rglob("*")):
        os.utime(path, (source_date(), source_date()), follow_symlinks=False)


def _dated() -> dict[str, str]:
    return os.environ | {"SOURCE_DATE_EPOCH": str(source_date())}
