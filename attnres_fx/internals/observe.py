"""Private names of torch that watching a running model needs."""

from torch.utils._python_dispatch import _disable_current_modes

# Selective checkpointing replays saved ops by their order, so it must not see an observer's ops.
unseen_by_dispatch_modes = _disable_current_modes
