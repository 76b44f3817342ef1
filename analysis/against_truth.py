"""Prints how well each measure ranks a study's runs on a Markov chain, and what the temperature does to each.

python analysis/against_truth.py runs STUDY
"""

import argparse

from langdit import InputError
from langdit.analysis import load

MEASURES = ["gen_ppl", "gen_ppl_byte", "entropy", "nelbo"]
TRUTH = "transition_kl"

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("source", help="a workspace, a pack or an export")
parser.add_argument("study", nargs="?")
options = parser.parse_args()

try:
    evaluations = load(options.source, options.study).evaluations
except InputError as error:
    parser.exit(2, f"error: {error}\n")
if TRUTH not in evaluations:
    parser.exit(2, "error: these runs did not train on a Markov chain. Use --scale markov.\n")
evaluations = evaluations.dropna(subset=TRUTH).drop_duplicates(["run_id", "step", "evaluation_id"])

for (scorer, samples, step), rows in evaluations.groupby(["scorer", "samples", "step"]):
    by_sampling = rows.groupby(["sampler", "nfe", "temperature"])
    print(f"{rows['run_id'].nunique()} runs at step {step}, {samples} samples each, scored by {scorer}")
    print(f"\nSpearman's correlation with {TRUTH} over the runs")
    print(by_sampling[[*MEASURES, TRUTH]].corr("spearman").xs(TRUTH, level=-1)[MEASURES].round(3))
    print("\nMedians over the runs, beside real text")
    print(by_sampling[[TRUTH, *MEASURES]].median().round(3))
    print(rows.filter([f"real_{name}" for name in (TRUTH, *MEASURES)]).median().round(3).to_string())
