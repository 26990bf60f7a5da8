"""Finding the file that `--config` names."""

from pathlib import Path

from zoo.config_file import suggest
from zoo.errors import ZooError

PACKAGE = Path(__file__).parent.parent


def presets() -> dict[str, Path]:
    """The shipped configs by name. A wheel holds them in the package, a checkout beside it."""
    folder = PACKAGE / "presets" if (PACKAGE / "presets").is_dir() else PACKAGE.parent / "configs"
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in sorted(folder.rglob("*.yaml"))}


def find_config(name: str) -> Path:
    """The file of that name, else the preset."""
    path, known = Path(name).expanduser(), presets()
    if path.exists() and not path.is_dir():
        return path
    if name not in known:
        hint = suggest(path.stem, known)
        raise ZooError(f"--config {name!r} is no file or preset: {hint}give a YAML file or one of {', '.join(known)}")
    return known[name]
