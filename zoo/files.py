"""Where `zoo` keeps its caches, and how it replaces a file."""

import os
from pathlib import Path

import platformdirs


def cache_dir() -> Path:
    return Path(os.environ.get("ZOO_CACHE_DIR") or platformdirs.user_cache_dir("zoo")).expanduser()


def write_atomically(path: Path, text: str) -> None:
    """Whenever the process or the machine stops, `path` holds either its old text or all of the new."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)
