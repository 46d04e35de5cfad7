"""Zipped datasets, which are extracted once into the cache and then read as directories."""

import hashlib
import shutil
import stat
import zlib
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from sfodkit.errors import SfodkitError
from sfodkit.runtime.files import get_cache_directory, write_atomically
from sfodkit.runtime.logging import log, track_progress

MAX_MEMBERS = 1_000_000
MAX_PATH_DEPTH = 64
MAX_EXTRACTED_BYTES = 64 << 30
MAX_COMPRESSION_RATIO, RATIO_EXEMPT_BYTES = 100, 256 << 20
ZIP_SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06")
OTHER_SIGNATURES = (b"\x1f\x8b\x08", b"BZh", b"\xfd7zXZ\0", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf\x27\x1c", b"Rar!\x1a\x07")
TAR_SIGNATURE, TAR_SIGNATURE_OFFSET = b"ustar", 257
ARCHIVE_SUFFIXES = (".7z", ".bz2", ".gz", ".rar", ".tar", ".tbz2", ".tgz", ".txz", ".xz", ".zipx", ".zst")
ENCRYPTED_FLAG, UTF8_FLAG = 0x1, 0x800


def is_archive(path: Path, signatures: tuple[bytes, ...] = ZIP_SIGNATURES + OTHER_SIGNATURES) -> bool:
    """Return whether `path` is a tar archive or starts with one of `signatures`."""
    with path.open("rb") as file:
        header = file.read(512)
    return header.startswith(signatures) or header.startswith(TAR_SIGNATURE, TAR_SIGNATURE_OFFSET)


def is_unsupported_archive(path: Path) -> bool:
    """Return whether `path` needs manual extraction. Checkpoints and other zip-based file formats do not."""
    return is_archive(path) if path.suffix.lower() in ARCHIVE_SUFFIXES else is_archive(path, OTHER_SIGNATURES)


def extract_archive(path: Path) -> Path:
    """Return a directory in the cache with the files of a zip archive. Files that are already there are reused."""
    try:
        with ZipFile(path) as archive:
            members = _list_members(archive)
            _check_limits(list(members.values()), path.stat().st_size)
            index = ascii([(name.parts, member.CRC, member.file_size) for name, member in members.items()])
            digest = hashlib.sha256(index.encode()).hexdigest()[:16]
            directory = get_cache_directory("archives-v1") / digest / (path.stem.strip(".") or "archive")
            directory.mkdir(parents=True, exist_ok=True)
            if missing := {
                name: member for name, member in members.items() if not _is_extracted(directory / name, member)
            }:
                _check_free_space(directory, sum(member.file_size for member in missing.values()))
                log.info(f"Extracting {path} to {directory}")
                for name, member in track_progress(missing.items(), "Extracting", unit="file"):
                    _extract_member(archive, member, directory / name)
            return directory
    except (BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise SfodkitError(f"{path} is damaged or is not a zip archive ({error})") from error
    except ValueError as error:
        raise SfodkitError(f"{path}: {error}; if you trust the archive, extract it and give the directory") from error


def _list_members(archive: ZipFile) -> dict[PurePosixPath, ZipInfo]:
    """Return the members by relative path. Raises ValueError for a member that cannot be extracted safely."""
    if len(archive.infolist()) > MAX_MEMBERS:
        raise ValueError(f"it has {len(archive.infolist()):,} members, past the limit of {MAX_MEMBERS:,}")
    members: dict[PurePosixPath, ZipInfo] = {}
    for member in archive.infolist():
        name = PurePosixPath(_decode_name(member))
        if ".." in name.parts or name.is_absolute() or any(PureWindowsPath(part).drive for part in name.parts):
            raise ValueError(f"the member {name} would be written outside the output directory")
        if len(name.parts) > MAX_PATH_DEPTH:
            raise ValueError(f"a member is nested past the limit of {MAX_PATH_DEPTH} directories")
        if stat.S_ISLNK(member.external_attr >> 16):
            raise ValueError(f"the member {name} is a symbolic link")
        if member.flag_bits & ENCRYPTED_FLAG:
            raise ValueError(f"the member {name} is encrypted")
        if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
            raise ValueError(f"the member {name} uses compression method {member.compress_type}, expected deflate")
        if members.setdefault(name, member).CRC != member.CRC:
            raise ValueError(f"it has two different members named {name}")
    return members


def _decode_name(member: ZipInfo) -> str:
    """Return the member's POSIX name. macOS writes UTF-8 without UTF8_FLAG, and PowerShell writes backslashes."""
    name = member.filename
    if not member.flag_bits & UTF8_FLAG:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")


def _is_directory(member: ZipInfo) -> bool:
    return member.filename.endswith(("/", "\\"))


def _check_limits(members: list[ZipInfo], archive_bytes: int) -> None:
    """Check the total size of `members`. The declared sizes are reliable, since `zipfile` never reads past them."""
    total_bytes = sum(member.file_size for member in members)
    if total_bytes > MAX_EXTRACTED_BYTES:
        raise ValueError(f"it expands to {total_bytes:,} bytes, past the limit of {MAX_EXTRACTED_BYTES >> 30} GiB")
    if total_bytes > max(RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * archive_bytes):
        raise ValueError(
            f"it expands to {total_bytes:,} bytes, past the limit of {MAX_COMPRESSION_RATIO} times its size"
        )


def _check_free_space(directory: Path, required_bytes: int) -> None:
    if required_bytes > (free_bytes := shutil.disk_usage(directory).free):
        raise SfodkitError(
            f"extraction to {directory} needs {required_bytes:,} bytes, but {free_bytes:,} are free; point "
            "SFODKIT_CACHE at a larger disk"
        )


def _is_extracted(path: Path, member: ZipInfo) -> bool:
    return path.is_dir() if _is_directory(member) else path.is_file() and path.stat().st_size == member.file_size


def _extract_member(archive: ZipFile, member: ZipInfo, destination: Path) -> None:
    if _is_directory(member):
        destination.mkdir(parents=True, exist_ok=True)
        return
    with write_atomically(destination, sync=False) as temporary_path, temporary_path.open("wb") as output:  # noqa: SIM117
        with archive.open(member) as source:
            shutil.copyfileobj(source, output)
