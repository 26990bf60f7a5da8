"""Compare `zoo` with its peers, side by side, and write the results that the docs are drawn from.

    python benchmarks/compare.py layer step recipe growth --transformers PEERS/bin/python --levanter LEVANTER/bin/python

Every side runs in its own process on all the cores, from the same weights and inputs, in alternating rounds.
"""

import argparse
import json
import sys
from pathlib import Path

from growth import measure_growth
from layer import compare_layer
from recipe import compare_recipes
from training import compare_steps

from zoo.benchmarking.layer import describe_machine
from zoo.cli.process import keep_freed_memory

RESULTS = Path(__file__).parent.parent / "docs" / "results"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comparisons", nargs="+", choices=["layer", "step", "recipe", "growth"])
    parser.add_argument("--transformers", default=sys.executable, help="a Python that has torch and transformers")
    parser.add_argument("--levanter", help="a Python that has marin-levanter, which pins a JAX of its own")
    parser.add_argument("--text", help="the recipe's text; by default the built-in corpus")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the JSON files")
    args = parser.parse_args()
    pythons = {"zoo": sys.executable, "transformers": args.transformers} | (
        {"levanter": args.levanter} if args.levanter else {}
    )
    machine = describe_machine()
    for name in args.comparisons:
        match name:
            case "layer":
                results = {"rounds": args.rounds} | compare_layer(pythons, args.rounds)
            case "step":
                results = {"rounds": args.rounds} | compare_steps(args.transformers, args.rounds)
            case "recipe":
                results = compare_recipes(args.transformers, args.text)
            case _:
                keep_freed_memory()  # as `zoo.train` does
                results = measure_growth()
        path = args.out / f"{name}-jax{machine['jax']}.json"
        path.write_text(json.dumps({"machine": machine} | results, indent=1) + "\n")
        print(f"Wrote {path}")


if __name__ == "__main__":
    main()
