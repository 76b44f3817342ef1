"""Prints Table 4 as Markdown or LaTeX.

python analysis/table4.py sqlite:///runs/mlflow.db
python analysis/table4.py export/ --sweep plaid --latex
"""

import argparse
import sys
import warnings

from langdit import InputError
from langdit.analysis import ladder_table, load

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("source", help="an MLflow address, an export or a workspace")
parser.add_argument("--sweep", help="by default the ladder, or the only sweep")
parser.add_argument("--scale", help="needed if the sweep was run at several")
parser.add_argument("--step", type=int)
parser.add_argument("--latex", action="store_true")
options = parser.parse_args()

try:
    with warnings.catch_warnings(action="ignore"):  # The table has them too, without Python's framing.
        table = ladder_table(load(options.source), options.sweep, options.scale, options.step)
except InputError as error:
    parser.exit(2, f"error: {error}\n")
for warning in table.warnings:
    print(f"Warning: {warning}", file=sys.stderr)
print(table.latex_tabular() if options.latex else table.to_markdown())
