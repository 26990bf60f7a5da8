"""`python -m zoo.train [--config FILE_OR_PRESET] [--any.field VALUE ...]`"""

from zoo.cli.errors import command
from zoo.cli.parse import parse
from zoo.cli.process import prepare_process
from zoo.config import RunConfig


@command
def main() -> None:
    config, chosen = parse(RunConfig, default_config="moe")
    prepare_process()
    if config.dry_run:
        from zoo.training.dry_run import plan

        print(plan(config, chosen))
        return
    from zoo.training.loop import train

    result = train(config, chosen)
    if result.signal is not None:
        raise SystemExit(128 + result.signal)
    if result.summary:
        print(result.summary)


if __name__ == "__main__":
    main()
