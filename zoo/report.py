"""`python -m zoo.report RUN_FOLDER ... [--out FILE]`"""

from dataclasses import dataclass
from pathlib import Path

from zoo.cli.errors import command
from zoo.cli.parse import parse
from zoo.config.section import Section


@dataclass(frozen=True)
class ReportConfig(Section):
    """Write one self-contained page on a run's loss, speed and experts, or on several runs overlaid."""

    run_folders: tuple[str, ...]
    """The runs, finished or in progress."""
    out: str | None = None
    """The page to write; null is report.html, in the run's folder or, for several runs, in the current one."""

    def validate(self) -> None:
        # The suffix also keeps a slip from overwriting a run's own files.
        self.require(self.out is None or self.out.lower().endswith((".html", ".htm")), "out", "name a .html file")


@command
def main() -> None:
    config, _ = parse(ReportConfig, positional="run_folders")
    from zoo.reporting import write_report  # after parsing, so that --help does not wait for it

    folders = [Path(folder).expanduser() for folder in config.run_folders]
    out = Path(config.out).expanduser() if config.out else (folders[0] if len(folders) == 1 else Path()) / "report.html"
    write_report(folders, out)
    print(out)


if __name__ == "__main__":
    main()
