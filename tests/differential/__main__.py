"""Compare random ONNX models with ONNX Runtime. A refusal, a failed verdict or a wrong value is a failure.

python -m tests.differential --count 5000
python -m tests.differential --first 17 --count 1 --show
"""

import argparse
import os
import sys
import tempfile
import traceback

import onnx

from tests.differential.cases import check_seed, random_case


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--show", action="store_true", help="print each model, and each failure's traceback")
    options, failed = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as os.environ["FARM_HOME"]:
        for seed in range(options.first, options.first + options.count):
            if options.show:
                print(onnx.printer.to_text(random_case(seed).model))
            try:
                check_seed(seed)
            except Exception as error:
                failed += 1
                text = traceback.format_exc() if options.show else " ".join(repr(error).split())[:300]
                print(f"seed {seed}: {text}", flush=True)
    print(f"{options.count:,} models, {failed:,} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
