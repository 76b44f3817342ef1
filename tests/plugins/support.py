"""The source of small plugins, and ways to look at what they plan and train."""

from langdit.formulations.building import build, check_wiring
from langdit.sweep.planner import plan_sweeps
from tests.support import evaluation_keys, final_state

HEADER = "import torch\nfrom torch import nn\nfrom langdit import plugins\n"
FEED_FORWARD = """
@plugins.feed_forward("mine")
class Mine(nn.Linear):
    def __init__(self, spec):
        super().__init__(spec.model.width, spec.model.width)
"""


def planned(sweep):
    """One run of each variant of a sweep file, by name."""
    (plan,) = plan_sweeps([str(sweep)])
    return plan.variants


def trained_model(run, folder):
    """The run's model with its averaged weights, as evaluation uses it."""
    model = build(run.spec(), 0)
    model.load_state_dict(final_state(folder)["ema"])
    check_wiring(model)
    return model.eval()


def stored_token_ids(folder):
    """The samples of a run's only evaluation."""
    (eval_key,) = evaluation_keys(folder)
    return [sample["token_ids"] for sample in folder.samples(eval_key)]
