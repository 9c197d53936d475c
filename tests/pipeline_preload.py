"""Imported by the fork server, so that ranks start with everything that exporting and stepping import."""

import torch

from attnres_fx.pipeline import partition
from tests.pipeline_models import Net, llama, tokens

torch.set_num_threads(1)
partition(Net(1), tokens(), ranks=1)
torch.optim.SGD(llama(1).parameters())
