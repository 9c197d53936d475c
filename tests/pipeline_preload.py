"""Imported by the fork server, so that ranks start with everything that exporting and stepping import."""

import gc

import torch

import tests.test_pipeline_ranks  # noqa: F401
from attnres_fx.pipeline import partition
from tests.pipeline_models import Net, llama, tokens

torch.set_num_threads(1)
partition(Net(1), tokens(), ranks=1)
torch.optim.SGD(llama(1).parameters())
gc.freeze()  # or each rank's collections walk, and so copy, all of it
