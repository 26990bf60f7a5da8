"""Compare `zoo` with its peers, side by side, and write the results that the docs are drawn from.

    python benchmarks/compare.py layer step --transformers PEERS/bin/python --levanter LEVANTER/bin/python

Every side runs in its own process on all the cores, from the same weights and inputs, in alternating rounds.
"""

import argparse
import json
import sys
from pathlib import Path

from layer import compare_layer
from training import compare_steps

from zoo.benchmarking.layer import describe_machine

RESULTS = Path(__file__).parent.parent / "docs" / "results"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comparisons", nargs="+", choices=["layer", "step"])
    parser.add_argument("--transformers", default=sys.executable, help="a Python that has torch and transformers")
    parser.add_argument("--levanter", help="a Python that has marin-levanter, which pins a JAX of its own")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the JSON files")
    args = parser.parse_args()
    pythons = {"zoo": sys.executable, "transformers": args.transformers} | (
        {"levanter": args.levanter} if args.levanter else {}
    )
    machine = describe_machine()
    for name in args.comparisons:
        results = (
            compare_layer(pythons, args.rounds) if name == "layer" else compare_steps(args.transformers, args.rounds)
        )
        path = args.out / f"{name}-jax{machine['jax']}.json"
        path.write_text(json.dumps({"machine": machine, "rounds": args.rounds} | results, indent=1) + "\n")
        print(f"Wrote {path}")


if __name__ == "__main__":
    main()
