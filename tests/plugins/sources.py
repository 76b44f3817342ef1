HEADER = "import torch\nfrom torch import nn\nfrom langdit import plugins\n"
FEED_FORWARD = """
@plugins.feed_forward("mine")
class Mine(nn.Linear):
    def __init__(self, spec):
        super().__init__(spec.model.width, spec.model.width)
"""
